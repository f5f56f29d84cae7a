//! The pause that a server asks for.

use std::time::Duration;

use http::HeaderMap;
use http::header::RETRY_AFTER;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;

/// The `Retry-After` of an answer, which is a number of seconds or a date.
pub fn retry_after(headers: &HeaderMap, now: Timestamp) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    text.parse().ok().map(Duration::from_secs).or_else(|| {
        let until = DateTimeParser::new().parse_timestamp(text).ok()?;
        now.duration_until(until).try_into().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_seconds_or_a_date_that_has_not_passed() {
        let now = "2026-03-10T09:00:00Z".parse().unwrap();
        let seconds = |text: &str| {
            let headers = HeaderMap::from_iter([(RETRY_AFTER, text.parse().unwrap())]);
            retry_after(&headers, now).map(|pause| pause.as_secs())
        };
        let texts = ["7", "Tue, 10 Mar 2026 09:00:12 GMT", "Tue, 10 Mar 2026 08:00:00 GMT", "-1"];
        assert_eq!(texts.map(seconds), [Some(7), Some(12), None, None]);
    }
}
