//! GPU samples from each source, with the traps of each.

use serde_json::{Value, json};

use crate::support::*;

/// A line of dcgm-exporter for the GPU `GPU-a`, at some seconds from the tests' start.
pub fn dcgm(field: &str, labels: &str, value: impl ToString, second: i64) -> String {
    format!(
        "DCGM_FI_{field}{{UUID=\"GPU-a\",{labels}}} {} {}\n",
        value.to_string(),
        T0_MS + second * 1000
    )
}

/// An OTLP request with one point of each metric, for `GPU-a`.
pub fn points(metrics: &[(&str, Value)]) -> String {
    let metric = |(name, point): &(&str, Value)| {
        let mut point = point.clone();
        point["timeUnixNano"] = (T0_MS * 1_000_000).to_string().into();
        json!({"name": name, "sum": {"aggregationTemporality": "AGGREGATION_TEMPORALITY_CUMULATIVE", "dataPoints": [point]}})
    };
    let resource = json!({"attributes": [{"key": "gpu.uuid", "value": {"stringValue": "GPU-a"}}]});
    json!({"resourceMetrics": [{"resource": resource, "scopeMetrics": [{"metrics": metrics.iter().map(metric).collect::<Vec<_>>()}]}]}).to_string()
}

fn holding(file: impl AsRef<[u8]>, flags: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.import(file, flags).ok();
    sandbox
}

#[test]
fn impossible_values_and_blank_markers_are_null_and_counted() {
    let values = ["31", "33", "4294967295", "32", "9223372036854775793"];
    let sandbox = holding(
        (0..)
            .zip(values)
            .map(|(at, value)| dcgm("DEV_GPU_UTIL", "", value, at))
            .collect::<String>(),
        "",
    );
    assert_eq!(
        sandbox.sql("select count(*) as rows, count(util_pct) as known from gpu_samples"),
        ["5,3"]
    );
    let gpu = &sandbox.list("gpus")[0];
    assert_eq!((&gpu["util_max_pct"], &gpu["rejected_values"]), (&json!(33.0), &json!(2)));
}

#[test]
fn time_sliced_pods_share_one_card_and_none_owns_it() {
    let power =
        ["x", "y", "z"].map(|pod| dcgm("DEV_POWER_USAGE", &format!("pod=\"{pod}\""), 55, 0));
    let util = [("", 80), ("pod=\"x\"", 50), ("pod=\"y\"", 30)]
        .map(|(pod, pct)| dcgm("DEV_GPU_UTIL", pod, pct, 0));
    let sandbox = holding(power.concat() + &util.concat(), "");
    assert_eq!(sandbox.sql("select power_w, util_pct, pod from gpu_samples"), ["55.0,80.0,"]);
    assert_eq!(sandbox.sql("select pod from gpu_owners order by pod"), ["x", "y", "z"]);
}

#[test]
fn a_mig_slice_is_a_gpu_of_its_own_and_busy_by_its_engine() {
    let slice = |id, busy| {
        let label = format!("GPU_I_ID=\"{id}\"");
        dcgm("PROF_GR_ENGINE_ACTIVE", &label, busy, 0) + &dcgm("DEV_POWER_USAGE", &label, 210, 0)
    };
    let sandbox = holding(slice(3, 0.25) + &slice(5, 0.0), "");
    let rows = sandbox.sql("select gpu, util_pct, power_w from gpu_samples order by gpu");
    assert_eq!(rows, ["GPU-a/mig-3,25.0,210.0", "GPU-a/mig-5,0.0,210.0"]);
}

#[test]
fn violation_counters_are_nanoseconds_and_a_drop_is_a_reset() {
    let steps = [(0, 7_000_000_000u64), (20, 7_040_000_000), (40, 0)];
    let lines = steps.map(|(at, ns)| dcgm("DEV_POWER_VIOLATION", "", ns, at)).concat();
    let sandbox =
        holding(format!("# HELP DCGM_FI_DEV_POWER_VIOLATION Throttling (in us).\n{lines}"), "");
    assert_eq!(sandbox.list("gpus")[0]["power_capped_pct"], 0.2);
}

#[test]
fn an_xid_that_stays_is_one_event() {
    let minute = |n: i64| {
        let xid = if n >= 10 {
            dcgm("DEV_XID_ERRORS", "err_code=\"43\"", 43, 60 * n)
        } else {
            String::new()
        };
        dcgm("DEV_GPU_UTIL", "", 50, 60 * n) + &xid
    };
    let sandbox = holding((0..200).map(minute).collect::<String>(), "");
    assert_eq!(sandbox.list("gpus")[0]["xid_events"], 1);
    assert_eq!(sandbox.list("gpus --since 2026-03-10T11:00:00Z")[0]["xid_events"], 0);
}

