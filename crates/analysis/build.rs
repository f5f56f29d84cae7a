//! Makes a checksum of the sources of this crate and of the project's crates that it uses. It is part of
//! every key in the cache, so a change of method can never meet a result of the method before it.

use std::collections::BTreeSet;
use std::path::Path;

use xxhash_rust::xxh3::Xxh3;

fn add(path: &Path, checksum: &mut Xxh3) -> std::io::Result<()> {
    if !path.is_dir() {
        return std::fs::read(path).map(|text| checksum.update(&text));
    }
    let mut paths =
        path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.sort();
    paths.iter().try_for_each(|path| add(path, checksum))
}

fn main() -> std::io::Result<()> {
    let mut checksum = Xxh3::new();
    let used = include_str!("Cargo.toml")
        .lines()
        .filter_map(|line| line.strip_prefix("gpublame-")?.split('.').next());
    for sources in BTreeSet::from_iter(used.chain(["analysis"]))
        .into_iter()
        .map(|name| format!("../{name}/src"))
    {
        println!("cargo::rerun-if-changed={sources}");
        add(Path::new(&sources), &mut checksum)?;
    }
    println!("cargo::rustc-env=METHOD_CHECKSUM={:x}", checksum.digest());
    Ok(())
}
