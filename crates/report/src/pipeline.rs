//! The picture of the pipeline: its stages in their order, and where the time goes.

use gpublame_analysis::findings::{PathTime, Report, Stage};
use gpublame_telemetry::text::{counted, millis};

use crate::incidents;

/// The most stages in the picture. `report.json` has all.
const STAGES_SHOWN: usize = 14;
/// A stage with less than this share of the longest one's time is left out, unless it has a model or a breach.
const LEAST_SHARE: f64 = 0.02;

/// The classes and names of the parts of a [`PathTime`].
const PHASES: [(&str, &str); 5] = [
    ("wait", "Waiting"),
    ("host", "Host work"),
    ("gpu", "GPU work"),
    ("work", "Model work, undivided"),
    ("other", "No model"),
];

/// A piece of a bar.
pub struct Segment {
    pub class: &'static str,
    pub width_pct: f64,
    pub title: String,
}

pub struct Bar {
    pub label: &'static str,
    pub segments: Vec<Segment>,
    pub total: String,
}

impl Bar {
    fn of(label: &'static str, time: PathTime, scale_ms: f64) -> Bar {
        let segment = |((class, name), ms): ((&'static str, &str), f64)| Segment {
            class,
            width_pct: 100.0 * ms / scale_ms,
            title: format!("{name}: {}", millis(ms)),
        };
        let parts = PHASES.into_iter().zip(time.parts()).filter(|(_, ms)| *ms > 0.0);
        Bar { label, segments: parts.map(segment).collect(), total: millis(time.total_ms()) }
    }
}

pub struct StageView<'a> {
    pub stage: &'a Stage,
    pub bars: Vec<Bar>,
    pub breaches: Option<String>,
    pub incidents: Vec<usize>,
    /// The page is about a model that it does not call.
    pub is_aside: bool,
}

impl StageView<'_> {
    /// A model that is named as its stage is not named twice.
    pub fn label<'m>(&self, model: &'m str) -> &'m str {
        if model == self.stage.stage { "its model" } else { model }
    }
}

pub struct Pipeline<'a> {
    /// The stages of one step run side by side.
    pub steps: Vec<Vec<StageView<'a>>>,
    pub legend: Vec<(&'static str, &'static str)>,
    pub left_out: usize,
}

fn longest(stage: &Stage) -> f64 {
    stage.within_budget.total_ms().max(stage.breaching.total_ms())
}

impl<'a> Pipeline<'a> {
    pub fn of(report: &'a Report, model: Option<&str>) -> Self {
        let all = &report.findings.stages;
        let is_own = |stage: &Stage| stage.models.iter().any(|own| Some(own.as_str()) == model);
        let scale_ms = all.iter().map(longest).fold(1e-9, f64::max);
        let mut shown = Vec::from_iter(all.iter().filter(|stage| {
            stage.breaches > 0
                || !stage.models.is_empty()
                || longest(stage) >= LEAST_SHARE * scale_ms
        }));
        shown.sort_by(|a, b| {
            let rank = |stage| (is_own(stage), stage.breaches);
            rank(b).cmp(&rank(a)).then(longest(b).total_cmp(&longest(a)))
        });
        shown.truncate(STAGES_SHOWN);

        let occurs =
            |side: fn(&Stage) -> PathTime| all.iter().any(|own| side(own).total_ms() > 0.0);
        let (has_healthy, has_breaches) =
            (occurs(|stage| stage.within_budget), occurs(|stage| stage.breaching));
        let view = |name: &String| {
            let stage = *shown.iter().find(|stage| stage.stage == *name)?;
            let bars = [
                has_healthy.then(|| Bar::of("In budget", stage.within_budget, scale_ms)),
                has_breaches.then(|| Bar::of("Breaching", stage.breaching, scale_ms)),
            ];
            Some(StageView {
                stage,
                bars: bars.into_iter().flatten().collect(),
                breaches: (stage.breaches > 0).then(|| counted(stage.breaches, "breach")),
                incidents: incidents::numbers(report, |incident| incident.stage == *name),
                is_aside: model.is_some() && !is_own(stage),
            })
        };
        let steps = report.steps.iter().map(|step| Vec::from_iter(step.iter().filter_map(view)));
        let has_phase = |phase: &usize| {
            let time =
                |own: &&Stage| own.within_budget.parts()[*phase] + own.breaching.parts()[*phase];
            shown.iter().any(|stage| time(stage) > 0.0)
        };
        Pipeline {
            steps: steps.filter(|step| !step.is_empty()).collect(),
            legend: (0..PHASES.len()).filter(has_phase).map(|phase| PHASES[phase]).collect(),
            left_out: all.len() - shown.len(),
        }
    }
}
