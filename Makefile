PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
BENCH := .venv-bench/bin/python

.PHONY: demo quick test test-all lint bench

demo: .venv/core
	$(BIN)/python examples/demo.py

# Even to leave the tests of whole jobs out by their marker, pytest would have to import them.
quick: .venv/test
	$(BIN)/python -m pytest -n 2 --ignore tests/e2e -m 'not (job or slow or long)'

test: SELECTION = -m 'not long'
test: test-all

test-all: .venv/test lint
	$(BIN)/python -m pytest -n 3 --dist worksteal $(SELECTION)

# import-linter needs Python 3.11.
lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -c 'import sys; sys.exit(sys.version_info >= (3, 11))' || $(BIN)/lint-imports
	$(BIN)/mypy

bench: .venv-bench/ready
	$(BENCH) -m benchmarks.bench $(BENCH_ARGS)

.venv/core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/test: .venv/core
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@

# A peer that cannot be installed is listed as not run. NVIDIA's 0.6 asks for a newer glibc than the parts used here need.
PEER := $(BENCH) -m pip install --quiet --upgrade --no-deps --only-binary=:all: --target .venv-bench/peers
.venv-bench/ready: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	$(BENCH) -m pip install --quiet '$(TORCH)'
	$(BENCH) -m pip install --quiet --editable . --requirement benchmarks/requirements.txt
	-$(PEER)/nvrx-0.4.1 nvidia-resiliency-ext==0.4.1
	-$(PEER)/nvrx-0.6.0 nvidia-resiliency-ext==0.6.0 --platform manylinux_2_39_$$(uname -m)
	-$(PEER)/torchft torchft==0.2.0
	touch $@
