//! The attributes of an hour's breaches and failures, and how common each is among healthy verifications.

use gpublame_attribution::roles::Role;
use std::collections::{BTreeMap, BTreeSet};

use gpublame_attribution::traces::{HourTraces, MARGIN_NS, Trace, in_order, is_an_outcome};
use gpublame_telemetry::TraceId;
use gpublame_telemetry::time::{MINUTE, Window};
use indexmap::IndexSet;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::tables::HourTables;

/// Healthy verifications are counted in bins of this length.
const BIN_NS: i64 = 2 * MINUTE;

/// A value of an attribute. `service` is there if it describes that service's process.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Attribute {
    pub service: Option<String>,
    pub key: String,
    pub value: String,
}

/// How many healthy verifications a bin has, and how many of them had each attribute.
#[derive(Default, Serialize, Deserialize)]
pub struct Bin {
    pub verifications: u32,
    pub counts: BTreeMap<u32, u32>,
}

/// The numbers are indexes in `attributes`.
#[derive(Serialize, Deserialize)]
pub struct AttributeCounts {
    pub attributes: Vec<Attribute>,
    pub missed: Vec<(TraceId, Vec<u32>)>,
    /// The bins by their ends. They begin before the hour and before the window, as an incident's comparison does.
    pub healthy: BTreeMap<i64, Bin>,
}

#[derive(Default)]
struct Indexes {
    attributes: IndexSet<Attribute>,
    of_sets: FxHashMap<(usize, u32), Vec<u32>>,
}

impl Indexes {
    /// Visits the attributes of a trace. One that several of its spans have comes several times.
    fn visit(
        &mut self,
        (slot, hour): (usize, &HourTraces),
        trace: &Trace,
        mut visit: impl FnMut(u32),
    ) {
        for &set in &*hour.sets_of(trace) {
            let indexes = self.of_sets.entry((slot, set)).or_insert_with(|| {
                let labels = &hour.labels[set as usize];
                let attribute = |(key, value): (&String, &String)| Attribute {
                    service: labels.get("service.name").cloned(),
                    key: key.clone(),
                    value: value.clone(),
                };
                labels
                    .iter()
                    .filter(|(key, _)| !is_an_outcome(key))
                    .map(|label| self.attributes.insert_full(attribute(label)).0 as u32)
                    .collect()
            });
            indexes.iter().copied().for_each(&mut visit);
        }
    }

    fn of(&mut self, hour: (usize, &HourTraces), trace: &Trace) -> Vec<u32> {
        let mut all = BTreeSet::new();
        self.visit(hour, trace, |index| all.extend([index]));
        all.into_iter().collect()
    }

    /// Adds how many of some traces have each attribute.
    fn count(
        &mut self,
        hour: (usize, &HourTraces),
        traces: &[&Trace],
        counts: &mut BTreeMap<u32, u32>,
    ) {
        // Each attribute has its count, and the number of the last trace that had it.
        let mut seen = Vec::<(u32, usize)>::new();
        for (number, trace) in (1..).zip(traces) {
            self.visit(hour, trace, |index| {
                if seen.len() <= index as usize {
                    seen.resize(index as usize + 1, (0, 0));
                }
                let (count, last) = &mut seen[index as usize];
                *count += u32::from(std::mem::replace(last, number) != number);
            });
        }
        for (index, (count, _)) in (0..).zip(seen).filter(|(_, (count, _))| *count > 0) {
            *counts.entry(index).or_default() += count;
        }
    }
}

impl AttributeCounts {
    pub fn of(tables: &HourTables) -> AttributeCounts {
        let (context, query, mut indexes) =
            (tables.context, tables.context.query, Indexes::default());
        let missed = tables.traces.iter().filter(|row| row.breach || row.failure);
        let missed = Vec::from_iter(
            missed.map(|row| (row.trace.id, indexes.of((0, context.hour), row.trace))),
        );

        let (own, mut healthy) = (Window::hour(context.number), BTreeMap::<i64, Bin>::new());
        let reach = Window { since: own.since - MARGIN_NS, ..own };
        for (slot, hour) in in_order(&context.hours).filter(|_| !missed.is_empty()) {
            let role = context.roots.roles(hour, query);
            let is_healthy = |trace: &&Trace| {
                reach.contains(trace.start_ns)
                    && role(trace) == Role::Verification
                    && !trace.failed
                    && !query.is_breach(trace.duration_ns)
                    && query.admits(hour.labels_of(trace))
            };
            let traces = Vec::from_iter(hour.traces.iter().filter(is_healthy));
            for alike in traces.chunk_by(|a, b| a.start_ns / BIN_NS == b.start_ns / BIN_NS) {
                let bin = healthy.entry((alike[0].start_ns / BIN_NS + 1) * BIN_NS).or_default();
                bin.verifications += alike.len() as u32;
                indexes.count((slot, hour), alike, &mut bin.counts);
            }
        }
        AttributeCounts { attributes: indexes.attributes.into_iter().collect(), missed, healthy }
    }
}
