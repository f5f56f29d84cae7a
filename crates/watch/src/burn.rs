//! How fast an objective's error budget is being spent.
//!
//! The long window shows that enough of the budget has gone to matter, and the short one that it still goes.

use gpublame_telemetry::text::{count, exact_millis, millis, percent};
use gpublame_telemetry::time::ms;
use gpublame_trace::Query;

use crate::Rule;
use crate::rate::{HYSTERESIS, Rate};

/// The long window is this many times the short one.
pub const SHORT_WINDOWS: i64 = 12;
/// Fewer breaches and failures than this in the long window are no rate, however thin the traffic.
pub const LEAST_MISSED: f64 = 10.0;
/// They must also exceed the objective's allowance by this many of its standard deviations.
pub const DEVIATIONS: f64 = 4.0;

#[derive(Default)]
pub(crate) struct Burn {
    long: Rate,
    short: Rate,
    /// Since when the short window has been above the threshold.
    began_ns: Option<i64>,
}

fn short(rule: Rule) -> Rule {
    Rule { duration_ns: rule.duration_ns / SHORT_WINDOWS, ..rule }
}

impl Burn {
    pub fn add(&mut self, rule: Rule, clock: i64, missed: bool, count: u32, weight: f64) {
        self.long.add(rule, clock, missed, count, weight);
        self.short.add(short(rule), clock, missed, count, weight);
    }

    /// Advances the clock. If the budget goes too fast, gives the time since which it has.
    pub fn too_fast_since(
        &mut self,
        rule: Rule,
        query: &Query,
        is_firing: bool,
        clock: i64,
    ) -> Option<i64> {
        self.long.advance(rule, clock);
        self.short.advance(short(rule), clock);
        let allowed = 1.0 - query.objective;
        let limit = rule.threshold * allowed;
        self.began_ns = (self.short.share() > limit).then(|| self.began_ns.unwrap_or(clock));
        if is_firing {
            // A short window of thin traffic is often clean by chance, and is then no cure.
            let can_tell = self.short.stored.weight() * limit >= LEAST_MISSED;
            let is_cured = can_tell && self.short.share() <= allowed;
            return (!is_cured && self.long.share() > HYSTERESIS * limit).then_some(clock);
        }
        // The time before the first verification counts as healthy, so that a start does not turn a blip into hours.
        let seen_ns = clock - self.long.stored.since?;
        let seen = (seen_ns as f64 / rule.duration_ns.max(1) as f64).min(1.0);
        let missed = self.long.stored.sum();
        let expected = allowed * self.long.stored.weight();
        let is_beyond_chance =
            missed >= LEAST_MISSED && missed > expected + DEVIATIONS * expected.sqrt();
        self.began_ns.filter(|_| is_beyond_chance && seen * self.long.share() > limit)
    }

    /// How many times too fast the budget goes in the long window, and a sentence on that.
    pub fn describe(&self, rule: Rule, query: &Query) -> (f64, String) {
        let times = (self.long.share() / (1.0 - query.objective)).min(1e6);
        let sentence = format!(
            "The error budget of {} within {} is being spent {times:.1} times too fast: {} of {} verifications ({}) were late or failed within {}.",
            percent(query.objective),
            exact_millis(ms(query.budget_ns)),
            count(self.long.stored.sum() as u64),
            count(self.long.stored.weight() as u64),
            percent(self.long.share()),
            millis(ms(rule.duration_ns))
        );
        (times, sentence)
    }
}
