"""Holds `plan` against the simulator, which batches calls, sends bursts and can share GPUs.

A plan is made from one simulated hour. The simulator then runs the hour that was asked about, with
another seed, on the cluster that it sizes for that load.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from accuracy import Row, Store

SCENARIO = ["--healthy", "--start=2026-03-10T09:00:00Z", "--duration=1h"]
VERIFICATIONS = 6000
FIGURES = ["p50_ms", "p95_ms", "p99_ms"]
# The simulator's flags, and the loads that are asked about. A plan gives each added replica a GPU
# of its own, so a cluster that shares them is only asked to shrink or stay.
CLUSTERS = {
    "One kind of card": (["--same-cards"], [0.5, 2, 3]),
    "Two models share GPUs": (["--shared-gpus"], [0.5, 0.9, 1]),
    "Other cards than planned": ([], [0.5, 2, 3]),
}


def ask(store: Store, *arguments: str) -> Any:
    return json.loads(store.run(*arguments, "--format=json"))


def trial(seen: Store, load: float, flags: list[str]) -> tuple[Row, Row]:
    """What was predicted, and what happened."""
    with tempfile.TemporaryDirectory() as folder:
        real = Store(seen.binary, Path(folder))
        real.run("simulate", *SCENARIO, *flags, f"--verifications={int(load * VERIFICATIONS)}")
        replicas = [f"--replicas={row['model']}={row['replicas']}" for row in ask(real, "plan", "--load=1")["models"]]
        return ask(seen, "plan", f"--load={load}", *replicas)["predicted"], ask(real, "analyze")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--seeds", type=int, default=4)
    options = parser.parse_args()

    print("| Cluster | Questions | P50 | P95 | P99 | Breach rate, in points | P95 within its interval |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for title, (flags, loads) in CLUSTERS.items():
        trials: list[tuple[Row, Row]] = []
        for seed in range(1, options.seeds + 1):
            with tempfile.TemporaryDirectory() as folder:
                seen = Store(options.binary, Path(folder))
                seen.run("simulate", *SCENARIO, *flags, f"--verifications={VERIFICATIONS}", f"--seed={seed}")
                trials += [trial(seen, load, [*flags, f"--seed={1000 + seed}"]) for load in loads]
        errors = [[100 * abs(plan[name] / real[name] - 1) for plan, real in trials] for name in FIGURES]
        cells = [f"{median(own):.1f}% ({max(own):.1f}%)" for own in errors]
        points = [100 * abs(plan["breach_rate"] - real["breach_rate"]) for plan, real in trials]
        ranges = [(plan["interval"]["p95_ms"], real["p95_ms"]) for plan, real in trials]
        within = sum(low <= real <= (high or real) for (low, high), real in ranges)
        print(
            "|",
            title,
            "|",
            len(trials),
            "|",
            " | ".join(cells),
            f"| {median(points):.2f} ({max(points):.2f}) | {within} |",
        )


if __name__ == "__main__":
    main()
