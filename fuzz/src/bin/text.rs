//! What is typed on a command line, and the names in telemetry.

#![no_main]

use gpublame_telemetry::time::{Time, parse_duration, parse_instant, parse_zone};
use gpublame_telemetry::{TraceId, conventions, mask, text};
use gpublame_trace::Condition;
use jiff::tz::TimeZone;

libfuzzer_sys::fuzz_target!(|input: &str| {
    let _ = (parse_zone(input), input.parse::<Condition>(), TraceId::from_hex(input));
    let _ = (mask::name(input), conventions::canonical_uuid(input));
    assert!(!parse_duration(input).is_ok_and(|ns| ns < 0));
    assert!(!text::printable(input).contains(char::is_control));
    if let Ok(ns) = parse_instant(input, &TimeZone::UTC, Time(gpublame_fuzz::NOW_NS)) {
        assert!(!Time(ns).to_string().is_empty());
    }
});
