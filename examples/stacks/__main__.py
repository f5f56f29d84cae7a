"""Runs a real stack with injected faults against gpublame, and scores the answers."""

import argparse
import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from .isolation import isolate
from .launch import STACKS
from .record import record
from .scenario import Setup, full_script, short_script
from .score import score
from .table import table

parser = argparse.ArgumentParser(prog="python -m examples.stacks", description=__doc__)
parser.add_argument("gpublame", help="the binary")
parser.add_argument("stack", choices=STACKS)
parser.add_argument("--short", action="store_true", help="a few seconds of load, and not five minutes")
parser.add_argument("--json", action="store_true", help="print the score as JSON")
parser.add_argument("--folder", type=Path, help="a new or empty folder in which the store and the logs are kept")
parser.add_argument("--rescore", action="store_true", help="run nothing, and score the run that --folder holds")
parser.add_argument("--seed", type=int, default=1, help="the seed of the arrivals")
options = parser.parse_args()
gpublame = str(Path(shutil.which(options.gpublame) or parser.error(f"{options.gpublame} is no program")).absolute())

if not options.rescore:
    isolate()

# An orderly exit stops the stack.
for number in (signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, lambda *_: sys.exit("Stopped."))

with tempfile.TemporaryDirectory() as scratch:
    folder = (options.folder or Path(scratch)).resolve()
    if options.rescore:
        if not (folder / "truth.json").exists():
            parser.error("--rescore needs the --folder of a finished run")
    elif any(folder.glob("*")):
        parser.error(f"{folder} is not empty")
    else:
        script = (short_script if options.short else full_script)(options.stack)
        print(f"Running {options.stack} under load for {sum(seconds for seconds, _ in script)} s.", file=sys.stderr)
        record(gpublame, options.stack, Setup(), script, folder, options.seed)
    result = score(gpublame, folder)
print(json.dumps(result, indent=2) if options.json else table(result))
