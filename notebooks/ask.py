"""Asks the `gpublame` on the path about the store in GPUBLAME_STORE."""

import io
import json
import subprocess
from typing import Any

import polars as pl


def run(*arguments: str) -> bytes:
    return subprocess.run(["gpublame", *arguments], check=True, stdout=subprocess.PIPE).stdout


def answer(*arguments: str) -> Any:
    return json.loads(run(*arguments, "--format=json"))


def table(name: str, *flags: str) -> pl.DataFrame:
    return pl.read_csv(io.BytesIO(run("sql", f"select * from {name}", *flags, "--format=csv")), try_parse_dates=True)
