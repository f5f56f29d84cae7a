//! Which attributes, span names and services mean a model, a stage, a phase or a GPU.
//!
//! The mapping is applied on reading, so a change to it also holds for spans already stored.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A fact that an attribute can state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Fact {
    Model,
    Version,
    Stage,
    BatchSize,
    GpuUuid,
    GpuIndex,
    Pod,
    Host,
}

impl Fact {
    /// Every fact.
    pub const ALL: [Fact; 8] = [
        Fact::Model,
        Fact::Version,
        Fact::Stage,
        Fact::BatchSize,
        Fact::GpuUuid,
        Fact::GpuIndex,
        Fact::Pod,
        Fact::Host,
    ];

    /// The keys that need no setting, in the order in which they are tried.
    pub fn standard_keys(self) -> &'static [&'static str] {
        match self {
            Fact::Model => {
                &["kyc.model", "gen_ai.request.model", "triton.model_name", "model.name"]
            }
            Fact::Version => {
                &["kyc.model_version", "kyc.model.version", "triton.model_version", "model.version"]
            }
            Fact::Stage => &["kyc.stage"],
            Fact::BatchSize => &["kyc.batch_size", "batch.size"],
            Fact::GpuUuid => &["gpu.uuid"],
            Fact::GpuIndex => &["gpu.index"],
            Fact::Pod => &["k8s.pod.name"],
            // In a pod `host.name` is the pod's own name, so the node's comes first.
            Fact::Host => &["k8s.node.name", "host.name", "hostname"],
        }
    }
}

/// A part of a model call.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Phase {
    Queue,
    Preprocess,
    Inference,
    Postprocess,
}

/// The `[attributes]` table of the config: what is stored, and further keys for each [`Fact`].
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct AttributeSettings {
    /// Further keys to store. A trailing `*` matches any ending.
    pub keep: Vec<String>,
    /// Store every attribute, event and status message, and mask no name.
    pub keep_all: bool,
    pub model: Vec<String>,
    pub version: Vec<String>,
    pub stage: Vec<String>,
    pub batch_size: Vec<String>,
    pub gpu_uuid: Vec<String>,
    pub gpu_index: Vec<String>,
    pub pod: Vec<String>,
    pub host: Vec<String>,
}

impl AttributeSettings {
    /// The user's own keys for a fact.
    pub fn keys_mut(&mut self, fact: Fact) -> &mut Vec<String> {
        match fact {
            Fact::Model => &mut self.model,
            Fact::Version => &mut self.version,
            Fact::Stage => &mut self.stage,
            Fact::BatchSize => &mut self.batch_size,
            Fact::GpuUuid => &mut self.gpu_uuid,
            Fact::GpuIndex => &mut self.gpu_index,
            Fact::Pod => &mut self.pod,
            Fact::Host => &mut self.host,
        }
    }

    /// The keys that state a fact: the user's, then the standard ones.
    pub fn keys(&self, fact: Fact) -> impl Iterator<Item = &str> {
        let own = match fact {
            Fact::Model => &self.model,
            Fact::Version => &self.version,
            Fact::Stage => &self.stage,
            Fact::BatchSize => &self.batch_size,
            Fact::GpuUuid => &self.gpu_uuid,
            Fact::GpuIndex => &self.gpu_index,
            Fact::Pod => &self.pod,
            Fact::Host => &self.host,
        };
        own.iter().map(String::as_str).chain(fact.standard_keys().iter().copied())
    }
}

/// What the config says of every span with some name, or of some service.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Meaning {
    pub model: Option<String>,
    pub stage: Option<String>,
    pub phase: Option<Phase>,
    /// A GPU's name, for calls that no attribute ties to one.
    pub gpu: Option<String>,
}

/// The whole mapping.
#[derive(Debug, Default, Clone, Serialize)]
pub struct Mapping {
    /// By attribute key.
    pub attributes: AttributeSettings,
    /// By span name.
    pub spans: BTreeMap<String, Meaning>,
    /// By service name.
    pub services: BTreeMap<String, Meaning>,
}

impl Mapping {
    /// The first value that states `fact`. An empty value states nothing.
    pub fn find<'a>(
        &self,
        fact: Fact,
        attributes: &'a BTreeMap<String, String>,
    ) -> Option<&'a str> {
        let mut values = self.attributes.keys(fact).filter_map(|key| attributes.get(key));
        values.find(|value| !value.is_empty()).map(String::as_str)
    }

    /// The phase that a span of this name is.
    pub fn phase(&self, span_name: &str) -> Option<Phase> {
        let standard = || match span_name.to_ascii_lowercase().as_str() {
            "queue" => Some(Phase::Queue),
            "preprocess" => Some(Phase::Preprocess),
            "inference" => Some(Phase::Inference),
            "postprocess" => Some(Phase::Postprocess),
            _ => None,
        };
        self.spans.get(span_name).and_then(|meaning| meaning.phase).or_else(standard)
    }
}

/// NVML writes `GPU-` before a UUID and PyTorch does not. This gives NVML's spelling.
pub fn canonical_uuid(text: &str) -> String {
    let text = text.trim();
    let bare =
        text.get(..4).filter(|head| head.eq_ignore_ascii_case("GPU-")).map_or(text, |_| &text[4..]);
    let is_uuid = bare.len() == 36 && bare.bytes().all(|b| b.is_ascii_hexdigit() || b == b'-');
    if is_uuid { format!("GPU-{}", bare.to_ascii_lowercase()) } else { text.to_owned() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_key_comes_before_the_standard_ones() {
        let mut mapping = Mapping::default();
        let attributes = [("model.name", "b"), ("kyc.model", ""), ("net", "a")];
        let attributes = attributes.map(|(k, v)| (k.to_owned(), v.to_owned())).into();
        assert_eq!(mapping.find(Fact::Model, &attributes), Some("b"));
        mapping.attributes.model.push("net".into());
        assert_eq!(mapping.find(Fact::Model, &attributes), Some("a"));
    }

    #[test]
    fn pytorchs_uuid_is_nvmls() {
        let uuid = "0A1B2C3D-0000-1111-2222-333344445555";
        assert_eq!(canonical_uuid(uuid), format!("GPU-{}", uuid.to_lowercase()));
        assert_eq!(canonical_uuid("MIG-x"), "MIG-x");
    }
}
