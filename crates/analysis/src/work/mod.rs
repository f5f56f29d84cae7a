//! Model calls as their replicas served them: who waited, who worked, and who shared a GPU.
//!
//! Every call counts here, whatever the query selects, because every call took up its replica.

pub mod baseline;
pub mod episodes;
mod queues;
mod sorter;

use std::cell::OnceCell;

use gpublame_telemetry::time::{Window, ms};
use prefetch_index::prefetch_index;

use crate::Query;
use crate::gpu::{Join, Placement, Roster};
use crate::reduce::{Call, Hour, Name, Site, Trace, in_order};
use gpublame_telemetry::stats::Stretches;
use gpublame_trace::values;
use sorter::Sorter;

/// One process serving one model on one GPU.
#[derive(Debug)]
pub struct Replica {
    /// With no version, since a replica may change it, and no endpoint, since it may have several.
    pub site: Site,
    /// See [`Site::replica`].
    pub name: Name,
    pub model: Name,
    pub join: Join,
    /// No label ties it to its GPU, and its behaviour does.
    pub is_joined_by_behaviour: bool,
    pub card: Option<Name>,
    /// Its calls, in the order in which it began them.
    pub calls: Vec<usize>,
    busy: OnceCell<Stretches>,
    /// Two of its batches were on the GPU at once.
    overlaps: bool,
}

/// What many calls to one replica have in common.
#[derive(Debug)]
pub struct CallKind {
    pub replica: usize,
    pub stage: Name,
    pub version: Option<Name>,
    /// The name of the calls' span.
    pub entry: Option<Name>,
    /// See [`group`].
    pub group: Option<Name>,
    pub calls: usize,
}

/// A call. Instants are by its host's clock.
#[derive(Debug, Default, Clone)]
pub struct Served {
    pub replica: usize,
    /// Its place among the work's kinds.
    pub kind: u32,
    /// How many calls it stands for.
    pub weight: f64,
    pub arrival_ns: i64,
    pub start_ns: i64,
    pub end_ns: i64,
    /// When it was on the GPU. Where no span says, all of its work counts.
    pub on_gpu: (i64, i64),
    pub wait_ms: f64,
    /// The part of the wait that passed before its span began.
    pub unseen_ms: f64,
    pub host_ms: f64,
    pub gpu_ms: f64,
    /// Its fair share of that: what it would have taken with no other traced call on the GPU.
    pub alone_ms: f64,
    pub batch: u32,
    /// The traced calls in its batch, itself included.
    pub mates: u16,
    pub wait_measured: bool,
    /// Spans tell GPU work from host work.
    pub split: bool,
    pub error: bool,
    /// See [`gpublame_trace::tree::CallFacts::gap_ns`].
    pub gap_ns: i64,
}

#[derive(Debug, Default)]
pub struct Work {
    pub served: Vec<Served>,
    pub replicas: Vec<Replica>,
    pub kinds: Vec<CallKind>,
    /// For each call of the first hour given, its place in `served`.
    places: Vec<Option<u32>>,
}

/// A call on its way to its replica.
struct Found<'a> {
    call: &'a Call,
    weight: f64,
    kind: u32,
    /// Its place among the first hour's calls, or [`NOT_OWN`].
    own: u32,
}

const NOT_OWN: u32 = u32::MAX;
/// Calls that lie far apart in memory are each fetched this many calls before their turn.
pub const AHEAD: usize = 24;

/// The set of traces that a trace is compared within, where the query divides them: staging is
/// not measured against production, nor passports against identity cards.
pub fn group(hour: &Hour, trace: &Trace, query: &Query) -> Option<Name> {
    if query.by.is_none() && query.conditions.is_empty() {
        return None;
    }
    let value = query.by.as_ref().and_then(|key| values(hour.labels_of(trace), key).next());
    Some(format!("{} {value:?}", query.admits(hour.labels_of(trace))).into())
}

/// How many like it a trace stands for. Where each of its parts was sampled by itself, it is whole
/// only if all were kept.
pub fn weight(hour: &Hour, trace: &Trace, query: &Query) -> f64 {
    query.weight(Some(trace.weight)).powi(if hour.is_sampled_apart {
        trace.parts.into()
    } else {
        1
    })
}

