//! The table `calls`: a row a model call.

use std::sync::PoisonError;

use gpublame_attribution::context::HourContext;
use gpublame_attribution::replicas::CallIndex;
use gpublame_attribution::roles::Role;
use gpublame_telemetry::stats::rounded;
use gpublame_telemetry::time::{MINUTE, Window, ms};
use polars::prelude::*;
use rayon::slice::ParallelSliceMut;

use super::{HourTables, Slices, TraceRow, Wanted, sample_rows, samples};
use crate::columns::Columns;
use crate::findings::correlations;
use crate::frame::stacked;
use crate::{Reason, Result};

/// The columns of a GPU's sample that a call gets.
const SAMPLED: [&str; 8] = [
    "gpu",
    "time",
    "util_pct",
    "vram_used_mib",
    "temp_c",
    "power_w",
    "sm_clock_mhz",
    "throttle_reasons",
];

#[derive(Clone, Copy)]
pub struct CallRow {
    id: CallIndex,
    /// Its index among the hour's kinds of call.
    pub kind: u32,
    /// Its trace's index among the rows of traces.
    trace: u32,
    in_verification: bool,
}

pub fn rows(context: &HourContext, traces: &[TraceRow]) -> Vec<CallRow> {
    let mut by_kind =
        Vec::from_iter(context.work.kinds.iter().map(|kind| Vec::with_capacity(kind.calls)));
    // A named objective's tables count only its own traffic.
    let counts = |row: &TraceRow| context.query.slo.is_none() || row.role != Role::Other;
    for (trace, row) in (0..).zip(traces).filter(|(_, row)| counts(row)) {
        for id in row.trace.calls().filter_map(|call| context.work.id(call)) {
            let kind = context.work.served[id].kind;
            by_kind[kind as usize].push(CallRow {
                id,
                kind,
                trace,
                in_verification: row.role == Role::Verification,
            });
        }
    }
    by_kind.concat()
}

impl HourTables<'_, '_> {
    /// From a call's arrival to its end.
    pub fn duration_ns(&self, row: &CallRow) -> i64 {
        let call = &self.context.work.served[row.id];
        call.end_ns - call.arrival_ns
    }

    pub fn calls_table(&self, rows: &[CallRow], wanted: Wanted) -> Result<DataFrame> {
        let HourContext { work, usual, gpus, .. } = self.context;
        let (call, trace) =
            (|r: &CallRow| &work.served[r.id], |r: &CallRow| &self.traces[r.trace as usize]);
        let kind = |r: &CallRow| &work.kinds[r.kind as usize];
        let replica = |r: &CallRow| &work.replicas[kind(r).replica];
        // These say whether a replica's GPUs have samples at the starts of all its calls, and when they have any.
        let sampled = Vec::from_iter(work.replicas.iter().map(|replica| {
            let times = Vec::from_iter(replica.join.gpus.iter().map(|gpu| gpus.sampled(gpu)));
            let [first, last] = [replica.calls.first(), replica.calls.last()]
                .map(|call| call.map_or(0, |&call| work.served[call].start_ns));
            (times.iter().any(|times| times.within(first, last + 1) > last - first), times)
        }));
        let releases = Vec::from_iter(work.kinds.iter().map(|kind| kind.release.versions()));
        Columns::some(rows, wanted)
            .text("trace_id", |r| trace(r).trace.id.to_string())
            .time("trace_start", |r| trace(r).trace.start_ns)
            .flag("in_verification", |r| r.in_verification)
            .flag("breach", |r| trace(r).breach)
            .label("stage", |r| Some(&kind(r).stage))
            .label("model", |r| Some(&replica(r).model))
            .label("version", |r| kind(r).release.model_version.as_deref())
            .label("service", |r| Some(&replica(r).site.service))
            .label("pod", |r| replica(r).site.pod.as_deref())
            .label("host", |r| replica(r).site.host.as_deref())
            .label("gpu", |r| replica(r).join.gpu().map(|gpu| &**gpu))
            .label("joined_by", |r| Some(replica(r).joined_by()))
            .label("card", |r| replica(r).card.as_deref())
            .time("start", |r| call(r).arrival_ns)
            .time("end", |r| call(r).end_ns)
            .real("duration_ms", |r| ms(self.duration_ns(r)))
            .real("wait_ms", |r| rounded(call(r).wait_ms))
            .flag("wait_inferred", |r| !call(r).wait_measured)
            .real("work_ms", |r| rounded(call(r).work_ms()))
            .real("host_ms", |r| call(r).split.then(|| rounded(call(r).host_ms)))
            .real("gpu_ms", |r| call(r).split.then(|| rounded(call(r).gpu_ms)))
            .real("usual_work_ms", |r| {
                usual[r.id].as_ref().map(|usual| rounded(usual.healthy_work()))
            })
            .integer("batch", |r| i64::from(call(r).batch))
            .flag("error", |r| call(r).error)
            .real("weight", |r| call(r).weight)
            .label("replica", |r| Some(&replica(r).name))
            .label("site", |r| Some(&*replica(r).pool.site).filter(|site| !site.is_empty()))
            .label("release", |r| releases[r.kind as usize].as_deref())
            .label("group", |r| trace(r).group)
            .real("gpu_seconds", |r| call(r).gpu_time_ms() / 1e3)
            .label("slowed_by", |r| self.causes.slowed_by(r.id).map(Reason::name))
            .internal()
            .flag("has_samples", |r| {
                let (is_throughout, times) = &sampled[kind(r).replica.index()];
                *is_throughout || times.iter().any(|times| times.contains(call(r).start_ns))
            })
            .text("process", |r| replica(r).site.process())
            .text("gpus", |r| replica(r).join.gpus.join("\n"))
            .flag("gpu_is_mostly_untraced", |r| {
                replica(r).join.gpu().is_some_and(|gpu| gpus.is_mostly_untraced(gpu))
            })
            .build()
    }

