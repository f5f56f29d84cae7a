"""`serve` beside otlp2parquet on the same requests, `serve` under overload, and the agent."""

import gzip
import http.client
import itertools
import json
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median, quantiles

import duckdb
import grpc
from google.protobuf.json_format import ParseDict
from measure import ROUNDS, Bench, Process, show
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

SENDERS, OVERLOADING_SENDERS = 8, 200
# Every trace id begins with it, so that a round of overload can make them new.
MARK = bytes.fromhex("feedface")

# Sends a request, and says whether it was acknowledged.
Send = Callable[[bytes], bool]


def as_protobuf(line: bytes) -> bytes:
    request, ids = json.loads(line), []
    for resource in request["resourceSpans"]:
        for span in (span for scope in resource["scopeSpans"] for span in scope["spans"]):
            ids.append([bytes.fromhex(span.pop(key, "")) for key in ("traceId", "spanId", "parentSpanId")])
    message = ParseDict(request, ExportTraceServiceRequest())
    spans = (span for resource in message.resource_spans for scope in resource.scope_spans for span in scope.spans)
    for span, (trace_id, span_id, parent_id) in zip(spans, ids, strict=True):
        span.trace_id, span.span_id, span.parent_span_id = MARK + trace_id[4:], span_id, parent_id
    return bytes(message.SerializeToString())


def requests(bench: Bench) -> list[bytes]:
    """An hour of a simulated day's peak."""
    hour = ["simulate", "--verifications=60000", "--start=2026-03-01T14:00:00Z", "--duration=1h", "--gpu-interval=600"]
    source, kept = bench.make("hour", "--out", hour), bench.folder / "requests.hex"
    if not kept.exists():
        with gzip.open(source / "traces.jsonl.gz") as lines:
            kept.write_text("\n".join(as_protobuf(line).hex() for line in lines))
    return [bytes.fromhex(line) for line in kept.read_text().split()]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def listening(process: Process, port: int) -> Process:
    while process.mib("VmRSS"):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                break
        time.sleep(0.02)
    return process


def serve(bench: Bench, port: int, over_grpc: bool = False) -> Process:
    shutil.rmtree(bench.folder / "received", ignore_errors=True)
    grpc_port, http_port = (port, 0) if over_grpc else (0, port)
    addresses = [f"--grpc=127.0.0.1:{grpc_port}", f"--http=127.0.0.1:{http_port}"]
    command = [bench.binary, "serve", "--store", bench.folder / "received", *addresses]
    return listening(Process(command, bench.folder / "serve.log"), port)


def otlp2parquet(bench: Bench, port: int) -> Process:
    shutil.rmtree(bench.folder / "received", ignore_errors=True)
    command = ["otlp2parquet", "--output", bench.folder / "received", "--log-level=error"]
    env = {"OTLP2PARQUET_LISTEN_ADDR": f"127.0.0.1:{port}"}
    return listening(Process(command, bench.folder / "serve.log", env), port)


def by_http(port: int) -> Send:
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def send(body: bytes) -> bool:
        connection.request("POST", "/v1/traces", body, {"Content-Type": "application/x-protobuf"})
        answer = connection.getresponse()
        answer.read()
        return answer.status == 200

    return send


def by_grpc(port: int) -> Send:
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
    export = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")

    def send(body: bytes) -> bool:
        try:
            export(body)
        except grpc.RpcError:
            return False
        return True

    return send


def send_all(send: Send, bodies: Iterator[bytes]) -> list[float]:
    """The time until each was acknowledged, refusals included."""
    times = []
    for body in bodies:
        began = time.perf_counter()
        while not send(body):
            time.sleep(0.05)
        times.append(time.perf_counter() - began)
    return times


