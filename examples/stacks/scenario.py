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
    """A fault and the right answer for it. What is not known is None.

    `place` is a part of the name of what is to blame, if that is no model. `freezes` is a program that gets SIGSTOP.
    """

    name: str
    models: tuple[str, ...] = ()
    place: str | None = None
    cause: str | None = None
    replica: str | None = None
    gpu: str | None = None
    freezes: str | None = None


SLOW_REPLICA = Fault("slow_replica", ("ocr",), cause="thermal_throttle", replica=FLEET[1].name, gpu=FLEET[1].gpu)
SURGE = Fault("surge", ("ocr", "liveness"), cause="saturation")
SLOW_VENDOR = Fault("slow_vendor", place="/screen", cause="not_gpu")
HANGS = Fault("hangs", ("face_match",))
ROW_LOCK = Fault("row_lock", place="UPDATE", cause="not_gpu")
FROZEN_GATEWAY = Fault("frozen_gateway", place="gateway", cause="not_gpu", freezes="gateway-0")
FROZEN_BROKER = Fault("frozen_broker", place="rabbitmq", cause="not_gpu", freezes="rabbitmq")
FROZEN_WORKER = Fault("frozen_worker", ("face_match",), cause="not_gpu", freezes=FLEET[4].name)

# Each stack meets a slow replica and a slow vendor, and these too.
OWN_FAULTS = {"node": [ROW_LOCK, FROZEN_GATEWAY], "rabbitmq": [SURGE, FROZEN_BROKER], "temporal": [FROZEN_WORKER]}
USUAL_FAULTS = [SURGE, HANGS]
FAULTS = {
    fault.name: fault for own in [[SLOW_REPLICA, SLOW_VENDOR], USUAL_FAULTS, *OWN_FAULTS.values()] for fault in own
}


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


def full_script(stack: str) -> Script:
    """Each fault lasts long enough to be scored, and its backlog drains before the next."""
    script: Script = [(90, None)]
    for fault in [SLOW_REPLICA, SLOW_VENDOR, *OWN_FAULTS.get(stack, USUAL_FAULTS)]:
        script += [(12 if fault == SURGE else 20, fault), (30, None)]
    return script


def short_script(stack: str) -> Script:
    """The stack's own faults each happen once. That shows that it runs, and is too little to score."""
    faults = [fault for fault in OWN_FAULTS.get(stack, [SLOW_REPLICA]) if fault != SURGE]
    return [(6, None), *[(4, fault) for fault in faults]]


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
