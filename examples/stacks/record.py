"""Runs a stack against `gpublame serve`, and leaves a store and `truth.json` in the run's folder."""

import asyncio
import json
import re
import subprocess
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import httpx

from . import client, smi
from .launch import STACKS, Stack
from .processes import ENVIRONMENT, HOST, Processes
from .scenario import BUDGET_SECONDS, Script, Setup, timeline

# Exporters send every 5 s, and serve counts a trace 10 s after its last span, or later if it seems unfinished.
SETTLE_SECONDS, LONGEST_SETTLE_SECONDS = 16, 150


def live_count(otlp: str, expected: int) -> int:
    """Waits for the last spans, and gives the verifications that serve has counted."""
    deadline = time.monotonic() + LONGEST_SETTLE_SECONDS
    time.sleep(SETTLE_SECONDS)
    while True:
        metrics = httpx.get(f"{otlp}/metrics", timeout=60, trust_env=False).text
        count = sum(map(int, re.findall(r"^gpublame_verifications_total\S* (\d+)", metrics, re.M)))
        if count >= expected or time.monotonic() > deadline:
            return count
        time.sleep(1)


def record(gpublame: str, name: str, setup: Setup, script: Script, folder: Path, seed: int) -> None:
    for part in ("busy", "faults", "logs", "results"):
        (folder / part).mkdir(parents=True)
    for replica in setup.fleet:
        (folder / "busy" / replica.name).touch()
    (folder / "gpublame.toml").write_text(f'budget = "{BUDGET_SECONDS * setup.pace}s"\n')
    common = ["--store=store", "--config=gpublame.toml"]

    with ExitStack() as cleanup:
        processes = Processes(folder, {"PACE": str(setup.pace)})
        cleanup.callback(processes.stop)
        address = f"{HOST}:{processes.free_port()}"
        serve = [gpublame, "serve", f"--grpc={HOST}:0", f"--http={address}", *common]
        processes.start("gpublame", serve, {}, ready="HTTP on")
        stack = Stack(processes, f"http://{address}", setup.fleet)
        gateway = STACKS[name](stack)
        processes.wait_until_ready()

        stretches = timeline(script, time.time() + 1)
        seconds = asyncio.run(client.play(gateway, stack, stretches, setup.rate, seed))
        ended = time.time()
        live = live_count(stack.otlp, len(seconds))

    smi.write(folder, setup.fleet, stretches, ended)
    samples = [gpublame, "import", "--host=gpu-node", "--tz=UTC", "smi.csv", *common]
    subprocess.run(samples, cwd=folder, env=ENVIRONMENT, stdout=subprocess.DEVNULL, check=True)
    truth = {"stack": name, "stretches": list(map(asdict, stretches)), "seconds": seconds, "live": live}
    (folder / "truth.json").write_text(json.dumps(truth))
