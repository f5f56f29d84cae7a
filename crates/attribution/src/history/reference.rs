//! What health is at one hour.
//!
//! Times come from the faster stretches of the hours around it, with every lasting change taken out.
//! The changes are kept beside them, so that a short fault is measured on top of a lasting one.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_pool::ServedCall;
use gpublame_telemetry::time::{DAY, HOUR, MINUTE, Window};
use gpublame_trace::Name;
use rustc_hash::FxHashMap;
use serde::Serialize;
use smallvec::SmallVec;

use super::plateaus::{Level, Point, healthy, plateaus, quantile_of};
use super::profile::{Profile, ReplicaProfile, SpanKind, Stretch, WorkKind};
use super::traffic::Traffic;
use super::work::{GPU, HOST};
use super::{Change, Factor, History, Target};
use crate::gpu::{BestGpu, GpuReference, SampleStats};
use crate::replicas::ReplicaCalls;
use crate::rules::Moved;
use crate::site::{Cohort, PoolId};
use crate::thresholds::{CALLS_EACH_SPREAD, SLOW_RATIO};
use crate::traces::{MARGIN_NS, SpanClass};

/// The times of an hour's reference come from this many hours before and after it, whatever the window.
pub const HOURS_BEFORE: i64 = 6;
pub const HOURS_AFTER: i64 = 2;
/// A group with fewer times than this has too noisy a median to be its own reference.
const MIN_IN_GROUP: usize = 20;
/// A stretch is crowded if sharing a GPU slowed its calls this many times as much as is usual.
const CROWDED: f64 = 1.25;
/// A GPU's best is looked for over so many hours.
pub const BEST_HOURS: i64 = 28 * 24;
/// A pool is expected to have the replicas that it had for so many minutes of the last two hours. The
/// extra replica of a rolling update is there for less.
const SUSTAINED_MINUTES: usize = 15;
const REPLICAS_MEMORY_NS: i64 = 2 * HOUR;

/// One call in health, in a batch of one.
#[derive(Debug, Clone, Serialize)]
struct CallLevel {
    parts: [Level; 2],
    growth: [f64; 2],
    wait_ms: f64,
    sharing: f64,
}

/// What a call should take, in milliseconds. The changes that stand are part of it.
#[derive(Debug, Clone)]
pub struct CallBaseline {
    pub wait: f64,
    pub host: Level,
    /// GPU work in a batch of one, with the usual sharing.
    pub gpu: f64,
    /// GPU work in a batch of this call's size, with no sharing.
    pub alone: Level,
    /// Each change that is blamed for a part of that, by its index in the reference, with that part.
    pub standing: SmallVec<[(usize, f64); 1]>,
}

impl CallBaseline {
    pub fn work(&self) -> f64 {
        self.host.ms + self.gpu
    }

    /// The work with every change undone.
    pub fn healthy_work(&self) -> f64 {
        self.work() - self.standing.iter().map(|(_, ms)| ms).sum::<f64>()
    }

    pub fn healthy_total(&self) -> f64 {
        self.wait + self.healthy_work()
    }
}

/// What is usually asked of a pool. The changes that stand are no part of it.
#[derive(Debug, Default, Serialize)]
pub struct PoolReference {
    pub reach: Window,
    /// For each minute: the requests a second, and whether earlier days show that.
    requests: Vec<(f64, bool)>,
    /// For each minute, the replicas.
    replicas: Vec<u32>,

    pub calls_each: f64,
    /// When each replica that served in the hours before had its last call there, and its GPUs.
    pub earlier: BTreeMap<Name, (i64, Vec<Name>)>,
}

impl PoolReference {
    fn minute(&self, time_ns: i64) -> usize {
        (((time_ns - self.reach.since) / MINUTE).max(0) as usize).min(self.requests.len() - 1)
    }

    pub fn requests_at(&self, time_ns: i64) -> (f64, bool) {
        self.requests[self.minute(time_ns)]
    }

    pub fn replicas_at(&self, time_ns: i64) -> usize {
        self.replicas[self.minute(time_ns)] as usize
    }
}

