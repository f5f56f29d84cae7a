//! What could make the counts wrong. Each doubt says how far, so that a gate knows when it cannot tell.

use gpublame_store::Table;
use gpublame_telemetry::key;
use gpublame_telemetry::stats::fraction;
use gpublame_telemetry::text::{counted, exact_millis, list, percent};
use gpublame_telemetry::time::Window;
use gpublame_trace::flaws::{Flaw, Flaws};
use serde::{Deserialize, Serialize};

use super::Findings;
use crate::rollups::DataQuality;
use crate::{Result, Session};

/// Requests of two kinds may be steps of one verification if the rarer is at least this frequent.
const LIKE_STEPS: f64 = 0.5;
/// The most attributes that are tried as a key, since each takes a pass through an hour's hashes.
const MAX_KEYS: usize = 3;
/// A key joins nothing if at least this share of its sessions have one request.
const NEARLY_ALL: f64 = 0.95;
/// Some verifications are always under way when the data ends. From this share on they are worth a doubt.
const MANY_UNFINISHED: f64 = 0.01;

/// Something that could make the counts wrong.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Doubt {
    /// What was seen, and what it does to the counts.
    pub text: String,
    /// How to be rid of it.
    pub remedy: String,
}

/// How far the true rates of breaches and failures may lie from those that were measured.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub struct Leeway {
    /// Good verifications may have been left out, so the true rates may be any amount lower.
    may_be_inflated: bool,
    /// The share of all verifications that were not counted, and may have been good or bad.
    uncounted: f64,
    /// The share that were counted, and may have been worse than they seem.
    understated: f64,
}

impl Leeway {
    /// The least and the most that a measured rate may really be.
    pub fn around(&self, rate: f64) -> (f64, f64) {
        let of_all = rate * (1.0 - self.uncounted);
        let least = if self.may_be_inflated { 0.0 } else { of_all };
        (least, (of_all + self.uncounted + self.understated).min(1.0))
    }
}

/// The doubts so far, with what they are drawn from.
struct Inquiry<'a> {
    findings: &'a Findings,
    session: &'a Session<'a>,
    quality: &'a DataQuality,
    /// Those of the verifications' roots.
    flaws: Flaws,
    /// Two kinds of request that both count come about equally often.
    has_steps: bool,
    doubts: Vec<Doubt>,
    leeway: Leeway,
}

/// Gives some findings their doubts. The gravest opens the verdict, and all lead the warnings.
pub(super) fn add(findings: &mut Findings, session: &Session, quality: &DataQuality) -> Result<()> {
    let overview = session.overview()?;
    let (mut flaws, mut sizes) = (Flaws::default(), Vec::new());
    for (root, counts) in &overview.summary.roots {
        if overview.roots.operations.contains(root) {
            flaws.add(&counts.flaws);
            sizes.push(counts.traces);
        }
    }
    sizes.sort_unstable();
    let has_steps = matches!(sizes[..], [.., next, most] if fraction(next, most) >= LIKE_STEPS);
    let leeway = Leeway::default();
    let mut inquiry =
        Inquiry { findings, session, quality, flaws, has_steps, doubts: vec![], leeway };
    inquiry.damage();
    if findings.counts.verifications > 0 {
        inquiry.untraced_work();
        match session.snapshot().key() {
            Some(key) => inquiry.unjoined(key),
            None => inquiry.shared_key()?,
        }
        inquiry.sampling();
        inquiry.unfinished();
    }
    let shared = inquiry.count(Flaw::SharesATrace);
    let warning = (shared > 0).then(|| {
        format!(
            "Some traces hold several requests, through a leaked context or a reused id. They were taken apart, which touched {}; see `gpublame doctor`.",
            counted(shared, "verification")
        )
    });
    let Inquiry { doubts, leeway, .. } = inquiry;
    if let Some(gravest) = doubts.first() {
        findings.verdict = format!("{} {}", gravest.text, findings.verdict);
    }
    findings.warnings.splice(..0, doubts.iter().map(|it| format!("{} {}", it.text, it.remedy)));
    findings.warnings.extend(warning);
    findings.doubts = doubts;
    findings.leeway = leeway;
    Ok(())
}

