"""Runs the workflow, or one of its activities. Temporal's own interceptor makes the spans."""

import asyncio
import os

import httpx
from temporalio import activity
from temporalio.client import Client
from temporalio.contrib.opentelemetry import TracingInterceptor
from temporalio.worker import Worker

from . import device
from .temporal_workflow import Verification

QUEUE = os.environ["OTEL_SERVICE_NAME"]
client = httpx.AsyncClient(timeout=60)


async def connect() -> Client:
    return await Client.connect(os.environ["TEMPORAL"], interceptors=[TracingInterceptor()])


@activity.defn(name=QUEUE)
async def work() -> None:
    if QUEUE == "sanctions":
        (await client.post(os.environ["VENDOR"])).raise_for_status()
    else:
        await asyncio.to_thread(device.infer, QUEUE)


async def main() -> None:
    if QUEUE == "workflows":
        worker = Worker(await connect(), task_queue=QUEUE, workflows=[Verification])
    else:
        slots = 100 if QUEUE == "sanctions" else 1
        worker = Worker(await connect(), task_queue=QUEUE, activities=[work], max_concurrent_activities=slots)
    print("Polling", flush=True)
    await worker.run()


if __name__ == "__main__":
    asyncio.run(main())
