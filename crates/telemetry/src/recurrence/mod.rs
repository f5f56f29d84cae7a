//! Keeps people's names out of spans' names, routes and hosts. No pattern tells "ivy.king" from
//! "tasks.ocr", but the name of an operation recurs from trace to trace, and a person's does not.
//!
//! A phrase that is not made of familiar words becomes `{id}` until it has recurred. A batch is counted
//! before it is masked, so an import loses no name that recurs within it. Only hashes are remembered.

mod phrases;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::conventions::AttributeSettings;
use crate::correlation::Correlation;
use crate::time::MINUTE;
use crate::{Span, TraceId, mask};
use phrases::{Phrase, Place, Source};

/// The attributes that hold a route or a host.
const SCREENED: [(&str, Source); 4] = [
    ("url.template", Source::Route),
    ("http.route", Source::Name),
    ("messaging.destination.name", Source::Name),
    ("server.address", Source::Host),
];
/// A phrase recurs once it is in this many traces, which is more than the requests of one session.
const SEVERAL: usize = 5;
/// A person's client may poll, so a parameter needs this many. Fewer traces in all are too few to tell by.
const MANY: usize = 20;
/// A parameter must also outlast one person's polling, and hold more of its place than a common name does.
const LASTING_NS: i64 = 5 * MINUTE;
const LEAST_SHARE: f64 = 0.02;
/// A place with more different phrases than this holds a parameter, whatever it looks like.
const CROWD: usize = 16;
/// The most phrases that are counted. Past it, those that have not recurred are forgotten.
const MAX_PHRASES: usize = 50_000;

/// The traces in which something was seen.
#[derive(Debug, Default)]
struct Sightings {
    traces: usize,
    /// The first [`MANY`], so that a trace that comes in pieces counts once.
    first: Vec<TraceId>,
    starts_ns: Option<(i64, i64)>,
}

impl Sightings {
    fn add(&mut self, span: &Span) {
        if self.first.contains(&span.trace_id) {
            return;
        }
        self.traces += 1;
        self.first.extend((self.traces <= MANY).then_some(span.trace_id));
        let (earliest, latest) = self.starts_ns.unwrap_or((span.start_ns, span.start_ns));
        self.starts_ns = Some((earliest.min(span.start_ns), latest.max(span.start_ns)));
    }

    fn length_ns(&self) -> i64 {
        self.starts_ns.map_or(0, |(first, last)| last.saturating_sub(first))
    }
}

#[derive(Debug, Default)]
struct PhraseCount {
    sightings: Sightings,
    has_recurred: bool,
}

/// All the phrases that have stood in one context.
#[derive(Debug, Default)]
struct ContextCount {
    phrases: usize,
    sightings: usize,
}

#[derive(Debug, Default)]
struct Counts {
    all: Sightings,
    phrases: FxHashMap<u64, PhraseCount>,
    contexts: FxHashMap<u64, ContextCount>,
}

/// A phrase in a span's name, or in the attribute `key`.
#[derive(Debug)]
struct Found {
    key: Option<&'static str>,
    phrase: Phrase,
    id: u64,
    context_id: u64,
}

impl Counts {
    fn add(&mut self, spans: &[Span], found: &[[Rc<[Found]>; 2]]) {
        let mut traces = FxHashSet::default();
        let mut counted = FxHashSet::default();
        for (span, found) in spans.iter().zip(found) {
            if traces.insert(span.trace_id) {
                self.all.add(span);
            }
            for one in found.iter().flat_map(|some| some.iter()) {
                if counted.insert((one.id, span.trace_id)) {
                    let sightings = &mut self.phrases.entry(one.id).or_default().sightings;
                    let context = self.contexts.entry(one.context_id).or_default();
                    context.phrases += usize::from(sightings.traces == 0);
                    context.sightings += 1;
                    sightings.add(span);
                }
            }
        }
    }

    fn admits(&mut self, found: &Found) -> bool {
        let context = self.contexts.entry(found.context_id).or_default();
        let PhraseCount { sightings, has_recurred } = self.phrases.entry(found.id).or_default();
        let is_parameter = match found.phrase.place {
            Place::Head => false,
            Place::Elsewhere => context.phrases > CROWD || found.phrase.looks_like_a_name,
            Place::Parameter => true,
        };
        *has_recurred |= if is_parameter {
            let is_usual = sightings.traces as f64 >= LEAST_SHARE * context.sightings as f64;
            let is_in_most = 2 * sightings.traces > self.all.traces;
            // A short recording of a large system has crowded places, and nothing in it lasts for minutes.
            let lasting_ns = match found.phrase.place {
                Place::Parameter => LASTING_NS,
                _ => LASTING_NS.min(self.all.length_ns() / 2),
            };
            let is_lasting = sightings.length_ns() >= lasting_ns;
            sightings.traces >= MANY && (is_in_most || (is_usual && is_lasting))
        } else {
            sightings.traces >= SEVERAL
        };
        *has_recurred || (self.all.traces < MANY && found.phrase.looks_like_code)
    }

