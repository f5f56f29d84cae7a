"""The pipeline as a Temporal workflow. Each step is an activity with a task queue of its own."""

import asyncio
from datetime import timedelta

from temporalio import workflow


async def step(name: str) -> None:
    await workflow.execute_activity(name, task_queue=name, start_to_close_timeout=timedelta(minutes=1))


@workflow.defn
class Verification:
    @workflow.run
    async def run(self) -> None:
        await asyncio.gather(step("ocr"), step("liveness"))
        await step("face_match")
        await step("sanctions")
