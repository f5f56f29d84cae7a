//! The pages of a live diagnosis, in the folder that a web server serves.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gpublame_analysis::{Query, Session};
use gpublame_report::{Context, Document, files, trend};
use gpublame_store::Store;

use super::alerting::Request;
use crate::config::Config;

/// The folder within that of `nightly`, and how many alerts keep their pages in it.
const FOLDER: &str = "live";
const KEPT: usize = 100;

fn served_folder(store: &Store, config: &Config) -> Result<Option<PathBuf>> {
    let is_of_nightly =
        |folder: &PathBuf| trend::FILES.iter().all(|name| folder.join(name).is_file());
    Ok(config.report.folder.clone().or(store.report_folders()?.into_iter().find(is_of_nightly)))
}

/// Removes the pages of all but the newest alerts. A file of the user's stays, and so its folder.
fn prune(live: &Path) -> Result<()> {
    let mut folders = Vec::from_iter(
        fs::read_dir(live)?
            .flatten()
            .map(|entry| entry.path())
            .filter(|path| !path.is_symlink() && path.is_dir()),
    );
    folders.sort();
    for folder in folders.iter().rev().skip(KEPT) {
        let pages = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
        pages.filter(|path| files::is_of_a_report(path)).try_for_each(fs::remove_file)?;
        let _ = fs::remove_dir(folder);
    }
    Ok(())
}

/// Reports on a diagnosis's minutes, and gives the address of an incident's page. None unless a folder is served.
pub fn write(
    store: &Store,
    config: &Config,
    session: &Session,
    query: &Query,
    request: &Request,
    incident: usize,
) -> Result<Option<String>> {
    let Some(base_url) = &config.report.base_url else { return Ok(None) };
    let Some(served) = served_folder(store, config)? else { return Ok(None) };
    let mut report = session.with_details(session.brief_report()?)?;
    report.query_flags = request.command_flags.clone();
    let page = gpublame_report::incident_page(&report, incident).unwrap_or("index.html".into());
    let document = Document {
        alerts: super::alerts::firings(session, query, config)?,
        report,
        capacity: None,
        no_capacity: Some("A live diagnosis makes no capacity plan.".into()),
        change: None,
    };
    let context = Context {
        zone: &query.zone,
        command: "gpublame serve",
        trace_url: config.report.trace_url.as_deref(),
        is_simulated: store.is_simulated()?,
        message: None,
    };
    let name = request.fired.format(&jiff::tz::TimeZone::UTC, "%Y%m%dT%H%M%SZ")
        + if request.is_of_failures { "-failures" } else { "-breaches" };
    store.remember_report(&served)?;
    gpublame_report::write(&document, &context, &served.join(FOLDER).join(&name))?;
    prune(&served.join(FOLDER))?;
    Ok(Some(format!("{base_url}/{FOLDER}/{name}/{page}")))
}
