//! This run's command line, for the commands that its output suggests.

use std::path::Path;

use gpublame_telemetry::text::shell_word;

/// The flags that shape a query, but for its window.
const REPEATED_FLAGS: &[&str] = &[
    "--tz",
    "--slo",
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

/// The flags that name a store and a config from any folder and in any environment, each after a space.
pub fn place_flags(store: &Path, config: Option<&Path>) -> String {
    let flag = |name: &str, path: &Path| {
        let is_url = path.to_string_lossy().contains("://");
        let absolute = std::path::absolute(path).ok().filter(|_| !is_url);
        format!(" {name} {}", shell_word(&absolute.as_deref().unwrap_or(path).to_string_lossy()))
    };
    flag("--store", store) + &config.map(|path| flag("--config", path)).unwrap_or_default()
}

/// Adds flags to each command in backticks that reads or fills the store.
pub fn completed(text: &str, flags: &str) -> String {
    const ON_THE_STORE: [&str; 7] =
        ["analyze", "breaches", "doctor", "gpus", "import", "plan", "sql"];
    let complete = |(at, piece): (usize, &str)| {
        let command = piece.strip_prefix("gpublame ").and_then(|rest| rest.split(' ').next());
        let is_command = at % 2 == 1 && command.is_some_and(|name| ON_THE_STORE.contains(&name));
        format!("{piece}{}", if is_command { flags } else { "" })
    };
    Vec::from_iter(text.split('`').enumerate().map(complete)).join("`")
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
