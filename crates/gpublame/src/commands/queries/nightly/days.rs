//! The folder of the days' reports. A kill at any point leaves every day whole or absent, and the
//! user's own files in a day's folder pass from each report of that day to the next.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Result, bail};
use gpublame_report::trend::{self, Day};
use gpublame_report::{MAIN_FILES, files};
use jiff::civil::Date;
use serde::{Deserialize, Serialize};

use crate::commands::queries::report::tell_kept;
use crate::output::{note, warn};

const SUMMARY: &str = "day.json";
/// A day is built in the first, and the one that it replaces waits in the second for a moment.
pub const BUILDING: &str = ".building";
const REPLACED: &str = ".replaced";

/// What is kept of a day.
#[derive(Serialize, Deserialize)]
pub struct Record {
    #[serde(flatten)]
    pub day: Day,
    /// The spans and the GPU samples that it was made from. Earlier releases did not note them.
    #[serde(default)]
    pub stored_rows: Option<[usize; 2]>,
}

/// The verifications in a day's report, for a day whose record cannot be read.
pub fn reported_verifications(out: &Path, date: Date) -> Option<usize> {
    let report = fs::read(out.join(date.to_string()).join("report.json")).ok()?;
    serde_json::from_slice::<serde_json::Value>(&report).ok()?["verifications"]
        .as_u64()?
        .try_into()
        .ok()
}

/// Waits for any other run, and clears up after one that was killed.
pub fn take_turn(out: &Path) -> Result<File> {
    fs::create_dir_all(out.join(REPLACED))?;
    let lock = gpublame_store::lock_file(&out.join(".lock"), |text| note(text))?;
    for entry in fs::read_dir(out.join(REPLACED))? {
        let (old, own) = entry.map(|entry| (entry.path(), out.join(entry.file_name())))?;
        if own.exists() { retire(&old, &own)? } else { fs::rename(old, own)? }
    }
    discard_unpublished(out)?;
    Ok(lock)
}

/// Fails if a day's report cannot be written without harm to something of the user's.
pub fn ensure_free(out: &Path, date: Date) -> Result<()> {
    let folder = out.join(date.to_string());
    if folder.symlink_metadata().is_ok_and(|state| !state.is_dir()) {
        bail!("cannot write {}: a file or a link has that name; move it", folder.display());
    }
    files::ensure_free(&folder, &MAIN_FILES)?;
    Ok(files::ensure_free(&folder, &[SUMMARY])?)
}

/// Removes the folder of a report that has been replaced, and moves the user's files from it to the new one.
fn retire(old: &Path, new: &Path) -> io::Result<()> {
    let mut names: Vec<_> =
        fs::read_dir(old)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()?;
    // In this order `day.json` goes before `report.json`, by which it is known.
    names.sort();
    for name in names {
        let (from, to) = (old.join(&name), new.join(&name));
        if files::is_of_a_report(&from) {
            fs::remove_file(from)?;
            continue;
        }
        if files::is_of_a_report(&to) {
            fs::remove_file(&to)?;
            tell_kept(&to);
        } else if to.symlink_metadata().is_ok() {
            let (from, to) = (from.display(), to.display());
            return Err(io::Error::other(format!(
                "{from} belongs at {to}, which is taken; move one of them"
            )));
        }
        fs::rename(from, to)?;
    }
    File::open(new)?.sync_all()?;
    fs::remove_dir(old)
}

pub fn discard_unpublished(out: &Path) -> io::Result<()> {
    fs::remove_dir_all(out.join(BUILDING))
        .or_else(|cause| if cause.kind() == ErrorKind::NotFound { Ok(()) } else { Err(cause) })
}

pub fn publish(out: &Path, record: &Record) -> io::Result<()> {
    let day = &record.day;
    let (new, own, old) = (
        out.join(BUILDING),
        out.join(day.date.to_string()),
        out.join(REPLACED).join(day.date.to_string()),
    );
    fs::write(new.join(SUMMARY), serde_json::to_string_pretty(record)? + "\n")?;
    [new.join(SUMMARY), new.clone()].iter().try_for_each(|path| File::open(path)?.sync_all())?;
    let replaces = own.exists();
    if replaces {
        fs::rename(&own, &old)?;
    }
    fs::rename(new, &own)?;
    File::open(out)?.sync_all()?;
    if replaces { retire(&old, &own) } else { Ok(()) }
}

pub fn read_days(out: &Path) -> Result<BTreeMap<Date, Record>> {
    let mut days = BTreeMap::new();
    for entry in fs::read_dir(out)? {
        let folder = entry?.path();
        let Some(date) = folder.file_name().and_then(|name| name.to_str()?.parse::<Date>().ok())
        else {
            continue;
        };
        let path = folder.join(SUMMARY);
        if !path.exists() && !folder.join("report.json").exists() {
            continue;
        }
        let json = fs::read(&path)
            .map_err(anyhow::Error::from)
            .and_then(|bytes| Ok(serde_json::from_slice::<serde_json::Value>(&bytes)?));
        if let Some(found) = json
            .as_ref()
            .ok()
            .and_then(|json| json["format"].as_u64())
            .filter(|&found| found > trend::FORMAT.into())
        {
            bail!(
                "{} has format {found}, and this gpublame reads up to {}; upgrade it",
                path.display(),
                trend::FORMAT
            );
        }
        match json.and_then(|json| Ok(serde_json::from_value(json)?)) {
            Ok(Record { day, stored_rows }) => {
                days.insert(date, Record { day: Day { date, ..day }, stored_rows });
            }
            Err(cause) => warn(format!(
                "cannot read {}: {cause}. The day is reported anew if the store still has it.",
                path.display()
            )),
        }
    }
    Ok(days)
}
