//! What cards cost.

use std::collections::BTreeMap;

use gpublame_telemetry::text::count;
use serde::Deserialize;

/// The config's `[prices]`.
#[derive(Debug, Default, Clone, Deserialize)]
pub struct Prices {
    /// What stands after each amount, such as `EUR`.
    pub currency: Option<String>,
    /// Each kind of card's price for an hour.
    #[serde(flatten)]
    pub cards: BTreeMap<String, f64>,
}

/// Whether a name that the user gave means a card. `A10` is `NVIDIA A10`, and not `NVIDIA A100` or `NVIDIA A10G`.
pub fn is_card(asked: &str, card: &str) -> bool {
    let spaced = |text: &str| {
        let text = text.to_lowercase();
        let words = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
        format!(" {} ", Vec::from_iter(words).join(" "))
    };
    spaced(card).contains(&spaced(asked))
}

/// An amount with its currency, in as many decimals as its size calls for: `2,409 EUR`, `9.40`, `0.031`.
pub fn money(amount: f64, currency: Option<&str>) -> String {
    let figure = match amount.abs() {
        size @ 100.0.. => count(size.round() as u64),
        size @ (0.0 | 1.0..) => format!("{size:.2}"),
        size => format!("{size:.3}"),
    };
    let sign = if amount < 0.0 { "-" } else { "" };
    format!("{sign}{figure}{}", currency.map(|name| format!(" {name}")).unwrap_or_default())
}

impl Prices {
    /// A card's price for an hour.
    pub fn of(&self, card: &str) -> Option<f64> {
        let matching = self.cards.iter().filter(|(name, _)| is_card(name, card));
        matching.max_by_key(|(name, _)| name.len()).map(|(_, price)| *price)
    }
}