#[test]
fn prometheus_answers_merge_and_name_the_workload_not_the_exporter() {
    let sandbox = Sandbox::new();
    for (name, value) in [("GPU_UTIL", "40"), ("FB_USED", "900")] {
        let series = |pod: &str, second: i64| {
            let labels = json!({"__name__": format!("DCGM_FI_DEV_{name}"), "UUID": "GPU-a", "pod": "dcgm-exporter-x", "exported_pod": pod});
            json!({"metric": labels, "values": [[T0_MS / 1000 + second, value]]})
        };
        sandbox
            .import(
                json!({"data": {"result": [series("old", 0), series("new", 30)]}}).to_string(),
                "",
            )
            .ok();
    }
    let rows = sandbox.sql("select pod, util_pct, vram_used_mib from gpu_samples order by time");
    assert_eq!(rows, ["old,40.0,900.0", "new,40.0,900.0"]);
    assert_eq!(sandbox.count("gpu_owners"), 2);
}

#[test]
fn each_otlp_family_comes_in_its_own_units() {
    let double = |x: f64| json!({"asDouble": x});
    for metrics in [
        [("DCGM_FI_DEV_GPU_UTIL", json!({"asInt": "50"})), ("DCGM_FI_DEV_FB_USED", double(2.0))],
        [("gpu.dcgm.utilization", double(0.5)), ("gpu.dcgm.memory.bytes_used", double(2e6))],
        [
            ("nvml.gpu.utilization", double(0.5)),
            ("nvml.gpu.memory.bytes_used", double(2_097_152.0)),
        ],
        [("hw.gpu.utilization", double(0.5)), ("hw.gpu.memory.usage", double(2_097_152.0))],
        [("gpu.utilization", double(50.0)), ("gpu.memory.used", double(2.0))],
    ] {
        let rows = holding(points(&metrics), "")
            .sql("select util_pct, vram_used_mib, temp_c from gpu_samples");
        assert_eq!(rows, ["50.0,2.0,"], "{}", metrics[0].0);
    }
}

const HEADER: &str = "timestamp, index, utilization.gpu [%], power.draw [W], clocks_event_reasons.sw_thermal_slowdown\n";
const ROWS: &str = "2026/03/10 10:00:00.000, 1, 97 %, 69.51 W, Active\n2026/03/10 10:00:01.000, 1, 3 %, [N/A], Not Active\n";

#[test]
fn an_nvidia_smi_log_reads_the_same_however_it_was_saved() {
    let clean = format!("{HEADER}{ROWS}");
    let files = [
        clean.clone().into_bytes(),
        clean.replace("clocks_event", "clocks_throttle").into(),
        clean.replace(" %,", ",").replace(" W,", ",").into(),
        clean.replace(", ", ";").replace("69.51", "69,51").into(),
        clean.replace(", ", "\t").replace("2026/03/10", "10.03.2026").into(),
        format!("\u{feff}Rack 4\n\n{HEADER}{ROWS}{HEADER}\n,,,,\n").replace('\n', "\r\n").into(),
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
        format!("{clean}2026/03/10 10:00:02.000, 1, 9").into(),
    ];
    for (at, file) in files.into_iter().enumerate() {
        let rows = holding(file, "--host n1 --tz Europe/Berlin")
            .sql("select time, gpu, util_pct, power_w, throttle_reasons from gpu_samples");
        assert_eq!(
            rows,
            ["2026-03-10T09:00:00Z,n1/1,97.0,69.51,32", "2026-03-10T09:00:01Z,n1/1,3.0,,0"],
            "file {at}"
        );
    }
}

#[test]
fn a_missing_zone_host_or_time_is_asked_for_and_never_guessed() {
    let (sandbox, log) = (Sandbox::new(), format!("{HEADER}{ROWS}"));
    sandbox.import(&log, "--host n1").says(1, &["line 2", "has no zone", "--tz"]);
    sandbox.import(&log, "--tz UTC").says(1, &["--host"]);
    sandbox
        .import(log.replace("2026/03/10", "03/10/2026"), "--host n1 --tz UTC")
        .says(1, &["could be 2026-10-03 or 2026-03-10"]);
    sandbox.import("DCGM_FI_DEV_GPU_UTIL{UUID=\"GPU-a\"} 5\n", "").says(1, &["--at"]);
    assert_eq!(sandbox.count("gpu_samples"), 0);
}

#[test]
fn a_log_with_no_header_has_the_default_columns_or_the_named_ones() {
    let (flags, query) =
        ("--host n1 --at 2026-03-10", "select gpu, util_pct, temp_c from gpu_samples");
    assert_eq!(
        holding("2, Tesla T4, 71, 20, 900, 15360, 64, 55.10\n", flags).sql(query),
        ["n1/2,71.0,64.0"]
    );
    let named = format!("{flags} --columns temperature.gpu,utilization.gpu");
    assert_eq!(holding("64, 71\n", &named).sql(query), ["n1/0,71.0,64.0"]);
}
