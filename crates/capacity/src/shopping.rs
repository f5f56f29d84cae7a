//! The orders as a buyer reads them. The terminal and the pages show the same tables.

use std::collections::BTreeMap;

use gpublame_telemetry::text::{count, counted, list};
use gpublame_trace::prices::money;
use jiff::tz::TimeZone;

use crate::{Order, Plan, Purchase, PurchaseLine, Remedy, times};

/// Rows of text. The header comes first.
type Table = Vec<Vec<String>>;

const NOTHING: &str = "–";

impl Purchase {
    /// "buy 3 A10, move 1 T4 from read to detect".
    pub fn action(&self) -> String {
        let mut by_card = BTreeMap::<Option<&str>, Vec<&PurchaseLine>>::new();
        self.lines
            .iter()
            .for_each(|line| by_card.entry(line.card.as_deref()).or_default().push(line));
        let mut steps = Vec::new();
        for (card, lines) in by_card {
            let side = |gpus: fn(&PurchaseLine) -> usize| {
                let own = lines.iter().filter(|line| gpus(line) > 0);
                let models = Vec::from_iter(own.clone().map(|line| line.models.join(" + ")));
                (own.map(|line| gpus(line)).sum::<usize>(), list(&models))
            };
            let (lack, to) = side(|line| line.gpus.saturating_sub(line.gpus_today));
            let (over, from) = side(|line| line.gpus_today.saturating_sub(line.gpus));
            let cards =
                |gpus: usize| card.map_or(counted(gpus, "GPU"), |name| format!("{gpus} {name}"));
            let moved = lack.min(over);
            steps.extend((lack > moved).then(|| format!("buy {}", cards(lack - moved))));
            steps.extend((moved > 0).then(|| format!("move {} from {from} to {to}", cards(moved))));
            steps.extend((over > moved).then(|| format!("give back {}", cards(over - moved))));
        }
        if steps.is_empty() { "no change".into() } else { steps.join(", ") }
    }

    /// What it adds to a month's cost, such as `+2,409 EUR`, where there are prices.
    pub fn extra_in_words(&self) -> Option<String> {
        let extra = self.extra_a_month?;
        if extra == 0.0 {
            return Some("the same".into());
        }
        let sign = if extra > 0.0 { "+" } else { "" };
        Some(format!("{sign}{}", money(extra, self.cost.as_ref()?.currency.as_deref())))
    }
}

impl PurchaseLine {
    /// "detect + read on NVIDIA L4".
    pub fn name(&self) -> String {
        let models = self.models.join(" + ");
        self.card.as_ref().map_or(models.clone(), |card| format!("{models} on {card}"))
    }
}

impl Order {
    /// Why no number of GPUs holds the target, if none does.
    pub fn obstacle(&self) -> Option<String> {
        let name = self.limited_by.as_ref().map(|name| format!("{name} gives out"));
        self.fewest.is_none().then(|| name.unwrap_or("not a capacity problem".into()))
    }

    /// `14 (13 to 15)`, or the number alone if the range is no wider.
    pub fn gpus_in_words(&self) -> Option<String> {
        let gpus = count(self.fewest.as_ref()?.gpus);
        Some(match self.gpus_range? {
            [fewest, most] if fewest < most => {
                format!("{gpus} ({} to {})", count(fewest), count(most))
            }
            _ => gpus,
        })
    }
}

impl Remedy {
    /// What it is, and what it saves.
    pub fn sentence(&self, currency: Option<&str>) -> String {
        let amount =
            self.saves_a_month.map(|amount| format!(", or {} a month", money(amount, currency)));
        match self.saves {
            0 => format!("{}: that saves no GPU up to {} the peak.", self.what, times(self.load)),
            saves => format!(
                "{}: at {} the peak that saves {}{}.",
                self.what,
                times(self.load),
                counted(saves, "GPU"),
                amount.unwrap_or_default()
            ),
        }
    }
}

impl Plan {
    /// Every order, with its name.
    fn named_orders(&self, zone: &TimeZone) -> Vec<(String, &Order)> {
        let loads = self.orders.iter().map(|order| (format!("{} peak", times(order.load)), order));
        let surge = self
            .surge
            .iter()
            .map(|own| (format!("A surge as at {}", own.since.format(zone, "%H:%M")), &own.order));
        let ahead = self
            .forecast
            .iter()
            .filter_map(|own| Some((format!("On {}", own.date?), own.order.as_ref()?)));
        loads.chain(surge).chain(ahead).collect()
    }

    /// What to do for each load, beside the fleet of today. A column with nothing in it is left out.
    pub fn shopping_table(&self, zone: &TimeZone) -> Table {
        let cards = self.fleet.cards.iter().map(|(card, gpus)| format!("{gpus} {card}"));
        let cards = Some(list(&Vec::from_iter(cards))).filter(|cards| !cards.is_empty());
        let today = [
            Some("Today".into()),
            Some(count(self.fleet.gpus)),
            cards.map(|cards| format!("there are {cards}")),
            None,
            None,
            None,
        ];
        let row = |(name, order): (String, &Order)| {
            let [fewest, with_spare] = [&order.fewest, &order.with_spare].map(Option::as_ref);
            [
                Some(name),
                order.gpus_in_words(),
                fewest.map(Purchase::action).or(order.obstacle()),
                fewest.and_then(Purchase::extra_in_words),
                with_spare.map(Purchase::action),
                with_spare.and_then(Purchase::extra_in_words),
            ]
        };
        let rows =
            Vec::from_iter([today].into_iter().chain(self.named_orders(zone).into_iter().map(row)));
        let header =
            ["Load", "GPUs (range)", "To do", "A month", "With a spare for each model", "A month"];
        let columns = Vec::from_iter(
            (0..header.len()).filter(|&at| rows.iter().any(|row| row[at].is_some())),
        );
        let cells = rows.iter().map(|row| {
            columns.iter().map(|&at| row[at].clone().unwrap_or(NOTHING.into())).collect()
        });
        [columns.iter().map(|&at| header[at].into()).collect()].into_iter().chain(cells).collect()
    }

    /// A column for each load, and a row for each kind of pod and card.
    pub fn orders_table(&self, zone: &TimeZone) -> Table {
        let orders = self.named_orders(zone);
        let lines =
            orders.iter().flat_map(|(_, order)| &order.fewest).flat_map(|purchase| &purchase.lines);
        let today = BTreeMap::from_iter(lines.map(|line| (line.name(), line.gpus_today)));
        let row = |(name, gpus): (&String, &usize)| {
            let cell = |(_, order): &(String, &Order)| {
                let gpus = |purchase: &Purchase| {
                    purchase
                        .lines
                        .iter()
                        .find(|line| line.name() == *name)
                        .map_or(0, |line| line.gpus)
                };
                order.fewest.as_ref().map_or(NOTHING.into(), |purchase| count(gpus(purchase)))
            };
            [name.clone(), count(*gpus)].into_iter().chain(orders.iter().map(cell)).collect()
        };
        let header = ["GPUs".into(), "Today".into()]
            .into_iter()
            .chain(orders.iter().map(|(name, _)| name.clone()));
        [header.collect()].into_iter().chain(today.iter().map(row)).collect()
    }

    /// Each remedy as a sentence.
    pub fn remedies_in_words(&self) -> Vec<String> {
        let currency = self.cost.as_ref().and_then(|cost| cost.currency.as_deref());
        self.remedies.iter().map(|remedy| remedy.sentence(currency)).collect()
    }
}
