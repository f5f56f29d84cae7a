//! The receiver's way into the store: group commit to the log, and Parquet in the background.
//!
//! One thread appends whatever records are waiting with a single fsync, and then acknowledges them.
//! A second turns full segments into Parquet, so an acknowledgement never waits for that. Rows wait
//! on disk and not in memory, so an outage of a bucket costs no memory.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gpublame_telemetry::Batch;

use crate::log::{self, Segment};
use crate::{Error, Result, Store};

/// The most batches that one fsync covers, and that may wait for the next.
const GROUP: usize = 256;
/// How long to wait before another try at a flush that failed.
const RETRY: Duration = Duration::from_secs(2);
/// The most segments that wait for a flush. Each is an open file.
const MAX_SEGMENTS: u64 = 800;
/// After a failed write the log is tried with as many bytes, within these bounds.
const PROBE_BYTES: (usize, usize) = (64 << 10, 4 << 20);

/// When the log's rows become a Parquet file.
#[derive(Debug, Clone, Copy)]
pub struct FlushPolicy {
    /// They are flushed after this long. Queries on a folder read the log too, and do not see the delay.
    pub interval: Duration,
    /// They are flushed earlier once they would take about this much memory, which the flush needs.
    pub memory_bytes: usize,
    /// Writes are refused while the log is larger than this.
    pub log_bytes: u64,
}

impl FlushPolicy {
    /// A folder's log stays small, because queries read it. A bucket's must outlast an outage.
    pub fn standard(store: &Store) -> FlushPolicy {
        FlushPolicy {
            interval: Duration::from_secs(30),
            memory_bytes: 24 << 20,
            log_bytes: if store.is_remote() { 2048 << 20 } else { 64 << 20 },
        }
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
    record: Vec<u8>,
    memory_bytes: usize,
    reply: SyncSender<std::result::Result<(), Refusal>>,
}

/// What the threads share.
struct Backlog {
    bytes: AtomicU64,
    sealed_segments: AtomicU64,
    /// The size of the last write, if it failed, and else 0.
    refused_bytes: AtomicUsize,
    warn: Box<dyn Fn(&Error) + Send + Sync>,
}

type Flushing = JoinHandle<Result<()>>;

/// Appends to the log from any number of threads.
pub struct Writer {
    /// The channel to the thread that appends. It is None once the writer is closed.
    running: Mutex<Option<(SyncSender<Request>, Flushing)>>,
    backlog: Arc<Backlog>,
    policy: FlushPolicy,
    replayed: usize,
}

impl Writer {
    /// Turns what dead writers left in the log into Parquet, and starts. What cannot be flushed yet
    /// is tried again. `warn` is called for the errors that cannot be returned to a caller.
    pub fn start(
        store: &Store,
        policy: FlushPolicy,
        warn: impl Fn(&Error) + Send + Sync + 'static,
    ) -> Result<Writer> {
        match store.admit_rows() {
            Err(error @ Error::Io { .. }) if store.is_remote() => warn(&error),
            other => other?,
        }
        store.log_folder.iter().try_for_each(|folder| store.create_log_folder(folder))?;
        let pending = VecDeque::from(Segment::abandoned(store)?);
        let bytes = pending.iter().map(|segment| segment.bytes).sum::<u64>().into();
        let backlog = Arc::new(Backlog {
            bytes,
            sealed_segments: (pending.len() as u64).into(),
            refused_bytes: 0.into(),
            warn: Box::new(warn),
        });
        let mut flusher =
            Flusher { store: store.clone(), pending, backlog: backlog.clone(), rows: 0 };
        match flusher.flush() {
            Err(error @ Error::Io { .. }) => (backlog.warn)(&error),
            other => other?,
        }
        let (replayed, (requests, waiting), (sealed, to_flush)) =
            (flusher.rows, mpsc::sync_channel(GROUP), mpsc::channel());
        let committer = Committer {
            store: store.clone(),
            policy,
            sealed,
            open: None,
            backlog: backlog.clone(),
        };
        thread::spawn(move || committer.run(&waiting));
        Ok(Writer {
            running: Mutex::new(Some((requests, thread::spawn(move || flusher.run(&to_flush))))),
            backlog,
            policy,
            replayed,
        })
    }

    /// How many rows were found in the log at the start.
    pub fn replayed(&self) -> usize {
        self.replayed
    }

    /// The size of the rows that are acknowledged and not in Parquet yet.
    pub fn backlog_bytes(&self) -> u64 {
        self.backlog.bytes.load(Ordering::Relaxed)
    }

    /// Whether a batch would be refused for the backlog, so that it need not be decoded.
    pub fn is_busy(&self) -> bool {
        self.backlog_bytes() >= self.policy.log_bytes
            || self.backlog.sealed_segments.load(Ordering::Relaxed) >= MAX_SEGMENTS
    }

    /// Whether the last write to the log failed. It clears by itself once the log can be written again.
    pub fn is_failing(&self) -> bool {
        self.backlog.refused_bytes.load(Ordering::Relaxed) > 0
    }

