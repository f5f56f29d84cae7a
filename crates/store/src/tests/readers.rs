//! What a query may cache, and how it reads the names of earlier releases.

use std::time::Duration;

use gpublame_telemetry::TraceId;
use gpublame_telemetry::time::{Window, hour_of};

use super::{AT_ONCE, START, batch, in_folder};
use crate::{Names, Purge, Store, Table};

#[test]
fn a_query_that_began_before_a_purge_caches_nothing_after_it() {
    let ((_folder, store), hour) = (in_folder(), hour_of(START));
    store.write(&batch(0..4)).unwrap();
    for trace in [0, 2] {
        let running = store.as_of(&store.snapshot().unwrap());
        running.cache(hour, "kind", 1, b"before").unwrap();
        assert!(store.cached(hour, "kind", 1).is_some());
        store.purge(&Purge::Traces([TraceId(trace)].into()), Duration::ZERO).unwrap();
        running.cache(hour, "kind", 1, b"after").unwrap();
        running.cache_table(hour, "table", "after".into()).unwrap();
        assert_eq!(store.objects.list("reduced").unwrap().len(), 0);
    }
}

#[test]
fn earlier_names_are_masked_on_reading_and_stay_whole_in_merged_files() {
    let (_folder, store) = in_folder();
    let named = |number: u64, name: &str| {
        let mut rows = batch(number..number + 1);
        rows.spans[0].name = name.into();
        rows
    };
    let names = |store: &Store| {
        let rows = store.snapshot().unwrap().rows(&[Table::Spans], Window::ALL).unwrap();
        Vec::from_iter(rows.spans.iter().map(|span| span.name.to_string()))
    };
    store.write_with(&named(0, "GET /document/C9TK41PWZ"), Names::Earlier).unwrap();
    store.write(&named(2, "GET /document/{id}")).unwrap();
    // This one was stored unmasked on purpose, in an hour of its own.
    store.write(&named(3, "GET /users/42")).unwrap();
    for _ in 0..2 {
        assert_eq!(names(&store), ["GET /document/{id}", "GET /document/{id}", "GET /users/42"]);
        assert_eq!(names(&store.clone().keeping_names(true))[0], "GET /document/C9TK41PWZ");
        store.compact(AT_ONCE).unwrap();
    }
}
