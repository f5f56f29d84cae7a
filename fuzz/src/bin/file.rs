//! Every format of `import`, which are also those of a scrape and of the servers' answers.

#![no_main]

use gpublame_fuzz::{NOW_NS, watch};
use gpublame_ingest::{Options, file};
use jiff::tz::TimeZone;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let options = Options {
        host: Some("node".into()),
        at: Some(NOW_NS),
        zone: Some(TimeZone::UTC),
        ..Options::default()
    };
    let mut stored = (0, 0);
    let Ok(outcome) = file::read::<std::convert::Infallible>(input, &options, &mut |rows| {
        stored = (stored.0 + rows.spans.len(), stored.1 + rows.samples.len());
        watch(&rows);
        Ok(())
    });
    assert_eq!((outcome.tally.spans, outcome.tally.samples), stored);
});
