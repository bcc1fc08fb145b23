PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint benchmark

demo: .venv/core
	$(BIN)/python examples/demo.py

test: .venv/test lint
	$(BIN)/python -m compileall -q supervisor worker
	$(BIN)/python -m pytest -n 3 --dist worksteal

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/test
	$(BIN)/python benchmarks/recovery.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/steps.py
	$(BIN)/python benchmarks/saving.py
	$(BIN)/python benchmarks/faults.py
	$(BIN)/python benchmarks/nodes.py restart
	$(BIN)/python benchmarks/nodes.py loss
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/stragglers.py
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/stragglers.py

.venv/core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/test: .venv/core
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@
