"""The OpenTelemetry set-up of every process here. OTEL_EXPORTER_OTLP_ENDPOINT says where it sends."""

import os
import socket

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Tracer


def describe(service: str, gpu_uuid: str | None = None) -> Resource:
    """The process. Its GPU's UUID is the surest way to tie its calls to GPU samples."""
    gpu = {"gpu.uuid": gpu_uuid} if gpu_uuid else {}
    return Resource.create(
        {"service.name": service, "host.name": socket.gethostname(), "process.pid": os.getpid(), **gpu}
    )


def tracer(resource: Resource) -> Tracer:
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), schedule_delay_millis=1000))
    return provider.get_tracer("kyc-pipeline")
