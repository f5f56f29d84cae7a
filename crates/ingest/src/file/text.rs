//! The text formats: JSON, JSON lines, application logs, Prometheus's text, and the CSV of nvidia-smi
//! and of Grafana.

use std::io::{BufRead, Read};

use serde::de::IgnoredAny;

use super::unwrap::Peeked;
use super::{Import, MAX_RECORD, Stop, app_log, other_tools, read_whole, too_large};
use crate::gpu::{grafana, prometheus_text, smi};
use crate::{Rows, Unreadable, document};

pub const UNKNOWN: &str = "its format is not one that gpublame reads: OTLP (JSON or protobuf), Jaeger, Tempo or \
                           Zipkin JSON, a console exporter's output, Prometheus text or query results, or \
                           the CSV of nvidia-smi or Grafana";
/// How many lines with text may stand above the data as a title.
const MAX_TITLE: usize = 10;

pub fn read<E>(input: Peeked, import: &mut Import<E>) -> Result<(), Stop<E>> {
    let start = String::from_utf8_lossy(&input.start).into_owned();
    let old_mac = !start.contains('\n') && start.contains('\r');
    let end = if old_mac { b'\r' } else { b'\n' };
    let first: Vec<&str> = start
        .split(end as char)
        .map(str::trim)
        .filter(|l| !l.is_empty())
        .take(MAX_TITLE + 2)
        .collect();
    let mut lines = Lines { input: input.into_reader(), end, number: 0, text: Vec::new() };

    if first.is_empty() {
        Err(Unreadable::from("it is empty").into())
    } else if app_log::is_log(&start) && !opens_document(&first) {
        read_log(lines, import)
    } else if first.iter().any(|line| prometheus_text::is_line(line)) {
        lines.skip_title(|line| {
            line.starts_with('#') || line.contains("=\"") || line.starts_with("DCGM_")
        })?;
        // The format ends every line with a newline, so a line without one may have lost digits.
        lines.each(import, |line, ended, rows| {
            match prometheus_text::read_line(&String::from_utf8_lossy(line), rows)? {
                Err(_) if !ended => Ok(Line::Torn),
                read => Ok(Line::Read(read)),
            }
        })
    } else if first.iter().any(|line| opens_json(line)) {
        lines.skip_title(opens_json)?;
        read_json(lines, import)
    } else if smi::has_header(&first) || import.rows.options.columns.is_some() {
        read_smi(&first, lines, import)
    } else if let Some(advice) = other_tools::recognise(&first) {
        Err(Unreadable::from(advice).into())
    } else if let Some(mut reader) = grafana::Reader::recognise(&first, import.rows.options) {
        lines.skip_title(|_| true)?;
        lines.each(import, |line, _, rows| {
            reader.read_line(&String::from_utf8_lossy(line), rows).map(Line::Read)
        })
    } else {
        read_smi(&first, lines, import)
    }
}

fn read_smi<E>(
    first: &[&str],
    mut lines: Lines<impl BufRead>,
    import: &mut Import<E>,
) -> Result<(), Stop<E>> {
    let Some(mut reader) = smi::Reader::recognise(first, import.rows.options) else {
        // An application may have logged a lot before its first span.
        return read_log(lines, import);
    };
    lines.skip_title(|_| true)?;
    lines.each(import, |line, ended, rows| {
        let line = String::from_utf8_lossy(line);
        Ok(if !ended && reader.is_torn(&line) {
            Line::Torn
        } else {
            Line::Read(reader.read_line(&line, rows)?)
        })
    })?;
    Ok(reader.finish(&mut import.rows)?)
}

fn read_log<E>(mut lines: Lines<impl BufRead>, import: &mut Import<E>) -> Result<(), Stop<E>> {
    let mut reader = app_log::Reader::default();
    lines.skip_title(|_| true)?;
    lines.each(import, |line, ended, rows| {
        Ok(match reader.read_line(&String::from_utf8_lossy(line), rows) {
            Err(_) if !ended => Line::Torn,
            read => Line::Read(read),
        })
    })?;
    if reader.is_within_record() {
        import.outcome.torn = Some("at its end".into());
    }
    reader.refusal().map_or(Ok(()), |cause| Err(Unreadable::from(cause).into()))
}

