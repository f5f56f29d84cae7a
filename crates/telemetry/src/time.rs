//! Instants (nanoseconds since 1970, UTC), windows, and how people spell them.

use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Nanoseconds in a millisecond.
pub const MILLISECOND: i64 = 1_000_000;
/// Nanoseconds in a second.
pub const SECOND: i64 = 1_000 * MILLISECOND;
/// Nanoseconds in a minute.
pub const MINUTE: i64 = 60 * SECOND;
/// Nanoseconds in an hour.
pub const HOUR: i64 = 60 * MINUTE;
/// Nanoseconds in a day.
pub const DAY: i64 = 24 * HOUR;

/// Text that is not a time, a duration or a zone.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum TimeError {
    #[error(
        "`{0}` is not a time; write 2026-03-10T09:00:00Z, 2026-03-10, yesterday, today, now or -2h"
    )]
    Instant(String),
    #[error(
        "`{0}` is not a duration; write a number above zero with its unit, such as 8s, 250ms, 15m, 2h or 7d"
    )]
    Duration(String),
    #[error(
        "`{0}` is not a time zone; write UTC, a name such as Europe/Berlin, or an offset such as +02:00"
    )]
    Zone(String),
    #[error(
        "`{0}` happens twice or never in that zone, because the clocks changed; add its offset"
    )]
    Ambiguous(String),
}

/// An instant that serialises as RFC 3339 in UTC.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub i64);

impl Time {
    /// The present.
    pub fn now() -> Time {
        Time(nanos(Timestamp::now()))
    }

    /// The instant in jiff's terms.
    pub fn timestamp(self) -> Timestamp {
        // Every i64 lies within jiff's range of years.
        Timestamp::from_nanosecond(self.0.into()).unwrap_or_default()
    }

    /// Formats the instant, in the manner of `strftime`, as a clock in `zone` shows it.
    pub fn format(self, zone: &TimeZone, pattern: &str) -> String {
        self.timestamp().to_zoned_datetime(zone.clone()).strftime(pattern).to_string()
    }
}

impl std::fmt::Display for Time {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.timestamp().fmt(f)
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Time, D::Error> {
        Timestamp::deserialize(from).map(|timestamp| Time(nanos(timestamp)))
    }
}

/// A half-open time range.
#[derive(
    Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Window {
    /// The first instant in it.
    pub since: i64,
    /// The first instant after it.
    pub until: i64,
}

impl Window {
    /// All time.
    pub const ALL: Window = Window { since: i64::MIN, until: i64::MAX };

    /// The hour with this number, counted from 1970.
    pub fn hour(hour: i64) -> Window {
        Window { since: hour.saturating_mul(HOUR), until: (hour + 1).saturating_mul(HOUR) }
    }

    /// Whether the instant is inside.
    #[inline]
    pub fn contains(self, ns: i64) -> bool {
        self.since <= ns && (ns < self.until || self.until == i64::MAX)
    }

    /// The part that lies in both. It is empty if they do not meet.
    pub fn intersect(self, other: Window) -> Window {
        Window { since: self.since.max(other.since), until: self.until.min(other.until) }
    }

    /// The window with a margin on both sides.
    pub fn widened(self, ns: i64) -> Window {
        Window { since: self.since.saturating_sub(ns), until: self.until.saturating_add(ns) }
    }

    /// Its length, or 0 if it is empty.
    #[inline]
    pub fn length(self) -> i64 {
        self.until.saturating_sub(self.since).max(0)
    }

    /// The numbers of the hours that it touches.
    pub fn hours(self) -> std::ops::RangeInclusive<i64> {
        hour_of(self.since)..=hour_of(self.until.saturating_sub(1))
    }
}

/// Formats it as `09:12 to 09:16`, with the date unless it and `within` lie in the same single day.
pub fn stretch(start: Time, end: Time, zone: &TimeZone, within: Option<(Time, Time)>) -> String {
    let date = |time: Time| time.format(zone, "%Y-%m-%d");
    let one_day = within
        .is_some_and(|(since, until)| [start, Time(until.0 - 1)].map(date) == [since; 2].map(date));
    let clock = if end.0 - start.0 < 2 * MINUTE { "%H:%M:%S" } else { "%H:%M" };
    let dated = |time: Time, with_date: bool| match with_date {
        true => format!("{} {}", date(time), time.format(zone, clock)),
        false => time.format(zone, clock),
    };
    format!("{} to {}", dated(start, !one_day), dated(end, date(end) != date(start)))
}

