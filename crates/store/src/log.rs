//! The write-ahead log.
//!
//! A segment is a header (magic, format) and then records (length, CRC-32, a zstd frame of a
//! postcard [`Batch`]). Its writer holds a lock on it, so a segment that can be locked has lost its
//! writer. After a failed write nothing more is added to a segment, so only its end can be torn,
//! and a torn record was never acknowledged.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use gpublame_telemetry::Batch;

use crate::{Error, FORMAT, Result, durable, layout};

const MAGIC: &[u8; 8] = b"GPUBLWAL";
const EXTENSION: &str = "wal";

/// A batch with its length and checksum, ready to be appended.
pub fn record(batch: &Batch) -> Result<Vec<u8>> {
    let rows = postcard::to_stdvec(batch).map_err(Error::encode)?;
    let body = zstd::bulk::compress(&rows, 1).map_err(Error::encode)?;
    let length = u32::try_from(body.len()).map_err(Error::encode)?;
    Ok([&length.to_le_bytes()[..], &crc32fast::hash(&body).to_le_bytes(), &body].concat())
}

/// A segment that this process holds the lock on.
#[derive(Debug)]
pub struct Segment {
    path: PathBuf,
    file: File,
}

impl Segment {
    /// Starts a segment. It gets its name only once it is locked, so nobody takes it for abandoned.
    pub fn create(root: &Path) -> Result<Segment> {
        let folder = layout::log_folder(root);
        durable::create_folder(&folder)?;
        let path = folder.join(layout::unique_name()).with_extension(EXTENSION);
        let temporary = path.with_extension("tmp");
        let created = File::create_new(&temporary).and_then(|mut file| {
            file.lock()?;
            file.write_all(&[&MAGIC[..], &FORMAT.to_le_bytes()].concat())?;
            file.sync_all()?;
            fs::rename(&temporary, &path)?;
            Ok(file)
        });
        if created.is_err() {
            let _ = fs::remove_file(&temporary);
        }
        let file = created.map_err(Error::io("create", &path))?;
        durable::sync_parent(&path)?;
        Ok(Segment { path, file })
    }

    /// Takes over a segment, unless its writer is alive or it is gone.
    pub fn adopt(path: &Path) -> Result<Option<Segment>> {
        let file = match File::open(path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            file => file.map_err(Error::io("open", path))?,
        };
        match file.try_lock() {
            Ok(()) => Ok(path.exists().then(|| Segment { path: path.to_owned(), file })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(Error::io("lock", path)(cause)),
        }
    }

    /// Appends records with one fsync. After an error the segment must not be appended to again.
    pub fn append<'a>(&mut self, mut records: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        let written = records.try_for_each(|record| self.file.write_all(record));
        written.and_then(|()| self.file.sync_data()).map_err(Error::io("write", &self.path))
    }

    pub fn delete(&self) -> Result<()> {
        fs::remove_file(&self.path).map_err(Error::io("delete", &self.path))
    }

    /// Keeps a damaged segment for a person to look at, under a name that readers pass over.
    pub fn set_aside(&self) -> Result<()> {
        fs::rename(&self.path, self.path.with_extension("damaged"))
            .map_err(Error::io("rename", &self.path))
    }
}

pub fn segments(root: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = durable::list(&layout::log_folder(root))?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == EXTENSION));
    Ok(paths)
}

/// The rows of a segment, and what is wrong with it, if more is than a torn end.
pub fn read(path: &Path) -> Result<(Batch, Option<Error>)> {
    let bytes = match fs::read(path) {
        // It was flushed since it was listed, and its rows are in a Parquet file.
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok((Batch::default(), None)),
        bytes => bytes.map_err(Error::io("read", path))?,
    };
    let Some((format, mut rest)) = bytes.strip_prefix(MAGIC).and_then(word) else {
        return Ok((Batch::default(), Some(Error::damaged(path, "it has no log header"))));
    };
    Error::refuse_newer(path, format)?;

    let (mut rows, mut damage) = (Batch::default(), None);
    while !rest.is_empty() {
        if let Some((batch, after)) = next_record(rest) {
            rows.append(batch);
            rest = after;
            continue;
        }
        // A whole record after a bad one shows damage, where a crash would only have torn the end.
        let Some(skip) = (1..rest.len()).find(|&skip| next_record(&rest[skip..]).is_some()) else {
            break;
        };
        let at = bytes.len() - rest.len();
        damage.get_or_insert_with(|| {
            Error::damaged(path, format!("the record at byte {at} fails its checksum"))
        });
        rest = &rest[skip..];
    }
    Ok((rows, damage))
}

fn word(bytes: &[u8]) -> Option<(u32, &[u8])> {
    bytes.split_first_chunk().map(|(word, rest)| (u32::from_le_bytes(*word), rest))
}

fn next_record(bytes: &[u8]) -> Option<(Batch, &[u8])> {
    const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
    let (length, rest) = word(bytes)?;
    let (checksum, rest) = word(rest)?;
    let (body, rest) = rest.split_at_checked(length as usize)?;
    if !body.starts_with(&ZSTD_MAGIC) || crc32fast::hash(body) != checksum {
        return None;
    }
    Some((postcard::from_bytes(&zstd::decode_all(body).ok()?).ok()?, rest))
}
