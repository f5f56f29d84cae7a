//! Gives each hour's rollups and tables, from the cache or from one pass over the hours that it lacks.

use crate::frame::from_parquet;
use std::sync::Arc;

use bytes::Bytes;
use gpublame_attribution::roles::Roots;
use gpublame_store::Table;
use polars::prelude::DataFrame;

use crate::rollups::HourRollups;
use crate::tables::{Derived, HourTables};
use crate::{Result, Session};

/// No store has rows in this hour, so it gives the columns of each table.
pub(crate) const EMPTY_HOUR: i64 = i64::MIN / gpublame_telemetry::time::HOUR / 2;

impl Session<'_> {
    /// The hours of a table that the window touches, or else an empty one.
    pub(crate) fn some_hours(&self, table: Table) -> Vec<i64> {
        Some(self.hours(table)).filter(|hours| !hours.is_empty()).unwrap_or(vec![EMPTY_HOUR])
    }

    /// Each derived table with no rows.
    pub(crate) fn empty_tables(&self, tables: &[Derived]) -> Result<Vec<DataFrame>> {
        let mut frames = Vec::new();
        self.visit_in_order(&[EMPTY_HOUR], |context| {
            let hour = HourTables::of(context)?;
            for &table in tables {
                frames.push(from_parquet(hour.file(table)?, None)?);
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

    fn cached_rollups(&self, hour: i64) -> Result<Option<Arc<HourRollups>>> {
        match self.rollups.known(hour) {
            None => self
                .if_still_valid(
                    hour,
                    self.blame_key(hour, "rollups")?.and_then(|key| self.cache.cached(&key)),
                )?
                .map(|rollups| self.rollups.get(hour, || Ok(rollups)))
                .transpose(),
            known => Ok(known),
        }
    }

    pub(crate) fn rollups(&self) -> Result<Vec<Arc<HourRollups>>> {
        let hours = self.some_hours(Table::Spans);
        self.for_each_table(&hours, &[], |_, _, _| Ok(()))?;
        Ok(hours.iter().filter_map(|&hour| self.rollups.known(hour)).collect())
    }

    /// Hands some tables of some hours to `take` as Parquet files, in any order. The hours' rollups are made on the way.
    pub(crate) fn for_each_table(
        &self,
        hours: &[i64],
        tables: &[Derived],
        take: impl Fn(i64, Derived, Bytes) -> Result<()> + Sync,
    ) -> Result<()> {
        let key =
            |hour, kind| if hour == EMPTY_HOUR { Ok(None) } else { self.blame_key(hour, kind) };
        // Every hour needs the history, which is made on all cores.
        self.remembered()?;
        let lacks = |hour: i64| {
            let mut lacking = Vec::new();
            for &table in tables {
                match self.if_still_valid(
                    hour,
                    key(hour, table.name())?.and_then(|key| self.cache.cached_table(&key)),
                )? {
                    Some(file) => take(hour, table, file)?,
                    None => lacking.push(table),
                }
            }
            Ok((self.cached_rollups(hour)?.is_none() || !lacking.is_empty())
                .then_some((hour, lacking)))
        };
        let lacking = self.cache.map_hours(Table::Spans, hours, lacks)?;
        let lacking = std::collections::BTreeMap::from_iter(lacking.into_iter().flatten());
        self.visit(&Vec::from_iter(lacking.keys().copied()), |context, _| {
            let hour = context.number;
            let tables = HourTables::of(context)?;
            self.rollups.get(hour, || {
                let rollups = HourRollups::of(&tables)?;
                key(hour, "rollups")?
                    .inspect(|key| self.cache.put(key, &(context.roots, &rollups)));
                Ok(rollups)
            })?;
            lacking[&hour].iter().try_for_each(|&table| {
                let file = Bytes::from(tables.file(table)?);
                key(hour, table.name())?
                    .inspect(|key| self.cache.put_table(key, context.roots, &file));
                take(hour, table, file)
            })
        })
    }
}
