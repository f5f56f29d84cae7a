"""Kills each command that writes at random moments, and checks the store: kills.py GPUBLAME [--kills N] [--seed S]

No acknowledged row may be lost, and none may count twice. The seed fixes the moments, as far as a
scheduler lets it. A kill leaves the page cache whole, so lost power is the store's own tests' to model.
"""

import argparse
import http.client
import itertools
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

TRACES_A_REQUEST = 20
SENDERS = 4
START_S = 1_773_133_200


def request(number: int) -> bytes:
    """Each request has traces of its own. They lie in three days."""
    spans: list[dict[str, Any]] = []
    for trace in range(number * TRACES_A_REQUEST + 1, (number + 1) * TRACES_A_REQUEST + 1):
        start = (START_S + number % 3 * 86_400) * 10**9 + trace * 10**7
        both = {"traceId": f"{trace:032x}", "startTimeUnixNano": start, "endTimeUnixNano": start + 10**6}
        model = [{"key": "kyc.model", "value": {"stringValue": "ocr"}}]
        spans.append({**both, "spanId": "1" * 16, "name": "verify"})
        spans.append({**both, "spanId": "2" * 16, "parentSpanId": "1" * 16, "name": "read", "attributes": model})
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}).encode() + b"\n"


class Trial:
    def __init__(self, binary: str, folder: Path, kills: int, seed: int) -> None:
        self.binary, self.folder, self.kills, self.random = binary, folder, kills, random.Random(seed)
        self.store = folder / "store"

    def start(self, *arguments: str) -> subprocess.Popen[str]:
        command = [self.binary, *arguments, "--store=store"]
        return subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def run(self, *arguments: str) -> str:
        process = self.start(*arguments)
        out, err = process.communicate()
        expect(process.returncode == 0 and "partial" not in err, f"{arguments[0]} said: {err}")
        return out

    def timed(self, *arguments: str) -> float:
        began = time.monotonic()
        self.run(*arguments)
        return time.monotonic() - began

    def kill_within(self, seconds: float, *arguments: str) -> bool:
        """Whether it was still running."""
        process = self.start(*arguments)
        time.sleep(self.random.uniform(0, seconds))
        process.kill()
        _, err = process.communicate()
        expect(process.returncode <= 0, f"{arguments[0]} said: {err}")
        return process.returncode < 0

    def repeat(self, attempt: Callable[[], bool]) -> None:
        """Until so many kills have hit a running command."""
        for _ in range(self.kills):
            while not attempt():
                pass

    def check(self, acknowledged: set[int], sent: set[int]) -> None:
        rows = self.run("sql", "select trace_id, count(*) from spans group by 1", "--format=csv").split()[1:]
        stored = {int(row[:32], 16) - 1: int(row[33:]) for row in rows}
        for number in acknowledged:
            own = range(number * TRACES_A_REQUEST, (number + 1) * TRACES_A_REQUEST)
            expect(all(stored.get(trace) == 2 for trace in own), f"request {number} is lost or counts twice")
        expect({trace // TRACES_A_REQUEST for trace in stored} <= sent, "the store has rows that nobody sent")
        if acknowledged == sent:
            found = json.loads(self.run("analyze", "--format=json"))["verifications"]
            expect(found == len(sent) * TRACES_A_REQUEST, f"analyze counts {found} of {len(sent)} requests")

    def fill(self, pieces: int) -> set[int]:
        """Imports pieces that overlap, each into files of its own."""
        for piece in range(pieces):
            (self.folder / "piece").write_bytes(b"".join(map(request, range(10 * piece, 10 * piece + 15))))
            self.run("import", "piece")
        return set(range(10 * pieces + 5))

    def copy(self, source: str, target: str) -> None:
        shutil.rmtree(self.folder / target, ignore_errors=True)
        shutil.copytree(self.folder / source, self.folder / target)


def expect(holds: bool, otherwise: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {otherwise}")


def kill_serve(trial: Trial) -> None:
    (trial.folder / "config.toml").write_text('[serve]\nflush_interval = "50ms"')
    serve = ["serve", "--config=config.toml", "--grpc=127.0.0.1:0", "--http=127.0.0.1:0"]
    fresh, unanswered = itertools.count(), deque[int]()
    acknowledged: set[int] = set()

    def send(address: str) -> None:
        """As an SDK does, it sends again what got no answer."""
        connection = http.client.HTTPConnection(address)
        while True:
            try:
                number = unanswered.popleft()
            except IndexError:
                number = next(fresh)
            try:
                connection.request("POST", "/v1/traces", request(number), {"Content-Type": "application/json"})
                answer = connection.getresponse()
                answer.read()
            except (OSError, http.client.HTTPException):
                return unanswered.append(number)
            (acknowledged.add if answer.status == 200 else unanswered.append)(number)

    for kill in range(trial.kills):
        if kill % 20 == 0:
            shutil.rmtree(trial.store, ignore_errors=True)
            acknowledged.clear()
        # First one while it may be replaying its log.
        trial.kill_within(0.03, *serve)
        server = trial.start(*serve)
        assert server.stderr
        address = next(found[1] for line in server.stderr if (found := re.search(r"HTTP on (\S+)", line)))
        senders = [threading.Thread(target=send, args=(address,)) for _ in range(SENDERS)]
        for sender in senders:
            sender.start()
        time.sleep(trial.random.uniform(0.02, 0.25))
        server.kill()
        server.communicate()
        for sender in senders:
            sender.join()
        trial.check(acknowledged, acknowledged | set(unanswered))
    expect(bool(acknowledged), "nothing was acknowledged")


def kill_import(trial: Trial) -> None:
    before, everything = trial.fill(1), set(range(150))
    trial.copy("store", "before")
    (trial.folder / "all").write_bytes(b"".join(map(request, everything)))
    seconds = trial.timed("import", "all")

    def attempt() -> bool:
        trial.copy("before", "store")
        was_running = trial.kill_within(seconds, "import", "all")
        trial.check(before, everything)
        trial.run("import", "all")
        trial.check(everything, everything)
        return was_running

    trial.repeat(attempt)


def kill_compact(trial: Trial) -> None:
    everything = trial.fill(10)
    trial.copy("store", "before")
    seconds = trial.timed("compact")

    def attempt() -> bool:
        trial.copy("before", "store")
        was_running = trial.kill_within(seconds, "compact")
        trial.check(everything, everything)
        trial.run("compact")
        trial.check(everything, everything)
        expect(len(list(trial.store.glob("spans/*/*/*.parquet"))) == 3, "an hour is left with several files")
        return was_running

    trial.repeat(attempt)


def kill_nightly(trial: Trial) -> None:
    everything, nightly, out = trial.fill(2), ["nightly", "--date=2026-03-12", "--out=out"], trial.folder / "out"
    trial.copy("store", "before")
    seconds = trial.timed(*nightly)

    def published() -> dict[str, tuple[int, list[str]]]:
        def summary(day: Path) -> tuple[int, list[str]]:
            whole = [page.name for page in day.glob("*.html") if page.read_text().rstrip().endswith("</html>")]
            return json.loads((day / "report.json").read_text())["verifications"], sorted(whole)

        return {day.name: summary(day) for day in out.glob("2*")}

    right = published()

    def attempt() -> bool:
        # Otherwise it has a published day to replace.
        if trial.random.random() < 0.5:
            trial.copy("before", "store")
            shutil.rmtree(out)
        was_running = trial.kill_within(seconds, *nightly)
        expect(all(right[date] == day for date, day in published().items()), "a day is published in part")
        trial.check(everything, everything)
        trial.run(*nightly)
        expect(published() == right and (out / "index.html").exists(), "the next run did not mend it")
        return was_running

    trial.repeat(attempt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    for kill in (kill_serve, kill_import, kill_compact, kill_nightly):
        with tempfile.TemporaryDirectory() as folder:
            kill(Trial(str(arguments.binary.resolve()), Path(folder), arguments.kills, arguments.seed))
        print(f"{kill.__name__.removeprefix('kill_')}: {arguments.kills} kills, nothing lost or doubled", flush=True)


if __name__ == "__main__":
    main()
