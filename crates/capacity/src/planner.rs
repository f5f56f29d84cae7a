//! From what was observed and what is asked to an answer.

use std::collections::BTreeSet;

use gpublame_attribution::stats::rounded;
use gpublame_attribution::thresholds::MIN_HISTORY;
use gpublame_telemetry::stats::median;
use gpublame_telemetry::text::{counted, list};
use gpublame_telemetry::time::{Time, ms};
use gpublame_trace::Query;
use rayon::prelude::*;

use crate::back_test::Replay;
use crate::cluster::{Cluster, Pool};
use crate::engine::Outcome;
use crate::result::*;
use crate::search::Search;
use crate::simulation::{Simulation, percentiles};
use crate::traffic::Traffic;
use crate::{Error, Observed, Question, Result, infer, words};

/// With fewer verifications than this there is no plan.
const MIN_VERIFICATIONS: usize = 20;
/// With fewer than this, a plan warns that it rests on little.
const ENOUGH_VERIFICATIONS: usize = 500;
/// Each model's breaking point takes a search of its own, so only so many models, those with most calls, get one.
const MAX_BREAKING_POINTS: usize = 16;
/// The points of a model's curve, as multiples of the highest load that holds, and the arrivals of each.
const CURVE: [f64; 7] = [0.15, 0.4, 0.6, 0.8, 1.0, 1.12, 1.25];
const CURVE_RUN: usize = 8000;

/// A plan in the making.
struct Planner<'a> {
    question: &'a Question,
    observed: &'a Observed,
    simulation: &'a Simulation<'a>,
    traffic: &'a Traffic,
    peak: Traffic,
    load: f64,
    /// See [`Observed::unexplained`].
    scale: f64,
}

/// Answers a question. There is no plan where the window has too few verifications or no model call.
pub fn plan(observed: &Observed, query: &Query, question: &Question) -> Result<Answer> {
    match observed.verifications().count() {
        few if few < MIN_VERIFICATIONS => {
            return Err(Error::NoPlan(format!(
                "A plan needs {} verifications, and this window has {few}.",
                MIN_VERIFICATIONS
            )));
        }
        _ if observed.calls.is_empty() => {
            return Err(Error::NoPlan(
                "No span names a model, so there is nothing to plan; see `gpublame doctor`.".into(),
            ));
        }
        _ => {}
    }
    let mut warnings = Vec::new();
    let scale = if query.sample_rate.is_some() { 1.0 } else { observed.unexplained(&mut warnings) };
    let is_sampled = scale > 1.0 || observed.traces.iter().any(|trace| trace.weight > 1.0);
    let (mut cluster, templates) = infer::infer(observed, is_sampled);
    question.correct(&mut cluster)?;
    let (budget_ms, usual_ms) = (
        ms(query.budget_ns),
        median(observed.verifications().filter_map(|trace| trace.duration_ms)).unwrap_or(0.0),
    );
    let simulation = Simulation {
        templates: &templates,
        with_incidents: question.with_incidents,
        budget_ms,
        scale_ms: budget_ms.max(usual_ms),
    };
    let traffic = Traffic::of(observed, &templates, scale, question.with_incidents);
    let replay = Replay { simulation: &simulation, observed, traffic: &traffic, is_sampled };
    if is_sampled {
        replay.fit_routing(&mut cluster);
    }
    let planner = Planner {
        question,
        observed,
        simulation: &simulation,
        peak: traffic.peak(),
        traffic: &traffic,
        load: question.load.unwrap_or(1.0),
        scale,
    };
    let (back_test, plan) = rayon::join(
        || replay.test(&cluster),
        || planner.plan(&cluster, query.objective, &mut warnings),
    );
    let (mut plan, bottleneck) = plan?;
    planner.warn(&back_test, is_sampled, &mut warnings);
    (plan.back_test, plan.warnings) = (back_test, warnings);
    plan.verdict = words::verdict(&plan, &bottleneck, query.objective);
    Ok(plan)
}

