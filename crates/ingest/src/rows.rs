//! Where every reader puts what it has read.

use std::collections::BTreeMap;

use gpublame_telemetry::correlation::Link;
use gpublame_telemetry::filter::{AttributeFilter, Resource};
use gpublame_telemetry::time::plausible;
use gpublame_telemetry::{
    Attributes, Batch, Field, GpuId, GpuSample, Process, RawSpan, Span, Values,
};
use jiff::tz::TimeZone;

use crate::gpu::known::KnownGpus;
use crate::gpu::series::{MERGED, UNNAMED};

/// The most pods that one sample names.
const MAX_PODS: usize = 128;

/// A span with its links. A link whose ids are not valid points nowhere, and is left out.
pub(crate) type Linked = (RawSpan, Vec<Link>);

/// The user's settings for what an input may not say itself.
#[derive(Debug, Clone, Default)]
pub struct Options {
    /// The allow-list.
    pub filter: AttributeFilter,
    /// The host of GPU samples that name none.
    pub host: Option<String>,
    /// The time of GPU samples that have none.
    pub at: Option<i64>,
    /// The zone of times that have none.
    pub zone: Option<TimeZone>,
    /// The columns of a CSV file with no header.
    pub columns: Option<Vec<String>>,
}

/// What was read, and what was left out for which reason.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct Tally {
    /// Spans kept.
    pub spans: usize,
    /// GPU samples kept.
    pub samples: usize,
    /// Spans kept in spite of impossible times.
    pub odd_spans: usize,
    /// Spans left out, by reason.
    pub rejected_spans: BTreeMap<&'static str, usize>,
    /// GPU readings left out, by reason.
    pub rejected_points: BTreeMap<&'static str, usize>,
    /// Points of metrics that say nothing of a GPU.
    pub other_points: usize,
    /// Batches of logs, which gpublame has no use for.
    pub log_batches: usize,
}

impl Tally {
    /// Whether real data was lost. Blank markers and impossible readings do not count, since every GPU
    /// reports some.
    pub fn lost_data(&self) -> bool {
        !self.rejected_spans.is_empty()
            || [UNNAMED, MERGED].iter().any(|reason| self.rejected_points.contains_key(reason))
    }

    /// Adds another's counts.
    pub fn add(&mut self, other: &Tally) {
        self.spans += other.spans;
        self.samples += other.samples;
        self.odd_spans += other.odd_spans;
        self.other_points += other.other_points;
        self.log_batches += other.log_batches;
        let pairs = [
            (&mut self.rejected_spans, &other.rejected_spans),
            (&mut self.rejected_points, &other.rejected_points),
        ];
        for (ours, theirs) in pairs {
            for (reason, n) in theirs {
                *ours.entry(reason).or_default() += n;
            }
        }
    }
}

/// Collects rows. The readings of one GPU at one moment become one sample.
#[derive(Debug)]
pub struct Rows<'a> {
    pub(crate) options: &'a Options,
    pub(crate) tally: Tally,
    pub(crate) gpus: KnownGpus,
    batch: Batch,
    /// Roughly the memory that the batch takes.
    bytes: usize,
    sample_at: BTreeMap<GpuId, BTreeMap<i64, usize>>,
}

/// A GPU as a source describes it.
#[derive(Debug, Default)]
pub(crate) struct Gpu {
    pub id: GpuId,
    pub card: Option<String>,
    pub pod: Option<String>,
}

impl<'a> Rows<'a> {
    /// Starts with no rows.
    pub fn new(options: &'a Options) -> Self {
        Rows {
            options,
            tally: Tally::default(),
            gpus: KnownGpus::default(),
            batch: Batch::default(),
            bytes: 0,
            sample_at: BTreeMap::new(),
        }
    }

    /// The rows collected since the last call.
    pub fn take(&mut self) -> Batch {
        self.sample_at.clear();
        self.bytes = 0;
        self.batch.samples.iter_mut().for_each(|sample| self.gpus.complete(sample));
        std::mem::take(&mut self.batch)
    }

