//! Which spans are model calls, and how each divides into waiting, host work and GPU work.

use gpublame_telemetry::conventions::{Fact, Phase};
use gpublame_telemetry::{Kind, Mark};
use serde::{Deserialize, Serialize};

use super::Tree;
use crate::vocabulary::Facts;
use crate::{SiteKey, Vocabulary};
use gpublame_telemetry::stats::Stretches;

/// What the spans say of a call's phases. Times are nanoseconds from the call's start.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Phases {
    /// The time in a queue.
    pub wait_ns: Option<i64>,
    /// When GPU work began and ended, and how much of that time it took.
    pub gpu: Option<(i64, i64, i64)>,
}

/// What a trace says of one of its calls.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct CallFacts {
    pub site: SiteKey,
    pub phases: Phases,
    /// The time that passed before its process took it up and that no span shows: the gap of the
    /// hop, or the time in a broker. It is a wait if the replica turns out to have been busy.
    pub gap_ns: i64,
    pub batch: Option<u32>,
    pub error: bool,
}

/// Which spans tell of a call. They are the same in all traces of one shape.
#[derive(Debug)]
pub struct CallSpans {
    /// The call, its descendants in the same process, and then its ancestors there.
    all: Vec<usize>,
    /// The call and those descendants, but for any with impossible times.
    timed: Vec<usize>,
    queue: Vec<usize>,
    inference: Vec<usize>,
    /// The outermost span of its process.
    top: usize,
}

/// Marks the calls. Where several spans on a line state a model (a client and its server, an
/// ensemble and its parts), the innermost is the call; within one process, the outermost that
/// states that same model.
pub fn find(tree: &mut Tree, vocabulary: &Vocabulary) {
    for at in 0..tree.branches.len() {
        let branch = &tree.branches[at];
        let model = vocabulary
            .of_span(branch.row, Fact::Model)
            .or_else(|| vocabulary.of_process(branch.row, Fact::Model));
        let asked_for = branch.parent.filter(|&parent| {
            tree.callee(parent) == Some(at) && tree.branches[parent].row.kind == Kind::Client
        });
        let asked_for =
            asked_for.and_then(|client| vocabulary.of_span(tree.branches[client].row, Fact::Model));
        // A model named only on its phase is the call of the span that holds the phases.
        let is_phase = |at: usize| vocabulary.phase(tree.branches[at].row).is_some();
        let holder = branch.parent.filter(|&parent| {
            model.is_some() && is_phase(at) && !tree.is_remote(at) && parent != 0
        });
        if let Some(holder) = holder.filter(|&holder| tree.branches[holder].model.is_none()) {
            let mut phases = tree.branches[holder]
                .children
                .iter()
                .map(|&child| vocabulary.phase(tree.branches[child].row));
            if phases.clone().filter(|phase| *phase == Some(Phase::Inference)).count() <= 1
                && phases.all(|phase| phase.is_some())
            {
                tree.branches[holder].model = model;
            }
        }
        tree.branches[at].model = model.or(asked_for);
    }

    // A span is part of the call above it when it states no other model in the same process.
    let mut owner: Vec<Option<usize>> = Vec::with_capacity(tree.branches.len());
    for (at, branch) in tree.branches.iter().enumerate() {
        let above = branch.parent.filter(|_| !tree.is_remote(at)).and_then(|parent| owner[parent]);
        let same = above
            .filter(|&above| branch.model.is_none() || branch.model == tree.branches[above].model);
        owner.push(same.or(branch.model.map(|_| at)));
    }
    for at in (0..tree.branches.len()).rev() {
        let branch = &mut tree.branches[at];
        branch.is_call = owner[at] == Some(at) && !branch.holds_call;
        branch.holds_call |= branch.is_call;
        if let Some(parent) = branch.parent.filter(|_| branch.holds_call) {
            tree.branches[parent].holds_call = true;
        }
    }
}

