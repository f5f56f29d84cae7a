//! Which stage each span belongs to.
//!
//! It is the nearest stated stage, on the span or above it. Otherwise it is the name of the span's
//! ancestor directly beneath the root, passing through wrappers that hold several stages. Where that
//! name is only a protocol's, such as `POST`, the stage is named after the callee. A wrapper, such as
//! middleware or the gateway behind a proxy, is no stage: its own time goes to the stage above it.

use gpublame_telemetry::Kind;
use gpublame_telemetry::conventions::{Attribute, Phase};

use super::{SpanNode, SpanRole, Tree};
use crate::{Interner, Symbol};

/// Whether there is no model beneath a span, one, or several.
#[derive(Clone, Copy, PartialEq)]
enum Models {
    None,
    One(Symbol),
    Several,
}

impl Models {
    fn add(&mut self, other: &Models) {
        match (&*self, other) {
            (_, Models::None) => {}
            (Models::None, _) => *self = *other,
            _ if self != other => *self = Models::Several,
            _ => {}
        }
    }
}

/// Names the stages. They depend on times only through [`fans_out`], whose results are returned.
pub fn name(tree: &mut Tree, interner: &Interner) -> Vec<(usize, bool)> {
    let count = tree.branches.len();
    let stated: Vec<Option<Symbol>> = (0..count)
        .map(|at| {
            let (node, enters) = (&tree.branches[at], tree.is_remote(at));
            interner
                .of_span(node.row, Attribute::Stage)
                .or_else(|| interner.of_process(node.row, Attribute::Stage).filter(|_| enters))
        })
        .collect();

    // A model's parts (an ensemble) count as that model, so they never make it a wrapper.
    let mut models = vec![Models::None; count];
    let (mut labels, mut waited_children) = (vec![0; count], vec![0; count]);
    // Whether each span holds several steps, by their names and by their labels.
    let (mut divides, mut calls_several) = (vec![false; count], vec![false; count]);
    for at in (0..count).rev() {
        let node = &tree.branches[at];
        match node.model {
            Some(model) => models[at] = Models::One(model),
            None => {
                divides[at] = holds_several(tree, at, &divides, interner, |child| {
                    Some(tree.branches[child].row.name)
                });
                // A try that failed before it reached anybody is no step of its own.
                let is_step = |child: &SpanNode| {
                    !(child.row.error && child.kind == Kind::Client && child.children.is_empty())
                };
                let label = |child| is_step(&tree.branches[child]).then_some(labels[child]);
                calls_several[at] = holds_several(tree, at, &calls_several, interner, label);
            }
        }
        labels[at] = label(tree, at, models[at], interner);
        if let Some(parent) = node.parent {
            let beneath = models[at];
            models[parent].add(&beneath);
            waited_children[parent] += u32::from(node.waited);
        }
    }

    let is_a_wait = |node: &SpanNode| {
        node.children.is_empty() && interner.phase(node.row) == Some(Phase::Queue)
    };
    let mut is_wrapper = vec![false; count];
    is_wrapper[0] = true;
    for (node, &label) in tree.branches.iter_mut().zip(&labels) {
        if node.kind == Kind::Client && node.children.is_empty() && interner.is_generic(node.row) {
            node.operation =
                if interner.hints(node.row.name).is_http { label } else { node.row.name };
        }
    }
    name_root(tree, interner);
    let handlers = handlers(tree);
    let mut answers = Vec::new();
    for at in 1..count {
        let node = &tree.branches[at];
        let Some(parent) = node.parent else { continue };
        let stage = match &stated[at] {
            Some(stage) => *stage,
            None if parent == 0 && tree.is_session() && !node.adopted && node.model.is_none() => {
                is_wrapper[at] = true;
                continue;
            }
            None if !is_wrapper[parent]
                || tree.branches[parent].is_call && tree.is_piece_of_a_body(at, interner) =>
            {
                tree.branches[parent].stage
            }
            None if tree.is_piece_of_a_body(at, interner) => interner.upload(),
            None if is_a_wait(node) && !tree.branches[parent].is_call => {
                tree.branches[parent].stage
            }
            // An adopted call has lost the span that named its stage.
            None if node.adopted => match &models[at] {
                Models::One(model) => *model,
                _ => continue,
            },
            None => {
                let is_handler = handlers[parent] == Some(at) && node.model.is_none();
                let is_everything = node.waited && (waited_children[parent] == 1 || is_handler);
                let has_several = models[at] == Models::Several;
                is_wrapper[at] = (divides[at] && (is_everything || has_several))
                    || (calls_several[at]
                        && (is_everything || (has_several && interner.is_generic(node.row))));
                is_wrapper[at] |= is_handler && only_hands_on(tree, at, &handlers, interner);
                if divides[at] && !is_wrapper[at] {
                    is_wrapper[at] = fans_out(tree, at);
                    answers.push((at, is_wrapper[at]));
                }
                if is_wrapper[at] && is_everything {
                    tree.branches[parent].stage
                } else {
                    labels[at]
                }
            }
        };
        tree.branches[at].stage = stage;
    }
    assign_roles(tree, &is_wrapper, interner);
    answers
}

