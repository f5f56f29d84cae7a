"""Serves one model over HTTP, a call at a time."""

import asyncio
import os

from fastapi import FastAPI, Request

from . import device

MODEL = os.environ["OTEL_SERVICE_NAME"]
app, turn = FastAPI(), asyncio.Lock()


@app.get("/healthz")
async def health() -> str:
    return "ok"


@app.post("/infer")
async def infer(request: Request) -> str:
    await request.body()
    await asyncio.sleep(device.hang_seconds(MODEL))
    async with turn:
        await asyncio.to_thread(device.infer, MODEL)
    return "done"
