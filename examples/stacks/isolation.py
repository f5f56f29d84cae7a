"""Moves a run into a network namespace that has only loopback, so that no program can reach anything else."""

import os
import subprocess
import sys

UNSHARE = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
MARK = "STACKS_ISOLATED"


def isolate() -> None:
    """Starts this program again within such a namespace. Where the machine allows none, it says so and goes on."""
    if MARK in os.environ:
        return
    try:
        subprocess.run([*UNSHARE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        print("This machine allows no network namespace, so the stack runs on its loopback.", file=sys.stderr)
        return
    os.execvpe(UNSHARE[0], [*UNSHARE, sys.executable, *sys.orig_argv[1:]], os.environ | {MARK: "1"})
