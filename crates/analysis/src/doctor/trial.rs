//! Tries each guess on the window's busiest hour, and suggests those that help and do no harm.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_store::Table;
use gpublame_telemetry::conventions::{Attribute, Phase};
use gpublame_telemetry::stats::fraction;
use gpublame_telemetry::text::{count, percent};
use gpublame_telemetry::time::Window;

use super::guesses::{self, Guess};
use super::{Checkup, Notes};
use crate::{Query, Result, Session};

/// A service runs a model if this share of its requests waited for one another, as they do for a GPU.
const QUEUED: f64 = 0.03;
/// A phase must hold this share of the time that it is said to be. `http send` holds none.
const LEAST_OF_PHASE: f64 = 0.2;
/// A key must leave about as many verifications as the commonest request has traces. A user's id,
/// which many verifications share, leaves fewer.
const ONE_EACH: std::ops::RangeInclusive<f64> = 0.7..=1.3;

/// The settings of one table of the config, each with its values.
type Settings = BTreeMap<&'static str, Vec<String>>;

/// The config with the guesses that have held so far, and what the hour gives with it.
struct Trial<'a> {
    session: &'a Session<'a>,
    query: Query,
    key: Option<String>,
    notes: Notes,
    /// Each guess that has held, with what it changes.
    held: Vec<(Guess, String)>,
}

impl Guess {
    fn apply(&self, query: &mut Query, key: &mut Option<String>) {
        let mapping = &mut query.mapping;
        match self {
            Guess::Key(name) => *key = Some(name.clone()),
            Guess::Attribute(fact, _, name) => {
                mapping.attributes.keys_mut(*fact).push(name.clone())
            }
            Guess::Service(name, _) => {
                mapping.services.entry(name.to_string()).or_default().model = Some(name.to_string())
            }
            Guess::Span(name) => {
                mapping.spans.entry(name.to_string()).or_default().model = Some(name.to_string())
            }
            Guess::Phase(name, phase) => {
                mapping.spans.entry(name.to_string()).or_default().phase = Some(*phase)
            }
        }
    }

    /// Its table in the config, its setting, and its value.
    fn setting(&self) -> (String, &'static str, String) {
        match self {
            Guess::Key(name) => ("verification".into(), "key", quoted(name)),
            Guess::Attribute(_, setting, name) => ("attributes".into(), setting, quoted(name)),
            Guess::Service(name, _) => {
                (format!("services.{}", quoted(name)), "model", quoted(name))
            }
            Guess::Span(name) => (format!("spans.{}", quoted(name)), "model", quoted(name)),
            Guess::Phase(name, phase) => (
                format!("spans.{}", quoted(name)),
                "phase",
                quoted(&format!("{phase:?}").to_lowercase()),
            ),
        }
    }
}

/// A TOML string. JSON's escapes are a subset of TOML's, but for the delete character.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}

/// What differs between two trials, as a sentence.
fn change(before: &Notes, after: &Notes) -> Option<String> {
    let figures = |notes: &Notes| {
        let of_calls = |part: fn(&super::Service) -> usize| {
            percent(fraction(notes.sum(part), notes.counts.calls))
        };
        [
            ("verifications", count(notes.counts.verifications)),
            ("breaches", count(notes.breaches)),
            ("model calls", count(notes.counts.calls)),
            ("models named by inference", count(notes.inferred_models)),
            ("calls with a stated stage", of_calls(|service| service.staged)),
            ("calls with a version", of_calls(|service| service.versioned)),
            ("calls in a batch", of_calls(|service| service.batched)),
            ("calls with a measured wait", of_calls(|service| service.wait)),
            ("calls with host and GPU phases", of_calls(|service| service.phases)),
            ("calls with GPU samples", of_calls(|service| service.samples)),
        ]
    };
    let changed = figures(before).into_iter().zip(figures(after)).filter(|(old, new)| old != new);
    let changed = Vec::from_iter(
        changed.map(|((what, old), (_, new))| format!("{what} from {old} to {new}")),
    );
    (!changed.is_empty()).then(|| format!("In the busiest hour it takes {}.", changed.join(", ")))
}

