//! Writes reports and exports, and never over a file that somebody else has written or edited.
//!
//! A page or an export carries a checksum of itself. That of a page covers its name too, so a copy is the
//! user's. A file with no checksum is ours only if it has the marks of an earlier release.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::Error;

/// The checksum follows the last of these in a file.
pub(crate) const SEAL: &str = "gpublame-checksum:";
const CHECKSUM_DIGITS: usize = 16;

const PAGE_MARK: &str = r#"<meta name="generator" content="gpublame">"#;
pub(crate) const MARKDOWN_MARK: &str = "<!-- Made by gpublame.";
/// Each of these stands in one kind of export, and in no file that merely mentions gpublame.
const EXPORT_MARKS: [&str; 5] = [
    "# For Prometheus 2.42 or later, scraping dcgm-exporter and `gpublame serve`.",
    "# The counters that gpublame uses, for dcgm-exporter",
    "# The autoscaler has no metric until prometheus-adapter has this rule.",
    ">= 0 <= 100)[2m:5s]) and ",
    "{\n  \"uid\": \"gpublame-",
];

fn checksum(name: &str, before: &str, after: &str) -> String {
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64([name, before, after].concat().as_bytes()))
}

/// Fills in the checksum of a text that has [`SEAL`] in it.
pub(crate) fn sealed(name: &str, text: &str) -> String {
    match text.rsplit_once(SEAL) {
        Some((before, after)) => format!("{before}{SEAL}{}{after}", checksum(name, before, after)),
        None => text.into(),
    }
}

/// What [`sealed`] puts in the place of an export's [`SEAL`].
pub(crate) fn seal_of(text: &str) -> String {
    let (before, after) = text.rsplit_once(SEAL).unwrap_or_default();
    format!("{SEAL}{}", checksum("", before, after))
}

/// None if the text has no checksum.
fn is_unchanged(name: &str, text: &str) -> Option<bool> {
    let (before, rest) = text.rsplit_once(SEAL)?;
    let parts = rest.split_at_checked(CHECKSUM_DIGITS);
    Some(parts.is_some_and(|(found, after)| found == checksum(name, before, after)))
}

fn is_page(name: &str) -> bool {
    let number = name.strip_prefix("incident-").and_then(|rest| rest.split_once('.'));
    let is_incident =
        number.is_some_and(|(n, end)| n.parse::<usize>().is_ok() && ["html", "md"].contains(&end));
    is_incident || name == "index.html" || (name.starts_with("model-") && name.ends_with(".html"))
}

/// Whether a file is part of a report, as gpublame wrote it.
pub fn is_of_a_report(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let is_file = path.symlink_metadata().is_ok_and(|state| state.is_file());
    let holds =
        |test: &dyn Fn(&str) -> bool| is_file && fs::read_to_string(path).is_ok_and(|it| test(&it));
    let has_fields = |fields: &[&str]| {
        holds(&|json| fields.iter().all(|field| json.contains(&format!("\"{field}\":"))))
    };
    match name {
        "report.json" => has_fields(&["schema", "verdict", "verifications"]),
        "trend.json" => has_fields(&["format", "outlook", "days"]),
        // A damaged record beside its report is still ours.
        "day.json" => {
            has_fields(&["format", "verdict", "inputs"])
                || (is_file && is_of_a_report(&path.with_file_name("report.json")))
        }
        _ if is_page(name) => holds(&|page| {
            let has_mark = || page.contains(PAGE_MARK) || page.contains(MARKDOWN_MARK);
            is_unchanged(name, page).unwrap_or_else(has_mark)
        }),
        _ => false,
    }
}

pub(crate) fn is_foreign(path: &Path) -> bool {
    path.symlink_metadata().is_ok() && !is_of_a_report(path)
}

fn in_the_way(path: PathBuf) -> Error {
    let why = "gpublame did not write the file that is there, or it was edited; move it, or choose another --out";
    Error { path, cause: io::Error::other(why) }
}

/// Fails if a report could not write one of these files into a folder.
pub fn ensure_free(folder: &Path, names: &[&str]) -> Result<(), Error> {
    let mut paths = names.iter().map(|name| folder.join(name));
    paths.find(|path| is_foreign(path)).map_or(Ok(()), |path| Err(in_the_way(path)))
}

/// Fails unless writing an export to a path loses nothing: it is new, empty, a device, or an earlier export.
pub fn ensure_free_for_export(path: &Path) -> Result<(), Error> {
    let has_content = path.metadata().is_ok_and(|state| state.is_file() && state.len() > 0);
    let is_export = |text: String| {
        is_unchanged("", &text).unwrap_or_else(|| EXPORT_MARKS.iter().any(|it| text.contains(it)))
    };
    if has_content && !fs::read_to_string(path).is_ok_and(is_export) {
        return Err(in_the_way(path.into()));
    }
    Ok(())
}

/// Writes a file that appears whole, unless somebody else's has its name. Gives its path.
pub(crate) fn publish(
    folder: &Path,
    name: &str,
    text: io::Result<String>,
) -> Result<PathBuf, Error> {
    let path = folder.join(name);
    if is_foreign(&path) {
        return Ok(path);
    }
    let seal = |text| match is_page(name) {
        true => sealed(name, &format!("{text}\n<!-- {SEAL} -->\n")),
        false => text,
    };
    let temporary = folder.join(format!(".{name}.{}.tmp", std::process::id()));
    let written =
        fs::create_dir_all(folder).and(text).and_then(|it| fs::write(&temporary, seal(it)));
    let renamed = written
        .and_then(|()| fs::File::open(&temporary)?.sync_all())
        .and_then(|()| fs::rename(&temporary, &path));
    renamed.map(|()| path.clone()).map_err(|cause| {
        let _ = fs::remove_file(&temporary);
        Error { path, cause }
    })
}

/// Publishes a page anew if it is ours and `change` gives another text for it.
pub(crate) fn revise(
    folder: &Path,
    name: &str,
    change: impl Fn(&str) -> Option<String>,
) -> Result<(), Error> {
    let page = fs::read_to_string(folder.join(name)).unwrap_or_default();
    let unsealed = page.rsplit_once(&format!("\n<!-- {SEAL}")).map(|(text, _)| text);
    unsealed.and_then(change).map_or(Ok(()), |text| publish(folder, name, Ok(text)).map(drop))
}

/// Removes the pages of models and incidents that an earlier report had, and this one has not.
pub(crate) fn remove_old_pages(folder: &Path, current: &[PathBuf]) -> Result<(), Error> {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path();
        if entry.file_name().to_str().is_some_and(is_page)
            && !current.contains(&path)
            && is_of_a_report(&path)
        {
            fs::remove_file(&path).map_err(|cause| Error { path, cause })?;
        }
    }
    Ok(())
}
