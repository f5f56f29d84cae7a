//! What a run measured.

use crate::cluster::Cluster;

/// Durations in milliseconds, with their weights.
pub type Durations = Vec<(f32, f32)>;

/// Sums are weighted.
#[derive(Debug, Default, Clone)]
pub struct PoolOutcome {
    pub calls: f64,
    /// Their whole time, and the part of it in which they waited.
    pub calls_ms: f64,
    pub wait_ms: f64,
    /// The time that calls lost to one another, in queues and on GPUs.
    pub lost_ms: f64,
    /// Where calls are kept: the duration of each, and the index of its arrival.
    pub durations: Durations,
    pub arrivals: Vec<usize>,
    /// The time of its concurrency, and its work on GPUs.
    pub busy_ms: f64,
    pub gpu_ms: f64,
    /// The time in which its servers had any call at work.
    pub active_ms: f64,
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// A verification that failed counts as just over the budget, if it took less.
    pub durations: Durations,
    /// The weight of those over the budget.
    pub breaches: f64,
    /// The last is the gateway's.
    pub pools: Vec<PoolOutcome>,
    /// The weighted time in which each device was busy.
    pub device_ms: Vec<f64>,
    /// The pool whose queue did not drain, and the run was given up.
    pub overloaded: Option<usize>,
    /// How many calls timed out and were made again.
    pub retries: usize,
    /// The time that the arrivals stand for.
    pub length_ms: f64,
    /// The GPU time that an autoscaler paid for.
    pub rented_ms: f64,
}

impl Outcome {
    /// What needs no run to tell: that the pool with the largest backlog is overloaded, if some pool has one.
    pub fn of_backlog(
        cluster: &Cluster,
        mut backlog_ms: impl FnMut(usize) -> Option<f64>,
    ) -> Option<Outcome> {
        let backlogs = (0..cluster.pools.len()).filter_map(|at| Some((backlog_ms(at)?, at)));
        let (_, worst) = backlogs.max_by(|a, b| a.0.total_cmp(&b.0))?;
        Some(Outcome {
            overloaded: Some(worst),
            pools: vec![PoolOutcome::default(); cluster.pools.len() + 1],
            device_ms: vec![0.0; cluster.devices()],
            ..Outcome::default()
        })
    }

    pub fn wait_ms(&self, pool: usize) -> f64 {
        self.pools[pool].wait_ms / self.pools[pool].calls.max(1e-9)
    }

    /// Of the first `count` pools, the one at which calls lose most time.
    pub fn bottleneck_among(&self, count: usize) -> usize {
        let slowest =
            (0..count).max_by(|&a, &b| self.pools[a].lost_ms.total_cmp(&self.pools[b].lost_ms));
        self.overloaded.filter(|&at| at < count).or(slowest).unwrap_or(0)
    }

    /// The gateway's threads are held by whatever is slow behind it, so a pool that is nearly full comes first.
    pub fn bottleneck(&self, cluster: &Cluster) -> usize {
        let (any, pool) =
            (self.bottleneck_among(self.pools.len()), self.bottleneck_among(cluster.pools.len()));
        if self.utilisation(cluster, pool) > 0.9 && any == cluster.pools.len() { pool } else { any }
    }

    fn share(&self, sum_ms: f64, of: usize) -> f64 {
        sum_ms / (self.length_ms.max(1e-6) * of as f64)
    }

    /// The share of a pool's capacity that is used.
    pub fn utilisation(&self, cluster: &Cluster, at: usize) -> f64 {
        let (pool, sums) = (&cluster.pools[at], &self.pools[at]);
        let used_ms = (sums.busy_ms / pool.concurrency as f64).max(sums.gpu_ms * pool.interference);
        self.share(used_ms, pool.servers.len())
    }

    /// The share of the time in which a pool's GPUs are busy, with the work of any model.
    pub fn device_share(&self, cluster: &Cluster, at: usize) -> f64 {
        let devices = cluster.devices_of([at]);
        self.share(devices.keys().map(|&device| self.device_ms[device]).sum(), devices.len())
            .min(1.0)
    }

    /// The pool's own part of that.
    pub fn gpu_share(&self, cluster: &Cluster, at: usize) -> f64 {
        let all = self.device_share(cluster, at);
        match cluster.sharing(at).is_empty() {
            true => all,
            false => self.share(self.pools[at].gpu_ms, cluster.devices_of([at]).len()).min(all),
        }
    }
}
