//! A request's bytes, within a budget of memory that all requests share.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use http_body_util::{BodyExt, Limited};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::failure::Failure;

/// Each request counts for this much at least, which bounds their number.
const LEAST_BYTES: usize = 16 << 10;
/// A client that is cut off while it sends sees a broken connection and not the refusal. So a
/// refused body is read on, and dropped, for this long.
const LINGER: Duration = Duration::from_secs(3);

pub struct Budget {
    /// The free memory, with one permit for each KiB.
    room: Arc<Semaphore>,
    limit: usize,
}

/// Bytes, and the part of the budget that they take.
pub struct Held {
    pub bytes: Vec<u8>,
    share: OwnedSemaphorePermit,
}

impl Budget {
    /// There is room for one request of the largest size, and for a quarter more.
    pub fn new(limit: usize) -> Budget {
        Budget { room: Semaphore::new(Budget::whole(limit) >> 10).into(), limit }
    }

    fn whole(limit: usize) -> usize {
        limit + (limit / 4).max(16 << 20)
    }

    fn take(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Failure> {
        self.room
            .clone()
            .try_acquire_many_owned(bytes.div_ceil(1024) as u32)
            .map_err(|_| Failure::Overloaded)
    }

    /// Room is taken as the bytes come, so a client cannot reserve it by announcing them.
    fn extend(&self, held: &mut Held, more: &[u8], limit: usize) -> Result<(), Failure> {
        let length = held.bytes.len() + more.len();
        if length > limit {
            return Err(Failure::TooLarge(self.limit));
        }
        held.share.merge(self.take(length.saturating_sub(held.share.num_permits() << 10))?);
        if length > held.bytes.capacity() && length > 4 << 20 {
            // Pages that are never written take no memory, and growing by steps would copy.
            held.bytes.reserve_exact(limit - held.bytes.len());
        }
        held.bytes.extend_from_slice(more);
        Ok(())
    }

    /// Reads a body. It may exceed the limit by `framing` bytes, which are the protocol's own.
    pub async fn read(
        &self,
        body: &mut Body,
        framing: usize,
        patience: Duration,
    ) -> Result<Held, Failure> {
        let (announced, limit) = (body.size_hint().lower() as usize, self.limit + framing);
        if announced > limit {
            return Err(Failure::TooLarge(self.limit));
        }
        let mut held = Held {
            share: self.take(LEAST_BYTES)?,
            bytes: Vec::with_capacity(announced.min(4 << 20)),
        };
        let read = async {
            while let Some(frame) = body.frame().await {
                let frame = frame.map_err(|error| {
                    Failure::Undecodable(format!("cannot read the body: {error}"))
                })?;
                frame
                    .data_ref()
                    .into_iter()
                    .try_for_each(|data| self.extend(&mut held, data, limit))?;
            }
            Ok(())
        };
        tokio::time::timeout(patience, read).await.unwrap_or(Err(Failure::TooSlow)).map(|()| held)
    }

    pub async fn discard(&self, body: &mut Body) {
        let mut rest = Limited::new(body, 4 * self.limit);
        let _ =
            tokio::time::timeout(LINGER, async { while let Some(Ok(_)) = rest.frame().await {} })
                .await;
    }

    /// Decompresses a body. It is None if the bytes are not compressed.
    pub fn decompress(&self, encoding: &str, packed: &[u8]) -> Result<Option<Held>, Failure> {
        /// The largest window of zstd, which it allocates: 8 MiB, as for HTTP.
        const WINDOW_LOG: u32 = 23;
        let bad =
            |error| Failure::Undecodable(format!("the body is not valid {encoding}: {error}"));
        let mut decoder: Box<dyn Read> = match encoding {
            "" | "identity" | "none" => return Ok(None),
            "gzip" | "x-gzip" => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
            "deflate" | "zlib" => Box::new(flate2::bufread::ZlibDecoder::new(packed)),
            "zstd" => Box::new(
                zstd::Decoder::with_buffer(packed)
                    .and_then(|mut decoder| decoder.window_log_max(WINDOW_LOG).map(|()| decoder))
                    .map_err(bad)?,
            ),
            other => {
                return Err(Failure::Unsupported(format!(
                    "the encoding is `{other}`; send gzip, zstd, deflate or none"
                )));
            }
        };
        let limit = self.limit.min(Budget::whole(self.limit) - packed.len() - 2 * LEAST_BYTES);
        let (mut held, mut piece) =
            (Held { share: self.take(0)?, bytes: Vec::new() }, vec![0; 64 << 10]);
        loop {
            match decoder.read(&mut piece).map_err(bad)? {
                0 => return Ok(Some(held)),
                length => self.extend(&mut held, &piece[..length], limit)?,
            }
        }
    }
}
