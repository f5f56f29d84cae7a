"""Each exported rule, under `promtool test rules`: it fires on its fault, and on nothing that only looks like one."""

import json
import subprocess

import pytest
import yaml
from conftest import program

# A value a minute, for an hour.
HEALTHY = {"GPU_UTIL": "60x60", "FB_USED": "9000x60", "FB_FREE": "15000x60", "GPU_TEMP": "70x60", "XID_ERRORS": "0x60"}
CASES = {
    "healthy": ({}, []),
    "idle": ({"GPU_UTIL": "10x60"}, ["gpu_util_low"]),
    "busy": ({"GPU_UTIL": "60x50 97x9"}, ["gpu_util_high"]),
    "briefly busy": ({"GPU_UTIL": "60x57 97x2"}, []),
    "a fixed reservation": ({"FB_USED": "22000x60", "FB_FREE": "2000x60"}, ["vram_usage"]),
    "hot": ({"GPU_TEMP": "86x60"}, ["temperature"]),
    "impossible values": ({"GPU_TEMP": "2147483632x60", "GPU_UTIL": "2147483632x60"}, []),
    "a slow leak": ({"FB_USED": "9000+20x60", "FB_FREE": "15000-20x60"}, ["vram_leak"]),
    "a fast leak": ({"FB_USED": "2000+280x60", "FB_FREE": "22000-280x60"}, ["vram_exhaustion", "vram_leak"]),
    "a new process": ({"FB_USED": "9000x52 14000x7", "FB_FREE": "15000x52 10000x7"}, []),
    "a warm-up": ({"FB_USED": "2000x44 2000+900x8 9200x6"}, []),
    "throttled": ({"CLOCKS_EVENT_REASONS": "0x50 32x9"}, ["silent_throttling"]),
    "the power cap's bit alone": ({"CLOCKS_EVENT_REASONS": "4x60"}, []),
    "a new XID": ({"XID_ERRORS": "0x55 79x4"}, ["xid"]),
    "an old XID": ({"XID_ERRORS": "0x10 79x49"}, []),
    "breaches": ({"gpublame_breaches_total": "0+20x60"}, ["breach_rate"]),
    "silence": ({name: values.replace("x60", "x40") for name, values in HEALTHY.items()}, ["telemetry_gone"]),
}


@pytest.fixture(scope="module")
def rules(sample):
    return sample.run("export", "rules")


def test_every_rule_has_a_case(rules):
    names = {rule["alert"] for rule in yaml.safe_load(rules)["groups"][0]["rules"]}
    assert names == {alert for _, alerts in CASES.values() for alert in alerts}


@pytest.mark.parametrize("case", CASES)
def test_exactly_the_right_rules_fire(rules, tmp_path, case):
    changes, alerts = CASES[case]
    values = {**HEALTHY, "gpublame_verifications_total": "0+100x60", "gpublame_breaches_total": "0x60", **changes}
    labels = '{UUID="GPU-a",Hostname="n1",gpu="0",exported_pod="ocr-0"}'
    series = [
        {"series": name if name.islower() else f"DCGM_FI_DEV_{name}{labels}", "values": own}
        for name, own in values.items()
    ]
    series.append({"series": 'gpublame_model_gpu_info{gpu="GPU-a",model="reader"}', "values": "1x60"})
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "60m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts],
    }
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    if case == "hot":
        own = {"UUID": "GPU-a", "Hostname": "n1", "gpu": "0", "exported_pod": "ocr-0"}
        expected = {
            "exp_labels": {**own, "severity": "warning", "action": "alert_thermal_throttle"},
            "exp_annotations": {
                "summary": "GPU n1/0 (pod ocr-0, model reader) is at 86 °C.",
                "command": "gpublame alerts --since -1h",
            },
        }
        test["alert_rule_test"] = [{"alertname": "temperature", "eval_time": "60m", "exp_alerts": [expected]}]
    (tmp_path / "rules.yml").write_text(rules)
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": [test]}))
    command = [program("promtool"), "test", "rules", "test.yml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
