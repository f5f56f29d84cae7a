//! The tables of one hour. Everything after blame reads these, and nothing walks traces again.

mod calls;
mod samples;
mod slowdowns;
mod spans;
mod stage_times;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use gpublame_attribution::blame::{Blame, Causes};
use gpublame_attribution::context::HourContext;
use gpublame_attribution::replicas::{group_value, weight};
use gpublame_attribution::roles::Role;
use gpublame_attribution::traces::Trace;
use gpublame_telemetry::stats::rounded;
use gpublame_telemetry::time::{Time, ms};
use gpublame_trace::values;
use polars::polars_utils::compression::ZstdLevel;
use polars::prelude::{DataFrame, ParquetCompression};

pub use samples::{SampleRow, larger, sample_rows, sample_rows_of, samples, throttle_columns};
pub use spans::{has_repeats, spans, table as spans_table};

use crate::Result;
use crate::columns::Columns;
use crate::findings::{Breach, breaches_table};
use crate::frame::parquet_writer;
use crate::join;

/// A table is made of so many traces or calls at a time, so that it takes little memory however busy the hour.
const SLICE_ROWS: usize = 32_768;

/// There is one even of no rows, which gives a table its columns.
fn slices(rows: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows.max(1)).step_by(SLICE_ROWS).map(move |first| first..rows.min(first + SLICE_ROWS))
}

/// Some columns' names. None stands for all.
pub type Wanted<'a> = Option<&'a [&'a str]>;

/// A table that is derived from an hour's spans and samples, and cached as Parquet.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Derived {
    Verifications,
    Calls,
    StageTimes,
    Slowdowns,
    GpuEvidence,
    Breaches,
    /// The sums behind a report's correlations.
    Moments,
}

impl Derived {
    pub const ALL: [Derived; 7] = [
        Derived::Verifications,
        Derived::Calls,
        Derived::StageTimes,
        Derived::Slowdowns,
        Derived::GpuEvidence,
        Derived::Breaches,
        Derived::Moments,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Derived::Verifications => "verifications",
            Derived::Calls => "calls",
            Derived::StageTimes => "stage_times",
            Derived::Slowdowns => "slowdowns",
            Derived::GpuEvidence => "gpu_evidence",
            Derived::Breaches => "breaches",
            Derived::Moments => "moments",
        }
    }
}

/// A trace that the query selects.
#[derive(Clone, Copy)]
pub struct TraceRow<'a> {
    pub trace: &'a Trace,
    pub role: Role,
    /// Its value of the attribute that the query divides by.
    pub group: Option<&'a str>,
    /// It is a verification that took longer than the budget.
    pub over_budget: bool,
    /// It counts as a breach, which with `--model` it does only if that model caused it.
    pub breach: bool,
    /// It failed within the budget, and counts in the same way.
    pub failure: bool,
}

/// An hour, blamed, and with the rows of its tables in order.
pub struct HourTables<'a, 'c> {
    pub context: &'a HourContext<'c>,
    pub causes: Causes<'a>,
    pub traces: Vec<TraceRow<'a>>,
    pub breaches: Vec<Breach>,
    pub failures: Vec<Breach>,
    /// The calls of those traces, by kind.
    pub calls: Vec<calls::CallRow>,
    /// For each call of the hour.
    phases: Vec<Option<calls::Phases>>,
    /// For each slice of the table `calls` that has been made, its rows of `moments`.
    moments: RefCell<BTreeMap<usize, DataFrame>>,
}

impl Breach {
    pub(crate) fn of(
        context: &HourContext,
        trace: &Trace,
        Blame { site, stage, model, operation, finding, cured_ms, healthy_ms, .. }: Blame,
    ) -> Breach {
        Breach {
            trace_id: trace.id,
            start: Time(trace.start_ns),
            duration_ms: ms(trace.duration_ns),
            stage: stage.to_string(),
            model: model.as_deref().map(String::from),
            service: operation.service.to_string(),
            operation: operation.name.to_string(),
            replica: finding.replica.as_deref().map(String::from),
            gpu: finding.gpu.as_deref().map(String::from),
            cause: finding.cause,
            reason: finding.reason,
            site: (!site.is_empty()).then(|| site.to_string()),
            fault_start: finding
                .fault
                .filter(|fault| fault.since > i64::MIN)
                .map(|fault| Time(fault.since)),
            fault_end: finding.fault.map(|fault| Time(fault.until)),
            change_id: finding.change_id,
            confidence: finding.confidence,
            evidence: finding.evidence,
            next_step: finding.next_step,
            cured_ms: rounded(cured_ms),
            healthy_ms: rounded(healthy_ms),
            failed: trace.failed,
            everyday: finding.everyday,
            group: group(context, trace).map(String::from),
            rule: finding.rule.into(),
            measurements: finding.measurements,
        }
    }
}

fn group<'a>(context: &'a HourContext, trace: &'a Trace) -> Option<&'a str> {
    group_value(context.hour, trace, context.query)
}

