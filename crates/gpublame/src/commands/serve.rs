//! `serve`: the receiver, from replaying the log to flushing it.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use gpublame_ingest::Options;
use gpublame_ingest::receiver::{Intake, Limits, Receiver, Tls};
use gpublame_ingest::remote::{Follower, Server, header_lines};
use gpublame_ingest::scrape::Scraper;
use gpublame_store::{Store, Writer};
use gpublame_telemetry::text::counted;
use gpublame_watch::Watch;
use gpublame_watch::notify::Outbox;

use super::alerting::{Alerting, Diagnoser, Memory};
use super::live::{Live, lock};
use crate::Exit;
use crate::cli::Serve;
use crate::config::Config;
use crate::output::{note, warn};

/// The folder of the alerts that outlive a restart, in the log's own folder or else in the store.
const ALERTS: &str = "alerts";

/// The receiver's addresses, credentials and limits.
pub struct Terms {
    pub limits: Limits,
    pub token: Option<String>,
    pub tls: Option<Tls>,
}

pub fn run(store: &Store, config: &Config, flags: &Serve) -> Result<()> {
    let store =
        match &flags.log_dir {
            Some(folder) => store.clone().with_log_folder(folder.clone()),
            None if store.is_remote() => return Err(Exit::Usage(
                "a store in a bucket needs --log-dir: a local folder that outlives this process"
                    .into(),
            )
            .into()),
            None => store.clone(),
        };
    let usage = |flag: &'static str| move |cause: String| Exit::Usage(format!("{flag}: {cause}"));
    let scraper =
        Scraper::new(&flags.scrape, config.serve.scrape_timeout()).map_err(Exit::Usage)?;
    header_lines(&flags.header).map_err(anyhow::Error::msg)?;
    let prometheus = flags
        .prometheus
        .as_ref()
        .map(|url| Server::new(url, &flags.header, note))
        .transpose()
        .map_err(usage("--prometheus"))?;
    let members = if flags.alertmanager.is_empty() {
        &config.alerts.alertmanager
    } else {
        &flags.alertmanager
    };
    let alertmanagers =
        members.iter().map(|url| Outbox::alertmanager(url).map_err(usage("--alertmanager")));
    let webhook = flags
        .webhook
        .as_ref()
        .or(config.alerts.webhook.as_ref())
        .map(|url| Outbox::webhook(url).map_err(usage("--webhook")))
        .map(|outbox| outbox.map(|it| it.with_format(config.alerts.webhook_format)));
    let outboxes: Vec<Outbox> = alertmanagers.chain(webhook).collect::<Result<_, _>>()?;
    let tls = flags
        .tls_cert
        .as_ref()
        .zip(flags.tls_key.as_ref())
        .map(|(certificate, key)| Tls::load(certificate, key))
        .transpose()
        .map_err(|cause| anyhow!(cause))?;
    let terms = Terms {
        limits: config.serve.limits(),
        token: super::token(flags.token_file.as_deref())?,
        tls,
    };
    let (has_token, has_tls) = (terms.token.is_some(), terms.tls.is_some());
    if !has_token && !flags.allow_unauthenticated {
        [&flags.grpc, &flags.http].into_iter().try_for_each(|address| ensure_loopback(address))?;
    }
    // If the limit on open files cannot be raised, connections wait for a free descriptor.
    let _ = rlimit::increase_nofile_limit(terms.limits.connections as u64 + 8192);

    let mut alerting = None;
    let served = receive(&store, config, flags, terms, |grpc, http, (live, intake)| {
        // Signals are caught before the addresses are printed, so that none can come too early.
        let stop = super::stop_signal()?;
        note(format!(
            "Receiving OTLP into {}: gRPC on {grpc}, HTTP on {http}",
            store.root().display()
        ));
        match (grpc.ip().is_loopback() && http.ip().is_loopback(), has_token, has_tls) {
            (false, false, _) => {
                warn("Anyone who reaches these ports can write to the store; see --token-file.")
            }
            (false, true, false) => {
                warn("The token crosses the network in the clear; see --tls-cert.")
            }
            _ => {}
        }
        let (scheme, host) = (if has_tls { "https" } else { "http" }, gethostname::gethostname());
        let link = format!("{scheme}://{}:{}/metrics", host.display(), http.port());
        alerting = Some(Alerting::start(
            live.clone(),
            outboxes.into_iter().map(|outbox| outbox.with_link(&link)).collect(),
            Memory::open(&flags.log_dir.as_deref().unwrap_or(store.root()).join(ALERTS)),
            Diagnoser::new(&store, config, flags),
        ));
        live.poll(
            intake,
            (!flags.scrape.is_empty()).then_some(scraper),
            prometheus.map(Follower::new),
            config.serve.scrape_interval(flags.scrape_interval),
        );
        Ok(stop)
    });
    alerting.iter().for_each(|alerting| lock(alerting).tick());
    served?;
    note("Stopped. Everything that was acknowledged is in Parquet.");
    Ok(())
}

