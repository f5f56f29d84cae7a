//! What is computed for an hour when it is first asked for, and then cached in the store.
//!
//! Each result is keyed by a checksum of the method's sources, the settings that shape it and the files that it
//! came from, so a late span or a changed mapping can never meet a stale hour.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use bytes::Bytes;
use gpublame_attribution::gpu::{Fleet, Placement};
use gpublame_attribution::traces::{HourSummary, HourTraces, MARGIN_NS};
use gpublame_store::{Snapshot, Store, Table};
use gpublame_telemetry::TraceId;
use gpublame_telemetry::time::{HOUR, Window};
use gpublame_trace::{GpuInventory, Interner};
use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::extract;
use crate::fleets::{HourGpus, read_fleet};
use crate::recent::Recent;
use crate::{Query, Result, placement, tables};

/// A checksum of the sources that shape what is cached, made by `build.rs`. Any change of method is a new key.
pub const METHOD: &str = env!("METHOD_CHECKSUM");
/// An hour's calls are joined to the GPUs that were seen within this many hours of it.
pub const INVENTORY_HOURS: i64 = 2;
/// An hour's [`Placement`] is filled in from those within this many hours of it.
pub const PLACEMENT_HOURS: i64 = 1;

/// Where a result is cached, and the time whose rows it comes from.
pub struct Key {
    hour: i64,
    kind: String,
    hash: u128,
    reach: Window,
}

/// Small things that a query needs again and again.
pub struct Memo<T>(Mutex<BTreeMap<i64, Arc<T>>>);

impl<T> Default for Memo<T> {
    fn default() -> Self {
        Memo(Mutex::default())
    }
}

impl<T> Memo<T> {
    pub fn known(&self, hour: i64) -> Option<Arc<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(&hour).cloned()
    }

    pub fn get(&self, hour: i64, compute: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let value = self.known(hour).map_or_else(|| compute().map(Arc::new), Ok)?;
        Ok(self
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(hour)
            .or_insert(value)
            .clone())
    }
}

/// One large thing. It is locked while it is computed, because many hours ask for it at the same time.
pub struct Once<T>(Mutex<Option<Arc<T>>>);

impl<T> Default for Once<T> {
    fn default() -> Self {
        Once(Mutex::default())
    }
}

impl<T> Once<T> {
    pub fn of(known: Option<Arc<T>>) -> Self {
        Once(Mutex::new(known))
    }

    pub fn known(&self) -> Option<Arc<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn get_once(&self, compute: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let mut slot = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let value = slot.clone().map_or_else(|| compute().map(Arc::new), Ok)?;
        Ok(slot.insert(value).clone())
    }
}

pub struct Cache<'a> {
    pub store: &'a Store,
    pub query: &'a Query,
    pub snapshot: Arc<Snapshot>,
    pub recent: Recent,
    summaries: Memo<HourSummary>,
    gpus: Memo<HourGpus>,
    placements: Memo<Once<Placement>>,
    /// Why something could not be cached.
    pub write_error: OnceLock<gpublame_store::Error>,
}

impl<'a> Cache<'a> {
    pub fn new(store: &'a Store, snapshot: Arc<Snapshot>, query: &'a Query) -> Self {
        let (summaries, gpus, placements, write_error) = Default::default();
        let recent = Recent::new(query.stored_bytes_at_once() / 2);
        Cache { store, query, snapshot, recent, summaries, gpus, placements, write_error }
    }

    /// The size of an hour's stored spans.
    pub fn bytes(&self, hour: i64) -> u64 {
        self.snapshot.bytes(Table::Spans, Window::hour(hour))
    }

