//! Each factor of a call's pool beside its reference, for those who ask why a cause won.

use gpublame_telemetry::stats::{mean, rounded};
use gpublame_telemetry::time::Window;
use serde::Serialize;

use super::queue::AROUND_NS;
use super::{Blame, Causes};
use crate::history::Factor;
use crate::replay::Suspect;
use crate::shifts;
use crate::slowdowns::Symptom;

/// One factor, in the minute around a call.
#[derive(Debug, Clone, Serialize)]
pub struct FactorReading {
    /// Its name, as in the table `changes`.
    pub factor: &'static str,
    #[serde(skip)]
    pub kind: Factor,
    pub now: f64,
    pub reference: f64,
    /// It had moved by more than chance explains.
    pub has_moved: bool,
    /// The share of the call's time in a queue that putting it back cures in a replay.
    pub cures: f64,
}

impl Causes<'_> {
    /// The factors of the pool that a blame names. There are none where it names no model's call.
    pub fn factors(&self, blame: &Blame) -> Vec<FactorReading> {
        self.factors_of(blame).unwrap_or_default()
    }

    fn factors_of(&self, blame: &Blame) -> Option<Vec<FactorReading>> {
        let context = self.context;
        let id = blame.call?;
        let call = &context.work.served[id];
        let replica = context.work.replica_of(id);
        let pool = context.work.pool_of(replica);
        let reference = context.reference.pools.get(&pool.id)?;
        let usual = context.usual[id].as_ref()?;
        let around = Window { since: call.sent_ns, until: call.sent_ns }.widened(AROUND_NS);
        let demand = shifts::demand(pool, context.reference, around)?;
        let requests = pool.requests_in(
            Window { since: call.trace_start_ns, until: call.trace_start_ns }.widened(AROUND_NS),
        );
        let first_attempts = mean(requests.iter().map(|request| request.first_attempts.into()))?;
        let calls = mean(requests.iter().map(|request| request.calls.into()))?;
        let near = pool.calls[pool.places(around)].iter().map(|&id| &context.work.served[id]);
        let own = near.clone().filter(|other| other.replica == call.replica);
        let serving = pool.serving_at(call.sent_ns).max(1) as f64;
        let standing_ms = |factor| {
            let own = usual
                .standing
                .iter()
                .filter(|(change, _)| context.reference.changes[*change].factor == factor);
            own.map(|(_, ms)| ms).sum::<f64>()
        };
        let mut rows = vec![
            (Factor::Requests, demand.verifications.now, demand.verifications.usual),
            (Factor::CallsEach, first_attempts, reference.calls_each),
            (Factor::AttemptsEach, calls / first_attempts.max(1.0), 1.0),
            (Factor::Replicas, serving, (reference.replicas_at(call.sent_ns) as f64).max(serving)),
            (
                Factor::Share,
                100.0 * own.clone().count() as f64 / near.len() as f64,
                100.0 / serving,
            ),
            (
                Factor::Work,
                mean(own.clone().map(|other| other.alone_ms))?,
                usual.alone.ms - standing_ms(Factor::Work),
            ),
        ];
        if call.split {
            rows.push((
                Factor::HostWork,
                mean(own.map(|other| other.host_ms))?,
                usual.host.ms - standing_ms(Factor::HostWork),
            ));
        }

        let factor_of = |suspect| match suspect {
            Suspect::Shift(at) if context.shifts[at].moved.factor == Factor::MeanWork => {
                Factor::Work
            }
            Suspect::Shift(at) => context.shifts[at].moved.factor,
            Suspect::Slowdown(id) if context.slowdowns[id].replica != call.replica => Factor::Share,
            Suspect::Slowdown(id) if context.slowdowns[id].symptom == Symptom::Host => {
                Factor::HostWork
            }
            Suspect::Slowdown(_) => Factor::Work,
        };
        let cures = self.replay(id).cures(id);
        let is_here = |&at: &usize| {
            let shift = &context.shifts[at];
            let is_its_member =
                |member: usize| pool.members[member].replicas.contains(&call.replica);
            shift.pool == replica.pool_index
                && shift.member.is_none_or(is_its_member)
                && shift.kept(call).is_some()
        };
        let slow = context
            .slowdowns_of(call.replica)
            .filter(|&own| context.slowdowns[own].calls.contains(&context.work.turn(id)));
        let moved = (0..context.shifts.len())
            .filter(is_here)
            .map(Suspect::Shift)
            .chain(slow.map(Suspect::Slowdown));
        let moved = Vec::from_iter(moved.chain(cures.iter().map(|cure| cure.suspect)));
        let reading = |(kind, now, reference): (Factor, f64, f64)| {
            // A factor that moved is shown as its finding has it, over all of its time.
            let shift = moved.iter().find_map(|&suspect| match suspect {
                Suspect::Shift(at) if context.shifts[at].moved.factor == kind => {
                    Some(&context.shifts[at].moved)
                }
                _ => None,
            });
            let (now, reference) = shift.map_or((now, reference), |shift| (shift.now, shift.usual));
            let own = cures.iter().filter(|cure| factor_of(cure.suspect) == kind);
            FactorReading {
                factor: kind.name(),
                kind,
                now: rounded(now),
                reference: rounded(reference),
                has_moved: moved.iter().any(|&suspect| factor_of(suspect) == kind),
                cures: rounded(own.map(|cure| cure.share).fold(0.0, f64::max)),
            }
        };
        Some(rows.into_iter().map(reading).collect())
    }
}
