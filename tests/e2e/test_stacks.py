"""The stacks in examples/stacks: real frameworks, official instrumentation, and no config.

A busy machine adds faults of its own to a live run, so that checks only the counts. Blame is scored
on the recordings in tests/recordings.
"""

import json
import os
import shutil
import subprocess

import pytest
from conftest import BINARY, ROOT, missing, program

VENV = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "stacks-venv"
RECORDINGS = ROOT / "tests/recordings"
PROGRAMS = {
    "http": [],
    "celery": ["redis-server"],
    "triton": [],
    "node": ["node", "traefik", "postgres"],
    "rabbitmq": ["rabbitmq-server"],
    "temporal": ["temporal"],
}


def run(stack, folder, flag):
    if not (VENV / "ready").exists():
        missing("the stacks' environment, which `make test` installs,")
    command = [VENV / "bin/python", "-m", "examples.stacks", BINARY, stack, flag, "--json", "--folder", folder]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as driver:
        try:
            out, errors = driver.communicate(timeout=600)
        finally:
            # A kill would leave the stack running.
            driver.terminate()
    assert driver.returncode == 0, errors
    print(errors, out)
    return json.loads(out)


def assert_is_counted(score):
    client = score["client"]
    assert client["failed"] == 0
    assert score["verifications"] == score["live_verifications"] == client["verifications"]
    assert score["doubts"] == []
    # A call that timed out is made again, and an ensemble's steps are models of their own.
    assert len(score["calls"]) == (4 if score["stack"] == "triton" else 3)
    assert min(score["calls"].values()) == client["verifications"]


@pytest.mark.parametrize("stack", PROGRAMS)
def test_a_live_stack_is_counted(stack, tmp_path):
    if stack == "triton" and not (VENV / "triton-ready").exists():
        pytest.skip("Triton is large, so only `make stacks` installs it")
    for name in PROGRAMS[stack]:
        program(name)
    assert_is_counted(run(stack, tmp_path, "--short"))


@pytest.mark.parametrize("stack", ["http", "celery", "node", "rabbitmq", "temporal"])
def test_the_faults_of_a_recording_are_blamed(stack, tmp_path):
    score = run(stack, shutil.copytree(RECORDINGS / stack, tmp_path / stack), "--rescore")
    assert_is_counted(score)
    # The client's clock also runs before a trace starts and after it ends.
    assert score["breaches"] == pytest.approx(score["client"]["breaches"], rel=0.03)
    assert score["gpus"] == 5
    assert score["calls_on_their_gpu"] == 1
    for name, fault in score["faults"].items():
        parts = [fault[part] for part in ("placed", "cause", "replica", "gpu") if fault[part] is not None]
        # Every answer that is not right must say less, or be only a lead.
        assert fault["breaches"] >= 5, name
        assert min(parts) >= 0.85, name
        assert fault["placed"] >= 0.9, name
        assert fault["sure_and_wrong"] == 0, name
