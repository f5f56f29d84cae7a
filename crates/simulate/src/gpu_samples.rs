//! What each GPU reports, including the readings that look bad and do no harm.

use gpublame_telemetry::{Field, GpuId, GpuSample, throttle};
use rand::RngExt;

use crate::cluster::IDLE_CLOCK_MHZ;
use crate::faults::Fault;
use crate::{FaultType, Fields, Simulation, Style, Telemetry, stream};

/// How long a leak takes to fill the memory.
const LEAK_S: f64 = 420.0;
const NEIGHBOUR_MIB: f64 = 2600.0;
/// The share of its memory that a replica keeps when it has lost its GPU provider.
const CONTEXT_SHARE: f64 = 0.1;
/// The XID of a GPU that has fallen off the bus.
const OFF_THE_BUS: f64 = 79.0;

struct Sensor {
    /// When the GPU was at work, in order and without overlaps.
    busy: Vec<(f64, f64)>,
    next: usize,
    temp_c: f64,
    pods: Vec<(String, f64)>,
    last: Option<GpuSample>,
}

impl Sensor {
    /// The share of the last second in which a kernel ran.
    fn utilisation(&mut self, now: f64) -> f64 {
        self.next +=
            self.busy[self.next..].iter().take_while(|stretch| stretch.1 < now - 1.0).count();
        let recent = self.busy[self.next..].iter().take_while(|stretch| stretch.0 < now);
        recent
            .map(|stretch| stretch.1.min(now) - stretch.0.max(now - 1.0))
            .sum::<f64>()
            .clamp(0.0, 1.0)
    }
}

fn sensors(simulation: &Simulation) -> Vec<Sensor> {
    let cluster = &simulation.cluster;
    let mut sensors: Vec<_> = cluster
        .gpus
        .iter()
        .map(|_| Sensor { busy: vec![], next: 0, temp_c: 45.0, pods: vec![], last: None })
        .collect();
    for replica in &cluster.replicas {
        sensors[replica.gpu].pods.push((replica.pod.clone(), replica.born_s));
    }
    for call in &simulation.run.calls {
        sensors[cluster.replicas[call.replica].gpu].busy.push((call.on_gpu_s, call.off_gpu_s));
    }
    for sensor in &mut sensors {
        sensor.busy.sort_by(|a, b| a.0.total_cmp(&b.0));
        sensor.busy.dedup_by(|next, kept| {
            let overlaps = next.0 <= kept.1;
            if overlaps {
                kept.1 = kept.1.max(next.1);
            }
            overlaps
        });
    }
    sensors
}

