//! One trace, from its spans to a tree with stages, model calls and a critical path.
//!
//! Any set of spans gives a tree: cycles, orphans and impossible times included. Nothing here
//! recurses, so depth has no limit.

mod calls;
mod hedges;
mod link;
mod messages;
mod models;
pub mod path;
mod senders;
mod sessions;
mod shapes;
mod stages;
mod timing;
mod wrappers;

use gpublame_telemetry::Kind;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub use calls::{CallFacts, CallSpans, Phases};
pub use link::distinct;
pub use shapes::Shapes;
pub(crate) use wrappers::ROUNDING_NS;

use crate::{End, Interner, SpanRow, Symbol};

/// Indexes of a tree's spans. Most lists are short enough to need no allocation.
type Indexes<const N: usize> = SmallVec<[usize; N]>;

/// The most ancestors that are searched for a span's attributes, beside the outermost in its process.
/// The limit keeps the time for a trace linear in its spans.
const MAX_LINEAGE: usize = 64;

/// What a span stands for, where that decides whose its own time is.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum SpanRole {
    /// It is the work of a service that takes verifications and calls the stages.
    Gateway,
    /// The gateway waits for the body of the client's request.
    Upload,
    /// It sends a message, so the gap before its consumer passes in a broker.
    Message,
    /// It asks a database, or a service outside the cluster. No GPU of ours answers it.
    Dependency,
    /// It is a client's span that lacks the server span which others in its place have. One trace alone
    /// cannot show that, so only a query gives this role.
    Unanswered,
    /// Any other span.
    #[default]
    Other,
}

/// A span in its tree. Parents come before their children, and siblings in the order of their starts.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct SpanNode<'a> {
    pub row: &'a SpanRow,
    /// Its row's kind, unless it is a client's that only sent a message, or that message's server.
    pub kind: Kind,
    pub role: SpanRole,
    pub parent: Option<usize>,
    pub children: Indexes<3>,
    /// It is an orphan: its parent never came, and it was put under the span that fits best.
    pub adopted: bool,
    remote: bool,
    /// The outermost of its ancestors in the same process, or else itself.
    process_top: usize,
    /// Whether a span has been moved under it since [`Tree::finish_moves`].
    gained_children: bool,
    /// It stands beneath another span than the one that called it.
    is_moved: bool,
    /// It carries a message or serves one, and was moved up to the span that waited for that work.
    lifted: bool,
    /// What was added to its times to correct its host's clock.
    pub shift_ns: i64,
    /// Corrected times. Those of a span that was waited for lie within its parent's.
    pub start_ns: i64,
    pub end_ns: i64,
    /// Its caller sent its request again, and went on with that answer.
    pub is_given_up: bool,
    /// The root waited for it, and so could not end before it did.
    pub waited: bool,
    /// The model that it states, or that the client span above it states for it.
    pub model: Option<Symbol>,
    /// No attribute or setting names that model, so it is named after its service or task.
    pub model_is_inferred: bool,
    /// It is a model call, or the innermost of several spans that describe one.
    pub is_call: bool,
    pub holds_call: bool,
    pub stage: Symbol,
    /// Its name, or its peer and route if it is an HTTP request that no traced server took.
    pub operation: Symbol,
    /// Its self time: its duration outside all children that it waited for.
    pub own_ns: i64,
    /// Its time on the critical path. Over the tree, these sum to the root's duration.
    pub path_ns: i64,
    /// A sibling ran beside it, so its place on the path rests on timing alone.
    pub inferred: bool,
}

/// The spans of one trace, as a tree.
#[derive(Debug)]
pub struct Tree<'a> {
    /// The spans, with the root first.
    pub branches: Vec<SpanNode<'a>>,
    /// The orphans for which no parent was found in the tree.
    pub strays: Vec<&'a SpanRow>,
    /// The span that ends the verification has come.
    pub finished: bool,
    /// How many span ids came twice with different times.
    pub conflicts: usize,
    /// How many spans were left out as bookkeeping, or because they only repeat another's time.
    pub left_out: usize,
    /// A request answered before its work was done, and is timed to the end of that work.
    pub answered_early: bool,
    /// The root ended in an error, or the last of the work that it set off did.
    pub failed: bool,
    /// Some span has been moved to another parent.
    is_rearranged: bool,
}

