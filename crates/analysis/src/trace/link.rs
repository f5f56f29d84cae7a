//! Ties spans to their parents, and finds a place for those whose parent was lost.

use std::cmp::Reverse;

use gpublame_telemetry::conventions::Fact;
use gpublame_telemetry::time::SECOND;

use super::{Branch, Tree, Vocabulary};
use crate::scan::SpanRow;

/// The most that an orphan's start may differ from that of the client span that adopts it.
const ADOPTION_SKEW_NS: i64 = SECOND;
/// The most orphans of one trace that are searched a place for. The others go under the root.
const MAX_SEARCHES: usize = 64;

pub fn link<'a>(rows: &'a [SpanRow<'a>], vocabulary: &mut Vocabulary<'a>) -> Tree<'a> {
    let find = |row: &SpanRow| rows.binary_search_by_key(&row.parent?, |other| other.span_id).ok();
    let mut children = vec![Vec::new(); rows.len()];
    let mut tops = Vec::new();
    for (at, row) in rows.iter().enumerate() {
        match find(row) {
            Some(parent) if parent != at => children[parent].push(at),
            _ => tops.push(at),
        }
    }
    let rank = |&at: &usize| {
        (rows[at].parent.is_none(), !rows[at].odd, rows[at].duration_ns, Reverse(rows[at].start_ns))
    };
    // With no top at all, the spans form a cycle, and the longest stands in for the root.
    let root = tops
        .iter()
        .copied()
        .max_by_key(rank)
        .or_else(|| (0..rows.len()).max_by_key(rank))
        .unwrap_or(0);

    let mut tree =
        Tree { branches: Vec::with_capacity(rows.len()), strays: vec![], finished: true };
    let mut linker = Linker { rows, children, placed: vec![false; rows.len()], vocabulary };
    linker.attach(&mut tree, root, None);
    for (searches, orphan) in tops.into_iter().filter(|&top| top != root).enumerate() {
        let host = if searches < MAX_SEARCHES { best_fit(&tree, &rows[orphan]) } else { None };
        let (before, host) = (tree.branches.len(), host.unwrap_or(0));
        linker.attach(&mut tree, orphan, Some(host));
        // A model call matters wherever it goes. Other orphans would only be guessed at.
        let mut states_model = |branch| {
            linker
                .vocabulary
                .of_span(branch, Fact::Model)
                .or_else(|| linker.vocabulary.of_process(branch, Fact::Model))
                .is_some()
        };
        if tree.branches[before..].iter().any(&mut states_model) {
            tree.branches[before].adopted = true;
        } else {
            tree.branches[host].children.pop();
            tree.strays.extend(tree.branches.drain(before..).map(|branch| branch.row));
        }
    }
    tree.strays
        .extend(rows.iter().zip(linker.placed).filter(|(_, placed)| !placed).map(|(row, _)| row));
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

struct Linker<'a, 'v> {
    rows: &'a [SpanRow<'a>],
    children: Vec<Vec<usize>>,
    placed: Vec<bool>,
    vocabulary: &'v mut Vocabulary<'a>,
}

impl<'a> Linker<'a, '_> {
    /// Adds a span and all beneath it, depth first.
    fn attach(&mut self, tree: &mut Tree<'a>, top: usize, under: Option<usize>) {
        let mut pending = vec![(top, under)];
        while let Some((at, parent)) = pending.pop() {
            if std::mem::replace(&mut self.placed[at], true) {
                continue;
            }
            let (row, place) = (&self.rows[at], tree.branches.len());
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
                children: vec![],
                adopted: false,
                attributes: self.vocabulary.set(row.attributes),
                resource: self.vocabulary.set(row.resource),
                shift_ns: 0,
                start_ns,
                end_ns: start_ns + if row.odd { 0 } else { row.duration_ns },
                waited: parent.is_none(),
                model: None,
                is_call: false,
                holds_call: false,
                stage: self.vocabulary.word(row.name),
                own_ns: 0,
                path_ns: 0,
                inferred: false,
            });
            self.children[at]
                .sort_unstable_by_key(|&child| Reverse((self.rows[child].start_ns, child)));
            pending.extend(self.children[at].iter().map(|&child| (child, Some(place))));
        }
    }
}
