//! The folder of the days' reports. A kill at any point leaves every day whole or absent.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Result, bail};
use gpublame_report::trend::{self, Day};
use jiff::civil::Date;
use serde::{Deserialize, Serialize};

use crate::output::warn;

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
pub fn take_turn(out: &Path) -> io::Result<File> {
    fs::create_dir_all(out.join(REPLACED))?;
    let lock = File::options().create(true).append(true).open(out.join(".lock"))?;
    lock.lock()?;
    for entry in fs::read_dir(out.join(REPLACED))? {
        let (old, own) = entry.map(|entry| (entry.path(), out.join(entry.file_name())))?;
        if own.exists() { fs::remove_dir_all(old)? } else { fs::rename(old, own)? }
    }
    discard_unpublished(out).map(|()| lock)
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
    fs::rename(new, own)?;
    File::open(out)?.sync_all()?;
    if replaces { fs::remove_dir_all(old) } else { Ok(()) }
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
