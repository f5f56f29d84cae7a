//! Files of any supported format, told apart by content.
//!
//! A record that cannot be read costs only itself: the rest of the file is stored, and the
//! [`Outcome`] says what was and was not.

mod app_log;
mod binary;
mod other_tools;
mod text;
mod unwrap;

use std::io::{self, Read};

use gpublame_telemetry::Batch;

use crate::{Options, Rows, Tally, Unreadable};

/// The most bytes, after decompression, in a line, a record, or a JSON document of several lines.
pub(crate) const MAX_RECORD: usize = 1 << 30;
/// The most problems of one file that are reported one by one.
pub(crate) const MAX_PROBLEMS: usize = 10;
/// Rows are handed over in batches of about this many.
const BATCH_ROWS: usize = 200_000;

/// The result of reading one file.
#[derive(Debug, Default)]
pub struct Outcome {
    /// What was stored and left out.
    pub tally: Tally,
    /// The first records that could not be read.
    pub problems: Vec<Unreadable>,
    /// The number of records that could not be read.
    pub bad_records: usize,
    /// Why reading stopped before the end.
    pub stopped: Option<Unreadable>,
    /// The place of a last record that was cut short, as in a file that is still being written.
    pub torn: Option<String>,
}

/// Takes each batch of rows, and may fail.
pub type Sink<'a, E> = &'a mut dyn FnMut(Batch) -> Result<(), E>;

enum Stop<E> {
    Input(Unreadable),
    Sink(E),
}

impl<E> From<Unreadable> for Stop<E> {
    fn from(error: Unreadable) -> Self {
        Stop::Input(error)
    }
}

impl<E> From<io::Error> for Stop<E> {
    fn from(error: io::Error) -> Self {
        Stop::Input(match error.kind() {
            io::ErrorKind::UnexpectedEof => "the compressed data ends early".into(),
            _ => error.to_string().into(),
        })
    }
}

struct Import<'a, E> {
    rows: Rows<'a>,
    sink: Sink<'a, E>,
    outcome: Outcome,
}

impl<E> Import<'_, E> {
    /// Notes how a record went, and hands over a full batch.
    fn record(&mut self, read: Result<(), Unreadable>) -> Result<(), Stop<E>> {
        if let Err(problem) = read {
            self.outcome.bad_records += 1;
            if self.outcome.problems.len() < MAX_PROBLEMS {
                self.outcome.problems.push(problem);
            }
        }
        if self.rows.waiting() >= BATCH_ROWS {
            (self.sink)(self.rows.take()).map_err(Stop::Sink)?;
        }
        Ok(())
    }
}

/// Reads a file into `sink`. Only the sink's errors are returned; the file's are in the outcome.
pub fn read<'a, E>(
    input: impl Read + 'a,
    options: &'a Options,
    sink: Sink<'a, E>,
) -> Result<Outcome, E> {
    let mut import = Import { rows: Rows::new(options), sink, outcome: Outcome::default() };
    let read = unwrap::open(Box::new(input)).map_err(Stop::from).and_then(|input| {
        match binary::layout(&input.start) {
            Some(layout) => binary::read(input, layout, &mut import),
            None => text::read(input.into_text()?, &mut import),
        }
    });
    match read {
        Err(Stop::Sink(error)) => return Err(error),
        Err(Stop::Input(cause)) => import.outcome.stopped = Some(cause),
        Ok(()) => {}
    }
    (import.sink)(import.rows.take())?;
    Ok(Outcome { tally: import.rows.tally, ..import.outcome })
}

/// A small text file, such as a config, in whichever encoding its editor chose.
pub fn read_text(path: &std::path::Path) -> io::Result<String> {
    let text = unwrap::open(Box::new(std::fs::File::open(path)?))?.into_text()?;
    io::read_to_string(text.into_reader().take(MAX_RECORD as u64))
}

/// Reads the rest of a stream, unless it is longer than [`MAX_RECORD`].
fn read_whole<E>(input: impl Read, into: &mut Vec<u8>) -> Result<(), Stop<E>> {
    input.take(MAX_RECORD as u64 + 1).read_to_end(into)?;
    if into.len() > MAX_RECORD { Err(too_large().into()) } else { Ok(()) }
}

fn too_large() -> Unreadable {
    format!("a record is larger than {} MiB; export it in smaller parts", MAX_RECORD >> 20).into()
}
