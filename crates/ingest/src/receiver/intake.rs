//! What both protocols share: from a body to acknowledged rows.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use gpublame_store::{Refusal, Writer};
use gpublame_telemetry::Batch;
use gpublame_telemetry::recurrence::NameScreen;
use gpublame_telemetry::text::counted;
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceResponse,
};
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;

use super::body::Budget;
use super::failure::Failure;
use super::sieve::Sieve;
use super::{Limits, Observer};
use crate::{Options, Rows, Signal, Tally, read_request};

/// The memory for decoded rows, in KiB, and the least and the most that one request gets of it.
/// A request with more rows than its part holds is stored in several steps. The least is what a
/// request's thread and compressor take, however small it is.
const DECODING_KIB: usize = 24 << 10;
const PART_KIB: (usize, usize) = (2 << 10, 6 << 10);
/// A request that waits longer than this for its part is told to come again, before its client gives up.
const QUEUE_TIME: Duration = Duration::from_secs(2);

/// How a request's body is written.
pub(super) struct Wrapping {
    pub is_json: bool,
    /// The body follows gRPC's five-byte prefix, which says whether it is compressed.
    pub is_grpc: bool,
    pub encoding: String,
}

/// The way into the store.
pub struct Intake {
    writer: Arc<Writer>,
    options: Options,
    names: NameScreen,
    pub(super) limits: Limits,
    token: Option<String>,
    pub(super) observer: Arc<dyn Observer>,
    bodies: Budget,
    decoding: Arc<Semaphore>,
}

impl Intake {
    /// With a token, only requests that bear it are served.
    pub fn new(
        writer: Arc<Writer>,
        options: Options,
        names: NameScreen,
        limits: Limits,
        token: Option<String>,
        observer: Arc<dyn Observer>,
    ) -> Intake {
        Intake {
            writer,
            options,
            names,
            limits,
            token,
            observer,
            bodies: Budget::new(limits.request_bytes),
            decoding: Semaphore::new(DECODING_KIB).into(),
        }
    }

    /// Stores rows that came by another way than OTLP. `tally` is what was left out of them.
    pub fn store(&self, rows: Batch, tally: &Tally) -> Result<(), Refusal> {
        let mut sieve = Sieve::new(&self.limits);
        self.append(sieve.sift(rows))?;
        [tally, &sieve.tally].into_iter().for_each(|tally| self.count(tally));
        Ok(())
    }

    /// Why writes are refused now, if they are. It names no path, since anybody may ask.
    pub(super) fn why_not_ready(&self) -> Option<&'static str> {
        let is_busy = self.writer.is_busy().then_some("the log is full");
        is_busy.or(self.writer.is_failing().then_some("the log cannot be written"))
    }

    fn append(&self, mut rows: Batch) -> Result<(), Refusal> {
        self.names.apply(&mut rows.spans);
        self.writer.append(&rows).map(|()| self.observer.stored(&rows))
    }

    fn count(&self, tally: &Tally) {
        for (what, reasons) in
            [("spans", &tally.rejected_spans), ("points", &tally.rejected_points)]
        {
            reasons.iter().for_each(|(reason, &count)| self.observer.dropped(what, reason, count));
        }
        if tally.other_points > 0 {
            self.observer.dropped("points", "no field of a GPU", tally.other_points);
        }
    }

    pub(super) fn authenticate(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let given = headers
            .get(AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let is_known = |token: &String| {
            given.is_some_and(|(_, given)| given.trim().as_bytes().ct_eq(token.as_bytes()).into())
        };
        if self.token.as_ref().is_none_or(is_known) {
            Ok(())
        } else {
            Err(Failure::Unauthenticated)
        }
    }

    /// Stores a request. The answer for metrics has the same fields as that for traces.
    pub(super) async fn receive(
        self: Arc<Self>,
        signal: Signal,
        headers: &HeaderMap,
        wrapping: Result<Wrapping, Failure>,
        mut body: Body,
    ) -> Result<ExportTraceServiceResponse, Failure> {
        let outcome = async {
            let wrapping = self.authenticate(headers).and(wrapping)?;
            if self.writer.is_busy() {
                return Err(Failure::Overloaded);
            }
            let held = self
                .bodies
                .read(&mut body, if wrapping.is_grpc { 5 } else { 0 }, self.limits.client_time)
                .await?;
            let part_kib = (held.bytes.len() * if wrapping.encoding.is_empty() { 4 } else { 24 }
                / 1024)
                .clamp(PART_KIB.0, PART_KIB.1);
            let part = tokio::time::timeout(
                QUEUE_TIME,
                self.decoding.clone().acquire_many_owned(part_kib as u32),
            )
            .await
            .map_err(|_| Failure::Overloaded)?;
            let intake = self.clone();
            let work = tokio::task::spawn_blocking(move || {
                // Both memory budgets are released only when the work ends, even if its client has gone.
                let (held, _part) = (held, part);
                intake.decode(signal, &wrapping, &held.bytes, part_kib << 10)
            });
            work.await.unwrap_or_else(|stopped| Err(Failure::Storage(stopped.to_string())))
        }
        .await;
        let name = if signal == Signal::Traces { "traces" } else { "metrics" };
        self.observer
            .answered(name, outcome.as_ref().map_or_else(|failure| failure.kind().0, |_| "stored"));
        if outcome.as_ref().is_err_and(|failure| !matches!(failure, Failure::TooSlow)) {
            self.bodies.discard(&mut body).await;
        }
        let tally = outcome?;
        self.count(&tally);
        let (reasons, noun) = if signal == Signal::Traces {
            (&tally.rejected_spans, "span")
        } else {
            (&tally.rejected_points, "point")
        };
        let parts: Vec<_> = reasons
            .iter()
            .map(|(reason, &n)| format!("{} with {reason}", counted(n, noun)))
            .collect();
        let partial = ExportTracePartialSuccess {
            rejected_spans: reasons.values().sum::<usize>() as i64,
            error_message: parts.join("; "),
        };
        Ok(ExportTraceServiceResponse { partial_success: (!parts.is_empty()).then_some(partial) })
    }

    fn decode(
        &self,
        signal: Signal,
        wrapping: &Wrapping,
        body: &[u8],
        room: usize,
    ) -> Result<Tally, Failure> {
        let (is_packed, body) =
            if wrapping.is_grpc { super::grpc::unframe(body)? } else { (true, body) };
        let plain =
            self.bodies.decompress(if is_packed { &wrapping.encoding } else { "" }, body)?;
        let body = plain.as_ref().map_or(body, |plain| &plain.bytes);
        let (mut rows, mut sieve) = (Rows::new(&self.options), Sieve::new(&self.limits));
        let mut store =
            |rows: &mut Rows| self.append(sieve.sift(rows.take())).map_err(Failure::from);
        let between =
            &mut |rows: &mut Rows| if rows.waiting_bytes() > room { store(rows) } else { Ok(()) };
        read_request(signal, wrapping.is_json, body, &mut rows, between)?;
        store(&mut rows)?;
        sieve.tally.add(rows.tally());
        Ok(sieve.tally)
    }
}