/// A proxy gives all routes one name, so its span is known by the request's method and route. So is
/// any other that only reads, which may then be a poll or a probe.
fn name_root(tree: &mut Tree, interner: &Interner) {
    let root = &mut tree.branches[0];
    let own = interner.hints(root.row.name);
    if let Some(request) = interner.shape(root.row).request
        && (own.names_no_route || (!own.is_http && interner.hints(request).only_reads))
    {
        root.operation = request;
    }
    root.stage = if own.names_no_route { root.operation } else { root.stage };
}

/// For each span, its last child if all its calls to other processes lie beneath that one.
fn handlers(tree: &Tree) -> Vec<Option<usize>> {
    let mut calls_out = vec![false; tree.branches.len()];
    let mut handlers = vec![None; tree.branches.len()];
    for (at, node) in tree.branches.iter().enumerate().rev() {
        let mut calling = node.children.iter().copied().filter(|&child| calls_out[child]);
        let first = calling.next();
        handlers[at] = first.filter(|first| node.children.last() == Some(first));
        calls_out[at] = first.is_some()
            || node.remote
            || node.is_call
            || matches!(node.kind, Kind::Client | Kind::Producer);
    }
    handlers
}

/// Whether a handler with a single step beneath it is still no stage of its own: one of several layers
/// of middleware, the work that follows a queue, or a part of the way from a proxy to the gateway.
fn only_hands_on(tree: &Tree, at: usize, handlers: &[Option<usize>], interner: &Interner) -> bool {
    let node = &tree.branches[at];
    let parent = &tree.branches[node.parent.unwrap_or(0)];
    let is_layer = |node: &SpanNode| {
        node.kind == Kind::Internal && node.parent.is_some() && !node.remote && node.model.is_none()
    };
    let is_gateway = |node: &SpanNode| {
        node.remote
            && node.kind == Kind::Server
            && node.holds_call
            && node.model.is_none()
            && node
                .children
                .iter()
                .any(|&child| tree.branches[child].holds_call && !tree.branches[child].is_call)
    };
    let next = handlers[at].map(|next| &tree.branches[next]);
    let follows_a_queue = parent
        .children
        .iter()
        .any(|&child| interner.phase(tree.branches[child].row) == Some(Phase::Queue));
    let root = tree.root();
    let is_at_the_edge = parent.process_top == 0
        && (root.kind == Kind::Client || interner.hints(root.row.name).names_no_route);
    (is_layer(node) && (is_layer(parent) || next.is_some_and(is_layer) || follows_a_queue))
        || (is_at_the_edge && (is_gateway(node) || next.is_some_and(is_gateway)))
}

fn assign_roles(tree: &mut Tree, is_wrapper: &[bool], interner: &Interner) {
    for at in 0..tree.branches.len() {
        let node = &tree.branches[at];
        let shape = interner.shape(node.row);
        let is_elsewhere =
            shape.is_database || shape.is_external || interner.asks_a_hosted_model(node.row);
        tree.branches[at].role = match node.kind {
            _ if node.model.is_some() => SpanRole::Other,
            Kind::Producer => SpanRole::Message,
            Kind::Client if node.children.is_empty() && is_elsewhere => SpanRole::Dependency,
            Kind::Client => SpanRole::Other,
            _ if node.stage == interner.upload() => SpanRole::Upload,
            _ if is_wrapper[node.process_top] => SpanRole::Gateway,
            _ => SpanRole::Other,
        };
    }
}

/// What a span is known by: its own name, or its callee where that name is only a protocol's.
fn label(tree: &Tree, at: usize, models: Models, interner: &Interner) -> Symbol {
    let (row, children) = (tree.branches[at].row, &tree.branches[at].children);
    let is_database = row.kind == Kind::Client
        && interner.shape(row).is_database
        && interner.hints(row.name).is_http;
    if !interner.is_generic(row) && !is_database {
        return row.name;
    }
    let callee = children
        .iter()
        .find(|&&child| tree.is_remote(child))
        .map(|&child| tree.branches[child].row);
    let peer = interner.peer(row).0.filter(|_| interner.hints(row.name).is_http);
    match models {
        Models::One(model) => model,
        _ => interner
            .shape(row)
            .task
            .or(callee.map(|callee| callee.service))
            .or(peer)
            .unwrap_or(row.name),
    }
}

/// Whether the span, or the only child that it leads to, has children of different names.
fn holds_several(
    tree: &Tree,
    at: usize,
    divides: &[bool],
    interner: &Interner,
    name: impl Fn(usize) -> Option<Symbol>,
) -> bool {
    match tree.branches[at].children[..] {
        [] => false,
        [only] => divides[only],
        ref children => {
            let steps = children
                .iter()
                .filter(|&&child| interner.phase(tree.branches[child].row).is_none());
            let mut names = steps.filter_map(|&child| name(child));
            names.next().is_some_and(|first| names.any(|name| name != first))
        }
    }
}

/// Whether the span runs a model call side by side with something of another name.
pub fn fans_out(tree: &Tree, at: usize) -> bool {
    let children = || {
        tree.branches[at]
            .children
            .iter()
            .map(|&child| &tree.branches[child])
            .filter(|child| child.waited)
    };
    children().find(|child| child.holds_call).is_some_and(|call| {
        let beside =
            |other: &&SpanNode| other.start_ns.max(call.start_ns) < other.end_ns.min(call.end_ns);
        children().filter(beside).any(|other| other.row.name != call.row.name && !other.holds_call)
    })
}
