//! Links spans to their parents, and finds a parent for each orphan.

use std::cmp::Reverse;

use gpublame_telemetry::time::SECOND;
use gpublame_telemetry::{Kind, PhaseEvent, SpanId};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Indexes, SpanNode, SpanRole, Tree, models, senders, wrappers};
use crate::Interner;
use crate::SpanRow;
use crate::assembly::SESSION;

/// The most that an orphan's start may differ from that of the client span that adopts it.
const ADOPTION_SKEW_NS: i64 = SECOND;
/// The most orphans of one trace for which a parent is searched. The others go under the root.
const MAX_SEARCHES: usize = 64;
/// The most siblings among which a model call's `compute` span is searched for.
const MAX_SIBLINGS: usize = 64;
/// The index that stands for no span.
const NONE: u32 = u32::MAX;

/// A span, with the indexes of its parent, last child and previous sibling among the trace's rows.
#[derive(Clone, Copy)]
struct Linked<'a> {
    row: &'a SpanRow,
    parent: u32,
    last_child: u32,
    sibling_before: u32,
    placed: bool,
}

/// One trace's spans, sorted and deduplicated by id, and the number of ids that came with different times.
///
/// Of spans that share an id the longest stays, and then the one with the most attributes (a file
/// imported again under a wider allow-list). The choice does not depend on the order of arrival.
pub fn distinct<'a>(
    rows: &'a [SpanRow],
    interner: &Interner,
) -> (Vec<(SpanId, &'a SpanRow)>, usize) {
    let mut sorted: Vec<(SpanId, &SpanRow)> = rows.iter().map(|row| (row.span_id, row)).collect();
    sorted.sort_unstable_by_key(|(id, _)| *id);
    let mut conflicts = Vec::new();
    sorted.dedup_by(|(id, next), (kept_id, kept)| {
        if id == kept_id && next != kept {
            // Jaeger cuts times to microseconds, so one span from two sources differs a little.
            let differs = |a: i64, b: i64| a.abs_diff(b) > 2000;
            if (differs(next.start_ns, kept.start_ns)
                || differs(next.duration_ns, kept.duration_ns))
                && conflicts.last() != Some(id)
            {
                conflicts.push(*id);
            }
            let rank = |row: &SpanRow| {
                let spelt = row.with_texts(|kind, &place| interner.text(kind, place));
                (!row.odd, row.duration_ns, spelt.attributes.len() + spelt.resource.len(), spelt)
            };
            if rank(next) > rank(kept) {
                *kept = next;
            }
        }
        id == kept_id
    });
    (sorted, conflicts.len())
}

/// The rows in order, each with its parent's index. It is None if an id repeats.
fn index<'a>(given: impl Iterator<Item = &'a SpanRow>) -> Option<Vec<Linked<'a>>> {
    let linked =
        |row| Linked { row, parent: NONE, last_child: NONE, sibling_before: NONE, placed: false };
    let mut rows = Vec::from_iter(given.map(linked));
    rows.sort_by_key(|linked| linked.row.order());
    let places: FxHashMap<SpanId, usize> =
        rows.iter().map(|linked| linked.row.span_id).zip(0..).collect();
    if places.len() < rows.len() {
        return None;
    }
    for at in 0..rows.len() {
        let parent = rows[at].row.parent.and_then(|parent| places.get(&parent));
        if let Some(&parent) = parent.filter(|&&parent| parent != at) {
            rows[at].parent = parent as u32;
            rows[at].sibling_before = std::mem::replace(&mut rows[parent].last_child, at as u32);
        }
    }
    Some(rows)
}

