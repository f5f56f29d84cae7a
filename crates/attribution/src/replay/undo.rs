//! What it means to put a factor back: some calls would have taken less work, or would not have come.

use gpublame_pool::{ReplicaIndex, ServedCall};
use gpublame_telemetry::stats::{IntervalSet, union};
use gpublame_telemetry::time::Window;

use super::{Findings, Suspect};
use crate::context::HourContext;
use crate::history::Factor;
use crate::replicas::{CallIndex, PoolCalls};
use crate::shifts::{Shift, deviations};
use crate::slowdowns::{Slowdown, Symptom};
use crate::thresholds::LIGHT_CALL;

/// A balancer avoided a slow replica if that got so many standard deviations fewer calls than its share.
const AVOIDED_DEVIATIONS: f64 = 3.0;

pub struct Undoing<'a> {
    context: &'a HourContext<'a>,
    pub suspect: Suspect,
    pub during: Window,
    /// The replicas whose queues it may have built.
    replicas: Vec<ReplicaIndex>,
    /// The share of their time that it took from replicas whose own calls do not show it.
    pub stolen_share: f64,
    /// For a slowdown that a balancer avoided, the share of their calls that the other replicas would have had anyway.
    siblings_kept: f64,
    /// When the pool's retries followed from some other suspect.
    other_faults: IntervalSet,
    /// It says nothing of the calls that were sent at these times.
    pub silent: IntervalSet,
    /// It speaks of a time when the other suspects are over, so a queue that it cures is not theirs.
    pub comes_after: bool,
}

/// A call with one suspect undone.
pub struct Undone {
    /// The share of such calls that would still have come to its replica.
    pub kept: f64,
    /// The share of its work that it would have needed.
    pub work: f64,
}

/// Every suspect that may have built a queue in a pool.
pub fn of_pool<'a>(
    context: &'a HourContext<'a>,
    findings: &Findings,
    index: usize,
) -> Vec<Undoing<'a>> {
    let work = &context.work;
    let pool = &work.pools[index];
    let shifts = context.shifts.iter().enumerate().filter(|(_, shift)| shift.pool == index);
    let retries = union(
        shifts.clone().filter(|(_, shift)| is_of_retries(shift)).map(|(_, shift)| shift.during),
    );
    let undoing = |suspect, during, replicas| Undoing {
        context,
        suspect,
        during,
        replicas,
        stolen_share: 0.0,
        siblings_kept: 1.0,
        other_faults: IntervalSet::default(),
        silent: IntervalSet::default(),
        comes_after: false,
    };
    let mut all = Vec::new();
    for (id, slowdown) in
        context.slowdowns.iter_enumerated().filter(|(id, _)| !findings[*id].follows_from_load)
    {
        let slow = &work.replicas[slowdown.replica];
        let mut own = undoing(Suspect::Slowdown(id), slowdown.bounds, vec![slowdown.replica]);
        if slow.pool == pool.id {
            own.siblings_kept = siblings_kept(pool, slowdown);
            own.stolen_share = f64::from(slowdown.symptom == Symptom::Pause);
            if own.siblings_kept < 1.0
                || retries.within(slowdown.during.since, slowdown.during.until) > 0
            {
                own.replicas = pool.replicas.clone();
            }
        } else {
            // A queue in front of a process grows when any of its models is slow.
            own.replicas = pool.replicas.clone();
            own.replicas.retain(|&replica| {
                work.replicas[replica].process == slow.process && slowdown.symptom != Symptom::Pause
            });
            own.stolen_share = slowdown.loss;
        }
        all.extend((!own.replicas.is_empty()).then_some(own));
    }
    for (at, shift) in shifts.clone().filter(|(_, shift)| !is_of_retries(shift)) {
        let replicas = shift.member.map_or(&pool.replicas, |member| &pool.members[member].replicas);
        all.push(undoing(Suspect::Shift(at), shift.during, replicas.clone()));
    }
    // Retries follow from any queue, so those of a fault's time are its doing. Once the fault has been over for
    // as long as it lasted, a queue that first attempts alone would have drained is the doing of all retries.
    let short = all.iter().filter(|other| other.is_a_known_fault(findings));
    let faults = Vec::from_iter(short.map(|other| other.during));
    let with_its_backlog =
        |own: &Window| Window { until: own.until.saturating_add(own.length()), ..*own };
    for (at, shift) in shifts.filter(|(_, shift)| is_of_retries(shift)) {
        let of_retries = || undoing(Suspect::Shift(at), shift.during, pool.replicas.clone());
        all.push(Undoing { other_faults: union(faults.iter().copied()), ..of_retries() });
        all.push(Undoing {
            silent: union(faults.iter().map(with_its_backlog)),
            comes_after: true,
            ..of_retries()
        });
    }
    all
}

