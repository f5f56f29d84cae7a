//! The values of flags, which the config shares.

use gpublame_telemetry::TraceId;

pub fn trace_id(text: &str) -> Result<TraceId, &'static str> {
    TraceId::from_hex(&text.trim().replace('-', "")).ok_or("a trace id is up to 32 hex digits")
}

/// `0.01` or `1%`.
pub fn share(text: &str) -> Result<f64, &'static str> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let share = number.trim().parse::<f64>().ok().map(|number| number / whole);
    share.filter(|share| (0.0..=1.0).contains(share)).ok_or("expected a share such as 0.01 or 1%")
}

/// A bare 99 can only be a percentage.
pub fn objective(text: &str) -> Result<f64, &'static str> {
    share(text)
        .or_else(|_| share(&format!("{text}%")))
        .map_err(|_| "expected a share such as 0.99 or 99%")
}

/// As a share, but a percentage may be above 100.
pub fn slowdown(text: &str) -> Result<f64, &'static str> {
    let percent = text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    percent
        .filter(|percent| (0.0..1e6).contains(percent))
        .map_or_else(|| share(text), |it| Ok(it / 100.0))
}

pub fn sample_rate(text: &str) -> Result<f64, &'static str> {
    share(text)
        .ok()
        .filter(|&rate| rate > 0.0)
        .ok_or("expected the share that is kept, such as 0.1 or 10%")
}

pub fn interval(text: &str) -> Result<i64, String> {
    let ns = gpublame_telemetry::time::parse_duration(text).map_err(|error| error.to_string())?;
    if ns >= 100_000_000 { Ok(ns) } else { Err("the shortest interval is 100ms".into()) }
}

/// How long data is kept.
#[derive(Debug, Clone, Copy)]
pub struct Period {
    pub ns: i64,
    /// Whether it was written in minutes or a smaller unit, as `3m` for three months is.
    pub is_in_minutes: bool,
}

pub fn period(text: &str) -> Result<Period, String> {
    let ns = gpublame_telemetry::time::parse_duration(text).map_err(|error| error.to_string())?;
    let span: jiff::Span = text.trim().parse().unwrap_or_default();
    Ok(Period {
        ns,
        is_in_minutes: span.get_weeks() == 0 && span.get_days() == 0 && span.get_hours() == 0,
    })
}
