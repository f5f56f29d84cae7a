//! Computes hours ahead of a query, alone or as one of many machines.
//!
//! The machines need no word with one another. What one needs of another's hours it reads from the
//! store, or computes itself if it is not there yet, with the same result.

use std::str::FromStr;

use gpublame_store::Table;
use gpublame_telemetry::time::MINUTE;

use crate::tables::Derived;
use crate::{Result, Session};

/// One of some equal shares of a window's hours: `I/N`, with `I` from 0.
#[derive(Debug, Clone, Copy)]
pub struct Shard {
    index: usize,
    count: usize,
}

impl Shard {
    /// All the hours.
    pub const WHOLE: Shard = Shard { index: 0, count: 1 };

    /// Hours that follow one another, since neighbours share most of their work.
    fn of(self, hours: &[i64]) -> &[i64] {
        &hours[hours.len() * self.index / self.count..hours.len() * (self.index + 1) / self.count]
    }
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Shard, Self::Err> {
        let numbers = text.split_once('/').and_then(|(index, count)| {
            index.trim().parse::<u32>().ok().zip(count.trim().parse::<u32>().ok())
        });
        let (index, count) = numbers
            .filter(|(index, count)| index < count)
            .ok_or("--shard is I/N, with I from 0 and below N, such as 0/4")?;
        Ok(Shard { index: index as usize, count: count as usize })
    }
}

impl Session<'_> {
    /// Computes and caches a share of the window's hours, and gives their number.
    pub fn reduce(&mut self, shard: Shard) -> Result<usize> {
        let all = self.hours(Table::Spans);
        let own = shard.of(&all);
        // What the neighbours need comes first, so that they find it there.
        self.cache.map_hours(Table::Spans, own, |hour| {
            self.cache.keep_profile(hour)?;
            self.cache.may_hold(hour, None).and(self.cache.may_repeat(hour, true))
        })?;
        let whole = |hours: &[i64]| {
            Vec::from_iter(hours.iter().copied().filter(|&hour| self.cache.is_whole(hour)))
        };
        self.for_each_table(&whole(own), &Derived::ALL, |_, _, _| Ok(()))?;
        let sampled = whole(shard.of(&self.hours(Table::GpuSamples)));
        self.cache.map_hours(Table::GpuSamples, &sampled, |hour| {
            self.gpu_rollups(hour, MINUTE).map(drop)
        })?;
        self.cache.write_error.take().map_or(Ok(own.len()), |error| Err(error.into()))
    }

    /// The glob of the Parquet files that [`Session::reduce`] writes for a table of [`crate::SQL_TABLES`].
    pub fn table_files(&self, table: &str) -> std::path::PathBuf {
        self.cache.store.cached_tables(&self.cache.blame_variant(table))
    }
}
