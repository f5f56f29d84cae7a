//! Where a request came from, and whether that is production.

use gpublame_telemetry::text::{has_any, words};
use serde::{Deserialize, Serialize};

use crate::{Labels, Name, Query};

const ENVIRONMENT_KEYS: &[&str] = &["deployment.environment.name", "deployment.environment"];
/// For each part of a site's name, the resource attributes that may state it. The first one counts.
const PARTS: [&[&str]; 4] = [
    ENVIRONMENT_KEYS,
    &["cloud.region"],
    &["k8s.cluster.name"],
    &["k8s.namespace.name", "service.namespace"],
];
/// The words by which an environment plainly is not production. Any other is taken to be, so that it pages.
const NOT_PRODUCTION: &str =
    "staging stage stg dev development test testing qa uat sandbox preview preprod nonprod local";

fn stated<'a>(resource: &'a Labels, keys: &[&str]) -> Option<&'a str> {
    keys.iter().find_map(|&key| resource.get(key)).map(String::as_str)
}

/// A resource's environment, region, cluster and namespace, as far as it states them, joined by `/`.
pub fn site_of(resource: &Labels) -> Name {
    Vec::from_iter(PARTS.iter().filter_map(|keys| stated(resource, keys))).join("/").into()
}

fn is_production(environment: &str) -> bool {
    let words = words(environment);
    match has_any(&words, "prod production prd live") {
        true => !has_any(&words, "pre non"),
        false => !has_any(&words, NOT_PRODUCTION),
    }
}

/// The site of a verification's root, as the alerts see it.
#[derive(Debug, Default, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Origin {
    /// See [`site_of`].
    pub site: Name,
    /// Its environment is plainly not production, and the query does not ask for that environment.
    pub non_production: bool,
}

impl Origin {
    /// The origin of a trace that a query admits, from its root's resource.
    pub fn of(resource: &Labels, query: &Query) -> Origin {
        let mut asked = query.conditions.iter().filter(|condition| !condition.negated);
        let is_named = asked.any(|condition| ENVIRONMENT_KEYS.contains(&&*condition.key));
        let is_production = stated(resource, ENVIRONMENT_KEYS).is_none_or(is_production);
        Origin { site: site_of(resource), non_production: !is_production && !is_named }
    }
}

#[cfg(test)]
mod tests {
    use super::is_production;

    #[test]
    fn only_an_environment_that_plainly_is_not_production_is_not() {
        assert!(
            ["production", "prod-eu", "blue", "latest", "prod-test"].into_iter().all(is_production)
        );
        assert!(!["Staging", "eu-dev", "pre-prod", "qa_2"].into_iter().any(is_production));
    }
}
