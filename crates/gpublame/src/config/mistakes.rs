//! Says what is wrong with a config. A line's value is never quoted, since it may be a secret.

/// A key less similar than this to a known one gets no suggestion.
const ALIKE: f64 = 0.75;

/// The part of the error message that follows the file's name.
pub fn explain(error: &toml::de::Error, text: &str) -> String {
    let line = error
        .span()
        .map(|span| format!(", line {}", 1 + text[..span.start].matches('\n').count()))
        .unwrap_or_default();
    let message = error.message().trim();
    let mut quoted = message.split('`').skip(1).step_by(2);
    let Some(wrong) = quoted.next().filter(|_| message.starts_with("unknown ")) else {
        return format!("{line}: {message}");
    };
    let likeness =
        |known: &str| strsim::jaro_winkler(&wrong.to_lowercase().replace('-', "_"), known);
    let nearest = quoted
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
        .filter(|known| likeness(known) >= ALIKE);
    match (table_of(wrong), nearest) {
        (Some(table), _) if message.starts_with("unknown field") => {
            format!("{line}: `{wrong}` belongs {table}")
        }
        (_, Some(nearest)) => format!("{line}: `{wrong}` is not known; did you mean `{nearest}`?"),
        _ => format!("{line}: {message}; `gpublame config` lists every setting"),
    }
}

/// The tables of the config template in which a key occurs.
fn table_of(key: &str) -> Option<String> {
    let mut table = "above the first table".to_owned();
    super::TEMPLATE.lines().filter_map(|line| line.strip_prefix('#').or(Some(line))).find_map(
        |line| {
            if line.starts_with('[') {
                table = format!("under {line}");
            }
            line.strip_prefix(key).filter(|rest| rest.starts_with(" =")).map(|_| table.clone())
        },
    )
}