    /// An hour's traces. They are not stored, since reading them back would take about as long as extracting them.
    pub fn traces(&self, hour: i64) -> Result<Arc<HourTraces>> {
        if !self.snapshot.has(Table::Spans, Window::hour(hour)) {
            return Ok(Arc::default());
        }
        if let Some(traces) = self.recent.get(hour) {
            return Ok(traces);
        }
        self.recent.make_room(self.bytes(hour));
        let traces =
            Arc::new(extract::hour(&self.snapshot, hour, self.interner(hour)?, self.query)?);
        self.recent.add(hour, self.bytes(hour), traces.clone());
        let key = self.summary_key(hour)?;
        self.summaries
            .get(hour, || self.get_or_compute(Table::Spans, &key, || Ok(traces.summary.clone())))?;
        Ok(traces)
    }

    /// Whether the hour's summary is at hand.
    pub fn knows(&self, hour: i64) -> bool {
        self.summaries.known(hour).is_some()
    }

    pub fn summary(&self, hour: i64) -> Result<Arc<HourSummary>> {
        self.summaries.get(hour, || {
            let extracted = || Ok(self.traces(hour)?.summary.clone());
            self.get_or_compute(Table::Spans, &self.summary_key(hour)?, extracted)
        })
    }

    pub fn fleet(&self, hour: i64) -> Result<Fleet> {
        read_fleet(&self.snapshot, hour)
    }

    pub fn gpus(&self, hour: i64) -> Result<Arc<HourGpus>> {
        let key = || self.key(hour, "inventory", &[(Table::GpuSamples, Window::hour(hour))], ());
        self.gpus.get(hour, || {
            self.get_or_compute(Table::GpuSamples, &key(), || HourGpus::read(&self.snapshot, hour))
        })
    }

    /// The hours whose inventories make up those near these.
    pub fn inventory_hours(first: i64, last: i64) -> std::ops::RangeInclusive<i64> {
        first - INVENTORY_HOURS..=last + INVENTORY_HOURS
    }

    pub fn inventory_near(&self, hour: i64) -> Result<GpuInventory> {
        let mut all = GpuInventory::default();
        for near in Cache::inventory_hours(hour, hour) {
            all.extend(&self.gpus(near)?.inventory);
        }
        Ok(all)
    }

    fn placement(&self, hour: i64) -> Result<Placement> {
        let slot = self.placements.get(hour, || Ok(Once::default()))?;
        let placement = slot.get_once(|| {
            let (own, mapping) = (Window::hour(hour), &self.query.mapping);
            let inputs = [
                (Table::Spans, own.widened(MARGIN_NS)),
                (Table::GpuSamples, own.widened(INVENTORY_HOURS * HOUR)),
            ];
            let key = self.key(hour, "placement", &inputs, mapping);
            self.get_or_compute(Table::Spans, &key, || {
                let (inventory, own) = (self.inventory_near(hour)?, self.gpus(hour)?);
                placement::of_hour(&self.snapshot, hour, &inventory, &own.at_work, mapping)
            })
        })?;
        Ok(Placement::clone(&placement))
    }

    /// What the hour shows of services and their GPUs, and where it shows nothing, what its neighbours do.
    pub fn placement_near(&self, hour: i64) -> Result<Placement> {
        let mut all = self.placement(hour)?;
        for near in hour - PLACEMENT_HOURS..=hour + PLACEMENT_HOURS {
            placement::fill_in(&mut all, self.placement(near)?);
        }
        Ok(all)
    }

    /// An empty interner for an hour's spans.
    pub fn interner(&self, hour: i64) -> Result<Interner> {
        let mut interner = Interner::new(&self.query.mapping);
        interner.weigh(&self.placement_near(hour)?.models);
        Ok(interner)
    }

