//! Sets each model's newest version beside the one that it replaces, call for call.
//!
//! Only calls with the same kind of card, size of batch and value of `--by` are compared, and where the
//! two versions served at the same time, only that time. Calls that a fault slowed are left out.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use gpublame_store::Table;
use gpublame_telemetry::text::{count, percent};
use gpublame_telemetry::time::MINUTE;
use polars::prelude::*;
use serde::Deserialize;

use crate::frame::{from_parquet, records};
use crate::tables::Derived;
use crate::{Reason, Result, Session};

/// Each version needs so many comparable calls for an interval that can be trusted.
const LEAST_CALLS: f64 = 30.0;
/// The interval is this many standard errors to each side, which holds 95%.
const ERRORS: f64 = 2.0;
/// A version that has had no call for this many of its usual gaps was not serving.
const GAPS: f64 = 20.0;
/// Calls are summed over stretches of this length.
const STRETCH_NS: i64 = 5 * MINUTE;
const KEYS: [&str; 7] = ["site", "model", "release", "card", "batch", "group", "slowed_by"];
/// No release brings these about.
const FROM_OUTSIDE: [Reason; 6] = [
    Reason::Heat,
    Reason::PowerLimit,
    Reason::PowerBrake,
    Reason::ClocksSet,
    Reason::OtherProcess,
    Reason::Xid,
];

/// A model's newest version, beside the one that it replaces.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Canary {
    pub site: Option<String>,
    pub model: String,
    pub release: String,
    pub replaces: String,
    /// The comparable calls of each of the two.
    pub calls: [usize; 2],
    /// The share by which its mean work is longer: the interval's lower end, the estimate, and the upper end.
    /// None with too few calls.
    pub slowdown: Option<[f64; 3]>,
}

impl Canary {
    /// What was found.
    pub fn sentence(&self) -> String {
        let Canary { model, release, replaces, .. } = self;
        let at = self.site.as_ref().map(|site| format!(" at {site}")).unwrap_or_default();
        let [new, old] = self.calls.map(count);
        let Some([least, share, most]) = self.slowdown else {
            return format!(
                "{model} {release}{at} has {new} calls to compare with {old} of {replaces}, on the same cards and inputs, and each needs {LEAST_CALLS}."
            );
        };
        format!(
            "{model} {release}{at} takes {} {} than {replaces} (95% interval {:+.1}% to {:+.1}%, from {new} and {old} calls).",
            percent(share.abs()),
            if share < 0.0 { "less" } else { "longer" },
            100.0 * least,
            100.0 * most
        )
    }
}

/// The like calls of one stretch.
#[derive(Deserialize)]
struct Calls {
    site: Option<String>,
    model: String,
    release: String,
    card: Option<String>,
    batch: i64,
    group: Option<String>,
    slowed_by: Option<Reason>,
    first_ns: i64,
    last_ns: i64,
    count: f64,
    sum_ms: f64,
    squares: f64,
}

fn summed(calls: DataFrame) -> Result<Vec<Calls>> {
    let start = || col("start").cast(DataType::Int64);
    let keys = KEYS.map(col).into_iter().chain([start().floor_div(lit(STRETCH_NS))]);
    let calls = calls.lazy().filter(col("release").is_not_null().and(col("error").not()));
    records(calls.group_by(Vec::from_iter(keys)).agg([
        start().min().alias("first_ns"),
        start().max().alias("last_ns"),
        len().alias("count"),
        col("work_ms").sum().alias("sum_ms"),
        (col("work_ms") * col("work_ms")).sum().alias("squares"),
    ]))
}

/// One version's calls in the window.
struct Version<'a> {
    name: &'a str,
    calls: Vec<&'a Calls>,
    first_ns: i64,
    last_ns: i64,
    count: f64,
}

impl<'a> Version<'a> {
    fn of(name: &'a str, calls: Vec<&'a Calls>) -> Self {
        Version {
            name,
            first_ns: calls.iter().map(|own| own.first_ns).min().unwrap_or(0),
            last_ns: calls.iter().map(|own| own.last_ns).max().unwrap_or(0),
            count: calls.iter().map(|own| own.count).sum(),
            calls,
        }
    }

    /// How long it may have served without a call.
    fn patience_ns(&self) -> i64 {
        ((GAPS * (self.last_ns - self.first_ns) as f64 / self.count) as i64).max(STRETCH_NS)
    }

    /// The numbers in its name, by which versions that were there from the window's start are ordered.
    fn numbers(&self) -> Vec<u64> {
        self.name
            .split(|c: char| !c.is_ascii_digit())
            .filter_map(|part| part.parse().ok())
            .collect()
    }
}

#[derive(Default, Clone, Copy)]
struct Sums {
    count: f64,
    sum_ms: f64,
    squares: f64,
}

impl Sums {
    fn mean(self) -> f64 {
        self.sum_ms / self.count
    }

