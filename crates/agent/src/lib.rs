//! Reads the GPUs of one host through NVML, and sends them as OTLP metrics.

mod export;
mod nvml;
mod outbox;

pub use export::Exporter;
pub use nvml::{Driver, Sampler};
pub use outbox::Destination;

/// Why the agent cannot start. Each message is one line.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("there is no NVIDIA driver here: cannot load {0}")]
    NoDriver(String),
    #[error("the NVIDIA driver does not answer: {0}")]
    Driver(#[from] nvml_wrapper::error::NvmlError),
    #[error("{0}")]
    Export(String),
}
