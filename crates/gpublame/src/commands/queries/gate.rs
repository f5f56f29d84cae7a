//! Turns a rate into an exit code. It passes or fails only where no doubt about the counts could change that.

use anyhow::Result;
use gpublame_analysis::findings::{Findings, Leeway};
use gpublame_telemetry::text::percent;

use crate::Exit;
use crate::cli::Gate;

impl Gate {
    /// Judges some findings.
    pub(super) fn judge(&self, findings: &Findings, printed: Result<()>) -> Result<()> {
        let rates = [findings.counts.breach_rate, findings.counts.failure_rate];
        self.after(rates, findings.leeway, printed)
    }

    /// A missed gate outranks one that cannot tell, and both outrank the trouble of printing, so that
    /// `| head` cannot open one.
    pub(super) fn after(
        &self,
        [breach_rate, failure_rate]: [Option<f64>; 2],
        leeway: Leeway,
        printed: Result<()>,
    ) -> Result<()> {
        let closed = [
            closed("breach", self.max_breach_rate, breach_rate, leeway),
            closed("failure", self.max_failure_rate, failure_rate, leeway),
        ];
        let worst = closed.into_iter().flatten().min_by_key(|exit| matches!(exit, Exit::Unsure(_)));
        worst.map_or(printed, |exit| Err(exit.into()))
    }
}

/// Why one gate does not open, if it is set and does not.
fn closed(what: &str, limit: Option<f64>, rate: Option<f64>, leeway: Leeway) -> Option<Exit> {
    let limit = limit?;
    let Some(rate) = rate else {
        return Some(Exit::Gate("there is no verification to measure".into()));
    };
    let (least, most) = leeway.around(rate);
    let measured = format!("the {what} rate is {}", percent(rate));
    if least > limit {
        return Some(Exit::Gate(format!("{measured}, above {}", percent(limit))));
    }
    (most > limit).then(|| {
        Exit::Unsure(format!(
            "{measured} in the stored traces. With what they may lack it lies between {} and {}, and the limit is {}",
            percent(least),
            percent(most),
            percent(limit)
        ))
    })
}
