//! Removes traces or a stretch of time from everything that a store holds.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

use bytes::Bytes;
use gpublame_telemetry::time::Window;
use gpublame_telemetry::{Batch, TraceId};

use crate::log::{self, Segment};
use crate::objects::Put;
use crate::part::{self, Wanted};
use crate::{Error, FORMAT, Result, Snapshot, Store, Table, layout};

/// What to remove.
#[derive(Debug, Clone)]
pub enum Purge {
    /// Every span of these traces, and of the traces that links or a key of the store join to them.
    Traces(BTreeSet<TraceId>),
    /// The spans that start in it, and the GPU samples.
    Window(Window),
}

/// What was removed.
#[derive(Debug, Default)]
pub struct Purged {
    /// Stored spans, repeats included.
    pub spans: usize,
    /// Stored GPU samples.
    pub samples: usize,
    /// The traces that lost spans.
    pub traces: BTreeSet<TraceId>,
    /// For each attribute that may be the key, the traces that stay although they share its value with a removed one.
    pub sharing: BTreeMap<String, BTreeSet<TraceId>>,
    /// Damaged files, which could not be searched and may hold more.
    pub unsearched: Vec<String>,
}

impl Purge {
    /// Gives how many spans and samples it removed.
    fn remove_from(&self, rows: &mut Batch) -> (usize, usize) {
        let before = (rows.spans.len(), rows.samples.len());
        match self {
            Purge::Traces(ids) => rows.spans.retain(|span| !ids.contains(&span.trace_id)),
            Purge::Window(window) => {
                rows.spans.retain(|span| !window.contains(span.start_ns));
                rows.samples.retain(|sample| !window.contains(sample.time_ns));
            }
        }
        (before.0 - rows.spans.len(), before.1 - rows.samples.len())
    }
}

impl Store {
    /// What [`Store::purge`] would remove. It changes nothing.
    pub fn preview_purge(&self, purge: &Purge) -> Result<Purged> {
        let snapshot = self.snapshot()?;
        let (ids, window) = match purge {
            Purge::Traces(ids) => (Some(self.whole_verifications(ids)?), Window::ALL),
            Purge::Window(window) => (None, *window),
        };
        let is_purged = |id| ids.as_ref().is_none_or(|ids| ids.contains(&id));
        let mut found = Purged::default();
        snapshot.spans(window, Some(&is_purged), |heads, _| {
            for (id, rows) in heads.trace_ids.runs().filter(|&(id, _)| is_purged(id)) {
                let spans =
                    heads.starts()[rows].iter().filter(|&&start| window.contains(start)).count();
                found.spans += spans;
                found.traces.extend((spans > 0).then_some(id));
            }
        })?;
        match ids {
            Some(_) => found.sharing = self.sharing(&snapshot, &found.traces)?,
            None => snapshot.samples(window, false, |columns| {
                found.samples +=
                    columns.times().iter().filter(|&&time| window.contains(time)).count();
            })?,
        }
        found.unsearched = snapshot.damage(window);
        Ok(found)
    }

    fn whole_verifications(&self, ids: &BTreeSet<TraceId>) -> Result<BTreeSet<TraceId>> {
        let keys = self.key_attributes()?;
        if keys.is_empty() {
            return self.snapshot()?.with_related(ids);
        }
        keys.iter().try_fold(ids.clone(), |ids, key| {
            self.clone().with_key(Some(key)).snapshot()?.with_related(&ids)
        })
    }

    fn sharing(
        &self,
        snapshot: &Snapshot,
        traces: &BTreeSet<TraceId>,
    ) -> Result<BTreeMap<String, BTreeSet<TraceId>>> {
        let keys = self.key_attributes()?;
        let mut hashes = BTreeSet::new();
        snapshot.keyed_spans(Window::ALL, |span| {
            if traces.contains(&span.trace_id) && (keys.is_empty() || keys.contains(span.attribute))
            {
                hashes.insert((span.hash, span.attribute.to_owned()));
            }
        })?;
        let mut sharing = BTreeMap::<_, BTreeSet<_>>::new();
        if !hashes.is_empty() {
            snapshot.keyed_spans(Window::ALL, |span| {
                let pair = (span.hash, span.attribute.to_owned());
                if hashes.contains(&pair) && !traces.contains(&span.trace_id) {
                    sharing.entry(pair.1).or_default().insert(span.trace_id);
                }
            })?;
        }
        Ok(sharing)
    }

