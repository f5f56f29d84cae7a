"""Makes each fault happen, for as long as its stretch lasts."""

import asyncio
import signal
import time

from .launch import Stack
from .scenario import FAULTS, ROW_LOCK, Stretch

# A process is stopped, or a row is locked, for the first number of seconds, and then left alone for the second.
HELD_SECONDS, FREE_SECONDS = 2.5, 1.5


async def freeze(stack: Stack, program: str) -> None:
    stack.processes.send(program, signal.SIGSTOP)
    try:
        await asyncio.sleep(HELD_SECONDS)
    finally:
        stack.processes.send(program, signal.SIGCONT)


async def lock_row(stack: Stack) -> None:
    query = f"begin; update quota set used = used; select pg_sleep({HELD_SECONDS}); commit"
    command = ["psql", "--no-psqlrc", "--quiet", "--output=/dev/null", f"--command={query}", stack.database]
    psql = await asyncio.create_subprocess_exec(*command, env=stack.processes.env)
    if await psql.wait():
        raise RuntimeError("the row could not be locked")


async def inject(stack: Stack, stretch: Stretch) -> None:
    fault = FAULTS[stretch.fault or ""]
    switch = stack.processes.folder / "faults" / fault.name
    await asyncio.sleep(stretch.since - time.time())
    switch.touch()
    while (fault.freezes or fault == ROW_LOCK) and time.time() + HELD_SECONDS < stretch.until:
        await (freeze(stack, fault.freezes) if fault.freezes else lock_row(stack))
        await asyncio.sleep(FREE_SECONDS)
    await asyncio.sleep(stretch.until - time.time())
    switch.unlink()
