//! Each lack, with its remedy.

use gpublame_telemetry::Field;
use gpublame_telemetry::text::{count, counted, list, millis, percent, shell_word};

use super::{Advice, Checkup, Notes, Sampling, Service};
use gpublame_attribution::traces::HourSummary;
use gpublame_telemetry::stats::fraction;
use gpublame_trace::flaws::Flaw;
use gpublame_trace::{End, Query};

/// A service lacks something when more than this share of its calls do.
const LACKING: f64 = 0.1;
/// Now and then a server dies with its last spans. From this share of a stage's calls, more is wrong.
const MISSING_SPANS: f64 = 0.01;
/// From this interval, a short incident may fall between two samples.
const SPARSE_S: f64 = 20.0;
/// Less skew than this does not disturb the join of calls to samples.
const SKEW_MS: f64 = 100.0;

/// A few names, and how many more there are.
fn some<T: AsRef<str>>(names: impl Iterator<Item = T>) -> Option<String> {
    let mut names: Vec<String> = names.map(|name| name.as_ref().to_owned()).collect();
    if names.len() > 5 {
        let more = names.split_off(4).len();
        names.push(format!("{more} more"));
    }
    (!names.is_empty()).then(|| list(&names))
}

struct List(Vec<Advice>);

impl List {
    fn add(&mut self, problem: Option<String>, remedy: &str) {
        self.0.extend(problem.map(|problem| Advice { problem, remedy: remedy.into() }));
    }
}

pub(super) fn all(
    checkup: &Checkup,
    notes: &Notes,
    summary: &HourSummary,
    query: &Query,
    damage: Vec<String>,
) -> Vec<Advice> {
    let mut advice = List(Vec::new());
    let is_damaged = !damage.is_empty();
    for damage in damage {
        advice.add(Some(damage), "Restore the file from a backup, or move it out of the store and import its hour again.");
    }
    if checkup.counts.traces == 0 {
        let remedy = "Point OTEL_EXPORTER_OTLP_ENDPOINT at `gpublame serve`, or run `gpublame import --jaeger URL --since -1d`.";
        advice.add(Some(checkup.scope.nothing_found("traces")), remedy);
    }
    // The first doubt is that of any damage, which has just been told file by file.
    for doubt in checkup.doubts.iter().skip(usize::from(is_damaged)) {
        advice.add(Some(doubt.text.clone()), &doubt.remedy);
    }
    of_gaps(&mut advice, notes, summary, query);
    of_traces(&mut advice, checkup, notes, summary);
    of_calls(&mut advice, checkup, notes);
    of_samples(&mut advice, checkup);
    advice.0
}

/// Spans that are missing, or that stand in the wrong place.
fn of_gaps(advice: &mut List, notes: &Notes, summary: &HourSummary, query: &Query) {
    let shared = summary.roots.values().map(|it| it.flaws.count(Flaw::SharesATrace, query.window));
    let shared: usize = shared.sum();
    advice.add(
        (shared > 0).then(|| format!("Some traces hold several requests, through a leaked context or a reused id. They were taken apart, which touched {}.", counted(shared, "request"))),
        "They are counted rightly, but a leaked call is tied to its caller only by its times. uvicorn leaks its context after a large body on a connection that is kept alive: \
         run it with --reset-contextvars or with uvloop. A client must send a new `traceparent` with each request.",
    );
    let incomplete = notes.hops.iter().filter(|(_, hops)| hops.missing_share() >= MISSING_SPANS);
    advice.add(
        some(incomplete.map(|(stage, hops)| format!("{stage} ({})", percent(hops.missing_share())))).map(|stages| format!("Calls lack their server's span in {stages}, so their time cannot be explained.")),
        "Look for a replica that exports nothing, and for a full export queue in those workers (raise OTEL_BSP_MAX_QUEUE_SIZE). Let all follow their parent's sampling: OTEL_TRACES_SAMPLER=parentbased_always_on.",
    );
    advice.add(
        (fraction(notes.outlived_by_calls, notes.with_models) > 0.5).then(|| "Most roots end before their model calls do, so their durations say nothing of the models.".into()),
        match query.end == End::ROOT_ONLY {
            true => "If the pipeline answers at once and finishes through a queue, take `ends = \"root\"` out of the config.",
            false => "If the pipeline answers at once and finishes later, put `ends = \"last_span\"` or `end_span = \"NAME\"` under [verification] in the config.",
        },
    );
}

