//! `breaches` and `gpus`. A terminal gets the main columns, and the other formats get all.

use anyhow::Result;
use gpublame_analysis::Session;
use std::sync::Arc;

use gpublame_analysis::findings::{Breach, Findings, GpuSummary};
use gpublame_telemetry::text::{count, millis};
use jiff::tz::TimeZone;

use crate::cli::Output;
use crate::output::{Page, cell, note, warn};

pub fn breaches(list: &[Arc<Breach>], findings: &Findings, zone: &TimeZone) -> Page {
    let label = |gpu: &String| {
        let replicas = findings.models.iter().flat_map(|model| &model.replicas);
        let mut labels = replicas.flat_map(|replica| replica.gpus.iter().zip(&replica.gpu_labels));
        labels.find(|(name, _)| *name == gpu).map_or(gpu, |(_, label)| label).clone()
    };
    let row = |breach: &Arc<Breach>| {
        vec![
            breach.trace_id.to_string(),
            breach.start.format(zone, "%Y-%m-%d %H:%M:%S"),
            millis(breach.duration_ms),
            breach.stage.clone(),
            cell(breach.model.as_ref()),
            breach.service.clone(),
            cell(breach.replica.as_ref()),
            cell(breach.gpu.as_ref().map(label)),
            super::analyze::cause_in_words(breach.cause, breach.reason),
            breach.confidence.name().into(),
        ]
    };
    let mut page = Page::default();
    if !list.is_empty() {
        page.table(
            &[
                "Trace",
                "Start",
                "Took",
                "Stage",
                "Model",
                "Service",
                "Replica",
                "GPU",
                "Cause",
                "Confidence",
            ],
            list.iter().map(row),
        );
    }
    page
}

pub fn gpus(session: &Session, output: &Output) -> Result<()> {
    let gpus = session.gpus(&session.findings()?)?;
    super::tell_scope(session.scope()?);
    session.damage().iter().for_each(warn);
    if gpus.is_empty() {
        note(session.scope()?.nothing_found("GPU samples"));
    }
    let row = |gpu: &GpuSummary| {
        let whole = |value: Option<f64>, unit: &str| {
            cell(value.map(|value| format!("{}{unit}", count(value.round() as u64))))
        };
        vec![
            gpu.label.clone(),
            cell(gpu.card.as_ref()),
            cell(Some(gpu.models.join(", ")).filter(|models| !models.is_empty())),
            count(gpu.samples),
            whole(gpu.util_mean_pct, "%"),
            whole(gpu.vram_max_mib, " MiB"),
            whole(gpu.vram_total_mib, " MiB"),
            whole(gpu.temp_max_c, " °C"),
            whole(gpu.power_mean_w, " W"),
            cell(gpu.thermal_throttled_pct.map(|pct| format!("{pct:.1}%"))),
            count(gpu.calls),
            count(gpu.breaches),
            if gpu.gpu == gpu.label { "-".into() } else { gpu.gpu.clone() },
        ]
    };
    let header = [
        "GPU",
        "Card",
        "Models",
        "Samples",
        "Util",
        "Peak memory",
        "Of",
        "Peak temp",
        "Power",
        "Too hot",
        "Calls",
        "Breaches",
        "UUID",
    ];
    output.rows(GpuSummary::table(&gpus)?, |_| {
        let mut page = Page::default();
        if !gpus.is_empty() {
            page.table(&header, gpus.iter().map(row));
        }
        page
    })
}
