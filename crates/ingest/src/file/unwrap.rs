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
        let mark = utf16_without_mark(&self.start).unwrap_or_default();
        let marked = Cursor::new(mark).chain(self.into_reader());
        Peeked::new(Box::new(
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(marked),
        ))
    }
}

/// The byte-order mark for UTF-16 text that lacks one. In these ASCII formats, every other byte is then zero.
pub fn utf16_without_mark(start: &[u8]) -> Option<&'static [u8]> {
    let pairs = || start.chunks_exact(2).take(8);
    match () {
        _ if start.len() < 16 => None,
        _ if pairs().all(|pair| pair[0] != 0 && pair[1] == 0) => Some(&[0xff, 0xfe]),
        _ if pairs().all(|pair| pair[0] == 0 && pair[1] != 0) => Some(&[0xfe, 0xff]),
        _ => None,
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
