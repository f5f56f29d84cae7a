//! The cluster that is replayed, and the work that it is given.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::stats::IntervalSet;
use gpublame_telemetry::time::Window;
use gpublame_trace::Name;

use bytemuck::{CheckedBitPattern, NoUninit};
use serde::Serialize;

use crate::Routing;
use crate::learn::ClockCurve;

/// The concurrency of a replica that runs calls side by side and was never seen to queue one.
pub const NO_LIMIT: usize = 4096;

/// A call, as it would run in health, alone, in a batch of one, on its model's usual card.
#[derive(Debug, Default, Clone, Copy)]
pub struct Job {
    pub pool: u32,
    /// The place in its pool of the replica that served it.
    pub server: u32,
    /// Host work and GPU work.
    pub ms: [f32; 2],
    /// What an incident made of each.
    pub slowed: [f32; 2],
    /// Its time in which it does not take up its replica.
    pub beside_ms: f32,
}

/// `to` begins no sooner than `ms` after `from` has ended. Calls count from 1, and 0 is the
/// trace's start as `from` and its end as `to`.
#[derive(Debug, Clone, Copy, PartialEq, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct Edge {
    pub from: u32,
    pub to: u32,
    pub ms: f32,
}

/// How a replica slows as it fills.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Serving {
    /// Calls wait their turn.
    OneAtATime,
    /// Several run at once, and share the GPU's time.
    SharedGpu,
    /// Calls that wait together are served together.
    DynamicBatches,
    /// Calls join a batch that is under way, and each slows all a little.
    RunningBatch,
    /// Calls were not seen to slow one another.
    SideBySide,
}

/// A trace as its calls, and the delays between them.
#[derive(Debug, Clone)]
pub struct Template {
    pub jobs: Box<[Job]>,
    /// They are sorted by `from`.
    pub edges: Box<[Edge]>,
    pub is_verification: bool,
}

/// One process serving one model.
#[derive(Debug, Default, Clone)]
pub struct Server {
    /// Servers with the same number are added and taken away together.
    pub pod: usize,
    /// Servers with the same number share a GPU.
    pub device: usize,
    /// How many cards that device is. A large model may be spread over several.
    pub gpus: usize,
    pub gpu: Option<Name>,
    pub card: Option<Name>,
    pub slowness: f64,
    /// When it was in service, and when it was slow. Only the back-test has either.
    pub serving: Vec<Window>,
    pub incidents: Vec<(Window, [f64; 2])>,
}

/// A caller gives up on a call after this long, and tries so many more times.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Timeout {
    pub ms: f64,
    pub retries: u8,
}

/// A model's replicas, or a dependency that slows under load.
#[derive(Debug, Clone)]
pub struct Pool {
    pub model: Name,

    pub routing: Routing,
    pub is_routing_known: bool,
    pub concurrency: usize,
    /// For host work and for GPU work: a batch's time by its size, from 1.
    pub growth: [Vec<f64>; 2],
    /// How long a call waits for others to fill its batch.
    pub batch_delay_ms: f64,
    /// What each further call on a GPU adds to the time of all, from 0 to 1, and the standard error of that.
    pub interference: f64,
    pub interference_error: f64,
    /// How many batches a replica commonly had at work.
    pub usually_at_once: f64,
    /// The part of a call that was found to be GPU work, where no span tells it from host work.
    pub gpu_share: f64,
    /// How each kind of card slows it as the card gets busier.
    pub clocks: BTreeMap<Option<Name>, ClockCurve>,
    pub timeout: Option<Timeout>,
    pub speed: f64,
    /// The slowness of each kind of card that it was measured on.
    pub cards: BTreeMap<Option<Name>, f64>,
    /// The servers of one pod stand side by side.
    pub servers: Vec<Server>,
}

/// The service that takes the verifications.
#[derive(Debug, Default, Clone)]
pub struct Gateway {
    pub name: Name,
    /// How many it works on at once, over all its replicas.
    pub threads: Option<usize>,
}

#[derive(Debug, Default, Clone)]
pub struct Cluster {
    /// The models come first, and then the dependencies.
    pub pools: Vec<Pool>,
    pub model_count: usize,
    pub gateway: Gateway,
}

/// The pools that live in the same pods, such as the steps of an ensemble.
pub type Deployment = Vec<usize>;

impl Serving {
    /// As a table's cell.
    pub fn words(self) -> &'static str {
        match self {
            Serving::OneAtATime => "one at a time",
            Serving::SharedGpu => "threads share the GPU",
            Serving::DynamicBatches => "dynamic batches",
            Serving::RunningBatch => "a running batch",
            Serving::SideBySide => "side by side",
        }
    }
}

impl Server {
    /// A server with the pod and the GPU of this number.
    pub fn numbered(number: usize) -> Server {
        Server { pod: number, device: number, gpus: 1, slowness: 1.0, ..Server::default() }
    }

    pub fn serves_at(&self, time_ns: i64) -> bool {
        self.serving.is_empty() || self.serving.iter().any(|window| window.contains(time_ns))
    }
}

