# Each target sets up what it needs under target/. Those that measure or ship use the release build,
# and the others share one debug build.
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
BIN := $(TARGET)/debug/gpublame
FAST := $(TARGET)/release/gpublame
VENV := $(TARGET)/venv
PYTHON := $(VENV)/bin/python
STACKS_VENV := $(TARGET)/stacks-venv
NODE_BUILD := --locked --package gpublame --no-default-features
export PATH := $(PATH):$(TARGET)/programs/bin:$(TARGET)/crates/bin

.PHONY: demo build release test-tools test lint programs example stacks forecast notebooks wheel dist accuracy bench kills fuzz sample-data reports uplot

demo: build
	$(BIN) demo

build:
	cargo build --workspace --locked

release:
	cargo build --workspace --locked --release

test-tools: $(VENV)/ready $(STACKS_VENV)/ready programs

# The tests that need a bucket are the ignored ones.
test: build test-tools
	GPUBLAME=$(BIN) tools/with-s3.sh weed sh -ec \
		'cargo test --workspace --locked -- $${TEST_BUCKET:+--include-ignored}; $(PYTHON) -m pytest'
	GPUBLAME=$(BIN) tools/with-s3.sh minio sh -ec \
		'cargo test --workspace --locked --lib -- $${TEST_BUCKET:+--include-ignored} bucket::; $(PYTHON) -m pytest tests/e2e/test_bucket_lock.py'

lint: $(VENV)/ready
	cargo fmt --all --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo clippy --workspace --locked --all-targets -- -D warnings
	cargo clippy $(NODE_BUILD) -- -D warnings
	cp Cargo.lock fuzz/
	cargo clippy --manifest-path fuzz/Cargo.toml --target-dir $(TARGET) -- -D warnings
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

$(STACKS_VENV)/ready: examples/stacks/requirements.txt
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $<
	touch $@

$(STACKS_VENV)/triton-ready: examples/stacks/requirements-triton.txt $(STACKS_VENV)/ready
	$(@D)/bin/pip install --quiet --no-deps -r $<
	touch $@

$(TARGET)/crates/bin/otlp2parquet:
	cargo install otlp2parquet --version 0.12.0 --locked --root $(TARGET)/crates

$(TARGET)/crates/bin/cargo-fuzz:
	cargo install cargo-fuzz --locked --debug --root $(TARGET)/crates

example: build $(TARGET)/example-venv/ready
	$(TARGET)/example-venv/bin/python examples/kyc-pipeline/run.py $(BIN) $(TARGET)/example

STACKS := http celery triton node rabbitmq temporal
stacks: build $(STACKS_VENV)/ready $(if $(filter-out http triton,$(STACKS)),programs) \
		$(if $(filter triton,$(STACKS)),$(STACKS_VENV)/triton-ready)
	for name in $(STACKS); do \
		rm -rf $(TARGET)/stacks/$$name && \
		$(STACKS_VENV)/bin/python -m examples.stacks $(BIN) $$name --folder $(TARGET)/stacks/$$name $(OPTIONS) || exit; \
	done

FORECAST := $(filter http celery% triton,$(STACKS))
forecast: build $(STACKS_VENV)/ready $(if $(filter celery%,$(STACKS)),programs) \
		$(if $(filter triton,$(STACKS)),$(STACKS_VENV)/triton-ready)
	for name in $(FORECAST); do \
		$(STACKS_VENV)/bin/python -m examples.stacks.forecast $(BIN) $$name $(TARGET)/forecast/$$name || exit; \
	done

notebooks: build $(VENV)/ready
	test -n "$$GPUBLAME_STORE" || $(BIN) demo --out $(TARGET)/sample >/dev/null
	PATH="$(dir $(BIN)):$$PATH" GPUBLAME_STORE="$${GPUBLAME_STORE:-$(TARGET)/sample/store}" $(VENV)/bin/marimo edit --skip-update-check notebooks

$(TARGET)/maturin-venv/ready:
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet maturin==1.17.1
	touch $@

PROFILE := release
wheel: $(TARGET)/maturin-venv/ready
	$(<D)/bin/maturin build --profile $(PROFILE) --out $(TARGET)/dist

dist: NAME = gpublame-$(lastword $(shell $(FAST) --version))-$(shell uname -m)-linux
dist: FOLDER = $(TARGET)/dist/$(NAME)
dist: release wheel
	rm -rf $(FOLDER)
	install -D $(FAST) $(FOLDER)/bin/gpublame
	$(FAST) manuals --out $(FOLDER)/share
	cp -r LICENSE README.md docs deploy $(FOLDER)
	cargo build $(NODE_BUILD) --release --target-dir $(TARGET)/node
	install $(TARGET)/node/release/gpublame $(FOLDER)/bin/gpublame-node
	tar -czf $(FOLDER).tar.gz -C $(TARGET)/dist $(NAME)

accuracy: release
	python3 tools/accuracy.py $(FAST)
	python3 tools/plan_error.py $(FAST)
	python3 tools/join_data.py $(FAST)

bench: release $(VENV)/ready $(TARGET)/crates/bin/otlp2parquet
	$(PYTHON) tools/bench/bench.py $(FAST) $(TARGET)/bench $(PARTS)

kills: release
	python3 tools/kills.py $(FAST) --kills 200

# No parser has unsafe code, so no sanitizer is needed, and stable Rust will do.
SECONDS_EACH := 300
fuzz: $(TARGET)/crates/bin/cargo-fuzz
	cp Cargo.lock fuzz/
	for name in file request store text; do \
		mkdir -p $(TARGET)/corpus/$$name && \
		cargo fuzz run --sanitizer none --target-dir $(TARGET)/fuzz $$name $(TARGET)/corpus/$$name fuzz/seeds \
			tests/stores -- -max_len=16384 -max_total_time=$(SECONDS_EACH) -timeout=10 || exit; \
	done

sample-data: build
	rm -f sample-data/*.jsonl.gz
	$(BIN) simulate --verifications 2700 --seed 1 --start 2026-03-10T09:00:00Z --duration 1h \
		--faults heat,surge,full_memory,slow_dependency,neighbour --lasting slower_version --lasting-after 54m \
		--out sample-data --truth sample-data/truth.json

# The commands on the pages name the store that `make demo` leaves.
reports: build
	rm -rf $(TARGET)/gpublame-demo reports/sample
	cd $(TARGET) && $(BIN) demo --store gpublame-demo/store --out $(CURDIR)/reports/sample
	sed -i 's|$(TARGET)/||g' reports/sample/*
	tools/sample_month.sh $(BIN) $(TARGET)/month $(CURDIR)/reports/month

# The chart library, which every page holds inline.
uplot:
	cd $(TARGET) && npm pack uplot@1.6.32 && tar xzf uplot-1.6.32.tgz
	cd $(TARGET)/package && cp LICENSE dist/uPlot.iife.min.js dist/uPlot.min.css $(CURDIR)/crates/report/assets/uplot/
