//! An incident's panels as charts, and as tables of each figure during it beside around it.

use gpublame_analysis::Cause;
use gpublame_analysis::findings::{Findings, Incident, IncidentDetail, Panel, Subject};
use gpublame_telemetry::text::{count, millis};

use super::story::traffic;
use crate::charts::{Chart, Grid};
use crate::views::{Cell, Table, or_dash, pct, rate, step};
use crate::window_charts::NO_CLOCK;

pub const AROUND_AND_DURING: &str = "Each figure is of all calls or samples, around the incident → while its cause lasted. A dash means no data.";
/// A time is marked if it grew by this ratio, and by so many milliseconds.
const GROWN: (f32, f32) = (2.0, 500.0);

/// How one figure of a panel is shown.
#[derive(Clone, Copy)]
struct Measure {
    key: &'static str,
    title: &'static str,
    heading: &'static str,
    unit: &'static str,
    is_smoothed: bool,
}

const fn measure(
    key: &'static str,
    title: &'static str,
    heading: &'static str,
    unit: &'static str,
) -> Measure {
    Measure { key, title, heading, unit, is_smoothed: false }
}

const WORK: Measure = measure("work_ms", "Work of a call, mean", "Work", "ms");
const WAIT: Measure = measure("wait_ms", "Wait of a call, mean", "Wait", "ms");
const CALLS: Measure = measure("calls_a_second", "Calls a second", "Calls", "").smoothed();
const CALL: Measure = measure("duration_ms", "A call of each model, mean", "A call", "ms");
const PATH: Measure = measure(
    "path_ms",
    "Each stage's time on the critical path, mean",
    "On the critical path",
    "ms",
);
const UTILISATION: Measure = measure("util_pct", "Utilisation", "Utilisation", "%").smoothed();
const CLOCK: Measure = measure("clock_mhz", "Clock under load", "Clock", "MHz");
const TEMPERATURE: Measure = measure("temp_c", "Temperature", "Temperature", "°C");
const MEMORY: Measure = measure("vram_pct", "Memory in use", "Memory", "%");
const POWER: Measure = measure("power_w", "Power", "Power", "W").smoothed();
const HOT: Measure =
    measure("thermal_throttled_pct", "Throttled for heat", "Throttled", "%").smoothed();
const CAPPED: Measure =
    measure("power_capped_pct", "Throttled for power", "Capped", "%").smoothed();

impl Measure {
    const fn smoothed(self) -> Measure {
        Measure { is_smoothed: true, ..self }
    }

    fn chart(self, panel: &Panel) -> Chart<'_> {
        let lines = panel.subjects.iter().filter_map(|subject| {
            Some((subject.name.as_str(), &subject.figures.get(self.key)?.line))
        });
        let culprits = panel.subjects.iter().take_while(|subject| subject.is_culprit).count();
        Chart {
            grid: Some(Grid::of(panel)),
            is_smoothed: self.is_smoothed,
            culprits: (0..culprits).collect(),
            ..Chart::new(self.title, self.unit, lines.collect())
        }
    }

    fn words(self, value: f32) -> String {
        match (self.unit, f64::from(value)) {
            ("ms", ms) => millis(ms),
            ("%", share) => pct(share),
            ("", a_second) => rate(a_second),
            (unit, value) => format!("{} {unit}", count(value.round() as u64)),
        }
    }

    /// `1.2 s → 5.6 s`.
    fn cell(self, subject: &Subject) -> Cell {
        let figure = subject.figures.get(self.key);
        let both = figure.map_or([None; 2], |figure| [figure.around, figure.during]);
        // A replica with no calls has a rate of 0, whereas its work and wait are unknown.
        let both = if self.key == CALLS.key { [both[0], both[1].or(Some(0.0))] } else { both };
        let [around, during] = both.map(|value| or_dash(value.map(|value| self.words(value))));
        let unit = during.split_once(' ').map(|(_, unit)| format!(" {unit}")).unwrap_or_default();
        let text = match both {
            [None, None] => or_dash(None),
            _ => format!("{} → {during}", around.strip_suffix(&unit).unwrap_or(&around)),
        };
        let has_grown = matches!(both, [Some(around), Some(during)] if during >= GROWN.0 * around && during - around >= GROWN.1);
        Cell { is_bad: self.unit == "ms" && has_grown, ..text.into() }
    }
}

/// A section's charts and its table.
#[derive(Default)]
pub struct Comparison<'a> {
    pub note: String,
    pub table: Table,
    pub charts: Vec<Chart<'a>>,
}

impl<'a> Comparison<'a> {
    fn of(panel: &Panel, kind: &str, columns: &[Measure], charts: Vec<Chart<'a>>) -> Self {
        if panel.subjects.is_empty() {
            return Comparison { charts, ..Comparison::default() };
        }
        let row = |subject: &Subject| {
            let name = Cell { is_bad: subject.is_culprit, ..subject.name.clone().into() };
            [name].into_iter().chain(columns.iter().map(|column| column.cell(subject))).collect()
        };
        let header = Vec::from_iter([kind].into_iter().chain(columns.iter().map(|it| it.heading)));
        let more = (panel.left_out > 0).then(|| {
            format!(
                " Of {} in all, only these are shown.",
                count(panel.subjects.len() + panel.left_out)
            )
        });
        Comparison {
            note: format!(
                "{AROUND_AND_DURING} A step of the charts is {}.{}",
                step(panel.step_s),
                more.unwrap_or_default()
            ),
            table: Table::new::<Cell>(&header, 1, panel.subjects.iter().map(row)),
            charts,
        }
    }

