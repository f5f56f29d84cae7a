//! Keeps the store's history in step with its spans, and gives each hour's reference.
//!
//! Every hour with spans has a profile. One is made when it is missing, or when the hour's files have
//! changed, so an import, a late span and a purge all correct the history by themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use gpublame_attribution::gpu::GpuUsage;
use gpublame_attribution::history::{
    HOURS_AFTER, HOURS_BEFORE, History, Profile, Reference, SharedKeys,
};
use gpublame_attribution::replicas::ReplicaCalls;
use gpublame_attribution::traces::{HourTraces, MARGIN_NS};
use gpublame_store::Table;
use gpublame_telemetry::time::{HOUR, Window, plausible};
use gpublame_trace::Accepted;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::cache::{Cache, INVENTORY_HOURS, METHOD, PLACEMENT_HOURS};
use crate::{Query, Result, Session, join};

/// A query remembers so many hours before its window.
const HOURS_REMEMBERED: i64 = 400 * 24;
/// So many hours before its window have a reference, since a query compares with the week before.
const HOURS_COMPARED: i64 = 8 * 24;
/// A GPU's figures in an hour's profile are taken from about so many of its samples. More would show them no better.
const SAMPLES_AN_HOUR: usize = 900;

/// A profile as it is stored, after the number [`Profile::FORMAT`].
#[derive(Serialize, Deserialize)]
struct Stored {
    /// The checksums of the method that made it, and of the files that it came from.
    method: String,
    inputs: u128,
    /// The spans that it was made of.
    spans: u64,
    profile: Profile,
}

impl Stored {
    fn read(bytes: &[u8]) -> Option<Stored> {
        let (format, rest): (u32, _) = postcard::take_from_bytes(bytes).ok()?;
        (format == Profile::FORMAT).then(|| postcard::from_bytes(rest).ok())?
    }
}

/// The history, and what could not be read of it.
pub(crate) struct Remembered {
    pub history: History,
    pub damage: Vec<String>,
    /// The hours and the settings that it is for.
    hours: RangeInclusive<i64>,
    settings: (String, Vec<Accepted>),
}

impl Remembered {
    pub fn serves(&self, other: &Cache) -> bool {
        let hours = other.query.window.hours();
        self.hours.contains(hours.start())
            && self.hours.contains(hours.end())
            && self.settings == (other.profile_variant(), other.query.accepted.clone())
    }
}

