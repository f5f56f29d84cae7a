//! Finds the traces that belong to one verification.

use std::collections::BTreeSet;

use gpublame_telemetry::TraceId;
use gpublame_telemetry::relations::{LONGEST_PAUSE_NS, Relations};
use gpublame_telemetry::time::{Window, hour_of};
use rustc_hash::FxHashSet;

use crate::part::Wanted;
use crate::{Result, Snapshot, Table};

/// A span's hash of one attribute's value.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct KeyedSpan<'a> {
    pub trace_id: TraceId,
    pub start_ns: i64,
    pub attribute: &'a str,
    pub hash: u64,
}

impl Snapshot {
    /// The links and keys of the spans that start in a window.
    pub fn relations(&self, window: Window) -> Result<Relations> {
        let mut relations = Relations::new(self.key());
        self.correlated_spans(window, |heads, columns| {
            for (id, rows) in heads.trace_ids.runs() {
                for row in rows.filter(|&row| window.contains(columns.starts()[row])) {
                    let correlation = columns.correlation(row);
                    if !correlation.is_empty() {
                        relations.add(&columns.span(row, id, |_, _| ()), correlation);
                    }
                }
            }
        })?;
        Ok(relations)
    }

    /// Visits every hash of a key in the hours that a window touches.
    pub fn keyed_spans(&self, window: Window, mut visit: impl FnMut(KeyedSpan)) -> Result<()> {
        let is_read = |name: &str| ["trace_id", "start", "keys"].contains(&name);
        let wanted = Wanted { window, columns: Some(&is_read), any_of: &["keys"], traces: None };
        self.read(Table::Spans, wanted, |part, group| {
            let columns = part.some_span_columns(&group)?;
            for (trace_id, rows) in part.heads(&group)?.trace_ids.runs() {
                for row in rows {
                    let start_ns = columns.starts()[row];
                    for (attribute, hash) in columns.correlation(row).each_key() {
                        visit(KeyedSpan { trace_id, start_ns, attribute, hash });
                    }
                }
            }
            Ok(())
        })
    }

    /// These traces, and all others of their verifications.
    pub(crate) fn with_related(&self, traces: &BTreeSet<TraceId>) -> Result<BTreeSet<TraceId>> {
        let (mut hours, mut all) = (BTreeSet::new(), traces.clone());
        self.spans(Window::ALL, Some(&|id| traces.contains(&id)), |heads, _| {
            let own = heads.trace_ids.runs().filter(|(id, _)| traces.contains(id));
            hours.extend(own.map(|(_, rows)| hour_of(heads.starts()[rows.start])));
        })?;
        for hour in hours {
            let around = Window::hour(hour).widened(2 * LONGEST_PAUSE_NS);
            let relations = self.relations(around)?;
            if relations.is_empty() {
                continue;
            }
            let mut known = FxHashSet::default();
            self.spans(around, None, |heads, _| {
                known.extend(heads.trace_ids.runs().map(|(id, _)| id))
            })?;
            all.extend(
                traces.iter().flat_map(|&id| relations.verification(id, |id| known.contains(&id))),
            );
        }
        Ok(all)
    }
}
