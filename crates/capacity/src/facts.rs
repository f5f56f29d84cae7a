//! What the user knows of the fleet, where telemetry cannot show it or shows it wrongly.

use std::collections::BTreeMap;

/// The fleet as it is. What is left out is inferred.
#[derive(Debug, Default, Clone)]
#[non_exhaustive]
pub struct Facts {
    /// By the model's name. One that the window has no call to is passed over, with a warning.
    pub models: BTreeMap<String, ModelFacts>,
    /// How many verifications the gateway works on at once, over all its replicas.
    pub gateway_threads: Option<usize>,
}

/// One model's part of [`Facts`].
#[derive(Debug, Default, Clone)]
#[non_exhaustive]
pub struct ModelFacts {
    /// Its pods.
    pub replicas: Option<usize>,
    /// The GPUs that they have together.
    pub gpus: Option<usize>,
    /// The kind of those GPUs.
    pub card: Option<String>,
    /// Its callers give up on a call after this long.
    pub timeout_ns: Option<i64>,
    /// They then try so many more times.
    pub retries: Option<u8>,
}
