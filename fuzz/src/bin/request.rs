//! The body of an OTLP request, as each signal and in each encoding.

#![no_main]

use gpublame_ingest::{Options, Rows, Signal, Unreadable, read_request};

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let options = Options::default();
    for signal in [Signal::Traces, Signal::Metrics] {
        for is_json in [false, true] {
            let mut rows = Rows::new(&options);
            let _ = read_request::<Unreadable>(signal, is_json, body, &mut rows, &mut |_| Ok(()));
            gpublame_fuzz::watch(&rows.take());
        }
    }
});
