"""Each exported rule, under `promtool test rules`: it fires on its fault, and on nothing that only looks like one."""

import json
import re
import subprocess

import pytest
import yaml
from conftest import dcgm_series, program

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
    "dips under a level peak": ({"FB_USED": " ".join(f"20000 {6000 + 200 * n}" for n in range(30)) + " 20000"}, []),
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
    "an application's XID": ({"XID_ERRORS": "0x55 31x4"}, ["xid"]),
    "an old XID": ({"XID_ERRORS": "0x10 79x49"}, []),
    "breaches": ({"gpublame_breaches_total": "0+20x60"}, ["breach_rate", "burn_rate"]),
    "a steady 3%": ({"gpublame_breaches_total": "0+3x60"}, ["burn_rate"]),
    "what the objective allows": ({"gpublame_breaches_total": "0+1x60"}, []),
    "a burn that is over": ({"gpublame_breaches_total": "0+20x20 400x39"}, []),
    "3% of thin traffic": ({"gpublame_verifications_total": "0+2x60", "gpublame_breaches_total": "0x40 4x19"}, []),
    "breaches in staging": (
        {"gpublame_breaches_total": "0+20x60", 'gpublame_slo_breaches_total{production="false"}': "0+20x60"},
        [],
    ),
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


def minutes(notation: str) -> list[float | None]:
    """The values of a series in promtool's notation, with None where it has no sample."""
    values: list[float | None] = []
    for part in notation.split():
        found = re.fullmatch(r"(_|\d+)([+-][\de]+)?(?:x(\d+))?", part)
        assert found, part
        first, step, times = found[1], float(found[2] or 0), int(found[3] or 0)
        values += [None] * times if first == "_" else [float(first) + step * n for n in range(times + 1)]
    return values


GPU = 'UUID="GPU-a",Hostname="n1",gpu="0"'
VERSIONS = pytest.mark.parametrize("version", ["4.8", "4.9"])


def scraped(version, readings, labels):
    """The value of each series at each minute."""
    series = {}
    for field, notation in readings.items():
        for minute, reading in enumerate(minutes(notation)):
            if reading is not None:
                name, value = (field, reading) if field.islower() else dcgm_series(version, field, labels, reading)
                series.setdefault(name, {})[minute] = value
    return series


