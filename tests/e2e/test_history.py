"""Imports from a real Prometheus and a real Jaeger."""

import json
import subprocess
import time

from conftest import eventually, fetch, free_port, program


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


def test_every_trace_comes_from_jaeger_past_its_limit(sandbox):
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

    sandbox.run("import", "--jaeger", f"http://{query}", "--since", "-1h")
    assert sandbox.count("spans") == 900
    assert [row["model"] for row in sandbox.json("breaches")] == ["ocr"]
