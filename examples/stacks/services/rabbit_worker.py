"""Takes messages from one queue of the chain, one at a time, and hands each on to the next."""

import os
from pathlib import Path
from typing import Any

import httpx
import pika

from . import device

CHAIN = ["ocr", "liveness", "face_match", "sanctions"]
STEP = os.environ["OTEL_SERVICE_NAME"]
client = httpx.Client(timeout=60)
channel = pika.BlockingConnection(pika.URLParameters(os.environ["RABBITMQ"])).channel()


def work(_channel: Any, delivery: Any, _properties: Any, key: bytes) -> None:
    if STEP == "sanctions":
        client.post(os.environ["VENDOR"]).raise_for_status()
        Path("results", key.decode()).touch()
    else:
        device.infer(STEP)
        channel.basic_publish("", CHAIN[CHAIN.index(STEP) + 1], key)
    channel.basic_ack(delivery.delivery_tag)


channel.queue_declare(STEP, durable=True)
channel.basic_qos(prefetch_count=1)
channel.basic_consume(STEP, work)
print("Consuming", flush=True)
channel.start_consuming()
