//! The other models of a pool that fit the same traces. A plan's ranges cover all of them.

use gpublame_pool::learn::Lean;
use gpublame_telemetry::text::list;
use rayon::prelude::*;

use crate::simulation::percentiles;
use crate::{Basis, Figures, MIN_CONTRAST, Plan, times};

/// The quickest verifications, at this quantile, are taken to have waited for nothing.
const UNHINDERED: f64 = 0.05;

impl<'a> Basis<'a> {
    /// Adds the rivals that give the window as it was. If only a rival also gives today's latency, it takes this one's place.
    pub(crate) fn with_rivals(self) -> Basis<'a> {
        if self.undecided.is_empty() {
            return self;
        }
        let rival =
            |lean| Basis::leaning(self.observed, self.query, self.question, self.facts, lean).ok();
        let mut all: Vec<Basis> =
            [Lean::SideBySide, Lean::Turns].into_par_iter().filter_map(rival).collect();
        all.retain(|rival| rival.replay().as_it_was().holds);
        let gives_today = |basis: &Basis| basis.replay().today().is_none_or(|today| today.holds);
        let better =
            (!all.is_empty() && !gives_today(&self)).then(|| all.iter().position(gives_today));
        let chosen = match better.flatten() {
            Some(at) => std::mem::replace(&mut all[at], self),
            None => self,
        };
        Basis { rivals: all, ..chosen }
    }

    /// Whether the spread of the times may be waiting behind calls that the traces lack. Stated waits, GPU
    /// samples, a sample rate and a tested second load each rule that out.
    fn may_hide_waits(&self, plan: &Plan) -> bool {
        let observed = self.observed;
        self.query.sample_rate.is_none()
            && plan.back_test.held_out.is_none()
            && !observed.calls.iter().all(|call| call.served.wait_measured)
            && self
                .cluster
                .models()
                .iter()
                .all(|pool| observed.util_per_traced(&pool.model).is_none())
    }

    /// The figures if all time beyond that of the quickest verifications grew in step with a replica's load.
    fn with_hidden_waits(&self, reach: f64) -> Option<Figures> {
        let mut durations = self.replay().verifications();
        let quickest_ms = percentiles(&mut durations, [UNHINDERED])[0]? as f32;
        for (ms, _) in &mut durations {
            *ms += (*ms - quickest_ms).max(0.0) * (reach as f32 - 1.0);
        }
        Some(self.simulation().figures(&mut durations))
    }

    /// Widens a plan's interval by what hidden waits would give, and says what the data leaves open.
    /// `reach` is the most calls that a replica gets in the prediction, as a multiple of what it had.
    pub(crate) fn admit_doubts(&self, plan: &mut Plan, reach: f64) {
        let measure = format!(
            "a window that has both a quiet stretch and one with {} its traffic",
            times(MIN_CONTRAST)
        );
        if !self.rivals.is_empty() {
            let models = Vec::from_iter(self.undecided.iter().map(|&at| self.cluster.name(at)));
            plan.undecided.push(format!(
                "The traces fit several ways in which a replica of {} slows as it fills, and the ranges cover them all. \
                 This would decide: {measure}, in which calls meet on a replica.",
                list(&models)
            ));
        }
        if reach > crate::warnings::SEEN
            && self.may_hide_waits(plan)
            && let Some(figures) = self.with_hidden_waits(reach)
            && let Some(interval) = &mut plan.predicted.interval
        {
            interval.cover(&figures);
            plan.undecided.push(format!(
                "Calls may have waited behind work that no trace shows, and the interval covers that. Any of these would decide: \
                 GPU samples, spans that state each wait, --sample-rate, or {measure}."
            ));
        }
    }
}
