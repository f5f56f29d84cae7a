//! When, where and how hard each fault strikes.

use gpublame_telemetry::time::SECOND;
use rand::seq::IndexedRandom;
use rand::{Rng, RngExt};

use crate::cluster::{Cluster, FACE, IDLE_CLOCK_MHZ, LIVENESS, MODELS, OCR};
use crate::workload::{DEPENDENCIES, HEAVY_SHARE};
use crate::{Conditions, FaultType, Scenario, stream, workload};

/// Each fault has this long to itself, so that its queue has drained before the next.
const LEAST_SLOT_S: f64 = 600.0;
/// A replica that pauses does so this often.
const PAUSE_EVERY_S: f64 = 30.0;
/// The stall that sets a retry storm off.
pub const STALL_S: f64 = 20.0;

/// Work that has grown more than this many times is mended at once, and does not last.
const MOST_LEFT_ALONE: f64 = 1.4;

/// What the faults aim for.
struct Severity {
    /// The delay of a call.
    delay_s: f64,
    /// The load, against what can be served.
    load: f64,
    /// The same for a surge or a loss of replicas, which strike a whole pool.
    pool_load: f64,
    least_slowdown: f64,
}

/// The delay carries a typical verification past 8 s by itself, and queues grow for as long as a fault lasts.
const HARSH: Severity = Severity { delay_s: 4.2, load: 1.06, pool_load: 1.0, least_slowdown: 1.6 };
/// Work, clocks and traffic change by little more than blame needs in order to see it.
const MILD: Severity = Severity { delay_s: 1.2, load: 0.8, pool_load: 0.85, least_slowdown: 1.3 };

/// A fault that stays must leave its queues room to drain at the busiest hour, or nobody would leave it.
const BEARABLE: Severity = Severity { load: 0.85, pool_load: 0.9, least_slowdown: 1.3, ..HARSH };

#[derive(Debug, Clone)]
pub struct Fault {
    pub kind: FaultType,
    /// Faults of one slot happen together. One that lasts has none.
    pub slot: Option<usize>,
    pub start_s: f64,
    pub end_s: f64,
    /// The replica that the fault hits. For a fault of a whole model, it is any replica of that model.
    pub replica: usize,
    pub model: usize,
    pub gpus: Vec<usize>,
    /// For a slow dependency, the index of that dependency.
    pub dependency: usize,
    /// How many times slower the work is, unless [`Fault::size`] says otherwise.
    pub strength: f64,
}

impl Fault {
    pub fn is_on(&self, seconds: f64) -> bool {
        (self.start_s..self.end_s).contains(&seconds)
    }

    /// When a replica that this fault has stopped goes on.
    pub fn stops_until(&self, cluster: &Cluster, replica: usize, now: f64) -> Option<f64> {
        let until = match self.kind {
            FaultType::Pause if replica == self.replica => {
                let pauses = ((now - self.start_s) / PAUSE_EVERY_S).floor();
                self.start_s + pauses * PAUSE_EVERY_S + self.strength
            }
            FaultType::RetryStorm if cluster.replicas[replica].model == self.model => {
                self.start_s + STALL_S
            }
            _ => return None,
        };
        (self.is_on(now) && now < until).then_some(until)
    }

    /// Sets the strength and the end, from the load at the start. One that lasts is sized for the busiest hour.
    fn size(&mut self, scenario: &Scenario, cluster: &Cluster, aim: &Severity, slot_s: f64) {
        use FaultType::*;
        let serving = serving(cluster, self.model, self.start_s);
        let replicas = serving.len() as f64;
        let last_s = if self.slot.is_some() { self.start_s } else { scenario.seconds() };
        let hours = (self.start_s as i64..=last_s as i64).step_by(3600);
        let rate = hours
            .map(|then| workload::rate(scenario, then as f64 + self.start_s.fract()))
            .fold(0.0, f64::max);
        let rate_each = rate / replicas;
        let (spec, card) = (&MODELS[self.model], cluster.gpu_of(self.replica).card);
        let (work_s, used) = (spec.gpu_s * card.slowness, rate_each * spec.batched_s(card));
        let slowdown = (aim.load / used).clamp(aim.least_slowdown, 1.0 + aim.delay_s / work_s);
        let slowdown = if self.slot.is_some() { slowdown } else { slowdown.min(MOST_LEFT_ALONE) };
        let capacity: f64 =
            serving.iter().map(|&r| 1.0 / spec.batched_s(cluster.gpu_of(r).card)).sum();
        let room = aim.load * capacity / rate;
        self.strength = match self.kind {
            // These are calls a second.
            Surge => {
                let sharing = if scenario.shared_gpus { 2.0 } else { 1.0 };
                (capacity * 0.98 * aim.pool_load / sharing - rate).max(0.0)
            }
            // These are the replicas that are left.
            LostReplicas => (replicas * used / (0.95 * aim.pool_load)).floor().max(1.0),
            // This is the share of calls that stick.
            Sticky => ((slowdown - 1.0) / (replicas - 1.0)).min(1.0),
            // These are the calls of one verification.
            MoreCalls => room.round().clamp(2.0, 8.0),
            // These are seconds.
            Network | BatchWait | SlowGateway => aim.delay_s,
            Pause => 2.0 * aim.delay_s,
            SlowDependency => 1.0 + aim.delay_s / DEPENDENCIES[self.dependency].median_s,
            SlowHost => {
                1.0 + (slowdown - 1.0) * spec.batched_s(card) * spec.max_batch as f64 / spec.host_s
            }
            ColdStart => 1.0 + 1.5 * aim.delay_s / work_s,
            CpuFallback => 1.0 + aim.delay_s / work_s,
            IdleClocks => (1.0 + aim.delay_s / work_s).min(card.clock_mhz / IDLE_CLOCK_MHZ),
            HeavyInputs => 1.0 + (slowdown.min(0.85 * room).max(1.2) - 1.0) / HEAVY_SHARE,
            SlowerVersion | Cooling => slowdown.min(room),
            _ => slowdown,
        };
        // Some faults last until the backlog is about as long as the gateway will wait.
        let until_full = |load: f64| (25.0 / (load - 1.0).max(0.1)).max(30.0);
        self.end_s = self.start_s
            + match self.kind {
                _ if self.slot.is_none() => scenario.seconds() - self.start_s,
                ColdStart => 40.0,
                GpuFault => 90.0,
                Surge | RetryStorm => 180.0,
                LostReplicas => until_full(replicas * used / self.strength),
                MoreCalls => until_full(self.strength * rate / capacity),
                CpuFallback => until_full(self.strength * used).max(90.0),
                _ => (60.0 / rate_each).clamp(240.0, 0.4 * slot_s),
            };
    }
}