    fn forget_surplus(&mut self) {
        if self.phrases.len() > MAX_PHRASES {
            self.phrases.retain(|_, count| count.has_recurred);
            self.contexts.retain(|_, count| count.phrases > CROWD);
        }
        if self.phrases.len().max(self.contexts.len()) > MAX_PHRASES {
            self.phrases.clear();
            self.contexts.clear();
        }
    }
}

/// Masks what does not recur in the spans on their way to one store.
#[derive(Debug)]
pub struct NameScreen {
    is_off: bool,
    /// The span names that the config has, which are operations by the user's word.
    configured: FxHashSet<String>,
    attributes: Vec<(&'static str, Source)>,
    hasher: RandomState,
    counts: Mutex<Counts>,
}

impl NameScreen {
    /// A screen that has seen no trace. It leaves alone what the settings say to keep.
    pub fn new(settings: &AttributeSettings, configured: impl IntoIterator<Item = String>) -> Self {
        let is_kept = |key: &str| settings.keep.iter().any(|kept| kept == key);
        NameScreen {
            is_off: settings.keep_all,
            configured: configured.into_iter().collect(),
            attributes: SCREENED.into_iter().filter(|(key, _)| !is_kept(key)).collect(),
            hasher: RandomState::new(),
            counts: Mutex::default(),
        }
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts spans that are stored already, so that a new writer goes on from where the last one stopped.
    pub fn learn(&self, spans: &[Span]) {
        let found = self.find(spans);
        self.counts().add(spans, &found);
    }

    /// Counts the spans, and then masks their phrases that have not recurred.
    pub fn apply(&self, spans: &mut [Span]) {
        if self.is_off {
            return;
        }
        let found = self.find(spans);
        let mut counts = self.counts();
        counts.add(spans, &found);
        for (span, found) in spans.iter_mut().zip(&found) {
            let mut refused = Vec::from_iter(found.iter().flat_map(|some| some.iter()));
            refused.retain(|one| !counts.admits(one));
            if !refused.is_empty() {
                mask_phrases(span, &refused);
            }
        }
        counts.forget_surplus();
    }

    /// The phrases of each span's name, and those of its attributes. Each distinct text is searched once.
    fn find(&self, spans: &[Span]) -> Vec<[Rc<[Found]>; 2]> {
        let mut names = FxHashMap::<&str, Rc<[Found]>>::default();
        let mut sets = FxHashMap::<Cow<str>, Rc<[Found]>>::default();
        let mut found = Vec::with_capacity(spans.len());
        for span in spans {
            let in_name = names.entry(&span.name).or_insert_with(|| {
                let name = Some(&*span.name).filter(|name| !self.configured.contains(*name));
                self.find_in(None, name.unwrap_or_default(), Source::Name).collect()
            });
            let in_attributes = sets
                .entry(Correlation::split(&span.attributes).0)
                .or_insert_with_key(|json| self.find_in_attributes(json));
            found.push([in_name.clone(), in_attributes.clone()]);
        }
        found
    }

    fn find_in_attributes(&self, json: &str) -> Rc<[Found]> {
        if !self.attributes.iter().any(|(key, _)| json.contains(key)) {
            return Rc::default();
        }
        let attributes = parse(json);
        let of_key = |&(key, source): &(&'static str, Source)| {
            self.find_in(Some(key), attributes.get(key).map_or("", String::as_str), source)
        };
        self.attributes.iter().flat_map(of_key).collect()
    }

    fn find_in(
        &self,
        key: Option<&'static str>,
        text: &str,
        source: Source,
    ) -> impl Iterator<Item = Found> {
        phrases::find(text, source).into_iter().map(move |phrase| {
            let context_id = self.hasher.hash_one((key, &phrase.context));
            let id = self.hasher.hash_one((context_id, &text[phrase.range.clone()]));
            Found { key, phrase, id, context_id }
        })
    }
}

fn parse(json: &str) -> BTreeMap<String, String> {
    serde_json::from_str(json).unwrap_or_default()
}

/// A phrase stays if it is the span's service, or the whole value of another kept attribute, such as its model.
fn mask_phrases(span: &mut Span, refused: &[&Found]) {
    let (shared, correlation) = Correlation::split(&span.attributes);
    let mut attributes = parse(&shared);
    let others = attributes.iter().filter(|(key, _)| SCREENED.iter().all(|it| it.0 != *key));
    let stated =
        Vec::from_iter(others.map(|(_, value)| value.clone()).chain([span.service.to_string()]));
    let mut name = span.name.to_string();
    for found in refused.iter().rev() {
        let text = found.key.and_then(|key| attributes.get_mut(key)).unwrap_or(&mut name);
        let range = found.phrase.range.clone();
        let is_stated = |value: &String| {
            let mut places = text.match_indices(value.as_str());
            places.any(|(at, _)| at <= range.start && range.end <= at + value.len())
        };
        if !stated.iter().any(is_stated) {
            text.replace_range(range, mask::ID);
        }
    }
    // A map of strings always serialises.
    let json = serde_json::to_string(&attributes).unwrap_or_default();
    span.attributes = correlation.append_to(json).into();
    span.name = name.into();
}

#[cfg(test)]
mod tests;
