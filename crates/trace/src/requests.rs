//! Divides a trace that holds several requests. A verification is a request, and not a trace id.
//!
//! A caller may send one `traceparent` again and again. And a server may leak its context: uvicorn
//! hands that of a request with a large body to the next on the same connection, which then ignores
//! its own headers. Such a request is given back to the client span that it fits in time.

use std::collections::BTreeMap;

use gpublame_telemetry::time::{MILLISECOND, SECOND};
use gpublame_telemetry::{Kind, SpanId};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::tree::ROUNDING_NS;
use crate::{Interner, SpanRow, Symbol};

/// How far the ends of a leaked request may lie from those of its client span: where both name one
/// address, and where only their times tie them.
const AT_ONE_ADDRESS_NS: i64 = SECOND;
const BY_TIME_ALONE_NS: i64 = 20 * MILLISECOND;
/// The most leaked requests that are compared with one client span.
const MAX_CANDIDATES: usize = 512;
/// The most requests that wait for their leaked calls. Past it, the earliest go without.
const MAX_HELD: usize = 20_000;

/// The spans of one request.
#[derive(Debug)]
pub struct Request {
    /// The first is the request's own span.
    pub rows: Vec<SpanRow>,
    /// It was recorded beneath an earlier request, so its caller is not known.
    is_leaked: bool,
    /// Its trace held other requests too.
    shares_a_trace: bool,
}

impl Request {
    fn times(&self) -> (i64, i64) {
        let timed = self.rows.iter().filter(|row| !row.odd);
        let start_ns = timed.clone().map(|row| row.start_ns).min().unwrap_or(0);
        (start_ns, timed.map(end_ns).max().unwrap_or(start_ns))
    }
}

fn end_ns(row: &SpanRow) -> i64 {
    row.start_ns.saturating_add(row.duration_ns)
}

/// Whether a span may be a server's for one request. Under a leaked context, such a span is INTERNAL.
fn serves_a_request(row: &SpanRow, interner: &Interner) -> bool {
    let is_http = || {
        let hints = interner.hints(row.name);
        interner.shape(row).request.is_some() || (hints.is_http && !hints.is_bookkeeping)
    };
    !row.odd && (row.kind == Kind::Server || (row.kind == Kind::Internal && is_http()))
}

/// Whether a request's span stands beneath a span of its own process that had already ended.
fn is_leaked(row: &SpanRow, parent: &SpanRow, interner: &Interner) -> bool {
    let is_surely_a_request = interner.shape(row).request.is_some()
        || (interner.hints(row.name).is_http
            && (row.name == parent.name || interner.hints(parent.name).is_bookkeeping));
    is_surely_a_request
        && row.resource == parent.resource
        && !matches!(parent.kind, Kind::Client | Kind::Producer)
        && row.start_ns > parent.start_ns
        && row.start_ns >= end_ns(parent) - ROUNDING_NS
        && end_ns(row) > end_ns(parent)
}

/// The requests of a trace, by their starts. None if it holds only one.
pub fn split(rows: &[SpanRow], interner: &Interner) -> Option<Vec<Request>> {
    let served = || rows.iter().filter(|row| serves_a_request(row, interner));
    let first = served().min_by_key(|row| row.order())?;
    let may_be_another = |row: &SpanRow| {
        (row.kind == Kind::Internal && row.parent.is_some())
            || (row.span_id != first.span_id && row.service == first.service)
    };
    if !served().any(may_be_another) {
        return None;
    }
    let by_id: FxHashMap<SpanId, &SpanRow> = rows.iter().map(|row| (row.span_id, row)).collect();
    let parent_of = |row: &SpanRow| by_id.get(&row.parent?).copied();
    // Two calls to a model whose caller's spans were lost are still one verification's. Those call nobody.
    let calls_others = rows.iter().any(|row| {
        row.service == first.service && matches!(row.kind, Kind::Client | Kind::Producer)
    });
    let stands_alone = |row: &SpanRow| {
        parent_of(first).is_none()
            && row.service == first.service
            && (row.parent.is_none() || (first.parent.is_some() && calls_others))
    };
    let mut tops = Vec::from_iter(served().filter_map(|row| match parent_of(row) {
        Some(parent) => is_leaked(row, parent, interner).then_some((row, true)),
        // The request before it on its connection has been counted, or lies too far back.
        None if row.kind == Kind::Internal && row.parent.is_some() => {
            interner.shape(row).request.map(|_| (row, true))
        }
        None => stands_alone(row).then_some((row, false)),
    }));
    tops.sort_by_key(|(row, _)| row.order());
    tops.dedup_by_key(|(row, _)| row.span_id);
    (tops.len() > 1 || tops.iter().any(|(_, is_leaked)| *is_leaked))
        .then(|| divide(rows, &tops, interner))
}

