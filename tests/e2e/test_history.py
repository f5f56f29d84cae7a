"""Imports from real programs: Prometheus, VictoriaMetrics, Jaeger and the Python SDK's console exporters."""

import json
import subprocess
import sys
import threading
import time
import urllib.error
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from conftest import dcgm_series, eventually, fetch, free_port, program


def test_every_sample_comes_from_a_prometheus_that_limits_its_queries(sandbox):
    start, lines = int(time.time()) // 3600 * 3600 - 5 * 3600, []
    for metric in ("GPU_UTIL", "FB_USED"):
        for gpu in range(2):
            labels = f'UUID="GPU-{gpu}",pod="dcgm-exporter-x",exported_pod="ocr-{gpu}"'
            lines += [f"DCGM_FI_DEV_{metric}{{{labels}}} {n % 100} {start + 15 * n}\n" for n in range(720)]
    (sandbox.folder / "history.txt").write_text("".join(lines) + "# EOF\n")
    backfill = [program("promtool"), "tsdb", "create-blocks-from", "openmetrics", "history.txt", "tsdb"]
    subprocess.run(backfill, cwd=sandbox.folder, check=True, capture_output=True)
    url = sandbox.prometheus({}, "--query.max-samples=300")

    sandbox.run("import", "--prometheus", url, "--since", "-1d")
    query = "select pod, count(util_pct) as util, count(vram_used_mib) as vram from gpu_samples group by 1 order by 1"
    assert sandbox.json("sql", query) == [{"pod": f"ocr-{gpu}", "util": 720, "vram": 720} for gpu in range(2)]


def test_every_sample_comes_from_victoriametrics_across_an_upgrade_of_the_exporter(sandbox):
    address = f"127.0.0.1:{free_port()}"
    flags = ["-storageDataPath=metrics", f"-httpListenAddr={address}", "-search.maxSamplesPerQuery=100000"]
    sandbox.start(program("victoria-metrics"), *flags)
    eventually(lambda: fetch(f"http://{address}/health"))
    start, lines = int(time.time()) // 3600 * 3600 - 5 * 3600, []
    for n in range(720):
        for field, reading in {"GPU_UTIL": n % 100, "FB_USED": 9000}.items():
            series, value = dcgm_series("4.8" if n < 300 else "4.9", field, 'UUID="GPU-a",Hostname="n1"', reading)
            lines.append(f"{series} {value} {(start + 15 * n) * 1000}\n")
    fetch(f"http://{address}/api/v1/import/prometheus", "".join(lines).encode())

    def stored():
        fetch(f"http://{address}/internal/force_flush")
        exported = fetch(f"http://{address}/api/v1/export?match[]=%7BUUID=%22GPU-a%22%7D").splitlines()
        return sum(len(json.loads(line)["values"]) for line in exported)

    eventually(lambda: stored() == len(lines))
    sandbox.run("import", "--prometheus", f"http://{address}", "--since", "-1d")
    query = "select count(*) as n, sum(util_pct) as util, avg(vram_used_mib) as mib from gpu_samples"
    assert sandbox.json("sql", query) == [{"n": 720, "util": sum(n % 100 for n in range(720)), "mib": 9000}]


APPLICATION = """
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

resource = Resource.create({"service.name": "gateway"})
provider = TracerProvider(resource=resource)
provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
tracer = provider.get_tracer("app")
state = trace.TraceState([("ot", "th:8")])
caller = trace.set_span_in_context(trace.NonRecordingSpan(trace.SpanContext(5, 6, True, trace.TraceFlags(1), state)))
print("INFO: 1 worker started, port 8000")
with tracer.start_as_current_span("verify", caller, trace.SpanKind.SERVER):
    with tracer.start_as_current_span("read", attributes={"kyc.model": "ocr", "score": float("nan")}) as span:
        span.add_event("retry")
        span.set_status(trace.StatusCode.ERROR)
    print('{"level": "info", "message": "read"}')
meters = MeterProvider([PeriodicExportingMetricReader(ConsoleMetricExporter())], resource)
meters.get_meter("app").create_gauge("gpu.utilization").set(41, {"gpu.uuid": "GPU-a"})
meters.shutdown()
"""


def test_the_output_of_pythons_console_exporters_is_read_from_among_the_applications_own(sandbox):
    output = subprocess.run([sys.executable, "-c", APPLICATION], capture_output=True, text=True, check=True).stdout
    (sandbox.folder / "plain.log").write_text(output)
    (sandbox.folder / "compose.log").write_text("".join(f"api-1  | {line}" for line in output.splitlines(True)))
    for name in ("plain.log", "compose.log"):
        sandbox.env["GPUBLAME_STORE"] = f"store-of-{name}"
        sandbox.run("import", name)
        read, verify = sandbox.json("sql", "select * from spans order by name")
        assert (verify["service"], verify["kind"], verify["weight"], verify["error"]) == ("gateway", "server", 2, False)
        assert (read["parent_span_id"], read["error"]) == (verify["span_id"], True)
        assert json.loads(read["attributes"])["kyc.model"] == "ocr"
        assert sandbox.json("sql", "select gpu, util_pct from gpu_samples") == [{"gpu": "GPU-a", "util_pct": 41}]


class OnlyApiV3(BaseHTTPRequestHandler):
    """Hides the API that Jaeger has dropped since 2.20."""

    def do_GET(self):
        status, body = 404, "404 page not found"
        if self.path.startswith("/api/v3/"):
            try:
                status, body = 200, fetch(self.server.jaeger + self.path)
            except urllib.error.HTTPError as error:
                status, body = error.code, error.read().decode()
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def test_every_trace_comes_from_jaeger_past_its_limit_by_either_api(sandbox):
    def local():
        return f"127.0.0.1:{free_port()}"

    zipkin, query = local(), local()
    others = ["admin.http.", "collector.grpc-server.", "collector.http-server.", "query.grpc-server.", "http-server."]
    others += [f"processor.{name}.server-" for name in ("jaeger-binary", "jaeger-compact", "zipkin-compact")]
    ports = [f"--collector.zipkin.host-port={zipkin}", f"--query.http-server.host-port={query}"]
    sandbox.start(program("jaeger-all-in-one"), *ports, *[f"--{name}host-port={local()}" for name in others])
    eventually(lambda: fetch(f"http://{query}/api/services"))
    spans = []
    for n in range(1, 451):
        micros = {"timestamp": (int(time.time()) - 500 + n) * 10**6, "duration": 9_000_000 if n == 7 else 500_000}
        both = {"traceId": f"{n:032x}", "localEndpoint": {"serviceName": "worker"}, **micros}
        spans.append({**both, "id": f"{1:016x}", "name": "verify"})
        spans.append({**both, "id": f"{2:016x}", "parentId": f"{1:016x}", "name": "read", "tags": {"kyc.model": "ocr"}})
    fetch(f"http://{zipkin}/api/v2/spans", json.dumps(spans).encode(), {"Content-Type": "application/json"})
    eventually(lambda: len(json.loads(fetch(f"http://{query}/api/traces?service=worker&limit=999"))["data"]) == 450)

    with ThreadingHTTPServer(("127.0.0.1", 0), OnlyApiV3) as proxy:
        proxy.jaeger = f"http://{query}"
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        for store, address in {"ui": query, "v3": f"127.0.0.1:{proxy.server_port}"}.items():
            sandbox.env["GPUBLAME_STORE"] = store
            sandbox.run("import", "--jaeger", f"http://{address}", "--since", "-1h")
            assert sandbox.count("spans") == 900
            assert [row["model"] for row in sandbox.json("breaches")] == ["ocr"]
        proxy.shutdown()
