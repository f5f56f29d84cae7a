"""Scores gpublame on its own simulator's faults, beside the naive method.

Usage: accuracy.py GPUBLAME [--seeds N] [--mistakes]

A breach has a label when a second run of the same requests without faults cures it, and one stage
accounts for the gain. Each fault with five labelled breaches or more weighs the same.
"""

import argparse
import json
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

Row = dict[str, Any]

SCENARIO = ["--verifications", "16000", "--duration", "2h", "--start", "2026-03-10T08:00:00Z"]
TELEMETRY = {
    "Phase spans; all GPU fields every second": [],
    "Triton; dcgm-exporter's defaults": ["--style=triton", "--gpu-fields=dcgm-defaults", "--gpu-interval=30"],
    "One span a call; nvidia-smi every 2 s": ["--style=bare", "--gpu-fields=basic", "--gpu-interval=2"],
    "Phase spans; a tenth of the traces": ["--sample-rate=0.1"],
}
LEAST_LABELS = 5

STAGES = """
select s.trace_id, s.name as stage, sum(s.duration_ms) as ms
from spans s join (select trace_id, span_id from spans where parent_span_id is null and duration_ms > 8000) r
on s.trace_id = r.trace_id and s.parent_span_id = r.span_id group by s.trace_id, s.name
"""
CALLS = """
select c.trace_id, c.stage, c.duration_ms, c.util_pct, c.temp_c, c.vram_used_mib / g.total as fullness
from calls c left join (select gpu, max(vram_total_mib) as total from gpu_samples group by gpu) g on c.gpu = g.gpu
where c.breach order by c.duration_ms
"""


@dataclass
class Store:
    """A store, and the binary that reads it."""

    binary: str
    folder: Path

    def run(self, *arguments: str) -> str:
        command = [self.binary, *arguments, "--store", str(self.folder)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def rows(self, *arguments: str) -> list[Row]:
        return [json.loads(line) for line in self.run(*arguments, "--format", "jsonl").splitlines()]


def naive_cause(call: Row | None) -> str:
    """Fixed thresholds on the GPU sample nearest to the call."""
    if call is None:
        return "not_gpu"
    if call["util_pct"] is None:
        return "unknown"
    if call["temp_c"] >= 83:
        return "thermal_throttle"
    if call["fullness"] >= 0.9:
        return "vram_pressure"
    return "saturation" if call["util_pct"] >= 90 else "not_gpu"


def naive(store: Store) -> dict[str, Row]:
    """Today's habit: take the longest stage, and compare its GPU with fixed thresholds."""
    calls = {(call["trace_id"], call["stage"]): call for call in store.rows("sql", CALLS)}
    longest = {row["trace_id"]: row["stage"] for row in sorted(store.rows("sql", STAGES), key=lambda row: row["ms"])}
    return {
        trace: {"stage": stage, "cause": naive_cause(calls.get((trace, stage)))} for trace, stage in longest.items()
    }


def grade(truth: Row, answers: dict[str, Row], mistakes: Counter[str]) -> Iterator[dict[str, float]]:
    """The marks of each fault. Breaches that sampling left out have no answer, and do not count."""
    marks: dict[int, list[dict[str, bool]]] = defaultdict(list)
    for trace, label in truth["labels"].items():
        if (answer := answers.get(trace)) is None:
            continue
        fault = truth["faults"][label["fault"]]
        stage = answer["stage"] == label["stage"]
        right = stage and answer["cause"] == fault["cause"]
        sure = answer.get("confidence") == "high"
        declined = stage and not right and answer["cause"] == "unknown"
        marks[label["fault"]].append(
            {"stage": stage, "cause": right, "declined": declined, "sure": sure, "sure and wrong": sure and not right}
        )
        if not right:
            mistakes[f"{fault['kind']}: {label['stage']} taken for {answer['stage']}/{answer['cause']}"] += 1
    for own in marks.values():
        if len(own) >= LEAST_LABELS:
            yield {name: mean(mark[name] for mark in own) for name in own[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--seeds", type=int, default=6, help="how many runs; every second one has shared GPUs")
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--mistakes", action="store_true", help="list gpublame's commonest mistakes")
    options = parser.parse_args()

    print("| Telemetry | Faults | Stage | Stage and cause | Naive | Said unknown | High confidence | High and wrong |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for title, flags in TELEMETRY.items():
        ours: list[dict[str, float]] = []
        theirs: list[dict[str, float]] = []
        mistakes: Counter[str] = Counter()
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            with tempfile.TemporaryDirectory() as folder:
                store, truth_file = Store(options.binary, Path(folder, "store")), Path(folder, "truth.json")
                shared = ["--shared-gpus"] if seed % 2 == 0 else []
                store.run("simulate", *SCENARIO, *flags, *shared, f"--seed={seed}", f"--truth={truth_file}")
                truth = json.loads(truth_file.read_text())
                ours += grade(truth, {row["trace_id"]: row for row in store.rows("breaches")}, mistakes)
                theirs += grade(truth, naive(store), Counter())
        columns = [(ours, "stage"), (ours, "cause"), (theirs, "cause")]
        columns += [(ours, name) for name in ("declined", "sure", "sure and wrong")]
        figures = " | ".join(f"{mean(fault[name] for fault in faults):.1%}" for faults, name in columns)
        print(f"| {title} | {len(ours)} | {figures} |", flush=True)
        for mistake, count in mistakes.most_common(8 if options.mistakes else 0):
            print(f"    {count:5} {mistake}")


if __name__ == "__main__":
    main()
