//! The config file, and how it and the flags resolve into a query. A flag wins.

mod fleet;
mod mistakes;
mod slos;
mod tables;

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};

use gpublame_store::Store;
use gpublame_telemetry::conventions::{AttributeSettings, Mapping, MappingRule};
use gpublame_telemetry::mask;
use gpublame_telemetry::time::{DAY, Time, Window, parse_duration, parse_instant, parse_zone};
use gpublame_trace::{Accepted, Condition, End, Query};
use jiff::tz::TimeZone;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::cli::{QueryFlags, values};
use crate::{Exit, command_line, output};

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The file that it was read from.
    #[serde(skip)]
    pub path: Option<PathBuf>,
    /// The flags that name the store and this file from any folder.
    #[serde(skip)]
    pub place_flags: String,
    #[serde(deserialize_with = "duration")]
    budget: Option<i64>,
    #[serde(deserialize_with = "objective")]
    objective: Option<f64>,
    #[serde(deserialize_with = "sample_rate")]
    sample_rate: Option<f64>,
    #[serde(deserialize_with = "zone")]
    tz: Option<TimeZone>,
    query_memory_mib: Option<NonZeroU32>,
    verification: Verification,
    pub attributes: AttributeSettings,
    spans: BTreeMap<String, MappingRule>,
    services: BTreeMap<String, MappingRule>,
    #[serde(deserialize_with = "slos::by_name")]
    slos: BTreeMap<String, slos::Slo>,
    outcome: Option<gpublame_trace::Outcome>,
    accepted: Vec<AcceptedChanges>,
    pub serve: tables::Serve,
    pub diagnosis: tables::Diagnosis,
    pub store: tables::Store,
    pub alerts: gpublame_watch::Rules,
    pub fleet: fleet::Fleet,
    prices: gpublame_trace::prices::Prices,
    pub report: tables::Report,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Verification {
    roots: Vec<String>,
    ends: Option<Ends>,
    end_span: Option<String>,
    #[serde(deserialize_with = "key")]
    key: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Ends {
    Work,
    Root,
    LastSpan,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct AcceptedChanges {
    name: String,
    #[serde(deserialize_with = "fixed_time")]
    before: Option<String>,
}

/// Every setting, commented out, with its default and its reason.
pub const TEMPLATE: &str = include_str!("template.toml");

/// Reads a setting with its flag's parser, so that the two accept the same, and an error points at the line.
fn parsed<'de, D: Deserializer<'de>, T, E: std::fmt::Display>(
    from: D,
    parse: fn(&str) -> Result<T, E>,
) -> Result<Option<T>, D::Error> {
    let text = match toml::Value::deserialize(from)? {
        toml::Value::String(text) => text,
        other => other.to_string(),
    };
    parse(&text).map(Some).map_err(D::Error::custom)
}

fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Option<i64>, D::Error> {
    parsed(from, parse_duration)
}

fn objective<'de, D: Deserializer<'de>>(from: D) -> Result<Option<f64>, D::Error> {
    parsed(from, values::objective)
}

fn sample_rate<'de, D: Deserializer<'de>>(from: D) -> Result<Option<f64>, D::Error> {
    parsed(from, values::sample_rate)
}

fn zone<'de, D: Deserializer<'de>>(from: D) -> Result<Option<TimeZone>, D::Error> {
    parsed(from, parse_zone)
}

/// A time that means the same on every day. One such as `today` would accept each new change in its turn.
fn fixed_time<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    parsed(from, |text| {
        let on =
            |now| parse_instant(text, &TimeZone::UTC, Time(now)).map_err(|error| error.to_string());
        match on(Time::now().0)? == on(Time::now().0 - 7 * DAY)? {
            true => Ok(text.to_owned()),
            false => Err("expected a fixed date or time, such as \"2026-03-13\"".to_owned()),
        }
    })
}

fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    parsed(from, |text| {
        let is_valid = gpublame_telemetry::key::is_valid(text);
        is_valid
            .then(|| text.to_owned())
            .ok_or("expected one attribute's name, of letters, digits and . _ - / :")
    })
}

/// A time that was given with a flag.
pub fn instant(flag: &str, text: &str, zone: &TimeZone) -> Result<i64, Exit> {
    parse_instant(text, zone, Time::now()).map_err(|error| Exit::Usage(format!("{flag}: {error}")))
}

/// The window between two flags. For a missing flag, the same end of `open` is used.
pub fn window(
    since: Option<&str>,
    until: Option<&str>,
    zone: &TimeZone,
    open: Window,
) -> Result<Window, Exit> {
    let since = since.map_or(Ok(open.since), |text| instant("--since", text, zone))?;
    let until = until.map_or(Ok(open.until), |text| instant("--until", text, zone))?;
    match since < until {
        true => Ok(Window { since, until }),
        false => Err(Exit::Usage(format!(
            "--since ({}) must come before --until ({})",
            Time(since),
            Time(until)
        ))),
    }
}

