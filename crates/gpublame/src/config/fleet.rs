//! The config's `[fleet]`: what the user states of the fleet, where telemetry leaves a plan to guess.

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU32};

#[cfg(feature = "analysis")]
use gpublame_analysis::plan::{Facts, ModelFacts};
use serde::Deserialize;

use super::{duration, parsed};

/// A plan gives no model more replicas or GPUs than this.
const MOST: u16 = 10_000;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Fleet {
    gateway_threads: Option<NonZeroU32>,
    models: BTreeMap<String, Model>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Model {
    #[serde(deserialize_with = "count")]
    replicas: Option<usize>,
    #[serde(deserialize_with = "count")]
    gpus: Option<usize>,
    card: Option<String>,
    #[serde(deserialize_with = "duration")]
    timeout: Option<i64>,
    retries: Option<u8>,
}

fn count<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<usize>, D::Error> {
    parsed(from, |text| {
        let count = text.parse().ok().map(NonZeroU16::get).filter(|&count| count <= MOST);
        count.map(usize::from).ok_or(format!("expected a whole number from 1 to {MOST}"))
    })
}

#[cfg(feature = "analysis")]
impl Fleet {
    pub fn facts(&self) -> Facts {
        let model = |(name, stated): (&String, &Model)| {
            let mut facts = ModelFacts::default();
            (facts.replicas, facts.gpus) = (stated.replicas, stated.gpus);
            (facts.timeout_ns, facts.retries) = (stated.timeout, stated.retries);
            facts.card = stated.card.clone();
            (name.clone(), facts)
        };
        let mut facts = Facts::default();
        facts.gateway_threads = self.gateway_threads.map(|threads| threads.get() as usize);
        facts.models = self.models.iter().map(model).collect();
        facts
    }
}
