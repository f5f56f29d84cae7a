//! The import from a server, an hour at a time.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gpublame_ingest::remote::{History, Outcome, Server, Source};
use gpublame_telemetry::text::{count, counted};
use gpublame_telemetry::time::{MINUTE, Time, Window};

use super::{Run, progress, stored};
use crate::cli::Import;
use crate::output::{note, warn};

/// Spans and samples may still reach a server so long after their time, so a younger hour is never done.
const LATE_NS: i64 = 15 * MINUTE;
/// Where there is no terminal for a bar, a line is written after so many hours or so much time.
const HOURS_A_LINE: usize = 24;
const TIME_A_LINE: Duration = Duration::from_secs(30);

impl Run<'_> {
    pub(super) fn server(
        &mut self,
        source: Source,
        server: &Server,
        window: Window,
        flags: &Import,
        headers: &[String],
    ) -> Result<()> {
        let name = server.name();
        // The headers and the address's credentials may choose the tenant.
        let origin =
            (source as u8, &flags.prometheus, &flags.jaeger, &flags.tempo, &flags.service, headers);
        let mut stretches = Vec::from_iter(History::stretches(window));
        let total = stretches.len();
        stretches.retain(|&stretch| !self.checkpoint.has((origin, stretch)));
        let resumed = total - stretches.len();
        if resumed > 0 {
            self.has_resumed = true;
            note(format!(
                "{name}: resuming; an earlier run stored {} of {}. --restart fetches them again.",
                count(resumed),
                counted(total, "hour")
            ));
        }

        let bar = progress(&name, Some(total as u64), "{msg} {wide_bar} {pos}/{len} hours {eta}")?;
        bar.set_position(resumed as u64);
        let mut history = History::new(source, server, &flags.service, &self.options);
        let (mut all, mut told, mut reached) = (Outcome::default(), Instant::now(), window.since);
        for (done, stretch) in (resumed + 1..).zip(stretches) {
            let wait = history.wait(stretch).as_secs();
            if wait > 0 {
                bar.suspend(|| {
                    note(format!(
                        "{name}: waiting {wait} s, until a search finds the latest traces."
                    ))
                });
            }
            let is_settled = stretch.until < Time::now().0 - LATE_NS;
            let outcome = history
                .fetch(stretch, &mut |batch| self.write(batch))
                .with_context(|| format!("what {name} gave is stored only in part"))?;
            let tally = &outcome.tally;
            if is_settled
                && outcome.is_whole()
                && !tally.lost_data()
                && tally.spans + tally.samples > 0
            {
                self.checkpoint.add((origin, stretch));
                self.checkpoint.save();
            }
            all.add(outcome);
            reached = stretch.since;
            if all.stopped.is_some() {
                break;
            }
            bar.inc(1);
            let is_due = done.is_multiple_of(HOURS_A_LINE) || told.elapsed() > TIME_A_LINE;
            if is_due && done < total && !io::stderr().is_terminal() {
                told = Instant::now();
                note(format!(
                    "{name}: {} of {}, up to {:.0}; {} so far.",
                    count(done),
                    counted(total, "hour"),
                    Time(stretch.until),
                    stored(&all.tally)
                ));
            }
        }
        bar.finish_and_clear();

        let causes = all.gaps.iter().chain(&all.stopped);
        let mut errors = Vec::from_iter(causes.map(|cause| format!("{name}: {cause}")));
        if errors.is_empty() && resumed == 0 && all.tally.spans + all.tally.samples == 0 {
            let span = format!("from {:.0} to {:.0}", Time(window.since), Time(window.until));
            // A service can be idle for a while, but a GPU's exporter never is.
            match source {
                Source::Prometheus => errors.push(format!("{name} has no series of a GPU {span}")),
                _ => warn(format!("{name} has no trace {span}.")),
            }
        }
        let mut lost = String::new();
        if all.gap_count > 0 {
            lost += &format!("; could not fetch {}", counted(all.gap_count, "part"));
        }
        if all.stopped.is_some() {
            lost += &format!("; the rest, from {:.0} on, was not fetched", Time(reached));
        }
        self.tell(&name, &all.tally, &errors, &lost);
        Ok(())
    }
}
