//! An [`HourTraces`] cut into slices for the cache, so that a query reads only the minutes that it needs.

use std::ops::Range;

use gpublame_attribution::traces::{Call, HourTraces, Node, Trace, narrow, wide};
use gpublame_telemetry::time::Window;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

/// The traces in a slice.
const TRACES: usize = 2048;
/// How many slices are fetched with one request.
const AT_ONCE: usize = 4;

/// The part of an hour that a query needs. More may come with it.
#[derive(Debug, Clone, Copy)]
pub struct ReadRange {
    /// The traces that start in it, with their calls.
    pub traces: Window,
    /// Those that run at some time in it, with their nodes too.
    pub nodes: Window,
}

impl ReadRange {
    pub const ALL: ReadRange = ReadRange { traces: Window::ALL, nodes: Window::ALL };

    /// Both, and all between them.
    pub fn and(self, other: ReadRange) -> ReadRange {
        let hull = |a: Window, b: Window| Window {
            since: a.since.min(b.since),
            until: a.until.max(b.until),
        };
        ReadRange { traces: hull(self.traces, other.traces), nodes: hull(self.nodes, other.nodes) }
    }
}

/// Some bytes of the body.
#[derive(Serialize, Deserialize)]
struct Piece {
    bytes: Range<u64>,
    hash: u64,
}

#[derive(Serialize, Deserialize)]
struct Slice {
    first_start_ns: i64,
    last_start_ns: i64,
    last_end_ns: i64,
    /// Its ranges in the whole hour's lists.
    traces: Range<usize>,
    label_sets: Range<usize>,
    calls: Range<usize>,
    nodes: Range<usize>,
    /// The first three lists, and the nodes.
    pieces: Vec<Piece>,
}

/// Where the slices lie in a body, and the hour without them.
#[derive(Serialize, Deserialize)]
pub struct Index {
    rest: HourTraces,
    slices: Vec<Slice>,
}

impl Piece {
    fn write(body: &mut Vec<u8>, value: &impl Serialize) -> Option<Piece> {
        let start = body.len();
        *body = postcard::to_extend(value, std::mem::take(body)).ok()?;
        Some(Piece { bytes: start as u64..body.len() as u64, hash: xxh3_64(&body[start..]) })
    }

    fn read<T: DeserializeOwned>(&self, bytes: &[u8]) -> Option<T> {
        (xxh3_64(bytes) == self.hash).then(|| postcard::from_bytes(bytes).ok())?
    }
}

impl Slice {
    fn of(hour: &HourTraces, traces: Range<usize>) -> Option<Slice> {
        let (own, next) = (&hour.traces[traces.clone()], hour.traces.get(traces.end));
        let first = own.first()?;
        let within = |start: fn(&Trace) -> u32, all: usize| {
            start(first) as usize..next.map_or(all, |next| start(next) as usize)
        };
        Some(Slice {
            first_start_ns: own.iter().map(|trace| trace.start_ns).min()?,
            last_start_ns: own.iter().map(|trace| trace.start_ns).max()?,
            last_end_ns: own.iter().map(Trace::end_ns).max()?,
            traces,
            label_sets: within(|trace| trace.labels.start, hour.label_sets.len()),
            calls: within(|trace| trace.calls.start, hour.calls.len()),
            nodes: within(|trace| trace.nodes.start, hour.nodes.len()),
            pieces: vec![],
        })
    }

    fn starts_in(&self, window: Window) -> bool {
        self.first_start_ns <= window.until && self.last_start_ns >= window.since
    }

    fn runs_in(&self, window: Window) -> bool {
        self.first_start_ns <= window.until && self.last_end_ns >= window.since
    }