    /// Blocks until the batch is fsynced.
    pub fn append(&self, batch: &Batch) -> std::result::Result<(), Refusal> {
        if batch.is_empty() {
            return Ok(());
        }
        if self.is_busy() {
            return Err(Refusal::Busy);
        }
        let (record, plain_bytes) =
            log::record(batch).map_err(|error| Refusal::Storage(error.to_string()))?;
        let memory_bytes =
            plain_bytes + size_of_val(&batch.spans[..]) + size_of_val(&batch.samples[..]);
        let (reply, outcome) = mpsc::sync_channel(1);
        let queue = |(requests, _): &(SyncSender<Request>, _)| {
            requests.try_send(Request { record, memory_bytes, reply }).ok()
        };
        self.running
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .as_ref()
            .and_then(queue)
            .ok_or(Refusal::Busy)?;
        outcome
            .recv()
            .unwrap_or_else(|_| Err(Refusal::Storage("the log's writer has stopped".into())))
    }

    /// Flushes everything, and refuses what comes later. After an error the rows are still in the log.
    pub fn close(&self) -> Result<()> {
        let Some((requests, flusher)) =
            self.running.lock().unwrap_or_else(PoisonError::into_inner).take()
        else {
            return Ok(());
        };
        drop(requests);
        flusher.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

struct Open {
    segment: Segment,
    memory_bytes: usize,
    since: Instant,
}

struct Committer {
    store: Store,
    policy: FlushPolicy,
    sealed: Sender<Segment>,
    open: Option<Open>,
    backlog: Arc<Backlog>,
}

impl Committer {
    fn run(mut self, waiting: &Receiver<Request>) {
        loop {
            let age = self.open.as_ref().map_or(Duration::ZERO, |open| open.since.elapsed());
            let wait = self.policy.interval.checked_sub(age).unwrap_or(self.policy.interval);
            match waiting.recv_timeout(wait.min(RETRY)) {
                Ok(first) => {
                    self.commit([first].into_iter().chain(waiting.try_iter().take(GROUP)).collect())
                }
                Err(RecvTimeoutError::Timeout) => self.probe(),
                Err(RecvTimeoutError::Disconnected) => return self.seal(),
            }
            // While earlier segments wait, a new one would only wait with them.
            let is_next = self.backlog.sealed_segments.load(Ordering::Relaxed) == 0;
            let due = |open: &Open| {
                open.memory_bytes >= self.policy.memory_bytes
                    || (is_next && open.since.elapsed() >= self.policy.interval)
            };
            if self.open.as_ref().is_some_and(due) {
                self.seal();
            }
        }
    }

    /// A receiver that says it is not ready is sent nothing, so it must find out by itself that it is.
    fn probe(&self) {
        let bytes = self.backlog.refused_bytes.load(Ordering::Relaxed);
        if bytes > 0 && log::probe(&self.store, bytes.clamp(PROBE_BYTES.0, PROBE_BYTES.1)).is_ok() {
            self.backlog.refused_bytes.store(0, Ordering::Relaxed);
        }
    }

    fn commit(&mut self, group: Vec<Request>) {
        let outcome = self.append(&group).map_err(|error| {
            (self.backlog.warn)(&error);
            self.seal();
            Refusal::Storage(error.to_string())
        });
        let refused = group.iter().filter(|_| outcome.is_err()).map(|request| request.record.len());
        self.backlog.refused_bytes.store(refused.sum(), Ordering::Relaxed);
        // A sender that has gone will send its batch again, and the repeat counts once.
        group.iter().for_each(|request| drop(request.reply.send(outcome.clone())));
    }

    fn append(&mut self, group: &[Request]) -> Result<()> {
        let open = match self.open.take() {
            Some(open) => open,
            None => Open {
                segment: Segment::create(&self.store)?,
                memory_bytes: 0,
                since: Instant::now(),
            },
        };
        let open = self.open.insert(open);
        let before = open.segment.bytes;
        open.segment
            .append(&group.iter().map(|request| &request.record[..]).collect::<Vec<_>>())?;
        open.memory_bytes += group.iter().map(|request| request.memory_bytes).sum::<usize>();
        self.backlog.bytes.fetch_add(open.segment.bytes - before, Ordering::Relaxed);
        Ok(())
    }

    fn seal(&mut self) {
        match self.open.take() {
            // Nothing in it was acknowledged, and on a full disk its room is needed.
            Some(open) if open.segment.bytes == 0 => open.segment.discard(),
            Some(open) => {
                self.backlog.sealed_segments.fetch_add(1, Ordering::Relaxed);
                // Without a flusher the rows stay in the log, for the next start.
                let _ = self.sealed.send(open.segment);
            }
            None => {}
        }
    }
}

struct Flusher {
    store: Store,
    pending: VecDeque<Segment>,
    backlog: Arc<Backlog>,
    rows: usize,
}

impl Flusher {
    fn run(mut self, to_flush: &Receiver<Segment>) -> Result<()> {
        loop {
            match to_flush.recv_timeout(RETRY) {
                Ok(segment) => {
                    self.pending.extend([segment].into_iter().chain(to_flush.try_iter()))
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return self.flush(),
            }
            if let Err(error) = self.flush() {
                (self.backlog.warn)(&error);
            }
        }
    }

    fn flush(&mut self) -> Result<()> {
        while let Some(segment) = self.pending.front() {
            self.store.admit_rows()?;
            let (rows, damage) = segment.flush()?;
            damage.iter().for_each(&self.backlog.warn);
            self.rows += rows;
            self.backlog.bytes.fetch_sub(segment.bytes, Ordering::Relaxed);
            self.backlog.sealed_segments.fetch_sub(1, Ordering::Relaxed);
            self.pending.pop_front();
        }
        Ok(())
    }
}
