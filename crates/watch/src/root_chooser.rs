//! Which roots are verifications, by the rule of a query and from the traces that have come so far.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::text::list;
use gpublame_trace::roots::{self, Choice, RootCounts, RootRole, RootsChosen};
use gpublame_trace::{Interner, Operation, Query, Tree};

/// The most root operations that are counted.
const MAX_OPERATIONS: usize = 1000;

pub struct RootChooser {
    named: Vec<String>,
    roots: BTreeMap<Operation, RootCounts>,
    servers: BTreeSet<Operation>,
    /// The operations that have been seen beneath a traced caller.
    callees: BTreeSet<Operation>,
    choice: Choice,
}

impl RootChooser {
    pub fn new(query: &Query) -> RootChooser {
        let (roots, servers) = Default::default();
        RootChooser {
            choice: roots::choose(&roots, &servers, &query.roots),
            named: query.roots.clone(),
            roots,
            servers,
            callees: BTreeSet::new(),
        }
    }

    /// Whether a root with model calls has been seen, after which only such roots are verifications.
    pub fn has_calls(&self) -> bool {
        self.choice.how == RootsChosen::WithModelCalls
    }

    pub fn learn(&mut self, tree: &Tree, interner: &Interner) {
        let operation = |at: usize| {
            interner.operation(tree.branches[at].row.service, tree.branches[at].operation)
        };
        let mut has_changed = false;
        for server in (0..tree.branches.len()).filter_map(|at| tree.served_operation(at)) {
            has_changed |=
                self.servers.len() < MAX_OPERATIONS && self.servers.insert(operation(server));
        }
        for (service, name) in roots::callees(tree) {
            if self.callees.len() < MAX_OPERATIONS {
                self.callees.insert(interner.operation(service, name));
            }
        }
        let has_root = self.has_root(tree, interner);
        let root = operation(0);
        // Scanners ask for many routes, which must not crowd out one with model calls.
        let room = MAX_OPERATIONS * if tree.root().holds_call { 2 } else { 1 };
        if self.roots.len() < room || self.roots.contains_key(&root) {
            let counts = self.roots.entry(root).or_default();
            counts.count(tree, RootRole::of(tree, interner), has_root, interner);
            // The choice rests on majorities, which change slowly.
            has_changed |= (counts.traces + counts.rootless).is_power_of_two()
                || (tree.root().holds_call && counts.with_calls == 1);
        }
        if has_changed {
            self.choice = roots::choose(&self.roots, &self.servers, &self.named);
        }
    }

    fn has_root(&self, tree: &Tree, interner: &Interner) -> bool {
        let row = tree.root().row;
        row.parent.is_none()
            || (roots::may_have_a_silent_caller(tree, interner)
                && tree.strays.is_empty()
                && !self.callees.contains(&interner.operation(row.service, row.name)))
    }

    pub fn is_verification(&self, tree: &Tree, interner: &Interner) -> bool {
        let root = tree.root();
        (self.has_root(tree, interner) || self.choice.how == RootsChosen::Named)
            && self
                .choice
                .verifications
                .contains(&interner.operation(root.row.service, root.operation))
    }

    /// The names of the commonest top spans that might be verifications. None if only chatter has come.
    pub fn candidates(&self) -> Option<String> {
        let mut roots =
            Vec::from_iter(self.roots.iter().filter(|(_, counts)| !counts.is_chatter()));
        roots.sort_by_key(|(_, counts)| Reverse(counts.traces + counts.rootless));
        let names =
            Vec::from_iter(roots.iter().take(5).map(|(root, _)| format!("`{}`", root.name)));
        (!names.is_empty()).then(|| list(&names))
    }
}
