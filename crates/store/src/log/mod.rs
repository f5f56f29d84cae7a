//! The write-ahead log.
//!
//! A segment is a header (magic, format) and then records (length, CRC-32, a zstd frame of the rows
//! as [`v1`] lays them out, in formats 1 and 2). Its writer holds a lock on it, so a segment that can be locked has lost
//! its writer. After a failed write nothing more is added to a segment, so only its end can be torn,
//! and a torn record was never acknowledged. A record with a good checksum was written whole, so one
//! that does not decode is damage wherever it stands.

mod v1;

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use gpublame_telemetry::Batch;

use crate::names::Names;
use crate::{Error, FORMAT, Result, Store, disk, layout};

const MAGIC: &[u8; 8] = b"GPUBLWAL";
const EXTENSION: &str = "wal";
const DAMAGED: &str = "damaged";

/// A batch with its length and checksum, ready to be appended, and its size before compression.
pub fn record(batch: &Batch) -> Result<(Vec<u8>, usize)> {
    let rows = v1::encode(batch).map_err(Error::encode)?;
    Ok((frame(&rows)?, rows.len()))
}

/// Compresses encoded rows, and puts their length and checksum before them.
pub fn frame(rows: &[u8]) -> Result<Vec<u8>> {
    let body = zstd::bulk::compress(rows, 1).map_err(Error::encode)?;
    let length = u32::try_from(body.len()).map_err(Error::encode)?;
    Ok([&length.to_le_bytes()[..], &crc32fast::hash(&body).to_le_bytes(), &body].concat())
}

/// A segment that this process holds the lock on.
#[derive(Debug)]
pub struct Segment {
    store: Store,
    path: PathBuf,
    file: File,
    /// The size of its acknowledged records.
    pub bytes: u64,
}

impl Segment {
    /// Starts a segment. It gets its name only once it is locked, so nobody takes it for abandoned.
    pub fn create(store: &Store) -> Result<Segment> {
        let none = || {
            Error::io("log to", store.root())(io::Error::other(
                "a bucket needs a local folder for the log",
            ))
        };
        let path = store
            .log_folder
            .as_ref()
            .ok_or_else(none)?
            .join(layout::unique_name())
            .with_extension(EXTENSION);
        let file =
            store.disk.publish(&path, &[&MAGIC[..], &FORMAT.to_le_bytes()].concat(), true)?;
        Ok(Segment { store: store.clone(), path, file, bytes: 0 })
    }

    /// Takes over the segments whose writers are dead.
    pub fn abandoned(store: &Store) -> Result<Vec<Segment>> {
        let mut adopted = Vec::new();
        for path in store.log_folder.as_deref().map_or(Ok(vec![]), segments)? {
            let file = match File::open(&path) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
                file => file.map_err(Error::io("open", &path))?,
            };
            match file.try_lock() {
                Ok(()) => adopted.extend(fs::metadata(&path).ok().map(|state| Segment {
                    store: store.clone(),
                    path,
                    file,
                    bytes: state.len(),
                })),
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(cause)) => return Err(Error::io("lock", &path)(cause)),
            }
        }
        Ok(adopted)
    }

    /// Appends records with one fsync. After an error the segment must not be appended to again.
    pub fn append(&mut self, records: &[&[u8]]) -> Result<()> {
        let (disk, bytes) = (&self.store.disk, records.concat());
        disk.write(&self.file, &bytes)
            .and_then(|()| disk.sync(&self.file))
            .map_err(Error::io("write", &self.path))?;
        self.bytes += bytes.len() as u64;
        Ok(())
    }

    /// Removes it unread. If that fails, the next writer to start does it.
    pub fn discard(self) {
        let _ = disk::delete(&self.path);
    }

    /// Turns it into Parquet and removes it. Gives its rows' number, and what was wrong with it.
    /// A damaged one is kept for a person to look at, under a name that readers pass over.
    pub fn flush(&self) -> Result<(usize, Option<Error>)> {
        let (rows, damage) = read(&self.path)?;
        self.store.write_with(&rows, names(&self.path))?;
        match damage {
            Some(_) => fs::rename(&self.path, self.path.with_extension(DAMAGED))
                .map_err(Error::io("rename", &self.path))?,
            None => disk::delete(&self.path)?,
        }
        Ok((rows.len(), damage))
    }
}

