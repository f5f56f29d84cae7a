//! Which traces belong together, by their links and by their key.
//!
//! Links are directed: a consumer *follows* the trace that sent its message, which *leads* it. A batch
//! follows many traces, and does not make them one verification. Traces that share a key and follow
//! no other are the *requests* of one *session*.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::correlation::{Correlation, Link};
use crate::time::MINUTE;
use crate::{Kind, Span, TraceId};

/// Requests with one key that begin further apart than this are separate sessions.
pub const LONGEST_PAUSE_NS: i64 = 20 * MINUTE;
/// The most traces that are joined into one verification. A key shared by more traces identifies a
/// tenant, and a trace with more followers is a bulk job, so neither joins anything.
pub const MAX_TRACES: usize = 256;

/// A span that follows a span of another trace.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Edge {
    /// The span that it links to.
    pub leader: Link,
    /// The span that has the link.
    pub follower: Link,
    /// Whether the follower is the root of its trace.
    pub is_root: bool,
}

/// The links and keys of some spans.
#[derive(Debug, Default)]
pub struct Relations {
    key: Option<String>,
    by_leader: FxHashMap<TraceId, Vec<Edge>>,
    by_follower: FxHashMap<TraceId, Vec<Edge>>,
    /// Each trace's hash, with the start of the earliest span that has one.
    hashes: FxHashMap<TraceId, (i64, u64)>,
    by_hash: FxHashMap<u64, BTreeSet<(i64, TraceId)>>,
    /// How many of a trace's inner spans link to other traces, as each step of a generation does to its batch.
    steps: FxHashMap<TraceId, usize>,
}

impl Relations {
    /// Starts with no relations. Traces with the same value of the attribute `key` form a session.
    pub fn new(key: Option<&str>) -> Relations {
        Relations { key: key.map(String::from), ..Default::default() }
    }

    /// Whether no trace is related to any other.
    pub fn is_empty(&self) -> bool {
        self.by_follower.is_empty() && self.hashes.is_empty()
    }

    /// Notes a span. Only a root's or a consumer's links say where its work came from.
    pub fn add<T>(&mut self, span: &Span<T>, correlation: Correlation) {
        let (trace_id, is_root) = (span.trace_id, span.parent.is_none());
        let follower = Link { trace_id, span_id: span.span_id };
        let follows = is_root || span.kind == Kind::Consumer;
        if !follows && correlation.links.is_some() {
            *self.steps.entry(trace_id).or_default() += 1;
        }
        let links = correlation.each_link().filter(|_| follows);
        for leader in links.filter(|link| link.trace_id != trace_id) {
            let edge = Edge { leader, follower, is_root };
            let own = self.by_follower.entry(trace_id).or_default();
            if own.len() < MAX_TRACES * MAX_TRACES
                && !own.iter().rev().take(MAX_TRACES).any(|known| *known == edge)
            {
                own.push(edge);
                self.by_leader.entry(leader.trace_id).or_default().push(edge);
            }
        }
        if let Some(hash) = self.key.as_ref().and_then(|key| correlation.key(key))
            && self.hashes.get(&trace_id).is_none_or(|&known| (span.start_ns, hash) < known)
        {
            self.remove_hash(trace_id);
            self.hashes.insert(trace_id, (span.start_ns, hash));
            self.by_hash.entry(hash).or_default().insert((span.start_ns, trace_id));
        }
    }

    /// Forgets a trace's own links and key.
    pub fn remove(&mut self, trace: TraceId) {
        for edge in self.by_follower.remove(&trace).unwrap_or_default() {
            let Some(edges) = self.by_leader.get_mut(&edge.leader.trace_id) else { continue };
            edges.retain(|other| other.follower.trace_id != trace);
            if edges.is_empty() {
                self.by_leader.remove(&edge.leader.trace_id);
            }
        }
        self.remove_hash(trace);
        self.steps.remove(&trace);
    }

    fn remove_hash(&mut self, trace: TraceId) {
        let Some((start_ns, hash)) = self.hashes.remove(&trace) else { return };
        let Some(traces) = self.by_hash.get_mut(&hash) else { return };
        traces.remove(&(start_ns, trace));
        if traces.is_empty() {
            self.by_hash.remove(&hash);
        }
    }

    /// How many traces have the key, and how many of those share its value with another.
    pub fn keyed(&self) -> (usize, usize) {
        let sizes = self.by_hash.values().map(BTreeSet::len);
        (self.hashes.len(), sizes.filter(|size| (2..=MAX_TRACES).contains(size)).sum())
    }

    /// The links that point into a trace. Those of a bulk job are left out, which links back to none of its tasks.
    pub fn followers(&self, trace: TraceId) -> &[Edge] {
        self.by_leader
            .get(&trace)
            .filter(|edges| {
                edges.len() < MAX_TRACES
                    || self.steps.get(&trace).is_some_and(|steps| 2 * steps > edges.len())
            })
            .map_or(&[], Vec::as_slice)
    }

