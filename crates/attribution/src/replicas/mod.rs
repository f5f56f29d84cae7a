//! Model calls as their replicas served them: who waited, who worked, and who shared a GPU.
//!
//! Every call counts here, whatever the query selects, because every call took up its replica.

mod pauses;
mod queues;
mod resolver;

use gpublame_pool::{ReplicaIndex, ServedCall};
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::Range;

use gpublame_telemetry::stats::IntervalSet;
use gpublame_telemetry::time::{Window, ms};
use gpublame_trace::{GpuInventory, Join, Name, Query, ReplicaId, values};
use index_vec::{IndexVec, define_index_type};

use crate::gpu::Placement;
use crate::release::Release;
use crate::traces::{Call, HourTraces, Trace, in_order};
use gpublame_telemetry::stats::union;

use resolver::ReplicaResolver;

define_index_type! {
    /// An index in [`ReplicaCalls::served`].
    pub struct CallIndex = u32;
}

type Served = IndexVec<CallIndex, ServedCall>;

/// One process serving one model on one GPU.
#[derive(Debug)]
pub struct Replica {
    /// It has no version, since a replica may change that, and no endpoint, since it may have several.
    pub site: ReplicaId,
    /// See [`ReplicaId::replica`].
    pub name: Name,
    pub model: Name,
    pub join: Join,
    /// No label ties it to its GPU, and its behaviour does.
    pub is_joined_by_behaviour: bool,
    pub card: Option<Name>,
    /// Its calls, in the order in which it began them. An index in this list is a turn.
    pub calls: Vec<CallIndex>,
    /// The first replica in the same process, which may serve several models.
    pub process: ReplicaIndex,
    busy: OnceCell<IntervalSet>,
    /// Two of its batches were on the GPU at once.
    pub(crate) overlaps: bool,
    /// Some of its calls were served together.
    pub(crate) has_batches: bool,
    /// The longest gap before one of its calls' spans, and the longest work on one.
    longest_gap_ns: i64,
    longest_work_ns: i64,
    /// Some gap is long enough to be a wait.
    has_long_gaps: bool,
}

/// What many calls to one replica have in common.
#[derive(Debug)]
pub struct CallKind {
    pub replica: ReplicaIndex,
    pub stage: Name,
    pub release: Release,
    /// The name of the calls' span.
    pub entry: Option<Name>,
    /// See [`group`].
    pub group: Option<Name>,
    pub calls: usize,
}

#[derive(Debug, Default)]
pub struct ReplicaCalls {
    pub served: Served,
    pub replicas: IndexVec<ReplicaIndex, Replica>,
    pub kinds: Vec<CallKind>,
    /// For each process that stood still, when it did, in order.
    pub pauses: BTreeMap<ReplicaIndex, Vec<Window>>,
    /// The id of each call of the first hour given.
    ids: Vec<Option<CallIndex>>,
}

/// A call on its way to its replica.
struct Found<'a> {
    call: &'a Call,
    weight: f64,
    kind: u32,
    /// Its index among the first hour's calls, or [`NOT_OWN`].
    own: u32,
    trace: u32,
    hour: u8,
}

const NOT_OWN: u32 = u32::MAX;

/// The set of traces that a trace is compared within, where the query divides them: staging is
/// not measured against production, nor passports against identity cards.
#[inline]
pub fn group(hour: &HourTraces, trace: &Trace, query: &Query) -> Option<Name> {
    if query.by.is_none() && query.conditions.is_empty() {
        return None;
    }
    let value = query.by.as_ref().and_then(|key| values(hour.labels_of(trace), key).next());
    Some(format!("{} {value:?}", query.admits(hour.labels_of(trace))).into())
}

/// How many traces one stands for under sampling. Where each of its parts was sampled by itself, it is whole
/// only if all were kept.
#[inline]
pub fn weight(hour: &HourTraces, trace: &Trace, query: &Query) -> f64 {
    query.weight(Some(trace.weight)).powi(if hour.is_sampled_apart {
        trace.parts.into()
    } else {
        1
    })
}

