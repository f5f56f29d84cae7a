//! Which spans are model calls, and of which models.
//!
//! A model is *stated* by an attribute, the config or a framework's conventions. Where nothing states
//! one, it is *inferred* for a request that a service serves, from GPU evidence or from names.

use gpublame_telemetry::Kind;
use gpublame_telemetry::conventions::{Attribute, Phase};
use gpublame_telemetry::frameworks::Sign;
use rustc_hash::FxHashSet;

use super::Tree;
use crate::{Interner, SpanRow, Symbol};

/// The most ancestors that are asked for the model of a framework's span.
const MAX_ANCESTORS: usize = 16;

/// The model that a span states, or that its process states for all of its work.
pub(super) fn stated(row: &SpanRow, interner: &Interner) -> Option<Symbol> {
    let is_work =
        || !interner.is_probe_or_poll(row) && !matches!(row.kind, Kind::Client | Kind::Producer);
    interner
        .of_span(row, Attribute::Model)
        .filter(|_| !interner.asks_a_hosted_model(row))
        .or_else(|| interner.of_process(row, Attribute::Model).filter(|_| is_work()))
}

/// The name of the model that a span seems to run, if it begins its process's part of a trace.
/// A root's own name proves nothing, because a gateway's routes are named after models too.
pub(super) fn inferred(row: &SpanRow, is_root: bool, interner: &Interner) -> Option<Symbol> {
    let task = interner.shape(row).task;
    let (request, service) =
        (interner.hints(task.unwrap_or(row.name)), interner.hints(row.service));
    let (is_on_gpus, states_models) = interner.evidence(row);
    let is_work = !(matches!(row.kind, Kind::Client | Kind::Producer)
        || request.is_probe
        || interner.is_probe_or_poll(row)
        || request.only_reads
        || request.is_chore);
    let framework = interner.framework(row).map(|(_, framework)| framework);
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
    let names_it_better = interner.name(row.service).starts_with("unknown_service")
        || (request.is_model_work && !service.is_model_work && !has_a_fixed_name);
    Some(task.unwrap_or(if names_it_better { row.name } else { row.service }))
}

/// The model that a framework names on its span, on that span's resource, or on a span above it.
fn of_framework(tree: &Tree, at: usize, interner: &Interner) -> Option<Symbol> {
    let row = tree.branches[at].row;
    let (framework, _) = interner.framework(row)?;
    let named = |set: u32| interner.set_states(set).shape.frameworks[framework].1;
    let ancestors =
        std::iter::successors(tree.branches[at].parent, |&above| tree.branches[above].parent);
    let mut ancestors = ancestors.take(MAX_ANCESTORS).map(|above| tree.branches[above].row);
    named(row.attributes)
        .or(named(row.resource))
        .or_else(|| ancestors.find_map(|row| named(row.attributes)))
}

fn name_stated(tree: &mut Tree, interner: &Interner) {
    let mut checked = FxHashSet::default();
    for at in usize::from(tree.is_session())..tree.branches.len() {
        let node = &tree.branches[at];
        // A span beneath a probe or a poll in the same process is not a model call either.
        let above = node.parent.filter(|_| !node.remote).map(|parent| &tree.branches[parent]);
        let is_idle = above
            .is_some_and(|above| above.model.is_none() && interner.is_probe_or_poll(above.row));
        let own = if is_idle {
            interner
                .of_span(node.row, Attribute::Model)
                .filter(|_| !interner.asks_a_hosted_model(node.row))
        } else {
            stated(node.row, interner)
        };
        let model = own.or_else(|| of_framework(tree, at, interner));
        let asked_for = node.parent.filter(|&parent| {
            tree.callee(parent) == Some(at) && tree.branches[parent].row.kind == Kind::Client
        });
        let asked_for = asked_for
            .and_then(|client| interner.of_span(tree.branches[client].row, Attribute::Model));
        // If only a phase span names the model, the call is the parent that holds the phases.
        let is_phase = |at: usize| interner.phase(tree.branches[at].row).is_some();
        let holder = node.parent.filter(|&parent| {
            model.is_some() && is_phase(at) && !tree.is_remote(at) && parent != 0
        });
        if let Some(holder) =
            holder.filter(|&holder| tree.branches[holder].model.is_none() && checked.insert(holder))
        {
            let mut phases = tree.branches[holder]
                .children
                .iter()
                .map(|&child| interner.phase(tree.branches[child].row));
            if phases.clone().filter(|phase| *phase == Some(Phase::Inference)).count() <= 1
                && phases.all(|phase| phase.is_some())
            {
                tree.branches[holder].model = model;
            }
        }
        tree.branches[at].model = model.or(asked_for);
    }
}

