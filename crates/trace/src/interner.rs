//! Interns the names and attribute sets of spans, so that each distinct one is parsed only once.

use std::collections::BTreeSet;
use std::sync::Arc;

use gpublame_telemetry::conventions::{Attribute, Mapping, MappingRule, Phase};
use gpublame_telemetry::frameworks::{self, Framework, Sign};
use gpublame_telemetry::{Kind, Span, Text};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::names::Hints;
use crate::sets::{self, Answer, Stated};
use crate::{Labels, Name, Operation};

/// The index of a name in an [`Interner`].
pub type Symbol = u32;

/// A span whose texts are indexes into an [`Interner`]. Spans with the same resource are one process.
pub type SpanRow = Span<u32>;

/// The stage in which a gateway waits for the body of a request.
const UPLOAD: &str = "request body";

/// A value for each [`Attribute`].
pub(crate) type AttributeValues = [Option<Symbol>; Attribute::ALL.len()];

/// A [`MappingRule`] of the config, with its names interned.
#[derive(Debug, Default, Clone, Copy)]
struct InternedRule {
    model: Option<Symbol>,
    stage: Option<Symbol>,
    gpu: Option<Symbol>,
}

#[derive(Debug)]
struct SymbolEntry {
    name: Name,
    phase: Option<Phase>,
    number: Option<u32>,
    of_span: InternedRule,
    of_service: InternedRule,
    hints: Hints,
    /// The framework whose spans have this name.
    framework: Option<usize>,
    /// This flag and the next say whether a [`ModelEvidence`] lists the service of this name.
    is_on_gpus: bool,
    states_models: bool,
}

#[derive(Debug)]
struct SetEntry {
    json: Name,
    stated: Stated,
    locates_call: bool,
    /// The id of its [`sets::ShapeAttributes`]. Sets that agree in those have the same id.
    shape: u32,
}

/// What is known of services beyond any one trace. It decides where models are inferred.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelEvidence {
    /// The services with a replica on a GPU. Their requests are model calls.
    pub on_gpus: BTreeSet<Name>,
    /// The services whose spans name their models. None is inferred for them.
    pub stating: BTreeSet<Name>,
}

/// The distinct names and attribute sets of many spans, each under an index.
#[derive(Debug, Default)]
pub struct Interner {
    mapping: Arc<Mapping>,
    symbol_ids: FxHashMap<Name, Symbol>,
    symbols: Vec<SymbolEntry>,
    set_ids: FxHashMap<Name, u32>,
    stated: Vec<SetEntry>,
    shapes: FxHashMap<sets::ShapeAttributes, u32>,
    /// The sets of attributes.
    pub sets: Vec<Labels>,
    bytes: usize,
    upload: Option<Symbol>,
}

impl InternedRule {
    fn get(self, attribute: Attribute) -> Option<Symbol> {
        match attribute {
            Attribute::Model => self.model,
            Attribute::Stage => self.stage,
            _ => None,
        }
    }
}

impl Interner {
    /// Makes an empty interner that interprets names and attributes by `mapping`.
    pub fn new(mapping: &Mapping) -> Self {
        let mut interner = Interner { mapping: mapping.clone().into(), ..Default::default() };
        interner.upload = Some(interner.symbol(UPLOAD));
        interner
    }

    /// Applies evidence about services. Call it before building any tree with [`crate::tree::Shapes`].
    pub fn weigh(&mut self, evidence: &ModelEvidence) {
        for service in &evidence.on_gpus {
            let symbol = self.symbol(service);
            self.symbols[symbol as usize].is_on_gpus = true;
        }
        for service in &evidence.stating {
            let symbol = self.symbol(service);
            self.symbols[symbol as usize].states_models = true;
        }
    }

    /// If a span names its model, marks its service as [`ModelEvidence::stating`] would.
    pub fn note_stated_model(&mut self, row: &SpanRow) {
        self.symbols[row.service as usize].states_models |= self.names_its_model(row);
    }

    /// Whether a span names a model, and is neither a client nor a producer.
    pub fn names_its_model(&self, row: &SpanRow) -> bool {
        !matches!(row.kind, Kind::Client | Kind::Producer)
            && self.of_span(row, Attribute::Model).is_some()
            && !self.asks_a_hosted_model(row)
    }

    /// Whether a span asks for a model that runs on somebody else's GPUs. The config's word comes first.
    pub(crate) fn asks_a_hosted_model(&self, row: &SpanRow) -> bool {
        self.shape(row).may_be_hosted
            && !matches!(row.kind, Kind::Server | Kind::Consumer)
            && self.symbols[row.name as usize].of_span.model.is_none()
    }

