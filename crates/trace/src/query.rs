//! The settings of a query: its window, its budget, and which traces count.

use std::collections::BTreeMap;
use std::str::FromStr;

use gpublame_telemetry::conventions::Mapping;
use gpublame_telemetry::time::{SECOND, Window};
use jiff::tz::TimeZone;
use serde::Serialize;

/// Where a verification ends.
#[derive(Debug, Default, Clone, PartialEq, Serialize)]
pub enum End {
    /// It ends with its root or, if the root answers at once, with the work that the root set off.
    #[default]
    Root,
    /// It ends with the last span of its trace.
    LastSpan,
    /// It ends with the last span of this name, and is unfinished without one.
    Span(String),
}

impl End {
    /// It ends with its root, even if work goes on afterwards.
    pub const ROOT_ONLY: End = End::Span(String::new());

    /// Whether the user named a later span than the root, or the last one.
    pub fn is_past_the_root(&self) -> bool {
        *self != End::Root && *self != End::ROOT_ONLY
    }
}

/// `KEY=VALUE` or `KEY!=VALUE`.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Condition {
    /// A kept attribute.
    pub key: String,
    /// Its value.
    pub value: String,
    /// Whether the value is to be left out.
    pub negated: bool,
}

impl FromStr for Condition {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) = text
            .split_once('=')
            .filter(|(key, _)| !key.is_empty())
            .ok_or("expected KEY=VALUE or KEY!=VALUE")?;
        Ok(Condition {
            key: key.trim_end_matches('!').trim().into(),
            value: value.trim().into(),
            negated: key.ends_with('!'),
        })
    }
}

/// Some lasting changes that are the new normal.
#[derive(Debug, Clone, PartialEq)]
pub struct Accepted {
    /// Their model, stage or service.
    pub name: String,
    /// Only those that began before this instant are accepted.
    pub before_ns: i64,
}

/// How a trace says whether its customer got to the end.
#[derive(Debug, Clone, PartialEq, Serialize, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Outcome {
    /// A kept attribute.
    pub attribute: String,
    /// Its values that mean that the customer did. Any other means that they did not.
    pub completed: Vec<String>,
}

/// The settings of one query on a store.
#[derive(Debug, Clone)]
pub struct Query {
    /// A verification counts if its root starts in this window.
    pub window: Window,
    /// The zone of the times in sentences.
    pub zone: TimeZone,
    /// A verification longer than this is a breach.
    pub budget_ns: i64,
    /// The share of verifications that should be within the budget, from 0 to 1.
    pub objective: f64,
    /// The name of the objective that these settings come from, if it has one.
    pub slo: Option<String>,
    /// The span names of the roots that are verifications. If it is empty, they are inferred.
    pub roots: Vec<String>,
    /// Only verifications that call this model, and only the breaches that it caused.
    pub model: Option<String>,
    /// Values of one key are alternatives, and every key must match.
    pub conditions: Vec<Condition>,
    /// An attribute whose values are counted apart, each against a baseline of its own.
    pub by: Option<String>,
    /// The share of traces that was kept, for those whose tracestate does not say.
    pub sample_rate: Option<f64>,
    /// What attributes and names mean.
    pub mapping: Mapping,
    /// Where a verification ends.
    pub end: End,
    /// The lasting changes that are blamed for nothing.
    pub accepted: Vec<Accepted>,
    /// What shows that a customer got to the end.
    pub outcome: Option<Outcome>,
    /// What cards cost.
    pub prices: crate::prices::Prices,
    /// Whether each hour's results are read from the store's cache and written to it.
    pub cache: bool,
    /// About how much memory the hours that are worked on side by side may take.
    pub memory_bytes: u64,
}

impl Default for Query {
    fn default() -> Self {
        Query {
            window: Window::ALL,
            zone: TimeZone::UTC,
            budget_ns: 8 * SECOND,
            objective: 0.99,
            slo: None,
            roots: vec![],
            model: None,
            conditions: vec![],
            by: None,
            sample_rate: None,
            mapping: Mapping::default(),
            end: End::Root,
            accepted: vec![],
            outcome: None,
            prices: Default::default(),
            cache: true,
            memory_bytes: 1 << 30,
        }
    }
}

/// Kept attributes.
pub type Labels = BTreeMap<String, String>;

/// The values of a key in a trace: the root's if it has one, else those of all its other spans.
/// `sets` starts with the root's attributes and its resource's.
pub fn values<'a>(
    sets: impl Iterator<Item = &'a Labels> + Clone,
    key: &str,
) -> impl Iterator<Item = &'a str> {
    let on_root = sets.clone().take(2).any(|set| set.contains_key(key));
    sets.filter_map(move |set| set.get(key)).map(String::as_str).take(if on_root {
        1
    } else {
        usize::MAX
    })
}

impl Query {
    /// How large the files of the hours that are worked on side by side may be together.
    pub fn stored_bytes_at_once(&self) -> u64 {
        /// An hour at work, with the hours around it, takes about this many times its files' size.
        const GROWTH: u64 = 13;
        self.memory_bytes / GROWTH
    }

    /// Stands in for the weight of a trace that the last sampler was sure to keep, whatever `sample_rate` says.
    pub const SURELY_KEPT: f64 = 0.0;

    /// How many traces a trace stands for, given the weight that its root states.
    pub fn weight(&self, stated: Option<f64>) -> f64 {
        if stated == Some(Query::SURELY_KEPT) {
            return 1.0;
        }
        // A weight of 1 says only that the first sampler kept everything. A later sampler may not have.
        stated.filter(|&weight| weight > 1.0).or(self.sample_rate.map(f64::recip)).unwrap_or(1.0)
    }

    /// Whether a verification of this length is a breach. Every count and alert asks here.
    #[inline]
    pub fn is_breach(&self, duration_ns: i64) -> bool {
        duration_ns > self.budget_ns
    }

    /// Whether an incomplete verification counts anyway, because it has already failed or missed the budget.
    pub fn is_decided(&self, duration_ns: i64, failed: bool) -> bool {
        failed || self.is_breach(duration_ns)
    }

    /// Whether a trace with these sets of attributes meets the conditions.
    pub fn admits<'a>(&self, sets: impl Iterator<Item = &'a Labels> + Clone) -> bool {
        let holds = |condition: &Condition| {
            values(sets.clone(), &condition.key).any(|value| value == condition.value)
        };
        self.conditions.iter().all(|condition| match condition.negated {
            true => !holds(condition),
            false => self
                .conditions
                .iter()
                .any(|other| !other.negated && other.key == condition.key && holds(other)),
        })
    }
}