/// An address that does not resolve passes, since binding it fails with a better message.
fn ensure_loopback(address: &str) -> Result<(), Exit> {
    if address
        .to_socket_addrs()
        .into_iter()
        .flatten()
        .all(|it| it.ip().to_canonical().is_loopback())
    {
        return Ok(());
    }
    Err(Exit::Usage(format!(
        "anyone who reaches {address} could write to the store and raise alerts. Give a token with \
         --token-file or GPUBLAME_TOKEN, or accept that with --allow-unauthenticated"
    )))
}

/// Receives until the future from `started`, which gets the two addresses, completes. Then it flushes.
pub fn receive<F>(
    store: &Store,
    config: &Config,
    flags: &Serve,
    terms: Terms,
    started: impl FnOnce(SocketAddr, SocketAddr, (&Arc<Live>, &Arc<Intake>)) -> Result<F>,
) -> Result<()>
where
    F: Future<Output = ()> + Send + 'static,
{
    let runtime = tokio::runtime::Runtime::new()?;
    let receiver = runtime.block_on(Receiver::bind(&flags.grpc, &flags.http))?;
    let writer = Arc::new(Writer::start(store, config.serve.flush_policy(store), now_and_then())?);
    if writer.replayed() > 0 {
        note(format!("Recovered {} from the log.", counted(writer.replayed(), "row")));
    }
    let mut query = config.default_query();
    query.budget_ns = flags.budget.unwrap_or(query.budget_ns);
    let live = Arc::new(Live::new(
        Watch::new(&query, &config.alerts, config.serve.settle_ns())
            .with_key(store.key())
            .with_objectives(&config.objectives_beside(&query)),
        writer.clone(),
    ));
    live.recall(store.clone());
    let options =
        Options { filter: super::keys::attribute_filter(store, config)?, ..Default::default() };
    let names = super::names::screen(store, config);
    let intake = Arc::new(Intake::new(
        writer.clone(),
        options,
        names,
        terms.limits,
        terms.token,
        live.clone(),
    ));
    let served = runtime.block_on(async {
        let (grpc, http) = receiver.addresses()?;
        let stop = started(grpc, http, (&live, &intake))?;
        receiver.run(intake, terms.tls, stop).await;
        Ok(())
    });
    runtime.shutdown_background();
    writer.close().context("the last rows stay in the log, and the next start flushes them")?;
    served
}

/// Warns of the store's errors, of which a full disk gives one for each request.
fn now_and_then() -> impl Fn(&gpublame_store::Error) {
    const PAUSE: Duration = Duration::from_secs(30);
    let last = Mutex::new(None::<Instant>);
    move |error| {
        let mut last = last.lock().unwrap_or_else(PoisonError::into_inner);
        if matches!(error, gpublame_store::Error::Damaged { .. })
            || last.is_none_or(|last| last.elapsed() >= PAUSE)
        {
            *last = Some(Instant::now());
            warn(error.to_string());
        }
    }
}
