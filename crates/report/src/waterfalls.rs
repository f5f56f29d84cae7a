//! One verification's spans as bars.

use gpublame_analysis::findings::{Report, Typical, Worst};
use gpublame_analysis::{Waterfall, WaterfallSpan};
use gpublame_telemetry::TraceId;
use gpublame_telemetry::text::millis;

use crate::{Context, incidents};

/// The most bars of a waterfall. `explain` shows all.
const SPANS_SHOWN: usize = 60;

/// A span of the stage to blame is marked if it took this share of the verification.
const MARKED_SHARE: f64 = 0.02;

pub struct SpanView<'a> {
    pub span: &'a WaterfallSpan,
    /// It runs in another service than the span above it.
    pub names_service: bool,
    pub class: &'static str,
    pub left_pct: f64,
    pub width_pct: f64,
    pub took: String,
    /// Its own time on the critical path, if it has any.
    pub on_path: String,
}

pub struct WaterfallView<'a> {
    pub title: String,
    pub evidence: &'a str,
    /// The incident to lead to.
    pub incidents: Vec<usize>,
    /// None where the budget lies beyond the scale.
    pub budget_pct: Option<f64>,
    pub spans: Vec<SpanView<'a>>,
    /// The times at the left edge of its bars, in the middle, and at the right edge.
    pub axis: [String; 3],
    pub hidden: usize,
    pub trace_id: TraceId,
    pub link: Option<String>,
    pub flags: &'a str,
}

/// What the waterfalls of one page share.
pub struct Scale<'a> {
    pub report: &'a Report,
    pub context: &'a Context<'a>,
    /// The time that the whole width stands for.
    pub width_ms: f64,
}

impl<'a> Scale<'a> {
    pub fn worst(&self, label: &str, Worst { breach, waterfall }: &'a Worst) -> WaterfallView<'a> {
        let mut view = self.view(label, breach.trace_id, waterfall, Some(&breach.stage));
        view.title += if breach.failed { ", failed" } else { "" };
        WaterfallView { evidence: &breach.evidence, ..view }
    }

    /// The worst trace of an incident, on a page that is not the incident's own.
    pub fn of_an_incident(&self, worst: &'a Worst) -> WaterfallView<'a> {
        let id = worst.breach.trace_id;
        WaterfallView {
            incidents: incidents::numbers(self.report, |incident| incident.worst_trace_id == id),
            ..self.worst("The slowest", worst)
        }
    }

    pub fn typical(&self, typical: &'a Typical) -> WaterfallView<'a> {
        WaterfallView {
            evidence: "It took the median time of those that met the budget.",
            ..self.view("A healthy one", typical.trace_id, &typical.waterfall, None)
        }
    }

    fn view(
        &self,
        label: &str,
        trace_id: TraceId,
        waterfall: &'a Waterfall,
        blamed: Option<&String>,
    ) -> WaterfallView<'a> {
        let (all, budget_ms) = (&waterfall.spans, self.report.findings.budget_ms);
        let place = |ms: f64| (100.0 * ms / self.width_ms.max(1e-9)).clamp(0.0, 100.0);
        let mut shown = Vec::from_iter(0..all.len());
        shown.sort_by(|&a, &b| all[b].duration_ms.total_cmp(&all[a].duration_ms));
        shown.truncate(SPANS_SHOWN);
        shown.sort_unstable();
        let view = |(row, &at): (usize, &usize)| {
            let span = &all[at];
            SpanView {
                span,
                names_service: row == 0 || all[shown[row - 1]].service != span.service,
                class: match (span.on_path, span.waited) {
                    (true, _)
                        if Some(&span.stage) == blamed
                            && span.duration_ms >= MARKED_SHARE * waterfall.duration_ms =>
                    {
                        "blamed"
                    }
                    (true, _) => "on-path",
                    (false, true) => "beside",
                    (false, false) => "unwaited",
                },
                left_pct: place(span.start_ms),
                width_pct: place(span.start_ms + span.duration_ms) - place(span.start_ms),
                took: millis(span.duration_ms),
                on_path: if span.path_ms >= 0.5 { millis(span.path_ms) } else { String::new() },
            }
        };
        WaterfallView {
            title: format!(
                "{label}: {} at {}",
                millis(waterfall.duration_ms),
                waterfall.start.format(self.context.zone, "%Y-%m-%d %H:%M:%S")
            ),
            evidence: "",
            incidents: vec![],
            budget_pct: (budget_ms <= self.width_ms).then(|| place(budget_ms)),
            spans: shown.iter().enumerate().map(view).collect(),
            axis: ["0".into(), millis(self.width_ms / 2.0), millis(self.width_ms)],
            hidden: all.len() - shown.len(),
            trace_id,
            link: self.context.link(&trace_id),
            flags: &self.report.query_flags,
        }
    }
}
