//! Takes the pauses out of a session. Between its requests the person is acting, and that time is not ours.

use gpublame_telemetry::Kind;

use super::Tree;

impl Tree<'_> {
    /// For each request of a session that follows a pause: its corrected start, and the sum of the pauses so far.
    pub fn pauses(&self) -> impl Iterator<Item = (i64, i64)> {
        let requests =
            self.root().children.iter().filter(|_| self.is_session()).map(|&at| &self.branches[at]);
        let paused = requests.filter(|request| request.waited && !request.row.odd);
        paused
            .map(|request| {
                (request.start_ns, request.row.start_ns + request.shift_ns - request.start_ns)
            })
            .filter(|(_, ns)| *ns > 0)
    }
}

/// Moves each request, with all beneath it, back to where the requests before it ended.
pub fn close_pauses(tree: &mut Tree) {
    let mut shifts = vec![0; tree.branches.len()];
    let (mut paused_ns, mut busy_until) = (0, tree.root().start_ns);
    for &at in &tree.root().children {
        let request = &tree.branches[at];
        // The gap before a consumer is time in a queue, and not the person's pause.
        if request.kind != Kind::Consumer && !request.adopted {
            paused_ns += (request.start_ns - busy_until).max(0);
        }
        (shifts[at], busy_until) = (paused_ns, busy_until.max(request.end_ns));
    }
    for (at, node) in tree.branches.iter_mut().enumerate().skip(1) {
        if let Some(parent) = node.parent.filter(|&parent| parent > 0) {
            shifts[at] = shifts[parent];
        }
        (node.start_ns, node.end_ns) = (node.start_ns - shifts[at], node.end_ns - shifts[at]);
    }
    tree.branches[0].end_ns = busy_until - paused_ns;
}
