//! How pages mention incidents. An incident has one number everywhere, and that leads to its page.

use gpublame_analysis::findings::{Findings, Incident, Report};
use gpublame_telemetry::text::{count, counted};
use gpublame_telemetry::time::stretch;

use crate::Context;
use crate::views::{Cell, Table};

/// So many incidents without a page are listed. `report.json` has all.
const LEFT_OUT_LISTED: usize = 100;
/// A cell of a table leads to at most this many incidents.
const LINKS_IN_A_CELL: usize = 6;

pub fn file_stem(number: usize) -> String {
    format!("incident-{number}")
}

pub fn has_page(report: &Report, number: usize) -> bool {
    report.incident_details.iter().any(|detail| detail.number == number)
}

/// The incidents that have a page, by number.
pub fn with_pages(report: &Report) -> impl Iterator<Item = &Incident> {
    let all = &report.findings.incidents;
    report.incident_details.iter().filter_map(|own| all.iter().find(|it| it.number == own.number))
}

/// The numbers of the first few incidents that have a page and pass a test.
pub fn numbers(report: &Report, test: impl Fn(&Incident) -> bool) -> Vec<usize> {
    with_pages(report).filter(|own| test(own)).take(LINKS_IN_A_CELL).map(|own| own.number).collect()
}

pub fn when(incident: &Incident, findings: &Findings, context: &Context) -> String {
    let window = findings.scope.since.zip(findings.scope.until);
    stretch(incident.start, incident.end, context.zone, window)
}

/// The verdict in pieces, each with the number of the incident whose time it is.
pub fn verdict(report: &Report, context: &Context) -> Vec<(String, Option<usize>)> {
    let (findings, mut pieces) = (&report.findings, Vec::new());
    let mut rest = findings.verdict.as_str();
    for &number in &findings.verdict_incidents {
        let incident = with_pages(report).find(|own| own.number == number);
        let Some(when) = incident.map(|own| when(own, findings, context)) else { continue };
        if let Some((before, after)) = rest.split_once(&when) {
            pieces.extend([(before.into(), None), (when, Some(number))]);
            rest = after;
        }
    }
    pieces.push((rest.into(), None));
    pieces
}

/// An incident with its next step.
pub struct Card<'a> {
    pub incident: &'a Incident,
    pub when: String,
    /// Its worst trace in the user's own viewer.
    pub link: Option<String>,
}

/// The incidents of one model or of all.
pub struct Incidents<'a> {
    /// The first few that have a page.
    pub cards: Vec<Card<'a>>,
    /// The others that have one.
    pub more: Table,
    /// Those that have none, and a sentence on them.
    pub left_out: Table,
    pub left_out_summary: String,
}

impl<'a> Incidents<'a> {
    pub fn of(report: &'a Report, context: &Context, model: Option<&str>, cards: usize) -> Self {
        let findings = &report.findings;
        let is_own = |incident: &&Incident| model.is_none_or(|model| incident.involves(model));
        let mut all = Vec::from_iter(findings.incidents.iter().filter(is_own));
        all.sort_by_key(|incident| incident.number);
        let (mut first, left_out): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|incident| has_page(report, incident.number));
        let more = first.split_off(first.len().min(cards));

        let row = |incident: &&Incident| {
            let (number, title) = (incident.number, Cell::from(incident.title()));
            let head = match has_page(report, number) {
                true => Cell {
                    link: Some(file_stem(number) + ".html"),
                    incidents: vec![number],
                    ..title
                },
                false => format!("{number}. {}", title.text).into(),
            };
            let rest = [
                when(incident, findings, context),
                incident.confidence.name().into(),
                count(incident.breaches),
                count(incident.failures),
            ];
            [head].into_iter().chain(rest.map(Cell::from)).collect()
        };
        let header = ["Incident", "When", "Confidence", "Breaches", "Failures"];
        let card = |incident: &'a Incident| Card {
            incident,
            when: when(incident, findings, context),
            link: context.link(&incident.worst_trace_id),
        };
        Incidents {
            cards: first.into_iter().map(card).collect(),
            more: Table::new::<Cell>(&header, 3, more.iter().map(row)),
            left_out: Table::new::<Cell>(
                &header,
                3,
                left_out.iter().take(LEFT_OUT_LISTED).map(row),
            ),
            left_out_summary: left_out_summary(&left_out),
        }
    }
}

fn left_out_summary(left_out: &[&Incident]) -> String {
    let size = |everyday: bool| {
        left_out.iter().filter(|own| own.everyday == everyday).map(|own| own.size()).sum::<usize>()
    };
    let kind = match (size(false), size(true)) {
        (0, _) => ", all from everyday variation".into(),
        (_, 0) => String::new(),
        (_, everyday) => format!(", {} of them from everyday variation", count(everyday)),
    };
    let listed = (left_out.len() > LEFT_OUT_LISTED)
        .then(|| format!(" The first {LEFT_OUT_LISTED} are listed here, and all in report.json."));
    format!(
        "No page for {}: {} slow or failed{kind}.{}",
        counted(left_out.len(), "more incident"),
        counted(size(false) + size(true), "verification"),
        listed.unwrap_or_default()
    )
}
