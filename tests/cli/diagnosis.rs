//! From a fault in `serve`'s traffic to a notification that names it, in each webhook's format.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::alerts::reading;
use crate::blame::{is_sick, samples, steady};
use crate::support::*;

/// A webhook, and the messages that it has taken.
#[derive(Clone, Default)]
struct Inbox(Arc<Mutex<Vec<Value>>>);

impl Inbox {
    /// `refusal` gives the answer to a message that is not taken.
    fn open(
        refusal: impl Fn(&str) -> Option<(u16, String)> + Clone + Send + Sync + 'static,
    ) -> (Inbox, String) {
        let inbox = Inbox::default();
        let own = inbox.clone();
        let url = stub(move |_, body| {
            refusal(&body).unwrap_or_else(|| {
                own.0.lock().unwrap().push(serde_json::from_str(&body).unwrap());
                (200, String::new())
            })
        });
        (inbox, url)
    }

    #[track_caller]
    fn message(&self, number: usize) -> Value {
        eventually(|| self.0.lock().unwrap().len() > number);
        self.0.lock().unwrap()[number].clone()
    }
}

/// A store with an hour of healthy traffic, and the request with the slow verifications that follow.
fn before_the_fault(settings: &str) -> (Sandbox, String) {
    let spans = steady(|n| if is_sick(n) { 4000 } else { 1000 });
    let sandbox = Sandbox::with(&spans[..4 * 199]);
    sandbox.configure(&format!("[serve]\nsettle = \"200ms\"\n{settings}"));
    (sandbox, one_request(&spans[4 * 199..4 * 214]))
}

fn picked(object: &Value, keys: &[&str]) -> Value {
    keys.iter().map(|&key| object[key].clone()).collect()
}

#[test]
fn the_alert_names_the_hot_gpu_with_its_evidence_and_the_next_step() {
    let ((sandbox, fault), (inbox, url)) =
        (before_the_fault("[diagnosis]\nwait = \"2m\""), Inbox::open(|_| None));
    sandbox.import(samples(0, "ocr-0", true), "").ok();
    let served = sandbox.serve(&format!("--webhook {url} --log-dir elsewhere"));
    served.post("/v1/traces", fault);
    let message = inbox.message(0);
    let (alert, text) = (&message["alerts"][0], message["text"].as_str().unwrap());
    assert_eq!(alert["labels"]["alertname"], "breach_rate");
    assert_eq!(
        picked(&alert["annotations"], &["model", "replica", "gpu", "cause", "reason"]),
        json!(["ocr", "ocr-0", "GPU-0", "thermal_throttle", "heat"])
    );
    let next_step = alert["annotations"]["next_step"].as_str().unwrap();
    for phrase in ["n1/0 was throttled for heat", "1600 to 400 MHz", &format!("Next: {next_step}")]
    {
        assert!(text.starts_with("critical breach_rate") && text.contains(phrase), "{text}");
    }
    assert_eq!(served.terminate(), Some(0));
    let explain = alert["annotations"]["explain"].as_str().unwrap();
    sandbox.run(&explain["gpublame".len()..]).says(0, &["Cause     throttled for heat"]);
}

#[test]
fn a_diagnosis_that_changes_is_an_update_of_the_same_alert() {
    let ((sandbox, fault), (inbox, url)) =
        (before_the_fault("[diagnosis]\nwait = \"2m\"\ninterval = \"1s\""), Inbox::open(|_| None));
    let served = sandbox.serve(&format!("--webhook {url}"));
    served.post("/v1/traces", fault);
    let first = inbox.message(0);
    sandbox.import(samples(0, "ocr-0", true), "").ok();
    let second = inbox.message(1);
    let causes = [&first, &second].map(|message| &message["commonAnnotations"]["cause"]);
    assert_eq!(causes, ["unknown", "thermal_throttle"]);
    assert!(second["text"].as_str().unwrap().starts_with("update to critical breach_rate"));
    let identity = |message: &Value| picked(&message["alerts"][0], &["fingerprint", "startsAt"]);
    assert_eq!(identity(&first), identity(&second));
}

