"""Each exported rule, under `promtool test rules`: it fires on its fault, and on nothing that only looks like one."""

import json
import re
import subprocess

import pytest
import yaml
from conftest import program

# A value a minute, for an hour.
HEALTHY = {"GPU_UTIL": "60x60", "FB_USED": "9000x60", "FB_FREE": "15000x60", "GPU_TEMP": "70x60", "XID_ERRORS": "0x60"}
FALLEN = {"SM_CLOCK": "1500x50 800x9"}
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
    "a hardware slowdown": ({"CLOCKS_EVENT_REASONS": "0x50 8x9"}, ["silent_throttling"]),
    "the power cap with a fallen clock": ({"CLOCKS_EVENT_REASONS": "4x60", **FALLEN}, ["silent_throttling"]),
    "the power counter with a fallen clock": (
        {"CLOCKS_EVENT_REASONS": "0x60", "POWER_VIOLATION": "0+45e9x60", **FALLEN},
        ["silent_throttling"],
    ),
    "a fallen clock with no bits": (FALLEN, ["silent_throttling"]),
    "a clock set by hand": ({"CLOCKS_EVENT_REASONS": "2x60", **FALLEN}, []),
    "the thermal counter": ({"THERMAL_VIOLATION": "0+40e9x60"}, ["silent_throttling"]),
    "the thermal counter now and then": ({"THERMAL_VIOLATION": "0+20e9x60"}, []),
    "throttled while idle": ({"GPU_UTIL": "40x60", "CLOCKS_EVENT_REASONS": "32x60"}, []),
    "an XID that was cleared": ({"XID_ERRORS": "0x54 79 0x4"}, ["xid"]),
    "an XID series that begins": ({"XID_ERRORS": "_x56 79x4"}, ["xid"]),
    "a new XID": ({"XID_ERRORS": "0x55 79x4"}, ["xid"]),
    "an old XID": ({"XID_ERRORS": "0x10 79x49"}, []),
    "breaches": ({"gpublame_breaches_total": "0+20x60"}, ["breach_rate"]),
    "failures": ({"gpublame_verifications_failed_total": "0+20x60"}, ["failure_rate"]),
    "a failure now and then": ({"gpublame_verifications_failed_total": "0+1x60"}, []),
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


def minutes(notation: str) -> list[float | None]:
    """The values of a series in promtool's notation, with None where it has no sample."""
    values: list[float | None] = []
    for part in notation.split():
        found = re.fullmatch(r"(_|\d+)([+-][\de]+)?(?:x(\d+))?", part)
        assert found, part
        first, step, times = found[1], float(found[2] or 0), int(found[3] or 0)
        values += [None] * times if first == "_" else [float(first) + step * n for n in range(times + 1)]
    return values


@pytest.mark.parametrize("case", CASES)
def test_the_built_in_alerts_agree_on_throttling_and_xids(sandbox, tmp_path, case):
    changes, alerts = CASES[case]
    lines = [
        f'DCGM_FI_DEV_{name}{{UUID="GPU-a",Hostname="n1",gpu="0"}} {value} {1_773_133_200_000 + 60_000 * minute}\n'
        for name, notation in {**HEALTHY, **changes}.items()
        for minute, value in enumerate(minutes(notation))
        if value is not None and name.isupper()
    ]
    (tmp_path / "page.prom").write_text("".join(lines))
    sandbox.run("import", "page.prom")
    firing = {each["alert"] for each in sandbox.json("alerts") if not each["end"]}
    shared = {"silent_throttling", "xid"}
    assert firing & shared == set(alerts) & shared