    /// The slices of the table `calls`, in the order of the calls' ends.
    pub(super) fn calls_with_samples(&self) -> Slices<'_> {
        let HourContext { work, query, .. } = self.context;
        let is_wanted = |row: &CallRow| {
            query.model.as_ref().is_none_or(|model| **model == *work.replica_of(row.id).model)
        };
        let row = |at: u32| self.calls[at as usize];
        let mut ends = Vec::with_capacity(self.calls.len());
        let wanted = (0..).zip(&self.calls).filter(|(_, row)| is_wanted(row));
        ends.extend(wanted.map(|(at, row)| (work.served[row.id].end_ns, at)));
        let among_ties = |at: u32| (self.traces[row(at).trace as usize].trace.id, at);
        ends.par_sort_unstable_by(|a, b| {
            a.0.cmp(&b.0).then_with(|| among_ties(a.1).cmp(&among_ties(b.1)))
        });
        let order = Vec::from_iter(ends.iter().map(|&(_, at)| at));
        Slices::of(order.len(), move |some| {
            let calls =
                self.with_samples(&Vec::from_iter(order[some.clone()].iter().map(|&at| row(at))))?;
            let moments = correlations::moments(calls.clone())?;
            self.moments.lock().unwrap_or_else(PoisonError::into_inner).insert(some.start, moments);
            Ok(calls)
        })
    }

    pub(super) fn moments(&self, threads: usize) -> Result<DataFrame> {
        let made = || self.moments.lock().unwrap_or_else(PoisonError::into_inner);
        if made().is_empty() {
            self.calls_with_samples().for_each(threads, |_| Ok(()))?;
        }
        let keys = correlations::MOMENT_KEYS;
        let slices = stacked(made().values().cloned())?;
        Ok(slices
            .group_by_stable(keys)
            .agg([all().exclude_cols(keys).as_expr().sum()])
            .collect()?)
    }

    /// Each call with the last sample of its GPU before it ended, if there is a recent one. `rows` are in the order of their ends.
    fn with_samples(&self, rows: &[CallRow]) -> Result<DataFrame> {
        let context = self.context;
        let [first, last] = [rows.first(), rows.last()]
            .map(|row| row.map_or(0, |row| context.work.served[row.id].end_ns));
        let reach =
            Window::hour(context.number).intersect(context.query.window).widened(5 * MINUTE);
        let window = Window { since: first.saturating_sub(MINUTE), until: last.saturating_add(1) }
            .intersect(reach);
        // Each GPU's samples are in the order of time, which is all that the join needs.
        let sampled = context.gpus.fleets().iter().flat_map(|fleet| sample_rows(fleet, window));
        let samples = samples(&Vec::from_iter(sampled), Some(&SAMPLED))?.lazy();
        let by_gpu = || Some(vec!["gpu".into()]);
        let options = AsOfOptions {
            tolerance_str: Some("1m".into()),
            left_by: by_gpu(),
            right_by: by_gpu(),
            allow_eq: true,
            ..Default::default()
        };
        let joined = self.calls_table(rows, None)?.lazy().join(
            samples.rename(["time"], ["sample_time"], true),
            [col("end")],
            [col("sample_time")],
            JoinArgs::new(JoinType::AsOf(Box::new(options))),
        );
        Ok(joined.collect()?)
    }
}
