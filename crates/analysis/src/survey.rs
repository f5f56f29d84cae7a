//! A query's pass through a store, an hour at a time.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_store::{Store, Table};
use gpublame_telemetry::time::{Time, Window};
use serde::Serialize;

use crate::blame::{Scene, Setting};
use crate::gpu::{Fleet, Roster};
use crate::reduce::{Hour, MARGIN_NS, Outline, Shelf, Trace};
use crate::roots::{Role, Roots, RootsChosen};
use crate::work::Work;
use crate::work::baseline::{Baseline, HOURS_AFTER, HOURS_BEFORE, Profile};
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

/// A store, opened for one query. All answers come from the rows that it held at that moment.
pub struct Survey<'a> {
    pub(crate) query: &'a Query,
    pub(crate) shelf: Shelf<'a>,
    pub(crate) roster: Roster,
    pub(crate) roots: Roots,
    /// The hours that the window touches, together.
    pub(crate) outline: Outline,
    scope: Scope,
}

impl<'a> Survey<'a> {
    /// Reduces the hours that the query needs, and chooses the roots.
    pub fn open(store: &'a Store, query: &'a Query) -> Result<Survey<'a>> {
        let shelf = Shelf::new(store, query)?;
        let snapshot = &shelf.scanner.snapshot;
        let (first, last) = query.window.hours().into_inner();
        let is_near = |hour: &i64| (first - HOURS_BEFORE..=last + HOURS_AFTER).contains(hour);

        let (mut outline, mut known) = (Outline::default(), Outline::default());
        for hour in snapshot.hours(Table::Spans).filter(is_near) {
            let own = shelf.outline(hour)?;
            if query.window.hours().contains(&hour) {
                outline.add(own.clone());
            }
            known.add(own);
        }
        if Roots::choose(&known, query).may_change(&outline, query) {
            for hour in snapshot.hours(Table::Spans).filter(|hour| !is_near(hour)) {
                known.add(shelf.outline(hour)?);
            }
        }
        let roots = Roots::choose(&known, query);
        let mut roster = Roster::default();
        for hour in snapshot.hours(Table::GpuSamples).filter(is_near) {
            roster.extend(shelf.roster(hour)?);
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
        Ok(Survey { query, shelf, roster, roots, outline, scope })
    }

    /// What the query covers.
    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// A warning for each file that could not be read so far.
    pub fn damage(&self) -> Vec<String> {
        self.shelf
            .scanner
            .damage()
            .into_iter()
            .map(|damage| format!("The answer is partial: {damage}."))
            .collect()
    }

    /// The hours of a table that the window touches.
    pub(crate) fn hours(&self, table: Table) -> Vec<i64> {
        self.shelf
            .scanner
            .snapshot
            .hours(table)
            .filter(|hour| self.query.window.hours().contains(hour))
            .collect()
    }

    /// The traces of an hour that the query selects, and what each is.
    pub(crate) fn selected<'h>(&self, hour: &'h Hour) -> impl Iterator<Item = (&'h Trace, Role)> {
        let calls_model = |trace: &Trace, model: &str| {
            hour.calls[trace.calls.clone()]
                .iter()
                .any(|call| hour.site(call.site).model.as_deref() == Some(model))
        };
        let query = self.query;
        let traces = hour.traces.iter().filter(move |trace| {
            query.window.contains(trace.start_ns) && query.admits(hour.labels_of(trace))
        });
        let traces = traces.filter(move |trace| {
            query.model.as_ref().is_none_or(|model| calls_model(trace, model))
        });
        traces.map(|trace| (trace, self.roots.role(hour, trace)))
    }

    /// Visits each hour of the window, in order. What surrounds an hour does not depend on the
    /// window, so the minutes of an incident get the same blame as they do within the whole day.
    pub(crate) fn for_each_scene(&self, visit: impl FnMut(&Scene) -> Result<()>) -> Result<()> {
        self.visit(self.hours(Table::Spans), visit)
    }

    pub(crate) fn visit(
        &self,
        numbers: Vec<i64>,
        mut visit: impl FnMut(&Scene) -> Result<()>,
    ) -> Result<()> {
        let (query, roster) = (self.query, &self.roster);
        let mut hours: BTreeMap<i64, Hour> = BTreeMap::new();
        let mut fleets: BTreeMap<i64, Fleet> = BTreeMap::new();
        let mut profiles: BTreeMap<i64, Profile> = BTreeMap::new();
        for now in numbers {
            hours.retain(|&hour, _| hour >= now - 1);
            fleets.retain(|&hour, _| hour >= now - 1);
            profiles.retain(|&hour, _| hour >= now - HOURS_BEFORE);
            for number in now - HOURS_BEFORE..=now + HOURS_AFTER {
                let is_beside = (number - now).abs() <= 1;
                if !profiles.contains_key(&number) || (is_beside && !hours.contains_key(&number)) {
                    let hour = self.shelf.traces(number)?;
                    profiles.entry(number).or_insert_with(|| {
                        Profile::of(&hour, &Work::of(&[&hour], Window::ALL, roster, query), query)
                    });
                    if number >= now - 1 {
                        hours.insert(number, hour);
                    }
                }
                if is_beside && !fleets.contains_key(&number) {
                    fleets.insert(number, self.shelf.fleet(number)?);
                }
            }
            let hours: Vec<&Hour> =
                [now, now - 1, now + 1].iter().filter_map(|number| hours.get(number)).collect();
            visit(&Scene::new(Setting {
                query,
                roster,
                work: Work::of(&hours, Window::hour(now).widened(2 * MARGIN_NS), roster, query),
                hours,
                fleets: fleets.values().collect(),
                baseline: Baseline::of(profiles.values()),
                has_models: self.roots.has_models,
            }))?;
        }
        Ok(())
    }
}
