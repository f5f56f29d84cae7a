//! A store, opened for one query, and what the query comes to cover.

use std::collections::BTreeSet;
use std::sync::OnceLock;

use gpublame_store::{Store, Table};
use gpublame_telemetry::time::{Time, Window};
use rayon::prelude::*;
use serde::Serialize;

use crate::gpu::Roster;
use crate::reduce::{Outline, Shelf};
use crate::roots::{Roots, RootsChosen};
use crate::work::baseline::{HOURS_AFTER, HOURS_BEFORE};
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
    pub roots: Roots,
    /// The hours that the window touches, together.
    pub outline: Outline,
    pub scope: Scope,
}

/// A store, opened for one query. All answers come from the rows that it held at that moment.
pub struct Survey<'a> {
    pub(crate) query: &'a Query,
    pub(crate) shelf: Shelf<'a>,
    /// The GPUs in and around the window.
    pub(crate) roster: Roster,
    pub(crate) overview: OnceLock<Overview>,
}

impl<'a> Survey<'a> {
    /// Lists the store's files and its GPUs.
    pub fn open(store: &'a Store, query: &'a Query) -> Result<Survey<'a>> {
        Survey::on(Shelf::new(store, query)?, query)
    }

    pub(crate) fn on(shelf: Shelf<'a>, query: &'a Query) -> Result<Survey<'a>> {
        let near = Shelf::roster_hours(
            query.window.hours().start() - HOURS_BEFORE,
            query.window.hours().end() + HOURS_AFTER,
        );
        let hours: Vec<i64> =
            shelf.snapshot.hours(Table::GpuSamples).filter(|hour| near.contains(hour)).collect();
        let mut roster = Roster::default();
        for own in hours.par_iter().map(|&hour| shelf.roster(hour)).collect::<Result<Vec<_>>>()? {
            roster.extend(&own);
        }
        Ok(Survey { query, shelf, roster, overview: OnceLock::new() })
    }

    /// Chooses the roots, for which it reduces the hours in and around the window.
    pub(crate) fn overview(&self) -> Result<&Overview> {
        if let Some(overview) = self.overview.get() {
            return Ok(overview);
        }
        let (query, snapshot) = (self.query, &self.shelf.snapshot);
        let near =
            query.window.hours().start() - HOURS_BEFORE..=query.window.hours().end() + HOURS_AFTER;
        let (near, far): (Vec<i64>, Vec<i64>) =
            snapshot.hours(Table::Spans).partition(|hour| near.contains(hour));
        let mut known = self.outline_of(&near)?;
        let outline = self.outline_of(&self.hours(Table::Spans))?;
        if Roots::choose(&known, query).may_change(&outline, query) {
            known.add(&self.outline_of(&far)?);
        }
        let roots = Roots::choose(&known, query);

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
        Ok(self.overview.get_or_init(|| Overview { roots, outline, scope }))
    }

    pub(crate) fn outline_of(&self, hours: &[i64]) -> Result<Outline> {
        let mut all = Outline::default();
        for wave in self.waves(hours) {
            for own in
                wave.par_iter().map(|&hour| self.shelf.outline(hour)).collect::<Result<Vec<_>>>()?
            {
                all.add(&own);
            }
        }
        Ok(all)
    }

    /// What the query covers.
    pub fn scope(&self) -> Result<&Scope> {
        Ok(&self.overview()?.scope)
    }

    /// A warning for each file that could not be read so far.
    pub fn damage(&self) -> Vec<String> {
        let around = self.query.window.widened(crate::reduce::MARGIN_NS);
        self.shelf
            .snapshot
            .damage(around)
            .into_iter()
            .map(|damage| format!("The answer is partial: {damage}."))
            .collect()
    }

    /// The hours of a table that the window touches.
    pub(crate) fn hours(&self, table: Table) -> Vec<i64> {
        self.shelf
            .snapshot
            .hours(table)
            .filter(|hour| self.query.window.hours().contains(hour))
            .collect()
    }
}
