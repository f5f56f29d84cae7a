//! The watch's figures, for Prometheus. They are gathered anew for each scrape, so a GPU that has gone leaves no series.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use gpublame_telemetry::text::{clip, printable};
use gpublame_telemetry::time::SECOND;
use gpublame_telemetry::{Field, Values};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use crate::objective::Totals;
use crate::traffic::Traffic;
use crate::{Alert, Gpu, Subject, Throttle, Watch};

/// The content type of [`Watch::metrics`].
pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const MAX_LABEL: usize = 256;
const MIB: f64 = 1024.0 * 1024.0;

/// Each reading that is exported: its name, its help, and the factor to its unit.
const READINGS: [(Field, &str, &str, f64); 10] = [
    (Field::Util, "gpu_utilization_percent", "The newest utilisation", 1.0),
    (
        Field::MemCopyUtil,
        "gpu_memory_utilization_percent",
        "The share of time in which memory was read or written",
        1.0,
    ),
    (Field::SmOccupancy, "gpu_sm_occupancy_percent", "The share of warps that were resident", 1.0),
    (Field::VramUsed, "gpu_vram_used_bytes", "Memory in use", MIB),
    (Field::VramTotal, "gpu_vram_total_bytes", "All memory", MIB),
    (
        Field::AllocatorReserved,
        "gpu_allocator_reserved_bytes",
        "What a worker's allocator holds",
        MIB,
    ),
    (
        Field::AllocatorFragmented,
        "gpu_allocator_fragmented_bytes",
        "What it holds in free pieces that it cannot give back",
        MIB,
    ),
    (Field::Temp, "gpu_temperature_celsius", "The temperature", 1.0),
    (Field::Power, "gpu_power_watts", "The power drawn", 1.0),
    (Field::SmClock, "gpu_sm_clock_hertz", "The clock", 1e6),
];

/// The receiver's own figures.
#[derive(Debug, Default, Clone)]
pub struct Health {
    /// Requests, by signal and outcome.
    pub requests: BTreeMap<(&'static str, &'static str), u64>,
    /// Spans and GPU samples that were acknowledged.
    pub stored: [u64; 2],
    /// Dropped items, by what they were and why they were dropped.
    pub dropped: BTreeMap<(&'static str, &'static str), u64>,
    /// The size of the rows that are not in Parquet yet.
    pub log_bytes: u64,
}

type Labels = Vec<(&'static str, String)>;

fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    pairs.map(|(key, value)| (key, printable(clip(value, MAX_LABEL)).into_owned())).into()
}

fn with(own: &Labels, key: &'static str, value: &str) -> Labels {
    [own.clone(), labels([(key, value)])].concat()
}

fn by_reason(own: &Labels, events: [u64; 3]) -> [(Labels, f64); 3] {
    Throttle::ALL.map(|reason| (with(own, "reason", reason.name()), events[reason as usize] as f64))
}

struct Page(Registry);

impl Page {
    fn gauge(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        series.into_iter().for_each(|(labels, value)| {
            family.get_or_create(&labels).set(value);
        });
        self.0.register(name, help, family);
    }

    fn counter(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) {
        let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
        series.into_iter().for_each(|(labels, value)| {
            family.get_or_create(&labels).inc_by(value);
        });
        self.0.register(name, help, family);
    }

    fn total(&mut self, name: &str, help: &str, value: f64) {
        let counter = Counter::<f64, AtomicU64>::default();
        counter.inc_by(value);
        self.0.register(name, help, counter);
    }

    fn level(&mut self, name: &str, help: &str, value: f64) {
        let gauge = Gauge::<f64, AtomicU64>::default();
        gauge.set(value);
        self.0.register(name, help, gauge);
    }
}

