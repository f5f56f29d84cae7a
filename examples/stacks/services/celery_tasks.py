"""The pipeline's steps as Celery tasks, each with a queue of its own."""

import os
import time

import httpx
from celery import Celery
from celery.exceptions import SoftTimeLimitExceeded
from opentelemetry.instrumentation.celery import CeleryInstrumentor

from . import device

if os.environ.get("SPAN_LINKS"):
    # No variable sets this option, so the instrumentation is put on again with it.
    CeleryInstrumentor().uninstrument()
    CeleryInstrumentor().instrument(use_span_links=True)

app = Celery(broker=os.environ["REDIS"], backend=os.environ["REDIS"])
app.conf.update(task_acks_late=True, worker_prefetch_multiplier=1, worker_enable_remote_control=False)
client = httpx.Client(timeout=60)


@app.task(queue="ocr")
def ocr() -> None:
    device.infer("ocr")


@app.task(queue="liveness")
def liveness() -> None:
    device.infer("liveness")


@app.task(
    queue="face_match",
    soft_time_limit=device.PATIENCE,
    autoretry_for=[SoftTimeLimitExceeded],
    max_retries=5,
    default_retry_delay=0,
)
def face_match() -> None:
    time.sleep(device.hang_seconds("face_match"))
    device.infer("face_match")


@app.task(queue="sanctions")
def check_sanctions() -> float:
    """Gives the time at which the verification was done."""
    client.post(os.environ["VENDOR"]).raise_for_status()
    return time.time()
