//! A [`Report`] as HTML pages, as Markdown for each incident, and as JSON.
//!
//! Each page is one file that loads nothing. Text from telemetry reaches it only through the
//! templates' escaping or as JSON data, and reaches a file's name only as letters and digits.

mod answers;
mod capacity;
mod charts;
mod comparison;
mod costs;
pub mod export;
pub mod files;
mod incident_page;
mod incidents;
mod index_page;
mod model_page;
mod pages;
mod pipeline;
mod sections;
pub mod trend;
mod views;
mod waterfalls;
mod window_charts;

use std::io;
use std::path::{Path, PathBuf};

use askama::Template;
use gpublame_analysis::findings::{Change, Report};
use gpublame_analysis::plan::Plan;
use gpublame_telemetry::TraceId;
use gpublame_watch::Firing;
use jiff::tz::TimeZone;
use serde::Serialize;

pub use comparison::sentence as change_in_words;

/// What a report says of how it was made.
#[derive(Debug, Clone, Copy)]
pub struct Context<'a> {
    /// The zone of its times.
    pub zone: &'a TimeZone,
    /// The command that made it.
    pub command: &'a str,
    /// The address of a trace in the user's own viewer, with `{trace_id}` in it.
    pub trace_url: Option<&'a str>,
    /// A simulation has filled the store.
    pub is_simulated: bool,
    /// For a day of the nightly run, its message. A trend page then lies in the folder above.
    pub message: Option<&'a trend::Message>,
}

/// All that the pages show, and what `report.json` holds.
#[derive(Debug, Serialize)]
pub struct Document {
    /// The findings, with charts and waterfalls.
    #[serde(flatten)]
    pub report: Report,
    /// How the capacity stands.
    pub capacity: Option<Plan>,
    /// Why that cannot be told.
    pub no_capacity: Option<String>,
    /// The firings in the window.
    pub alerts: Vec<Firing>,
    /// The change since the period before, if that was asked for.
    pub change: Option<Change>,
}

impl Context<'_> {
    fn link(&self, id: &TraceId) -> Option<String> {
        self.trace_url.map(|url| url.replace("{trace_id}", &id.to_string()))
    }
}

/// A report could not be written.
#[derive(Debug, thiserror::Error)]
#[error("cannot write {path}: {cause}")]
pub struct Error {
    path: PathBuf,
    cause: io::Error,
}

const STYLE: &str =
    concat!(include_str!("../assets/uplot/uPlot.min.css"), include_str!("../assets/report.css"));
const SCRIPT: &str = concat!(
    "/* uPlot. ",
    include_str!("../assets/uplot/LICENSE"),
    "*/\n",
    include_str!("../assets/uplot/uPlot.iife.min.js"),
    "(() => {\n\"use strict\";\n",
    include_str!("../assets/charts.js"),
    include_str!("../assets/controls.js"),
    include_str!("../assets/names.js"),
    "})();\n"
);
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The files without which a report is none.
pub const MAIN_FILES: [&str; 2] = ["index.html", "report.json"];

/// What [`write`] did.
#[derive(Debug)]
pub struct Written {
    /// The path of `index.html`.
    pub index: PathBuf,
    /// The user's own files that have the names of pages. They were kept in place of those pages.
    pub kept: Vec<PathBuf>,
}

/// Writes `index.html`, a page for each model and main incident, and `report.json`. Each file appears
/// whole, and the index last.
pub fn write(document: &Document, context: &Context, folder: &Path) -> Result<Written, Error> {
    files::ensure_free(folder, &MAIN_FILES)?;
    let put = |name: &str, text| files::publish(folder, name, text);
    let mut current = Vec::new();
    for model in &document.report.findings.models {
        let page = model_page::ModelPage::new(document, context, model).render();
        current.push(put(&page_name(&model.model), page.map_err(io::Error::other))?);
    }
    let report = &document.report;
    for (incident, detail) in incidents::with_pages(report).zip(&report.incident_details) {
        let page = incident_page::IncidentPage::new(document, context, incident, detail);
        let stem = incidents::file_stem(incident.number);
        current.push(put(&format!("{stem}.md"), Ok(page.markdown()))?);
        current.push(put(&format!("{stem}.html"), page.render().map_err(io::Error::other))?);
    }
    put(
        "report.json",
        serde_json::to_string(document).map(|json| json + "\n").map_err(io::Error::other),
    )?;
    let index = put(
        "index.html",
        index_page::IndexPage::new(document, context).render().map_err(io::Error::other),
    )?;
    current.push(index.clone());
    files::remove_old_pages(folder, &current)?;
    current.retain(|path| files::is_foreign(path));
    Ok(Written { index, kept: current })
}

/// The name of an incident's page in a report's folder, if it has one.
pub fn incident_page(report: &Report, number: usize) -> Option<String> {
    incidents::has_page(report, number).then(|| incidents::file_stem(number) + ".html")
}

fn page_name(model: &str) -> String {
    file_stem(model) + ".html"
}

/// The start of the name of a model's file. A name that had to be changed gets a hash, so that two never meet,
/// even where the file system ignores case.
fn file_stem(model: &str) -> String {
    let plain =
        |c: char| if c.is_ascii_alphanumeric() || c == '_' { c.to_ascii_lowercase() } else { '-' };
    let slug: String = model.chars().take(60).map(plain).collect();
    match slug == model {
        true => format!("model-{slug}"),
        false => format!(
            "model-{}.{:08x}",
            slug.trim_matches('-'),
            xxhash_rust::xxh3::xxh3_64(model.as_bytes()) as u32
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::page_name;

    #[test]
    fn every_model_has_a_safe_file_name_of_its_own() {
        assert_eq!(page_name("arc_face-2"), "model-arc_face-2.html");
        let names = ["ocr", "OCR", "../ocr", "ocr/", "模型"].map(page_name);
        assert_eq!(std::collections::BTreeSet::from(names.clone()).len(), 5);
        assert!(names.iter().all(|name| !name.contains(['/', '\\']) && !name.contains("..")));
    }
}
