//! Ties spans to their parents, and finds a place for those whose parent was lost.

use std::cmp::Reverse;

use gpublame_telemetry::conventions::Fact;
use gpublame_telemetry::time::SECOND;

use gpublame_telemetry::SpanId;
use gpublame_telemetry::stats::sort_nearly_sorted;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{Branch, Places, Tree};
use crate::SpanRow;
use crate::Vocabulary;

/// The most that an orphan's start may differ from that of the client span that adopts it.
const ADOPTION_SKEW_NS: i64 = SECOND;
/// The most orphans of one trace that are searched a place for. The others go under the root.
const MAX_SEARCHES: usize = 64;

/// One trace's spans, sorted by id and one for each, and how many ids came with different times.
///
/// Of spans that share an id the longest stays, and then the one with the most attributes (a file
/// imported again under a wider allow-list). The choice does not depend on the order of arrival.
pub fn distinct<'a>(
    rows: &'a [SpanRow],
    vocabulary: &Vocabulary,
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
                let spelt = row.with_texts(|kind, &place| vocabulary.text(kind, place));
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

/// The rows in the order of their starts and ids, and the place of each id. None if an id repeats.
fn index<'a>(
    rows: impl Iterator<Item = &'a SpanRow>,
) -> Option<(Vec<&'a SpanRow>, FxHashMap<SpanId, u32>)> {
    let mut rows: Vec<&SpanRow> = rows.collect();
    sort_nearly_sorted(&mut rows, |row| (row.start_ns, row.span_id));
    let mut places = FxHashMap::with_capacity_and_hasher(2 * rows.len(), FxBuildHasher);
    places.extend(rows.iter().map(|row| row.span_id).zip(0..));
    (places.len() == rows.len()).then_some((rows, places))
}

pub fn link<'a>(rows: &'a [SpanRow], vocabulary: &Vocabulary) -> Tree<'a> {
    let mut conflicts = 0;
    let without_repeats = || {
        let different;
        (different, conflicts) = distinct(rows, vocabulary);
        index(different.into_iter().map(|(_, row)| row))
    };
    let (rows, places) = index(rows.iter()).or_else(without_repeats).unwrap_or_default();
    let (mut ties, mut tops) = (vec![Ties::default(); rows.len()], Places::<2>::new());
    for (at, row) in rows.iter().enumerate() {
        match row.parent.and_then(|parent| places.get(&parent)).map(|&parent| parent as usize) {
            Some(parent) if parent != at => {
                ties[at].sibling_before = ties[parent].last_child.replace(at as u32)
            }
            _ => tops.push(at),
        }
    }
    tops.sort_unstable_by_key(|&top| rows[top].span_id);
    let rank = |&at: &usize| {
        let row = rows[at];
        (row.parent.is_none(), !row.odd, row.duration_ns, Reverse(row.start_ns), row.span_id)
    };
    // With no top at all, the spans form a cycle, and the longest stands in for the root.
    let root = tops
        .iter()
        .copied()
        .max_by_key(rank)
        .or_else(|| (0..rows.len()).max_by_key(rank))
        .unwrap_or(0);

    let mut tree = Tree {
        branches: Vec::with_capacity(rows.len()),
        strays: vec![],
        finished: true,
        conflicts,
    };
    let mut linker = Linker { rows: &rows, ties };
    linker.attach(&mut tree, root, None);
    for (searches, orphan) in tops.into_iter().filter(|&top| top != root).enumerate() {
        let host = if searches < MAX_SEARCHES { best_fit(&tree, rows[orphan]) } else { None };
        let (before, host) = (tree.branches.len(), host.unwrap_or(0));
        linker.attach(&mut tree, orphan, Some(host));
        // A model call matters wherever it goes. Other orphans would only be guessed at.
        let states_model = |branch: &Branch| {
            vocabulary
                .of_span(branch.row, Fact::Model)
                .or(vocabulary.of_process(branch.row, Fact::Model))
                .is_some()
        };
        if tree.branches[before..].iter().any(states_model) {
            tree.branches[before].adopted = true;
        } else {
            tree.branches[host].children.pop();
            tree.strays.extend(tree.branches.drain(before..).map(|branch| branch.row));
        }
    }
    tree.strays
        .extend(rows.iter().zip(linker.ties).filter(|(_, ties)| !ties.placed).map(|(row, _)| *row));
    tree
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
        .filter(|(_, branch)| branch.children.is_empty() && fits(branch.row));
    leaves.min_by_key(|(_, branch)| branch.row.duration_ns).map(|(at, _)| at)
}

#[derive(Clone, Default)]
struct Ties {
    last_child: Option<u32>,
    sibling_before: Option<u32>,
    placed: bool,
}

struct Linker<'a, 'r> {
    rows: &'r [&'a SpanRow],
    ties: Vec<Ties>,
}

impl<'a> Linker<'a, '_> {
    /// Adds a span and all beneath it, depth first.
    fn attach(&mut self, tree: &mut Tree<'a>, top: usize, under: Option<usize>) {
        let mut pending = Vec::with_capacity(16);
        pending.push((top, under));
        while let Some((at, parent)) = pending.pop() {
            if std::mem::replace(&mut self.ties[at].placed, true) {
                continue;
            }
            let (row, place) = (self.rows[at], tree.branches.len());
            // An odd span has no length, and sits at its parent's start.
            let start_ns = parent
                .filter(|_| row.odd)
                .map_or(row.start_ns, |parent| tree.branches[parent].start_ns);
            let start_ns = start_ns.clamp(0, i64::MAX / 8 * 7);
            if let Some(parent) = parent {
                tree.branches[parent].children.push(place);
            }
            tree.branches.push(Branch {
                row,
                parent,
                children: Places::new(),
                adopted: false,
                remote: parent
                    .is_some_and(|parent| tree.branches[parent].row.resource != row.resource),
                shift_ns: 0,
                start_ns,
                end_ns: start_ns + if row.odd { 0 } else { row.duration_ns },
                waited: parent.is_none(),
                model: None,
                is_call: false,
                holds_call: false,
                stage: row.name,
                own_ns: 0,
                path_ns: 0,
                inferred: false,
            });
            let mut next = self.ties[at].last_child;
            while let Some(child) = next.map(|child| child as usize) {
                pending.push((child, Some(place)));
                next = self.ties[child].sibling_before;
            }
        }
    }
}
