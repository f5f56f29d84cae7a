//! Time lost to other traced calls: saturation, once everything else has been ruled out.

use std::collections::BTreeSet;

use gpublame_telemetry::text::{list, millis};
use gpublame_telemetry::time::{MINUTE, SECOND};

use super::{Cause, Confidence, Finding, Scene};
use crate::work::episodes::{Episode, Symptom};
use crate::work::{Replica, Served, Work};
use gpublame_telemetry::stats::{median, sort_nearly_sorted};

/// A wait is accounted for if traced work filled this much of it.
const ACCOUNTED: f64 = 0.6;
/// Traffic has risen from this ratio to the usual, and a replica's has fallen below this one.
const RISEN: f64 = 1.25;
const FALLEN: f64 = 0.75;
/// The shortest and the longest time before a call over which traffic is measured.
const LOOK_BACK_NS: (i64, i64) = (MINUTE, 4 * MINUTE);
/// A replica that should have had this many calls and had none is missing.
const EXPECTED_CALLS: f64 = 5.0;

/// A rise of this many standard deviations of a count of random arrivals is a surge.
const SURGE_DEVIATIONS: f64 = 3.0;
/// The same for the time in which a queue grew, which always had more than its share of arrivals.
const BURST_DEVIATIONS: f64 = 3.5;
/// A slow replica's calls can have started a queue at its sibling this long after it recovered.
const SPILL_NS: i64 = 10 * SECOND;
/// A wait of this many calls' work is more than chance, whatever the traffic.
const LONG_QUEUE: f64 = 4.0;

/// When each replica's calls came, with the running sum of their weights.
pub struct Traffic {
    arrivals: Vec<Vec<(i64, f64)>>,
    /// Each replica's usual calls a second.
    usual: Vec<f64>,
}

impl Traffic {
    fn of(work: &Work) -> Traffic {
        let mut traffic = Traffic { arrivals: vec![], usual: vec![] };
        for replica in &work.replicas {
            let mut arrivals: Vec<(i64, f64)> =
                work.calls_of(replica).map(|call| (call.arrival_ns, call.weight)).collect();
            sort_nearly_sorted(&mut arrivals, |arrival| arrival.0);
            // Stretches of equal numbers of calls, each counted by its length, give the rate that
            // held most of the time, however thin the traffic.
            let stretch = (arrivals.len() / 40).max(10);
            let rate = |calls: &[(i64, f64)]| {
                let seconds = (calls[calls.len() - 1].0 - calls[0].0).max(1) as f64 / SECOND as f64;
                (calls[1..].iter().map(|call| call.1).sum::<f64>() / seconds, seconds)
            };
            let mut rates: Vec<(f64, f64)> =
                arrivals.chunks(stretch).filter(|calls| calls.len() > 1).map(rate).collect();
            rates.sort_by(|a, b| a.0.total_cmp(&b.0));
            let mut left = rates.iter().map(|rate| rate.1).sum::<f64>() / 2.0;
            let middle = rates.iter().find(|rate| {
                left -= rate.1;
                left <= 0.0
            });
            traffic.usual.push(middle.map_or(0.0, |rate| rate.0));
            let mut sum = 0.0;
            for arrival in &mut arrivals {
                sum += arrival.1;
                arrival.1 = sum;
            }
            traffic.arrivals.push(arrivals);
        }
        traffic
    }

    /// Calls a second.
    fn rate(&self, replica: usize, (since, until): (i64, i64)) -> f64 {
        let arrivals = &self.arrivals[replica];
        let before = |time: i64| {
            arrivals
                .partition_point(|arrival| arrival.0 <= time)
                .checked_sub(1)
                .map_or(0.0, |at| arrivals[at].1)
        };
        (before(until) - before(since)) * SECOND as f64 / (until - since).max(1) as f64
    }

    /// Calls a second to some replicas, then and usually.
    fn compare(&self, replicas: &[usize], during: (i64, i64)) -> (f64, f64) {
        replicas.iter().fold((0.0, 0.0), |(now, usual), &replica| {
            (now + self.rate(replica, during), usual + self.usual[replica])
        })
    }

