//! Tells from the rhythm of a log's rows whether they are of one GPU.
//!
//! nvidia-smi stamps each GPU's row as it reads it. One GPU gives evenly spaced rows, and several
//! give rounds: a few rows in quick succession, and then a pause.

use gpublame_telemetry::time::MILLISECOND;

/// The most GPUs in one host.
const MAX_GPUS: usize = 16;
/// The rhythm is judged each time that so many rows have come, and at the end.
const JUDGED_ROWS: usize = 4 * MAX_GPUS;
/// Rows this close are always in one round. Those of one GPU show by their number that they are not.
const QUICK_NS: i64 = 20 * MILLISECOND;
/// No driver takes longer to get from one GPU to the next.
const SLOWEST_NS: i64 = 400 * MILLISECOND;

/// The times of the latest rows.
#[derive(Default)]
pub struct Rounds {
    times: Vec<i64>,
    /// Whether earlier rows were found to be of one GPU, which a few more cannot refute.
    is_judged: bool,
}

impl Rounds {
    /// Adds a row's time, and says whether the rows have turned out to be of several GPUs.
    pub fn add(&mut self, time_ns: i64) -> bool {
        self.times.push(time_ns);
        if self.times.len() < JUDGED_ROWS {
            return false;
        }
        let is_several = self.shows_several_gpus();
        *self = Rounds { times: Vec::new(), is_judged: true };
        is_several
    }

    pub fn shows_several_gpus(&self) -> bool {
        let gap = |a: &i64, b: &i64| b.saturating_sub(*a).saturating_abs();
        let mut gaps = Vec::from_iter(self.times.windows(2).map(|pair| gap(&pair[0], &pair[1])));
        gaps.sort_unstable();
        let Some(&short) = gaps.get(gaps.len() / 4).filter(|&&short| short <= SLOWEST_NS) else {
            return false;
        };
        let rounds = self.times.chunk_by(|a, b| gap(a, b) <= QUICK_NS.max(3 * short));
        let sizes = Vec::from_iter(rounds.map(<[i64]>::len));
        let is_enough = match self.is_judged {
            true => sizes.len() > 3,
            false => sizes.len() > 1 || short <= QUICK_NS,
        };
        is_enough
            && sizes.iter().all(|&size| size <= MAX_GPUS)
            && 2 * sizes.iter().filter(|&&size| size > 1).count() >= sizes.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn several(gpus: i64, apart_ms: i64, every_ms: i64, rows: i64) -> bool {
        let mut rounds = Rounds::default();
        let time = |row| (row / gpus * every_ms + row % gpus * apart_ms) * MILLISECOND;
        (0..rows).any(|row| rounds.add(time(row))) || rounds.shows_several_gpus()
    }

    #[test]
    fn rounds_are_several_gpus_and_an_even_rhythm_is_one() {
        for rows in [3, 9, 70, 500] {
            for (gpus, apart_ms, every_ms) in
                [(2, 2, 1000), (8, 15, 5000), (4, 1, 100), (2, 150, 2000)]
            {
                assert!(several(gpus, apart_ms, every_ms, rows), "{gpus} GPUs, {rows} rows");
            }
            for every_ms in [50, 100, 1000, 60_000] {
                assert!(!several(1, 0, every_ms, rows), "every {every_ms} ms, {rows} rows");
            }
        }
        assert!(!several(1, 0, 5, 70));
    }
}