impl Planner<'_> {
    /// The replicas at the window's end, unless its traffic had ebbed by then and they may have too.
    fn present(&self, cluster: &Cluster) -> Cluster {
        let window = self.observed.window;
        let last = self.traffic.within(gpublame_telemetry::time::Window {
            since: window.until - window.length() / 10 - 1,
            ..window
        });
        let peak = self.peak.windows[0];
        cluster.at(if last.rate() >= 0.6 * self.peak.rate() {
            window.until - 1
        } else {
            peak.since.midpoint(peak.until).clamp(window.since, window.until)
        })
    }

    /// Also gives the model that calls wait longest for.
    fn plan(
        &self,
        observed: &Cluster,
        objective: f64,
        warnings: &mut Vec<String>,
    ) -> Result<(Answer, String)> {
        let (question, present) = (self.question, self.present(observed));
        let mut cluster = present.clone();
        let colocations = question.change(&mut cluster, self.observed, warnings)?;
        let search = Search {
            simulation: self.simulation,
            peak: &self.peak,
            target: question.target_breach_rate.unwrap_or(1.0 - objective),
        };
        let fewest = (question.is_open() || question.target_breach_rate.is_some())
            .then(|| search.fewest(&cluster, self.load, question.with_spare));
        if let Some(Ok(fewest)) = fewest.as_ref().filter(|_| !question.is_open()) {
            cluster = fewest.clone();
        }
        let ((predicted, mut outcome), limit) = rayon::join(
            || self.simulation.predict(&cluster, self.traffic, self.load),
            || question.is_open().then(|| search.headroom(&cluster)),
        );
        let bottleneck = cluster.pools[outcome.bottleneck()].model.to_string();
        let mut models: Vec<ModelPlan> = (0..cluster.pools.len())
            .map(|at| self.model(&cluster, at, present.pools[at].servers.len(), &mut outcome))
            .collect();
        if question.is_open() {
            self.add_curves(&cluster, limit.flatten().map_or(1.0, |(load, _)| load), &mut models);
            let mut busiest = Vec::from_iter(
                models
                    .iter_mut()
                    .enumerate()
                    .filter(|(at, _)| cluster.pools[*at].calls >= MIN_HISTORY),
            );
            busiest.sort_by_key(|(at, _)| std::cmp::Reverse(cluster.pools[*at].calls));
            busiest.truncate(MAX_BREAKING_POINTS);
            busiest.into_par_iter().for_each(|(at, model)| {
                let point = search.breaking_point(&cluster, at);
                (model.breaks_at_utilisation, model.breaks_at_gpu_util_pct) = (
                    point.map(|(working, _)| rounded(working)),
                    point.map(|(_, on_gpu)| self.reported_pct(&cluster.pools[at], on_gpu)),
                );
            });
        }
        let sizing = fewest.map(|fewest| Sizing {
            target_breach_rate: (search.target * 1e9).round() / 1e9,
            with_spare: question.with_spare,
            gpus: fewest.as_ref().ok().map(|fewest| fewest.gpus().len()),
            replicas: fewest
                .iter()
                .flat_map(|fewest| &fewest.pools)
                .map(|pool| (pool.model.to_string(), pool.servers.len()))
                .collect(),
            cost: fewest.as_ref().ok().and_then(|fewest| self.cost(fewest)),
            peak_breach_rate: fewest.map_or_else(
                |floor| floor,
                |fewest| self.simulation.breach_rate(&search.run(&fewest, self.load).durations),
            ),
        });
        let gpus = cluster.gpus().len();
        let headroom = limit.map(|limit| Headroom {
            load: limit.map(|(load, _)| (load * 100.0).floor() / 100.0),
            first_to_give_out: limit.map(|(_, pool)| cluster.pools[pool].model.to_string()),
            gpus_to_give_back: sizing
                .as_ref()
                .and_then(|sizing| sizing.gpus)
                .map_or(0, |needed| gpus.saturating_sub(needed)),
        });
        let unpriced: BTreeSet<&str> = cluster
            .servers()
            .map(|server| server.card.as_deref().unwrap_or("cards of unknown kind"))
            .filter(|card| question.price(card).is_none())
            .collect();
        if !question.prices.is_empty() && !unpriced.is_empty() {
            warnings.push(format!(
                "There is no cost, because [prices] has none for {}.",
                list(&Vec::from_iter(unpriced))
            ));
        }
        let plan = Answer {
            load: self.load,
            budget_ms: self.simulation.budget_ms,
            verifications_a_second: rounded(self.load * self.traffic.rate()),
            peak_verifications_a_second: rounded(self.load * self.peak.rate()),
            assumed_sample_rate: (self.scale > 1.0).then(|| rounded(self.scale.recip())),
            predicted,
            models,
            gpus,
            cost: self.cost(&cluster),
            headroom,
            sizing,
            colocations,
            ..Answer::default()
        };
        Ok((plan, bottleneck))
    }

    /// A share of the time on a GPU, as the GPU would report it.
    fn reported_pct(&self, pool: &Pool, share: f64) -> f64 {
        (100.0
            * share
            * self
                .observed
                .util_per_traced(&pool.model)
                .map_or(1.0, |ratio| (ratio / self.scale).min(1.0)))
        .round()
    }

    fn model(
        &self,
        cluster: &Cluster,
        at: usize,
        observed_replicas: usize,
        outcome: &mut Outcome,
    ) -> ModelPlan {
        let (pool, is_stable) = (&cluster.pools[at], outcome.overloaded.is_none());
        let needed = || self.load * self.peak.mean_rate(self.simulation.demand_ms(cluster, at));
        ModelPlan {
            model: pool.model.to_string(),
            replicas: pool.servers.len(),
            observed_replicas,
            cards: pool
                .servers
                .iter()
                .filter_map(|server| server.card.as_deref())
                .collect::<BTreeSet<_>>()
                .into_iter()
                .map(String::from)
                .collect(),
            routing: pool.routing,
            routing_known: pool.is_routing_known,
            concurrency: pool.concurrency,
            max_batch: pool.max_batch(),
            shares_gpus_with: cluster.sharing(at),
            utilisation: rounded(if is_stable {
                outcome.utilisation(cluster, at).0
            } else {
                needed()
            }),
            gpu_util_pct: is_stable
                .then(|| self.reported_pct(pool, outcome.utilisation(cluster, at).1)),
            wait_ms: is_stable.then(|| outcome.wait_ms(at).round()),
            p95_ms: percentiles(&mut outcome.pools[at].durations, [0.95])[0].filter(|_| is_stable),
            breaks_at_utilisation: None,
            breaks_at_gpu_util_pct: None,
            curve: vec![],
        }
    }

    fn add_curves(&self, cluster: &Cluster, limit: f64, models: &mut [ModelPlan]) {
        let steady = self.peak.steady();
        let outcomes: Vec<Outcome> = CURVE
            .par_iter()
            .map(|multiple| {
                self.simulation.run(cluster, &steady, multiple * limit.max(1.0), CURVE_RUN, 0)
            })
            .collect();
        for outcome in outcomes.into_iter().filter(|outcome| outcome.overloaded.is_none()) {
            for (model, mut own) in models.iter_mut().zip(outcome.pools) {
                model.curve.extend(
                    percentiles(&mut own.durations, [0.95])[0]
                        .map(|p95| (rounded(1e3 * own.calls / outcome.length_ms), p95)),
                );
            }
        }
    }

    fn cost(&self, cluster: &Cluster) -> Option<Cost> {
        let an_hour = cluster
            .gpus()
            .values()
            .map(|card| self.question.price(card.as_deref()?))
            .sum::<Option<f64>>()?;
        Some(Cost {
            an_hour: rounded(an_hour),
            a_thousand_verifications: (1e5 * an_hour / (3.6 * self.load * self.traffic.rate()))
                .round()
                / 1e5,
        })
    }

    fn warn(&self, back_test: &BackTest, is_sampled: bool, warnings: &mut Vec<String>) {
        let (observed, mut warn) =
            (self.observed, |when: bool, text: String| warnings.extend(when.then_some(text)));
        warn(!back_test.holds, back_test.sentence());
        let verifications = observed.verifications().count();
        warn(
            verifications < ENOUGH_VERIFICATIONS,
            format!("The plan rests on only {}.", counted(verifications, "verification")),
        );
        let changed: Vec<String> = back_test
            .models
            .iter()
            .filter(|model| model.replicas[0] != model.replicas[1])
            .map(|model| {
                format!("{} had {} to {}", model.model, model.replicas[0], model.replicas[1])
            })
            .collect();
        warn(
            !changed.is_empty(),
            format!(
                "Replicas came and went: {}. The back-test follows that, and the plan has a fixed number.",
                list(&changed)
            ),
        );
        let had_incidents = !observed.degraded_minutes.is_empty()
            || observed.replicas.iter().any(|replica| !replica.incidents.is_empty());
        warn(had_incidents && !self.question.with_incidents, "The window's incidents are left out of the service times; --with-incidents keeps them.".into());
        warn(is_sampled && observed.calls.iter().any(|call| !call.served.wait_measured), "Sampled traces with no `queue` span cannot tell waiting from work, so the plan errs on the slow side.".into());
        let (since, until) = (Time(observed.window.since), Time(observed.window.until));
        warn(
            !observed.other_hours.is_empty(),
            format!(
                "Times and bursts are those of the busiest hours, {since:.0} to {until:.0}. The other hours count by their totals."
            ),
        );
    }
}