    /// Whether a span is a request or a message, and no mere step on the way to one, such as a connect.
    pub(crate) fn is_a_request(&self, row: &SpanRow) -> bool {
        let shape = self.shape(row);
        shape.request.or(shape.model).is_some()
            || shape.is_protocol
            || shape.is_database
            || row.kind == Kind::Producer
            || self.hints(row.name).is_http
    }

    /// Whether a request failed through no fault of its caller. One that was refused for load did.
    pub fn has_failed(&self, row: &SpanRow) -> bool {
        match self.set_states(row.attributes).answer {
            Answer::Refused => true,
            Answer::Mistaken => false,
            Answer::Other => row.error,
        }
    }

    /// Whether a request was refused for load, with HTTP's 429 or gRPC's RESOURCE_EXHAUSTED.
    pub fn was_refused(&self, row: &SpanRow) -> bool {
        self.set_states(row.attributes).answer == Answer::Refused
    }

    pub(crate) fn upload(&self) -> Symbol {
        self.upload.unwrap_or(Symbol::MAX)
    }

    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Interns one of a span's texts, and gives its index.
    pub fn place(&mut self, kind: Text, text: &str) -> u32 {
        match kind {
            Text::Attributes | Text::Resource => self.set(text),
            Text::Name | Text::Service | Text::DroppedKeys => self.symbol(text),
        }
    }

    /// The text with an index.
    pub fn text(&self, kind: Text, place: u32) -> &str {
        match kind {
            Text::Attributes | Text::Resource => &self.stated[place as usize].json,
            Text::Name | Text::Service | Text::DroppedKeys => self.name(place),
        }
    }

    fn symbol(&mut self, text: &str) -> Symbol {
        if let Some(&symbol) = self.symbol_ids.get(text) {
            return symbol;
        }
        let (symbol, name) = (self.symbols.len() as Symbol, Name::from(text));
        self.bytes += text.len() + 2 * size_of::<SymbolEntry>();
        self.symbol_ids.insert(name.clone(), symbol);
        let (phase, number) =
            (self.mapping.phase(text), text.trim_start_matches("cuda:").parse().ok());
        self.symbols.push(SymbolEntry {
            name,
            phase,
            number,
            of_span: InternedRule::default(),
            of_service: InternedRule::default(),
            hints: Hints::of(text),
            framework: frameworks::ALL
                .iter()
                .position(|it| matches!(it.sign, Sign::Name(start) if text.starts_with(start))),
            is_on_gpus: false,
            states_models: false,
        });
        let rules =
            [self.mapping.spans.get(text).cloned(), self.mapping.services.get(text).cloned()];
        let [of_span, of_service] = rules.map(Option::unwrap_or_default).map(
            |MappingRule { model, stage, gpu, .. }| {
                let [model, stage, gpu] =
                    [model, stage, gpu].map(|text| text.map(|text| self.symbol(&text)));
                InternedRule { model, stage, gpu }
            },
        );
        let entry = &mut self.symbols[symbol as usize];
        (entry.of_span, entry.of_service) = (of_span, of_service);
        symbol
    }

    fn set(&mut self, json: &str) -> u32 {
        if let Some(&set) = self.set_ids.get(json) {
            return set;
        }
        let labels: Labels = serde_json::from_str(json).unwrap_or_default();
        let mapping = self.mapping.clone();
        let stated = Stated::of(&labels, &mapping, |text| self.symbol(text));
        let (set, json) = (self.sets.len() as u32, Name::from(json));
        self.bytes += 3 * json.len() + 1024;
        self.set_ids.insert(json.clone(), set);
        let next = self.shapes.len() as u32;
        let shape = *self.shapes.entry(stated.shape.clone()).or_insert(next);
        self.stated.push(SetEntry { json, locates_call: stated.locates_call(), stated, shape });
        self.sets.push(labels);
        set
    }

    /// A symbol's text.
    #[inline]
    pub fn name(&self, symbol: Symbol) -> &Name {
        &self.symbols[symbol as usize].name
    }

    /// A span's name in its service.
    pub fn operation(&self, service: Symbol, name: Symbol) -> Operation {
        Operation { service: self.name(service).clone(), name: self.name(name).clone() }
    }

    pub(crate) fn number(&self, symbol: Symbol) -> Option<u32> {
        self.symbols[symbol as usize].number
    }

    #[inline]
    pub(crate) fn in_set(&self, set: u32, attribute: Attribute) -> Option<Symbol> {
        self.stated[set as usize].stated.values[attribute as usize]
    }

    /// Attribute sets with the same shape id give their spans the same models and stages.
    #[inline]
    pub(crate) fn shape_id(&self, set: u32) -> u32 {
        self.stated[set as usize].shape
    }

    #[inline]
    pub(crate) fn set_states(&self, set: u32) -> &Stated {
        &self.stated[set as usize].stated
    }