    /// The links by which a trace follows others, among those for which `is_known` holds.
    pub fn leaders(
        &self,
        trace: TraceId,
        is_known: impl Fn(TraceId) -> bool,
    ) -> impl Iterator<Item = &Edge> {
        self.by_follower.get(&trace).into_iter().flatten().filter(move |edge| {
            is_known(edge.leader.trace_id) && !self.followers(edge.leader.trace_id).is_empty()
        })
    }

    /// The known trace that a trace's root links to. If there are several, it is the first.
    pub fn leader(&self, trace: TraceId, is_known: impl Fn(TraceId) -> bool) -> Option<TraceId> {
        self.leaders(trace, is_known).find(|edge| edge.is_root).map(|edge| edge.leader.trace_id)
    }

    /// The requests of a trace's session, in the order of time. It is empty if the trace is in none.
    pub fn session(&self, trace: TraceId, is_known: impl Fn(TraceId) -> bool) -> Vec<TraceId> {
        let alike = self.hashes.get(&trace).and_then(|(_, hash)| self.by_hash.get(hash));
        let alike = alike.filter(|traces| traces.len() <= MAX_TRACES).into_iter().flatten();
        let requests =
            Vec::from_iter(alike.filter(|(_, id)| self.leader(*id, &is_known).is_none()));
        let mut sessions = requests.chunk_by(|a, b| b.0.saturating_sub(a.0) <= LONGEST_PAUSE_NS);
        let own = sessions.find(|session| session.iter().any(|(_, id)| *id == trace));
        own.unwrap_or_default().iter().map(|(_, id)| *id).collect()
    }

    /// The first trace of the verification that a trace is part of. Links that form a cycle have
    /// no first trace, and then each stands alone.
    pub fn first(&self, trace: TraceId, is_known: impl Fn(TraceId) -> bool) -> TraceId {
        let mut line = std::iter::successors(Some(trace), |&id| self.leader(id, &is_known));
        let top = line.by_ref().take(MAX_TRACES).last().filter(|_| line.next().is_none());
        top.map_or(trace, |top| self.session(top, &is_known).first().copied().unwrap_or(top))
    }

    /// Every trace that holds a part of the verification that a trace is part of.
    pub fn verification(&self, trace: TraceId, is_known: impl Fn(TraceId) -> bool) -> Vec<TraceId> {
        let first = self.first(trace, &is_known);
        let mut found = self.session(first, &is_known);
        if found.is_empty() {
            found.push(first);
        }
        let mut next = 0;
        while let Some(&leader) = found.get(next).filter(|_| found.len() < MAX_TRACES) {
            for edge in self.followers(leader) {
                if !found.contains(&edge.follower.trace_id) {
                    found.push(edge.follower.trace_id);
                }
            }
            next += 1;
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn relations(spans: &[(u128, i64, &str, &str)]) -> Relations {
        let mut relations = Relations::new(Some("k"));
        for &(trace, minute, links, keys) in spans {
            let span: Span<()> =
                Span { trace_id: TraceId(trace), start_ns: minute * MINUTE, ..Default::default() };
            relations.add(&span, Correlation { links: Some(links), keys: Some(keys) });
        }
        relations
    }

    fn whole(relations: &Relations, trace: u128) -> Vec<u128> {
        relations.verification(TraceId(trace), |id| id.0 < 9).iter().map(|id| id.0).collect()
    }

    #[test]
    fn a_batch_belongs_to_each_of_its_leaders_and_does_not_join_them() {
        let relations = relations(&[(3, 0, "1-1,2-1", ""), (4, 0, "2-1", "")]);
        assert_eq!(
            [1, 2, 4].map(|id| whole(&relations, id)),
            [vec![1, 3], vec![2, 3, 4], vec![2, 3, 4]]
        );
    }

    #[test]
    fn a_long_pause_ends_a_session_and_another_attribute_makes_none() {
        let relations = relations(&[
            (2, 5, "", "k=a"),
            (1, 0, "", "k=a"),
            (3, 26, "", "k=a"),
            (4, 1, "", "j=a"),
        ]);
        assert_eq!([2, 3, 4].map(|id| whole(&relations, id)), [vec![1, 2], vec![3], vec![4]]);
    }

    #[test]
    fn a_trace_is_first_if_its_leader_never_came_or_its_links_form_a_cycle() {
        let relations = relations(&[(1, 0, "9-1", ""), (2, 0, "3-1", ""), (3, 0, "2-1", "")]);
        assert_eq!([1, 2, 3].map(|id| relations.first(TraceId(id), |id| id.0 < 9).0), [1, 2, 3]);
    }

    #[test]
    fn nothing_is_left_of_traces_that_are_removed() {
        let mut relations = relations(&[(2, 0, "1-1", "k=a"), (3, 0, "1-1", "k=a")]);
        [2, 3].into_iter().for_each(|id| relations.remove(TraceId(id)));
        assert!(
            relations.is_empty() && relations.by_leader.is_empty() && relations.by_hash.is_empty()
        );
    }
}
