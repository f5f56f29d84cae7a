//! The metrics of each exporter and of each of its versions, Grafana's CSV, and what is refused.

use serde_json::json;

use crate::gpu_samples::{dcgm, points};
use crate::support::*;

const READINGS: &str =
    "select util_pct, vram_used_mib, temp_c, power_w, sm_clock_mhz from gpu_samples";

fn holding(file: impl AsRef<[u8]>, flags: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.import(file, flags).ok();
    sandbox
}

/// Lines of Prometheus's text at the tests' start, all with the same labels.
fn page(labels: &str, metrics: &[(&str, f64)]) -> String {
    metrics.iter().map(|(name, value)| format!("{name}{{{labels}}} {value} {T0_MS}\n")).collect()
}

#[test]
fn version_4_9_gives_the_same_sample_as_the_versions_before_it() {
    const MIB: f64 = 1_048_576.0;
    let both = [
        ("DEV_GPU_UTIL", 57.0, "DEV_GPU_UTIL_RATIO", 0.57),
        ("DEV_MEM_COPY_UTIL", 7.0, "DEV_MEMORY_UTIL_RATIO", 0.07),
        ("DEV_FB_USED", 900.0, "DEV_FB_USED_BYTES", 900.0 * MIB),
        ("DEV_FB_FREE", 80.0, "DEV_FB_FREE_BYTES", 80.0 * MIB),
        ("DEV_FB_RESERVED", 20.0, "DEV_FB_RESERVED_BYTES", 20.0 * MIB),
        ("DEV_FB_TOTAL", 1024.0, "DEV_FB_CAPACITY_BYTES", 1024.0 * MIB),
        ("DEV_GPU_TEMP", 71.0, "DEV_GPU_TEMP_CELSIUS", 71.0),
        ("DEV_SLOWDOWN_TEMP", 92.0, "DEV_GPU_TEMP_SLOWDOWN_CELSIUS", 92.0),
        ("DEV_POWER_USAGE", 61.5, "DEV_BOARD_POWER_WATTS", 61.5),
        ("DEV_POWER_MGMT_LIMIT", 72.0, "DEV_BOARD_POWER_LIMIT_REQUESTED_WATTS", 72.0),
        ("DEV_SM_CLOCK", 1305.0, "DEV_SM_CLOCK_HERTZ", 1305e6),
        ("DEV_MAX_SM_CLOCK", 2040.0, "DEV_SM_MAX_CLOCK_HERTZ", 2040e6),
        ("DEV_THERMAL_VIOLATION", 2.5e9, "DEV_GPU_THERMAL_THROTTLE_SECONDS_TOTAL", 2.5),
        ("DEV_POWER_VIOLATION_total", 4e9, "DEV_GPU_POWER_THROTTLE_SECONDS_total", 4.0),
        ("DEV_XID_ERRORS", 48.0, "DEV_XID_ERROR", 48.0),
        ("PROF_GR_ENGINE_ACTIVE", 0.5, "PROF_GR_ENGINE_UTIL_RATIO", 0.5),
        ("PROF_SM_OCCUPANCY", 0.25, "PROF_SM_OCCUPANCY_RATIO", 0.25),
    ];
    let old = both.map(|(name, value, ..)| dcgm(name, "Hostname=\"n1\"", value, 0)).concat();
    let new = both.map(|(.., name, value)| dcgm(name, "hostname=\"n1\"", value, 0)).concat();
    let [old, new, lower_case] = [old, new.clone(), new.to_lowercase().replace("gpu-a", "GPU-a")]
        .map(|file| {
            let sandbox = Sandbox::new();
            let run = sandbox.import(file, "");
            assert!(run.code == 0 && run.err.ends_with("stored 1 GPU sample.\n"), "{run:?}");
            sandbox
        });
    assert_eq!(new.sql(READINGS), ["57.0,900.0,71.0,61.5,1305.0"]);
    let all = "select * from gpu_samples";
    assert_eq!([new.sql(all), lower_case.sql(all)], [old.sql(all), old.sql(all)]);
}

