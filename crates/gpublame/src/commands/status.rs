//! `status`: the GPUs now.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, bail};
use gpublame_agent::{Driver, Sampler};
use gpublame_ingest::scrape::{Scrape, Scraper};
use gpublame_store::{Snapshot, Store, Table};
use gpublame_telemetry::text::{count, counted, millis};
use gpublame_telemetry::time::{DAY, MINUTE, Time, Window, ms};
use gpublame_telemetry::{Field, GpuSample, Process, Values};
use gpublame_watch::{Gpu, Watch};
use serde::Serialize;

use crate::cli::{Format, Status};
use crate::config::Config;
use crate::output::{Listing, Page, cell, warn};

/// How far back the store is read, for the newest samples and for the models.
const RECENT_NS: i64 = 5 * MINUTE;
const SPARKS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const SPARKS_SHOWN: usize = 20;
const COLUMNS: &[&str] = &[
    "gpu",
    "host",
    "index",
    "name",
    "time",
    "util_pct",
    "mem_copy_util_pct",
    "vram_used_mib",
    "vram_total_mib",
    "temp_c",
    "power_w",
    "power_limit_w",
    "sm_clock_mhz",
    "throttling",
    "throttle_reasons",
    "models",
    "pods",
    "processes",
];

#[derive(Serialize)]
struct Row<'a> {
    gpu: &'a str,
    host: Option<&'a str>,
    index: Option<u32>,
    name: Option<&'a str>,
    time: Option<Time>,
    /// It is None when the samples do not say.
    throttling: Option<&'static str>,
    models: Option<String>,
    pods: Option<String>,
    processes: &'a [Process],
    #[serde(flatten)]
    readings: serde_json::Map<String, serde_json::Value>,
    #[serde(skip)]
    state: &'a Gpu,
}

enum Source<'a> {
    Nvml(Sampler<'a>),
    Scrape(Scraper, tokio::runtime::Runtime),
    Store,
}

impl Source<'_> {
    /// Reads new samples, and gives them with any warnings.
    fn read(&mut self, now: i64) -> (Vec<GpuSample>, Vec<String>) {
        let (mut samples, mut problems) = (Vec::new(), Vec::new());
        match self {
            Source::Nvml(sampler) => {
                samples = sampler.sample(now, |problem| problems.push(problem))
            }
            Source::Scrape(scraper, runtime) => {
                runtime.block_on(scraper.scrape(|Scrape { target, outcome }| match outcome {
                    Ok((rows, _)) => samples.extend(rows.samples),
                    Err(cause) => problems.push(format!("{target} is down: {cause}.")),
                }))
            }
            Source::Store => {}
        }
        (samples, problems)
    }
}

/// `is_named` says that the user chose the store.
pub fn run(store: &Store, is_named: bool, config: &Config, flags: &Status) -> Result<()> {
    let library = flags.nvml.nvml_lib.as_deref();
    let driver = match (flags.scrape.is_empty() && (library.is_some() || !is_named))
        .then(|| Driver::load(library))
    {
        Some(Err(error)) if library.is_some() || !store.exists()? => {
            bail!("{error}; name an exporter with --scrape, or a store with --store")
        }
        loaded => loaded.and_then(Result::ok),
    };
    let mut source = match &driver {
        Some(driver) => Source::Nvml(Sampler::new(driver, &flags.nvml.host())?),
        None if flags.scrape.is_empty() => Source::Store,
        None => {
            let scraper = Scraper::new(&flags.scrape, config.serve.scrape_timeout())
                .map_err(crate::Exit::Usage)?;
            Source::Scrape(
                scraper,
                tokio::runtime::Builder::new_current_thread().enable_all().build()?,
            )
        }
    };
    let new_watch =
        || Watch::new(&config.default_query(), &config.alerts, gpublame_watch::SETTLE_NS);
    let (mut watch, mut replayed_at) = (new_watch(), i64::MIN);
    loop {
        let now = Time::now().0;
        let (samples, mut problems) = source.read(now);
        watch.add(&[], &samples, now);
        let is_stored = matches!(source, Source::Store);
        if is_stored || replayed_at < now - RECENT_NS {
            let snapshot = store.snapshot()?;
            let end = if is_stored {
                newest_sample(&snapshot, now)?.map_or(now, |time| time + 1)
            } else {
                now
            };
            let recent = Window { since: end - RECENT_NS, until: end };
            if is_stored {
                watch = new_watch();
            }
            let clock = watch.replay(
                &snapshot,
                if is_stored { recent } else { Window { until: recent.since, ..recent } },
                recent,
                |_, _| {},
            )?;
            watch.finish(clock.unwrap_or(now));
            problems.extend((end < now - MINUTE).then(|| {
                let age = match (now - end) / DAY {
                    ..2 => millis(ms(now - end)),
                    days => counted(days, "day"),
                };
                format!("The store's newest sample is {age} old, from {:.0}.", Time(end - 1))
            }));
            problems.extend(
                snapshot
                    .damage(recent)
                    .into_iter()
                    .map(|damage| format!("The answer is partial: {damage}.")),
            );
            replayed_at = now;
        }
        if !is_stored {
            watch.tick(now);
        }
        let mut rows: Vec<Row> = watch.gpus().map(|(name, gpu)| row(name, gpu)).collect();
        // A GPU that has stopped answering is not shown with its last figures.
        rows.retain(|row| is_stored || row.time >= Some(Time(now - MINUTE / 60)));
        rows.sort_by_key(|row| (row.host, row.index, row.gpu));
        if flags.watch && flags.output.format == Format::Table && io::stdout().is_terminal() {
            io::stdout().write_all(b"\x1b[H\x1b[J")?;
        }
        flags.output.rows(Listing::of(COLUMNS, &rows)?, |_| page(&rows, flags.watch))?;
        problems.iter().for_each(warn);
        match (flags.watch, rows.is_empty()) {
            (true, _) => std::thread::sleep(Duration::from_nanos(flags.nvml.interval as u64)),
            (false, true) if is_stored => break warn("The store has no GPU samples."),
            (false, true) => bail!("no GPU answered"),
            (false, false) => break,
        }
    }
    Ok(())
}