/// The number of the hour that holds the instant.
pub fn hour_of(ns: i64) -> i64 {
    ns.div_euclid(HOUR)
}

/// Nanoseconds as milliseconds.
#[inline]
pub fn ms(ns: i64) -> f64 {
    ns as f64 / MILLISECOND as f64
}

/// Whether the instant lies between 2000 and 2200. Others come from a missing time or a wrong unit.
pub fn plausible(ns: i64) -> bool {
    (946_684_800 * SECOND..7_258_118_400 * SECOND).contains(&ns)
}

/// The timestamp in nanoseconds, saturating at the limits of an `i64`.
pub fn nanos(timestamp: Timestamp) -> i64 {
    timestamp.as_nanosecond().clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

/// Reads `8s`, `250ms`, `1.5 s`, `1h30m` or `7d` as nanoseconds.
pub fn parse_duration(text: &str) -> Result<i64, TimeError> {
    let span = text.trim().parse::<jiff::Span>().ok();
    let relative = jiff::SpanRelativeTo::days_are_24_hours();
    let duration = span.and_then(|span| span.to_duration(relative).ok());
    let ns = duration.and_then(|duration| i64::try_from(duration.as_nanos()).ok());
    ns.filter(|&ns| ns > 0).ok_or_else(|| TimeError::Duration(text.into()))
}

/// Reads `UTC`, `Europe/Berlin` or `+02:00`.
pub fn parse_zone(text: &str) -> Result<TimeZone, TimeError> {
    if text.eq_ignore_ascii_case("utc") || text == "Z" {
        return Ok(TimeZone::UTC);
    }
    jiff::fmt::temporal::DateTimeParser::new()
        .parse_time_zone(text)
        .map_err(|_| TimeError::Zone(text.into()))
}

/// Reads an instant as a user gives it. One without an offset is in `zone`.
pub fn parse_instant(text: &str, zone: &TimeZone, now: Time) -> Result<i64, TimeError> {
    let bad = || TimeError::Instant(text.into());
    let midnight = |date: Date| {
        date.to_zoned_datetime(zone.clone()).map(|z| nanos(z.timestamp())).map_err(|_| bad())
    };
    let today = now.timestamp().to_zoned_datetime(zone.clone()).date();
    match text.trim().to_ascii_lowercase().as_str() {
        "now" => return Ok(now.0),
        "today" => return midnight(today),
        "yesterday" => return midnight(today.saturating_sub(1.day())),
        _ => {}
    }
    let text = text.trim();
    if let Some(ago) = text.strip_prefix('-').and_then(|rest| parse_duration(rest).ok()) {
        return Ok(now.0.saturating_sub(ago));
    }
    if let Ok(timestamp) = text.parse() {
        return Ok(nanos(timestamp));
    }
    let civil: DateTime = text.parse().map_err(|_| bad())?;
    if !text.contains([':', 'T', ' ']) {
        return midnight(civil.date());
    }
    let timestamp = zone.to_ambiguous_timestamp(civil).unambiguous();
    timestamp.map(nanos).map_err(|_| TimeError::Ambiguous(text.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn instants_follow_the_zone_unless_they_carry_an_offset() {
        let zone = parse_zone("+02:00").unwrap();
        let now = Time(parse_instant("2026-03-10T23:30:00Z", &zone, Time(0)).unwrap());
        let read = |text| Time(parse_instant(text, &zone, now).unwrap()).to_string();
        assert_eq!(read("yesterday"), "2026-03-09T22:00:00Z");
        assert_eq!(read("2026-03-10"), "2026-03-09T22:00:00Z");
        assert_eq!(read("2026-03-10 09:15"), "2026-03-10T07:15:00Z");
        assert_eq!(read("-2h"), "2026-03-10T21:30:00Z");
    }

    #[test]
    fn a_time_that_happens_twice_is_refused() {
        let zone = parse_zone("Europe/Berlin").unwrap();
        assert!(matches!(
            parse_instant("2026-10-25T02:30", &zone, Time(0)),
            Err(TimeError::Ambiguous(_))
        ));
    }

    #[test]
    fn a_duration_needs_a_unit_and_a_length() {
        let read = ["8s", "1531.177ms", "1.5 s", "7d"].map(|text| parse_duration(text).unwrap());
        assert_eq!(read, [8 * SECOND, 1_531_177_000, 1500 * MILLISECOND, 7 * DAY]);
        assert!(["8", "0s", "-1s", "soon"].iter().all(|text| parse_duration(text).is_err()));
    }
}
