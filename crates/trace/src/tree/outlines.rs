//! Recognises a trace's layout from its rows alone, which takes far less time than to link them.
//!
//! An outline is a layout with its rows in one order. A pipeline's traces have some hundreds. The tree of
//! a trace with a known outline is that of the last trace of its layout, with other rows and times.

use std::hash::BuildHasher;

use gpublame_telemetry::{Kind, SpanId};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::{SpanNode, Tree, link};
use crate::assembly::SESSION;
use crate::{Interner, SpanRow, Symbol};

/// The most rows that the remembered outlines have together. Past it, all are forgotten.
const MAX_ROWS: usize = 1 << 17;
/// A trace with more rows has no outline, as it seldom comes twice in one order.
const MAX_ROWS_IN_ONE: usize = 256;
/// The most outlines whose rows agree in their [`features`], and differ only in their parents or peers.
const MAX_ALIKE: usize = 8;

/// What links, calls and stages depend on in a row by itself, but for its times.
pub type Features = [u32; 6];

#[inline(always)]
pub fn features(row: &SpanRow, interner: &Interner) -> Features {
    let flags = [row.odd, row.parent.is_some(), row.span_id == SESSION, row.marks.is_some()];
    let route = if row.kind == Kind::Client { interner.peer(row).1 } else { None };
    [
        flags.into_iter().fold(row.kind as u32, |bits, flag| 2 * bits + u32::from(flag)),
        row.name,
        row.service,
        interner.shape_id(row.attributes),
        interner.shape_id(row.resource),
        route.unwrap_or(Symbol::MAX),
    ]
}

/// The indexes of a row and of its parent, and whether they differ in their resource.
struct Link {
    row: u8,
    parent: u8,
    changes_resource: bool,
}

pub struct Outline {
    pub layout: usize,
    /// The index of each span's row, in the order of the tree.
    rows: Vec<u8>,
    /// One for each row but the root's, whether or not it is left out of the tree.
    links: Vec<Link>,
    /// Each pair of siblings of which the second comes right after the first.
    siblings: Vec<[u8; 2]>,
    /// The peer and the error of each client's span to which no server's came.
    unanswered: Vec<(u8, (Option<Symbol>, bool))>,
    may_be_adjusted: bool,
}

#[derive(Default)]
pub struct Outlines {
    /// A key is its rows' features in one list, which is hashed at one go.
    known: FxHashMap<Box<[u32]>, Vec<Outline>>,
    rows: usize,
    /// The hashes of other keys. Where many spans run side by side, most orders never come again.
    seen_once: FxHashSet<u64>,
    /// Those of the last trace that was looked for, or none if it was too long.
    features: Vec<Features>,
}

impl Outlines {
    pub fn find(&mut self, rows: &[SpanRow], interner: &Interner) -> Option<&Outline> {
        self.features.clear();
        let rows = Some(rows).filter(|rows| rows.len() <= MAX_ROWS_IN_ONE)?;
        self.features.extend(rows.iter().map(|row| features(row, interner)));
        let alike = self.known.get(self.features.as_flattened())?;
        alike.iter().find(|outline| outline.fits(rows, interner))
    }

    /// Remembers the outline of the trace that was last looked for in vain, unless it is the first of its kind.
    pub fn learn(&mut self, rows: &[SpanRow], tree: &Tree, layout: usize, interner: &Interner) {
        if self.rows + self.seen_once.len() > MAX_ROWS {
            (self.known, self.seen_once, self.rows) = Default::default();
        }
        let key = self.features.as_flattened();
        if key.is_empty() || self.seen_once.insert(FxBuildHasher.hash_one(key)) {
            return;
        }
        if self.known.get(key).is_none_or(|alike| alike.len() < MAX_ALIKE)
            && let Some(outline) = Outline::of(rows, tree, layout, interner)
        {
            self.rows += rows.len();
            self.known.entry(key.into()).or_default().push(outline);
        }
    }
}

