//! From what was learnt and what is asked to an answer.

use gpublame_telemetry::stats::rounded;
use rayon::prelude::*;

use crate::result::*;
use crate::search::{Edge, Fewest, Hopeless, Search};
use crate::simulation::{Simulation, percentiles};
use crate::{Basis, Observed, Result, held_out, order, warnings, words};
use gpublame_pool::cluster::{Cluster, NO_LIMIT};
use gpublame_pool::engine::{Outcome, Rules};

/// The points of a model's curve, as multiples of the highest load that holds, and the arrivals of each.
const CURVE: [f64; 7] = [0.15, 0.4, 0.6, 0.8, 1.0, 1.12, 1.25];
const CURVE_RUN: usize = 6000;

type Sized = std::result::Result<Fewest, Hopeless>;

/// A plan in the making.
struct Planner<'a> {
    basis: &'a Basis<'a>,
    simulation: &'a Simulation<'a>,
    search: Search<'a>,
    present: Cluster,
    load: f64,
}

/// Answers a question. `quiet` is a quiet stretch from outside the hours that the plan rests on.
pub fn plan(basis: &Basis, quiet: Option<&Observed>) -> Result<Plan> {
    let simulation = basis.simulation();
    let planner = Planner {
        basis,
        simulation: &simulation,
        search: Search { simulation: &simulation, peak: &basis.peak, target: basis.target() },
        present: basis.present(),
        load: basis.question.load.unwrap_or(1.0),
    };
    let ((mut back_test, held_out), plan) =
        rayon::join(|| (basis.replay().test(), held_out::test(basis, quiet)), || planner.plan());
    let (mut plan, overload) = plan?;
    back_test.holds &= held_out.as_ref().is_none_or(|test| test.holds);
    plan.back_test = BackTest { held_out, ..back_test };
    if let Some(headroom) =
        plan.headroom.as_mut().filter(|_| plan.fleet.is_guessed || !plan.back_test.holds)
    {
        headroom.gpus_to_give_back = 0;
    }
    plan.warnings =
        [basis.warnings.clone(), plan.warnings.clone(), warnings::of(basis, &plan)].concat();
    plan.verdict = words::verdict(&plan, &overload, basis.query.objective);
    Ok(plan)
}

