//! How a model's calls are shared out among its replicas, told from the order in which they were.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::str::FromStr;

use gpublame_telemetry::stats::{fraction, mean};
use gpublame_telemetry::time::MILLISECOND;
use serde::{Deserialize, Serialize};

use crate::Call;
use crate::cluster::Server;

/// The most calls that are looked at, and the fewest choices that show a rule.
const MAX_CALLS: usize = 20_000;
const LEAST_CHOICES: usize = 20;
/// Calls that were sent within this time, as those of a fan-out are, may have met the balancer in any order.
const TIE_NS: i64 = MILLISECOND;
const MAX_TIES: usize = 64;
/// A rule explains such calls if it misses no more than this share of the choices.
const MAX_MISSES: f64 = 0.05;

/// A load balancer's rule.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Routing {
    /// Any replica.
    Random,
    /// Round robin.
    InTurn,
    /// The less busy of two replicas.
    TwoChoices,
    /// The replica with the fewest calls.
    LeastBusy,
    /// Whichever replica comes free takes the oldest call.
    SharedQueue,
}

impl Routing {
    /// Every rule.
    pub const ALL: [Routing; 5] = [
        Routing::Random,
        Routing::InTurn,
        Routing::TwoChoices,
        Routing::LeastBusy,
        Routing::SharedQueue,
    ];

    /// The name in flags and tables.
    pub fn name(self) -> &'static str {
        match self {
            Routing::Random => "random",
            Routing::InTurn => "in_turn",
            Routing::TwoChoices => "two_choices",
            Routing::LeastBusy => "least_busy",
            Routing::SharedQueue => "shared_queue",
        }
    }

    /// Sampled traces show no order of calls. Still, under a rule that spreads them, two traced calls in
    /// a row meet the same replica less often than by chance. Each item is one model's calls, in order.
    pub fn spreads_calls(models: impl Iterator<Item = Vec<usize>>) -> bool {
        let (mut surplus, mut variance) = (0.0, 1e-9);
        for replicas in models {
            let mut counts = std::collections::BTreeMap::<usize, f64>::new();
            replicas.iter().for_each(|&replica| *counts.entry(replica).or_default() += 1.0);
            let by_chance: f64 =
                counts.values().map(|count| (count / replicas.len() as f64).powi(2)).sum();
            for pair in replicas.windows(2) {
                surplus += f64::from(pair[0] == pair[1]) - by_chance;
                variance += by_chance * (1.0 - by_chance);
            }
        }
        surplus < -2.0 * f64::sqrt(variance)
    }

    /// `calls` are one model's in the order in which they were sent. Each server comes with its replica's index.
    pub fn of<'a>(
        calls: &[&Call],
        replicas: usize,
        servers: impl Iterator<Item = (usize, &'a Server)> + Clone,
    ) -> Option<Routing> {
        let serving = |time: i64| {
            servers.clone().filter(|(_, server)| server.serves_at(time)).map(|(at, _)| at).collect()
        };
        let calls = &calls[..calls.len().min(MAX_CALLS)];
        let signs = |ties| Signs::of(calls, replicas, serving, ties);
        let as_sent = signs(Ties::AsSent)?;
        let ties = calls.windows(2).filter(|pair| is_tied(pair[0], pair[1])).count();
        if 10 * ties < calls.len() {
            return Some(as_sent.rule());
        }
        // Each rule is tried on the order that suits it best, and must then explain nearly every choice.
        let (by_turn, by_load) = (signs(Ties::ByTurn)?, signs(Ties::ByLoad)?);
        Some(match () {
            _ if by_turn.out_of_turn <= by_load.not_least.min(MAX_MISSES) => Routing::InTurn,
            _ if !as_sent.is_one_queue && by_load.skill > 1.0 - MAX_MISSES => Routing::LeastBusy,
            _ => as_sent.rule(),
        })
    }
}

