//! A store's own files: the input as a Parquet file, as a log, and as one record with a right checksum.

#![no_main]

use std::{fs, io};

use gpublame_store::{FORMAT, Store, Table};
use gpublame_telemetry::time::Window;

fn files(input: &[u8]) -> io::Result<[(&'static str, Vec<u8>); 5]> {
    let record = zstd::bulk::compress(input, 1)?;
    let words = [FORMAT, record.len() as u32, crc32fast::hash(&record)].map(u32::to_le_bytes);
    Ok([
        ("FORMAT", format!("gpublame store format {FORMAT}\n").into()),
        ("spans/date=2026-03-10/hour=09/a.parquet", input.into()),
        ("gpu_samples/date=2026-03-10/hour=09/a.parquet", input.into()),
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
