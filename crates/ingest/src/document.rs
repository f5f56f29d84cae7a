//! One JSON document of any supported kind, told apart by its keys.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{DeserializeOwned, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::gpu::prometheus_json::Answer;
use crate::json::{self, List};
use crate::otlp::json::{ResourceMetrics, ResourceSpans};
use crate::traces::{console, jaeger, zipkin};
use crate::{Rows, Unreadable};

const UNKNOWN: &str = "this JSON is not OTLP, a Jaeger, Tempo or Zipkin trace, a console exporter's span, \
                       or the answer to a Prometheus query";
const TEMPO_SEARCH: &str = "it is the answer to a search in Tempo, which holds no whole trace; \
                            fetch the traces with `gpublame import --tempo URL --since TIME`";
const TRITON_FILE: &str = "it is Triton's own trace file, which has no trace ids and no time of day; \
                           start Triton with `--trace-config mode=opentelemetry`";

/// A value that is an object in one format and a list in another.
#[derive(Debug)]
pub enum Either<O, I> {
    Object(O),
    List(Vec<I>),
}

impl<'de, O: Deserialize<'de>, I: Deserialize<'de>> Deserialize<'de> for Either<O, I> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Shape<O, I>(std::marker::PhantomData<(O, I)>);
        impl<'de, O: Deserialize<'de>, I: Deserialize<'de>> Visitor<'de> for Shape<O, I> {
            type Value = Either<O, I>;
            fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.write_str("an object or a list")
            }
            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                O::deserialize(MapAccessDeserializer::new(map)).map(Either::Object)
            }
            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(list)).map(Either::List)
            }
        }
        from.deserialize_any(Shape(std::marker::PhantomData))
    }
}

/// The keys of all formats side by side. `serde(flatten)` would lose the place of an error.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Object {
    #[serde(alias = "batches", alias = "resource_spans")]
    resource_spans: Option<Vec<ResourceSpans>>,
    #[serde(alias = "resource_metrics")]
    resource_metrics: Option<Vec<ResourceMetrics>>,
    resource_logs: Option<Vec<IgnoredAny>>,
    /// The envelopes of Tempo's API v2 and Jaeger's API v3.
    #[serde(alias = "trace")]
    result: Option<Box<Document>>,
    /// Jaeger's list of traces, or Prometheus's answer.
    data: Option<Either<Answer, jaeger::Trace>>,
    /// A Jaeger trace with no envelope.
    spans: Option<Vec<jaeger::Span>>,
    processes: jaeger::Processes,
    /// What Prometheus, and Jaeger, say of a query that failed.
    error: Option<serde_json::Value>,
    error_type: Option<IgnoredAny>,
    errors: List<serde_json::Value>,
}

/// An object, or a list of them, or Zipkin's lists of spans.
#[derive(Debug, Deserialize)]
pub struct Document(Either<Object, Box<serde_json::value::RawValue>>);

impl Document {
    /// Reads a document that was parsed from `text`.
    fn read_from(self, text: &[u8], rows: &mut Rows) -> Result<(), Unreadable> {
        match &self.0 {
            Either::Object(object) if !object.has_data() && object.failure().is_none() => {
                read_bare(text, rows)
            }
            _ => self.read(rows),
        }
    }

    fn read(self, rows: &mut Rows) -> Result<(), Unreadable> {
        match self.0 {
            Either::Object(object) => object.read(rows),
            Either::List(items) => read_list(&items, rows),
        }
    }
}

