//! One Parquet file, with a bit flipped in each of its bytes, and cut at each.

use gpublame_telemetry::time::SECOND;
use gpublame_telemetry::{Field, GpuId, GpuSample};

use super::*;
use crate::part::Part;
use crate::{Error, encode};

#[test]
fn damage_at_any_byte_is_noticed_or_changes_no_row() {
    let ((_folder, store), rows) = (in_folder(), batch(2..3));
    let (table, _, whole) = encode::files(&rows, &[], crate::Names::Current).unwrap().remove(0);
    let read = |bytes: Vec<u8>| Part::logged(table, bytes.into(), &store.objects).rows();
    assert_eq!(read(whole.to_vec()).unwrap(), rows);
    for at in 0..whole.len() {
        let mut flipped = whole.to_vec();
        flipped[at] ^= 1 << (at % 8);
        match read(flipped) {
            Ok(read) => assert_eq!(read, rows, "byte {at}"),
            Err(error) => assert!(matches!(error, Error::Damaged { .. }), "byte {at}: {error}"),
        }
        assert!(matches!(read(whole[..at].to_vec()), Err(Error::Damaged { .. })), "cut at {at}");
    }
}

#[test]
fn a_footer_longer_than_the_first_fetch_is_read() {
    let ((_folder, store), rows) = (in_folder(), batch(2..3));
    let replaces: Vec<String> = (0..3000).map(|number| format!("{number:040}.parquet")).collect();
    let (table, hour, file) =
        encode::files(&rows, &replaces, crate::Names::Current).unwrap().remove(0);
    let key = format!("{}/long.parquet", crate::layout::hour_folder(table, hour));
    store.create().unwrap();
    store.objects.put(&key, file, crate::objects::Put::Unique).unwrap();
    assert_eq!(stored(&store), [2]);
}

fn filled(batches: &[Range<u64>]) -> (tempfile::TempDir, Store) {
    filled_with(batches.iter().cloned().map(batch))
}

/// Stores each batch in files of its own.
fn filled_with(batches: impl IntoIterator<Item = Batch>) -> (tempfile::TempDir, Store) {
    let (folder, store) = in_folder();
    store.create().unwrap();
    for (number, rows) in batches.into_iter().enumerate() {
        for (table, hour, file) in encode::files(&rows, &[], crate::Names::Current).unwrap() {
            let key = format!(
                "{}/{number:016}-{number:016}.parquet",
                crate::layout::hour_folder(table, hour)
            );
            store.objects.put(&key, file, crate::objects::Put::Unique).unwrap();
        }
    }
    (folder, store)
}

fn parts(store: &Store) -> Vec<Part> {
    crate::Snapshot::take(store, false).unwrap().parts.into_values().flatten().collect()
}

#[test]
fn large_row_groups_are_merged_as_they_are_unless_a_span_is_in_two() {
    let groups_after = |second: Range<u64>| {
        let (_folder, store) = filled(&[1..10_001, second.clone()]);
        store.compact(AT_ONCE).unwrap();
        assert_eq!(stored(&store), Vec::from_iter(1..second.end));
        Vec::from_iter(parts(&store).iter().map(|part| part.whole().unwrap().1.num_row_groups()))
    };
    assert_eq!(groups_after(10_001..20_001), [2, 2]);
    assert_eq!(groups_after(10_000..20_001), [1, 2]);
    assert_eq!(groups_after(10_001..10_101), [1, 1]);
}

#[test]
fn samples_of_the_same_time_are_merged_as_they_are_unless_one_is_in_two_files() {
    let of_gpus = |indexes: Range<u32>| {
        let sample = |index, second| {
            let gpu = GpuId { host: Some("n1".into()), index: Some(index), ..Default::default() };
            let mut sample = GpuSample::new(START + second * SECOND, gpu);
            sample.record(Field::Util, 50.0);
            sample
        };
        let samples = indexes.flat_map(|index| (0..2500).map(move |second| sample(index, second)));
        Batch { spans: vec![], samples: samples.collect() }
    };
    let merged = |second: Range<u32>| {
        let (_folder, store) = filled_with([of_gpus(0..2), of_gpus(second)]);
        store.compact(AT_ONCE).unwrap();
        let (_, footer) = parts(&store).remove(0).whole().unwrap();
        (footer.num_row_groups(), footer.file_metadata().num_rows())
    };
    assert_eq!(merged(2..4), (2, 10_000));
    assert_eq!(merged(1..3), (1, 7_500));
}

#[test]
fn damage_in_a_large_file_is_set_aside_and_not_copied() {
    let (_folder, store) = filled(&[1..10_001, 10_001..20_001]);
    let part = parts(&store).into_iter().find(|part| part.name().ends_with("1.parquet")).unwrap();
    let mut bytes = std::fs::read(part.path()).unwrap();
    bytes[100] ^= 1;
    std::fs::write(part.path(), bytes).unwrap();
    assert_eq!(store.compact(AT_ONCE).unwrap().damage.len(), 1);
    assert_eq!(stored(&store).len(), 15_000);
}