impl Watch {
    /// The page `/metrics`.
    pub fn metrics(&self, health: &Health) -> String {
        let (mut page, mut text) = (Page(Registry::with_prefix("gpublame")), String::new());
        self.of_traffic(&mut page);
        self.of_objectives(&mut page);
        self.of_gpus(&mut page);
        self.of_receiver(&mut page, health);
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &page.0);
        text
    }

    fn of_traffic(&self, page: &mut Page) {
        let Traffic { verifications, breaches, models, .. } = &self.traffic;
        let models = || models.iter().map(|(name, model)| (labels([("model", name)]), model));
        let budget = self.query.budget_ns as f64 / SECOND as f64;
        page.level("budget_seconds", "A longer verification is a breach", budget);
        page.total("verifications", "Verifications, weighted by sampling", verifications.all);
        page.total("breaches", "Verifications that missed the budget", *breaches);
        page.total("verifications_failed", "Verifications with an error", verifications.failed);
        let help = "The traced verifications. One edge is the budget";
        page.0.register("verification_duration_seconds", help, verifications.durations.clone());
        let calls = models().map(|(labels, model)| (labels, model.calls.all));
        page.counter("model_calls", "Model calls, weighted by sampling", calls);
        let failed = models().map(|(labels, model)| (labels, model.calls.failed));
        page.counter("model_calls_failed", "Model calls with an error", failed);
        let durations = models().map(|(labels, model)| (labels, model.calls.durations.clone()));
        page.0.register_collector(Box::new(Durations(durations.collect())));
        let events = models().flat_map(|(own, model)| by_reason(&own, model.throttle_events));
        page.counter("model_throttle_events", "How often a model's GPUs began to throttle", events);
    }

    /// The main objective's name is empty, which for Prometheus is no label.
    fn of_objectives(&self, page: &mut Page) {
        let named = || {
            let all = self.traffic.objectives();
            all.map(|own| (labels([("slo", own.query.slo.as_deref().unwrap_or_default())]), own))
        };
        let targets = named().map(|(labels, own)| (labels, own.query.objective));
        page.gauge("slo_objective_ratio", "The share that should succeed in time", targets);
        let budgets =
            named().map(|(labels, own)| (labels, own.query.budget_ns as f64 / SECOND as f64));
        page.gauge("slo_budget_seconds", "A longer verification is a breach", budgets);
        let mut counter = |name, help, figure: fn(&Totals) -> f64| {
            let series = named().flat_map(|(labels, own)| {
                let both = own.rates.iter().zip(["true", "false"]);
                both.map(move |(rates, is)| {
                    (with(&labels, "production", is), figure(&rates.totals))
                })
            });
            page.counter(name, help, series);
        };
        counter("slo_verifications", "An objective's verifications", |own| own.verifications);
        counter("slo_breaches", "Those that missed its budget", |own| own.breaches);
        counter("slo_failed", "Those with an error", |own| own.failed);
        counter("slo_failures", "Those with an error that were within its budget", |own| {
            own.failures
        });
    }

    fn of_gpus(&self, page: &mut Page) {
        let named = |name: &str, gpu: &Gpu| labels([("gpu", name), ("slot", &gpu.label(name))]);
        let gpus = || self.fleet.live().map(|(name, gpu)| (named(name, gpu), gpu));
        let info = self.fleet.live().map(|(name, gpu)| {
            let Subject { node, pod, .. } = gpu.subject(name);
            let (host, pods) = (node.unwrap_or_default(), pod.unwrap_or_default());
            let card = gpu.identity.card.as_deref().unwrap_or_default();
            let more = labels([("card", card), ("host", &host), ("workload", &pods)]);
            ([named(name, gpu), more].concat(), 1.0)
        });
        page.gauge("gpu_info", "Each GPU's kind, host and pods", info);
        for (field, name, help, factor) in READINGS {
            let readings = gpus().filter_map(|(own, gpu)| Some((own, gpu.get(field)? * factor)));
            page.gauge(name, help, readings);
        }
        let events = gpus().flat_map(|(own, gpu)| by_reason(&own, gpu.throttle_events));
        page.counter("gpu_throttle_events", "How often a GPU began to throttle", events);

        let users = || {
            gpus().flat_map(|(own, gpu)| {
                gpu.models().map(move |model| (with(&own, "model", model), gpu))
            })
        };
        let info = users().map(|(own, _)| (own, 1.0));
        page.gauge("model_gpu_info", "The GPUs that each model runs on", info);
        let memory = users().filter_map(|(own, gpu)| Some((own, gpu.get(Field::VramUsed)? * MIB)));
        let help = "Memory in use on a model's GPU, by all who share it";
        page.gauge("model_vram_used_bytes", help, memory);
        let late_ns = 3 * self.pending.settle_ns;
        let splits = Vec::from_iter(gpus().filter_map(|(own, it)| Some((own, it.split(late_ns)?))));
        let parts = splits.iter().flat_map(|(own, (parts, _))| {
            parts.iter().map(|(model, pct)| (with(own, "model", model), *pct))
        });
        let help = "A model's part of a GPU's last minute. On a shared GPU it is its traced time";
        page.gauge("model_gpu_utilization_percent", help, parts);
        let rests = splits.iter().map(|(own, (_, rest))| (own.clone(), *rest));
        page.gauge("gpu_unattributed_utilization_percent", "Utilisation by no model", rests);
    }

    fn of_receiver(&self, page: &mut Page, health: &Health) {
        let mut counts = BTreeMap::from_iter(
            Alert::ALL.map(|it| ((it.name(), self.alerter.rules.of(it).severity.name()), 0.0)),
        );
        for firing in self.firing() {
            *counts.entry((firing.alert.name(), firing.severity.name())).or_default() += 1.0;
        }
        let firing = counts.into_iter().map(|((alert, severity), count)| {
            (labels([("alert", alert), ("severity", severity)]), count)
        });
        page.gauge("alerts_firing", "The alerts that fire now", firing);
        let targets = self.targets.iter();
        let targets = targets.map(|(name, it)| (labels([("target", name)]), f64::from(it.is_up)));
        page.gauge("scrape_up", "Whether a target answered when it was last asked", targets);
        let pairs = |first, second, counts: &BTreeMap<(&str, &str), u64>| {
            let counts = counts.iter();
            Vec::from_iter(counts.map(|((a, b), n)| (labels([(first, a), (second, b)]), *n as f64)))
        };
        page.counter("requests", "OTLP requests", pairs("signal", "outcome", &health.requests));
        let stored = ["spans", "gpu_samples"].into_iter().zip(health.stored);
        let stored = stored.map(|(table, n)| (labels([("table", table)]), n as f64));
        page.counter("rows_stored", "Rows that were acknowledged", stored);
        let dropped = pairs("what", "reason", &health.dropped);
        page.counter("dropped", "What was left out, by reason", dropped);
        let help = "Acknowledged rows that are not in Parquet yet";
        page.level("log_bytes", help, health.log_bytes as f64);
        let help = "Traces counted here before all their spans came. The store has them whole";
        page.total("traces_counted_early", help, self.pending.early as f64);
        let help = "Samples of GPUs past the limit of those watched. The store has them";
        page.total("samples_unwatched", help, self.fleet.unwatched as f64);
    }
}

/// Each model's histogram, which is kept between scrapes.
#[derive(Debug)]
struct Durations(Vec<(Labels, Histogram)>);

impl Collector for Durations {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let mut family = encoder.encode_descriptor(
            "model_call_duration_seconds",
            "The traced calls, waits included.",
            None,
            MetricType::Histogram,
        )?;
        self.0
            .iter()
            .try_for_each(|(labels, histogram)| histogram.encode(family.encode_family(labels)?))
    }
}
