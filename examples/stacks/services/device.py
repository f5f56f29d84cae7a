"""Stands in for a GPU and its models: a model is a sleep, and the time slept is logged.

The working folder is the run's. A fault is on while a file of its name is in `faults/`.
"""

import fcntl
import os
import random
import time
from pathlib import Path

from ..scenario import HANGS, SLOW_REPLICA, SLOWDOWN, Fault

SECONDS = {"ocr": 0.25, "ocr_detect": 0.05, "ocr_recognise": 0.2, "liveness": 0.15, "face_match": 0.06}
HANG_SECONDS, HANG_SHARE = 2.5, 0.2
# Every sleep takes this many times as long.
PACE = float(os.environ["PACE"])
# Callers give up on face match after this many seconds, and try again.
PATIENCE = 1.5 * PACE


def is_on(fault: Fault) -> bool:
    return Path("faults", fault.name).exists()


def hang_seconds(model: str) -> float:
    """How long this call is stuck before it reaches the GPU."""
    return HANG_SECONDS if model in HANGS.models and is_on(HANGS) and random.random() < HANG_SHARE else 0


def infer(model: str, batch: int = 1) -> None:
    replica = os.environ["REPLICA"]
    with Path("busy", replica).open("a") as log:
        # The steps of an ensemble are separate processes, which take turns on their one GPU.
        fcntl.flock(log, fcntl.LOCK_EX)
        seconds = PACE * SECONDS[model] * (0.3 + 0.7 * batch) * random.lognormvariate(0, 0.1)
        if replica == SLOW_REPLICA.replica and is_on(SLOW_REPLICA):
            seconds *= SLOWDOWN
        start = time.time()
        time.sleep(seconds)
        print(start, time.time(), file=log)
