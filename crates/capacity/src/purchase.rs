//! A cluster in a buyer's terms: the fleet of today, and the GPUs to buy, move or give back.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::stats::rounded;
use gpublame_trace::Name;

use crate::{Basis, Cost, Fleet, FleetModel, Known, Purchase, PurchaseLine, learn};
use gpublame_pool::cluster::{Cluster, Deployment, Pool};

/// A twelfth of a year.
const HOURS_A_MONTH: f64 = 730.0;

/// Today's cluster with so many pods in each deployment.
pub fn resized(today: &Cluster, pods: &[usize]) -> Cluster {
    let mut needed = today.with_pods(&today.deployments(), pods);
    reuse_cards(today, &mut needed);
    needed
}

impl Cost {
    pub(crate) fn a_month_more_than(&self, other: &Cost) -> f64 {
        (HOURS_A_MONTH * (self.an_hour - other.an_hour)).round()
    }
}

/// Puts added pods on the GPUs that other deployments no longer need, where those were measured to be no slower.
fn reuse_cards(today: &Cluster, needed: &mut Cluster) {
    let first_added = today.servers().map(|server| server.pod + 1).max().unwrap_or(0);
    let (owned, mut used) = (today.cards(), needed.cards());
    for deployment in needed.deployments() {
        for pod in needed.pools[deployment[0]].pods().into_iter().filter(|&pod| pod >= first_added)
        {
            let own = needed
                .devices_of(deployment.iter().copied())
                .into_values()
                .filter(|it| it.pod == pod);
            let own = Vec::from_iter(own);
            let (card, gpus) = (own[0].card.clone(), own.iter().map(|it| it.gpus).sum::<usize>());
            let in_use = |card| used.get(card).copied().unwrap_or(0);
            let is_no_slower = |other| {
                let mut speeds = deployment.iter().map(|&at| &needed.pools[at].cards);
                speeds.all(|cards| cards.get(other).is_some_and(|it| Some(it) <= cards.get(&card)))
            };
            let free = owned
                .iter()
                .find(|&(other, &count)| in_use(other) + gpus <= count && is_no_slower(other));
            let must_be_bought = in_use(&card) > owned.get(&card).copied().unwrap_or(0);
            let Some((other, _)) = free.filter(|_| must_be_bought) else { break };
            for &at in &deployment {
                let Pool { servers, cards, .. } = &mut needed.pools[at];
                for server in servers.iter_mut().filter(|server| server.pod == pod) {
                    (server.card, server.slowness) = (other.clone(), cards[other]);
                }
            }
            used = needed.cards();
        }
    }
}

pub fn card_names(cluster: &Cluster, at: usize) -> Vec<String> {
    let cards = cluster.pools[at].servers.iter().filter_map(|server| server.card.as_deref());
    BTreeSet::from_iter(cards).into_iter().map(String::from).collect()
}

/// The GPUs of each deployment and kind of card. One that two deployments share counts for the first.
fn gpus_of(
    cluster: &Cluster,
    deployments: &[Deployment],
) -> BTreeMap<(usize, Option<Name>), usize> {
    let (mut counts, mut counted) = (BTreeMap::new(), BTreeSet::new());
    for (at, deployment) in deployments.iter().enumerate() {
        for (device, server) in cluster.devices_of(deployment.iter().copied()) {
            *counts.entry((at, server.card.clone())).or_default() +=
                server.gpus * usize::from(counted.insert(device));
        }
    }
    counts
}

