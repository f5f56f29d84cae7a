"""Starts a workflow for each verification, and answers when that has ended."""

import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from temporalio.client import Client

from .temporal_worker import connect


@asynccontextmanager
async def lifespan(_app: FastAPI) -> AsyncIterator[dict[str, Client]]:
    yield {"temporal": await connect()}


app = FastAPI(lifespan=lifespan)


@app.get("/healthz")
async def health() -> str:
    return "ok"


@app.post("/verifications")
async def verify(request: Request) -> dict[str, str]:
    await request.body()
    await request.state.temporal.execute_workflow("Verification", id=uuid.uuid4().hex, task_queue="workflows")
    return {"status": "SUCCESS"}
