"""Asks gpublame about a recorded run, with no setting but the budget, and compares it with the truth."""

import json
import subprocess
import sys
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from .processes import ENVIRONMENT
from .scenario import BUDGET_SECONDS, FAULTS, FLEET, Fault, Stretch

Row = dict[str, Any]


def ask(gpublame: str, folder: Path, *question: str) -> Any:
    """Gives the answer, or None if gpublame refuses. Its reason then goes to standard error."""
    command = [gpublame, *question, "--store=store", f"--budget={BUDGET_SECONDS}s", "--format=json"]
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        print(f"gpublame {question[0]}: {done.stderr.strip()}", file=sys.stderr)
    return json.loads(done.stdout or "null")


def marks(breach: Row, fault: Fault) -> dict[str, bool | None]:
    """Whether each part of the blame is right, for the parts that are known. None means that it was left open."""
    if fault.place:
        said = breach["service"] if fault.freezes else f"{breach['stage']} {breach['operation']}"
        is_placed = breach["model"] is None and fault.place in said
    else:
        is_placed = any(model in (breach["model"] or "") for model in fault.models)
    found: dict[str, bool | None] = {"placed": is_placed}
    for part, right in [("cause", fault.cause), ("replica", fault.replica), ("gpu", fault.gpu)]:
        if right:
            said = breach.get(part)
            found[part] = None if said in (None, "unknown") else is_placed and right in str(said)
    return found


def share(answers: list[bool]) -> float | None:
    return sum(answers) / len(answers) if answers else None


def score_fault(fault: Fault, breaches: list[Row]) -> Row:
    marked = [marks(breach, fault) for breach in breaches]
    parts = ("placed", "cause", "replica", "gpu")
    is_sure = [breach["confidence"] != "low" for breach in breaches]
    said = Counter(f"{breach['model'] or breach['stage']}, {breach['cause']}" for breach in breaches)
    return {
        "breaches": len(breaches),
        **{part: share([bool(mark[part]) for mark in marked if part in mark]) for part in parts},
        "sure_and_wrong": share([sure and False in mark.values() for sure, mark in zip(is_sure, marked, strict=True)]),
        "mostly_said": said.most_common(1)[0][0] if said else None,
    }


def is_on_its_gpu(call: Row) -> bool:
    return any(replica.name in (call.get("replica") or "") and call["gpu"] == replica.gpu for replica in FLEET)


def score(gpublame: str, folder: Path) -> Row:
    truth = json.loads((folder / "truth.json").read_text())
    stretches, seconds = [Stretch(**each) for each in truth["stretches"]], truth["seconds"]
    since, until = (datetime.fromtimestamp(end, UTC).isoformat() for end in (stretches[0].since, stretches[0].until))
    found = ask(gpublame, folder, "analyze") or {}
    breaches = ask(gpublame, folder, "breaches") or []
    calls = ask(gpublame, folder, "sql", "select * from calls") or []
    plan = ask(gpublame, folder, "plan", f"--since={since}", f"--until={until}") or {}

    faults = {}
    for stretch in stretches:
        if stretch.fault:
            own = [each for each in breaches if stretch.holds(datetime.fromisoformat(each["start"]).timestamp())]
            faults[stretch.fault] = score_fault(FAULTS[stretch.fault], own)
    return {
        "stack": truth["stack"],
        "client": {
            "verifications": len(seconds),
            "breaches": sum(each is not None and each > BUDGET_SECONDS for each in seconds),
            "failed": seconds.count(None),
        },
        "verifications": found.get("verifications"),
        "live_verifications": truth["live"],
        "breaches": found.get("breaches"),
        "doubts": found.get("doubts"),
        "calls": dict(Counter(call["model"] for call in calls)),
        "calls_on_their_gpu": share(list(map(is_on_its_gpu, calls))),
        "gpus": plan.get("gpus"),
        "faults": faults,
    }