fn of_traces(advice: &mut List, checkup: &Checkup, notes: &Notes, summary: &HourSummary) {
    let counts = &checkup.counts;
    let suggestion = if checkup.suggested_config.is_some() {
        ", or add the suggested config"
    } else {
        ", or map the span in the config: `[spans.\"NAME\"]` with `model = \"MODEL\"`"
    };
    advice.add(
        (counts.traces > 0 && counts.calls == 0)
            .then(|| "No span names a model, so nothing can be tied to a GPU.".into()),
        &format!("Set the attribute `kyc.model` on the span of each model call{suggestion}."),
    );
    advice.add(
        some(checkup.inferred_models.iter()).map(|models| format!("No attribute names the models of {models}, so they were inferred, from GPU evidence or from names.")),
        "If that is right, nothing need change. To give one its real name, put `model = \"MODEL\"` under [services.\"NAME\"] in the config.",
    );
    // A bulk job sends some calls of its own. A caller that passes no context sends nearly all.
    let cut_off = notes
        .services
        .iter()
        .filter(|(_, service)| fraction(service.loose, service.calls) > 0.8)
        .map(|(name, _)| name);
    advice.add(
        some(cut_off).map(|services| format!("Calls to {services} start traces of their own, so no verification can be blamed on them.")),
        "Pass the `traceparent` header from the caller. With tritonclient: `headers = {}`, `opentelemetry.propagate.inject(headers)`, \
         `client.infer(..., headers=headers)`. Triton (24.01 or later) needs `--trace-config mode=opentelemetry --trace-config level=TIMESTAMPS`.",
    );
    let top = summary
        .roots
        .iter()
        .max_by_key(|(_, counts)| counts.rootless)
        .map(|(root, _)| &*root.name)
        .unwrap_or_default();
    advice.add((counts.lost_roots > 0).then(|| format!("The root of {} never came.", counted(counts.lost_roots, "trace"))), &match counts.lost_roots > counts.verifications {
        true => format!("If the caller sends no spans, name the top span: --root {}", shell_word(top)),
        false => "Look for restarts of the gateway and for drops in its exporter (raise OTEL_BSP_MAX_QUEUE_SIZE). Some are normal at the edges of an import.".into(),
    });
    advice.add(
        (counts.orphan_spans > 0).then(|| format!("The parent of {} never came.", counted(counts.orphan_spans, "span"))),
        "Raise OTEL_BSP_MAX_QUEUE_SIZE in the services between, and let all follow their parent's sampling: OTEL_TRACES_SAMPLER=parentbased_always_on.",
    );
    advice.add(
        (counts.odd_spans > 0).then(|| format!("{} with impossible times.", counted(counts.odd_spans, "span"))),
        "Find them with `gpublame sql \"select service, name, count(*) from spans where odd group by 1, 2\"`.",
    );
    advice.add(
        (counts.conflicting_spans > 0).then(|| {
            format!(
                "{} came twice with different times; the longer of each is used.",
                counted(counts.conflicting_spans, "span id")
            )
        }),
        "Give each try of a retried request a span of its own.",
    );
    let skewed = checkup.skew_ms.iter().filter(|(_, ms)| ms.abs() >= SKEW_MS);
    advice.add(
        some(skewed.map(|(host, ms)| format!("{host} ({} {})", millis(ms.abs()), if *ms > 0.0 { "ahead" } else { "behind" }))).map(|hosts| format!("Clocks differ from their callers': {hosts}.")),
        "Critical paths are corrected for it. To be rid of it, run chrony or another NTP client on those hosts.",
    );
}

