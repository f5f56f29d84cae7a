//! Each GPU over the window.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_store::Table;
use gpublame_telemetry::time::{SECOND, Time};
use gpublame_telemetry::{Field, throttle};
use serde::Serialize;

use super::Findings;
use crate::gpu::Series;
use crate::reduce::Name;
use crate::{Result, Survey};

/// A GPU over the window. A figure is None where no sample has its field.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct GpuSummary {
    pub gpu: String,
    /// `host/index`, where both are known.
    pub label: String,
    pub host: Option<String>,
    pub index: Option<u32>,
    pub card: Option<String>,
    pub models: Vec<String>,
    pub pods: Vec<String>,
    pub samples: usize,
    pub first: Time,
    pub last: Time,
    pub util_mean_pct: Option<f64>,
    pub util_max_pct: Option<f64>,
    pub vram_max_mib: Option<f64>,
    pub vram_total_mib: Option<f64>,
    pub temp_max_c: Option<f64>,
    pub power_mean_w: Option<f64>,
    /// The share of the time, by the violation counter where there is one, or else by the bits.
    pub thermal_throttled_pct: Option<f64>,
    pub power_capped_pct: Option<f64>,
    /// How often a new XID code appeared.
    pub xid_events: usize,
    /// Impossible values and blank markers, in the hours that the window touches.
    pub rejected_values: usize,
    pub calls: usize,
    /// Breaches whose cause lay in this GPU.
    pub breaches: usize,
}

#[derive(Default, Clone, Copy)]
struct Gauge {
    sum: f64,
    count: f64,
    max: Option<f64>,
}

impl Gauge {
    fn add(&mut self, value: Option<f64>) {
        if let Some(value) = value {
            *self = Gauge {
                sum: self.sum + value,
                count: self.count + 1.0,
                max: Some(self.max.map_or(value, |max| max.max(value))),
            };
        }
    }

    fn mean(self) -> Option<f64> {
        self.max.map(|_| (100.0 * self.sum / self.count).round() / 100.0)
    }
}

/// The time for which a GPU was held back for one reason.
#[derive(Default)]
struct Held {
    by_bits: Gauge,
    last: Option<(i64, f64)>,
    seconds: f64,
    of_seconds: f64,
}

impl Held {
    fn add(&mut self, series: &Series, row: usize, bits: u32, counter: Field) {
        self.by_bits.add(
            series
                .get(row, Field::ThrottleReasons)
                .map(|reasons| if reasons as u32 & bits != 0 { 100.0 } else { 0.0 }),
        );
        let Some(count) = series.get(row, counter) else { return };
        // A counter that falls has been reset, and that step says nothing.
        if let Some((then, before)) =
            self.last.replace((series.times[row], count)).filter(|last| last.1 <= count)
        {
            self.seconds += count - before;
            self.of_seconds += (series.times[row] - then) as f64 / SECOND as f64;
        }
    }

    fn percent(&self) -> Option<f64> {
        (self.of_seconds > 0.0)
            .then(|| (1e4 * self.seconds / self.of_seconds).round().min(1e4) / 100.0)
            .or(self.by_bits.mean())
    }
}

#[derive(Default)]
struct Sums {
    times: Option<(i64, i64)>,
    samples: usize,
    gauges: [Gauge; 5],
    hot: Held,
    capped: Held,
    xid: Option<f64>,
    xid_events: usize,
    rejected: usize,
    pods: BTreeSet<Name>,
}

const GAUGES: [Field; 5] =
    [Field::Util, Field::VramUsed, Field::VramTotal, Field::Temp, Field::Power];

impl Sums {
    fn add(&mut self, series: &Series, row: usize) {
        self.times =
            Some((self.times.map_or(series.times[row], |times| times.0), series.times[row]));
        self.gauges
            .iter_mut()
            .zip(GAUGES)
            .for_each(|(gauge, field)| gauge.add(series.get(row, field)));
        self.hot.add(series, row, throttle::THERMAL, Field::ThermalViolation);
        self.capped.add(series, row, throttle::POWER, Field::PowerViolation);
        // A code that is there from the first sample on happened before the window.
        if let Some(code) = series.get(row, Field::Xid) {
            self.xid_events +=
                usize::from(self.xid.replace(code) != Some(code) && code > 0.0 && self.samples > 0);
        }
        self.samples += 1;
        self.pods.extend(series.pods(row).iter().cloned());
    }
}

impl Survey<'_> {
    /// A row for each GPU with samples in the window. With a model, only the GPUs that it ran on.
    pub fn gpus(&self, findings: &Findings) -> Result<Vec<GpuSummary>> {
        let mut all: BTreeMap<Name, Sums> = BTreeMap::new();
        for hour in self.hours(Table::GpuSamples) {
            for (name, series) in self.shelf.fleet(hour)?.gpus {
                let sums = all.entry(name).or_default();
                sums.rejected += series.rejected();
                (0..series.times.len())
                    .filter(|&row| self.query.window.contains(series.times[row]))
                    .for_each(|row| sums.add(&series, row));
            }
        }
        let summary = |(name, sums): (Name, Sums)| {
            let ((first, last), identity) = (sums.times?, &self.roster.gpus.get(&name)?.identity);
            let replicas = findings
                .models
                .iter()
                .flat_map(|model| model.replicas.iter().map(move |replica| (model, replica)));
            let users: Vec<_> = replicas
                .filter(|(_, replica)| replica.gpus.iter().any(|gpu| **gpu == *name))
                .collect();
            let [util, used, total, temp, power] = sums.gauges;
            (self.query.model.is_none() || !users.is_empty()).then(|| GpuSummary {
                gpu: name.to_string(),
                label: self.roster.label(&name),
                host: identity.id.host.clone(),
                index: identity.id.index,
                card: identity.card.as_deref().map(String::from),
                models: users
                    .iter()
                    .map(|(model, _)| model.model.clone())
                    .collect::<BTreeSet<_>>()
                    .into_iter()
                    .collect(),
                pods: sums.pods.iter().map(ToString::to_string).collect(),
                samples: sums.samples,
                first: Time(first),
                last: Time(last),
                util_mean_pct: util.mean(),
                util_max_pct: util.max,
                vram_max_mib: used.max,
                vram_total_mib: total.max,
                temp_max_c: temp.max,
                power_mean_w: power.mean(),
                thermal_throttled_pct: sums.hot.percent(),
                power_capped_pct: sums.capped.percent(),
                xid_events: sums.xid_events,
                rejected_values: sums.rejected,
                calls: users
                    .iter()
                    .filter(|(_, replica)| replica.gpus.len() == 1)
                    .map(|(_, replica)| replica.calls)
                    .sum(),
                breaches: findings
                    .breach_list
                    .iter()
                    .filter(|b| b.cause.is_of_a_gpu() && b.gpu.as_deref() == Some(&name))
                    .count(),
            })
        };
        let mut gpus: Vec<GpuSummary> = all.into_iter().filter_map(summary).collect();
        gpus.sort_by(|a, b| (&a.host, a.index, &a.gpu).cmp(&(&b.host, b.index, &b.gpu)));
        Ok(gpus)
    }
}
