//! NVML to OTLP.
