//! The records that a console exporter wrote among an application's other output.
//!
//! Java's `logging-otlp` writes a line of OTLP behind the logger's prefix. Python's exporter writes an
//! indented object. Docker or kubectl may have put a prefix of their own before every line.

use super::{MAX_RECORD, too_large};
use crate::traces::console;
use crate::{Rows, Unreadable, document, json};

const JAVAS_SUMMARIES: &str = "it is the output of the Java SDK's `console` exporter, which has no times and no \
                               parents; set OTEL_TRACES_EXPORTER=logging-otlp";
/// How the second line of each of Python's records begins.
const PYTHON_SPAN: &str = "    \"name\": ";
const PYTHON_METRICS: &str = "    \"resource_metrics\": [";

/// The record on a line that holds a whole one.
fn whole_record(line: &str) -> Option<&str> {
    let starts =
        ["{\"resource\":", "{\"resourceSpans\":", "{\"resourceMetrics\":", "{\"name\": \""];
    let at = starts.iter().filter_map(|start| line.find(start)).min()?;
    let (prefix, record) = line.split_at(at);
    let is_span = !record.starts_with("{\"name\"") || record.contains("\"context\": {\"trace_id\"");
    // A logger's prefix has no quoted keys, as the JSON around an inner object has.
    let is_alone = prefix.is_empty() || (prefix.ends_with([' ', '\t']) && !prefix.contains("\":"));
    (is_span && is_alone).then_some(record)
}

/// The length of the prefix, if these two lines open one of Python's records.
fn python_prefix(first: &str, second: &str) -> Option<usize> {
    let prefix = first.strip_suffix('{')?;
    let key = second.get(prefix.len()..)?;
    let is_nested = !prefix.is_empty() && (prefix.trim().is_empty() || prefix.ends_with("\": "));
    let is_known = key.starts_with(PYTHON_SPAN) || key.starts_with(PYTHON_METRICS);
    (is_known && !is_nested).then_some(prefix.len())
}

/// Whether a file that starts with this text is such a log. Plain OTLP lines are not, since each of
/// their lines must be a record.
pub fn is_log(start: &str) -> bool {
    let lines = Vec::from_iter(start.lines().map(str::trim_end));
    let is_logged = |line: &&str| {
        whole_record(line).is_some_and(|record| match record.len() == line.len() {
            true => record.starts_with("{\"resource\":") || record.starts_with("{\"name\""),
            false => line.trim_start().len() > record.len(),
        })
    };
    let is_python = start.contains("\"trace_id\": \"0x") || start.contains("\"data\": {");
    lines.iter().any(|line| is_logged(line) || is_javas_summary(line))
        || (is_python && lines.windows(2).any(|pair| python_prefix(pair[0], pair[1]).is_some()))
}

fn is_javas_summary(line: &str) -> bool {
    line.contains("' : ") && line.contains(" [tracer: ")
}

/// Reads one log, a line at a time.
#[derive(Default)]
pub struct Reader {
    previous: String,
    /// The length of the prefix and the text so far, of a record of Python's that has not ended yet.
    open: Option<(usize, String)>,
    has_records: bool,
    has_summaries: bool,
}

impl Reader {
    pub fn read_line(&mut self, line: &str, rows: &mut Rows) -> Result<(), Unreadable> {
        let line = line.trim_end();
        let prefix = python_prefix(&self.previous, line)
            .filter(|&prefix| self.open.as_ref().is_none_or(|(own, _)| prefix <= *own));
        self.previous = if line.ends_with('{') { line.into() } else { String::new() };
        if let Some(prefix) = prefix {
            let before = self.open.replace((prefix, format!("{{\n{}\n", &line[prefix..])));
            return before
                .map_or(Ok(()), |_| Err("the record before this one is cut short".into()));
        }
        if let Some((prefix, mut text)) = self.open.take() {
            let rest = line.get(prefix..).unwrap_or_default();
            if rest == "}" {
                return self.read_python(&(text + "}"), rows);
            }
            // A line that is not indented is another thread's.
            if rest.starts_with("    ") {
                text += &with_quoted_floats(rest);
            }
            if text.len() > MAX_RECORD {
                return Err(too_large());
            }
            self.open = Some((prefix, text));
        } else if let Some(record) = whole_record(line) {
            self.has_records = true;
            // A logger may end the line with a colour code or fields of its own.
            let end = record.rfind('}').filter(|&end| !record[end..].contains('"'));
            return document::read(
                &record.as_bytes()[..end.map_or(record.len(), |end| end + 1)],
                rows,
            );
        }
        self.has_summaries |= is_javas_summary(line);
        Ok(())
    }

    fn read_python(&mut self, text: &str, rows: &mut Rows) -> Result<(), Unreadable> {
        if text.lines().nth(1) == Some(PYTHON_METRICS) {
            self.has_records = true;
            let metrics = serde_json::from_str::<console::Metrics>(text);
            metrics.map_err(|error| json::unreadable(&error))?.read(rows);
        } else if text.contains("\n    \"context\": {") {
            self.has_records = true;
            document::read(text.as_bytes(), rows)?;
        }
        Ok(())
    }

    pub fn is_within_record(&self) -> bool {
        self.open.is_some()
    }

    /// Why the file cannot be used, if it had no record.
    pub fn refusal(&self) -> Option<&'static str> {
        let cause = if self.has_summaries { JAVAS_SUMMARIES } else { super::text::UNKNOWN };
        (!self.has_records && !self.is_within_record()).then_some(cause)
    }
}

/// A line with its end. Python writes NaN and the infinities as bare words, which JSON does not allow.
fn with_quoted_floats(line: &str) -> String {
    let value = line.trim_end_matches(',');
    match value.rsplit_once(' ') {
        Some((head, word @ ("NaN" | "Infinity" | "-Infinity"))) => {
            format!("{head} \"{word}\"{}\n", &line[value.len()..])
        }
        _ => format!("{line}\n"),
    }
}
