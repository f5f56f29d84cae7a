//! The store against a model, on a disk that tears writes, fails fsyncs, fills up and loses power.
//!
//! The model is two sets. What was acknowledged must be read, and nothing may be read that was never sent.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::disk::{self, Disk};

#[derive(Debug, Clone)]
enum Step {
    Append,
    Import,
    Compact,
    /// Stops the writer in good order.
    Restart,
    /// So many calls to the disk succeed, and then so many fail.
    Fail {
        after: u8,
        calls: u8,
    },
    /// Of all that was never fsynced, this share survives.
    PowerCut {
        kept: f64,
    },
}

#[derive(Debug, Default)]
struct State {
    after: u8,
    failing: u8,
    /// By inode: each file's length at its last fsync, and each folder's entries.
    lengths: BTreeMap<u64, u64>,
    entries: BTreeMap<u64, BTreeSet<std::ffi::OsString>>,
}

#[derive(Debug)]
struct Faulty {
    root: std::path::PathBuf,
    state: Mutex<State>,
}

fn beneath(folder: &Path) -> Vec<std::path::PathBuf> {
    disk::list(folder)
        .unwrap()
        .into_iter()
        .flat_map(|path| [beneath(&path), vec![path]].concat())
        .collect()
}

impl Faulty {
    fn fails(&self) -> io::Result<()> {
        match &mut *self.state.lock().unwrap() {
            State { after: after @ 1.., .. } => *after -= 1,
            State { failing: failing @ 1.., .. } => {
                *failing -= 1;
                return Err(io::ErrorKind::StorageFull.into());
            }
            _ => {}
        }
        Ok(())
    }

    /// Files lose their ends, and with `kept` under a half, also their names if no folder's fsync covered them.
    fn cut_power(&self, kept: f64) {
        let mut state = self.state.lock().unwrap();
        for path in
            beneath(&self.root).into_iter().filter(|path| path.is_file() && !path.ends_with("LOCK"))
        {
            let (file, folder) =
                (path.metadata().unwrap(), path.parent().unwrap().metadata().unwrap());
            let synced = state.lengths.get(&file.ino()).copied().unwrap_or(0);
            let length = synced + ((file.len() - synced) as f64 * kept) as u64;
            File::options().write(true).open(&path).unwrap().set_len(length).unwrap();
            state.lengths.insert(file.ino(), length);
            if kept < 0.5
                && !state
                    .entries
                    .get(&folder.ino())
                    .is_some_and(|names| names.contains(path.file_name().unwrap()))
            {
                fs::remove_file(path).unwrap();
            }
        }
    }
}

impl Disk for Faulty {
    fn write(&self, mut file: &File, bytes: &[u8]) -> io::Result<()> {
        let state = file.metadata()?;
        if state.len() == 0 {
            self.state.lock().unwrap().lengths.remove(&state.ino());
        }
        let outcome = self.fails();
        file.write_all(&bytes[..if outcome.is_ok() { bytes.len() } else { bytes.len() / 2 }])
            .and(outcome)
    }

    fn sync(&self, file: &File) -> io::Result<()> {
        self.fails()?;
        let (own, mut state) = (file.metadata()?, self.state.lock().unwrap());
        state.lengths.insert(own.ino(), own.len());
        let is_it =
            |path: &std::path::PathBuf| path.metadata().is_ok_and(|other| other.ino() == own.ino());
        if let Some(folder) = beneath(&self.root).into_iter().chain([self.root.clone()]).find(is_it)
        {
            state.entries.insert(
                own.ino(),
                disk::list(&folder)
                    .unwrap()
                    .iter()
                    .map(|path| path.file_name().unwrap().to_owned())
                    .collect(),
            );
        }
        Ok(())
    }
}

fn any_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        5 => Just(Step::Append), 2 => Just(Step::Import), 2 => Just(Step::Compact), 1 => Just(Step::Restart),
        3 => (0..9u8, 1..12u8).prop_map(|(after, calls)| Step::Fail { after, calls }),
        2 => (0.0..1.0).prop_map(|kept| Step::PowerCut { kept }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_acknowledged_row_is_lost_and_none_is_left_twice(steps in proptest::collection::vec(any_step(), 1..25)) {
        let folder = tempfile::tempdir().unwrap();
        let disk = Arc::new(Faulty { root: folder.path().into(), state: Mutex::default() });
        let open = || Store::on(folder.path().into(), disk.clone()).unwrap();
        let heal = || disk.state.lock().unwrap().failing = 0;
        let mut store = open();
        let (mut writer, mut acknowledged, mut next) = (start(&store), BTreeSet::new(), 1);
        for step in steps {
            match step {
                Step::Append | Step::Import => {
                    let rows = batch(next..next + 3);
                    let is_stored = if matches!(step, Step::Append) { writer.append(&rows).is_ok() } else { store.write(&rows).is_ok() };
                    acknowledged.extend((next..next + 3).filter(|_| is_stored));
                    // The batches overlap, as when a client sends rows again.
                    next += 2;
                }
                Step::Compact => drop(store.compact(AT_ONCE)),
                Step::Fail { after, calls } => {
                    let mut state = disk.state.lock().unwrap();
                    (state.after, state.failing) = (after, calls);
                }
                Step::Restart | Step::PowerCut { .. } => {
                    if let Step::PowerCut { .. } = step {
                        let mut state = disk.state.lock().unwrap();
                        (state.after, state.failing) = (0, u8::MAX);
                    }
                    drop(writer.close());
                    if let Step::PowerCut { kept } = step { disk.cut_power(kept); }
                    heal();
                    store = open();
                    writer = start(&store);
                }
            }
            let read = different(&store);
            prop_assert!(read.is_superset(&acknowledged) && read.iter().all(|&n| n <= next), "{read:?} of {acknowledged:?}");
            prop_assert_eq!(store.snapshot().unwrap().damage(Window::ALL), [""; 0]);
        }
        heal();
        writer.close().unwrap();
        store.compact(AT_ONCE).unwrap();
        prop_assert_eq!(stored(&store), Vec::from_iter(different(&store)));
        prop_assert!(different(&store).is_superset(&acknowledged));
    }
}