def promtool(folder, rules, series, expression, expected, **more):
    """Checks the value of an expression, by its labels, after an hour of these series."""

    def notation(values):
        """Prometheus marks a series as stale when it ends before the hour does."""
        return " ".join(str(values.get(n, "stale" if n - 1 in values and n < 60 else "_")) for n in range(61))

    inputs = [{"series": name, "values": notation(values)} for name, values in series.items()]
    samples = [{"labels": labels, "value": value} for labels, value in expected.items()]
    check = {"expr": expression, "eval_time": "60m", "exp_samples": samples}
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check], **more}
    (folder / "rules.yml").write_text(rules)
    (folder / "test.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": [test]}))
    command = [program("promtool"), "test", "rules", "test.yml"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def assert_firing(folder, rules, series, alerts, **more):
    expected = {f'{{alertname="{alert}"}}': 1 for alert in alerts}
    promtool(folder, rules, series, 'count by (alertname) (ALERTS{alertstate="firing"})', expected, **more)


@VERSIONS
@pytest.mark.parametrize("case", CASES)
def test_exactly_the_right_rules_fire(rules, tmp_path, case, version):
    changes, alerts = CASES[case]
    values = {**HEALTHY, "gpublame_verifications_total": "0+100x60", "gpublame_breaches_total": "0x60", **changes}
    series = scraped(version, values, f'{GPU},exported_pod="ocr-0"')
    assert_firing(tmp_path, rules, series, alerts)


def test_each_named_objective_burns_its_own_budget(sandbox, tmp_path):
    sandbox.configure('[slos.strict]\nobjective = "99.9%"\n[slos.loose]\nobjective = "95%"')
    readings = {
        f'gpublame_slo_{counter}_total{{slo="{name}",production="true"}}': notation
        for name in ["strict", "loose"]
        for counter, notation in {"verifications": "0+500x60", "breaches": "0x60", "failures": "0+2x60"}.items()
    }
    expression = 'count by (alertname, slo) (ALERTS{alertstate="firing"})'
    expected = {'{alertname="burn_rate",slo="strict"}': 1}
    promtool(tmp_path, sandbox.run("export", "rules"), scraped("4.9", readings, GPU), expression, expected)


@VERSIONS
def test_an_alert_names_the_gpu_its_pod_and_its_model(rules, sample, tmp_path, version):
    readings = {**HEALTHY, "GPU_TEMP": "86x60", "FB_USED": "22800x60", "FB_FREE": "1200x60"}
    series = scraped(version, readings, f'{GPU},exported_pod="ocr-0"')
    series['gpublame_model_gpu_info{gpu="GPU-a",model="reader"}'] = dict.fromkeys(range(61), 1)
    own = {"UUID": "GPU-a", "Hostname" if version == "4.8" else "hostname": "n1", "gpu": "0", "exported_pod": "ocr-0"}

    def alert(name, action, summary):
        labels = {**own, "severity": "warning", "action": action}
        annotations = {"summary": f"GPU n1/0 (pod ocr-0, model reader) {summary}."}
        annotations["command"] = f"gpublame alerts --since -1h --store {sample.folder}/store"
        expected = {"exp_labels": labels, "exp_annotations": annotations}
        return {"alertname": name, "eval_time": "60m", "exp_alerts": [expected]}

    hot = alert("temperature", "alert_thermal_throttle", "is at 86 °C")
    full = alert("vram_usage", "alert_memory_pressure", "has 95% of its memory in use")
    assert_firing(tmp_path, rules, series, ["temperature", "vram_usage"], alert_rule_test=[hot, full])


@VERSIONS
def test_a_time_sliced_gpu_is_judged_once_and_by_its_own_readings(rules, tmp_path, version):
    """The exporter gives each pod its share of utilisation and memory, and a copy of everything else."""
    series = scraped(version, {"GPU_UTIL": "66x60", "FB_USED": "22500x60"}, GPU)
    shares = {"GPU_UTIL": "22x60", "FB_USED": "7500x60"}
    copies = {"FB_FREE": "1500x60", "GPU_TEMP": "88x60", "XID_ERRORS": "0x55 79x4", "THERMAL_VIOLATION": "0+40e9x60"}
    for n in range(3):
        series |= scraped(version, shares | copies, f'{GPU},exported_pod="ocr-{n}",vgpu="{n}"')
    assert_firing(tmp_path, rules, series, ["vram_usage", "temperature", "xid", "silent_throttling"])


def test_an_upgrade_of_the_exporter_raises_no_alert(rules, tmp_path):
    before = {field: notation.replace("x60", "x54") for field, notation in HEALTHY.items()} | {"XID_ERRORS": "79x54"}
    after = {field: "_x55 " + notation.replace("x54", "x5") for field, notation in before.items()}
    assert_firing(tmp_path, rules, scraped("4.8", before, GPU) | scraped("4.9", after, GPU), [])


@pytest.mark.parametrize(("code", "severity"), [(13, "warning"), (43, "warning"), (48, "critical")])
def test_only_a_fault_of_the_gpu_pages(rules, tmp_path, code, severity):
    series = scraped("4.9", {**HEALTHY, "XID_ERRORS": f"0x55 {code}x4"}, GPU)
    promtool(tmp_path, rules, series, "count by (severity) (ALERTS)", {f'{{severity="{severity}"}}': 1})


@VERSIONS
def test_kedas_sum_stays_the_same_through_a_rollout(sample, tmp_path, version):
    manifest = sample.run("export", "hpa", "--deployment", "ocr", "--namespace", "kyc", "--keda")
    expression = yaml.safe_load(manifest)["spec"]["triggers"][0]["metadata"]["query"]
    series = {}
    for n in range(2):
        for release, notation in {"old": "50x58", "new": "_x59 50x1"}.items():
            labels = f'UUID="GPU-{n}",exported_namespace="kyc",exported_pod="ocr-{release}-{n}"'
            series |= scraped(version, {"GPU_UTIL": notation}, labels)
    promtool(tmp_path, "groups: []", series, expression, {"{}": 100})


def test_the_queues_metric_is_the_calls_in_flight_even_under_sampling(sample, tmp_path):
    manifest = sample.run("export", "hpa", "--deployment=ocr", "--model=ocr", "--scale-on=queue", "--keda")
    expression = yaml.safe_load(manifest)["spec"]["triggers"][0]["metadata"]["query"]
    # Four calls a second take 1.5 s each, and half of them are traced.
    growths = {"calls_total": 240, "call_duration_seconds_count": 120, "call_duration_seconds_sum": 180}
    series = {
        f'gpublame_model_{name}{{model="ocr"}}': {n: n * growth for n in range(61)} for name, growth in growths.items()
    }
    promtool(tmp_path, "groups: []", series, f"round({expression}, 0.01)", {"{}": 6})


@VERSIONS
@pytest.mark.parametrize("case", CASES)
def test_the_built_in_alerts_agree_on_throttling_and_xids(sandbox, tmp_path, case, version):
    changes, alerts = CASES[case]
    lines = [
        f"{name} {value} {1_773_133_200_000 + 60_000 * minute}\n"
        for name, values in scraped(version, {**HEALTHY, **changes}, GPU).items()
        for minute, value in values.items()
    ]
    (tmp_path / "page.prom").write_text("".join(lines))
    sandbox.run("import", "page.prom")
    firing = {each["alert"] for each in sandbox.json("alerts") if not each["end"]}
    shared = {"silent_throttling", "xid"}
    assert firing & shared == set(alerts) & shared