pub fn link<'a>(rows: &'a [SpanRow], interner: &Interner) -> Tree<'a> {
    let mut conflicts = 0;
    let without_repeats = || {
        let different;
        (different, conflicts) = distinct(rows, interner);
        index(different.into_iter().map(|(_, row)| row))
    };
    let mut rows = index(rows.iter()).or_else(without_repeats).unwrap_or_default();
    let rank = |&at: &usize| {
        let row = rows[at].row;
        (row.parent.is_none(), !row.odd, row.duration_ns, Reverse(row.start_ns), row.span_id)
    };
    let tops = || (0..rows.len()).filter(|&at| rows[at].parent == NONE);
    // With no top at all, the spans form a cycle, and the longest stands in for the root.
    let root = tops().max_by_key(rank).or_else(|| (0..rows.len()).max_by_key(rank)).unwrap_or(0);

    let mut tree = Tree { conflicts, ..Tree::of(Vec::with_capacity(rows.len())) };
    attach(&mut tree, &mut rows, root, None, interner);
    senders::find(&mut tree);
    wrappers::join_bodies(&mut tree, interner);
    wrappers::remove(&mut tree, interner);
    if tree.branches.len() + tree.left_out < rows.len() {
        adopt_orphans(&mut tree, &mut rows, interner);
        wrappers::remove(&mut tree, interner);
        tree.strays.extend(rows.iter().filter(|linked| !linked.placed).map(|linked| linked.row));
    }
    nest_within_compute(&mut tree);
    stretch_routers(&mut tree, interner);
    tree
}

/// Ray Serve's router ends its span once a replica has the request, though its caller goes on waiting.
fn stretch_routers(tree: &mut Tree, interner: &Interner) {
    for at in (1..tree.branches.len()).rev() {
        let SpanNode { row, parent: Some(parent), end_ns, .. } = tree.branches[at] else {
            continue;
        };
        if interner.is_of_a_replica(row)
            && parent > 0
            && tree.branches[parent].row.kind != Kind::Client
        {
            tree.branches[parent].end_ns = tree.branches[parent].end_ns.max(end_ns);
        }
    }
}

/// Triton reports a Python model's `compute` after the fact, beside the models that it called and not
/// above them. Those that ran within it are its children.
fn nest_within_compute(tree: &mut Tree) {
    for at in 1..tree.branches.len() {
        let has = |node: &SpanNode, mark: PhaseEvent| node.row.mark(mark as usize).is_some();
        let node = &tree.branches[at];
        let Some(parent) = node.parent.filter(|_| has(node, PhaseEvent::QueueStart)) else {
            continue;
        };
        let encloses = |&other: &usize| {
            let compute = &tree.branches[other];
            other < at
                && has(compute, PhaseEvent::ComputeStart)
                && !has(compute, PhaseEvent::QueueStart)
                && node.start_ns < compute.end_ns
        };
        if let Some(compute) =
            tree.branches[parent].children.iter().copied().take(MAX_SIBLINGS).find(encloses)
        {
            tree.move_under(at, compute);
        }
    }
    tree.finish_moves();
}

fn adopt_orphans<'a>(tree: &mut Tree<'a>, rows: &mut [Linked<'a>], interner: &Interner) {
    let mut orphans: Vec<usize> =
        (0..rows.len()).filter(|&at| rows[at].parent == NONE && !rows[at].placed).collect();
    orphans.sort_unstable_by_key(|&orphan| rows[orphan].row.span_id);
    for (searches, orphan) in orphans.into_iter().enumerate() {
        let host = if searches < MAX_SEARCHES { best_fit(tree, rows[orphan].row) } else { None };
        let (before, host) = (tree.branches.len(), host.unwrap_or(0));
        attach(tree, rows, orphan, Some(host), interner);
        // An orphan is kept only if it holds a model call, which matters even under a guessed parent.
        let states_model = |node: &SpanNode| {
            let enters = node.remote || node.parent == Some(host);
            models::stated(node.row, interner).is_some()
                || (enters && models::inferred(node.row, false, interner).is_some())
        };
        if tree.branches[before..].iter().any(states_model) {
            tree.branches[before].adopted = true;
        } else if tree.branches.len() > before {
            tree.branches[host].children.pop();
            tree.strays.extend(tree.branches.drain(before..).map(|node| node.row));
        }
    }
}

/// The childless span that could have been the orphan's caller: a little longer, at the same time.
fn best_fit(tree: &Tree, orphan: &SpanRow) -> Option<usize> {
    let fits = |row: &SpanRow| {
        let slack = row.duration_ns.saturating_sub(orphan.duration_ns);
        (0..=orphan.duration_ns / 5).contains(&slack)
            && row.start_ns.abs_diff(orphan.start_ns) <= ADOPTION_SKEW_NS as u64
    };
    let leaves = tree
        .branches
        .iter()
        .enumerate()
        .filter(|(_, node)| node.children.is_empty() && fits(node.row));
    leaves.min_by_key(|(_, node)| node.row.duration_ns).map(|(at, _)| at)
}

