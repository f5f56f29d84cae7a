//! A bucket's lock: an object that its holder keeps rewriting, each time on condition that nobody else has.
//!
//! Servers differ in the conditions that they honour, so they are tried on a scratch object first.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use object_store::{ObjectStoreExt, PutMode, UpdateVersion};

use super::Bucket;
use crate::lock::{self, Lock, Notice};
use crate::objects::Objects;
use crate::{Error, Result, layout};

/// The lock's holder renews it every `RENEWAL`. A lock that stays unchanged for `ABANDONED` has lost its holder.
const RENEWAL: Duration = Duration::from_secs(3);
const ABANDONED: Duration = Duration::from_secs(20);

/// How a server wants an ETag in `If-Match`.
#[derive(Debug, Clone, Copy)]
pub enum Spelling {
    /// As the server gave it, in quotes.
    Quoted,
    /// Ceph and DigitalOcean Spaces refuse the quotes.
    Bare,
}

impl Spelling {
    fn if_match(self, e_tag: &str) -> PutMode {
        let e_tag = match self {
            Spelling::Quoted => e_tag,
            Spelling::Bare => e_tag.trim_matches('"'),
        };
        PutMode::Update(UpdateVersion { e_tag: Some(e_tag.into()), version: None })
    }
}

/// The lock, which a thread renews until this is dropped, or until it finds the lock taken over.
pub struct Lease {
    bucket: Bucket,
    renewer: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Lock for Lease {
    fn check(&self) -> Result<()> {
        if self.renewer.as_ref().is_some_and(|(_, thread)| thread.is_finished()) {
            let why = "another process took it over while the server was away; run this again";
            return Err(self.bucket.cannot_lock(why));
        }
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((stop, renewer)) = self.renewer.take() {
            drop(stop);
            let _ = renewer.join();
        }
    }
}

impl Bucket {
    fn cannot_lock(&self, why: &str) -> Error {
        Error::io("lock", &self.path(layout::LOCK))(io::Error::other(why))
    }

    /// Writes new content to an object. Gives its ETag, or None if the condition did not hold.
    fn claim(&self, key: &str, mode: PutMode) -> Result<Option<String>> {
        let version = self.put_if(key, layout::unique_name().into(), mode)?;
        Ok(version.map(|version| version.e_tag.unwrap_or_default()))
    }

    /// None if the server lets a write pass whose condition is false, or refuses one whose condition is true.
    fn try_conditions(&self, scratch: &str) -> Result<Option<Spelling>> {
        let Some(e_tag) = self.claim(scratch, PutMode::Create)? else { return Ok(None) };
        if self.claim(scratch, PutMode::Create)?.is_some() {
            return Ok(None);
        }
        for spelling in [Spelling::Quoted, Spelling::Bare] {
            if self.claim(scratch, spelling.if_match(&e_tag))?.is_some() {
                let is_stale_refused = self.claim(scratch, spelling.if_match(&e_tag))?.is_none();
                return Ok(is_stale_refused.then_some(spelling));
            }
        }
        Ok(None)
    }

    fn spelling(&self) -> Result<Spelling> {
        if let Some(&spelling) = self.spelling.get() {
            return Ok(spelling);
        }
        let scratch = format!("{}.{}", layout::LOCK, layout::unique_name());
        let tried = self.try_conditions(&scratch);
        // A scratch object that stays behind does no harm.
        let _ = self.delete(&scratch);
        let spelling = tried?.ok_or_else(|| {
            self.cannot_lock(
                "this server cannot be locked, since it does not honour If-None-Match and If-Match on a PUT. \
                 Compaction, retention and purge need a server that does",
            )
        })?;
        Ok(*self.spelling.get_or_init(|| spelling))
    }

    fn lock_e_tag(&self) -> Result<Option<String>> {
        let head =
            self.ask("read", layout::LOCK, |client, path| async move { client.head(&path).await });
        match head {
            Err(error) if error.is_not_found() => Ok(None),
            held => Ok(held?.e_tag),
        }
    }

    pub(super) fn lease(&self, notice: Notice) -> Result<Lease> {
        let spelling = self.spelling()?;
        let mut seen = None;
        let mut seen_since = Instant::now();
        let mut e_tag = lock::wait_for(&self.path(layout::LOCK), notice, || {
            let Some(held) = self.lock_e_tag()? else {
                return self.claim(layout::LOCK, PutMode::Create);
            };
            if seen.replace(held.clone()).as_ref() != Some(&held) {
                seen_since = Instant::now();
            }
            if seen_since.elapsed() < ABANDONED {
                return Ok(None);
            }
            self.claim(layout::LOCK, spelling.if_match(&held))
        })?;
        let bucket = self.clone();
        let (stop, stopped) = mpsc::channel();
        let renewer = thread::spawn(move || {
            while stopped.recv_timeout(RENEWAL) == Err(RecvTimeoutError::Timeout) {
                match bucket.claim(layout::LOCK, spelling.if_match(&e_tag)) {
                    Ok(Some(renewed)) => e_tag = renewed,
                    Ok(None) => return,
                    Err(_) => {}
                }
            }
            // A lock that stays behind is taken over once it is seen to be abandoned.
            let _ = bucket.delete(layout::LOCK);
        });
        Ok(Lease { bucket: self.clone(), renewer: Some((stop, renewer)) })
    }
}