fn is_tied(first: &Call, later: &Call) -> bool {
    later.sent_ns - first.sent_ns <= TIE_NS
}

/// The order in which calls that were sent together are taken to have met the balancer.
#[derive(Clone, Copy, PartialEq)]
enum Ties {
    AsSent,
    ByTurn,
    ByLoad,
}

/// What a model's calls show of its balancer.
struct Signs {
    /// It is 0 by chance, and 1 if a least busy replica is always taken.
    skill: f64,
    /// The shares of the choices that round robin, and that taking a least busy replica, would not make.
    out_of_turn: f64,
    not_least: f64,
    /// Whether it passes over a busy replica whose turn it is. None if that hardly came up.
    heeds_load: Option<bool>,
    is_even: bool,
    is_one_queue: bool,
}

impl Signs {
    fn rule(&self) -> Routing {
        match self.heeds_load {
            Some(false) if self.is_even => Routing::InTurn,
            None if self.is_even && !self.is_one_queue => Routing::InTurn,
            _ if self.is_one_queue => Routing::SharedQueue,
            _ if self.skill > 0.8 => Routing::LeastBusy,
            _ if self.skill > 0.3 => Routing::TwoChoices,
            _ => Routing::Random,
        }
    }

    fn of(
        calls: &[&Call],
        replicas: usize,
        serving: impl Fn(i64) -> Vec<usize>,
        ties: Ties,
    ) -> Option<Signs> {
        let mut calls = calls.to_vec();
        let (mut open, mut ending, mut last_turn) =
            (vec![0usize; replicas], BinaryHeap::new(), vec![None; replicas]);
        // Of each choice between unequal replicas: whether it took a least busy one, and the odds of that by chance.
        let (mut choices, mut against_turn, mut unevenness) = (Vec::new(), Vec::new(), Vec::new());
        // With one queue, no call waits beside an idle replica, and none begins before an older one.
        let (mut waited, mut out_of_order, mut latest_start) = (0, 0, (0, usize::MAX));
        let (mut out_of_turn, mut not_least) = (0, 0);
        for turn in 0..calls.len() {
            while let Some(&Reverse((end, replica))) = ending.peek()
                && end <= calls[turn].sent_ns
            {
                ending.pop();
                open[replica as usize] -= 1;
            }
            let tied = (turn..calls.len().min(turn + MAX_TIES))
                .take_while(|&at| ties != Ties::AsSent && is_tied(calls[turn], calls[at]));
            let suits = |&at: &usize| {
                let replica = calls[at].replica;
                (if ties == Ties::ByLoad { open[replica] } else { 0 }, last_turn[replica])
            };
            let next = tied.min_by_key(suits).unwrap_or(turn);
            calls[turn..=next].rotate_right(1);

            let call = calls[turn];
            let (own, now, all) = (call.replica, call.sent_ns, serving(call.sent_ns));
            if let (Some(&least), true) =
                (all.iter().map(|&replica| &open[replica]).min(), all.len() > 1)
            {
                let (count, is_least) = (all.len() as f64, f64::from(open[own] <= least));
                let by_chance =
                    all.iter().filter(|&&replica| open[replica] == least).count() as f64 / count;
                choices.extend((by_chance < 1.0).then_some((is_least, by_chance)));
                let next_in_turn = all.iter().min_by_key(|&&replica| last_turn[replica]);
                against_turn
                    .extend(next_in_turn.filter(|&&next| open[next] > least).map(|_| is_least));
                out_of_turn += usize::from(last_turn[own].is_some() && next_in_turn != Some(&own));
                not_least += usize::from(open[own] > least);
                // By chance, the turns between two of one replica vary by this much.
                unevenness.extend(last_turn[own].map(|last: usize| {
                    ((turn - last) as f64 - count).powi(2) / (count * (count - 1.0))
                }));
            }
            let (start, leeway) = (
                now + call.served.start_ns - call.served.arrival_ns,
                (call.served.work_ms() * 1e5) as i64,
            );
            let (has_waited, has_overtaken) =
                (start - now > leeway, own != latest_start.1 && start + leeway < latest_start.0);
            waited += usize::from(has_waited);
            out_of_order += usize::from(
                has_overtaken
                    || (has_waited && all.iter().any(|&other| open[other] == 0 && other != own)),
            );
            (last_turn[own], open[own]) = (Some(turn), open[own] + 1);
            ending.push(Reverse((now + call.served.end_ns - call.served.arrival_ns, own as u32)));
            latest_start = latest_start.max((start, own));
        }
        let by_chance = mean(choices.iter().map(|choice| choice.1)).unwrap_or(0.0);
        (unevenness.len() >= LEAST_CHOICES).then(|| Signs {
            skill: mean(choices.iter().map(|choice| choice.0))
                .filter(|_| choices.len() >= LEAST_CHOICES)
                .map_or(0.0, |least| (least - by_chance) / (1.0 - by_chance)),
            out_of_turn: fraction(out_of_turn, unevenness.len()),
            not_least: fraction(not_least, unevenness.len()),
            heeds_load: (against_turn.len() >= 4)
                .then(|| mean(against_turn.iter().copied()) > Some(0.5)),
            // A replica that was away for a moment makes one very long gap, which must not outweigh the rest.
            is_even: mean(unevenness.iter().map(|term| term.min(4.0))) < Some(0.3),
            is_one_queue: waited >= LEAST_CHOICES && (out_of_order as f64) < 0.07 * waited as f64,
        })
    }
}

