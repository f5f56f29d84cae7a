//! Merges an hour's small files, and applies retention.
//!
//! A merged file names those that it replaces, and they are deleted only once it is durable. So a
//! kill at any point loses nothing, and two compactions at once could only repeat rows. They take
//! turns all the same, so that none can bring back what a purge has removed.

use std::time::Duration;

use bytes::Bytes;
use gpublame_telemetry::Batch;
use gpublame_telemetry::time::{Time, Window};

use crate::log::Segment;
use crate::names::Names;
use crate::objects::Put;
use crate::part::{self, Part};
use crate::{Error, Result, Snapshot, Store, Table, encode, layout, snapshot, splice};

/// What a compaction does.
#[derive(Debug, Clone, Copy)]
pub struct Compaction {
    /// Hours that end by this instant are deleted.
    pub expired_before: Option<i64>,
    /// A replaced file is deleted by the first compaction this long after, so that other programs
    /// can finish reading it.
    pub grace: Duration,
}

impl Compaction {
    /// Keeps everything. Only a bucket needs a grace period, since on a folder readers hold their files open.
    pub fn standard(store: &Store) -> Compaction {
        Compaction {
            expired_before: None,
            grace: Duration::from_secs(if store.is_remote() { 15 * 60 } else { 0 }),
        }
    }
}

/// What a compaction did.
#[derive(Debug, Default)]
pub struct Compacted {
    /// Files that were merged.
    pub merged: usize,
    /// The files that they became.
    pub written: usize,
    /// Replaced files that wait for their grace to end.
    pub waiting: usize,
    /// Files that were past retention.
    pub expired: usize,
    /// What was wrong with each file that was set aside.
    pub damage: Vec<Error>,
}

/// The most rows that are merged at once, which bounds the memory to some 400 MiB.
fn most_rows(table: Table) -> usize {
    match table {
        Table::Spans => 1_500_000,
        Table::GpuSamples => 500_000,
    }
}

/// The names that the successor of some files lists, and the rule by which its span names count as masked.
fn lineage(parts: &[&Part]) -> (Vec<String>, Names) {
    let mut names: Vec<String> = parts.iter().map(|part| part.name().to_owned()).collect();
    names.sort();
    let is_current = |part: &&Part| part.summary().is_ok_and(|it| it.names == Names::Current);
    (names, if parts.iter().all(is_current) { Names::Current } else { Names::Earlier })
}

impl Store {
    /// Flushes dead writers' logs, merges each hour's files, sets damaged ones aside, and applies retention.
    pub fn compact(&self, compaction: Compaction) -> Result<Compacted> {
        let mut done = Compacted::default();
        if !self.exists()? {
            return Ok(done);
        }
        let lock = self.lock()?;
        let is_expired = |hour: i64| {
            compaction.expired_before.is_some_and(|before| Window::hour(hour).until <= before)
        };
        // Retention comes first, since it may make the room that the rest needs.
        if compaction.expired_before.is_some() {
            done.expired = self.delete_hours(&Snapshot::take(self, false)?, is_expired)?;
        }
        for segment in Segment::abandoned(self)? {
            done.damage.extend(segment.flush()?.1);
        }
        for ((table, hour), mut parts) in Snapshot::take(self, false)?.parts {
            lock.check()?;
            let written = done.written;
            self.merge(table, hour, &parts, &mut done)?;
            if done.written > written {
                parts = snapshot::list(&self.objects, table, &layout::hour_folder(table, hour))?
                    .into_iter()
                    .map(|(_, part)| part)
                    .collect();
            }
            done.waiting += self.delete_replaced(&parts, compaction.grace)?;
        }
        self.drop_old_variants()?;
        self.objects.tidy()?;
        Ok(done)
    }

    /// Deletes some hours, which needs no room on the disk, and gives the number of their files.
    /// Rows that have come since the snapshot stay.
    pub fn expire(&self, snapshot: &Snapshot, is_expired: impl Fn(i64) -> bool) -> Result<usize> {
        if !self.exists()? {
            return Ok(0);
        }
        let _lock = self.lock()?;
        let files = self.delete_hours(snapshot, is_expired)?;
        self.objects.tidy().map(|()| files)
    }

    fn delete_hours(&self, snapshot: &Snapshot, is_expired: impl Fn(i64) -> bool) -> Result<usize> {
        let is_due = |key: &&String| {
            layout::is_own_file(key) && layout::hour_of_key(key).is_some_and(&is_expired)
        };
        let parts = snapshot.parts.values().flatten();
        let keys = Vec::from_iter(parts.map(|part| &part.object.key).filter(is_due));
        keys.iter().try_for_each(|key| self.objects.delete(key))?;
        for object in self.objects.list(layout::DAMAGED)?.iter().filter(|it| is_due(&&it.key)) {
            self.objects.delete(&object.key)?;
        }
        self.drop_cache(&is_expired).map(|()| keys.len())
    }

