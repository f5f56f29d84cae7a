//! A plan in sentences.

use gpublame_telemetry::text::{count, counted, exact_millis, list, millis, percent};

use super::{Answer, BackTest, Colocation, Cost, Sizing};

/// `1.34×`.
pub fn times(load: f64) -> String {
    format!("{}×", (load * 100.0).round() / 100.0)
}

impl BackTest {
    /// Whether it holds, and by which figures.
    pub fn sentence(&self) -> String {
        let time = |ms: Option<f64>| ms.map_or("nothing".into(), millis);
        let total = format!(
            "replaying the window gives a p95 of {} where {} was observed",
            time(self.replayed.p95_ms),
            time(self.observed.p95_ms)
        );
        let misses = self.models.iter().filter(|model| !model.holds);
        let misses = misses.map(|model| {
            format!(
                "; {} waits {} where it waited {}",
                model.model,
                millis(model.replayed_wait_ms),
                millis(model.observed_wait_ms)
            )
        });
        match self.holds {
            true => format!("The back-test holds: {total}."),
            false => format!(
                "THE BACK-TEST MISSES, so do not rely on this plan: {total}{}. Check the routing and the concurrency, or choose a calmer window.",
                misses.collect::<String>()
            ),
        }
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
            return format!(
                "No number of GPUs holds {target}: with hardly a queue, {} of verifications miss the budget. A stage must get faster.",
                percent(self.peak_breach_rate)
            );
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

pub fn verdict(plan: &Answer, bottleneck: &str, objective: f64) -> String {
    let (figures, budget, gpus) =
        (plan.predicted.figures, exact_millis(plan.budget_ms), counted(plan.gpus, "GPU"));
    let at = format!("At {} the traffic on {gpus}", times(plan.load));
    let prediction = match figures.breach_rate.zip(figures.p95_ms) {
        Some((rate, p95)) => format!(
            "{at}, {} of verifications would miss {budget}, and p95 would be {}.",
            percent(rate),
            millis(p95)
        ),
        None => format!("{at}, {bottleneck} is overloaded: its queue grows without draining."),
    };
    let goal = format!("{} within {budget}", percent(objective));
    let standing = plan.headroom.as_ref().map(|headroom| match headroom.load.zip(headroom.first_to_give_out.as_ref()) {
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
    doubt
        .into_iter()
        .chain(main.into_iter().flatten())
        .chain(plan.colocations.iter().map(Colocation::sentence))
        .chain(assumed)
        .collect::<Vec<_>>()
        .join(" ")
}
