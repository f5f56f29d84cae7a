//! The lasting changes in the work that a model's calls take.
//!
//! A release is compared with the one before it, the pool with its past, and a replica with its pool.
//! Each change is taken out of the figures before the next is looked for, so none is found twice.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::stats::median;
use gpublame_telemetry::time::{HOUR, MINUTE, Window};
use gpublame_trace::Name;

use super::change::in_fiftieths;
use super::plateaus::{Level, Point, STANDARD_ERRORS, healthy, plateaus, quantile_of};
use super::profile::{ReplicaProfile, Stretch, Times, WorkKind};
use super::steps::{Step, Threshold, WANDER, steps};
use super::{Change, Factor, HOURS_BEFORE, History, Target, work_evidence};
use crate::Reason;
use crate::release::Release;
use crate::rules::Lost;
use crate::thresholds::{MIN_HISTORY, MIN_SPREAD, SLOW_RATIO};

pub const HOST: usize = 0;
pub const GPU: usize = 1;
const OF_THE_POOL: Threshold =
    Threshold { least_ratio: SLOW_RATIO, least_hours: 2, healthy_log: None };
const OF_A_REPLICA: Threshold = Threshold { healthy_log: Some(0.0), ..OF_THE_POOL };
/// A release is compared with the ones before it once it has so many calls.
const RELEASE_CALLS: usize = 5;
/// A release replaces another only if that one was there this long before it.
const RELEASE_LEAD_NS: i64 = MINUTE / 2;

/// A stretch of some replica's work.
pub struct Row<'a> {
    pub replica: &'a ReplicaProfile,
    pub stretch: &'a Stretch,
    hour: i64,
    /// How many times as long its batches take as one call.
    growth: [f64; 2],
    /// By how many times the changes that were found so far raised its host work and its GPU work.
    raised: [f64; 2],
}

impl Row<'_> {
    fn times(&self, part: usize) -> Times {
        [self.stretch.host, self.stretch.gpu][part]
    }

    pub fn time_ns(&self) -> i64 {
        self.stretch.during.since.midpoint(self.stretch.during.until)
    }

    pub fn count(&self) -> f64 {
        self.stretch.gpu.count.into()
    }

    /// A part of one call's work, less the changes that were found so far.
    pub fn level(&self, part: usize) -> Level {
        self.times(part).level().scaled((self.growth[part] * self.raised[part]).recip())
    }

    fn whole(&self) -> Level {
        Level { ms: self.level(HOST).ms + self.level(GPU).ms, ..self.level(GPU) }
    }
}

/// The rows of one kind of call, and the changes in them.
struct Search<'a> {
    history: &'a History,
    kind: &'a WorkKind,
    /// They are by hour.
    rows: Vec<Row<'a>>,
    /// The usual deviation of the logarithms of each part.
    spread: [f64; 2],
    changes: Vec<Change>,
}

pub fn changes(history: &History) -> Vec<Change> {
    let mut by_kind = BTreeMap::<&WorkKind, Vec<Row>>::new();
    for (&hour, profile) in &history.hours {
        for replica in &profile.replicas {
            let rows = replica.stretches.iter().map(|stretch| {
                let growth = history.batch_growth(&replica.key.kind, stretch.batch.into());
                Row { replica, stretch, hour, growth, raised: [1.0; 2] }
            });
            by_kind.entry(&replica.key.kind).or_default().extend(rows);
        }
    }
    let mut changes = Vec::new();
    for (kind, rows) in by_kind {
        let spread = [HOST, GPU].map(|part| {
            quantile_of(rows.iter().map(|row| (row.level(part).spread, row.count())), 0.5)
                .unwrap_or(0.0)
        });
        let mut search = Search { history, kind, rows, spread, changes: vec![] };
        search.releases();
        search.lasting(GPU);
        if kind.split {
            search.lasting(HOST);
        }
        search.heavier_inputs();
        changes.extend(search.changes);
    }
    changes
}

