//! What each of an hour's calls should have taken, and where the rest of its time went.

use gpublame_pool::ServedCall;
use index_vec::IndexVec;
use rustc_hash::FxHashMap;

use crate::history::{CallBaseline, Reference};
use crate::replicas::{CallIndex, ReplicaCalls};

/// The [`CallBaseline`] of each call of a [`ReplicaCalls`].
pub struct CallBaselines {
    different: Vec<Option<CallBaseline>>,
    indexes: IndexVec<CallIndex, u32>,
}

impl std::ops::Index<CallIndex> for CallBaselines {
    type Output = Option<CallBaseline>;

    #[inline]
    fn index(&self, call: CallIndex) -> &Option<CallBaseline> {
        &self.different[self.indexes[call] as usize]
    }
}

impl CallBaselines {
    pub fn of(work: &ReplicaCalls, reference: &Reference) -> CallBaselines {
        // Calls differ by their time only where some change begins, moves or ends between them.
        let mut edges = Vec::from_iter(reference.changes.iter().flat_map(|change| change.edges()));
        edges.sort_unstable();
        let mut known = FxHashMap::default();
        let mut different = Vec::new();
        let index = |call: &ServedCall| {
            let period = edges.partition_point(|&edge| edge <= call.start_ns);
            *known.entry((call.kind, call.batch, call.split, period)).or_insert_with(|| {
                different.push(reference.call(work, call));
                different.len() as u32 - 1
            })
        };
        CallBaselines { indexes: work.served.iter().map(index).collect(), different }
    }

    /// A call's work as a multiple of its baseline, for its batch's size and with its GPU to itself.
    pub fn work_ratio(&self, id: CallIndex, call: &ServedCall) -> Option<f64> {
        let usual = self[id].as_ref().filter(|_| !call.error)?;
        Some(call.alone_ms.max(1e-3) / usual.alone.ms.max(1e-3))
    }
}

/// The milliseconds that a call took beyond its baseline.
#[derive(Debug, Default, Clone, Copy)]
pub struct Overrun {
    /// In a queue.
    pub waited: f64,
    /// Beside other calls, in a batch or on a shared GPU.
    pub crowded: f64,
    /// In its own work.
    pub gpu: f64,
    pub host: f64,
}

impl CallBaseline {
    pub fn overrun(&self, call: &ServedCall) -> Overrun {
        let on_gpu = (call.gpu_ms - self.gpu).max(0.0);
        let own = (call.alone_ms - self.alone.ms).clamp(0.0, on_gpu);
        Overrun {
            waited: (call.wait_ms - self.wait).max(0.0),
            crowded: on_gpu - own,
            gpu: own,
            host: (call.host_ms - self.host.ms).max(0.0),
        }
    }
}
