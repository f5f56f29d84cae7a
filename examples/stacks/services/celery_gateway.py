"""Starts a verification in Celery, answers 202 at once, and is then polled."""

from celery import chord
from fastapi import FastAPI, Request

from . import celery_tasks as tasks

# The routes are coroutines so that they share one thread, as Celery's Redis backend needs.
app = FastAPI()


@app.get("/healthz")
async def health() -> str:
    return "ok"


@app.post("/verifications", status_code=202)
async def verify(request: Request) -> dict[str, str]:
    await request.body()
    pipeline = chord([tasks.ocr.si(), tasks.liveness.si()], tasks.face_match.si() | tasks.check_sanctions.si())
    return {"status": "PENDING", "id": pipeline.delay().id}


@app.get("/verifications/{key}")
async def poll(key: str) -> dict[str, str | float]:
    task = tasks.app.backend.get_task_meta(key)
    if task["status"] == "SUCCESS":
        return {"status": "SUCCESS", "done_at": task["result"]}
    return {"status": task["status"], "id": key}
