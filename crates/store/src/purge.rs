//! Removes traces or a stretch of time from everything that a store holds.

use std::collections::BTreeSet;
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
    /// Every span of these traces, and of the traces that links or the key join to them.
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
    /// Rewrites every file that holds such rows, and empties the cache. Rows in a running
    /// receiver's log are waited for until it has flushed them, for `patience` at most.
    pub fn purge(&self, purge: &Purge, patience: Duration) -> Result<Purged> {
        let mut done = Purged::default();
        if !self.exists()? {
            return Ok(done);
        }
        let purge = &match purge {
            Purge::Traces(ids) => Purge::Traces(self.snapshot()?.with_related(ids)?),
            window => window.clone(),
        };
        self.drain_log(purge, patience)?;
        let _lock = self.objects.lock()?;
        let is_purged = |id| matches!(purge, Purge::Traces(ids) if ids.contains(&id));
        let wanted = match purge {
            Purge::Traces(_) => Wanted { traces: Some(&is_purged), ..Wanted::ALL },
            Purge::Window(window) => Wanted { window: *window, ..Wanted::ALL },
        };
        for ((table, hour), parts) in Snapshot::take(self, false)?.parts {
            if !wanted.window.hours().contains(&hour)
                || (table == Table::GpuSamples && wanted.traces.is_some())
            {
                continue;
            }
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
                    (done.spans, done.samples) = (done.spans + spans, done.samples + samples);
                }
            }
        }
        // The mark comes first, so a running query either sees it or has written what is deleted next.
        // Both steps are always taken, since an earlier purge may have been killed just before them.
        let mark = format!("gpublame purge format {FORMAT}\n{}\n", layout::unique_name());
        let marked = self.objects.put(layout::PURGED, mark.into(), Put::Unique);
        self.drop_cache(|_| true).and(marked)?;
        self.objects.tidy()?;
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
        loop {
            Segment::abandoned(self)?.iter().try_for_each(|segment| segment.flush().map(drop))?;
            let Some(path) = holding.iter().find(|path| path.exists()) else { return Ok(()) };
            if start.elapsed() > patience {
                return Err(Error::io("purge", path)(io::Error::other(
                    "the receiver that writes it has not flushed it; stop that receiver, and purge again",
                )));
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}