/// Every sample, in the order of time.
pub fn all(simulation: &Simulation, telemetry: Telemetry) -> impl Iterator<Item = GpuSample> {
    let mut sensors = sensors(simulation);
    let mut random = stream(simulation.scenario.seed, 3);
    let step = telemetry.sample_every_s.max(1);
    let moments = (0..simulation.scenario.seconds().ceil() as u64).step_by(step as usize);
    let count = sensors.len();
    moments.flat_map(move |second| (0..count).map(move |gpu| (second as f64, gpu))).filter_map(
        move |(now, at)| {
            let (gpu, sensor) = (&simulation.cluster.gpus[at], &mut sensors[at]);
            let faults = || simulation.faults.iter().filter(|fault| fault.gpus.contains(&at));
            let on = |kind| faults().find(|fault| fault.kind == kind && fault.is_on(now));
            let around = |kind| {
                faults()
                    .any(|f| f.kind == kind && (f.start_s - 30.0..f.end_s + 30.0).contains(&now))
            };
            let time_ns = simulation.scenario.instant(now);
            if around(FaultType::Unobserved) {
                return None;
            }
            if around(FaultType::FrozenSamples) {
                let mut again = sensor.last.clone()?;
                again.time_ns = time_ns;
                return Some(again);
            }
            let heat = on(FaultType::Heat).or(on(FaultType::Cooling));
            let (limit, neighbour) = (on(FaultType::PowerLimit), on(FaultType::Neighbour));
            let util = if neighbour.is_some() { 1.0 } else { sensor.utilisation(now) };
            let usual_pace = simulation.run.devices[at].pace(now);
            let slowed = faults().find(|fault| fault.kind.lowers_the_clock() && fault.is_on(now));
            let pace = usual_pace / slowed.map_or(1.0, |fault| fault.strength);

            // A warm aisle: the card runs at 84 °C and at its full clock.
            let warm = on(FaultType::SlowHost).or(on(FaultType::Surge)).map(|_| 84.0);
            let target_c = heat.map(|_| 90.0).or(warm).unwrap_or(40.0 + 32.0 * util * pace);
            sensor.temp_c += (target_c - sensor.temp_c) * (f64::from(step) / 20.0).min(1.0);
            sensor.temp_c = sensor.temp_c.max(if heat.is_some() { 87.0 } else { 0.0 });

            let card = gpu.card;
            let draw = |util: f64| card.draw_w(util, pace).min(card.limit_w);
            let flickers = util > 0.9 && random.random_bool(0.1);
            let reasons = match () {
                _ if heat.is_some() => throttle::SW_THERMAL,
                _ if on(FaultType::PowerBrake).is_some() => {
                    throttle::HW_SLOWDOWN | throttle::POWER_BRAKE
                }
                _ if on(FaultType::ClocksSet).is_some() => throttle::APPLICATION_CLOCKS,
                _ if util == 0.0 || on(FaultType::IdleClocks).is_some() => throttle::IDLE,
                _ if limit.is_some() || flickers || usual_pace < 1.0 => throttle::SW_POWER_CAP,
                _ => 0,
            };
            let leaked = |fault: &Fault| {
                if now < fault.end_s {
                    (1.0 - (fault.start_s - now) / LEAK_S).clamp(0.0, 1.0)
                } else {
                    0.0
                }
            };
            let leak = faults()
                .filter(|fault| fault.kind == FaultType::FullMemory)
                .map(leaked)
                .fold(0.0, f64::max);
            let used = card.vram_mib * (gpu.resident + (0.99 - gpu.resident) * leak)
                + neighbour.map_or(0.0, |_| NEIGHBOUR_MIB);
            let kept = on(FaultType::CpuFallback).map_or(1.0, |_| CONTEXT_SHARE);
            let used = (kept * used).min(card.vram_mib).round();

            let uuid = (telemetry.fields != Fields::Basic).then(|| gpu.uuid.clone());
            let id = GpuId { uuid, host: Some(gpu.host()), index: Some(gpu.index), mig: None };
            let mut sample = GpuSample::new(time_ns, id);
            sample.card = Some(card.name.into());
            if telemetry.style != Style::Bare {
                sensor
                    .pods
                    .iter()
                    .filter(|(_, born_s)| *born_s <= now)
                    .for_each(|(pod, _)| sample.add_pod(pod));
            }
            let readings = [
                (Field::Util, 100.0 * util),
                (Field::VramUsed, used),
                (Field::VramFree, card.vram_mib - used),
                (Field::Temp, sensor.temp_c),
                (Field::Power, draw(util) * random.random_range(0.98..1.02)),
                (
                    Field::SmClock,
                    if util == 0.0 {
                        IDLE_CLOCK_MHZ
                    } else {
                        card.clock_mhz * pace - if flickers { 30.0 } else { 0.0 }
                    },
                ),
                (Field::PowerLimit, limit.map_or(card.limit_w, |_| draw(1.0))),
                (Field::ThrottleReasons, reasons.into()),
            ];
            let known = match telemetry.fields {
                Fields::All => readings.len(),
                Fields::DcgmDefaults => 6,
                Fields::Basic => 5,
            };
            for (field, value) in &readings[..known] {
                sample.record(*field, value.round());
            }
            let has = |kind| faults().any(|fault| fault.kind == kind);
            if has(FaultType::GpuFault) && telemetry.fields != Fields::Basic {
                sample.record(Field::Xid, on(FaultType::GpuFault).map_or(0.0, |_| OFF_THE_BUS));
            }
            sensor.last = has(FaultType::FrozenSamples).then(|| sample.clone());
            Some(sample)
        },
    )
}
