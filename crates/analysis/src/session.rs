//! A store, opened for one query, and what the query comes to cover.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use gpublame_attribution::history::{HOURS_AFTER, HOURS_BEFORE, Profile};
use gpublame_attribution::roles::{Roots, RootsChosen};
use gpublame_attribution::traces::{HourSummary, MARGIN_NS};
use gpublame_store::{Snapshot, Store, Table};
use gpublame_telemetry::text::count;
use gpublame_telemetry::time::{Time, Window};
use gpublame_trace::GpuInventory;
use serde::Serialize;

use crate::cache::{Cache, Memo, Once};
use crate::extract::{MAX_MODELS, OTHER_MODELS, is_too_large};
use crate::history::Remembered;
use crate::{Query, Result};

/// What a query came to cover.
#[derive(Debug, Clone, Serialize)]
pub struct Scope {
    /// The window's start: the query's, or else the first row's. None for an empty store.
    pub since: Option<Time>,
    /// The window's end, which is not in it.
    pub until: Option<Time>,
    /// The start of the store's oldest span, or failing any, its oldest GPU sample.
    pub data_from: Option<Time>,
    /// The same for its newest.
    pub data_through: Option<Time>,
    /// The names of the roots that count as verifications.
    pub roots: Vec<String>,
    /// How they were chosen.
    pub roots_chosen: RootsChosen,
}

/// What is known once every hour has been looked at.
pub(crate) struct Overview {
    /// The roots that count in some hour of the window.
    pub roots: Roots,
    /// The hours that the window touches, together.
    pub summary: HourSummary,
    pub scope: Scope,
}

impl Overview {
    /// How many of a summary's traces have the root of a verification.
    pub fn verifications_in(&self, summary: &HourSummary) -> usize {
        let own = summary.roots.iter().filter(|(root, _)| self.roots.operations.contains(root));
        own.map(|(_, counts)| counts.traces + counts.rootless).sum()
    }

    pub fn too_many_models(&self) -> Option<String> {
        (self.summary.model_names > MAX_MODELS).then(|| {
            format!(
                "One hour has {} model names, so all but the {MAX_MODELS} with most calls count as `{OTHER_MODELS}`. The attribute that names models probably holds a request's id; name another under [attributes] in the config.",
                count(self.summary.model_names)
            )
        })
    }
}

/// A store, opened for one query. All answers come from the rows that it held at that moment.
pub struct Session<'a> {
    pub(crate) query: &'a Query,
    pub(crate) cache: Cache<'a>,
    /// The GPUs in and around the window.
    pub(crate) inventory: GpuInventory,
    /// When it was opened, which is the present for all its answers.
    pub(crate) opened: Time,
    /// Each hour's rollups are kept encoded, which takes less room.
    pub(crate) rollups: Memo<Bytes>,
    pub(crate) remembered: Once<Remembered>,
    /// Each hour's times by the query's groups, and the checksum of its reference.
    pub(crate) groups: Memo<Profile>,
    pub(crate) reference_checksums: Memo<u128>,
    /// The key `i64::MIN` holds the roots chosen from the whole store.
    roots: Memo<Roots>,
    overview: OnceLock<Overview>,
}

