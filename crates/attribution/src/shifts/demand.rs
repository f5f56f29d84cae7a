//! More requests, more calls for each, and more attempts for each call.

use gpublame_telemetry::time::SECOND;

use super::rises::{Observation, rises};
use super::{Finder, Shift};
use crate::history::Factor;
use crate::replicas::Request;
use crate::thresholds::CALLS_EACH_SPREAD;

/// A figure that varies by [`CALLS_EACH_SPREAD`] from one request to the next says as much as this many arrivals.
const WORTH: f64 = 1.0 / (CALLS_EACH_SPREAD * CALLS_EACH_SPREAD);

impl Finder<'_> {
    pub(super) fn requests(&self) -> Vec<Shift> {
        let rate = |time_ns| {
            self.reference.requests_at(time_ns).0 * self.raised(Factor::Requests, time_ns)
        };
        let arrival = |pair: &[Request]| {
            let seconds = (pair[1].start_ns - pair[0].start_ns) as f64 / SECOND as f64;
            let rate = Some(rate(pair[1].start_ns)).filter(|&rate| rate > 0.0)?;
            Some(Observation {
                time_ns: pair[1].start_ns,
                seen: 1.0,
                expected: seconds * rate / pair[1].weight,
            })
        };
        let mut all = Vec::with_capacity(self.pool.requests.len());
        all.extend(self.pool.requests.all().windows(2).filter_map(arrival));
        let shift = |run: &[Observation]| {
            self.shift(Factor::Requests, run, rate(run[run.len() / 2].time_ns))
        };
        rises(&all).into_iter().map(|run| shift(&all[run])).collect()
    }

    pub(super) fn calls_each(&self) -> Vec<Shift> {
        let usual = |time_ns| self.reference.calls_each * self.raised(Factor::CallsEach, time_ns);
        self.for_each_request(Factor::CallsEach, |request| request.first_attempts.into(), usual)
    }

    /// No retry is healthy, so the reference is one attempt.
    pub(super) fn attempts_each(&self) -> Vec<Shift> {
        let attempts =
            |request: &Request| f64::from(request.calls) / f64::from(request.first_attempts.max(1));
        self.for_each_request(Factor::AttemptsEach, attempts, |_| 1.0)
    }

    fn for_each_request(
        &self,
        factor: Factor,
        figure: impl Fn(&Request) -> f64,
        usual: impl Fn(i64) -> f64,
    ) -> Vec<Shift> {
        if self.pool.requests.iter().all(|request| figure(&request) <= usual(request.start_ns)) {
            return vec![];
        }
        let observation = |request: &Request| Observation {
            time_ns: request.start_ns,
            seen: WORTH * figure(request) / usual(request.start_ns),
            expected: WORTH,
        };
        let all = Vec::from_iter(self.pool.requests.all().iter().map(observation));
        let shift = |run: &[Observation]| self.shift(factor, run, usual(run[0].time_ns));
        rises(&all).into_iter().map(|run| shift(&all[run])).collect()
    }
}
