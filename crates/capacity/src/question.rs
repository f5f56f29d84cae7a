//! What is asked of a plan, and the cluster that it describes.

use gpublame_telemetry::time::ms;
use gpublame_trace::prices::is_card;
use jiff::civil::Date;
use std::collections::BTreeMap;

use gpublame_telemetry::text::list;

use super::observe::Observed;
use super::{Colocation, Routing};
use crate::{Error, Result};
use gpublame_pool::cluster::Cluster;
use gpublame_trace::Name;

/// What if. Each list names models.
#[derive(Debug, Default, Clone)]
pub struct Question {
    /// A multiple of the window's traffic.
    pub load: Option<f64>,
    /// So many replicas, perhaps all on one kind of card.
    pub replicas: Vec<(String, (usize, Option<String>))>,
    /// So many times as fast.
    pub speedups: Vec<(String, f64)>,
    /// The second on the GPUs of the first.
    pub colocate: Vec<(String, String)>,
    /// In place of what was inferred.
    pub routing: Vec<(String, Routing)>,
    /// The same for the batches that a replica works on at once.
    pub concurrency: Vec<(String, usize)>,
    /// Find the fewest GPUs that hold this breach rate at the peak.
    pub target_breach_rate: Option<f64>,
    /// They hold it with any one replica lost.
    pub with_spare: bool,
    /// Calls are as slow as the window's incidents made them.
    pub with_incidents: bool,
    /// Batches of at most this size, for which a call waits so many nanoseconds, or else as long as it does now.
    pub batches: Vec<(String, (usize, Option<i64>))>,
    /// Give the order for the peak of this day too.
    pub by_date: Option<Date>,
    /// The days from an order to its GPUs' first call, if they are not the usual 30.
    pub lead_days: Option<i32>,
}

fn pool(cluster: &Cluster, model: &str) -> Result<usize> {
    let models = || list(&Vec::from_iter(cluster.models().iter().map(|pool| &*pool.model)));
    cluster.models().iter().position(|pool| *pool.model == *model).ok_or_else(|| {
        Error::Question(format!(
            "no call in this window is to `{model}`; the models are {}",
            models()
        ))
    })
}

impl Question {
    /// Whether it changes nothing, and so asks how things stand.
    pub fn is_open(&self) -> bool {
        self.load.is_none()
            && self.replicas.is_empty()
            && self.keeps_the_speeds()
            && self.target_breach_rate.is_none()
    }

    /// Whether a replica takes as many calls in its answer as it does today.
    pub(crate) fn keeps_the_speeds(&self) -> bool {
        self.speedups.is_empty() && self.colocate.is_empty() && self.batches.is_empty()
    }

    /// What it says of the cluster as it is, which the back-test must bear out.
    pub(super) fn correct(&self, cluster: &mut Cluster) -> Result<()> {
        for (model, routing) in &self.routing {
            let at = pool(cluster, model)?;
            (cluster.pools[at].routing, cluster.pools[at].is_routing_known) = (*routing, true);
        }
        self.concurrency.iter().try_for_each(|(model, concurrency)| {
            pool(cluster, model).map(|at| cluster.pools[at].concurrency = *concurrency)
        })
    }

    pub(super) fn change(
        &self,
        cluster: &mut Cluster,
        observed: &Observed,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Colocation>> {
        let (before, mut resized) = (cluster.clone(), BTreeMap::new());
        for (model, (count, asked)) in &self.replicas {
            let at = pool(cluster, model)?;
            let measured: Vec<&Name> = cluster.pools[at].cards.keys().flatten().collect();
            let card = asked.as_ref().map(|asked| {
                match measured.iter().filter(|card| is_card(asked, card)).collect::<Vec<_>>()[..] {
                    [&card] => Ok(card.clone()),
                    _ if measured.is_empty() => Err(Error::Question(format!(
                        "no GPU sample says which card {model} ran on"
                    ))),
                    _ => Err(Error::Question(format!(
                        "`{asked}` is not one of the cards that {model} was measured on: {}",
                        list(&measured)
                    ))),
                }
            });
            let card = card.transpose()?;
            let deployment = cluster.deployment_of(at);
            if let Some((other, asked)) = resized.insert(deployment.clone(), (model, count))
                && other != model
                && asked != count
            {
                return Err(Error::Question(format!(
                    "{other} and {model} run in the same pods, so they cannot have {asked} and {count} replicas"
                )));
            }
            cluster.resize(&deployment, *count, card);
        }
        self.speedups.iter().try_for_each(|(model, speed)| {
            pool(cluster, model).map(|at| cluster.pools[at].speed = *speed)
        })?;
        for (model, (size, delay_ns)) in &self.batches {
            let at = pool(cluster, model)?;
            let own = &mut cluster.pools[at];
            if *size > own.max_batch() {
                return Err(Error::Question(format!(
                    "the largest batch of {model} that was seen has {}, so the time of a larger one is not known",
                    own.max_batch()
                )));
            }
            own.batch_up_to(*size, delay_ns.map_or(own.batch_delay_ms, ms));
        }

        let mut colocations = Vec::new();
        for (host_name, guest_name) in &self.colocate {
            let (host, guest) = (pool(cluster, host_name)?, pool(cluster, guest_name)?);
            cluster.colocate(host, guest);
            let unmeasured = cluster.pools[guest]
                .servers
                .iter()
                .any(|server| !cluster.pools[guest].cards.contains_key(&server.card));
            warnings.extend(unmeasured.then(|| format!("{guest_name} has not run on every card of {host_name}, so it is taken to be as fast there as it is now.")));
            colocations.push(observed.colocation(&before, host, guest));
        }
        Ok(colocations)
    }
}

impl Observed {
    /// Whether the memory of two of a cluster's models fits one GPU.
    pub(crate) fn colocation(&self, cluster: &Cluster, host: usize, guest: usize) -> Colocation {
        // Each GPU that either runs on now counts once, with all that is on it.
        let gpus = |pool: usize| {
            cluster.pools[pool]
                .servers
                .iter()
                .filter_map(|server| self.gpus.get_key_value(server.gpu.as_ref()?))
        };
        let used = |pool: usize, but: &[&Name]| {
            gpus(pool)
                .filter_map(
                    |(name, gpu)| if but.contains(&name) { Some(0.0) } else { gpu.used_mib },
                )
                .reduce(f64::max)
        };
        let needs_mib = used(host, &[])
            .zip(used(guest, &Vec::from_iter(gpus(host).map(|(name, _)| name))))
            .map(|(own, guests)| own + guests);
        let has_mib = gpus(host).filter_map(|(_, gpu)| gpu.usable_mib).reduce(f64::min);
        let fits = needs_mib.zip(has_mib).map(|(needs, has)| needs <= has);

        Colocation {
            models: [host, guest].map(|at| cluster.name(at).into()),
            needs_mib,
            has_mib,
            fits,
        }
    }
}
