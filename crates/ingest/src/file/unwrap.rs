//! Takes compression and text encodings off a file, and shows how what is left starts.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

pub const ZSTD: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
const GZIP: [u8; 2] = [0x1f, 0x8b];
/// How many bytes of a file are examined to detect its format.
const START: u64 = 64 * 1024;
/// A download that was compressed twice is common; more layers are not.
const MAX_LAYERS: usize = 3;

/// A stream whose first bytes have been read.
pub struct Peeked<'a> {
    pub start: Vec<u8>,
    rest: Box<dyn Read + 'a>,
}

/// Gives an error that was met while peeking, once the bytes before it have been read.
struct Failed(Option<io::Error>);

impl Read for Failed {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.take().map_or(Ok(0), Err)
    }
}

impl<'a> Peeked<'a> {
    fn new(mut rest: Box<dyn Read + 'a>) -> io::Result<Self> {
        let mut start = Vec::new();
        match rest.by_ref().take(START).read_to_end(&mut start) {
            Err(error) if start.is_empty() => Err(error),
            Err(error) => Ok(Peeked { start, rest: Box::new(Failed(Some(error))) }),
            Ok(_) => Ok(Peeked { start, rest }),
        }
    }

    /// The whole stream, from its first byte.
    pub fn into_reader(self) -> impl BufRead + 'a {
        BufReader::with_capacity(START as usize, Cursor::new(self.start).chain(self.rest))
    }

    /// The stream as UTF-8 with no byte-order mark.
    pub fn into_text(self) -> io::Result<Peeked<'a>> {
        Peeked::new(Box::new(
            DecodeReaderBytesBuilder::new()
                .utf8_passthru(true)
                .strip_bom(true)
                .build(self.into_reader()),
        ))
    }
}

pub fn open<'a>(input: Box<dyn Read + 'a>) -> io::Result<Peeked<'a>> {
    let mut input = Peeked::new(input)?;
    for _ in 0..MAX_LAYERS {
        input = Peeked::new(if input.start.starts_with(&GZIP) {
            Box::new(flate2::bufread::MultiGzDecoder::new(input.into_reader()))
        } else if input.start.starts_with(&ZSTD) {
            Box::new(zstd::Decoder::with_buffer(input.into_reader())?)
        } else {
            break;
        })?;
    }
    Ok(input)
}
