"""Runs verifications against the workers, and midway lets a bulk job overload OCR: gateway.py MODEL=PORT..."""

import sys
import time
import urllib.request
from concurrent.futures import Future, ThreadPoolExecutor

import pictures
import tracing
from opentelemetry import context, propagate
from opentelemetry.context import Context
from opentelemetry.trace import SpanKind

VERIFICATIONS = 70
# The bulk job goes on until its own calls wait this long, which is past the budget.
BACKLOG_S = 10

ports = dict(argument.split("=") for argument in sys.argv[1:])
tracer = tracing.tracer(tracing.describe("gateway"))
threads = ThreadPoolExecutor(400)
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(model: str, png: bytes) -> None:
    headers: dict[str, str] = {}
    propagate.inject(headers)
    direct.open(urllib.request.Request(f"http://127.0.0.1:{ports[model]}/infer", png, headers)).read()


def stage(name: str, model: str, png: bytes, parent: Context) -> None:
    with tracer.start_as_current_span(name, parent, SpanKind.CLIENT, {"kyc.stage": name}):
        post(model, png)


def verify() -> None:
    document, face = pictures.document(), pictures.face()
    with tracer.start_as_current_span("POST /verify", kind=SpanKind.SERVER):
        root = context.get_current()
        reading = threads.submit(stage, "ocr", "paddleocr", document, root)
        stage("liveness", "liveness", face, root)
        reading.result()
        stage("face_match", "face-match", face, root)


def ocr_seconds() -> float:
    start = time.monotonic()
    post("paddleocr", pictures.document())
    return time.monotonic() - start


def bulk_job(work_s: float) -> None:
    """Sends calls faster and faster, and keeps 200 open at most."""
    waiting: list[tuple[float, Future[None]]] = []
    while not waiting or time.monotonic() - waiting[0][0] < BACKLOG_S:
        if len(waiting) < 200:
            waiting.append((time.monotonic(), threads.submit(post, "paddleocr", pictures.document())))
        time.sleep(work_s / 3)
        work_s *= 0.99
        waiting = [(sent, call) for sent, call in waiting if not call.done()]
    for _, call in waiting:
        call.result()


# Traffic is paced by this machine's speed, so that OCR is busy a third of the time or less.
work_s = min(ocr_seconds() for _ in range(3))
running = []
for number in range(VERIFICATIONS):
    if number == VERIFICATIONS // 2:
        running.append(threads.submit(bulk_job, work_s))
    running.append(threads.submit(verify))
    time.sleep(max(1.0, 3 * work_s))
for job in running:
    job.result()
