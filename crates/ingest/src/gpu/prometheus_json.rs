//! The answers of Prometheus's HTTP API to instant and range queries.

use std::collections::BTreeMap;

use gpublame_telemetry::time::MILLISECOND;
use serde::Deserialize;

use super::metric_names;
use super::series::{self, Labels};
use crate::json::{List, Number};
use crate::{Rows, Unreadable};

/// What stands under `data`.
#[derive(Debug, Default, Deserialize)]
pub struct Answer {
    result: List<Series>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Series {
    metric: BTreeMap<String, String>,
    value: Option<(f64, Number)>,
    values: List<(f64, Number)>,
}

impl Answer {
    pub fn append(&mut self, other: Answer) {
        self.result.0.extend(other.result.0);
    }

    /// Where several exporters give one field of a GPU, only one is read. Their samples would
    /// alternate, and their counters start from different values.
    pub fn read(self, rows: &mut Rows) -> Result<(), Unreadable> {
        let (mut all, mut best) = (Vec::new(), BTreeMap::new());
        for Series { mut metric, value, values } in self.result.0 {
            let name = metric.remove("__name__").ok_or(
                "a series has no __name__, which functions and aggregates remove; query the bare metric, \
                 such as DCGM_FI_DEV_GPU_UTIL",
            )?;
            let own: Vec<_> = metric.into_iter().collect();
            let found = series::resolve(&name, Labels { own: &own, resource: &[] }, rows.options);
            let Some(series) = found.map_err(|_| super::NO_HOST)? else {
                rows.tally.other_points += values.0.len() + usize::from(value.is_some());
                continue;
            };
            let rank = metric_names::rank(&name);
            let key = series.gpu.id.uuid.clone().filter(|_| series.is_reading());
            let key = key.map(|uuid| (uuid, series.field));
            if let Some(key) = key.clone() {
                best.entry(key).and_modify(|best| *best = rank.min(*best)).or_insert(rank);
            }
            all.push((series, key, rank, values.0.into_iter().chain(value)));
        }
        for (series, key, rank, points) in all {
            if key.is_some_and(|key| best[&key] < rank) {
                rows.tally.other_points += points.count();
                continue;
            }
            for (seconds, value) in points {
                // Prometheus keeps milliseconds; the digits beyond them are the float's.
                series.add(
                    ((seconds * 1e3).round() as i64).saturating_mul(MILLISECOND),
                    value.real(),
                    rows,
                );
            }
        }
        Ok(())
    }
}
