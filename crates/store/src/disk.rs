//! Local files and folders that appear whole, and survive a power cut.

use std::fmt::Debug;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use crate::owner::Owner;
use crate::{Error, Result, layout};

/// The two calls on which durability rests. Tests put a disk that fails in their place.
pub trait Disk: Debug + Send + Sync {
    fn write(&self, mut file: &File, bytes: &[u8]) -> io::Result<()> {
        file.write_all(bytes)
    }

    fn sync(&self, file: &File) -> io::Result<()> {
        file.sync_all()
    }

    /// Who is to have the new files, if not this user.
    fn owner(&self) -> Option<Owner> {
        None
    }
}

#[derive(Debug)]
pub struct RealDisk {
    pub owner: Option<Owner>,
}

impl Disk for RealDisk {
    fn owner(&self) -> Option<Owner> {
        self.owner
    }
}

impl dyn Disk {
    pub fn hand_over(&self, path: &Path) {
        self.owner().into_iter().for_each(|owner| owner.take_over(path));
    }

    /// Makes a folder and its parents, and fsyncs each new entry.
    pub fn create_folder(&self, folder: &Path) -> Result<()> {
        if folder.is_dir() {
            return Ok(());
        }
        self.create_folder(parent(folder))?;
        match fs::create_dir(folder).inspect(|()| self.hand_over(folder)) {
            Err(cause) if cause.kind() != ErrorKind::AlreadyExists => {
                Err(Error::io("create", folder)(cause))
            }
            _ => self.sync_parent(folder),
        }
    }

    /// Writes under a temporary name and renames, with fsyncs if `durable`. The file stays locked until
    /// the result is dropped, so a temporary file that can be locked has lost its writer.
    pub fn publish(&self, path: &Path, bytes: &[u8], durable: bool) -> Result<File> {
        self.create_folder(parent(path))?;
        let temporary = path.with_file_name(format!(".{}.tmp", layout::unique_name()));
        let written = File::create_new(&temporary).and_then(|file| {
            file.lock()?;
            self.hand_over(&temporary);
            self.write(&file, bytes)?;
            if durable {
                self.sync(&file)?;
            }
            fs::rename(&temporary, path).map(|()| file)
        });
        if written.is_err() {
            // The write's error is the one to report, and readers pass over a leftover.
            let _ = fs::remove_file(&temporary);
        }
        let file = written.map_err(Error::io("write", path))?;
        if durable {
            self.sync_parent(path)?;
        }
        Ok(file)
    }

    pub fn sync_parent(&self, path: &Path) -> Result<()> {
        File::open(parent(path))
            .and_then(|folder| self.sync(&folder))
            .map_err(Error::io("sync", parent(path)))
    }
}

/// The entries of a folder, sorted. A folder that does not exist has none.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = match paths {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            vec![]
        }
        paths => paths.map_err(Error::io("list", folder))?,
    };
    paths.sort();
    Ok(paths)
}

/// A file that is gone already is no error.
pub fn delete(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(Error::io("delete", path)(cause)),
        _ => Ok(()),
    }
}

pub fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