impl Work {
    /// All calls of `hours[0]`, and those of the other hours that start in `reach`.
    pub fn of(
        hours: &[&Hour],
        reach: Window,
        roster: &Roster,
        placement: &Placement,
        query: &Query,
    ) -> Work {
        let mut sorter = Sorter::new(roster, placement);
        let mut found: Vec<Vec<Found>> = Vec::new();
        for (slot, hour) in in_order(hours) {
            sorter.begin(hour);
            for trace in hour.traces.iter().filter(|trace| !trace.calls().is_empty()) {
                if slot > 0 && !reach.contains(trace.start_ns) {
                    continue;
                }
                let (group, weight) = (group(hour, trace, query), query.weight(Some(trace.weight)));
                for (at, call) in trace.calls().zip(&hour.calls[trace.calls()]) {
                    let kind = sorter.kind(hour, call, &group);
                    found.resize_with(sorter.replicas.len(), Vec::new);
                    let own = if slot == 0 { at as u32 } else { NOT_OWN };
                    let alike = &mut sorter.kinds[kind as usize];
                    alike.calls += 1;
                    let weight = if call.ignores_sampling && hour.has_unsampled_callers {
                        1.0
                    } else {
                        weight
                    };
                    found[alike.replica].push(Found { call, weight, kind, own });
                }
            }
        }
        let mut work = Work {
            served: Vec::with_capacity(found.iter().map(Vec::len).sum()),
            replicas: sorter.replicas,
            kinds: sorter.kinds,
            places: vec![None; hours[0].calls.len()],
        };
        // A replica's calls stand side by side, because all that follows goes through them replica by replica.
        for (at, (replica, calls)) in work.replicas.iter_mut().zip(found).enumerate() {
            replica.calls.extend(work.served.len()..work.served.len() + calls.len());
            work.served.extend(calls.iter().enumerate().map(|(place, found)| {
                if let Some(later) = calls.get(place + AHEAD) {
                    later.call.prefetch();
                }
                Served::new(found.call, at, found.kind, found.weight)
            }));
            for (&place, found) in replica.calls.iter().zip(calls) {
                if found.own != NOT_OWN {
                    work.places[found.own as usize] = Some(place as u32);
                }
            }
            queues::reconstruct(replica, &mut work.served);
        }
        queues::find_unseen_waits(&work.replicas, &mut work.served);
        queues::share_gpus(&work.replicas, &mut work.served);
        work
    }

    /// The place in `served` of a call of the first hour.
    pub fn place(&self, call: usize) -> Option<usize> {
        self.places[call].map(|place| place as usize)
    }

    pub fn kind(&self, call: &Served) -> &CallKind {
        &self.kinds[call.kind as usize]
    }

    pub fn calls_of<'a>(
        &'a self,
        replica: &'a Replica,
    ) -> impl DoubleEndedIterator<Item = &'a Served> + Clone {
        replica.calls.iter().map(|&call| &self.served[call])
    }
}

impl Replica {
    /// What tied it to its GPU, as tables name it.
    pub fn joined_by(&self) -> &'static str {
        if self.is_joined_by_behaviour { "behaviour" } else { self.join.by.name() }
    }

    /// Whether both are one process, which serves several models.
    pub fn is_same_process(&self, other: &Replica) -> bool {
        std::ptr::eq(self, other)
            || (self.site.is_one_machine()
                && self.name == other.name
                && self.site.service == other.site.service
                && self.site.instance == other.site.instance
                && self.join.gpus == other.join.gpus)
    }

    /// When it was working.
    pub fn busy(&self, served: &[Served]) -> &Stretches {
        self.busy.get_or_init(|| {
            self.calls.iter().map(|&call| (served[call].start_ns, served[call].end_ns)).collect()
        })
    }
}

impl Served {
    #[inline]
    fn new(call: &Call, replica: usize, kind: u32, weight: f64) -> Served {
        let (arrival_ns, end_ns) = (call.start_ns, call.start_ns + call.duration_ns);
        let (from, to, gpu_ns) = call.gpu;
        let mut served = Served {
            replica,
            kind,
            weight,
            arrival_ns,
            start_ns: arrival_ns,
            end_ns,
            on_gpu: (arrival_ns + from, arrival_ns + to),
            wait_ms: 0.0,
            unseen_ms: 0.0,
            host_ms: ms(call.duration_ns - gpu_ns),
            gpu_ms: ms(gpu_ns),
            alone_ms: ms(gpu_ns),
            batch: call.batch,
            mates: 1,
            wait_measured: call.wait_measured,
            split: call.split,
            error: call.error,
            gap_ns: call.gap_ns,
        };
        served.begin_after(call.wait_ns);
        served
    }

    /// Turns the first part of the call into waiting.
    fn begin_after(&mut self, wait_ns: i64) {
        let wait_ms = ms(wait_ns).min(if self.split { self.host_ms } else { self.gpu_ms });
        self.wait_ms += wait_ms;
        self.start_ns += wait_ns;
        if self.split {
            self.host_ms -= wait_ms;
            self.start_ns = self.start_ns.min(self.on_gpu.0);
        } else {
            self.gpu_ms -= wait_ms;
            (self.on_gpu.0, self.alone_ms) = (self.start_ns, self.gpu_ms);
        }
    }

    /// Starts to fetch it into the processor's cache.
    #[inline]
    pub fn prefetch(&self) {
        prefetch_index(std::slice::from_ref(&self.wait_ms), 0);
        prefetch_index(std::slice::from_ref(&self.split), 0);
    }

    pub fn work_ms(&self) -> f64 {
        self.host_ms + self.gpu_ms
    }
}
