//! What is computed for an hour, when it is first asked for, and then kept in the store.
//!
//! Each thing is keyed by the method's version, the settings that shape it and the files that it
//! came from, so a late span or a changed mapping can never meet a stale hour.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use gpublame_store::{Snapshot, Store, Table};
use gpublame_telemetry::TraceId;
use gpublame_telemetry::time::{HOUR, Window};
use gpublame_trace::Vocabulary;
use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::slices::Index;
use super::{Hour, MARGIN_NS, Need, Outline, build};
use crate::gpu::{Fleet, Placement, Roster};
use crate::work::Work;
use crate::work::baseline::{HOURS_AFTER, HOURS_BEFORE, Profile};
use crate::{Query, Result};

/// Raise it with any change to what is kept or to how it is computed, blame included.
const METHOD: u32 = 4;
/// An hour's calls are joined to the GPUs that were seen within this many hours of it.
const ROSTER_HOURS: i64 = 2;
/// An hour's [`Placement`] is filled in from those within this many hours of it.
const PLACEMENT_HOURS: i64 = 1;

/// Where something is kept, and the time whose rows it comes from.
pub struct Key {
    hour: i64,
    kind: &'static str,
    hash: u128,
    reach: Window,
}

/// Small things that a query needs again and again.
struct Memo<T>(Mutex<BTreeMap<i64, Arc<T>>>);

impl<T> Memo<T> {
    fn get(&self, hour: i64, compute: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let known = self.0.lock().unwrap_or_else(PoisonError::into_inner).get(&hour).cloned();
        let value = known.map_or_else(|| compute().map(Arc::new), Ok)?;
        Ok(self
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(hour)
            .or_insert(value)
            .clone())
    }
}

pub struct Shelf<'a> {
    pub store: &'a Store,
    pub query: &'a Query,
    pub snapshot: Snapshot,
    outlines: Memo<Outline>,
    rosters: Memo<Roster>,
    /// Each is locked while it is computed, because neighbouring hours ask for it at the same time.
    placements: Memo<Mutex<Option<Placement>>>,
    /// Why something could not be kept.
    pub unkept: OnceLock<gpublame_store::Error>,
}

impl<'a> Shelf<'a> {
    pub fn new(store: &'a Store, query: &'a Query) -> Result<Self> {
        Ok(Shelf {
            store,
            query,
            snapshot: store.snapshot()?,
            outlines: Memo(Mutex::default()),
            rosters: Memo(Mutex::default()),
            placements: Memo(Mutex::default()),
            unkept: OnceLock::new(),
        })
    }

    /// The same files, for a query that differs only in its window.
    pub fn for_query(self, query: &'a Query) -> Self {
        Shelf { query, ..self }
    }

    /// An hour that is not in the cache comes whole.
    pub fn traces(&self, hour: i64, need: Need) -> Result<Hour> {
        if !self.snapshot.has(Table::Spans, Window::hour(hour)) {
            return Ok(Hour::default());
        }
        let [index_key, body_key] =
            [self.traces_key(hour, "index")?, self.traces_key(hour, "traces")?];
        let fetch = |ranges: &[_]| self.store.cached_ranges(hour, body_key.kind, ranges);
        if let Some(kept) = self.kept(&index_key).and_then(|index: Index| index.read(need, fetch)) {
            return Ok(kept);
        }
        let built = build::build(&self.snapshot, hour, self.vocabulary(hour)?, self.query)?;
        if let Some((index, body)) = self.query.cache.then(|| Index::cut(&built)).flatten() {
            self.keep_bytes(&body_key, || Some(body));
            self.keep(&index_key, &index);
        }
        self.keep(&self.traces_key(hour, "outline")?, &built.outline);
        self.outlines.get(hour, || Ok(built.outline.clone()))?;
        Ok(built)
    }

    /// A time by which the hour's traces that start in a window have ended, if the cache knows one.
    pub fn last_end_ns(&self, hour: i64, window: Window) -> Option<i64> {
        self.kept(&self.traces_key(hour, "index").ok()?)
            .map(|index: Index| index.last_end_ns(window))
    }