impl<'a> Tree<'a> {
    /// Builds the tree of one trace. `rows` must not be empty, and may be in any order and have repeats.
    pub fn grow(rows: &'a [SpanRow], interner: &Interner, end: &End) -> Tree<'a> {
        let mut tree = link::link(rows, interner);
        timing::correct_clocks(&mut tree, interner);
        models::find_calls(&mut tree, interner);
        timing::find_waits(&mut tree, end, interner);
        stages::name(&mut tree, interner);
        path::walk(&mut tree.branches);
        tree
    }

    #[inline]
    fn of(branches: Vec<SpanNode<'a>>) -> Tree<'a> {
        Tree {
            branches,
            strays: vec![],
            finished: true,
            conflicts: 0,
            left_out: 0,
            answered_early: false,
            failed: false,
            is_rearranged: false,
        }
    }

    /// The top span.
    #[inline]
    pub fn root(&self) -> &SpanNode<'a> {
        &self.branches[0]
    }

    /// Whether its root stands for a session, whose requests are the root's children.
    #[inline]
    pub fn is_session(&self) -> bool {
        self.root().is_session()
    }

    /// Whether a span runs in another process than its parent.
    #[inline]
    pub fn is_remote(&self, at: usize) -> bool {
        self.branches[at].remote
    }

    /// A span's only child, if that runs in another process: the two ends of a hop.
    #[inline]
    pub fn callee(&self, at: usize) -> Option<usize> {
        match self.branches[at].children[..] {
            [child] if self.is_remote(child) => Some(child),
            _ => None,
        }
    }

    /// Whether it is a client's span to which no server's came. A message beneath it may yet be moved away.
    fn is_unanswered(&self, node: &SpanNode) -> bool {
        let is_message = |&child: &usize| timing::is_message(&self.branches[child]);
        node.kind == Kind::Client && node.children.iter().all(is_message)
    }

    /// Makes a span the child of an earlier one. [`Tree::finish_moves`] must follow the last move.
    fn move_under(&mut self, at: usize, parent: usize) {
        self.is_rearranged = true;
        if self.branches[at].parent.replace(parent).is_some_and(|old| old != parent) {
            self.branches[parent].children.push(at);
            self.branches[parent].gained_children = true;
            let above = self.branches[parent].row;
            let node = &mut self.branches[at];
            node.remote = node.row.resource != above.resource || node.kind == Kind::Consumer;
            node.is_moved = true;
        }
    }

    /// Takes the moved spans from their old parents, and sorts the children of their new ones.
    fn finish_moves(&mut self) {
        if !self.is_rearranged {
            return;
        }
        for at in 0..self.branches.len() {
            let mut children = std::mem::take(&mut self.branches[at].children);
            children.retain(|child| self.branches[*child].parent == Some(at));
            if std::mem::take(&mut self.branches[at].gained_children) {
                children.sort_by_key(|&child| self.branches[child].start_ns);
            }
            let above = self.branches[at].parent.filter(|_| !self.is_remote(at));
            self.branches[at].process_top = above.map_or(at, |it| self.branches[it].process_top);
            self.branches[at].children = children;
        }
    }

    /// The span and its ancestors in the same process: the nearest 64, and always the outermost.
    pub fn lineage(&self, at: usize) -> impl Iterator<Item = usize> + Clone + '_ {
        let top = self.branches[at].process_top;
        let line = std::iter::successors(Some(at), |&at| self.branches[at].parent);
        line.take_while(move |&at| at != top).take(MAX_LINEAGE).chain([top])
    }
}

impl SpanNode<'_> {
    /// Its corrected length.
    #[inline]
    pub fn duration_ns(&self) -> i64 {
        self.end_ns - self.start_ns
    }

    fn is_session(&self) -> bool {
        self.row.span_id == crate::assembly::SESSION
    }

    /// Whether it is a consumer's span that ended as soon as its message had come.
    fn is_a_bare_receipt(&self) -> bool {
        self.kind == Kind::Consumer
            && self.children.is_empty()
            && !self.row.error
            && self.row.duration_ns < senders::INSTANT_NS
    }
}

#[cfg(test)]
mod tests;
