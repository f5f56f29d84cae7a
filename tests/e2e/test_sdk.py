"""The official Python and JavaScript exporters, against `serve`."""

import subprocess
import time

import grpc
import pytest
from conftest import ROOT, missing, program
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter as GrpcMetrics
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcSpans
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter as HttpMetrics
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpSpans
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

SECOND = 10**9
WORKER = Resource.create({"service.name": "worker", "gpu.uuid": "GPU-a"})


def send_verifications(exporter, count, slow=()):
    """One a second, up to now. Those in `slow` take 9 s."""
    provider = TracerProvider(resource=WORKER)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    tracer, origin = provider.get_tracer("test"), time.time_ns() - (count + 10) * SECOND
    for number in range(count):
        start = origin + number * SECOND
        end = start + (9 * SECOND if number in slow else SECOND // 2)
        root = tracer.start_span("verify", start_time=start)
        attributes = {"kyc.model": "ocr", "scores": [0.5, 1.5], "applicant": "Mira"}
        tracer.start_span("read", trace.set_span_in_context(root), attributes=attributes, start_time=start).end(end)
        root.end(end)
    provider.shutdown()


def exporters(server, protocol, packed):
    if protocol == "grpc":
        how = {"insecure": True, "compression": grpc.Compression.Gzip if packed else None}
        return GrpcSpans(server.grpc, **how), GrpcMetrics(server.grpc, **how)
    how = {"compression": Compression.Gzip if packed else None}
    return HttpSpans(f"http://{server.http}/v1/traces", **how), HttpMetrics(f"http://{server.http}/v1/metrics", **how)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_traces_and_metrics_arrive_and_are_joined(sandbox, protocol, packed):
    server = sandbox.serve()
    spans, metrics = exporters(server, protocol, packed)
    send_verifications(spans, 40, slow={39})
    provider = MeterProvider([PeriodicExportingMetricReader(metrics)], WORKER)
    provider.get_meter("test").create_gauge("hw.gpu.utilization").set(0.75)
    provider.get_meter("test").create_histogram("latency").record(3)
    provider.shutdown()
    server.terminate()
    assert server.wait() == 0

    assert sandbox.json("analyze")["verifications"] == 40
    assert [(row["model"], row["gpu"]) for row in sandbox.json("breaches")] == [("ocr", "GPU-a")]
    assert sandbox.json("sql", "select gpu, util_pct from gpu_samples") == [{"gpu": "GPU-a", "util_pct": 75}]
    assert "Mira" not in sandbox.run("sql", "select * from spans")


@pytest.mark.parametrize("protocol", ["grpc", "proto", "http"])
def test_the_javascript_exporters(sandbox, protocol):
    folder = ROOT / "tests/e2e/javascript"
    if not (folder / "node_modules").exists():
        missing("the JavaScript SDK")
    server = sandbox.serve()
    url = f"http://{server.grpc}" if protocol == "grpc" else f"http://{server.http}/v1/traces"
    subprocess.run([program("node"), folder / "send.mjs", protocol, url], check=True)
    assert sandbox.count("spans") == 60
    assert [(row["model"], row["duration_ms"]) for row in sandbox.json("breaches")] == [("ocr", 9000)]