impl Pool {
    /// Servers that take one call at a time.
    pub fn new(model: Name, servers: Vec<Server>) -> Pool {
        Pool {
            model,

            routing: Routing::Random,
            is_routing_known: false,
            concurrency: 1,
            growth: [vec![1.0], vec![1.0]],
            batch_delay_ms: 0.0,
            interference: 1.0,
            interference_error: 0.0,
            usually_at_once: 1.0,
            gpu_share: 1.0,
            clocks: BTreeMap::new(),
            timeout: None,
            speed: 1.0,
            cards: BTreeMap::new(),
            servers,
        }
    }

    /// The milliseconds of each replica that some host work and GPU work take, in full batches on busy cards.
    pub fn demand_ms(&self) -> impl Fn([f64; 2]) -> f64 {
        let speed = |server: &Server| {
            let clock = self.clocks.get(&server.card).map_or(1.0, |curve| curve.slowness(1.0));
            (server.slowness * clock).recip()
        };
        let replicas = [self.servers.len() as f64, self.servers.iter().map(speed).sum()];
        let scale = [0, 1].map(|part| {
            self.growth[part][self.max_batch() - 1]
                / self.max_batch() as f64
                / self.speed
                / replicas[part]
        });
        move |work_ms| {
            let [host, gpu] = [0, 1].map(|part| scale[part] * work_ms[part]);
            ((host + gpu) / self.concurrency as f64).max(gpu * self.interference)
        }
    }

    pub fn incidents(&self) -> IntervalSet {
        let all = self.servers.iter().flat_map(|server| &server.incidents);
        all.map(|(during, _)| (during.since, during.until)).collect()
    }

    pub fn max_batch(&self) -> usize {
        self.growth[1].len()
    }

    /// Takes another pool's batches if it has shown none itself. Batching is a setting of the server, and calls that never meet cannot show it.
    pub fn batch_like(&mut self, other: &Pool) {
        if self.max_batch() == 1 && other.max_batch() > 1 {
            (self.growth, self.concurrency) = (other.growth.clone(), other.concurrency);
        }
    }

    /// Limits its batches to a size that was seen, and lets a call wait so long for others.
    pub fn batch_up_to(&mut self, size: usize, delay_ms: f64) {
        self.growth.iter_mut().for_each(|times| times.truncate(size));
        self.batch_delay_ms = delay_ms;
    }

    pub fn serving(&self) -> Serving {
        match self.interference {
            _ if self.max_batch() > 1 => Serving::DynamicBatches,
            _ if self.concurrency == 1 => Serving::OneAtATime,
            0.0 => Serving::SideBySide,
            ..crate::learn::RUNNING_BATCH => Serving::RunningBatch,
            _ => Serving::SharedGpu,
        }
    }

    /// Whether nothing was seen of what would stop it.
    pub fn is_boundless(&self) -> bool {
        self.concurrency == NO_LIMIT && self.interference == 0.0
    }

    pub fn pods(&self) -> Vec<usize> {
        let mut pods = Vec::from_iter(self.servers.iter().map(|server| server.pod));
        pods.dedup();
        pods
    }

    /// A server on the card that most of them have, and of equally many the slowest.
    fn usual_server(&self) -> &Server {
        let mut counts = BTreeMap::<_, usize>::new();
        self.servers.iter().for_each(|server| *counts.entry(&server.card).or_default() += 1);
        let rank = |server: &&Server| (counts[&server.card], (server.slowness * 1e3) as i64);
        self.servers.iter().max_by_key(rank).unwrap_or(&self.servers[0])
    }
}

impl Cluster {
    /// Some models' pools, behind a gateway with no limit.
    pub fn of(pools: Vec<Pool>) -> Cluster {
        Cluster { model_count: pools.len(), pools, ..Cluster::default() }
    }

    pub fn models(&self) -> &[Pool] {
        &self.pools[..self.model_count]
    }

    /// The name of a pool. The place after the last pool is the gateway's.
    pub fn name(&self, at: usize) -> &str {
        self.pools.get(at).map_or(&self.gateway.name, |pool| &pool.model)
    }

    /// The replicas of one moment, in health and for good.
    pub fn at(&self, time_ns: i64) -> Cluster {
        let mut cluster = self.clone();
        for pool in &mut cluster.pools {
            let is_any = pool.servers.iter().any(|server| server.serves_at(time_ns));
            pool.servers.retain(|server| !is_any || server.serves_at(time_ns));
            for server in &mut pool.servers {
                (server.serving, server.incidents) = Default::default();
            }
        }
        cluster
    }

    pub fn servers(&self) -> impl Iterator<Item = &Server> {
        self.pools.iter().flat_map(|pool| &pool.servers)
    }

    pub fn devices(&self) -> usize {
        self.servers().map(|server| server.device + 1).max().unwrap_or(0)
    }

