//! From what was learnt and what is asked to an answer.

use gpublame_telemetry::stats::rounded;
use jiff::ToSpan;
use rayon::prelude::*;

use crate::orders::{Sized, Sizer};
use crate::result::*;
use crate::search::{Edge, Search};
use crate::simulation::{Simulation, percentiles};
use crate::{Basis, Error, Growth, Observed, Result, held_out, purchase, warnings, words};
use gpublame_pool::cluster::{Cluster, NO_LIMIT};
use gpublame_pool::engine::{Outcome, Rules};

/// The points of a model's curve, as multiples of the highest load that holds, and the arrivals of each.
const CURVE: [f64; 7] = [0.15, 0.4, 0.6, 0.8, 1.0, 1.12, 1.25];
const CURVE_RUN: usize = 6000;

/// GPUs are taken to come so many days after they are ordered.
const LEAD_DAYS: i32 = 30;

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
    let (mut plan, overload, reach) = plan?;
    back_test.holds &= held_out.as_ref().is_none_or(|test| test.holds);
    plan.back_test = BackTest { held_out, ..back_test };
    if let Some(headroom) =
        plan.headroom.as_mut().filter(|_| plan.fleet.is_guessed || !plan.back_test.holds)
    {
        headroom.gpus_to_give_back = 0;
    }
    plan.warnings =
        [basis.warnings.clone(), plan.warnings.clone(), warnings::of(basis, &plan)].concat();
    basis.admit_doubts(&mut plan, reach);
    plan.trust = words::trust(basis, &plan);
    plan.verdict = words::verdict(&plan, &overload, basis.query.objective);
    Ok(plan)
}