#[test]
fn the_ratio_that_dcgm_4_6_gave_in_percent_is_not_taken_a_hundredfold() {
    let series = |labels: &str, values: &[f64]| {
        let lines =
            (0..).zip(values).map(|(at, value)| dcgm("DEV_GPU_UTIL_RATIO", labels, value, at));
        holding(String::from_iter(lines), "")
            .sql("select util_pct, 0 from gpu_samples order by time")
    };
    assert_eq!(series("", &[64.0, 1.0, 0.0]), ["64.0,0", "1.0,0", "0.0,0"]);
    assert_eq!(series("", &[0.64, 1.0, 0.0]), ["64.0,0", "100.0,0", "0.0,0"]);
    assert_eq!(series("vgpu=\"1\"", &[0.5, 2.0]), ["50.0,0", ",0"]);
}

#[test]
fn recent_clock_events_are_the_throttle_bits() {
    let bits = |window: &str, events: &[(&str, f64)]| {
        let line = |(event, count): &(&str, f64)| {
            let labels =
                format!("UUID=\"GPU-a\",window_size_in_ms=\"{window}\",clock_event=\"{event}\"");
            page(
                &labels,
                &[("DCGM_EXP_CLOCK_EVENTS_COUNT", *count), ("DCGM_FI_DEV_GPU_TEMP", 50.0)],
            )
        };
        holding(String::from_iter(events.iter().map(line)), "")
            .sql("select temp_c, throttle_reasons from gpu_samples")
    };
    assert_eq!(
        bits("10000", &[("sw_thermal", 2.0), ("power_cap", 1.0), ("hw_slowdown", 0.0)]),
        ["50.0,36"]
    );
    assert_eq!(bits("10000", &[("", 0.0)]), ["50.0,0"]);
    assert_eq!(bits("300000", &[("sw_thermal", 2.0)]), ["50.0,"]);
}

#[test]
fn the_counters_file_has_only_lines_that_its_version_takes_and_that_are_read_back() {
    let file = |version: &str| Sandbox::new().run(&format!("export dcgm --version {version}")).ok();
    for (versions, has, lacks) in [
        (&["3.3.5", "3.3.9-3.6.1-ubuntu22.04"][..], "CLOCK_THROTTLE_REASONS,", "CLOCKS_EVENT"),
        (&["4.4.2-4.7.1", "v4.8.3"], "CLOCKS_EVENT_REASONS,", "_RATIO"),
        (&["4"], "DEV_GPU_UTIL,", "_REASONS"),
        (&["4.9.0", "4.7.0-4.9.0-distroless", "4.10.1", "5"], "DEV_GPU_UTIL_RATIO,", "_REASONS"),
    ] {
        let text = file(versions[0]);
        assert!(text.contains(has) && !text.contains(lacks), "{text}");
        versions[1..].iter().for_each(|version| assert_eq!(file(version), text));
        let lines = text.lines().filter(|line| !line.starts_with('#'));
        let names = Vec::from_iter(lines.map(|line| {
            assert_eq!(line.split(',').count(), 3, "{line}");
            (line.split(',').next().unwrap(), 1.0)
        }));
        let run =
            Sandbox::new().import(page("UUID=\"GPU-a\",window_size_in_ms=\"10000\"", &names), "");
        assert!(names.len() == 17 && run.code == 0 && !run.err.contains("passed over"), "{run:?}");
    }
}

