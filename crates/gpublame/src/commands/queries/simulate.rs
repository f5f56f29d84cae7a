//! `simulate`: into the store, or into files.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use flate2::read::GzDecoder;
use flate2::{Compression, GzBuilder};
use gpublame_simulate::{
    Conditions, FaultType, Fields, Scenario, Simulation, Style, Telemetry, otlp,
};
use gpublame_store::Store;
use gpublame_telemetry::filter::AttributeFilter;
use gpublame_telemetry::text::counted;
use gpublame_telemetry::time::{DAY, SECOND, Time, plausible};
use jiff::tz::TimeZone;

use crate::Exit;
use crate::cli::{self, Simulate};
use crate::config::{self, Config};
use crate::output::{Page, cell, note};

/// The most verifications a second. The cluster is sized to the load, and this is some 3,000 GPUs.
const MAX_RATE: i64 = 500;
const TRACES_FILE: &str = "traces.jsonl.gz";
const SAMPLES_FILE: &str = "gpu.jsonl.gz";
/// The comment in the header of these files. Recorded telemetry often has the same names, and lacks it.
const COMMENT: &[u8] = b"simulated by gpublame";

pub fn run(store: &Store, config: &Config, flags: &Simulate) -> Result<()> {
    let start_ns = config::instant("--start", &flags.start, &TimeZone::UTC)?;
    let is_dense = i64::from(flags.verifications) > MAX_RATE * (flags.duration / SECOND);
    if !plausible(start_ns) || flags.duration > 31 * DAY || is_dense {
        let limits = format!(
            "--start must lie between 2000 and 2200, and --duration be at most 31d and hold at most {MAX_RATE} verifications a second"
        );
        return Err(Exit::Usage(limits).into());
    }
    let scenario = Scenario {
        duration_ns: flags.duration,
        shared_gpus: flags.shared_gpus,
        same_cards: flags.same_cards,
        ..Scenario::day(flags.verifications as usize, flags.seed, start_ns)
    };
    let after_ns = flags.lasting_after.unwrap_or(flags.duration / 3);
    if after_ns >= flags.duration {
        return Err(Exit::Usage("--lasting-after must be shorter than --duration".into()).into());
    }
    let lasting = flags.lasting.as_deref().and_then(|name| faults_named(name).next());
    let conditions = Conditions {
        faults: match flags.healthy || lasting.is_some() || !flags.faults.is_empty() {
            true => flags.faults.iter().flat_map(|name| faults_named(name)).collect(),
            false => FaultType::USUAL.into(),
        },
        lasting: lasting.map(|kind| (kind, after_ns)),
        small_cards: flags.small_cards,
        mild: flags.mild,
        in_pairs: flags.in_pairs,
    };
    let telemetry = Telemetry {
        style: match flags.style {
            cli::Style::Sdk => Style::Sdk,
            cli::Style::Triton => Style::Triton,
            cli::Style::Bare => Style::Bare,
        },
        trace_share: flags.sample_rate,
        fields: match flags.gpu_fields {
            cli::Fields::All => Fields::All,
            cli::Fields::DcgmDefaults => Fields::DcgmDefaults,
            cli::Fields::Basic => Fields::Basic,
        },
        sample_every_s: flags.gpu_interval,
    };

    ensure_nothing_is_overwritten(flags)?;
    let store = if flags.out.is_some() { store.clone() } else { store.clone().for_simulation()? };
    let simulation = Simulation::run(scenario, &conditions);
    if let Some(folder) = &flags.out {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        gzip(&folder.join(TRACES_FILE), |out| otlp::write_traces(&simulation, telemetry, out))?;
        gzip(&folder.join(SAMPLES_FILE), |out| otlp::write_samples(&simulation, telemetry, out))?;
    } else {
        simulation
            .batches(telemetry, &AttributeFilter::new(&config.attributes))
            .try_for_each(|batch| store.write(&batch))?;
    }
    let (verifications, gpus) =
        (counted(flags.verifications, "verification"), counted(simulation.gpus(), "GPU"));
    note(format!(
        "Simulated {verifications} on {gpus} from {:.0} into {}.",
        Time(start_ns),
        flags.out.as_deref().unwrap_or(store.root()).display()
    ));

    if let Some(path) = &flags.truth {
        let truth = serde_json::to_string_pretty(&simulation.truth(flags.budget))? + "\n";
        fs::write(path, truth).with_context(|| format!("cannot write {}", path.display()))?;
    }
    let faults = simulation.faults();
    let short = faults.len() - usize::from(lasting.is_some());
    if short < conditions.faults.len() && !flags.faults.is_empty() {
        let room = counted(short, "fault");
        note(format!(
            "The duration has room for {room} only. Each needs ten minutes, and so does the healthy start."
        ));
    }
    let rows = faults.iter().map(|fault| {
        let gpu = cell(fault.gpu.as_ref().map(|names| &names[1]));
        vec![
            fault.start.to_string(),
            fault.end.to_string(),
            fault.stage.into(),
            cell(fault.model),
            gpu,
            fault.cause.into(),
            cell(fault.reason),
        ]
    });
    if !faults.is_empty() {
        Page::default()
            .table(&["Injected from", "To", "Stage", "Model", "GPU", "Cause", "Reason"], rows)
            .print()?;
    }
    Ok(())
}

fn ensure_nothing_is_overwritten(flags: &Simulate) -> Result<()> {
    let is_simulated = |path: &Path| {
        let header = File::open(path).ok().and_then(|file| GzDecoder::new(file).header().cloned());
        header.is_some_and(|header| header.comment() == Some(COMMENT))
    };
    let is_truth = |path: &Path| {
        fs::read_to_string(path)
            .is_ok_and(|json| json.contains("\"faults\":") && json.contains("\"breaches\":"))
    };
    let files = flags.out.iter().flat_map(|out| [TRACES_FILE, SAMPLES_FILE].map(|it| out.join(it)));
    let mut others = files
        .filter(|path| !is_simulated(path))
        .chain(flags.truth.clone().filter(|path| !is_truth(path)));
    match others.find(|path| path.metadata().is_ok_and(|state| state.is_file() && state.len() > 0))
    {
        Some(path) => bail!(
            "cannot write {}: `simulate` did not write the file that is there",
            path.display()
        ),
        None => Ok(()),
    }
}

fn faults_named(name: &str) -> impl Iterator<Item = FaultType> {
    FaultType::ALL.iter().copied().filter(move |fault| name == "all" || name == fault.name())
}

fn gzip(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let written = File::create(path).and_then(|file| {
        let mut out = GzBuilder::new().comment(COMMENT).write(file, Compression::best());
        write(&mut out)?;
        out.finish()
    });
    written.map(drop).with_context(|| format!("cannot write {}", path.display()))
}
