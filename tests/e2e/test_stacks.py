"""A short run of each stack in examples/stacks: real frameworks, official instrumentation, and no config."""

import json
import os
import subprocess

import pytest
from conftest import BINARY, ROOT, missing, program

VENV = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "stacks-venv"


def run(stack, folder):
    if stack == "triton" and not (VENV / "triton-ready").exists():
        pytest.skip("Triton is large, so only `make stacks` installs it")
    if not (VENV / "ready").exists():
        missing("the stacks' environment, which `make test` installs,")
    if stack == "celery":
        program("redis-server")
    command = [VENV / "bin/python", "-m", "examples.stacks", BINARY, stack, "--short", "--json", "--folder", folder]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as driver:
        try:
            out, errors = driver.communicate(timeout=600)
        finally:
            # A kill would leave the stack running.
            driver.terminate()
    assert driver.returncode == 0, errors
    print(errors, out)
    return json.loads(out)


@pytest.mark.parametrize("stack", ["http", "celery", "triton"])
def test_a_stack_is_counted_and_its_faults_are_blamed(stack, tmp_path):
    score = run(stack, tmp_path)
    client, replica, vendor = score["client"], score["faults"]["slow_replica"], score["faults"]["slow_vendor"]

    assert client["failed"] == 0
    assert score["verifications"] == score["live_verifications"] == client["verifications"]
    # The client's clock also runs before a trace starts and after it ends, and more so on a busy machine.
    assert 0.6 * client["breaches"] <= score["breaches"] <= client["breaches"] + 3
    assert score["gpus"] == 5

    # A busy machine adds breaches of its own, so most must be right, and not all.
    assert replica["breaches"] >= 3 and vendor["breaches"] >= 3
    assert min(replica[part] for part in ("placed", "replica", "gpu", "cause")) >= 0.6
    assert min(vendor[part] for part in ("placed", "cause")) >= 0.6
    assert max(replica["sure_and_wrong"], vendor["sure_and_wrong"]) <= 0.2
