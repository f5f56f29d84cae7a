//! Capacity plans. This reads the hours that a plan rests on, and `gpublame-capacity` makes it.

use gpublame_capacity::{self as capacity, Observed};
pub use gpublame_capacity::{
    BackTest, Colocation, Cost, Figures, Headroom, Interval, ModelPlan, ModelTest, Predicted,
    Question, Routing, Sizing, times,
};
use gpublame_store::Table;
use gpublame_telemetry::time::{MINUTE, Window, plausible};
use serde::Serialize;

use crate::columns::Columns;
use crate::frame::Frame;
use crate::join::PolarsJoin;
use crate::{Error, Result, Session};

/// Hours are read call by call while they hold no more traces than this. Of the others only the counts are read.
const MAX_TRACES: f64 = 100_000.0;

/// The answer to a [`Question`].
#[derive(Debug, Default, Clone, Serialize)]
pub struct Plan {
    /// What to know, in a sentence or two.
    pub verdict: String,
    /// What limits the answer.
    pub warnings: Vec<String>,
    /// The multiple of the window's traffic.
    pub load: f64,
    /// The budget.
    pub budget_ms: f64,
    /// At that load: over the window, and in its busiest ten minutes.
    pub verifications_a_second: f64,
    #[allow(missing_docs)]
    pub peak_verifications_a_second: f64,
    /// The share of traces that the GPUs' utilisation suggests, where traced work cannot explain it. The load is scaled by it.
    pub assumed_sample_rate: Option<f64>,
    /// Over the whole window, for the cluster in `models`.
    pub predicted: Predicted,
    /// That cluster.
    pub models: Vec<ModelPlan>,
    /// Its GPUs.
    pub gpus: usize,
    /// Their price, where the config has one for every card.
    pub cost: Option<Cost>,
    /// Whether the replay can be trusted.
    pub back_test: BackTest,
    /// It is there only where the question changes nothing.
    pub headroom: Option<Headroom>,
    /// For the question's target, or where it changes nothing, for the objective.
    pub sizing: Option<Sizing>,
    /// For each pair of models that was put on one GPU.
    pub colocations: Vec<Colocation>,
}

impl Plan {
    /// A row a model.
    pub fn models_table(&self) -> Result<Frame> {
        Columns::of(&self.models)
            .text("model", |m| &m.model)
            .count("replicas", |m| m.replicas)
            .text("routing", |m| m.routing.name())
            .count("concurrency", |m| m.concurrency)
            .count("max_batch", |m| m.max_batch)
            .real("utilisation", |m| m.utilisation)
            .real("gpu_util_pct", |m| m.gpu_util_pct)
            .real("wait_ms", |m| m.wait_ms)
            .real("p95_ms", |m| m.p95_ms)
            .real("breaks_at_gpu_util_pct", |m| m.breaks_at_gpu_util_pct)
            .frame()
    }
}

/// An hour's part of the window, and its verifications a nanosecond.
struct HourLoad {
    number: i64,
    window: Window,
    rate: f64,
}

fn verifications(hours: &[HourLoad]) -> f64 {
    hours.iter().map(|hour| hour.rate * hour.window.length() as f64).sum()
}

/// The busiest hour, with as many of its neighbours as can be read.
fn busiest(hours: &[HourLoad]) -> std::ops::Range<usize> {
    let peak = |at: usize| hours[at].rate * hours[at].window.length().min(10 * MINUTE) as f64;
    let busiest = (0..hours.len()).max_by(|&a, &b| peak(a).total_cmp(&peak(b))).unwrap_or(0);
    let (mut read, count) =
        (busiest..hours.len().min(busiest + 1), |some: &std::ops::Range<usize>| {
            verifications(&hours[some.clone()])
        });
    while let Some(wider) =
        [read.start.saturating_sub(1)..read.end, read.start..hours.len().min(read.end + 1)]
            .into_iter()
            .filter(|wider| *wider != read && count(wider) <= MAX_TRACES)
            .max_by(|a, b| count(a).total_cmp(&count(b)))
    {
        read = wider;
    }
    read
}

impl Session<'_> {
    /// Answers a question. There is no plan where the window has too few verifications or no model call.
    pub fn plan(&self, question: &Question) -> Result<Plan> {
        let Some(observed) = self.observe()? else {
            return Err(Error::NoPlan(self.scope()?.nothing_found("verifications")));
        };
        let answer =
            capacity::plan(&observed, self.query, question).map_err(|error| match error {
                capacity::Error::NoPlan(why) => Error::NoPlan(why),
                capacity::Error::Question(why) => Error::Question(why),
            })?;
        Ok(Plan {
            verdict: answer.verdict,
            warnings: [
                self.damage(),
                Vec::from_iter(self.overview()?.too_many_models()),
                answer.warnings,
            ]
            .concat(),
            load: answer.load,
            budget_ms: answer.budget_ms,
            verifications_a_second: answer.verifications_a_second,
            peak_verifications_a_second: answer.peak_verifications_a_second,
            assumed_sample_rate: answer.assumed_sample_rate,
            predicted: answer.predicted,
            models: answer.models,
            gpus: answer.gpus,
            cost: answer.cost,
            back_test: answer.back_test,
            headroom: answer.headroom,
            sizing: answer.sizing,
            colocations: answer.colocations,
        })
    }

    fn observe(&self) -> Result<Option<Observed>> {
        let overview = self.overview()?;
        let data = overview.scope.data_from.zip(overview.scope.data_through);
        let data = data
            .map_or(Window::ALL, |(from, through)| Window { since: from.0, until: through.0 + 1 });
        let mut hours = Vec::new();
        for number in
            self.hours(Table::Spans).into_iter().filter(|&hour| plausible(Window::hour(hour).since))
        {
            let (count, whole) = (
                overview.verifications_in(&*self.cache.summary(number)?),
                Window::hour(number).intersect(data),
            );
            hours.push(HourLoad {
                number,
                window: whole.intersect(self.query.window),
                rate: count as f64 / whole.length().max(1) as f64,
            });
        }
        let (read, mut observed) = (busiest(&hours), Observed::default());
        let own = &hours[read.clone()];
        let numbers = Vec::from_iter(own.iter().map(|hour| hour.number));
        self.visit(&numbers, |_| Ok(()), |context, ()| observed.add(context, &PolarsJoin))?;
        let own_rate = verifications(own)
            / own.iter().map(|hour| hour.window.length()).sum::<i64>().max(1) as f64;
        let others =
            hours[..read.start].iter().chain(&hours[read.end..]).filter(|_| own_rate > 0.0);
        Ok(observed.finish(others.map(|hour| (hour.window, hour.rate / own_rate)).collect()))
    }
}