    /// How many times their usual calls some replicas got, if that is clearly more than chance.
    fn burst_ratio(&self, replicas: &[usize], during: (i64, i64), weight: f64) -> Option<f64> {
        let (rate, usual) = self.compare(replicas, during);
        let seconds = (during.1 - during.0) as f64 / SECOND as f64 / weight;
        // Twice the root of a Poisson count has a deviation of 1, even where the count is small.
        let is_clear =
            2.0 * ((rate * seconds).sqrt() - (usual * seconds).sqrt()) >= BURST_DEVIATIONS;
        (is_clear && rate >= RISEN * usual).then(|| rate / usual)
    }
}

impl Scene<'_> {
    fn replicas_where(&self, test: impl Fn(&Replica) -> bool) -> Vec<usize> {
        (0..self.work.replicas.len()).filter(|&at| test(&self.work.replicas[at])).collect()
    }

    /// Whether an episode is only a symptom of load. A busy server slows a little, as its host work
    /// competes. So where calls rose by more than they slowed, and no GPU shows a fault, load came first.
    pub(super) fn is_from_load(&self, at: usize) -> bool {
        let episode = &self.episodes[at];
        let replica = &self.work.replicas[episode.replica];
        let weight = self.work.served[replica.calls[episode.calls.start]].weight;
        // Its calls came earlier than they were served, by the time that they queued.
        let arrivals = replica.calls[episode.calls.clone()]
            .iter()
            .map(|&call| self.work.served[call].arrival_ns);
        let during = arrivals.clone().min().zip(arrivals.max()).unwrap_or(episode.during);
        let rose = |during| {
            let traffic = self.traffic.get_or_init(|| Traffic::of(&self.work));
            let siblings = self.replicas_where(|other| other.model == replica.model);
            traffic
                .burst_ratio(&siblings, during, weight)
                .is_some_and(|ratio| ratio > episode.ratio)
        };
        episode.symptom == Symptom::Gpu
            && matches!(self.episode_finding(at).cause, Cause::Unknown | Cause::NotGpu)
            && (rose(during)
                || rose((during.1 - SPILL_NS, during.1))
                || self.is_made_up_for(episode))
    }

    /// Whether the other models on its device seem faster by about what this one lost. How they divide
    /// the device is assumed, and only their sum is measured, so then nothing was slow.
    fn is_made_up_for(&self, episode: &Episode) -> bool {
        let own = &self.work.replicas[episode.replica];
        let lost_ms = |replica: &Replica| {
            let from =
                |time| replica.calls.partition_point(|&at| self.work.served[at].start_ns < time);
            let calls = &replica.calls[from(episode.during.0)..from(episode.during.1)];
            let lost = |&at: &usize| {
                let (call, usual) = (&self.work.served[at], self.usual[at].as_ref()?);
                Some((call.alone_ms - usual.alone.ms) / f64::from(call.mates.max(1)))
            };
            calls.iter().filter_map(lost).sum::<f64>()
        };
        let shares_it = |other: &&Replica| match own.join.gpu() {
            Some(gpu) => other.join.gpu() == Some(gpu),
            None => other.is_same_process(own),
        };
        let own_ms = lost_ms(own);
        own_ms > 0.0
            && self.work.replicas.iter().filter(shares_it).map(lost_ms).sum::<f64>() < own_ms / 2.0
    }

    pub(super) fn load_finding(&self, at: usize, queue_began_ns: i64) -> Finding {
        let call = &self.work.served[at];
        let replica = &self.work.replicas[call.replica];
        let traffic = self.traffic.get_or_init(|| Traffic::of(&self.work));
        let since = queue_began_ns
            .clamp(call.arrival_ns - LOOK_BACK_NS.1, call.arrival_ns - LOOK_BACK_NS.0);
        let siblings = self.replicas_where(|other| other.model == replica.model);
        // A burst of some seconds is lost in the rate of a whole minute.
        let burst = (queue_began_ns.max(since), call.arrival_ns);
        let lately = if traffic.burst_ratio(&siblings, burst, call.weight).is_some() {
            burst
        } else {
            (since, call.arrival_ns)
        };
        let (rate, usual_rate) = traffic.compare(&siblings, lately);

        let spill = || {
            self.spill_over(call, traffic, &siblings, (queue_began_ns - SPILL_NS, call.start_ns))
                .filter(|_| rate < RISEN * usual_rate)
        };
        if let Some(finding) =
            self.always_held_back(at).or_else(spill).or_else(|| self.slow_in_parallel(at, traffic))
        {
            return finding;
        }
        let (process, model, gpu) = (replica.site.process(), &replica.model, self.gpu_of(at));
        let usual_work = self.usual[at].as_ref().map_or(call.work_ms(), |usual| usual.work());
        let waited = call.wait_ms >= call.work_ms() - usual_work;
        let on_gpu = gpu
            .as_ref()
            .map_or(0.0, |gpu| self.watch.traced(gpu).share_of(call.arrival_ns, call.start_ns));
        let of_process = self.work.replicas.iter().filter(|other| other.is_same_process(replica));
        let busy = of_process
            .map(|own| own.busy(&self.work.served).share_of(call.arrival_ns, call.start_ns));
        let accounted = !waited || busy.sum::<f64>().max(on_gpu) >= ACCOUNTED;
        let sampled =
            call.weight > 1.0 || gpu.as_ref().is_some_and(|gpu| self.watch.is_mostly_untraced(gpu));
        let idle = gpu
            .as_ref()
            .and_then(|gpu| self.watch.utilisation(gpu, call.arrival_ns, call.start_ns))
            .is_some_and(|busy| busy < 0.1);
        if !accounted && (!sampled || idle) {
            let evidence = format!(
                "The call waited {} at {process}, and no traced work there accounts for it.",
                millis(call.wait_ms)
            );
            let next_step = format!(
                "If traces are sampled, give --sample-rate. Otherwise look for a pause in {process}, or for calls that it does not trace."
            );
            return Finding {
                gpu,
                replica: Some(replica.name.clone()),
                ..Finding::new(Cause::Unknown, Confidence::Low, evidence, next_step)
            };
        }

        let mut evidence = match waited {
            true => format!(
                "The call waited {} at {process}, which worked at its usual speed of {} a call.",
                millis(call.wait_ms),
                millis(usual_work)
            ),
            false => format!(
                "The call took {} against its usual {} at {process}, because it ran together with other traced calls.",
                millis(call.work_ms()),
                millis(usual_work)
            ),
        };
        evidence.push_str(&format!(
            " {model} got {rate:.2} calls a second against its usual {usual_rate:.2}"
        ));
        let seconds = (lately.1 - lately.0) as f64 / SECOND as f64 / call.weight;
        let was_there =
            |&&other: &&usize| traffic.arrivals[other].first().is_some_and(|first| first.0 < since);
        let is_missing = |&&other: &&usize| {
            traffic.rate(other, lately) == 0.0 && traffic.usual[other] * seconds >= EXPECTED_CALLS
        };
        let missing: Vec<String> = siblings
            .iter()
            .filter(was_there)
            .filter(is_missing)
            .map(|&other| self.work.replicas[other].site.process())
            .collect();
        let guests = self.replicas_where(|other| {
            other.model != *model && gpu.is_some() && other.join.gpu() == gpu.as_ref()
        });
        let guests: BTreeSet<&str> =
            guests.iter().map(|&other| &*self.work.replicas[other].model).collect();
        let mut next_step = format!(
            "Add replicas of {model}, scale it on the length of its queue, or smooth the bursts of its callers."
        );
        if !missing.is_empty() {
            evidence
                .push_str(&format!(", and {} took none", list(&missing[..missing.len().min(3)])));
            next_step = format!(
                "Find out why {} stopped serving, and keep one replica of {model} to spare.",
                missing[0]
            );
        } else if !guests.is_empty() {
            evidence
                .push_str(&format!(", and shares the GPU with {}", list(&Vec::from_iter(guests))));
            next_step = format!("Add replicas of {model}, or give it a GPU of its own.");
        }
        evidence.push('.');
        // Calls that come at random form short queues at any load.
        let has_risen = |(rate, usual): (f64, f64)| {
            rate >= RISEN * usual
                && (rate - usual) * seconds >= SURGE_DEVIATIONS * (usual * seconds).sqrt()
        };
        let surged =
            has_risen((rate, usual_rate)) || has_risen(traffic.compare(&[call.replica], lately));
        let everyday = !surged && missing.is_empty() && call.wait_ms < LONG_QUEUE * usual_work;
        Finding {
            gpu,
            everyday,
            ..Finding::new(
                Cause::Saturation,
                Confidence::high_if(accounted && !everyday),
                evidence,
                next_step,
            )
        }
    }

    /// A balancer that avoids a slow replica loads the healthy ones, and their queues are its doing.
    fn spill_over(
        &self,
        call: &Served,
        traffic: &Traffic,
        siblings: &[usize],
        (since, until): (i64, i64),
    ) -> Option<Finding> {
        let others = siblings
            .iter()
            .filter(|&&other| other != call.replica)
            .flat_map(|&other| self.episodes_of(other));
        let overlap = |episode: &Episode| episode.during.1.min(until) - episode.during.0.max(since);
        let was_avoided = |episode: &Episode| {
            let (own, all) = (
                traffic.compare(&[episode.replica], episode.during),
                traffic.compare(siblings, episode.during),
            );
            episode.calls.len() as f64 >= EXPECTED_CALLS && own.0 * all.1 < FALLEN * own.1 * all.0
        };
        let avoided =
            others.filter(|&at| overlap(&self.episodes[at]) > 0 && was_avoided(&self.episodes[at]));
        let mut finding =
            self.episode_finding(avoided.max_by_key(|&at| overlap(&self.episodes[at]))?).clone();
        let process = self.work.replicas[call.replica].site.process();
        finding.doubt(&format!(
            "Its calls went to the other replicas, and this one waited {} at {process}.",
            millis(call.wait_ms)
        ));
        Some(finding)
    }

    /// A replica that runs calls side by side holds more of them at once when it slows down. So if
    /// calls overlap far more than usual and no more of them came, the overlap is not the cause.
    fn slow_in_parallel(&self, at: usize, traffic: &Traffic) -> Option<Finding> {
        let call = &self.work.served[at];
        let replica = &self.work.replicas[call.replica];
        let usual = self.usual[at].as_ref().filter(|usual| {
            call.gpu_ms > 2.0 * usual.gpu && call.gpu_ms > call.wait_ms && call.batch == 1
        })?;
        let sharing = self.replicas_where(|other| {
            std::ptr::eq(other, replica)
                || (replica.join.gpu().is_some() && other.join.gpus == replica.join.gpus)
        });
        let around = (call.start_ns - LOOK_BACK_NS.0, call.end_ns);
        let (rate, usual_rate) = traffic.compare(&sharing, around);
        let place =
            |time| replica.calls.partition_point(|&other| self.work.served[other].start_ns < time);
        let near =
            place(call.start_ns - LOOK_BACK_NS.0 / 2)..place(call.start_ns + LOOK_BACK_NS.0 / 2);
        let calls = || replica.calls[near.clone()].iter().map(|&other| &self.work.served[other]);
        let ratio = median(calls().map(|other| other.gpu_ms / usual.gpu))?;
        let runs_in_parallel = usual.alone.ms < FALLEN * usual.gpu;
        if !runs_in_parallel || rate >= RISEN * usual_rate || ratio < 2.0 {
            return None;
        }
        let during = (call.start_ns, call.end_ns);
        let episode = Episode {
            replica: call.replica,
            symptom: Symptom::Gpu,
            calls: near,
            during,
            at_most: during,
            ratio,
            usual_ms: usual.gpu,
            loss: 0.0,
        };
        let mut finding = self.judge(&episode);
        finding.confidence = finding.confidence.min(Confidence::Medium);
        Some(finding)
    }

    /// A GPU that was held back through all the data at hand has made slowness the usual.
    pub(super) fn always_held_back(&self, at: usize) -> Option<Finding> {
        let call = &self.work.served[at];
        let mut finding =
            self.watch.held_back(&self.gpu_of(at)?, (call.arrival_ns, call.end_ns))?;
        finding.doubt(
            "There is too little healthy data around it to say by how much that slowed the work.",
        );
        Some(Finding { replica: Some(self.work.replicas[call.replica].name.clone()), ..finding })
    }
}
