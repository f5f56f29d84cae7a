"""Each notebook runs on the sample, and finds what the sample holds."""

import importlib
import os
from pathlib import Path

import pytest
from conftest import BINARY, ROOT


@pytest.fixture
def run(sample, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "notebooks")
    monkeypatch.setenv("GPUBLAME_STORE", sample.env["GPUBLAME_STORE"])
    monkeypatch.setenv("PATH", f"{Path(BINARY).parent}:{os.environ['PATH']}")
    return lambda name: importlib.import_module(name).app.run()[1]


def test_explore(run, sample):
    assert run("explore")["operations"]["spans"].sum() == pytest.approx(sample.count("spans"), rel=0.01)


def test_incident(run):
    found = run("incident")
    before, during = found["before_and_during"].filter(gpu=found["choice"].value["gpu"])["work_ms"]
    assert during > 1.5 * before
    assert found["choice"].value["gpu"] in found["evidence"]["gpu"]


def test_capacity(run):
    gpus = run("capacity")["loads"]["gpus"]
    assert gpus.is_sorted() and gpus[-1] > 2 * gpus[0]