    /// Those of a span's own attributes that bear on its trace's shape.
    #[inline]
    pub(crate) fn shape(&self, row: &SpanRow) -> &sets::ShapeAttributes {
        &self.set_states(row.attributes).shape
    }

    #[inline]
    pub(crate) fn hints(&self, symbol: Symbol) -> &Hints {
        &self.symbols[symbol as usize].hints
    }

    /// The value of each attribute from the first of `sets` that has it, or else from the set `last`.
    pub(crate) fn first_stated(
        &self,
        sets: impl DoubleEndedIterator<Item = u32>,
        last: u32,
    ) -> AttributeValues {
        let mut values = self.set_states(last).values;
        for set in sets.rev().map(|set| &self.stated[set as usize]).filter(|set| set.locates_call) {
            values
                .iter_mut()
                .zip(set.stated.values)
                .for_each(|(attribute, own)| *attribute = own.or(*attribute));
        }
        values
    }

    /// An attribute's value on the span, or else on its resource.
    #[inline]
    pub fn stated(&self, row: &SpanRow, attribute: Attribute) -> Option<Symbol> {
        self.in_set(row.attributes, attribute).or_else(|| self.in_set(row.resource, attribute))
    }

    /// An attribute's value on the span itself, or else from the config's rule for its name.
    #[inline]
    pub fn of_span(&self, row: &SpanRow, attribute: Attribute) -> Option<Symbol> {
        self.in_set(row.attributes, attribute)
            .or_else(|| self.symbols[row.name as usize].of_span.get(attribute))
    }

    /// An attribute's value on the span's resource, or else from the config's rule for its service.
    #[inline]
    pub fn of_process(&self, row: &SpanRow, attribute: Attribute) -> Option<Symbol> {
        self.in_set(row.resource, attribute)
            .or_else(|| self.symbols[row.service as usize].of_service.get(attribute))
    }

    /// The GPU that the config gives a span or its service.
    pub(crate) fn mapped_gpu(&self, row: &SpanRow) -> Option<Symbol> {
        self.symbols[row.name as usize]
            .of_span
            .gpu
            .or(self.symbols[row.service as usize].of_service.gpu)
    }

    /// If this is a framework's request span: the framework, and its index in [`frameworks::ALL`].
    pub(crate) fn framework(&self, row: &SpanRow) -> Option<(usize, &'static Framework)> {
        let has_sign = |&at: &usize| match frameworks::ALL[at].sign {
            Sign::Resource(_) => {
                row.kind == Kind::Server
                    && row.parent.is_some()
                    && self.set_states(row.resource).shape.frameworks[at].0
            }
            _ => self.shape(row).frameworks[at].0,
        };
        let at = self.symbols[row.name as usize]
            .framework
            .or_else(|| (0..frameworks::ALL.len()).find(has_sign))?;
        Some((at, &frameworks::ALL[at]))
    }

    /// Whether a span comes from a server that exports it even if its caller was not sampled.
    pub fn ignores_sampling(&self, row: &SpanRow) -> bool {
        self.framework(row).is_some_and(|(_, framework)| framework.ignores_sampling)
    }

    /// Whether a span states the replica that it ran on, which may share its resource with others.
    #[inline]
    pub(crate) fn is_of_a_replica(&self, row: &SpanRow) -> bool {
        self.symbols[row.name as usize]
            .framework
            .is_some_and(|at| frameworks::ALL[at].replica.is_some())
    }

    /// Whether a span's service has a replica on a GPU, and whether it names its models itself.
    pub(crate) fn evidence(&self, row: &SpanRow) -> (bool, bool) {
        let service = &self.symbols[row.service as usize];
        (service.is_on_gpus, service.states_models)
    }

    /// The peer that a client span calls and the route, as the span's own attributes give them.
    #[inline]
    pub fn peer(&self, row: &SpanRow) -> (Option<Symbol>, Option<Symbol>) {
        let stated = self.set_states(row.attributes);
        (stated.peer, stated.route)
    }

    /// Whether a client's or a producer's span is named after its protocol, and not after its callee.
    pub fn is_generic(&self, row: &SpanRow) -> bool {
        let shape = self.shape(row);
        matches!(row.kind, Kind::Client | Kind::Producer)
            && (shape.is_protocol || (self.hints(row.name).is_http && !shape.is_database))
    }

    /// Whether a span that enters a process is a health check or asks for a result.
    pub fn is_probe_or_poll(&self, row: &SpanRow) -> bool {
        let hints = self.hints(row.name);
        hints.is_probe || hints.is_poll || self.shape(row).is_probe
    }

    pub(crate) fn phase(&self, row: &SpanRow) -> Option<Phase> {
        self.symbols[row.name as usize].phase
    }
}