impl Inquiry<'_> {
    fn doubt(&mut self, text: String, remedy: impl Into<String>) {
        self.doubts.push(Doubt { text, remedy: remedy.into() });
    }

    /// Flaws are counted by the minute and before any filter, so there may seem to be a few too many.
    fn count(&self, flaw: Flaw) -> usize {
        let all = self.findings.counts.verifications + self.findings.unfinished;
        self.flaws.count(flaw, self.session.query.window).min(all)
    }

    fn understate(&mut self, verifications: usize) {
        self.leeway.understated += fraction(verifications, self.findings.counts.verifications);
    }

    fn damage(&mut self) {
        let files = self.session.damage().len();
        if files > 0 {
            self.leeway.uncounted = 1.0;
            self.doubt(
                format!("The counts may be too low: {} could not be read.", counted(files, "file")),
                "Restore the file from a backup, or move it out of the store and import its hour again.",
            );
        }
    }

    fn untraced_work(&mut self) {
        let touched = self.count(Flaw::UntracedWork);
        if touched > 0 {
            self.understate(touched);
            self.doubt(
                format!(
                    "Breaches may be missing: in {}, a consumer's span ends before the work on its message begins.",
                    counted(touched, "verification")
                ),
                "The instrumentations of kafka-python and aiokafka do that, and confluent-kafka's does not. \
                 Use that one, or put a span around the work, with the context from the record's headers.",
            );
        }
    }

    /// A key is set, and does not join the requests that it should.
    fn unjoined(&mut self, key: &str) {
        let all = self.findings.counts.verifications;
        let unhashed = self.count(Flaw::Unhashed);
        let unjoined = self.count(Flaw::Alone) + self.count(Flaw::Keyless);
        let apart = "so each counts as a verification of its own, and breaches may be missing";
        if unhashed > 0 {
            self.understate(unhashed);
            self.doubt(
                format!("The key `{key}` cannot join {}, {apart}.", counted(unhashed, "request")),
                "Either their writer lacked the key's setting, or one value stands on hundreds of requests. \
                 Give `serve` and `import` this config, and import those spans again.",
            );
        } else if self.has_steps && fraction(unjoined, all) >= NEARLY_ALL {
            self.understate(all);
            self.doubt(
                format!("No two requests share a value of the key `{key}`, {apart}."),
                "Check the key's name, and give all writers of the store the same GPUBLAME_KEY_SECRET, or none.",
            );
        }
    }

    /// No key is set, and an attribute that was hashed all the same ties the requests together.
    fn shared_key(&mut self) -> Result<()> {
        let session = self.session;
        let summary = &session.overview()?.summary;
        let bytes = |&hour: &i64| session.snapshot().bytes(Table::Spans, Window::hour(hour));
        let busiest = session.hours(Table::Spans).into_iter().max_by_key(bytes);
        let Some(busiest) = busiest.filter(|_| self.has_steps) else { return Ok(()) };
        let names = summary.dropped_keys.keys().chain(summary.kept_keys.keys());
        for name in names.filter(|name| key::is_candidate(name)).take(MAX_KEYS) {
            let store = session.cache.store.clone().with_key(Some(name));
            let (keyed, sharing) = store.snapshot()?.relations(Window::hour(busiest))?.keyed();
            if 2 * sharing > keyed {
                self.understate(self.findings.counts.verifications);
                self.doubt(
                    format!(
                        "Breaches may be missing: requests share their `{name}`, and each counts as a verification of its own."
                    ),
                    format!(
                        "If they are the steps of one verification, put `key = {name:?}` under [verification] in the config. \
                         If each has a budget of its own, name one with --root."
                    ),
                );
                break;
            }
        }
        Ok(())
    }

    fn sampling(&mut self) {
        let quality = self.quality;
        let weights = "Send gpublame its copy before that sampler, or let the sampler state its odds in the tracestate (`ot=th:…`).";
        if let Some((threshold_ms, step)) = self.flaws.tail_step() {
            self.leeway.may_be_inflated = true;
            self.doubt(
                format!(
                    "The rates may be far too high: traces are {step:.0} times as common just above {} as just below, which is the mark of a tail sampler.",
                    exact_millis(threshold_ms)
                ),
                weights,
            );
        } else if quality.sampled == 0 && self.is_mostly_untraced() {
            self.leeway.may_be_inflated = true;
            let gpus = quality.mostly_untraced.iter().take(3);
            let gpus = Vec::from_iter(gpus.map(|gpu| self.session.inventory.label(gpu)));
            self.doubt(
                format!(
                    "Traces seem to be sampled: they account for little of the work on {}. The counts are then too low, and after a tail sampler the rates are too high.",
                    list(&gpus)
                ),
                format!("If a fixed share is kept, give it with --sample-rate. Is it a tail sampler? {weights}"),
            );
        } else if quality.sampled == 0 && quality.without_caller > 0 {
            self.doubt(
                format!(
                    "The counts may be too low: {} reached a model server from callers that sent no spans.",
                    counted(quality.without_caller, "trace")
                ),
                "If the callers are sampled, give the share that they keep with --sample-rate.",
            );
        }
    }

    /// A stranger's work shows on some GPUs, and a sampler on nearly all.
    fn is_mostly_untraced(&self) -> bool {
        let replicas = self.findings.models.iter().flat_map(|model| &model.replicas);
        let (mut on_a_gpu, mut untraced) = (0, 0);
        for replica in replicas {
            if let [gpu] = &replica.gpus[..] {
                on_a_gpu += replica.calls;
                untraced += replica.calls * usize::from(self.quality.mostly_untraced.contains(gpu));
            }
        }
        2 * untraced > on_a_gpu
    }

    /// An applicant who walks away leaves no doubt. Any other unfinished verification may have been a breach.
    fn unfinished(&mut self) {
        let findings = self.findings;
        let lost = findings.unfinished.saturating_sub(self.count(Flaw::Abandoned));
        let share = fraction(lost, lost + findings.counts.verifications);
        self.leeway.uncounted = self.leeway.uncounted.max(share);
        let allowed = 1.0 - findings.objective.target;
        let missed = self.quality.missed_rate.unwrap_or(0.0);
        let could_miss = missed <= allowed && missed * (1.0 - share) + share > allowed;
        if lost > 0 && (share >= MANY_UNFINISHED || could_miss) {
            self.doubt(
                format!(
                    "Breaches may be missing: the end of {} ({}) is not in the store.",
                    counted(lost, "verification"),
                    percent(share)
                ),
                "If they were still under way, ask again later or end the window earlier. Otherwise see `gpublame doctor`.",
            );
        }
    }
}
