//! How a model's calls are shared out among its replicas, told from the order in which they were.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::str::FromStr;

use gpublame_telemetry::stats::mean;
use serde::{Deserialize, Serialize};

use super::observe::Call;

/// The most calls that are looked at, and the fewest choices that show a rule.
const MAX_CALLS: usize = 20_000;
const LEAST_CHOICES: usize = 20;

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
    pub(super) fn spreads_calls(models: impl Iterator<Item = Vec<usize>>) -> bool {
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

    /// `calls` are one model's in the order in which they were sent. `serving` gives the replicas of a moment.
    pub(super) fn of(
        calls: &[&Call],
        replicas: usize,
        serving: impl Fn(i64) -> Vec<usize>,
    ) -> Option<Routing> {
        let calls = &calls[..calls.len().min(MAX_CALLS)];
        let (mut open, mut ending, mut last_turn) =
            (vec![0usize; replicas], BinaryHeap::new(), vec![None; replicas]);
        // Of each choice between unequal replicas: whether it took a least busy one, and the odds of that by chance.
        let (mut choices, mut against_turn, mut unevenness) = (Vec::new(), Vec::new(), Vec::new());
        // With one queue, no call waits beside an idle replica, and none begins before an older one.
        let (mut waited, mut out_of_order, mut latest_start) = (0, 0, (0, usize::MAX));
        for (turn, call) in calls.iter().enumerate() {
            let (own, now, all) = (call.replica, call.sent_ns, serving(call.sent_ns));
            while let Some(&Reverse((end, replica))) = ending.peek()
                && end <= now
            {
                ending.pop();
                open[replica as usize] -= 1;
            }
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
        if unevenness.len() < LEAST_CHOICES {
            return None;
        }
        let by_chance = mean(choices.iter().map(|choice| choice.1)).unwrap_or(0.0);
        // 0 by chance, and 1 if a least busy one is always taken.
        let skill = mean(choices.iter().map(|choice| choice.0))
            .filter(|_| choices.len() >= LEAST_CHOICES)
            .map_or(0.0, |least| (least - by_chance) / (1.0 - by_chance));
        let heeds_load = against_turn.len() >= 4 && mean(against_turn.iter().copied()) > Some(0.5);
        let keeps_turns = against_turn.len() >= 4 && !heeds_load;
        let is_one_queue = waited >= LEAST_CHOICES && (out_of_order as f64) < 0.07 * waited as f64;
        // A replica that was away for a moment makes one very long gap, which must not outweigh the rest.
        let is_even = mean(unevenness.into_iter().map(|term| term.min(4.0))) < Some(0.3);
        Some(match () {
            _ if is_even && (keeps_turns || !(heeds_load || is_one_queue)) => Routing::InTurn,
            _ if is_one_queue => Routing::SharedQueue,
            _ if skill > 0.8 => Routing::LeastBusy,
            _ if skill > 0.3 => Routing::TwoChoices,
            _ => Routing::Random,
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