/// Gives each top the spans beneath it. `tops` are in order, each with whether it was leaked.
fn divide(rows: &[SpanRow], tops: &[(&SpanRow, bool)], interner: &Interner) -> Vec<Request> {
    let mut children = FxHashMap::<_, Vec<SpanId>>::default();
    rows.iter().for_each(|row| children.entry(row.parent).or_default().push(row.span_id));
    let mut owners: FxHashMap<SpanId, usize> =
        tops.iter().map(|(row, _)| row.span_id).zip(0..).collect();
    let mut pending = Vec::from_iter(owners.iter().map(|(&id, &owner)| (id, owner)));
    while let Some((id, owner)) = pending.pop() {
        for &child in children.get(&Some(id)).into_iter().flatten() {
            owners.entry(child).or_insert_with(|| {
                pending.push((child, owner));
                owner
            });
        }
    }
    let request = |&(row, is_leaked): &(&SpanRow, bool)| {
        let parent = row.parent.filter(|_| !is_leaked);
        let rows = vec![SpanRow { parent, kind: Kind::Server, ..row.clone() }];
        Request { rows, is_leaked, shares_a_trace: true }
    };
    let mut requests = Vec::from_iter(tops.iter().map(request));
    let mut rest = Vec::new();
    for row in rows {
        // A span that hangs on none goes to the last request before it, if that was still at work.
        let begun = tops.partition_point(|(top, _)| top.start_ns <= row.start_ns);
        let nearest = begun.checked_sub(1).filter(|&at| {
            let top = tops[at].0;
            row.start_ns <= end_ns(top) && !interner.hints(top.name).only_reads
        });
        match owners.get(&row.span_id).copied().or(nearest) {
            Some(owner) if tops[owner].0.span_id == row.span_id => {}
            Some(owner) => requests[owner].rows.push(row.clone()),
            None => rest.push(row.clone()),
        }
    }
    if !rest.is_empty() {
        requests.insert(0, Request { rows: rest, is_leaked: false, shares_a_trace: true });
    }
    requests
}

/// Turns traces, which come in the order of their earliest starts, into requests in that order.
#[derive(Debug, Default)]
pub struct Untangler {
    /// The requests that have not been passed on, by their starts, each with its end.
    held: BTreeMap<(i64, usize), (Request, i64)>,
    /// How many requests have been held, and how many of those now held were not leaked.
    count: usize,
    waiting: usize,
    /// The addresses that leaked requests have stated, and that their clients have asked for.
    addresses: FxHashSet<Symbol>,
}

impl Untangler {
    /// Takes a trace. `visit` gets each request that is ready, and whether it shared its trace with others.
    pub fn push(
        &mut self,
        rows: &[SpanRow],
        interner: &Interner,
        visit: &mut impl FnMut(&[SpanRow], bool),
    ) {
        let requests = match split(rows, interner) {
            Some(requests) => requests,
            None if self.count == 0 => return visit(rows, false),
            None => vec![Request { rows: rows.to_vec(), is_leaked: false, shares_a_trace: false }],
        };
        let mut clock_ns = i64::MAX;
        for request in requests {
            let (start_ns, end_ns) = request.times();
            clock_ns = clock_ns.min(start_ns);
            self.count += 1;
            self.waiting += usize::from(!request.is_leaked);
            self.held.insert((start_ns, self.count), (request, end_ns));
        }
        self.release(clock_ns, interner, visit);
    }