#[test]
fn the_other_exporters_come_in_their_own_units() {
    let version_1 = [
        ("dcgm_gpu_utilization", 57.0),
        ("dcgm_fb_used", 2.0),
        ("dcgm_gpu_temp", 71.0),
        ("dcgm_power_usage", 61.5),
        ("dcgm_sm_clock", 1305.0),
    ];
    assert_eq!(
        holding(page("uuid=\"GPU-a\"", &version_1), "").sql(READINGS),
        ["57.0,2.0,71.0,61.5,1305.0"]
    );

    let triton = [
        ("nv_gpu_utilization", 0.57),
        ("nv_gpu_memory_used_bytes", 2_097_152.0),
        ("nv_gpu_power_usage", 61.5),
    ];
    let sandbox = holding(page("gpu_uuid=\"GPU-a\",pod=\"ocr-0\"", &triton), "");
    assert_eq!(sandbox.sql(READINGS), ["57.0,2.0,,61.5,"]);
    assert_eq!(sandbox.sql("select gpu, pod from gpu_samples"), ["GPU-a,ocr-0"]);

    let smi = [
        ("nvidia_smi_utilization_gpu_ratio", 0.57),
        ("nvidia_smi_memory_used_bytes", 2_097_152.0),
        ("nvidia_smi_temperature_gpu", 71.0),
        ("nvidia_smi_temperature_gpu_tlimit", 90.0),
        ("nvidia_smi_power_draw_watts", 61.5),
        ("nvidia_smi_clocks_current_sm_clock_hz", 1.305e9),
    ];
    let (uuid, info) = ("0a0a0a0a-0000-0000-0000-000000000003", [("nvidia_smi_gpu_info", 1.0)]);
    let labels = format!("uuid=\"{uuid}\",pod=\"exporter-0\"");
    let sandbox = holding(
        page(&labels, &smi) + &page(&format!("{labels},index=\"3\",name=\"L4\""), &info),
        "",
    );
    assert_eq!(sandbox.sql(READINGS), ["57.0,2.0,71.0,61.5,1305.0"]);
    assert_eq!(
        sandbox.sql("select gpu, gpu_index, card, pod from gpu_samples"),
        [format!("GPU-{uuid},3,L4,")]
    );
}

#[test]
fn of_the_conventions_sensors_only_a_gpus_are_read() {
    let point = |value: f64, key: &str, text: &str| json!({"asDouble": value, "attributes": [{"key": key, "value": {"stringValue": text}}]});
    let request = points(&[
        ("hw.power", point(61.5, "hw.type", "gpu")),
        ("hw.power", point(400.0, "hw.type", "cpu")),
        ("hw.temperature", point(71.0, "hw.type", "gpu")),
        ("hw.temperature", point(95.0, "hw.parent", "cpu0")),
    ]);
    assert_eq!(holding(request, "").sql(READINGS), [",,71.0,61.5,"]);
}

#[test]
fn the_node_is_the_host_where_the_exporter_names_its_own_pod() {
    for (labels, host) in [
        ("Hostname=\"nvidia-dcgm-exporter-1\",node=\"n1\"", "n1"),
        ("hostname=\"gpu-metrics-x7k2p\",kubernetes_node=\"n1\"", "n1"),
        ("Hostname=\"n1.example\",node=\"rack-4\"", "n1.example"),
        ("Hostname=\"nvidia-dcgm-exporter-1\"", "nvidia-dcgm-exporter-1"),
    ] {
        assert_eq!(
            holding(dcgm("DEV_GPU_UTIL", labels, 5, 0), "").sql("select host from gpu_samples"),
            [host]
        );
    }
}

#[test]
fn where_two_exporters_read_a_gpu_each_field_comes_from_one() {
    let series = |name: &str, key: &str, second: i64, value: &str| json!({"metric": {"__name__": name, key: "GPU-a"}, "values": [[T0_MS / 1000 + second, value]]});
    let all = [
        series("nv_gpu_utilization", "gpu_uuid", 1, "0.9"),
        series("DCGM_FI_DEV_GPU_UTIL", "UUID", 0, "57"),
        series("nv_gpu_power_usage", "gpu_uuid", 1, "61.5"),
    ];
    let sandbox = holding(json!({"data": {"result": all}}).to_string(), "");
    assert_eq!(sandbox.sql("select max(util_pct), max(power_w) from gpu_samples"), ["57.0,61.5"]);
}

#[test]
fn series_of_several_gpus_that_would_get_one_name_are_not_merged() {
    let file = page("gpu=\"0\",instance=\"a:9400\"", &[("DCGM_FI_DEV_GPU_TEMP", 40.0)])
        + &page("gpu=\"0\",instance=\"b:9400\"", &[("DCGM_FI_DEV_GPU_TEMP", 90.0)]);
    let sandbox = Sandbox::new();
    sandbox.import(file, "--host n1").says(1, &["one GPU of several"]);
    assert_eq!(sandbox.sql("select temp_c from gpu_samples"), ["40.0"]);
}