    pub fn deployments(&self) -> Vec<Deployment> {
        let mut by_pods = BTreeMap::<BTreeSet<usize>, Deployment>::new();
        for (at, pool) in self.models().iter().enumerate() {
            by_pods.entry(pool.pods().into_iter().collect()).or_default().push(at);
        }
        let mut all = Vec::from_iter(by_pods.into_values());
        all.sort();
        all
    }

    pub fn deployment_of(&self, pool: usize) -> Deployment {
        self.deployments().into_iter().find(|own| own.contains(&pool)).unwrap_or_default()
    }

    pub fn pods(&self, deployment: &Deployment) -> usize {
        self.pools[deployment[0]].pods().len()
    }

    /// One server on each device of some pools.
    pub fn devices_of(&self, pools: impl IntoIterator<Item = usize>) -> BTreeMap<usize, &Server> {
        let servers = pools.into_iter().flat_map(|at| &self.pools[at].servers);
        servers.map(|server| (server.device, server)).collect()
    }

    /// How many GPUs of each kind the models have.
    pub fn cards(&self) -> BTreeMap<Option<Name>, usize> {
        let mut cards = BTreeMap::new();
        for server in self.devices_of(0..self.model_count).into_values() {
            *cards.entry(server.card.clone()).or_default() += server.gpus;
        }
        cards
    }

    pub fn gpus(&self) -> usize {
        self.cards().values().sum()
    }

    /// Takes the last pods away, or adds copies of a usual one, with GPUs of their own. With a card, pods
    /// on other cards are replaced.
    pub fn resize(&mut self, deployment: &Deployment, count: usize, card: Option<Name>) {
        let lead = &self.pools[deployment[0]];
        let usual = lead.usual_server().pod;
        let on_card = lead.servers.iter().filter(|server| card.is_none() || server.card == card);
        let mut kept = Vec::from_iter(on_card.map(|server| server.pod));
        kept.dedup();
        let kept = BTreeSet::from_iter(kept.into_iter().take(count));

        let all = || deployment.iter().flat_map(|&at| &self.pools[at].servers);
        let devices = all().filter(|server| server.pod == usual).map(|server| server.device);
        let devices = Vec::from_iter(BTreeSet::from_iter(devices));
        let first_pod = self.servers().map(|server| server.pod + 1).max().unwrap_or(0);
        let first_device = self.devices();
        for &at in deployment {
            let Pool { servers, cards, .. } = &mut self.pools[at];
            let originals = Vec::from_iter(servers.iter().filter(|own| own.pod == usual).cloned());
            servers.retain(|server| kept.contains(&server.pod));
            for added in 0..count - kept.len() {
                servers.extend(originals.iter().map(|original| {
                    let card = card.clone().or(original.card.clone());
                    let place = devices.partition_point(|&device| device < original.device);
                    Server {
                        pod: first_pod + added,
                        device: first_device + added * devices.len() + place,
                        gpus: original.gpus,
                        slowness: cards.get(&card).copied().unwrap_or(1.0),
                        card,
                        ..Server::default()
                    }
                }));
            }
        }
    }

    /// `pods` has a number for each of `deployments`.
    pub fn with_pods(&self, deployments: &[Deployment], pods: &[usize]) -> Cluster {
        let mut cluster = self.clone();
        for (deployment, &count) in deployments.iter().zip(pods) {
            if count != cluster.pods(deployment) {
                cluster.resize(deployment, count, None);
            }
        }
        cluster
    }

    /// Moves the guest's replicas into the host's pods, one to each, as far as they go.
    pub fn colocate(&mut self, host: usize, guest: usize) {
        let hosts = self.pools[host].servers.clone();
        let Pool { servers, cards, .. } = &mut self.pools[guest];
        for (server, host) in servers.iter_mut().zip(hosts) {
            let slowness = cards.get(&host.card).copied().unwrap_or(server.slowness);
            *server = Server { slowness, ..host };
        }
    }

    /// The other models on a model's GPUs.
    pub fn sharing(&self, pool: usize) -> Vec<String> {
        let own = self.devices_of([pool]);
        let others = self.models().iter().enumerate().filter(|(at, other)| {
            *at != pool && other.servers.iter().any(|server| own.contains_key(&server.device))
        });
        others.map(|(_, other)| other.model.to_string()).collect()
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn pool(name: &str, numbers: std::ops::Range<usize>) -> Pool {
        Pool::new(name.into(), numbers.map(Server::numbered).collect())
    }

    #[test]
    fn the_models_of_one_pod_are_added_and_taken_away_together() {
        let mut cluster =
            Cluster::of(vec![pool("detect", 0..2), pool("face", 2..3), pool("read", 0..2)]);
        assert_eq!(cluster.deployments(), [vec![0, 2], vec![1]]);
        for (pods, gpus) in [(5, 6), (1, 2)] {
            cluster.resize(&vec![0, 2], pods, None);
            assert_eq!(cluster.gpus(), gpus);
            assert_eq!([0, 1, 2].map(|at| cluster.pools[at].servers.len()), [pods, 1, pods]);
            assert_eq!(cluster.deployments(), [vec![0, 2], vec![1]]);
        }
    }
}
