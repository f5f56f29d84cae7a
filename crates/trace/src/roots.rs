//! Which root operations are verifications. Queries and the live watch both choose by this.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::Kind;
use serde::{Deserialize, Serialize};

use crate::flaws::Flaws;
use crate::{Interner, Name, Operation, Symbol, Tree};

/// How the roots were chosen.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RootsChosen {
    /// The user named them.
    Named,
    /// They have a model call beneath them somewhere.
    WithModelCalls,
    /// No root has a model call, so every root counts, except those of model servers.
    EveryRoot,
}

/// The purpose of a trace's top span.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum RootRole {
    /// It may be a verification.
    #[default]
    Request,
    /// It is a model server's own span, for a call that came with no trace context.
    Serving,
    /// It is a health check, or a call to a broker or a database outside any request.
    Chatter,
    /// It asks for a result.
    Poll,
}

impl RootRole {
    /// The role of a tree's root. It is the same for all trees of one shape.
    pub fn of(tree: &Tree, interner: &Interner) -> RootRole {
        let (root, hints) = (tree.root(), interner.hints(tree.root().operation));
        let stays_in_its_process = !(0..tree.branches.len()).any(|at| tree.is_remote(at));
        let is_idle = stays_in_its_process && !root.holds_call;
        let asks_a_broker = root.row.kind == Kind::Client
            || (root.row.kind != Kind::Server
                && root.children.is_empty()
                && interner.shape(root.row).is_protocol);
        match () {
            _ if hints.is_probe
                || interner.shape(root.row).is_probe
                || (is_idle && asks_a_broker) =>
            {
                RootRole::Chatter
            }
            _ if tree.is_servers_own(interner) => RootRole::Serving,
            _ if is_idle && (hints.is_poll || (hints.only_reads && root.children.is_empty())) => {
                RootRole::Poll
            }
            _ => RootRole::Request,
        }
    }
}

/// Whether a tree's top is a request whose caller may just export no span, as an app or a managed load
/// balancer does. It is a whole request unless it has strays, or other traces show it among their [`callees`].
pub fn may_have_a_silent_caller(tree: &Tree, interner: &Interner) -> bool {
    let root = tree.root();
    root.row.parent.is_some()
        && root.kind == Kind::Server
        && !root.is_call
        && !tree.is_servers_own(interner)
        && !tree.branches.iter().any(|node| node.adopted)
}

/// The service and the name of each span in a tree that serves a traced caller.
pub fn callees(tree: &Tree) -> impl Iterator<Item = (Symbol, Symbol)> {
    let remote = (1..tree.branches.len()).filter(|&at| tree.is_remote(at));
    remote.map(|at| (tree.branches[at].row.service, tree.branches[at].row.name))
}

/// Counts of the traces whose top span is one operation.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RootCounts {
    /// The traces whose root it is.
    pub traces: usize,
    /// Of those, the traces that have a model call.
    pub with_calls: usize,
    serving: usize,
    chatter: usize,
    polls: usize,
    /// The traces that lost their root, and have this operation at the top.
    pub rootless: usize,
    /// The traces whose root ended in an error.
    pub failed: usize,
    /// The duration of the longest trace.
    pub longest_ns: i64,
    /// The name of the root's span, where the operation is named after its request instead.
    span_name: Option<Name>,
    /// What its traces show of their own flaws. Only queries fill it.
    pub flaws: Flaws,
}

impl RootCounts {
    /// Counts a trace, as a whole one or as one that lost its root.
    pub fn count(&mut self, tree: &Tree, role: RootRole, has_root: bool, interner: &Interner) {
        let root = tree.root();
        self.longest_ns = self.longest_ns.max(root.duration_ns());
        if root.operation != root.row.name {
            self.span_name.get_or_insert_with(|| interner.name(root.row.name).clone());
        }
        if !has_root {
            self.rootless += 1;
            return;
        }
        self.traces += 1;
        self.with_calls += usize::from(root.holds_call);
        self.serving += usize::from(role == RootRole::Serving);
        self.chatter += usize::from(role == RootRole::Chatter);
        self.polls += usize::from(role == RootRole::Poll);
        self.failed += usize::from(tree.failed);
    }

    /// Adds the counts of another time range.
    pub fn add(&mut self, other: &RootCounts) {
        self.traces += other.traces;
        self.with_calls += other.with_calls;
        self.serving += other.serving;
        self.chatter += other.chatter;
        self.polls += other.polls;
        self.rootless += other.rootless;
        self.failed += other.failed;
        self.longest_ns = self.longest_ns.max(other.longest_ns);
        self.span_name = self.span_name.take().or_else(|| other.span_name.clone());
        self.flaws.add(&other.flaws);
    }

    /// The same traces, counted as having lost their roots.
    pub fn without_roots(&self) -> RootCounts {
        RootCounts {
            rootless: self.traces + self.rootless,
            longest_ns: self.longest_ns,
            span_name: self.span_name.clone(),
            flaws: self.flaws.clone(),
            ..RootCounts::default()
        }
    }

    /// Whether it is mostly a health check or a broker's chatter, and so never a verification.
    pub fn is_chatter(&self) -> bool {
        2 * self.chatter > self.traces
    }
}

/// The root operations of verifications, and those of model servers.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Choice {
    /// How `verifications` were chosen.
    pub how: RootsChosen,
    /// The roots of verifications.
    pub verifications: BTreeSet<Operation>,
    /// The roots of calls and tasks that came to their server with no trace context.
    pub servers_own: BTreeSet<Operation>,
}

/// Chooses among the roots that have been seen. `servers` are the operations that have been seen to
/// serve a call or a message for another process, and `named` are the user's names of roots.
pub fn choose(
    roots: &BTreeMap<Operation, RootCounts>,
    servers: &BTreeSet<Operation>,
    named: &[String],
) -> Choice {
    let select = |test: &dyn Fn(&Operation, &RootCounts) -> bool| -> BTreeSet<Operation> {
        roots
            .iter()
            .filter(|(root, counts)| test(root, counts))
            .map(|(root, _)| root.clone())
            .collect()
    };
    let servers_own = select(&|root, counts| {
        counts.traces > 0 && (2 * counts.serving > counts.traces || servers.contains(root))
    });
    let requests = |test: fn(&RootCounts) -> bool| {
        select(&|root, counts| {
            counts.traces > 0 && !counts.is_chatter() && !servers_own.contains(root) && test(counts)
        })
    };
    let (with_calls, without_polls) = (
        requests(|counts| counts.with_calls > 0),
        requests(|counts| 2 * counts.polls <= counts.traces),
    );
    let (how, verifications) = match () {
        _ if !named.is_empty() => {
            let is_named = |name: &str| named.iter().any(|own| own == name);
            // A name that a proxy gives to all its routes stands for those that would count by themselves.
            let candidates = if with_calls.is_empty() { &without_polls } else { &with_calls };
            let named = select(&|root, counts| {
                is_named(&root.name)
                    || (counts.span_name.as_deref().is_some_and(is_named)
                        && (counts.traces == 0 || candidates.contains(root)))
            });
            (RootsChosen::Named, named)
        }
        _ if !with_calls.is_empty() => (RootsChosen::WithModelCalls, with_calls),
        _ if !without_polls.is_empty() => (RootsChosen::EveryRoot, without_polls),
        // If every request only reads, there is no work to poll for, so those requests count.
        _ => (RootsChosen::EveryRoot, requests(|_| true)),
    };
    Choice { how, verifications, servers_own }
}
