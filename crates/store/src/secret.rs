//! The secret under which keys are hashed. All who write to one store must use the same.

use crate::objects::Put;
use crate::{Error, FORMAT, Result, Store, layout};

const PREFIX: &str = "gpublame secret format ";

impl Store {
    /// The store's own secret, if a writer has made one.
    pub fn existing_secret(&self) -> Result<Option<Vec<u8>>> {
        match self.read_secret() {
            Err(error) if error.is_not_found() => Ok(None),
            found => found.map(Some),
        }
    }

    /// The store's own secret. It is made at random when it is first asked for.
    pub fn secret(&self) -> Result<Vec<u8>> {
        if let Some(secret) = self.existing_secret()? {
            return Ok(secret);
        }
        self.create()?;
        // A bucket refuses a second writer by itself, and a folder needs the lock for that.
        let _lock = (!self.is_remote()).then(|| self.lock()).transpose()?;
        if self.read_secret().is_err_and(|error| error.is_not_found()) {
            let [high, low]: [u128; 2] = rand::random();
            let text = format!("{PREFIX}{FORMAT}\n{high:032x}{low:032x}\n");
            self.objects.put(layout::SECRET, text.into(), Put::Secret)?;
        }
        self.read_secret()
    }

    fn read_secret(&self) -> Result<Vec<u8>> {
        let (bytes, path) = (self.objects.get(layout::SECRET)?, self.objects.path(layout::SECRET));
        let text = String::from_utf8_lossy(&bytes);
        let parts = text.strip_prefix(PREFIX).and_then(|rest| rest.trim().split_once('\n'));
        let (format, secret) = parts
            .and_then(|(format, secret)| Some((format.trim().parse().ok()?, secret)))
            .ok_or_else(|| {
                Error::damaged(&path, "it holds no secret; delete it to have a new one made")
            })?;
        Error::refuse_newer(&path, format).map(|()| secret.into())
    }
}
