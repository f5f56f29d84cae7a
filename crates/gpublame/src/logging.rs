//! The log of the commands that run for months: a line for each message, with its time and its level.

use std::fmt;
use std::io;

use gpublame_telemetry::time::Time;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::cli::LogFormat;

/// From now on, notes and warnings go through `tracing`.
pub fn start(format: LogFormat) {
    // If standard error is closed, there is nobody to tell.
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.with_target(false).boxed(),
        LogFormat::Json => lines.event_format(Json).boxed(),
    };
    // The messages of libraries may quote addresses that hold secrets.
    let own = Targets::new().with_target("gpublame", Level::INFO);
    tracing_subscriber::registry().with(lines).with(own).init();
}

/// One object a line, with the keys that `tracing-subscriber` gives a flattened event.
struct Json;

struct Fields(serde_json::Value);

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.0[field.name()] = format!("{value:?}").into();
    }
}

impl<S, N> FormatEvent<S, N> for Json
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<S, N>, mut out: Writer, event: &Event) -> fmt::Result {
        let level = event.metadata().level().as_str();
        let mut fields = Fields(serde_json::json!({"timestamp": Time::now(), "level": level}));
        event.record(&mut fields);
        writeln!(out, "{}", fields.0)
    }
}