    fn variance_of_mean(self) -> f64 {
        (self.squares - self.sum_ms * self.mean()).max(0.0) / (self.count - 1.0) / self.count
    }
}

/// The comparable calls of a new and an old version within some time, and the slowdown with its interval.
fn compare(versions: [&Version; 2], since: i64, until: i64) -> ([f64; 2], Option<[f64; 3]>) {
    let mut strata = BTreeMap::<_, [Sums; 2]>::new();
    for (side, version) in versions.into_iter().enumerate() {
        // The new version answers for whatever it may have caused, such as full memory.
        let is_fair =
            |reason| reason == Reason::Release || (side == 0 && !FROM_OUTSIDE.contains(&reason));
        let within =
            version.calls.iter().filter(|own| own.last_ns >= since && own.first_ns <= until);
        for own in within.filter(|own| own.slowed_by.is_none_or(is_fair)) {
            let sums = &mut strata.entry((&own.card, own.batch, &own.group)).or_default()[side];
            sums.count += own.count;
            sums.sum_ms += own.sum_ms;
            sums.squares += own.squares;
        }
    }
    strata.retain(|_, both| both.iter().all(|side| side.count >= 2.0));
    let counts = [0, 1].map(|side| strata.values().map(|both| both[side].count).sum::<f64>());
    // Each side's time for the new version's mix of calls, and that time's variance.
    let [new, old] = [0, 1].map(|side| {
        strata.values().fold((0.0, 0.0), |(time, variance), both| {
            let weight = both[0].count;
            (
                time + weight * both[side].mean(),
                variance + weight * weight * both[side].variance_of_mean(),
            )
        })
    });
    let error = (new.1 / (new.0 * new.0) + old.1 / (old.0 * old.0)).sqrt();
    let interval =
        [-ERRORS, 0.0, ERRORS].map(|errors| new.0 / old.0 * (errors * error).exp() - 1.0);
    let is_known = counts.iter().all(|&count| count >= LEAST_CALLS) && error.is_finite();
    (counts, is_known.then_some(interval))
}

/// The newest version that still serves and the one before it, if there was one.
fn newest_two<'v, 'a>(versions: &'v mut [Version<'a>]) -> Option<[&'v Version<'a>; 2]> {
    let start_ns = versions.iter().map(|own| own.first_ns).min()?;
    let end_ns = versions.iter().map(|own| own.last_ns).max()?;
    versions.sort_by_cached_key(|own| {
        ((own.first_ns - start_ns > own.patience_ns()).then_some(own.first_ns), own.numbers())
    });
    let new = versions.iter().rposition(|own| end_ns - own.last_ns <= own.patience_ns())?;
    // It replaces a version that served until it came, and of several the one with most calls.
    let rank = |old: &Version| {
        (old.last_ns + old.patience_ns() >= versions[new].first_ns, old.count as u64)
    };
    let old = (0..new).max_by_key(|&at| rank(&versions[at]))?;
    Some([&versions[new], &versions[old]])
}

impl Session<'_> {
    /// The models that have had more than one version in the window, unless the config accepts the newest.
    pub fn canaries(&self) -> Result<Vec<Canary>> {
        let columns = [&KEYS[..], &["start", "error", "work_ms"]].concat();
        let all = Mutex::new(Vec::new());
        self.for_each_table(&self.hours(Table::Spans), &[Derived::Calls], |_, _, file| {
            let own = summed(from_parquet(file, Some(&columns))?)?;
            all.lock().unwrap_or_else(PoisonError::into_inner).extend(own);
            Ok(())
        })?;
        let all: Vec<Calls> = all.into_inner().unwrap_or_else(PoisonError::into_inner);
        let mut pools = BTreeMap::<_, BTreeMap<&str, Vec<&Calls>>>::new();
        for calls in &all {
            let pool = pools.entry((&calls.model, &calls.site)).or_default();
            pool.entry(&calls.release).or_default().push(calls);
        }
        let mut canaries = Vec::new();
        for ((model, site), releases) in pools {
            let mut versions =
                Vec::from_iter(releases.into_iter().map(|(name, calls)| Version::of(name, calls)));
            let Some([new, old]) = newest_two(&mut versions) else { continue };
            if self.query.accepted.iter().any(|it| it.name == *model && new.first_ns < it.before_ns)
            {
                continue;
            }
            let (calls, slowdown) = match compare([new, old], new.first_ns, old.last_ns) {
                (_, None) => compare([new, old], i64::MIN, i64::MAX),
                side_by_side => side_by_side,
            };
            canaries.push(Canary {
                site: site.clone(),
                model: model.clone(),
                release: new.name.into(),
                replaces: old.name.into(),
                calls: calls.map(|count| count as usize),
                slowdown,
            });
        }
        Ok(canaries)
    }
}
