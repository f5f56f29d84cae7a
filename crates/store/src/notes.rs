//! What a store remembers about itself: its keys, and the folders that reports have gone to.
//!
//! Each note is a small file that is named after its content, so writers need no lock.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gpublame_telemetry::key;
use xxhash_rust::xxh3::xxh3_64;

use crate::objects::Put;
use crate::{Error, FORMAT, Result, Store, layout};

const PREFIX: &str = "gpublame note format ";
const EXTENSION: &str = ".note";

/// An attribute that a writer was told to take as the key.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct KnownKey {
    /// Its name.
    pub attribute: String,
    fingerprint: String,
}

/// Tells secrets apart, and does not reveal them.
fn fingerprint(secret: &[u8]) -> String {
    format!("{:016x}", key::hash(secret, "gpublame"))
}

impl KnownKey {
    /// Whether its values were hashed under this secret.
    pub fn is_hashed_under(&self, secret: &[u8]) -> bool {
        self.fingerprint == fingerprint(secret)
    }
}

impl Store {
    fn add_note(&self, folder: &str, text: &str) -> Result<()> {
        let name = format!("{folder}/{:016x}{EXTENSION}", xxh3_64(text.as_bytes()));
        match self.objects.get(&name) {
            Err(error) if error.is_not_found() => {}
            found => return found.map(drop),
        }
        self.create()?;
        self.objects.put(&name, format!("{PREFIX}{FORMAT}\n{text}\n").into(), Put::IfAbsent)
    }

    fn notes(&self, folder: &str) -> Result<BTreeSet<String>> {
        let mut notes = BTreeSet::new();
        for object in self.objects.list(folder)?.iter().filter(|it| it.key.ends_with(EXTENSION)) {
            let path = self.objects.path(&object.key);
            let bytes = self.objects.get(&object.key)?;
            let text = String::from_utf8_lossy(&bytes);
            let parts = text.strip_prefix(PREFIX).and_then(|rest| rest.split_once('\n'));
            let (format, note) = parts
                .and_then(|(format, note)| Some((format.parse().ok()?, note.strip_suffix('\n')?)))
                .ok_or_else(|| Error::damaged(&path, "it holds no note; delete it"))?;
            Error::refuse_newer(&path, format)?;
            notes.insert(note.to_owned());
        }
        Ok(notes)
    }

    /// Notes that an attribute is hashed as the key, so that an erasure needs no config.
    pub fn remember_key(&self, attribute: &str, secret: &[u8]) -> Result<()> {
        self.add_note(layout::KEYS, &format!("{attribute} {}", fingerprint(secret)))
    }

    /// What [`Store::remember_key`] was given.
    pub fn known_keys(&self) -> Result<Vec<KnownKey>> {
        let key = |note: String| {
            let (attribute, fingerprint) = note.split_once(' ')?;
            Some(KnownKey { attribute: attribute.into(), fingerprint: fingerprint.into() })
        };
        Ok(self.notes(layout::KEYS)?.into_iter().filter_map(key).collect())
    }

    /// The attributes of the known keys, and the one given to [`Store::with_key`].
    pub fn key_attributes(&self) -> Result<BTreeSet<String>> {
        let known = self.known_keys()?.into_iter().map(|key| key.attribute);
        Ok(known.chain(self.key.clone()).collect())
    }

    /// Notes a folder that holds reports on this store, so that an erasure can search it.
    pub fn remember_report(&self, folder: &Path) -> Result<()> {
        self.refuse_other_user("write to")?;
        let folder = folder.canonicalize().map_err(Error::io("find", folder))?;
        self.add_note(layout::PUBLISHED, &folder.to_string_lossy())
    }

    /// What [`Store::remember_report`] was given.
    pub fn report_folders(&self) -> Result<Vec<PathBuf>> {
        Ok(self.notes(layout::PUBLISHED)?.into_iter().map(PathBuf::from).collect())
    }
}