/// Serialised, it stands for all that an hour's blame takes from other hours.
#[derive(Debug, Default, Serialize)]
pub struct Reference {
    calls: BTreeMap<(WorkKind, Option<Name>), CallLevel>,
    /// The self time of each kind of span, and its duration where it has children.
    spans: FxHashMap<(Cohort, SpanKind), [Option<Level>; 2]>,
    pub pools: BTreeMap<PoolId, PoolReference>,
    pub gpus: BTreeMap<Name, GpuReference>,
    /// The time that five in six of each site's verifications keep in health.
    verifications_ms: BTreeMap<Name, f64>,
    /// When each replica's work, and each kind of span's time, was above its reference.
    slow_work: BTreeMap<(PoolId, Name), Vec<Window>>,
    slow_spans: FxHashMap<(Name, SpanKind), Vec<Window>>,
    pub changes: Vec<Change>,
    /// When the history begins.
    pub since_ns: i64,
}

/// A stretch, with its work for one call and less the changes.
struct Plain<'a> {
    replica: &'a ReplicaProfile,
    stretch: &'a Stretch,
    parts: [Level; 2],
    /// Some change of its pool stood then.
    is_changed: bool,
}

impl History {
    /// `groups` are the profiles of the hours around by the query's groups, if it has any.
    pub fn reference(&self, hour: i64, groups: &[&Profile]) -> Reference {
        let around =
            Window { since: (hour - HOURS_BEFORE) * HOUR, until: (hour + HOURS_AFTER + 1) * HOUR };
        let reach = Window::hour(hour).widened(MARGIN_NS);
        let near = Vec::from_iter(
            self.changes.iter().filter(|change| change.during.intersect(around).length() > 0),
        );
        let touching = near.iter().filter(|change| change.during.intersect(reach).length() > 0);
        let mut reference = Reference {
            changes: touching.map(|change| change.within(reach.widened(MARGIN_NS))).collect(),
            since_ns: self.seen.map_or(0, |seen| seen.since),
            ..Reference::default()
        };
        let profiles = Vec::from_iter(self.profiles(around).chain(groups.iter().copied()));
        self.add_calls(&mut reference, &profiles, &near, hour);
        add_spans(&mut reference, &profiles, &near);
        for (pool, traffic) in
            self.traffic.iter().filter(|(_, traffic)| traffic.minutes(reach).next().is_some())
        {
            reference.pools.insert(pool.clone(), self.pool_reference(pool, traffic, reach, around));
        }
        let mut verifications = BTreeMap::<&Name, Vec<Level>>::new();
        for (site, times) in self.profiles(around).flat_map(|profile| &profile.verifications) {
            // Faults stretch the slow side of an hour's times, so the spread is taken from the quick side.
            let spread = f64::from(times.median / times.low.max(f32::MIN_POSITIVE))
                .ln()
                .min(times.spread.into());
            verifications.entry(site).or_default().push(Level { spread, ..times.level() });
        }
        let usual_ms = |(site, levels): (&Name, _)| {
            healthy(levels).map(|level| (site.clone(), level.ms * level.spread.exp()))
        };
        reference.verifications_ms = verifications.into_iter().filter_map(usual_ms).collect();
        reference
    }

