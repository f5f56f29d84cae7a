"""Writes a stand-in for nvidia-smi's CSV log, which names no pod, service or process.

Utilisation is the share of the last second that a replica really was busy. All else is simulated.
"""

from datetime import UTC, datetime
from pathlib import Path

from .scenario import SLOW_REPLICA, SLOWDOWN, Replica, Stretch

HEADER = (
    "timestamp, uuid, index, name, utilization.gpu [%], memory.used [MiB], memory.total [MiB], temperature.gpu, "
    "power.draw [W], clocks.current.sm [MHz], clocks_throttle_reasons.active"
)
FULL_CLOCK, THERMAL_SLOWDOWN = 1695, 0x20


def readings(busy: float, is_hot: bool) -> str:
    heat, clock, reasons = (91, FULL_CLOCK // SLOWDOWN, THERMAL_SLOWDOWN) if is_hot else (48 + 22 * busy, FULL_CLOCK, 0)
    return f"{100 * busy:.0f} %, 5200 MiB, 23028 MiB, {heat:.0f}, {55 + 70 * busy:.2f} W, {clock} MHz, {reasons:#018x}"


def write(folder: Path, fleet: tuple[Replica, ...], stretches: list[Stretch], until: float) -> None:
    hot = [stretch for stretch in stretches if stretch.fault == SLOW_REPLICA.name]
    logs = [(folder / "busy" / replica.name).read_text().splitlines() for replica in fleet]
    work = [[tuple(map(float, line.split())) for line in log] for log in logs]
    lines = [HEADER]
    for second in range(int(stretches[0].since), int(until) + 2):
        stamp = datetime.fromtimestamp(second, UTC).strftime("%Y/%m/%d %H:%M:%S.000")
        for index, replica in enumerate(fleet):
            busy = sum(max(0, min(end, second) - max(start, second - 1)) for start, end in work[index])
            is_hot = replica.name == SLOW_REPLICA.replica and any(stretch.holds(second) for stretch in hot)
            lines.append(f"{stamp}, {replica.gpu}, {index}, Simulated GPU, {readings(busy, is_hot)}")
    (folder / "smi.csv").write_text("\n".join(lines) + "\n")