    /// Gives each replica the name that the evidence has for it, and in the table its GPU.
    fn with_replicas_named(mut self, findings: &Findings, incident: &Incident) -> Self {
        let model =
            findings.models.iter().filter(|own| incident.model.as_ref() == Some(&own.model));
        for replica in model.flat_map(|model| &model.replicas) {
            let name = gpublame_analysis::replica_in_words(&replica.service, &replica.replica);
            let series = self.charts.iter_mut().flat_map(|chart| &mut chart.series);
            series
                .filter(|(own, _)| *own == replica.replica)
                .for_each(|(own, _)| *own = name.clone().into());
            let gpu = if let [gpu] = &replica.gpu_labels[..] {
                format!(", on {gpu}")
            } else {
                String::new()
            };
            let rows = self.table.rows.iter_mut().filter(|row| row[0].text == replica.replica);
            rows.for_each(|row| row[0].text = format!("{name}{gpu}"));
        }
        self
    }

    /// The culprit beside its peers: a replica beside the model's others, or a stage beside the other stages.
    pub fn of_peers(findings: &Findings, incident: &Incident, detail: &'a IncidentDetail) -> Self {
        let panel = &detail.replicas;
        if incident.model.is_none() {
            let chart = PATH.chart(&detail.stages).or_unknown("No stage has spans in this time.");
            return Comparison::of(&detail.stages, "Stage", &[PATH], vec![chart]);
        }
        let mut charts = vec![WORK.chart(panel), WAIT.chart(panel), CALLS.chart(panel).of_counts()];
        if incident.cause == Cause::Saturation {
            charts.rotate_left(1);
        }
        let culprits = panel.subjects.iter().filter(|subject| subject.is_culprit).count();
        // Where all replicas fared alike, the healthy peers are the other models.
        if (culprits == 0 || culprits == panel.subjects.len()) && detail.models.subjects.len() > 1 {
            charts.insert(0, CALL.chart(&detail.models));
        }
        let missing = "No call reached the model in this time, so its replicas sent no spans.";
        let charts = charts.into_iter().map(|chart| chart.or_unknown(missing)).collect();
        Comparison::of(panel, "Replica", &[WORK, WAIT, CALLS], charts)
            .with_replicas_named(findings, incident)
    }

    /// The figure that shows the cause comes first. There is none where no model is to blame.
    pub fn of_gpus(incident: &Incident, detail: &'a IncidentDetail) -> Option<Self> {
        let panel = &detail.gpus;
        incident.model.as_ref()?;
        if panel.subjects.is_empty() {
            return Some(Comparison { charts: vec![Chart::of_no_gpus()], ..Comparison::default() });
        }
        let throttled = |measure: Measure| {
            measure.chart(panel).or_uncollected("DCGM_FI_DEV_CLOCKS_EVENT_REASONS").or_never()
        };
        let mut charts = vec![
            UTILISATION.chart(panel).or_uncollected("DCGM_FI_DEV_GPU_UTIL"),
            CLOCK.chart(panel).or_unknown(NO_CLOCK),
            TEMPERATURE.chart(panel).or_uncollected("DCGM_FI_DEV_GPU_TEMP"),
            MEMORY.chart(panel).or_uncollected("DCGM_FI_DEV_FB_USED"),
            POWER.chart(panel).or_uncollected("DCGM_FI_DEV_POWER_USAGE"),
            throttled(HOT),
            throttled(CAPPED),
        ];
        let (first, throttle) = match incident.cause {
            Cause::ThermalThrottle => (CLOCK, Some(HOT)),
            Cause::PowerCap => (CLOCK, Some(CAPPED)),
            Cause::LowClock => (CLOCK, None),
            Cause::VramPressure => (MEMORY, None),
            _ => (UTILISATION, None),
        };
        charts.sort_by_key(|chart| (chart.blank.is_some(), chart.title != first.title));
        let is_seen =
            |gpu: &Subject| gpu.is_culprit && gpu.figures.values().any(|it| it.during.is_some());
        if incident.replica.is_some() && !panel.subjects.iter().any(is_seen) {
            let missing =
                "It has no sample during the incident, so its peers' health says nothing of it.";
            charts.insert(0, Chart::new("The culprit's own GPU", "", vec![]).or_unknown(missing));
        }
        let columns = [UTILISATION, CLOCK, TEMPERATURE, MEMORY, POWER].into_iter().chain(throttle);
        Some(Comparison::of(panel, "GPU", &Vec::from_iter(columns), charts))
    }
}

/// What the verifications went through.
pub fn of_traffic(detail: &IncidentDetail, budget_ms: f64) -> Vec<Chart<'_>> {
    let chart = |title, unit, names: [(&'static str, &str); 3]| {
        let lines = names.map(|(name, key)| Some((name, &traffic(detail, key)?.line)));
        let chart = Chart::new(title, unit, lines.into_iter().flatten().collect());
        Chart { grid: Some(Grid::of(&detail.traffic)), ..chart }
            .or_unknown("No verification began in this time.")
    };
    let latency = [("p50", "p50_ms"), ("p95", "p95_ms"), ("slowest", "max_ms")];
    let counts = ["verifications", "breaches", "failed"].map(|key| (key, key));
    vec![
        chart("Latency against the budget", "ms", latency).with_budget(budget_ms),
        Chart { culprits: vec![1], ..chart("Verifications in each step", "", counts).of_counts() },
    ]
}
