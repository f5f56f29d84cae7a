//! The log record of format 1, frozen. Format 2 has the same, with links and keys among the attributes.
//!
//! postcard writes fields in order and with no names, so these structs are the format: never change
//! them. They borrow no type from the live rows. A row that gains a field needs a new record beside
//! this one, under a new format number, and this file stops compiling until that is decided.

use std::error::Error;
use std::sync::Arc;

use gpublame_telemetry::{self as live, Batch, Field, Kind, SpanId, TraceId, Values};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// The kinds of span, by their numbers in a record.
const KINDS: [Kind; 6] =
    [Kind::Unspecified, Kind::Internal, Kind::Server, Kind::Client, Kind::Producer, Kind::Consumer];

/// A sample's readings, in the order in which a record holds them.
const FIELDS: [Field; Field::ALL.len()] = [
    Field::Util,
    Field::EngineActive,
    Field::MemCopyUtil,
    Field::SmOccupancy,
    Field::VramUsed,
    Field::VramFree,
    Field::VramReserved,
    Field::VramTotal,
    Field::Temp,
    Field::SlowdownTemp,
    Field::Power,
    Field::PowerLimit,
    Field::SmClock,
    Field::MaxSmClock,
    Field::ThrottleReasons,
    Field::ThermalViolation,
    Field::PowerViolation,
    Field::Xid,
    Field::AllocatorReserved,
    Field::AllocatorFragmented,
];

#[derive(Serialize, Deserialize)]
struct Record<'a> {
    #[serde(borrow)]
    texts: Vec<&'a str>,
    spans: Vec<Span>,
    #[serde(borrow)]
    samples: Vec<Sample<'a>>,
}

/// Each `u32` but the kind is an index into the record's texts.
#[derive(Serialize, Deserialize)]
struct Span {
    trace_id: [u8; 16],
    span_id: [u8; 8],
    parent: Option<[u8; 8]>,
    follows: bool,
    name: u32,
    service: u32,
    kind: u32,
    start_ns: i64,
    duration_ns: i64,
    odd: bool,
    error: bool,
    weight: Option<f64>,
    marks: Option<Box<[Option<i64>; 5]>>,
    attributes: u32,
    resource: u32,
    dropped_keys: u32,
}

#[derive(Serialize, Deserialize)]
struct Sample<'a> {
    time_ns: i64,
    uuid: Option<&'a str>,
    host: Option<&'a str>,
    index: Option<u32>,
    mig: Option<u32>,
    card: Option<&'a str>,
    pods: Vec<&'a str>,
    /// Each process's pid, name and memory in MiB.
    processes: Vec<(u32, Option<&'a str>, f64)>,
    rejected: u32,
    values: [Option<f64>; 20],
}

pub fn encode(batch: &Batch) -> postcard::Result<Vec<u8>> {
    let (mut indexes, mut texts) = (FxHashMap::<&str, u32>::default(), Vec::new());
    let mut spans = Vec::with_capacity(batch.spans.len());
    for span in &batch.spans {
        spans.push(Span::of(span.with_texts(|_, text| {
            *indexes.entry(text).or_insert_with(|| {
                texts.push(&**text);
                texts.len() as u32 - 1
            })
        })));
    }
    let samples = batch.samples.iter().map(Sample::of).collect();
    postcard::to_stdvec(&Record { texts, spans, samples })
}

pub fn decode(bytes: &[u8]) -> Result<Batch, Box<dyn Error>> {
    let (record, rest): (Record, _) = postcard::take_from_bytes(bytes)?;
    if !rest.is_empty() {
        return Err("it goes on after its rows".into());
    }
    let texts: Vec<Arc<str>> = record.texts.into_iter().map(Arc::from).collect();
    let spans = record.spans.into_iter().map(|span| span.live(&texts)).collect::<Option<_>>();
    Ok(Batch {
        spans: spans.ok_or("a span names a text or a kind that does not exist")?,
        samples: record.samples.into_iter().map(Sample::live).collect(),
    })
}

impl Span {
    fn of(span: live::Span<u32>) -> Span {
        Span {
            trace_id: span.trace_id.to_bytes(),
            span_id: span.span_id.to_bytes(),
            parent: span.parent.map(SpanId::to_bytes),
            follows: span.follows,
            name: span.name,
            service: span.service,
            kind: KINDS.iter().position(|&kind| kind == span.kind).unwrap_or(0) as u32,
            start_ns: span.start_ns,
            duration_ns: span.duration_ns,
            odd: span.odd,
            error: span.error,
            weight: span.weight,
            marks: span.marks,
            attributes: span.attributes,
            resource: span.resource,
            dropped_keys: span.dropped_keys,
        }
    }

    fn live(self, texts: &[Arc<str>]) -> Option<live::Span> {
        let text = |index: u32| texts.get(index as usize).cloned();
        let span_id = |bytes| SpanId(u64::from_be_bytes(bytes));
        Some(live::Span {
            trace_id: TraceId(u128::from_be_bytes(self.trace_id)),
            span_id: span_id(self.span_id),
            parent: self.parent.map(span_id),
            follows: self.follows,
            name: text(self.name)?,
            service: text(self.service)?,
            kind: *KINDS.get(self.kind as usize)?,
            start_ns: self.start_ns,
            duration_ns: self.duration_ns,
            odd: self.odd,
            error: self.error,
            weight: self.weight,
            marks: self.marks,
            attributes: text(self.attributes)?,
            resource: text(self.resource)?,
            dropped_keys: text(self.dropped_keys)?,
        })
    }
}

impl<'a> Sample<'a> {
    fn of(sample: &'a live::GpuSample) -> Self {
        let live::GpuId { uuid, host, index, mig } = &sample.id;
        let process = |live::Process { pid, name, vram_used_mib }: &'a live::Process| {
            (*pid, name.as_deref(), *vram_used_mib)
        };
        Sample {
            time_ns: sample.time_ns,
            uuid: uuid.as_deref(),
            host: host.as_deref(),
            index: *index,
            mig: *mig,
            card: sample.card.as_deref(),
            pods: sample.pods.iter().map(String::as_str).collect(),
            processes: sample.processes.iter().map(process).collect(),
            rejected: sample.rejected,
            values: FIELDS.map(|field| sample.stated(field)),
        }
    }

    fn live(self) -> live::GpuSample {
        let [uuid, host, card] =
            [self.uuid, self.host, self.card].map(|text| text.map(String::from));
        let id = live::GpuId { uuid, host, index: self.index, mig: self.mig };
        let process = |(pid, name, vram_used_mib): (u32, Option<&str>, f64)| live::Process {
            pid,
            name: name.map(String::from),
            vram_used_mib,
        };
        let mut sample = live::GpuSample::new(self.time_ns, id);
        sample.card = card;
        sample.pods = self.pods.into_iter().map(String::from).collect();
        sample.processes = self.processes.into_iter().map(process).collect();
        sample.rejected = self.rejected;
        for (field, value) in FIELDS.into_iter().zip(self.values) {
            if let Some(value) = value {
                sample.record(field, value);
            }
        }
        sample
    }
}