    fn plain<'a>(
        &self,
        replica: &'a ReplicaProfile,
        stretch: &'a Stretch,
        changes: &[&Change],
    ) -> Plain<'a> {
        let time_ns = stretch.during.since.midpoint(stretch.during.until);
        let mut scale = self.batch_growth(&replica.key.kind, stretch.batch.into());
        let mut is_changed = false;
        for change in changes.iter().filter(|change| change.pool() == Some(&replica.key.kind.pool))
        {
            is_changed |= !change.is_accepted && change.during.contains(time_ns);
            if let Some(ratios) = change
                .work_ratios((&replica.key.kind, &replica.key.name, &replica.key.release), time_ns)
            {
                scale = [HOST, GPU].map(|part| scale[part] * ratios[part]);
            }
        }
        let parts = [
            stretch.host.level().scaled(scale[HOST].recip()),
            stretch.gpu.level().scaled(scale[GPU].recip()),
        ];
        Plain { replica, stretch, parts, is_changed }
    }

    fn add_calls(
        &self,
        reference: &mut Reference,
        profiles: &[&Profile],
        changes: &[&Change],
        hour: i64,
    ) {
        let mut by_kind = BTreeMap::<_, Vec<Plain>>::new();
        for replica in profiles.iter().flat_map(|profile| &profile.replicas) {
            let rows =
                replica.stretches.iter().map(|stretch| self.plain(replica, stretch, changes));
            by_kind.entry((&replica.key.kind, &replica.key.group)).or_default().extend(rows);
        }
        let mut by_gpu = BTreeMap::<&Name, (Option<Name>, Vec<SampleStats>)>::new();
        for ((kind, group), rows) in by_kind {
            let [wait_ms, sharing] = self.calm(kind, &rows, changes);
            // What a call takes alone is only inferred where it had company, so a crowded stretch is no measure of health.
            let usual_sharing = quantile_of(
                rows.iter().map(|row| (row.stretch.sharing.into(), row.stretch.gpu.count.into())),
                0.5,
            );
            let calm = rows
                .iter()
                .filter(|row| Some(f64::from(row.stretch.sharing) / CROWDED) <= usual_sharing);
            let parts = [HOST, GPU]
                .map(|part| healthy(calm.clone().map(|row| row.parts[part])).unwrap_or_default());
            if group.is_some() && parts[GPU].count < MIN_IN_GROUP {
                continue;
            }
            let growth = self.batch_growth(kind, 2.0).map(|of_two| of_two - 1.0);
            reference.calls.insert(
                (kind.clone(), group.clone()),
                CallLevel { parts, growth, wait_ms, sharing },
            );
            let work_ms = |parts: [Level; 2]| parts[HOST].ms + parts[GPU].ms;
            for row in rows.iter().filter(|_| group.is_none()) {
                let is_slow = work_ms(row.parts) > SLOW_RATIO * work_ms(parts);
                if is_slow {
                    let key = (kind.pool.clone(), row.replica.key.name.clone());
                    extend_spells(reference.slow_work.entry(key).or_default(), row.stretch.during);
                }
                for gpu in &row.stretch.gpus {
                    let (_, stats) =
                        by_gpu.entry(&gpu.key.name).or_insert((kind.card.clone(), vec![]));
                    stats.extend((!is_slow).then(|| gpu.stats.unpacked()));
                }
            }
        }
        for (gpu, (card, stats)) in by_gpu {
            let own = GpuReference {
                card,
                usual: SampleStats::pooled(&Vec::from_iter(&stats)),
                best: self.best_by(gpu, hour),
            };
            reference.gpus.insert(gpu.clone(), own);
        }
    }

    /// A GPU's best up to an hour. A state that the config accepts begins it anew.
    fn best_by(&self, gpu: &Name, hour: i64) -> BestGpu {
        let accepted = self.accepted_ns.iter().map(|time| time / HOUR).filter(|&then| then <= hour);
        let first = accepted.fold(hour - BEST_HOURS, i64::max);
        let hours = self
            .best
            .get(gpu)
            .into_iter()
            .flat_map(|hours| hours.range(first..=hour + HOURS_AFTER));
        hours.fold(BestGpu::default(), |best, (_, own)| best.or_better(*own))
    }

    /// The usual wait and sharing. Under a change that fills the hours around, they are those of the day before it.
    fn calm(&self, kind: &WorkKind, rows: &[Plain], changes: &[&Change]) -> [f64; 2] {
        let mut stretches =
            Vec::from_iter(rows.iter().filter(|row| !row.is_changed).map(|row| row.stretch));
        let standing = changes
            .iter()
            .filter(|change| !change.is_accepted && change.pool() == Some(&kind.pool));
        if let Some(until) =
            standing.map(|change| change.during.since).min().filter(|_| stretches.is_empty())
        {
            let replicas = self
                .profiles(Window { since: until - DAY, until })
                .flat_map(|profile| &profile.replicas);
            let earlier = replicas
                .filter(|replica| replica.key.kind == *kind)
                .flat_map(|replica| &replica.stretches);
            stretches.extend(earlier.filter(|stretch| stretch.during.until <= until));
        }
        let calm = |figure: fn(&Stretch) -> f32| {
            quantile_of(
                stretches.iter().map(|own| (figure(own).into(), own.gpu.count.into())),
                0.25,
            )
        };
        [calm(|own| own.wait_ms).unwrap_or(0.0), calm(|own| own.sharing).unwrap_or(1.0).max(1.0)]
    }

    fn pool_reference(
        &self,
        pool: &PoolId,
        traffic: &Traffic,
        reach: Window,
        around: Window,
    ) -> PoolReference {
        let changes =
            Vec::from_iter(self.changes.iter().filter(|change| change.pool() == Some(pool)));
        let raised = |factor: Factor, time_ns: i64| -> f64 {
            let own = changes.iter().filter(|change| change.factor == factor);
            own.filter_map(|change| Some(change.ratios_at(time_ns)?[0])).product()
        };
        let each = traffic.minutes(around).filter(|(_, minute, _)| minute.first_attempts > 0);
        let each = Vec::from_iter(each.map(|(during, minute, _)| {
            let count = f64::from(minute.requests);
            let calls = f64::from(minute.first_attempts) / raised(Factor::CallsEach, during.since);
            Point {
                during,
                log: (calls / count).ln(),
                error: CALLS_EACH_SPREAD / count.sqrt(),
                count,
            }
        }));
        let levels = plateaus(&each, 0.0).into_iter().map(|plateau| {
            let calls: f64 =
                each[plateau.points].iter().map(|point| point.log.exp() * point.count).sum();
            Level {
                ms: calls / plateau.whole.count,
                spread: CALLS_EACH_SPREAD,
                count: plateau.whole.count as usize,
            }
        });
        let replicas = |time_ns: i64| {
            let past = Window { since: time_ns - REPLICAS_MEMORY_NS, until: time_ns };
            let mut counts = Vec::new();
            for (_, run, _) in traffic.runs(past) {
                counts.extend(run.iter().map(|minute| minute.replicas));
            }
            counts.retain(|&count| count > 0);
            counts.sort_unstable();
            counts.iter().rev().nth(SUSTAINED_MINUTES.min(counts.len() / 3)).copied().unwrap_or(0)
        };
        let mut earlier = BTreeMap::new();
        let before = Window { since: reach.since - REPLICAS_MEMORY_NS, until: reach.since };
        for replica in self
            .profiles(before)
            .flat_map(|profile| &profile.replicas)
            .filter(|own| own.key.kind.pool == *pool)
        {
            if let Some(last) = replica.stretches.last() {
                let gpus = last.gpus.iter().map(|gpu| gpu.key.name.clone()).collect();
                earlier.insert(replica.key.name.clone(), (last.during.until, gpus));
            }
        }
        PoolReference {
            reach,
            requests: traffic.expected(reach, &|time_ns| raised(Factor::Requests, time_ns)),
            replicas: (reach.since..reach.until).step_by(MINUTE as usize).map(replicas).collect(),
            calls_each: healthy(levels).map_or(1.0, |level| level.ms),
            earlier,
        }
    }
}