impl<'a> Session<'a> {
    /// Lists the store's files and its GPUs.
    pub fn open(store: &'a Store, query: &'a Query) -> Result<Session<'a>> {
        Session::on(Cache::new(store, store.snapshot()?.into(), query))
    }

    /// Opens the same rows for another query. It takes over the history, if that serves it too.
    pub fn with_query<'b>(&'b self, query: &'b Query) -> Result<Session<'b>> {
        let session =
            Session::on(Cache::new(self.cache.store, self.cache.snapshot.clone(), query))?;
        let known = self.remembered.known().filter(|own| own.serves(&session.cache));
        Ok(Session { remembered: Once::of(known), ..session })
    }

    /// The rows that it answers from.
    pub fn snapshot(&self) -> &Snapshot {
        &self.cache.snapshot
    }

    pub(crate) fn on(cache: Cache<'a>) -> Result<Session<'a>> {
        let query = cache.query;
        let near = Cache::inventory_hours(
            query.window.hours().start() - HOURS_BEFORE,
            query.window.hours().end() + HOURS_AFTER,
        );
        let hours: Vec<i64> =
            cache.snapshot.hours(Table::GpuSamples).filter(|hour| near.contains(hour)).collect();
        let mut inventory = GpuInventory::default();
        for own in cache.map_hours(Table::GpuSamples, &hours, |hour| cache.gpus(hour))? {
            inventory.extend(&own.inventory);
        }
        Ok(Session {
            query,
            cache,
            inventory,
            opened: Time::now(),
            rollups: Memo::default(),
            remembered: Once::default(),
            groups: Memo::default(),
            reference_checksums: Memo::default(),
            roots: Memo::default(),
            overview: OnceLock::new(),
        })
    }

    /// An hour's roots are chosen from the hours around it, and where that may leave out a root in
    /// trouble, from all hours. So the window has no say in what is a verification.
    pub(crate) fn roots(&self, hour: i64) -> Result<Arc<Roots>> {
        self.roots.get(hour, || {
            let own = self.cache.summary(hour)?;
            let mut roots = self.choose_roots(|other| {
                (hour - HOURS_BEFORE..=hour + HOURS_AFTER).contains(&other)
            })?;
            if roots.may_change(&own, self.query) {
                roots = Roots::clone(&*self.roots.get(i64::MIN, || self.choose_roots(|_| true))?);
            }
            Ok(roots.within(&own))
        })
    }

    fn choose_roots(&self, from: impl Fn(i64) -> bool) -> Result<Roots> {
        let hours =
            Vec::from_iter(self.cache.snapshot.hours(Table::Spans).filter(|&hour| from(hour)));
        Ok(Roots::choose(&self.summary_of(&hours)?, self.query))
    }

    /// Looks at the hours in and around the window.
    pub(crate) fn overview(&self) -> Result<&Overview> {
        if let Some(overview) = self.overview.get() {
            return Ok(overview);
        }
        let (query, snapshot) = (self.query, &self.cache.snapshot);
        let hours = self.hours(Table::Spans);
        let summary = self.summary_of(&hours)?;
        let mut roots = Roots::choose(&HourSummary::default(), query);
        for own in hours.iter().map(|&hour| self.roots(hour)) {
            let own = Roots::clone(&*own?);
            roots.operations.extend(own.operations);
            roots.has_models |= own.has_models;
            roots.chosen =
                if own.chosen == RootsChosen::EveryRoot { roots.chosen } else { own.chosen };
        }

        let data = snapshot.range(Table::Spans).or_else(|| snapshot.range(Table::GpuSamples));
        let Window { since, until } = query.window;
        let scope = Scope {
            since: (since > i64::MIN)
                .then_some(since)
                .or(data.map(|data| data.since.min(until)))
                .map(Time),
            until: (until < i64::MAX)
                .then_some(until)
                .or(data.map(|data| data.until.max(since)))
                .map(Time),
            data_from: data.map(|data| Time(data.since)),
            data_through: data.map(|data| Time(data.until - 1)),
            roots: roots
                .operations
                .iter()
                .map(|root| root.name.to_string())
                .collect::<BTreeSet<_>>()
                .into_iter()
                .collect(),
            roots_chosen: roots.chosen,
        };
        Ok(self.overview.get_or_init(|| Overview { roots, summary, scope }))
    }

    fn summary_of(&self, hours: &[i64]) -> Result<HourSummary> {
        let unread = Vec::from_iter(hours.iter().copied().filter(|&hour| !self.cache.knows(hour)));
        self.cache.map_hours(Table::Spans, &unread, |hour| self.cache.summary(hour))?;
        let mut all = HourSummary::default();
        for &hour in hours {
            all.add(&*self.cache.summary(hour)?);
        }
        Ok(all)
    }

    /// Whether some hour of the window needs more memory than the query is meant to take.
    pub fn is_short_of_memory(&self) -> bool {
        self.hours(Table::Spans)
            .into_iter()
            .any(|hour| is_too_large(self.snapshot(), hour, self.query))
    }

    /// What the query covers.
    pub fn scope(&self) -> Result<&Scope> {
        Ok(&self.overview()?.scope)
    }

    /// A warning for each file that could not be read so far.
    pub fn damage(&self) -> Vec<String> {
        let around = self.query.window.widened(MARGIN_NS);
        let history = self.remembered.known().into_iter().flat_map(|own| own.damage.clone());
        self.cache
            .snapshot
            .damage(around)
            .into_iter()
            .map(|damage| format!("The answer is partial: {damage}."))
            .chain(history.map(|cause| format!("The history is partial: {cause}.")))
            .collect()
    }

    /// The hours of a table that the window touches.
    pub(crate) fn hours(&self, table: Table) -> Vec<i64> {
        self.cache
            .snapshot
            .hours(table)
            .filter(|hour| self.query.window.hours().contains(hour))
            .collect()
    }
}
