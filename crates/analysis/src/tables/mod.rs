//! The tables of one hour. Everything after blame reads these, and nothing walks traces again.

mod calls;
mod samples;
mod slowdowns;
mod spans;
mod stage_times;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use gpublame_attribution::blame::{Blame, Causes};
use gpublame_attribution::context::HourContext;
use gpublame_attribution::replicas::{group_value, weight};
use gpublame_attribution::roles::Role;
use gpublame_attribution::spool::Spool;
use gpublame_attribution::traces::Trace;
use gpublame_telemetry::stats::rounded;
use gpublame_telemetry::time::{Time, ms};
use gpublame_trace::values;
use polars::polars_utils::compression::ZstdLevel;
use polars::prelude::{DataFrame, ParquetCompression};
use rayon::prelude::*;

pub use samples::{SampleRow, larger, sample_rows, sample_rows_of, samples, throttle_columns};
pub use spans::{has_repeats, spans, table as spans_table};

use crate::columns::Columns;
use crate::findings::{Breach, breaches_table};
use crate::frame::parquet_writer;
use crate::{Result, join, pipeline};

/// A table is made of so many traces or calls at a time, so that it takes little memory however busy the hour.
const SLICE_ROWS: usize = 32_768;
/// For the same reason, so many traces are blamed at a time, or divided into stages.
const AT_ONCE: usize = 4 * SLICE_ROWS;

/// A table that is made a slice at a time.
struct Slices<'a> {
    rows: usize,
    make: Box<dyn Fn(Range<usize>) -> Result<DataFrame> + Sync + 'a>,
}

impl<'a> Slices<'a> {
    fn of(rows: usize, make: impl Fn(Range<usize>) -> Result<DataFrame> + Sync + 'a) -> Self {
        Slices { rows, make: Box::new(make) }
    }

    /// Hands them over in order. There is one even of no rows, which gives the table its columns.
    fn for_each(
        &self,
        threads: usize,
        take: impl FnMut(DataFrame) -> Result<()> + Send,
    ) -> Result<()> {
        let slice = |at: usize| (self.make)(at * SLICE_ROWS..self.rows.min((at + 1) * SLICE_ROWS));
        pipeline::in_order(self.rows.div_ceil(SLICE_ROWS).max(1), threads, slice, take)
    }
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
    /// These two may be empty if blame was not asked for.
    pub breaches: Vec<Arc<Breach>>,
    pub failures: Vec<Arc<Breach>>,
    /// The calls of those traces, by kind.
    pub calls: Vec<calls::CallRow>,
    /// For each slice of the table `calls` that has been made, its rows of `moments`.
    moments: Mutex<BTreeMap<usize, DataFrame>>,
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
        .with_full_evidence()
    }
}

fn group<'a>(context: &'a HourContext, trace: &'a Trace) -> Option<&'a str> {
    group_value(context.hour, trace, context.query)
}

impl<'a, 'c> HourTables<'a, 'c> {
    /// Only the rollups and the table `breaches` need blame, unless a model's breaches are asked for.
    pub fn of(context: &'a HourContext<'c>, with_blame: bool) -> Result<Self> {
        let query = context.query;
        let row = |(trace, role): (&'c Trace, Role)| {
            let over_budget = role == Role::Verification && query.is_breach(trace.duration_ns);
            TraceRow {
                trace,
                role,
                group: group(context, trace),
                over_budget,
                breach: over_budget,
                failure: role == Role::Verification && trace.failed && !over_budget,
            }
        };
        let mut traces = Vec::from_iter(context.selected().map(row));
        let needs_blame =
            |row: &TraceRow| (row.breach || row.failure) && (with_blame || query.model.is_some());
        let missed = |rows: &[TraceRow<'a>]| {
            Vec::from_iter(rows.iter().filter(|row| needs_blame(row)).map(|row| row.trace))
        };
        let mut causes = join::causes(context, &missed(&traces))?;
        let (mut breaches, mut failures) = (Vec::new(), Vec::new());
        for some in traces.chunks_mut(AT_ONCE) {
            causes.turn_to(&missed(some));
            let own = Vec::from_iter(some.iter_mut().filter(|row| needs_blame(row)));
            let blamed = own.into_par_iter().filter_map(|row| {
                let breach = Arc::new(Breach::of(context, row.trace, causes.blame(row.trace)));
                let counts =
                    query.model.is_none() || breach.model.as_deref() == query.model.as_deref();
                (row.breach, row.failure) = (row.breach && counts, row.failure && counts);
                counts.then_some((row.breach, breach))
            });
            for (is_breach, breach) in blamed.collect::<Vec<_>>() {
                if is_breach { breaches.push(breach) } else { failures.push(breach) }
            }
        }
        causes.finish();
        let calls = calls::rows(context, &traces);
        Ok(HourTables {
            context,
            causes,
            traces,
            breaches,
            failures,
            calls,
            moments: Mutex::default(),
        })
    }

    /// A table as a Parquet file.
    pub fn file(&self, table: Derived, threads: usize) -> Result<Spool<u8>> {
        let (mut bytes, compression) = (
            Spool::new(self.context.hour.is_on_disk),
            ParquetCompression::Zstd(ZstdLevel::try_new(1).ok()),
        );
        let (mut unbegun, mut writer) = (Some(parquet_writer(&mut bytes, compression)), None);
        self.slices(table, threads).for_each(threads, |mut frame| {
            if let Some(unbegun) = unbegun.take() {
                writer = Some(unbegun.batched(frame.schema())?);
            }
            Ok(writer.iter_mut().try_for_each(|writer| writer.write_batch(frame.rechunk_mut()))?)
        })?;
        writer.map(|writer| writer.finish()).transpose()?;
        Ok(bytes)
    }

    fn slices(&self, table: Derived, threads: usize) -> Slices<'_> {
        let (context, causes) = (self.context, &self.causes);
        match table {
            Derived::Verifications => Slices::of(self.traces.len(), |some| {
                let rows = self.traces[some].iter().filter(|row| row.role == Role::Verification);
                self.traces_table(&Vec::from_iter(rows.copied()), None)
            }),
            Derived::Calls => self.calls_with_samples(),
            Derived::StageTimes => Slices::of(self.traces.len(), |some| {
                self.stage_times_table(&self.stage_rows(some).concat(), None)
            }),
            Derived::Slowdowns => Slices::of(0, |_| slowdowns::slowdowns(context, causes)),
            Derived::GpuEvidence => Slices::of(0, |_| slowdowns::gpu_evidence(context, causes)),
            Derived::Breaches => Slices::of(0, |_| breaches_table(&self.breaches)),
            Derived::Moments => Slices::of(0, move |_| self.moments(threads)),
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
            .count("invalid_spans", |r| r.trace.span_counts.odd as usize)
            .count("calls", |r| r.trace.calls().len())
            .build()
    }
}