impl Planner<'_> {
    /// Also gives what would be overloaded, as a sentence's end, and the prediction's own reach.
    fn plan(&self) -> Result<(Plan, String, f64)> {
        let (basis, question) = (self.basis, self.basis.question);
        let (mut changed, mut warnings) = (self.present.clone(), Vec::new());
        let colocations = question.change(&mut changed, basis.observed, &mut warnings)?;
        let sizer =
            Sizer { basis, search: &self.search, present: &self.present, cluster: &changed };
        let asks_for_gpus = question.is_open() || question.target_breach_rate.is_some();
        let orders_and_remedies = || {
            let orders = sizer.for_each_load();
            (if asks_for_gpus { sizer.remedies(&orders) } else { vec![] }, orders)
        };
        let ((surge, (remedies, orders)), edge) = rayon::join(
            || rayon::join(|| sizer.for_surge(), orders_and_remedies),
            || question.is_open().then(|| self.search.headroom(&changed)),
        );

        // The orders are for the usual peak, and a question's own answer is for the window's.
        let known =
            orders.iter().map(|(_, sized)| sized).find(|sized| sized.trials.load == self.load);
        let own = (asks_for_gpus && known.is_none()).then(|| sizer.for_peak([self.load; 3]));
        let asked = known.or(own.as_ref()).filter(|_| asks_for_gpus);
        let needed =
            asked.and_then(|sized| sized.fewest.as_ref().ok()).map(|fewest| {
                match question.with_spare {
                    true => sizer.with_spare(fewest),
                    false => fewest.cluster.clone(),
                }
            });
        let cluster = needed.clone().filter(|_| !question.is_open()).unwrap_or(changed.clone());

        let reach = self.reach(&cluster, self.load);
        let (mut predicted, mut outcome) =
            self.simulation.predict(&cluster, &basis.traffic, self.load, &reach);
        self.cover_rivals(&mut predicted, &cluster);
        let reach = reach[..cluster.model_count].iter().copied().fold(0.0, f64::max);
        let mut models = Vec::from_iter(
            (0..cluster.model_count).map(|at| self.model(&cluster, at, &mut outcome)),
        );
        let sizing = asked.map(|sized| self.sizing(&sizer, sized, needed.as_ref()));
        let gpus = cluster.gpus();
        let headroom = edge.map(|edge| {
            self.add_limits(&cluster, edge.as_ref(), &mut models);
            let usual = orders[0].1.fewest.as_ref().ok().map(|fewest| fewest.cluster.gpus());
            let needed = needed.as_ref().zip(usual).map(|(own, usual)| own.gpus().max(usual));
            Headroom {
                load: edge.as_ref().map(|edge| (edge.load * 100.0).floor() / 100.0),
                first_to_give_out: edge.as_ref().map(|edge| cluster.name(edge.gives_out).into()),
                gpus_to_give_back: needed.map_or(0, |needed| gpus.saturating_sub(needed)),
                not_a_capacity_problem: asked.is_some_and(|sized| {
                    sized.fewest.as_ref().is_err_and(|why| why.limited_by.is_none())
                }),
            }
        });
        // A headroom is a claim about the load at which it ends.
        let furthest = headroom.as_ref().and_then(|it| it.load).map_or(1.0, |load| load.max(1.0));
        let forecast = headroom
            .as_ref()
            .map(|headroom| self.forecast(&sizer, headroom))
            .transpose()?
            .flatten();
        let plan = Plan {
            warnings,
            forecast,
            surge,
            remedies,
            usual_peak_verifications_a_second: rounded(basis.usual_load() * basis.peak.rate()),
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
            reach: rounded(furthest * reach),
            limits: words::limits(&cluster),
            orders: orders.iter().map(|(load, sized)| sizer.order(*load, sized)).collect(),
            ..Plan::default()
        };
        Ok((plan, words::overload(&cluster, &outcome), reach))
    }

    /// Widens the interval to what the same pods give under each rival model.
    fn cover_rivals(&self, predicted: &mut Predicted, cluster: &Cluster) {
        let Some(interval) = &mut predicted.interval else { return };
        for rival in &self.basis.rivals {
            let Ok(own) = rival.as_asked() else { continue };
            let deployments = own.deployments();
            let pods =
                Vec::from_iter(deployments.iter().map(|deployment| cluster.pods(deployment)));
            interval.cover(&rival.simulation().briefly(
                &own.with_pods(&deployments, &pods),
                &rival.traffic,
                self.load,
                0,
            ));
        }
    }

    fn sizing(&self, sizer: &Sizer, sized: &Sized, needed: Option<&Cluster>) -> Sizing {
        let pools = needed.into_iter().flat_map(Cluster::models);
        Sizing {
            target_breach_rate: self.search.target,
            with_spare: self.basis.question.with_spare,
            gpus: needed.map(Cluster::gpus),
            replicas: pools.map(|pool| (pool.model.to_string(), pool.pods().len())).collect(),
            cost: needed.and_then(|cluster| self.basis.cost(cluster, self.load)),
            peak_breach_rate: sized
                .fewest
                .as_ref()
                .map_or_else(|why| why.breach_rate, |it| it.breach_rate),
            limited_by: sizer.limited_by(sized),
        }
    }

    fn forecast(&self, sizer: &Sizer, headroom: &Headroom) -> Result<Option<Forecast>> {
        let question = self.basis.question;
        let Some(days) = &self.basis.observed.days else {
            let why = format!(
                "A forecast needs {} whole days of history, up to the window's end.",
                Growth::LEAST_DAYS
            );
            return question.by_date.map_or(Ok(None), |_| Err(Error::NoPlan(why)));
        };
        let growth = &days.growth;
        let last = growth.last;
        let lead_days = question.lead_days.unwrap_or(LEAD_DAYS);
        if question
            .by_date
            .is_some_and(|date| !(0..=Growth::HORIZON_DAYS).contains(&(date - last).get_days()))
        {
            return Err(Error::Question(format!(
                "--by-date must lie within three years after {last}"
            )));
        }
        let capacity = headroom.load.map(|load| load * days.own);
        let [earliest, date, latest] =
            growth.a_week().and(capacity).map(|it| growth.reaches(it)).unwrap_or_default();
        let loads = question.by_date.map(|date| growth.peak_on(date).map(|peak| peak / days.own));
        let order = |loads: [f64; 3]| {
            sizer.order(rounded(loads[1] / self.basis.usual_load()), &sizer.for_peak(loads))
        };
        let mut forecast = Forecast {
            sentence: growth.sentence(capacity),
            days: growth.days,
            odd_days: growth.odd.clone(),
            growth_a_week: growth.a_week().map(rounded),
            headroom_used_up_on: date,
            headroom_used_up_between: [earliest, latest],
            order_by: earliest.map(|date| date.saturating_sub(lead_days.days())),
            date: question.by_date,
            peak_range: loads.map(|[least, _, most]| {
                [least, most].map(|load| rounded(load * self.basis.peak.rate()))
            }),
            order: loads.map(order),
        };
        forecast.sentence += &words::ordering(&forecast, last, lead_days);
        Ok(Some(forecast))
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
            cards: purchase::card_names(cluster, at),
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