impl Basis<'_> {
    pub(crate) fn fleet(&self, present: &Cluster) -> Fleet {
        let deployments = present.deployments();
        let model = |at: usize| {
            let name = present.name(at);
            let [pods_known_by, gpus_known_by] =
                learn::known(self.observed, name, &self.facts.of(name));
            let fellows = deployments.iter().filter(|own| own.contains(&at)).flatten();
            FleetModel {
                model: name.into(),
                pods: present.pools[at].pods().len(),
                pods_known_by,
                gpus: present.devices_of([at]).values().map(|server| server.gpus).sum(),
                gpus_known_by,
                cards: card_names(present, at),
                scales_with: fellows
                    .filter(|&&other| other != at)
                    .map(|&other| present.name(other).into())
                    .collect(),
            }
        };
        let models = Vec::from_iter((0..present.model_count).map(model));
        let is_guessed =
            models.iter().any(|it| it.pods_known_by.max(it.gpus_known_by) == Known::Guess);
        let cards =
            present.cards().into_iter().filter_map(|(card, gpus)| Some((card?.to_string(), gpus)));
        Fleet { gpus: present.gpus(), cards: cards.collect(), is_guessed, models }
    }

    pub(crate) fn cost(&self, cluster: &Cluster, load: f64) -> Option<Cost> {
        let price = |(card, count): (Option<Name>, usize)| {
            Some(self.query.prices.of(&card?)? * count as f64)
        };
        let an_hour = cluster.cards().into_iter().map(price).sum::<Option<f64>>()?;
        let a_thousand = an_hour / (3.6 * load * self.traffic.rate());
        Some(Cost {
            currency: self.query.prices.currency.clone(),
            an_hour: rounded(an_hour),
            a_thousand_verifications: (1e5 * a_thousand).round() / 1e5,
        })
    }

    pub(crate) fn purchase(&self, present: &Cluster, needed: &Cluster, load: f64) -> Purchase {
        let deployments = needed.deployments();
        let (today, then) = (gpus_of(present, &deployments), gpus_of(needed, &deployments));
        // For each kind of card, these are the GPUs that some deployments lack and that others have over.
        let mut changes = BTreeMap::<&Option<Name>, (usize, usize)>::new();
        let lines = BTreeSet::from_iter(today.keys().chain(then.keys())).into_iter().map(|key| {
            let [gpus_today, gpus] =
                [&today, &then].map(|counts| counts.get(key).copied().unwrap_or(0));
            let change = changes.entry(&key.1).or_default();
            *change = (
                change.0 + gpus.saturating_sub(gpus_today),
                change.1 + gpus_today.saturating_sub(gpus),
            );
            let models = deployments[key.0].iter().map(|&at| needed.name(at).into()).collect();
            PurchaseLine { models, card: key.1.as_deref().map(String::from), gpus, gpus_today }
        });
        let lines = lines.collect();
        let sum = |part: fn(usize, usize) -> usize| {
            changes.values().map(|&(lack, over)| part(lack, over)).sum()
        };
        Purchase {
            gpus: needed.gpus(),
            buy: sum(usize::saturating_sub),
            moved: sum(usize::min),
            give_back: sum(|lack, over| over.saturating_sub(lack)),
            cost: self.cost(needed, load),
            extra_a_month: self
                .cost(needed, load)
                .zip(self.cost(present, load))
                .map(|(then, today)| then.a_month_more_than(&today)),
            lines,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpublame_pool::cluster::Server;

    fn pool(name: &str, numbers: std::ops::Range<usize>) -> Pool {
        Pool::new(name.into(), numbers.map(Server::numbered).collect())
    }

    #[test]
    fn a_card_that_is_given_up_is_used_before_one_is_bought_unless_it_is_slower() {
        let after_moving = |slowness: f64| {
            let mut today = Cluster::of(vec![pool("face", 0..1), pool("read", 1..3)]);
            for (pool, card) in today.pools.iter_mut().zip(["T4", "A10"]) {
                pool.servers.iter_mut().for_each(|server| server.card = Some(card.into()));
                pool.cards = [(Some("T4".into()), 1.0), (Some("A10".into()), slowness)].into();
            }
            let mut needed = today.with_pods(&today.deployments(), &[3, 1]);
            reuse_cards(&today, &mut needed);
            Vec::from_iter(needed.cards().into_values())
        };
        assert_eq!([after_moving(0.7), after_moving(1.3)], [[2, 2], [1, 3]]);
    }
}
