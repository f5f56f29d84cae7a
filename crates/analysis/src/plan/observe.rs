//! What a plan rests on: the traces, calls and replicas of the window, or of its busiest hours.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use gpublame_store::Table;
use gpublame_telemetry::Values;
use gpublame_telemetry::stats::median;
use gpublame_telemetry::time::{MINUTE, Window, ms, plausible};

use super::graph::{self, Edge, Order};
use crate::blame::Scene;
use crate::reduce::{Name, Site};
use crate::roots::Role;
use crate::work::episodes::{Episode, Symptom};
use crate::work::{Served, weight};
use crate::{Cause, Result, Survey};

/// Hours are read call by call while they hold no more traces than this. Of the others only the counts are.
const MAX_TRACES: usize = 100_000;
/// An episode is an incident from this slowdown, and this many standard errors. Less is the tail of
/// everyday variation, and leaving that out would flatter the model.
const INCIDENT: (f64, f64) = (1.2, 6.0);
/// A minute is an incident outside the models when so many of its verifications, and such a share, breach for that.
const SICK_MINUTE: (usize, f64) = (3, 0.1);

pub struct Call {
    /// Its `replica` is a place among the observed ones.
    pub served: Served,
    /// By the caller's clock, so that calls to different hosts can be put in order.
    pub sent_ns: i64,
    /// How many times slower an incident made its host work and its GPU work.
    pub slowed: [f64; 2],
}

pub struct Trace {
    pub start_ns: i64,
    pub weight: f64,
    /// None if it is only load, and no verification that the query selects.
    pub duration_ms: Option<f64>,
    pub calls: Range<usize>,
    pub edges: Vec<Edge>,
}

pub struct Replica {
    pub model: Name,
    pub process: String,
    /// Its pod or process, if it surely has one machine. With no GPU known, all its models are taken to share one.
    pub machine: Option<Name>,
    pub gpu: Option<Name>,
    pub card: Option<Name>,
    /// Its incidents, each with what it did to host work and to GPU work.
    pub incidents: Vec<(Window, [f64; 2])>,
}

#[derive(Default)]
pub struct Gpu {
    /// Utilisation and traced time, summed over the samples from outside incidents.
    pub busy: f64,
    pub traced: f64,
    pub used_mib: Option<f64>,
    pub usable_mib: Option<f64>,
}

pub struct Observed {
    /// The time that was read call by call.
    pub window: Window,
    /// By start.
    pub traces: Vec<Trace>,
    pub calls: Vec<Call>,
    pub replicas: Vec<Replica>,
    pub gpus: BTreeMap<Name, Gpu>,
    /// The minutes of incidents outside the models.
    pub sick_minutes: BTreeSet<i64>,
    /// The window's other hours, each with its rate of verifications as a multiple of that in `window`.
    pub other_hours: Vec<(Window, f64)>,
    places: BTreeMap<(Site, Vec<Name>), usize>,
}

