//! The verdict and the warnings.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::text::{count, counted, exact_millis, list, millis, percent, shell_word};
use gpublame_telemetry::time::{MINUTE, stretch};

use super::{Breach, Findings, Incident, RootsChosen};
use crate::rollups::DataQuality;
use crate::session::Overview;
use crate::{Confidence, Scope, Session};

/// Below this share of calls with a GPU sample, the answer says so.
const GOOD_COVERAGE: f64 = 0.95;
/// Data that ends this long before the window does is worth a word.
const STALE_NS: i64 = 10 * MINUTE;

impl Scope {
    /// Says that nothing was found, and what the store does hold.
    pub fn nothing_found(&self, what: &str) -> String {
        match self.data_from.zip(self.data_through) {
            Some((from, through)) => format!("There are no {what} in this window. The store holds data from {from:.0} to {through:.0}."),
            None => "The store is empty. Fill it with `gpublame import` or `gpublame serve`, or try `gpublame demo`.".into(),
        }
    }
}

impl super::Objective {
    /// `99% within 8 s: met, with 40% of the error budget left`.
    pub fn sentence(&self, budget_ms: f64) -> String {
        let standing = match (self.met, self.error_budget_left) {
            (None, _) => "not measured".into(),
            (Some(true), Some(left)) => {
                format!("met, with {} of the error budget left", percent(left))
            }
            (Some(false), Some(left)) => {
                format!("missed; {:.1} times the error budget was spent", 1.0 - left)
            }
            (Some(met), None) => if met { "met" } else { "missed" }.into(),
        };
        let failures = if self.failures > 0 { ", failures included" } else { "" };
        format!("{} within {}: {standing}{failures}", percent(self.target), exact_millis(budget_ms))
    }
}

impl Breach {
    /// Says so in the evidence if that speaks of a call that outlasted the verification.
    pub(crate) fn with_full_evidence(mut self) -> Breach {
        let is_said = |ms: f64| ms > self.duration_ms && self.evidence.contains(&millis(ms));
        let times = [self.measurements.wait_ms, self.measurements.took_ms];
        if times.into_iter().flatten().any(is_said) {
            let took = millis(self.duration_ms);
            self.evidence +=
                &format!(" The caller had given up by then: the verification ended after {took}.");
        }
        self
    }
}

/// `named` gets the number of each incident that the verdict names.
pub fn verdict(
    findings: &Findings,
    session: &Session,
    overview: &Overview,
    quality: &DataQuality,
    named: &mut Vec<usize>,
) -> String {
    let (counts, budget) = (&findings.counts, exact_millis(findings.budget_ms));
    let all = counted(counts.verifications, "verification");
    let when = |incident: &Incident| {
        stretch(
            incident.start,
            incident.end,
            &session.query.zone,
            findings.scope.since.zip(findings.scope.until),
        )
    };
    let outage = findings
        .incidents
        .iter()
        .max_by_key(|incident| incident.failures)
        .filter(|incident| 2 * incident.failures > counts.failed);
    named.extend(outage.map(|outage| outage.number));
    let why = outage
        .map(|outage| {
            format!(", mostly {} {}, {}", hedged_while(outage), outage.summary, when(outage))
        })
        .unwrap_or_default();
    let trouble = match (counts.failed, findings.unfinished) {
        (0, 0) => String::new(),
        (failed, 0) => format!(" {} failed{why}.", count(failed)),
        (0, unfinished) => format!(" {} more never finished.", count(unfinished)),
        (failed, unfinished) => format!(
            " {} failed{why}, and {} more never finished.",
            count(failed),
            count(unfinished)
        ),
    };
    if counts.verifications == 0 {
        return no_verifications(findings, session, overview, quality);
    }
    let because = session
        .query
        .model
        .as_ref()
        .map(|model| format!(" because of {model}"))
        .unwrap_or_default();
    if counts.breaches == 0 && findings.objective.met == Some(false) {
        let unfinished = (findings.unfinished > 0)
            .then(|| format!(" {} more never finished.", count(findings.unfinished)));
        let share = percent(counts.failure_rate.unwrap_or(0.0));
        return format!(
            "{} of {all} ({share}) failed{why}. None missed {budget}{because}.{}",
            count(counts.failed),
            unfinished.unwrap_or_default()
        );
    }
    if counts.breaches == 0 {
        let slowest = counts
            .latency
            .p99_ms
            .map(|p99| format!("; 99% took {} or less", millis(p99)))
            .unwrap_or_default();
        return format!("None of {all} missed {budget}{because}{slowest}.{trouble}");
    }
    let missed = format!(
        "{} of {all} ({}) missed {budget}{because}.",
        count(counts.breaches),
        percent(counts.breach_rate.unwrap_or(0.0))
    );

    if findings.incidents.iter().all(findings.is_noise()) {
        return format!("{missed} The objective allows that, and no incident stands out.{trouble}");
    }

    // Where no span names a model, services are what people know; otherwise stages are.
    let culprit = |model: &Option<String>, stage: &String, service: &String| {
        model
            .clone()
            .unwrap_or_else(|| if overview.roots.has_models { stage } else { service }.clone())
    };
    let mut caused: BTreeMap<String, usize> = BTreeMap::new();
    findings.breach_list.iter().for_each(|breach| {
        let Breach { model, stage, service, .. } = &**breach;
        *caused.entry(culprit(model, stage, service)).or_default() += 1
    });
    let worst = caused.into_iter().rev().max_by_key(|(_, breaches)| *breaches);
    let Some((name, breaches)) = worst else { return missed + &trouble };
    let own = findings.incidents.iter().filter(|incident| {
        incident.involves(&name)
            || culprit(&incident.model, &incident.stage, &incident.service) == name
    });
    let Some(largest) = own.rev().max_by_key(|incident| incident.breaches) else {
        return missed + &trouble;
    };
    named.insert(0, largest.number);

    let share = match (breaches == counts.breaches, counts.breaches) {
        (true, 1) => "it".into(),
        (true, _) => "all of them".into(),
        (false, _) => format!("{} of them", percent(breaches as f64 / counts.breaches as f64)),
    };
    let most = match () {
        _ if largest.breaches >= breaches => "",
        _ if 2 * largest.breaches > breaches => "mostly ",
        _ => "most often ",
    };
    let what = match largest.summary.strip_prefix(&format!("{name} ")) {
        Some(rest) => format!("it {rest}"),
        None => largest.summary.clone(),
    };
    let caused =
        if largest.confidence == Confidence::Low { "seems to have caused" } else { "caused" };
    format!(
        "{missed} {name} {caused} {share}, {most}{} {what}, {}.{trouble}",
        hedged_while(largest),
        when(largest)
    )
}

