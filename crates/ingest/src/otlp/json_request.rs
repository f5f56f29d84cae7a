//! Walks an OTLP/JSON request, which comes from the network and so is never decoded whole.

use serde::Deserialize;
use serde::de::{DeserializeOwned, Deserializer, Error, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::json::{Point, Resource, Span};
use super::{Between, MAX_ITEM_BYTES, MAX_VALUES, OVERSIZED};
use crate::gpu::series::is_gpu_metric;
use crate::{Rows, Unreadable, json};

/// The keys of every level above a span or a point, with their values still as text.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Level<'a> {
    #[serde(borrow, alias = "resource_spans", alias = "batches")]
    resource_spans: Option<&'a RawValue>,
    #[serde(alias = "resource_metrics")]
    resource_metrics: Option<&'a RawValue>,
    resource: Option<&'a RawValue>,
    #[serde(alias = "scope_spans", alias = "scopeMetrics", alias = "scope_metrics")]
    scope_spans: Option<&'a RawValue>,
    #[serde(alias = "instrumentationLibraryMetrics")]
    instrumentation_library_spans: Option<&'a RawValue>,
    #[serde(rename = "spans", alias = "metrics", alias = "dataPoints", alias = "data_points")]
    items: Option<&'a RawValue>,
    name: Option<String>,
    #[serde(alias = "sum")]
    gauge: Option<&'a RawValue>,
    #[serde(alias = "exponentialHistogram", alias = "summary")]
    histogram: Option<&'a RawValue>,
}

/// serde_json's messages quote the values that they stumble on, which may be personal.
fn bad(error: serde_json::Error) -> Unreadable {
    let text = json::unreadable(&error).cause;
    match (text.split_once("invalid type: "), text.rsplit_once(", expected ")) {
        (Some(_), Some((_, expected))) => format!(
            "bad JSON: a value has the wrong type; expected {}",
            expected.replace("struct Level", "an object")
        )
        .into(),
        _ => text.into(),
    }
}

fn level(text: &str) -> Result<Level<'_>, Unreadable> {
    if text.trim_start().starts_with('[') {
        return Err("bad JSON: a list stands where OTLP has an object".into());
    }
    serde_json::from_str(text).map_err(bad)
}

fn each<'a, E: From<Unreadable>>(
    list: Option<&'a RawValue>,
    visit: impl FnMut(&'a str) -> Result<(), E>,
) -> Result<(), E> {
    struct Items<'f, F, E>(F, &'f mut Option<E>);
    impl<'a, F: FnMut(&'a str) -> Result<(), E>, E> Visitor<'a> for Items<'_, F, E> {
        type Value = ();

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'a>>(mut self, mut items: A) -> Result<(), A::Error> {
            while let Some(item) = items.next_element::<&RawValue>()? {
                *self.1 = (self.0)(item.get()).err();
                if self.1.is_some() {
                    return Err(A::Error::custom("stopped"));
                }
            }
            Ok(())
        }
    }
    let mut stopped = None;
    let read = list.map_or(Ok(()), |list| list.deserialize_seq(Items(visit, &mut stopped)));
    read.map_err(|error| stopped.unwrap_or_else(|| bad(error).into()))
}

/// Decodes one span, point or resource. It is None if that is past the limits on size.
fn decode<T: DeserializeOwned>(text: &str) -> Result<Option<T>, Unreadable> {
    // An attribute takes two commas. Those within strings count too, so the limit is generous.
    let is_modest = text.len() <= MAX_ITEM_BYTES
        && (text.len() < 4 * MAX_VALUES || text.matches(',').nth(2 * MAX_VALUES).is_none());
    is_modest.then(|| serde_json::from_str(text).map_err(bad)).transpose()
}

/// Reads a request of traces, or else of metrics.
pub fn read<E: From<Unreadable>>(
    body: &[u8],
    is_traces: bool,
    rows: &mut Rows,
    between: Between<E>,
) -> Result<(), E> {
    let request = level(
        std::str::from_utf8(body).map_err(|_| Unreadable::from("bad JSON: it is not UTF-8"))?,
    )?;
    let (own, other) = if is_traces {
        (request.resource_spans, request.resource_metrics)
    } else {
        (request.resource_metrics, request.resource_spans)
    };
    if own.is_none() && other.is_some() {
        return Err(Unreadable::from("traces go to /v1/traces and metrics to /v1/metrics").into());
    }
    each(own, |group| {
        let group = level(group)?;
        let resource: Option<Resource> = decode(group.resource.map_or("{}", RawValue::get))?;
        let labels = resource
            .ok_or_else(|| Unreadable::from(format!("a resource has {OVERSIZED}")))?
            .attributes();
        let resource = rows.resource(labels.clone());
        let mut read_item = |item: &str| {
            if is_traces {
                rows.span(&resource, decode(item)?.ok_or(OVERSIZED).and_then(Span::raw));
                return between(rows);
            }
            let metric = level(item)?;
            let name = metric.name.filter(|name| metric.gauge.is_some() && is_gpu_metric(name));
            each(
                level(metric.gauge.or(metric.histogram).map_or("{}", RawValue::get))?.items,
                |point| {
                    match name
                        .as_ref()
                        .map(|name| Ok::<_, Unreadable>((name, decode::<Point>(point)?)))
                        .transpose()?
                    {
                        Some((name, Some(point))) => point.read(name, &labels, rows),
                        Some((_, None)) => rows.reject_point(OVERSIZED),
                        None => rows.tally.other_points += 1,
                    }
                    between(rows)
                },
            )
        };
        [group.scope_spans, group.instrumentation_library_spans]
            .into_iter()
            .try_for_each(|scopes| each(scopes, |scope| each(level(scope)?.items, &mut read_item)))
    })
}
