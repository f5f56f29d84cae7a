//! Whether a verification of several parts has had all of them.
//!
//! One verification cannot show that. A message that nobody has taken may be an audit record for an
//! untraced consumer, and a session does not say how many requests it needs. Many can.

use gpublame_telemetry::Kind;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Symbol, Tree};

/// A session needs each request that comes this often, as a share of the commonest. The alternatives
/// at a fork, such as passport or identity card, stay below it.
const NEEDED: f64 = 0.75;
/// A request that comes this often may still be on its way.
const LIKELY: f64 = 0.25;

/// The parts that one verification has had, by the names of their spans. Trees of one shape agree in it.
#[derive(Debug, Default, Clone)]
pub struct Progress {
    requests: Vec<Symbol>,
    /// The messages whose work was waited for, and those that nobody has taken.
    answered: Vec<Symbol>,
    unanswered: Vec<Symbol>,
    /// It has itself shown that its work goes on after its answer.
    answered_early: bool,
}

impl Progress {
    /// Reads it from a tree.
    pub fn of(tree: &Tree) -> Progress {
        let mut progress = Progress { answered_early: tree.answered_early, ..Progress::default() };
        if tree.is_session() {
            progress
                .requests
                .extend(tree.root().children.iter().map(|&at| tree.branches[at].row.name));
            progress.requests.sort_unstable();
            progress.requests.dedup();
        }
        // A request whose message was never taken has no call, and looks as if it had waited for all.
        let may_be_early = tree.answered_early || !tree.root().holds_call;
        // An adopted call shows that the work went on, and only a span on its way was lost.
        if may_be_early && !tree.branches.iter().any(|node| node.adopted) {
            for node in tree.branches.iter().filter(|node| node.row.kind == Kind::Producer) {
                if node.children.is_empty() {
                    progress.unanswered.push(node.row.name);
                } else if tree.answered_early
                    && node.children.iter().any(|&child| tree.branches[child].waited)
                {
                    progress.answered.push(node.row.name);
                }
            }
        }
        progress
    }

    /// Whether it is one request that waited for its own work, and so cannot lack a part.
    pub fn is_plain(&self) -> bool {
        self.requests.is_empty() && self.answered.is_empty() && self.unanswered.is_empty()
    }

    /// Whether it has sent a message that nobody has taken.
    pub fn has_unanswered(&self) -> bool {
        !self.unanswered.is_empty()
    }

    /// Whether it has answered early and sent messages, and nobody has taken any.
    pub fn is_stalled(&self) -> bool {
        self.answered_early && self.has_unanswered() && self.answered.is_empty()
    }
}

/// The parts that verifications usually have. Its words are those of one [`crate::Interner`].
#[derive(Debug, Default)]
pub struct UsualParts {
    requests: FxHashMap<Symbol, usize>,
    answered: FxHashSet<Symbol>,
    /// Some session has had several requests. A key that none shares makes no request a missing one.
    has_joined: bool,
}

impl UsualParts {
    /// Learns from a verification.
    pub fn learn(&mut self, progress: &Progress) {
        self.learn_since(progress, &Progress::default());
    }

    /// Learns from the parts that a verification has had since it was last learnt from.
    pub fn learn_since(&mut self, progress: &Progress, earlier: &Progress) {
        for request in progress
            .requests
            .iter()
            .filter(|request| earlier.requests.binary_search(request).is_err())
        {
            *self.requests.entry(*request).or_default() += 1;
        }
        self.has_joined |= progress.requests.len() > 1;
        self.answered.extend(&progress.answered);
    }

    /// Whether a verification lacks a part that it needs.
    pub fn lacks(&self, progress: &Progress) -> bool {
        self.lacks_request(progress, NEEDED)
            || progress.unanswered.iter().any(|sent| self.answered.contains(sent))
    }

    /// Whether a further part may well come.
    pub fn may_go_on(&self, progress: &Progress) -> bool {
        self.lacks(progress) || self.lacks_request(progress, LIKELY)
    }

    fn lacks_request(&self, progress: &Progress, share: f64) -> bool {
        let least = share * self.requests.values().copied().max().unwrap_or(0) as f64;
        self.has_joined
            && !progress.requests.is_empty()
            && self.requests.iter().any(|(request, &count)| {
                count as f64 >= least && progress.requests.binary_search(request).is_err()
            })
    }
}
