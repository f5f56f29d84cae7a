"""Prints each figure beside its peer: bench.py GPUBLAME FOLDER [PART...]"""

import argparse
import os
from pathlib import Path

import queries
import receiver
from measure import Bench

PARTS = {
    "day": queries.one_day,
    "nightly": queries.nightly,
    "year": queries.year,
    "busy-hour": queries.busy_hour,
    "ten-days": queries.ten_days,
    "ninety-days": queries.ninety_days,
    "receiver": receiver.throughput,
    "overload": receiver.overload,
    "agent": receiver.agent,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("folder", type=Path, help="for the simulated inputs, some 15 GB")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    print(f"{os.cpu_count()} cores. All data is simulated.")
    for part in arguments.parts or PARTS:
        PARTS[part](Bench(arguments.binary, arguments.folder))


if __name__ == "__main__":
    main()
