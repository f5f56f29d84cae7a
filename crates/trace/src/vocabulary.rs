//! The different names and sets of attributes among many spans, each read once, and what they state.

use gpublame_telemetry::conventions::{Fact, Mapping, Meaning, Phase, canonical_uuid};
use gpublame_telemetry::{Span, Text};
use rustc_hash::FxHashMap;

use crate::{Labels, Name, Operation};

/// A name's place in a [`Vocabulary`].
pub type Word = u32;

/// A span whose texts are places in a [`Vocabulary`]. Spans of one resource are one process.
pub type SpanRow = Span<u32>;

/// A value for each [`Fact`].
pub(crate) type Facts = [Option<Word>; Fact::ALL.len()];

/// What the config says of a span's or a service's name.
#[derive(Debug, Default, Clone, Copy)]
struct Meant {
    model: Option<Word>,
    stage: Option<Word>,
    gpu: Option<Word>,
}

#[derive(Debug)]
struct WordEntry {
    name: Name,
    phase: Option<Phase>,
    number: Option<u32>,
    of_span: Meant,
    of_service: Meant,
}

#[derive(Debug)]
struct SetEntry {
    json: Name,
    facts: Facts,
    instance: Option<Word>,
    is_tritons: bool,
    /// It states some fact.
    is_telling: bool,
    role: u32,
}

/// A set's model and stage, and whether it is Triton's: all of it that bears on a trace's shape.
type Role = (Option<Word>, Option<Word>, bool);

/// Names and sets of attributes, by their places.
#[derive(Debug, Default)]
pub struct Vocabulary {
    mapping: Mapping,
    word_places: FxHashMap<Name, Word>,
    words: Vec<WordEntry>,
    set_places: FxHashMap<Name, u32>,
    stated: Vec<SetEntry>,
    roles: FxHashMap<Role, u32>,
    /// The sets of attributes.
    pub sets: Vec<Labels>,
    bytes: usize,
}

impl Meant {
    fn get(self, fact: Fact) -> Option<Word> {
        match fact {
            Fact::Model => self.model,
            Fact::Stage => self.stage,
            _ => None,
        }
    }
}

impl Vocabulary {
    /// One with no word yet.
    pub fn new(mapping: &Mapping) -> Self {
        Vocabulary { mapping: mapping.clone(), ..Default::default() }
    }

    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The place of one of a span's texts.
    pub fn place(&mut self, kind: Text, text: &str) -> u32 {
        match kind {
            Text::Attributes | Text::Resource => self.set(text),
            Text::Name | Text::Service | Text::DroppedKeys => self.word(text),
        }
    }

    /// The text at a place.
    pub fn text(&self, kind: Text, place: u32) -> &str {
        match kind {
            Text::Attributes | Text::Resource => &self.stated[place as usize].json,
            Text::Name | Text::Service | Text::DroppedKeys => self.name(place),
        }
    }

    fn word(&mut self, text: &str) -> Word {
        if let Some(&word) = self.word_places.get(text) {
            return word;
        }
        let (word, name) = (self.words.len() as Word, Name::from(text));
        self.bytes += text.len() + 2 * size_of::<WordEntry>();
        self.word_places.insert(name.clone(), word);
        let (phase, number) =
            (self.mapping.phase(text), text.trim_start_matches("cuda:").parse().ok());
        self.words.push(WordEntry {
            name,
            phase,
            number,
            of_span: Meant::default(),
            of_service: Meant::default(),
        });
        let meanings =
            [self.mapping.spans.get(text).cloned(), self.mapping.services.get(text).cloned()];
        let [of_span, of_service] =
            meanings.map(Option::unwrap_or_default).map(|Meaning { model, stage, gpu, .. }| {
                let [model, stage, gpu] =
                    [model, stage, gpu].map(|text| text.map(|text| self.word(&text)));
                Meant { model, stage, gpu }
            });
        let entry = &mut self.words[word as usize];
        (entry.of_span, entry.of_service) = (of_span, of_service);
        word
    }

