//! What holds of every store. Each claim is tested on a folder and on a bucket.

use std::thread;

use gpublame_telemetry::{Field, GpuId, GpuSample, Process};

use super::*;
use crate::objects::Put;
use crate::{Error, Purge, layout};

fn in_bucket() -> (tempfile::TempDir, Store) {
    let (folder, bucket) = (tempfile::tempdir().unwrap(), std::env::var("TEST_BUCKET").unwrap());
    let store = Store::open(format!("{bucket}/{}", layout::unique_name()))
        .unwrap()
        .with_log_folder(folder.path().into());
    (folder, store)
}

macro_rules! suite {
    ($($claim:ident),* $(,)?) => {
        mod folder { $(#[test] fn $claim() { super::$claim(&super::in_folder().1) })* }
        mod bucket { $(#[test] #[ignore = "needs the S3 server that `make test` starts"] fn $claim() { super::$claim(&super::in_bucket().1) })* }
    };
}

suite![
    rows_come_back_as_they_were_written,
    an_acknowledged_row_is_seen_before_the_flush_and_once_after_it,
    a_newer_format_is_refused,
    the_cache_answers_only_for_its_key_and_only_when_whole,
    compaction_leaves_one_file_an_hour_and_no_repeat,
    replaced_files_outlast_their_grace_and_are_not_read,
    a_reader_whose_files_were_compacted_away_misses_nothing,
    readers_writers_and_two_compactions_run_at_once,
    retention_deletes_whole_hours_that_have_ended,
    a_flipped_bit_is_named_and_set_aside_and_the_rest_is_read,
    purge_reaches_replaced_files_the_log_and_the_cache,
];

fn files(store: &Store) -> Vec<String> {
    store.objects.list("spans").unwrap().into_iter().map(|object| object.key).collect()
}

fn rows_come_back_as_they_were_written(store: &Store) {
    let mut rows = batch(2..3);
    rows.spans[0] = Span {
        parent: Some(SpanId(9)),
        name: "é".into(),
        attributes: r#"{"a":"b"}"#.into(),
        weight: Some(4.0),
        error: true,
        marks: Some([None, Some(7), None, None, Some(0)].into()),
        ..rows.spans[0].clone()
    };
    let mut sample = GpuSample::new(
        START,
        GpuId { host: Some("n1".into()), index: Some(0), ..Default::default() },
    );
    for (field, value) in [(Field::Util, 0.0), (Field::Xid, 79.0), (Field::Temp, -4.0)] {
        sample.record(field, value);
    }
    sample.add_pod("ocr-0");
    sample.add_process(Process { pid: 7, name: None, vram_used_mib: 1.5 });
    rows.samples.push(sample);
    store.write(&rows).unwrap();
    let snapshot = store.snapshot().unwrap();
    assert_eq!(snapshot.rows(&Table::ALL, Window::ALL).unwrap(), rows);
    assert_eq!(snapshot.range(Table::Spans), Some(Window { since: START + 2, until: START + 3 }));
    assert!(files(store)[0].starts_with("spans/date=2027-01-15/hour=08/"));
}

fn an_acknowledged_row_is_seen_before_the_flush_and_once_after_it(store: &Store) {
    let writer = start(store);
    writer.append(&batch(1..2)).unwrap();
    assert_eq!((stored(store), files(store).len()), (vec![1], 0));
    assert_eq!(start(store).replayed(), 0, "a living writer's log is left alone");
    writer.close().unwrap();
    assert_eq!((stored(store), files(store).len()), (vec![1], 1));
}

fn a_newer_format_is_refused(store: &Store) {
    store
        .objects
        .put(layout::FORMAT_FILE, "gpublame store format 99\n".into(), Put::Unique)
        .unwrap();
    for refused in
        [store.snapshot().map(drop), store.write(&batch(1..2)), store.compact(AT_ONCE).map(drop)]
    {
        assert!(matches!(refused, Err(Error::NewerFormat { found: 99, .. })));
    }
}

fn the_cache_answers_only_for_its_key_and_only_when_whole(store: &Store) {
    store.cache(500_000, "calls", 7, b"rows").unwrap();
    assert_eq!(
        (store.cached(500_000, "calls", 7), store.cached(500_000, "calls", 8)),
        (Some("rows".into()), None)
    );
    let key = layout::cache_key(500_000, "calls");
    let bytes = store.objects.get(&key).unwrap();
    store.objects.put(&key, bytes.slice(..bytes.len() - 1), Put::Cache).unwrap();
    assert_eq!(store.cached(500_000, "calls", 7), None);
}

fn compaction_leaves_one_file_an_hour_and_no_repeat(store: &Store) {
    [1..5, 3..9, 1..5].into_iter().for_each(|numbers| store.write(&batch(numbers)).unwrap());
    let done = store.compact(AT_ONCE).unwrap();
    assert_eq!(
        (done.merged, done.written, files(store).len(), stored(store)),
        (6, 2, 2, Vec::from_iter(1..9))
    );
    assert_eq!(store.compact(AT_ONCE).unwrap().written, 0);
}

fn replaced_files_outlast_their_grace_and_are_not_read(store: &Store) {
    [2..3, 4..5].into_iter().for_each(|numbers| store.write(&batch(numbers)).unwrap());
    let patient = Compaction { grace: Duration::from_secs(3600), ..AT_ONCE };
    assert_eq!(
        (store.compact(patient).unwrap().waiting, files(store).len(), stored(store)),
        (2, 3, vec![2, 4])
    );
    store.write(&batch(6..7)).unwrap();
    store.compact(patient).unwrap();
    assert_eq!(stored(store), [2, 4, 6]);
    store.compact(AT_ONCE).unwrap();
    assert_eq!((files(store).len(), stored(store)), (1, vec![2, 4, 6]));
}

fn a_reader_whose_files_were_compacted_away_misses_nothing(store: &Store) {
    [1..3, 3..5].into_iter().for_each(|numbers| store.write(&batch(numbers)).unwrap());
    let snapshot = store.snapshot().unwrap();
    store.compact(AT_ONCE).unwrap();
    assert_eq!(
        (snapshot.rows(&[Table::Spans], Window::ALL).unwrap().len(), snapshot.damage(Window::ALL)),
        (4, vec![])
    );
}

fn readers_writers_and_two_compactions_run_at_once(store: &Store) {
    thread::scope(|scope| {
        let write = |first: u64| {
            for n in first..first + 15 {
                store.write(&batch(n..n + 1)).unwrap();
                assert!(different(store).is_superset(&(first..=n).collect()));
            }
        };
        for first in [1, 16] {
            scope.spawn(move || write(first));
            scope.spawn(|| (0..6).for_each(|_| drop(store.compact(AT_ONCE).unwrap())));
        }
    });
    store.compact(AT_ONCE).unwrap();
    assert_eq!(stored(store), Vec::from_iter(1..31));
}

fn retention_deletes_whole_hours_that_have_ended(store: &Store) {
    store.write(&batch(1..5)).unwrap();
    store.cache(500_000, "calls", 7, b"rows").unwrap();
    let done = store
        .compact(Compaction { expired_before: Some(START + 2 * HOUR - 1), ..AT_ONCE })
        .unwrap();
    assert_eq!(
        (done.expired, stored(store), store.cached(500_000, "calls", 7)),
        (1, vec![1, 3], None)
    );
}

fn a_flipped_bit_is_named_and_set_aside_and_the_rest_is_read(store: &Store) {
    [2..3, 4..5].into_iter().for_each(|numbers| store.write(&batch(numbers)).unwrap());
    let key = files(store).remove(0);
    let mut bytes = store.objects.get(&key).unwrap().to_vec();
    bytes[40] ^= 1;
    store.objects.put(&key, bytes.into(), Put::Unique).unwrap();
    for says in ["fails its checksum", "was set aside"] {
        let snapshot = store.snapshot().unwrap();
        assert_eq!(snapshot.rows(&[Table::Spans], Window::ALL).unwrap(), batch(4..5));
        let damage = snapshot.damage(Window::ALL).concat();
        assert!(damage.contains(&key) && damage.contains(says), "{damage}");
        assert!(snapshot.damage(Window::hour(500_001)).is_empty());
        store.compact(AT_ONCE).unwrap();
    }
}

fn purge_reaches_replaced_files_the_log_and_the_cache(store: &Store) {
    [1..5, 3..7].into_iter().for_each(|numbers| store.write(&batch(numbers)).unwrap());
    store.compact(Compaction { grace: Duration::from_secs(3600), ..AT_ONCE }).unwrap();
    store.cache(500_000, "calls", 7, b"rows").unwrap();
    let (writer, purge) = (start(store), Purge::Traces([TraceId(4), TraceId(8)].into()));
    writer.append(&batch(7..9)).unwrap();
    assert!(store.purge(&purge, Duration::ZERO).is_err(), "a receiver still holds one");
    writer.close().unwrap();
    assert_eq!(store.purge(&purge, Duration::ZERO).unwrap().spans, 2);
    let every_file = store.snapshot().unwrap().parts.into_values().flatten();
    assert_eq!(every_file.map(|part| part.rows().unwrap().len()).sum::<usize>(), 6);
    assert_eq!((stored(store), store.cached(500_000, "calls", 7)), (vec![1, 2, 3, 5, 6, 7], None));
    store
        .purge(&Purge::Window(Window { since: START + 3, until: START + HOUR + 4 }), Duration::ZERO)
        .unwrap();
    assert_eq!(stored(store), [2, 5, 7]);
}
