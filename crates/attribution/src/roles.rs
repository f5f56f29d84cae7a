//! Which traces are verifications.

use std::collections::BTreeSet;

pub use gpublame_trace::roots::RootsChosen;
use gpublame_trace::roots::{self, RootCounts};

use gpublame_trace::{Operation, Query};

use crate::traces::{HourSummary, HourTraces, SpanClass, Trace};

/// What a trace counts as.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    Verification,
    /// It looks like one, and its root or some of its work never came.
    Unfinished,
    /// A sampler left out its caller, or some of the traces that it is made of.
    Unsampled,
    /// Its root has impossible times.
    InvalidTimes,
    Other,
}

impl Role {
    pub fn why_no_verification(self) -> Option<&'static str> {
        match self {
            Role::Verification => None,
            Role::Unfinished => {
                Some("Its root, or some of its work, never came, so it counts as unfinished.")
            }
            Role::Unsampled => {
                Some("A sampler left out some of its spans, so it counts only as load.")
            }
            Role::InvalidTimes => Some("Its root has impossible times, so it is not counted."),
            Role::Other => Some("Its root is not one of a verification, so it is not counted."),
        }
    }
}

/// The root spans that stand for verifications.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Roots {
    pub chosen: RootsChosen,
    pub operations: BTreeSet<Operation>,
    /// The roots of calls that came to a model server with no trace context.
    pub servers_own: BTreeSet<Operation>,
    pub has_models: bool,
}

impl Roots {
    pub fn choose(known: &HourSummary, query: &Query) -> Roots {
        let choice = roots::choose(&known.roots, &known.servers, &query.roots);
        Roots {
            chosen: choice.how,
            operations: choice.verifications,
            servers_own: choice.servers_own,
            has_models: known.calls > 0,
        }
    }

    /// The part of it that bears on an hour.
    pub fn within(&self, hour: &HourSummary) -> Roots {
        let own = |all: &BTreeSet<Operation>| {
            all.iter().filter(|root| hour.roots.contains_key(root)).cloned().collect()
        };
        Roots { operations: own(&self.operations), servers_own: own(&self.servers_own), ..*self }
    }

    /// Whether a model call in some far hour could change what is said of this one. An endpoint
    /// whose every request fails before its first model has none near.
    pub fn may_change(&self, hour: &HourSummary, query: &Query) -> bool {
        let in_trouble = |(operation, counts): (&Operation, &RootCounts)| {
            let is_left_out = counts.traces > 0
                && !counts.is_chatter()
                && !self.operations.contains(operation)
                && !self.servers_own.contains(operation);
            is_left_out && (counts.failed > 0 || query.is_breach(counts.longest_ns))
        };
        match self.chosen {
            RootsChosen::Named => false,
            RootsChosen::WithModelCalls => hour.roots.iter().any(in_trouble),
            RootsChosen::EveryRoot => !hour.roots.is_empty(),
        }
    }

    /// Gives the role of each trace of an hour.
    pub fn roles<'a>(&'a self, hour: &'a HourTraces, query: &'a Query) -> impl Fn(&Trace) -> Role {
        let is_chosen = |class: &SpanClass| self.operations.contains(&class.operation);
        let chosen = Vec::from_iter(hour.classes.iter().map(is_chosen));
        move |trace| self.role_of(trace, chosen[trace.root_class as usize], hour, query)
    }

    fn role_of(&self, trace: &Trace, is_chosen: bool, hour: &HourTraces, query: &Query) -> Role {
        // A named root counts even where its parent belongs to a caller that sends no spans.
        if is_chosen && (trace.has_root || self.chosen == RootsChosen::Named) {
            let lacks_a_part = trace.lacks_a_part
                || (trace.is_stalled
                    && self.chosen == RootsChosen::WithModelCalls
                    && trace.calls().is_empty());
            return match () {
                _ if trace.has_invalid_times => Role::InvalidTimes,
                _ if lacks_a_part && hour.is_joined && query.weight(Some(trace.weight)) > 1.0 => {
                    Role::Unsampled
                }
                _ if trace.finished
                    && (!lacks_a_part || query.is_decided(trace.duration_ns, trace.failed)) =>
                {
                    Role::Verification
                }
                _ => Role::Unfinished,
            };
        }
        let looks_like_one = is_chosen
            || !trace.calls().is_empty()
            || trace.staged
            || self.chosen == RootsChosen::EveryRoot;
        match () {
            _ if trace.has_root || !looks_like_one => Role::Other,
            _ if trace.ignores_sampling && hour.has_unsampled_callers => Role::Unsampled,
            _ => Role::Unfinished,
        }
    }
}
