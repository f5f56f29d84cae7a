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

use crate::{Kind, Throttle, Watch};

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
        self.of_gpus(&mut page);
        self.of_receiver(&mut page, health);
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &page.0);
        text
    }

    fn of_traffic(&self, page: &mut Page) {
        let (traffic, models) = (&self.traffic, || {
            self.traffic.models.iter().map(|(name, model)| (labels([("model", name)]), model))
        });
        page.level(
            "budget_seconds",
            "A longer verification is a breach",
            self.query.budget_ns as f64 / SECOND as f64,
        );
        page.total(
            "verifications",
            "Verifications, weighted by sampling",
            traffic.verifications.all,
        );
        page.total("breaches", "Those that missed the budget", traffic.breaches);
        page.total(
            "verifications_failed",
            "Those that ended in an error",
            traffic.verifications.failed,
        );
        page.0.register(
            "verification_duration_seconds",
            "The traced verifications. One edge is the budget",
            traffic.verifications.durations.clone(),
        );
        page.counter(
            "model_calls",
            "Model calls, weighted by sampling",
            models().map(|(labels, model)| (labels, model.calls.all)),
        );
        page.counter(
            "model_calls_failed",
            "Those that ended in an error",
            models().map(|(labels, model)| (labels, model.calls.failed)),
        );
        page.0.register_collector(Box::new(Durations(
            models().map(|(labels, model)| (labels, model.calls.durations.clone())).collect(),
        )));
        let events = traffic.models.iter().flat_map(|(name, model)| {
            Throttle::ALL.map(|reason| {
                (
                    labels([("model", name), ("reason", reason.name())]),
                    model.throttle_events[reason as usize] as f64,
                )
            })
        });
        page.counter(
            "model_throttle_events",
            "How often throttling set in on a model's GPUs",
            events,
        );
    }

    fn of_gpus(&self, page: &mut Page) {
        let gpus = || {
            self.fleet
                .live()
                .map(|(name, gpu)| (labels([("gpu", name), ("slot", &gpu.label(name))]), gpu))
        };
        let with = |own: &Labels, key, value: &str| [own.clone(), labels([(key, value)])].concat();
        let info = self.fleet.live().zip(gpus()).map(|((name, gpu), (own, _))| {
            let subject = gpu.subject(name);
            let text = |text: Option<&str>| text.unwrap_or_default().to_owned();
            (
                [
                    own,
                    labels([
                        ("card", &text(gpu.identity.card.as_deref())),
                        ("host", &text(subject.node.as_deref())),
                        ("workload", &text(subject.pod.as_deref())),
                    ]),
                ]
                .concat(),
                1.0,
            )
        });
        page.gauge("gpu_info", "Each GPU's kind, host and pods", info);
        for (field, name, help, factor) in READINGS {
            page.gauge(
                name,
                help,
                gpus().filter_map(|(own, gpu)| Some((own, gpu.get(field)? * factor))),
            );
        }
        let events = gpus().flat_map(|(own, gpu)| {
            Throttle::ALL.map(|reason| {
                (with(&own, "reason", reason.name()), gpu.throttle_events[reason as usize] as f64)
            })
        });
        page.counter("gpu_throttle_events", "How often throttling set in", events);

        let users = || {
            gpus().flat_map(|(own, gpu)| {
                gpu.models().map(move |model| (with(&own, "model", model), gpu))
            })
        };
        page.gauge(
            "model_gpu_info",
            "The GPUs that each model runs on",
            users().map(|(own, _)| (own, 1.0)),
        );
        let memory = users().filter_map(|(own, gpu)| Some((own, gpu.get(Field::VramUsed)? * MIB)));
        page.gauge(
            "model_vram_used_bytes",
            "Memory in use on a model's GPU, by all who share it",
            memory,
        );
        let splits: Vec<_> = gpus()
            .filter_map(|(own, gpu)| Some((own, gpu.split(3 * self.pending.settle_ns)?)))
            .collect();
        let parts = splits.iter().flat_map(|(own, (parts, _))| {
            parts.iter().map(|(model, pct)| (with(own, "model", model), *pct))
        });
        page.gauge(
            "model_gpu_utilization_percent",
            "A model's part of a GPU's last minute. On a shared GPU it is its traced GPU time",
            parts,
        );
        page.gauge(
            "gpu_unattributed_utilization_percent",
            "The part that is no model's",
            splits.iter().map(|(own, (_, rest))| (own.clone(), *rest)),
        );
    }

    fn of_receiver(&self, page: &mut Page, health: &Health) {
        let firing =
            |kind: Kind| self.firing().filter(|firing| firing.alert == kind).count() as f64;
        page.gauge(
            "alerts_firing",
            "The alerts that fire now",
            Kind::ALL.map(|kind| {
                (
                    labels([
                        ("alert", kind.name()),
                        ("severity", self.alerter.rules.of(kind).severity.name()),
                    ]),
                    firing(kind),
                )
            }),
        );
        page.gauge(
            "scrape_up",
            "Whether a target answered when it was last asked",
            self.targets
                .iter()
                .map(|(name, target)| (labels([("target", name)]), f64::from(target.is_up))),
        );
        page.counter(
            "requests",
            "OTLP requests",
            health.requests.iter().map(|((signal, outcome), n)| {
                (labels([("signal", signal), ("outcome", outcome)]), *n as f64)
            }),
        );
        page.counter(
            "rows_stored",
            "Rows that were acknowledged",
            ["spans", "gpu_samples"]
                .into_iter()
                .zip(health.stored)
                .map(|(table, n)| (labels([("table", table)]), n as f64)),
        );
        page.counter(
            "dropped",
            "What was left out, by reason",
            health.dropped.iter().map(|((what, reason), n)| {
                (labels([("what", what), ("reason", reason)]), *n as f64)
            }),
        );
        page.level(
            "log_bytes",
            "Acknowledged rows that are not in Parquet yet",
            health.log_bytes as f64,
        );
        page.total("traces_counted_early", "Traces that were counted here before all their spans could come. The store has them whole", self.pending.early as f64);
        page.total(
            "samples_unwatched",
            "Samples of GPUs past the limit of those watched. The store has them",
            self.fleet.unwatched as f64,
        );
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
