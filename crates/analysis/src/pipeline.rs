//! Begins steps in order on several threads, and loads what they need only a little ahead.
//!
//! A thread takes the next step if its inputs are there, and otherwise the next input. So no thread
//! waits for a whole batch to end, and what is in memory does not grow with the number of steps.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

/// As much as the main thread has, since a step may call polars.
const STACK_BYTES: usize = 8 << 20;

/// Something to load before a step. They are given in the order of their steps.
pub struct Input<I> {
    pub what: I,
    pub step: usize,
    pub weight: u64,
}

/// Tasks run side by side while they are no more, and no heavier together. One always runs.
#[derive(Clone, Copy)]
pub struct Limits {
    pub threads: usize,
    pub weight: u64,
}

impl Limits {
    /// How many of some tasks, from the first on, may run side by side.
    pub fn fitting(self, weights: impl Iterator<Item = u64>) -> usize {
        let mut sum = 0;
        let fits = |weight: &u64| {
            sum += weight;
            sum <= self.weight
        };
        weights.take(self.threads).take_while(fits).count().max(1)
    }
}

#[derive(Default)]
struct Progress {
    next_input: usize,
    next_step: usize,
    /// The steps that have not ended.
    open: BTreeSet<usize>,
    /// For each step: its inputs that are not loaded yet.
    missing: Vec<usize>,
    running_weight: u64,
    failed: bool,
}

#[derive(Default)]
struct Shared {
    progress: Mutex<Progress>,
    changed: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until `look` finds something. None once a task has failed.
    fn wait_for<T>(&self, mut look: impl FnMut(&mut Progress) -> Option<T>) -> Option<T> {
        let mut progress = self.lock();
        while !progress.failed {
            if let Some(found) = look(&mut progress) {
                return Some(found);
            }
            progress = self.changed.wait(progress).unwrap_or_else(PoisonError::into_inner);
        }
        None
    }
}

/// A step's place in the order.
pub struct Turn<'a> {
    shared: &'a Shared,
    pub step: usize,
}

impl Turn<'_> {
    /// Waits until all earlier steps are done. False if some task has failed instead.
    pub fn wait(&self) -> bool {
        self.shared
            .wait_for(|progress| (progress.open.first() == Some(&self.step)).then_some(()))
            .is_some()
    }
}

/// Wakes the other threads when a task ends, also by an error or a panic.
struct Running<'a> {
    shared: &'a Shared,
    weight: u64,
    succeeded: bool,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let mut progress = self.shared.lock();
        progress.running_weight -= self.weight;
        progress.failed |= !self.succeeded;
        self.shared.changed.notify_all();
    }
}

enum Task<'a, I> {
    Load(&'a Input<I>),
    Step(usize),
    Stop,
}

impl Progress {
    /// The next task and its weight, if one may begin now.
    fn take<'a, I>(
        &mut self,
        inputs: &'a [Input<I>],
        steps: &[u64],
        limits: Limits,
    ) -> Option<(Task<'a, I>, u64)> {
        let Some(&step_weight) = steps.get(self.next_step) else { return Some((Task::Stop, 0)) };
        let running = self.running_weight;
        let fits = |weight| running == 0 || weight == 0 || running + weight <= limits.weight;
        let fitting = limits.fitting(self.open.iter().map(|&step| steps[step]));
        let horizon = self.open.iter().nth(fitting).copied().unwrap_or(steps.len());
        let (task, weight) = if self.missing[self.next_step] == 0 && fits(step_weight) {
            self.next_step += 1;
            (Task::Step(self.next_step - 1), step_weight)
        } else {
            let input = inputs.get(self.next_input);
            let input = input.filter(|input| input.step < horizon && fits(input.weight))?;
            self.next_input += 1;
            (Task::Load(input), input.weight)
        };
        self.running_weight += weight;
        Some((task, weight))
    }
}