fn has_repeats(rows: &[SpanRow]) -> bool {
    let mut seen = [0u64; 64];
    rows.iter().enumerate().any(|(at, &SpanRow { span_id: id @ SpanId(bits), .. })| {
        let (word, bit) = (&mut seen[bits as usize / 64 % 64], 1 << (bits % 64));
        let may_repeat = std::mem::replace(word, *word | bit) & bit != 0;
        may_repeat && rows[..at].iter().any(|earlier| earlier.span_id == id)
    })
}

impl Outline {
    /// None if times had a say in the tree's links, as with orphans and messages, or are invalid.
    fn of(rows: &[SpanRow], tree: &Tree, layout: usize, interner: &Interner) -> Option<Outline> {
        let is_whole = tree.root().row.parent.is_none()
            && tree.branches.len() + tree.left_out == rows.len()
            && tree.strays.is_empty();
        if !is_whole || tree.is_rearranged || rows.iter().any(|row| row.odd) {
            return None;
        }
        let indexes: FxHashMap<SpanId, u8> =
            rows.iter().map(|row| row.span_id).zip(0..=u8::MAX).collect();
        let index = |node: &SpanNode| indexes[&node.row.span_id];
        let link = |(row, own): (u8, &SpanRow)| {
            let parent = *indexes.get(&own.parent?).filter(|&&parent| parent != row)?;
            Some(Link {
                row,
                parent,
                changes_resource: rows[parent as usize].resource != own.resource,
            })
        };
        let all = (0..=u8::MAX).zip(rows).filter(|&(at, _)| at != index(tree.root()));
        let pairs = tree.branches.iter().flat_map(|node| node.children.windows(2));
        let unanswered = tree.branches.iter().filter(|node| tree.is_unanswered(node));
        Some(Outline {
            layout,
            rows: tree.branches.iter().map(index).collect(),
            links: all.map(link).collect::<Option<_>>()?,
            siblings: pairs.map(|pair| [0, 1].map(|at| index(&tree.branches[pair[at]]))).collect(),
            unanswered: unanswered
                .map(|node| (index(node), (interner.peer(node.row).0, node.row.error)))
                .collect(),
            may_be_adjusted: rows.iter().any(|row| link::may_be_adjusted(row, interner)),
        })
    }

    /// The rows have the outline's features.
    fn fits(&self, rows: &[SpanRow], interner: &Interner) -> bool {
        let row = |at: u8| &rows[at as usize];
        let is_linked = |link: &Link| {
            let (own, parent) = (row(link.row), row(link.parent));
            own.parent == Some(parent.span_id)
                && (own.resource != parent.resource) == link.changes_resource
        };
        self.links.iter().all(is_linked)
            && self.siblings.iter().all(|&[a, b]| row(a).order() < row(b).order())
            && self
                .unanswered
                .iter()
                .all(|&(at, known)| (interner.peer(row(at)).0, row(at).error) == known)
            && !has_repeats(rows)
    }

    /// Gives what [`link::link`] would for rows that fit. `spans` are those of an earlier tree of the layout.
    /// None if there are none, or if times give this tree another layout.
    pub fn refill<'a>(
        &self,
        mut spans: Vec<SpanNode<'a>>,
        rows: &'a [SpanRow],
        interner: &Interner,
    ) -> Option<Tree<'a>> {
        for (node, &at) in spans.iter_mut().zip(&self.rows) {
            node.row = &rows[at as usize];
            (node.start_ns, node.end_ns) = link::times(node.row, node.row.start_ns);
            (node.shift_ns, node.own_ns, node.path_ns, node.waited, node.inferred) =
                Default::default();
        }
        spans.first_mut()?.waited = true;
        let mut tree = Tree { left_out: rows.len() - spans.len(), ..Tree::of(spans) };
        if self.may_be_adjusted {
            link::adjust_for_frameworks(&mut tree, interner);
        }
        (!tree.is_rearranged).then_some(tree)
    }
}