/// Whether the first line opens a JSON document of many lines, which is no record of a console exporter.
fn opens_document(first: &[&str]) -> bool {
    let [line, next, ..] = first else { return false };
    let is_record = line.starts_with("{\"resource\":")
        || (*line == "{"
            && ["\"name\": ", "\"resource_metrics\": "].iter().any(|key| next.starts_with(key)));
    opens_json(line) && is_cut(line.as_bytes()) && !is_record
}

fn is_cut(text: &[u8]) -> bool {
    let mut values = serde_json::Deserializer::from_slice(text).into_iter::<IgnoredAny>();
    values.find_map(Result::err).is_some_and(|error| error.is_eof())
}

fn opens_json(line: &str) -> bool {
    line.starts_with('{')
        || line
            .strip_prefix('[')
            .is_some_and(|rest| rest.is_empty() || rest.trim_start().starts_with(['{', '[', ']']))
}

fn read_json<E>(mut lines: Lines<impl BufRead>, import: &mut Import<E>) -> Result<(), Stop<E>> {
    let first_line = lines.number;
    // A first line that stays open begins a document of many lines, unless it was cut short and
    // the next line starts a request of its own.
    if is_cut(lines.text.trim_ascii_end()) && !lines.input.fill_buf()?.starts_with(b"{\"resource") {
        read_whole(&mut lines.input, &mut lines.text)?;
        let text = lines.text.trim_ascii_end();
        let read = document::read(text.strip_suffix(b"\n```").unwrap_or(text), &mut import.rows);
        return Ok(read.map_err(|error| Unreadable {
            line: error.line.map(|n| n + first_line - 1),
            ..error
        })?);
    }
    lines.each(import, |line, ended, rows| {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii_end();
        Ok(match document::read(line, rows) {
            Err(_) if !ended && is_cut(line) => Line::Torn,
            read => Line::Read(read),
        })
    })
}

enum Line {
    Read(Result<(), Unreadable>),
    Torn,
}

struct Lines<R> {
    input: R,
    end: u8,
    number: usize,
    /// The current line, with its end.
    text: Vec<u8>,
}

impl<R: BufRead> Lines<R> {
    fn advance<E>(&mut self) -> Result<bool, Stop<E>> {
        self.text.clear();
        self.number += 1;
        let read =
            self.input.by_ref().take(MAX_RECORD as u64 + 1).read_until(self.end, &mut self.text);
        match read.map_err(Stop::<E>::from) {
            Err(Stop::Input(error)) => Err(self.here(error).into()),
            _ if self.text.len() > MAX_RECORD => Err(self.here(too_large()).into()),
            _ => Ok(!self.text.is_empty()),
        }
    }

    fn here(&self, error: Unreadable) -> Unreadable {
        Unreadable { line: Some(self.number), ..error }
    }

    /// Moves to the first line that is data.
    fn skip_title<E>(&mut self, is_data: impl Fn(&str) -> bool) -> Result<(), Stop<E>> {
        while self.advance()?
            && !is_data(String::from_utf8_lossy(&self.text[..self.text.len().min(4096)]).trim())
        {
        }
        Ok(())
    }

    /// Reads the current line and all after it. `read` is told whether the line has its end.
    fn each<E>(
        mut self,
        import: &mut Import<E>,
        mut read: impl FnMut(&[u8], bool, &mut Rows) -> Result<Line, Unreadable>,
    ) -> Result<(), Stop<E>> {
        loop {
            let ended = self.text.last() == Some(&self.end);
            // Text that was copied from a chat or a ticket ends with its fence.
            let text = if self.text.trim_ascii() == b"```" { &[] } else { &self.text[..] };
            match read(text, ended, &mut import.rows).map_err(|error| self.here(error))? {
                Line::Read(outcome) => import.record(outcome.map_err(|error| self.here(error)))?,
                Line::Torn => import.outcome.torn = Some(format!("line {}", self.number)),
            }
            if !self.advance()? {
                return Ok(());
            }
        }
    }
}
