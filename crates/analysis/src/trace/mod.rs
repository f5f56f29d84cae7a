//! One trace, from its spans to a tree with stages, model calls and a critical path.
//!
//! Any set of spans gives a tree: cycles, orphans and impossible times included. Nothing here
//! recurses, so depth has no limit.

mod calls;
mod link;
pub mod path;
mod stages;
mod timing;
mod vocabulary;

use std::sync::Arc;

pub use calls::Phases;
pub use vocabulary::Vocabulary;

use crate::query::End;
use crate::scan::SpanRow;

/// A span in its tree. Parents come before their children, and siblings in the order of their starts.
#[derive(Debug)]
pub struct Branch<'a> {
    pub row: &'a SpanRow<'a>,
    pub parent: Option<usize>,
    pub children: Vec<usize>,
    /// Its own parent never came, and it was put where it fits.
    pub adopted: bool,
    /// Its attributes and its resource in the [`Vocabulary`]. Spans of one resource are one process.
    pub attributes: u32,
    pub resource: u32,
    /// What was added to its times to correct its host's clock.
    pub shift_ns: i64,
    /// Corrected times. Those of a span that was waited for lie within its parent's.
    pub start_ns: i64,
    pub end_ns: i64,
    /// The root could not end before it did.
    pub waited: bool,
    /// The model that it states, or that the client span above it states for it.
    pub model: Option<Arc<str>>,
    /// It is a model call, or the innermost of several spans that describe one.
    pub is_call: bool,
    pub holds_call: bool,
    pub stage: Arc<str>,
    /// Its time outside all children that it waited for.
    pub own_ns: i64,
    /// Its time on the critical path. Over the tree, these sum to the root's duration.
    pub path_ns: i64,
    /// A sibling ran beside it, so its place on the path rests on timing alone.
    pub inferred: bool,
}

#[derive(Debug)]
pub struct Tree<'a> {
    /// The root is the first.
    pub branches: Vec<Branch<'a>>,
    /// Spans that hang on nothing in the tree.
    pub strays: Vec<&'a SpanRow<'a>>,
    /// The span that ends the verification has come.
    pub finished: bool,
}

impl<'a> Tree<'a> {
    /// `rows` are one trace's, sorted by span id, one for each id, and at least one.
    pub fn grow(rows: &'a [SpanRow<'a>], vocabulary: &mut Vocabulary<'a>, end: &End) -> Tree<'a> {
        let mut tree = link::link(rows, vocabulary);
        calls::find(&mut tree, vocabulary);
        timing::correct_clocks(&mut tree, vocabulary);
        timing::find_waits(&mut tree, end);
        stages::name(&mut tree, vocabulary);
        path::walk(&mut tree);
        tree
    }

    pub fn root(&self) -> &Branch<'a> {
        &self.branches[0]
    }

    /// Whether a span runs in another process than its parent.
    pub fn is_remote(&self, at: usize) -> bool {
        self.branches[at]
            .parent
            .is_some_and(|parent| self.branches[parent].resource != self.branches[at].resource)
    }

    /// A span's only child, if that runs in another process: the two ends of a hop.
    pub fn callee(&self, at: usize) -> Option<usize> {
        match self.branches[at].children[..] {
            [child] if self.is_remote(child) => Some(child),
            _ => None,
        }
    }

    /// The span and its ancestors in the same process.
    pub fn lineage(&self, at: usize) -> impl Iterator<Item = usize> + '_ {
        std::iter::successors(Some(at), |&at| {
            self.branches[at].parent.filter(|_| !self.is_remote(at))
        })
    }
}

impl Branch<'_> {
    pub fn duration_ns(&self) -> i64 {
        self.end_ns - self.start_ns
    }
}

#[cfg(test)]
mod tests;
