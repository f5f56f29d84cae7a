//! A plan in sentences.

use gpublame_telemetry::text::{count, counted, exact_millis, list, millis, percent};

use crate::result::*;
use crate::{Autoscaled, Basis, FleetRun, Signal};
use gpublame_pool::cluster::{Cluster, NO_LIMIT};
use gpublame_pool::engine::Outcome;
use gpublame_trace::prices::money;
use jiff::civil::Date;

/// `1.34×`.
pub fn times(load: f64) -> String {
    format!("{}×", (load * 100.0).round() / 100.0)
}

impl Known {
    /// As a table's cell.
    pub fn words(self) -> &'static str {
        match self {
            Known::Config => "the config",
            Known::Names => "their names",
            Known::Labels => "GPU labels",
            Known::Behaviour => "utilisation",
            Known::Guess => "A GUESS",
        }
    }
}

impl Fleet {
    /// What is guessed, and how to state it. None if nothing is.
    pub fn doubt(&self) -> Option<String> {
        let guessed = |known: fn(&FleetModel) -> Known| {
            let models = self.models.iter().filter(|model| known(model) == Known::Guess);
            Some(Vec::from_iter(models.map(|model| &model.model)))
                .filter(|models| !models.is_empty())
        };
        let guess = match (guessed(|it| it.pods_known_by), guessed(|it| it.gpus_known_by)) {
            (Some(models), _) => format!(
                "no span tells the replicas of {} apart, so each service or host is taken to be one",
                list(&models)
            ),
            (_, models) => format!(
                "nothing ties {} to a GPU, so each replica is taken to have one",
                list(&models?)
            ),
        };
        Some(format!(
            "The fleet of {} is a guess: {guess}. State it under [fleet] in the config.",
            counted(self.gpus, "GPU")
        ))
    }
}

fn misses(models: &[ModelTest]) -> String {
    let miss = |model: &ModelTest| {
        let (name, time) = (&model.model, |ms: Option<f64>| ms.map_or("nothing".into(), millis));
        let busy = model.observed_utilisation.map(|seen| {
            format!(
                " and is {} busy where it was {}",
                percent(model.replayed_utilisation),
                percent(seen)
            )
        });
        let reported =
            model.observed_gpu_util_pct.filter(|seen| *seen > model.replayed_gpu_util_pct + 10.0);
        let reported = reported.map(|seen| {
            format!(", and its GPUs reported {seen}% against {}%", model.replayed_gpu_util_pct)
        });
        format!(
            "; {name} has a p95 of {} where it had {}{}{}",
            time(model.replayed_p95_ms),
            time(model.observed_p95_ms),
            busy.unwrap_or_default(),
            reported.unwrap_or_default()
        )
    };
    models.iter().filter(|model| !model.holds).map(miss).collect()
}

impl BackTest {
    /// Whether it holds, and by which figures.
    pub fn sentence(&self) -> String {
        let gives = |played: Figures, observed: Figures, models: &[ModelTest]| {
            let [played, observed] =
                [played, observed].map(|it| it.p95_ms.map_or("nothing".into(), millis));
            format!("gives a p95 of {played} where {observed} was observed{}", misses(models))
        };
        let part = if self.without_incidents { " outside its incidents" } else { "" };
        let mut replay = format!(
            "replaying the window{part} {}",
            gives(self.replayed, self.observed, &self.models)
        );
        if let Some(today) = self.today.as_ref().filter(|today| !today.holds) {
            let part = if today.without_incidents { " outside incidents" } else { "" };
            let outcome = match today.predicted.p95_ms {
                Some(_) => gives(today.predicted, today.observed, &[]) + part,
                None => "is overloaded".into(),
            };
            replay += &format!(", but at that same load the model behind the answer {outcome}");
        }
        let held_out = match &self.held_out {
            Some(test) => format!(
                "Predicting its busiest stretch, at {} the traffic, from a quiet one alone {}.",
                times(test.load),
                gives(test.predicted, test.observed, &test.models)
            ),
            None => "It has no healthy quiet and busy stretch, so no prediction of another load could be tested.".into(),
        };
        match self.holds {
            true => format!("The back-test holds: {replay}. {held_out}"),
            false => format!(
                "THE BACK-TEST MISSES, so do not rely on this plan: {replay}. {held_out} Check the fleet, the routing and the concurrency, or choose a calmer window."
            ),
        }
    }
}

/// What follows a forecast's sentence: the order for its day, and when to place it. `last` is the last day with data.
pub fn ordering(forecast: &Forecast, last: Date, lead_days: i32) -> String {
    let takes = forecast.date.zip(forecast.order.as_ref()).map(|(date, order)| {
        match order.gpus_in_words().zip(order.fewest.as_ref()) {
            Some((gpus, purchase)) => {
                format!(" The peak of {date} takes {gpus} GPUs: {}.", purchase.action())
            }
            None => format!(
                " No number of GPUs holds the peak of {date}: {}.",
                order.obstacle().unwrap_or_default()
            ),
        }
    });
    let by = forecast.order_by.map(|date| {
        let when = if date > last { format!("by {date}") } else { "now".into() };
        format!(" If GPUs take {} to come, order {when}.", counted(lead_days, "day"))
    });
    takes.into_iter().chain(by).collect()
}

