//! A store's own files: the input as a Parquet file and as a log, with and without right checksums.

#![no_main]

use std::{fs, io};

use gpublame_store::{FORMAT, Store, Table};
use gpublame_telemetry::time::Window;

/// With the checksum of what it says is its footer, so that the footer is parsed.
fn sealed(input: &[u8]) -> Option<Vec<u8>> {
    let length = u32::from_le_bytes(*input.last_chunk::<8>()?.first_chunk()?);
    let (columns, footer) = input.split_at(input.len().checked_sub(length as usize + 8)?);
    Some([columns, &crc32fast::hash(footer).to_le_bytes(), footer].concat())
}

fn files(input: &[u8]) -> io::Result<[(&'static str, Vec<u8>); 6]> {
    let record = zstd::bulk::compress(input, 1)?;
    let words = [FORMAT, record.len() as u32, crc32fast::hash(&record)].map(u32::to_le_bytes);
    Ok([
        ("FORMAT", format!("gpublame store format {FORMAT}\n").into()),
        ("spans/date=2026-03-10/hour=09/a.parquet", input.into()),
        ("spans/date=2026-03-10/hour=10/a.parquet", sealed(input).unwrap_or_default()),
        ("gpu_samples/date=2026-03-10/hour=09/a.parquet", sealed(input).unwrap_or_default()),
        ("log/a.wal", input.into()),
        ("log/b.wal", [b"GPUBLWAL", words.as_flattened(), &record].concat()),
    ])
}

fn read(input: &[u8]) -> io::Result<()> {
    let folder = tempfile::tempdir()?;
    for (name, bytes) in files(input)? {
        let path = folder.path().join(name);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(path, bytes)?;
    }
    if let Ok(snapshot) = Store::open(folder.path()).and_then(|store| store.snapshot()) {
        let _ = (snapshot.range(Table::Spans), snapshot.rows(&Table::ALL, Window::ALL));
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| read(input).expect("a temporary folder"));
