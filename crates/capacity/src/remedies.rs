//! What would hold the objective with fewer GPUs than the order has: undoing a change, another routing, other batches, or sharing a card.

use gpublame_attribution::history::Factor;
use gpublame_pool::cluster::{Cluster, Pool};
use gpublame_pool::learn::LEAST_DELAY_MS;
use gpublame_telemetry::text::{list, millis, shell_word};
use rayon::prelude::*;

use crate::incidents::Standing;
use crate::orders::{Sized, Sizer};
use crate::search::Fewest;
use crate::{Remedy, RemedyKind, Routing, purchase};

/// So many standing changes are tried.
const MAX_CHANGES: usize = 3;
/// Two models are tried on one card if together they would take less than this share of it.
const ROOM_TO_SHARE: f64 = 0.7;
/// A longer wait for a batch is tried as this share of the budget.
const LONGER_DELAY: f64 = 0.02;

/// The cluster with one thing done about it.
struct Idea {
    kind: RemedyKind,
    what: String,
    flags: Option<String>,
    cluster: Cluster,
    /// The pools that may then do with fewer replicas.
    pools: Vec<usize>,
}

fn flag(name: &str, value: String) -> String {
    format!("--{name} {}", shell_word(&value))
}

fn undoing(cluster: &Cluster, change: &Standing) -> Option<Idea> {
    let at = change.place.among(cluster)?;
    let mut cluster = cluster.clone();
    let Pool { servers, cards, growth, gpu_share, .. } = &mut cluster.pools[at];
    let parts = match change.factor {
        Factor::Requests | Factor::Replicas | Factor::Share | Factor::SelfTime => return None,
        _ if change.is_of_one_replica => 0..0,
        Factor::HostWork => 0..1,
        Factor::Work if *gpu_share == 1.0 => 1..2,
        _ => 0..2,
    };
    growth[parts].iter_mut().flatten().for_each(|time| *time /= change.ratio);
    if change.is_of_one_replica {
        servers.iter_mut().for_each(|server| {
            server.slowness = server.slowness.min(cards.get(&server.card).copied().unwrap_or(1.0))
        });
    }
    let what = format!("Undo the change by which {}", change.summary);
    Some(Idea { kind: RemedyKind::Undo, what, flags: None, cluster, pools: vec![at] })
}

fn least_busy(cluster: &Cluster) -> Option<Idea> {
    let is_blind =
        |&at: &usize| matches!(cluster.pools[at].routing, Routing::Random | Routing::InTurn);
    let pools = Vec::from_iter((0..cluster.model_count).filter(is_blind));
    let mut other = cluster.clone();
    pools.iter().for_each(|&at| other.pools[at].routing = Routing::LeastBusy);
    let names = Vec::from_iter(pools.iter().map(|&at| cluster.name(at)));
    let flags =
        Vec::from_iter(names.iter().map(|name| flag("routing", format!("{name}=least_busy"))));
    (!pools.is_empty()).then(|| Idea {
        kind: RemedyKind::Routing,
        what: format!("Send each call of {} to the least busy replica", list(&names)),
        flags: Some(flags.join(" ")),
        cluster: other,
        pools,
    })
}

/// No batch is larger than the largest that was seen.
fn other_batches(cluster: &Cluster, at: usize, budget_ms: f64) -> Vec<Idea> {
    let pool = &cluster.pools[at];
    let (size, delay_ms) = (pool.max_batch(), pool.batch_delay_ms);
    let longer_ms = (LONGER_DELAY * budget_ms).round();
    let settings = [
        (delay_ms > 2.0 * LEAST_DELAY_MS).then_some((size, LEAST_DELAY_MS)),
        (longer_ms > 2.0 * delay_ms).then_some((size, longer_ms)),
        (size >= 4).then_some((size / 2, delay_ms.round())),
    ];
    let idea = |(size, delay_ms): (usize, f64)| {
        let mut cluster = cluster.clone();
        cluster.pools[at].batch_up_to(size, delay_ms);
        Idea {
            kind: RemedyKind::Batching,
            what: format!(
                "Let {} wait up to {} for a batch of {size}",
                pool.model,
                millis(delay_ms)
            ),
            flags: Some(flag("batch", format!("{}={size}:{delay_ms}ms", pool.model))),
            cluster,
            pools: vec![at],
        }
    };
    settings.into_iter().flatten().filter(|_| size > 1).map(idea).collect()
}

