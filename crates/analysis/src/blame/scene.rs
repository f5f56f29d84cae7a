//! An hour with the calls, baselines and GPU samples around it.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use super::{Finding, Watch, hops, load, pools};
use crate::Query;
use crate::gpu::{Fleet, Roster};
use crate::reduce::{Hour, Name, Trace};
use crate::roots::{Role, Roots};
use crate::work::Work;
use crate::work::baseline::{Baseline, Usuals};
use crate::work::episodes::{self, Episode};

/// An hour with all that surrounds it.
pub struct Scene<'a> {
    pub query: &'a Query,
    pub roster: &'a Roster,
    pub hour: &'a Hour,
    /// The hour itself, and its neighbours.
    pub(super) hours: Vec<&'a Hour>,
    pub work: Work,
    pub(super) baseline: Baseline,
    /// By call, as in `work`.
    pub usual: Usuals,
    pub episodes: Vec<Episode>,
    pub(super) findings: Vec<OnceCell<Finding>>,
    pub watch: Watch<'a>,
    pub roots: &'a Roots,
    /// The hour's number.
    pub number: i64,
    pub(super) hops: OnceCell<hops::Hops>,
    pub(super) pools: pools::Pools,
    pub(super) traffic: OnceCell<load::Traffic>,
    /// The commonest model of each stage, and stage of each model.
    stage_models: OnceCell<Vec<(Name, Name)>>,
}

/// What a [`Scene`] is made of.
pub struct Setting<'a> {
    pub query: &'a Query,
    pub roster: &'a Roster,
    /// The hour itself first.
    pub hours: Vec<&'a Hour>,
    /// In the order of time.
    pub fleets: Vec<&'a Fleet>,
    pub work: Work,
    pub baseline: Baseline,
    pub roots: &'a Roots,
    pub number: i64,
}

impl<'a> Scene<'a> {
    pub fn new(
        Setting { query, roster, hours, fleets, work, baseline, roots, number }: Setting<'a>,
    ) -> Self {
        let usual = baseline.usual_for_all(&work);
        let episodes = episodes::find(&work, &usual);
        Scene {
            query,
            roster,
            hour: hours[0],
            hours,
            watch: Watch::new(fleets, roster, &work, &episodes),
            findings: vec![OnceCell::new(); episodes.len()],
            work,
            baseline,
            usual,
            episodes,
            roots,
            number,
            hops: OnceCell::new(),
            pools: Default::default(),
            traffic: OnceCell::new(),
            stage_models: OnceCell::new(),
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

    pub(super) fn gpu_of(&self, call: usize) -> Option<Name> {
        self.work.replicas[self.work.served[call].replica].join.gpu().cloned()
    }

    /// Each stage with each of its models, the commonest first.
    fn stage_models(&self) -> &[(Name, Name)] {
        self.stage_models.get_or_init(|| {
            let mut counts: BTreeMap<(&Name, &Name), usize> = BTreeMap::new();
            for kind in &self.work.kinds {
                *counts
                    .entry((&kind.stage, &self.work.replicas[kind.replica].model))
                    .or_default() += kind.calls;
            }
            let mut pairs: Vec<_> = counts.into_iter().collect();
            pairs.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
            pairs.into_iter().map(|((stage, model), _)| (stage.clone(), model.clone())).collect()
        })
    }

    pub(super) fn model_of(&self, trace: &Trace, stage: &Name) -> Option<Name> {
        let calls =
            self.hour.calls[trace.calls()].iter().filter(|call| self.hour.stage_of(call) == stage);
        let own = calls
            .max_by_key(|call| call.duration_ns)
            .and_then(|call| self.hour.site(call.site).model.clone());
        own.or_else(|| {
            self.stage_models().iter().find(|pair| pair.0 == *stage).map(|pair| pair.1.clone())
        })
    }

    /// A call whose parent was lost has its model's name for a stage. Other traces know the real one.
    pub(super) fn usual_stage(&self, stage: &Name) -> Name {
        self.stage_models()
            .iter()
            .find(|pair| pair.1 == *stage)
            .map_or(stage, |pair| &pair.0)
            .clone()
    }
}
