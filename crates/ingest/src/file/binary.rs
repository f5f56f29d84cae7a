//! The binary layouts of the Collector's file exporter.

use std::io::Read;

use super::unwrap::{Peeked, ZSTD};
use super::{Import, MAX_RECORD, Stop, read_whole, too_large};
use crate::otlp::protobuf;
use crate::{Unreadable, document};

/// The first byte of every OTLP request: field 1, with a length.
const FIRST_FIELD: u8 = 0x0a;

pub enum Layout {
    /// Records of a 4-byte big-endian length and a message, which may be a zstd frame.
    Framed,
    /// One protobuf message.
    Bare,
    /// Something that gpublame does not read.
    Other(&'static str),
}

/// The binary layout that a file's first bytes show, or None if it is text.
pub fn layout(start: &[u8]) -> Option<Layout> {
    if start.starts_with(&[0xff, 0xfe]) || start.starts_with(&[0xfe, 0xff]) {
        return None;
    }
    let first = start.get(4..).unwrap_or_default();
    let holds_message =
        first.starts_with(&ZSTD) || matches!(first.first(), Some(&(FIRST_FIELD | b'{')));
    let is_control = |byte: &u8| *byte < b' ' && !byte.is_ascii_whitespace();
    Some(match start {
        [0..=8, ..] if holds_message => Layout::Framed,
        [b'P', b'K', 3, 4, ..] => {
            Layout::Other("it is a zip archive or a spreadsheet; unpack it, or save it as CSV")
        }
        [b'P', b'A', b'R', b'1', ..] => {
            Layout::Other("it is a Parquet file; a store is read with --store")
        }
        _ if start.get(257..262) == Some(b"ustar") => {
            Layout::Other("it is a tar archive; unpack it first")
        }
        [FIRST_FIELD, ..] if start.iter().take(4096).any(is_control) => Layout::Bare,
        _ if start.iter().take(64).any(is_control) => Layout::Other(super::text::UNKNOWN),
        _ => return None,
    })
}

pub fn read<E>(input: Peeked, layout: Layout, import: &mut Import<E>) -> Result<(), Stop<E>> {
    let mut input = input.into_reader();
    match layout {
        Layout::Other(cause) => Err(Unreadable::from(cause).into()),
        Layout::Bare => {
            let mut message = Vec::new();
            read_whole(input, &mut message)?;
            Ok(protobuf::untagged(&message, &mut import.rows)?)
        }
        Layout::Framed => {
            for number in 1.. {
                match next_record(&mut input)? {
                    Record::Whole(record) => {
                        let read = read_record(record, import);
                        import.record(
                            read.map_err(|cause| format!("record {number}: {cause}").into()),
                        )?;
                    }
                    Record::Torn if number == 1 => {
                        return Err(Unreadable::from("its only record is cut short").into());
                    }
                    Record::Torn => import.outcome.torn = Some(format!("record {number}")),
                    Record::None => break,
                }
            }
            Ok(())
        }
    }
}

enum Record {
    Whole(Vec<u8>),
    Torn,
    None,
}

fn next_record<E>(input: &mut impl Read) -> Result<Record, Stop<E>> {
    let mut bytes = Vec::new();
    input.take(4).read_to_end(&mut bytes)?;
    let Ok(length) = <[u8; 4]>::try_from(bytes.as_slice()).map(u32::from_be_bytes) else {
        return Ok(if bytes.is_empty() { Record::None } else { Record::Torn });
    };
    if length as usize > MAX_RECORD {
        return Err(too_large().into());
    }
    bytes.clear();
    input.take(length.into()).read_to_end(&mut bytes)?;
    Ok(if bytes.len() == length as usize { Record::Whole(bytes) } else { Record::Torn })
}

fn read_record<E>(mut record: Vec<u8>, import: &mut Import<E>) -> Result<(), Unreadable> {
    if record.starts_with(&ZSTD) {
        let mut plain = Vec::new();
        let decoder = zstd::Decoder::new(record.as_slice()).map_err(Stop::<()>::from);
        if let Err(Stop::Input(cause)) = decoder.and_then(|decoder| read_whole(decoder, &mut plain))
        {
            return Err(cause);
        }
        record = plain;
    }
    match record.first() {
        Some(b'{') => document::read(&record, &mut import.rows),
        _ => protobuf::untagged(&record, &mut import.rows),
    }
}
