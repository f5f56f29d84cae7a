//! A calendar month's error budget, and what has spent it.

use std::collections::BTreeMap;

use gpublame_telemetry::stats::mean;
use gpublame_telemetry::text::percent;
use jiff::civil::Date;
use serde::Serialize;

use super::Day;

/// A month, up to one of its days.
#[derive(Debug, Serialize)]
pub struct Month {
    /// That day.
    pub through: Date,
    /// The breaches and failures that the objective allows, if each day has the mean traffic of the days so far.
    pub allowed: f64,
    /// Those that there have been.
    pub spent: f64,
    /// The same by cause, the largest first.
    pub spent_by: Vec<(String, f64)>,
}

impl Month {
    /// `days` are in order. None if the month has had no verification, or if no objective is known.
    pub fn through(date: Date, days: &[Day]) -> Option<Month> {
        let own = days.iter().filter(|day| (date.first_of_month()..=date).contains(&day.date));
        let own = Vec::from_iter(own.filter(|day| day.verifications > 0));
        let objective = own.iter().rev().find_map(|day| day.objective)?;
        let traffic = mean(own.iter().map(|day| day.traffic()))? * f64::from(date.days_in_month());
        let mut by_cause = BTreeMap::<String, f64>::new();
        for (cause, spent) in own.iter().flat_map(|day| day.spending()) {
            *by_cause.entry(cause.into()).or_default() += spent;
        }
        let mut spent_by = Vec::from_iter(by_cause);
        spent_by.sort_by(|a, b| b.1.total_cmp(&a.1));
        let spent = spent_by.iter().fold(0.0, |all, (_, spent)| all + spent);
        Some(Month { through: date, allowed: (1.0 - objective) * traffic, spent, spent_by })
    }

    /// The share of the error budget that some verifications are. None where the objective allows none.
    pub fn share_of(&self, spent: f64) -> Option<f64> {
        (self.allowed > 0.0).then(|| spent / self.allowed)
    }

    /// `March`.
    pub fn name(&self) -> String {
        self.through.strftime("%B").to_string()
    }

    /// `March has 72% of its error budget left.`
    pub fn sentence(&self) -> String {
        let name = self.name();
        match self.share_of(self.spent) {
            None => format!("{name} has no error budget, since the objective allows nothing."),
            Some(spent) if spent <= 1.0 => {
                format!("{name} has {} of its error budget left.", percent(1.0 - spent))
            }
            Some(spent) => format!("{name} has spent {} of its error budget.", percent(spent)),
        }
    }
}