/// The strength of the first fault that is on and matches, or 1.
pub fn factor(faults: &[Fault], seconds: f64, matches: impl Fn(&Fault) -> bool) -> f64 {
    faults
        .iter()
        .find(|fault| fault.is_on(seconds) && matches(fault))
        .map_or(1.0, |fault| fault.strength)
}

fn serving(cluster: &Cluster, model: usize, seconds: f64) -> Vec<usize> {
    cluster.serving(model).filter(|&r| cluster.replicas[r].born_s <= seconds).collect()
}

/// The replica that a fault strikes. A cold start brings its own.
fn victim(
    cluster: &mut Cluster,
    (kind, model, start_s): (FaultType, usize, f64),
    random: &mut impl Rng,
) -> usize {
    if kind == FaultType::ColdStart {
        let (gpu, replica) = (cluster.add_gpu(), cluster.replicas.len());
        cluster.add_replica(model, gpu);
        cluster.replicas[replica].born_s = start_s;
        return replica;
    }
    let serving = serving(cluster, model, start_s);
    // A neighbour needs memory to move into, and a leak memory to fill.
    let needs_room = matches!(kind, FaultType::Neighbour | FaultType::FullMemory);
    let roomy = serving.iter().filter(|&&r| !needs_room || cluster.gpu_of(r).resident < 0.6);
    Vec::from_iter(roomy).choose(random).map_or(serving[0], |&&replica| replica)
}

/// Spreads the faults over the scenario's duration, after a healthy start.
pub fn schedule(scenario: &Scenario, conditions: &Conditions, cluster: &mut Cluster) -> Vec<Fault> {
    use FaultType::*;
    let slots = conditions.faults.chunks(if conditions.in_pairs { 2 } else { 1 });
    let room = ((scenario.seconds() / LEAST_SLOT_S) as usize).saturating_sub(1).min(slots.len());
    let slot_s = scenario.seconds() / (room + 1) as f64;
    let mut random = stream(scenario.seed, 1);
    let mut faults: Vec<Fault> = Vec::new();
    let short = slots
        .take(room)
        .enumerate()
        .flat_map(|(slot, kinds)| kinds.iter().map(move |&kind| (kind, Some(slot), 0)));
    let lasting = conditions.lasting.map(|(kind, after_ns)| (kind, None, after_ns));
    for (kind, slot, after_ns) in short.chain(lasting) {
        let start_s = match slot {
            Some(slot) => slot_s * (slot as f64 + 0.7 + random.random_range(0.0..0.2)),
            None => after_ns as f64 / SECOND as f64,
        };
        let partner = faults.last().filter(|fault| fault.slot == slot);
        let turn =
            slot.map_or(0, |slot| slot / 2 + slot / 4 + slot % 2) + scenario.seed as usize % 2 + 1;
        let model = match (kind, partner) {
            (Surge | BatchWait, _) => FACE,
            (LostReplicas | MoreCalls | RetryStorm, _) => LIVENESS,
            (_, Some(partner)) if partner.model == OCR => LIVENESS,
            (_, Some(_)) => OCR,
            (_, None) => [OCR, LIVENESS][turn % 2],
        };
        let replica = victim(cluster, (kind, model, start_s), &mut random);
        let struck = cluster.serving(model).filter(|&r| r == replica || kind == Cooling);
        let mut fault = Fault {
            kind,
            slot,
            start_s,
            end_s: start_s,
            replica,
            model,
            gpus: struck.map(|r| cluster.replicas[r].gpu).collect(),
            dependency: random.random_range(0..DEPENDENCIES.len()),
            strength: 1.0,
        };
        let aim = match slot {
            _ if conditions.mild => &MILD,
            Some(_) => &HARSH,
            None => &BEARABLE,
        };
        fault.size(scenario, cluster, aim, slot_s);
        faults.push(fault);
    }
    faults
}
