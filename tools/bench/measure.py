"""What a process cost, and how a figure is printed."""

import os
import re
import subprocess
import threading
import time
from collections.abc import Sequence
from pathlib import Path

ROUNDS = 3


class Process:
    """Its peak memory is read from /proc, because `ru_maxrss` includes that of the parent."""

    def __init__(self, command: Sequence[object], log: Path, env: dict[str, str] | None = None) -> None:
        self.log, self.peak_mib, self.seconds, self.cpu_seconds = log, 0.0, 0.0, 0.0
        self.began = time.perf_counter()
        with log.open("w") as file:
            self.child = subprocess.Popen(
                list(map(str, command)), stdout=file, stderr=file, env=os.environ | (env or {})
            )
        threading.Thread(target=self.watch, daemon=True).start()

    def mib(self, field: str) -> float:
        try:
            found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{self.child.pid}/status").read_text())
        except OSError:
            return 0.0
        return int(found[1]) / 1024 if found else 0.0

    def watch(self) -> None:
        while self.child.returncode is None:
            self.peak_mib = max(self.peak_mib, self.mib("VmHWM"))
            time.sleep(0.05)

    def wait(self) -> "Process":
        _, status, usage = os.wait4(self.child.pid, 0)
        self.seconds, self.cpu_seconds = time.perf_counter() - self.began, usage.ru_utime + usage.ru_stime
        self.child.returncode = os.waitstatus_to_exitcode(status)
        if self.child.returncode:
            raise SystemExit(f"{self.child.args!r} failed: {self.log.read_text()[-2000:]}")
        return self

    def stop(self) -> "Process":
        self.child.terminate()
        return self.wait()


class Bench:
    """The binary, and a folder whose simulated inputs are kept for the next run."""

    def __init__(self, binary: Path, folder: Path) -> None:
        self.binary, self.folder = binary, folder
        folder.mkdir(parents=True, exist_ok=True)

    def run(self, *arguments: object) -> Process:
        return Process([self.binary, *arguments], self.folder / "run.log").wait()

    def make(self, name: str, flag: str, *commands: Sequence[object]) -> Path:
        """Runs commands that write to the path after `flag`, unless an earlier run has."""
        path, unfinished = self.folder / name, self.folder / f"unfinished-{name}"
        if not path.exists():
            for command in commands:
                self.run(*command, flag, unfinished)
            unfinished.rename(path)
        return path


def show(work: str, ours: str, peer: str = "") -> None:
    print(f"{work:<54}{ours:<30}{peer}", flush=True)