impl ReplicaCalls {
    /// All calls of `hours[0]`, and those of the other hours that start in `reach`.
    pub fn of(
        hours: &[&HourTraces],
        reach: Window,
        inventory: &GpuInventory,
        placement: &Placement,
        query: &Query,
    ) -> ReplicaCalls {
        let mut resolver = ReplicaResolver::new(inventory, placement);
        let mut found: IndexVec<ReplicaIndex, Vec<Found>> = IndexVec::new();
        for (slot, hour) in in_order(hours) {
            resolver.begin(hour);
            for (index, trace) in
                (0..).zip(&hour.traces).filter(|(_, trace)| !trace.calls().is_empty())
            {
                if slot > 0 && !reach.contains(trace.start_ns) {
                    continue;
                }
                let (group, weight) = (group(hour, trace, query), query.weight(Some(trace.weight)));
                for (at, call) in trace.calls().zip(&hour.calls[trace.calls()]) {
                    let kind = resolver.kind(hour, call, &group);
                    found.raw.resize_with(resolver.replicas.len(), Vec::new);
                    let own = if slot == 0 { at as u32 } else { NOT_OWN };
                    let alike = &mut resolver.kinds[kind as usize];
                    alike.calls += 1;
                    let weight = if call.ignores_sampling && hour.has_unsampled_callers {
                        1.0
                    } else {
                        weight
                    };
                    found[alike.replica].push(Found {
                        call,
                        weight,
                        kind,
                        own,
                        trace: index,
                        hour: slot as u8,
                    });
                }
            }
        }
        let mut work = ReplicaCalls {
            served: IndexVec::with_capacity(found.iter().map(Vec::len).sum()),
            replicas: resolver.replicas,
            kinds: resolver.kinds,
            ids: vec![None; hours[0].calls.len()],
            pauses: BTreeMap::new(),
        };
        // A replica's calls stand side by side, because all that follows goes through them replica by replica.
        for ((id, replica), calls) in work.replicas.iter_mut_enumerated().zip(found) {
            replica
                .calls
                .extend((work.served.len()..work.served.len() + calls.len()).map(CallIndex::new));
            work.served.extend(calls.iter().map(|found| served(found, id)));
            for (&call, found) in replica.calls.iter().zip(calls) {
                if found.own != NOT_OWN {
                    work.ids[found.own as usize] = Some(call);
                }
            }
            queues::reconstruct(replica, &mut work.served);
        }
        queues::share_gpus(&work.replicas, &mut work.served);
        work.pauses = pauses::find(&work);
        queues::find_unseen_waits(&mut work);
        work
    }

    /// The id of a call of the first hour, given its index there.
    #[inline]
    pub fn id(&self, call: usize) -> Option<CallIndex> {
        self.ids[call]
    }

    #[inline]
    pub fn replica_of(&self, call: CallIndex) -> &Replica {
        &self.replicas[self.served[call].replica]
    }

    pub fn replicas_where(&self, test: impl Fn(&Replica) -> bool) -> Vec<ReplicaIndex> {
        self.replicas.indices().filter(|&id| test(&self.replicas[id])).collect()
    }

    /// The pauses of a replica's process that overlap a window.
    pub fn pauses_in(&self, replica: &Replica, window: Window) -> &[Window] {
        let all = self.pauses.get(&replica.process).map_or(&[][..], Vec::as_slice);
        let first = all.partition_point(|pause| pause.until <= window.since);
        &all[first..all.partition_point(|pause| pause.since < window.until).max(first)]
    }

    /// The turns of the calls that a replica began in a window.
    pub fn turns(&self, replica: &Replica, window: Window) -> Range<usize> {
        let before =
            |time| replica.calls.partition_point(|&call| self.served[call].start_ns < time);
        before(window.since)..before(window.until)
    }

    #[inline]
    pub fn kind(&self, call: &ServedCall) -> &CallKind {
        &self.kinds[call.kind as usize]
    }

    pub fn calls_of<'a>(
        &'a self,
        replica: &'a Replica,
    ) -> impl DoubleEndedIterator<Item = &'a ServedCall> + Clone {
        replica.calls.iter().map(|&call| &self.served[call])
    }
}

impl Replica {
    /// What tied it to its GPU, as tables name it.
    pub fn joined_by(&self) -> &'static str {
        if self.is_joined_by_behaviour { "behaviour" } else { self.join.by.name() }
    }

    /// When it was working.
    pub fn busy(&self, served: &Served) -> &IntervalSet {
        self.busy.get_or_init(|| union(self.calls.iter().map(|&call| served[call].working())))
    }
}

fn served(
    &Found { call, weight, kind, trace, hour, .. }: &Found,
    replica: ReplicaIndex,
) -> ServedCall {
    let (arrival_ns, end_ns) = (call.start_ns, call.start_ns + call.duration_ns);
    let Call { on_gpu, gpu_ns, .. } = *call;
    let mut served = ServedCall {
        replica,
        kind,
        weight,
        arrival_ns,
        start_ns: arrival_ns,
        end_ns,
        on_gpu: Window { since: arrival_ns + on_gpu.since, until: arrival_ns + on_gpu.until },
        wait_ms: 0.0,
        unseen_ms: 0.0,
        host_ms: ms(call.duration_ns - gpu_ns),
        gpu_ms: ms(gpu_ns),
        alone_ms: ms(gpu_ns),
        batch: call.batch.max(1),
        batch_members: 1,
        wait_measured: call.wait_measured,
        split: call.split,
        error: call.error,
        sent_ns: arrival_ns - call.gap_ns,
        trace,
        hour,
    };
    served.begin_after(call.wait_ns);
    served
}
