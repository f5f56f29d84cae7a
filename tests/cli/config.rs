//! The config file, and the help.

use crate::support::*;

#[test]
fn the_printed_settings_are_all_that_there_are_and_each_can_be_set() {
    let sandbox = crate::blame::with_a_slow_quarter_hour();
    // The commands that alerts suggest name the config's file.
    sandbox.configure("");
    let (template, before) =
        (sandbox.run("config").ok(), [sandbox.json("analyze"), sandbox.json("alerts")]);
    let is_setting = |line: &&str| {
        line.starts_with('#') && !line.starts_with("# ") && !line.starts_with("#end_span")
    };
    sandbox.configure(
        &template
            .lines()
            .map(|line| if is_setting(&line) { &line[1..] } else { line })
            .collect::<Vec<_>>()
            .join("\n"),
    );
    assert_eq!([sandbox.json("analyze"), sandbox.json("alerts")], before);

    let tables = template
        .lines()
        .map(|line| line.trim_start_matches('#'))
        .filter(|line| line.starts_with('[') && *line != "[prices]");
    for table in tables.chain([""]) {
        sandbox.configure(&format!("{table}\nqqqq = 1"));
        let refusal = sandbox.run("config").err;
        let known: Vec<&str> =
            refusal.split('`').skip(3).step_by(2).filter(|key| !key.contains(' ')).collect();
        assert!(!known.is_empty(), "{refusal}");
        for key in known {
            assert!(
                [format!("#{key} ="), format!("{key}]"), format!("[{key}."), format!(".{key}.")]
                    .iter()
                    .any(|form| template.contains(form)),
                "{key}"
            );
        }
    }
}

#[test]
fn an_unknown_key_is_pointed_at_with_the_right_one_and_no_value_is_quoted() {
    let sandbox = Sandbox::new();
    let mistakes = [
        ("\nbudjet = \"5s\"", "line 2: `budjet` is not known; did you mean `budget`?"),
        (
            "[alerts]\nweb_hook = \"http://localhost/hunter2\"",
            "line 2: `web_hook` is not known; did you mean `webhook`?",
        ),
        ("[alerts.temprature]", "did you mean `temperature`?"),
        ("retention = \"30d\"", "line 1: `retention` belongs under [store]"),
        ("[store]\nbudget = \"5s\"", "`budget` belongs above the first table"),
        ("budget = 8", "line 1: `8` is not a duration"),
    ];
    for (toml, says) in mistakes {
        sandbox.configure(toml);
        let run = sandbox.run("analyze");
        run.says(1, &["config.toml", says]);
        assert!(!run.err.contains("hunter2"));
    }
}

#[test]
fn every_help_has_an_example() {
    let sandbox = Sandbox::new();
    let commands = |parent: &str| {
        let help = sandbox.run(&format!("{parent} --help")).ok();
        let lines = help
            .split("Commands:\n")
            .nth(1)
            .unwrap()
            .lines()
            .take_while(|line| !line.is_empty())
            .filter(|line| !line.starts_with("   "));
        lines
            .map(|line| format!("{parent} {}", line.split_whitespace().next().unwrap()))
            .filter(|command| !command.ends_with("help"))
            .collect::<Vec<_>>()
    };
    let all = [commands(""), commands("export")].concat();
    assert!(all.len() > 20);
    for command in all {
        sandbox
            .run(&format!("{command} --help"))
            .says(0, &[&format!("  gpublame {}", command.trim())]);
    }
}
