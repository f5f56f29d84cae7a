//! One trace: its waterfall, its critical path, and the blame for it.

use gpublame_attribution::roles::Role;
use gpublame_attribution::traces::MARGIN_NS;
use gpublame_store::{Store, Table};
use gpublame_telemetry::time::{MILLISECOND, Time, Window, hour_of, ms};
use gpublame_telemetry::{SpanId, TraceId};
use serde::Serialize;

use crate::cache::Cache;
use crate::columns::Columns;
use crate::extract::FARTHEST_NS;
use crate::findings::Breach;
use crate::frame::Frame;
use crate::join;
use crate::scan::Spans;
use crate::{Error, FactorReading, Query, Result, Rival, Session};
use gpublame_trace::{Interner, Tree};

/// A trace with its blame.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Explanation {
    pub trace_id: TraceId,
    pub budget_ms: f64,
    /// Whether it is a verification that missed the budget.
    pub breach: bool,
    #[serde(flatten)]
    pub waterfall: Waterfall,
    /// What made it slower than a healthy run, breach or not.
    pub blame: Option<Breach>,
    /// Each factor of the pool that is blamed, beside its reference.
    pub factors: Vec<FactorReading>,
    /// The causes that lost, the weightiest first.
    pub rivals: Vec<Rival>,
    pub warnings: Vec<String>,
}

/// A trace's spans, with their hosts' clocks corrected.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Waterfall {
    pub start: Time,
    pub duration_ms: f64,
    /// It sums to `duration_ms`.
    pub critical_path: Vec<PathPart>,
    /// Each parent before its children.
    pub spans: Vec<WaterfallSpan>,
    /// Spans that hang on nothing in the trace.
    pub unattached_spans: usize,
}

/// A span's time on the critical path.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct PathPart {
    pub span_id: SpanId,
    pub service: String,
    pub operation: String,
    pub ms: f64,
    pub stage: String,
    /// A sibling ran beside it or beside a span above it, so that it was waited for is inferred from timing.
    pub inferred: bool,
}

/// A bar of a waterfall.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct WaterfallSpan {
    pub span_id: SpanId,
    pub parent_span_id: Option<SpanId>,
    pub depth: usize,
    pub service: String,
    pub operation: String,
    pub stage: String,
    pub model: Option<String>,
    /// From the root's start.
    pub start_ms: f64,
    pub duration_ms: f64,
    /// Its own time on the critical path, and whether it or anything beneath it has some.
    pub path_ms: f64,
    pub on_path: bool,
    /// Whether the root waited for it.
    pub waited: bool,
    /// What was added to its stored times to correct its host's clock.
    pub clock_offset_ms: f64,
    pub error: bool,
}

impl Waterfall {
    fn of(tree: &Tree, interner: &Interner) -> Waterfall {
        let name = |word| interner.name(word).to_string();
        let (branches, origin) = (&tree.branches, tree.root().start_ns);
        let mut on_path: Vec<bool> = branches.iter().map(|branch| branch.path_ns > 0).collect();
        for (at, branch) in branches.iter().enumerate().rev() {
            on_path[branch.parent.unwrap_or(0)] |= on_path[at];
        }
        let (mut spans, mut critical_path) = (Vec::new(), Vec::new());
        let mut pending = vec![(0, 0, false)];
        while let Some((at, depth, inferred)) = pending.pop() {
            let (branch, row) = (&branches[at], branches[at].row);
            let inferred = inferred || branch.inferred;
            let mut children = branch.children.clone();
            children.sort_by_key(|&child| branches[child].start_ns);
            pending.extend(children.into_iter().rev().map(|child| (child, depth + 1, inferred)));
            let (span_id, service, operation, stage) =
                (row.span_id, name(row.service), name(branch.operation), name(branch.stage));
            if branch.path_ns > 0 {
                let (service, operation, stage) =
                    (service.clone(), operation.clone(), stage.clone());
                critical_path.push(PathPart {
                    span_id,
                    service,
                    operation,
                    ms: ms(branch.path_ns),
                    stage,
                    inferred,
                });
            }
            spans.push(WaterfallSpan {
                span_id,
                parent_span_id: row.parent,
                depth,
                service,
                operation,
                stage,
                model: branch.model.filter(|_| branch.is_call).map(name),
                start_ms: ms(branch.start_ns - origin),
                duration_ms: ms(branch.duration_ns()),
                path_ms: ms(branch.path_ns),
                on_path: on_path[at],
                waited: branch.waited,
                clock_offset_ms: ms(branch.shift_ns),
                error: row.error,
            });
        }
        let (start, duration_ms) = (Time(tree.root().row.start_ns), ms(tree.root().duration_ns()));
        Waterfall { start, duration_ms, critical_path, spans, unattached_spans: tree.strays.len() }
    }

