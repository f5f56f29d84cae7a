//! Reads dcgm-exporter's page, from every address that a target's name has.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use gpublame_telemetry::Batch;
use gpublame_telemetry::text::with_causes;
use gpublame_telemetry::time::{MILLISECOND, Time};
use reqwest::{Client, Url, redirect};

use crate::gpu::prometheus_text;
use crate::{Options, Rows, Tally};

/// The most addresses of one name, the most that are asked at once, and the largest page.
const MAX_ADDRESSES: usize = 2000;
const AT_ONCE: usize = 64;
const MAX_PAGE: usize = 8 << 20;
/// dcgm-exporter's own.
const PORT: u16 = 9400;

/// What one address gave.
#[derive(Debug)]
pub struct Scrape {
    /// The address, without credentials.
    pub target: String,
    /// The samples and what was left out of them, or why there are none.
    pub outcome: Result<(Batch, Tally), String>,
}

/// The targets, and a connection to each address.
#[derive(Debug)]
pub struct Scraper {
    urls: Vec<Url>,
    timeout: Duration,
    clients: BTreeMap<(usize, SocketAddr), Client>,
}

fn parse(text: &str) -> Option<Url> {
    let mut url =
        Url::parse(&if text.contains("://") { text.into() } else { format!("http://{text}") })
            .ok()?;
    if !text.contains(':') {
        url.set_port(Some(PORT)).ok()?;
    }
    if url.path() == "/" {
        url.set_path("/metrics");
    }
    ["http", "https"].contains(&url.scheme()).then_some(url)
}

fn authority(url: &Url) -> String {
    format!(
        "{}:{}",
        url.host_str().unwrap_or_default(),
        url.port_or_known_default().unwrap_or(PORT)
    )
}

/// A host that has both kinds of address would otherwise be read twice.
fn one_family(all: impl Iterator<Item = SocketAddr>) -> Vec<SocketAddr> {
    let all: BTreeSet<SocketAddr> = all.collect();
    let has_v4 = all.iter().any(SocketAddr::is_ipv4);
    all.into_iter().filter(|address| address.is_ipv4() == has_v4).collect()
}

impl Scraper {
    /// A target is a URL, `HOST:PORT` or `HOST`.
    pub fn new(targets: &[String], timeout: Duration) -> Result<Scraper, String> {
        let urls = targets
            .iter()
            .map(|text| parse(text))
            .collect::<Option<_>>()
            .ok_or("--scrape takes a URL such as http://localhost:9400/metrics")?;
        Ok(Scraper { urls, timeout, clients: BTreeMap::new() })
    }

    /// Looks the names up anew, and asks every address once. Each answer is handed on as it comes.
    pub async fn scrape(&mut self, mut take: impl FnMut(Scrape)) {
        let timeout = self.timeout;
        let look_up = |name: String| async move {
            match tokio::time::timeout(timeout, tokio::net::lookup_host(name)).await {
                Ok(Ok(addresses)) => Some(one_family(addresses))
                    .filter(|all| all.len() <= MAX_ADDRESSES)
                    .ok_or(format!("its name has more than {MAX_ADDRESSES} addresses")),
                Ok(Err(cause)) => Err(cause.to_string()),
                Err(_) => Err("looking its name up timed out".into()),
            }
        };
        let names: Vec<String> = self.urls.iter().map(authority).collect();
        let found: Vec<_> = stream::iter(names).map(look_up).buffered(AT_ONCE).collect().await;
        let mut addresses = Vec::new();
        for (at, found) in found.into_iter().enumerate() {
            match found {
                Ok(own) => addresses.extend(own.into_iter().map(|address| (at, address))),
                Err(cause) => {
                    take(Scrape { target: authority(&self.urls[at]), outcome: Err(cause) })
                }
            }
        }
        self.ask(&addresses, take).await;
    }

