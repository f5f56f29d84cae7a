//! What every question about a window starts from: the cluster that was learnt, its work and its traffic.

use gpublame_telemetry::stats::median;
use gpublame_telemetry::time::{Window, ms};
use gpublame_trace::Query;

use crate::back_test::Replay;
use crate::simulation::Simulation;
use crate::traffic::Traffic;
use crate::{Error, Facts, Observed, Overload, Question, Result, calibrate, learn};
use gpublame_pool::cluster::{Cluster, Pool, Template};
use gpublame_pool::learn::Lean;

/// With fewer verifications than this there is no plan.
const MIN_VERIFICATIONS: usize = 20;

/// It borrows what was observed and what is asked.
pub struct Basis<'a> {
    pub(crate) observed: &'a Observed,
    pub(crate) query: &'a Query,
    pub(crate) question: &'a Question,
    pub(crate) facts: &'a Facts,
    /// It has every replica that was seen, with its times of service and its incidents.
    pub(crate) cluster: Cluster,
    pub(crate) templates: Vec<Template>,
    /// These two are without the surges that passed.
    pub(crate) traffic: Traffic,
    pub(crate) peak: Traffic,
    /// The worst of those surges, and the traffic as it came.
    pub(crate) surge: Option<(&'a Overload, Traffic)>,
    /// The pools whose law is open, and the window as it would be under the other laws that fit.
    pub(crate) undecided: Vec<usize>,
    pub(crate) rivals: Vec<Basis<'a>>,
    /// See [`Observed::unexplained`].
    pub(crate) scale: f64,
    pub(crate) is_sampled: bool,
    /// Some models' work was fitted so that the replay gives their times.
    pub(crate) is_calibrated: bool,
    pub(crate) usual_ms: f64,
    pub(crate) warnings: Vec<String>,
}

impl<'a> Basis<'a> {
    /// There is none where the window has too few verifications or no model call.
    pub fn of(
        observed: &'a Observed,
        query: &'a Query,
        question: &'a Question,
        facts: &'a Facts,
    ) -> Result<Self> {
        Basis::leaning(observed, query, question, facts, Lean::Likeliest).map(Basis::with_rivals)
    }

    pub(crate) fn leaning(
        observed: &'a Observed,
        query: &'a Query,
        question: &'a Question,
        facts: &'a Facts,
        lean: Lean,
    ) -> Result<Self> {
        let verifications = observed.verifications().count();
        if verifications < MIN_VERIFICATIONS {
            return Err(Error::NoPlan(format!(
                "A plan needs {MIN_VERIFICATIONS} verifications, and this window has {verifications}."
            )));
        }
        if observed.calls.is_empty() {
            return Err(Error::NoPlan(
                "No span names a model, so there is nothing to plan; see `gpublame doctor`.".into(),
            ));
        }
        let mut warnings = Vec::new();
        let scale =
            if query.sample_rate.is_some() { 1.0 } else { observed.unexplained(&mut warnings) };
        let is_sampled = scale > 1.0 || observed.is_sampled();
        let mut learnt = learn::learn(observed, facts, is_sampled, lean);
        question.correct(&mut learnt.cluster)?;
        let as_it_came = Traffic::of(observed, &learnt, scale, question.with_incidents);
        let surges = if question.with_incidents { &[][..] } else { &observed.surges };
        let traffic = as_it_came.without_surges(surges.iter().map(|surge| surge.during));
        let mut basis = Basis {
            observed,
            query,
            question,
            facts,
            cluster: learnt.cluster,
            templates: learnt.templates,
            peak: traffic.peak(),
            surge: surges.first().map(|surge| (surge, as_it_came)),
            undecided: learnt.undecided,
            rivals: vec![],
            traffic,
            scale,
            is_sampled,
            is_calibrated: !learnt.blurred.is_empty(),
            usual_ms: median(observed.verifications().filter_map(|it| it.duration_ms))
                .unwrap_or(0.0),
            warnings,
        };
        if basis.is_sampled || basis.is_calibrated {
            calibrate::fit(&mut basis, &learnt.blurred);
        }
        Ok(basis)
    }

    pub(crate) fn simulation(&self) -> Simulation<'_> {
        let budget_ms = ms(self.query.budget_ns);
        Simulation {
            templates: &self.templates,
            with_incidents: self.question.with_incidents,
            budget_ms,
            scale_ms: budget_ms.max(self.usual_ms),
        }
    }

    pub(crate) fn replay(&self) -> Replay<'_> {
        Replay::of(self)
    }

    /// The traffic with its surges.
    pub(crate) fn as_it_came(&self) -> &Traffic {
        self.surge.as_ref().map_or(&self.traffic, |(_, traffic)| traffic)
    }

    /// The usual peak of the busiest weekdays, as a multiple of the window's. It is 1 unless enough days are known.
    pub(crate) fn usual_load(&self) -> f64 {
        let days = self.observed.days.as_ref();
        days.map_or(1.0, |days| days.growth.peak_on(days.growth.last)[1] / days.own)
    }

    /// The fleet of today, as the question changes it.
    pub(crate) fn as_asked(&self) -> Result<Cluster> {
        let mut cluster = self.present();
        self.question.change(&mut cluster, self.observed, &mut Vec::new())?;
        Ok(cluster)
    }

    /// The breach rate to hold.
    pub(crate) fn target(&self) -> f64 {
        let target = self.question.target_breach_rate.unwrap_or(1.0 - self.query.objective);
        (target * 1e9).round() / 1e9
    }

    pub(crate) fn peak_ns(&self) -> i64 {
        let (window, peak) = (self.observed.window, self.peak.windows[0]);
        peak.since.midpoint(peak.until).clamp(window.since, window.until)
    }

    /// The stated replicas. Else those at the window's end, unless its traffic had ebbed by then and they may have too.
    pub(crate) fn present(&self) -> Cluster {
        let window = self.observed.window;
        let last = self
            .traffic
            .within(Window { since: window.until - window.length() / 10 - 1, ..window });
        let has_ebbed = last.rate() < 0.6 * self.peak.rate();
        let mut cluster =
            self.cluster.at(if has_ebbed { self.peak_ns() } else { window.until - 1 });
        for at in 0..cluster.model_count {
            if let Some(stated) = self.facts.of(cluster.name(at)).replicas {
                cluster.resize(&cluster.deployment_of(at), stated, None);
            }
        }
        cluster
    }

    /// What a pool's GPUs report, from 0 to 1, while the replay has them busy all the time. A span holds more
    /// than its kernels.
    pub(crate) fn reported(&self, pool: &Pool) -> f64 {
        let ratio = self.observed.util_per_traced(&pool.model);
        ratio
            .filter(|_| !self.is_calibrated)
            .map_or(1.0, |ratio| (ratio / self.scale / pool.gpu_share).min(1.0))
    }
}
