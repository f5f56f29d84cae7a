//! The callers' side: a trace takes a thread, makes its calls in their order, and tries again after a timeout.

use super::{Arrival, Engine, Event, Waiting};
use crate::cluster::Template;

#[derive(Default, Clone, Copy)]
struct Step {
    /// The edges that are still to come, and the earliest start so far.
    edges: u32,
    start_ms: f64,
    /// The try that the caller waits for, from 0.
    attempt: u8,
    is_over: bool,
}

/// A trace under way. Its end is the first step, and its calls follow.
#[derive(Default)]
pub struct Request {
    pub arrival: usize,
    steps: Vec<Step>,
    has_failed: bool,
    /// The steps, tries and timers that still refer to it.
    holds: usize,
}

impl<'a> Engine<'a> {
    pub(super) fn arrival(&self, flight: u32) -> (&'a Arrival, &'a Template) {
        let arrival = &self.arrivals[self.flights.items[flight as usize].arrival];
        (arrival, &self.rules.templates[arrival.template])
    }

    pub(super) fn real_ns(&self, flight: u32) -> i64 {
        let (arrival, _) = self.arrival(flight);
        arrival.real_ns + ((self.now - arrival.ms) * 1e6) as i64
    }

    fn request(&mut self, flight: u32) -> &mut Request {
        &mut self.flights.items[flight as usize]
    }

    fn release(&mut self, flight: u32) {
        self.request(flight).holds -= 1;
        if self.request(flight).holds == 0 {
            self.flights.free.push(flight);
        }
    }

    pub(super) fn arrive(&mut self, index: usize) {
        let (arrival, flight) = (&self.arrivals[index], self.flights.take());
        let template = &self.rules.templates[arrival.template];
        (self.now, self.weight) = (arrival.ms, arrival.weight.into());
        let request = self.request(flight);
        (request.arrival, request.has_failed) = (index, false);
        request.holds = template.jobs.len() + 1;
        request.steps.clear();
        request.steps.resize(template.jobs.len() + 1, Step::default());
        template.edges.iter().for_each(|edge| request.steps[edge.to as usize].edges += 1);
        if template.is_verification && self.threads == 0 {
            return self.backlog.push_back(flight);
        }
        self.threads -= usize::from(template.is_verification);
        self.go_on(flight, 0, self.now);
    }

    pub(super) fn free_thread(&mut self) {
        let Some(flight) = self.backlog.pop_front() else { return self.threads += 1 };
        let ((arrival, _), gateway) = (self.arrival(flight), self.pools.len());
        self.outcome.pools[gateway].lost_ms += f64::from(arrival.weight) * (self.now - arrival.ms);
        self.note_wait(gateway, self.now - arrival.ms);
        self.go_on(flight, 0, self.now);
    }

    /// Schedules the calls that were waiting for `from`, which is a call or the trace's start.
    fn go_on(&mut self, flight: u32, from: u32, ms: f64) {
        let (_, template) = self.arrival(flight);
        let first = template.edges.partition_point(|edge| edge.from < from);
        for edge in template.edges[first..].iter().take_while(|edge| edge.from == from) {
            let step = &mut self.request(flight).steps[edge.to as usize];
            step.edges -= 1;
            step.start_ms = step.start_ms.max(ms + f64::from(edge.ms));
            match (step.edges, step.start_ms, edge.to) {
                (0, end, 0) if template.is_verification => self.end(flight, end),
                (0, start, to @ 1..) => self.at(start, Event::Sent { flight, job: to - 1 }),
                _ => {}
            }
        }
        self.release(flight);
    }

    fn end(&mut self, flight: u32, end_ms: f64) {
        let ((arrival, _), budget_ms) = (self.arrival(flight), self.rules.budget_ms);
        let least_ms = if self.request(flight).has_failed { budget_ms + 1.0 } else { 0.0 };
        let took_ms = (end_ms - arrival.ms).max(least_ms) as f32;
        self.outcome.durations.push((took_ms, arrival.weight));
        self.outcome.breaches +=
            f64::from(arrival.weight) * f64::from(f64::from(took_ms) > budget_ms);
        if self.rules.cluster.gateway.threads.is_some() {
            self.at(end_ms, Event::Answered);
        }
    }

    pub(super) fn send(&mut self, flight: u32, job: u32) {
        let own = &self.arrival(flight).1.jobs[job as usize];
        let timeout = self.rules.cluster.pools[own.pool as usize]
            .timeout
            .filter(|_| self.rules.with_timeouts);
        let request = self.request(flight);
        request.holds += 1 + usize::from(timeout.is_some());
        let attempt = request.steps[job as usize + 1].attempt;
        if let Some(timeout) = timeout {
            self.at(self.now + timeout.ms, Event::TimedOut { flight, job });
        }
        let server = self.choose(own, flight);
        self.enqueue(server, Waiting { flight, job, attempt, since: self.now });
    }

    /// A call that was given up stays in its queue, and is still served.
    pub(super) fn time_out(&mut self, flight: u32, job: u32) {
        let pool =
            &self.rules.cluster.pools[self.arrival(flight).1.jobs[job as usize].pool as usize];
        let request = self.request(flight);
        let step = &mut request.steps[job as usize + 1];
        if !step.is_over && pool.timeout.is_some_and(|timeout| step.attempt < timeout.retries) {
            step.attempt += 1;
            self.outcome.retries += 1;
            self.send(flight, job);
        } else if !step.is_over {
            (step.is_over, request.has_failed) = (true, true);
            self.go_on(flight, job + 1, self.now);
        }
        self.release(flight);
    }

    pub(super) fn answer(&mut self, call: &Waiting, end_ms: f64) {
        let step = &mut self.request(call.flight).steps[call.job as usize + 1];
        if !step.is_over && step.attempt == call.attempt {
            step.is_over = true;
            self.go_on(call.flight, call.job + 1, end_ms);
        }
        self.release(call.flight);
    }
}
