//! Alerts and live figures, over a stream of rows.
//!
//! One [`Watch`] serves `serve`, which feeds it what arrives, and `alerts`, which feeds it a store.
//! It reads no clock: the caller says what time it is. All that it holds is bounded.

pub mod burn;
mod diagnosis;
mod firing;
mod fleet;
mod gpu;
mod gpu_alerts;
mod leak;
mod metrics;
pub mod notify;
mod objective;
mod pending;
mod rate;
mod recall;
mod repeats;
mod replay;
mod restart;
mod root_chooser;
mod rules;
mod sample_queue;
mod sliding_window;
mod staleness;
mod traffic;

use std::collections::BTreeMap;

use gpublame_telemetry::time::{MINUTE, SECOND};
use gpublame_telemetry::{GpuSample, Span};
use gpublame_trace::{ModelEvidence, Name, Query, ReplicaKey};

pub use diagnosis::{Diagnosis, Trouble};
pub use firing::{Finding, Firing, Subject};
pub use gpu::{Gpu, Throttle};
pub use metrics::{CONTENT_TYPE, Health};
pub use recall::spans_to_learn_from;
pub use replay::{alerts, alerts_over, traffic_needed_since};
pub use restart::Saved;
pub use rules::{Alert, Rule, Rules, Severity};

use firing::{AlertState, Alerter};
use fleet::Fleet;
use objective::Objective;
use pending::{PATIENCE, Pending};
use repeats::Repeats;
use root_chooser::RootChooser;
use staleness::Staleness;
use traffic::{Counter, Traffic};

/// How long a trace is waited for after its last span. SDKs send every five seconds.
pub const SETTLE_NS: i64 = 10 * SECOND;

/// A server that samples are fetched from.
struct Target {
    is_up: bool,

    staleness: Staleness,
    state: AlertState,
}

/// The state of the GPUs and the traffic.
pub struct Watch {
    query: Query,
    key: Option<String>,
    /// When the processes were last matched with the GPUs' labels.
    placed_at: i64,
    has_told_of_no_count: bool,
    alerter: Alerter,
    fleet: Fleet,
    repeats: Repeats,
    pending: Pending,
    traffic: Traffic,
    targets: BTreeMap<String, Target>,
}

impl Watch {
    /// Makes an empty watch. The query defines what a verification and a breach are.
    pub fn new(query: &Query, rules: &Rules, settle_ns: i64) -> Watch {
        Watch {
            query: query.clone(),
            key: None,
            placed_at: i64::MIN,
            has_told_of_no_count: false,
            alerter: Alerter { rules: rules.clone(), events: vec![], restored: vec![] },
            fleet: Fleet::default(),
            repeats: Repeats::default(),
            pending: Pending::new(query, None, settle_ns),
            traffic: Traffic::new(query),
            targets: BTreeMap::new(),
        }
    }

    /// Joins traces with the same value of this attribute into one verification. Call it before adding rows.
    pub fn with_key(self, key: Option<&str>) -> Watch {
        let pending = Pending::new(&self.query, key, self.pending.settle_ns);
        Watch { key: key.map(String::from), pending, ..self }
    }

    /// Follows some named objectives too, each with its own counters and its own `burn_rate`.
    pub fn with_objectives(mut self, queries: &[Query]) -> Watch {
        let follow = |query: &Query| {
            let has_own_roots = query.roots != self.query.roots;
            (Objective::new(query), has_own_roots.then(|| RootChooser::new(query)))
        };
        self.traffic.others = queries.iter().map(follow).collect();
        self
    }

    /// Takes rows that have come at `clock`. A row that has come before counts once.
    pub fn add(&mut self, spans: &[Span], samples: &[GpuSample], clock: i64) {
        let mut in_order: Vec<&GpuSample> = samples.iter().collect();
        in_order.sort_by_key(|sample| sample.time_ns);
        in_order.into_iter().for_each(|sample| self.add_sample(sample, clock));
        for span in self.repeats.new_among(spans) {
            self.pending.add(span, clock, &self.query);
            if self.pending.is_full() {
                self.release(clock, clock);
            }
        }
        if !spans.is_empty() {
            self.traffic.staleness.observe(clock);
        }
    }

    fn add_sample(&mut self, sample: &GpuSample, clock: i64) {
        // A time from the future would outrank every true sample until then, so the arrival stands in for it.
        if sample.time_ns > clock {
            let mut arrived = sample.clone();
            arrived.time_ns = clock;
            return self.add_sample(&arrived, clock);
        }
        if let Some(mut add) = self.adder(sample, clock) {
            add(sample);
        }
    }

