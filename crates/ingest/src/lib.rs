//! Turns each wire and file format into rows.
//!
//! Every reader feeds a [`Rows`], which applies the allow-list and counts what it could not use. Nothing
//! is left out in silence, and a value that is missing never becomes 0.

mod document;
pub mod file;
mod gpu;
mod json;
mod otlp;
pub mod receiver;
pub mod remote;
mod rows;
pub mod scrape;
mod traces;

pub use otlp::{Signal, read_request};
pub use rows::{Options, Rows, Tally};

/// Why some input could not be read, and where in it.
#[derive(Debug, thiserror::Error, PartialEq)]
#[error("{cause}")]
pub struct Unreadable {
    /// The line, counted from 1 within the text that the reader was given.
    pub line: Option<usize>,
    /// The cause, with the remedy where there is one.
    pub cause: String,
}

impl<T: Into<String>> From<T> for Unreadable {
    fn from(cause: T) -> Self {
        Unreadable { line: None, cause: cause.into() }
    }
}
