//! Which replicas, pods and GPUs there are, and how each is known.

use std::collections::BTreeMap;

use gpublame_telemetry::stats::median;
use gpublame_telemetry::time::{MINUTE, Window};
use gpublame_trace::Name;

use crate::observe::Observed;
use crate::{Known, ModelFacts};
use gpublame_pool::Call;
use gpublame_pool::cluster::Server;

/// A replica has stopped when it has had no call for this many of its usual gaps, and for half a minute.
const GAPS_OF_ABSENCE: f64 = 25.0;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Named(Name),
    /// A replica with no name of its own, by its index among the observed.
    Observed(usize),
    /// What only the config tells of.
    Stated(Name, usize),
    Dependency(Name),
}

/// Gives pods and GPUs their numbers, which models that share one have in common.
#[derive(Default)]
pub struct Numbers {
    pods: BTreeMap<Key, usize>,
    devices: BTreeMap<Key, usize>,
}

fn number(all: &mut BTreeMap<Key, usize>, key: Key) -> usize {
    let next = all.len();
    *all.entry(key).or_insert(next)
}

/// How a model's replicas and their GPUs are known. The least certain of its replicas decides.
pub fn known(observed: &Observed, model: &str, facts: &ModelFacts) -> [Known; 2] {
    let own = || observed.replicas.iter().filter(|replica| *replica.model == *model);
    let replicas = own().map(|replica| replica.known_by).max().unwrap_or(Known::Guess);
    let gpus = own().map(|replica| replica.gpu_known_by).max().unwrap_or(Known::Guess);
    let stated = |fact: Option<usize>, seen| if fact.is_some() { Known::Config } else { seen };
    [stated(facts.replicas, replicas), stated(facts.gpus, gpus)]
}

impl Numbers {
    pub fn devices(&self) -> usize {
        self.devices.len()
    }

    /// A server for each of a model's observed replicas, which are in the order of their pods.
    pub fn servers(
        &mut self,
        observed: &Observed,
        replicas: &[usize],
        calls: &[&Call],
        facts: &ModelFacts,
    ) -> Vec<Server> {
        let mut times = BTreeMap::<usize, Vec<i64>>::new();
        calls.iter().for_each(|call| times.entry(call.replica).or_default().push(call.sent_ns));
        let server = |&at: &usize| {
            let replica = &observed.replicas[at];
            let key = |name: Option<&Name>| name.cloned().map_or(Key::Observed(at), Key::Named);
            Server {
                pod: number(&mut self.pods, key(replica.machine.as_ref())),
                device: number(
                    &mut self.devices,
                    key(replica.gpu.as_ref().or(replica.machine.as_ref())),
                ),
                gpus: replica.gpus,
                gpu: replica.gpu.clone(),
                card: facts.card.as_deref().map(Name::from).or(replica.card.clone()),
                slowness: 1.0,
                serving: serving(observed.window, &times[&at], calls, replicas.len()),
                incidents: replica.incidents.clone(),
            }
        };
        let mut servers = Vec::from_iter(replicas.iter().map(server));
        if facts.replicas.is_none_or(|stated| stated <= replicas.len()) {
            self.share_out(&observed.replicas[replicas[0]].model, &mut servers, facts);
        }
        servers
    }

    /// The stated replicas of a model whose spans do not tell them apart.
    pub fn stated(
        &mut self,
        model: &Name,
        count: usize,
        seen: &Server,
        facts: &ModelFacts,
    ) -> Vec<Server> {
        let server = |place| Server {
            pod: number(&mut self.pods, Key::Stated(model.clone(), place)),
            device: number(&mut self.devices, Key::Stated(model.clone(), place)),
            gpus: 1,
            card: seen.card.clone(),
            slowness: 1.0,
            ..Server::default()
        };
        let mut servers = Vec::from_iter((0..count).map(server));
        self.share_out(model, &mut servers, facts);
        servers
    }

    /// Spreads the stated GPUs evenly over the servers: several to each, or several servers to one.
    fn share_out(&mut self, model: &Name, servers: &mut [Server], facts: &ModelFacts) {
        let last = servers.iter().filter(|server| server.serves_at(i64::MAX - 1));
        let devices =
            std::collections::BTreeSet::from_iter(last.map(|server| server.device)).len().max(1);
        let Some(gpus) = facts.gpus else { return };
        for (place, server) in servers.iter_mut().enumerate() {
            server.gpus =
                (gpus / devices).max(1) + usize::from(gpus > devices && place < gpus % devices);
            if gpus < devices {
                server.device = number(&mut self.devices, Key::Stated(model.clone(), place % gpus));
            }
        }
    }

    pub fn dependency(&mut self, name: &Name) -> Server {
        Server {
            pod: number(&mut self.pods, Key::Dependency(name.clone())),
            device: number(&mut self.devices, Key::Dependency(name.clone())),
            slowness: 1.0,
            ..Server::default()
        }
    }
}

/// When a replica was in service, given when its own calls and all of its model's were sent.
fn serving(window: Window, times: &[i64], calls: &[&Call], replicas: usize) -> Vec<Window> {
    let usual_gap = median(times.windows(2).map(|pair| (pair[1] - pair[0]) as f64)).unwrap_or(0.0);
    let absence = ((usual_gap * GAPS_OF_ABSENCE) as i64).max(MINUTE / 2);
    // It is absent only if the others had calls meanwhile.
    let place = |time: i64| calls.partition_point(|call| call.sent_ns < time);
    let is_absent =
        |from: i64, to: i64| to - from > absence && place(to) - place(from) > 8 * replicas.min(12);
    let stretch = |times: &[i64]| {
        let (first, last) = (times[0], times[times.len() - 1]);
        Window {
            since: if is_absent(window.since, first) { first } else { i64::MIN },
            until: if is_absent(last, window.until) { last + 1 } else { i64::MAX },
        }
    };
    times.chunk_by(|&a, &b| !is_absent(a, b)).map(stretch).collect()
}
