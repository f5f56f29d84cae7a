//! Finds the rises that lasted in a series of hours.
//!
//! The healthy level is learnt only from hours in which no rise stands, so a rise stands until the
//! series comes back down, however long that takes. A second rise on top of one is a step of its own.

use gpublame_telemetry::time::{DAY, HOUR, Window};

use super::plateaus::{Plateau, Point, STANDARD_ERRORS, plateaus, quantile_of};

/// Even a steady figure wanders by this share from hour to hour, however many calls it rests on.
pub const WANDER: f64 = 0.03;
/// The healthy level is that of the last so many healthy hours. A drift that takes longer than about
/// half of them to reach the least rise is not seen.
const HEALTHY_HOURS: usize = 28 * 24;
/// A lower level that lasts this long is the new health. A weekend is shorter.
const IMPROVED_NS: i64 = 3 * DAY;

/// What counts as a step in some series.
#[derive(Clone, Copy)]
pub struct Threshold {
    pub least_ratio: f64,
    pub least_hours: usize,
    /// The logarithm of the healthy level, if that is known without the series' past.
    pub healthy_log: Option<f64>,
}

#[derive(Debug)]
pub struct Step {
    /// It is open-ended while the step stands.
    pub during: Window,
    pub before_log: f64,
    /// Each level that it had, from the start of that level.
    pub levels: Vec<(i64, f64)>,
    /// It came or grew with no jump from one hour to the next.
    pub is_gradual: bool,
}

impl Step {
    pub fn last_log(&self) -> f64 {
        self.levels.last().map_or(self.before_log, |level| level.1)
    }

    /// Moves each end to where finer points, which may come from several replicas, cross the middle of the step.
    pub fn sharpen(&mut self, fine: &[Point]) {
        let middle = |level: &(i64, f64)| self.before_log.midpoint(level.1);
        let since = crossing(fine, self.during.since, middle(&self.levels[0]), 1.0);
        let last =
            self.levels.iter().rfind(|level| level.1 > self.before_log).unwrap_or(&self.levels[0]);
        if self.during.until < i64::MAX {
            self.during.until = crossing(fine, self.during.until, middle(last), -1.0).max(since);
        }
        self.during.since = since;
        self.levels[0].0 = since;
    }
}

/// The instant within an hour of `near_ns` that leaves most observations on their own side of a level.
/// `sign` is 1 for a rise and -1 for a fall.
fn crossing(fine: &[Point], near_ns: i64, level_log: f64, sign: f64) -> i64 {
    let reach = Window { since: near_ns, until: near_ns }.widened(HOUR + HOUR / 60);
    let mut near = Vec::from_iter(fine.iter().filter(|point| reach.contains(point.during.since)));
    near.sort_by_key(|point| point.during.since);
    let mut best = (0.0, near_ns);
    let mut agreeing = 0.0;
    for point in near.into_iter().rev() {
        agreeing += sign * (point.log - level_log).signum() * point.count;
        if agreeing > best.0 {
            best = (agreeing, point.during.since);
        }
    }
    best.1
}

struct Walk<'a> {
    points: &'a [Point],
    threshold: Threshold,
    least_log: f64,
    healthy: Vec<Point>,
    /// The steps that stand, the oldest first, each with the index of its first point.
    open: Vec<(Step, usize)>,
    ended: Vec<Step>,
}

/// `points` are one for each hour that has data, in order.
pub fn steps(points: &[Point], threshold: Threshold) -> Vec<Step> {
    let least_log = threshold.least_ratio.ln();
    let mut walk =
        Walk { points, threshold, least_log, healthy: vec![], open: vec![], ended: vec![] };
    for plateau in plateaus(points, least_log / 3.0) {
        walk.take(&plateau);
    }
    walk.ended.extend(walk.open.into_iter().map(|(step, _)| step));
    walk.ended.sort_by_key(|step| step.during.since);
    walk.ended
}

