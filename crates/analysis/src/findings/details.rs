//! What an incident's own page shows, at the resolution of the data.
//!
//! Only the hours around the incidents are read, each once, and only the columns that are drawn.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, PoisonError};

use gpublame_store::Table;
use gpublame_telemetry::throttle::{BUSY_UTIL, Reason};
use gpublame_telemetry::time::{HOUR, MINUTE, Time, Window};
use polars::prelude::*;
use serde::Serialize;

use super::examples::{self, Typical};
use super::panels::{MAX_SUBJECTS, Panel, Period, Source, within};
use super::{Findings, Incident, Worst};
use crate::frame::{from_parquet, stacked};
use crate::tables::{Derived, larger, sample_rows, samples, throttle_columns};
use crate::{Result, Session};

/// So many incidents get a page, beside the two that the verdict may name.
const MAX_PAGES: usize = 24;
/// Before and after an incident, half of its length is drawn, within these limits.
const MARGIN_NS: (i64, i64) = (5 * MINUTE, 30 * MINUTE);
/// Of a longer incident only the beginning is drawn.
const MAX_DRAWN_NS: i64 = 3 * HOUR;
/// Fewer verifications or calls than this in a bucket give a line that is mostly noise.
const VERIFICATIONS_A_BUCKET: i64 = 6;
const CALLS_A_BUCKET: i64 = 3;

const CALL_COLUMNS: [&str; 8] =
    ["trace_start", "start", "model", "replica", "duration_ms", "wait_ms", "work_ms", "weight"];

/// An incident, close up.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct IncidentDetail {
    /// See [`Incident::number`].
    pub number: usize,
    /// The start of the time that is drawn.
    pub since: Time,
    /// Its end, which for an incident of many hours comes before the incident's.
    pub until: Time,
    /// It has one subject, with `verifications`, `breaches`, `failed`, `p50_ms`, `p95_ms` and `max_ms`.
    pub traffic: Panel,
    /// The replicas of the incident's model, with the mean `work_ms` and `wait_ms`, and `calls_a_second`.
    pub replicas: Panel,
    /// The models, with the mean `duration_ms` of a call. It is empty where no model is to blame.
    pub models: Panel,
    /// The stages, with their mean `path_ms`. It is empty where a model is to blame.
    pub stages: Panel,
    /// The GPUs of those replicas, with `util_pct`, `clock_mhz`, `temp_c`, `vram_pct`, `power_w`,
    /// `thermal_throttled_pct` and `power_capped_pct`.
    pub gpus: Panel,
    /// The verifications of [`Incident::worst_trace_ids`].
    pub worst: Vec<Worst>,
    /// A healthy verification that went through the same model or stage.
    pub typical: Option<Typical>,
}

impl Period {
    fn of(incident: &Incident, findings: &Findings) -> Period {
        let (during, scope) = (incident.during(), &findings.scope);
        let wide = during.widened((during.length() / 2).clamp(MARGIN_NS.0, MARGIN_NS.1));
        let since = wide.since - wide.since.rem_euclid(MINUTE);
        let until = (wide.until + (-wide.until).rem_euclid(MINUTE)).min(since + MAX_DRAWN_NS);
        let mut drawn = Window { since, until };
        let known = Window {
            since: scope.since.max(scope.data_from).unwrap_or_default().0,
            until: scope.until.min(scope.data_through).unwrap_or_default().0 + 1,
        };
        if known.contains(during.since) {
            drawn = drawn.intersect(known);
        }
        let (mut around, mut from) = (Vec::new(), drawn.since);
        let is_a_fault = |other: &&Incident| !other.everyday || other.number == incident.number;
        for other in findings.incidents.iter().filter(is_a_fault) {
            around.push(Window { since: from, until: other.start.0.min(drawn.until) });
            from = from.max(other.end.0);
        }
        around.push(Window { since: from, ..drawn });
        around.retain(|part| part.length() > 0);
        Period { drawn, during: during.intersect(drawn), around }
    }
}

