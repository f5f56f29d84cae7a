//! Prometheus's text format, as dcgm-exporter serves it.
//!
//! The `prometheus-parse` crate drops lines in silence, so the few rules are written out here.

use gpublame_telemetry::Attributes;
use gpublame_telemetry::time::{MILLISECOND, SECOND, plausible};

use super::series::{self, Labels};
use crate::{Rows, Unreadable};

struct Line<'a> {
    name: &'a str,
    labels: Attributes,
    value: f64,
    time_ns: Option<i64>,
}

/// Whether a line is one that only this format has.
pub fn is_line(line: &str) -> bool {
    let line = line.trim();
    line.starts_with("# HELP ")
        || line.starts_with("# TYPE ")
        || (line.contains("=\"") && parse(line).is_ok())
}

/// Reads one line. The outer error holds for the whole input, the inner for this line.
pub fn read_line(text: &str, rows: &mut Rows) -> Result<Result<(), Unreadable>, Unreadable> {
    let text = text.trim();
    if text.is_empty() || text.starts_with('#') {
        return Ok(Ok(()));
    }
    let line = match parse(text) {
        Ok(line) => line,
        Err(cause) => return Ok(Err(cause.into())),
    };
    let labels = Labels { own: &line.labels, resource: &[] };
    match series::resolve(line.name, labels, rows.options).map_err(|_| super::NO_HOST)? {
        Some(series) => series.add(
            line.time_ns.or(rows.options.at).ok_or(super::NO_TIME)?,
            Some(line.value),
            rows,
        ),
        None => rows.tally.other_points += 1,
    }
    Ok(Ok(()))
}

/// Reads `NAME{gpu="0"}`, where either part may be missing.
pub fn selector(text: &str) -> Option<(&str, Attributes)> {
    let Some((name, rest)) = text.split_once('{') else { return Some((text, vec![])) };
    Some((name.trim(), labels(rest).ok()?.0))
}

fn parse(line: &str) -> Result<Line<'_>, &'static str> {
    let end =
        line.find(|c: char| !c.is_ascii_alphanumeric() && !"_:.".contains(c)).unwrap_or(line.len());
    let (name, rest) = line.split_at(end);
    let (labels, rest) = rest.trim_start().strip_prefix('{').map_or(Ok((vec![], rest)), labels)?;
    let mut words = rest.split_whitespace().take_while(|word| *word != "#");
    let value = words.next().and_then(|word| word.parse().ok()).filter(|_| !name.is_empty());
    let value = value.ok_or("expected a metric's name, its labels and a number")?;
    let time_ns = words.next().map(instant).transpose()?;
    Ok(Line { name, labels, value, time_ns })
}

/// Prometheus writes milliseconds and OpenMetrics seconds. Only one of the two gives a real date.
fn instant(word: &str) -> Result<i64, &'static str> {
    let number: f64 = word.parse().map_err(|_| "what follows the value is not a timestamp")?;
    let read = |unit: i64| {
        ((number * (unit / MILLISECOND) as f64).round() as i64).saturating_mul(MILLISECOND)
    };
    [read(MILLISECOND), read(SECOND)]
        .into_iter()
        .find(|&ns| plausible(ns))
        .ok_or("the timestamp is impossible")
}

/// Reads up to the closing brace.
fn labels(mut rest: &str) -> Result<(Attributes, &str), &'static str> {
    const BAD: &str = "expected labels such as {gpu=\"0\"}";
    let mut labels = Vec::new();
    loop {
        rest = rest.trim_start_matches([' ', '\t', ',']);
        if let Some(after) = rest.strip_prefix('}') {
            return Ok((labels, after));
        }
        let (key, after) = rest.split_once('=').ok_or(BAD)?;
        let mut chars = after.trim_start().strip_prefix('"').ok_or(BAD)?.chars();
        let mut value = String::new();
        loop {
            match chars.next().ok_or(BAD)? {
                '"' => break,
                '\\' => {
                    value.push(chars.next().map(|c| if c == 'n' { '\n' } else { c }).ok_or(BAD)?)
                }
                c => value.push(c),
            }
        }
        labels.push((key.trim().to_owned(), value));
        rest = chars.as_str();
    }
}
