//! The alerts about one GPU. They follow the samples' own times.

use std::collections::{BTreeMap, VecDeque};

use gpublame_telemetry::text::{count, millis};
use gpublame_telemetry::time::{MINUTE, SECOND, ms};
use gpublame_telemetry::{Field, GpuSample, Values, xid};

use crate::firing::{AlertState, Alerter, Finding};
use crate::gpu::THROTTLE_FIELDS;
use crate::leak::{History, Leak};
use crate::sliding_window::{Above, SlidingWindow};
use crate::{Alert, Gpu, Throttle};

/// The hysteresis: a firing alert goes on until its value is this far back past the threshold.
const MARGIN: f64 = 2.0;
/// The most processes of one GPU whose memory is followed, and pods that are remembered.
const MAX_OWNERS: usize = 32;
/// A process that has not been seen for this long has ended.
const ENDED_NS: i64 = 2 * MINUTE;

#[derive(Debug, Default)]
pub struct GpuAlerts {
    pub states: [AlertState; Alert::ALL.len()],
    first_ns: Option<i64>,
    /// For each field, the time of the newest sample that has been evaluated.
    judged: [i64; Field::ALL.len()],
    above: [Above; Alert::ALL.len()],
    utilisation: SlidingWindow,
    throttled: SlidingWindow,
    memory: History,
    by_process: BTreeMap<u32, History>,
    pods: VecDeque<String>,
    running_out_since: Option<i64>,
    xid: Option<f64>,
    xid_since: Option<i64>,
}

/// The GPU and the time for which the rules are evaluated.
struct Evaluation<'a> {
    name: &'a str,
    gpu: &'a Gpu,
    now: i64,
}

impl Evaluation<'_> {
    fn finding(&self, value: f64, sentence: String) -> Finding {
        Finding {
            subject: self.gpu.subject(self.name),
            value,
            summary: format!("{} {sentence}.", self.gpu.label(self.name)),
            ..Finding::default()
        }
    }
}

impl GpuAlerts {
    /// Resolves every alert but `telemetry_gone`, since nothing is known after the GPU's last sample.
    pub fn interrupt(&mut self, alerter: &mut Alerter, last_ns: i64) {
        let others = Alert::ALL.into_iter().filter(|&kind| kind != Alert::TelemetryGone);
        others.for_each(|kind| self.states[kind as usize].end(alerter, last_ns));
        (self.above, self.utilisation, self.throttled) = Default::default();
    }

    /// Evaluates the rules on a sample, which must have been added to `gpu` already.
    pub fn add(&mut self, alerter: &mut Alerter, name: &str, gpu: &Gpu, sample: &GpuSample) {
        let (eval, now) = (Evaluation { name, gpu, now: sample.time_ns }, sample.time_ns);
        let first_ns = *self.first_ns.get_or_insert(now);
        let mut is_new = |field: Field, value: Option<f64>| {
            value
                .filter(|_| self.judged[field as usize] < now)
                .inspect(|_| self.judged[field as usize] = now)
        };
        let fields = [Field::Util, Field::Temp, Field::Xid, Field::VramUsed];
        let [util, temp, xid, used] = fields.map(|field| is_new(field, sample.get(field)));
        let says_throttle =
            is_new(Field::SmClock, THROTTLE_FIELDS.iter().find_map(|&field| sample.get(field)));

        let memory = used.and(gpu.fullness()).map(|share| 100.0 * share);
        let levels =
            [(Alert::GpuUtilHigh, util), (Alert::VramUsage, memory), (Alert::Temperature, temp)];
        for (kind, value) in levels {
            value.into_iter().for_each(|value| self.above(alerter, &eval, kind, value));
        }
        if let Some(util) = util {
            self.idle(alerter, &eval, util);
        }
        if let Some(used) = used {
            self.leaks(alerter, &eval, sample, used);
        }
        if says_throttle.is_some() {
            self.throttling(alerter, &eval);
        }
        // The fields of one scrape may come as several samples, a few milliseconds apart.
        let earlier = (now - first_ns >= SECOND / 2).then_some(self.xid);
        self.xid = xid.or(self.xid);
        if xid::new_code(earlier, xid).is_some() {
            self.xid_since = Some(now);
            self.states[Alert::Xid as usize].end(alerter, now);
        }
        let began =
            self.xid_since.filter(|since| now - since <= alerter.rules.of(Alert::Xid).duration_ns);
        self.states[Alert::Xid as usize].set(alerter, Alert::Xid, now, began, || {
            let code = self.xid.unwrap_or(0.0);
            eval.finding(code, format!("reported XID {code}"))
        });
    }

    fn above(&mut self, alerter: &mut Alerter, eval: &Evaluation, kind: Alert, value: f64) {
        let (rule, state) = (alerter.rules.of(kind), &mut self.states[kind as usize]);
        let (threshold, duration_ns) = if state.is_firing() {
            (rule.threshold - MARGIN, 0)
        } else {
            (rule.threshold, rule.duration_ns)
        };
        let began = self.above[kind as usize].add(eval.now, value, threshold);
        let began = began.filter(|began| eval.now - began >= duration_ns);
        state.set(alerter, kind, eval.now, began, || {
            let level = match kind {
                Alert::GpuUtilHigh => format!("is {value:.0}% busy, above {threshold}%"),
                Alert::VramUsage => {
                    format!("has {value:.0}% of its memory in use, above {threshold}%")
                }
                _ => format!("is at {value:.0} °C, above {threshold} °C"),
            };
            let lasted = (duration_ns > 0).then(|| format!(" for {}", millis(ms(duration_ns))));
            eval.finding(value, level + &lasted.unwrap_or_default())
        });
    }

