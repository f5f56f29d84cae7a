//! Which stage each span belongs to.
//!
//! It is the nearest stated stage, on the span or above it. Otherwise it is the name of the span's
//! ancestor directly beneath the root, passing through wrappers that hold several stages. Where that
//! name is only a protocol's, such as `POST`, the stage is named after the callee.

use gpublame_telemetry::Kind;
use gpublame_telemetry::conventions::Attribute;

use super::Tree;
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
                let is_step = |child: &super::SpanNode| {
                    !(child.row.error
                        && child.row.kind == Kind::Client
                        && child.children.is_empty())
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

    let mut is_wrapper = vec![false; count];
    is_wrapper[0] = true;
    for (node, &label) in tree.branches.iter_mut().zip(&labels) {
        if node.row.kind == Kind::Client
            && node.children.is_empty()
            && interner.is_generic(node.row)
        {
            node.operation =
                if interner.hints(node.row.name).is_http { label } else { node.row.name };
        }
    }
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
            None if !is_wrapper[parent] => tree.branches[parent].stage,
            // An adopted call has lost the span that named its stage.
            None if node.adopted => match &models[at] {
                Models::One(model) => *model,
                _ => continue,
            },
            None => {
                let is_everything = node.waited && waited_children[parent] == 1;
                let has_several = models[at] == Models::Several;
                is_wrapper[at] = (divides[at] && (is_everything || has_several))
                    || (calls_several[at]
                        && (is_everything || (has_several && interner.is_generic(node.row))));
                if divides[at] && !is_wrapper[at] {
                    is_wrapper[at] = fans_out(tree, at);
                    answers.push((at, is_wrapper[at]));
                }
                labels[at]
            }
        };
        tree.branches[at].stage = stage;
    }
    answers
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
        let beside = |other: &&super::SpanNode| {
            other.start_ns.max(call.start_ns) < other.end_ns.min(call.end_ns)
        };
        children().filter(beside).any(|other| other.row.name != call.row.name && !other.holds_call)
    })
}
