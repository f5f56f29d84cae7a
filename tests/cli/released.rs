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

#[test]
fn every_format_has_a_store_that_gives_its_answers_before_and_after_upkeep() {
    let formats = (1..=gpublame_store::FORMAT).map(|format| format.to_string());
    for format in formats.chain(["1-log".into()]) {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join(format!("../../tests/stores/format-{format}"));
        let sandbox = Sandbox::new();
        Run::of(Command::new("cp").arg("-R").arg(folder.join("store")).arg(sandbox.path("store")))
            .ok();
        let answers: Value =
            serde_json::from_slice(&std::fs::read(folder.join("answers.json")).unwrap()).unwrap();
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
