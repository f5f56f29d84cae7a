//! Local files and folders that appear whole, and survive a power cut.

use std::fmt::Debug;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::owner::Owner;
use crate::{Error, Result, layout};

/// The modes of new files and folders, from which the umask takes its bits.
pub const ANY_FILE: u32 = 0o666;
const ANY_FOLDER: u32 = 0o777;
/// The bits of a mode that are for the group and for everybody else.
pub const OTHER_USERS: u32 = 0o077;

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
        self.create_folder_with_mode(folder, ANY_FOLDER)
    }

    /// Makes a folder that other users cannot enter. One that exists keeps its mode.
    pub fn create_closed_folder(&self, folder: &Path) -> Result<()> {
        self.create_folder_with_mode(folder, ANY_FOLDER & !OTHER_USERS)
    }

    fn create_folder_with_mode(&self, folder: &Path, mode: u32) -> Result<()> {
        if folder.is_dir() {
            return Ok(());
        }
        self.create_folder(parent(folder))?;
        match fs::DirBuilder::new().mode(mode).create(folder).inspect(|()| self.hand_over(folder)) {
            Err(cause) if cause.kind() != ErrorKind::AlreadyExists => {
                Err(Error::io("create", folder)(cause))
            }
            _ => self.sync_parent(folder),
        }
    }

    /// Writes under a temporary name and renames, with fsyncs if `durable`. The file stays locked until
    /// the result is dropped, so a temporary file that can be locked has lost its writer.
    pub fn publish(&self, path: &Path, bytes: &[u8], durable: bool) -> Result<File> {
        self.publish_with_mode(path, bytes, durable, ANY_FILE)
    }

    pub fn publish_with_mode(
        &self,
        path: &Path,
        bytes: &[u8],
        durable: bool,
        mode: u32,
    ) -> Result<File> {
        self.create_folder(parent(path))?;
        let temporary = path.with_file_name(format!(".{}.tmp", layout::unique_name()));
        let created =
            File::options().read(true).write(true).create_new(true).mode(mode).open(&temporary);
        let written = created.and_then(|file| {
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

/// Closes a folder to other users.
pub fn close(folder: &Path) -> io::Result<()> {
    let mode = folder.metadata()?.permissions().mode();
    fs::set_permissions(folder, fs::Permissions::from_mode(mode & !OTHER_USERS))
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
