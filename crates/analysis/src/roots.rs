//! Which traces are verifications.

use std::collections::BTreeSet;

use crate::Query;
use crate::reduce::{Hour, Operation, Outline, RootCounts, Step, Trace};

/// How the roots were chosen.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RootsChosen {
    /// The user named them.
    Named,
    /// They have a model call beneath them somewhere.
    WithModelCalls,
    /// No root has one, so every root counts, but for those of model servers.
    EveryRoot,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    Verification,
    /// It looks like one, and its root or its final span never came.
    Unfinished,
    /// Its root has impossible times.
    Odd,
    Other,
}

impl Role {
    pub fn why_no_verification(self) -> Option<&'static str> {
        match self {
            Role::Verification => None,
            Role::Unfinished => {
                Some("Its root, or the span that ends it, never came, so it counts as unfinished.")
            }
            Role::Odd => Some("Its root has impossible times, so it is not counted."),
            Role::Other => Some("Its root is not one of a verification, so it is not counted."),
        }
    }
}

#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Roots {
    pub chosen: RootsChosen,
    pub operations: BTreeSet<Operation>,
    /// The roots of calls that came to a model server with no trace context.
    pub servers_own: BTreeSet<Operation>,
    pub has_models: bool,
}

impl Roots {
    pub fn choose(known: &Outline, query: &Query) -> Roots {
        let select = |test: &dyn Fn(&Operation, &RootCounts) -> bool| -> BTreeSet<Operation> {
            known
                .roots
                .iter()
                .filter(|(operation, counts)| test(operation, counts))
                .map(|(operation, _)| operation.clone())
                .collect()
        };
        let servers_own = select(&|operation, counts| {
            counts.traces > 0
                && (2 * counts.serving > counts.traces || known.servers.contains(operation))
        });
        let with_calls =
            select(&|operation, counts| counts.with_calls > 0 && !servers_own.contains(operation));
        let (chosen, operations) = match () {
            _ if !query.roots.is_empty() => (
                RootsChosen::Named,
                select(&|operation, _| query.roots.iter().any(|name| **name == *operation.name)),
            ),
            _ if !with_calls.is_empty() => (RootsChosen::WithModelCalls, with_calls),
            _ => (
                RootsChosen::EveryRoot,
                select(&|operation, counts| counts.traces > 0 && !servers_own.contains(operation)),
            ),
        };
        Roots { chosen, operations, servers_own, has_models: known.calls > 0 }
    }

    /// As much of it as bears on an hour.
    pub fn within(&self, hour: &Outline) -> Roots {
        let own = |all: &BTreeSet<Operation>| {
            all.iter().filter(|root| hour.roots.contains_key(root)).cloned().collect()
        };
        Roots { operations: own(&self.operations), servers_own: own(&self.servers_own), ..*self }
    }

    /// Whether a model call in some far hour could change what is said of the window. An endpoint
    /// whose every request fails before its first model has none near.
    pub fn may_change(&self, window: &Outline, query: &Query) -> bool {
        let in_trouble = |(operation, counts): (&Operation, &RootCounts)| {
            let is_left_out = counts.traces > 0
                && !self.operations.contains(operation)
                && !self.servers_own.contains(operation);
            is_left_out && (counts.failed > 0 || counts.longest_ns > query.budget_ns)
        };
        match self.chosen {
            RootsChosen::Named => false,
            RootsChosen::WithModelCalls => window.roots.iter().any(in_trouble),
            RootsChosen::EveryRoot => !window.roots.is_empty(),
        }
    }

    pub fn role(&self, hour: &Hour, trace: &Trace) -> Role {
        self.role_of(trace, self.operations.contains(hour.root_of(trace)))
    }

    /// The same, for many traces of one hour.
    pub fn roles<'a>(&'a self, hour: &'a Hour) -> impl Fn(&Trace) -> Role {
        let is_chosen = |step: &Step| self.operations.contains(&step.operation);
        let chosen = Vec::from_iter(hour.steps.iter().map(is_chosen));
        move |trace| self.role_of(trace, chosen[hour.nodes_of(trace)[0].step as usize])
    }

    fn role_of(&self, trace: &Trace, is_chosen: bool) -> Role {
        // A named root counts even where its parent belongs to a caller that sends no spans.
        if is_chosen && (trace.has_root || self.chosen == RootsChosen::Named) {
            return match () {
                _ if trace.odd => Role::Odd,
                _ if trace.finished => Role::Verification,
                _ => Role::Unfinished,
            };
        }
        let looks_like_one = is_chosen
            || !trace.calls().is_empty()
            || trace.staged
            || self.chosen == RootsChosen::EveryRoot;
        if !trace.has_root && looks_like_one { Role::Unfinished } else { Role::Other }
    }
}
