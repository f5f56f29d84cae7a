//! This run's command line, for the commands that its output suggests.

use gpublame_telemetry::text::shell_word;

/// The flags that choose the store and shape a query, but for its window.
const REPEATED_FLAGS: [&str; 10] = [
    "--store",
    "--config",
    "--tz",
    "--budget",
    "--objective",
    "--root",
    "--model",
    "--where",
    "--by",
    "--sample-rate",
];

fn arguments() -> impl Iterator<Item = String> {
    std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned())
}

/// Those of this run's flags that another command needs in order to give the same answer, each after a space.
pub fn query_flags() -> String {
    let (mut arguments, mut flags) = (arguments(), String::new());
    while let Some(argument) = arguments.next() {
        let (name, value) = argument
            .split_once('=')
            .map_or((&*argument, None), |(name, value)| (name, Some(value)));
        if REPEATED_FLAGS.contains(&name) {
            let value = value.map(String::from).or_else(|| arguments.next()).unwrap_or_default();
            let separator = if value.starts_with('-') { '=' } else { ' ' };
            flags += &format!(" {name}{separator}{}", shell_word(&value));
        }
    }
    flags
}

/// This run's command, as it would be typed, but for a webhook's address.
pub fn as_typed() -> String {
    let mut arguments = arguments();
    let mut words = vec!["gpublame".to_owned()];
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--webhook" => drop(arguments.next()),
            _ if argument.starts_with("--webhook=") => {}
            _ => words.push(shell_word(&argument)),
        }
    }
    words.join(" ")
}
