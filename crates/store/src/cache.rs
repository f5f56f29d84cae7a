//! Results that a query computed for an hour, and that can be computed again.
//!
//! A kind is named `KIND` or `KIND.VARIANT`, where the variant stands for a query's settings.

use std::collections::BTreeMap;
use std::path::PathBuf;

use bytes::Bytes;

use crate::objects::{Object, Put};
use crate::{Error, FORMAT, Result, Snapshot, Store, layout};

/// Compaction keeps so many variants of each kind for an hour, those written last.
const MAX_VARIANTS: usize = 8;

impl Store {
    /// The store, for caching what was computed from a snapshot. Once a purge has come after the
    /// snapshot it caches nothing, since the result may hold what was purged.
    pub fn as_of(&self, snapshot: &Snapshot) -> Store {
        Store { seen_purge: Some(snapshot.last_purge.clone()), ..self.clone() }
    }

    /// Refuses to make a file that the store's owner could not delete.
    pub(crate) fn refuse_other_user(&self, action: &'static str) -> Result<()> {
        if self.disk.owner().is_some_and(|owner| !owner.can_take_over()) {
            return Err(Error::io(action, &self.root)(std::io::Error::other(
                "it is another user's store, and that user could not delete the files; run this as its owner",
            )));
        }
        Ok(())
    }

    pub(crate) fn put_cached(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.refuse_other_user("cache in")?;
        let is_current =
            || self.seen_purge.as_ref().map_or(Ok(true), |seen| Ok(self.last_purge()? == *seen));
        if !is_current()? {
            return Ok(());
        }
        let written = self.objects.put(key, bytes, Put::Cache);
        // A whole purge may have run during the write.
        match is_current() {
            Ok(true) => written,
            other => self.objects.delete(key).and(other.map(drop)),
        }
    }

    /// The cached result for an hour, if it was computed under this key.
    pub fn cached(&self, hour: i64, kind: &str, key: u128) -> Option<Bytes> {
        let bytes = self.objects.get(&layout::cache_key(hour, kind)).ok()?;
        let (checksum, body) =
            bytes.strip_prefix(cache_header(key).as_slice())?.split_first_chunk()?;
        (crc32fast::hash(body) == u32::from_le_bytes(*checksum)).then(|| bytes.slice_ref(body))
    }

    /// Caches a result for an hour, in place of the one of this kind before it.
    pub fn cache(&self, hour: i64, kind: &str, key: u128, body: &[u8]) -> Result<()> {
        let bytes = [&cache_header(key), &crc32fast::hash(body).to_le_bytes()[..], body].concat();
        self.put_cached(&layout::cache_key(hour, kind), bytes.into())
    }

    /// Caches a Parquet file as it is, so that other programs can read it. The caller keeps its checksum.
    pub fn cache_table(&self, hour: i64, kind: &str, bytes: Bytes) -> Result<()> {
        self.put_cached(&table_key(hour, kind), bytes)
    }

    /// What [`Store::cache_table`] was given last, unchecked.
    pub fn cached_table(&self, hour: i64, kind: &str) -> Option<Bytes> {
        self.objects.get(&table_key(hour, kind)).ok()
    }

    /// The glob of such files for all hours.
    pub fn cached_tables(&self, kind: &str) -> PathBuf {
        self.objects.path(&format!("{}/*/*/{kind}.parquet", layout::REDUCED))
    }

    pub(crate) fn drop_old_variants(&self) -> Result<()> {
        let mut alike = BTreeMap::<_, Vec<Object>>::new();
        let lists = [self.objects.list(layout::REDUCED)?, self.objects.list(layout::HISTORY)?];
        for object in lists.into_iter().flatten() {
            let mut parts = object.key.split('.').map(String::from);
            alike.entry((parts.next(), parts.nth(1))).or_default().push(object);
        }
        alike.into_values().try_for_each(|mut variants| {
            variants.sort_by_key(|object| std::cmp::Reverse(object.modified_ns));
            variants
                .iter()
                .skip(MAX_VARIANTS)
                .try_for_each(|object| self.objects.delete(&object.key))
        })
    }

    pub(crate) fn drop_cache(&self, of_hour: impl Fn(i64) -> bool) -> Result<()> {
        let cached = self.objects.list(layout::REDUCED)?;
        let mut unwanted =
            cached.iter().filter(|object| layout::hour_of_key(&object.key).is_some_and(&of_hour));
        unwanted.try_for_each(|object| self.objects.delete(&object.key))
    }
}

fn cache_header(key: u128) -> Vec<u8> {
    [&b"GPUBLRED"[..], &FORMAT.to_le_bytes(), &key.to_le_bytes()].concat()
}

fn table_key(hour: i64, kind: &str) -> String {
    layout::cache_key(hour, &format!("{kind}.parquet"))
}
