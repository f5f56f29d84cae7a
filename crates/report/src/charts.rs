//! What the page's script draws, as JSON.

use std::borrow::Cow;

use gpublame_analysis::findings::{Line, Panel, Report};
use gpublame_telemetry::time::{SECOND, Time};
use serde::Serialize;

use crate::{Context, incidents};

#[derive(Debug, Default, Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    #[default]
    Lines,
    /// Lines in which no value means none, and not unknown.
    Counts,
    /// The second series against the first.
    Scatter,
}

/// The buckets of a line. Times are seconds.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Grid {
    pub start: i64,
    pub step: i64,
    pub buckets: usize,
}

impl Grid {
    pub fn new(start: Time, step: i64, buckets: usize) -> Grid {
        Grid { start: start.0 / SECOND, step, buckets }
    }

    pub fn of(panel: &Panel) -> Grid {
        Grid::new(panel.start, panel.step_s, panel.buckets)
    }
}

/// What stands in the place of a chart that has nothing to draw.
#[derive(Debug)]
pub struct Blank {
    pub text: String,
    /// The data is missing, as against known to be uneventful.
    pub is_unknown: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct Chart<'a> {
    pub title: &'static str,
    pub unit: &'static str,
    pub shape: Shape,
    pub series: Vec<(Cow<'a, str>, Cow<'a, Line>)>,
    /// The positions of two series that are drawn only as the grey area between them, the upper first.
    pub range: Option<[usize; 2]>,
    /// It reaches beyond the page's time, and so keeps its own scale.
    pub is_apart: bool,
    /// None stands for the page's. A chart with a grid of its own is fine-grained, so its short gaps are bridged.
    pub grid: Option<Grid>,
    /// The positions of the series that are drawn as culprits.
    pub culprits: Vec<usize>,
    /// Its values jump from sample to sample, so a moving mean is drawn until it is zoomed in.
    pub is_smoothed: bool,
    pub budget_ms: Option<f64>,
    /// The series that starts hidden, because it would flatten the others.
    pub hidden: Option<&'static str>,
    /// A line through a scatter.
    pub curve: Option<&'a [(f64, f64)]>,
    #[serde(skip)]
    pub blank: Option<Blank>,
}

impl<'a> Chart<'a> {
    pub fn new(title: &'static str, unit: &'static str, series: Vec<(&'a str, &'a Line)>) -> Self {
        let series =
            series.into_iter().map(|(name, line)| (name.into(), Cow::Borrowed(line))).collect();
        Chart { title, unit, series, ..Chart::default() }
    }

    pub fn with_budget(self, budget_ms: f64) -> Self {
        Chart { budget_ms: Some(budget_ms), ..self }
    }

    pub fn of_counts(self) -> Self {
        Chart { shape: Shape::Counts, ..self }
    }

    pub fn is_over_time(&self) -> bool {
        !matches!(self.shape, Shape::Scatter)
    }

    fn values(&self) -> impl Iterator<Item = f32> {
        self.series.iter().flat_map(|(_, line)| line.iter().flatten().copied())
    }

    /// Without data, it says what is missing.
    pub fn or_unknown(mut self, missing: &str) -> Self {
        if self.values().next().is_none() {
            self.blank = Some(Blank { text: missing.into(), is_unknown: true });
        }
        self
    }

    /// The same for a figure of GPUs, which comes from a field of dcgm-exporter.
    pub fn or_uncollected(self, field: &str) -> Self {
        self.or_unknown(&format!(
            "No sample has it. Collect `{field}`; `gpublame doctor` says how."
        ))
    }

    /// If its values are all 0, it says so in words.
    pub fn or_never(mut self) -> Self {
        if self.blank.is_none() && self.values().all(|value| value == 0.0) {
            let text = "Never, on the GPUs that report it.".into();
            self.blank = Some(Blank { text, is_unknown: false });
        }
        self
    }

    /// What stands for all charts of GPUs where there are no samples.
    pub fn of_no_gpus() -> Self {
        Chart::new("Utilisation, memory, heat and clock of the GPUs", "", vec![]).or_unknown(
            "No GPU sample is tied to these calls, so a fault in a GPU can be neither shown nor ruled out. `gpublame doctor` says what to collect.",
        )
    }
}

/// An incident's band on the charts, or the mark of a lasting change.
#[derive(Serialize)]
pub struct Band {
    pub number: usize,
    pub start: f64,
    pub end: f64,
    pub title: String,
    /// The page that its number leads to.
    pub page: String,
}

/// The data of a page's charts.
#[derive(Serialize)]
pub struct Data<'a> {
    #[serde(flatten)]
    pub grid: Grid,
    pub zone: &'a str,
    /// A browser knows zones by name. One that is only an offset is added to the times instead.
    pub offset: i32,
    /// The key under which the page's address holds its zoom. Pages over the same time share one.
    pub zoom_key: &'static str,
    pub incidents: Vec<Band>,
    /// The number of the incident that the page is about.
    pub own: Option<usize>,
    pub charts: Vec<&'a Chart<'a>>,
}

impl<'a> Data<'a> {
    pub fn new(grid: Grid, charts: impl IntoIterator<Item = &'a Chart<'a>>) -> Self {
        let charts = charts.into_iter().filter(|chart| chart.blank.is_none()).collect();
        Data {
            grid,
            zone: "UTC",
            offset: 0,
            zoom_key: "zoom",
            incidents: vec![],
            own: None,
            charts,
        }
    }

    /// Puts it in the report's zone, with the bands of a model's incidents or of all.
    pub fn within(self, report: &Report, context: &Context<'a>, model: Option<&str>) -> Self {
        let (zone, start) = (context.zone.iana_name(), Time(self.grid.start * SECOND).timestamp());
        let seconds = |time: Time| (time.0 / (SECOND / 10)) as f64 / 10.0;
        let own =
            incidents::with_pages(report).filter(|own| model.is_none_or(|it| own.involves(it)));
        let bands = own.map(|own| Band {
            number: own.number,
            start: seconds(own.start),
            end: seconds(own.end),
            title: format!("Incident {}: {}", own.number, own.title()),
            page: incidents::file_stem(own.number) + ".html",
        });
        Data {
            zone: zone.unwrap_or("UTC"),
            offset: zone.map_or(context.zone.to_offset(start).seconds(), |_| 0),
            incidents: bands.collect(),
            ..self
        }
    }

    /// No `<` is left in it, so it cannot end its script element.
    pub fn json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default().replace('<', "\\u003c")
    }
}