impl Tree<'_> {
    /// Reads the call at a branch.
    pub fn call(&self, at: usize, vocabulary: &Vocabulary) -> CallFacts {
        let spans = &self.call_spans(at, vocabulary);
        let (site, batch) = self.call_site(spans, vocabulary);
        let (phases, gap_ns) = (self.phases(spans), self.gap_before(spans));
        CallFacts { site, phases, gap_ns, batch, error: self.call_failed(spans) }
    }

    /// Finds the spans of the call at a branch. They serve every tree of this shape.
    pub fn call_spans(&self, at: usize, vocabulary: &Vocabulary) -> CallSpans {
        let mut all = self.within_call(at);
        let timed = Vec::from_iter(all.iter().copied().filter(|&at| !self.branches[at].row.odd));
        let [queue, inference] = [Phase::Queue, Phase::Inference].map(|phase| {
            let is_named = |&at: &usize| vocabulary.phase(self.branches[at].row) == Some(phase);
            timed.iter().copied().skip(1).filter(is_named).collect()
        });
        all.extend(self.lineage(at).skip(1));
        CallSpans { all, timed, queue, inference, top: self.lineage(at).last().unwrap_or(at) }
    }

    /// Where a call ran, and the size of its batch.
    pub fn call_site(&self, spans: &CallSpans, vocabulary: &Vocabulary) -> (SiteKey, Option<u32>) {
        let at = spans.all[0];
        let (branch, facts) = (&self.branches[at], self.facts(at, &spans.all, vocabulary));
        let site = SiteKey {
            model: branch.model,
            version: facts[Fact::Version as usize],
            entry: Some(branch.row.name),
            ..self.site_by(at, &facts, vocabulary)
        };
        let batch = facts[Fact::BatchSize as usize].and_then(|size| vocabulary.number(size));
        (site, batch.filter(|&size| size > 0))
    }

    /// The sets of attributes that, with the shape, decide [`Tree::call_site`].
    #[inline]
    pub fn call_sets(
        &self,
        spans: &CallSpans,
        vocabulary: &Vocabulary,
    ) -> impl Iterator<Item = u32> {
        let sets = spans.all.iter().map(|&span| self.branches[span].row.attributes);
        let resource = self.branches[spans.all[0]].row.resource;
        sets.filter(|&set| vocabulary.is_telling(set)).chain([resource])
    }

    /// Whether one of a call's spans ended in an error. The root's counts only if it is the call.
    #[inline]
    pub fn call_failed(&self, spans: &CallSpans) -> bool {
        let at = spans.all[0];
        spans.all.iter().any(|&span| self.branches[span].row.error && (span >= at || span != 0))
    }

    /// Where a span ran, by the first of `spans` that says, or else by its resource.
    pub fn site(&self, at: usize, spans: &[usize], vocabulary: &Vocabulary) -> SiteKey {
        self.site_by(at, &self.facts(at, spans, vocabulary), vocabulary)
    }

    #[inline]
    fn site_by(&self, at: usize, facts: &Facts, vocabulary: &Vocabulary) -> SiteKey {
        let (row, fact) = (self.branches[at].row, |fact| facts[fact as usize]);
        SiteKey {
            service: row.service,
            pod: fact(Fact::Pod),
            host: fact(Fact::Host),
            instance: vocabulary.instance(row),
            gpu_uuid: fact(Fact::GpuUuid),
            gpu_index: fact(Fact::GpuIndex).and_then(|index| vocabulary.number(index)),
            mapped_gpu: vocabulary.mapped_gpu(row),
            ..SiteKey::default()
        }
    }

    fn facts(&self, at: usize, spans: &[usize], vocabulary: &Vocabulary) -> Facts {
        let sets = spans.iter().map(|&span| self.branches[span].row.attributes);
        vocabulary.first_stated(sets, self.branches[at].row.resource)
    }

    /// Whether the root is itself a call, or is Triton's span around one.
    pub fn is_servers_own(&self, vocabulary: &Vocabulary) -> bool {
        self.root().is_call
            || self
                .root()
                .children
                .iter()
                .any(|&at| !self.is_remote(at) && vocabulary.is_tritons(self.branches[at].row))
    }

    /// Whether the root is a lone span whose model is only its process's. A health check is one.
    pub fn may_be_no_call(&self, vocabulary: &Vocabulary) -> bool {
        self.root().is_call
            && self.root().children.is_empty()
            && vocabulary.of_span(self.root().row, Fact::Model).is_none()
    }

    /// A call and its descendants in the same process.
    fn within_call(&self, call: usize) -> Vec<usize> {
        let mut found = vec![call];
        let mut next = 0;
        while let Some(&at) = found.get(next) {
            found.extend(
                self.branches[at].children.iter().copied().filter(|&child| !self.is_remote(child)),
            );
            next += 1;
        }
        found
    }

    /// A call's phases, from Triton's events or from the names of its children.
    pub fn phases(&self, spans: &CallSpans) -> Phases {
        let row = |at: &usize| self.branches[*at].row;
        let (start, length) = (row(&spans.all[0]).start_ns, row(&spans.all[0]).duration_ns);
        let offset = |ns: i64| ns.saturating_sub(start).clamp(0, length);

        let mark =
            |mark: Mark| {
                spans.timed.iter().map(row).find_map(|row| {
                    Some(offset(row.start_ns.saturating_add(row.mark(mark as usize)?)))
                })
            };
        if let Some(computing) = mark(Mark::ComputeStart) {
            let from = mark(Mark::ComputeInputEnd).unwrap_or(computing).max(computing);
            let to = mark(Mark::ComputeOutputStart)
                .or(mark(Mark::ComputeEnd))
                .unwrap_or(length)
                .max(from);
            let wait_ns = computing - mark(Mark::QueueStart).unwrap_or(0).min(computing);
            return Phases { wait_ns: Some(wait_ns), gpu: Some((from, to, to - from)) };
        }

        let times = |at| (offset(row(at).start_ns), offset(row(at).start_ns + row(at).duration_ns));
        let [wait, gpu] = [&spans.queue, &spans.inference].map(|named| match &named[..] {
            [only] => Some(times(only)).map(|(from, to)| (from, to, to - from)),
            several => {
                let times = several.iter().map(times);
                let (from, to) = times.clone().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))?;
                Some((from, to, times.collect::<Stretches>().within(from, to)))
            }
        });
        Phases { wait_ns: wait.map(|(_, _, ns)| ns), gpu }
    }

    /// See [`CallFacts::gap_ns`].
    pub fn gap_before(&self, &CallSpans { top, .. }: &CallSpans) -> i64 {
        let row = self.branches[top].row;
        let Some(caller) = self.sender(top).filter(|caller| !caller.odd && !row.odd) else {
            return 0;
        };
        if row.kind == Kind::Consumer || row.follows {
            (row.start_ns - caller.start_ns - caller.duration_ns).max(0)
        } else if self.branches[top].parent.and_then(|parent| self.callee(parent)) == Some(top) {
            (caller.duration_ns - row.duration_ns).max(0)
        } else {
            0
        }
    }

    fn sender(&self, at: usize) -> Option<&crate::SpanRow> {
        let id = self.branches[at].row.parent?;
        let parent = &self.branches[self.branches[at].parent?];
        let near = [parent]
            .into_iter()
            .chain(parent.children.iter().map(|&sibling| &self.branches[sibling]));
        near.map(|branch| branch.row).find(|row| row.span_id == id)
    }
}
