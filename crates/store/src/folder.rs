//! A store's files in a local folder. `object_store` has such a back end too, but it does not fsync.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use gpublame_telemetry::time::SECOND;

use crate::disk::{self, Disk};
use crate::lock::{self, Lock, Notice};
use crate::objects::{Object, Objects, Put};
use crate::{Error, Result, layout, owner};

/// No file of a store lies deeper than this.
const MAX_DEPTH: usize = 4;

#[derive(Debug)]
pub struct Folder {
    pub root: PathBuf,
    pub disk: Arc<dyn Disk>,
}

impl Folder {
    fn walk(
        &self,
        folder: &Path,
        depth: usize,
        found: &mut Vec<(PathBuf, fs::Metadata)>,
    ) -> Result<()> {
        // A folder that is read while files are replaced may show neither the old nor the new.
        let mut earlier = disk::list(folder)?;
        let entries = loop {
            let later = disk::list(folder)?;
            let entries: Vec<_> =
                later.iter().map(|path| (path.clone(), fs::metadata(path))).collect();
            let stayed =
                |path: &PathBuf| disk::is_hidden(path) || later.binary_search(path).is_ok();
            let is_there = |(path, state): &(PathBuf, std::io::Result<_>)| {
                state.is_ok() || disk::is_hidden(path) || path.symlink_metadata().is_ok()
            };
            if earlier.iter().all(stayed) && entries.iter().all(is_there) {
                break entries;
            }
            earlier = later;
        };
        for (path, state) in entries {
            match state {
                Ok(state) if state.is_dir() && depth < MAX_DEPTH && !disk::is_hidden(&path) => {
                    self.walk(&path, depth + 1, found)?
                }
                Ok(state) => found.extend(state.is_file().then_some((path, state))),
                Err(_) if disk::is_hidden(&path) => {}
                Err(cause) => return Err(Error::io("read", &path)(cause)),
            }
        }
        Ok(())
    }
}

impl Objects for Folder {
    fn path(&self, key: &str) -> PathBuf {
        self.root.join(key)
    }

    fn list(&self, folder: &str) -> Result<Vec<Object>> {
        let mut found = Vec::new();
        self.walk(&self.path(folder), 0, &mut found)?;
        let object = |(path, state): (PathBuf, fs::Metadata)| {
            let key = path
                .strip_prefix(&self.root)
                .ok()
                .filter(|_| !disk::is_hidden(&path))?
                .to_str()?
                .to_owned();
            Some(Object {
                key,
                size: state.len(),
                modified_ns: state
                    .mtime()
                    .saturating_mul(SECOND)
                    .saturating_add(state.mtime_nsec()),
            })
        };
        Ok(found.into_iter().filter_map(object).collect())
    }

    fn get(&self, key: &str) -> Result<Bytes> {
        fs::read(self.path(key)).map(Bytes::from).map_err(Error::io("read", &self.path(key)))
    }

    fn get_ranges(&self, key: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let read = |mut file: File| {
            let one = |range: &Range<u64>| {
                // Read in this way, the buffer need not be zeroed first.
                let length = range.end - range.start;
                let mut bytes = Vec::with_capacity(length as usize);
                file.seek(SeekFrom::Start(range.start))?;
                match (&file).take(length).read_to_end(&mut bytes)? as u64 == length {
                    true => Ok(bytes.into()),
                    false => Err(ErrorKind::UnexpectedEof.into()),
                }
            };
            ranges.iter().map(one).collect()
        };
        File::open(self.path(key)).and_then(read).map_err(Error::io("read", &self.path(key)))
    }

    fn put(&self, key: &str, bytes: Bytes, how: Put) -> Result<()> {
        let mode = match how {
            Put::Secret => owner::shared_mode(&self.root).map_or(0o600, |mode| mode & 0o666),
            _ => disk::ANY_FILE,
        };
        self.disk.publish_with_mode(&self.path(key), &bytes, how != Put::Cache, mode).map(drop)
    }

    fn settle(&self, key: &str) -> Result<()> {
        self.disk.sync_parent(&self.path(key))
    }

    fn delete(&self, key: &str) -> Result<()> {
        disk::delete(&self.path(key))
    }

    fn lock(&self, notice: Notice) -> Result<Box<dyn Lock>> {
        let path = self.path(layout::LOCK);
        let file = lock::lock_file(&path, notice)?;
        self.disk.hand_over(&path);
        Ok(Box::new(file))
    }

    /// Only the outermost folder is closed, so that the owner can open the whole store with one `chmod`.
    fn prepare(&self) -> Result<()> {
        self.disk.create_closed_folder(&self.root)?;
        if owner::shared_mode(&self.root).is_some() {
            return Ok(());
        }
        // A folder that holds the user's own files keeps its mode, as does one that is not this user's.
        if disk::list(&self.root)?.is_empty() && disk::close(&self.root).is_ok() {
            return Ok(());
        }
        let state = self.root.metadata().map_err(Error::io("read", &self.root))?;
        if state.mode() & disk::OTHER_USERS == 0 {
            return Ok(());
        }
        let mut folders = layout::FOLDERS.iter().chain([&layout::DAMAGED]);
        folders.try_for_each(|folder| self.disk.create_closed_folder(&self.path(folder)))
    }

    fn tidy(&self) -> Result<()> {
        let mut found = Vec::new();
        layout::FOLDERS
            .iter()
            .try_for_each(|folder| self.walk(&self.path(folder), 0, &mut found))?;
        // An empty temporary file may be about to be locked by its writer, so it stays.
        for (path, _) in
            found.iter().filter(|(path, state)| disk::is_hidden(path) && state.len() > 0)
        {
            if path.to_str().is_some_and(layout::is_own_file)
                && File::open(path).is_ok_and(|file| file.try_lock().is_ok())
            {
                disk::delete(path)?;
            }
        }
        for day in layout::FOLDERS
            .iter()
            .filter_map(|folder| disk::list(&self.path(folder)).ok())
            .flatten()
        {
            // Only an empty folder can be removed, and one of today may be about to be written to.
            let is_past = |name: &std::ffi::OsStr| {
                let date = name.to_str().and_then(|name| name.strip_prefix("date="));
                date.is_some_and(|date| date < layout::yesterday().as_str())
            };
            if day.file_name().is_some_and(is_past) {
                disk::list(&day)?
                    .iter()
                    .chain([&day])
                    .for_each(|folder| drop(fs::remove_dir(folder)));
            }
        }
        Ok(())
    }

    fn is_remote(&self) -> bool {
        false
    }
}
