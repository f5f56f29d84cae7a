//! What an incident's own page shows, at the resolution of the data.
//!
//! Only the hours around the incidents are read, each once, and only the columns that are drawn.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use gpublame_store::Table;
use gpublame_telemetry::time::{HOUR, MINUTE, Time, Window};
use polars::prelude::*;
use serde::Serialize;

use super::examples::{self, Typical};
use super::gpu_panels::Choice;
use super::panels::{MAX_SUBJECTS, Panel, Period, Source, mean, named, within};
use super::{Findings, Incident, Worst};
use crate::frame::{from_parquet, stacked};
use crate::tables::Derived;
use crate::{Reason, Result, Session, pipeline};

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

    /// The same period, with the time of the incident's cause in place of that of its breaches, which outlast it.
    fn of_the_cause(&self, incident: &Incident) -> Period {
        let cause =
            incident.cause_since.zip(incident.cause_until).filter(|_| incident.change_id.is_none());
        let cause = cause
            .map(|(since, until)| Window { since: since.0, until: until.0 }.intersect(self.drawn));
        let during =
            cause.filter(|own| own.intersect(self.during).length() > 0).unwrap_or(self.during);
        let sides = [
            Window { until: during.since, ..self.drawn },
            Window { since: during.until, ..self.drawn },
        ];
        let around = self.around.iter().flat_map(|part| sides.map(|side| part.intersect(side)));
        Period {
            drawn: self.drawn,
            during,
            around: around.filter(|part| part.length() > 0).collect(),
        }
    }
}

/// The incidents that get a page, by number.
///
/// A trouble that keeps coming back must not crowd out one that came once. So the second largest incident with
/// one title competes with a quarter of its size, the third with a ninth, and so on.
fn chosen(findings: &Findings) -> Vec<&Incident> {
    let mut seen = BTreeMap::<String, f64>::new();
    let mut weighed =
        Vec::from_iter(findings.main_incidents(None, usize::MAX).0.into_iter().map(|incident| {
            let repeats = seen.entry(incident.title()).or_default();
            *repeats += 1.0;
            (incident.size() as f64 / repeats.powi(2), incident)
        }));
    weighed.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut chosen = Vec::from_iter(weighed.into_iter().take(MAX_PAGES).map(|(_, own)| own));
    let is_noise = findings.is_noise();
    let is_named =
        |own: &&Incident| findings.verdict_incidents.contains(&own.number) && !is_noise(own);
    chosen.extend(findings.incidents.iter().filter(is_named));
    chosen.sort_by_key(|incident| incident.number);
    chosen.dedup_by_key(|incident| incident.number);
    chosen
}

/// The rows of each incident's period, by the incident's position, the table and the hour.
type Rows = BTreeMap<(usize, &'static str, i64), DataFrame>;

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
    let culprits = match incident.cause.is_gpu_fault() && incident.gpu.is_none() {
        true => &incident.replicas,
        false => incident.replica.as_slice(),
    };
    // Those with most breaches come first. After them come the lost replicas, the culprit's busiest peers, or the slowest.
    let named_most = incident.replicas.len().min(culprits.len().max(MAX_SUBJECTS / 2));
    let during = within("time", period.during);
    let importance = match incident.reason {
        Some(Reason::ReplicaLost) => lit(0.0) - during.cast(DataType::Float64).mean(),
        _ if culprits.is_empty() => (col("duration_ms") * during.cast(DataType::Float64)).mean(),
        _ => len(),
    };
    period.panel(Source {
        rows: named(calls, col("replica"), "start"),
        figures: vec![mean("work_ms"), mean("wait_ms"), ("calls_a_second", rate)],
        rows_a_bucket: CALLS_A_BUCKET,
        first: &incident.replicas[..named_most],
        importance,
        culprits,
    })
}

impl Session<'_> {
    /// The details of the main incidents, by number.
    pub(super) fn details(&self, findings: &Findings) -> Result<Vec<IncidentDetail>> {
        let chosen = chosen(findings);
        let periods = Vec::from_iter(chosen.iter().map(|&own| (own, Period::of(own, findings))));
        let rows = self.rows_around(&periods)?;
        let detail = |at: usize| {
            let (incident, period) = &periods[at];
            let table = |table: Derived| {
                let own = rows.range((at, table.name(), i64::MIN)..=(at, table.name(), i64::MAX));
                stacked(own.map(|(_, frame)| frame.clone()))
            };
            let parts = if incident.model.is_some() { Derived::Calls } else { Derived::StageTimes };
            self.detail(findings, incident, period, table(Derived::Verifications)?, table(parts)?)
        };
        let mut details =
            pipeline::map((0..periods.len()).map(|at| (at, 0)), self.cache.limits(), detail)?;
        drop(rows);
        let causes = Vec::from_iter(
            periods.iter().map(|(incident, period)| (*incident, period.of_the_cause(incident))),
        );
        let choices = causes.iter().zip(&details).map(|((incident, period), detail)| {
            Choice::of(findings, incident, period, &detail.replicas)
        });
        let panels = self.gpu_panels(&Vec::from_iter(choices))?;
        details.iter_mut().zip(panels).for_each(|(detail, gpus)| detail.gpus = gpus);
        Ok(details)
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
        let period = &period.of_the_cause(incident);
        let culprit = incident.model.as_ref().unwrap_or(&incident.stage);
        let kind = col(if incident.model.is_some() { "model" } else { "stage" });
        let own = parts.clone().filter(kind.clone().eq(lit(culprit.as_str())));
        if incident.model.is_some() {
            detail.models = durations(period, named(parts, kind, "start"), "duration_ms", culprit)?;
            detail.replicas = replicas(period, own.clone(), incident)?;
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
                detail.typical = self.typical(alike.clone().filter(choice))?;
            }
        }
        Ok(detail)
    }
}