/// Adds a stretch to some spells. One that follows the last within minutes extends it.
fn extend_spells(spells: &mut Vec<Window>, next: Window) {
    match spells.last_mut().filter(|last| last.widened(5 * MINUTE).contains(next.since)) {
        Some(last) => last.until = last.until.max(next.until),
        None => spells.push(next),
    }
}

fn add_spans(reference: &mut Reference, profiles: &[&Profile], changes: &[&Change]) {
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    for own in profiles.iter().flat_map(|profile| &profile.spans) {
        by_kind.entry((&own.key.cohort, &own.key.kind)).or_default().push(own);
    }
    for ((cohort, kind), own) in by_kind {
        let standing =
            changes.iter().filter(|change| !change.is_accepted && change.site == cohort.site);
        let standing = Vec::from_iter(standing.filter_map(|change| match &change.target {
            Target::Span { kind: changed, callee, healthy } if changed == kind => {
                Some((change.during, callee, *healthy))
            }
            _ => None,
        }));
        let unchanged = own.iter().flat_map(|profile| {
            let is_changed = |stretch: Window| {
                standing.iter().any(|(during, callee, _)| {
                    let is_of_it = callee.is_none()
                        || callee.as_ref() == profile.key.callee.as_ref().map(|own| &own.0);
                    is_of_it && during.contains(stretch.since.midpoint(stretch.until))
                })
            };
            profile.stretches.iter().filter(move |(during, _)| !is_changed(*during))
        });
        // The hours just before a drift was seen are slow already, so the level from before a change is a bound.
        let levels = healthy(unchanged.map(|(_, times)| times.level())).into_iter();
        let before = standing.iter().map(|(.., healthy)| *healthy);
        let self_time = levels.chain(before).min_by(|a, b| a.ms.total_cmp(&b.ms));
        let durations = own.iter().flat_map(|profile| &profile.durations);
        let levels = [self_time, healthy(durations.map(|(_, times)| times.level()))];
        let Some(usual) =
            self_time.filter(|level| cohort.group.is_none() || level.count >= MIN_IN_GROUP)
        else {
            continue;
        };
        reference.spans.insert((cohort.clone(), kind.clone()), levels);
        let slow = own.iter().flat_map(|profile| &profile.stretches).filter(|(_, times)| {
            cohort.group.is_none()
                && f64::from(times.median) > SLOW_RATIO * usual.ms * usual.spread.exp()
        });
        for during in BTreeSet::from_iter(slow.map(|(during, _)| *during)) {
            extend_spells(
                reference.slow_spans.entry((cohort.site.clone(), kind.clone())).or_default(),
                during,
            );
        }
    }
}

