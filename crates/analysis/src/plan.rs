//! Capacity plans. This reads the hours that a plan rests on, and `gpublame-capacity` makes it.

use std::collections::BTreeMap;

use gpublame_attribution::context::HourContext;
use gpublame_capacity::{self as capacity, Basis, MIN_CONTRAST, Observed};
pub use gpublame_capacity::{
    Autoscaled, Autoscaler, BackTest, Colocation, Cost, Facts, Figures, Fleet, FleetModel,
    FleetRun, Headroom, HeldOut, Interval, Known, Limit, METRIC_WINDOW_S, ModelFacts, ModelPlan,
    ModelTest, Order, Plan, Predicted, Purchase, PurchaseLine, Question, Routing,
    SCALE_DOWN_AFTER_S, Serving, Sizing, Today, orders_table, shopping_table, times,
};
use gpublame_store::Table;
use gpublame_telemetry::time::{MINUTE, Window, plausible};

use crate::columns::Columns;
use crate::findings::Incident;
use crate::frame::Frame;
use crate::join;
use crate::pipeline::side_by_side;
use crate::{Error, Result, Session};

/// Hours are read call by call while they hold no more traces than this. Of the others only the counts are read.
const MAX_TRACES: f64 = 100_000.0;

/// A row a model.
pub fn models_table(plan: &Plan) -> Result<Frame> {
    Columns::of(&plan.models)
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

/// Of the hours that are quiet beside the busiest, the one with nearest to half its traffic.
fn quiet(hours: &[HourLoad], read: &std::ops::Range<usize>) -> Option<i64> {
    let peak = hours[read.clone()].iter().map(|hour| hour.rate).fold(0.0, f64::max);
    let others = hours[..read.start].iter().chain(&hours[read.end..]);
    let off = |hour: &HourLoad| (2.0 * hour.rate / peak).ln().abs();
    let quiet = others.filter(|hour| hour.rate > 0.0 && hour.rate * MIN_CONTRAST <= peak);
    quiet.min_by(|a, b| off(a).total_cmp(&off(b))).map(|hour| hour.number)
}

/// The window's breaches may have come of a fault, which a plan leaves out.
fn culprit_differs(incidents: &[Incident], first_to_give_out: &str) -> Option<String> {
    fn place(incident: &Incident) -> &str {
        incident.model.as_deref().unwrap_or(&incident.stage)
    }
    let mut breaches = BTreeMap::<&str, usize>::new();
    incidents.iter().for_each(|it| *breaches.entry(place(it)).or_default() += it.breaches);
    let (culprit, _) = breaches.into_iter().filter(|it| it.1 > 0).max_by_key(|it| it.1)?;
    let worst = incidents.iter().filter(|it| place(it) == culprit).max_by_key(|it| it.breaches)?;
    let why = match worst.everyday {
        true => "that was everyday variation",
        false => "that was an incident, which the plan leaves out",
    };
    (culprit != first_to_give_out).then(|| {
        format!(
            "{culprit} caused the most breaches ({}), but {why}: as all traffic grows, {first_to_give_out} gives out first.",
            worst.summary
        )
    })
}

impl Session<'_> {
    /// Answers a question. There is no plan where the window has too few verifications or no model call.
    pub fn plan(&self, question: &Question) -> Result<Plan> {
        self.plan_with(question, &Facts::default(), None)
    }

    /// The same with what is known of the fleet, and perhaps with an autoscaler to try.
    pub fn plan_with(
        &self,
        question: &Question,
        facts: &Facts,
        autoscaler: Option<&Autoscaler>,
    ) -> Result<Plan> {
        let (Some(observed), quiet) = self.observe()? else {
            return Err(Error::NoPlan(self.scope()?.nothing_found("verifications")));
        };
        let answer = || {
            let basis = Basis::of(&observed, self.query, question, facts)?;
            let autoscaling = autoscaler.map(|policy| basis.autoscale(policy)).transpose()?;
            Ok((capacity::plan(&basis, quiet.as_ref())?, autoscaling))
        };
        // Only an open question's answer says what gives out first, which is then held against the incidents.
        let (incidents, answers) =
            side_by_side(|| question.is_open().then(|| self.incidents()), answer);
        let (answer, autoscaling) = answers.map_err(|error| match error {
            capacity::Error::NoPlan(why) => Error::NoPlan(why),
            capacity::Error::Question(why) => Error::Question(why),
        })?;
        let first = answer.headroom.as_ref().and_then(|it| it.first_to_give_out.as_ref());
        let culprit_differs = match first.zip(incidents) {
            Some((first, incidents)) => culprit_differs(&incidents?, first),
            None => None,
        };
        let too_many_models = Vec::from_iter(self.overview()?.too_many_models());
        let warnings = [self.damage(), too_many_models, answer.warnings.clone()].concat();
        Ok(Plan { warnings, culprit_differs, autoscaling, ..answer })
    }

    fn hour_loads(&self) -> Result<Vec<HourLoad>> {
        let overview = self.overview()?;
        let data = overview.scope.data_from.zip(overview.scope.data_through);
        let data = data
            .map_or(Window::ALL, |(from, through)| Window { since: from.0, until: through.0 + 1 });
        let load = |number: i64| {
            let count = overview.verifications_in(&*self.cache.summary(number)?);
            let whole = Window::hour(number).intersect(data);
            let rate = count as f64 / whole.length().max(1) as f64;
            Ok(HourLoad { number, window: whole.intersect(self.query.window), rate })
        };
        let hours = self.hours(Table::Spans).into_iter();
        hours.filter(|&hour| plausible(Window::hour(hour).since)).map(load).collect()
    }

    /// The busiest hours, and a quiet one from outside them for the back-test.
    fn observe(&self) -> Result<(Option<Observed>, Option<Observed>)> {
        let hours = self.hour_loads()?;
        let read = busiest(&hours);
        let (own, quiet_hour) = (&hours[read.clone()], quiet(&hours, &read));
        let mut numbers = Vec::from_iter(own.iter().map(|hour| hour.number).chain(quiet_hour));
        numbers.sort_unstable();
        let (mut observed, mut quiet) = (Observed::default(), None);
        let is_quiet = |context: &HourContext| Some(context.number) == quiet_hour;
        self.visit(
            &numbers,
            |context| {
                is_quiet(context).then(|| Observed::of_quiet_hour(context, join::blame)).transpose()
            },
            |context, own| {
                match own {
                    Some(own) => quiet = own,
                    None => observed.add(context, join::blame)?,
                }
                Ok(())
            },
        )?;
        let own_rate = verifications(own)
            / own.iter().map(|hour| hour.window.length()).sum::<i64>().max(1) as f64;
        let others =
            hours[..read.start].iter().chain(&hours[read.end..]).filter(|_| own_rate > 0.0);
        let others = others.map(|hour| (hour.window, hour.rate / own_rate)).collect();
        Ok((observed.finish(others), quiet))
    }
}