/// A point for each hour, from the healthy level of its rows. A fault must fill nearly all of an hour to show.
fn hourly<'a>(
    rows: impl Iterator<Item = &'a Row<'a>>,
    level: impl Fn(&Row) -> Level,
) -> BTreeMap<i64, Point> {
    let rows = Vec::from_iter(rows);
    let point = |own: &[&Row]| {
        let since = own.iter().map(|row| row.stretch.during.since).min()?;
        let until = own.iter().map(|row| row.stretch.during.until).max()?;
        Some((
            own[0].hour,
            point(Window { since, until }, healthy(own.iter().map(|row| level(row)))?),
        ))
    };
    rows.chunk_by(|a, b| a.hour == b.hour).filter_map(point).collect()
}

fn point(during: Window, Level { ms, spread, count }: Level) -> Point {
    let error = (1.5 * spread / (count as f64).sqrt()).hypot(WANDER);
    Point { during, log: ms.max(1e-3).ln(), error, count: count as f64 }
}

impl Search<'_> {
    /// Judges a change, and takes it out of the rows.
    fn add(&mut self, mut change: Change) {
        let Some(newest) = self.rows.iter().rfind(|row| applies(&change, row).is_some()) else {
            return;
        };
        change.site = self.kind.pool.site.clone();
        change.model = Some(self.kind.pool.model.clone());
        change.stage = newest.replica.key.stage.clone();
        change.service = newest.replica.key.service.clone();
        // A change ends with its replica or its release, if the pool goes on without them.
        let last_ns = newest.stretch.during.until;
        let later = self.rows.iter().filter(|row| row.stretch.during.since > last_ns);
        if later.map(Row::count).sum::<f64>() >= (10 * MIN_HISTORY) as f64 {
            change.during.until = change.during.until.min(last_ns + 1);
        }
        if change.during.since
            <= self.history.traffic.get(&self.kind.pool).map_or(0, |own| own.seen.since)
                + 5 * MINUTE
        {
            change.began_ns = change
                .began_ns
                .filter(|_| matches!(change.target, Target::Work { releases: Some(_), .. }));
        }
        if !change.is_accepted {
            work_evidence::judge(&mut change, &self.rows, self.history);
        }
        for row in &mut self.rows {
            if let Some(ratios) = applies(&change, row) {
                row.raised = [HOST, GPU].map(|part| row.raised[part] * ratios[part]);
            }
        }
        self.changes.push(change);
    }

    fn releases(&mut self) {
        let mut first_ns = BTreeMap::<&Release, i64>::new();
        for row in &self.rows {
            let first = first_ns.entry(&row.replica.key.release).or_insert(i64::MAX);
            *first = row.stretch.during.since.min(*first);
        }
        let mut order =
            Vec::from_iter(first_ns.into_iter().map(|(release, time)| (time, release.clone())));
        order.sort();
        for at in 1..order.len() {
            if let Some(change) = self.release(&order, at) {
                self.add(change);
            }
        }
    }

    /// How a release differs from those before it. It stands for the later ones too, until one undoes it.
    fn release(&self, order: &[(i64, Release)], at: usize) -> Option<Change> {
        let (came_ns, new) = (order[at].0, &order[at].1);
        let replaces = order[0].0 + RELEASE_LEAD_NS < came_ns;
        let onwards =
            order[at..].iter().filter(|(time, _)| *time > came_ns + RELEASE_LEAD_NS && replaces);
        let releases =
            BTreeSet::from_iter(onwards.map(|(_, release)| release).chain([new]).cloned());
        let is_older =
            |row: &&Row| order[..at].iter().any(|(_, release)| *release == row.replica.key.release);
        let first_hours = came_ns + HOURS_BEFORE * HOUR;
        let last =
            self.rows.iter().filter(is_older).rfind(|row| row.stretch.during.since <= came_ns)?;
        let is_near =
            |row: &&Row| row.hour >= last.hour - 1 && row.stretch.during.since < first_hours;
        let old = Vec::from_iter(self.rows.iter().filter(is_near).filter(is_older));
        let own = Vec::from_iter(
            self.rows.iter().filter(is_near).filter(|row| row.replica.key.release == *new),
        );

        // A fault on either side must not pass for the release's doing, so each is given the benefit of the doubt.
        let at_best = |rows: &[&Row], part: usize| {
            healthy(rows.iter().map(|row| row.level(part))).unwrap_or_default()
        };
        let mostly = |part| {
            quantile_of(old.iter().map(|row| (row.level(part).ms, row.count())), 0.5).unwrap_or(0.0)
        };
        let after = [HOST, GPU].map(|part| at_best(&own, part).ms);
        let sum = |parts: [f64; 2]| (parts[HOST] + parts[GPU]).max(1e-3);
        let old_best = [HOST, GPU].map(|part| at_best(&old, part).ms);
        let is_slower = sum(after) > sum(old_best);
        let before = if is_slower { [HOST, GPU].map(mostly) } else { old_best };
        let log = (sum(after) / sum(before)).ln() * if is_slower { 1.0 } else { -1.0 };
        let counts = [&own, &old].map(|rows| at_best(rows, GPU).count);
        let error = 1.25
            * self.spread[GPU]
            * counts.iter().map(|&count| (count as f64).recip()).sum::<f64>().sqrt();
        if counts.iter().any(|&count| count < RELEASE_CALLS)
            || log < SLOW_RATIO.ln().max(STANDARD_ERRORS * error)
        {
            return None;
        }

        let series = hourly(
            self.rows.iter().filter(|row| releases.contains(&row.replica.key.release)),
            |row| row.whole(),
        );
        let is_undone =
            |whole: &Point| is_slower && whole.log < sum(before).ln() + SLOW_RATIO.ln() / 2.0;
        let levels = plateaus(&Vec::from_iter(series.into_values()), SLOW_RATIO.ln() / 3.0);
        let undone = levels.iter().skip(1).find(|plateau| is_undone(&plateau.whole));
        let during = Window {
            since: came_ns,
            until: undone.map_or(i64::MAX, |plateau| plateau.whole.during.since),
        };
        let step = Step {
            during,
            before_log: sum(before).ln(),
            levels: vec![(came_ns, sum(after).ln())],
            is_gradual: false,
        };
        let ratio =
            |part: usize| in_fiftieths((after[part].max(1e-3) / before[part].max(1e-3)).ln());
        let target =
            Target::Work { kind: self.kind.clone(), replica: None, releases: Some(releases) };
        Some(Change {
            ratios: vec![(came_ns, [ratio(HOST), ratio(GPU)])],
            // Versions that have always run side by side, and faster ones, only have levels of their own.
            is_accepted: !is_slower || !replaces,
            began_ns: replaces.then_some(came_ns),
            ..Change::of(&step, Factor::Work, target)
        })
    }

    /// The level that a part's quicker calls have. It moves only if nearly all calls do.
    fn quick(&self, row: &Row, part: usize) -> Level {
        let Times { low, median, count, .. } = row.times(part);
        let share = match count as usize >= MIN_HISTORY && median > 0.0 {
            true => f64::from(low / median),
            false => (-self.spread[part]).exp(),
        };
        Level { spread: self.spread[part].max(MIN_SPREAD), ..row.level(part).scaled(share) }
    }

    /// The steps in one part of the work: first the pool's, and then each replica's against the pool.
    fn lasting(&mut self, part: usize) {
        // Host work that triples from 1 ms is nothing, so it is weighed within the call.
        let gpu_ms = quantile_of(self.rows.iter().map(|row| (row.level(GPU).ms, row.count())), 0.5);
        let beside_ms = gpu_ms.filter(|_| part == HOST).unwrap_or(0.0);
        let level = |search: &Self, row: &Row| {
            let Level { ms, spread, count } = search.quick(row, part);
            Level { ms: ms + beside_ms, spread: spread * ms / (ms + beside_ms).max(1e-3), count }
        };
        let pool = hourly(self.rows.iter(), |row| level(self, row));
        let mut found = Vec::new();
        for mut step in steps(&Vec::from_iter(pool.values().copied()), OF_THE_POOL) {
            let fine = self.rows.iter().map(|row| point(row.stretch.during, level(self, row)));
            step.sharpen(&Vec::from_iter(fine));
            found.push(self.of_a_part(&step, part, None, 0.0, beside_ms));
        }
        found.into_iter().for_each(|change| self.add(change));

        let pool = hourly(self.rows.iter(), |row| level(self, row));
        let mut by_replica = BTreeMap::<&Name, Vec<&Row>>::new();
        self.rows
            .iter()
            .for_each(|row| by_replica.entry(&row.replica.key.name).or_default().push(row));
        let mut found = Vec::new();
        for (name, rows) in by_replica {
            let against_pool =
                |hour: i64, own: Point| Point { log: own.log - pool[&hour].log, ..own };
            let own = hourly(rows.iter().copied(), |row| level(self, row));
            let own =
                Vec::from_iter(own.into_iter().map(|(hour, point)| against_pool(hour, point)));
            for mut step in steps(&own, OF_A_REPLICA) {
                let fine = rows
                    .iter()
                    .map(|row| against_pool(row.hour, point(row.stretch.during, level(self, row))));
                step.sharpen(&Vec::from_iter(fine));
                let first_day = pool.range(step.during.since / HOUR - 1..).take(24);
                let pool_log = median(first_day.map(|(_, point)| point.log)).unwrap_or(0.0);
                found.push(self.of_a_part(&step, part, Some(name.clone()), pool_log, beside_ms));
            }
        }
        found.into_iter().for_each(|change| self.add(change));
    }

    /// The series is the logarithm of the part's quicker calls and `beside_ms` together, less `unit_log`.
    fn of_a_part(
        &self,
        step: &Step,
        part: usize,
        replica: Option<Name>,
        unit_log: f64,
        beside_ms: f64,
    ) -> Change {
        let time_ms =
            |log: f64| ((log + unit_log).exp() - beside_ms).max(1e-3) * self.spread[part].exp();
        let ratios = |&(since, log): &(i64, f64)| {
            let mut ratios = [1.0; 2];
            ratios[part] = in_fiftieths((time_ms(log) / time_ms(step.before_log)).ln().max(0.0));
            (since, ratios)
        };
        let factor = if part == HOST { Factor::HostWork } else { Factor::Work };
        Change {
            before: time_ms(step.before_log),
            after: time_ms(step.last_log()),
            ratios: step.levels.iter().map(ratios).collect(),
            ..Change::of(
                step,
                factor,
                Target::Work { kind: self.kind.clone(), replica, releases: None },
            )
        }
    }

    /// The steps in the mean work beside that of the quicker calls: some calls grew, and the others did not.
    fn heavier_inputs(&mut self) {
        let is_telling = |row: &&Row| row.replica.is_timed && row.count() >= MIN_HISTORY as f64;
        let tail = |row: &Row| {
            let Times { low, mean, deviation, count, .. } = row.stretch.gpu;
            let spread = f64::from(deviation / mean.max(1e-3));
            Level { ms: f64::from(mean / low.max(1e-3)), spread, count: count as usize }
        };
        let series = hourly(self.rows.iter().filter(is_telling), tail);
        for mut step in steps(&Vec::from_iter(series.into_values()), OF_THE_POOL) {
            let fine =
                self.rows.iter().filter(is_telling).map(|row| point(row.stretch.during, tail(row)));
            step.sharpen(&Vec::from_iter(fine));
            let quick =
                self.rows.iter().filter(|row| step.during.contains(row.time_ns())).take(100);
            let quick_ms =
                quantile_of(quick.map(|row| (self.quick(row, GPU).ms, row.count())), 0.5)
                    .unwrap_or(0.0);
            let target = Target::Work { kind: self.kind.clone(), replica: None, releases: None };
            let mut change = Change::of(&step, Factor::MeanWork, target);
            change.before *= quick_ms;
            change.after *= quick_ms;
            let found = self.changes.len();
            self.add(change);
            // The quicker calls keep their level, so this is a change of the pool's load. A GPU that is
            // slow now and then looks the same, and is left to the slowdowns.
            let added = self.changes.split_off(found).pop();
            if let Some(change) = added.filter(|own| own.finding.reason == Some(Reason::Inputs)) {
                let target = Target::Load { pool: self.kind.pool.clone(), lost: Lost::default() };
                self.changes.push(Change { target, ..change });
            }
        }
    }
}

/// The ratios by which a change raised a row's work, if it is of that row.
pub fn applies(change: &Change, row: &Row) -> Option<[f64; 2]> {
    change.work_ratios(
        (&row.replica.key.kind, &row.replica.key.name, &row.replica.key.release),
        row.time_ns(),
    )
}
