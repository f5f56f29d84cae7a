//! Builds many trees, and memoises what depends only on a trace's shape.
//!
//! A pipeline's traces have few shapes: the same spans under the same parents, with other times and
//! on other pods. Calls and stages follow from the shape, and so does much of what callers derive.

use gpublame_telemetry::Kind;
use rustc_hash::FxHashMap;

use super::{SpanNode, Tree, link, messages, models, path, stages, timing};
use crate::assembly::SESSION;
use crate::{End, Interner, SpanRow, Symbol};

/// The most spans that the remembered shapes have together. Past it, all are forgotten.
const MAX_SPANS: usize = 1 << 16;
/// The most shapes that differ only in which of their spans fan out.
const MAX_VARIANTS: usize = 64;

/// Everything about a span that calls and stages depend on.
type Features = [u32; 8];

/// The fields of a [`SpanNode`] that follow from the shape.
#[derive(Clone, Copy)]
struct Derived {
    model: Option<Symbol>,
    stage: Symbol,
    operation: Symbol,
    model_is_inferred: bool,
    is_call: bool,
    holds_call: bool,
}

struct Shape<T> {
    /// The result of [`stages::fans_out`] for each span on which the stages depend.
    fan_outs: Vec<(usize, bool)>,
    branches: Vec<Derived>,
    note: Option<T>,
}

/// The shapes seen so far, each with a value that the caller memoises. It is tied to one [`Interner`].
pub struct Shapes<T> {
    places: FxHashMap<Box<[Features]>, usize>,
    variants: Vec<Vec<Shape<T>>>,
    spans: usize,
    features: Vec<Features>,
}

impl<T> Default for Shapes<T> {
    fn default() -> Self {
        Shapes { places: FxHashMap::default(), variants: vec![], spans: 0, features: vec![] }
    }
}

#[inline]
fn features(node: &SpanNode, interner: &Interner) -> Features {
    let SpanNode { row, adopted, remote, lifted, waited, is_call, holds_call, .. } = *node;
    let is_unanswered = row.kind == Kind::Client && node.children.is_empty();
    let flags = [
        adopted,
        remote,
        lifted,
        waited,
        is_call,
        holds_call,
        row.odd,
        row.parent.is_some(),
        row.span_id == SESSION,
        is_unanswered && row.error,
        row.marks.is_some(),
    ];
    let (peer, route) = if row.kind == Kind::Client { interner.peer(row) } else { (None, None) };
    [
        node.parent.unwrap_or(0) as u32,
        flags.into_iter().fold(row.kind as u32, |bits, flag| 2 * bits + u32::from(flag)),
        row.name,
        row.service,
        interner.shape_id(row.attributes),
        interner.shape_id(row.resource),
        // A peer's address differs from replica to replica, and matters only where no server span came.
        if is_unanswered { peer.or(route) } else { route }.unwrap_or(Symbol::MAX),
        node.model.unwrap_or(Symbol::MAX),
    ]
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
        let mut tree = link::link(rows, interner);
        timing::correct_clocks(&mut tree, interner);
        // Whether detached work is waited for depends on the calls beneath it.
        let needs_calls = messages::may_apply(&tree, interner);
        if needs_calls {
            models::find_calls(&mut tree, interner);
        }
        timing::find_waits(&mut tree, end, interner);
        path::walk(&mut tree);

        let place = self.place(&tree, interner);
        let variants = &mut self.variants[place];
        let known = variants.iter().position(|shape| shape.fits(&mut tree));
        let known = known.unwrap_or_else(|| {
            if !needs_calls && variants.is_empty() {
                models::find_calls(&mut tree, interner);
            }
            self.spans += tree.branches.len();
            variants.truncate(MAX_VARIANTS - 1);
            variants.push(Shape::of(&mut tree, interner));
            variants.len() - 1
        });
        (tree, &mut variants[known].note)
    }

    fn place(&mut self, tree: &Tree, interner: &Interner) -> usize {
        if self.spans > MAX_SPANS {
            *self = Shapes::default();
        }
        self.features.clear();
        self.features.extend(tree.branches.iter().map(|node| features(node, interner)));
        // The root has no parent, so its slot holds a flag of the whole tree.
        self.features[0][0] = u32::from(tree.answered_early);
        self.places.get(&self.features[..]).copied().unwrap_or_else(|| {
            self.places.insert(self.features[..].into(), self.variants.len());
            self.variants.push(vec![]);
            self.variants.len() - 1
        })
    }
}

impl<T> Shape<T> {
    /// Names the stages of a tree whose calls are marked.
    fn of(tree: &mut Tree, interner: &Interner) -> Shape<T> {
        tree.branches
            .iter_mut()
            .for_each(|node| (node.stage, node.operation) = (node.row.name, node.row.name));
        let fan_outs = stages::name(tree, interner);
        let branches = tree.branches.iter().map(
            |&SpanNode {
                 model, stage, operation, model_is_inferred, is_call, holds_call, ..
             }| Derived {
                model,
                stage,
                operation,
                model_is_inferred,
                is_call,
                holds_call,
            },
        );
        Shape { fan_outs, branches: branches.collect(), note: None }
    }

    /// Copies this shape's calls and stages to a tree, and says whether the tree's times agree with them.
    fn fits(&self, tree: &mut Tree) -> bool {
        for (node, &known) in tree.branches.iter_mut().zip(&self.branches) {
            (node.model, node.stage, node.operation) = (known.model, known.stage, known.operation);
            (node.model_is_inferred, node.is_call, node.holds_call) =
                (known.model_is_inferred, known.is_call, known.holds_call);
        }
        self.fan_outs.iter().all(|&(at, answer)| stages::fans_out(tree, at) == answer)
    }
}
