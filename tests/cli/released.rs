//! The stores under `tests/stores`, one for each released format, open whole and give their answers.
//!
//! They are never written again. A later release may add to an answer, so only what was there is compared.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::*;

fn holds(answer: &Value, expected: &Value) -> bool {
    match (answer, expected) {
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().all(|(key, value)| answer.get(key).is_some_and(|own| holds(own, value)))
        }
        (Value::Array(own), Value::Array(items)) => {
            own.len() == items.len() && own.iter().zip(items).all(|(own, item)| holds(own, item))
        }
        _ => answer == expected,
    }
}

fn copy_of(format: &str) -> Sandbox {
    let (stores, sandbox) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/stores"), Sandbox::new());
    let folder = stores.join(format!("format-{format}/."));
    Run::of(Command::new("cp").arg("-R").arg(folder).arg(sandbox.path(""))).ok();
    sandbox
}

#[test]
fn every_format_has_a_store_that_gives_its_answers_before_and_after_upkeep() {
    let formats = (1..=gpublame_store::FORMAT).map(|format| format.to_string());
    for format in formats.chain(["1-log", "2-history"].map(String::from)) {
        let sandbox = copy_of(&format);
        let answers: Value = serde_json::from_str(&sandbox.read("answers.json")).unwrap();
        let check = || {
            for (line, expected) in answers.as_object().unwrap() {
                let answer = sandbox.json(line);
                assert!(holds(&answer, expected), "format {format}, `{line}`: {answer:#}");
            }
        };
        check();
        assert_eq!(sandbox.serve("").terminate(), Some(0));
        sandbox.run("compact").ok();
        check();
    }
}

#[test]
fn one_store_holds_both_formats_and_merges_them() {
    let sandbox = copy_of("1");
    let [verifications, breaches] = sandbox.counts();
    let send = span(1, 2, 1, "publish", 5, 2).kind(PRODUCER);
    let task = span(2, 1, 0, "process", 30, 9000).kind(CONSUMER).service("pool").model("new");
    sandbox.import(lines(&[span(1, 1, 0, "accept", 0, 20), send, task.links(&[(1, 2)])]), "").ok();
    assert_eq!(sandbox.counts(), [verifications + 1, breaches + 1]);
    sandbox.run("compact").ok();
    assert_eq!(sandbox.counts(), [verifications + 1, breaches + 1]);
    assert_eq!(
        sandbox.sql("select duration_ms from verifications where service = 'gateway'"),
        ["9030.0"]
    );
}
