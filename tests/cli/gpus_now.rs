//! `agent` and `status`, on the real NVML path with a stand-in library, and the scraping of dcgm-exporter.

use std::fs::File;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

const PAGE: &str = "# TYPE DCGM_FI_DEV_GPU_UTIL gauge\n\
    DCGM_FI_DEV_GPU_UTIL{gpu=\"0\",UUID=\"GPU-a\",modelName=\"L4\",Hostname=\"n1\",pod=\"ocr-0\"} 70\n\
    DCGM_FI_DEV_FB_USED{gpu=\"0\",UUID=\"GPU-a\",modelName=\"L4\",Hostname=\"n1\",pod=\"ocr-0\"} 900\n\
    DCGM_FI_DEV_FB_FREE{gpu=\"0\",UUID=\"GPU-a\",modelName=\"L4\",Hostname=\"n1\",pod=\"ocr-0\"} 100\n";

pub fn with_library() -> Sandbox {
    let (sandbox, source) =
        (Sandbox::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/nvml/stand_in.c"));
    assert!(
        Command::new("cc")
            .args(["-shared", "-fPIC", "-w", source, "-o"])
            .arg(sandbox.path("nvml.so"))
            .status()
            .unwrap()
            .success()
    );
    sandbox
}

pub fn agent(sandbox: &Sandbox, flags: &str, settings: &[(&str, &str)]) -> Running {
    let mut command =
        sandbox.command(&format!("agent --nvml-lib nvml.so --host n1 --interval 100ms {flags}"));
    Running(
        command
            .envs(settings.iter().copied())
            .stderr(File::create(sandbox.path("agent.log")).unwrap())
            .spawn()
            .unwrap(),
    )
}

fn pick(row: &Value, keys: &str) -> Value {
    keys.split(' ').map(|key| row[key].clone()).collect()
}

#[test]
fn status_reads_nvml_in_our_units_and_what_a_card_lacks_is_null() {
    let sandbox = with_library();
    let rows = sandbox.list("status --nvml-lib nvml.so");
    let keys = "index name util_pct mem_copy_util_pct vram_used_mib vram_total_mib temp_c power_w throttling";
    assert_eq!(
        pick(&rows[0], keys),
        json!([0, "Stand-in G0", 60.0, 20.0, 6000.0, 24000.0, 70.0, 123.5, "no"])
    );
    assert_eq!(
        pick(&rows[1], "power_w throttling processes"),
        json!([null, "thermal", [{"pid": 4001, "name": "worker", "vram_used_mib": 5800.0}]])
    );
    sandbox.run("status --nvml-lib nvml.so").says(0, &["6,000 MiB", "71 °C", "thermal"]);
}

#[test]
fn watching_draws_each_gpus_recent_utilisation() {
    let sandbox = with_library();
    let _watching = Running(
        sandbox
            .command("status --watch --interval 100ms --nvml-lib nvml.so")
            .stdout(File::create(sandbox.path("out")).unwrap())
            .spawn()
            .unwrap(),
    );
    eventually(|| sandbox.read("out").contains("▅▅▅▅"));
}

#[test]
fn with_no_driver_each_says_so_in_one_line() {
    for command in ["agent", "status"] {
        let run = Sandbox::new().run(&format!("{command} --nvml-lib ./absent.so"));
        run.says(1, &["there is no NVIDIA driver here", "absent.so"]);
        assert_eq!(run.err.lines().count(), 1);
    }
}

#[test]
fn the_agent_sends_one_row_a_moment_and_a_lost_gpu_stops_no_other() {
    let sandbox = with_library();
    let served = sandbox.serve("");
    let running = agent(
        &sandbox,
        &format!("--endpoint {}", served.http),
        &[("NVML_LOST", "2"), ("NVML_XID", "31")],
    );
    eventually(|| sandbox.read("serve.log").contains("n1/0 reported XID 31"));
    assert_eq!(running.terminate(), Some(0));
    assert_eq!(sandbox.read("agent.log").matches("GPU 2 cannot be read").count(), 1);
    let figures = "count(*) = count(temp_c) as whole, min(util_pct) as util, min(power_violation_s), max(xid), count(*) > 3 as goes_on";
    let rows =
        sandbox.sql(&format!("select {figures} from gpu_samples group by gpu_index order by util"));
    assert_eq!(rows, ["true,60.0,2.5,31,true", "true,61.0,,,true", "false,62.0,2.5,79,false"]);
    assert_eq!(
        sandbox.list("status")[0]["processes"],
        json!([{"pid": 4000, "name": "worker", "vram_used_mib": 5800.0}])
    );
}

#[test]
fn a_gpu_that_fails_with_another_error_is_reported_and_goes_silent() {
    for error in ["999", "16"] {
        let sandbox = with_library();
        let served = sandbox.serve("");
        let settings = [("NVML_LOST", "0"), ("NVML_ERROR", error), ("NVML_XID", "119")];
        let running = agent(&sandbox, &format!("--endpoint {}", served.http), &settings);
        eventually(|| sandbox.read("serve.log").contains("n1/0 reported XID 119"));
        assert_eq!(running.terminate(), Some(0));
        assert_eq!(sandbox.read("agent.log").matches("GPU 0 cannot be read").count(), 1);
        let figures =
            "select count(*) as rows, count(temp_c), max(xid) from gpu_samples where gpu_index = 0";
        assert_eq!(sandbox.sql(figures), ["3,2,119"]);
    }
}

#[test]
fn what_the_agent_took_while_its_receiver_was_away_comes_later() {
    let (sandbox, is_back) =
        (with_library(), std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false)));
    let (bodies, received) = std::sync::mpsc::channel();
    let state = is_back.clone();
    let url = stub(move |_, body| match state.load(std::sync::atomic::Ordering::SeqCst) {
        true => (bodies.send(body).map_or(500, |()| 200), String::new()),
        false => (503, String::new()),
    });
    let _running = agent(&sandbox, &format!("--endpoint {url}"), &[]);
    eventually(|| sandbox.read("agent.log").contains("answers 503"));
    is_back.store(true, std::sync::atomic::Ordering::SeqCst);
    assert!(
        received.recv().unwrap().matches("gpublame-agent").count() >= 3,
        "several moments come as one request"
    );
    eventually(|| sandbox.read("agent.log").contains("takes samples again"));
}