    /// Rewrites every file that holds such rows, deletes those hours' profiles, and empties the cache. Rows in a running
    /// receiver's log are waited for until it has flushed them, for `patience` at most.
    pub fn purge(&self, purge: &Purge, patience: Duration) -> Result<Purged> {
        if !self.exists()? {
            return Ok(Purged::default());
        }
        let Purged { traces, sharing, .. } = self.preview_purge(purge)?;
        let mut done = Purged { traces, sharing, ..Purged::default() };
        let purge = &match purge {
            Purge::Traces(ids) => Purge::Traces(ids | &done.traces),
            window => window.clone(),
        };
        self.drain_log(purge, patience)?;
        let lock = self.lock()?;
        let is_purged = |id| matches!(purge, Purge::Traces(ids) if ids.contains(&id));
        let wanted = match purge {
            Purge::Traces(_) => Wanted { traces: Some(&is_purged), ..Wanted::ALL },
            Purge::Window(window) => Wanted { window: *window, ..Wanted::ALL },
        };
        let mut rewritten = BTreeSet::new();
        for ((table, hour), parts) in Snapshot::take(self, false)?.parts {
            if !wanted.window.hours().contains(&hour)
                || (table == Table::GpuSamples && wanted.traces.is_some())
            {
                continue;
            }
            lock.check()?;
            self.delete_replaced(&parts, Duration::ZERO)?;
            for part in part::current(&parts) {
                let mut rows = match part.fetch(wanted).and_then(|groups| {
                    if groups.is_empty() { Ok(Batch::default()) } else { part.rows() }
                }) {
                    Err(error @ Error::Damaged { .. }) => {
                        done.unsearched.push(error.to_string());
                        continue;
                    }
                    rows => rows?,
                };
                let (spans, samples) = purge.remove_from(&mut rows);
                if spans + samples > 0 {
                    self.replace(&[part], &rows, &layout::unique_name())?;
                    self.objects.delete(&part.object.key)?;
                    self.objects.settle(&part.object.key)?;
                    rewritten.insert(hour);
                    (done.spans, done.samples) = (done.spans + spans, done.samples + samples);
                }
            }
        }
        // The mark comes first, so a running query either sees it or has written what is deleted next.
        // Both steps are always taken, since an earlier purge may have been killed just before them.
        let mark = format!("gpublame purge format {FORMAT}\n{}\n", layout::unique_name());
        let marked = self.objects.put(layout::PURGED, mark.into(), Put::Unique);
        let is_in_the_window =
            |hour| matches!(purge, Purge::Window(window) if window.hours().contains(&hour));
        let forgotten =
            self.drop_profiles(|hour| rewritten.contains(&hour) || is_in_the_window(hour));
        self.drop_cache(|_| true).and(forgotten).and(marked)?;
        self.objects.tidy()?;
        lock.check()?;
        done.unsearched.extend(self.snapshot()?.damage(wanted.window));
        Ok(done)
    }

    /// Some bytes that change with every purge.
    pub(crate) fn last_purge(&self) -> Result<Bytes> {
        match self.objects.get(layout::PURGED) {
            Err(error) if error.is_not_found() => Ok(Bytes::new()),
            mark => mark,
        }
    }

    fn drain_log(&self, purge: &Purge, patience: Duration) -> Result<()> {
        let (start, mut holding) = (Instant::now(), Vec::new());
        for path in self.log_folder.as_deref().map_or(Ok(vec![]), log::segments)? {
            if purge.remove_from(&mut log::read(&path)?.0) != (0, 0) {
                holding.push(path);
            }
        }
        let mut has_told = false;
        loop {
            Segment::abandoned(self)?.iter().try_for_each(|segment| segment.flush().map(drop))?;
            let Some(path) = holding.iter().find(|path| path.exists()) else { return Ok(()) };
            if start.elapsed() > patience {
                return Err(Error::io("purge", path)(io::Error::other(
                    "the receiver that writes it has not flushed it; stop that receiver, and purge again",
                )));
            }
            if !std::mem::replace(&mut has_told, true) {
                (self.notice)(&format!("Waiting for a receiver to flush {}.", path.display()));
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}
