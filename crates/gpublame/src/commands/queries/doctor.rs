//! The checkup, for a terminal.

use std::collections::BTreeMap;

use gpublame_analysis::doctor::Checkup;
use gpublame_telemetry::text::{count, counted, millis, percent};

use crate::output::{Page, cell};

/// The most keys of each kind that a terminal gets.
const KEYS_SHOWN: usize = 60;

fn keys(keys: &BTreeMap<String, usize>) -> String {
    let mut shown: Vec<String> = keys.keys().take(KEYS_SHOWN).cloned().collect();
    shown
        .extend((keys.len() > KEYS_SHOWN).then(|| format!("and {} more", keys.len() - KEYS_SHOWN)));
    if shown.is_empty() { "none".into() } else { shown.join(", ") }
}

pub fn page(checkup: &Checkup) -> Page {
    let (counts, shares) = (&checkup.counts, &checkup.shares);
    let mut page = Page::default();
    let found = [
        (counts.verifications, "verification"),
        (counts.calls, "model call"),
        (counts.spans, "span"),
        (checkup.gpus.len(), "GPU"),
    ];
    let [verifications, calls, spans, gpus] = found.map(|(n, noun)| counted(n, noun));
    page.line(format!(
        "{verifications}, {calls}, {spans} and {gpus}; {} to mend.",
        counted(checkup.advice.len(), "thing")
    ));

    if counts.traces > 0 {
        let rows = [
            ("Verifications with a model call", shares.model),
            ("Calls with a stated stage", shares.stage),
            ("Calls with a measured wait", shares.wait),
            ("Calls with host and GPU phases", shares.phases),
            ("Calls tied to one GPU", shares.gpu),
            ("Calls with GPU samples", shares.samples),
        ];
        page.line("").table(
            &["Coverage", "Share"],
            rows.map(|(what, share)| vec![what.into(), cell(share.map(percent))]),
        );
        let joins: Vec<String> =
            checkup.joins.iter().map(|(way, calls)| format!("{way} {}", count(*calls))).collect();
        let skew = checkup.skew_ms.values().map(|ms| ms.abs()).reduce(f64::max);
        let every = checkup.gpus.iter().filter_map(|gpu| gpu.every_s).reduce(f64::max);
        let gaps: usize = checkup.gpus.iter().map(|gpu| gpu.gaps.len()).sum();
        page.heading(format!(
            "Joined by     {}",
            cell(Some(joins.join(", ")).filter(|joins| !joins.is_empty()))
        ));
        page.line(format!("Largest skew  {}", cell(skew.map(millis))));
        page.line(format!(
            "GPU samples   {}",
            cell(
                every
                    .map(|every| format!("every {every} s or less, with {}", counted(gaps, "gap")))
            )
        ));
        page.line(format!("Lost roots    {}", count(counts.lost_roots)));
        page.line(format!("Stored keys   {}", keys(&checkup.stored_keys)));
        page.line(format!("Dropped keys  {}", keys(&checkup.dropped_keys)));
        if !checkup.dropped_keys.is_empty() {
            page.line("              To store one, put `keep = [\"KEY\"]` under [attributes] in the config, and import again.");
        }
    }
    for (number, advice) in (1..).zip(&checkup.advice) {
        page.heading(format!("{number}. {}", advice.problem)).line(format!("   {}", advice.remedy));
    }
    if let Some(config) = &checkup.suggested_config {
        page.heading(
            "Suggested config, with what it changed when tried. Save it, and pass it with --config:",
        )
        .line("");
        for line in config.lines() {
            page.line(line);
        }
    }
    page
}