impl Planner<'_> {
    /// Also gives what would be overloaded, as a sentence's end.
    fn plan(&self) -> Result<(Plan, String)> {
        let (basis, question) = (self.basis, self.basis.question);
        let (mut cluster, mut warnings) = (self.present.clone(), Vec::new());
        let colocations = question.change(&mut cluster, basis.observed, &mut warnings)?;
        let (sized, edge) = rayon::join(
            || self.size_each_load(&cluster),
            || question.is_open().then(|| self.search.headroom(&cluster)),
        );
        let asked = sized.iter().find(|(load, _)| *load == self.load).map(|(_, sized)| sized);
        let asked = asked.filter(|_| question.is_open() || question.target_breach_rate.is_some());
        if let Some(Ok(fewest)) = asked.filter(|_| !question.is_open()) {
            cluster = self.as_asked(fewest);
        }

        let reach = self.reach(&cluster, self.load);
        let (predicted, mut outcome) =
            self.simulation.predict(&cluster, &basis.traffic, self.load, &reach);
        let mut models = Vec::from_iter(
            (0..cluster.model_count).map(|at| self.model(&cluster, at, &mut outcome)),
        );
        let (sizing, gpus) = (asked.map(|sized| self.sizing(sized)), cluster.gpus());
        let headroom = edge.map(|edge| {
            self.add_limits(&cluster, edge.as_ref(), &mut models);
            let needed = sizing.as_ref().and_then(|sizing| sizing.gpus);
            Headroom {
                load: edge.as_ref().map(|edge| (edge.load * 100.0).floor() / 100.0),
                first_to_give_out: edge.as_ref().map(|edge| cluster.name(edge.gives_out).into()),
                gpus_to_give_back: needed.map_or(0, |needed| gpus.saturating_sub(needed)),
                not_a_capacity_problem: matches!(
                    asked,
                    Some(Err(Hopeless { limited_by: None, .. }))
                ),
            }
        });
        // A headroom is a claim about the load at which it ends.
        let furthest = headroom.as_ref().and_then(|it| it.load).map_or(1.0, |load| load.max(1.0));
        let plan = Plan {
            warnings,
            load: self.load,
            budget_ms: self.simulation.budget_ms,
            verifications_a_second: rounded(self.load * basis.traffic.rate()),
            peak_verifications_a_second: rounded(self.load * basis.peak.rate()),
            assumed_sample_rate: (basis.scale > 1.0).then(|| rounded(basis.scale.recip())),
            predicted,
            models,
            gpus,
            cost: basis.cost(&cluster, self.load),
            headroom,
            sizing,
            colocations,
            fleet: basis.fleet(&self.present),
            reach: rounded(
                furthest * reach[..cluster.model_count].iter().copied().fold(0.0, f64::max),
            ),
            limits: words::limits(&cluster),
            orders: sized.iter().map(|(load, sized)| self.order(*load, sized)).collect(),
            ..Plan::default()
        };
        Ok((plan, words::overload(&cluster, &outcome)))
    }

    fn size_each_load(&self, cluster: &Cluster) -> Vec<(f64, Sized)> {
        let mut loads = [&order::LOADS[..], &[self.load]].concat();
        loads.sort_by(f64::total_cmp);
        loads.dedup();
        loads.into_par_iter().map(|load| (load, self.search.fewest(cluster, load))).collect()
    }

    fn as_asked(&self, fewest: &Fewest) -> Cluster {
        match self.basis.question.with_spare {
            true => order::with_spare(&fewest.cluster),
            false => fewest.cluster.clone(),
        }
    }

    fn limited_by(&self, sized: &Sized) -> Option<String> {
        Some(self.present.name(sized.as_ref().err()?.limited_by?).into())
    }

    fn order(&self, load: f64, sized: &Sized) -> Order {
        let purchase = |cluster: &Cluster| self.basis.purchase(&self.present, cluster, load);
        let fewest = sized.as_ref().ok().map(|fewest| &fewest.cluster);
        Order {
            load,
            fewest: fewest.map(purchase),
            with_spare: fewest.map(|cluster| purchase(&order::with_spare(cluster))),
            limited_by: self.limited_by(sized),
        }
    }

    fn sizing(&self, sized: &Sized) -> Sizing {
        let cluster = sized.as_ref().ok().map(|fewest| self.as_asked(fewest));
        let pools = cluster.iter().flat_map(Cluster::models);
        Sizing {
            target_breach_rate: self.search.target,
            with_spare: self.basis.question.with_spare,
            gpus: cluster.as_ref().map(Cluster::gpus),
            replicas: pools.map(|pool| (pool.model.to_string(), pool.pods().len())).collect(),
            cost: cluster.as_ref().and_then(|cluster| self.basis.cost(cluster, self.load)),
            peak_breach_rate: sized
                .as_ref()
                .map_or_else(|why| why.breach_rate, |it| it.breach_rate),
            limited_by: self.limited_by(sized),
        }
    }

    /// The load on each pool's replicas, as a multiple of what they had at the window's peak.
    fn reach(&self, cluster: &Cluster, load: f64) -> Vec<f64> {
        let seen = self.basis.cluster.at(self.basis.peak_ns());
        let pools = cluster.pools.iter().zip(&seen.pools);
        pools
            .map(|(pool, seen)| {
                load * seen.servers.len() as f64 / pool.servers.len() as f64 / pool.speed
            })
            .collect()
    }

    fn reported_pct(&self, cluster: &Cluster, at: usize, outcome: &Outcome) -> f64 {
        (100.0 * outcome.gpu_share(cluster, at) * self.basis.reported(&cluster.pools[at])).round()
    }

    fn model(&self, cluster: &Cluster, at: usize, outcome: &mut Outcome) -> ModelPlan {
        let (pool, is_stable) = (&cluster.pools[at], outcome.overloaded.is_none());
        let needed =
            || self.load * self.basis.peak.mean_rate(self.simulation.demand_ms(cluster, at));
        let curves = pool.servers.iter().filter_map(|server| pool.clocks.get(&server.card));
        ModelPlan {
            model: pool.model.to_string(),
            replicas: pool.pods().len(),
            observed_replicas: self.present.pools[at].pods().len(),
            cards: order::card_names(cluster, at),
            routing: pool.routing,
            routing_known: pool.is_routing_known,
            serving: pool.serving(),
            concurrency: pool.concurrency,
            concurrency_known: pool.concurrency != NO_LIMIT,
            max_batch: pool.max_batch(),
            slowness_when_busy: curves.map(|curve| rounded(curve.slowness(1.0))).reduce(f64::max),
            shares_gpus_with: cluster.sharing(at),
            utilisation: rounded(if is_stable {
                outcome.utilisation(cluster, at)
            } else {
                needed()
            }),
            gpu_util_pct: is_stable.then(|| self.reported_pct(cluster, at, outcome)),
            wait_ms: is_stable.then(|| outcome.wait_ms(at).round()),
            p95_ms: percentiles(&mut outcome.pools[at].durations, [0.95])[0].filter(|_| is_stable),
            breaks_at_utilisation: None,
            breaks_at_gpu_util_pct: None,
            curve: vec![],
        }
    }

    /// Adds each model's utilisation at the highest load that holds, and its curve around that load.
    fn add_limits(&self, cluster: &Cluster, edge: Option<&Edge>, models: &mut [ModelPlan]) {
        for (at, model) in models.iter_mut().enumerate() {
            model.breaks_at_utilisation =
                edge.map(|edge| rounded(edge.within.utilisation(cluster, at)));
            model.breaks_at_gpu_util_pct =
                edge.map(|edge| self.reported_pct(cluster, at, &edge.within));
        }
        let (steady, limit) =
            (self.basis.peak.steady(), edge.map_or(1.0, |edge| edge.load.max(1.0)));
        let rules = Rules { with_calls: true, ..self.simulation.rules(cluster) };
        let run =
            |multiple: f64| self.simulation.run(&rules, &steady, multiple * limit, CURVE_RUN, 0);
        let outcomes: Vec<Outcome> = CURVE.into_par_iter().map(run).collect();
        for outcome in outcomes.into_iter().filter(|outcome| outcome.overloaded.is_none()) {
            for (model, mut own) in models.iter_mut().zip(outcome.pools) {
                let [p95_ms] = percentiles(&mut own.durations, [0.95]);
                model
                    .curve
                    .extend(p95_ms.map(|ms| (rounded(1e3 * own.calls / outcome.length_ms), ms)));
            }
        }
    }
}