    fn set(&mut self, json: &str) -> u32 {
        if let Some(&set) = self.set_places.get(json) {
            return set;
        }
        let labels: Labels = serde_json::from_str(json).unwrap_or_default();
        let facts = Fact::ALL.map(|fact| {
            let value = self.mapping.find(fact, &labels)?;
            Some(if fact == Fact::GpuUuid {
                self.word(&canonical_uuid(value))
            } else {
                self.word(value)
            })
        });
        let instance = labels
            .get("service.instance.id")
            .or_else(|| labels.get("process.pid"))
            .map(|text| self.word(text));
        let (set, json) = (self.sets.len() as u32, Name::from(json));
        self.bytes += 3 * json.len() + 1024;
        self.set_places.insert(json.clone(), set);
        let (is_tritons, next) =
            (labels.contains_key("triton.model_name"), self.roles.len() as u32);
        let role = (facts[Fact::Model as usize], facts[Fact::Stage as usize], is_tritons);
        let role = *self.roles.entry(role).or_insert(next);
        let is_telling = facts.iter().any(Option::is_some);
        self.stated.push(SetEntry { json, facts, instance, is_tritons, is_telling, role });
        self.sets.push(labels);
        set
    }

    /// A word's text.
    #[inline]
    pub fn name(&self, word: Word) -> &Name {
        &self.words[word as usize].name
    }

    /// A span's name in its service.
    pub fn operation(&self, service: Word, name: Word) -> Operation {
        Operation { service: self.name(service).clone(), name: self.name(name).clone() }
    }

    pub(crate) fn number(&self, word: Word) -> Option<u32> {
        self.words[word as usize].number
    }

    #[inline]
    pub(crate) fn in_set(&self, set: u32, fact: Fact) -> Option<Word> {
        self.stated[set as usize].facts[fact as usize]
    }

    /// Sets with the same role give their spans the same models and stages.
    #[inline]
    pub(crate) fn role(&self, set: u32) -> u32 {
        self.stated[set as usize].role
    }

    #[inline]
    pub(crate) fn is_telling(&self, set: u32) -> bool {
        self.stated[set as usize].is_telling
    }

    /// Each fact by the first of some sets that states it.
    pub(crate) fn first_stated(
        &self,
        sets: impl DoubleEndedIterator<Item = u32>,
        last: u32,
    ) -> Facts {
        let mut facts = self.stated[last as usize].facts;
        for set in sets.rev().map(|set| &self.stated[set as usize]).filter(|set| set.is_telling) {
            facts.iter_mut().zip(set.facts).for_each(|(fact, own)| *fact = own.or(*fact));
        }
        facts
    }

    /// What a span's attributes state, or else its resource's.
    #[inline]
    pub fn stated(&self, row: &SpanRow, fact: Fact) -> Option<Word> {
        self.in_set(row.attributes, fact).or_else(|| self.in_set(row.resource, fact))
    }

    /// What holds for this span alone, by its attributes or by its name.
    #[inline]
    pub fn of_span(&self, row: &SpanRow, fact: Fact) -> Option<Word> {
        self.in_set(row.attributes, fact)
            .or_else(|| self.words[row.name as usize].of_span.get(fact))
    }

    /// What holds for every span of its process, by the resource or by the service's name.
    #[inline]
    pub fn of_process(&self, row: &SpanRow, fact: Fact) -> Option<Word> {
        self.in_set(row.resource, fact)
            .or_else(|| self.words[row.service as usize].of_service.get(fact))
    }

    /// The GPU that the config gives a span or its service.
    pub(crate) fn mapped_gpu(&self, row: &SpanRow) -> Option<Word> {
        self.words[row.name as usize]
            .of_span
            .gpu
            .or(self.words[row.service as usize].of_service.gpu)
    }

    pub(crate) fn instance(&self, row: &SpanRow) -> Option<Word> {
        self.stated[row.resource as usize].instance
    }

    pub(crate) fn is_tritons(&self, row: &SpanRow) -> bool {
        self.stated[row.attributes as usize].is_tritons
    }

    pub(crate) fn phase(&self, row: &SpanRow) -> Option<Phase> {
        self.words[row.name as usize].phase
    }
}
