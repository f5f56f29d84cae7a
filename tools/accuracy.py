"""Scores gpublame on its own simulator's faults, beside the naive method.

Usage: accuracy.py GPUBLAME [--seeds N] [--only WORD] [--mistakes]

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
from datetime import datetime, timedelta
from pathlib import Path
from statistics import mean
from typing import Any

Row = dict[str, Any]

SCENARIO = ["--verifications=40000", "--duration=5h", "--start=2026-03-10T08:00:00Z", "--faults=all"]
SPARSE = ["--gpu-fields=dcgm-defaults", "--gpu-interval=30"]
# Each setting has its budget and the flags of its simulation.
SETTINGS = {
    "Phase spans; all GPU fields every second": ("8s", []),
    "Triton; dcgm-exporter's defaults": ("8s", ["--style=triton", *SPARSE]),
    "One span a call; nvidia-smi every 2 s": ("8s", ["--style=bare", "--gpu-fields=basic", "--gpu-interval=2"]),
    "A tenth of the traces": ("8s", ["--sample-rate=0.1"]),
    "Small cards at their power limit": ("8s", ["--small-cards", "--gpu-interval=10"]),
    "Two faults at once": ("8s", ["--in-pairs", "--gpu-interval=10"]),
    "Mild faults, and a budget of 5.5 s": ("5.5s", ["--mild", "--gpu-interval=10"]),
}
# Each of these begins after one day of three, and stays. The last day is scored.
LASTING = [
    "slower_version",
    "slow_dependency",
    "heat",
    "power_limit",
    "neighbour",
    "slow_host",
    "network",
    "lost_replicas",
    "more_calls",
    "heavy_inputs",
]
DAYS = ["--verifications=15000", "--duration=3d", "--start=2026-03-10", "--gpu-interval=60"]
LAST_DAY = ["--since=2026-03-12", "--until=2026-03-13"]
LASTING_BUDGET = "--budget=5.5s"
CONFIG = '[attributes]\nkeep = ["client.name"]\n'
LEAST_LABELS = 5
CONFIDENCES = ("high", "medium", "low")

STAGES = """
select s.trace_id, s.name as stage, sum(s.duration_ms) as ms
from spans s join (select trace_id, span_id from spans where parent_span_id is null and duration_ms > 5000) r
on s.trace_id = r.trace_id and s.parent_span_id = r.span_id group by s.trace_id, s.name
"""
CALLS = """
select c.trace_id, c.stage, c.duration_ms, c.util_pct, c.temp_c, c.vram_used_mib / g.total as fullness
from calls c left join (select gpu, max(vram_total_mib) as total from gpu_samples group by gpu) g on c.gpu = g.gpu
where c.breach order by c.duration_ms
"""


@dataclass
class Store:
    """A store with its config, and the binary that reads it."""

    binary: str
    folder: Path
    config: str = ""

    def __post_init__(self) -> None:
        self.folder.mkdir(exist_ok=True)
        (self.folder / "config.toml").write_text(self.config)

    def run(self, *arguments: str) -> str:
        command = [self.binary, *arguments, f"--store={self.folder}/store", f"--config={self.folder}/config.toml"]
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


def naive(store: Store, budget: str) -> dict[str, Row]:
    """Today's habit: take the longest stage, and compare its GPU with fixed thresholds."""
    calls = {(call["trace_id"], call["stage"]): call for call in store.rows("sql", CALLS, budget)}
    longest = {row["trace_id"]: row["stage"] for row in sorted(store.rows("sql", STAGES), key=lambda row: row["ms"])}
    return {
        trace: {"stage": stage, "cause": naive_cause(calls.get((trace, stage)))} for trace, stage in longest.items()
    }


def mark(fault: Row, label: Row, answer: Row) -> dict[str, bool]:
    """Each mark includes those before it: a cause is right only at the right stage."""
    stage = answer["stage"] == label["stage"]
    cause = stage and answer["cause"] == fault["cause"]
    reason = cause and answer.get("reason") == fault["reason"]
    # An answer that gives the right cause and no reason, or says unknown, is short and not wrong.
    short = stage and not reason and (answer["cause"] == "unknown" or (cause and answer.get("reason") is None))
    marks = {"stage": stage, "cause": cause, "reason": reason, "short": short}
    for confidence in CONFIDENCES:
        marks[confidence] = answer.get("confidence") == confidence
        marks[f"{confidence} and wrong"] = marks[confidence] and not (reason or short)
    return marks