/// Whether a childless span only repeats its parent's time, as `http send` does, or the `LPUSH` that
/// sends a message.
#[inline]
fn is_bookkeeping(row: &SpanRow, parent: &SpanRow, interner: &Interner) -> bool {
    interner.hints(row.name).is_bookkeeping
        || (parent.kind == Kind::Producer && row.kind == Kind::Client)
}

/// Whether a span takes a request with a body from the client, itself or through the proxy at the root.
fn faces_the_client(tree: &Tree, at: usize, interner: &Interner) -> bool {
    let node = &tree.branches[at];
    let root = tree.root();
    let is_behind_the_root = node.parent.is_some_and(|caller| {
        let is_a_proxy = root.kind == Kind::Client || interner.hints(root.row.name).names_no_route;
        root.is_session() && caller == 0 || is_a_proxy && tree.branches[caller].process_top == 0
    });
    (at == 0 || is_behind_the_root) && !interner.hints(node.row.name).only_reads
}

/// Whether a span begins a process's part of the trace. A process may also call or send to itself.
#[inline]
fn enters_a_process(row: &SpanRow, parent: &SpanRow, interner: &Interner) -> bool {
    match (parent.kind, row.kind) {
        (Kind::Client, Kind::Server) | (_, Kind::Consumer) => true,
        _ => {
            parent.span_id != SESSION
                && (parent.resource != row.resource || interner.is_of_a_replica(row))
        }
    }
}

/// A span's start and end before any correction, within bounds that leave room for one.
fn times(row: &SpanRow, start_ns: i64) -> (i64, i64) {
    let start_ns = start_ns.clamp(0, i64::MAX / 8 * 7);
    (start_ns, start_ns + if row.odd { 0 } else { row.duration_ns })
}

/// Adds a span and all beneath it, depth first.
fn attach<'a>(
    tree: &mut Tree<'a>,
    rows: &mut [Linked<'a>],
    top: usize,
    under: Option<usize>,
    interner: &Interner,
) {
    let mut pending = SmallVec::<[_; 16]>::new();
    pending.push((top as u32, under.map_or(NONE, |under| under as u32)));
    while let Some((at, parent)) = pending.pop() {
        let Linked { row, last_child, ref mut placed, .. } = rows[at as usize];
        if std::mem::replace(placed, true) {
            continue;
        }
        let (place, parent) = (tree.branches.len(), (parent != NONE).then_some(parent as usize));
        let (mut start_ns, mut remote, mut process_top) = (row.start_ns, false, place);
        let is_upload = interner.hints(row.name).receives_a_body
            && parent.is_some_and(|parent| faces_the_client(tree, parent, interner));
        if let Some(parent) = parent.map(|parent| &mut tree.branches[parent]) {
            if last_child == NONE && !is_upload && is_bookkeeping(row, parent.row, interner) {
                tree.left_out += 1;
                continue;
            }
            parent.children.push(place);
            remote = enters_a_process(row, parent.row, interner);
            process_top = if remote { place } else { parent.process_top };
            // A span with invalid timestamps has no length, and sits at its parent's start.
            start_ns = if row.odd { parent.start_ns } else { start_ns };
        }
        let (start_ns, end_ns) = times(row, start_ns);
        tree.branches.push(SpanNode {
            row,
            kind: row.kind,
            role: SpanRole::Other,
            parent,
            children: Indexes::new(),
            adopted: false,
            remote,
            process_top,
            gained_children: false,
            is_moved: false,
            is_given_up: false,
            lifted: false,
            shift_ns: 0,
            start_ns,
            end_ns,
            waited: parent.is_none(),
            model: None,
            model_is_inferred: false,
            is_call: false,
            holds_call: false,
            stage: row.name,
            operation: row.name,
            own_ns: 0,
            path_ns: 0,
            inferred: false,
        });
        let mut child = last_child;
        while child != NONE {
            pending.push((child, place as u32));
            child = rows[child as usize].sibling_before;
        }
    }
}
