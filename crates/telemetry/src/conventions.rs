//! Which attributes, span names and services mean a model, a stage, a phase or a GPU.
//!
//! The mapping is applied on reading, so a change to it also holds for spans already stored.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The model's key in the GenAI conventions. On a client's span, it may name a provider's model.
pub const GENERATIVE_MODEL: &str = "gen_ai.request.model";

/// A semantic attribute: something about a span that any of several attribute keys can state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Attribute {
    Model,
    Version,
    Stage,
    BatchSize,
    GpuUuid,
    GpuIndex,
    Pod,
    Host,
}

impl Attribute {
    /// Every semantic attribute.
    pub const ALL: [Attribute; 8] = [
        Attribute::Model,
        Attribute::Version,
        Attribute::Stage,
        Attribute::BatchSize,
        Attribute::GpuUuid,
        Attribute::GpuIndex,
        Attribute::Pod,
        Attribute::Host,
    ];

    /// The keys that need no setting, in the order in which they are tried.
    pub fn standard_keys(self) -> &'static [&'static str] {
        match self {
            Attribute::Model => &["kyc.model", GENERATIVE_MODEL, "triton.model_name", "model.name"],
            Attribute::Version => {
                &["kyc.model_version", "kyc.model.version", "triton.model_version", "model.version"]
            }
            Attribute::Stage => &["kyc.stage"],
            Attribute::BatchSize => &["kyc.batch_size", "batch.size"],
            Attribute::GpuUuid => &["gpu.uuid"],
            Attribute::GpuIndex => &["gpu.index"],
            Attribute::Pod => &["k8s.pod.name"],
            // In a pod `host.name` is the pod's own name, so the node's comes first.
            Attribute::Host => &["k8s.node.name", "host.name", "hostname"],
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

/// The `[attributes]` table of the config: what is stored, and further keys for each [`Attribute`].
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
    /// The keys that the config adds for a semantic attribute.
    pub fn keys_mut(&mut self, attribute: Attribute) -> &mut Vec<String> {
        match attribute {
            Attribute::Model => &mut self.model,
            Attribute::Version => &mut self.version,
            Attribute::Stage => &mut self.stage,
            Attribute::BatchSize => &mut self.batch_size,
            Attribute::GpuUuid => &mut self.gpu_uuid,
            Attribute::GpuIndex => &mut self.gpu_index,
            Attribute::Pod => &mut self.pod,
            Attribute::Host => &mut self.host,
        }
    }

    /// All keys of a semantic attribute: first the config's, then the standard ones.
    pub fn keys(&self, attribute: Attribute) -> impl Iterator<Item = &str> {
        let own = match attribute {
            Attribute::Model => &self.model,
            Attribute::Version => &self.version,
            Attribute::Stage => &self.stage,
            Attribute::BatchSize => &self.batch_size,
            Attribute::GpuUuid => &self.gpu_uuid,
            Attribute::GpuIndex => &self.gpu_index,
            Attribute::Pod => &self.pod,
            Attribute::Host => &self.host,
        };
        own.iter().map(String::as_str).chain(attribute.standard_keys().iter().copied())
    }
}

/// A rule of the config that gives a model, stage, phase or GPU to the spans of one name or service.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct MappingRule {
    pub model: Option<String>,
    pub stage: Option<String>,
    pub phase: Option<Phase>,
    /// A GPU's name, for calls that no attribute ties to one.
    pub gpu: Option<String>,
}

/// Everything in the config that says how spans are interpreted.
#[derive(Debug, Default, Clone, Serialize)]
pub struct Mapping {
    /// The rules by attribute key.
    pub attributes: AttributeSettings,
    /// The rules by span name.
    pub spans: BTreeMap<String, MappingRule>,
    /// The rules by service name.
    pub services: BTreeMap<String, MappingRule>,
}

impl Mapping {
    /// The value of the first key of `attribute` that is present and not empty.
    pub fn find<'a>(
        &self,
        attribute: Attribute,
        attributes: &'a BTreeMap<String, String>,
    ) -> Option<&'a str> {
        let mut values = self.attributes.keys(attribute).filter_map(|key| attributes.get(key));
        values.find(|value| !value.is_empty()).map(String::as_str)
    }

    /// The phase of a model call that a span with this name stands for.
    pub fn phase(&self, span_name: &str) -> Option<Phase> {
        let standard = || match span_name.to_ascii_lowercase().as_str() {
            "queue" | "in queue" | "queued" => Some(Phase::Queue),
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
        assert_eq!(mapping.find(Attribute::Model, &attributes), Some("b"));
        mapping.attributes.model.push("net".into());
        assert_eq!(mapping.find(Attribute::Model, &attributes), Some("a"));
    }

    #[test]
    fn pytorchs_uuid_is_nvmls() {
        let uuid = "0A1B2C3D-0000-1111-2222-333344445555";
        assert_eq!(canonical_uuid(uuid), format!("GPU-{}", uuid.to_lowercase()));
        assert_eq!(canonical_uuid("MIG-x"), "MIG-x");
    }
}
