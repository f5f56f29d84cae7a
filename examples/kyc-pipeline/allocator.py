"""Exports what PyTorch's allocator knows and the driver does not: how much of its memory is fragments."""

from collections.abc import Callable

import torch
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource

GAUGES = {
    "gpu.allocator.reserved": "reserved_bytes.all.current",
    "gpu.allocator.fragmented": "inactive_split_bytes.all.current",
}


def reading(statistic: str) -> Callable[[CallbackOptions], list[Observation]]:
    return lambda _options: [Observation(torch.cuda.memory_stats().get(statistic, 0))]


def export(resource: Resource) -> None:
    """`resource` names the GPU with `gpu.uuid`."""
    reader = PeriodicExportingMetricReader(OTLPMetricExporter(), export_interval_millis=10_000)
    meter = MeterProvider(resource=resource, metric_readers=[reader]).get_meter("kyc-pipeline")
    for name, statistic in GAUGES.items():
        meter.create_observable_gauge(name, [reading(statistic)], unit="By")