    pub fn outline(&self, hour: i64) -> Result<Arc<Outline>> {
        self.outlines.get(hour, || {
            self.get(Table::Spans, &self.traces_key(hour, "outline")?, || {
                Ok(self.traces(hour, Need::ALL)?.outline)
            })
        })
    }

    /// `traces` is the hour's, if it is at hand.
    pub fn profile(&self, hour: i64, traces: Option<&Hour>) -> Result<Profile> {
        let (query, own) = (self.query, Window::hour(hour));
        let placement = self.placement_near(hour)?;
        let settings = (&query.mapping, &query.end, &query.by, &query.conditions, &placement);
        let key = self.key(
            hour,
            "profile",
            &[
                (Table::Spans, own.widened(MARGIN_NS)),
                (Table::GpuSamples, own.widened(ROSTER_HOURS * HOUR)),
            ],
            settings,
        );
        self.get(Table::Spans, &key, || {
            let of = |traces: &Hour| {
                Ok(Profile::of(
                    traces,
                    &Work::of(&[traces], Window::ALL, &self.roster_near(hour)?, &placement, query),
                    query,
                ))
            };
            traces.filter(|own| !own.is_part).map_or_else(|| of(&self.traces(hour, Need::ALL)?), of)
        })
    }

    pub fn fleet(&self, hour: i64) -> Result<Fleet> {
        Fleet::read(&self.snapshot, hour, true)
    }

    pub fn roster(&self, hour: i64) -> Result<Arc<Roster>> {
        let key = || self.key(hour, "roster", &[(Table::GpuSamples, Window::hour(hour))], ());
        self.rosters.get(hour, || {
            self.get(Table::GpuSamples, &key(), || {
                Ok(Fleet::read(&self.snapshot, hour, false)?.roster())
            })
        })
    }

    /// The hours whose rosters make up those near these.
    pub fn roster_hours(first: i64, last: i64) -> std::ops::RangeInclusive<i64> {
        first - ROSTER_HOURS..=last + ROSTER_HOURS
    }

    pub fn roster_near(&self, hour: i64) -> Result<Roster> {
        let mut all = Roster::default();
        for near in Shelf::roster_hours(hour, hour) {
            all.extend(&*self.roster(near)?);
        }
        Ok(all)
    }

    fn placement(&self, hour: i64) -> Result<Placement> {
        let slot = self.placements.get(hour, || Ok(Mutex::default()))?;
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        if slot.is_none() {
            let (own, mapping) = (Window::hour(hour), &self.query.mapping);
            let inputs = [
                (Table::Spans, own.widened(MARGIN_NS)),
                (Table::GpuSamples, own.widened(ROSTER_HOURS * HOUR)),
            ];
            let key = self.key(hour, "placement", &inputs, mapping);
            *slot = Some(self.get(Table::Spans, &key, || {
                Placement::of(&self.snapshot, hour, &self.roster_near(hour)?, mapping)
            })?);
        }
        Ok(slot.clone().unwrap_or_default())
    }

    /// What the hour shows of services and their GPUs, and where it shows nothing, what its neighbours do.
    pub fn placement_near(&self, hour: i64) -> Result<Placement> {
        let mut all = self.placement(hour)?;
        for near in hour - PLACEMENT_HOURS..=hour + PLACEMENT_HOURS {
            all.fill_in(self.placement(near)?);
        }
        Ok(all)
    }

    /// An empty vocabulary for an hour's spans.
    pub fn vocabulary(&self, hour: i64) -> Result<Vocabulary> {
        let mut vocabulary = Vocabulary::new(&self.query.mapping);
        vocabulary.weigh(&self.placement_near(hour)?.models);
        Ok(vocabulary)
    }

