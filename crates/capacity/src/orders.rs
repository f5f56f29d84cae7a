//! The GPUs that hold the objective at each load, with a range: at multiples of the usual peak, in a surge, and on a day ahead.

use gpublame_pool::cluster::Cluster;
use gpublame_telemetry::stats::rounded;
use gpublame_telemetry::time::{MINUTE, Time};
use rayon::prelude::*;

use crate::forecast::{CAPACITY_ERROR, FOUR_IN_FIVE};
use crate::incidents::Overload;
use crate::search::{Fewest, Hopeless, Search, Trials};
use crate::{Basis, Order, SurgeOrder, purchase};

/// The multiples of the usual peak that every plan has an order for.
const LOADS: [f64; 4] = [1.0, 1.5, 2.0, 3.0];

/// The fewest pods for one load.
pub struct Sized<'a> {
    pub trials: Trials<'a>,
    pub fewest: Result<Fewest, Hopeless>,
    /// The fewest and the most GPUs that the load may turn out to need.
    range: Option<[usize; 2]>,
}

/// Sizes one cluster for many loads.
pub struct Sizer<'a> {
    pub basis: &'a Basis<'a>,
    pub search: &'a Search<'a>,
    /// The fleet of today, and that fleet as the question changed it.
    pub present: &'a Cluster,
    pub cluster: &'a Cluster,
}

impl<'a> Sizer<'a> {
    /// Each deployment's pods, as far as blame advised some for it.
    fn advised<'o>(&self, overloads: impl Iterator<Item = &'o Overload> + Clone) -> Vec<usize> {
        let pods = |deployment: &Vec<usize>| {
            let own = overloads.clone().filter(|it| {
                it.place.among(self.cluster).is_some_and(|at| deployment.contains(&at))
            });
            own.filter_map(|overload| overload.replicas_needed).max().unwrap_or(0)
        };
        self.cluster.deployments().iter().map(pods).collect()
    }

    /// `loads` are multiples of the search's peak: the least that the load may be, the load, and the most.
    fn size<'s>(&self, search: &'s Search<'s>, loads: [f64; 3], at_least: &[usize]) -> Sized<'s> {
        let trials = search.trials(loads[1]);
        let fewest = trials.fewest(self.cluster, at_least);
        let range = fewest.as_ref().ok().map(|fewest| {
            let gpus =
                |pods: &[usize]| self.cluster.with_pods(&self.cluster.deployments(), pods).gpus();
            let (fewer, more) = rayon::join(
                || search.trials(loads[0]).shrunk(self.cluster, &fewest.pods, at_least).0,
                || search.trials(loads[2]).grown(self.cluster, &fewest.pods),
            );
            let ends = [gpus(&fewer), gpus(&more.map_or(fewest.pods.clone(), |(pods, _)| pods))];
            let of_rivals =
                self.basis.rivals.iter().filter_map(|rival| rival.gpus_for(loads[1], at_least));
            of_rivals.fold(ends, |[fewest, most], gpus| [fewest.min(gpus), most.max(gpus)])
        });
        Sized { trials, fewest, range }
    }

    /// A load, between what another peak and another replay may make of it.
    fn around(&self, load: f64) -> [f64; 3] {
        let error = self.basis.peak.arrivals().max(1.0).sqrt().recip().hypot(CAPACITY_ERROR);
        [-1.0, 0.0, 1.0].map(|side| load * (side * FOUR_IN_FIVE * error).exp())
    }

    /// For a multiple of the window's peak, between the least and the most that it may be.
    pub fn for_peak(&self, [least, load, most]: [f64; 3]) -> Sized<'a> {
        // Blame's advice is for the window's own load, on the fleet as it was.
        let is_advised =
            load >= 1.0 / crate::warnings::SEEN && self.basis.question.keeps_the_speeds();
        let at_least =
            self.advised(self.basis.observed.incidents.undersized.iter().filter(|_| is_advised));
        self.size(self.search, [self.around(least)[0], load, self.around(most)[2]], &at_least)
    }

    /// Each multiple of the usual peak, in order, with its pods.
    pub fn for_each_load(&self) -> Vec<(f64, Sized<'a>)> {
        let mut loads = Vec::from_iter(LOADS.into_iter().chain(self.basis.question.load));
        // The highest load takes longest, and so begins first.
        loads.sort_by(|a, b| b.total_cmp(a));
        loads.dedup();
        let size = |load: f64| (load, self.for_peak([load * self.basis.usual_load(); 3]));
        let mut all: Vec<_> = loads.into_par_iter().map(size).collect();
        all.reverse();
        // Each search has its own luck. What holds a higher load holds a lower one too.
        for higher in (1..all.len()).rev() {
            let Ok(enough) = all[higher].1.fewest.clone() else { continue };
            if let Sized { fewest: Ok(own), range: Some(range), .. } = &mut all[higher - 1].1
                && own.cluster.gpus() > enough.cluster.gpus()
            {
                range[0] = range[0].min(enough.cluster.gpus());
                *own = enough;
            }
        }
        all
    }

    /// With one more pod in each deployment, any one pod may be lost.
    pub fn with_spare(&self, fewest: &Fewest) -> Cluster {
        purchase::resized(self.cluster, &Vec::from_iter(fewest.pods.iter().map(|pods| pods + 1)))
    }

    pub fn limited_by(&self, sized: &Sized) -> Option<String> {
        Some(self.present.name(sized.fewest.as_ref().err()?.limited_by?).into())
    }

    /// `load` is what the order is called by, as a multiple of the usual peak.
    pub fn order(&self, load: f64, sized: &Sized) -> Order {
        let purchase =
            |cluster: &Cluster| self.basis.purchase(self.present, cluster, sized.trials.load);
        let fewest = sized.fewest.as_ref().ok();
        Order {
            load,
            verifications_a_second: rounded(sized.trials.rate()),
            fewest: fewest.map(|fewest| purchase(&fewest.cluster)),
            gpus_range: sized.range,
            with_spare: fewest.map(|fewest| purchase(&self.with_spare(fewest))),
            limited_by: self.limited_by(sized),
        }
    }

    /// What it would take to hold a surge like the window's worst.
    pub fn for_surge(&self) -> Option<SurgeOrder> {
        let (surge, traffic) = self.basis.surge.as_ref()?;
        let search = Search { peak: &traffic.within(surge.during.widened(MINUTE)), ..*self.search };
        let sized = self.size(&search, self.around(1.0), &self.advised([*surge].into_iter()));
        let calls =
            search.peak.arrivals_a_ms() / self.basis.peak.arrivals_a_ms() / self.basis.usual_load();
        Some(SurgeOrder {
            model: surge.place.model.clone(),
            since: Time(surge.during.since),
            until: Time(surge.during.until),
            order: self.order(rounded(calls), &sized),
        })
    }
}

impl Basis<'_> {
    /// The GPUs that a multiple of the window's peak takes, by this model of the pools.
    fn gpus_for(&self, load: f64, at_least: &[usize]) -> Option<usize> {
        let simulation = self.simulation();
        let search = Search { simulation: &simulation, peak: &self.peak, target: self.target() };
        Some(search.trials(load).fewest(&self.as_asked().ok()?, at_least).ok()?.cluster.gpus())
    }
}