/// A span that names the model which it then asks a provider for is a library's or a proxy's, and no call.
fn unname_hosted(tree: &mut Tree, interner: &Interner) {
    for at in 1..tree.branches.len() {
        let node = &tree.branches[at];
        if !(node.children.is_empty() && interner.asks_a_hosted_model(node.row)) {
            continue;
        }
        let hosted = interner.of_span(node.row, Attribute::Model);
        for above in super::Indexes::<8>::from_iter(tree.lineage(at)) {
            tree.branches[above].model.take_if(|model| Some(*model) == hosted);
        }
    }
}

/// Infers a model for each request that does not pass its work on to another model.
fn name_inferred(tree: &mut Tree, interner: &Interner) {
    let mut passes_it_on = vec![false; tree.branches.len()];
    for at in (usize::from(tree.is_session())..tree.branches.len()).rev() {
        let node = &tree.branches[at];
        let enters =
            at == 0 || node.remote || node.adopted || interner.framework(node.row).is_some();
        if enters && node.model.is_none() && !passes_it_on[at] {
            let model = inferred(node.row, node.row.parent.is_none(), interner);
            (tree.branches[at].model, tree.branches[at].model_is_inferred) =
                (model, model.is_some());
        }
        let node = &tree.branches[at];
        let route = interner.peer(node.row).1.filter(|_| node.kind == Kind::Client);
        let asks_a_model = route.is_some_and(|route| interner.hints(route).is_inference)
            && !interner.shape(node.row).is_external;
        if let Some(parent) = node.parent.filter(|_| node.kind != Kind::Consumer) {
            passes_it_on[parent] |= passes_it_on[at] || node.model.is_some() || asks_a_model;
        }
    }
}

/// Marks the calls. Where several spans on a line state a model (a client and its server, an
/// ensemble and its parts), the innermost is the call; within one process, the outermost that
/// states that same model. A message ends the line, so a task that sends the next one is a call too.
pub fn find_calls(tree: &mut Tree, interner: &Interner) {
    name_stated(tree, interner);
    unname_hosted(tree, interner);
    name_inferred(tree, interner);
    for node in tree.branches.iter_mut().filter(|node| node.is_a_bare_receipt()) {
        node.model = interner.of_span(node.row, Attribute::Model);
    }

    // A span is part of the call above it when it states no other model in the same process.
    let mut owner: Vec<Option<usize>> = Vec::with_capacity(tree.branches.len());
    for (at, node) in tree.branches.iter().enumerate() {
        let above = node.parent.filter(|_| !tree.is_remote(at)).and_then(|parent| owner[parent]);
        let same =
            above.filter(|&above| node.model.is_none() || node.model == tree.branches[above].model);
        // A producer that names a model requests a call, and is not the call.
        let asks = node.kind == Kind::Producer && !node.children.is_empty();
        owner.push(same.or(node.model.filter(|_| !asks).map(|_| at)));
    }
    let mut wraps_a_call = vec![false; tree.branches.len()];
    for at in (0..tree.branches.len()).rev() {
        let node = &mut tree.branches[at];
        node.is_call = owner[at] == Some(at) && !wraps_a_call[at];
        // A deployment that calls others is a gateway, and they are its stages.
        node.model.take_if(|_| wraps_a_call[at] && interner.is_of_a_replica(node.row));
        if let Some(parent) = node.parent.filter(|_| node.kind != Kind::Consumer) {
            wraps_a_call[parent] |= wraps_a_call[at] || node.is_call;
        }
    }
    mark_holders(tree);
}

impl Tree<'_> {
    /// Whether a message's work is in no span, because its consumer's span ended before the work began.
    pub fn has_untraced_work(&self, interner: &Interner) -> bool {
        let is_all_the_work = self.answered_early && !self.root().holds_call;
        let mut receipts = self.branches.iter().filter(|node| node.is_a_bare_receipt());
        receipts.any(|node| {
            let runs_a_model = stated(node.row, interner).or(inferred(node.row, false, interner));
            !node.is_call && (is_all_the_work || (node.waited && runs_a_model.is_some()))
        })
    }
}

/// Marks each span that is a call or has one beneath it.
pub(super) fn mark_holders(tree: &mut Tree) {
    tree.branches.iter_mut().for_each(|node| node.holds_call = node.is_call);
    for at in (1..tree.branches.len()).rev() {
        if let Some(parent) = tree.branches[at].parent.filter(|_| tree.branches[at].holds_call) {
            tree.branches[parent].holds_call = true;
        }
    }
}