    /// Forgets the rows since the last [`Rows::take`], which turned out to be misread.
    pub(crate) fn discard(&mut self) {
        let batch = self.take();
        self.tally.spans -= batch.spans.len();
        self.tally.samples -= batch.samples.len();
    }

    /// Adds spans that another `Rows` has read.
    pub(crate) fn adopt(&mut self, spans: Vec<Span>) {
        self.tally.spans += spans.len();
        self.tally.odd_spans += spans.iter().filter(|span| span.odd).count();
        self.batch.spans.extend(spans);
    }

    /// The counts since the start.
    pub fn tally(&self) -> &Tally {
        &self.tally
    }

    pub(crate) fn waiting(&self) -> usize {
        self.batch.len()
    }

    pub(crate) fn waiting_bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn resource(&self, attributes: Attributes) -> Resource {
        self.options.filter.resource(attributes)
    }

    /// Adds a span, or counts the reason for which there is none.
    pub(crate) fn span(&mut self, resource: &Resource, raw: Result<Linked, &'static str>) {
        match raw {
            Ok((raw, links)) => {
                let span = self.options.filter.linked_span(resource, raw, &links);
                let is_shared = self
                    .batch
                    .spans
                    .last()
                    .is_some_and(|last| std::sync::Arc::ptr_eq(&last.resource, &span.resource));
                self.bytes += size_of_val(&span) + span.text_bytes()
                    - if is_shared { span.resource.len() } else { 0 };
                self.tally.spans += 1;
                self.tally.odd_spans += usize::from(span.odd);
                self.batch.spans.push(span);
            }
            Err(reason) => *self.tally.rejected_spans.entry(reason).or_default() += 1,
        }
    }

    pub(crate) fn reject_point(&mut self, reason: &'static str) {
        *self.tally.rejected_points.entry(reason).or_default() += 1;
    }

    /// Adds one reading of a GPU that has a name.
    pub(crate) fn reading(&mut self, gpu: &Gpu, time_ns: i64, field: Field, value: f64) {
        if !plausible(time_ns) {
            return self.reject_point("an impossible time");
        }
        if !self.sample(gpu, time_ns).record(field, value) {
            self.reject_point("an impossible value or a blank marker");
        }
    }

    /// Adds one of the throttle reasons of such a GPU. A bit of 0 only says that it reports them.
    pub(crate) fn throttle_bit(&mut self, gpu: &Gpu, time_ns: i64, bit: u32) {
        if !plausible(time_ns) {
            return self.reject_point("an impossible time");
        }
        let sample = self.sample(gpu, time_ns);
        let bits = sample.stated(Field::ThrottleReasons).map_or(0, |bits| bits as u32);
        sample.record(Field::ThrottleReasons, (bits | bit).into());
    }

    /// Adds the memory of one process on such a GPU.
    pub(crate) fn process(&mut self, gpu: &Gpu, time_ns: i64, process: Process) {
        match plausible(time_ns) && Field::VramUsed.allows(process.vram_used_mib) {
            true => self.sample(gpu, time_ns).add_process(process),
            false => self.reject_point("an impossible value or a blank marker"),
        }
    }

    fn sample(&mut self, gpu: &Gpu, time_ns: i64) -> &mut GpuSample {
        let samples = &mut self.batch.samples;
        let known = self.sample_at.get(&gpu.id).and_then(|times| times.get(&time_ns)).copied();
        let at = known.unwrap_or_else(|| {
            self.sample_at.entry(gpu.id.clone()).or_default().insert(time_ns, samples.len());
            self.bytes += 4 * size_of::<GpuSample>();
            self.tally.samples += 1;
            samples.push(GpuSample::new(time_ns, gpu.id.clone()));
            samples.len() - 1
        });
        let sample = &mut samples[at];
        if sample.card < gpu.card {
            sample.card.clone_from(&gpu.card);
        }
        if let Some(pod) = gpu.pod.as_ref().filter(|_| sample.pods.len() < MAX_PODS) {
            sample.add_pod(pod);
        }
        sample
    }
}
