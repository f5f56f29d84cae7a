//! `diagnose`, which `serve` starts: the largest incident of some minutes, within bounds on time and memory.

use std::io::{self, Write};
use std::time::{Duration, Instant};
use std::{fs, process, thread};

use anyhow::{Context, Result};
use gpublame_analysis::findings::Incident;
use gpublame_analysis::{Query, Session};
use gpublame_store::Store;
use gpublame_telemetry::text::count;
use gpublame_watch::Diagnosis;

use super::alerting::Request;
use crate::config::Config;
use crate::output::note;

/// The time and the memory are checked this often.
const CHECK: Duration = Duration::from_millis(10);
/// At this niceness the analysis gets a tenth of a core that the receiver wants too.
const NICENESS: i32 = 10;

pub fn run(store: Store, config: &Config) -> Result<()> {
    let line = io::stdin().lines().next().transpose()?.unwrap_or_default();
    let request: Request = serde_json::from_str(&line).context("only `serve` runs this command")?;
    keep_within(request.timeout, request.memory_bytes);

    let store =
        request.log_folder.clone().map(Into::into).into_iter().fold(store, Store::with_log_folder);
    let standard = config.default_query();
    let budget_ns = request.budget_ns.unwrap_or(standard.budget_ns);
    let query = Query { window: request.window, budget_ns, ..standard };
    let session = Session::open(&store, &query)?;
    let findings = session.findings()?;
    let size = |incident: &Incident| match request.is_of_failures {
        true => incident.size(),
        false => incident.breaches,
    };
    // A verification that fails late is a breach, so an alert on failures counts both.
    let rank = |it: &&Incident| (request.is_of_failures && !it.everyday, size(it));
    let incident = findings.incidents.iter().filter(|it| size(it) > 0).max_by_key(rank);
    let incident = incident.context("the analysis finds no incident in those minutes")?;

    let diagnosis = Diagnosis {
        summary: incident.title(),
        stage: incident.stage.clone(),
        model: incident.model.clone(),
        replica: incident.replica.clone(),
        gpu: incident.gpu.clone(),
        cause: incident.cause.name().into(),
        reason: incident.reason.map(|reason| reason.name().into()),
        confidence: incident.confidence.name().into(),
        evidence: incident.evidence.clone(),
        next_step: incident.next_step.clone(),
        extent: format!(
            "{} of {} recent {}",
            count(size(incident)),
            count(findings.incidents.iter().map(size).sum::<usize>()),
            if request.is_of_failures { "breaches and failures" } else { "breaches" }
        ),
        explain: Some(format!(
            "gpublame explain {}{}",
            incident.worst_trace_id, request.command_flags
        )),
        page: None,
        is_update: false,
    };
    // The diagnosis stands even if its page then meets a bound, so it is given once without the page.
    writeln!(io::stdout(), "{}", serde_json::to_string(&diagnosis)?)?;
    let page =
        super::live_pages::write(&store, config, &session, &query, &request, incident.number)?;
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&Diagnosis { page, ..diagnosis })?)?)
}

/// Ends the process past either bound, or once `serve` has gone. The cache survives that as it does a kill.
#[allow(unsafe_code)]
fn keep_within(timeout: Duration, memory_bytes: u64) {
    fn give_up(why: &str) -> ! {
        note(format!("the analysis {why}"));
        process::exit(1)
    }
    let start = Instant::now();
    let check = move || {
        if start.elapsed() > timeout {
            give_up("took longer than `timeout` under [diagnosis]");
        }
        if own_memory_bytes() > Some(memory_bytes) {
            let mib = memory_bytes >> 20;
            give_up(&format!("needed more than {mib} MiB; see `max_memory_mib` under [diagnosis]"));
        }
    };
    thread::spawn(move || {
        loop {
            check();
            thread::sleep(CHECK);
        }
    });
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        give_up("is no longer waited for")
    });
    // On Linux this holds for the calling thread and for those that it starts, so the two above stay prompt.
    // SAFETY: the call takes only numbers. If it fails, the analysis runs at the usual priority.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, NICENESS) };
}

/// The memory in use, without the program's own pages. A limit on address space would count reservations too.
fn own_memory_bytes() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?;
    Some(kib.trim_end_matches("kB").trim().parse::<u64>().ok()? << 10)
}
