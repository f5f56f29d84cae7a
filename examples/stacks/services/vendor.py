"""The sanctions vendor. It is run without instrumentation, so it sends no spans."""

import asyncio
import random

from fastapi import FastAPI

from ..scenario import SLOW_VENDOR
from .device import PACE, is_on

app = FastAPI()


@app.post("/screen")
async def screen() -> str:
    await asyncio.sleep(PACE * (2 if is_on(SLOW_VENDOR) else 0.15) * random.lognormvariate(0, 0.15))
    return "clear"
