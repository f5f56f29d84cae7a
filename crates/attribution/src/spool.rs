//! A long list that may lie in a temporary file, so that a busy hour takes little memory.
//!
//! The file has no name, so nothing is left of it however the process ends.

use std::borrow::Cow;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, PoisonError};

use bytemuck::checked::pod_read_unaligned;
use bytemuck::{CheckedBitPattern, NoUninit, cast_slice};

/// The file is read a page at a time, and so many pages are kept.
const PAGE_BYTES: usize = 16 << 10;
const KEPT_PAGES: usize = 64;
/// It is written so many pages at a time.
const WRITTEN_PAGES: usize = 16;

/// A list that only grows. The default is all in memory.
#[derive(Debug)]
pub struct Spool<T> {
    file: Option<File>,
    /// So many items lie in the file, in whole pages, and the rest follow here.
    written: usize,
    rest: Vec<T>,
    /// It is meant for a file, and none has refused it.
    may_write: bool,
    /// Each page that was read, with its number, has its place here.
    kept: Vec<Mutex<(Option<usize>, Vec<u8>)>>,
}

impl<T> Default for Spool<T> {
    fn default() -> Self {
        Spool { file: None, written: 0, rest: Vec::new(), may_write: false, kept: Vec::new() }
    }
}

impl<T: NoUninit + CheckedBitPattern> Spool<T> {
    const PAGE: usize = PAGE_BYTES / size_of::<T>();

    /// What no temporary file takes stays in memory, which gives the same answers.
    pub fn new(is_on_disk: bool) -> Self {
        Spool { may_write: is_on_disk, ..Spool::default() }
    }

    pub fn of(items: Vec<T>, is_on_disk: bool) -> Self {
        let mut spool = Spool { rest: items, ..Spool::new(is_on_disk) };
        spool.extend([]);
        spool
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.written + self.rest.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Makes room in memory for so many times its items, unless they go to a file.
    pub fn reserve(&mut self, times: f64) {
        if !self.may_write {
            // The room is only a guess, so it may be refused.
            let _ = self.rest.try_reserve_exact((self.rest.len() as f64 * (times - 1.0)) as usize);
        }
    }

    #[inline]
    pub fn extend(&mut self, items: impl IntoIterator<Item = T>) {
        self.rest.extend(items);
        if self.may_write && self.rest.len() >= WRITTEN_PAGES * Self::PAGE {
            self.write_whole_pages();
        }
    }

    fn write_whole_pages(&mut self) {
        self.file = self.file.take().or_else(|| tempfile::tempfile().ok());
        let count = self.rest.len() / Self::PAGE * Self::PAGE;
        let (bytes, offset) = (cast_slice(&self.rest[..count]), Self::offset(self.written));
        self.may_write =
            self.file.as_ref().is_some_and(|file| file.write_all_at(bytes, offset).is_ok());
        if self.may_write {
            self.rest.drain(..count);
            self.rest.shrink_to(2 * WRITTEN_PAGES * Self::PAGE);
            self.kept.resize_with(KEPT_PAGES, Mutex::default);
            self.written += count;
        }
    }

    fn offset(item: usize) -> u64 {
        (item * size_of::<T>()) as u64
    }

    #[inline]
    pub fn get(&self, range: Range<usize>) -> Cow<'_, [T]> {
        match range.start.checked_sub(self.written) {
            Some(first) => Cow::Borrowed(&self.rest[first..range.end - self.written]),
            None => Cow::Owned(self.read(range)),
        }
    }

    #[inline]
    pub fn at(&self, index: usize) -> T {
        self.get(index..index + 1)[0]
    }