#[test]
fn past_either_bound_the_alert_goes_alone_and_the_log_says_why() {
    for (bound, why) in
        [("max_memory_mib = 1", "needed more than 1 MiB"), ("timeout = \"1ms\"", "took longer")]
    {
        let ((sandbox, fault), (inbox, url)) = (
            before_the_fault(&format!("[diagnosis]\nwait = \"2m\"\n{bound}")),
            Inbox::open(|_| None),
        );
        let served = sandbox.serve(&format!("--webhook {url}"));
        served.post("/v1/traces", fault);
        let annotations = &inbox.message(0)["commonAnnotations"];
        assert!(annotations["summary"].is_string() && annotations["cause"].is_null());
        assert!(sandbox.read("serve.log").contains(why), "{}", sandbox.read("serve.log"));
    }
}

#[test]
fn an_alert_outlives_a_kill_is_told_once_and_resolves_as_itself() {
    let (sandbox, (inbox, url)) = (Sandbox::new(), Inbox::open(|_| None));
    let heat = |served: &Served, second, celsius| {
        served.post("/v1/metrics", reading("DCGM_FI_DEV_GPU_TEMP", second, celsius));
    };
    let saved = || std::fs::read_to_string(sandbox.path("store/alerts/0.json")).unwrap_or_default();
    // The first receiver cannot deliver it, so the second must.
    let served = sandbox.serve(&format!("--webhook {}", stub(|_, _| (503, String::new()))));
    heat(&served, 0, 90.0);
    eventually(|| saved().contains("temperature"));
    drop(served);
    let served = sandbox.serve(&format!("--webhook {url}"));
    let fired = inbox.message(0);
    eventually(|| saved().contains("\"unsent\":[]"));
    drop(served);

    let served = sandbox.serve(&format!("--webhook {url}"));
    assert_eq!(served.metric(&["alerts_firing", "temperature"]), Some(1.0));
    [(60, 91.0), (70, 60.0), (200, 60.0)]
        .into_iter()
        .for_each(|(at, celsius)| heat(&served, at, celsius));
    let identity = |message: &Value| picked(&message["alerts"][0], &["fingerprint", "startsAt"]);
    let resolved = inbox.message(1);
    assert_eq!((&resolved["status"], identity(&resolved)), (&json!("resolved"), identity(&fired)));
}

/// The message about a hot GPU whose pod has a name full of markup.
fn message_to(path: &str, settings: &str) -> Value {
    let (sandbox, (inbox, url)) = (Sandbox::new(), Inbox::open(|_| None));
    sandbox.configure(settings);
    let served = sandbox.serve(&format!("--webhook {url}{path}"));
    served.post(
        "/v1/metrics",
        reading("DCGM_FI_DEV_GPU_TEMP", 0, 90.0).replace("n1", "<users/all>[a](b)"),
    );
    inbox.message(0)
}

#[test]
fn each_chat_gets_its_own_format_in_which_a_name_stays_text() {
    let keys = |message: &Value| Vec::from_iter(message.as_object().unwrap().keys().cloned());
    for (path, settings, name, fields) in [
        (
            "/hook",
            "[alerts]\nwebhook_format = \"slack\"",
            "&lt;users/all&gt;",
            "text mrkdwn parse unfurl_links unfurl_media",
        ),
        ("/v1/spaces/AAQA/messages?key=k&token=t", "", "‹users/all›", "text"),
    ] {
        let message = message_to(path, settings);
        assert!(
            keys(&message).join(" ") == fields && message["text"].as_str().unwrap().contains(name),
            "{message}"
        );
    }
    let teams = message_to("/workflows/7/triggers/manual/paths/invoke?sig=s", "");
    let card = &teams["attachments"][0];
    assert_eq!(
        [&teams["type"], &card["contentType"], &card["content"]["type"]],
        ["message", "application/vnd.microsoft.card.adaptive", "AdaptiveCard"]
    );
    let run = &card["content"]["body"][0]["inlines"][0];
    assert!(
        run["type"] == "TextRun" && run["text"].as_str().unwrap().contains("[a](b)/0 is at 90")
    );
}

