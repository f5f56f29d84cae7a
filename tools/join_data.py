"""Measures how much data a replica needs to find its GPU by behaviour, on simulated traffic.

Usage: join_data.py GPUBLAME [--seeds N]

Each run is imported with its labels, which gives the truth, and without them. It is then imported
without the samples of every second GPU, whose replicas must not take a neighbour's.
"""

import argparse
import gzip
import json
import tempfile
from collections import Counter
from pathlib import Path

from accuracy import Store

INTERVALS = [1, 15, 30]
MINUTES = [1, 2, 5, 10, 20, 40]
VERIFICATIONS_A_MINUTE = 45
CALLS = "select gpu from calls order by start, trace_id, model"


def gpus_of_calls(binary: str, folder: Path, traces: str, samples: str) -> list[str | None]:
    folder.mkdir()
    (folder / "input").write_text(traces + samples)
    store = Store(binary, folder / "store")
    store.run("import", str(folder / "input"))
    return [row["gpu"] for row in store.rows("sql", CALLS)]


def without_odd_gpus(samples: str) -> str:
    requests = [json.loads(line) for line in samples.splitlines()]
    odd = {"key": "gpu", "value": {"stringValue": "1"}}
    kept = [
        gpu for request in requests for gpu in request["resourceMetrics"] if odd not in gpu["resource"]["attributes"]
    ]
    return json.dumps({"resourceMetrics": kept}) + "\n"


def measure(binary: str, interval: int, minutes: int, seed: int) -> Counter[str]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        Store(binary, folder / "unused").run(
            *("simulate", "--healthy", "--style=bare", "--start=2026-03-10T08:00:00Z", f"--out={folder}"),
            *(f"--seed={seed}", f"--gpu-interval={interval}", f"--duration={minutes}m"),
            f"--verifications={VERIFICATIONS_A_MINUTE * minutes}",
        )
        traces, samples = (
            gzip.decompress((folder / f"{name}.jsonl.gz").read_bytes()).decode() for name in ("traces", "gpu")
        )
        truth = gpus_of_calls(binary, folder / "labelled", traces, samples)
        traces, samples = traces.replace('"gpu.index"', '"process.pid"'), samples.replace("gpu-node", "other-name")
        found = gpus_of_calls(binary, folder / "all", traces, samples)
        of_half = gpus_of_calls(binary, folder / "half", traces, without_odd_gpus(samples))
    return Counter(
        calls=len(truth),
        right=sum(gpu == true for gpu, true in zip(found, truth, strict=True)),
        wrong=sum(gpu not in (None, true) for gpu, true in zip(found + of_half, truth * 2, strict=True)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--seeds", type=int, default=3)
    flags = parser.parse_args()
    print("| Samples every |", " | ".join(f"{minutes} min" for minutes in MINUTES), "| On a wrong GPU |")
    print("|---|" + "--:|" * (len(MINUTES) + 1))
    for interval in INTERVALS:
        runs = [
            [measure(flags.binary, interval, minutes, seed + 1) for seed in range(flags.seeds)] for minutes in MINUTES
        ]
        sums = [sum(own, Counter[str]()) for own in runs]
        shares = " | ".join(f"{own['right'] / own['calls']:.0%}" for own in sums)
        print(f"| {interval} s | {shares} | {sum(own['wrong'] for own in sums)} calls |", flush=True)


if __name__ == "__main__":
    main()
