"""Plans from a healthy run of a stack, runs the stack as was asked about, and prints predicted beside measured."""

import argparse
import json
import math
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from .isolation import isolate
from .launch import STACKS
from .processes import ENVIRONMENT
from .record import record
from .scenario import Replica, Setup

# The sleeps are long and the customers few, so that the machine's cores are not what is measured.
PACE, RATE = 3, 0.9
# A busy queue's P95 hangs on a few bursts, so measuring it takes longer than learning from a quiet run.
QUIET_SECONDS, BUSY_SECONDS = 300, 900
TODAY = {"ocr": 2, "liveness": 2, "face_match": 1}
# Each question is a multiple of the load, with the replicas of each model.
QUESTIONS = [
    (2, TODAY),
    (2, {"ocr": 3, "liveness": 1, "face_match": 1}),
    (4, {"ocr": 4, "liveness": 3, "face_match": 2}),
]


def run(gpublame: str, stack: str, load: int, replicas: dict[str, int], folder: Path, seed: int) -> None:
    """Records a healthy run, unless the folder has one."""
    if not (folder / "truth.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        seconds = QUIET_SECONDS if load == 1 else BUSY_SECONDS
        print(f"Running {stack} at {load} times the load for {seconds} s.", file=sys.stderr)
        names = [(model, f"{model.replace('_', '-')}-{n}") for model, count in replicas.items() for n in range(count)]
        setup = Setup(tuple(Replica(*name) for name in names), load * RATE, PACE)
        record(gpublame, stack, setup, [(seconds, None)], folder, seed)


def plan(gpublame: str, folder: Path, *flags: str) -> Any:
    command = [gpublame, "plan", "--store=store", "--config=gpublame.toml", "--format=json", *flags]
    return json.loads(subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, check=True).stdout)


def measured_p95_ms(folder: Path) -> float:
    """By the customers' own clocks. One that got no answer counts as the slowest."""
    seconds = sorted(took or math.inf for took in json.loads((folder / "truth.json").read_text())["seconds"])
    return float(1000 * seconds[int(0.95 * len(seconds))])


def row(gpublame: str, stack: str, healthy: Path, load: int, replicas: dict[str, int], measured: float) -> str:
    # gpublame names a model after its service, its task or the steps of its ensemble.
    models = [model["model"] for model in plan(gpublame, healthy, "--load=1")["models"]]
    flags = [f"--replicas={name}={count}" for model, count in replicas.items() for name in models if model in name]
    predicted = plan(gpublame, healthy, f"--load={load}", *flags)["predicted"]
    cells = [stack, f"{load}", ", ".join(map(str, replicas.values()))]
    if predicted["overloaded"]:
        cells += ["overloaded", "", f"{measured:.0f}", ""]
    else:
        p95, (low, high) = predicted["p95_ms"], predicted["interval"]["p95_ms"]
        cells += [f"{p95:.0f}", f"{low:.0f} to {high or math.inf:.0f}", f"{measured:.0f}", f"{p95 / measured - 1:+.0%}"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.stacks.forecast", description=__doc__)
    parser.add_argument("gpublame", type=Path, help="the binary")
    parser.add_argument("stack", choices=STACKS)
    parser.add_argument("folder", type=Path, help="where the runs are kept; those that it has are not made again")
    options = parser.parse_args()
    gpublame, stack, folder = str(options.gpublame.absolute()), options.stack, options.folder.resolve()
    # An orderly exit stops the stack.
    isolate()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit("Stopped."))

    for seed, (load, replicas) in enumerate([(1, TODAY), *QUESTIONS]):
        run(gpublame, stack, load, replicas, folder / str(seed), seed)
    print(f"| Stack | Load | Replicas of {', '.join(TODAY)} | Predicted P95, ms | Its interval | Measured | Error |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for seed, (load, replicas) in enumerate(QUESTIONS, 1):
        print(row(gpublame, stack, folder / "0", load, replicas, measured_p95_ms(folder / str(seed))))


if __name__ == "__main__":
    main()