fn of_calls(advice: &mut List, checkup: &Checkup, notes: &Notes) {
    let services = |test: &dyn Fn(&Service) -> bool| {
        some(notes.services.iter().filter(|(_, service)| test(service)).map(|(name, _)| name))
    };
    let lacks = |having: usize, service: &Service| 1.0 - fraction(having, service.calls) > LACKING;
    let has_samples = !checkup.gpus.is_empty();
    advice.add(
        (!has_samples && checkup.counts.traces > 0).then(|| "There are no GPU samples, so no cause on a GPU can be told.".into()),
        "Run `gpublame import --prometheus URL --since -1d`, send dcgm-exporter's metrics to `serve` through a Collector, or import a log of \
         `nvidia-smi --query-gpu=timestamp,uuid,index,name,utilization.gpu,memory.used,memory.total,temperature.gpu,power.draw,clocks.sm,clocks_throttle_reasons.active --format=csv -l 1`.",
    );
    advice.add(
        services(&|service| lacks(service.gpu + service.several_gpus, service)).map(|services| format!("Nothing says which GPU the calls of {services} ran on.")),
        "Set `gpu.uuid` on the worker's resource (OTEL_RESOURCE_ATTRIBUTES=gpu.uuid=GPU-…), or set `k8s.pod.name` and start dcgm-exporter with -k. \
         With no change to the worker, sample the GPUs more often, so that its behaviour shows which, or put `gpu = \"HOST/INDEX\"` under [services.\"NAME\"] in the config.",
    );
    advice.add(
        services(&|service| fraction(service.several_gpus, service.calls) > LACKING).map(
            |services| format!("The calls of {services} may have run on any of several GPUs."),
        ),
        "Set `gpu.uuid` on each call's span, or run one server for each GPU.",
    );
    advice.add(
        services(&|service| service.misjoined).map(|services| format!("The GPUs that {services} name are idle during its calls.")),
        "CUDA_VISIBLE_DEVICES renumbers GPUs, so a process's index may not be the host's. Set `gpu.uuid` instead of `gpu.index`.",
    );
    advice.add(
        services(&|service| has_samples && fraction(service.samples, (service.gpu + service.several_gpus).max(1)) < 1.0 - LACKING && service.gpu > 0)
            .map(|services| format!("The GPUs of {services} have no samples from the time of many of its calls.")),
        "Check that the samples cover the same time and name the same hosts (`gpublame gpus`), and that `import` was given the right --tz and --host.",
    );
    advice.add(
        some(notes.frozen.keys()).map(|gpus| format!("The samples of {gpus} are frozen: they repeat to the last digit while calls run, so they count as missing.")),
        "Restart the exporter on that host. It has lost the GPU, or a cache in front of it serves an old scrape.",
    );
    advice.add(
        services(&|service| lacks(service.wait, service)).map(|services| format!("No span shows how long calls wait at {services}, so waits are inferred from how calls overlap.")),
        "That needs every call. If traces are sampled, add a child span named `queue` to each call, or map yours: `[spans.\"NAME\"]` with `phase = \"queue\"`.",
    );
    advice.add(
        services(&|service| lacks(service.phases, service)).map(|services| format!("No span tells GPU work from host work at {services}.")),
        "Add child spans named `preprocess`, `inference` and `postprocess`, or map yours: `[spans.\"NAME\"]` with `phase = \"inference\"`.",
    );
    advice.add(
        checkup.shares.stage.filter(|&share| share < LACKING).map(|share| format!("{} of calls are in a trace that states its stages, so stages are named after spans.", percent(share))),
        "If those names do not suit, set the attribute `kyc.stage`, or put `stage = \"STAGE\"` under [spans.\"NAME\"] in the config.",
    );
}

fn of_samples(advice: &mut List, checkup: &Checkup) {
    let gpus = |test: &dyn Fn(&Sampling) -> bool| {
        some(checkup.gpus.iter().filter(|gpu| test(gpu)).map(|gpu| &gpu.label))
    };
    let wanted: [(&[Field], &str, &str); 4] = [
        (&[Field::Util], "utilisation", "utilization.gpu"),
        (&[Field::SmClock], "clock", "clocks.sm"),
        (&[Field::VramUsed], "memory", "memory.used,memory.total"),
        (
            &[Field::ThrottleReasons, Field::ThermalViolation],
            "throttle reasons",
            "clocks_throttle_reasons.active",
        ),
    ];
    for (fields, what, column) in wanted {
        advice.add(
            gpus(&|gpu| fields.iter().all(|field| !gpu.fields.contains(field.column()))).map(|gpus| format!("The samples of {gpus} have no {what}.")),
            &format!("Start dcgm-exporter with the counters file from `gpublame export dcgm --version VERSION`, or add `{column}` to nvidia-smi's --query-gpu."),
        );
    }
    advice.add(
        gpus(&|gpu| gpu.every_s >= Some(SPARSE_S)).map(|gpus| {
            format!(
                "The samples of {gpus} are {SPARSE_S} s or more apart, so short incidents have few."
            )
        }),
        "Start dcgm-exporter with -c 5000, and scrape it as often.",
    );
    let gaps: usize = checkup.gpus.iter().map(|gpu| gpu.gaps.len()).sum();
    advice.add(
        gpus(&|gpu| !gpu.gaps.is_empty()).map(|gpus| format!("The samples of {gpus} have {}.", counted(gaps, "gap"))),
        "Look for restarts of the exporter and for failed scrapes. `--format json` lists the times.",
    );
    let rejected: usize = checkup.gpus.iter().map(|gpu| gpu.rejected_values).sum();
    advice.add(
        gpus(&|gpu| gpu.rejected_values > 0).map(|gpus| format!("Impossible values or blank markers from {gpus} were left out: {}.", count(rejected))),
        "A few are a known fault of drivers. If a field has nothing else, the card does not support it.",
    );
}