    async fn ask(&mut self, addresses: &[(usize, SocketAddr)], mut take: impl FnMut(Scrape)) {
        let mut before = std::mem::take(&mut self.clients);
        let mut requests = Vec::new();
        for &(at, address) in addresses {
            let url = self.urls[at].clone();
            let name = url.host_str().unwrap_or_default();
            let builder = || {
                Client::builder()
                    .resolve(name, address)
                    .no_proxy()
                    .redirect(redirect::Policy::none())
                    .timeout(self.timeout)
            };
            let client = before.remove(&(at, address)).map_or_else(
                || builder().tls_built_in_root_certs(url.scheme() == "https").build(),
                Ok,
            );
            self.clients.extend(client.iter().map(|client| ((at, address), client.clone())));
            // A page that names no host is its target's.
            let host = if addresses.iter().filter(|other| other.0 == at).count() == 1 {
                name.to_owned()
            } else {
                address.ip().to_string()
            };
            let target = format!(
                "{address}{}",
                Some(url.path()).filter(|path| *path != "/metrics").unwrap_or_default()
            );
            requests.push(async move {
                let at = Some(Time::now().0 / MILLISECOND * MILLISECOND);
                let outcome = fetch(client, url).await.and_then(|page| {
                    read(&page, &Options { host: Some(host), at, ..Options::default() })
                });
                Scrape { target, outcome }
            });
        }
        let mut answers = stream::iter(requests).buffer_unordered(AT_ONCE);
        while let Some(scrape) = answers.next().await {
            take(scrape);
        }
    }
}

async fn fetch(client: reqwest::Result<Client>, url: Url) -> Result<Vec<u8>, String> {
    let explain = |error: reqwest::Error| {
        if error.is_timeout() { "it timed out".into() } else { with_causes(&error.without_url()) }
    };
    let mut answer = client
        .map_err(explain)?
        .get(url)
        .header("Accept", "text/plain")
        .send()
        .await
        .map_err(explain)?;
    if !answer.status().is_success() {
        return Err(format!("it answers {}", answer.status()));
    }
    let mut page = Vec::new();
    while let Some(piece) = answer.chunk().await.map_err(explain)? {
        page.extend_from_slice(&piece);
        if page.len() > MAX_PAGE {
            return Err(format!("its page is larger than {} MiB", MAX_PAGE >> 20));
        }
    }
    Ok(page)
}

fn read(page: &[u8], options: &Options) -> Result<(Batch, Tally), String> {
    let mut rows = Rows::new(options);
    for line in String::from_utf8_lossy(page).lines() {
        if !matches!(prometheus_text::read_line(line, &mut rows), Ok(Ok(()))) {
            rows.reject_point("a line that cannot be read");
        }
    }
    match rows.take() {
        samples if samples.is_empty() => Err("its page has no metric of a GPU".into()),
        samples => Ok((samples, rows.tally)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn every_address_of_a_name_is_asked_and_one_that_is_down_stops_no_other() {
        let first = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = first.local_addr().unwrap().port();
        let second = tokio::net::TcpListener::bind(("127.0.0.2", port)).await.unwrap();
        let _never_answers = std::net::TcpListener::bind(("127.0.0.3", port)).unwrap();
        for listener in [first, second] {
            tokio::spawn(
                axum::serve(
                    listener,
                    axum::Router::new().fallback(async || "DCGM_FI_DEV_GPU_UTIL{gpu=\"0\"} 7\n"),
                )
                .into_future(),
            );
        }
        let found = ["127.0.0.2", "[::1]", "127.0.0.1", "127.0.0.3"]
            .map(|ip| format!("{ip}:{port}").parse().unwrap());
        let addresses: Vec<_> =
            one_family(found.into_iter()).into_iter().map(|address| (0, address)).collect();
        let (mut scraper, mut seen) = (
            Scraper::new(&[format!("exporters.test:{port}")], Duration::from_secs(3)).unwrap(),
            Vec::new(),
        );
        scraper
            .ask(&addresses, |scrape| {
                seen.push(scrape.outcome.map(|(rows, _)| rows.samples[0].id.name().unwrap()))
            })
            .await;
        seen.sort();
        assert_eq!(
            seen,
            [Ok("127.0.0.1/0".into()), Ok("127.0.0.2/0".into()), Err("it timed out".into())]
        );
    }
}