    /// Adds its traces to an hour, where their indexes differ from those in the whole.
    fn add_to(&self, hour: &mut HourTraces, lists: &[u8], nodes: Option<&[u8]>) -> Option<()> {
        let (traces, label_sets, calls): (Vec<Trace>, Vec<u32>, Vec<Call>) =
            self.pieces[0].read(lists)?;
        let moved = |own: Range<u32>, whole: &Range<usize>, to: usize| {
            let own = wide(&own);
            narrow(own.start - whole.start + to..own.end - whole.start + to)
        };
        hour.traces.extend(traces.into_iter().map(|trace| Trace {
            labels: moved(trace.labels, &self.label_sets, hour.label_sets.len()),
            calls: moved(trace.calls, &self.calls, hour.calls.len()),
            nodes: nodes.map_or(0..0, |_| moved(trace.nodes, &self.nodes, hour.nodes.len())),
            ..trace
        }));
        if let Some(nodes) = nodes {
            let left_out = (self.calls.start - hour.calls.len()) as u32;
            let moved = |node: Node| Node { call: node.call.saturating_sub(left_out), ..node };
            hour.nodes.extend(self.pieces[1].read::<Vec<Node>>(nodes)?.into_iter().map(moved));
        }
        hour.label_sets.extend(label_sets);
        hour.calls.extend(calls);
        Some(())
    }
}

impl Index {
    /// The index of a whole hour, and the body.
    pub fn cut(hour: &HourTraces) -> Option<(Index, Vec<u8>)> {
        let count = hour.traces.len();
        let slice = |first| Slice::of(hour, first..count.min(first + TRACES));
        let mut slices: Vec<Slice> =
            (0..count).step_by(TRACES).map(slice).collect::<Option<_>>()?;
        let mut body = Vec::new();
        for slice in &mut slices {
            let lists = (
                &hour.traces[slice.traces.clone()],
                &hour.label_sets[slice.label_sets.clone()],
                &hour.calls[slice.calls.clone()],
            );
            let nodes = &hour.nodes[slice.nodes.clone()];
            slice.pieces = vec![Piece::write(&mut body, &lists)?, Piece::write(&mut body, &nodes)?];
        }
        let rest = HourTraces {
            classes: hour.classes.clone(),
            sites: hour.sites.clone(),
            labels: hour.labels.clone(),
            summary: hour.summary.clone(),
            order: hour.order.clone(),
            is_joined: hour.is_joined,
            is_sampled_apart: hour.is_sampled_apart,
            has_unsampled_callers: hour.has_unsampled_callers,
            ..HourTraces::default()
        };
        Some((Index { rest, slices }, body))
    }

    /// A time by which all traces that start in a window have ended.
    pub fn last_end_ns(&self, window: Window) -> i64 {
        let slices = self.slices.iter().filter(|slice| slice.starts_in(window));
        slices.map(|slice| slice.last_end_ns).max().unwrap_or(window.since)
    }

    /// Puts together what is needed. None if `fetch` fails, or gives another body's bytes.
    pub fn read<B: AsRef<[u8]>>(
        self,
        need: ReadRange,
        fetch: impl Fn(&[Range<u64>]) -> Option<Vec<B>>,
    ) -> Option<HourTraces> {
        // Each slice that is needed, with the pieces of it that are.
        let mut wanted: Vec<(&Slice, &[Piece])> = Vec::new();
        for slice in &self.slices {
            if slice.runs_in(need.nodes) {
                wanted.push((slice, &slice.pieces));
            } else if slice.starts_in(need.traces) {
                wanted.push((slice, &slice.pieces[..1]));
            }
        }
        let with_nodes = || wanted.iter().filter(|(_, pieces)| pieces.len() > 1);
        let sum = |length: fn(&Slice) -> usize| wanted.iter().map(|own| length(own.0)).sum();
        let mut hour = HourTraces {
            traces: Vec::with_capacity(sum(|slice| slice.traces.len())),
            label_sets: Vec::with_capacity(sum(|slice| slice.label_sets.len())),
            calls: Vec::with_capacity(sum(|slice| slice.calls.len())),
            nodes: Vec::with_capacity(with_nodes().map(|(slice, _)| slice.nodes.len()).sum()),
            is_part: with_nodes().count() < self.slices.len(),
            ..self.rest
        };
        for some in wanted.chunks(AT_ONCE) {
            let ranges = some.iter().flat_map(|own| own.1).map(|piece| piece.bytes.clone());
            let fetched = fetch(&Vec::from_iter(ranges))?;
            let mut fetched = fetched.iter().map(B::as_ref);
            for (slice, pieces) in some {
                let lists = fetched.next()?;
                let nodes = if pieces.len() > 1 { Some(fetched.next()?) } else { None };
                slice.add_to(&mut hour, lists, nodes)?;
            }
        }
        Some(hour)
    }
}
