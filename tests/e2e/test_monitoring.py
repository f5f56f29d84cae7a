"""`serve` and the exported files, beside a real Prometheus and a real Alertmanager."""

import json
import math
import re
import threading
import time
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml
from conftest import dcgm_series, eventually, fetch, free_port, program

MODEL = 'ocr "$v2" [fp16]'
READINGS = {"GPU_UTIL": 80, "FB_USED": 9000, "FB_FREE": 15000, "GPU_TEMP": 88, "CLOCKS_EVENT_REASONS": 0x20}


class Exporter(BaseHTTPRequestHandler):
    """Stands in for dcgm-exporter, with one GPU that is too hot."""

    def do_GET(self):
        labels = 'gpu="0",UUID="GPU-a",modelName="L4",Hostname="n1",namespace="kyc",pod="ocr-5f7d-x1b2"'
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.end_headers()
        for field, reading in READINGS.items():
            series, value = dcgm_series(self.server.version, field, labels, reading)
            self.wfile.write(f"{series} {value}\n".encode())

    def log_message(self, *_):
        pass


BOTH_VERSIONS = pytest.mark.parametrize("exporter", ["4.8", "4.9"], indirect=True)


@pytest.fixture
def exporter(request):
    with ThreadingHTTPServer(("127.0.0.1", 0), Exporter) as server:
        server.version = getattr(request, "param", "4.9")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def scraping(*targets):
    """As on Kubernetes, a target has a pod and a namespace of its own, which push the workload's aside."""
    static = [{"targets": list(targets), "labels": {"pod": "exporter", "namespace": "monitoring"}}]
    return {"global": {"scrape_interval": "1s"}, "scrape_configs": [{"job_name": "all", "static_configs": static}]}


def query(prometheus, expression):
    return json.loads(fetch(f"{prometheus}/api/v1/query?query={urllib.parse.quote(expression)}"))["data"]["result"]


def post(server, signal, body):
    fetch(f"http://{server.http}/v1/{signal}", json.dumps(body).encode(), {"Content-Type": "application/json"})


def attributes(pairs):
    return [{"key": key, "value": {"stringValue": value}} for key, value in pairs.items()]


WORKER = {"attributes": attributes({"service.name": "ocr", "gpu.uuid": "GPU-a"})}


def verify(server):
    now = time.time_ns()
    both = {"traceId": f"{now:032x}", "startTimeUnixNano": now - 200_000_000, "endTimeUnixNano": now}
    root = {**both, "spanId": "1" * 16, "name": "verify"}
    call = {**both, "spanId": "2" * 16, "parentSpanId": "1" * 16, "attributes": attributes({"kyc.model": MODEL})}
    post(server, "traces", {"resourceSpans": [{"resource": WORKER, "scopeSpans": [{"spans": [root, call]}]}]})


def test_every_panel_gets_data_from_a_prometheus_that_scrapes_serve(sandbox, exporter):
    sandbox.configure('[serve]\nsettle = "1s"')
    server = sandbox.serve("--scrape", f"http://{exporter}/metrics", "--scrape-interval", "1s")
    prometheus = sandbox.prometheus(scraping(server.http))
    verify(server)
    dashboards = sandbox.run("export", "grafana")
    assert set(re.findall(r"\[([^]\n]+)]\)", dashboards)) == {"$__rate_interval"}
    # Grafana does this before it sends a query.
    overview, model = json.loads(dashboards.replace("$__rate_interval", "2m"))
    assert len(model["panels"]) == 5
    fragmented = model["panels"][1]["targets"][1]["expr"]

    def has_data(expression):
        verify(server)
        return [row for row in query(prometheus, expression) if not math.isnan(float(row["value"][1]))]

    for expression in (t["expr"] for board in (overview, model) for panel in board["panels"] for t in panel["targets"]):
        if expression != fragmented:
            eventually(lambda expression=expression: has_data(expression), expression)
    assert "exports no allocator statistics" in query(prometheus, fragmented)[0]["metric"]["slot"]

    gauge = {"dataPoints": [{"timeUnixNano": time.time_ns(), "asInt": 2**29}]}
    metrics = [{"name": "gpu.allocator.fragmented", "unit": "By", "gauge": gauge}]
    post(server, "metrics", {"resourceMetrics": [{"resource": WORKER, "scopeMetrics": [{"metrics": metrics}]}]})
    assert float(eventually(lambda: has_data(fragmented))[0]["value"][1]) == 2**29


@BOTH_VERSIONS
def test_the_autoscalers_queries_find_the_workload_and_serve_follows_the_same_prometheus(sandbox, exporter):
    prometheus = sandbox.prometheus(scraping(exporter))
    flags = ["export", "hpa", "--deployment", "ocr", "--namespace", "kyc"]
    _, adapter = yaml.safe_load_all(sandbox.run(*flags))
    (rule,) = yaml.safe_load(adapter["data"]["config.yaml"])["rules"]
    (series,) = eventually(lambda: query(prometheus, rule["seriesQuery"]))
    label = {override["resource"]: name for name, override in rule["resources"]["overrides"].items()}
    assert series["metric"][label["pod"]] == "ocr-5f7d-x1b2"
    assert re.fullmatch(rule["name"]["matches"], series["metric"]["__name__"])
    filled = (
        rule["metricsQuery"]
        .replace("<<.LabelMatchers>>", f'{label["namespace"]}="kyc"')
        .replace("<<.GroupBy>>", label["pod"])
    )
    keda = yaml.safe_load(sandbox.run(*flags, "--keda"))["spec"]["triggers"][0]["metadata"]["query"]
    for expression in (filled, keda):
        assert eventually(lambda expression=expression: query(prometheus, expression))[0]["value"][1] == "80"

    sandbox.serve("--prometheus", prometheus, "--scrape-interval", "1s")
    rows = eventually(lambda: sandbox.json("sql", "select distinct gpu, pod, temp_c from gpu_samples where temp_c > 0"))
    assert rows == [{"gpu": "GPU-a", "pod": "ocr-5f7d-x1b2", "temp_c": 88}]


def test_an_alert_fires_and_resolves_in_alertmanager(sandbox, exporter, monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    (sandbox.folder / "am.yml").write_text(json.dumps({"route": {"receiver": "none"}, "receivers": [{"name": "none"}]}))
    own = ["--config.file=am.yml", "--storage.path=am", f"--web.listen-address={address}", "--cluster.listen-address="]
    sandbox.start(program("prometheus-alertmanager"), *own)
    eventually(lambda: fetch(f"http://{address}/-/ready"))
    sandbox.configure(f'[alerts]\nalertmanager = "http://{address}"\nresolve_after = "1s"')
    sandbox.serve("--scrape", f"http://{exporter}/metrics", "--scrape-interval", "1s")

    def firing():
        return json.loads(fetch(f"http://{address}/api/v2/alerts?filter=alertname%3Dtemperature"))

    (alert,) = eventually(firing)
    assert {"gpu": "GPU-a", "pod": "ocr-5f7d-x1b2", "node": "n1"}.items() <= alert["labels"].items()
    assert alert["annotations"]["command"].startswith("gpublame ")
    monkeypatch.setitem(READINGS, "GPU_TEMP", 60)
    eventually(lambda: not firing())
