//! Decides whether all the requests and messages of a verification have arrived.
//!
//! One verification alone cannot show that: an unconsumed message may be an audit record, and a session
//! does not say how many requests it needs. So the usual parts are learnt from many verifications.

use gpublame_telemetry::Kind;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Symbol, Tree};

/// A session needs each request that is at least this frequent, relative to the most frequent one.
/// Alternative requests, such as passport or identity card, stay below it.
const NEEDED: f64 = 0.75;
/// A request that comes this often may still be on its way.
const LIKELY: f64 = 0.25;

/// The parts that one verification has had, by span name. It is the same for all trees of one shape.
#[derive(Debug, Default, Clone)]
pub struct Progress {
    requests: Vec<Symbol>,
    /// The messages whose work was waited for, and those that no consumer has taken.
    answered: Vec<Symbol>,
    unanswered: Vec<Symbol>,
    /// The verification's request answered before its work was done.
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
            for node in tree.branches.iter().filter(|node| node.kind == Kind::Producer) {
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

/// The parts that verifications usually have. Its symbols belong to one [`crate::Interner`].
#[derive(Debug, Default)]
pub struct UsualParts {
    requests: FxHashMap<Symbol, usize>,
    answered: FxHashSet<Symbol>,
    /// Whether any session has had several requests. Until one has, no request counts as missing.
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
