//! Finds the times at which something that runs no model held requests up: a process or a broker that
//! stood still, or a lock in a database.
//!
//! A hold shows in its end, when all that had been waiting goes on at once. The burst that follows
//! queues at the models, and those queues belong to the hold too.

mod bursts;
mod gather;

use gpublame_telemetry::time::Window;
use gpublame_trace::{Name, Operation};

pub use bursts::SHORTEST_NS;
pub use gather::{broker_of, process_of};

use gpublame_pool::ReplicaIndex;

/// A process is known by its service and its replica's name.
pub type Process = (Name, String);

#[derive(Debug, Clone, PartialEq)]
pub enum Holder {
    /// No span began or ended in it, though answers or requests were waiting for it.
    Process(Process),
    /// It handed out no message, though several consumers were free and had some waiting.
    Broker,
    /// Calls to it began at different times, and all ended at once.
    Dependency,
    /// A model's call waited for it, and kept its replica from other calls.
    Callee(ReplicaIndex),
}

#[derive(Debug, Clone)]
pub struct Hold {
    pub holder: Holder,
    pub during: Window,
    /// The stage and the span to name.
    pub stage: Name,
    pub operation: Operation,
    /// How many requests or messages went on at its end.
    pub released: usize,
}

/// The holds of some hours.
#[derive(Debug, Default)]
pub struct Holds {
    /// They are in the order of their ends.
    all: Vec<Hold>,
    longest_ns: i64,
}

impl Holds {
    fn new(mut all: Vec<Hold>) -> Holds {
        all.sort_by_key(|hold| hold.during.until);
        let longest_ns = all.iter().map(|hold| hold.during.length()).max().unwrap_or(0);
        Holds { all, longest_ns }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// The holds that overlap a window.
    pub fn during(&self, window: Window) -> impl Iterator<Item = &Hold> {
        let first = self.all.partition_point(|hold| hold.during.until <= window.since);
        let may_overlap = move |hold: &&Hold| hold.during.until - self.longest_ns < window.until;
        let near = self.all[first..].iter().take_while(may_overlap);
        near.filter(move |hold| hold.during.since < window.until)
    }
}