def grade(truth: Row, answers: dict[str, Row], mistakes: Counter[str]) -> Iterator[dict[str, float]]:
    """The marks of each fault. Breaches that sampling left out have no answer, and do not count."""
    pairs: dict[int, list[tuple[Row, Row]]] = defaultdict(list)
    for trace, label in truth["labels"].items():
        if trace in answers:
            pairs[label["fault"]].append((label, answers[trace]))
    for at, own in pairs.items():
        if len(own) < LEAST_LABELS:
            continue
        fault = truth["faults"][at]
        marks = [mark(fault, label, answer) for label, answer in own]
        yield {name: mean(each[name] for each in marks) for name in marks[0]}
        for (label, answer), each in zip(own, marks, strict=True):
            if not each["reason"]:
                said = "/".join(str(answer.get(key)) for key in ("stage", "cause", "reason", "confidence"))
                mistakes[f"{fault['kind']}: {label['stage']} taken for {said}"] += 10_000 // len(own)


def row(title: str, ours: list[dict[str, float]], theirs: list[dict[str, float]]) -> str:
    def share(name: str) -> float:
        return mean(fault[name] for fault in ours)

    figures = [share("stage"), share("cause"), share("reason"), mean(fault["cause"] for fault in theirs)]
    figures += [share("short"), share("high")]
    cells = [f"{figure:.1%}" for figure in figures]
    cells += [f"{share(f'{level} and wrong') / share(level):.1%}" if share(level) else "-" for level in CONFIDENCES]
    return f"| {title} | {len(ours)} | {' | '.join(cells)} |"


def score_lasting(binary: str, seed: int) -> None:
    print("\n| Lasting fault | Labelled breaches | Reason | In the largest incident | Its date is off by |")
    print("|---|" + "--:|" * 4)
    for name in LASTING:
        with tempfile.TemporaryDirectory() as folder:
            store, truth_file = Store(binary, Path(folder), CONFIG), Path(folder, "truth.json")
            store.run("simulate", *DAYS, LASTING_BUDGET, f"--lasting={name}", f"--seed={seed}", f"--truth={truth_file}")
            truth = json.loads(truth_file.read_text())
            answers = store.rows("breaches", *LAST_DAY, LASTING_BUDGET)
            incidents = json.loads(store.run("analyze", *LAST_DAY, LASTING_BUDGET, "--format=json"))["incidents"]
        fault, labels = truth["faults"][0], truth["labels"]
        right = [mark(fault, labels[one["trace_id"]], one)["reason"] for one in answers if one["trace_id"] in labels]
        if len(right) < LEAST_LABELS:
            print(f"| `{name}` | {len(right)} | - | - | - |", flush=True)
            continue
        largest = max(incidents, key=lambda incident: incident["breaches"])
        off = "-"
        if since := largest["cause_since"]:
            error = abs(datetime.fromisoformat(since) - datetime.fromisoformat(fault["start"]))
            off = f"{error / timedelta(minutes=1):.0f} min"
        together = largest["breaches"] / len(answers)
        print(f"| `{name}` | {len(right):,} | {mean(right):.1%} | {together:.1%} | {off} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--seeds", type=int, default=4, help="how many runs; every second one has shared GPUs")
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--only", default="", help="the settings whose title holds this word")
    parser.add_argument("--mistakes", action="store_true", help="list gpublame's weightiest mistakes, in faults")
    options = parser.parse_args()

    wrong = " | ".join(f"Wrong at `{confidence}`" for confidence in CONFIDENCES)
    print(f"| Setting | Faults | Stage | Cause | Reason | Naive cause | Said less | `high` | {wrong} |")
    print("|---|" + "--:|" * 10)
    for title, (budget, flags) in SETTINGS.items():
        if options.only not in title:
            continue
        ours: list[dict[str, float]] = []
        theirs: list[dict[str, float]] = []
        mistakes: Counter[str] = Counter()
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            with tempfile.TemporaryDirectory() as folder:
                store, truth_file = Store(options.binary, Path(folder), CONFIG), Path(folder, "truth.json")
                limit, shared = f"--budget={budget}", ["--shared-gpus"] if seed % 2 == 0 else []
                store.run("simulate", *SCENARIO, *flags, *shared, limit, f"--seed={seed}", f"--truth={truth_file}")
                truth = json.loads(truth_file.read_text())
                ours += grade(truth, {row["trace_id"]: row for row in store.rows("breaches", limit)}, mistakes)
                theirs += grade(truth, naive(store, limit), Counter())
        print(row(title, ours, theirs), flush=True)
        for mistake, weight in mistakes.most_common(12 if options.mistakes else 0):
            print(f"    {weight / 10_000:5.2f} {mistake}")
    if options.only in "Lasting faults":
        score_lasting(options.binary, options.first_seed)


if __name__ == "__main__":
    main()
