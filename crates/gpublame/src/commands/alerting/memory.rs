//! The file in which a receiver leaves its alerts to its next start.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use gpublame_watch::Saved;

use crate::output::warn;

/// The most receivers that keep their alerts in one folder.
const MAX_RECEIVERS: usize = 256;

pub struct Memory {
    /// Its file, and the lock that keeps other receivers from it. None if there is no file to be had.
    slot: Option<(PathBuf, File)>,
    is_failing: bool,
}

fn free_slot(folder: &Path) -> io::Result<(PathBuf, File)> {
    fs::create_dir_all(folder)?;
    for number in 0..MAX_RECEIVERS {
        let path = folder.join(format!("{number}.json"));
        let lock = File::options().create(true).append(true).open(path.with_extension("lock"))?;
        match lock.try_lock() {
            Ok(()) => return Ok((path, lock)),
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(cause)) => return Err(cause),
        }
    }
    Err(io::Error::other(format!("{MAX_RECEIVERS} other receivers use it")))
}

fn replace(path: &Path, saved: Saved) -> io::Result<()> {
    let new = path.with_extension("new");
    let mut file = File::create(&new)?;
    file.write_all(saved.into_json()?.as_bytes())?;
    file.sync_all()?;
    fs::rename(new, path)
}

impl Memory {
    /// Takes the first file in a folder that no running receiver has.
    pub fn open(folder: &Path) -> Memory {
        let slot = free_slot(folder).inspect_err(|cause| {
            warn(format!(
                "Alerts will not outlive a restart: cannot use {}: {cause}.",
                folder.display()
            ))
        });
        Memory { slot: slot.ok(), is_failing: false }
    }

    pub fn read(&self) -> Saved {
        let Some((path, _)) = &self.slot else { return Saved::default() };
        match fs::read(path).and_then(|text| Ok(Saved::from_json(&text)?)) {
            Ok(saved) => saved,
            Err(cause) if cause.kind() == ErrorKind::NotFound => Saved::default(),
            Err(cause) => {
                warn(format!("Alerts begin anew: cannot read {}: {cause}.", path.display()));
                Saved::default()
            }
        }
    }

    /// Gives false if it is worth trying again.
    pub fn write(&mut self, saved: Saved) -> bool {
        let Some((path, _)) = &self.slot else { return true };
        let written = replace(path, saved);
        if let (Err(cause), false) = (&written, self.is_failing) {
            warn(format!("cannot write {}: {cause}; trying again.", path.display()));
        }
        self.is_failing = written.is_err();
        written.is_ok()
    }
}
