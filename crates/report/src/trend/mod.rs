//! The record of all days, from a short summary of each. Summaries outlive the store's retention.

mod day;
mod forecast;
mod message;
mod month;
mod neighbours;
mod news;
mod outlook;
mod page;

pub use day::{Day, FORMAT};
pub use message::{Message, MessageLine};
pub use month::Month;
pub use neighbours::link_days;
pub use outlook::Outlook;
pub use page::{FILES, write};

/// The folder of a named objective's days, within that of all traffic.
pub fn folder_of(slo: &str) -> String {
    format!("slos/{slo}")
}