#[test]
fn serve_scrapes_its_targets_and_shows_one_that_is_down() {
    let (sandbox, up, down) =
        (Sandbox::new(), stub(|_, _| (200, PAGE.into())), stub(|_, _| (500, String::new())));
    let served = sandbox.serve(&format!(
        "--scrape {up} --scrape {} --scrape-interval 100ms",
        down.replace("://", "://user:hunter2@")
    ));
    let state = |url: &str| served.metric(&["scrape_up", &format!("\"{}\"", &url[7..])]);
    eventually(|| {
        (state(&up), state(&down)) == (Some(1.0), Some(0.0))
            && served.metric(&["gpu_utilization_percent", "GPU-a"]) == Some(70.0)
    });
    assert_eq!(
        sandbox.sql("select distinct gpu, pod, vram_total_mib from gpu_samples"),
        ["GPU-a,ocr-0,1000.0"]
    );
    let log = sandbox.read("serve.log");
    assert!(
        log.matches("is down: it answers 500").count() == 1 && !log.contains("hunter2"),
        "{log}"
    );
    sandbox.run(&format!("status --scrape {up} --scrape {down}")).says(0, &["70%", "is down"]);
    sandbox.run(&format!("status --scrape {down}")).says(1, &["no GPU answered"]);
}

#[test]
fn status_from_a_store_names_the_models_and_the_samples_age() {
    let sandbox = crate::blame::with_a_slow_quarter_hour();
    sandbox.import(crate::blame::samples(0, "ocr-0", false), "").ok();
    assert_eq!(
        pick(&sandbox.list("status")[0], "gpu models temp_c"),
        json!(["GPU-0", "ocr", 86.0])
    );
    sandbox.run("status").says(0, &["newest sample is", " days old"]);
}
