use std::fs;
use std::time::Duration;

use gpublame_telemetry::door::Door;
use gpublame_telemetry::time::{HOUR, Window};
use gpublame_telemetry::{Batch, RawSpan, SpanId, TraceId};
use parquet::file::metadata::ParquetMetaDataReader;

use crate::log::{self, Segment};
use crate::{Error, FlushPolicy, Refusal, Store, Table, Writer};

/// 2027-01-15T08:00:00Z.
const START: i64 = 500_000 * HOUR;

fn batch(starts: &[i64]) -> Batch {
    let door = Door::default();
    let raw = |&start_ns| RawSpan {
        trace_id: TraceId(1),
        span_id: SpanId(1),
        start_ns,
        end_ns: start_ns,
        ..Default::default()
    };
    Batch {
        spans: starts.iter().map(|s| door.span(&door.resource(vec![]), raw(s))).collect(),
        samples: vec![],
    }
}

fn store() -> (tempfile::TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path().join("store")).unwrap();
    (folder, store)
}

fn rows(store: &Store) -> i64 {
    let snapshot = store.snapshot().unwrap();
    let parts = snapshot
        .parts(Table::Spans, Window::ALL)
        .map(|part| part.read(Window::ALL).unwrap().unwrap());
    parts
        .map(|bytes| {
            ParquetMetaDataReader::new()
                .parse_and_finish(&bytes)
                .unwrap()
                .file_metadata()
                .num_rows()
        })
        .sum()
}

fn start(store: &Store) -> Writer {
    Writer::start(store, FlushPolicy { interval: Duration::from_secs(3600), rows: 1000 }, |_| {})
        .unwrap()
}

/// A dead writer's segment with three records of one row, and where each record ends.
fn abandoned(store: &Store) -> (std::path::PathBuf, Vec<usize>) {
    let mut segment = Segment::create(store.root()).unwrap();
    let path = log::segments(store.root()).unwrap().remove(0);
    let mut append = |n| {
        segment
            .append([log::record(&batch(&[START + n])).unwrap().as_slice()].into_iter())
            .unwrap();
        fs::metadata(&path).unwrap().len() as usize
    };
    let ends = vec![append(0), append(1), append(2)];
    (path, ends)
}

#[test]
fn rows_lie_in_the_folder_of_their_hour() {
    let (_folder, store) = store();
    store.write(&batch(&[START + 5, START + HOUR + 9, 0])).unwrap();
    assert!(store.root().join("spans/date=2027-01-15/hour=09").is_dir());
    assert_eq!(rows(&store), 3);
    let range = store.snapshot().unwrap().range(Table::Spans);
    assert_eq!(range, Some(Window { since: START + 5, until: START + HOUR + 10 }));
}

#[test]
fn an_acknowledged_row_is_seen_before_the_flush_and_once_after_it() {
    let (_folder, store) = store();
    let writer = start(&store);
    writer.append(batch(&[START])).unwrap();
    assert_eq!(rows(&store), 1);
    assert_eq!(start(&store).replayed(), 0, "a living writer's log is left alone");
    writer.close().unwrap();
    assert_eq!((rows(&store), log::segments(store.root()).unwrap().len()), (1, 0));
}

#[test]
fn a_log_torn_at_any_byte_gives_its_whole_records() {
    let (_folder, store) = store();
    let (path, ends) = abandoned(&store);
    let bytes = fs::read(&path).unwrap();
    for cut in 12..=bytes.len() {
        fs::write(&path, &bytes[..cut]).unwrap();
        let (read, damage) = log::read(&path).unwrap();
        assert_eq!(
            (read.len(), damage.is_some()),
            (ends.iter().filter(|&&end| end <= cut).count(), false)
        );
    }
    assert_eq!((start(&store).replayed(), rows(&store), path.exists()), (3, 3, false));
}

#[test]
fn damage_inside_a_log_costs_one_record_and_the_file_is_kept() {
    let (_folder, store) = store();
    let (path, ends) = abandoned(&store);
    let mut bytes = fs::read(&path).unwrap();
    bytes[ends[0] + 1] ^= 0xff;
    fs::write(&path, bytes).unwrap();
    assert_eq!(store.snapshot().unwrap().damage().len(), 1);
    assert_eq!(start(&store).replayed(), 2);
    assert!(path.with_extension("damaged").exists());
}

#[test]
fn a_log_that_cannot_be_written_refuses_and_then_resumes() {
    let (_folder, store) = store();
    let writer = start(&store);
    let in_the_way = store.root().join("log");
    fs::write(&in_the_way, "").unwrap();
    assert!(matches!(writer.append(batch(&[START])), Err(Refusal::Storage(_))));
    fs::remove_file(in_the_way).unwrap();
    writer.append(batch(&[START])).unwrap();
    writer.close().unwrap();
    assert_eq!(rows(&store), 1);
}

#[test]
fn a_newer_format_is_refused() {
    let (_folder, store) = store();
    store.write(&batch(&[START])).unwrap();
    fs::write(store.root().join("FORMAT"), "gpublame store format 99\n").unwrap();
    assert!(matches!(Store::open(store.root()), Err(Error::NewerFormat { found: 99, .. })));
}

#[test]
fn the_cache_answers_only_for_its_key_and_only_when_whole() {
    let (_folder, store) = store();
    store.cache(500_000, "calls", 7, b"rows").unwrap();
    assert_eq!(store.cached(500_000, "calls", 7).unwrap(), b"rows");
    assert_eq!(store.cached(500_000, "calls", 8), None);
    let path = store.root().join("reduced/2027-01-15/08.calls");
    let bytes = fs::read(&path).unwrap();
    fs::write(&path, &bytes[..bytes.len() - 1]).unwrap();
    assert_eq!(store.cached(500_000, "calls", 7), None);
}
