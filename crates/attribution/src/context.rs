//! An hour with the calls, baselines and GPU samples around it.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use gpublame_trace::{GpuInventory, Name, Query};
use index_vec::IndexVec;

use crate::baseline::{Baseline, CallBaselines};
use crate::blame::Memos;
use crate::gpu::{Fleet, GpuUsage};
use crate::replicas::{CallIndex, ReplicaCalls};
use crate::roles::{Role, Roots};
use crate::slowdowns::{self, Slowdown, SlowdownIndex};
use crate::traces::{HourTraces, Trace};
use gpublame_pool::ReplicaIndex;

/// All that is needed to blame the breaches of one hour.
pub struct HourContext<'a> {
    pub query: &'a Query,
    pub inventory: &'a GpuInventory,
    pub hour: &'a HourTraces,
    /// The hour's number, counted from 1970.
    pub number: i64,
    pub roots: &'a Roots,
    pub work: ReplicaCalls,
    pub usual: CallBaselines,
    pub slowdowns: IndexVec<SlowdownIndex, Slowdown>,
    pub gpus: GpuUsage<'a>,
    /// The hour itself, and its neighbours.
    pub hours: Vec<&'a HourTraces>,
    pub(crate) baseline: Baseline,
    pub(crate) memos: Memos,
    pairing: OnceCell<Pairing>,
}

/// The commonest model of each stage, and the commonest stage of each model.
#[derive(Default)]
struct Pairing {
    models: BTreeMap<Name, Name>,
    stages: BTreeMap<Name, Name>,
}

/// What an [`HourContext`] is made of.
pub struct ContextInputs<'a> {
    pub query: &'a Query,
    pub inventory: &'a GpuInventory,
    /// The hour itself comes first.
    pub hours: Vec<&'a HourTraces>,
    /// These are in the order of time.
    pub fleets: Vec<&'a Fleet>,
    pub work: ReplicaCalls,
    pub baseline: Baseline,
    pub roots: &'a Roots,
    pub number: i64,
}

impl<'a> HourContext<'a> {
    pub fn new(inputs: ContextInputs<'a>) -> Self {
        let ContextInputs { query, inventory, hours, fleets, work, baseline, roots, number } =
            inputs;
        let usual = baseline.usual_for_all(&work);
        let slowdowns = slowdowns::find(&work, &usual);
        let (gpus, memos) =
            (GpuUsage::new(fleets, inventory, &work, &slowdowns.raw), Memos::new(slowdowns.len()));
        HourContext {
            query,
            inventory,
            hour: hours[0],
            number,
            roots,
            work,
            usual,
            slowdowns,
            gpus,
            hours,
            baseline,
            memos,
            pairing: OnceCell::new(),
        }
    }

    /// The traces of the hour that the query selects, and what each is.
    pub fn selected(&self) -> impl Iterator<Item = (&'a Trace, Role)> {
        let (hour, query) = (self.hour, self.query);
        let calls_model = move |trace: &Trace, model: &str| {
            hour.calls[trace.calls()]
                .iter()
                .any(|call| hour.site(call.site).model.as_deref() == Some(model))
        };
        let traces = hour.traces.iter().filter(move |trace| {
            query.window.contains(trace.start_ns)
                && query.admits(hour.labels_of(trace))
                && query.model.as_ref().is_none_or(|model| calls_model(trace, model))
        });
        let role = self.roots.roles(hour, query);
        traces.map(move |trace| (trace, role(trace)))
    }

    pub(crate) fn gpu_of(&self, call: CallIndex) -> Option<Name> {
        self.work.replica_of(call).join.gpu().cloned()
    }

    pub(crate) fn slowdowns_of(
        &self,
        replica: ReplicaIndex,
    ) -> impl Iterator<Item = SlowdownIndex> + use<> {
        let first =
            |replica| self.slowdowns.raw.partition_point(|slowdown| slowdown.replica < replica);
        (first(replica)..first(replica + 1)).map(SlowdownIndex::new)
    }

    fn pairing(&self) -> &Pairing {
        self.pairing.get_or_init(|| {
            let mut counts: BTreeMap<(&Name, &Name), usize> = BTreeMap::new();
            for kind in &self.work.kinds {
                *counts
                    .entry((&kind.stage, &self.work.replicas[kind.replica].model))
                    .or_default() += kind.calls;
            }
            let (mut pairs, mut pairing) = (Vec::from_iter(counts), Pairing::default());
            pairs.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
            for ((stage, model), _) in pairs {
                pairing.models.entry(stage.clone()).or_insert(model.clone());
                pairing.stages.entry(model.clone()).or_insert(stage.clone());
            }
            pairing
        })
    }

    /// The model of a trace's longest call in a stage, or else the stage's commonest.
    pub(crate) fn model_of(&self, trace: &Trace, stage: &Name) -> Option<Name> {
        let calls =
            self.hour.calls[trace.calls()].iter().filter(|call| self.hour.stage_of(call) == stage);
        let own = calls
            .max_by_key(|call| call.duration_ns)
            .and_then(|call| self.hour.site(call.site).model.clone());
        own.or_else(|| self.pairing().models.get(stage).cloned())
    }

    /// A call whose parent was lost has its model's name for a stage. Other traces know the real one.
    pub(crate) fn usual_stage(&self, stage: &Name) -> Name {
        self.pairing().stages.get(stage).unwrap_or(stage).clone()
    }
}
