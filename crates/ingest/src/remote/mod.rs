//! History from a running Prometheus, Jaeger or Tempo.
//!
//! None of them pages, and the two trace servers cut an answer short without saying so. The window
//! is therefore divided until every answer is known to be whole, and what still cannot be had is named.

mod follow;
mod jaeger;
mod paging;
mod prometheus;
mod server;
mod tempo;

use std::collections::HashSet;
use std::hash::Hash;
use std::time::Duration;

use gpublame_telemetry::time::{HOUR, Time, Window};

pub use follow::Follower;
pub use server::{Server, header_lines};

use crate::file::{MAX_PROBLEMS, Sink};
use crate::{Options, Rows, Tally};

/// Rows are handed over in batches of about this many.
const BATCH_ROWS: usize = 200_000;

/// A kind of server.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub enum Source {
    Prometheus,
    Jaeger,
    Tempo,
}

/// What became of an import from a server.
#[derive(Debug, Default)]
pub struct Outcome {
    /// What was stored and left out.
    pub tally: Tally,
    /// Why not everything was fetched. What came before is stored.
    pub stopped: Option<String>,
    /// The first things that the server would not give, after which the import went on.
    pub gaps: Vec<String>,
    /// The number of such things.
    pub gap_count: usize,
}

impl Outcome {
    /// Whether the server gave everything that it has.
    pub fn is_whole(&self) -> bool {
        self.stopped.is_none() && self.gap_count == 0
    }

    /// Adds the outcome of a later stretch.
    pub fn add(&mut self, later: Outcome) {
        self.tally.add(&later.tally);
        self.stopped = self.stopped.take().or(later.stopped);
        self.gaps.extend(later.gaps);
        self.gaps.truncate(MAX_PROBLEMS);
        self.gap_count += later.gap_count;
    }
}

enum Stop<E> {
    Server(String),
    Sink(E),
}

impl<E> From<String> for Stop<E> {
    fn from(cause: String) -> Self {
        Stop::Server(cause)
    }
}

/// The fetching of one stretch.
struct Fetch<'a, 's, E> {
    server: &'a Server,
    services: &'a [String],
    rows: Rows<'a>,
    sink: Sink<'s, E>,
    outcome: Outcome,
}

impl<E> Fetch<'_, '_, E> {
    fn hand_over(&mut self) -> Result<(), Stop<E>> {
        if self.rows.waiting() >= BATCH_ROWS {
            (self.sink)(self.rows.take()).map_err(Stop::Sink)?;
        }
        Ok(())
    }

    fn note_gap(&mut self, what: String) {
        self.outcome.add(Outcome { gaps: vec![what], gap_count: 1, ..Outcome::default() });
    }
}

/// What has come in this stretch or the one before, since a trace may lie across two.
struct Seen<T> {
    now: HashSet<T>,
    before: HashSet<T>,
}

impl<T> Default for Seen<T> {
    fn default() -> Self {
        Seen { now: HashSet::new(), before: HashSet::new() }
    }
}

impl<T: Hash + Eq + Copy> Seen<T> {
    fn begin_stretch(&mut self) {
        self.before = std::mem::take(&mut self.now);
    }

    fn is_new(&mut self, item: T) -> bool {
        self.now.insert(item) && !self.before.contains(&item)
    }
}

enum Api {
    Prometheus(prometheus::Prometheus),
    Jaeger(jaeger::Jaeger),
    Tempo(tempo::Tempo),
}

/// An import that is made a stretch at a time, so that its caller can show progress and resume it.
pub struct History<'a> {
    server: &'a Server,
    services: &'a [String],
    options: &'a Options,
    api: Api,
}

impl<'a> History<'a> {
    /// `services` narrows a search for traces; empty means all.
    pub fn new(
        source: Source,
        server: &'a Server,
        services: &'a [String],
        options: &'a Options,
    ) -> History<'a> {
        let api = match source {
            Source::Prometheus => Api::Prometheus(Default::default()),
            Source::Jaeger => Api::Jaeger(Default::default()),
            Source::Tempo => Api::Tempo(tempo::Tempo::new(Time::now().0)),
        };
        History { server, services, options, api }
    }

    /// The parts of a window, cut at each full hour.
    pub fn stretches(window: Window) -> impl Iterator<Item = Window> {
        let hours = window.since.div_euclid(HOUR)..=window.until.saturating_sub(1).div_euclid(HOUR);
        hours
            .map(move |hour| Window::hour(hour).intersect(window))
            .filter(|part| part.since < part.until)
    }

    /// How long [`History::fetch`] will wait until the server can be asked for this stretch.
    pub fn wait(&self, stretch: Window) -> Duration {
        match &self.api {
            Api::Tempo(tempo) => tempo.wait(stretch),
            _ => Duration::ZERO,
        }
    }

    /// Fetches one of the [`History::stretches`]. All its rows have gone to `sink` when this returns.
    pub fn fetch<E>(&mut self, stretch: Window, sink: Sink<E>) -> Result<Outcome, E> {
        let (server, services, rows) = (self.server, self.services, Rows::new(self.options));
        let mut fetch = Fetch { server, services, rows, sink, outcome: Outcome::default() };
        let fetched = match &mut self.api {
            Api::Prometheus(api) => api.fetch(&mut fetch, stretch),
            Api::Jaeger(api) => api.fetch(&mut fetch, stretch),
            Api::Tempo(api) => api.fetch(&mut fetch, stretch),
        };
        let stopped = match fetched {
            Err(Stop::Sink(error)) => return Err(error),
            Err(Stop::Server(cause)) => Some(cause),
            Ok(()) => None,
        };
        if fetch.rows.waiting() > 0 {
            (fetch.sink)(fetch.rows.take())?;
        }
        Ok(Outcome { tally: fetch.rows.tally, stopped, ..fetch.outcome })
    }

    /// Fetches a whole window. The first gap counts as a reason to have stopped.
    fn fetch_all<E>(&mut self, window: Window, sink: Sink<E>) -> Result<Outcome, E> {
        let mut all = Outcome::default();
        for stretch in History::stretches(window) {
            all.add(self.fetch(stretch, sink)?);
            if all.stopped.is_some() {
                break;
            }
        }
        Ok(Outcome { stopped: all.stopped.or(all.gaps.first().cloned()), ..all })
    }
}

/// Fetches the window into `sink`. `services` narrows a search for traces; empty means all.
pub fn import<'a, E>(
    source: Source,
    server: &'a Server,
    window: Window,
    services: &[String],
    options: &'a Options,
    sink: Sink<'a, E>,
) -> Result<Outcome, E> {
    History::new(source, server, services, options).fetch_all(window, sink)
}
