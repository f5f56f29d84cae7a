"""Plays the customers and the health probes, and turns the faults on and off."""

import asyncio
import random
import time
from contextlib import suppress

import httpx

from .faults import inject
from .launch import Stack
from .scenario import Stretch, arrivals

GIVE_UP_SECONDS, POLL_SECONDS, PROBE_SECONDS = 60, 0.5, 2
# This is the size of a photographed document.
UPLOAD = bytes(400_000)


async def verify(client: httpx.AsyncClient, url: str, moment: float) -> float | None:
    """Gives the seconds that a verification took, or None if it failed."""
    await asyncio.sleep(moment - time.time())
    start = time.time()
    with suppress(httpx.HTTPError, TimeoutError):
        async with asyncio.timeout(GIVE_UP_SECONDS):
            answer = (await client.post(url, content=UPLOAD)).raise_for_status().json()
            while answer["status"] == "PENDING":
                await asyncio.sleep(POLL_SECONDS)
                answer = (await client.get(f"{url}/{answer['id']}")).raise_for_status().json()
        if answer["status"] == "SUCCESS":
            # A polled answer says when it was ready, so the wait for the next poll is not counted.
            return float(answer.get("done_at", time.time())) - start
    return None


async def probe(client: httpx.AsyncClient, url: str, until: float) -> None:
    while time.time() < until:
        with suppress(httpx.HTTPError):
            await client.get(url, timeout=PROBE_SECONDS)
        await asyncio.sleep(PROBE_SECONDS)


async def play(gateway: str, stack: Stack, stretches: list[Stretch], rate: float, seed: int) -> list[float | None]:
    """Gives what `verify` gave for each customer."""
    chance = random.Random(seed)
    moments = [moment for stretch in stretches for moment in arrivals(stretch, rate, chance)]
    # Connections are kept alive, as a load balancer's are.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=4, keepalive_expiry=2)
    async with httpx.AsyncClient(timeout=None, limits=limits, trust_env=False) as client, asyncio.TaskGroup() as tasks:
        for url in stack.probes:
            tasks.create_task(probe(client, url, stretches[-1].until))
        for stretch in stretches:
            if stretch.fault:
                tasks.create_task(inject(stack, stretch))
        return await asyncio.gather(*(verify(client, f"{gateway}/verifications", moment) for moment in moments))