    fn merge(&self, table: Table, hour: i64, parts: &[Part], done: &mut Compacted) -> Result<()> {
        let mut readable = Vec::new();
        for part in part::current(parts).into_iter().filter(|it| layout::is_own_file(it.name())) {
            match part.summary() {
                Ok(summary) => readable.push((summary.covers.since, summary.rows, part)),
                Err(error) => self.set_aside(part, error, done)?,
            }
        }
        readable.sort_by_key(|(since, _, part)| (*since, part.name()));
        let mut rest = &readable[..];
        while let Some((first, others)) = rest.split_first() {
            let mut rows = first.1;
            let fitting = others.iter().take_while(|other| {
                rows += other.1;
                rows <= most_rows(table)
            });
            let (run, after) = rest.split_at(1 + fitting.count());
            rest = after;
            if run.len() > 1 {
                let merged =
                    self.merge_run(table, hour, Vec::from_iter(run.iter().map(|it| it.2)), done)?;
                done.merged += merged;
                done.written += usize::from(merged > 0);
            }
        }
        Ok(())
    }

    /// Makes one file of several, and counts those that could be read.
    fn merge_run(
        &self,
        table: Table,
        hour: i64,
        run: Vec<&Part>,
        done: &mut Compacted,
    ) -> Result<usize> {
        let (names, masking) = lineage(&run);
        if let Some(file) = splice::joined(table, &run, &encode::entries(&names, masking))? {
            return self.put_successor(table, hour, &names, "", file).map(|()| run.len());
        }
        let (mut batch, mut merged) = (Batch::default(), Vec::new());
        for part in run {
            match part.rows() {
                Ok(rows) => {
                    batch.append(rows);
                    merged.push(part);
                }
                Err(error) => self.set_aside(part, error, done)?,
            }
        }
        self.replace(&merged, &batch, "").map(|()| merged.len())
    }

    /// Writes the file that replaces some files of one hour. The same inputs and `salt` give the same name.
    pub(crate) fn replace(&self, parts: &[&Part], rows: &Batch, salt: &str) -> Result<()> {
        let (names, masking) = lineage(parts);
        encode::files(rows, &names, masking)?
            .into_iter()
            .try_for_each(|(table, hour, file)| self.put_successor(table, hour, &names, salt, file))
    }

    fn put_successor(
        &self,
        table: Table,
        hour: i64,
        names: &[String],
        salt: &str,
        file: Bytes,
    ) -> Result<()> {
        self.create()?;
        let (folder, name) =
            (layout::hour_folder(table, hour), layout::successor_name(names, salt));
        self.objects.put(&format!("{folder}/{name}"), file, Put::IfAbsent)
    }

    /// Deletes an hour's replaced files whose grace period has ended, and counts those that remain.
    pub(crate) fn delete_replaced(&self, parts: &[Part], grace: Duration) -> Result<usize> {
        let mut successors: Vec<&Part> = parts
            .iter()
            .filter(|part| parts.len() > 1 && layout::generation(part.name()) > 0)
            .collect();
        // The oldest first, so that no file outlives the one that says it is replaced.
        successors.sort_by_key(|part| part.name());
        let mut waiting = 0;
        for successor in successors {
            let Ok(summary) = successor.summary() else { continue };
            let is_due = grace.is_zero()
                || Time::now().0 - successor.object.modified_ns >= grace.as_nanos() as i64;
            let replaced: Vec<&Part> = parts
                .iter()
                .filter(|part| {
                    summary.replaces.binary_search_by(|name| name.as_str().cmp(part.name())).is_ok()
                })
                .collect();
            if !is_due {
                waiting += replaced.len();
            } else if !replaced.is_empty() {
                // A writer that was killed, or whose fsync failed, may have left the name in memory alone.
                self.objects.settle(&successor.object.key)?;
                replaced.iter().try_for_each(|part| self.objects.delete(&part.object.key))?;
            }
        }
        Ok(waiting)
    }

    fn set_aside(&self, part: &Part, error: Error, done: &mut Compacted) -> Result<()> {
        if !matches!(error, Error::Damaged { .. }) {
            return Err(error);
        }
        let key = &part.object.key;
        self.objects.put(
            &format!("{}/{key}", layout::DAMAGED),
            self.objects.get(key)?,
            Put::Unique,
        )?;
        done.damage.push(error);
        self.objects.delete(key)
    }
}
