//! How to reduce the traces of one shape. It is worked out from the first of them.

use std::hash::Hash;

use gpublame_telemetry::Kind;
use gpublame_telemetry::conventions::Fact;
use gpublame_trace::roots::RootRole;
use gpublame_trace::tree::CallSpans;
use gpublame_trace::{Progress, Tree, Vocabulary, Word};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Flaws;
use super::peers::Client;

/// Gives each different value a place in a list.
#[derive(Default)]
pub struct Table<T> {
    places: FxHashMap<T, u32>,
    pub values: Vec<T>,
}

impl<T: Copy + Eq + Hash> Table<T> {
    pub fn place(&mut self, value: T) -> u32 {
        self.places.get(&value).copied().unwrap_or_else(|| {
            self.places.insert(value, self.values.len() as u32);
            self.values.push(value);
            self.values.len() as u32 - 1
        })
    }
}

/// A service and a span's name.
pub type OperationKey = (Word, Word);

/// A [`super::Step`] in the words of a vocabulary.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash)]
pub struct StepKey {
    pub stage: Word,
    pub operation: OperationKey,
    pub is_leaf: bool,
    pub is_hop: bool,
    pub is_outgoing: bool,
}

/// The kinds of span that the recipes have met.
#[derive(Default)]
pub struct Kinds {
    pub steps: Table<StepKey>,
    pub roots: Table<OperationKey>,
    pub servers: FxHashSet<OperationKey>,
    pub inferred_models: FxHashSet<Word>,
    /// That of each recipe which has several parts.
    pub progress: Vec<Progress>,
}

/// `at` is a place among a tree's branches.
pub struct NodeRecipe {
    pub at: u32,
    pub parent: u32,
    pub step: u32,
    /// Among the trace's calls: the one that it is a part of, and the one whose site it shares.
    pub call: Option<u32>,
    pub site_call: Option<u32>,
    pub remote: bool,
}

pub struct CallRecipe {
    pub at: usize,
    pub step: u32,
    pub spans: CallSpans,
    pub ignores_sampling: bool,
    /// The site and the batch's size, for each [`Tree::call_sets`] so far.
    pub known: FxHashMap<Box<[u32]>, (u32, u32)>,
}

#[derive(Default)]
pub struct Recipe {
    /// Its place among the kinds' roots.
    pub root: u32,
    pub nodes: Vec<NodeRecipe>,
    pub calls: Vec<CallRecipe>,
    /// The two ends of each hop that was waited for, and whose times can be true.
    pub hops: Vec<(usize, usize)>,
    /// For each branch: how many spans its process has from there on, if it is the outermost of them.
    pub process_spans: Vec<u32>,
    /// Those of the branches.
    pub flaws: Flaws,
    pub staged: bool,
    pub role: RootRole,
    /// Its index among the kinds' `progress`, if it has several parts.
    pub progress: Option<u32>,
    /// The client spans that were waited for and are named after their protocol, by parent and start.
    pub clients: Vec<Client>,
    pub may_be_no_call: bool,
}

impl Kinds {
    fn step(&mut self, tree: &Tree, at: usize) -> u32 {
        let branch = &tree.branches[at];
        let mut waited = branch.children.iter().filter(|&&child| tree.branches[child].waited);
        let (first, second) = (waited.next(), waited.next());
        let is_hop = second.is_none() && first.is_some_and(|&child| tree.is_remote(child));
        let (stage, operation) = (branch.stage, (branch.row.service, branch.operation));
        let is_outgoing = matches!(branch.row.kind, Kind::Client | Kind::Producer);
        self.steps.place(StepKey {
            stage,
            operation,
            is_leaf: first.is_none(),
            is_hop,
            is_outgoing,
        })
    }
}

impl Recipe {
    pub fn of(tree: &Tree, vocabulary: &Vocabulary, kinds: &mut Kinds) -> Recipe {
        let operation = |at: usize| (tree.branches[at].row.service, tree.branches[at].operation);
        let mut recipe = Recipe {
            root: kinds.roots.place(operation(0)),
            process_spans: vec![0; tree.branches.len()],
            flaws: Flaws { spans: tree.branches.len() as u32, ..Flaws::default() },
            role: RootRole::of(tree, vocabulary),
            ..Recipe::default()
        };
        // For each branch: its place among the nodes, its call, and the outermost span of its process.
        let mut places: Vec<(u32, Option<u32>, usize)> = Vec::with_capacity(tree.branches.len());
        for (at, branch) in tree.branches.iter().enumerate() {
            let (parent, mut call, top) = branch.parent.map_or((0, None, 0), |above| places[above]);
            let remote = tree.is_remote(at);
            let top = if remote { at } else { top };
            if branch.is_call && !branch.row.odd {
                call = Some(recipe.calls.len() as u32);
                let (step, spans) = (kinds.step(tree, at), tree.call_spans(at, vocabulary));
                let ignores_sampling = vocabulary.ignores_sampling(branch.row);
                recipe.calls.push(CallRecipe {
                    at,
                    step,
                    spans,
                    ignores_sampling,
                    known: FxHashMap::default(),
                });
                kinds.inferred_models.extend(branch.model.filter(|_| branch.model_is_inferred));
            }
            kinds.servers.extend(tree.served_operation(at).map(operation));
            places.push((recipe.nodes.len() as u32, call, top));
            if branch.waited {
                let (step, site_call) =
                    (kinds.step(tree, at), call.filter(|_| !remote || branch.is_call));
                if branch.row.kind == Kind::Client && at > 0 && vocabulary.is_generic(branch.row) {
                    recipe.clients.push(Client::of(tree, at, recipe.nodes.len(), step));
                }
                recipe.nodes.push(NodeRecipe {
                    at: at as u32,
                    parent,
                    step,
                    call,
                    site_call,
                    remote,
                });
            }
            let is_timed = |&callee: &usize| {
                let callee = &tree.branches[callee];
                callee.waited
                    && !callee.row.odd
                    && !branch.row.odd
                    && callee.row.kind != Kind::Consumer
            };
            recipe.hops.extend(tree.callee(at).filter(is_timed).map(|callee| (at, callee)));
            recipe.process_spans[top] += 1;
            recipe.flaws.odd += u32::from(branch.row.odd);
            recipe.flaws.orphans += u32::from(branch.adopted);
            recipe.staged |= vocabulary.of_span(branch.row, Fact::Stage).is_some();
        }
        recipe.clients.sort_by_key(|client| client.parent);
        let progress = Progress::of(tree);
        if !progress.is_plain() {
            recipe.progress = Some(kinds.progress.len() as u32);
            kinds.progress.push(progress);
        }
        recipe.may_be_no_call = !recipe.calls.is_empty() && tree.may_be_no_call(vocabulary);
        recipe
    }
}