    /// Gives a function that adds samples which name their GPU as `like` does, unless that GPU is not watched.
    fn adder(&mut self, like: &GpuSample, clock: i64) -> Option<impl FnMut(&GpuSample) + use<'_>> {
        let Watch { fleet, alerter, traffic, .. } = self;
        let mut source = fleet.source(alerter, like)?;
        Some(move |sample: &GpuSample| {
            let Some((gpu, throttle)) = source.add(alerter, sample, clock) else { return };
            for name in gpu.models() {
                let model = traffic.models.get_mut(name).into_iter();
                model.for_each(|model| model.throttle_events[throttle as usize] += 1);
            }
        })
    }

    /// Records whether a scrape target answered, and says whether that is a change.
    pub fn asked(&mut self, target: &str, is_up: bool, clock: i64) -> bool {
        let new = || Target {
            is_up: true,
            staleness: Staleness::expected(clock),
            state: AlertState::default(),
        };
        let target = self.targets.entry(target.into()).or_insert_with(new);

        if is_up {
            target.staleness.last_seen_ns = clock;
        }
        std::mem::replace(&mut target.is_up, is_up) != is_up
    }

    /// Forgets every target not in `names`, as when a DNS name has lost an address.
    pub fn keep_targets(&mut self, names: &[String], clock: i64) {
        self.targets
            .extract_if(.., |name, _| !names.contains(name))
            .for_each(|(_, mut target)| target.state.end(&mut self.alerter, clock));
    }

    fn release(&mut self, due: i64, clock: i64) {
        let Watch { query, alerter, fleet, pending, traffic, .. } = self;
        if pending.release(due, query, &mut Counter { traffic, query, fleet, alerter, clock }) {
            traffic.forget_joins();
        }
    }

    /// Notes the services that labels show on a GPU, whose requests are then model calls.
    fn place_processes(&mut self, clock: i64) {
        if clock.saturating_sub(self.placed_at) < self.pending.settle_ns.min(MINUTE) {
            return;
        }
        let (mut evidence, interner) = (ModelEvidence::default(), &mut self.pending.interner);
        for (_, row) in self.pending.processes.drain() {
            let site = ReplicaKey::of(&row, interner).site(interner);
            evidence.on_gpus.extend(
                self.fleet.inventory.shows_holding(&site, row.start_ns).then_some(site.service),
            );
        }
        interner.weigh(&evidence);
        self.placed_at = clock;
    }

    /// Says, once, that traces have been coming for a while and none was a verification.
    pub fn take_notice(&mut self, clock: i64) -> Option<String> {
        let waited_ns = clock - self.traffic.passed_over_since?;
        if self.has_told_of_no_count
            || self.traffic.verifications.all > 0.0
            || waited_ns < PATIENCE * self.pending.settle_ns
        {
            return None;
        }
        let candidates = self.traffic.root_chooser.candidates()?;
        self.has_told_of_no_count = true;
        Some(format!(
            "No trace so far is a finished verification, so none is counted and `breach_rate` cannot fire. The commonest top spans are {candidates}. Name the right one in `roots` under [verification], or see `gpublame doctor`."
        ))
    }

    /// Advances the clock. Gives the firings that have begun or ended since the last call, in order.
    pub fn tick(&mut self, clock: i64) -> Vec<Firing> {
        self.traffic.forget_joins();
        self.place_processes(clock);
        self.release(clock, clock);
        self.traffic.tick(&mut self.alerter, clock);
        self.fleet.tick(&mut self.alerter, clock);
        for (name, target) in &mut self.targets {
            let who =
                || (name.clone(), Subject { source: Some(name.clone()), ..Subject::default() });
            target.staleness.judge(&mut self.alerter, &mut target.state, clock, 0.0, who);
        }
        self.resolve_restored(clock);
        std::mem::take(&mut self.alerter.events)
    }

    /// The last [`Watch::tick`], for when no more rows will come. It counts every pending trace.
    pub fn finish(&mut self, clock: i64) -> Vec<Firing> {
        self.release(i64::MAX, clock);
        let mut events = self.tick(clock);
        let of_gpus = self.fleet.gpus.values_mut().flat_map(|watched| &mut watched.alerts.states);
        of_gpus.chain(self.traffic.states_mut()).for_each(|state| state.settle(&mut self.alerter));
        events.append(&mut self.alerter.events);
        events
    }

    /// The alerts that fire now.
    pub fn firing(&self) -> impl Iterator<Item = &Firing> {
        let of_gpus = self.fleet.gpus.values().flat_map(|watched| &watched.alerts.states);
        of_gpus
            .chain(self.traffic.states())
            .chain(self.targets.values().map(|target| &target.state))
            .filter_map(|state| state.firing.as_deref())
            .chain(self.alerter.restored.iter().map(|restored| &restored.firing))
    }

    /// The GPUs that samples have come from, by name.
    pub fn gpus(&self) -> impl Iterator<Item = (&Name, &Gpu)> {
        self.fleet
            .gpus
            .iter()
            .map(|(name, watched)| (name, &watched.gpu))
            .filter(|(_, gpu)| gpu.newest_ns.is_some())
    }
}

#[cfg(test)]
mod tests;
