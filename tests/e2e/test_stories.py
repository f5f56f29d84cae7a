"""A figure has one source: each number in an incident's story is in that incident's data."""

import json
import re
import shutil
from datetime import datetime
from pathlib import Path

import pytest
from conftest import ROOT

# A number that is no part of a name, with its unit.
NUMBER = re.compile(r"(?<![\w/.:-])(\d[\d,]*(?:\.\d+)?)(?![\w/:-]|\.\d)(?: (ms|s|min|h)\b)?")
MILLISECONDS = {"": 1, "ms": 1, "s": 1e3, "min": 6e4, "h": 3.6e6}


def figures(report, incident):
    """The incident's own numbers, and the ratios and differences that a reader would work out from them."""
    detail = next(own for own in report["incident_details"] if own["number"] == incident["number"])
    measured = {name: value for name, value in incident["measurements"].items() if value is not None}
    began = detail["traffic"]["subjects"][0]["figures"]["verifications"]["during"]
    lasted = datetime.fromisoformat(incident["end"]) - datetime.fromisoformat(incident["start"])
    found = [report["budget_ms"], incident["breaches"], incident["failures"], len(incident["gpus"]), began]
    found += [1e3 * lasted.total_seconds(), 100 * (incident["breaches"] + incident["failures"]) / began]
    found += measured.values()
    if {"took_ms", "usual_ms"} <= measured.keys():
        found.append(measured["took_ms"] / measured["usual_ms"])
    if {"replicas", "replicas_needed"} <= measured.keys():
        found.append(measured["replicas_needed"] - measured["replicas"])
    return found


def unfounded(folder):
    report = json.loads((folder / "report.json").read_text())
    incidents = {incident["number"]: incident for incident in report["incidents"]}
    checked = 0
    for detail in report["incident_details"]:
        known = figures(report, incidents[detail["number"]])
        story = " ".join((folder / f"incident-{detail['number']}.md").read_text().split("\n\n")[2:5])
        for digits, unit in NUMBER.findall(re.sub(r"`.*?`|version \S+", "", story)):
            said = float(digits.replace(",", "")) * MILLISECONDS[unit]
            rounding = 0.51 * 10 ** -len(digits.partition(".")[2]) * MILLISECONDS[unit]
            checked += 1
            if not any(abs(said - figure) <= rounding for figure in known):
                yield f"{digits} {unit} in: {story}"
    assert checked > 20


def test_each_number_in_the_demos_stories_is_in_their_data(sandbox):
    sandbox.run("demo", "--out=demo", "--store=demo/store")
    assert list(unfounded(Path(sandbox.folder, "demo"))) == []


@pytest.mark.parametrize("stack", ["celery", "http"])
def test_each_number_in_a_recorded_stacks_stories_is_in_their_data(sandbox, stack):
    recording = ROOT / "tests/recordings" / stack
    shutil.copytree(recording / "store", Path(sandbox.folder, "recorded"))

    sandbox.run("report", "--store=recorded", "--budget=1.5s", "--out=pages")
    assert list(unfounded(Path(sandbox.folder, "pages"))) == []