    /// Passes on all that is left.
    pub fn finish(mut self, interner: &Interner, visit: &mut impl FnMut(&[SpanRow], bool)) {
        self.release(i64::MAX, interner, visit);
    }

    /// A request's leaked calls lie in traces that began before it ended, so by then all have come.
    fn release(
        &mut self,
        clock_ns: i64,
        interner: &Interner,
        visit: &mut impl FnMut(&[SpanRow], bool),
    ) {
        while let Some(first) = self.held.first_entry()
            && (first.get().1 <= clock_ns || self.waiting > MAX_HELD)
        {
            let (mut request, _) = first.remove();
            self.waiting -= usize::from(!request.is_leaked);
            self.reclaim(&mut request, interner);
            visit(&request.rows, request.shares_a_trace);
        }
    }

    /// Puts beneath each of a request's unanswered client spans the leaked request that fits it.
    fn reclaim(&mut self, request: &mut Request, interner: &Interner) {
        let mut done = 0;
        while done < request.rows.len() {
            let added = &request.rows[done..];
            done = request.rows.len();
            let answers = added.iter().filter(|row| {
                row.kind == Kind::Server || (row.kind == Kind::Client && interner.is_a_request(row))
            });
            let answered = FxHashSet::from_iter(answers.filter_map(|row| row.parent));
            let is_open = |row: &&SpanRow| {
                row.kind == Kind::Client
                    && !row.odd
                    && !answered.contains(&row.span_id)
                    && !interner.shape(row).is_database
            };
            let mut clients = Vec::from_iter(added.iter().filter(is_open).cloned());
            clients.sort_by_key(SpanRow::order);
            for client in clients {
                let Some(key) = self.best_fit(&client, interner) else { continue };
                let Some((leaked, _)) = self.held.remove(&key) else { continue };
                let address = |row: &SpanRow| interner.set_states(row.attributes).address;
                self.addresses
                    .extend(address(&client).filter(|&it| Some(it) == address(&leaked.rows[0])));
                // A span's id need only be unique within its own trace.
                let salt = (key.1 as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                request.rows.extend(leaked.rows.into_iter().map(|row| SpanRow {
                    trace_id: client.trace_id,
                    span_id: SpanId(row.span_id.0 ^ salt),
                    parent: Some(row.parent.map_or(client.span_id, |id| SpanId(id.0 ^ salt))),
                    ..row
                }));
                request.shares_a_trace = true;
            }
        }
    }

    fn best_fit(&self, client: &SpanRow, interner: &Interner) -> Option<(i64, usize)> {
        let address = |row: &SpanRow| interner.set_states(row.attributes).address;
        let misfit_ns = |server: &SpanRow| {
            let leeway_ns = match address(client).zip(address(server)) {
                Some((asked, own)) if asked == own => AT_ONE_ADDRESS_NS,
                Some((_, own)) if self.addresses.contains(&own) => return None,
                _ if interner.shape(client).is_external => return None,
                _ => BY_TIME_ALONE_NS,
            };
            let late_ns = (server.start_ns - client.start_ns).abs();
            // A client that gave up did not see the end.
            let early_ns = if client.error { 0 } else { (end_ns(client) - end_ns(server)).abs() };
            (server.service != client.service && late_ns.max(early_ns) <= leeway_ns)
                .then_some(late_ns + early_ns)
        };
        let earliest = (client.start_ns - BY_TIME_ALONE_NS, 0);
        let latest = (end_ns(client).min(client.start_ns + AT_ONE_ADDRESS_NS), usize::MAX);
        let near = self.held.range(earliest..latest).filter(|(_, (other, _))| other.is_leaked);
        let fits = near.take(MAX_CANDIDATES).filter_map(|(&key, (other, _))| {
            misfit_ns(&other.rows[0]).map(|misfit_ns| (misfit_ns, key))
        });
        fits.min().map(|(_, key)| key)
    }
}