#[test]
fn an_nvidia_smi_log_of_several_unnamed_gpus_stores_nothing() {
    let log = |column: &str, rows: &[(&str, &str)]| {
        let rows = (50..)
            .zip(rows)
            .map(|(temp, (second, cell))| format!("2026/03/10 09:00:{second}, {cell}, {temp}\n"));
        format!("timestamp, {column}, temperature.gpu\n{}", String::from_iter(rows))
    };
    for file in [
        log("name", &[("00.000", "L4"), ("00.006", "L4"), ("05.010", "L4"), ("05.014", "L4")]),
        log("name", &[("00.000", "L4"), ("00.006", "L4")]),
        log("name", &[("00", "L4"), ("01", "L4"), ("01", "L4")]),
        log("name", &[("00", "L4"), ("01", "T4")]),
        log("temperature.gpu", &[("00", "70")]),
        log("pci.bus_id", &[("00", "0000:17:00.0"), ("01", "0000:65:00.0")]),
    ] {
        let sandbox = Sandbox::new();
        sandbox
            .import(file, "--host n1 --tz UTC")
            .says(1, &["several GPUs", "`index`", "stored nothing"]);
        assert_eq!(sandbox.count("gpu_samples"), 0);
    }
    let one =
        log("name", &[("00.000", "L4"), ("00.101", "L4"), ("00.203", "L4"), ("00.303", "L4")]);
    assert_eq!(holding(one, "--host n1 --tz UTC").count("gpu_samples"), 4);
}

#[test]
fn a_panels_csv_is_read_formatted_or_not_and_in_each_layout() {
    let legend =
        |name: &str| format!("\"DCGM_FI_DEV_{name}{{UUID=\"\"GPU-a\"\", gpu=\"\"0\"\"}}\"");
    let names = ["GPU_UTIL_RATIO", "FB_USED", "GPU_TEMP", "POWER_USAGE", "SM_CLOCK_HERTZ"];
    let header = format!("\"Time\",{}\n", names.map(legend).join(","));
    let raw = ["0.57", "2048", "71", "61.125", "1300000000"];
    let table = |line: &dyn Fn(&str, &str) -> String| {
        String::from_iter(names.iter().zip(raw).map(|(name, value)| line(name, value)))
    };
    let files = [
        format!("{header}{T0_MS},{}\n", raw.join(",")),
        format!(
            "\u{feff}sep=,\r\n{header}2026-03-10 10:00:00,57%,2 GiB,71 °C,61.125 W,1.30 GHz\r\n"
        ),
        format!("{header}{T0_MS},0.57,2.048 K,71,61.125,1.3 Bil\n{},,,,,\n", T0_MS + 1000)
            .replace("\"DCGM_FI_DEV_GPU_TEMP{", "\"{__name__=\"\"DCGM_FI_DEV_GPU_TEMP\"\", "),
        format!(
            "{}{T0_MS};0,57;2.048;71;61,125;1.300.000.000;after lunch\n",
            header.replace("\",\"DCGM", "\";\"DCGM").replace('\n', ";Notes\n")
        ),
        "TIME;__NAME__;Uuid;Value #A\n".to_owned()
            + &table(&|name, value| {
                format!("{T0_MS};DCGM_FI_DEV_{name};GPU-a;{}\n", value.replace('.', ","))
            }),
        "Series,Time,Value\n".to_owned()
            + &table(&|name, value| format!("{},2026-03-10T09:00:00Z,{value}\n", legend(name))),
    ];
    for file in files {
        let rows =
            holding(&file, "--tz Europe/Berlin").sql(&READINGS.replace("select", "select time,"));
        assert_eq!(rows, ["2026-03-10T09:00:00Z,57.0,2048.0,71.0,61.125,1300.0"], "{file}");
    }
    Sandbox::new()
        .import(format!("{header}{T0_MS},57%,2 GiB,160 °F,61 W,1.30 GHz\n"), "")
        .says(1, &["line 2: column 4", "Formatted data"]);
    Sandbox::new()
        .import(format!("Time,{},card 1\n{T0_MS},71,72\n", legend("GPU_TEMP")), "")
        .says(1, &["the legend `card 1`", "stored 1 GPU sample"]);
}

