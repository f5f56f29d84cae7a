//! Every format, and text from telemetry that stays text in each.

use std::process::Stdio;

use crate::support::*;

const HOSTILE: &str = "=1+1</script><img src=x>\u{1b}[2J/../x";

fn hostile() -> Sandbox {
    Sandbox::with(&[
        span(1, 1, 0, "verify", 0, 9000),
        span(1, 2, 1, HOSTILE, 0, 8900).model(HOSTILE).service(HOSTILE),
    ])
}

#[test]
fn every_query_has_every_format() {
    let sandbox = hostile();
    for command in
        ["analyze", "breaches", "gpus", "doctor", "explain 1", "sql 'select * from calls'"]
    {
        sandbox.json(command);
        for line in sandbox.run(&format!("{command} --format jsonl")).ok().lines() {
            assert!(line.parse::<serde_json::Value>().unwrap().is_object());
        }
        assert!(sandbox.run(&format!("{command} --format csv")).ok().contains(','));
        sandbox.run(&format!("{command} --format parquet --out rows")).ok();
        assert!(std::fs::read(sandbox.path("rows")).unwrap().starts_with(b"PAR1"));
    }
    sandbox.run("breaches --format parquet").says(2, &["--out"]);
}

#[test]
fn a_name_cannot_steer_a_terminal_or_become_a_formula() {
    let sandbox = hostile();
    for command in ["analyze", "breaches", "doctor", "explain 1", "breaches --format csv"] {
        let run = sandbox.run(command);
        assert!(!run.out.contains('\u{1b}') && !run.err.contains('\u{1b}'), "{command}");
    }
    assert!(sandbox.sql("select model from calls")[0].starts_with("'=1+1"));
    assert_eq!(sandbox.list("breaches")[0]["model"], HOSTILE);
}

#[test]
fn a_name_is_text_in_a_page_and_in_its_file_name() {
    let sandbox = hostile();
    sandbox.run("report --out out").ok();
    let files = sandbox.files("out");
    assert_eq!(files.len(), 5);
    for page in files.iter().filter(|file| file.extension().unwrap() != "json") {
        let text = std::fs::read_to_string(page).unwrap();
        // In Markdown, what stands between backticks is code.
        let is_markdown = page.extension().unwrap() == "md";
        let mut outside_code = text.split('`').step_by(if is_markdown { 2 } else { 1 });
        assert!(!outside_code.any(|piece| piece.contains("<img")), "{page:?}");
        assert!(!is_markdown || !text.contains('\u{1b}'));
    }
}

#[test]
fn a_closed_pipe_is_no_error() {
    let sandbox = hostile();
    let mut child = sandbox.command("sql 'select 1'").stdout(Stdio::piped()).spawn().unwrap();
    drop(child.stdout.take());
    assert_eq!(child.wait().unwrap().code(), Some(0));
}
