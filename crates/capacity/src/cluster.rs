//! The cluster that is replayed, and the work that it is given.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::stats::IntervalSet;
use gpublame_telemetry::time::Window;

use super::Routing;
use super::dependencies::Edge;
use gpublame_trace::Name;

/// A call, as it would run in health, alone, in a batch of one, on its model's usual card.
#[derive(Debug, Default, Clone, Copy)]
pub struct Job {
    pub pool: usize,
    /// The place in its pool of the replica that served it.
    pub server: usize,
    /// Host work and GPU work.
    pub ms: [f32; 2],
    /// What an incident made of each.
    pub slowed: [f32; 2],
    /// Its time in which it does not take up its replica.
    pub beside_ms: f32,
}

#[derive(Debug, Clone)]
pub struct Template {
    pub jobs: Vec<Job>,
    pub edges: Vec<Edge>,
    pub is_verification: bool,
}

#[derive(Debug, Clone)]
pub struct Server {
    /// Servers with the same number share a GPU.
    pub device: usize,
    pub gpu: Option<Name>,
    pub card: Option<Name>,
    pub slowness: f64,
    /// When it was in service, and when it was slow. Only the back-test has either.
    pub serving: Vec<Window>,
    pub incidents: Vec<(Window, [f64; 2])>,
}

/// A model's replicas.
#[derive(Debug, Clone)]
pub struct Pool {
    pub model: Name,
    /// How many of its calls were observed.
    pub calls: usize,
    pub routing: Routing,
    pub is_routing_known: bool,
    pub concurrency: usize,
    /// For host work and for GPU work: a batch's time by its size, from 1.
    pub growth: [Vec<f64>; 2],
    pub interference: f64,
    pub speed: f64,
    /// The slowness of each kind of card that it was measured on.
    pub cards: BTreeMap<Option<Name>, f64>,
    pub servers: Vec<Server>,
}

#[derive(Debug, Default, Clone)]
pub struct Cluster {
    pub pools: Vec<Pool>,
}

impl Server {
    pub fn serves_at(&self, time_ns: i64) -> bool {
        self.serving.is_empty() || self.serving.iter().any(|window| window.contains(time_ns))
    }
}

impl Pool {
    pub fn incidents(&self) -> IntervalSet {
        self.servers
            .iter()
            .flat_map(|server| &server.incidents)
            .map(|(during, _)| (during.since, during.until))
            .collect()
    }

    pub fn max_batch(&self) -> usize {
        self.growth[1].len()
    }

    /// The card that most of its replicas have, and of equally many the slowest.
    fn usual_card(&self) -> Option<Name> {
        let rank = |server: &Server| {
            (
                self.servers.iter().filter(|other| other.card == server.card).count(),
                (server.slowness * 1e3) as i64,
            )
        };
        self.servers.iter().max_by_key(|server| rank(server)).and_then(|server| server.card.clone())
    }
}

impl Cluster {
    /// The replicas of one moment, in health and for good.
    pub fn at(&self, time_ns: i64) -> Cluster {
        let mut cluster = self.clone();
        for pool in &mut cluster.pools {
            let is_any = pool.servers.iter().any(|server| server.serves_at(time_ns));
            pool.servers.retain(|server| !is_any || server.serves_at(time_ns));
            pool.servers
                .iter_mut()
                .for_each(|server| (server.serving, server.incidents) = Default::default());
        }
        cluster
    }

    pub fn servers(&self) -> impl Iterator<Item = &Server> {
        self.pools.iter().flat_map(|pool| &pool.servers)
    }

    pub fn devices(&self) -> usize {
        self.servers().map(|server| server.device + 1).max().unwrap_or(0)
    }

    pub fn counts(&self) -> Vec<usize> {
        self.pools.iter().map(|pool| pool.servers.len()).collect()
    }

    /// Each GPU's card.
    pub fn gpus(&self) -> BTreeMap<usize, &Option<Name>> {
        self.servers().map(|server| (server.device, &server.card)).collect()
    }

    /// Takes a model's last replicas away, or adds some with a GPU each. With a card, those on others are replaced.
    pub fn resize(&mut self, pool: usize, count: usize, card: Option<Name>) {
        let (first_free, pool) = (self.devices(), &mut self.pools[pool]);
        let added = card.clone().or_else(|| pool.usual_card());
        pool.servers.retain(|server| card.is_none() || server.card == card);
        pool.servers.truncate(count);
        let slowness = pool.cards.get(&added).copied().unwrap_or(1.0);
        let server = |device| Server {
            device,
            gpu: None,
            card: added.clone(),
            slowness,
            serving: vec![],
            incidents: vec![],
        };
        pool.servers.extend((first_free..).take(count - pool.servers.len()).map(server));
    }

    pub fn with_counts(&self, counts: &[usize]) -> Cluster {
        let mut cluster = self.clone();
        counts.iter().enumerate().for_each(|(pool, &count)| cluster.resize(pool, count, None));
        cluster
    }

    /// Moves the guest's replicas onto the host's GPUs, one to each, as far as they go.
    pub fn colocate(&mut self, host: usize, guest: usize) {
        let hosts = self.pools[host].servers.clone();
        let Pool { servers, cards, .. } = &mut self.pools[guest];
        for (server, host) in servers.iter_mut().zip(hosts) {
            *server = Server {
                slowness: cards.get(&host.card).copied().unwrap_or(server.slowness),
                ..host
            };
        }
    }

    /// The other models on a model's GPUs.
    pub fn sharing(&self, pool: usize) -> Vec<String> {
        let own: BTreeSet<usize> =
            self.pools[pool].servers.iter().map(|server| server.device).collect();
        let others = self.pools.iter().enumerate().filter(|(at, other)| {
            *at != pool && other.servers.iter().any(|server| own.contains(&server.device))
        });
        others.map(|(_, other)| other.model.to_string()).collect()
    }
}