impl<'a, 'c> HourTables<'a, 'c> {
    pub fn of(context: &'a HourContext<'c>) -> Result<Self> {
        let query = context.query;
        let row = |(trace, role): (&'c Trace, Role)| {
            let over_budget = role == Role::Verification && query.is_breach(trace.duration_ns);
            TraceRow {
                trace,
                role,
                group: group(context, trace),
                over_budget,
                breach: false,
                failure: false,
            }
        };
        let (mut traces, mut breaches, mut failures) =
            (Vec::from_iter(context.selected().map(row)), Vec::new(), Vec::new());
        let missed =
            Vec::from_iter(traces.iter_mut().filter(|row| {
                row.over_budget || (row.role == Role::Verification && row.trace.failed)
            }));
        let causes = join::causes(context, &Vec::from_iter(missed.iter().map(|row| row.trace)))?;
        for row in missed {
            let blame = causes.blame(row.trace);
            if query.model.is_none() || blame.model.as_deref() == query.model.as_deref() {
                (row.breach, row.failure) = (row.over_budget, !row.over_budget);
                if row.breach { &mut breaches } else { &mut failures }
                    .push(Breach::of(context, row.trace, blame));
            }
        }
        let phases = calls::Phases::of_each(context);
        let calls = calls::rows(context, &traces, &phases);
        Ok(HourTables {
            context,
            causes,
            traces,
            breaches,
            failures,
            calls,
            phases,
            moments: RefCell::default(),
        })
    }

    /// A table as a Parquet file.
    pub fn file(&self, table: Derived) -> Result<Vec<u8>> {
        let (mut bytes, compression) =
            (Vec::new(), ParquetCompression::Zstd(ZstdLevel::try_new(1).ok()));
        let mut frames = self.frames(table).peekable();
        let first = frames.peek().and_then(|frame| frame.as_ref().ok());
        let schema = first.map(|frame| frame.schema().clone()).unwrap_or_default();
        let mut writer = parquet_writer(&mut bytes, compression).batched(&schema)?;
        for frame in frames {
            let mut frame = frame?;
            writer.write_batch(frame.rechunk_mut())?;
        }
        writer.finish()?;
        drop(writer);
        Ok(bytes)
    }

    /// A table's slices. There is at least one.
    fn frames(&self, table: Derived) -> Box<dyn Iterator<Item = Result<DataFrame>> + '_> {
        let whole = |frame| Box::new(std::iter::once(frame));
        let of_traces = slices(self.traces.len());
        match table {
            Derived::Verifications => Box::new(of_traces.map(|some| {
                let rows = self.traces[some].iter().filter(|row| row.role == Role::Verification);
                self.traces_table(&Vec::from_iter(rows.copied()), None)
            })),
            Derived::Calls => Box::new(self.calls_with_samples()),
            Derived::StageTimes => Box::new(
                of_traces.map(|some| self.stage_times_table(&self.stage_rows(some).concat(), None)),
            ),
            Derived::Slowdowns => whole(slowdowns::slowdowns(self.context, &self.causes)),
            Derived::GpuEvidence => whole(slowdowns::gpu_evidence(self.context, &self.causes)),
            Derived::Breaches => whole(breaches_table(&self.breaches)),
            Derived::Moments => whole(self.moments()),
        }
    }

    /// A row a trace. Those of verifications are the table `verifications`.
    pub fn traces_table(&self, rows: &[TraceRow], wanted: Wanted) -> Result<DataFrame> {
        let (hour, query) = (self.context.hour, self.context.query);
        let role = |row: &TraceRow| match row.role {
            Role::Verification => "verification",
            Role::Unfinished => "unfinished",
            Role::Unsampled if row.trace.ignores_sampling => "without_caller",
            Role::Unsampled => "without_part",
            Role::InvalidTimes => "invalid_times",
            Role::Other => "other",
        };
        Columns::some(rows, wanted)
            .text("trace_id", |r| r.trace.id.to_string())
            .time("start", |r| r.trace.start_ns)
            .real("duration_ms", |r| ms(r.trace.duration_ns))
            .label("root", |r| Some(&hour.root_of(r.trace).name))
            .label("service", |r| Some(&hour.root_of(r.trace).service))
            .flag("breach", |r| r.breach)
            .flag("failed", |r| r.trace.failed)
            .real("weight", |r| weight(hour, r.trace, query))
            .count("spans", |r| r.trace.span_counts.spans as usize)
            .label("group", |r| r.group)
            .flag("over_budget", |r| r.over_budget)
            .integer("completed", |r| {
                let outcome = query.outcome.as_ref()?;
                let value = values(hour.labels_of(r.trace), &outcome.attribute).next()?;
                Some(i64::from(outcome.completed.iter().any(|own| own == value)))
            })
            .internal()
            .flag("missed", |r| r.breach || r.failure)
            .label("role", |r| Some(role(r)))
            .real32("durations", |r| ms(r.trace.duration_ns) as f32)
            .count("invalid_spans", |r| r.trace.span_counts.odd as usize)
            .count("calls", |r| r.trace.calls().len())
            .build()
    }
}
