//! A command that gpublame suggests works in another folder, with none of its variables set.

use std::process::Command;

use crate::blame::with_a_slow_quarter_hour;
use crate::support::*;

/// Runs the first command in a text that begins so, as a shell elsewhere would.
pub fn paste(text: &str, start: &str) -> Run {
    let at = text.find(start).unwrap_or_else(|| panic!("no `{start}` in: {text}"));
    let line = text[at + "gpublame".len()..].split(['`', '\n']).next().unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("\"$0\"{line}"), env!("CARGO_BIN_EXE_gpublame")]);
    Run::of(shell.current_dir("/").env_remove("GPUBLAME_STORE").env_remove("GPUBLAME_CONFIG"))
}

#[test]
fn a_suggested_command_keeps_the_store_the_config_and_the_query() {
    let sandbox = with_a_slow_quarter_hour();
    std::fs::rename(sandbox.path("store"), sandbox.path("my $tore")).unwrap();
    sandbox.configure("budget = \"7s\"");
    let run = |line: &str| sandbox.run(&format!("{line} --store 'my $tore'"));
    paste(&run("analyze").ok(), "gpublame explain").says(0, &["budget of 7 s"]);
    paste(&run("alerts --budget 7500ms").ok(), "gpublame analyze").says(0, &["missed 7.5 s"]);
    run("report --out out").ok();
    paste(&sandbox.read("out/incident-1.md"), "gpublame analyze").says(0, &["missed 7 s"]);

    sandbox.write("odd", span(900, 1, 0, "verify", 0, -5).request());
    run("import odd").ok();
    paste(&run("doctor").ok(), "gpublame sql").says(0, &["gateway"]);
}
