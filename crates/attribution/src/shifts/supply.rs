//! Fewer replicas, and a replica that got more than its share for its speed.

use std::cell::LazyCell;

use gpublame_pool::{ReplicaIndex, ServedCall};
use gpublame_telemetry::Values;
use gpublame_telemetry::stats::{IntervalSet, mean, union};
use gpublame_telemetry::time::{MINUTE, Window, ms};
use gpublame_trace::Name;

use super::rises::{Observation, rises};
use super::{Finder, Shift};
use crate::history::Factor;
use crate::release::workload;
use crate::replicas::Member;
use crate::rules::{Lost, Uneven};
use crate::thresholds::{ACTIVE_UTIL, SLOW_RATIO, XID_REACH_NS};

/// So many samples show whether a pod that gets no calls is idle.
const IDLE_SAMPLES: usize = 36;
/// Spreading the calls helps only if those at the other replicas lost at most this share of the time.
const SIBLINGS_LOST: f64 = 0.5;
/// A replica got an even share of the calls if it got no more than this many times that. A run is found where chance raised it.
const EVEN: f64 = 1.4;
/// A replica's usual work is taken from about so many of its calls.
const CALLS_ASKED: usize = 32;

/// A pod of the pool's workload that holds a GPU and never got a call. It shows only in the labels of that GPU.
struct UncalledPod {
    name: Name,
    gpu: Name,
    during: Window,
}

/// What a member's fair share depends on.
struct Speed {
    /// The calls that it serves in a millisecond of health.
    usual: f64,
    slow: Vec<(Window, f64)>,
}

impl Speed {
    fn at(&self, time_ns: i64) -> f64 {
        let ratios = self.slow.iter().filter(|(during, _)| during.contains(time_ns));
        ratios.fold(self.usual, |speed, (_, ratio)| speed / ratio)
    }
}

/// `losses` are those of the calls during a shift.
fn had_room_elsewhere(member: &Member, losses: &[Option<(ReplicaIndex, f64)>]) -> bool {
    let lost_ms = |is_own: bool| {
        let side = losses
            .iter()
            .flatten()
            .filter(|(replica, _)| member.replicas.contains(replica) == is_own);
        mean(side.map(|(_, ms)| *ms)).unwrap_or(0.0)
    };
    lost_ms(false) <= SIBLINGS_LOST * lost_ms(true)
}