/// A cause that is only a lead is not stated as a fact.
fn hedged_while(incident: &Incident) -> &'static str {
    if incident.confidence == Confidence::Low && incident.reason.is_some() {
        "perhaps while"
    } else {
        "while"
    }
}

fn no_verifications(
    findings: &Findings,
    session: &Session,
    overview: &Overview,
    quality: &DataQuality,
) -> String {
    let (query, summary) = (session.query, &overview.summary);
    let names = |test: &dyn Fn(&gpublame_trace::roots::RootCounts) -> usize| {
        let mut roots: Vec<_> =
            summary.roots.iter().filter(|(_, counts)| test(counts) > 0).collect();
        roots.sort_by_key(|(_, counts)| std::cmp::Reverse(test(counts)));
        list(&roots.iter().take(5).map(|(root, _)| format!("`{}`", root.name)).collect::<Vec<_>>())
    };
    let narrowed = query.model.is_some() || !query.conditions.is_empty();
    match () {
        _ if findings.unfinished > 0 && query.end.is_past_the_root() && summary.roots.values().any(|counts| counts.traces > 0) => {
            format!("No verification finished: {} never reached the span that ends one.", counted(findings.unfinished, "trace"))
        }
        _ if findings.unfinished > 0 && summary.roots.values().all(|counts| counts.rootless == 0) => {
            format!("No verification finished: {} still lacked a part, such as a message that no worker took.", counted(findings.unfinished, "trace"))
        }
        _ if findings.unfinished > 0 => format!(
            "No verification finished: the root of {} never came. If their caller sends no spans, name the top span with --root: {}.",
            counted(findings.unfinished, "trace"),
            names(&|counts| counts.rootless)
        ),
        _ if quality.traces > 0 => {
            format!("None of the {} in this window is a verification. Name its root with --root; there are {}.", counted(quality.traces, "trace"), names(&|counts| counts.traces))
        }
        _ if narrowed && !summary.roots.is_empty() => findings.scope.nothing_found("verifications that match --where and --model"),
        _ if session.cache.snapshot.hours(gpublame_store::Table::Spans).next().is_none() && findings.scope.data_from.is_some() => {
            "The store holds GPU samples and no traces. Import traces, or see the samples with `gpublame gpus`.".into()
        }
        _ => findings.scope.nothing_found("verifications"),
    }
}

