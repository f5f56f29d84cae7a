"""Calls the models and the vendor over HTTP, and then answers. It stands before Triton too."""

import asyncio
import itertools
import json
import os

import httpx
from fastapi import FastAPI, Request

from .device import PATIENCE

# The body is in Triton's protocol. The other callees ignore it.
BODY = {"inputs": [{"name": "IN", "datatype": "FP32", "shape": [1, 1], "data": [0]}]}
# Two models get a crop of the upload.
PICTURE_BYTES = 200_000
LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=4)
replicas = {callee: itertools.cycle(urls) for callee, urls in json.loads(os.environ["CALLEES"]).items()}
# httpx walks its whole pool for each request, so with one pool a backlog at OCR would slow every call.
clients = {callee: httpx.AsyncClient(limits=LIMITS) for callee in replicas}
app = FastAPI()


async def call(callee: str, seconds: float = 60, picture: str = "") -> None:
    body = BODY | {"parameters": {"picture": picture}}
    (await clients[callee].post(next(replicas[callee]), json=body, timeout=seconds)).raise_for_status()


@app.get("/healthz")
async def health() -> str:
    return "ok"


@app.post("/verifications")
async def verify(request: Request) -> dict[str, str]:
    picture = (await request.body()).hex()[:PICTURE_BYTES]
    await asyncio.gather(call("ocr", picture=picture), call("liveness", picture=picture))
    try:
        await call("face_match", PATIENCE)
    except httpx.TimeoutException:
        await call("face_match")
    await call("vendor")
    return {"status": "SUCCESS"}
