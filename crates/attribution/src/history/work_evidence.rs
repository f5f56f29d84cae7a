//! The row of evidence for a lasting change in work. It comes from the profiles alone, and goes to the
//! same rules as that of a slowdown of minutes.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::time::{DAY, HOUR, MINUTE, Window, ms};
use gpublame_trace::Name;

use super::plateaus::quantile_of;
use super::work::{GPU, HOST, Row, applies};
use super::{Change, Factor, History, Target};
use crate::finding::{Cause, Finding};
use crate::gpu::{BestGpu, GpuEvidence, SampleStats, UsualGpu};
use crate::rules::{self, Evidence, GpuLink, Inputs, SlowWork};
use crate::slowdowns::Symptom;
use crate::thresholds::{CLOCK_FELL, MIN_BASELINE_SAMPLES, PROCESS_MIB};

/// The most replicas whose GPUs are judged for one change, those with most calls.
const MAX_JUDGED: usize = 64;

/// Fills in a change's finding, and what came with it. `rows` are those of its kind of call.
pub fn judge(change: &mut Change, rows: &[Row], history: &History) {
    // A drift shows best where it has come furthest. A step is judged by its first day, so that its finding stays.
    let highest = change
        .ratios
        .iter()
        .max_by(|a, b| (a.1[HOST] * a.1[GPU]).total_cmp(&(b.1[HOST] * b.1[GPU])));
    let (since, ratios) = *highest.filter(|_| change.is_gradual).unwrap_or(&change.ratios[0]);
    let judged = Window { since, until: since + DAY };
    let slow = Vec::from_iter(
        rows.iter().filter(|row| judged.contains(row.time_ns()) && applies(change, row).is_some()),
    );
    let is_earlier = |row: &&Row| row.time_ns() < change.during.since;
    let last_ns = rows.iter().filter(is_earlier).map(Row::time_ns).max().unwrap_or(since);
    let is_healthy = |row: &&Row| {
        (last_ns - DAY..judged.until).contains(&row.time_ns()) && applies(change, row).is_none()
    };
    let healthy = Vec::from_iter(
        rows.iter().filter(is_healthy).filter(|row| row.time_ns() < change.during.until),
    );

    let mut by_replica = BTreeMap::<&Name, Vec<&Row>>::new();
    slow.iter().for_each(|row| by_replica.entry(&row.replica.key.name).or_default().push(row));
    let mut by_replica = Vec::from_iter(by_replica.into_values());
    by_replica.sort_by_key(|rows| std::cmp::Reverse(calls(rows)));
    by_replica.truncate(MAX_JUDGED);
    let Some(busiest) = by_replica.first() else { return };
    let shared = SlowWork {
        calls: calls(&slow),
        length_ns: DAY,
        slow_siblings: by_replica.len() - 1,
        healthy_siblings: BTreeSet::from_iter(
            healthy.iter().filter(|row| !is_earlier(row)).map(|row| &row.replica.key.name),
        )
        .len(),
        load_ratio: load_ratio(change, history),
        ..symptom(change, ratios, busiest[0], &healthy)
    };

    let findings = Vec::from_iter(by_replica.iter().map(|own| of_replica(&shared, own, &healthy)));
    let votes = |finding: &&Finding| {
        let agreeing = findings.iter().filter(|other| other.reason == finding.reason).count();
        (
            finding.cause != Cause::Unknown && 3 * agreeing >= findings.len(),
            agreeing,
            finding.confidence,
        )
    };
    let Some(main) = findings.iter().rev().max_by_key(votes) else { return };
    let agreeing = findings.iter().filter(|finding| finding.reason == main.reason);
    change.finding_by_gpu =
        agreeing.filter_map(|finding| Some((finding.gpu.clone()?, finding.clone()))).collect();
    change.finding = main.clone();
    if by_replica.len() > 1 {
        change.finding.gpu = None;
        change.finding.replica = None;
    }
    if shared.symptom == Symptom::Version {
        change.with.push(format!("{} replaced {}", shared.releases[0], shared.releases[1]));
    }
    let [now, earlier] =
        [&slow, &healthy].map(|rows| pooled(rows.iter().copied(), |_| true).power_limit_w);
    if let Some((now, earlier)) =
        now.zip(earlier).filter(|(now, earlier)| *now < CLOCK_FELL * earlier)
    {
        change.with.push(format!("the power limit fell from {earlier:.0} to {now:.0} W"));
    }
}

fn calls(rows: &[&Row]) -> usize {
    rows.iter().map(|row| row.count() as usize).sum()
}

