//! An incident's own page, as HTML and as Markdown.

mod figures;
mod markdown;
mod measurements;
mod story;

use askama::Template;
use gpublame_analysis::findings::{Consequence, Distinction, Incident, IncidentDetail};
use gpublame_telemetry::text::{count, millis, percent};
use gpublame_telemetry::time::{SECOND, Time};

use crate::charts::{Chart, Data, Grid};
use crate::pages::Frame;
use crate::views::{Table, Tile, or_dash, step};
use crate::waterfalls::{Scale, WaterfallView};
use crate::{Context, Document, incidents, sections};
use figures::Comparison;

#[derive(Template)]
#[template(path = "incident.html")]
pub struct IncidentPage<'a> {
    frame: Frame<'a>,
    incident: &'a Incident,
    when: String,
    story: String,
    tiles: Vec<Tile>,
    traffic: Vec<Chart<'a>>,
    traffic_note: String,
    peers: Comparison<'a>,
    gpus: Option<Comparison<'a>>,
    measurements: Table,
    differences: Table,
    consequences: Table,
    alerts: (Table, String),
    /// The slowest, a healthy one, and then the other bad ones.
    waterfalls: Vec<WaterfallView<'a>>,
    has_typical: bool,
    /// Each command, after what it shows.
    commands: Vec<(&'static str, String)>,
    previous: Option<usize>,
    next: Option<usize>,
    chart_data: String,
}

const NO_DIFFERENCES: &str = "No kept attribute, such as a client, a version or a pod, was clearly more common in them than in the healthy verifications before, or there were too few to tell. `gpublame doctor` lists the attributes that are kept.";

fn tiles(incident: &Incident, detail: &IncidentDetail) -> Vec<Tile> {
    let usual = story::traffic(detail, "p50_ms").and_then(|median| median.around);
    let usual = usual.map(|ms| format!("the median around it is {}", millis(ms.into())));
    let saved = format!("{} would have been in time without it", count(incident.saved));
    let cause = format!("cause: {}", incident.cause.title());
    vec![
        Tile {
            is_bad: incident.breaches > 0,
            ..Tile::new("Breaches", count(incident.breaches), saved)
        },
        Tile {
            is_bad: incident.failed > 0,
            ..Tile::new(
                "Failed",
                count(incident.failed),
                format!("{} of them within the budget", count(incident.failures)),
            )
        },
        Tile::new("Slowest", millis(incident.worst_ms), usual.unwrap_or_default()),
        Tile::new("Confidence", incident.confidence.name().into(), cause),
    ]
}

fn differences(incident: &Incident) -> Table {
    let row = |own: &Distinction| {
        let (attribute, service) = (own.attribute.clone(), or_dash(own.service.clone()));
        vec![attribute, own.value.clone(), service, percent(own.share_before), percent(own.share)]
    };
    let header = ["Attribute", "Value", "Of service", "Share before", "Share in the incident"];
    Table::new(&header, 3, incident.differences.iter().map(row))
}

fn consequences(incident: &Incident) -> Table {
    /// The largest so many are listed. `report.json` has all.
    const LISTED: usize = 20;
    let row = |own: &Consequence| {
        vec![own.summary.clone(), own.stage.clone(), count(own.breaches), count(own.failures)]
    };
    let rows = incident.consequences.iter().take(LISTED).map(row);
    Table::new(&["What", "Stage", "Breaches", "Failures"], 2, rows)
}

fn commands(incident: &Incident, flags: &str) -> Vec<(&'static str, String)> {
    let second = |ns: i64| Time(ns - ns.rem_euclid(SECOND));
    let (since, until) = (second(incident.start.0), second(incident.end.0 + SECOND));
    let window = format!("--since {since} --until {until}{flags}");
    let failures = if incident.breaches == 0 { " --failures" } else { "" };
    vec![
        ("The diagnosis", format!("gpublame analyze {window}")),
        ("Each verification", format!("gpublame breaches{failures} {window}")),
        ("The slowest", format!("gpublame explain {}{flags}", incident.worst_trace_id)),
    ]
}

fn waterfalls<'a>(scale: Scale<'a>, detail: &'a IncidentDetail) -> Vec<WaterfallView<'a>> {
    let labels = ["The slowest", "The next slowest", "The slowest failure"];
    let mut all = Vec::from_iter(
        labels.iter().zip(&detail.worst).map(|(label, worst)| scale.worst(label, worst)),
    );
    if let Some(typical) = &detail.typical {
        all.insert(all.len().min(1), scale.typical(typical));
    }
    all
}

impl<'a> IncidentPage<'a> {
    pub fn new(
        document: &'a Document,
        context: &'a Context<'a>,
        incident: &'a Incident,
        detail: &'a IncidentDetail,
    ) -> Self {
        let (report, findings) = (&document.report, &document.report.findings);
        let traffic = figures::of_traffic(detail, findings.budget_ms);
        let (peers, gpus) = (
            Comparison::of_peers(findings, incident, detail),
            Comparison::of_gpus(incident, detail),
        );
        let charts =
            traffic.iter().chain(&peers.charts).chain(gpus.iter().flat_map(|it| &it.charts));
        let seconds = ((detail.until.0 + SECOND - 1) / SECOND - detail.since.0 / SECOND) as usize;
        let data =
            Data::new(Grid::new(detail.since, 1, seconds), charts).within(report, context, None);
        let cut = (detail.until.0
            < incident.end.0.min(findings.scope.until.unwrap_or_default().0) - 60 * SECOND)
            .then(|| {
                format!(
                    " The incident is long, so charts and tables end at {}.",
                    detail.until.format(context.zone, "%Y-%m-%d %H:%M")
                )
            });
        let shown = detail.worst.iter().map(|own| &own.waterfall);
        let shown = shown.chain(detail.typical.iter().map(|own| &own.waterfall));
        let width_ms = shown.map(|waterfall| waterfall.duration_ms).fold(0.0, f64::max);
        let numbers = || incidents::with_pages(report).map(|own| own.number);
        IncidentPage {
            frame: Frame::new(document, context, format!("Incident {}", incident.number), None),
            incident,
            when: story::when(incident, context),
            story: story::what_happened(findings, incident, detail),
            tiles: tiles(incident, detail),
            traffic_note: format!(
                "A step is {}, and a verification counts where it began.{}",
                step(detail.traffic.step_s),
                cut.unwrap_or_default()
            ),
            chart_data: Data { zoom_key: "detail", own: Some(incident.number), ..data }.json(),
            traffic,
            peers,
            gpus,
            measurements: measurements::table(&incident.measurements),
            differences: differences(incident),
            consequences: consequences(incident),
            alerts: sections::alerts_of_incident(document, context, incident),
            waterfalls: waterfalls(Scale { report, context, width_ms }, detail),
            has_typical: detail.typical.is_some(),
            commands: commands(incident, &report.query_flags),
            previous: numbers().filter(|&number| number < incident.number).last(),
            next: numbers().find(|&number| number > incident.number),
        }
    }

    fn peers_heading(&self) -> String {
        match (&self.incident.model, &self.incident.replica_in_words()) {
            (Some(_), Some(replica)) if self.peers.table.rows.len() > 1 => {
                format!("{replica} beside its peers")
            }
            (Some(model), _) => format!("{model} and its replicas"),
            (None, _) => format!("{} beside the other stages", self.incident.stage),
        }
    }
}
