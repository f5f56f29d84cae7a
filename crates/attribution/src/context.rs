//! An hour with the calls and GPU samples around it, held against its reference.

use std::collections::BTreeMap;

use gpublame_pool::ReplicaIndex;
use gpublame_trace::{GpuInventory, Name, Query};
use index_vec::IndexVec;

use crate::baseline::CallBaselines;
use crate::gpu::{Fleet, GpuUsage};
use crate::history::Reference;
use crate::replicas::{CallIndex, ReplicaCalls};
use crate::roles::{Role, Roots};
use crate::shifts::{self, Shift, Sources};
use crate::slowdowns::{self, Slowdown, SlowdownIndex, Symptom};
use crate::traces::{HourTraces, Trace};

/// All that has moved in one hour. It is made once, and never changes.
pub struct HourContext<'a> {
    pub query: &'a Query,
    pub inventory: &'a GpuInventory,
    pub hour: &'a HourTraces,
    /// The hour's number, counted from 1970.
    pub number: i64,
    pub roots: &'a Roots,
    pub reference: &'a Reference,
    pub work: ReplicaCalls,
    pub usual: CallBaselines,
    /// They are in the order of their replicas.
    pub slowdowns: IndexVec<SlowdownIndex, Slowdown>,
    /// The index of each replica's first slowdown, and then their number.
    first_slowdowns: Vec<usize>,
    pub shifts: Vec<Shift>,
    pub gpus: GpuUsage<'a>,
    /// The hour itself, and then its neighbours.
    pub hours: Vec<&'a HourTraces>,
    /// The commonest model of each stage, and the commonest stage of each model.
    pub(crate) model_by_stage: BTreeMap<Name, Name>,
    pub(crate) stage_by_model: BTreeMap<Name, Name>,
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
    pub reference: &'a Reference,
    pub roots: &'a Roots,
    pub number: i64,
}

/// Each pair of a stage and a model, those with most calls last.
fn pairs(work: &ReplicaCalls) -> Vec<(Name, Name)> {
    let mut counts: BTreeMap<(&Name, &Name), usize> = BTreeMap::new();
    for kind in &work.kinds {
        *counts.entry((&kind.stage, &work.replicas[kind.replica].model)).or_default() += kind.calls;
    }
    let mut pairs = Vec::from_iter(counts.into_iter().rev());
    pairs.sort_by_key(|(_, count)| *count);
    pairs.into_iter().map(|((stage, model), _)| (stage.clone(), model.clone())).collect()
}

impl<'a> HourContext<'a> {
    pub fn new(inputs: ContextInputs<'a>) -> Self {
        let ContextInputs { query, inventory, hours, fleets, work, reference, roots, number } =
            inputs;
        let usual = CallBaselines::of(&work, reference);
        let gpus = GpuUsage::new(fleets, inventory, &reference.gpus, &work);
        let mut slowdowns = slowdowns::find(&work, &usual, reference);
        let sources = Sources {
            hours: &hours,
            work: &work,
            usual: &usual,
            reference,
            slowdowns: &slowdowns,
            gpus: &gpus,
        };
        let shifts = shifts::find(sources);
        slowdowns.extend(slowdowns::in_parallel(&work, &usual, &slowdowns, &shifts));
        slowdowns.sort_by_key(|slowdown| slowdown.replica);
        let before =
            |replica| slowdowns.partition_point(|slowdown| slowdown.replica.index() < replica);
        let pairs = pairs(&work);
        HourContext {
            stage_by_model: pairs.iter().cloned().map(|(stage, model)| (model, stage)).collect(),
            model_by_stage: pairs.into_iter().collect(),
            first_slowdowns: (0..=work.replicas.len()).map(before).collect(),
            slowdowns: slowdowns.into(),
            hour: hours[0],
            query,
            inventory,
            number,
            roots,
            reference,
            work,
            usual,
            shifts,
            gpus,
            hours,
        }
    }

    /// The traces of the hour that the query selects, and what each is.
    pub fn selected(&self) -> impl Iterator<Item = (&'a Trace, Role)> {
        let (hour, query) = (self.hour, self.query);
        let calls_model = move |trace: &Trace, model: &str| {
            hour.calls_of(trace)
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
        let first = &self.first_slowdowns[replica.index()..];
        (first[0]..first[1]).map(SlowdownIndex::new)
    }

    /// The slowdown that a call is part of, on top of any lasting change.
    pub(crate) fn slowdown_of(&self, call: CallIndex, symptom: Symptom) -> Option<SlowdownIndex> {
        self.slowdowns_of(self.work.served[call].replica).find(|&id| {
            let slowdown = &self.slowdowns[id];
            slowdown.symptom == symptom
                && slowdown.change.is_none()
                && slowdown.calls.contains(&self.work.turn(call))
        })
    }
}