fn is_of_retries(shift: &Shift) -> bool {
    shift.moved.factor == Factor::AttemptsEach
}

fn siblings_kept(pool: &PoolCalls, slowdown: &Slowdown) -> f64 {
    let calls = pool.places(slowdown.during);
    let member = pool.members.iter().find(|member| member.replicas.contains(&slowdown.replica));
    let places = member.map_or(&[][..], |member| &member.places);
    let own = (places.partition_point(|&place| place < calls.end)
        - places.partition_point(|&place| place < calls.start)) as f64;
    let others = pool.members.iter().filter(|other| {
        !other.replicas.contains(&slowdown.replica)
            && other.serves_at(slowdown.during.since.midpoint(slowdown.during.until))
    });
    let all = calls.len() as f64;
    let fair = all / (others.count() + 1) as f64;
    if deviations(fair, own) >= AVOIDED_DEVIATIONS { (all - fair) / (all - own) } else { 1.0 }
}

impl Undoing<'_> {
    pub fn reaches(&self, replica: ReplicaIndex) -> bool {
        self.replicas.contains(&replica)
    }

    /// Whether the retries of its time are its doing.
    fn is_a_known_fault(&self, findings: &Findings) -> bool {
        match self.suspect {
            Suspect::Slowdown(id) => {
                findings[id].reason.is_some() || self.context.slowdowns[id].loss >= 0.5
            }
            Suspect::Shift(at) => !self.context.shifts[at].is_built_in(),
        }
    }

    pub fn undo(&self, id: CallIndex) -> Undone {
        let call = &self.context.work.served[id];
        let mut undone = match self.suspect {
            Suspect::Slowdown(slowdown) => {
                self.without_slowdown(&self.context.slowdowns[slowdown], id, call)
            }
            Suspect::Shift(shift) => self.without_shift(&self.context.shifts[shift], id, call),
        };
        if call.is_retry
            && self.during.widened(call.sent_ns - call.trace_start_ns).contains(call.sent_ns)
            && !self.other_faults.contains(call.sent_ns)
        {
            undone.kept = 0.0;
        }
        undone
    }

    fn without_slowdown(&self, slowdown: &Slowdown, id: CallIndex, call: &ServedCall) -> Undone {
        if call.replica != slowdown.replica {
            let kept =
                if slowdown.bounds.contains(call.sent_ns) { self.siblings_kept } else { 1.0 };
            return Undone { kept, work: 1.0 };
        }
        let usual = self.context.usual[id]
            .as_ref()
            .filter(|_| slowdown.calls.contains(&self.context.work.turn(id)));
        let own_ms = (call.host_ms + call.alone_ms).max(1e-6);
        let work = usual.map_or(1.0, |usual| match (slowdown.change, slowdown.symptom) {
            (Some(change), _) => {
                let part = usual.standing.iter().find(|(own, _)| *own == change);
                1.0 - part.map_or(0.0, |(_, ms)| ms / usual.work())
            }
            (None, Symptom::Host) => (call.host_ms / slowdown.ratio + call.alone_ms) / own_ms,
            (None, Symptom::Pause) => (usual.work() / own_ms).min(1.0),
            (None, _) => (call.host_ms + call.alone_ms / slowdown.ratio) / own_ms,
        });
        Undone { kept: 1.0, work }
    }

    fn without_shift(&self, shift: &Shift, id: CallIndex, call: &ServedCall) -> Undone {
        match (shift.kept(call), shift.moved.factor) {
            (None, _) | (_, Factor::AttemptsEach) => Undone { kept: 1.0, work: 1.0 },
            (Some(_), Factor::MeanWork) => {
                let ratio = self
                    .context
                    .usual
                    .work_ratio(id, call)
                    .filter(|&ratio| ratio > LIGHT_CALL)
                    .unwrap_or(1.0);
                Undone {
                    kept: 1.0,
                    work: (call.host_ms + call.alone_ms / ratio)
                        / (call.host_ms + call.alone_ms).max(1e-6),
                }
            }
            (Some(kept), _) => Undone { kept, work: 1.0 },
        }
    }
}
