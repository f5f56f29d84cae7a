//! Guesses the config that maps a newcomer's spans, from the names of their keys and spans.

use std::collections::BTreeSet;

use gpublame_telemetry::conventions::Mapping;

use super::{Checkup, Notes};

/// The words of a name: `gpuDevice.id` has gpu, device and id.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut after_lower = false;
    for c in name.chars() {
        if after_lower && c.is_uppercase() {
            spaced.push(' ');
        }
        after_lower = c.is_lowercase();
        spaced.extend(c.to_lowercase());
    }
    spaced
        .split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(String::from)
        .collect()
}

fn has_any(words: &[String], any: &[&str]) -> bool {
    words.iter().any(|word| any.contains(&word.as_str()))
}

/// The setting under `[attributes]` that a key seems to belong to.
fn setting_for(key: &str) -> Option<&'static str> {
    let words = words(key);
    let has = |any: &[&str]| has_any(&words, any);
    // The make of an applicant's phone is not a model, and their device's id is not a GPU's.
    if has(&[
        "user",
        "applicant",
        "customer",
        "client",
        "browser",
        "phone",
        "http",
        "url",
        "net",
        "server",
        "peer",
        "db",
        "messaging",
        "os",
    ]) {
        return None;
    }
    let on_gpu = has(&["gpu", "cuda", "accelerator", "nvidia", "nvml"]);
    let is_name = words.last().is_some_and(|last| {
        [
            "model", "name", "id", "engine", "network", "stage", "step", "pod", "host", "hostname",
            "node", "machine",
        ]
        .contains(&last.as_str())
    });
    Some(match () {
        _ if on_gpu && has(&["uuid"]) => "gpu_uuid",
        _ if on_gpu && has(&["index", "idx", "ordinal", "number", "device", "slot"]) => "gpu_index",
        _ if on_gpu && (has(&["id"]) || has_any(&words[words.len() - 1..], &["gpu"])) => "gpu_uuid",
        _ if on_gpu || has(&["device"]) => return None,
        _ if has(&["model"]) && has(&["version", "revision", "rev"]) => "version",
        _ if has(&["batch"]) && has(&["size"]) => "batch_size",
        _ if is_name && has(&["model", "engine"]) => "model",
        _ if is_name && has(&["stage", "step"]) => "stage",
        _ if is_name && has(&["pod"]) => "pod",
        _ if is_name && has(&["hostname", "node", "machine"]) || key == "host" => "host",
        _ => return None,
    })
}

fn phase_for(name: &str) -> Option<&'static str> {
    let words = words(name);
    let kinds: [(&str, &[&str]); 4] = [
        ("queue", &["queue", "queued", "queueing", "wait", "waiting", "pending", "acquire"]),
        ("preprocess", &["preprocess", "preprocessing", "pre", "prep", "decode", "resize"]),
        ("postprocess", &["postprocess", "postprocessing"]),
        (
            "inference",
            &["inference", "infer", "forward", "compute", "execute", "predict", "gpu", "cuda"],
        ),
    ];
    kinds.into_iter().find(|(_, any)| has_any(&words, any)).map(|(phase, _)| phase)
}

/// A TOML string. JSON's escapes are a subset of TOML's, but for the delete character.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}