#[test]
fn the_hour_that_a_panel_shows_twice_is_two_hours() {
    let rows = [(1, 50), (2, 51), (2, 52), (3, 53)]
        .map(|(hour, temp)| format!("2026-10-25 0{hour}:00:00,{temp}\n"));
    let file = format!("Time,\"dcgm_gpu_temp{{UUID=\"\"GPU-a\"\"}}\"\n{}", rows.concat());
    assert_eq!(
        holding(file, "--tz Europe/Paris")
            .sql("select time, temp_c from gpu_samples order by time"),
        [
            "2026-10-24T23:00:00Z,50.0",
            "2026-10-25T00:00:00Z,51.0",
            "2026-10-25T01:00:00Z,52.0",
            "2026-10-25T02:00:00Z,53.0"
        ]
    );
}

#[test]
fn what_is_not_read_is_refused_by_name_with_the_way_out() {
    for (file, phrases) in [
        ("Time,card 0,card 1\n2026-03-10 09:00:00,61,62\n", ["Grafana", "Verbose"]),
        ("Time,DCGM_FI_DEV_GPU_TEMP\n2026-03-10 09:00:00,61\n", ["Grafana", "Verbose"]),
        ("Time,\"{gpu=\"\"0\"\"}\"\n2026-03-10 09:00:00,61\n", ["Grafana", "--prometheus"]),
        (
            "Tue Mar 10 09:00:00 2026\n+-----+\n| NVIDIA-SMI 570.1  Driver Version: 570.1 |\n",
            ["nvidia-smi's table", "--query-gpu"],
        ),
        ("====NVSMI LOG====\nAttached GPUs : 2\n", ["`nvidia-smi -q`", "--query-gpu"]),
        ("<?xml version=\"1.0\" ?>\n<nvidia_smi_log>\n", ["`nvidia-smi -q -x`", "--query-gpu"]),
        (
            "#Date, Time, gpu, pwr, gtemp\n20260310, 09:00:00, 0, 61, 50\n",
            ["nvidia-smi dmon", "--query-gpu"],
        ),
        ("# gpu pid type sm mem\n 0 4000 C 9 2\n", ["nvidia-smi pmon", "--query-gpu"]),
        ("GPU 0: NVIDIA L4 (UUID: GPU-a)\n", ["nvidia-smi -L", "--query-gpu"]),
        (
            "pid, process_name, used_gpu_memory [MiB]\n4000, python, 900 MiB\n",
            ["--query-compute-apps", "--query-gpu"],
        ),
        ("#Entity  GPUTL  TMPTR\nID\nGPU 0  57  71\n", ["dcgmi dmon", "dcgm-exporter"]),
        (
            "# TYPE gpu_gfx_activity gauge\ngpu_gfx_activity{gpu_id=\"0\"} 57\n",
            ["no metric that gpublame reads", "NVIDIA"],
        ),
        (r#"[{"id": 1, "model_name": "ocr"}]"#, ["Triton's own trace file", "mode=opentelemetry"]),
        (r#"{"traces": [{"traceID": "7"}]}"#, ["a search in Tempo", "--tempo"]),
        (
            "INFO: 'verify' : 07 01 SERVER [tracer: app:] {}\n",
            ["Java SDK's `console`", "logging-otlp"],
        ),
        ("timestamp, index, temperature.gpu\n", ["no input holds", "stored nothing"]),
        (r#"{"resourceLogs": [{}]}"#, ["no input holds", "stored nothing"]),
    ] {
        let sandbox = Sandbox::new();
        sandbox.import(file, "--host n1 --tz UTC --at 2026-03-10").says(1, &phrases);
        assert_eq!(sandbox.count("gpu_samples"), 0);
    }
}