/// Tries whether the log would take so many bytes now, and leaves nothing behind.
pub fn probe(store: &Store, bytes: usize) -> Result<()> {
    store.log_folder.iter().try_for_each(|folder| {
        let path = folder.join(format!(".{}.tmp", layout::unique_name()));
        store.disk.publish(&path, &vec![0; bytes], true).map(drop).and(disk::delete(&path))
    })
}

/// The rule by which a segment's span names were masked, which follows from its format.
pub fn names(path: &Path) -> Names {
    let mut header = [0; MAGIC.len() + 4];
    let is_read = File::open(path).and_then(|mut file| file.read_exact(&mut header)).is_ok();
    if is_read && header.ends_with(&1u32.to_le_bytes()) { Names::Earlier } else { Names::Current }
}

fn with_extension(folder: &Path, wanted: &str) -> Result<Vec<PathBuf>> {
    Ok(disk::list(folder)?
        .into_iter()
        .filter(|path| path.extension().is_some_and(|extension| extension == wanted))
        .collect())
}

pub fn segments(folder: &Path) -> Result<Vec<PathBuf>> {
    with_extension(folder, EXTENSION)
}

pub fn set_aside(folder: &Path) -> Result<Vec<PathBuf>> {
    with_extension(folder, DAMAGED)
}

/// The rows of a segment, and what is wrong with it, if more is than a torn end.
pub fn read(path: &Path) -> Result<(Batch, Option<Error>)> {
    match fs::read(path) {
        // It was flushed since it was listed, and its rows are in a Parquet file.
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok((Batch::default(), None)),
        bytes => parse(path, &bytes.map_err(Error::io("read", path))?),
    }
}

fn parse(path: &Path, bytes: &[u8]) -> Result<(Batch, Option<Error>)> {
    let Some((format, mut rest)) = bytes.strip_prefix(MAGIC).and_then(word) else {
        return Ok((Batch::default(), Some(Error::damaged(path, "it has no log header"))));
    };
    Error::refuse_newer(path, format)?;
    let (mut rows, mut damage) = (Batch::default(), None);
    while !rest.is_empty() {
        let at = bytes.len() - rest.len();
        let mut note = |fault: String| {
            damage.get_or_insert_with(|| {
                Error::damaged(path, format!("the record at byte {at} {fault}"))
            });
        };
        if let Some((body, after)) = next_record(rest) {
            match zstd::decode_all(body).map_err(Into::into).and_then(|plain| v1::decode(&plain)) {
                Ok(batch) => rows.append(batch),
                Err(cause) => note(format!("has a good checksum and does not decode ({cause})")),
            }
            rest = after;
            continue;
        }
        // A whole record after a bad one shows damage, where a crash would only have torn the end.
        let Some(skip) = (1..rest.len()).find(|&skip| next_record(&rest[skip..]).is_some()) else {
            break;
        };
        note("fails its checksum".into());
        rest = &rest[skip..];
    }
    Ok((rows, damage))
}

fn word(bytes: &[u8]) -> Option<(u32, &[u8])> {
    bytes.split_first_chunk().map(|(word, rest)| (u32::from_le_bytes(*word), rest))
}

/// The body of the record at the start of `bytes`, if it is whole, and what follows it.
fn next_record(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
    let (length, rest) = word(bytes)?;
    let (checksum, rest) = word(rest)?;
    let (body, rest) = rest.split_at_checked(length as usize)?;
    (body.starts_with(&ZSTD_MAGIC) && crc32fast::hash(body) == checksum).then_some((body, rest))
}