impl Sizer<'_> {
    fn remedy(&self, idea: &Idea, load: f64, without: &Fewest, with: &Cluster) -> Remedy {
        let cost = |cluster| self.basis.cost(cluster, 1.0);
        let saved = cost(&without.cluster).zip(cost(with));
        Remedy {
            kind: idea.kind,
            what: idea.what.clone(),
            flags: idea.flags.clone(),
            load,
            gpus: with.gpus(),
            saves: without.cluster.gpus().saturating_sub(with.gpus()),
            saves_a_month: saved.map(|(without, with)| without.a_month_more_than(&with)),
        }
    }

    fn tried(&self, idea: &Idea, load: f64, sized: &Sized) -> Option<Remedy> {
        let without = sized.fewest.as_ref().ok()?;
        let deployments = idea.cluster.deployments();
        let keeps = |(own, &pods): (&Vec<usize>, &usize)| {
            if own.iter().any(|at| idea.pools.contains(at)) { 0 } else { pods }
        };
        let at_least = Vec::from_iter(deployments.iter().zip(&without.pods).map(keeps));
        let (pods, _) = sized.trials.shrunk(&idea.cluster, &without.pods, &at_least);
        Some(self.remedy(idea, load, without, &purchase::resized(&idea.cluster, &pods)))
    }

    /// The least busy model on the cards of the next, if their memory is known to fit and the objective holds.
    fn sharing(&self, load: f64, sized: &Sized) -> Option<Remedy> {
        let without = sized.fewest.as_ref().ok()?;
        let cluster = &without.cluster;
        let pressure = |at: usize| sized.trials.pressure(cluster, at);
        let mut pools =
            Vec::from_iter((0..cluster.model_count).filter(|&at| cluster.sharing(at).is_empty()));
        pools.sort_by(|&a, &b| pressure(a).total_cmp(&pressure(b)));
        let &[guest, host, ..] = &pools[..] else { return None };
        let fits = self.basis.observed.colocation(self.present, host, guest).fits == Some(true);
        let mut shared = cluster.clone();
        shared.colocate(host, guest);
        let [host_name, guest_name] = [host, guest].map(|at| cluster.name(at));
        let idea = Idea {
            kind: RemedyKind::Sharing,
            what: format!("Run {guest_name} on the cards of {host_name}"),
            flags: Some(flag("colocate", format!("{host_name},{guest_name}"))),
            cluster: shared,
            pools: vec![],
        };
        let holds = fits
            && pressure(host) + pressure(guest) < ROOM_TO_SHARE
            && sized.trials.run(&idea.cluster).is_ok();
        holds.then(|| self.remedy(&idea, load, without, &idea.cluster))
    }

    /// Each is tried at the first load that takes more GPUs than there are, and failing that at the highest.
    /// A standing change is listed even if undoing it saves no GPU.
    pub fn remedies(&self, orders: &[(f64, Sized)]) -> Vec<Remedy> {
        let cluster = self.cluster;
        let feasible = Vec::from_iter(orders.iter().filter(|(_, sized)| sized.fewest.is_ok()));
        let takes_more = |sized: &Sized| {
            sized.fewest.as_ref().is_ok_and(|it| it.cluster.gpus() > self.present.gpus())
        };
        let first = feasible.iter().find(|(_, sized)| takes_more(sized));
        let mut loads = Vec::from_iter(first.into_iter().chain(feasible.last()));
        loads.dedup_by_key(|(load, _)| *load);

        let observed = self.basis.observed;
        let standing = observed
            .incidents
            .standing
            .iter()
            .filter(|change| change.since_ns <= observed.outdated_until);
        let mut ideas = Vec::from_iter(
            standing.filter_map(|change| undoing(cluster, change)).take(MAX_CHANGES),
        );
        ideas.extend(least_busy(cluster));
        ideas.extend(
            (0..cluster.model_count)
                .flat_map(|at| other_batches(cluster, at, self.search.simulation.budget_ms)),
        );
        let best = |idea: &Idea| {
            let mut last = None;
            for (load, sized) in &loads {
                last = self.tried(idea, *load, sized);
                if last.as_ref().is_some_and(|remedy| remedy.saves > 0) {
                    break;
                }
            }
            Some((
                idea.pools.clone(),
                last.filter(|remedy| remedy.saves > 0 || remedy.kind == RemedyKind::Undo)?,
            ))
        };
        let mut found: Vec<_> = ideas.par_iter().filter_map(best).collect();
        found.dedup_by(|a, b| a.0 == b.0 && [a.1.kind, b.1.kind] == [RemedyKind::Batching; 2]);
        let sharing = loads
            .iter()
            .find_map(|(load, sized)| self.sharing(*load, sized).filter(|it| it.saves > 0));
        found.into_iter().map(|(_, remedy)| remedy).chain(sharing).collect()
    }
}
