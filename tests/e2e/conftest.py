"""The binary, a store for each test, and servers that end with the test."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
import uuid
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BINARY = os.environ.get("GPUBLAME", str(ROOT / "target/debug/gpublame"))
os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1,localhost"


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing; see tools/programs.sh")


def program(name):
    return shutil.which(name) or missing(name)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def fetch(url, body=None, headers=None):
    with urllib.request.urlopen(urllib.request.Request(url, body, headers or {}), timeout=60) as answer:
        return answer.read().decode()


def eventually(check, what="it"):
    """The first true result. The limit only ends a hang."""
    deadline = time.monotonic() + 90
    while True:
        try:
            if result := check():
                return result
        except OSError as error:
            result = error
        assert time.monotonic() < deadline, f"{what} never happened; last: {result}"
        time.sleep(0.2)


# The name and the factor that dcgm-exporter 4.9 has for each of the older DCGM_FI_DEV_ fields.
RENAMED = {
    "GPU_UTIL": ("GPU_UTIL_RATIO", 0.01),
    "FB_USED": ("FB_USED_BYTES", 2**20),
    "FB_FREE": ("FB_FREE_BYTES", 2**20),
    "GPU_TEMP": ("GPU_TEMP_CELSIUS", 1),
    "SM_CLOCK": ("SM_CLOCK_HERTZ", 1e6),
    "XID_ERRORS": ("XID_ERROR", 1),
    "THERMAL_VIOLATION": ("GPU_THERMAL_THROTTLE_SECONDS_TOTAL", 1e-9),
    "POWER_VIOLATION": ("GPU_POWER_THROTTLE_SECONDS_TOTAL", 1e-9),
}
CLOCK_EVENTS = {2: "clocks_setting", 4: "power_cap", 8: "hw_slowdown", 32: "sw_thermal"}


def dcgm_series(version, field, labels, value):
    """A reading in the older units, as the series and the value that this version of the exporter gives."""
    if version == "4.8":
        return f"DCGM_FI_DEV_{field}{{{labels}}}", value
    labels = labels.replace("Hostname=", "hostname=")
    if field == "CLOCKS_EVENT_REASONS":
        event = f',clock_event="{CLOCK_EVENTS[value]}"' if value else ""
        return f'DCGM_EXP_CLOCK_EVENTS_COUNT{{{labels},window_size_in_ms="10000"{event}}}', 2 if value else 0
    name, factor = RENAMED[field]
    return f"DCGM_FI_DEV_{name}{{{labels}}}", value * factor


class Sandbox:
    def __init__(self, folder):
        self.folder, self.processes = folder, []
        self.env = {**os.environ, "GPUBLAME_STORE": str(folder / "store")}

    def attempt(self, *arguments):
        command = [BINARY, *map(str, arguments)]
        return subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True)

    def run(self, *arguments):
        done = self.attempt(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--format", "json"))

    def count(self, table):
        return self.json("sql", f"select count(*) as n from {table}")[0]["n"]

    def configure(self, toml):
        (self.folder / "config.toml").write_text(toml)
        self.env["GPUBLAME_CONFIG"] = str(self.folder / "config.toml")

    def start(self, *command):
        """Starts a program. What it says is in the file `log` of the result."""
        log = self.folder / f"{Path(command[0]).name}-{len(self.processes)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(map(str, command), cwd=self.folder, env=self.env, stdout=file, stderr=file)
        process.log = log
        self.processes.append(process)
        return process

    def serve(self, *flags):
        server = self.start(BINARY, "serve", "--grpc=127.0.0.1:0", "--http=127.0.0.1:0", *flags)
        found = eventually(lambda: re.search(r"gRPC on (\S+), HTTP on (\S+)\n", server.log.read_text()))
        server.grpc, server.http = found.groups()
        return server

    def prometheus(self, config, *flags):
        (self.folder / "prometheus.yml").write_text(json.dumps(config))
        address = f"127.0.0.1:{free_port()}"
        own = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}"]
        self.start(program("prometheus"), *own, *flags)
        eventually(lambda: fetch(f"http://{address}/-/ready"))
        return f"http://{address}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes):
            process.kill()
            process.wait()


@pytest.fixture
def sandbox(tmp_path):
    with Sandbox(tmp_path) as made:
        yield made


@pytest.fixture
def bucket(sandbox):
    if "TEST_BUCKET" not in os.environ:
        missing("an S3 server")
    sandbox.env["GPUBLAME_STORE"] = f"{os.environ['TEST_BUCKET']}/{uuid.uuid4().hex}"
    return sandbox


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """The bundled sample, imported. Tests only read it."""
    with Sandbox(tmp_path_factory.mktemp("sample")) as made:
        made.run("import", *ROOT.glob("sample-data/*.gz"))
        yield made