    /// Whether the hour may hold spans of a trace. It errs towards yes, once in thousands of hours.
    pub fn may_hold(&self, hour: i64, id: Option<TraceId>) -> Result<bool> {
        let mark = |id: TraceId| (xxh3_64(&id.to_bytes()) as u32).to_be_bytes();
        let key = self.key(hour, "ids", &[(Table::Spans, Window::hour(hour))], ());
        let holds = |marks: &[u8]| {
            id.is_some_and(|id| marks.as_chunks().0.binary_search(&mark(id)).is_ok())
        };
        if let Some(marks) = self.cached_bytes(&key) {
            return Ok(holds(&marks));
        }
        let marks = Mutex::new(Vec::new());
        let note = |id| {
            marks.lock().unwrap_or_else(PoisonError::into_inner).push(mark(id));
            false
        };
        self.snapshot.spans(Window::hour(hour), Some(&note), |_, _| {})?;
        let mut marks = marks.into_inner().unwrap_or_else(PoisonError::into_inner);
        marks.sort_unstable();
        self.put_bytes(&key, || Some(marks.concat()));
        Ok(holds(marks.as_flattened()))
    }

    /// Whether some span of the hour may be stored twice. Finding out takes a pass over it, which only `look` allows.
    pub fn may_repeat(&self, hour: i64, look: bool) -> Result<bool> {
        let key = self.key(hour, "repeats", &[(Table::Spans, Window::hour(hour))], ());
        if !look {
            return Ok(self.cached(&key).unwrap_or(true));
        }
        self.get_or_compute(Table::Spans, &key, || {
            tables::has_repeats(&self.snapshot, Window::hour(hour))
        })
    }

    /// The key of a result that depends on an hour's samples alone.
    pub fn samples_key(&self, hour: i64, kind: &str) -> Key {
        self.key(hour, kind, &[(Table::GpuSamples, Window::hour(hour))], ())
    }

    /// All settings that blame depends on, beside those that shape its reference.
    pub fn settings(&self) -> impl Serialize + Copy {
        let Query {
            window: _,
            zone: _,
            objective: _,
            cache: _,
            memory_bytes: _,
            budget_ns,
            roots,
            model,
            conditions,
            by,
            sample_rate,
            mapping,
            end,
            accepted: _,
            slo,
            prices: _,
            outcome,
        } = self.query;
        (budget_ns, roots, model, conditions, by, sample_rate, mapping, end, outcome, slo.is_some())
    }

    /// Queries with different settings cache one kind of result under different names.
    pub fn variant(&self, kind: &str, settings: impl Serialize) -> String {
        format!(
            "{kind}.{:08x}",
            xxh3_64(&postcard::to_stdvec(&(settings, self.snapshot.key())).unwrap_or_default())
                as u32
        )
    }

    /// The name of a result that depends on blame.
    pub fn blame_variant(&self, kind: &str) -> String {
        self.variant(kind, self.settings())
    }

    /// Whether the window holds all of an hour.
    pub fn is_whole(&self, hour: i64) -> bool {
        self.query.window.intersect(Window::hour(hour)) == Window::hour(hour)
    }

    fn summary_key(&self, hour: i64) -> Result<Key> {
        let settings = (&self.query.mapping, &self.query.end, self.placement_near(hour)?.models);
        Ok(self.key(
            hour,
            "summary",
            &[(Table::Spans, Window::hour(hour).widened(MARGIN_NS))],
            settings,
        ))
    }

    pub fn key(
        &self,
        hour: i64,
        kind: &str,
        inputs: &[(Table, Window)],
        settings: impl Serialize,
    ) -> Key {
        let files: Vec<u128> = inputs
            .iter()
            .map(|&(table, window)| self.snapshot.fingerprint(table, window))
            .collect();
        let all = postcard::to_stdvec(&(METHOD, hour, files, self.snapshot.key(), settings))
            .unwrap_or_default();
        Key {
            hour,
            kind: kind.into(),
            hash: xxh3_128(&all),
            reach: inputs
                .iter()
                .map(|input| input.1)
                .max_by_key(|window| window.length())
                .unwrap_or(Window::ALL),
        }
    }

    pub fn cached<T: DeserializeOwned>(&self, key: &Key) -> Option<T> {
        postcard::from_bytes(&self.cached_bytes(key)?).ok()
    }