impl Survey<'_> {
    pub(super) fn observe(&self) -> Result<Observed> {
        let overview = self.overview()?;
        let data = overview
            .scope
            .data_from
            .zip(overview.scope.data_through)
            .map_or(Window::ALL, |(from, through)| Window { since: from.0, until: through.0 + 1 });
        // Each hour's part of the window, and its verifications a nanosecond.
        let mut hours: Vec<(i64, Window, f64)> = Vec::new();
        for hour in
            self.hours(Table::Spans).into_iter().filter(|&hour| plausible(Window::hour(hour).since))
        {
            let (outline, whole) = (self.shelf.outline(hour)?, Window::hour(hour).intersect(data));
            let verifications = outline
                .roots
                .iter()
                .filter(|(root, _)| overview.roots.operations.contains(root))
                .map(|(_, counts)| counts.traces + counts.rootless);
            hours.push((
                hour,
                whole.intersect(self.query.window),
                verifications.sum::<usize>() as f64 / whole.length().max(1) as f64,
            ));
        }
        let count = |some: &[(i64, Window, f64)]| {
            some.iter().map(|(_, window, rate)| rate * window.length() as f64).sum::<f64>()
        };
        let rate = |at: usize| hours[at].2 * hours[at].1.length().min(10 * MINUTE) as f64;
        let busiest = (0..hours.len()).max_by(|&a, &b| rate(a).total_cmp(&rate(b))).unwrap_or(0);
        let mut read = busiest..hours.len().min(busiest + 1);
        while let Some(wider) =
            [read.start.saturating_sub(1)..read.end, read.start..hours.len().min(read.end + 1)]
                .into_iter()
                .filter(|wider| *wider != read && count(&hours[wider.clone()]) <= MAX_TRACES as f64)
                .max_by(|a, b| count(&hours[a.clone()]).total_cmp(&count(&hours[b.clone()])))
        {
            read = wider;
        }
        let own = &hours[read.clone()];
        let own_rate =
            count(own) / own.iter().map(|hour| hour.1.length()).sum::<i64>().max(1) as f64;
        let others =
            hours[..read.start].iter().chain(&hours[read.end..]).filter(|_| own_rate > 0.0);
        let (traces, calls, replicas, gpus, sick_minutes, places) = Default::default();
        let other_hours = others.map(|&(_, window, rate)| (window, rate / own_rate)).collect();
        let mut observed = Observed {
            window: data,
            traces,
            calls,
            replicas,
            gpus,
            sick_minutes,
            other_hours,
            places,
        };
        // The usual order of spans is learnt from whole hours.
        self.visit_with_trees(
            &own.iter().map(|hour| hour.0).collect::<Vec<_>>(),
            Window::ALL,
            |_| Ok(()),
            |scene, ()| {
                observed.add(scene);
                Ok(())
            },
        )?;
        observed.traces.sort_by_key(|trace| trace.start_ns);
        let mut verifications = observed
            .traces
            .iter()
            .filter(|trace| trace.duration_ms.is_some())
            .map(|trace| trace.start_ns);
        observed.window = verifications
            .next()
            .zip(verifications.next_back())
            .map_or(data, |(since, last)| Window { since, until: last + 1 });
        let window = observed.window;
        observed.traces.retain(|trace| window.contains(trace.start_ns));
        Ok(observed)
    }
}

