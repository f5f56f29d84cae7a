//! Gives each hour's rollups and tables, from the cache or from one pass over the hours that it lacks.

use std::collections::BTreeMap;

use bytes::Bytes;
use gpublame_attribution::context::HourContext;
use gpublame_attribution::roles::Roots;
use gpublame_store::Table;
use polars::prelude::DataFrame;

use crate::frame::from_parquet;
use crate::pipeline::Turn;
use crate::rollups::HourRollups;
use crate::tables::{Derived, HourTables};
use crate::{Result, Session};

/// No store has rows in this hour, so it gives the columns of each table.
pub(crate) const EMPTY_HOUR: i64 = i64::MIN / gpublame_telemetry::time::HOUR / 2;

/// What is wanted of an hour.
#[derive(Debug, Default, Clone, PartialEq)]
pub(crate) struct Results {
    pub rollups: bool,
    pub tables: Vec<Derived>,
}

impl Session<'_> {
    /// The hours of a table that the window touches, or else an empty one.
    pub(crate) fn some_hours(&self, table: Table) -> Vec<i64> {
        Some(self.hours(table)).filter(|hours| !hours.is_empty()).unwrap_or(vec![EMPTY_HOUR])
    }

    /// Each derived table with no rows.
    pub(crate) fn empty_tables(&self, tables: &[Derived]) -> Result<Vec<DataFrame>> {
        let mut frames = Vec::new();
        self.visit_in_order(&[EMPTY_HOUR], |context| {
            let hour = HourTables::of(context, false)?;
            for &table in tables {
                frames.push(from_parquet(hour.file(table, 1)?.into_vec(), None)?);
            }
            Ok(())
        })?;
        Ok(frames)
    }

    /// A cached result holds only if the roots that it assumed are still the hour's.
    fn if_still_valid<T>(&self, hour: i64, cached: Option<(Roots, T)>) -> Result<Option<T>> {
        let Some((assumed, result)) = cached else { return Ok(None) };
        Ok((*self.roots(hour)? == assumed).then_some(result))
    }

    /// The rollups of the window's hours.
    pub(crate) fn rollups(&self) -> Result<Vec<HourRollups>> {
        self.keep_rollups(&[], |_, _, _| Ok(()))?;
        let decoded = |hour| HourRollups::decoded(&self.rollups.known(hour).unwrap_or_default());
        self.cache.map_hours(Table::Spans, &self.some_hours(Table::Spans), decoded)
    }

    /// Hands some tables of some hours to `take` as Parquet files, in any order.
    pub(crate) fn for_each_table(
        &self,
        hours: &[i64],
        tables: &[Derived],
        take: impl Fn(i64, Derived, Bytes) -> Result<()> + Sync,
    ) -> Result<()> {
        let results = |&hour: &i64| (hour, Results { rollups: false, tables: tables.to_vec() });
        self.make(&hours.iter().map(results).collect(), |_, _| Ok(()), take)
    }

    /// Has the session keep the window's rollups. The pass that makes them hands some tables to `take` too.
    pub(crate) fn keep_rollups(
        &self,
        tables: &[Derived],
        take: impl Fn(i64, Derived, Bytes) -> Result<()> + Sync,
    ) -> Result<()> {
        let hours = self.some_hours(Table::Spans);
        let results = |&hour: &i64| {
            (hour, Results { rollups: self.rollups.known(hour).is_none(), tables: tables.to_vec() })
        };
        let keep = |hour, rollups| self.rollups.get(hour, || Ok(rollups)).map(drop);
        self.make(&hours.iter().map(results).collect(), keep, take)
    }

    /// Makes what the cache lacks of some hours' results, and hands them all over. It keeps none.
    pub(crate) fn make(
        &self,
        wanted: &BTreeMap<i64, Results>,
        take_rollups: impl Fn(i64, Bytes) -> Result<()> + Sync,
        take: impl Fn(i64, Derived, Bytes) -> Result<()> + Sync,
    ) -> Result<()> {
        let key =
            |hour, kind| if hour == EMPTY_HOUR { Ok(None) } else { self.blame_key(hour, kind) };
        // Every hour needs the history, which is made on all cores.
        self.remembered()?;
        let lacks = |hour: i64| {
            let mut tables = Vec::new();
            for &table in &wanted[&hour].tables {
                match self.if_still_valid(
                    hour,
                    key(hour, table.name())?.and_then(|key| self.cache.cached_table(&key)),
                )? {
                    Some(file) => take(hour, table, file)?,
                    None => tables.push(table),
                }
            }
            let own = if wanted[&hour].rollups { key(hour, "rollups")? } else { None };
            let rollups = match self
                .if_still_valid(hour, own.and_then(|key| self.cache.cached_encoded(&key)))?
            {
                Some(rollups) => take_rollups(hour, rollups).map(|()| false)?,
                None => wanted[&hour].rollups,
            };
            Ok((rollups || !tables.is_empty()).then_some((hour, Results { rollups, tables })))
        };
        let hours = Vec::from_iter(wanted.keys().copied());
        let lacking = self.cache.map_hours(Table::Spans, &hours, lacks)?;
        let lacking = BTreeMap::from_iter(lacking.into_iter().flatten());
        let hours = Vec::from_iter(lacking.keys().copied());
        let work = |context: &HourContext, turn: &Turn| {
            let (hour, threads) = (context.number, self.cache.threads_for(&hours[turn.step..]));
            let Results { rollups, tables } = &lacking[&hour];
            let made = HourTables::of(context, *rollups || tables.contains(&Derived::Breaches))?;
            if *rollups {
                let rollups = HourRollups::of(&made)?.encoded()?;
                key(hour, "rollups")?
                    .inspect(|key| self.cache.put_encoded(key, context.roots, &rollups));
                take_rollups(hour, rollups)?;
            }
            let file = |&table: &Derived| Ok((table, made.file(table, threads)?));
            Ok((hour, tables.iter().map(file).collect::<Result<Vec<_>>>()?))
        };
        self.visit(&hours, work, |(hour, files)| {
            let roots = self.roots(hour)?;
            files.into_iter().try_for_each(|(table, file)| {
                let file = Bytes::from(file.into_vec());
                key(hour, table.name())?.inspect(|key| self.cache.put_table(key, &*roots, &file));
                take(hour, table, file)
            })
        })
    }
}