pub(super) fn config(checkup: &Checkup, notes: &Notes, mapping: &Mapping) -> Option<String> {
    let lacks = |share: Option<f64>| share.is_none_or(|share| share < 0.9);
    let (shares, no_models) = (&checkup.shares, checkup.counts.calls == 0);
    let mut sections = Vec::new();

    let known = |key: &String| {
        gpublame_telemetry::conventions::Fact::ALL
            .iter()
            .any(|&fact| mapping.attributes.keys(fact).any(|k| k == key))
    };
    let wanted = [
        ("model", lacks(shares.model)),
        ("version", true),
        ("stage", lacks(shares.stage)),
        ("batch_size", true),
        ("gpu_uuid", lacks(shares.gpu)),
        ("gpu_index", lacks(shares.gpu)),
        ("pod", lacks(shares.gpu)),
        ("host", lacks(shares.gpu)),
    ];
    let mut lines = Vec::new();
    for (setting, _) in wanted.into_iter().filter(|(_, wanted)| *wanted) {
        let keys = checkup
            .dropped_keys
            .keys()
            .chain(checkup.stored_keys.keys())
            .filter(|key| !known(key) && setting_for(key) == Some(setting));
        let keys: BTreeSet<String> = keys.map(|key| quoted(key)).collect();
        lines.extend(
            (!keys.is_empty())
                .then(|| format!("{setting} = [{}]", Vec::from_iter(keys).join(", "))),
        );
    }
    let has_model_key = lines.iter().any(|line| line.starts_with("model"));
    if !lines.is_empty() {
        sections.push(format!("# Values that were dropped are not in the store: import again, or restart `serve`.\n[attributes]\n{}", lines.join("\n")));
    }

    // With no key for it, a model is known by the span that enters a worker, or by its name.
    let seems_a_model = |name: &str| {
        has_any(
            &words(name),
            &[
                "ocr",
                "liveness",
                "face",
                "infer",
                "inference",
                "predict",
                "embed",
                "detect",
                "classify",
                "model",
            ],
        )
    };
    let is_call = |(operation, unnamed): &(&crate::reduce::Operation, &super::Unnamed)| {
        unnamed.is_entry
            && (unnamed.holds_gpu
                || seems_a_model(&operation.service)
                || seems_a_model(&operation.name)
                || seems_a_model(&unnamed.stage))
    };
    let workers: BTreeSet<&str> =
        notes.unnamed.iter().filter(is_call).map(|(operation, _)| &*operation.service).collect();
    let local = notes.unnamed.iter().filter(|(operation, unnamed)| {
        workers.is_empty() && operation.name == unnamed.stage && seems_a_model(&operation.name)
    });
    if no_models && !has_model_key {
        sections.extend(
            workers.iter().map(|service| format!("[services.{0}]\nmodel = {0}", quoted(service))),
        );
        sections.extend(
            local
                .map(|(operation, _)| format!("[spans.{0}]\nmodel = {0}", quoted(&operation.name)))
                .collect::<BTreeSet<_>>(),
        );
    }
    let in_workers = notes.unnamed.iter().filter(|(operation, unnamed)| {
        no_models && !unnamed.is_entry && workers.contains(&*operation.service)
    });
    let inner: BTreeSet<&str> = notes
        .inner_names
        .iter()
        .chain(in_workers.map(|(operation, _)| &operation.name))
        .map(|name| &**name)
        .collect();
    if lacks(shares.wait) || lacks(shares.phases) {
        let unmapped = inner
            .into_iter()
            .filter(|name| mapping.phase(name).is_none() && !mapping.spans.contains_key(*name));
        sections.extend(unmapped.filter_map(|name| {
            Some(format!("[spans.{}]\nphase = \"{}\"", quoted(name), phase_for(name)?))
        }));
    }
    (!sections.is_empty()).then(|| sections.join("\n\n") + "\n")
}

#[cfg(test)]
mod tests {
    use super::setting_for;

    #[test]
    fn keys_are_guessed_from_their_words_and_personal_ones_are_not() {
        let guessed = [
            "ml.modelName",
            "acme.model_version",
            "cuda.device",
            "worker.gpu",
            "pipeline.step",
            "pod_name",
        ]
        .map(setting_for);
        assert_eq!(
            guessed,
            ["model", "version", "gpu_index", "gpu_uuid", "stage", "pod"].map(Some)
        );
        assert_eq!(
            ["device.model.name", "applicant.phone.model", "model.score", "http.host"]
                .map(setting_for),
            [None; 4]
        );
    }
}
