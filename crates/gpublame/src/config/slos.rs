//! The named objectives: a product, a customer's SLA or a region, each with its own traffic and target.

use std::collections::BTreeMap;

use gpublame_telemetry::text::list;
use gpublame_trace::{Condition, Query};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::{Config, duration, objective};
use crate::Exit;

/// Each has series on `/metrics`, a report each night and a line in its message.
const MAX_SLOS: usize = 50;
const MAX_NAME_BYTES: usize = 64;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Slo {
    #[serde(deserialize_with = "one_or_more")]
    root: Vec<String>,
    #[serde(rename = "where", deserialize_with = "conditions")]
    conditions: Vec<Condition>,
    #[serde(deserialize_with = "duration")]
    budget: Option<i64>,
    #[serde(deserialize_with = "objective")]
    objective: Option<f64>,
}

fn one_or_more<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string, or a list of them")]
    enum Strings {
        One(String),
        Several(Vec<String>),
    }
    Ok(match Strings::deserialize(from)? {
        Strings::One(string) => vec![string],
        Strings::Several(strings) => strings,
    })
}

fn conditions<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Condition>, D::Error> {
    one_or_more(from)?.iter().map(|text| text.parse().map_err(D::Error::custom)).collect()
}

/// A name is also that of a folder, a label's value and a word of a command.
pub fn by_name<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, Slo>, D::Error> {
    let all = BTreeMap::<String, Slo>::deserialize(from)?;
    let is_plain = |name: &String| {
        name.len() <= MAX_NAME_BYTES
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    if let Some(name) = all.keys().find(|name| !is_plain(name)) {
        return Err(D::Error::custom(format!(
            "{name:?} is no name for an objective: use up to {MAX_NAME_BYTES} letters, digits and - _ . with a letter or a digit first"
        )));
    }
    if all.len() > MAX_SLOS {
        return Err(D::Error::custom(format!("there may be {MAX_SLOS} objectives at most")));
    }
    Ok(all)
}

impl Config {
    fn with_slo(&self, name: &str, slo: &Slo, query: &Query) -> Query {
        Query {
            slo: Some(name.into()),
            roots: if slo.root.is_empty() { query.roots.clone() } else { self.roots(&slo.root) },
            conditions: slo.conditions.clone(),
            budget_ns: slo.budget.unwrap_or(query.budget_ns),
            objective: slo.objective.unwrap_or(query.objective),
            ..query.clone()
        }
    }

    /// The query that the config gives for an objective, or for none.
    pub(super) fn query_of(&self, name: Option<&str>) -> Result<Query, Exit> {
        let Some(name) = name else { return Ok(self.default_query()) };
        let Some(slo) = self.slos.get(name) else {
            let known = match list(&Vec::from_iter(self.slos.keys())) {
                names if names.is_empty() => "it names no objective".into(),
                names => format!("it has {names}"),
            };
            return Err(Exit::Usage(format!("--slo: the config has no [slos.{name}]; {known}")));
        };
        Ok(self.with_slo(name, slo, &self.default_query()))
    }

    /// The queries of the named objectives that go along with a query. One that is narrowed itself has none.
    pub fn objectives_beside(&self, query: &Query) -> Vec<Query> {
        let is_of_all = query.slo.is_none() && query.conditions.is_empty() && query.model.is_none();
        let slos = self.slos.iter().filter(|_| is_of_all);
        slos.map(|(name, slo)| self.with_slo(name, slo, query)).collect()
    }

    pub(super) fn roots_of_slos(&self) -> impl Iterator<Item = &String> {
        self.slos.values().flat_map(|slo| &slo.root)
    }

    /// The attributes that objectives select by.
    pub(super) fn keys_of_slos(&self) -> Vec<String> {
        let conditions = self.slos.values().flat_map(|slo| &slo.conditions);
        conditions.map(|condition| condition.key.clone()).collect()
    }
}
