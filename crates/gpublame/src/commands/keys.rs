//! The key's values: their hashing on the way into a store, and the way from a value to its traces.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use gpublame_store::{Error, KeyLabel, Store};
use gpublame_telemetry::filter::AttributeFilter;
use gpublame_telemetry::time::Window;
use gpublame_telemetry::{TraceId, key};

use crate::cli::QueryFlags;
use crate::config::Config;

/// A store that cannot be written to is told its key again after this long.
const RETRY: Duration = Duration::from_secs(5);

fn secret_from_environment() -> Result<Option<Vec<u8>>> {
    match std::env::var_os("GPUBLAME_KEY_SECRET") {
        Some(secret) if secret.is_empty() => bail!("GPUBLAME_KEY_SECRET is set and empty"),
        secret => Ok(secret.map(|secret| secret.into_encoded_bytes())),
    }
}

/// The allow-list for spans on their way into a store. It hashes the config's key, and every key that
/// the store knows from other writers. A bucket that is away or a disk that is full must not keep a
/// receiver from starting, unless a key could then not be hashed.
pub fn attribute_filter(store: &Store, config: &Config) -> Result<AttributeFilter> {
    let keys = match store.key_attributes() {
        Err(Error::Io { .. }) if store.is_remote() => {
            store.key().map(String::from).into_iter().collect()
        }
        keys => keys?,
    };
    let filter = AttributeFilter::new(&config.attributes);
    let secret = match secret_from_environment()?.map_or_else(|| store.secret(), Ok) {
        Err(Error::Io { .. }) if keys.is_empty() => return Ok(filter),
        secret => secret.context(
            "keys cannot be hashed without the store's secret, or one in GPUBLAME_KEY_SECRET",
        )?,
    };
    let filter = filter.hashing(&secret, keys.clone());
    let store = store.clone();
    let remember = move || keys.iter().try_for_each(|key| store.remember_key(key, &secret));
    match remember() {
        Err(Error::Io { .. }) => drop(std::thread::spawn(move || {
            while remember().is_err() {
                std::thread::sleep(RETRY);
            }
        })),
        remembered => remembered?,
    }
    Ok(filter)
}

/// The secrets at hand, under which a store's keys may have been hashed.
pub struct Secrets {
    all: Vec<Vec<u8>>,
    are_complete: bool,
}

impl Secrets {
    pub fn of(store: &Store) -> Result<Secrets> {
        let mut all = Vec::from_iter(secret_from_environment()?);
        match store.existing_secret() {
            Err(Error::Io { .. }) if !all.is_empty() => {}
            own => all.extend(own?),
        }
        let are_complete = store
            .known_keys()?
            .iter()
            .all(|key| all.iter().any(|secret| key.is_hashed_under(secret)));
        Ok(Secrets { all, are_complete })
    }

    /// Fails if some writer has used another secret, whose hashes cannot be found.
    pub fn ensure_complete(&self) -> Result<()> {
        if !self.are_complete {
            bail!(
                "some of the store's keys are hashed under another secret; set GPUBLAME_KEY_SECRET as its writers have it"
            );
        }
        Ok(())
    }

    fn hashes(&self, value: &str) -> impl Iterator<Item = u64> {
        self.all.iter().map(|secret| key::hash(secret, value))
    }

    /// The traces with one value of the store's key, by time, each with the attribute that has the value.
    /// A store that knows no key is searched in all of its hashed attributes.
    pub fn find(
        &self,
        store: &Store,
        value: &str,
        window: Window,
    ) -> Result<Vec<(TraceId, String)>> {
        let keys = store.key_attributes()?;
        let hashes = Vec::from_iter(self.hashes(value));
        let mut spans = BTreeSet::new();
        store.snapshot()?.keyed_spans(window, |span| {
            let is_key = keys.is_empty() || keys.contains(span.attribute);
            if is_key && hashes.contains(&span.hash) && window.contains(span.start_ns) {
                spans.insert((span.start_ns, span.trace_id, span.attribute.to_owned()));
            }
        })?;
        let mut seen = BTreeSet::new();
        let firsts = spans.into_iter().filter(|(_, id, _)| seen.insert(*id));
        Ok(firsts.map(|(_, id, attribute)| (id, attribute)).collect())
    }
}

/// The store as a query with `--where` on its key must read it: joined by that key, with the named
/// values in sight, and with no cache, which would hold them as text.
pub fn for_conditions(store: Store, flags: &mut QueryFlags) -> Result<Store> {
    if flags.conditions.is_empty() {
        return Ok(store);
    }
    let keys = store.key_attributes()?;
    let on_keys = Vec::from_iter(flags.conditions.iter().filter(|it| keys.contains(&it.key)));
    let Some(first) = on_keys.first() else { return Ok(store) };
    let secrets = Secrets::of(&store)?;
    secrets.ensure_complete()?;
    let mut labels = Vec::new();
    for condition in &on_keys {
        labels.extend(secrets.hashes(&condition.value).map(|hash| KeyLabel {
            attribute: condition.key.clone(),
            value: condition.value.clone(),
            hash,
        }));
    }
    let store = store.with_key(Some(&first.key)).with_labels(labels);
    flags.no_cache = true;
    Ok(store)
}
