//! Builds many trees, and memoises what depends only on a trace's shape.
//!
//! A pipeline's traces have few layouts: the same spans under the same parents, with other times and
//! on other pods. The calls follow from the layout. A shape is a layout with the same spans waited
//! for, and the stages follow from that, as does much of what callers derive.

use gpublame_telemetry::Kind;
use rustc_hash::FxHashMap;

use super::{SpanNode, SpanRole, Tree, link, models, path, stages, timing};
use crate::assembly::SESSION;
use crate::{End, Interner, SpanRow, Symbol};

/// The most spans that the remembered shapes have together. Past it, all are forgotten.
const MAX_SPANS: usize = 1 << 16;
/// The most shapes of one layout.
const MAX_SHAPES: usize = 64;

/// Everything about a span that calls and stages depend on, but for its times.
type Features = [u32; 8];

/// The fields of a [`SpanNode`] that follow from the layout.
#[derive(Clone, Copy)]
struct Role {
    model: Option<Symbol>,
    model_is_inferred: bool,
    is_call: bool,
    holds_call: bool,
}

/// A span's [`timing_of`], and the fields that follow from the shape.
#[derive(Clone, Copy)]
struct Derived {
    timing: usize,
    role: SpanRole,
    stage: Symbol,
    operation: Symbol,
}

struct Shape<T> {
    answered_early: bool,
    /// The result of [`stages::fans_out`] for each span on which the stages depend.
    fan_outs: Vec<(usize, bool)>,
    branches: Vec<Derived>,
    note: Option<T>,
}

struct Layout<T> {
    roles: Vec<Role>,
    shapes: Vec<Shape<T>>,
}

/// The shapes seen so far, each with a value that the caller memoises. It is tied to one [`Interner`].
pub struct Shapes<T> {
    /// A key is its spans' features in one list, which is hashed at one go.
    indexes: FxHashMap<Vec<u32>, usize>,
    layouts: Vec<Layout<T>>,
    spans: usize,
}

impl<T> Default for Shapes<T> {
    fn default() -> Self {
        Shapes { indexes: FxHashMap::default(), layouts: vec![], spans: 0 }
    }
}

fn features(tree: &Tree, node: &SpanNode, interner: &Interner) -> Features {
    // A peer's address differs from replica to replica, and matters only where no server span came.
    let is_unanswered = tree.is_unanswered(node);
    let peer = if is_unanswered { interner.peer(node.row).0 } else { None };
    let row = node.row;
    let route = if row.kind == Kind::Client { interner.peer(row).1 } else { None };
    let flags = [
        node.adopted,
        node.remote,
        is_unanswered && row.error,
        node.is_a_bare_receipt(),
        row.odd,
        row.parent.is_some(),
        row.span_id == SESSION,
        row.marks.is_some(),
    ];
    [
        node.parent.unwrap_or(0) as u32,
        flags
            .into_iter()
            .fold(8 * node.kind as u32 + row.kind as u32, |bits, flag| 2 * bits + u32::from(flag)),
        row.name,
        row.service,
        interner.shape_id(row.attributes),
        interner.shape_id(row.resource),
        peer.unwrap_or(Symbol::MAX),
        route.unwrap_or(Symbol::MAX),
    ]
}

/// What [`timing::find_waits`] has decided of a span, as one number.
#[inline]
fn timing_of(&SpanNode { parent, remote, lifted, waited, .. }: &SpanNode) -> usize {
    let flags = [remote, lifted, waited].into_iter();
    flags.fold(parent.unwrap_or(0), |bits, flag| 2 * bits + usize::from(flag))
}

impl<T> Shapes<T> {
    /// The tree that [`Tree::grow`] gives, and the note of its shape. Trees of one shape agree in
    /// all but their times, errors, strays, and the attributes that state no model or stage.
    pub fn grow<'a>(
        &mut self,
        rows: &'a [SpanRow],
        interner: &Interner,
        end: &End,
    ) -> (Tree<'a>, &mut Option<T>) {
        if self.spans > MAX_SPANS {
            *self = Shapes::default();
        }
        let mut tree = link::link(rows, interner);
        let layout = self.find_calls(&mut tree, interner);
        timing::correct_clocks(&mut tree, interner);
        timing::find_waits(&mut tree, end, interner);
        path::walk(&mut tree.branches);

        let shapes = &mut self.layouts[layout].shapes;
        let known = shapes.iter().position(|shape| shape.fits(&mut tree));
        let known = known.unwrap_or_else(|| {
            self.spans += tree.branches.len();
            shapes.truncate(MAX_SHAPES - 1);
            shapes.push(Shape::of(&mut tree, interner));
            shapes.len() - 1
        });
        (tree, &mut shapes[known].note)
    }

    /// Marks a tree's calls, and gives the index of its layout.
    fn find_calls(&mut self, tree: &mut Tree, interner: &Interner) -> usize {
        let key = Vec::from_iter(tree.branches.iter().map(|node| features(tree, node, interner)));
        let key = key.into_flattened();
        if let Some(&layout) = self.indexes.get(&key) {
            for (node, role) in tree.branches.iter_mut().zip(&self.layouts[layout].roles) {
                (node.model, node.model_is_inferred) = (role.model, role.model_is_inferred);
                (node.is_call, node.holds_call) = (role.is_call, role.holds_call);
            }
            return layout;
        }
        models::find_calls(tree, interner);
        let role = |&SpanNode { model, model_is_inferred, is_call, holds_call, .. }: &SpanNode| {
            Role { model, model_is_inferred, is_call, holds_call }
        };
        self.indexes.insert(key, self.layouts.len());
        self.layouts
            .push(Layout { roles: tree.branches.iter().map(role).collect(), shapes: vec![] });
        self.layouts.len() - 1
    }
}

impl<T> Shape<T> {
    /// Names the stages of a tree whose calls are marked.
    fn of(tree: &mut Tree, interner: &Interner) -> Shape<T> {
        for node in &mut tree.branches {
            node.stage = node.row.name;
            node.operation = node.row.name;
        }
        let fan_outs = stages::name(tree, interner);
        let derived = |node: &SpanNode| Derived {
            timing: timing_of(node),
            role: node.role,
            stage: node.stage,
            operation: node.operation,
        };
        let branches = tree.branches.iter().map(derived).collect();
        Shape { answered_early: tree.answered_early, fan_outs, branches, note: None }
    }

    /// Says whether a tree of the same layout has this shape, and copies the stages to it on the way.
    fn fits(&self, tree: &mut Tree) -> bool {
        let agrees = |(node, known): (&mut SpanNode, &Derived)| {
            (node.stage, node.operation) = (known.stage, known.operation);
            node.role = known.role;
            timing_of(node) == known.timing
        };
        tree.answered_early == self.answered_early
            && tree.branches.iter_mut().zip(&self.branches).all(agrees)
            && self.fan_outs.iter().all(|&(at, answer)| stages::fans_out(tree, at) == answer)
    }
}
