//! Computes hours ahead of a query, alone or as one of many machines.
//!
//! The machines need no word with one another. What one needs of another's hours it reads from the
//! store, or computes itself if it is not there yet, with the same result.

use std::collections::BTreeMap;
use std::str::FromStr;

use gpublame_store::Table;
use gpublame_telemetry::time::{MINUTE, Window};

use crate::hourly::Results;
use crate::tables::Derived;
use crate::{Result, Session};

/// One of some equal shares of the work on a window: `I/N`, with `I` from 0.
#[derive(Debug, Clone, Copy)]
pub struct Shard {
    index: u32,
    count: u32,
}

/// How many hours a shard had.
#[derive(Debug, Clone, Copy)]
pub struct Reduced {
    /// Those that it had to itself.
    pub whole: usize,
    /// Those that it shared with other shards.
    pub in_part: usize,
}

/// The jobs of an hour, which need nothing of one another.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Job {
    /// Its profile, and what tells whether it holds a trace, or a span twice.
    Indexes,
    Blame,
    Calls,
    Stages,
}

impl Job {
    const ALL: [Job; 4] = [Job::Indexes, Job::Blame, Job::Calls, Job::Stages];

    fn of(table: Derived) -> Job {
        match table {
            Derived::Breaches | Derived::Slowdowns | Derived::GpuEvidence => Job::Blame,
            Derived::Calls | Derived::Moments => Job::Calls,
            Derived::Verifications | Derived::StageTimes => Job::Stages,
        }
    }
}

impl Shard {
    /// All the work.
    pub const WHOLE: Shard = Shard { index: 0, count: 1 };

    /// Its jobs in some hours of given sizes. They follow one another, since neighbours share most of their work.
    ///
    /// Each job must read its hour, so only an hour that is larger than a share is divided.
    fn jobs(self, hours: &[(i64, u64)]) -> BTreeMap<i64, Vec<Job>> {
        let share =
            hours.iter().map(|(_, bytes)| *bytes as f64).sum::<f64>() / f64::from(self.count);
        let (mut own, mut before) = (BTreeMap::<_, Vec<_>>::new(), 0.0);
        for &(hour, bytes) in hours {
            let bytes = bytes as f64;
            for (at, job) in Job::ALL.into_iter().enumerate() {
                let middle =
                    if bytes > share { (at as f64 + 0.5) / Job::ALL.len() as f64 } else { 0.5 };
                let shard = ((before + middle * bytes) / share) as u32;
                if shard.min(self.count - 1) == self.index {
                    own.entry(hour).or_default().push(job);
                }
            }
            before += bytes;
        }
        own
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
        Ok(Shard { index, count })
    }
}

/// The hours that have a job.
fn with(job: Job, jobs: &BTreeMap<i64, Vec<Job>>) -> Vec<i64> {
    jobs.iter().filter(|(_, own)| own.contains(&job)).map(|(&hour, _)| hour).collect()
}

impl Session<'_> {
    fn jobs(&self, shard: Shard, table: Table) -> BTreeMap<i64, Vec<Job>> {
        let sized = |hour| (hour, self.snapshot().bytes(table, Window::hour(hour)));
        shard.jobs(&Vec::from_iter(self.hours(table).into_iter().map(sized)))
    }

    /// Computes and caches a share of the window's hours.
    pub fn reduce(&mut self, shard: Shard) -> Result<Reduced> {
        let (jobs, cache) = (self.jobs(shard, Table::Spans), &self.cache);
        // What the neighbours need comes first, so that they find it there.
        cache.map_hours(Table::Spans, &with(Job::Indexes, &jobs), |hour| {
            cache.keep_profile(hour)?;
            cache.may_hold(hour, None).and(cache.may_repeat(hour, true))
        })?;
        let results = |(&hour, own): (&i64, &Vec<Job>)| {
            let tables = Derived::ALL.into_iter().filter(|&table| own.contains(&Job::of(table)));
            let results = Results { rollups: own.contains(&Job::Blame), tables: tables.collect() };
            (cache.is_whole(hour) && !results.tables.is_empty()).then_some((hour, results))
        };
        let wanted = BTreeMap::from_iter(jobs.iter().filter_map(results));
        if !wanted.is_empty() {
            self.make(&wanted, |_, _| Ok(()), |_, _, _| Ok(()))?;
        }
        let mut sampled = with(Job::Indexes, &self.jobs(shard, Table::GpuSamples));
        sampled.retain(|&hour| cache.is_whole(hour));
        cache.map_hours(Table::GpuSamples, &sampled, |hour| {
            self.gpu_rollups(hour, MINUTE).map(drop)
        })?;
        let whole = jobs.values().filter(|own| **own == Job::ALL).count();
        let reduced = Reduced { whole, in_part: jobs.len() - whole };
        self.cache.write_error.take().map_or(Ok(reduced), |error| Err(error.into()))
    }

    /// The glob of the Parquet files that [`Session::reduce`] writes for a table of [`crate::SQL_TABLES`].
    pub fn table_files(&self, table: &str) -> std::path::PathBuf {
        self.cache.store.cached_tables(&self.cache.blame_variant(table))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each shard, its hours with the number of its jobs in each.
    fn shares(sizes: &[u64], count: u32) -> Vec<Vec<(i64, usize)>> {
        let hours = Vec::from_iter((0..).zip(sizes.iter().copied()));
        let share = |index| Shard { index, count }.jobs(&hours).into_iter();
        (0..count)
            .map(|index| share(index).map(|(hour, own)| (hour, own.len())).collect())
            .collect()
    }

    #[test]
    fn shares_follow_the_sizes_of_the_hours_and_not_their_number() {
        assert_eq!(shares(&[1, 1, 1, 3], 2), [vec![(0, 4), (1, 4), (2, 4)], vec![(3, 4)]]);
    }

    #[test]
    fn an_hour_that_is_larger_than_a_share_is_divided() {
        let expected = [vec![(0, 4), (1, 1)], vec![(1, 2)], vec![(1, 1), (2, 4)]];
        assert_eq!(shares(&[1, 7, 1], 3), expected);
    }

    #[test]
    fn every_job_falls_to_one_shard() {
        for sizes in [&[0, 0][..], &[5], &[3, 0, 900, 1, 40, 0], &[7; 24]] {
            for count in 1..30 {
                let mut jobs = vec![0; sizes.len()];
                for (hour, own) in shares(sizes, count).concat() {
                    jobs[hour as usize] += own;
                }
                assert_eq!(jobs, vec![Job::ALL.len(); sizes.len()], "{sizes:?} among {count}");
            }
        }
    }
}
