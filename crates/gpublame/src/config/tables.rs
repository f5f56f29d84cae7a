//! The config's tables for the receiver, the diagnosis, the store and reports.

use std::num::{NonZeroU16, NonZeroU32};
use std::time::Duration;

use gpublame_ingest::receiver::Limits;
use gpublame_store::{Compaction, FlushPolicy};
use gpublame_telemetry::time::SECOND;
use serde::{Deserialize, Deserializer};

use super::{duration, parsed};
use crate::cli::values::{self, Period};

fn or(ns: Option<i64>, standard: Duration) -> Duration {
    ns.map_or(standard, |ns| Duration::from_nanos(ns as u64))
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Serve {
    max_request_mib: Option<NonZeroU16>,
    max_connections: Option<NonZeroU16>,
    max_log_mib: Option<NonZeroU32>,
    #[serde(deserialize_with = "duration")]
    client_timeout: Option<i64>,
    #[serde(deserialize_with = "duration")]
    pub max_age: Option<i64>,
    #[serde(deserialize_with = "duration")]
    max_ahead: Option<i64>,
    #[serde(deserialize_with = "duration")]
    flush_interval: Option<i64>,
    #[serde(deserialize_with = "duration")]
    scrape_interval: Option<i64>,
    #[serde(deserialize_with = "duration")]
    scrape_timeout: Option<i64>,
    #[serde(deserialize_with = "duration")]
    settle: Option<i64>,
}

impl Serve {
    pub fn limits(&self) -> Limits {
        let standard = Limits::default();
        Limits {
            request_bytes: self
                .max_request_mib
                .map_or(standard.request_bytes, |mib| usize::from(mib.get()) << 20),
            connections: self
                .max_connections
                .map_or(standard.connections, |most| most.get().into()),
            client_time: or(self.client_timeout, standard.client_time),
            age_ns: self.max_age.unwrap_or(standard.age_ns),
            ahead_ns: self.max_ahead.unwrap_or(standard.ahead_ns),
        }
    }

    pub fn flush_policy(&self, store: &gpublame_store::Store) -> FlushPolicy {
        let standard = FlushPolicy::standard(store);
        let log_bytes =
            self.max_log_mib.map_or(standard.log_bytes, |mib| u64::from(mib.get()) << 20);
        FlushPolicy { interval: or(self.flush_interval, standard.interval), log_bytes, ..standard }
    }

    pub fn scrape_interval(&self, flag: Option<i64>) -> Duration {
        or(flag.or(self.scrape_interval).map(|ns| ns.max(SECOND / 10)), Duration::from_secs(5))
    }

    pub fn scrape_timeout(&self) -> Duration {
        or(self.scrape_timeout, Duration::from_secs(4))
    }

    pub fn settle_ns(&self) -> i64 {
        self.settle.unwrap_or(gpublame_watch::SETTLE_NS)
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Diagnosis {
    enabled: Option<bool>,
    #[serde(deserialize_with = "duration")]
    wait: Option<i64>,
    #[serde(deserialize_with = "duration")]
    interval: Option<i64>,
    #[serde(deserialize_with = "duration")]
    timeout: Option<i64>,
    max_memory_mib: Option<NonZeroU32>,
}

impl Diagnosis {
    pub fn is_enabled(&self) -> bool {
        self.enabled.unwrap_or(true)
    }

    pub fn wait(&self) -> Duration {
        or(self.wait, Duration::from_secs(20))
    }

    pub fn interval(&self) -> Duration {
        or(self.interval, Duration::from_secs(60))
    }

    pub fn timeout(&self) -> Duration {
        or(self.timeout, Duration::from_secs(120))
    }

    pub fn memory_bytes(&self) -> u64 {
        u64::from(self.max_memory_mib.map_or(1024, NonZeroU32::get)) << 20
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Store {
    #[serde(deserialize_with = "period")]
    pub retention: Option<Period>,
    #[serde(deserialize_with = "duration")]
    grace: Option<i64>,
}

fn period<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Period>, D::Error> {
    parsed(from, values::period)
}

impl Store {
    /// A compaction that keeps everything.
    pub fn compaction(&self, store: &gpublame_store::Store) -> Compaction {
        let standard = Compaction::standard(store);
        Compaction { grace: or(self.grace, standard.grace), ..standard }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Report {
    #[serde(deserialize_with = "trace_url")]
    pub trace_url: Option<String>,
    /// It has no `/` at its end.
    #[serde(deserialize_with = "base_url")]
    pub base_url: Option<String>,
    /// The folder that is served there.
    pub folder: Option<std::path::PathBuf>,
    pub webhook: Option<String>,
    pub webhook_format: Option<gpublame_watch::notify::Format>,
}

/// An address goes into pages and messages that are passed around, so it may neither run a script nor hold a password.
fn plain_address(text: &str) -> Result<&str, &'static str> {
    let is_plain = reqwest::Url::parse(text).is_ok_and(|url| {
        ["http", "https"].contains(&url.scheme())
            && url.username().is_empty()
            && url.password().is_none()
    });
    is_plain.then_some(text).ok_or("expected an http or https address with no user or password")
}

fn base_url<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    parsed(from, |text| plain_address(text).map(|text| text.trim_end_matches('/').to_owned()))
}

fn trace_url<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    parsed(from, |text| {
        plain_address(text).map(|text| match text.contains("{trace_id}") {
            true => text.to_owned(),
            false => format!("{}/trace/{{trace_id}}", text.trim_end_matches('/')),
        })
    })
}