impl Config {
    pub fn read(path: Option<&Path>) -> Result<Config> {
        let Some(path) = path else { return Ok(Config::default()) };
        let text = gpublame_ingest::file::read_text(path)
            .with_context(|| format!("cannot read {}", path.display()))?;
        let mut config: Config = toml::from_str(&text)
            .map_err(|error| anyhow!("{}{}", path.display(), mistakes::explain(&error, &text)))?;
        if config.verification.ends.is_some() && config.verification.end_span.is_some() {
            bail!("{}: [verification] has both `ends` and `end_span`; keep one", path.display());
        }
        if let Some((name, _)) = config.services.iter().find(|(_, meaning)| meaning.phase.is_some())
        {
            bail!(
                "{}: [services.{name:?}] has `phase`, which only a span can be; put it under [spans.\"NAME\"]",
                path.display()
            );
        }
        if let Some((card, _)) =
            config.prices.cards.iter().find(|(_, price)| !(0.0..1e9).contains(*price))
        {
            bail!("{}: the price of {card:?} must be a number from 0 up", path.display());
        }
        let selected = config.keys_of_slos();
        if let Some(key) = config.verification.key.as_ref().filter(|key| selected.contains(key)) {
            bail!(
                "{}: an objective cannot select by `{key}`, since the key is stored as a hash",
                path.display()
            );
        }
        // An objective whose attribute was dropped on arrival would count nothing, and never alert.
        config.attributes.keep.extend(selected);
        config.attributes.keep.extend(config.outcome.iter().map(|own| own.attribute.clone()));
        config.alerts.base_url = config.report.base_url.clone();
        Ok(Config { path: Some(path.into()), ..config })
    }

    /// Opens a store, to be read with the config's key.
    pub fn open(&self, root: impl Into<PathBuf>) -> Result<Store> {
        let store = Store::open(root)?.with_key(self.verification.key.as_deref());
        Ok(store.keeping_names(self.attributes.keep_all).with_notice(|text| output::note(text)))
    }

    /// A span's name as a user gave it, and also as it is stored, if masking changes it.
    fn spellings(&self, name: &str) -> impl Iterator<Item = String> + use<> {
        let masked = Some(mask::name(name)).filter(|it| it != name && !self.attributes.keep_all);
        masked.into_iter().chain([name.to_owned()])
    }

    fn roots(&self, names: &[String]) -> Vec<String> {
        names.iter().flat_map(|name| self.spellings(name)).collect()
    }

    /// The span names that it mentions.
    pub fn span_names(&self) -> Vec<String> {
        let Verification { roots, end_span, .. } = &self.verification;
        let names =
            roots.iter().chain(end_span).chain(self.spans.keys()).chain(self.roots_of_slos());
        names.flat_map(|name| self.spellings(name)).collect()
    }

    /// Makes the commands that this run suggests work on a store from any folder.
    pub fn suggest_store(&mut self, store: &Path) {
        self.place_flags = command_line::place_flags(store, self.path.as_deref());
        self.alerts.command_flags = self.place_flags.clone() + &command_line::query_flags();
    }

    /// What a suggested command needs in order to give the same answer as this run, each flag after a space.
    pub fn command_flags(&self) -> &str {
        &self.alerts.command_flags
    }

    pub fn zone(&self, flag: Option<&TimeZone>) -> TimeZone {
        flag.or(self.tz.as_ref()).cloned().unwrap_or(TimeZone::UTC)
    }

    /// The query that the config alone gives.
    pub fn default_query(&self) -> Query {
        let standard = Query::default();
        let accepted = self.accepted.iter().filter_map(|AcceptedChanges { name, before }| {
            let before_ns = parse_instant(before.as_ref()?, &self.zone(None), Time::now()).ok()?;
            Some(Accepted { name: name.clone(), before_ns })
        });
        Query {
            accepted: accepted.collect(),
            outcome: self.outcome.clone(),
            prices: self.prices.clone(),
            zone: self.zone(None),
            budget_ns: self.budget.unwrap_or(standard.budget_ns),
            objective: self.objective.unwrap_or(standard.objective),
            roots: self.roots(&self.verification.roots),
            sample_rate: self.sample_rate,
            memory_bytes: self
                .query_memory_mib
                .map_or(standard.memory_bytes, |mib| u64::from(mib.get()) << 20),
            mapping: Mapping {
                attributes: self.attributes.clone(),
                spans: BTreeMap::from_iter(self.spans.iter().flat_map(|(name, rule)| {
                    self.spellings(name).map(move |name| (name, rule.clone()))
                })),
                services: self.services.clone(),
            },
            end: match (&self.verification.end_span, &self.verification.ends) {
                (Some(name), _) => End::Span(self.spellings(name).next().unwrap_or_default()),
                (None, Some(Ends::LastSpan)) => End::LastSpan,
                (None, Some(Ends::Root)) => End::ROOT_ONLY,
                (None, Some(Ends::Work) | None) => End::Root,
            },
            ..standard
        }
    }

    pub fn query(&self, flags: QueryFlags) -> Result<Query, Exit> {
        let config = self.query_of(flags.slo.as_deref())?;
        let zone = self.zone(flags.tz.as_ref());
        // Values of one key are alternatives, so a flag on an objective's key takes that condition's place.
        let is_free = |own: &&Condition| flags.conditions.iter().all(|flag| flag.key != own.key);
        let conditions =
            config.conditions.iter().filter(is_free).chain(&flags.conditions).cloned().collect();
        Ok(Query {
            window: window(flags.since.as_deref(), flags.until.as_deref(), &zone, Window::ALL)?,
            zone,
            budget_ns: flags.budget.unwrap_or(config.budget_ns),
            objective: flags.objective.unwrap_or(config.objective),
            roots: if flags.root.is_empty() { config.roots } else { self.roots(&flags.root) },
            model: flags.model,
            conditions,
            by: flags.by,
            sample_rate: flags.sample_rate.or(config.sample_rate),
            cache: !flags.no_cache,
            ..config
        })
    }
}
