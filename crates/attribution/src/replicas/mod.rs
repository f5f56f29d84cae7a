//! Model calls as their replicas served them: who waited, who worked, and who shared a GPU.
//!
//! Every call counts here, whatever the query selects, because every call took up its replica.

mod pauses;
mod pools;
mod queues;
mod resolver;
mod retries;

pub use gpublame_pool::{CallIndex, ServedCall};
use gpublame_pool::{ReplicaIndex, Served};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use gpublame_telemetry::conventions::Attribute;
use gpublame_telemetry::stats::IntervalSet;
use gpublame_telemetry::time::{Window, ms};
use gpublame_trace::{GpuInventory, Join, Labels, Name, Query, ReplicaId, values};
use index_vec::{IndexVec, index_vec};

use crate::gpu::Placement;
use crate::release::Release;
use crate::traces::{Call, HourTraces, Trace, in_order};
use gpublame_telemetry::stats::union;

use crate::history::WorkKind;
use crate::site::PoolId;
use gpublame_trace::JoinedBy;
pub use pools::{Member, PoolCalls, Request};
use resolver::ReplicaResolver;

/// One process serving one model on one GPU.
#[derive(Debug)]
pub struct Replica {
    /// It has no version, since a replica may change that, and no endpoint, since it may have several.
    pub site: ReplicaId,
    /// See [`ReplicaId::replica`].
    pub name: Name,
    pub model: Name,
    /// Its pool, and the index of that among the hour's.
    pub pool: PoolId,
    pub pool_index: usize,
    pub join: Join,
    /// No label ties it to its GPU, and its behaviour does.
    pub is_joined_by_behaviour: bool,
    pub card: Option<Name>,
    /// Its calls, in the order in which it began them. An index in this list is a turn.
    pub calls: Vec<CallIndex>,
    /// The first replica in the same process, which may serve several models.
    pub process: ReplicaIndex,
    busy: OnceLock<IntervalSet>,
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
    /// A plan keeps them when all else of the hour has gone.
    pub served: Arc<Served>,
    pub replicas: IndexVec<ReplicaIndex, Replica>,
    pub kinds: Vec<CallKind>,
    /// For each process that stood still, when it did, in order.
    pub pauses: BTreeMap<ReplicaIndex, Vec<Window>>,
    pub pools: Vec<PoolCalls>,
    /// For each hour that was given, the id of each of its calls.
    ids: Vec<Vec<Option<CallIndex>>>,
    /// Each call's index among its replica's calls, and among its pool's.
    turns: IndexVec<CallIndex, u32>,
    places: IndexVec<CallIndex, u32>,
}

/// A trace's value of the attribute that the query divides by. With a model, that model's own value comes first,
/// since every model of a trace may state a version or a pod.
pub fn group_value<'a>(
    hour: &'a HourTraces,
    trace: &'a Trace,
    query: &'a Query,
) -> Option<&'a str> {
    let key = query.by.as_ref()?;
    let of_model = query.model.as_deref().and_then(|model| {
        let names_it = |set: &&Labels| query.mapping.find(Attribute::Model, set) == Some(model);
        let calls = hour.calls_of(trace);
        let own = calls.iter().filter(|call| hour.site(call.site).model.as_deref() == Some(model));
        let resources = own.map(|call| &hour.labels[call.resource as usize]);
        hour.labels_of(trace).filter(names_it).chain(resources).find_map(|set| set.get(key))
    });
    of_model.map(String::as_str).or_else(|| values(hour.labels_of(trace), key).next())
}