    fn idle(&mut self, alerter: &mut Alerter, eval: &Evaluation, util: f64) {
        let (rule, state) =
            (alerter.rules.of(Alert::GpuUtilLow), &mut self.states[Alert::GpuUtilLow as usize]);
        self.utilisation.add(eval.now, util, 1.0, rule.duration_ns);
        let (mean, threshold) = (
            self.utilisation.mean().unwrap_or(util).max(0.0),
            rule.threshold + if state.is_firing() { MARGIN } else { 0.0 },
        );
        let began = (self.utilisation.covers(eval.now, rule.duration_ns) && mean < threshold)
            .then_some(eval.now - rule.duration_ns);
        state.set(alerter, Alert::GpuUtilLow, eval.now, began, || {
            eval.finding(mean, format!("was {mean:.0}% busy over {}", millis(ms(rule.duration_ns))))
        });
    }

    fn throttling(&mut self, alerter: &mut Alerter, eval: &Evaluation) {
        let (gpu, rule) = (eval.gpu, alerter.rules.of(Alert::SilentThrottling));
        let weight = f64::from(gpu.is_busy());
        self.throttled.add(eval.now, 100.0 * gpu.throttled_share, weight, rule.duration_ns);
        // A single busy sample among idle ones is too little to give a share.
        let is_enough = self.throttled.weight() >= 2.0 || rule.duration_ns == 0;
        let pct = self.throttled.mean().filter(|_| is_enough).unwrap_or(0.0);
        let fires = pct > rule.threshold && self.throttled.covers(eval.now, rule.duration_ns);
        let state = &mut self.states[Alert::SilentThrottling as usize];
        // A lull in the work is no cure while the GPU still reports throttling.
        let goes_on = state.is_firing() && !is_enough && gpu.throttled_share > 0.0;
        let began = fires.then(|| self.throttled.first_positive()).flatten();
        let began = began.or(goes_on.then_some(eval.now));
        state.set(alerter, Alert::SilentThrottling, eval.now, began, || {
            let why = match gpu.throttle {
                Some(Throttle::Thermal) => " for heat",
                Some(Throttle::Power) => " for power",
                _ => "",
            };
            let clock = gpu.get(Field::SmClock).map(|mhz| format!(", and runs at {mhz:.0} MHz"));
            let clock = clock.unwrap_or_default();
            eval.finding(pct, format!("was throttled{why} for {pct:.0}% of its busy time{clock}"))
        });
    }

    fn leaks(&mut self, alerter: &mut Alerter, eval: &Evaluation, sample: &GpuSample, used: f64) {
        let (now, rule, memory_share) =
            (eval.now, alerter.rules.of(Alert::VramLeak), eval.gpu.fullness().unwrap_or(0.0));
        let mut has_newcomer = false;
        for pod in &sample.pods {
            if !self.pods.contains(pod) {
                has_newcomer = true;
                self.pods.push_front(pod.clone());
                self.pods.truncate(MAX_OWNERS);
            }
        }
        if !self.by_process.is_empty() {
            self.by_process.retain(|_, history| history.last_seen() >= now - ENDED_NS);
        }
        for process in &sample.processes {
            has_newcomer |= !self.by_process.contains_key(&process.pid);
            if self.by_process.len() < MAX_OWNERS || self.by_process.contains_key(&process.pid) {
                let history = self.by_process.entry(process.pid).or_default();
                history.add(now, process.vram_used_mib, memory_share, rule);
            }
        }
        // Workloads that arrive one by one raise the memory in steps, which is no leak.
        if has_newcomer && self.memory.leak.is_none() {
            self.memory = History::default();
        }
        self.memory.add(now, used, memory_share, rule);

        let of_process = sample
            .processes
            .iter()
            .filter_map(|process| Some((self.by_process.get(&process.pid)?.leak?, Some(process))));
        let leak = of_process
            .max_by(|a, b| a.0.mib_per_hour.total_cmp(&b.0.mib_per_hour))
            .or(self.memory.leak.map(|leak| (leak, None)));
        let seconds = |leak: Leak| {
            eval.gpu.get(Field::VramFree).map(|free| (3600.0 * free / leak.mib_per_hour).round())
        };
        let finding = || {
            let Some((leak, process)) = leak else { return Finding::default() };
            let process = process.map(|process| {
                format!("{} (pid {})", process.name.as_deref().unwrap_or("a process"), process.pid)
            });
            let whose = process
                .clone()
                .or(eval.gpu.subject(eval.name).pod)
                .map(|owner| format!(" to {owner}"))
                .unwrap_or_default();
            let full = seconds(leak)
                .map(|seconds| format!(", and will be full in {}", millis(seconds * 1e3)))
                .unwrap_or_default();
            let sentence = format!(
                "loses {} MiB an hour{whose}{full}",
                count(leak.mib_per_hour.round() as u64)
            );
            Finding {
                mib_per_hour: Some(leak.mib_per_hour.round()),
                seconds_until_full: seconds(leak),
                process,
                ..eval.finding(leak.grown_mib, sentence)
            }
        };
        let began = leak.map(|(leak, _)| leak.began);
        self.states[Alert::VramLeak as usize].set(alerter, Alert::VramLeak, now, began, finding);

        let rule = alerter.rules.of(Alert::VramExhaustion);
        let minutes = leak
            .and_then(|(leak, _)| seconds(leak))
            .map(|seconds| seconds / 60.0)
            .filter(|&minutes| minutes <= rule.threshold);
        self.running_out_since = minutes.map(|_| self.running_out_since.unwrap_or(now));
        let began = self.running_out_since.filter(|since| now - since >= rule.duration_ns);
        let finding = || Finding { value: minutes.unwrap_or(0.0), ..finding() };
        let state = &mut self.states[Alert::VramExhaustion as usize];
        state.set(alerter, Alert::VramExhaustion, now, began, finding);
    }
}
