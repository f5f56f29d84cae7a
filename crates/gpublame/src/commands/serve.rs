//! `serve`: the receiver, from replaying the log to flushing it.

use std::future::Future;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use gpublame_ingest::Options;
use gpublame_ingest::receiver::Receiver;
use gpublame_store::{Store, Writer};
use gpublame_telemetry::door::Door;
use gpublame_telemetry::text::counted;
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::Serve;
use crate::config::Config;
use crate::output::{note, warn};

pub fn run(store: &Store, config: &Config, flags: &Serve) -> Result<()> {
    receive(store, config, flags, |grpc, http| {
        // Installed before the addresses are told, so that no signal can come too early.
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        note(format!(
            "Receiving OTLP into {}: gRPC on {grpc}, HTTP on {http}",
            store.root().display()
        ));
        Ok(async move {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        })
    })?;
    note("Stopped. Everything that was acknowledged is in Parquet.");
    Ok(())
}

/// Receives until the future that `started` makes of the two addresses is ready, and then flushes.
pub fn receive<F>(
    store: &Store,
    config: &Config,
    flags: &Serve,
    started: impl FnOnce(SocketAddr, SocketAddr) -> Result<F>,
) -> Result<()>
where
    F: Future<Output = ()> + Send + 'static,
{
    let runtime = tokio::runtime::Runtime::new()?;
    let receiver = runtime.block_on(Receiver::bind(&flags.grpc, &flags.http))?;
    let writer = Arc::new(Writer::start(store, config.flush_policy(store), |error| {
        warn(error.to_string())
    })?);
    if writer.replayed() > 0 {
        note(format!("Recovered {} from the log.", counted(writer.replayed(), "row")));
    }
    let options = Options { door: Door::new(&config.attributes), ..Default::default() };
    let served = runtime.block_on(async {
        let (grpc, http) = receiver.addresses()?;
        anyhow::Ok(
            receiver.run(writer.clone(), options, config.limits(), started(grpc, http)?).await?,
        )
    });
    // This waits for the requests that are being stored, and so for the last users of the writer.
    drop(runtime);
    let writer = Arc::into_inner(writer)
        .context("a request outlived the receiver; its rows are safe in the log")?;
    writer.close().context("the last rows stay in the log, where queries see them")?;
    served
}
