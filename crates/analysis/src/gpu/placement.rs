//! Which services run on GPUs, and on which GPU each process runs that no label ties to one.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_store::Snapshot;
use gpublame_telemetry::conventions::Mapping;
use gpublame_telemetry::time::Window;
use gpublame_telemetry::{Field, Text};
use gpublame_trace::{
    JoinedBy, ModelEvidence, Name, Roster, Site, SiteKey, SpanRow, Vocabulary, busy,
};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::Fleet;
use super::behaviour::{self, Activity, Sample};
use crate::Result;
use crate::reduce::MARGIN_NS;
use crate::scan::Spans;

/// The most processes and the most GPUs that are compared in one hour. With more, none is.
const MAX_COMPARED: usize = 256;

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Placement {
    pub models: ModelEvidence,
    /// The GPU of each process that was found by its behaviour.
    pub gpus: BTreeMap<Site, Name>,
}

/// Whether labels tie a process to one GPU, or name one that has no samples.
fn is_labelled(site: &Site, roster: &Roster, time_ns: i64) -> bool {
    let join = roster.join(site, time_ns);
    site.gpu_uuid.is_some()
        || (join.by != JoinedBy::OnlyGpu
            && join.gpu().is_some_and(|gpu| roster.gpus.contains_key(gpu)))
}

impl Placement {
    /// What an hour shows. Spans' times are read only if labels leave a GPU or a model's replica over.
    pub fn of(
        snapshot: &Snapshot,
        number: i64,
        roster: &Roster,
        mapping: &Mapping,
    ) -> Result<Placement> {
        let (hour, mut vocabulary) = (Window::hour(number), Vocabulary::new(mapping));
        let middle = hour.since.midpoint(hour.until);
        let (mut placement, mut held, mut has_loose_model) =
            (Placement::default(), BTreeSet::new(), false);
        for (site, states_model) in sites(snapshot, hour, &mut vocabulary)? {
            let gpus = roster.join(&site, middle).gpus;
            if roster.shows_holding(&site, middle) || (states_model && gpus.len() == 1) {
                placement.models.on_gpus.insert(site.service.clone());
                held.extend(gpus);
            } else {
                has_loose_model |= states_model;
            }
            placement.models.stating.extend(states_model.then_some(site.service));
        }
        let around = hour.widened(MARGIN_NS);
        let sampled = roster
            .gpus
            .iter()
            .filter(|(_, gpu)| gpu.seen.0 < around.until && gpu.seen.1 >= around.since);
        let sampled = Vec::from_iter(sampled.map(|(name, _)| name));
        if sampled.len() <= MAX_COMPARED
            && sampled.iter().any(|&gpu| has_loose_model || !held.contains(gpu))
        {
            placement.add_by_behaviour(snapshot, around, roster, vocabulary)?;
        }
        Ok(placement)
    }

    fn add_by_behaviour(
        &mut self,
        snapshot: &Snapshot,
        window: Window,
        roster: &Roster,
        vocabulary: Vocabulary,
    ) -> Result<()> {
        let mut by_key = FxHashMap::<SiteKey, Vec<(i64, i64)>>::default();
        let vocabulary = Spans::read(snapshot, vocabulary, window)?.for_each(|rows, vocabulary| {
            busy::stretches(rows, vocabulary, |site, start, end| {
                by_key.entry(site).or_default().push((start, end))
            });
        });
        if by_key.len() > MAX_COMPARED {
            return Ok(());
        }
        let processes: BTreeMap<Site, Activity> = by_key
            .into_iter()
            .map(|(key, busy)| (key.site(&vocabulary), Activity::of(busy, window)))
            .collect();
        let mut gpus = BTreeMap::<Name, Vec<Sample>>::new();
        for hour in window.hours() {
            for (name, series) in Fleet::read(snapshot, hour, true)?.gpus {
                let sample = |row| {
                    Some(Sample { time_ns: series.times[row], util: series.get(row, Field::Util)? })
                };
                gpus.entry(name)
                    .or_default()
                    .extend(series.between(window.since, window.until).filter_map(sample));
            }
        }
        let (activities, samples) =
            (Vec::from_iter(processes.values()), Vec::from_iter(gpus.values().map(Vec::as_slice)));
        let middle = window.since.midpoint(window.until);
        for (at, site) in
            processes.keys().enumerate().filter(|(_, site)| !is_labelled(site, roster, middle))
        {
            if let Some(gpu) =
                behaviour::gpu_of(at, &activities, &samples).and_then(|gpu| gpus.keys().nth(gpu))
            {
                self.models.on_gpus.insert(site.service.clone());
                self.gpus.insert(site.clone(), gpu.clone());
            }
        }
        Ok(())
    }

    /// Adds what another hour shows and this one does not.
    pub fn fill_in(&mut self, other: Placement) {
        self.models.on_gpus.extend(other.models.on_gpus);
        self.models.stating.extend(other.models.stating);
        for (site, gpu) in other.gpus {
            self.gpus.entry(site).or_insert(gpu);
        }
    }
}

/// Where the spans of a window ran, and whether some span there names a model.
fn sites(
    snapshot: &Snapshot,
    window: Window,
    vocabulary: &mut Vocabulary,
) -> Result<BTreeSet<(Site, bool)>> {
    let mut pairs = FxHashSet::default();
    snapshot.labels(window, |labels| {
        pairs.extend(
            labels.distinct().map(|sets| sets.map(|set| vocabulary.place(Text::Attributes, set))),
        );
    })?;
    let (name, mut keys) = (vocabulary.place(Text::Name, ""), FxHashSet::default());
    for [attributes, resource] in pairs {
        let service = vocabulary.sets[resource as usize].get("service.name").cloned();
        let service =
            vocabulary.place(Text::Service, service.as_deref().unwrap_or("unknown_service"));
        let row = SpanRow { name, service, attributes, resource, ..Default::default() };
        keys.insert((SiteKey::of(&row, vocabulary), vocabulary.names_its_model(&row)));
    }
    Ok(keys.into_iter().map(|(key, states_model)| (key.site(vocabulary), states_model)).collect())
}
