"""Starts programs on loopback, waits until they are ready, and stops them all."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

HOST = "127.0.0.1"
START_SECONDS, STOP_SECONDS = 180, 15
# Programs inherit nothing else, so no proxy, config, exporter or cloud detector of the user's applies.
ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "PYTHONPATH": str(Path(__file__).parents[1]),
}


class Processes:
    """The programs of one run. They work in its folder, and write to `logs/NAME.log`."""

    def __init__(self, folder: Path, env: dict[str, str]) -> None:
        self.folder = folder
        self.env = ENVIRONMENT | env
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        self.starting: list[tuple[subprocess.Popen[bytes], Path, str]] = []
        self.ports: set[int] = set()

    def free_port(self) -> int:
        while True:
            with socket.create_server((HOST, 0)) as listener:
                port: int = listener.getsockname()[1]
            if port not in self.ports:
                self.ports.add(port)
                return port

    def start(self, name: str, command: list[str], env: dict[str, str], *, ready: str) -> None:
        """Starts a program that says the words `ready` once it is."""
        if not shutil.which(command[0], path=self.env["PATH"]):
            sys.exit(f"{command[0]} is not on the PATH; see tools/programs.sh.")
        log = self.folder / "logs" / f"{name}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                command, cwd=self.folder, env=self.env | env, stdout=file, stderr=file, start_new_session=True
            )
        self.running[name] = process
        self.starting.append((process, log, ready))

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.starting:
            process, log, ready = self.starting.pop()
            while ready not in (said := log.read_text()):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{log.stem} did not start:\n{said}")
                time.sleep(0.1)

    def send(self, name: str, number: signal.Signals) -> None:
        """Sends a signal to a program and its children."""
        os.killpg(self.running[name].pid, number)

    def stop(self) -> None:
        for process in self.running.values():
            process.terminate()
        deadline = time.monotonic() + STOP_SECONDS
        try:
            for process in self.running.values():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(deadline - time.monotonic())
        finally:
            # Celery and Triton have children, which are in their parent's group.
            for process in self.running.values():
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
