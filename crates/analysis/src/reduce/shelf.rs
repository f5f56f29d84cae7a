//! Reduced hours, computed when first asked for and then kept.
//!
//! Each is keyed by the method's version, the settings that shape it and the files that it came
//! from, so a late span or a changed mapping can never meet a stale hour.

use std::cell::OnceCell;

use gpublame_store::{Store, Table};
use gpublame_telemetry::time::Window;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;
use xxhash_rust::xxh3::Xxh3;

use super::{Hour, MARGIN_NS, Outline, build};
use crate::gpu::{Fleet, Roster};
use crate::scan::{Scanner, span_rows};
use crate::{Query, Result};

/// Raise it with any change to what an hour holds or how it is computed.
const METHOD: u32 = 1;

pub struct Shelf<'a> {
    store: &'a Store,
    query: &'a Query,
    pub scanner: Scanner,
    /// Where hours go that may not or cannot go into the store. It is deleted with the shelf.
    scratch: OnceCell<Option<(TempDir, Store)>>,
}

impl<'a> Shelf<'a> {
    pub fn new(store: &'a Store, query: &'a Query) -> Result<Self> {
        Ok(Shelf {
            store,
            query,
            scanner: Scanner::new(store.snapshot()?),
            scratch: OnceCell::new(),
        })
    }

    pub fn traces(&self, hour: i64) -> Result<Hour> {
        self.get(Table::Spans, hour, "traces", || {
            let scanned = self.scanner.scan(Table::Spans, Self::reach(Table::Spans, hour), None)?;
            Ok(build::build(
                &span_rows(&scanned)?,
                Window::hour(hour),
                &self.query.mapping,
                &self.query.end,
            ))
        })
    }

    pub fn outline(&self, hour: i64) -> Result<Outline> {
        self.get(Table::Spans, hour, "outline", || Ok(self.traces(hour)?.outline))
    }

    pub fn fleet(&self, hour: i64) -> Result<Fleet> {
        self.get(Table::GpuSamples, hour, "samples", || {
            Fleet::from_frames(&self.scanner.scan(Table::GpuSamples, Window::hour(hour), None)?)
        })
    }

    pub fn roster(&self, hour: i64) -> Result<Roster> {
        self.get(Table::GpuSamples, hour, "roster", || Ok(Roster::of(&self.fleet(hour)?)))
    }

    fn reach(table: Table, hour: i64) -> Window {
        Window::hour(hour).widened(if table == Table::Spans { MARGIN_NS } else { 0 })
    }

    fn key(&self, table: Table, hour: i64) -> u128 {
        let mut key = Xxh3::new();
        key.update(format!("{METHOD} {}", env!("CARGO_PKG_VERSION")).as_bytes());
        if table == Table::Spans {
            key.update(
                &serde_json::to_vec(&(&self.query.mapping, &self.query.end)).unwrap_or_default(),
            );
        }
        self.scanner
            .snapshot
            .parts(table, Self::reach(table, hour))
            .for_each(|part| key.update(part.identity().as_bytes()));
        key.digest128()
    }

    fn get<T>(
        &self,
        table: Table,
        hour: i64,
        kind: &str,
        compute: impl FnOnce() -> Result<T>,
    ) -> Result<T>
    where
        T: Serialize + DeserializeOwned + Default,
    {
        if self.scanner.snapshot.parts(table, Window::hour(hour)).next().is_none() {
            return Ok(T::default());
        }
        let key = self.key(table, hour);
        let scratch = self.scratch.get().and_then(Option::as_ref).map(|(_, store)| store);
        let mut shelves = self.query.cache.then_some(self.store).into_iter().chain(scratch);
        if let Some(kept) =
            shelves.find_map(|store| postcard::from_bytes(&store.cached(hour, kind, key)?).ok())
        {
            return Ok(kept);
        }
        let computed = compute()?;
        // What was read around damage is not kept, so that every later query warns of it too.
        let lasting = self.query.cache && self.scanner.damage().is_empty();
        if let Ok(bytes) = postcard::to_stdvec(&computed)
            && !(lasting && self.store.cache(hour, kind, key, &bytes).is_ok())
            && let Some((_, scratch)) = self.scratch.get_or_init(scratch_store)
        {
            // An hour that cannot be kept anywhere is only computed again.
            let _ = scratch.cache(hour, kind, key, &bytes);
        }
        Ok(computed)
    }
}

fn scratch_store() -> Option<(TempDir, Store)> {
    let folder = tempfile::tempdir().ok()?;
    let store = Store::open(folder.path()).ok()?;
    Some((folder, store))
}
