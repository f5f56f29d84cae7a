//! `demo`: the whole way of the data, on the bundled sample.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flate2::read::GzDecoder;
use gpublame_report::{MAIN_FILES, files};

use crate::cli::Serve;
use crate::commands::serve::Terms;
use crate::config::Config;
use crate::output::note;

const SAMPLE: [(&str, &[u8]); 2] = [
    ("/v1/traces", include_bytes!("../../../../../sample-data/traces.jsonl.gz")),
    ("/v1/metrics", include_bytes!("../../../../../sample-data/gpu.jsonl.gz")),
];

pub fn run(out: &Path, store: Option<PathBuf>, mut config: Config) -> Result<()> {
    // Simulated rows must not land in a real store that the environment happens to name.
    let from_environment = std::env::var_os("GPUBLAME_STORE").map(PathBuf::from);
    let named =
        std::env::args_os().any(|argument| argument.as_encoded_bytes().starts_with(b"--store"));
    let store = config.open(
        store
            .filter(|store| named || Some(store) != from_environment.as_ref())
            .unwrap_or_else(|| out.join("store")),
    )?;
    files::ensure_free(out, &MAIN_FILES)?;
    let store = store.for_simulation()?;
    config.suggest_store(store.root());
    let config = &config;

    let (done, sent) = std::sync::mpsc::channel();
    let any_port =
        Serve { grpc: "127.0.0.1:0".into(), http: "127.0.0.1:0".into(), ..Default::default() };
    let limits = gpublame_ingest::receiver::Limits {
        age_ns: i64::MAX,
        ahead_ns: i64::MAX,
        ..Default::default()
    };
    crate::commands::serve::receive(
        &store,
        config,
        &any_port,
        Terms { limits, token: None, tls: None },
        |_, http, _| {
            note(format!("Sending an hour of a simulated cluster over OTLP to {http}"));
            let sender = tokio::task::spawn_blocking(move || done.send(send(http)));
            Ok(async { drop(sender.await) })
        },
    )?;
    sent.recv()?.context("cannot send the sample")?;

    let query = config.default_query();
    let document = super::report::document(&store, config, &query, |_| None)?;
    let findings = super::report::write(document, &store, config, &query, out, "gpublame demo")?;
    super::analyze::page(&findings, &query.zone, config.command_flags()).print()?;
    note("");
    note(format!(
        "The data is simulated. Open {}, or go on with: gpublame breaches{}",
        out.join("index.html").display(),
        config.place_flags
    ));
    Ok(())
}

fn send(receiver: SocketAddr) -> Result<()> {
    let client = reqwest::blocking::Client::builder().no_proxy().build()?;
    for (path, requests) in SAMPLE {
        for request in BufReader::new(GzDecoder::new(requests)).lines() {
            let post = client
                .post(format!("http://{receiver}{path}"))
                .header("Content-Type", "application/json");
            post.body(request?).send()?.error_for_status()?;
        }
    }
    Ok(())
}