/// How far the orders can be relied on.
pub fn trust(basis: &Basis, plan: &Plan) -> String {
    if !plan.back_test.holds {
        return "Do not sign this: the back-test misses.".into();
    }
    if plan.fleet.is_guessed {
        return "Do not sign this before the config states the fleet, which is a guess.".into();
    }
    let work = counted(basis.observed.verifications().count(), "verification");
    let traffic = match &basis.observed.days {
        Some(days) => format!("the traffic of {}", counted(days.growth.days, "day")),
        None => "the traffic of this window alone".into(),
    };
    let tested = match &plan.back_test.held_out {
        Some(test) => format!("predicted {} the traffic from a quiet stretch", times(test.load)),
        None => "gives the latency that was seen, and no other load could be tested".into(),
    };
    let open = if plan.undecided.is_empty() {
        ""
    } else {
        ", and the data leaves open how a replica slows"
    };
    format!("This rests on the work of {work} and on {traffic}. The method {tested}{open}.")
}

impl FleetRun {
    fn words(&self) -> String {
        match (self.breaches, self.breach_rate, self.gpu_hours) {
            (Some(breaches), Some(rate), Some(hours)) => {
                format!(
                    "{} ({}) for {hours:.1} GPU-hours",
                    counted(breaches as u64, "breach"),
                    percent(rate)
                )
            }
            _ => "a queue that never drains".into(),
        }
    }
}

impl Autoscaled {
    /// What the autoscaler gives, beside the fixed fleet.
    pub fn sentence(&self) -> String {
        let targets = match self.signal {
            Signal::Utilisation => Vec::from_iter(
                self.targets_pct.iter().map(|(model, pct)| format!("{pct}% for {model}")),
            ),
            Signal::Queue => Vec::from_iter(
                self.targets_calls
                    .iter()
                    .map(|(model, calls)| format!("{calls} calls a pod for {model}")),
            ),
        };
        let (rate, targets) = (percent(self.target_breach_rate), list(&targets));
        let pods = format!(
            "{} to {} pods a model that take {} to start",
            self.min_replicas,
            self.max_replicas,
            exact_millis(self.start_up_ms)
        );
        let lead = match (self.is_searched, self.holds) {
            (true, true) => format!(
                "With {pods}, the cheapest targets that hold a breach rate of {rate} are {targets}. They give"
            ),
            (true, false) => {
                format!("With {pods}, no target holds a breach rate of {rate}. Even {targets} give")
            }
            (false, true) => {
                format!("With {pods}, targets of {targets} hold a breach rate of {rate}. They give")
            }
            (false, false) => {
                format!("With {pods}, targets of {targets} miss a breach rate of {rate}. They give")
            }
        };
        format!(
            "{lead} {}, where a fixed fleet of {} gives {}.",
            self.autoscaled.words(),
            counted(self.fixed_gpus, "GPU"),
            self.fixed.words()
        )
    }
}

pub fn limits(cluster: &Cluster) -> Vec<Limit> {
    let limit =
        |name: &str, rest: String| Limit { name: name.into(), sentence: format!("{name} {rest}.") };
    let gateway = cluster.gateway.threads.map(|threads| {
        limit(
            &cluster.gateway.name,
            format!("works on {} at once", counted(threads, "verification")),
        )
    });
    let dependencies =
        cluster.pools[cluster.model_count..].iter().map(|pool| match pool.concurrency {
            NO_LIMIT => limit(
                &pool.model,
                format!("slows by {} with each further call at once", percent(pool.interference)),
            ),
            calls => limit(&pool.model, format!("takes {} at once", counted(calls, "call"))),
        });
    let timeouts = cluster.models().iter().filter_map(|pool| {
        let timeout = pool.timeout?;
        let tries = counted(usize::from(timeout.retries) + 1, "time");
        Some(limit(
            &pool.model,
            format!(
                "has callers that give up after {}, and try {tries} in all",
                millis(timeout.ms)
            ),
        ))
    });
    gateway.into_iter().chain(dependencies).chain(timeouts).collect()
}

/// What happens if the outcome is an overload.
pub fn overload(cluster: &Cluster, outcome: &Outcome) -> String {
    let at = outcome.bottleneck(cluster);
    let name = cluster.name(at);
    match cluster.pools.get(at) {
        None => format!("{name} runs out of threads, and more GPUs may not help"),
        Some(_) if at >= cluster.model_count => {
            format!("{name} is overloaded, and it has no GPU: more of them will not help")
        }
        Some(pool) if outcome.retries > 0 && pool.timeout.is_some_and(|it| it.retries > 0) => {
            format!(
                "{name} collapses: calls time out and are made again, while those that were given up still take their turn"
            )
        }
        Some(_) => format!("{name} is overloaded: its queue grows without draining"),
    }
}