pub fn warnings(
    findings: &Findings,
    session: &Session,
    overview: &Overview,
    quality: &DataQuality,
) -> Vec<String> {
    let (query, summary, verifications) =
        (session.query, &overview.summary, findings.counts.verifications);
    let mut all = session.damage();
    all.extend(overview.too_many_models());
    let mut warn = |when: bool, text: String| all.extend(when.then_some(text));

    for key in query
        .conditions
        .iter()
        .map(|condition| &condition.key)
        .chain(&query.by)
        .filter(|key| !summary.kept_keys.contains_key(*key))
    {
        warn(
            !summary.roots.is_empty(),
            match summary.dropped_keys.contains_key(key) {
                true => format!(
                    "`{key}` was dropped on arrival. To keep it, put `keep = [{key:?}]` under [attributes] in the config, and import again."
                ),
                false => format!(
                    "No span has the attribute `{key}`; `gpublame doctor` lists those that are stored."
                ),
            },
        );
    }
    if findings.scope.roots_chosen == RootsChosen::EveryRoot && verifications > 0 {
        warn(true, match overview.roots.has_models {
            true => format!("No root has a model call beneath it, so every root counts. {} came with no trace context; see `gpublame doctor`.", counted(quality.loose_calls, "model call")),
            false => "No span names a model, so every root counts as a verification and no GPU can be blamed; see `gpublame doctor`.".into(),
        });
    }
    let inferred = Vec::from_iter(
        findings.models.iter().filter(|model| model.inferred).map(|model| &model.model),
    );
    warn(
        !inferred.is_empty(),
        format!(
            "No attribute names {}: {} inferred to be a model, from GPU evidence or from its name.",
            list(&inferred),
            if inferred.len() == 1 { "it was" } else { "each was" }
        ),
    );
    let replicas = findings.models.iter().flat_map(|model| &model.replicas);
    let matched = BTreeSet::from_iter(
        replicas.filter(|replica| replica.joined_by == "behaviour").map(|replica| &replica.replica),
    );
    warn(
        !matched.is_empty(),
        format!(
            "No label ties {} to a GPU. Each was joined to the one whose utilisation follows its calls.",
            counted(matched.len(), "replica")
        ),
    );
    warn(
        quality.without_part > 0,
        format!(
            "A sampler left out some traces of {}, which are not counted. Sample by the key or the link, or keep all traces.",
            counted(quality.without_part, "verification")
        ),
    );
    let calls: f64 = findings.models.iter().map(|model| model.calls as f64).sum();
    let coverage =
        findings.models.iter().map(|model| model.gpu_coverage * model.calls as f64).sum::<f64>()
            / calls;
    warn(coverage == 0.0, "There is no GPU evidence: no model call has GPU samples, so causes on a GPU cannot be told. See `gpublame doctor`.".into());
    warn(
        coverage > 0.0 && coverage < GOOD_COVERAGE,
        format!("{} of model calls have no GPU sample within a minute.", percent(1.0 - coverage)),
    );

    if let Some((least, most)) =
        quality.min_weight.zip(quality.max_weight).filter(|_| quality.sampled > 0)
    {
        let stand_for = count(findings.counts.estimated_verifications as u64);
        let weighted = format!(
            "Traces are sampled: these stand for about {stand_for} verifications. Counts are of stored traces, and rates are weighted"
        );
        warn(
            true,
            match least == most {
                true => format!(
                    "{weighted}; a sampler that prefers slow or failed traces would bias them upwards."
                ),
                false => format!(
                    "{weighted}, by {least:.0} to {most:.0}; they are biased if a sampler kept traces without recording its odds."
                ),
            },
        );
    }
    let untraced: Vec<String> =
        quality.mostly_untraced.iter().take(3).map(|gpu| session.inventory.label(gpu)).collect();
    warn(
        !untraced.is_empty(),
        format!("Traces account for little of the work on {}.", list(&untraced)),
    );

    if let (Some((key, _)), true) = (quality.environments.first(), quality.environments.len() > 1) {
        let names: Vec<&String> =
            quality.environments.iter().take(5).map(|(_, name)| name).collect();
        warn(
            query.by.as_deref() != Some(key),
            format!(
                "Verifications of {} are mixed; choose one with --where {}.",
                list(&names),
                shell_word(&format!("{key}={}", names[0]))
            ),
        );
    }
    warn(
        quality.over_budget > findings.counts.breaches,
        format!(
            "{} more missed the budget because of other stages.",
            count(quality.over_budget - findings.counts.breaches)
        ),
    );
    warn(
        quality.invalid_spans > 0,
        format!(
            "Impossible times: {}, of which {} would have been a verification's root and are not counted.",
            counted(quality.invalid_spans, "span"),
            count(quality.invalid_roots)
        ),
    );
    if let Some(through) = findings
        .scope
        .data_through
        .filter(|_| verifications > 0 && query.window != gpublame_telemetry::time::Window::ALL)
    {
        let (now, is_live) = (session.opened.0, query.window.until == i64::MAX);
        let expected = if is_live && through.0 < now - 24 * 60 * MINUTE {
            through.0
        } else {
            query.window.until.min(now)
        };
        warn(
            through.0 < expected - STALE_NS,
            format!("The newest span is from {through:.0}; nothing is known of the time after it."),
        );
    }
    all
}
