//! What can go wrong in a store. Each error names its path.

use std::io;
use std::path::{Path, PathBuf};

/// A store operation failed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("cannot {action} {path}: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{path} is {what}; a store is a folder, or s3://BUCKET/PREFIX")]
    NotAStore { path: PathBuf, what: &'static str },
    #[error(
        "{path} has format {found}, and this gpublame reads up to {}; upgrade it",
        crate::FORMAT
    )]
    NewerFormat { path: PathBuf, found: u32 },
    #[error("{path} is damaged: {cause}")]
    Damaged { path: PathBuf, cause: String },
    #[error(
        "{0} holds rows that are not known to be simulated, so no simulated rows go there; name a new store with --store"
    )]
    HoldsRealRows(PathBuf),
    #[error("cannot encode rows: {0}")]
    Encode(String),
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error + use<> {
        let path = path.to_owned();
        move |cause| Error::Io { action, path, cause }
    }

    pub(crate) fn damaged(path: &Path, cause: impl ToString) -> Error {
        Error::Damaged { path: path.to_owned(), cause: cause.to_string() }
    }

    pub(crate) fn encode(cause: impl ToString) -> Error {
        Error::Encode(cause.to_string())
    }

    pub(crate) fn refuse_newer(path: &Path, found: u32) -> Result<(), Error> {
        if found > crate::FORMAT {
            Err(Error::NewerFormat { path: path.to_owned(), found })
        } else {
            Ok(())
        }
    }

    pub(crate) fn is_not_found(&self) -> bool {
        matches!(self, Error::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }
}
