//! Which services run on GPUs, and on which GPU each process runs that no label ties to one.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_attribution::gpu::Placement;
use gpublame_attribution::gpu::behaviour::{self, Activity, Sample};
use gpublame_attribution::traces::MARGIN_NS;
use gpublame_store::Snapshot;
use gpublame_telemetry::conventions::Mapping;
use gpublame_telemetry::time::Window;
use gpublame_telemetry::{Field, Text};
use gpublame_trace::{
    GpuInventory, Interner, JoinedBy, Name, ReplicaId, ReplicaKey, SpanRow, busy,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Result;
use crate::fleets::read_fleet;
use crate::scan::Spans;

/// The most processes and the most GPUs that are compared in one hour. With more, none is.
const MAX_COMPARED: usize = 256;

/// Whether labels tie a process to one GPU, or name one that has no samples.
fn is_labelled(site: &ReplicaId, inventory: &GpuInventory, time_ns: i64) -> bool {
    let join = inventory.join(site, time_ns);
    site.gpu_uuid.is_some()
        || (join.by != JoinedBy::OnlyGpu
            && join.gpu().is_some_and(|gpu| inventory.gpus.contains_key(gpu)))
}

/// What an hour shows. Spans' times are read only if labels leave a model's replica over, or a GPU at work.
pub fn of_hour(
    snapshot: &Snapshot,
    number: i64,
    inventory: &GpuInventory,
    at_work: &BTreeSet<Name>,
    mapping: &Mapping,
) -> Result<Placement> {
    let (hour, mut interner) = (Window::hour(number), Interner::new(mapping));
    let middle = hour.since.midpoint(hour.until);
    let (mut placement, mut held, mut has_loose_model) =
        (Placement::default(), BTreeSet::new(), false);
    for (site, states_model) in sites(snapshot, hour, &mut interner)? {
        let gpus = inventory.join(&site, middle).gpus;
        if inventory.shows_holding(&site, middle) || (states_model && gpus.len() == 1) {
            placement.models.on_gpus.insert(site.service.clone());
            held.extend(gpus);
        } else {
            has_loose_model |= states_model;
        }
        placement.models.stating.extend(states_model.then_some(site.service));
    }
    let around = hour.widened(MARGIN_NS);
    let sampled = inventory
        .gpus
        .iter()
        .filter(|(_, gpu)| gpu.seen.0 < around.until && gpu.seen.1 >= around.since);
    let sampled = Vec::from_iter(sampled.map(|(name, _)| name));
    let is_left_over = |&gpu: &&Name| at_work.contains(gpu) && !held.contains(gpu);
    if (1..=MAX_COMPARED).contains(&sampled.len())
        && (has_loose_model || sampled.iter().any(is_left_over))
    {
        add_by_behaviour(&mut placement, snapshot, around, inventory, interner)?;
    }
    Ok(placement)
}

fn add_by_behaviour(
    placement: &mut Placement,
    snapshot: &Snapshot,
    window: Window,
    inventory: &GpuInventory,
    interner: Interner,
) -> Result<()> {
    let mut by_key = FxHashMap::<ReplicaKey, Vec<(i64, i64)>>::default();
    let interner =
        Spans::read(snapshot, interner, window)?.for_each_request(|rows, _, interner| {
            busy::stretches(rows, interner, |site, start, end| {
                by_key.entry(site).or_default().push((start, end))
            });
        });
    if by_key.len() > MAX_COMPARED {
        return Ok(());
    }
    let processes: BTreeMap<ReplicaId, Activity> = by_key
        .into_iter()
        .map(|(key, busy)| (key.site(&interner), Activity::of(busy, window)))
        .collect();
    let mut gpus = BTreeMap::<Name, Vec<Sample>>::new();
    for hour in window.hours() {
        for (name, series) in read_fleet(snapshot, hour)?.gpus {
            let sample = |row| {
                Some(Sample { time_ns: series.times[row], util: series.get(row, Field::Util)? })
            };
            gpus.entry(name).or_default().extend(series.between(window).filter_map(sample));
        }
    }
    let (activities, samples) =
        (Vec::from_iter(processes.values()), Vec::from_iter(gpus.values().map(Vec::as_slice)));
    let middle = window.since.midpoint(window.until);
    for (at, site) in
        processes.keys().enumerate().filter(|(_, site)| !is_labelled(site, inventory, middle))
    {
        if let Some(gpu) =
            behaviour::gpu_of(at, &activities, &samples).and_then(|gpu| gpus.keys().nth(gpu))
        {
            placement.models.on_gpus.insert(site.service.clone());
            placement.gpus.insert(site.clone(), gpu.clone());
        }
    }
    Ok(())
}

/// Adds what another hour shows and this one does not.
pub fn fill_in(placement: &mut Placement, other: Placement) {
    placement.models.on_gpus.extend(other.models.on_gpus);
    placement.models.stating.extend(other.models.stating);
    for (site, gpu) in other.gpus {
        placement.gpus.entry(site).or_insert(gpu);
    }
}

/// Where the spans of a window ran, and whether some span there names a model.
fn sites(
    snapshot: &Snapshot,
    window: Window,
    interner: &mut Interner,
) -> Result<BTreeSet<(ReplicaId, bool)>> {
    let mut pairs = FxHashSet::default();
    snapshot.labels(window, |labels| {
        pairs.extend(
            labels.distinct().map(|sets| sets.map(|set| interner.place(Text::Attributes, set))),
        );
    })?;
    let (name, mut keys) = (interner.place(Text::Name, ""), FxHashSet::default());
    for [attributes, resource] in pairs {
        let service = interner.sets[resource as usize].get("service.name").cloned();
        let service =
            interner.place(Text::Service, service.as_deref().unwrap_or("unknown_service"));
        let row = SpanRow { name, service, attributes, resource, ..Default::default() };
        keys.insert((ReplicaKey::of(&row, interner), interner.names_its_model(&row)));
    }
    Ok(keys.into_iter().map(|(key, states_model)| (key.site(interner), states_model)).collect())
}