    /// A row for each span on the critical path.
    pub fn path_table(&self) -> Result<Frame> {
        Columns::of(&self.critical_path)
            .text("span_id", |part| part.span_id.to_string())
            .text("service", |part| &part.service)
            .text("operation", |part| &part.operation)
            .real("ms", |part| part.ms)
            .text("stage", |part| &part.stage)
            .flag("inferred", |part| part.inferred)
            .frame()
    }
}

/// What a window holds of the verification that a trace is part of, and the id of its first trace.
/// Of several requests in one trace it is the one that began at `start`, or else the slowest.
fn waterfall(
    cache: &Cache,
    id: TraceId,
    window: Window,
    start: Option<Time>,
) -> Result<Option<(TraceId, Waterfall)>> {
    let interner = cache.interner(hour_of(window.since.midpoint(window.until)))?;
    let (mut found, mut best) = (None, None);
    Spans::one_verification(&cache.snapshot, interner, window, id)?.for_each_request(
        |rows, _, interner| {
            let tree = Tree::grow(rows, interner, &cache.query.end);
            let root = tree.root();
            let rank = Some((start == Some(Time(root.row.start_ns)), root.duration_ns()));
            if rank > best {
                best = rank;
                found = Some((root.row.trace_id, Waterfall::of(&tree, interner)));
            }
        },
    );
    Ok(found)
}

/// The waterfall of a verification whose start and duration are known.
pub(crate) fn waterfall_at(
    cache: &Cache,
    id: TraceId,
    start: Time,
    duration_ms: f64,
) -> Result<Option<Waterfall>> {
    let until = start.0 + (duration_ms * MILLISECOND as f64) as i64;
    // A session's pauses are not in its duration.
    let margin = if cache.snapshot.key().is_some() { MARGIN_NS } else { MARGIN_NS / 10 };
    let window = Window { since: start.0, until }.widened(margin);
    Ok(waterfall(cache, id, window, Some(start))?.map(|(_, waterfall)| waterfall))
}

/// Finds a trace, newest hour first, and explains the verification that it is part of. The query's window narrows the search.
pub fn explain(store: &Store, query: &Query, id: TraceId) -> Result<Explanation> {
    let cache = Cache::new(store, store.snapshot()?.into(), query);
    let (snapshot, mut found) = (&cache.snapshot, None);
    let hours: Vec<i64> = snapshot
        .hours(Table::Spans)
        .rev()
        .filter(|hour| query.window.hours().contains(hour))
        .collect();
    'search: for some in hours.chunks(16) {
        // An hour that cannot be read is an error only if the search gets as far as it.
        let holding =
            cache.map_hours(Table::Spans, some, |hour| Ok(cache.may_hold(hour, Some(id))))?;
        for (&hour, holds) in some.iter().zip(holding) {
            if holds? && let Some((_, part)) = waterfall(&cache, id, Window::hour(hour), None)? {
                // The root may lie in another hour, and then the rest lies around the root.
                let around = Window::hour(hour_of(part.start.0)).widened(FARTHEST_NS);
                found = waterfall(&cache, id, around, None)?;
                if found.as_ref().is_some_and(|(_, found)| found.spans[0].parent_span_id.is_none())
                {
                    break 'search;
                }
            }
        }
    }
    let Some((first, waterfall)) = found else {
        let holds = snapshot.range(Table::Spans).map(|data| {
            format!("it holds spans from {:.0} to {:.0}", Time(data.since), Time(data.until - 1))
        });
        return Err(Error::NoSuchTrace(format!(
            "trace {id} is not in the store; {}",
            holds.unwrap_or("it holds no spans".into())
        )));
    };

    let moment = Query {
        window: Window { since: waterfall.start.0, until: waterfall.start.0.saturating_add(1) },
        ..query.clone()
    };
    let session = Session::on(Cache::new(store, snapshot.clone(), &moment))?;
    let (mut blame, mut breach, mut warnings) = (None, false, Vec::new());
    let mut factors = Vec::new();
    let mut rivals = Vec::new();
    if first != id {
        warnings.push(format!(
            "Trace {id} is part of the verification that begins with trace {first}."
        ));
    }
    session.visit_in_order(&session.hours(Table::Spans), |context| {
        if let Some(trace) = context
            .hour
            .traces
            .iter()
            .find(|trace| (trace.id, trace.start_ns) == (first, waterfall.start.0))
        {
            let role = context.roots.roles(context.hour, query)(trace);
            breach = role == Role::Verification && query.is_breach(trace.duration_ns);
            if !trace.has_invalid_times {
                let causes = join::causes(context, &[trace])?;
                let own = causes.blame(trace);
                factors = causes.factors(&own);
                rivals = own.rivals.clone();
                blame = Some(Breach::of(context, trace, own));
            }
            warnings.extend(role.why_no_verification().map(String::from));
        }
        Ok(())
    })?;
    warnings.extend(session.damage());
    Ok(Explanation {
        trace_id: first,
        budget_ms: ms(query.budget_ns),
        breach,
        waterfall,
        blame,
        factors,
        rivals,
        warnings,
    })
}