/// What was slow and by how much, which is the same at each replica.
fn symptom(change: &Change, ratios: [f64; 2], slow: &Row, healthy: &[&Row]) -> SlowWork {
    let replica = slow.replica;
    let is_a_release = matches!(change.target, Target::Work { releases: Some(_), .. });
    let (symptom, ratio) = match change.factor {
        _ if is_a_release => (Symptom::Version, change.after / change.before),
        Factor::HostWork => (Symptom::Host, ratios[HOST]),
        _ => (Symptom::Gpu, ratios[GPU]),
    };
    let older = healthy
        .iter()
        .rfind(|row| row.replica.key.release != replica.key.release)
        .filter(|_| is_a_release);
    let is_mixed = change.factor == Factor::MeanWork;
    let replicas = BTreeSet::from_iter(healthy.iter().map(|row| &row.replica.key.name)).len();
    SlowWork {
        symptom,
        has_phases: replica.key.kind.split,
        model: replica.key.kind.pool.model.clone(),
        service: replica.key.service.clone(),
        ratio,
        usual_ms: change.before,
        releases: older
            .map(|older| replica.key.release.names_beside(&older.replica.key.release))
            .unwrap_or_default(),
        slow_share: if is_mixed { 0.0 } else { 1.0 },
        inputs: is_mixed.then_some(Inputs { value: None, mixed_replicas: replicas }),
        may_hide_a_queue: !replica.is_timed,
        ..SlowWork::default()
    }
}

/// By how many times the changes of load that began about when this one did raised it, if there were any.
fn load_ratio(change: &Change, history: &History) -> Option<f64> {
    let is_beside = |other: &&Change| {
        other.pool() == change.pool()
            && other.during.since.abs_diff(change.during.since) <= 2 * HOUR as u64
    };
    history.changes.iter().filter(is_beside).map(|other| other.ratios[0].1[0]).reduce(|a, b| a * b)
}

fn pooled<'a>(
    rows: impl Iterator<Item = &'a Row<'a>>,
    is_wanted: impl Fn(&Name) -> bool,
) -> SampleStats {
    let mut all = Vec::new();
    for row in rows {
        let gpus = row.stretch.gpus.iter().filter(|gpu| is_wanted(&gpu.key.name));
        all.extend(gpus.map(|gpu| gpu.stats.unpacked().weighted(row.replica.weight.into())));
    }
    SampleStats::pooled(&Vec::from_iter(&all))
}

/// How long a replica was idle before a call.
fn idle_ms<'a>(rows: impl Iterator<Item = &'a Row<'a>>) -> Option<f64> {
    let idle = |row: &Row| {
        let apart_ms =
            ms(row.stretch.during.length()) / (row.count() * f64::from(row.replica.weight));
        ((apart_ms - f64::from(row.stretch.gpu.mean)).max(0.0), row.count())
    };
    quantile_of(rows.map(idle), 0.5)
}

fn of_replica(shared: &SlowWork, slow: &[&Row], healthy: &[&Row]) -> Finding {
    let Row { replica, stretch, .. } = slow[slow.len() - 1];
    let evidence = |gpu: &super::profile::GpuStretch| {
        let during = pooled(slow.iter().copied(), |name| *name == gpu.key.name);
        let own = Some(pooled(healthy.iter().copied(), |name| *name == gpu.key.name));
        let own = own.filter(|stats| stats.samples >= MIN_BASELINE_SAMPLES);
        let taken_mib =
            own.as_ref().and_then(|usual| Some(during.vram_used_mib? - usual.vram_used_mib?));
        // A replica on a new GPU has no past, and is compared with its peers.
        let usual = own.unwrap_or_else(|| pooled(healthy.iter().copied(), |_| true));
        let minutes = slow.iter().map(|row| row.stretch.during.length()).sum::<i64>() / MINUTE;
        GpuEvidence {
            gpu: gpu.key.name.clone(),
            label: gpu.key.label.clone(),
            best: BestGpu::of(&usual),
            coverage: during.samples as f64 / minutes.max(1) as f64,
            traced_share: during.traced_share.unwrap_or(0.0),
            is_mostly_untraced: usual.is_mostly_untraced(),
            vram_taken_mib: taken_mib.filter(|&mib| mib >= PROCESS_MIB),
            usual: UsualGpu::of(&usual, &during),
            during,
            ..GpuEvidence::default()
        }
    };
    let work = SlowWork {
        process: replica.key.process.clone(),
        overlaps: replica.overlaps,
        idle_ms: idle_ms(slow.iter().copied()).unwrap_or(0.0),
        usual_idle_ms: idle_ms(healthy.iter().copied()),
        is_join_doubtful: replica.is_joined_by_index,
        link: GpuLink::of(stretch.gpus.iter().map(evidence).collect()),
        ..shared.clone()
    };
    let finding = rules::judge(Evidence::SlowWork(&work));
    Finding {
        replica: (finding.cause != Cause::SlowerVersion).then(|| replica.key.name.clone()),
        ..finding
    }
}
