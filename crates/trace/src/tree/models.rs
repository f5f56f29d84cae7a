//! Which spans are model calls, and of which models.
//!
//! A model is *stated* by an attribute, the config or a framework's conventions. Where nothing states
//! one, it is *inferred* for a request that a service serves, from GPU evidence or from names.

use gpublame_telemetry::Kind;
use gpublame_telemetry::conventions::{Fact, Phase};
use gpublame_telemetry::frameworks::Sign;
use rustc_hash::FxHashSet;

use super::Tree;
use crate::{SpanRow, Vocabulary, Word};

/// The most ancestors that are asked for the model of a framework's span.
const MAX_ANCESTORS: usize = 16;

/// The model that a span states, or that its process states for all of its work.
pub(super) fn stated(row: &SpanRow, vocabulary: &Vocabulary) -> Option<Word> {
    let is_work =
        || !vocabulary.is_probe_or_poll(row) && !matches!(row.kind, Kind::Client | Kind::Producer);
    vocabulary
        .of_span(row, Fact::Model)
        .or_else(|| vocabulary.of_process(row, Fact::Model).filter(|_| is_work()))
}

/// The name of the model that a span seems to run, if it begins its process's part of a trace.
/// A root's own name proves nothing, because a gateway's routes are named after models too.
pub(super) fn inferred(row: &SpanRow, is_root: bool, vocabulary: &Vocabulary) -> Option<Word> {
    let task = vocabulary.meaning(row).task;
    let (request, service) =
        (vocabulary.hints(task.unwrap_or(row.name)), vocabulary.hints(row.service));
    let (is_on_gpus, states_models) = vocabulary.evidence(row);
    let is_work = !(matches!(row.kind, Kind::Client | Kind::Producer)
        || request.is_probe
        || vocabulary.is_probe_or_poll(row)
        || request.only_reads
        || request.is_chore);
    let framework = vocabulary.framework(row).map(|(_, framework)| framework);
    let is_served = framework.is_some_and(|framework| framework.serves_models);
    let is_named = (request.is_inference || request.is_model_work || service.is_model_service)
        && !service.is_no_model_service
        && (!is_root || row.kind == Kind::Consumer);
    if !is_work || (states_models && !is_served) || !(is_on_gpus || is_served || is_named) {
        return None;
    }
    // One service may serve several models, each under a route of its own.
    let has_a_fixed_name =
        framework.is_some_and(|framework| matches!(framework.sign, Sign::Name(_)));
    let names_it_better = vocabulary.name(row.service).starts_with("unknown_service")
        || (request.is_model_work && !service.is_model_work && !has_a_fixed_name);
    Some(task.unwrap_or(if names_it_better { row.name } else { row.service }))
}

/// The model that a framework names on its span, on that span's resource, or on a span above it.
fn of_framework(tree: &Tree, at: usize, vocabulary: &Vocabulary) -> Option<Word> {
    let row = tree.branches[at].row;
    let (framework, _) = vocabulary.framework(row)?;
    let named = |set: u32| vocabulary.set_states(set).meaning.frameworks[framework].1;
    let ancestors =
        std::iter::successors(tree.branches[at].parent, |&above| tree.branches[above].parent);
    let mut ancestors = ancestors.take(MAX_ANCESTORS).map(|above| tree.branches[above].row);
    named(row.attributes)
        .or(named(row.resource))
        .or_else(|| ancestors.find_map(|row| named(row.attributes)))
}

fn name_stated(tree: &mut Tree, vocabulary: &Vocabulary) {
    let mut checked = FxHashSet::default();
    for at in usize::from(tree.is_session())..tree.branches.len() {
        let branch = &tree.branches[at];
        // What a probe or a poll does within its process is no more a call than it is itself.
        let above = branch.parent.filter(|_| !branch.remote).map(|parent| &tree.branches[parent]);
        let is_idle = above
            .is_some_and(|above| above.model.is_none() && vocabulary.is_probe_or_poll(above.row));
        let own = if is_idle {
            vocabulary.of_span(branch.row, Fact::Model)
        } else {
            stated(branch.row, vocabulary)
        };
        let model = own.or_else(|| of_framework(tree, at, vocabulary));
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
        if let Some(holder) =
            holder.filter(|&holder| tree.branches[holder].model.is_none() && checked.insert(holder))
        {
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
}

/// Infers a model for each request that does not pass its work on to another model.
fn name_inferred(tree: &mut Tree, vocabulary: &Vocabulary) {
    let mut passes_it_on = vec![false; tree.branches.len()];
    for at in (usize::from(tree.is_session())..tree.branches.len()).rev() {
        let branch = &tree.branches[at];
        let enters = at == 0
            || branch.remote
            || branch.adopted
            || vocabulary.framework(branch.row).is_some();
        if enters && branch.model.is_none() && !passes_it_on[at] {
            let model = inferred(branch.row, branch.row.parent.is_none(), vocabulary);
            (tree.branches[at].model, tree.branches[at].model_is_inferred) =
                (model, model.is_some());
        }
        let branch = &tree.branches[at];
        let route = vocabulary.peer(branch.row).1.filter(|_| branch.row.kind == Kind::Client);
        let asks_a_model = route.is_some_and(|route| vocabulary.hints(route).is_inference);
        if let Some(parent) = branch.parent.filter(|_| branch.row.kind != Kind::Consumer) {
            passes_it_on[parent] |= passes_it_on[at] || branch.model.is_some() || asks_a_model;
        }
    }
}

/// Marks the calls. Where several spans on a line state a model (a client and its server, an
/// ensemble and its parts), the innermost is the call; within one process, the outermost that
/// states that same model. A message ends the line, so a task that sends the next one is a call too.
pub fn find_calls(tree: &mut Tree, vocabulary: &Vocabulary) {
    name_stated(tree, vocabulary);
    name_inferred(tree, vocabulary);

    // A span is part of the call above it when it states no other model in the same process.
    let mut owner: Vec<Option<usize>> = Vec::with_capacity(tree.branches.len());
    for (at, branch) in tree.branches.iter().enumerate() {
        let above = branch.parent.filter(|_| !tree.is_remote(at)).and_then(|parent| owner[parent]);
        let same = above
            .filter(|&above| branch.model.is_none() || branch.model == tree.branches[above].model);
        // A producer that states a model only asks for it.
        let asks = branch.row.kind == Kind::Producer && !branch.children.is_empty();
        owner.push(same.or(branch.model.filter(|_| !asks).map(|_| at)));
    }
    let mut wraps_a_call = vec![false; tree.branches.len()];
    for at in (0..tree.branches.len()).rev() {
        let branch = &mut tree.branches[at];
        branch.is_call = owner[at] == Some(at) && !wraps_a_call[at];
        // A deployment that calls others is a gateway, and they are its stages.
        branch.model.take_if(|_| wraps_a_call[at] && vocabulary.is_of_a_replica(branch.row));
        if let Some(parent) = branch.parent.filter(|_| branch.row.kind != Kind::Consumer) {
            wraps_a_call[parent] |= wraps_a_call[at] || branch.is_call;
        }
    }
    mark_holders(tree);
}

/// Marks each span that is a call or has one beneath it.
pub(super) fn mark_holders(tree: &mut Tree) {
    tree.branches.iter_mut().for_each(|branch| branch.holds_call = branch.is_call);
    for at in (1..tree.branches.len()).rev() {
        if let Some(parent) = tree.branches[at].parent.filter(|_| tree.branches[at].holds_call) {
            tree.branches[parent].holds_call = true;
        }
    }
}
