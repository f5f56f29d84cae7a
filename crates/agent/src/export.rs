//! Samples to OTLP requests, with the OpenTelemetry SDK.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use gpublame_telemetry::{Field, GpuSample, Process, Values};
use opentelemetry::KeyValue;
use opentelemetry::metrics::{Gauge, MeterProvider};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{MetricExporter, Protocol, WithExportConfig, WithHttpConfig};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::{PeriodicReader, SdkMeterProvider, Temporality};
use prost::Message;

use crate::Error;
use crate::outbox::{Destination, Outbox};

/// Where the SDK's requests go instead of the network.
#[derive(Debug)]
struct Relay {
    outbox: Arc<Outbox>,
    time_ns: Arc<AtomicI64>,
}

#[async_trait::async_trait]
impl HttpClient for Relay {
    /// The SDK stamps each gauge as it collects it. They get the moment of their sample, so that
    /// one GPU's readings are one row.
    async fn send_bytes(
        &self,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Bytes>, HttpError> {
        let mut message = ExportMetricsServiceRequest::decode(request.into_body())?;
        let metrics = message
            .resource_metrics
            .iter_mut()
            .flat_map(|group| &mut group.scope_metrics)
            .flat_map(|scope| &mut scope.metrics);
        for metric in metrics {
            let Some(Data::Gauge(gauge)) = &mut metric.data else { continue };
            for point in &mut gauge.data_points {
                (point.start_time_unix_nano, point.time_unix_nano) =
                    (0, self.time_ns.load(Ordering::SeqCst) as u64);
            }
        }
        self.outbox.push(&message.encode_to_vec());
        Ok(http::Response::new(Bytes::new()))
    }
}

/// Sends samples, and never makes its caller wait for the network.
pub struct Exporter {
    provider: SdkMeterProvider,
    gauges: [Gauge<f64>; Field::ALL.len()],
    process_memory: Gauge<f64>,
    outbox: Arc<Outbox>,
    time_ns: Arc<AtomicI64>,
}

impl Exporter {
    /// Starts the exporter. `warn` is called when the receiver becomes unreachable, and when it is back.
    pub fn new(destination: &Destination, host: &str, warn: fn(String)) -> Result<Exporter, Error> {
        let (outbox, time_ns) =
            (Outbox::start(destination, warn).map_err(Error::Export)?, Arc::new(AtomicI64::new(0)));
        let exporter = MetricExporter::builder()
            .with_http()
            .with_http_client(Relay { outbox: outbox.clone(), time_ns: time_ns.clone() })
            .with_protocol(Protocol::HttpBinary)
            // With delta temporality, a reading that has stopped is not sent again and again.
            .with_temporality(Temporality::Delta)
            .build()
            .map_err(|error| Error::Export(error.to_string()))?;
        // Each sample is flushed as it is taken, so the reader's own interval never matters.
        let reader = PeriodicReader::builder(exporter)
            .with_interval(Duration::from_secs(u32::MAX.into()))
            .build();
        let resource = Resource::builder_empty()
            .with_service_name("gpublame-agent")
            .with_attribute(KeyValue::new("host.name", host.to_owned()))
            .build();
        let provider =
            SdkMeterProvider::builder().with_resource(resource).with_reader(reader).build();
        let meter = provider.meter("gpublame");
        let gauges = Field::ALL.map(|field| {
            meter.f64_gauge(format!("{}{}", Field::METRIC_PREFIX, field.column())).build()
        });
        Ok(Exporter {
            gauges,
            process_memory: meter.f64_gauge(Process::METRIC).build(),
            provider,
            outbox,
            time_ns,
        })
    }

    /// Queues the samples of one moment.
    pub fn send(&self, samples: &[GpuSample]) -> Result<(), Error> {
        let text = |key: &'static str, value: &Option<String>| {
            value.as_deref().map(|value| KeyValue::new(key, Arc::<str>::from(value)))
        };
        for sample in samples {
            self.time_ns.store(sample.time_ns, Ordering::SeqCst);
            let index = sample.id.index.map(|index| KeyValue::new("gpu.index", i64::from(index)));
            let gpu: Vec<KeyValue> =
                [index, text("gpu.name", &sample.card), text("gpu.uuid", &sample.id.uuid)]
                    .into_iter()
                    .flatten()
                    .collect();
            for (field, gauge) in Field::ALL.into_iter().zip(&self.gauges) {
                sample.stated(field).into_iter().for_each(|value| gauge.record(value, &gpu));
            }
            for process in &sample.processes {
                let own = [
                    text("process.executable.name", &process.name),
                    Some(KeyValue::new("process.pid", i64::from(process.pid))),
                ];
                self.process_memory.record(
                    process.vram_used_mib,
                    &gpu.iter().cloned().chain(own.into_iter().flatten()).collect::<Vec<_>>(),
                );
            }
        }
        self.provider.force_flush().map_err(|error| Error::Export(error.to_string()))
    }

    /// Waits a little for what is queued, and gives the number of moments that are still unsent.
    pub fn finish(self) -> usize {
        self.outbox.drain(Duration::from_secs(5))
    }
}
