//! Waiting for a lock. No wait is silent, and none is endless.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::{Error, Result};

const POLL: Duration = Duration::from_millis(200);
/// Most holders are done sooner, so the first message comes after this long.
const QUIET: Duration = Duration::from_secs(2);
const REMINDER: Duration = Duration::from_secs(60);
/// Longer than the compaction of a busy day, and shorter than the time to the next nightly run.
const LONGEST_WAIT: Duration = Duration::from_secs(2 * 3600);

/// Tells the user what a command is waiting for.
pub type Notice = fn(&str);

/// A lock that this process has taken. Dropping it releases it.
pub trait Lock: Send {
    /// Fails if another process has taken the lock over.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

impl Lock for File {}

/// Repeats `attempt` until it gives the lock at `path`.
pub fn wait_for<T>(
    path: &Path,
    notice: Notice,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let start = Instant::now();
    let mut next_notice = QUIET;
    while start.elapsed() < LONGEST_WAIT {
        if let Some(lock) = attempt()? {
            return Ok(lock);
        }
        if start.elapsed() >= next_notice {
            notice(&format!("Waiting for {}, which another process holds.", path.display()));
            next_notice += REMINDER;
        }
        std::thread::sleep(POLL);
    }
    Err(Error::io("lock", path)(io::Error::other("another process has held it for two hours")))
}

/// Locks a local file, which is made if it is missing. Dropping the result releases the lock.
pub fn lock_file(path: &Path, notice: Notice) -> Result<File> {
    let file = File::options().create(true).append(true).open(path);
    let file = file.map_err(Error::io("lock", path))?;
    wait_for(path, notice, || match file.try_lock() {
        Ok(()) => Ok(Some(())),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(cause)) => Err(Error::io("lock", path)(cause)),
    })?;
    Ok(file)
}
