//! Grows many trees, and works out only once what follows from a shape.
//!
//! A pipeline's traces have few shapes: the same spans under the same parents, with other times and
//! on other pods. Calls and stages follow from the shape, and so does much of what callers derive.

use gpublame_telemetry::Kind;
use rustc_hash::FxHashMap;

use super::{Branch, Tree, link, messages, models, path, stages, timing};
use crate::assembly::SESSION;
use crate::{End, SpanRow, Vocabulary, Word};

/// The most spans that the remembered shapes have together. Past it, all are forgotten.
const MAX_SPANS: usize = 1 << 16;
/// The most shapes that differ only in which of their spans fan out.
const MAX_VARIANTS: usize = 64;

/// All of a branch that calls and stages depend on.
type Features = [u32; 8];

/// The fields of a branch that follow from the shape.
#[derive(Clone, Copy)]
struct Derived {
    model: Option<Word>,
    stage: Word,
    operation: Word,
    model_is_inferred: bool,
    is_call: bool,
    holds_call: bool,
}

struct Shape<T> {
    /// What [`stages::fans_out`] said of some branches.
    fan_outs: Vec<(usize, bool)>,
    branches: Vec<Derived>,
    note: Option<T>,
}

/// The shapes of the trees so far, each with a note of the caller's. It serves one [`Vocabulary`].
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
fn features(branch: &Branch, vocabulary: &Vocabulary) -> Features {
    let Branch { row, adopted, remote, lifted, waited, is_call, holds_call, .. } = *branch;
    let is_unanswered = row.kind == Kind::Client && branch.children.is_empty();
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
    let (peer, route) = if row.kind == Kind::Client { vocabulary.peer(row) } else { (None, None) };
    [
        branch.parent.unwrap_or(0) as u32,
        flags.into_iter().fold(row.kind as u32, |bits, flag| 2 * bits + u32::from(flag)),
        row.name,
        row.service,
        vocabulary.meaning_number(row.attributes),
        vocabulary.meaning_number(row.resource),
        // A peer's address differs from replica to replica, and matters only where no server span came.
        if is_unanswered { peer.or(route) } else { route }.unwrap_or(Word::MAX),
        branch.model.unwrap_or(Word::MAX),
    ]
}

impl<T> Shapes<T> {
    /// The tree that [`Tree::grow`] gives, and the note of its shape. Trees of one shape agree in
    /// all but their times, errors, strays, and the attributes that state no model or stage.
    pub fn grow<'a>(
        &mut self,
        rows: &'a [SpanRow],
        vocabulary: &Vocabulary,
        end: &End,
    ) -> (Tree<'a>, &mut Option<T>) {
        let mut tree = link::link(rows, vocabulary);
        timing::correct_clocks(&mut tree, vocabulary);
        // Whether detached work is waited for depends on the calls beneath it.
        let needs_calls = messages::may_apply(&tree, vocabulary);
        if needs_calls {
            models::find_calls(&mut tree, vocabulary);
        }
        timing::find_waits(&mut tree, end, vocabulary);
        path::walk(&mut tree);

        let place = self.place(&tree, vocabulary);
        let variants = &mut self.variants[place];
        let known = variants.iter().position(|shape| shape.fits(&mut tree));
        let known = known.unwrap_or_else(|| {
            if !needs_calls && variants.is_empty() {
                models::find_calls(&mut tree, vocabulary);
            }
            self.spans += tree.branches.len();
            variants.truncate(MAX_VARIANTS - 1);
            variants.push(Shape::of(&mut tree, vocabulary));
            variants.len() - 1
        });
        (tree, &mut variants[known].note)
    }

    fn place(&mut self, tree: &Tree, vocabulary: &Vocabulary) -> usize {
        if self.spans > MAX_SPANS {
            *self = Shapes::default();
        }
        self.features.clear();
        self.features.extend(tree.branches.iter().map(|branch| features(branch, vocabulary)));
        // The root has no parent, which leaves room for what holds of the whole tree.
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
    fn of(tree: &mut Tree, vocabulary: &Vocabulary) -> Shape<T> {
        tree.branches.iter_mut().for_each(|branch| {
            (branch.stage, branch.operation) = (branch.row.name, branch.row.name)
        });
        let fan_outs = stages::name(tree, vocabulary);
        let branches = tree.branches.iter().map(
            |&Branch {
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

    /// Gives a tree with the same features its calls and stages, and says whether the stages hold.
    fn fits(&self, tree: &mut Tree) -> bool {
        for (branch, &known) in tree.branches.iter_mut().zip(&self.branches) {
            (branch.model, branch.stage, branch.operation) =
                (known.model, known.stage, known.operation);
            (branch.model_is_inferred, branch.is_call, branch.holds_call) =
                (known.model_is_inferred, known.is_call, known.holds_call);
        }
        self.fan_outs.iter().all(|&(at, answer)| stages::fans_out(tree, at) == answer)
    }
}