impl Observed {
    fn add(&mut self, scene: &Scene) {
        let (work, hour, order) = (&scene.work, scene.hour, Order::of(scene.hour));
        let mut places = vec![None; work.replicas.len()];
        let mut slowed = vec![[1.0; 2]; work.served.len()];
        let is_incident = |episode: &&Episode| {
            let usual =
                scene.usual[work.replicas[episode.replica].calls[episode.calls.start]].as_ref();
            let spread = usual.map_or(1.0, |usual| {
                if episode.symptom == Symptom::Gpu { usual.alone.spread } else { usual.host.spread }
            });
            let is_clear = episode.calls.len() >= 5
                && episode.ratio.ln() * (episode.calls.len() as f64).sqrt() >= INCIDENT.1 * spread;
            episode.symptom != Symptom::Version && episode.ratio >= INCIDENT.0 && is_clear
        };
        let incidents = || scene.episodes.iter().filter(is_incident);
        for episode in incidents() {
            work.replicas[episode.replica].calls[episode.calls.clone()].iter().for_each(|&call| {
                slowed[call][usize::from(episode.symptom == Symptom::Gpu)] = episode.ratio
            });
        }
        let verifications: BTreeSet<_> = scene
            .selected()
            .filter(|(_, role)| *role == Role::Verification)
            .map(|(trace, _)| trace.id)
            .collect();
        // The verifications that were sampled stand for these already.
        let role = scene.roots.roles(hour, scene.query);
        let is_weighted = hour.traces.iter().any(|trace| weight(hour, trace, scene.query) > 1.0);
        let is_stood_for = |trace| is_weighted && role(trace) == Role::Unsampled;
        let mut minutes: BTreeMap<i64, (usize, usize)> = BTreeMap::new();
        for trace in hour
            .traces
            .iter()
            .filter(|trace| scene.query.window.contains(trace.start_ns) && !trace.odd)
        {
            let is_verification = verifications.contains(&trace.id);
            if !is_verification && (trace.calls().is_empty() || is_stood_for(trace)) {
                continue;
            }
            let (first, (edges, sent)) = (self.calls.len(), graph::compile(scene, &order, trace));
            for (at, sent_ns) in trace.calls().filter_map(|call| work.place(call)).zip(sent) {
                let replica = *places[work.served[at].replica]
                    .get_or_insert_with(|| self.place(&work.replicas[work.served[at].replica]));
                self.calls.push(Call {
                    served: Served { replica, ..work.served[at].clone() },
                    sent_ns,
                    slowed: slowed[at],
                });
            }
            let duration_ms = is_verification.then(|| ms(trace.duration_ns));
            self.traces.push(Trace {
                start_ns: trace.start_ns,
                weight: weight(hour, trace, scene.query),
                duration_ms,
                calls: first..self.calls.len(),
                edges,
            });
            if is_verification {
                let is_sick = |blame: crate::blame::Blame| {
                    blame.model.is_none()
                        && blame.finding.cause == Cause::NotGpu
                        && !blame.finding.everyday
                        && blame.cured_ms < ms(trace.duration_ns)
                };
                let minute = minutes.entry(trace.start_ns / MINUTE).or_default();
                *minute = (
                    minute.0
                        + usize::from(
                            trace.duration_ns > scene.query.budget_ns
                                && is_sick(scene.blame(trace)),
                        ),
                    minute.1 + 1,
                );
            }
        }
        self.sick_minutes.extend(
            minutes
                .into_iter()
                .filter(|(_, (sick, all))| {
                    *sick >= SICK_MINUTE.0 && *sick as f64 >= SICK_MINUTE.1 * *all as f64
                })
                .map(|(minute, _)| minute),
        );
        for (episode, replica) in
            incidents().filter_map(|episode| Some((episode, places[episode.replica]?)))
        {
            let during = Window { since: episode.during.0, until: episode.during.1 }
                .intersect(Window::hour(scene.number));
            self.replicas[replica].incidents.push((
                during,
                if episode.symptom == Symptom::Gpu {
                    [1.0, episode.ratio]
                } else {
                    [episode.ratio, 1.0]
                },
            ));
        }
        for name in
            work.replicas.iter().filter_map(|replica| replica.join.gpu()).collect::<BTreeSet<_>>()
        {
            let gpu = self.gpus.entry(name.clone()).or_default();
            if let Some(response) = scene.watch.usual_response(name) {
                (gpu.busy, gpu.traced) =
                    (gpu.busy + response.overall * response.support, gpu.traced + response.support);
            }
            let own = Window::hour(scene.number).intersect(scene.query.window);
            let samples = scene.watch.readings(name).spread(own.since, own.until, 100);
            let used = median(
                samples.iter().filter_map(|sample| sample.get(gpublame_telemetry::Field::VramUsed)),
            );
            gpu.used_mib = used.into_iter().chain(gpu.used_mib).reduce(f64::max);
            gpu.usable_mib = samples.iter().find_map(Values::usable_mib).or(gpu.usable_mib);
        }
    }

    fn place(&mut self, replica: &crate::work::Replica) -> usize {
        *self.places.entry((replica.site.clone(), replica.join.gpus.clone())).or_insert_with(|| {
            let (model, process, gpu, card) = (
                replica.model.clone(),
                replica.site.process(),
                replica.join.gpu().cloned(),
                replica.card.clone(),
            );
            let machine = replica
                .site
                .is_one_machine()
                .then(|| format!("{} {}", replica.site.service, replica.name).into());
            self.replicas.push(Replica { model, process, machine, gpu, card, incidents: vec![] });
            self.replicas.len() - 1
        })
    }

    pub fn met_incident(&self, trace: &Trace) -> bool {
        self.sick_minutes.contains(&(trace.start_ns / MINUTE))
            || self.calls[trace.calls.clone()].iter().any(|call| call.slowed != [1.0; 2])
    }

    pub fn verifications(&self) -> impl Iterator<Item = &Trace> {
        self.traces.iter().filter(|trace| trace.duration_ms.is_some())
    }
}