/// The rows of each incident's period, by the incident's position, the table and the hour.
type Rows = BTreeMap<(usize, &'static str, i64), DataFrame>;

fn named(rows: LazyFrame, name: Expr, time: &str) -> LazyFrame {
    rows.with_columns([name.alias("name"), col(time).alias("time")])
}

fn mean(column: &'static str) -> (&'static str, Expr) {
    (column, col(column).mean())
}

fn traffic(period: &Period, verifications: LazyFrame) -> Result<Panel> {
    let at = |share| col("duration_ms").quantile(lit(share), QuantileMethod::Linear);
    let rows =
        verifications.select([col("start"), col("duration_ms"), col("breach"), col("failed")]);
    period.panel(Source {
        rows: named(rows, lit("all"), "start"),
        figures: vec![
            ("verifications", len()),
            ("breaches", col("breach").sum()),
            ("failed", col("failed").sum()),
            ("p50_ms", at(0.5)),
            ("p95_ms", at(0.95)),
            ("max_ms", col("duration_ms").max()),
        ],
        rows_a_bucket: VERIFICATIONS_A_BUCKET,
        first: &[],
        importance: len(),
        culprits: &[],
    })
}

/// The mean of a column of durations for each name, with the culprit first.
fn durations(
    period: &Period,
    rows: LazyFrame,
    column: &'static str,
    culprit: &String,
) -> Result<Panel> {
    period.panel(Source {
        rows,
        figures: vec![mean(column)],
        rows_a_bucket: VERIFICATIONS_A_BUCKET,
        first: &[],
        importance: col(column).sum(),
        culprits: std::slice::from_ref(culprit),
    })
}

fn replicas(period: &Period, calls: LazyFrame, incident: &Incident) -> Result<Panel> {
    let rate = col("weight").sum() / col("seconds").first();
    period.panel(Source {
        rows: named(calls, col("replica"), "start"),
        figures: vec![mean("work_ms"), mean("wait_ms"), ("calls_a_second", rate)],
        rows_a_bucket: CALLS_A_BUCKET,
        first: &incident.replicas,
        importance: len(),
        culprits: match incident.root_cause.is_gpu_fault() && incident.gpu.is_none() {
            true => &incident.replicas,
            false => incident.replica.as_slice(),
        },
    })
}

fn gpu_figures() -> Vec<(&'static str, Expr)> {
    let throttled = |reason| {
        let [bit, counter] = throttle_columns(reason).map(|name| col(name).mean());
        larger(bit, counter) * lit(100.0)
    };
    // An idle card lowers its clock by design, so only the clock under load is evidence.
    let is_idle = col("util_pct").lt(lit(100.0 * BUSY_UTIL));
    vec![
        mean("util_pct"),
        ("clock_mhz", when(is_idle).then(lit(NULL)).otherwise(col("sm_clock_mhz")).median()),
        ("temp_c", col("temp_c").median()),
        ("vram_pct", (col("vram_used_mib") * lit(100.0) / col("vram_total_mib")).median()),
        mean("power_w"),
        ("thermal_throttled_pct", throttled(Reason::Thermal)),
        ("power_capped_pct", throttled(Reason::Power)),
    ]
}

impl Session<'_> {
    /// The details of the main incidents, by number.
    pub(super) fn details(&self, findings: &Findings) -> Result<Vec<IncidentDetail>> {
        let (mut chosen, _) = findings.main_incidents(None, MAX_PAGES);
        let named = |own: &&Incident| findings.verdict_incidents.contains(&own.number);
        chosen.extend(findings.incidents.iter().filter(named));
        chosen.sort_by_key(|incident| incident.number);
        chosen.dedup_by_key(|incident| incident.number);
        let periods = Vec::from_iter(chosen.iter().map(|&own| (own, Period::of(own, findings))));
        let rows = self.rows_around(&periods)?;
        let detail = |(at, (incident, period)): (usize, &(&Incident, Period))| {
            let table = |table: Derived| {
                let own = rows.range((at, table.name(), i64::MIN)..=(at, table.name(), i64::MAX));
                stacked(own.map(|(_, frame)| frame.clone()))
            };
            let parts = if incident.model.is_some() { Derived::Calls } else { Derived::StageTimes };
            self.detail(findings, incident, period, table(Derived::Verifications)?, table(parts)?)
        };
        periods.iter().enumerate().map(detail).collect()
    }

    fn rows_around(&self, periods: &[(&Incident, Period)]) -> Result<Rows> {
        let needs = |incident: &Incident, table| match table {
            Derived::Calls => incident.model.is_some(),
            Derived::StageTimes => incident.model.is_none(),
            _ => true,
        };
        let users = |hour: i64, table| {
            periods.iter().enumerate().filter(move |(_, (incident, period))| {
                period.drawn.hours().contains(&hour) && needs(incident, table)
            })
        };
        let rows = Mutex::new(Rows::new());
        let take = |hour, table, file: bytes::Bytes| {
            let (columns, time): (&[&str], _) = match table {
                Derived::Verifications => (&examples::COLUMNS, "start"),
                Derived::Calls => (&CALL_COLUMNS, "start"),
                _ => (&["trace_start", "stage", "path_ms"], "trace_start"),
            };
            let frame = from_parquet(file, Some(columns))?;
            for (at, (_, period)) in users(hour, table) {
                let own = frame.clone().lazy().filter(within(time, period.drawn)).collect()?;
                let mut rows = rows.lock().unwrap_or_else(PoisonError::into_inner);
                rows.insert((at, table.name(), hour), own);
            }
            Ok(())
        };
        // Hours that need the same tables are read together, since one that is not cached is then worked out once.
        let mut hours = BTreeMap::<[bool; 3], Vec<i64>>::new();
        let tables = [Derived::Verifications, Derived::Calls, Derived::StageTimes];
        for hour in self.hours(Table::Spans) {
            let wanted = tables.map(|table| users(hour, table).next().is_some());
            hours.entry(wanted).or_default().push(hour);
        }
        for (wanted, hours) in hours.into_iter().filter(|(wanted, _)| wanted[0]) {
            let tables = tables.into_iter().zip(wanted).filter(|(_, is_wanted)| *is_wanted);
            self.for_each_table(&hours, &Vec::from_iter(tables.map(|(table, _)| table)), take)?;
        }
        Ok(rows.into_inner().unwrap_or_else(PoisonError::into_inner))
    }

    /// `parts` are rows of `calls` if a model is to blame, and otherwise of `stage_times`.
    fn detail(
        &self,
        findings: &Findings,
        incident: &Incident,
        period: &Period,
        verifications: LazyFrame,
        parts: LazyFrame,
    ) -> Result<IncidentDetail> {
        let mut detail = IncidentDetail {
            number: incident.number,
            since: Time(period.drawn.since),
            until: Time(period.drawn.until),
            traffic: traffic(period, verifications.clone())?,
            replicas: Panel::default(),
            models: Panel::default(),
            stages: Panel::default(),
            gpus: Panel::default(),
            worst: Vec::new(),
            typical: None,
        };
        let culprit = incident.model.as_ref().unwrap_or(&incident.stage);
        let kind = col(if incident.model.is_some() { "model" } else { "stage" });
        let own = parts.clone().filter(kind.clone().eq(lit(culprit.as_str())));
        if incident.model.is_some() {
            detail.models = durations(period, named(parts, kind, "start"), "duration_ms", culprit)?;
            detail.replicas = replicas(period, own.clone(), incident)?;
            detail.gpus = self.gpu_panel(findings, incident, period, &detail.replicas)?;
        } else {
            detail.stages =
                durations(period, named(parts, kind, "trace_start"), "path_ms", culprit)?;
        }
        for &id in &incident.worst_trace_ids {
            detail.worst.extend(self.worst(findings, id)?);
        }
        let starts = own.group_by(["trace_start"]).agg([len()]);
        let alike = verifications.join(
            starts,
            [col("start")],
            [col("trace_start")],
            JoinType::Inner.into(),
        );
        for choice in [period.is_around("start"), lit(true)] {
            if detail.typical.is_none() {
                detail.typical = self.typical(alike.clone().filter(choice), 1)?.pop();
            }
        }
        Ok(detail)
    }

    fn gpu_panel(
        &self,
        findings: &Findings,
        incident: &Incident,
        period: &Period,
        replicas: &Panel,
    ) -> Result<Panel> {
        let model = findings.models.iter().find(|own| incident.model.as_ref() == Some(&own.model));
        let known = model.map_or(&[][..], |model| &model.replicas);
        let gpus_of = |name: &str| {
            let own = known.iter().filter(|replica| replica.replica == name);
            Vec::from_iter(own.flat_map(|replica| replica.gpus.clone()))
        };
        let culprits = match incident.root_cause.is_gpu_fault() {
            true => incident.gpus.clone(),
            false => incident.replica.as_deref().map(gpus_of).unwrap_or_default(),
        };
        let mut wanted = Vec::from_iter(culprits.iter().take(MAX_SUBJECTS).cloned());
        wanted.extend(replicas.subjects.iter().flat_map(|replica| gpus_of(&replica.name)));

        let figures = gpu_figures();
        let inputs = figures.iter().flat_map(|(_, figure)| figure.clone().meta().root_names());
        let inputs = Vec::from_iter(inputs);
        let columns = inputs.iter().map(|name| name.as_str()).chain(["gpu", "time"]);
        let columns = Vec::from_iter(columns);
        let mut hours = self.hours(Table::GpuSamples);
        hours.retain(|hour| period.drawn.hours().contains(hour) && !wanted.is_empty());
        let frames = self.cache.map_hours(Table::GpuSamples, &hours, |hour| {
            let fleet = self.cache.fleet(hour)?;
            let is_wanted = Vec::from_iter(
                fleet.gpus.keys().map(|gpu| wanted.iter().any(|own| **own == **gpu)),
            );
            let mut rows = sample_rows(&fleet, period.drawn);
            rows.retain(|row| is_wanted[row.gpu_number as usize]);
            samples(&rows, Some(&columns))
        })?;
        if frames.is_empty() {
            return Ok(Panel::default());
        }
        let mut panel = period.panel(Source {
            rows: named(stacked(frames)?, col("gpu"), "time"),
            figures,
            rows_a_bucket: 1,
            first: &wanted,
            importance: len(),
            culprits: &culprits,
        })?;
        let all = BTreeSet::from_iter(known.iter().flat_map(|own| &own.gpus).chain(&culprits));
        panel.left_out = all.len().saturating_sub(panel.subjects.len());
        panel.subjects.iter_mut().for_each(|gpu| gpu.name = self.inventory.label(&gpu.name));
        Ok(panel)
    }
}