impl Walk<'_> {
    fn health(&self) -> Option<Point> {
        let newest = &self.healthy[self.healthy.len().saturating_sub(HEALTHY_HOURS)..];
        let typical = quantile_of(newest.iter().map(|point| (point.log, point.count)), 0.5);
        let precision: f64 = newest.iter().map(|point| point.error.powi(-2)).sum();
        let (log, error) = match self.threshold.healthy_log {
            Some(log) => (log, 0.0),
            None => (typical?, precision.sqrt().recip()),
        };
        Some(Point { during: Window::ALL, log, error, count: 0.0 })
    }

    fn take(&mut self, plateau: &Plateau) {
        let Point { during, log, .. } = plateau.whole;
        let lasts = plateau.points.len() >= self.threshold.least_hours;
        // One good hour does not end a change, unless nothing has come since.
        if lasts || plateau.points.end == self.points.len() {
            self.end_steps_above(plateau);
        }
        let standing = self.open.last().map(|(step, _)| {
            let highest =
                step.levels.iter().rev().take(2).map(|level| level.1).fold(f64::MIN, f64::max);
            Point { log: highest, error: 0.0, ..plateau.whole }
        });
        let Some(before) = standing.or_else(|| self.health()) else {
            return self.healthy.extend(&self.points[plateau.points.clone()]);
        };
        let differs = plateau.whole.differs_from(&before, self.least_log, STANDARD_ERRORS);
        let has_risen = differs && log > before.log;
        let has_jumped = self.jump(plateau) >= 0.75 * self.least_log.max(0.5 * (log - before.log));
        match self.open.last_mut() {
            _ if has_risen && !lasts => {}
            Some((step, _)) if !(has_risen && has_jumped) => {
                step.is_gradual |= has_risen || log > step.levels[0].1 + self.least_log;
                step.levels.push((during.since, log));
            }
            _ if has_risen => {
                let step = Step {
                    during: Window { until: i64::MAX, ..during },
                    before_log: before.log,
                    levels: vec![(during.since, log)],
                    is_gradual: !has_jumped,
                };
                self.open.push((step, plateau.points.start));
            }
            _ => {
                if differs && during.length() >= IMPROVED_NS {
                    self.healthy.clear();
                }
                self.healthy.extend(&self.points[plateau.points.clone()]);
            }
        }
    }

    /// The rise at a plateau's start. A change within an hour shows over two.
    fn jump(&self, plateau: &Plateau) -> f64 {
        let first = plateau.points.start;
        let mean = |points: &[Point]| {
            let precision = |point: &Point| point.error.powi(-2);
            points.iter().map(|point| point.log * precision(point)).sum::<f64>()
                / points.iter().map(precision).sum::<f64>()
        };
        match &self.points[first.saturating_sub(2)..first] {
            [] => f64::INFINITY,
            earlier => mean(&self.points[first..plateau.points.end.min(first + 2)]) - mean(earlier),
        }
    }

    fn end_steps_above(&mut self, plateau: &Plateau) {
        let Point { during, log, .. } = plateau.whole;
        let is_undone =
            |(step, _): &mut (Step, usize)| log < step.before_log + self.least_log / 2.0;
        while let Some((mut step, first)) = self.open.pop_if(is_undone) {
            step.during.until = during.since;
            // What goes away by itself within a day may be the daily peak. If it holds most calls, it is health.
            if self.open.is_empty() && step.during.length() < DAY {
                self.healthy.extend(&self.points[first..plateau.points.start]);
            }
            self.ended.push(step);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::plateaus::tests::hourly;
    use super::*;

    /// Each step's first hour, its last, and its last ratio in tenths.
    fn found(hours: i64, value: impl Fn(i64) -> f64) -> Vec<(i64, Option<i64>, i64, bool)> {
        let threshold = Threshold { least_ratio: 1.15, least_hours: 2, healthy_log: None };
        let summary = |step: Step| {
            let until = (step.during.until < i64::MAX).then_some(step.during.until / HOUR);
            let tenths = (10.0 * (step.last_log() - step.before_log).exp()).round() as i64;
            (step.during.since / HOUR, until, tenths, step.is_gradual)
        };
        steps(&hourly((0..hours).map(value)), threshold).into_iter().map(summary).collect()
    }

    #[test]
    fn a_step_after_three_hours_still_stands_a_quarter_later() {
        assert_eq!(found(2200, |hour| if hour < 3 { 1.0 } else { 1.3 }), [(3, None, 13, false)]);
    }

    #[test]
    fn a_second_step_is_measured_from_the_first_and_ends_by_itself() {
        let value = |hour| match hour {
            ..50 => 1.0,
            100..150 => 3.0,
            _ => 1.5,
        };
        assert_eq!(found(200, value), [(50, None, 15, false), (100, Some(150), 20, false)]);
    }

    #[test]
    fn a_drift_is_one_step_against_the_level_before_it() {
        let steps = found(130, |hour| 1.0 + (hour - 30).clamp(0, 80) as f64 / 80.0);
        assert!(matches!(steps[..], [(35..=50, None, 19..=20, true)]), "{steps:?}");
    }

    #[test]
    fn one_bad_hour_and_a_quiet_weekend_are_no_steps() {
        assert_eq!(found(300, |hour| if hour == 70 { 4.0 } else { 1.0 }), []);
        assert_eq!(found(300, |hour| if (120..168).contains(&hour) { 0.8 } else { 1.0 }), []);
    }

    #[test]
    fn a_lasting_improvement_is_the_new_health() {
        let value = |hour| if (200..300).contains(&hour) { 0.5 } else { 1.0 };
        assert_eq!(found(320, value), [(300, None, 20, false)]);
    }
}