impl Reference {
    /// What a call should take. None if no call of its kind has succeeded.
    pub fn call(&self, work: &ReplicaCalls, call: &ServedCall) -> Option<CallBaseline> {
        let own = work.kind(call);
        let mut key = (work.work_kind(call), own.group.clone());
        let in_group = self.calls.get(&key);
        key.1 = None;
        let level = in_group.or_else(|| self.calls.get(&key))?;
        let [mut host, mut gpu] = level.parts;
        let mut standing = SmallVec::new();
        let subject = (&key.0, &work.replicas[call.replica].name, &own.release);
        let raised = self.changes.iter().enumerate();
        let mut raised =
            Vec::from_iter(raised.filter_map(|(at, change)| {
                Some((at, change.work_ratios(subject, call.start_ns)?))
            }));
        raised.sort_by_key(|(at, _)| {
            (!self.changes[*at].is_accepted, self.changes[*at].during.since)
        });
        for (at, ratios) in raised {
            let extra_ms =
                host.ms * (ratios[HOST] - 1.0) + level.sharing * gpu.ms * (ratios[GPU] - 1.0);
            standing.extend(
                (!self.changes[at].is_accepted && extra_ms > 0.0).then_some((at, extra_ms)),
            );
            host = host.scaled(ratios[HOST]);
            gpu = gpu.scaled(ratios[GPU]);
        }
        let growth = level.growth.map(|share| 1.0 + share * f64::from(call.batch - 1));
        Some(CallBaseline {
            // Where there has always been a queue, it is still not healthy to wait longer than to work.
            wait: level.wait_ms.min(host.ms + gpu.ms * level.sharing),
            host: host.scaled(growth[HOST]),
            gpu: gpu.ms * level.sharing,
            alone: gpu.scaled(growth[GPU]),
            standing,
        })
    }

    /// The kind of card on which a kind of call is fastest, and the milliseconds that it saves there.
    pub fn fastest_card(&self, kind: &WorkKind) -> Option<(&Name, f64)> {
        let work_ms = |level: &CallLevel| level.parts[HOST].ms + level.parts[GPU].ms;
        let own_ms = work_ms(self.calls.get(&(kind.clone(), None))?);
        let alike = self.calls.iter().filter(|((other, group), _)| {
            group.is_none() && (&other.pool, &other.entry) == (&kind.pool, &kind.entry)
        });
        let cards =
            alike.filter_map(|((other, _), level)| Some((other.card.as_ref()?, work_ms(level))));
        let (card, ms) = cards.min_by(|a, b| a.1.total_cmp(&b.1))?;
        (own_ms >= SLOW_RATIO * ms).then_some((card, own_ms - ms))
    }

    fn span(&self, kind: SpanKind, cohort: &Cohort) -> [Option<Level>; 2] {
        let mut key = (cohort.clone(), kind);
        let in_group = self.spans.get(&key);
        key.0.group = None;
        in_group.or_else(|| self.spans.get(&key)).copied().unwrap_or_default()
    }

