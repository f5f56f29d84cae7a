//! `agent`: samples until it is stopped.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use gpublame_agent::{Destination, Driver, Exporter, Sampler};
use gpublame_telemetry::text::counted;
use gpublame_telemetry::time::{MILLISECOND, Time};

use crate::cli::{Agent, Nvml};
use crate::output::{note, warn};

impl Nvml {
    pub fn host(&self) -> String {
        self.host
            .clone()
            .unwrap_or_else(|| gethostname::gethostname().to_string_lossy().into_owned())
    }
}

pub fn run(flags: &Agent) -> Result<()> {
    let authorities = flags
        .tls_ca
        .as_ref()
        .map(|path| std::fs::read(path).with_context(|| format!("cannot read {}", path.display())))
        .transpose()?;
    let destination = Destination {
        endpoint: flags.endpoint.clone(),
        token: super::token(flags.token_file.as_deref())?,
        authorities,
    };
    let (driver, host) = (Driver::load(flags.nvml.nvml_lib.as_deref())?, flags.nvml.host());
    let mut sampler = Sampler::new(&driver, &host)?;
    if sampler.count() == 0 {
        bail!("the NVIDIA driver shows no GPU");
    }
    let exporter = Exporter::new(&destination, &host, warn)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut stop = std::pin::pin!(super::stop_signal()?);
        note(format!(
            "Sending {} of {host} to {}",
            counted(sampler.count(), "GPU"),
            destination.name()
        ));
        let mut ticks = tokio::time::interval(Duration::from_nanos(flags.nvml.interval as u64));
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
        loop {
            tokio::select! { _ = ticks.tick() => {} () = &mut stop => return anyhow::Ok(()) }
            exporter.send(&sampler.sample(Time::now().0 / MILLISECOND * MILLISECOND, warn))?;
        }
    })?;
    match exporter.finish() {
        0 => Ok(()),
        unsent => bail!("the samples of {} could not be sent", counted(unsent, "moment")),
    }
}