def receive(bench: Bench, server: Process, sends: list[Send], bodies: list[bytes]) -> list[float]:
    """From the first request until the server has written all its Parquet and ended."""
    began, shared = time.perf_counter(), iter(bodies)
    with ThreadPoolExecutor(len(sends)) as pool:
        times = [one for own in pool.map(send_all, sends, itertools.repeat(shared)) for one in own]
    cpu_seconds, seconds = server.stop().cpu_seconds, time.perf_counter() - began
    files = list((bench.folder / "received").rglob("*.parquet"))
    spans, size = len(duckdb.read_parquet(list(map(str, files)))), sum(file.stat().st_size for file in files)
    p99_ms = 1e3 * quantiles(times, n=100)[98]
    return [spans, spans / seconds, 1e6 * cpu_seconds / spans, server.peak_mib, p99_ms, size / spans]


def throughput(bench: Bench) -> None:
    bodies = requests(bench)

    def turn(start: Callable[[int], Process], connect: Callable[[int], Send]) -> list[float]:
        port = free_port()
        return receive(bench, start(port), [connect(port) for _ in range(SENDERS)], bodies)

    turns = [
        (
            turn(lambda port: serve(bench, port), by_http),
            turn(lambda port: serve(bench, port, over_grpc=True), by_grpc),
            turn(lambda port: otlp2parquet(bench, port), by_http),
        )
        for _ in range(ROUNDS)
    ]
    names = ["Spans stored", "Spans a second", "CPU a span, µs", "Peak memory, MiB", "P99 to acknowledge, ms"]
    for at, name in enumerate([*names, "Bytes a span"]):
        ours, over_grpc, peer = (median(turn[who][at] for turn in turns) for who in range(3))
        digits = 1 if ours < 100 else 0
        show(f"serve: {name}", f"{ours:,.{digits}f}; gRPC {over_grpc:,.{digits}f}", f"otlp2parquet {peer:,.{digits}f}")


def overload(bench: Bench, minutes: int = 10) -> None:
    """Each sender sends as fast as it is answered, and does not back off."""
    bodies, port, numbers = requests(bench), free_port(), itertools.count()
    server, until = serve(bench, port), time.monotonic() + 60 * minutes

    def flood(send: Send) -> list[bool]:
        answers = []
        while time.monotonic() < until:
            turn, at = divmod(next(numbers), len(bodies))
            answers.append(send(bodies[at].replace(MARK, turn.to_bytes(4))))
        return answers

    with ThreadPoolExecutor(OVERLOADING_SENDERS) as pool:
        floods = [pool.submit(flood, by_http(port)) for _ in range(OVERLOADING_SENDERS)]
        levels = [0.0] * minutes
        for second in range(60 * minutes):
            time.sleep(1)
            levels[second // 60] = max(levels[second // 60], server.mib("VmRSS"))
    answers = [answer for done in floods for answer in done.result()]
    show(
        "serve: overload",
        f"{server.stop().peak_mib:.0f} MiB at most",
        f"{answers.count(False) / len(answers):.0%} refused",
    )
    show("serve: overload, MiB in each minute", " ".join(f"{level:.0f}" for level in levels))
    shutil.rmtree(bench.folder / "received")


def agent(bench: Bench) -> None:
    """Against the tests' stand-in for NVML, so the driver's own cost is not in it."""
    library, port = bench.folder / "nvml.so", free_port()
    source = Path(__file__).parents[2] / "tests/nvml/stand_in.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-w", source, "-o", library], check=True)
    server = serve(bench, port)
    command = [bench.binary, "agent", "--nvml-lib", library, f"--endpoint=http://127.0.0.1:{port}"]
    process = Process(command, bench.folder / "agent.log", {"NVML_GPUS": "8", "NO_PROXY": "*"})
    time.sleep(60)
    share = process.stop().cpu_seconds / process.seconds
    server.stop()
    samples = len(duckdb.read_parquet(str(bench.folder / "received/gpu_samples/*/*/*.parquet")))
    show(f"agent: 8 GPUs for a minute, {samples} samples", f"{share:.2%} of a core, {process.peak_mib:.0f} MiB")
