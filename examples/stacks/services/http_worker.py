"""Serves one model over HTTP, a call at a time."""

import asyncio
import os

from fastapi import FastAPI

from . import device

MODEL = os.environ["OTEL_SERVICE_NAME"]
app, turn = FastAPI(), asyncio.Lock()


@app.get("/healthz")
async def health() -> str:
    return "ok"


@app.post("/infer")
async def infer() -> str:
    await asyncio.sleep(device.hang_seconds(MODEL))
    async with turn:
        await asyncio.to_thread(device.infer, MODEL)
    return "done"