/// `steps` are their weights. After an error no further task begins.
pub fn run<I: Sync, E: Send>(
    inputs: &[Input<I>],
    steps: &[u64],
    limits: Limits,
    load: impl Fn(&I) -> Result<(), E> + Sync,
    step: impl Fn(&Turn) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let shared = &Shared::default();
    shared.lock().missing = vec![0; steps.len()];
    shared.lock().open = (0..steps.len()).collect();
    inputs.iter().for_each(|input| shared.lock().missing[input.step] += 1);
    let work = || {
        while let Some((task, weight)) = shared.wait_for(|now| now.take(inputs, steps, limits)) {
            let mut running = Running { shared, weight, succeeded: false };
            match task {
                Task::Load(input) => {
                    load(&input.what)?;
                    shared.lock().missing[input.step] -= 1;
                }
                Task::Step(number) => {
                    step(&Turn { shared, step: number })?;
                    shared.lock().open.remove(&number);
                }
                Task::Stop => {
                    running.succeeded = true;
                    break;
                }
            }
            running.succeeded = true;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        // A thread that the system refuses leaves its share to the others.
        let spawn =
            |_| std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        let others =
            Vec::from_iter((1..limits.threads.min(inputs.len() + steps.len())).flat_map(spawn));
        let own = work();
        let joined = others.into_iter().map(|other| other.join());
        joined.fold(own, |all, other| {
            all.and(other.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    })
}

/// Runs tasks that need nothing of one another, and gives their results in order.
///
/// A task may call polars, so this is no job for rayon: a rayon thread that waits for polars' pool
/// takes up further tasks meanwhile, on the same stack and with no limit.
pub fn map<I: Copy + Sync, T: Send, E: Send>(
    tasks: impl Iterator<Item = (I, u64)>,
    limits: Limits,
    work: impl Fn(I) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let input = |(at, (task, weight))| Input { what: (at, task), step: 0, weight };
    let results = Mutex::new(BTreeMap::new());
    let load = |&(at, task): &(usize, I)| {
        let result = work(task)?;
        results.lock().unwrap_or_else(PoisonError::into_inner).insert(at, result);
        Ok(())
    };
    run(&Vec::from_iter(tasks.enumerate().map(input)), &[0], limits, load, |_| Ok(()))?;
    Ok(results.into_inner().unwrap_or_else(PoisonError::into_inner).into_values().collect())
}

/// Makes so many things side by side, and hands each to `take` in order. A thread holds one at a time.
pub fn in_order<T, E: Send>(
    count: usize,
    threads: usize,
    make: impl Fn(usize) -> Result<T, E> + Sync,
    take: impl FnMut(T) -> Result<(), E> + Send,
) -> Result<(), E> {
    let take = Mutex::new(take);
    let step = |turn: &Turn| match (make(turn.step)?, turn.wait()) {
        (made, true) => take.lock().unwrap_or_else(PoisonError::into_inner)(made),
        (_, false) => Ok(()),
    };
    run(&[], &vec![0; count], Limits { threads, weight: 0 }, |()| Ok(()), step)
}

/// Runs two tasks that need nothing of one another. They may call polars, as those of [`map`] may.
pub fn side_by_side<A: Send, B>(a: impl FnOnce() -> A + Send, b: impl FnOnce() -> B) -> (A, B) {
    std::thread::scope(|scope| {
        let (a, b) = (scope.spawn(a), b());
        (a.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), b)
    })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    /// Two inputs for each of forty steps, all of weight 10.
    fn run_forty(
        limits: Limits,
        load: impl Fn(&usize) -> Result<(), usize> + Sync,
        step: impl Fn(&Turn) -> Result<(), usize> + Sync,
    ) -> Result<(), usize> {
        let inputs = Vec::from_iter((0..80).map(|at| Input { what: at, step: at / 2, weight: 10 }));
        run(&inputs, &[10; 40], limits, load, step)
    }

    #[test]
    fn steps_that_wait_their_turn_end_in_order_after_their_inputs_and_within_the_limits() {
        for (threads, weight, most) in [(1, 100, 1), (4, 100, 4), (8, 25, 2), (8, 5, 1)] {
            let (loaded, done) = (Mutex::new(vec![]), Mutex::new(vec![]));
            let running = AtomicU64::new(0);
            let busy = || {
                assert!(running.fetch_add(1, SeqCst) < most as u64);
                std::thread::yield_now();
                running.fetch_sub(1, SeqCst);
            };
            let load = |&input: &usize| {
                assert!(input / 2 < done.lock().unwrap().len() + most, "loaded too far ahead");
                busy();
                loaded.lock().unwrap().push(input);
                Ok(())
            };
            let step = |turn: &Turn| {
                let own =
                    loaded.lock().unwrap().iter().filter(|&input| input / 2 == turn.step).count();
                busy();
                assert!(own == 2 && turn.wait());
                done.lock().unwrap().push(turn.step);
                Ok(())
            };
            assert_eq!(run_forty(Limits { threads, weight }, load, step), Ok(()));
            assert_eq!(done.into_inner().unwrap(), Vec::from_iter(0..40));
        }
    }

    #[test]
    fn tasks_that_call_polars_run_no_more_at_once_than_the_limit_and_keep_their_order() {
        use polars::prelude::*;
        let running = AtomicU64::new(0);
        let work = |number: u32| {
            assert!(running.fetch_add(1, SeqCst) < 3);
            let frame = df!("key" => [number, number])?.lazy();
            let groups = frame.group_by(["key"]).agg([len()]).collect()?;
            running.fetch_sub(1, SeqCst);
            groups.column("key")?.get(0)?.try_extract::<u32>()
        };
        let limits = Limits { threads: 3, weight: 100 };
        assert_eq!(map((0..60).map(|n| (n, 1)), limits, work).unwrap(), Vec::from_iter(0..60));
    }

    #[test]
    fn things_that_are_made_side_by_side_are_taken_in_order_and_few_are_held() {
        let (held, mut taken) = (AtomicU64::new(0), vec![]);
        let make = |at| {
            assert!(held.fetch_add(1, SeqCst) < 3);
            Ok::<_, ()>(at)
        };
        let take = |at| {
            held.fetch_sub(1, SeqCst);
            taken.push(at);
            Ok(())
        };
        assert_eq!(in_order(50, 3, make, take), Ok(()));
        assert_eq!(taken, Vec::from_iter(0..50));
        assert_eq!(in_order(50, 3, |at| if at == 7 { Err(at) } else { Ok(()) }, Ok), Err(7));
    }

    #[test]
    fn an_error_or_a_panic_stops_every_thread() {
        let limits = Limits { threads: 4, weight: 100 };
        let fail_at = |bad: usize, at: usize| if at == bad { Err(at) } else { Ok(()) };
        assert_eq!(run_forty(limits, |&input| fail_at(21, input), |_| Ok(())), Err(21));
        let step = |turn: &Turn| {
            assert!(turn.step <= 7 || !turn.wait(), "a step had its turn after one that failed");
            fail_at(7, turn.step)
        };
        assert_eq!(run_forty(limits, |_| Ok(()), step), Err(7));
        let panicking = |turn: &Turn| if turn.step == 7 { panic!("on purpose") } else { Ok(()) };
        assert!(std::panic::catch_unwind(|| run_forty(limits, |_| Ok(()), panicking)).is_err());
    }
}