impl FromStr for Routing {
    type Err = String;

    fn from_str(text: &str) -> Result<Routing, String> {
        let name = text.to_lowercase().replace('-', "_").replace("round_robin", "in_turn");
        Routing::ALL
            .into_iter()
            .find(|routing| routing.name() == name)
            .ok_or(format!("a routing is one of {}", Routing::ALL.map(Routing::name).join(", ")))
    }
}

#[cfg(test)]
mod tests {
    use crate::ServedCall;
    use rand::rngs::Xoshiro256PlusPlus as Random;
    use rand::seq::SliceRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// Fan-outs of five calls to three replicas, each of which works on one at a time.
    fn told(rule: Routing) -> Option<Routing> {
        let (mut random, mut calls, mut now) = (Random::seed_from_u64(1), Vec::<Call>::new(), 0);
        for _ in 0..300 {
            now += random.random_range(2..900) * MILLISECOND;
            for _ in 0..5 {
                let open = |replica| {
                    calls.iter().filter(move |it| it.replica == replica && it.served.end_ns > now)
                };
                let replica = match rule {
                    Routing::InTurn => calls.len() % 3,
                    Routing::LeastBusy => (0..3).min_by_key(|&at| open(at).count()).unwrap(),
                    _ => random.random_range(0..3),
                };
                let start_ns = open(replica).map(|it| it.served.end_ns).max().unwrap_or(now);
                let end_ns = start_ns + random.random_range(50..250) * MILLISECOND;
                let served = ServedCall { arrival_ns: now, start_ns, end_ns, ..Default::default() };
                calls.push(Call {
                    served: served.into(),
                    replica,
                    sent_ns: now,
                    slowed: [1.0; 2],
                    gave_up_ms: None,
                });
            }
        }
        calls.chunks_mut(5).for_each(|fan_out| fan_out.shuffle(&mut random));
        let servers = Vec::from_iter((0..3).map(Server::numbered));
        Routing::of(&Vec::from_iter(&calls), 3, servers.iter().enumerate())
    }

    #[test]
    fn the_rule_shows_even_where_calls_are_sent_at_one_instant() {
        for rule in [Routing::InTurn, Routing::LeastBusy, Routing::Random] {
            assert_eq!(told(rule), Some(rule));
        }
    }
}
