//! Where a pool runs. Replicas of different sites never take the same call, and are never compared.

use gpublame_trace::{Labels, Name};
use serde::{Deserialize, Serialize};

/// For each part of a site's name, the resource attributes that may state it. The first one counts.
const PARTS: [&[&str]; 4] = [
    &["deployment.environment.name", "deployment.environment"],
    &["cloud.region"],
    &["k8s.cluster.name"],
    &["k8s.namespace.name", "service.namespace"],
];

/// A resource's environment, region, cluster and namespace, as far as it states them, joined by `/`.
pub fn site_of(resource: &Labels) -> Name {
    let stated =
        |keys: &&[&str]| keys.iter().find_map(|&key| resource.get(key)).map(String::as_str);
    Vec::from_iter(PARTS.iter().filter_map(stated)).join("/").into()
}

/// The replicas that can take the same call.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PoolId {
    pub site: Name,
    pub model: Name,
}

/// The traces that a trace is compared with.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Cohort {
    /// The site of its root.
    pub site: Name,
    /// See [`crate::replicas::group`].
    pub group: Option<Name>,
}
