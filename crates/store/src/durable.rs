//! Files and folders that appear whole, and survive a power cut.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use crate::{Error, Result, layout};

/// Makes a folder and its parents, and fsyncs each new entry.
pub fn create_folder(folder: &Path) -> Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    create_folder(parent(folder))?;
    match fs::create_dir(folder) {
        Err(cause) if cause.kind() != ErrorKind::AlreadyExists => {
            Err(Error::io("create", folder)(cause))
        }
        _ => sync_parent(folder),
    }
}

/// Writes under a temporary name, fsyncs, renames, and fsyncs the folder.
pub fn publish(path: &Path, bytes: &[u8]) -> Result<()> {
    write_and_rename(path, bytes, true)?;
    sync_parent(path)
}

/// Like [`publish`] without the fsyncs, for a file that carries a checksum and can be made again.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    write_and_rename(path, bytes, false)
}

/// Fsyncs the folder that holds `path`.
pub fn sync_parent(path: &Path) -> Result<()> {
    let folder = parent(path);
    File::open(folder).and_then(|folder| folder.sync_all()).map_err(Error::io("sync", folder))
}

/// The entries of a folder, sorted. A folder that does not exist has none.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(folder) {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(vec![]);
        }
        entries => entries.map_err(Error::io("list", folder))?,
    };
    let paths: std::io::Result<Vec<_>> = entries.map(|entry| Ok(entry?.path())).collect();
    let mut paths = paths.map_err(Error::io("list", folder))?;
    paths.sort();
    Ok(paths)
}

fn write_and_rename(path: &Path, bytes: &[u8], sync: bool) -> Result<()> {
    create_folder(parent(path))?;
    let temporary = path.with_file_name(format!(".{}.tmp", layout::unique_name()));
    let written = File::create_new(&temporary).and_then(|mut file| {
        file.write_all(bytes)?;
        if sync {
            file.sync_all()?;
        }
        fs::rename(&temporary, path)
    });
    if written.is_err() {
        // The write's error is the one to report, and readers pass over a leftover.
        let _ = fs::remove_file(&temporary);
    }
    written.map_err(Error::io("write", path))
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