impl Cost {
    /// For an hour, and for a thousand verifications.
    pub fn sentence(&self) -> String {
        let [an_hour, a_thousand] = [self.an_hour, self.a_thousand_verifications]
            .map(|amount| money(amount, self.currency.as_deref()));
        format!("They cost {an_hour} an hour, or {a_thousand} for a thousand verifications.")
    }
}

impl Sizing {
    /// What holds the target.
    pub fn sentence(&self, load: f64) -> String {
        let (target, peak) = (
            percent(self.target_breach_rate),
            if load == 1.0 {
                "the window's peak".into()
            } else {
                format!("{} the window's peak", times(load))
            },
        );
        let Some(gpus) = self.gpus else {
            return match &self.limited_by {
                Some(name) => format!(
                    "No number of GPUs holds {target} at {peak}, because {name} gives out, and it has none."
                ),
                None => format!(
                    "This is not a capacity problem. No number of GPUs holds {target}: with hardly a queue, {} of verifications miss the budget. A stage must get faster.",
                    percent(self.peak_breach_rate)
                ),
            };
        };
        let replicas: Vec<String> =
            self.replicas.iter().map(|(model, count)| format!("{count} of {model}")).collect();
        let (spare, cost) = (
            if self.with_spare { " with any one replica lost" } else { "" },
            self.cost.as_ref().map(|cost| format!(" {}", cost.sentence())).unwrap_or_default(),
        );
        format!(
            "A breach rate of {target} at {peak}{spare} takes {}, with replicas: {}.{cost}",
            counted(gpus, "GPU"),
            list(&replicas)
        )
    }
}

impl Colocation {
    fn sentence(&self) -> String {
        let (models, mib) =
            (list(&self.models), |mib: Option<f64>| count(mib.unwrap_or(0.0) as u64));
        match self.fits {
            Some(true) => format!(
                "The memory of {models} fits: {} of {} MiB.",
                mib(self.needs_mib),
                mib(self.has_mib)
            ),
            Some(false) => format!(
                "{models} DO NOT FIT on one GPU: they use {} MiB of {}. A runtime that reserves memory may need less.",
                mib(self.needs_mib),
                mib(self.has_mib)
            ),
            None => format!("No GPU sample says whether the memory of {models} fits."),
        }
    }
}

pub fn verdict(plan: &Plan, overload: &str, objective: f64) -> String {
    let (figures, budget, gpus) =
        (plan.predicted.figures, exact_millis(plan.budget_ms), counted(plan.gpus, "GPU"));
    let at = format!("At {} the traffic on {gpus}", times(plan.load));
    let prediction = match figures.breach_rate.zip(figures.p95_ms) {
        Some((rate, p95)) => format!(
            "{at}, {} of verifications would miss {budget}, and p95 would be {}.",
            percent(rate),
            millis(p95)
        ),
        None => format!("{at}, {overload}."),
    };
    let goal = format!("{} within {budget}", percent(objective));
    let standing = plan.headroom.as_ref().filter(|headroom| !headroom.not_a_capacity_problem).map(|headroom| match headroom.load.zip(headroom.first_to_give_out.as_ref()) {
        Some((load, model)) if load >= 1.0 => {
            let spare = Some(headroom.gpus_to_give_back).filter(|&gpus| gpus > 0).map(|gpus| format!(" {} could be given back.", counted(gpus, "GPU")));
            format!("{goal} holds on {gpus} up to {} the window's peak; then {model} gives out.{}", times(load), spare.unwrap_or_default())
        }
        Some((load, model)) => format!("There is no headroom: {goal} holds on {gpus} only up to {} the window's peak, and {model} gives out first.", times(load)),
        None => format!("{goal} is missed at any load on these {gpus}."),
    });
    let is_short = plan.headroom.as_ref().is_none_or(|headroom| headroom.load < Some(1.0));
    let sizing = plan.sizing.as_ref().filter(|_| is_short).map(|sizing| sizing.sentence(plan.load));
    let main =
        if plan.headroom.is_some() { [standing, sizing] } else { [sizing, Some(prediction)] };
    let doubt =
        (!plan.back_test.holds).then(|| "Do not rely on this: the back-test misses.".to_owned());
    let assumed = plan
        .assumed_sample_rate
        .map(|_| "It assumes that traces are sampled; give --sample-rate.".to_owned());
    let usual =
        plan.usual_peak_verifications_a_second * plan.load / plan.peak_verifications_a_second;
    let usual = ((usual - 1.0).abs() >= 0.05).then(|| {
        format!(
            "The orders are for the usual peak of the busiest weekdays, which is {} the window's.",
            times(usual)
        )
    });
    (plan.fleet.doubt().into_iter())
        .chain(doubt)
        .chain(main.into_iter().flatten())
        .chain(usual)
        .chain(plan.colocations.iter().map(Colocation::sentence))
        .chain(assumed)
        .collect::<Vec<_>>()
        .join(" ")
}
