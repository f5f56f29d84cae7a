//! The different sets of attributes among many spans, each parsed once, and what they state.

use std::collections::HashMap;
use std::sync::Arc;

use gpublame_telemetry::conventions::{Fact, Mapping, Meaning, Phase, canonical_uuid};

use super::Branch;
use crate::query::Labels;

type Stated = [Option<Arc<str>>; Fact::ALL.len()];

pub struct Vocabulary<'a> {
    mapping: &'a Mapping,
    places: HashMap<&'a str, u32>,
    pub sets: Vec<Labels>,
    stated: Vec<Stated>,
    words: HashMap<&'a str, Arc<str>>,
}

impl<'a> Vocabulary<'a> {
    pub fn new(mapping: &'a Mapping) -> Self {
        Vocabulary {
            mapping,
            places: HashMap::new(),
            sets: vec![],
            stated: vec![],
            words: HashMap::new(),
        }
    }

    /// The place of a set, given as the store's JSON.
    pub fn set(&mut self, json: &'a str) -> u32 {
        *self.places.entry(json).or_insert_with(|| {
            let labels: Labels = serde_json::from_str(json).unwrap_or_default();
            let state = |fact| {
                let value = self.mapping.find(fact, &labels)?;
                Some(if fact == Fact::GpuUuid {
                    canonical_uuid(value).into()
                } else {
                    value.into()
                })
            };
            self.stated.push(Fact::ALL.map(state));
            self.sets.push(labels);
            self.sets.len() as u32 - 1
        })
    }

    /// One shared copy of a name.
    pub fn word(&mut self, text: &'a str) -> Arc<str> {
        self.words.entry(text).or_insert_with(|| text.into()).clone()
    }

    pub fn in_set(&self, set: u32, fact: Fact) -> Option<&Arc<str>> {
        self.stated[set as usize][fact as usize].as_ref()
    }

    /// What a span's attributes state, or else its resource's.
    pub fn stated(&self, branch: &Branch, fact: Fact) -> Option<&Arc<str>> {
        self.in_set(branch.attributes, fact).or_else(|| self.in_set(branch.resource, fact))
    }

    /// What holds for this span alone, by its attributes or by its name.
    pub fn of_span(&mut self, branch: &Branch, fact: Fact) -> Option<Arc<str>> {
        let mapped = || mapped(self.mapping.spans.get(branch.row.name), fact);
        self.in_set(branch.attributes, fact).cloned().or(mapped().map(|text| self.word(text)))
    }

    /// What holds for every span of its process, by the resource or by the service's name.
    pub fn of_process(&mut self, branch: &Branch, fact: Fact) -> Option<Arc<str>> {
        let mapped = || mapped(self.mapping.services.get(branch.row.service), fact);
        self.in_set(branch.resource, fact).cloned().or(mapped().map(|text| self.word(text)))
    }

    /// The GPU that the config gives a span or its service.
    pub fn mapped_gpu(&mut self, branch: &Branch) -> Option<Arc<str>> {
        let meanings = [
            self.mapping.spans.get(branch.row.name),
            self.mapping.services.get(branch.row.service),
        ];
        meanings.into_iter().find_map(|meaning| meaning?.gpu.as_deref()).map(|name| self.word(name))
    }

    pub fn phase(&self, branch: &Branch) -> Option<Phase> {
        self.mapping.phase(branch.row.name)
    }
}

fn mapped(meaning: Option<&Meaning>, fact: Fact) -> Option<&str> {
    match fact {
        Fact::Model => meaning?.model.as_deref(),
        Fact::Stage => meaning?.stage.as_deref(),
        _ => None,
    }
}
