"""A short run of `make kills`."""

import subprocess
import sys

from conftest import BINARY, ROOT


def test_a_kill_loses_and_doubles_nothing():
    done = subprocess.run(
        [sys.executable, ROOT / "tools/kills.py", BINARY, "--kills=4"], capture_output=True, text=True
    )
    assert done.stdout.count("nothing lost or doubled") == 4, done.stderr
