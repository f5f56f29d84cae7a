//! History from a running Prometheus, Jaeger or Tempo.
//!
//! None of them pages, and the two trace servers cut an answer short without saying so. The window
//! is therefore divided until every answer is known to be whole, or the import fails.

mod follow;
mod jaeger;
mod paging;
mod prometheus;
mod server;
mod tempo;

use gpublame_telemetry::time::Window;

pub use follow::Follower;
pub use server::Server;

use crate::file::Sink;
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

struct Fetch<'a, E> {
    server: &'a Server,
    rows: Rows<'a>,
    sink: Sink<'a, E>,
}

impl<E> Fetch<'_, E> {
    fn hand_over(&mut self) -> Result<(), Stop<E>> {
        if self.rows.waiting() >= BATCH_ROWS {
            (self.sink)(self.rows.take()).map_err(Stop::Sink)?;
        }
        Ok(())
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
    let mut fetch = Fetch { server, rows: Rows::new(options), sink };
    let fetched = match source {
        Source::Prometheus => prometheus::fetch(&mut fetch, window),
        Source::Jaeger => jaeger::fetch(&mut fetch, window, services),
        Source::Tempo => tempo::fetch(&mut fetch, window, services),
    };
    let stopped = match fetched {
        Err(Stop::Sink(error)) => return Err(error),
        Err(Stop::Server(cause)) => Some(cause),
        Ok(()) => None,
    };
    (fetch.sink)(fetch.rows.take())?;
    Ok(Outcome { tally: fetch.rows.tally, stopped })
}