fn row<'a>(name: &'a str, gpu: &'a Gpu) -> Row<'a> {
    let (id, subject) = (&gpu.identity.id, gpu.subject(name));
    let reading = |field: Field| {
        if field.is_integer() {
            gpu.get(field).map(|value| value as i64).into()
        } else {
            gpu.get(field).into()
        }
    };
    Row {
        gpu: name,
        host: id.host.as_deref(),
        index: id.index,
        name: gpu.identity.card.as_deref(),
        time: gpu.newest_ns.map(Time),
        throttling: gpu
            .throttle
            .map(|reason| reason.name())
            .or(gpu.get(Field::ThrottleReasons).map(|_| "no")),
        models: subject.model,
        pods: subject.pod,
        processes: &gpu.processes,
        readings: Field::ALL
            .into_iter()
            .map(|field| (field.column().into(), reading(field)))
            .collect(),
        state: gpu,
    }
}

fn page(rows: &[Row], with_history: bool) -> Page {
    let header = [
        "Host",
        "Index",
        "Name",
        "Util",
        "Mem util",
        "Memory used",
        "Total",
        "Temp",
        "Power",
        "Throttling",
        "Models",
        "Recent util",
    ];
    let header = &header[..header.len() - usize::from(!with_history)];
    let cells = |row: &Row| {
        let whole = |field, unit: &str| {
            cell(row.state.get(field).map(|value| format!("{}{unit}", count(value.round() as u64))))
        };
        let recent: Vec<char> = row
            .state
            .utilisation()
            .rev()
            .take(SPARKS_SHOWN)
            .map(|pct| SPARKS[(pct * 0.0799) as usize])
            .collect();
        let slice =
            row.state.identity.id.mig.map(|slice| format!("/mig-{slice}")).unwrap_or_default();
        let cells = [
            cell(row.host),
            cell(row.index) + &slice,
            cell(row.name),
            whole(Field::Util, "%"),
            whole(Field::MemCopyUtil, "%"),
            whole(Field::VramUsed, " MiB"),
            whole(Field::VramTotal, " MiB"),
            whole(Field::Temp, " °C"),
            whole(Field::Power, " W"),
            cell(row.throttling),
            cell(row.models.as_ref()),
            recent.into_iter().rev().collect(),
        ];
        cells[..header.len()].to_vec()
    };
    let mut page = Page::default();
    if !rows.is_empty() {
        page.table(header, rows.iter().map(cells));
    }
    page
}

/// The time of the newest stored sample. Those from the future count only if there are no others.
fn newest_sample(snapshot: &Snapshot, now: i64) -> Result<Option<i64>> {
    let newest = snapshot.range(Table::GpuSamples).map(|range| range.until - 1);
    let hours = snapshot.hours(Table::GpuSamples).rev().map(Window::hour);
    for hour in hours.filter(|hour| newest > Some(now) && hour.since <= now) {
        let mut found = None;
        snapshot.samples(hour, false, |columns| {
            found = columns.times().iter().copied().filter(|&time| time <= now).max().max(found);
        })?;
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(newest)
}
