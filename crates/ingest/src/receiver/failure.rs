//! Why a request was not stored, in the terms of both protocols.

use std::time::Duration;

use axum::http::StatusCode;
use gpublame_store::Refusal;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::Unreadable;

/// When a client that was refused should try again.
pub const RETRY_AFTER: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Undecodable(String),
    #[error("the request is larger than {0} bytes; send smaller batches")]
    TooLarge(usize),
    #[error("{0}")]
    Unsupported(String),
    #[error("send the receiver's token as `Authorization: Bearer TOKEN`")]
    Unauthenticated,
    #[error("the body arrived too slowly")]
    TooSlow,
    #[error("the receiver is overloaded")]
    Overloaded,
    #[error("{0}")]
    Storage(String),
}

impl From<Unreadable> for Failure {
    fn from(error: Unreadable) -> Self {
        Failure::Undecodable(error.cause)
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Busy => Failure::Overloaded,
            Refusal::Storage(cause) => Failure::Storage(cause),
        }
    }
}

impl Failure {
    /// The failure's label on `/metrics`, and its status codes. Clients retry only the last three.
    pub fn kind(&self) -> (&'static str, StatusCode, Code) {
        match self {
            Failure::Undecodable(_) => {
                ("undecodable", StatusCode::BAD_REQUEST, Code::InvalidArgument)
            }
            Failure::TooLarge(_) => {
                ("too_large", StatusCode::PAYLOAD_TOO_LARGE, Code::ResourceExhausted)
            }
            Failure::Unsupported(_) => {
                ("unsupported", StatusCode::UNSUPPORTED_MEDIA_TYPE, Code::Unimplemented)
            }
            Failure::Unauthenticated => {
                ("unauthenticated", StatusCode::UNAUTHORIZED, Code::Unauthenticated)
            }
            Failure::TooSlow => ("too_slow", StatusCode::SERVICE_UNAVAILABLE, Code::Unavailable),
            Failure::Overloaded => {
                ("overloaded", StatusCode::SERVICE_UNAVAILABLE, Code::Unavailable)
            }
            Failure::Storage(_) => {
                ("storage_failed", StatusCode::SERVICE_UNAVAILABLE, Code::Unavailable)
            }
        }
    }

    pub fn status(&self) -> Status {
        match self.kind().2 {
            Code::Unavailable => Status::with_error_details(
                Code::Unavailable,
                self.to_string(),
                ErrorDetails::with_retry_info(Some(RETRY_AFTER)),
            ),
            code => Status::new(code, self.to_string()),
        }
    }
}
