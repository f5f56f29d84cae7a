//! Capacity plans. This reads the hours that a plan rests on, and `gpublame-capacity` makes it.

mod days;
mod incidents;

use gpublame_capacity::{
    self as capacity, Basis, ENOUGH_VERIFICATIONS, Incidents, MIN_CONTRAST, Observed,
};
pub use gpublame_capacity::{
    Autoscaler, Facts, Figures, FleetModel, Growth, METRIC_WINDOW_S, ModelFacts, ModelPlan,
    ModelTest, Order, Plan, Question, SCALE_DOWN_AFTER_S, Signal, times,
};
use gpublame_store::Table;
use gpublame_telemetry::time::{MINUTE, Window, plausible};

use crate::columns::Columns;
use crate::findings::Findings;
use crate::frame::Frame;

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

/// The place of the first hour after the last lasting change began or ended, if enough came since. Work is learnt
/// from there on, so a standing change is in the plan and one that was undone is not.
fn as_it_stands(hours: &[HourLoad], incidents: &Incidents) -> usize {
    let places =
        incidents.changed_ns.iter().map(|&ns| hours.partition_point(|hour| hour.window.since < ns));
    places
        .filter(|&first| verifications(&hours[first..]) >= ENOUGH_VERIFICATIONS as f64)
        .max()
        .unwrap_or(0)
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

impl Session<'_> {
    /// Answers a question about the window of some findings, with what is known of the fleet, and perhaps with an
    /// autoscaler to try. There is no plan where the window has too few verifications or no model call.
    pub fn plan(
        &self,
        findings: &Findings,
        question: &Question,
        facts: &Facts,
        autoscaler: Option<&Autoscaler>,
    ) -> Result<Plan> {
        let (Some(mut observed), quiet) = self.observe(findings)? else {
            return Err(Error::NoPlan(self.scope()?.nothing_found("verifications")));
        };
        observed.days = days::of(&self.remembered()?.history, &observed, self.query);
        let answer = || {
            let basis = Basis::of(&observed, self.query, question, facts)?;
            let autoscaling = autoscaler.map(|policy| basis.autoscale(policy)).transpose()?;
            Ok((capacity::plan(&basis, quiet.as_ref())?, autoscaling))
        };
        let (answer, autoscaling) = answer().map_err(|error| match error {
            capacity::Error::NoPlan(why) => Error::NoPlan(why),
            capacity::Error::Question(why) => Error::Question(why),
        })?;
        let first = answer.headroom.as_ref().and_then(|it| it.first_to_give_out.as_ref());
        let culprit_differs =
            first.and_then(|first| incidents::culprit_differs(&findings.incidents, first));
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
    fn observe(&self, findings: &Findings) -> Result<(Option<Observed>, Option<Observed>)> {
        let hours = self.hour_loads()?;
        let incidents = incidents::of(findings);
        let first = as_it_stands(&hours, &incidents);
        let later = busiest(&hours[first..]);
        let quiet_hour = quiet(&hours[first..], &later);
        let read = first + later.start..first + later.end;
        let own = &hours[read.clone()];

        let mut numbers = Vec::from_iter(own.iter().map(|hour| hour.number).chain(quiet_hour));
        numbers.sort_unstable();
        let (mut observed, mut quiet) = (Observed::after(&incidents), None);
        self.visit_in_order(&numbers, |context| {
            match Some(context.number) == quiet_hour {
                true => quiet = Observed::of_quiet_hour(context, &incidents),
                false => observed.add(context),
            }
            Ok(())
        })?;
        // The search needs the memory that a busy hour's traces take.
        self.cache.recent.trim();
        let own_rate = verifications(own)
            / own.iter().map(|hour| hour.window.length()).sum::<i64>().max(1) as f64;
        let others =
            hours[..read.start].iter().chain(&hours[read.end..]).filter(|_| own_rate > 0.0);
        let others = others.map(|hour| (hour.window, hour.rate / own_rate)).collect();
        Ok((observed.finish(others), quiet))
    }
}