impl Trial<'_> {
    fn with(&self, guesses: &[Guess]) -> Result<Notes> {
        let (mut query, mut key) = (self.query.clone(), self.key.clone());
        guesses.iter().for_each(|guess| guess.apply(&mut query, &mut key));
        Session::open(&self.session.cache.store.clone().with_key(key.as_deref()), &query)?.notes()
    }

    /// Keeps some guesses if they change something, lose nothing, and pass a test of their own.
    fn consider(
        &mut self,
        guesses: &[Guess],
        holds: impl Fn(&Notes, &Notes) -> bool,
    ) -> Result<bool> {
        if guesses.is_empty() {
            return Ok(false);
        }
        let (before, after) = (&self.notes, self.with(guesses)?);
        let loses_nothing = after.counts.verifications > 0
            && after.counts.calls >= before.counts.calls
            && after.sum(|service| service.samples) >= before.sum(|service| service.samples);
        let Some(change) =
            change(before, &after).filter(|_| loses_nothing && holds(before, &after))
        else {
            return Ok(false);
        };
        for guess in guesses {
            guess.apply(&mut self.query, &mut self.key);
            self.held.push((guess.clone(), change.clone()));
        }
        self.notes = after;
        Ok(true)
    }

    fn keep_untried(&mut self, guess: Guess) {
        let why = "It could not be tried, because its values were dropped on arrival. With it, import again or restart `serve`.";
        self.held.push((guess, why.into()));
    }

    fn try_keys(&mut self, checkup: &Checkup) -> Result<()> {
        let (requests, mut untried) = (self.notes.by_root.values().copied(), None);
        let most = requests.clone().max().unwrap_or(0);
        let look_like_steps =
            requests.filter(|&count| ONE_EACH.contains(&fraction(count, most))).count() > 1;
        for guess in guesses::keys(checkup) {
            let joins_steps = |before: &Notes, after: &Notes| {
                after.counts.verifications < before.counts.verifications
                    && ONE_EACH.contains(&fraction(after.counts.verifications, most))
            };
            if self.consider(std::slice::from_ref(&guess), joins_steps)? {
                return Ok(());
            }
            if untried.is_none()
                && look_like_steps
                && !self.with(std::slice::from_ref(&guess))?.has_sessions
            {
                untried = Some(guess);
            }
        }
        untried.into_iter().for_each(|guess| self.keep_untried(guess));
        Ok(())
    }

    fn try_models(&mut self, checkup: &Checkup) -> Result<()> {
        let mut models = guesses::models(checkup, &self.notes);
        if models.iter().any(|guess| matches!(guess, Guess::Service(_, false))) {
            let services = self.with(&models)?.services;
            let queues = |name: &str| {
                services
                    .get(name)
                    .is_some_and(|own: &super::Service| fraction(own.queued, own.calls) >= QUEUED)
            };
            // Where GPUs show which services are models, one that they do not show is none.
            let is_open = checkup.gpus.is_empty() || checkup.counts.calls == 0;
            let is_model = |guess: &&Guess| !matches!(guess, Guess::Service(name, false) if !(is_open && queues(name)));
            models = Vec::from_iter(models.iter().filter(is_model).cloned());
        }
        self.consider(&models, |_, _| true).map(drop)
    }

    fn try_phases(&mut self) -> Result<()> {
        for guess in guesses::phases(&self.notes, &self.query.mapping) {
            let is_queue = matches!(guess, Guess::Phase(_, Phase::Queue));
            self.consider(&[guess], |before, after| {
                after.services.iter().all(|(name, new)| {
                    let Some(old) = before.services.get(name) else { return false };
                    if is_queue {
                        new.wait_ms >= LEAST_OF_PHASE * old.wait_ms
                    } else {
                        new.gpu_ms >= LEAST_OF_PHASE * old.gpu_ms
                    }
                })
            })?;
        }
        Ok(())
    }

    fn toml(&self) -> Option<String> {
        let mut tables = BTreeMap::<String, (BTreeSet<&str>, Settings)>::new();
        for (guess, change) in &self.held {
            let (table, setting, value) = guess.setting();
            let (comments, settings) = tables.entry(table).or_default();
            comments.insert(change);
            settings.entry(setting).or_default().push(value);
        }
        let tables = tables.into_iter().map(|(table, (comments, settings))| {
            let line = |(setting, values): (&str, Vec<String>)| match &*table {
                "attributes" => format!("{setting} = [{}]\n", values.join(", ")),
                _ => format!("{setting} = {}\n", values[0]),
            };
            let comments =
                String::from_iter(comments.iter().map(|comment| format!("# {comment}\n")));
            format!("{comments}[{table}]\n{}", String::from_iter(settings.into_iter().map(line)))
        });
        Some(Vec::from_iter(tables).join("\n")).filter(|text| !text.is_empty())
    }
}

impl Session<'_> {
    /// The config to add, with a comment on what each part changes. `notes` are those of the whole window.
    pub(super) fn suggestion(&self, checkup: &Checkup, notes: &Notes) -> Result<Option<String>> {
        let hours = self.hours(Table::Spans);
        let Some(&busiest) = hours.iter().max_by_key(|&&hour| notes.by_hour.get(&hour)) else {
            return Ok(None);
        };
        let query = Query {
            window: self.query.window.intersect(Window::hour(busiest)),
            ..self.query.clone()
        };
        let own = if hours.len() == 1 {
            notes.clone()
        } else {
            Session::open(self.cache.store, &query)?.notes()?
        };
        // A trial must not push the user's own hours out of the cache.
        let (query, key) =
            (Query { cache: false, ..query }, self.cache.store.key().map(String::from));
        let mut trial = Trial { session: self, query, key, notes: own, held: vec![] };
        if trial.key.is_none() {
            trial.try_keys(checkup)?;
        }
        let mut has_model_key = false;
        for guess in guesses::attributes(checkup, notes, &self.query.mapping) {
            let Guess::Attribute(fact, _, name) = &guess else { continue };
            let is_of_the_model = *fact == Attribute::Model;
            if checkup.stored_keys.contains_key(name) {
                has_model_key |= trial.consider(&[guess], |_, _| true)? && is_of_the_model;
            } else {
                has_model_key |= is_of_the_model;
                trial.keep_untried(guess);
            }
        }
        if !has_model_key {
            trial.try_models(checkup)?;
        }
        trial.try_phases()?;
        Ok(trial.toml())
    }
}