    pub fn all(&self) -> Cow<'_, [T]> {
        self.get(0..self.len())
    }

    pub fn into_vec(self) -> Vec<T> {
        if self.written == 0 { self.rest } else { self.read(0..self.len()) }
    }

    pub fn iter(&self) -> impl Iterator<Item = T> {
        let pages = (0..self.written).step_by(Self::PAGE);
        let written = pages.flat_map(|first| self.read(first..first + Self::PAGE));
        written.chain(self.rest.iter().copied())
    }

    fn read(&self, range: Range<usize>) -> Vec<T> {
        let mut items = Vec::with_capacity(range.len());
        for number in range.start / Self::PAGE..range.end.min(self.written).div_ceil(Self::PAGE) {
            let mut kept =
                self.kept[number % KEPT_PAGES].lock().unwrap_or_else(PoisonError::into_inner);
            let ((known, bytes), first) = (&mut *kept, number * Self::PAGE);
            if *known != Some(number) {
                bytes.resize(Self::PAGE * size_of::<T>(), 0);
                self.with_file(|file| file.read_exact_at(bytes, Self::offset(first)));
                *known = Some(number);
            }
            let wanted = bytes.chunks_exact(size_of::<T>()).take(range.end - first);
            items.extend(
                wanted.skip(range.start.saturating_sub(first)).map(pod_read_unaligned::<T>),
            );
        }
        items.extend(&self.rest[..range.end.saturating_sub(self.written)]);
        items
    }

    /// Hands each item to `change` in order, with its index.
    pub fn update(&mut self, mut change: impl FnMut(usize, &mut T)) {
        for first in (0..self.written).step_by(Self::PAGE) {
            let before = self.read(first..first + Self::PAGE);
            let mut after = before.clone();
            (first..).zip(&mut after).for_each(|(index, item)| change(index, item));
            let [before, after] = [&before, &after].map(|items| cast_slice::<T, u8>(items));
            if after != before {
                self.with_file(|file| file.write_all_at(after, Self::offset(first)));
            }
        }
        self.kept.fill_with(Mutex::default);
        (self.written..).zip(&mut self.rest).for_each(|(index, item)| change(index, item));
    }

    /// A disk that loses what it took leaves nothing to go on with.
    fn with_file(&self, work: impl FnOnce(&File) -> std::io::Result<()>) {
        if let Some(Err(cause)) = self.file.as_ref().map(work) {
            panic!("a temporary file in {} failed: {cause}", std::env::temp_dir().display());
        }
    }
}

impl std::io::Write for Spool<u8> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.extend(bytes.iter().copied());
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use xxhash_rust::xxh3::xxh3_64;

    use super::*;

    /// Its size does not divide a page's.
    type Item = [u32; 3];

    fn draw(what: usize, below: usize) -> usize {
        xxh3_64(&what.to_le_bytes()) as usize % below
    }

    /// Fills, changes and reads a spool beside a plain list. Gives how many items stayed in memory.
    fn check(mut spool: Spool<Item>) -> usize {
        let mut plain = Vec::new();
        while plain.len() < 3 * KEPT_PAGES * Spool::<Item>::PAGE / 2 {
            let (first, count) = (plain.len(), draw(plain.len(), 5000) + 1);
            plain.extend((first..first + count).map(|at| [at as u32, 0, 7]));
            spool.extend(plain[first..].iter().copied());
            assert_eq!(spool.get(first..spool.len()), &plain[first..]);
        }
        let change = |at: usize, item: &mut Item| item[1] += u32::from(at.is_multiple_of(3001));
        plain.iter_mut().enumerate().for_each(|(at, item)| change(at, item));
        spool.update(change);
        assert!(spool.iter().eq(plain.iter().copied()));
        for turn in 0..500 {
            let first = draw(turn, plain.len());
            let range = first..plain.len().min(first + draw(!turn, [2, 40, 9000][turn % 3]));
            assert_eq!(spool.get(range.clone()), &plain[range]);
            assert_eq!(spool.at(first), plain[first]);
        }
        let in_memory = spool.rest.len();
        assert_eq!(spool.into_vec(), plain);
        in_memory
    }

    #[test]
    fn a_list_on_disk_reads_as_one_in_memory_does_and_holds_little() {
        let most = WRITTEN_PAGES * Spool::<Item>::PAGE;
        assert!(check(Spool::default()) > 2 * most);
        assert!(check(Spool::new(true)) < most);
    }

    #[test]
    fn nothing_is_lost_where_the_file_takes_nothing() {
        let read_only = File::open(std::env::current_exe().unwrap()).unwrap();
        assert_eq!(
            check(Spool { file: Some(read_only), ..Spool::new(true) }),
            check(Spool::default())
        );
    }
}
