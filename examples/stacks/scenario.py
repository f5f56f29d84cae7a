"""The fleet, the faults, and when each thing happens."""

import random
import uuid
from dataclasses import dataclass

BUDGET_SECONDS = 1.5
# These are verifications a second. OCR can serve about eight, or ten in batches.
USUAL_RATE, SURGE_RATE = 3, 13
SLOWDOWN = 6


@dataclass(frozen=True)
class Replica:
    model: str
    name: str

    @property
    def gpu(self) -> str:
        return f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, self.name)}"


FLEET = [
    Replica("ocr", "ocr-0"),
    Replica("ocr", "ocr-1"),
    Replica("liveness", "liveness-0"),
    Replica("liveness", "liveness-1"),
    Replica("face_match", "face-match-0"),
]


@dataclass(frozen=True)
class Setup:
    """The replicas, the usual verifications a second, and how many times as long every sleep takes."""

    fleet: tuple[Replica, ...] = tuple(FLEET)
    rate: float = USUAL_RATE
    pace: float = 1


@dataclass(frozen=True)
class Fault:
    """A fault and the right answer for it. What is not known is None."""

    name: str
    models: tuple[str, ...] = ()
    route: str | None = None
    cause: str | None = None
    replica: str | None = None
    gpu: str | None = None


SLOW_REPLICA = Fault("slow_replica", ("ocr",), cause="thermal_throttle", replica=FLEET[1].name, gpu=FLEET[1].gpu)
SURGE = Fault("surge", ("ocr", "liveness"), cause="saturation")
SLOW_VENDOR = Fault("slow_vendor", route="/screen", cause="not_gpu")
HANGS = Fault("hangs", ("face_match",))
FAULTS = {fault.name: fault for fault in (SLOW_REPLICA, SURGE, SLOW_VENDOR, HANGS)}


@dataclass(frozen=True)
class Stretch:
    """A stretch of the run, in seconds since the epoch."""

    since: float
    until: float
    fault: str | None

    def holds(self, moment: float) -> bool:
        return self.since <= moment < self.until


# A script gives the seconds that each stretch lasts, and its fault. It starts healthy.
Script = list[tuple[float, Fault | None]]
SHORT: Script = [(20, None), (12, SLOW_REPLICA), (8, None), (6, SLOW_VENDOR), (3, None)]
FULL: Script = [
    (90, None),
    (25, SLOW_REPLICA),
    (30, None),
    (12, SURGE),
    (35, None),
    (15, SLOW_VENDOR),
    (20, None),
    (25, HANGS),
    (20, None),
]


def timeline(script: Script, start: float) -> list[Stretch]:
    stretches = []
    for seconds, fault in script:
        stretches.append(Stretch(start, start + seconds, fault.name if fault else None))
        start += seconds
    return stretches


def arrivals(stretch: Stretch, usual_rate: float, chance: random.Random) -> list[float]:
    """Random moments, as many as the stretch's rate gives."""
    rate = SURGE_RATE if stretch.fault == SURGE.name else usual_rate
    return [chance.uniform(stretch.since, stretch.until) for _ in range(round(rate * (stretch.until - stretch.since)))]