#[test]
fn a_message_that_is_refused_for_good_is_logged_with_the_answer_and_blocks_no_other() {
    let refusal = "no_such_word at /hooks/hunter2";
    let (inbox, url) =
        Inbox::open(move |body| body.contains("GPU-a").then_some((400, refusal.into())));
    let sandbox = Sandbox::new();
    sandbox.configure("[alerts]\nwebhook_format = \"teams\"");
    let served = sandbox.serve(&format!("--webhook {url}/hooks/hunter2"));
    let hot = reading("DCGM_FI_DEV_GPU_TEMP", 0, 90.0);
    served.post("/v1/metrics", hot.clone());
    served.post("/v1/metrics", hot.replace("GPU-a", "GPU-b").replace("n1", "n2"));
    assert_eq!(inbox.message(0)["commonLabels"]["gpu"], "GPU-b");
    eventually(|| served.metric(&["dropped_total", "refused them"]) == Some(1.0));
    eventually(|| sandbox.read("serve.log").contains("400 Bad Request (no_such_word at /hooks/…)"));
    assert!(!sandbox.read("serve.log").contains("hunter2"));
}

#[test]
fn the_log_has_times_and_levels_and_is_json_on_request() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.serve("").terminate(), Some(0));
    for line in sandbox.read("serve.log").lines() {
        let words = Vec::from_iter(line.split_whitespace());
        assert!(words[0].parse::<jiff::Timestamp>().is_ok() && words[1] == "INFO", "{line}");
    }
    let run = sandbox.run("serve --log-format json --webhook nowhere");
    let event: Value = serde_json::from_str(&run.err).unwrap();
    assert_eq!((run.code, &event["level"]), (2, &json!("ERROR")));
    assert!(event["timestamp"].as_str().unwrap().parse::<jiff::Timestamp>().is_ok());
    assert!(event["message"].as_str().unwrap().contains("--webhook"));
}

#[test]
fn with_a_base_url_an_alert_links_to_the_page_that_its_diagnosis_wrote() {
    let settings = "[diagnosis]\nwait = \"2m\"\n[report]\nbase_url = \"http://reports.example/kyc\"\n[alerts]\nwebhook_format = \"slack\"";
    let (sandbox, fault) = before_the_fault(settings);
    let (inbox, url) = Inbox::open(|_| None);
    sandbox.import(samples(0, "ocr-0", true), "").ok();
    sandbox.run("nightly --out served --date 2026-03-10").ok();
    let served = sandbox.serve(&format!("--webhook {url}"));
    served.post("/v1/traces", fault);
    let message = inbox.message(0);
    let last = message["text"].as_str().unwrap().lines().last().unwrap();
    let page = last
        .strip_prefix("Report: <http://reports.example/kyc/live/")
        .and_then(|rest| rest.strip_suffix('>'));
    let page = page.unwrap_or_else(|| panic!("{message}"));
    assert!(page.ends_with("-breaches/incident-1.html"), "{page}");
    assert!(sandbox.read(&format!("served/live/{page}")).contains("n1/0 was throttled for heat"));
}

#[test]
fn an_alert_with_no_diagnosis_links_to_the_trend_page() {
    let (sandbox, fault) = before_the_fault(
        "[diagnosis]\nenabled = false\n[report]\nbase_url = \"http://reports.example\"",
    );
    let (inbox, url) = Inbox::open(|_| None);
    let served = sandbox.serve(&format!("--webhook {url}"));
    served.post("/v1/traces", fault);
    assert_eq!(inbox.message(0)["alerts"][0]["generatorURL"], "http://reports.example/index.html");
    assert!(sandbox.run("export rules").ok().contains("report: http://reports.example/index.html"));
}