impl Cache<'_> {
    fn profile_variant(&self) -> String {
        let Query { mapping, end, sample_rate, .. } = self.query;
        let settings = postcard::to_stdvec(&(mapping, end, sample_rate, self.snapshot.key()));
        format!("{:08x}", xxh3_64(&settings.unwrap_or_default()) as u32)
    }

    fn profile_inputs(hour: i64) -> [(Table, Window); 2] {
        let own = Window::hour(hour);
        [
            (Table::Spans, own.widened(MARGIN_NS)),
            (Table::GpuSamples, own.widened(INVENTORY_HOURS * HOUR)),
        ]
    }

    fn calls(&self, hour: i64, traces: &HourTraces, query: &Query) -> Result<ReplicaCalls> {
        Ok(ReplicaCalls::of(
            &[traces],
            Window::ALL,
            &self.inventory_near(hour)?,
            &self.placement_near(hour)?,
            query,
        ))
    }

    fn measure(&self, hour: i64, traces: &HourTraces) -> Result<Profile> {
        let query = Query { by: None, conditions: vec![], ..self.query.clone() };
        let work = self.calls(hour, traces, &query)?;
        let profile = Profile::of(traces, hour, &work, &query);
        let fleet = self.fleet(hour)?;
        let inventory = self.inventory_near(hour)?;
        let references = BTreeMap::new();
        let gpus = GpuUsage::new(vec![&fleet], &inventory, &references, &work);
        let joined =
            join::join(&gpus, profile.intervals(), Some((Window::hour(hour), SAMPLES_AN_HOUR)))?;
        Ok(profile.with_gpus(&gpus, &joined))
    }

    /// The profile of an hour that has spans. Far from the window, one that an earlier release made will do.
    fn profile(&self, hour: i64, stored: Option<Stored>) -> Result<Profile> {
        let window = self.query.window.hours();
        let is_near = (window.start() - HOURS_BEFORE..=window.end() + HOURS_AFTER).contains(&hour);
        let inputs = Cache::profile_inputs(hour);
        let files =
            inputs.map(|(table, window)| self.snapshot.fingerprint(table, window).to_le_bytes());
        let checksum = xxh3_128(files.as_flattened());
        let stored = match stored {
            Some(stored) if stored.inputs == checksum && (!is_near || stored.method == METHOD) => {
                return Ok(stored.profile);
            }
            stale => stale,
        };
        let traces = self.traces(hour)?;
        let spans = traces.traces.iter().map(|trace| u64::from(trace.span_counts.spans)).sum();
        // A few late spans of an hour that has expired must not take the place of all that is known of it.
        if let Some(stored) = stored.filter(|stored| stored.spans > 2 * spans) {
            return Ok(stored.profile);
        }
        let made = Stored {
            method: METHOD.into(),
            inputs: checksum,
            spans,
            profile: self.measure(hour, &traces)?,
        };
        self.write(inputs[1].1, |store| {
            let bytes = postcard::to_stdvec(&(Profile::FORMAT, &made)).unwrap_or_default();
            store.put_profile(hour, &self.profile_variant(), &bytes)
        });
        Ok(made.profile)
    }

    fn stored_profile(&self, hour: i64) -> Option<Stored> {
        Stored::read(&self.store.profile(hour, &self.profile_variant()).ok()?)
    }

    /// Makes and stores the profile of an hour that has spans, unless that is up to date.
    pub(crate) fn keep_profile(&self, hour: i64) -> Result<()> {
        self.profile(hour, self.stored_profile(hour)).map(drop)
    }

    fn remember(&self) -> Result<Remembered> {
        let variant = self.profile_variant();
        let kept = self.store.profiles()?;
        let window = self.query.window.hours();
        let first = window.start() - HOURS_REMEMBERED;
        let hours =
            BTreeSet::from_iter(self.snapshot.hours(Table::Spans).chain(kept.keys().copied()));
        let hours = Vec::from_iter(
            hours.range(first..).copied().filter(|&hour| plausible(Window::hour(hour).since)),
        );
        let read = |hour: i64| {
            let variants = kept.get(&hour).map_or(&[][..], Vec::as_slice);
            let own = variants.iter().find(|own| **own == variant);
            if self.snapshot.has(Table::Spans, Window::hour(hour)) {
                let stored = own.and_then(|_| self.stored_profile(hour));
                return self.profile(hour, stored).map(Ok);
            }
            // Its spans are gone, so a profile that was made under other settings is all that there is.
            let bytes = self.store.profile(hour, own.or(variants.last()).unwrap_or(&variant));
            Ok(bytes.map_err(|error| error.to_string()).and_then(|bytes| {
                let time = gpublame_telemetry::time::Time(Window::hour(hour).since);
                Stored::read(&bytes)
                    .map(|stored| stored.profile)
                    .ok_or(format!("the profile of {time:.0} is of a newer release"))
            }))
        };
        let keys = SharedKeys::default();
        let shared = |hour| Ok(read(hour)?.map(|profile| keys.share(profile)));
        let profiles = self.map_hours(Table::Spans, &hours, shared)?;
        let mut by_hour = BTreeMap::new();
        let mut damage = Vec::new();
        for (hour, profile) in hours.into_iter().zip(profiles) {
            match profile {
                Ok(profile) => drop(by_hour.insert(hour, profile)),
                Err(cause) => damage.push(cause),
            }
        }
        // An empty window ends before it begins.
        let hours = window.start() - HOURS_COMPARED..=*window.end().max(window.start());
        let accepted = self.query.accepted.clone();
        let history = History::of(by_hour, &accepted, &hours);
        Ok(Remembered { history, damage, hours, settings: (variant, accepted) })
    }

    /// An hour's times by the query's groups. They depend on the query, and so are only cached.
    fn group_profile(&self, hour: i64) -> Result<Profile> {
        let Query { mapping, end, by, model, conditions, sample_rate, .. } = self.query;
        let settings = (mapping, end, by, by.as_ref().and(model.as_ref()), conditions, sample_rate);
        let key = self.key(
            hour,
            &self.variant("groups", settings),
            &Cache::profile_inputs(hour),
            settings,
        );
        self.get_or_compute(Table::Spans, &key, || {
            let traces = self.traces(hour)?;
            Ok(Profile::of(&traces, hour, &self.calls(hour, &traces, self.query)?, self.query)
                .of_groups())
        })
    }
}

impl Session<'_> {
    /// The hours whose times make up an hour's reference.
    pub(crate) fn around(hour: i64) -> RangeInclusive<i64> {
        hour - HOURS_BEFORE..=hour + HOURS_AFTER
    }

    pub(crate) fn remembered(&self) -> Result<Arc<Remembered>> {
        self.remembered.get_once(|| self.cache.remember())
    }

    pub(crate) fn reference(&self, hour: i64) -> Result<Reference> {
        let has_groups = self.query.by.is_some() || !self.query.conditions.is_empty();
        let hours = Session::around(hour).filter(|_| has_groups);
        let groups = hours.map(|hour| self.groups.get(hour, || self.cache.group_profile(hour)));
        let groups = groups.collect::<Result<Vec<_>>>()?;
        Ok(self
            .remembered()?
            .history
            .reference(hour, &Vec::from_iter(groups.iter().map(Arc::as_ref))))
    }

    /// The key of a cached result that depends on an hour's blame. Only a whole hour's is cached.
    ///
    /// All that blame takes from far hours is in the hour's reference, so new data there keeps the key
    /// unless it changes the answer.
    pub(crate) fn blame_key(&self, hour: i64, kind: &str) -> Result<Option<crate::cache::Key>> {
        if !self.cache.is_whole(hour) || !self.query.cache {
            return Ok(None);
        }
        let checksum = self.reference_checksums.get(hour, || {
            Ok(xxh3_128(&postcard::to_stdvec(&self.reference(hour)?).unwrap_or_default()))
        })?;
        let beside = Window::hour(hour).widened((1 + PLACEMENT_HOURS) * HOUR);
        let inputs = [
            (Table::Spans, beside.widened(MARGIN_NS)),
            (Table::GpuSamples, beside.widened(INVENTORY_HOURS * HOUR)),
        ];
        let settings = (self.cache.settings(), *checksum);
        Ok(Some(self.cache.key(hour, &self.cache.blame_variant(kind), &inputs, settings)))
    }

    /// Brings the history of the window's hours up to date, as must be done before retention deletes their spans.
    pub fn keep_history(&mut self) -> Result<()> {
        self.cache.map_hours(Table::Spans, &self.hours(Table::Spans), |hour| {
            self.cache.keep_profile(hour)
        })?;
        self.cache.write_error.take().map_or(Ok(()), |error| Err(error.into()))
    }
}
