//! The log, torn and damaged.

use std::fs;
use std::path::PathBuf;

use super::*;
use crate::Refusal;
use crate::log::{self, Segment};

/// A dead writer's segment with three records of one row, and where each record ends.
fn abandoned(store: &Store) -> (PathBuf, Vec<usize>) {
    let mut segment = Segment::create(store).unwrap();
    let path = log::segments(&store.root().join("log")).unwrap().remove(0);
    let append = |n| {
        segment.append(&[&log::record(&batch(n..n + 1)).unwrap().0]).unwrap();
        fs::metadata(&path).unwrap().len() as usize
    };
    let ends = (1..4).map(append).collect();
    (path, ends)
}

#[test]
fn a_log_torn_at_any_byte_gives_its_whole_records() {
    let (_folder, store) = in_folder();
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
    assert_eq!(
        (start(&store).replayed(), stored(&store), path.exists()),
        (3, vec![1, 2, 3], false)
    );
}

#[test]
fn damage_inside_a_log_costs_one_record_and_is_said_until_the_file_is_removed() {
    let (_folder, store) = in_folder();
    let (path, ends) = abandoned(&store);
    let mut bytes = fs::read(&path).unwrap();
    bytes[ends[0] + 1] ^= 0xff;
    fs::write(&path, bytes).unwrap();
    let damage = || store.snapshot().unwrap().damage(Window::ALL).len();
    assert_eq!((damage(), start(&store).replayed(), damage()), (1, 2, 1));
    fs::remove_file(path.with_extension("damaged")).unwrap();
    assert_eq!((damage(), stored(&store)), (0, vec![1, 3]));
}

#[test]
fn a_whole_record_that_does_not_decode_is_named_and_kept_even_at_the_end() {
    let plain = zstd::decode_all(&log::record(&batch(9..10)).unwrap().0[8..]).unwrap();
    let (shorter, longer) = (&plain[..plain.len() - 1], [&plain[..], &[0]].concat());
    for rows in [shorter, &longer] {
        let (_folder, store) = in_folder();
        let (path, ends) = abandoned(&store);
        let bytes = [fs::read(&path).unwrap(), log::frame(rows).unwrap()].concat();
        fs::write(&path, &bytes).unwrap();
        store.create().unwrap();
        let said = store.compact(AT_ONCE).unwrap().damage[0].to_string();
        let place = format!("byte {} has a good checksum and does not decode", ends[2]);
        assert!(said.contains(&*path.to_string_lossy()) && said.contains(&place), "{said}");
        assert_eq!(fs::read(path.with_extension("damaged")).unwrap(), bytes);
        assert_eq!(stored(&store), [1, 2, 3]);
    }
}

#[test]
fn a_log_that_cannot_be_written_refuses_and_then_resumes() {
    let (_folder, store) = in_folder();
    let (writer, log) = (start(&store), store.root().join("log"));
    fs::remove_dir(&log).and_then(|()| fs::write(&log, "")).unwrap();
    assert!(matches!(writer.append(&batch(1..2)), Err(Refusal::Storage(_))));
    fs::remove_file(log).unwrap();
    writer.append(&batch(2..3)).unwrap();
    writer.close().unwrap();
    assert_eq!(stored(&store), [2]);
}

#[test]
fn a_full_log_refuses_and_keeps_what_it_has() {
    let (_folder, store) = in_folder();
    let writer = Writer::start(
        &store,
        FlushPolicy { log_bytes: 1, ..FlushPolicy::standard(&store) },
        |_| {},
    )
    .unwrap();
    writer.append(&batch(1..2)).unwrap();
    assert!(matches!(writer.append(&batch(2..3)), Err(Refusal::Busy)));
    assert_eq!(stored(&store), [1]);
}