    /// Whether the hour may hold spans of a trace. It errs towards yes, once in thousands of hours.
    pub fn may_hold(&self, hour: i64, id: Option<TraceId>) -> Result<bool> {
        let mark = |id: TraceId| (xxh3_64(&id.to_bytes()) as u32).to_be_bytes();
        let key = self.key(hour, "ids", &[(Table::Spans, Window::hour(hour))], ());
        let holds = |marks: &[u8]| {
            id.is_some_and(|id| marks.as_chunks().0.binary_search(&mark(id)).is_ok())
        };
        if let Some(marks) =
            self.query.cache.then(|| self.store.cached(hour, key.kind, key.hash)).flatten()
        {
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
        self.keep_bytes(&key, || Some(marks.concat()));
        Ok(holds(marks.as_flattened()))
    }

    /// The key of an hour's counts and blame, which depend on the whole query and on the hours around.
    pub fn tally_key(&self, hour: i64) -> Key {
        let Query {
            window: _,
            zone: _,
            objective: _,
            cache: _,
            budget_ns,
            roots,
            model,
            conditions,
            by,
            sample_rate,
            mapping,
            end,
        } = self.query;
        let around = Window {
            since: Window::hour(hour - HOURS_BEFORE - PLACEMENT_HOURS).since,
            until: Window::hour(hour + HOURS_AFTER + PLACEMENT_HOURS).until,
        };
        let inputs = [
            (Table::Spans, around.widened(MARGIN_NS)),
            (Table::GpuSamples, around.widened(ROSTER_HOURS * HOUR)),
        ];
        self.key(
            hour,
            "tally",
            &inputs,
            (budget_ns, roots, model, conditions, by, sample_rate, mapping, end),
        )
    }

    fn traces_key(&self, hour: i64, kind: &'static str) -> Result<Key> {
        let settings = (&self.query.mapping, &self.query.end, self.placement_near(hour)?.models);
        Ok(self.key(hour, kind, &[(Table::Spans, Window::hour(hour).widened(MARGIN_NS))], settings))
    }

    fn key(
        &self,
        hour: i64,
        kind: &'static str,
        inputs: &[(Table, Window)],
        settings: impl Serialize,
    ) -> Key {
        let files: Vec<u128> = inputs
            .iter()
            .map(|&(table, window)| self.snapshot.fingerprint(table, window))
            .collect();
        let all = postcard::to_stdvec(&(
            METHOD,
            env!("CARGO_PKG_VERSION"),
            files,
            self.snapshot.key(),
            settings,
        ))
        .unwrap_or_default();
        Key {
            hour,
            kind,
            hash: xxh3_128(&all),
            reach: inputs
                .iter()
                .map(|input| input.1)
                .max_by_key(|window| window.length())
                .unwrap_or(Window::ALL),
        }
    }

    pub fn kept<T: DeserializeOwned>(&self, key: &Key) -> Option<T> {
        postcard::from_bytes(
            &self.query.cache.then(|| self.store.cached(key.hour, key.kind, key.hash))??,
        )
        .ok()
    }

    pub fn keep(&self, key: &Key, value: &impl Serialize) {
        self.keep_bytes(key, || postcard::to_stdvec(value).ok());
    }

    fn keep_bytes(&self, key: &Key, bytes: impl FnOnce() -> Option<Vec<u8>>) {
        // What was read around damage is not kept, so that every later query warns of it too.
        if self.query.cache
            && !self.snapshot.met_damage(key.reach)
            && let Some(bytes) = bytes()
        {
            // What cannot be kept is only computed again.
            if let Err(error) = self.store.cache(key.hour, key.kind, key.hash, &bytes) {
                let _ = self.unkept.set(error);
            }
        }
    }

    fn get<T: Serialize + DeserializeOwned + Default>(
        &self,
        table: Table,
        key: &Key,
        compute: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if !self.snapshot.has(table, Window::hour(key.hour)) {
            return Ok(T::default());
        }
        self.kept(key).map_or_else(|| compute().inspect(|computed| self.keep(key, computed)), Ok)
    }
}
