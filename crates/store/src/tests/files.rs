//! One Parquet file, with a bit flipped in each of its bytes, and cut at each.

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
