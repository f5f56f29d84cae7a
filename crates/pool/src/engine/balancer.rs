//! Which replica a call is sent to.

use rand::RngExt;

use super::Engine;
use crate::Routing;
use crate::cluster::Job;

impl Engine<'_> {
    /// Gives the server's index among all.
    pub(super) fn choose(&mut self, job: &Job, flight: u32) -> usize {
        let at = job.pool as usize;
        let (pool, real_ns) = (&self.rules.cluster.pools[at], self.real_ns(flight));
        let state = &self.pools[at];
        let (first, count) = (state.first, state.ready);
        let serving_from = |start: usize| {
            let start = if start < count { start } else { start % count };
            let places = (start..count).chain(0..start);
            places.filter(|&place| pool.servers[place].serves_at(real_ns))
        };
        let has_own_queues = pool.routing != Routing::SharedQueue;
        let load = |place: usize| {
            self.servers[first + place].open
                + usize::from(has_own_queues) * self.queues[first + place].len()
        };
        let mut any = |but: Option<usize>| {
            (0..8 * count)
                .map(|_| self.random.random_range(0..count))
                .find(|&place| Some(place) != but && pool.servers[place].serves_at(real_ns))
        };
        let place = match pool.routing {
            Routing::InTurn => serving_from(state.turn + 1).next(),
            // A sick replica is at its limit, where the luck of the draw would drown all else.
            Routing::Random if state.incidents.contains(real_ns) => {
                Some(job.server as usize % count)
            }
            Routing::Random => any(None),
            Routing::TwoChoices => any(None)
                .map(|one| any(Some(one)).filter(|&other| load(other) < load(one)).unwrap_or(one)),
            Routing::LeastBusy | Routing::SharedQueue => {
                let places = serving_from(any(None).unwrap_or(0));
                let idle = places.clone().find(|&place| load(place) == 0);
                idle.or_else(|| places.min_by_key(|&place| load(place)))
            }
        };
        let turn = place.unwrap_or_else(|| state.turn % count);
        self.pools[at].turn = turn;
        first + turn
    }
}
