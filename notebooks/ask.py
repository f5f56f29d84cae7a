"""Asks the `gpublame` on the path about the store in GPUBLAME_STORE."""

import json
import subprocess
from typing import Any

import polars as pl


def run(*arguments: str) -> bytes:
    return subprocess.run(["gpublame", *arguments], check=True, stdout=subprocess.PIPE).stdout


def answer(*arguments: str) -> Any:
    return json.loads(run(*arguments, "--format=json"))


def table(name: str) -> pl.LazyFrame:
    """A derived table, straight from its Parquet files. `reduce` brings them up to date and prints where they are."""
    return pl.scan_parquet(run("reduce").decode().strip().replace("TABLE", name))
