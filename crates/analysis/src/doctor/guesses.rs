//! Guesses the config that maps a newcomer's spans, from the names of their keys and spans.
//! Each guess is tried before it is suggested.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::conventions::{Attribute, Mapping, Phase};
use gpublame_telemetry::key;
use gpublame_telemetry::text::{has_any, words};
use gpublame_trace::names;

use super::{Checkup, Notes};
use gpublame_trace::Name;

/// A service whose requests take less than this of its own runs no model worth planning for.
const LEAST_WORK_MS: f64 = 30.0;
/// The most keys and the most phases that are tried, since each takes a pass through an hour.
const MAX_GUESSES: usize = 6;

/// A setting that might help.
#[derive(Debug, Clone)]
pub enum Guess {
    Key(String),
    /// An attribute that states a fact, with the name of its setting.
    Attribute(Attribute, &'static str, String),
    /// A service that runs a model, and whether its name says so.
    Service(Name, bool),
    /// A span that is a model call within the root's own process.
    Span(Name),
    Phase(Name, Phase),
}

/// The setting under `[attributes]` that a key seems to belong to.
fn setting_for(key: &str) -> Option<&'static str> {
    let words = words(key);
    let has = |any: &str| has_any(&words, any);
    // The make of an applicant's phone is not a model, and their device's id is not a GPU's. Celery's
    // `hostname` is that of the process which sent the task.
    if has(
        "user applicant customer client browser phone http url net server peer db messaging os celery",
    ) {
        return None;
    }
    let on_gpu = has("gpu cuda accelerator nvidia nvml");
    let last = &words[words.len().saturating_sub(1)..];
    let is_name =
        has_any(last, "model name id engine network stage step pod host hostname node machine");
    Some(match () {
        _ if on_gpu && has("uuid") => "gpu_uuid",
        _ if on_gpu && has("index idx ordinal number device slot") => "gpu_index",
        _ if on_gpu && (has("id") || has_any(last, "gpu")) => "gpu_uuid",
        _ if on_gpu || has("device") => return None,
        _ if has("model") && has("version revision rev") => "version",
        _ if has("batch") && has("size") => "batch_size",
        _ if is_name && has("model engine") && !has("multiplexed") => "model",
        _ if is_name && has("stage step") => "stage",
        _ if is_name && has("pod") => "pod",
        _ if is_name && has("hostname node machine") || key == "host" => "host",
        _ => return None,
    })
}

fn phase_for(name: &str) -> Option<Phase> {
    let kinds = [
        (Phase::Queue, "queue queued queueing wait waiting pending acquire"),
        (Phase::Inference, "inference infer forward compute execute predict gpu cuda"),
    ];
    let words = words(name);
    let is_host_work = has_any(
        &words,
        "preprocess preprocessing pre prep decode resize postprocess postprocessing",
    );
    kinds.into_iter().find(|(_, any)| has_any(&words, any) && !is_host_work).map(|(phase, _)| phase)
}

/// The attributes that might be a key, the likeliest first.
pub(super) fn keys(checkup: &Checkup) -> Vec<Guess> {
    let all = checkup.dropped_keys.iter().chain(&checkup.stored_keys);
    // A key stands on nearly every request. These ids are of one request, or of what many runs share.
    let may_be_one = |(name, spans): &(&String, &usize)| {
        let is_too_narrow_or_wide = has_any(
            &words(name),
            "request message trace span thread process instance replica client tenant messaging",
        );
        key::is_an_id(name) && !is_too_narrow_or_wide && 2 * **spans >= checkup.counts.verifications
    };
    let names = BTreeSet::from_iter(
        all.filter(may_be_one).map(|(name, _)| (!key::is_candidate(name), name)),
    );
    let names = names.into_iter().take(MAX_GUESSES).filter(|_| checkup.scope.roots.len() > 1);
    names.map(|(_, name)| Guess::Key(name.clone())).collect()
}

/// The attributes that seem to state a fact which is lacking.
pub(super) fn attributes(checkup: &Checkup, notes: &Notes, mapping: &Mapping) -> Vec<Guess> {
    let lacks = |share: Option<f64>| share.is_none_or(|share| share < 0.9);
    let (shares, lacks_gpus) = (&checkup.shares, lacks(checkup.shares.gpu));
    let wanted = [
        (Attribute::Model, "model", lacks(shares.model) || notes.inferred_models > 0),
        (Attribute::Version, "version", true),
        (Attribute::Stage, "stage", lacks(shares.stage)),
        (Attribute::BatchSize, "batch_size", true),
        (Attribute::GpuUuid, "gpu_uuid", lacks_gpus),
        (Attribute::GpuIndex, "gpu_index", lacks_gpus),
        (Attribute::Pod, "pod", lacks_gpus),
        (Attribute::Host, "host", lacks_gpus),
    ];
    let is_known = |key: &str| {
        let of_frameworks = gpublame_telemetry::frameworks::ALL
            .iter()
            .flat_map(|framework| framework.model.iter().copied());
        Attribute::ALL
            .iter()
            .flat_map(|&fact| mapping.attributes.keys(fact))
            .chain(of_frameworks)
            .any(|known| known == key)
    };
    let keys = BTreeSet::from_iter(
        checkup.dropped_keys.keys().chain(checkup.stored_keys.keys()).filter(|key| !is_known(key)),
    );
    let guess = |key: &String| {
        let &(fact, setting, _) = wanted
            .iter()
            .find(|(_, setting, is_wanted)| *is_wanted && setting_for(key) == Some(setting))?;
        Some(Guess::Attribute(fact, setting, key.clone()))
    };
    keys.into_iter().filter_map(guess).take(2 * MAX_GUESSES).collect()
}

/// The services that do real work of their own and are known as no model; failing any, the root's own spans.
pub(super) fn models(checkup: &Checkup, notes: &Notes) -> Vec<Guess> {
    let mut services = BTreeMap::new();
    for (operation, spans) in notes
        .unnamed
        .iter()
        .filter(|(operation, spans)| spans.is_entry && !names::does_no_work(&operation.name))
    {
        let works =
            spans.own_ms >= LEAST_WORK_MS * spans.spans as f64 && 2.0 * spans.own_ms >= spans.ms;
        if works
            && !notes.services.contains_key(&operation.service)
            && !notes.by_root.keys().any(|root| root.service == operation.service)
        {
            *services.entry(&operation.service).or_insert(false) |=
                names::suggests_a_model(&spans.stage);
        }
    }
    let is_local = |(operation, spans): &(&gpublame_trace::Operation, &super::Unnamed)| {
        services.is_empty()
            && checkup.counts.calls == 0
            && operation.name == spans.stage
            && names::suggests_a_model(&operation.name)
    };
    let local = BTreeSet::from_iter(
        notes.unnamed.iter().filter(is_local).map(|(operation, _)| &operation.name),
    );
    let services =
        services.iter().map(|(&service, &is_named)| Guess::Service(service.clone(), is_named));
    services.chain(local.into_iter().cloned().map(Guess::Span)).collect()
}

/// The spans within calls that seem to be their waits or their GPU work.
pub(super) fn phases(notes: &Notes, mapping: &Mapping) -> Vec<Guess> {
    let unmapped = notes
        .inner_names
        .iter()
        .filter(|name| mapping.phase(name).is_none() && !mapping.spans.contains_key(&***name));
    unmapped
        .filter_map(|name| Some(Guess::Phase(name.clone(), phase_for(name)?)))
        .take(MAX_GUESSES)
        .collect()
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