    /// The healthy self time of a span class.
    pub fn self_time(&self, class: &SpanClass, cohort: &Cohort) -> Option<Level> {
        self.span(SpanKind::of(class), cohort)[0]
    }

    /// The usual length of a span that has no children now and nearly always has some.
    pub fn without_its_children(&self, class: &SpanClass, cohort: &Cohort) -> Option<Level> {
        let everyone = Cohort { group: None, ..cohort.clone() };
        let as_leaf =
            class.is_leaf.then(|| self.self_time(class, &everyone).map_or(0, |own| own.count))?;
        let with_children = |is_hop| {
            self.span(SpanKind { is_leaf: false, is_hop, ..SpanKind::of(class) }, cohort)[1]
        };
        let commonest =
            [true, false].into_iter().filter_map(with_children).max_by_key(|whole| whole.count);
        commonest.filter(|whole| {
            class.role == gpublame_trace::SpanRole::Unanswered || whole.count > 2 * as_leaf
        })
    }

    /// The healthy length of a span class, with all beneath it.
    pub fn duration(&self, class: &SpanClass, cohort: &Cohort) -> Option<Level> {
        let [own, whole] = self.span(SpanKind::of(class), cohort);
        whole.or(own)
    }

    /// The lasting change that a span's time is part of. A span far above that change's level met something else.
    pub fn change_of_span(
        &self,
        (site, class, callee): (&Name, &SpanClass, Option<&str>),
        time_ns: i64,
        self_ms: f64,
    ) -> Option<&Change> {
        let own = SpanKind::of(class);
        self.changes.iter().find(|change| match (&change.target, change.ratios_at(time_ns)) {
            (Target::Span { kind, callee: only, .. }, Some([ratio, _])) => {
                !change.is_accepted
                    && (kind, &change.site) == (&own, site)
                    && only.as_deref().is_none_or(|only| Some(only) == callee)
                    && self_ms <= crate::thresholds::EVERYDAY_RATIO * ratio * change.before
            }
            _ => false,
        })
    }

    /// The spell around an instant in which a replica's work was slow.
    pub fn slow_work_around(&self, pool: &PoolId, replica: &Name, time_ns: i64) -> Option<Window> {
        self.slow_work
            .get(&(pool.clone(), replica.clone()))?
            .iter()
            .copied()
            .find(|spell| spell.contains(time_ns))
    }

    /// The same for a kind of span.
    pub fn slow_span_around(&self, site: &Name, class: &SpanClass, time_ns: i64) -> Option<Window> {
        self.slow_spans
            .get(&(site.clone(), SpanKind::of(class)))?
            .iter()
            .copied()
            .find(|spell| spell.contains(time_ns))
    }

    /// How long a verification takes in health: at a site, or where that has none of its own, at the slowest.
    pub fn verification_ms(&self, site: &Name) -> f64 {
        let slowest = || self.verifications_ms.values().copied().fold(0.0, f64::max);
        self.verifications_ms.get(site).copied().unwrap_or_else(slowest)
    }

    /// The changes of a pool's load, each with its index.
    pub fn load_changes<'a>(
        &'a self,
        pool: &'a PoolId,
    ) -> impl Iterator<Item = (usize, &'a Change)> + Clone {
        let is_of_load = move |change: &Change| matches!(&change.target, Target::Load { pool: own, .. } if own == pool);
        self.changes.iter().enumerate().filter(move |(_, change)| is_of_load(change))
    }
}

impl Change {
    /// The replicas that stopped serving with it.
    pub fn lost_replicas(&self) -> &[Name] {
        match &self.target {
            Target::Load { lost, .. } => &lost.replicas,
            _ => &[],
        }
    }

    /// The row of evidence for a change of load, at some time within it.
    pub fn moved_at(&self, time_ns: i64) -> Moved {
        let [ratio, _] = self.ratios_at(time_ns).unwrap_or([1.0; 2]);
        let now = if self.factor == Factor::Replicas {
            (self.before / ratio).round()
        } else {
            self.before * ratio
        };
        super::load::moved(self, now)
    }
}
