//! Alerts under strain: a flood, a batch that comes twice, a cluster of receivers, and servers that say "later".

use std::io::{BufRead, BufReader, Write};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::alerts::reading;
use crate::receiver::start;
use crate::suggestions::paste;
use crate::support::*;

type Heard = Arc<Mutex<Vec<Value>>>;

fn listener() -> (String, Heard) {
    let heard = Heard::default();
    let log = heard.clone();
    let url = stub(move |_, body| {
        log.lock().unwrap().push(serde_json::from_str(&body).unwrap());
        (200, String::new())
    });
    (url, heard)
}

/// One request, with a reading at a second for each GPU.
fn readings(second: i64, all: impl IntoIterator<Item = (i64, &'static str, f64)>) -> String {
    let one = |(gpu, field, value): (i64, &str, f64)| {
        let request = reading(&format!("DCGM_FI_DEV_{field}"), second, value);
        let request =
            request.replace("GPU-a", &format!("GPU-{gpu}")).replace("n1", &format!("n{gpu}"));
        serde_json::from_str::<Value>(&request).unwrap()["resourceMetrics"][0].take()
    };
    json!({"resourceMetrics": Vec::from_iter(all.into_iter().map(one))}).to_string()
}

fn temperatures(
    gpus: std::ops::Range<i64>,
    celsius: f64,
) -> impl Iterator<Item = (i64, &'static str, f64)> {
    gpus.map(move |gpu| (gpu, "GPU_TEMP", celsius))
}

#[test]
fn a_chat_gets_the_critical_alert_first_and_a_flood_as_one_message() {
    let (url, heard) = listener();
    let sandbox = Sandbox::new();
    sandbox.configure("[alerts]\nwebhook_format = \"slack\"");
    let served = sandbox.serve(&format!("--webhook {url}"));
    served.post("/v1/metrics", readings(0, [(9999, "XID_ERRORS", 0.0)]));
    served.post(
        "/v1/metrics",
        readings(5, temperatures(0..300, 90.0).chain([(9999, "XID_ERRORS", 79.0)])),
    );
    eventually(|| heard.lock().unwrap().len() == 2);
    let heard = heard.lock().unwrap();
    let texts = Vec::from_iter(heard.iter().map(|message| message["text"].as_str().unwrap()));
    assert!(texts[0].starts_with("critical xid") && texts[0].lines().count() == 1, "{texts:?}");
    assert!(texts[1].starts_with("firing: 300 warning temperature alerts"), "{texts:?}");
    assert_eq!((&heard[0]["mrkdwn"], &heard[0]["parse"]), (&json!(false), &json!("none")));
    paste(texts[0], "gpublame gpus").says(0, &["n9999/0"]);
}

#[test]
fn a_program_gets_a_flood_as_one_group_that_fires_until_its_last_alert_has_resolved() {
    let (url, heard) = listener();
    let sandbox = Sandbox::new();
    sandbox.configure("[alerts]\nresolve_after = \"0s\"");
    let served = sandbox.serve(&format!("--webhook {url}"));
    for (step, (gpus, celsius)) in (1..).zip([(0..40, 90.0), (0..39, 40.0), (39..40, 40.0)]) {
        served.post("/v1/metrics", readings(60 * step, temperatures(gpus, celsius)));
        eventually(|| heard.lock().unwrap().len() == step as usize);
    }
    let heard = heard.lock().unwrap();
    let about = |it: &Value| {
        json!([it["status"], it["alerts"].as_array().unwrap().len(), it["alerts"][0]["status"]])
    };
    assert_eq!(
        Value::from_iter(heard.iter().map(about)),
        json!([["firing", 40, "firing"], ["firing", 39, "resolved"], ["resolved", 1, "resolved"]])
    );
    assert!(heard.iter().all(|message| message["groupKey"] == heard[0]["groupKey"]));
}

#[test]
fn every_member_of_a_cluster_gets_each_alert_though_one_is_down() {
    let [(first, heard_by_first), (second, heard_by_second)] = [listener(), listener()];
    let down = stub(|_, _| (503, String::new()));
    for (config, flags) in [
        (String::new(), format!("--alertmanager {down} --alertmanager {first},{second}")),
        (format!("[alerts]\nalertmanager = [{down:?}, {first:?}, {second:?}]"), String::new()),
    ] {
        let sandbox = Sandbox::new();
        sandbox.configure(&config);
        let served = sandbox.serve(&flags);
        let gpu = config.len() as i64;
        served.post("/v1/metrics", readings(0, [(gpu, "GPU_TEMP", 95.0)]));
        for heard in [&heard_by_first, &heard_by_second] {
            eventually(|| {
                heard
                    .lock()
                    .unwrap()
                    .iter()
                    .any(|it| it[0]["labels"]["gpu"] == format!("GPU-{gpu}"))
            });
        }
    }
}

#[test]
fn a_batch_that_is_sent_again_after_it_was_counted_counts_once_however_it_is_cut() {
    let (_sandbox, served) = start("settle = \"200ms\"");
    let verification =
        |n| [span(n, 1, 0, "verify", n, 9000), span(n, 2, 1, "infer", n, 9000).model("ocr")];
    let post = |traces: std::ops::Range<i64>| {
        served.post("/v1/traces", one_request(&Vec::from_iter(traces.flat_map(verification))))
    };
    post(1..4);
    eventually(|| served.metric(&["breaches_total"]) == Some(3.0));
    post(1..4);
    post(2..5);
    eventually(|| served.metric(&["breaches_total"]) > Some(3.0));
    assert_eq!(
        ["breaches_total", "model_calls_total"].map(|it| served.metric(&[it])),
        [Some(4.0); 2]
    );
}

#[test]
fn throttling_ends_when_the_exporter_stops_writing_its_clock_event() {
    let alerts = |is_hot: fn(i64) -> bool| {
        let scrape = |second: i64| {
            let line = |name: &str, label: &str, value: i64| {
                format!("{name}{{UUID=\"GPU-a\"{label}}} {value} {}\n", T0_MS + second * 1000)
            };
            let event = line(
                "DCGM_EXP_CLOCK_EVENTS_COUNT",
                ",clock_event=\"hw_thermal\",window_size_in_ms=\"20000\"",
                1,
            );
            line("DCGM_FI_DEV_GPU_UTIL", "", 60 + second % 7)
                + &line("DCGM_FI_DEV_GPU_TEMP", "", 70)
                + if is_hot(second) { &event } else { "" }
        };
        let sandbox = Sandbox::new();
        sandbox.import(String::from_iter((0..1800).step_by(10).map(scrape)), "").ok();
        Value::from_iter(
            sandbox.list("alerts").iter().map(|it| json!([it["alert"], it["end"].is_string()])),
        )
    };
    assert_eq!(alerts(|second| second % 60 == 0), json!([]));
    assert_eq!(alerts(|second| (300..900).contains(&second)), json!([["silent_throttling", true]]));
}

const NO_SERIES: &str = r#"{"status":"success","data":{"resultType":"matrix","result":[]}}"#;

#[test]
fn an_import_waits_as_often_as_a_server_asks_and_not_for_hours() {
    let import = |pauses: &'static [u32]| {
        let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = server.local_addr().unwrap();
        std::thread::spawn(move || {
            for (number, client) in server.incoming().flatten().enumerate() {
                BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
                let status = pauses
                    .get(number)
                    .map_or("200 OK".into(), |it| format!("429 Busy\r\nRetry-After: {it}"));
                write!(&client, "HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{NO_SERIES}")
                    .unwrap();
            }
        });
        Sandbox::new().run(&format!(
            "import --prometheus {address} --since 2026-03-10 --until 2026-03-10T00:10:00Z"
        ))
    };
    import(&[1; 4]).says(1, &["asks for a wait of 1 s", "has no series of a GPU"]);
    import(&[86_400; 99]).says(1, &["longer wait than 15 minutes"]);
}

#[test]
fn a_token_in_a_file_is_read_again_when_it_has_been_renewed() {
    let url = stub(|head, _| match head.headers["authorization"] == "Bearer new" {
        true => (200, NO_SERIES.into()),
        false => (401, "expired".into()),
    });
    let sandbox = Sandbox::new();
    sandbox.write("headers", "Authorization: Bearer old");
    let served = sandbox.serve(&format!("--prometheus {url} -H @headers --scrape-interval 100ms"));
    eventually(|| served.metric(&["scrape_up"]) == Some(0.0));
    sandbox.write("renewed", "Authorization: Bearer new");
    std::fs::rename(sandbox.path("renewed"), sandbox.path("headers")).unwrap();
    eventually(|| served.metric(&["scrape_up"]) == Some(1.0));
}