/// The set of traces that a trace is compared within, where the query divides them: passports are
/// not measured against identity cards.
#[inline]
pub fn group(hour: &HourTraces, trace: &Trace, query: &Query) -> Option<Name> {
    if query.by.is_none() && query.conditions.is_empty() {
        return None;
    }
    let value = group_value(hour, trace, query);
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
        let traces = |slot: usize| {
            let all = (0..).zip(&hours[slot].traces).filter(|(_, trace)| !trace.calls().is_empty());
            all.filter(move |(_, trace)| slot == 0 || reach.contains(trace.start_ns))
        };
        let mut kinds = Vec::with_capacity(hours.iter().map(|hour| hour.calls.len()).sum());
        for (slot, hour) in in_order(hours) {
            resolver.begin(hour);
            for (_, trace) in traces(slot) {
                let group = group(hour, trace, query);
                for call in &*hour.calls_of(trace) {
                    let kind = resolver.kind(hour, call, &group);
                    resolver.kinds[kind as usize].calls += 1;
                    kinds.push(kind);
                }
            }
        }
        let mut served: Served = index_vec![ServedCall::default(); kinds.len()];
        let mut work = ReplicaCalls {
            replicas: resolver.replicas,
            kinds: resolver.kinds,
            ids: hours.iter().map(|hour| vec![None; hour.calls.len()]).collect(),
            ..ReplicaCalls::default()
        };
        // A replica's calls stand side by side, because all that follows goes through them replica by replica.
        let mut next = work.first_ids();
        let mut kinds = kinds.into_iter();
        for (slot, hour) in in_order(hours) {
            for (index, trace) in traces(slot) {
                let trace_weight = query.weight(Some(trace.weight));
                let calls = &*hour.calls_of(trace);
                let retries = retries::retries(hour, calls);
                for ((at, call), kind) in calls.iter().enumerate().zip(&mut kinds) {
                    let replica = work.kinds[kind as usize].replica;
                    let id = next[replica];
                    next[replica] += 1;
                    let is_unsampled = call.ignores_sampling && hour.has_unsampled_callers;
                    served[id] = ServedCall {
                        replica,
                        kind,
                        weight: if is_unsampled { 1.0 } else { trace_weight },
                        trace: index,
                        hour: slot as u8,
                        trace_start_ns: trace.start_ns,
                        is_retry: retries.binary_search(&at).is_ok(),
                        has_caller: trace.has_root || !is_unsampled,
                        ..timed(call)
                    };
                    work.ids[slot][trace.calls().start + at] = Some(id);
                    work.replicas[replica].calls.push(id);
                }
            }
        }
        work.replicas.iter_mut().for_each(|replica| queues::reconstruct(replica, &mut served));
        queues::share_gpus(&work.replicas, &mut served);
        queues::share_sets_of_gpus(&work.replicas, &mut served);
        work.served = Arc::new(served);
        work.pauses = pauses::find(&work);
        queues::find_unseen_waits(&mut work);
        work.pools = pools::of(&work, hours, query);
        work.number_calls();
        work
    }

    /// Where each replica's calls begin.
    fn first_ids(&self) -> IndexVec<ReplicaIndex, CallIndex> {
        let mut counts: IndexVec<ReplicaIndex, usize> = index_vec![0; self.replicas.len()];
        self.kinds.iter().for_each(|kind| counts[kind.replica] += kind.calls);
        let firsts = counts.iter().scan(0, |sum, count| Some(std::mem::replace(sum, *sum + count)));
        firsts.map(CallIndex::new).collect()
    }

    fn number_calls(&mut self) {
        self.turns.resize(self.served.len(), 0);
        self.places.resize(self.served.len(), 0);
        for replica in &self.replicas {
            (0..).zip(&replica.calls).for_each(|(turn, &call)| self.turns[call] = turn);
        }
        for (index, pool) in self.pools.iter().enumerate() {
            (0..).zip(&pool.calls).for_each(|(place, &call)| self.places[call] = place);
            pool.replicas.iter().for_each(|&replica| self.replicas[replica].pool_index = index);
        }
    }

    /// The id of a call of the first hour, given its index there.
    #[inline]
    pub fn id(&self, call: usize) -> Option<CallIndex> {
        self.id_in(0, call)
    }

    /// The same for any of the hours, by its index among those given.
    pub fn id_in(&self, hour: usize, call: usize) -> Option<CallIndex> {
        self.ids[hour][call]
    }

    pub fn turn(&self, call: CallIndex) -> usize {
        self.turns[call] as usize
    }

    pub fn place(&self, call: CallIndex) -> usize {
        self.places[call] as usize
    }

    pub fn pool_of(&self, replica: &Replica) -> &PoolCalls {
        &self.pools[replica.pool_index]
    }

    pub fn work_kind(&self, call: &ServedCall) -> WorkKind {
        let replica = &self.replicas[call.replica];
        WorkKind {
            pool: replica.pool.clone(),
            card: replica.card.clone(),
            entry: self.kind(call).entry.clone(),
            split: call.split,
        }
    }

    #[inline]
    pub fn replica_of(&self, call: CallIndex) -> &Replica {
        &self.replicas[self.served[call].replica]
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
        before(window.since)..before(window.until.max(window.since))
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

    /// An index may be the process's own, under `CUDA_VISIBLE_DEVICES`, and not the host's.
    pub fn is_joined_by_index(&self) -> bool {
        matches!(self.join.by, JoinedBy::HostAndIndex | JoinedBy::Config)
    }

    /// When it was working.
    pub fn busy(&self, served: &Served) -> &IntervalSet {
        self.busy.get_or_init(|| union(self.calls.iter().map(|&call| served[call].working())))
    }
}

/// A call with its times, as its spans give them.
fn timed(call: &Call) -> ServedCall {
    let (arrival_ns, end_ns) = (call.start_ns, call.start_ns + call.duration_ns);
    let Call { on_gpu_ns: [since, until], gpu_ns, .. } = *call;
    let mut served = ServedCall {
        arrival_ns,
        start_ns: arrival_ns,
        end_ns,
        on_gpu: Window { since: arrival_ns + since, until: arrival_ns + until },
        wait_ms: 0.0,
        unseen_ms: 0.0,
        host_ms: ms(call.duration_ns - gpu_ns),
        gpu_ms: ms(gpu_ns),
        alone_ms: ms(gpu_ns),
        gpu_share: 1.0,
        batch: call.batch.max(1),
        batch_members: 1,
        wait_measured: call.wait_measured,
        split: call.split,
        error: call.error,
        sent_ns: arrival_ns - call.gap_ns,
        ..ServedCall::default()
    };
    served.begin_after(call.wait_ns);
    served
}
