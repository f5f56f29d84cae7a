//! The receiver's way into the store: group commit to the log, and Parquet in the background.
//!
//! One thread appends whatever batches are waiting with a single fsync, and then acknowledges them.
//! A second turns full segments into Parquet, so an acknowledgement never waits for that.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gpublame_telemetry::Batch;

use crate::log::{self, Segment};
use crate::{Error, Result, Store, layout};

/// The most batches that one fsync covers, and that may wait for the next.
const GROUP: usize = 256;
/// How long to wait before another try at a flush that failed.
const RETRY: Duration = Duration::from_secs(2);

/// When the log's rows become a Parquet file.
#[derive(Debug, Clone, Copy)]
pub struct FlushPolicy {
    /// After this long. Queries read the log too, so only other programs see the delay.
    pub interval: Duration,
    /// Or at this many rows. Four times as many may be held before writes are refused.
    pub rows: usize,
}

impl Default for FlushPolicy {
    fn default() -> Self {
        FlushPolicy { interval: Duration::from_secs(30), rows: 100_000 }
    }
}

/// Why a batch was not acknowledged. Either way the sender should try again.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Refusal {
    /// Rows arrive faster than they become Parquet.
    #[error("too many rows are waiting to be written")]
    Busy,
    /// The log cannot be written.
    #[error("{0}")]
    Storage(String),
}

struct Request {
    batch: Batch,
    record: Vec<u8>,
    reply: SyncSender<std::result::Result<(), Refusal>>,
}

/// A segment with the acknowledged rows in it.
struct Filled {
    segment: Segment,
    rows: Batch,
    since: Instant,
}

type Warn = Arc<dyn Fn(&Error) + Send + Sync>;

/// Appends to the log from any number of threads.
pub struct Writer {
    requests: SyncSender<Request>,
    held_rows: Arc<AtomicUsize>,
    most_rows: usize,
    flusher: JoinHandle<Result<()>>,
    replayed: usize,
}

impl Writer {
    /// Turns what dead writers left in the log into Parquet, and starts.
    /// `warn` hears of the errors that no caller does.
    pub fn start(
        store: &Store,
        policy: FlushPolicy,
        warn: impl Fn(&Error) + Send + Sync + 'static,
    ) -> Result<Writer> {
        let warn: Warn = Arc::new(warn);
        layout::create(store.root())?;
        let replayed = replay(store, &warn)?;
        let held_rows = Arc::new(AtomicUsize::new(0));
        let (requests, waiting) = mpsc::sync_channel(GROUP);
        let (filled, to_flush) = mpsc::channel();
        let committer =
            Committer { store: store.clone(), policy, filled, open: None, warn: warn.clone() };
        thread::spawn(move || committer.run(&waiting));
        let (store, held) = (store.clone(), held_rows.clone());
        let flusher = thread::spawn(move || flush_all(&store, &to_flush, &held, &warn));
        Ok(Writer { requests, held_rows, most_rows: 4 * policy.rows, flusher, replayed })
    }

    /// How many rows were found in the log at the start.
    pub fn replayed(&self) -> usize {
        self.replayed
    }

    /// Blocks until the batch is fsynced.
    pub fn append(&self, batch: Batch) -> std::result::Result<(), Refusal> {
        if batch.is_empty() {
            return Ok(());
        }
        let rows = batch.len();
        let admitted = self.held_rows.fetch_add(rows, Ordering::SeqCst) < self.most_rows;
        let outcome = if admitted { self.commit(batch) } else { Err(Refusal::Busy) };
        if outcome.is_err() {
            self.held_rows.fetch_sub(rows, Ordering::SeqCst);
        }
        outcome
    }

    fn commit(&self, batch: Batch) -> std::result::Result<(), Refusal> {
        let record = log::record(&batch).map_err(|error| Refusal::Storage(error.to_string()))?;
        let (reply, outcome) = mpsc::sync_channel(1);
        self.requests.try_send(Request { batch, record, reply }).map_err(|_| Refusal::Busy)?;
        outcome
            .recv()
            .unwrap_or_else(|_| Err(Refusal::Storage("the log's writer has stopped".into())))
    }

    /// Flushes everything. After an error the rows are still in the log.
    pub fn close(self) -> Result<()> {
        drop(self.requests);
        self.flusher.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

fn replay(store: &Store, warn: &Warn) -> Result<usize> {
    let mut replayed = 0;
    for path in log::segments(store.root())? {
        let Some(segment) = Segment::adopt(&path)? else { continue };
        let (rows, damage) = log::read(&path)?;
        store.write(&rows)?;
        replayed += rows.len();
        match damage {
            Some(damage) => {
                warn(&damage);
                segment.set_aside()?;
            }
            None => segment.delete()?,
        }
    }
    Ok(replayed)
}

struct Committer {
    store: Store,
    policy: FlushPolicy,
    filled: Sender<Filled>,
    open: Option<Filled>,
    warn: Warn,
}

impl Committer {
    fn run(mut self, waiting: &Receiver<Request>) {
        loop {
            let age = self.open.as_ref().map_or(Duration::ZERO, |open| open.since.elapsed());
            match waiting.recv_timeout(self.policy.interval.saturating_sub(age)) {
                Ok(first) => {
                    self.commit([first].into_iter().chain(waiting.try_iter().take(GROUP)).collect())
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return self.seal(),
            }
            let due = |open: &Filled| {
                open.rows.len() >= self.policy.rows || open.since.elapsed() >= self.policy.interval
            };
            if self.open.as_ref().is_some_and(due) {
                self.seal();
            }
        }
    }

    fn commit(&mut self, group: Vec<Request>) {
        let outcome = self.append(&group).map_err(|error| {
            (self.warn)(&error);
            self.seal();
            Refusal::Storage(error.to_string())
        });
        for request in group {
            if let Some(open) = &mut self.open {
                open.rows.append(request.batch);
            }
            // A sender that has gone will send its batch again, and the repeat counts once.
            let _ = request.reply.send(outcome.clone());
        }
    }

    fn append(&mut self, group: &[Request]) -> Result<()> {
        let open = match self.open.take() {
            Some(open) => open,
            None => Filled {
                segment: Segment::create(self.store.root())?,
                rows: Batch::default(),
                since: Instant::now(),
            },
        };
        self.open.insert(open).segment.append(group.iter().map(|request| request.record.as_slice()))
    }

    fn seal(&mut self) {
        if let Some(open) = self.open.take() {
            // Without a flusher the rows stay in the log, for the next start.
            let _ = self.filled.send(open);
        }
    }
}

fn flush_all(
    store: &Store,
    to_flush: &Receiver<Filled>,
    held_rows: &AtomicUsize,
    warn: &Warn,
) -> Result<()> {
    let mut pending: Vec<Filled> = Vec::new();
    let flush = |pending: &mut Vec<Filled>| -> Result<()> {
        while let Some(filled) = pending.last() {
            store.write(&filled.rows)?;
            if let Err(error) = filled.segment.delete() {
                warn(&error);
            }
            held_rows.fetch_sub(filled.rows.len(), Ordering::SeqCst);
            pending.pop();
        }
        Ok(())
    };
    loop {
        match to_flush.recv_timeout(RETRY) {
            Ok(filled) => pending.push(filled),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return flush(&mut pending),
        }
        if let Err(error) = flush(&mut pending) {
            warn(&error);
        }
    }
}
