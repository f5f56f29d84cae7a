//! What the name of a span, a task or a service suggests. Every list of such words is here.

use gpublame_telemetry::text::{has_any, words};

const METHODS: [&str; 8] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "HTTP"];
/// The ASGI instrumentation adds a span with one of these endings for each message of a request.
const ASGI_ENDINGS: [&str; 4] = [" http send", ASGI_BODY, " websocket send", " websocket receive"];
const ASGI_BODY: &str = " http receive";
/// Envoy, and the meshes that are built on it, name a span after the direction of its traffic.
const DIRECTIONS: [&str; 2] = ["ingress", "egress"];
/// The methods with which the Open Inference Protocol and gRPC ask whether a server is up.
const PROBE_METHODS: [&str; 6] =
    ["ServerLive", "ServerReady", "ModelReady", "Metadata", "Health/Check", "Health/Watch"];

/// Words for a request to any model.
const INFERENCE: &str =
    "predict prediction predictions predictor infer inference invocations completions";
/// Words for the work of particular kinds of model.
const MODEL_WORK: &str = "ocr mrz liveness antispoof spoof spoofing deepfake face faces facematch facial selfie \
    embed embedder embedding embeddings classify classifier detect detector recognize recognise \
    recognition recognizer rerank reranker transcribe asr llm vlm vision";
/// Words that only the name of a model-serving service has.
const MODEL_SERVICE: &str =
    "model gpu cuda ml triton vllm mlserver torchserve kserve bento bentoml onnx tensorrt";
/// A service with one of these words keeps or passes on a model's data, and runs none.
const NOT_A_MODEL_SERVICE: &str = "db database cache store storage index search registry gateway proxy \
    router orchestrator frontend vendor mock";
/// Words for what a model's worker does beside running its model.
const CHORES: &str = "finalize finalise notify save store persist upload download webhook callback chord \
    report feedback config docs openapi load unload reload";
/// Work that nobody waits for, wherever it stands in a pipeline.
const ASIDES: &str = "audit analytics telemetry metrics archive cleanup billing shadow warehouse";

/// What a name suggests. Which parts count depends on whether it is a span's, a task's or a service's.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Hints {
    pub is_bookkeeping: bool,
    pub receives_a_body: bool,
    /// It is one that a proxy gives to all its routes: a bare method, a direction, a location or a wildcard.
    pub names_no_route: bool,
    pub is_probe: bool,
    /// It is an HTTP method, perhaps with a route, and so says nothing of who is called.
    pub is_http: bool,
    pub only_reads: bool,
    pub is_poll: bool,
    pub is_inference: bool,
    pub is_model_work: bool,
    pub is_model_service: bool,
    pub is_no_model_service: bool,
    pub is_chore: bool,
    pub is_aside: bool,
}

impl Hints {
    pub fn of(name: &str) -> Hints {
        let words = words(name);
        let has = |list| has_any(&words, list);
        let method = name.trim_start_matches("HTTP ").split(' ').next().unwrap_or_default();
        let only_reads = ["GET", "HEAD"].contains(&method);
        let (is_inference, is_model_work) = (has(INFERENCE), has(MODEL_WORK));
        let last_segment = name.rsplit('/').next().unwrap_or_default();
        let is_probe = has("healthz healthcheck readyz livez")
            || PROBE_METHODS.iter().any(|ending| name.ends_with(ending))
            || (only_reads
                && has("health ready readiness live liveness alive up startup ping metrics"))
            || (words.len() <= 2 && method != "POST" && has("health ping heartbeat"));
        Hints {
            is_bookkeeping: ASGI_ENDINGS.iter().any(|ending| name.ends_with(ending)),
            receives_a_body: name.ends_with(ASGI_BODY),
            names_no_route: METHODS.contains(&name.trim_start_matches("HTTP "))
                || DIRECTIONS.contains(&method)
                || name.ends_with(['/', '*']) && !METHODS.contains(&method),
            is_probe,
            is_http: METHODS.contains(&method),
            only_reads,
            is_poll: only_reads
                && (has("status result results poll progress state")
                    || last_segment.starts_with(['{', '<', ':'])),
            is_inference,
            is_model_work,
            is_model_service: is_inference || is_model_work || has(MODEL_SERVICE),
            is_no_model_service: has(NOT_A_MODEL_SERVICE),
            is_chore: !is_inference && (has(CHORES) || has(ASIDES)),
            is_aside: has(ASIDES),
        }
    }
}

/// Whether a route or a method is named like a request to a model.
pub fn is_inference(name: &str) -> bool {
    has_any(&words(name), INFERENCE)
}

/// Whether a span or a service is named like a model, or like a request to one.
pub fn suggests_a_model(name: &str) -> bool {
    let hints = Hints::of(name);
    hints.is_model_service && !(hints.is_no_model_service || hints.is_chore || hints.is_probe)
}

/// Whether a span is a health check or only reads, and so is no model's work.
pub fn does_no_work(name: &str) -> bool {
    let hints = Hints::of(name);
    hints.is_probe || hints.only_reads
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn liveness_is_a_probe_when_it_is_read_and_a_model_when_it_is_posted_to() {
        let probes = [
            "GET /liveness",
            "HTTP GET /-/ready",
            "/healthz",
            "/grpc.health.v1.Health/Check",
            "health_check",
        ];
        assert!(probes.iter().all(|name| Hints::of(name).is_probe));
        let others = ["POST /liveness", "run/tasks.live_check", "POST /health/declarations", "GET"];
        assert!(!others.iter().any(|name| Hints::of(name).is_probe));
    }

    #[test]
    fn a_shops_services_suggest_no_model_and_nor_does_a_models_store() {
        assert!(
            ["ocr-worker", "POST /v1/predict", "FaceMatch", "gpu-pool"]
                .into_iter()
                .all(suggests_a_model)
        );
        assert!(
            !["recommendationservice", "face-db", "interface", "save_ocr_text"]
                .into_iter()
                .any(suggests_a_model)
        );
    }
}