impl Finder<'_> {
    /// When a member's own work was slow. A balancer that leaves it out then has not lost it.
    fn slow_times(&self, member: &Member) -> IntervalSet {
        let own = self
            .sources
            .slowdowns
            .iter()
            .filter(|slowdown| member.replicas.contains(&slowdown.replica));
        union(own.filter(|slowdown| slowdown.change.is_none()).map(|slowdown| slowdown.during))
    }

    pub(super) fn replicas(&self) -> Vec<Shift> {
        let slow = Vec::from_iter(self.pool.members.iter().map(|member| self.slow_times(member)));
        let serving = |time_ns: i64| {
            let members = self.pool.members.iter().zip(&slow);
            members
                .filter(|(member, slow)| member.serves_at(time_ns) || slow.contains(time_ns))
                .count()
        };
        let expected = |time_ns: i64| {
            let standing = self.changes.iter().filter(|change| {
                change.factor == Factor::Replicas && change.during.contains(time_ns)
            });
            standing
                .map(|change| change.moved_at(time_ns).now as usize)
                .fold(self.reference.replicas_at(time_ns), usize::min)
        };
        // The count changes only where a member begins or stops, and is read once a minute between.
        let seen = self.pool.seen().intersect(self.reference.reach);
        let ends = self
            .pool
            .members
            .iter()
            .flat_map(|member| &member.serving)
            .flat_map(|own| [own.since, own.until]);
        let mut times = Vec::from_iter(ends.filter(|&time| seen.contains(time)));
        times.extend((seen.since..seen.until).step_by(MINUTE as usize).chain([seen.until]));
        times.sort_unstable();
        let counts = Vec::from_iter(times.windows(2).map(|pair| {
            (Window { since: pair[0], until: pair[1] }, serving(pair[0]).max(1), expected(pair[0]))
        }));
        let is_short = |&(_, serving, expected): &(Window, usize, usize)| serving < expected;
        let runs =
            counts.chunk_by(|a, b| is_short(a) == is_short(b)).filter(|run| is_short(&run[0]));
        runs.filter_map(|run| self.loss(run)).collect()
    }

    /// `counts` are the stretches of a loss, each with the replicas that served and that were expected.
    fn loss(&self, counts: &[(Window, usize, usize)]) -> Option<Shift> {
        let during = Window { since: counts[0].0.since, until: counts[counts.len() - 1].0.until };
        let deepest = counts
            .iter()
            .max_by_key(|(during, serving, expected)| (expected - serving, during.length()));
        let &(worst, serving, expected) = deepest?;
        let mut gone = self.gone(worst.since);
        gone.truncate(expected - serving);
        let failed_gpu = gone.iter().find_map(|(name, since, gpus)| {
            let reach = Window { since: *since, until: during.until }.widened(XID_REACH_NS);
            gpus.iter().find_map(|gpu| self.sources.gpus.failed(name, gpu, reach))
        });
        let began_ns = gone.iter().map(|(_, since, _)| *since).min()?;
        let ends = [during.since, during.until].map(|time_ns| Observation {
            time_ns,
            seen: 1.0,
            expected: 1.0,
        });
        let mut shift = self.shift(Factor::Replicas, &ends, expected as f64);
        shift.during.since = during.since.min(began_ns);
        shift.kept = counts
            .iter()
            .map(|&(own, serving, expected)| (own.since, serving as f64 / expected as f64))
            .collect();
        shift.moved.now = serving as f64;
        shift.moved.replicas = serving;
        shift.moved.lost =
            Lost { replicas: gone.into_iter().map(|(name, ..)| name).collect(), failed_gpu };
        Some(shift)
    }

    /// The replicas that had served and did not at some time, those that stopped last first. Each comes
    /// with the time at which it stopped, and its GPUs.
    fn gone(&self, time_ns: i64) -> Vec<(Name, i64, Vec<Name>)> {
        let work = self.sources.work;
        let silent = self.pool.members.iter().filter_map(|member| {
            let gpus =
                member.replicas.iter().flat_map(|&replica| &work.replicas[replica].join.gpus);
            Some((member.name.clone(), member.silent_since(time_ns)?, gpus.cloned().collect()))
        });
        let has_served = |name: &Name| {
            let member = self.pool.members.iter().find(|member| member.name == *name);
            member.is_some_and(|member| {
                member.serving.first().is_some_and(|first| first.since <= time_ns)
            })
        };
        let earlier = self.reference.earlier.iter().filter(|(name, _)| !has_served(name));
        let earlier = earlier
            .map(|(name, (last_ns, gpus))| (name.clone(), time_ns.min(*last_ns), gpus.clone()));
        let mut gone = Vec::from_iter(silent.chain(earlier));
        gone.sort_by_key(|(_, since, _)| std::cmp::Reverse(*since));
        gone
    }

    fn idle_pods(&self) -> Vec<UncalledPod> {
        let gpus = self.sources.gpus;
        let pods = self
            .pool
            .replicas
            .iter()
            .filter_map(|&replica| self.sources.work.replicas[replica].site.pod.as_deref());
        let Some(own) = pods.map(workload).next() else { return vec![] };
        // A pod that served once, and is part of a lasting loss, was not passed over by the balancer.
        let lost = Vec::from_iter(self.changes.iter().flat_map(|change| change.lost_replicas()));
        let holds = gpus
            .inventory
            .gpus
            .iter()
            .flat_map(|(gpu, device)| device.holds.iter().map(move |hold| (gpu, hold)));
        let uncalled = holds.filter(|(_, hold)| {
            workload(&hold.pod) == own
                && !gpus.traced_pods.contains(&hold.pod)
                && !lost.contains(&&hold.pod)
        });
        let pods = uncalled.map(|(gpu, hold)| UncalledPod {
            name: hold.pod.clone(),
            gpu: gpu.clone(),
            during: Window { since: hold.start_ns, until: hold.end_ns + MINUTE }
                .intersect(self.pool.seen()),
        });
        let is_idle = |pod: &UncalledPod| {
            let samples = gpus.readings(&pod.gpu).spread(pod.during, IDLE_SAMPLES);
            mean(samples.iter().filter_map(Values::busy)).is_some_and(|util| util < ACTIVE_UTIL)
        };
        pods.filter(is_idle).collect()
    }

    fn speed(&self, member: &Member) -> Speed {
        let some = member.places.iter().step_by(member.places.len() / CALLS_ASKED + 1);
        let work_ms = mean(some.filter_map(|&place| {
            Some(self.sources.usual[self.pool.calls[place]].as_ref()?.healthy_work())
        }));
        let own = self
            .sources
            .slowdowns
            .iter()
            .filter(|slowdown| member.replicas.contains(&slowdown.replica));
        let slow = own.map(|slowdown| (slowdown.bounds, (1.0 - slowdown.loss).max(0.01).recip()));
        Speed { usual: work_ms.map_or(0.0, |ms| ms.max(1e-3).recip()), slow: slow.collect() }
    }

    /// A replica is compared with its peers. The calls that it takes over from a slow one are no fault of the balancer.
    pub(super) fn shares(&self) -> Vec<Shift> {
        let idle_pods = self.idle_pods();
        if self.pool.members.len() + idle_pods.len() < 2 {
            return vec![];
        }
        let speeds = Vec::from_iter(self.pool.members.iter().map(|member| self.speed(member)));
        let idle_speed = mean(speeds.iter().map(|speed| speed.usual)).unwrap_or(0.0);
        let mut edges = Vec::from_iter(
            (self.pool.members.iter().flat_map(|member| &member.serving))
                .chain(speeds.iter().flat_map(|speed| &speed.slow).map(|(during, _)| during))
                .chain(idle_pods.iter().map(|pod| &pod.during))
                .flat_map(|window| [window.since, window.until])
                .chain([i64::MIN]),
        );
        edges.sort_unstable();
        edges.dedup();
        let total = |&time_ns: &i64| {
            let serving = self
                .pool
                .members
                .iter()
                .zip(&speeds)
                .filter(|(member, _)| member.serves_at(time_ns));
            let idle = idle_pods.iter().filter(|pod| pod.during.contains(time_ns)).count();
            serving.map(|(_, speed)| speed.at(time_ns)).sum::<f64>() + idle as f64 * idle_speed
        };
        let totals = Vec::from_iter(edges.iter().map(total));
        let losses = LazyCell::new(|| self.losses());

        let mut shifts = Vec::new();
        for (at, (member, speed)) in self
            .pool
            .members
            .iter()
            .zip(&speeds)
            .enumerate()
            .filter(|(_, (_, speed))| speed.usual > 0.0)
        {
            let fair = |time_ns: i64| {
                let others =
                    totals[edges.partition_point(|&edge| edge <= time_ns) - 1] - speed.at(time_ns);
                speed.usual / (speed.usual + others.max(0.0))
            };
            let observation = |pair: &[usize]| {
                let time_ns = self.pool.sent_ns[pair[1]];
                Observation {
                    time_ns,
                    seen: 1.0,
                    expected: (pair[1] - pair[0]) as f64 * fair(time_ns),
                }
            };
            let all = Vec::from_iter(member.places.windows(2).map(observation));
            for run in rises(&all).into_iter().map(|run| &all[run]) {
                let mut shift =
                    self.shift(Factor::Share, run, 100.0 * fair(run[run.len() / 2].time_ns));
                shift.member = Some(at);
                let even_pct =
                    100.0 / self.pool.serving_at(run[run.len() / 2].time_ns).max(1) as f64;
                let is_on_a_slower_card =
                    SLOW_RATIO * speed.usual < idle_speed && shift.moved.now <= EVEN * even_pct;
                shift.moved.uneven =
                    Some(self.uneven(member, shift.during, is_on_a_slower_card, &idle_pods));
                let during = &losses[self.pool.places(shift.during)];
                shifts.extend(had_room_elsewhere(member, during).then_some(shift));
            }
        }
        shifts
    }

    /// For each of the pool's calls, its replica and the time that it took beyond its usual work.
    fn losses(&self) -> Vec<Option<(ReplicaIndex, f64)>> {
        let loss = |&id| {
            let call: &ServedCall = &self.sources.work.served[id];
            let usual = self.sources.usual[id].as_ref()?;
            Some((call.replica, ms(call.end_ns - call.arrival_ns) - usual.work()))
        };
        self.pool.calls.iter().map(loss).collect()
    }

    fn uneven(
        &self,
        member: &Member,
        during: Window,
        is_on_a_slower_card: bool,
        idle_pods: &[UncalledPod],
    ) -> Uneven {
        let replica = &self.sources.work.replicas[member.replicas[0]];
        let idle = idle_pods
            .iter()
            .filter(|pod| 2 * pod.during.intersect(during).length() > during.length());
        Uneven {
            replica: member.name.clone(),
            process: replica.site.process(),
            slower_card: replica.card.clone().filter(|_| is_on_a_slower_card),
            idle_pods: idle.map(|pod| pod.name.clone()).collect(),
        }
    }
}
