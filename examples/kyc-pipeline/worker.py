"""Serves one model over HTTP, a call at a time, and prints its port: worker.py MODEL

`handle` is all the instrumentation that gpublame needs of a worker.
"""

import json
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import allocator
import models
import tracing
from opentelemetry import propagate
from opentelemetry.trace import SpanKind

name = sys.argv[1]
model, turn = models.load(name), threading.Lock()
resource = tracing.describe(f"{name}-worker", models.gpu_uuid())
tracer = tracing.tracer(resource)


def handle(headers: dict[str, str], png: bytes) -> bytes:
    caller = propagate.extract(headers)
    with tracer.start_as_current_span("POST /infer", caller, SpanKind.SERVER, {"kyc.model": name}):
        with tracer.start_as_current_span("queue"):
            turn.acquire()
        try:
            with tracer.start_as_current_span("preprocess"):
                prepared = model.prepare(png)
            with tracer.start_as_current_span("inference"):
                output = model.infer(prepared)
            with tracer.start_as_current_span("postprocess"):
                return json.dumps(model.answer(output)).encode()
        finally:
            turn.release()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        headers = {key.lower(): value for key, value in self.headers.items()}
        answer = handle(headers, self.rfile.read(int(headers["content-length"])))
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(answer)


class Server(ThreadingHTTPServer):
    request_queue_size = 256


if models.gpu_uuid():
    allocator.export(resource)
# An orderly exit lets the SDK send its last spans.
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
with Server(("127.0.0.1", 0), Handler) as server:
    print(server.server_port, flush=True)
    server.serve_forever()