    fn cached_bytes(&self, key: &Key) -> Option<Bytes> {
        self.query.cache.then(|| self.store.cached(key.hour, &key.kind, key.hash))?
    }

    pub fn put(&self, key: &Key, value: &impl Serialize) {
        self.put_bytes(key, || postcard::to_stdvec(value).ok());
    }

    fn put_bytes(&self, key: &Key, bytes: impl FnOnce() -> Option<Vec<u8>>) {
        self.write(key.reach, |store| {
            bytes().map_or(Ok(()), |bytes| store.cache(key.hour, &key.kind, key.hash, &bytes))
        });
    }

    /// Caches a result that is encoded already, after what it assumed.
    pub fn put_encoded(&self, key: &Key, assumed: impl Serialize, result: &[u8]) {
        self.put_bytes(key, || Some([&postcard::to_stdvec(&assumed).ok()?, result].concat()));
    }

    pub fn cached_encoded<T: DeserializeOwned>(&self, key: &Key) -> Option<(T, Bytes)> {
        let bytes = self.cached_bytes(key)?;
        let (assumed, result) = postcard::take_from_bytes(&bytes).ok()?;
        Some((assumed, bytes.slice_ref(result)))
    }

    /// Caches a Parquet file as it is, and beside it its checksum and what it assumed.
    pub fn put_table(&self, key: &Key, assumed: impl Serialize, file: &Bytes) {
        self.write(key.reach, |store| store.cache_table(key.hour, &key.kind, file.clone()));
        self.put(key, &(assumed, xxh3_64(file)));
    }

    pub fn cached_table<T: DeserializeOwned>(&self, key: &Key) -> Option<(T, Bytes)> {
        let (assumed, checksum): (T, u64) = self.cached(key)?;
        Some((
            assumed,
            self.store
                .cached_table(key.hour, &key.kind)
                .filter(|file| xxh3_64(file) == checksum)?,
        ))
    }

    /// Writes what was made of the rows of some time.
    pub fn write(&self, reach: Window, write: impl FnOnce(&Store) -> gpublame_store::Result<()>) {
        // What was read around damage is not cached, so that every later query warns of it too.
        // What cannot be written is only computed again.
        if self.query.cache
            && !self.snapshot.met_damage(reach)
            && let Err(error) = write(&self.store.as_of(&self.snapshot))
        {
            let _ = self.write_error.set(error);
        }
    }

    pub fn get_or_compute<T: Serialize + DeserializeOwned + Default>(
        &self,
        table: Table,
        key: &Key,
        compute: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if !self.snapshot.has(table, Window::hour(key.hour)) {
            return Ok(T::default());
        }
        self.cached(key).map_or_else(|| compute().inspect(|computed| self.put(key, computed)), Ok)
    }
}

#[cfg(test)]
mod tests {
    use std::path::{Path, PathBuf};

    fn files(path: PathBuf) -> Vec<PathBuf> {
        let Ok(entries) = path.read_dir() else { return vec![path] };
        let mut paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
        paths.sort();
        paths.into_iter().flat_map(files).collect()
    }

    /// The crates that a crate uses, however indirectly, and itself.
    fn used_by(name: &str) -> std::collections::BTreeSet<String> {
        let manifest = std::fs::read_to_string(format!("../{name}/Cargo.toml")).unwrap();
        let direct = manifest
            .lines()
            .filter_map(|line| line.strip_prefix("gpublame-")?.split(['.', ' ']).next());
        direct.flat_map(used_by).chain([name.into()]).collect()
    }

    #[test]
    fn the_key_follows_every_source_file_that_a_cached_result_can_depend_on() {
        let sources = used_by("analysis")
            .into_iter()
            .flat_map(|name| files(Path::new("..").join(name).join("src")));
        let text = Vec::from_iter(sources.flat_map(|file| std::fs::read(file).unwrap()));
        assert_eq!(super::METHOD, format!("{:x}", super::xxh3_64(&text)));
    }
}
