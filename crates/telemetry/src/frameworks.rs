//! What model servers and task queues put in their spans. To support another, add an entry to [`ALL`].

use std::collections::BTreeMap;

use crate::{Attributes, PhaseEvent, PhaseOffsets};

/// How a framework's span for one request is recognised.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Sign {
    /// The span's name begins with this.
    Name(&'static str),
    /// The span has this attribute.
    Attribute(&'static str),
    /// It is a server span that has a caller, and its resource passes this test.
    Resource(fn(&BTreeMap<String, String>) -> bool),
}

/// One framework's conventions.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Framework {
    /// What people call it.
    pub name: &'static str,
    /// How its span for one request is recognised.
    pub sign: Sign,
    /// Whether that span is a model call. If no attribute names the model, its service does.
    pub serves_models: bool,
    /// The attributes that name the model: on the span, on its resource, or on a span above it.
    pub model: &'static [&'static str],
    /// The span's attribute that tells replicas apart. The span above it is then a router's, which
    /// may end as soon as it has handed the request over.
    pub replica: Option<&'static str>,
    /// The attribute that names a task, on the spans that send it and run it.
    pub task: Option<&'static str>,
    /// The attributes that state the time in its queue and then on the GPU, in seconds.
    pub seconds: Option<[&'static str; 2]>,
    /// An attribute, and the value with which it marks a try that failed and left no span status.
    pub failed: Option<[&'static str; 2]>,
    /// It exports a request even if its caller's trace was not sampled.
    pub ignores_sampling: bool,
}

const PLAIN: Framework = Framework {
    name: "",
    sign: Sign::Name(""),
    serves_models: true,
    model: &[],
    replica: None,
    task: None,
    seconds: None,
    failed: None,
    ignores_sampling: false,
};

/// The known frameworks. MLServer and KServe need no entry: see [`model_in_path`].
pub const ALL: &[Framework] = &[
    Framework {
        name: "Triton",
        sign: Sign::Attribute("triton.model_name"),
        model: &["triton.model_name"],
        ignores_sampling: true,
        ..PLAIN
    },
    Framework {
        name: "vLLM",
        sign: Sign::Name("llm_request"),
        model: &["gen_ai.response.model", "llmisvc.name"],
        seconds: Some(["gen_ai.latency.time_in_queue", "gen_ai.latency.time_in_model_inference"]),
        ..PLAIN
    },
    Framework {
        name: "Ray Serve",
        sign: Sign::Name("replica_handle_request"),
        model: &["deployment"],
        replica: Some("replica_id"),
        ..PLAIN
    },
    Framework {
        name: "Dynamo",
        sign: Sign::Name("handle_payload"),
        model: &["model"],
        replica: Some("instance_id"),
        ..PLAIN
    },
    Framework { name: "BentoML", sign: Sign::Resource(is_a_bento), ..PLAIN },
    Framework {
        name: "Celery",
        sign: Sign::Attribute("celery.task_name"),
        serves_models: false,
        task: Some("celery.task_name"),
        failed: Some(["celery.state", "RETRY"]),
        ..PLAIN
    },
];

/// The user agents of health checkers. Of all user agents, only these names are stored.
pub const PROBERS: [&str; 7] = [
    "kube-probe",
    "ELB-HealthChecker",
    "GoogleHC",
    "Prometheus",
    "Blackbox Exporter",
    "Consul Health Check",
    "Envoy/HC",
];

/// The attributes with which a client names the provider of a generative model.
pub const PROVIDER_KEYS: [&str; 2] = ["gen_ai.provider.name", "gen_ai.system"];

/// BentoML leaves no name of its own. It states the bento and its version, and its worker's index as the instance id.
fn is_a_bento(resource: &BTreeMap<String, String>) -> bool {
    let get = |key| resource.get(key).map(String::as_str);
    get("service.instance.id").is_some_and(|id| id.parse::<u8>().is_ok())
        && get("service.namespace").and(get("service.version")).is_some()
        && get("telemetry.sdk.language").is_none_or(|language| language == "python")
}

/// The attributes that the frameworks need stored.
pub(crate) fn keys() -> impl Iterator<Item = &'static str> {
    ALL.iter()
        .flat_map(|framework| {
            let sign = match framework.sign {
                Sign::Attribute(key) => Some(key),
                Sign::Name(_) | Sign::Resource(_) => None,
            };
            framework
                .model
                .iter()
                .copied()
                .chain(framework.replica)
                .chain(framework.task)
                .chain(sign)
        })
        .chain(PROVIDER_KEYS)
}

fn value<'a>(attributes: &'a Attributes, key: &str) -> Option<&'a str> {
    attributes.iter().find(|(name, _)| name == key).map(|(_, value)| value.as_str())
}

/// Whether a span's attributes say that it failed.
pub(crate) fn has_failed(attributes: &Attributes) -> bool {
    let mut signs = ALL.iter().filter_map(|framework| framework.failed);
    signs.any(|[key, failed]| value(attributes, key) == Some(failed))
}

/// Turns a span's stated durations into phase offsets. As attributes they would make each span's set unique.
pub(crate) fn stated_marks(attributes: &Attributes) -> Option<PhaseOffsets> {
    let ns = |key| {
        let seconds = value(attributes, key)?
            .parse::<f64>()
            .ok()
            .filter(|seconds| (0.0..1e6).contains(seconds))?;
        Some((seconds * 1e9) as i64)
    };
    ALL.iter().filter_map(|framework| framework.seconds).find_map(|[waiting, working]| {
        let (mut marks, wait_ns) = (PhaseOffsets::default(), ns(waiting)?);
        marks[PhaseEvent::QueueStart as usize] = Some(0);
        marks[PhaseEvent::ComputeStart as usize] = Some(wait_ns);
        marks[PhaseEvent::ComputeEnd as usize] = ns(working).map(|work_ns| wait_ns + work_ns);
        Some(marks)
    })
}

/// The model in a path of the Open Inference Protocol (`/v2/models/NAME/infer`), of KServe's first
/// protocol (`/v1/models/NAME:predict`) or of TorchServe (`/predictions/NAME`).
pub fn model_in_path(path: &str) -> Option<&str> {
    let path = path.split('?').next()?;
    let rest = match path.strip_prefix("/predictions/") {
        Some(rest) => rest,
        None => {
            let is_call =
                ["/infer", ":predict", "/generate"].iter().any(|verb| path.ends_with(verb));
            path.split_once("/models/").filter(|_| is_call)?.1
        }
    };
    rest.split(['/', ':']).next().filter(|name| !name.is_empty() && !name.starts_with('{'))
}
