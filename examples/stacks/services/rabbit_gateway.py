"""Puts a verification in the first queue of a chain, answers 202 at once, and is then polled."""

import os
import uuid
from pathlib import Path

import pika
from fastapi import FastAPI, Request

# The routes are coroutines so that they share one thread, as pika needs.
app = FastAPI()
channel = pika.BlockingConnection(pika.URLParameters(os.environ["RABBITMQ"])).channel()


@app.get("/healthz")
async def health() -> str:
    return "ok"


@app.post("/verifications", status_code=202)
async def verify(request: Request) -> dict[str, str]:
    await request.body()
    key = uuid.uuid4().hex
    channel.basic_publish("", "ocr", key)
    return {"status": "PENDING", "id": key}


@app.get("/verifications/{key}")
async def poll(key: uuid.UUID) -> dict[str, str | float]:
    result = Path("results", key.hex)
    if result.exists():
        return {"status": "SUCCESS", "done_at": result.stat().st_mtime}
    return {"status": "PENDING", "id": key.hex}
