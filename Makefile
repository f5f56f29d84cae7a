# Each target sets up what it needs under target/. All but accuracy share one debug build.
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
BIN := $(TARGET)/debug/gpublame
FAST := $(TARGET)/release/gpublame
VENV := $(TARGET)/venv
PYTHON := $(VENV)/bin/python

.PHONY: demo build release test lint programs example accuracy sample-data reports uplot

demo: build
	$(BIN) demo

build:
	cargo build --workspace --locked

release:
	cargo build --workspace --locked --release

test: build $(VENV)/ready programs
	cargo test --workspace --locked
	GPUBLAME=$(BIN) PATH="$$PATH:$(TARGET)/programs/bin" $(PYTHON) -m pytest

lint: $(VENV)/ready
	cargo fmt --all --check
	cargo clippy --workspace --locked --all-targets -- -D warnings
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

programs:
	tools/programs.sh $(TARGET)/programs

$(VENV)/ready: tests/requirements.txt
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet -r $<
	touch $@

$(TARGET)/example-venv/ready: examples/kyc-pipeline/requirements.txt
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $<
	touch $@

example: build $(TARGET)/example-venv/ready
	$(TARGET)/example-venv/bin/python examples/kyc-pipeline/run.py $(BIN) $(TARGET)/example

accuracy: release
	python3 tools/accuracy.py $(FAST)

sample-data: build
	$(BIN) simulate --verifications 2700 --seed 1 --start 2026-03-10T09:00:00Z --duration 1h \
		--out sample-data --truth sample-data/truth.json

reports: build
	rm -rf $(TARGET)/sample-store
	$(BIN) demo --store $(TARGET)/sample-store --out reports/sample

# The chart library, which every page holds inline.
uplot:
	cd $(TARGET) && npm pack uplot@1.6.32 && tar xzf uplot-1.6.32.tgz
	cd $(TARGET)/package && cp LICENSE dist/uPlot.iife.min.js dist/uPlot.min.css $(CURDIR)/crates/report/assets/uplot/