/// Reads an object that has no envelope, as the SDKs' logging exporters write them.
fn read_bare(text: &[u8], rows: &mut Rows) -> Result<(), Unreadable> {
    fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T, Unreadable> {
        serde_json::from_slice(text).map_err(|error| json::unreadable(&error))
    }
    let keys: BTreeMap<String, IgnoredAny> = parse(text)?;
    let has = |names: &[&str]| names.iter().any(|name| keys.contains_key(*name));
    match () {
        _ if has(&["scopeSpans", "scope_spans", "instrumentationLibrarySpans"]) => {
            parse::<ResourceSpans>(text)?.read(rows)
        }
        _ if has(&["scopeMetrics", "scope_metrics"]) => parse::<ResourceMetrics>(text)?.read(rows),
        _ if has(&["scopeLogs", "scope_logs"]) => rows.tally.log_batches += 1,
        _ if has(&["context"]) && has(&["start_time"]) => parse::<console::Span>(text)?.read(rows),
        _ if has(&["traces"]) => return Err(TEMPO_SEARCH.into()),
        _ if has(&["id"]) && has(&["timestamps", "model_name"]) => return Err(TRITON_FILE.into()),
        _ => return Err(UNKNOWN.into()),
    }
    Ok(())
}

fn read_list(
    items: &[Box<serde_json::value::RawValue>],
    rows: &mut Rows,
) -> Result<(), Unreadable> {
    let mut spans = Vec::new();
    for (at, item) in items.iter().enumerate() {
        let in_item =
            |error| format!("item {} of the list: {}", at + 1, json::unreadable(&error).cause);
        // Each level of a list is parsed on its own, so the parser's limit on depth is applied here.
        serde_json::from_str::<serde_json::Value>(item.get()).map_err(in_item)?;
        if zipkin::is_span(item.get()) {
            spans.push(serde_json::from_str(item.get()).map_err(in_item)?);
        } else {
            let document: Document = serde_json::from_str(item.get()).map_err(in_item)?;
            document.read_from(item.get().as_bytes(), rows)?;
        }
    }
    zipkin::read(spans, rows);
    Ok(())
}

impl Object {
    fn has_data(&self) -> bool {
        let is_otlp = self.resource_spans.is_some()
            || self.resource_metrics.is_some()
            || self.resource_logs.is_some();
        is_otlp || self.result.is_some() || self.data.is_some() || self.spans.is_some()
    }

    fn failure(&self) -> Option<String> {
        const FAILURE: &str = "it is a server's error, not data";
        let error = self.error.as_ref().or(self.errors.0.first())?;
        // An application's log has errors too, whose text may be about a person.
        let is_of_a_query = self.error_type.is_some() || error.get("msg").is_some();
        Some(match is_of_a_query {
            true => format!("{FAILURE}: {}", json::text(error.clone())),
            false => FAILURE.into(),
        })
    }

    fn read(self, rows: &mut Rows) -> Result<(), Unreadable> {
        if !self.has_data() {
            return Err(self.failure().unwrap_or(UNKNOWN.into()).into());
        }
        self.resource_spans.into_iter().flatten().for_each(|group| group.read(rows));
        self.resource_metrics.into_iter().flatten().for_each(|group| group.read(rows));
        rows.tally.log_batches += self.resource_logs.map_or(0, |logs| logs.len());
        if let Some(spans) = self.spans {
            jaeger::Trace::new(spans, self.processes).read(rows);
        }
        match self.data {
            Some(Either::List(traces)) => traces.into_iter().for_each(|trace| trace.read(rows)),
            Some(Either::Object(answer)) => answer.read(rows)?,
            None => {}
        }
        self.result.map_or(Ok(()), |inner| inner.read(rows))
    }
}

/// Reads text that holds one document, or several one after the other.
pub fn read(text: &[u8], rows: &mut Rows) -> Result<(), Unreadable> {
    let mut documents = serde_json::Deserializer::from_slice(text).into_iter::<Document>();
    loop {
        let start = documents.byte_offset();
        let Some(document) = documents.next() else { return Ok(()) };
        let own = text[start..documents.byte_offset()].trim_ascii_start();
        let document = document.map_err(|error| json::unreadable(&error))?;
        // OTLP's empty request.
        if !own.iter().filter(|b| !b.is_ascii_whitespace()).eq(b"{}") {
            let line = || {
                1 + text[..documents.byte_offset() - own.len()]
                    .iter()
                    .filter(|&&b| b == b'\n')
                    .count()
            };
            document
                .read_from(own, rows)
                .map_err(|error| Unreadable { line: Some(line()), ..error })?;
        }
    }
}
