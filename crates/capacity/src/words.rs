//! A plan in sentences.

use std::collections::BTreeMap;

use gpublame_telemetry::text::{count, counted, exact_millis, list, millis, percent};

use crate::result::*;
use crate::{Autoscaled, FleetRun};
use gpublame_pool::cluster::{Cluster, NO_LIMIT};
use gpublame_pool::engine::Outcome;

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
        let mut replay =
            format!("replaying the window {}", gives(self.replayed, self.observed, &self.models));
        if let Some(today) = self.today.as_ref().filter(|today| !today.holds) {
            let outcome = match today.predicted.p95_ms {
                Some(_) => gives(today.predicted, today.observed, &[]) + " outside incidents",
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

impl Purchase {
    /// "buy 3 A10, move 1 T4 from read to detect".
    pub fn action(&self) -> String {
        let mut by_card = BTreeMap::<Option<&str>, Vec<&PurchaseLine>>::new();
        self.lines
            .iter()
            .for_each(|line| by_card.entry(line.card.as_deref()).or_default().push(line));
        let mut steps = Vec::new();
        for (card, lines) in by_card {
            let side = |gpus: fn(&PurchaseLine) -> usize| {
                let own = lines.iter().filter(|line| gpus(line) > 0);
                let models = Vec::from_iter(own.clone().map(|line| line.models.join(" + ")));
                (own.map(|line| gpus(line)).sum::<usize>(), list(&models))
            };
            let (lack, to) = side(|line| line.gpus.saturating_sub(line.gpus_today));
            let (over, from) = side(|line| line.gpus_today.saturating_sub(line.gpus));
            let card = card.map(|name| format!(" {name}")).unwrap_or_default();
            let moved = lack.min(over);
            steps.extend((lack > moved).then(|| format!("buy {}{card}", lack - moved)));
            steps.extend((moved > 0).then(|| format!("move {moved}{card} from {from} to {to}")));
            steps.extend((over > moved).then(|| format!("give back {}{card}", over - moved)));
        }
        if steps.is_empty() { "no change".into() } else { steps.join(", ") }
    }

    /// The same with what it adds to a month's cost, where there are prices.
    pub fn shopping_list(&self) -> String {
        match self.extra_a_month.filter(|&extra| extra != 0.0) {
            Some(extra) => format!("{} ({extra:+.0} a month)", self.action()),
            None => self.action(),
        }
    }
}

impl PurchaseLine {
    /// "detect + read on NVIDIA L4".
    pub fn name(&self) -> String {
        let models = self.models.join(" + ");
        self.card.as_ref().map_or(models.clone(), |card| format!("{models} on {card}"))
    }
}

impl Order {
    /// Why no number of GPUs holds the target, if none does.
    pub fn obstacle(&self) -> Option<String> {
        let name = self.limited_by.as_ref().map(|name| format!("{name} gives out"));
        self.fewest.is_none().then(|| name.unwrap_or("not a capacity problem".into()))
    }
}

/// What to do at each load, without a spare for each model and with one. The header comes first.
pub fn shopping_table(orders: &[Order]) -> Vec<Vec<String>> {
    let row = |order: &Order| {
        let to_do = |purchase: &Option<Purchase>| purchase.as_ref().map(Purchase::shopping_list);
        let fewest = to_do(&order.fewest).or(order.obstacle()).unwrap_or_default();
        vec![
            format!("{} peak", times(order.load)),
            fewest,
            to_do(&order.with_spare).unwrap_or("-".into()),
        ]
    };
    let header = ["Load", "To do", "With a spare for each"].map(String::from).into();
    [header].into_iter().chain(orders.iter().map(row)).collect()
}

/// A column for each load, and a row for each kind of pod and card. The header comes first.
pub fn orders_table(orders: &[Order]) -> Vec<Vec<String>> {
    let row = |name: String, today: String, cell: &dyn Fn(&Order) -> Option<String>| {
        let cells = orders.iter().map(|order| cell(order).unwrap_or("-".into()));
        Vec::from_iter([name, today].into_iter().chain(cells))
    };
    let lines = orders.iter().flat_map(|order| &order.fewest).flat_map(|purchase| &purchase.lines);
    let today = BTreeMap::from_iter(lines.map(|line| (line.name(), line.gpus_today)));
    let mut rows = vec![row("GPUs".into(), "Today".into(), &|order| {
        Some(format!("{} peak", times(order.load)))
    })];
    rows.extend(today.iter().map(|(name, gpus)| {
        row(name.clone(), gpus.to_string(), &|order| {
            let line = order.fewest.as_ref()?.lines.iter().find(|line| line.name() == *name);
            Some(line.map_or(0, |line| line.gpus).to_string())
        })
    }));
    let all_today =
        Some(today.values().sum::<usize>()).filter(|&gpus| gpus > 0).map_or("-".into(), count);
    type Kind = fn(&Order) -> &Option<Purchase>;
    let kinds: [(&str, Kind); 2] =
        [("In all", |order| &order.fewest), ("With a spare for each", |order| &order.with_spare)];
    for (name, purchase) in kinds {
        rows.push(row(name.into(), all_today.clone(), &|order| {
            Some(count(purchase(order).as_ref()?.gpus))
        }));
        let cost = |order: &Order| Some(format!("{:.2}", purchase(order).as_ref()?.cost?.an_hour));
        let is_priced = orders.iter().any(|order| cost(order).is_some());
        rows.extend(is_priced.then(|| row("  cost an hour".into(), String::new(), &cost)));
    }
    rows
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
        let targets = Vec::from_iter(
            self.targets_pct.iter().map(|(model, pct)| format!("{pct}% for {model}")),
        );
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
        format!(
            "They cost {:.2} an hour, or {:.3} for a thousand verifications.",
            self.an_hour, self.a_thousand_verifications
        )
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
            self.cost.map(|cost| format!(" {}", cost.sentence())).unwrap_or_default(),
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
    (plan.fleet.doubt().into_iter())
        .chain(doubt)
        .chain(main.into_iter().flatten())
        .chain(plan.colocations.iter().map(Colocation::sentence))
        .chain(assumed)
        .collect::<Vec<_>>()
        .join(" ")
}
