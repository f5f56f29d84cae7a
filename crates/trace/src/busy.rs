//! When each process was at work, by its spans alone and with no tree.

use gpublame_telemetry::Kind;

use crate::{Interner, ReplicaKey, SpanRow};

/// Only this many spans of a trace are searched for waits on other processes.
const MAX_SPANS: usize = 512;

/// Visits each interval in which a process served a request of one trace, and did not wait for another process.
pub fn stretches(
    rows: &[SpanRow],
    interner: &Interner,
    mut visit: impl FnMut(ReplicaKey, i64, i64),
) {
    let serves = |row: &&SpanRow| {
        let is_request = matches!(row.kind, Kind::Server | Kind::Consumer)
            || interner.names_its_model(row)
            || interner.is_of_a_replica(row);
        is_request && !row.odd && !interner.is_probe_or_poll(row)
    };
    for request in rows.iter().filter(serves) {
        let (site, mut from, until) = (
            ReplicaKey::of(request, interner),
            request.start_ns,
            request.start_ns + request.duration_ns,
        );
        let is_wait = |row: &&SpanRow| {
            row.kind == Kind::Client
                && row.resource == request.resource
                && !row.odd
                && (from..until).contains(&row.start_ns)
        };
        let waits = rows
            .iter()
            .take(MAX_SPANS)
            .filter(is_wait)
            .map(|row| (row.start_ns, row.start_ns + row.duration_ns));
        let mut waits = Vec::from_iter(waits);
        waits.sort_unstable();
        for (start, end) in waits.into_iter().chain([(until, until)]) {
            if from < start {
                visit(site, from, start);
            }
            from = from.max(end);
        }
    }
}
