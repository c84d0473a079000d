PYTHON ?= python3
BIN := .venv/bin
# One thread for each process, since OpenMP's threads spin while they wait for a busy core.
PARALLEL_PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

.PHONY: install demo test test-slow test-slurm lint bench paper paper-lrp paper-concepts

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/xai demo

test: install
	$(PARALLEL_PYTEST) --cov --cov-report=term:skip-covered --cov-fail-under=90

test-slow: install
	$(PARALLEL_PYTEST) -m slow

test-slurm: install
	$(BIN)/pytest -q -m slurm

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks $(CASES)

paper: paper-lrp paper-concepts

paper-lrp: install
	$(BIN)/xai reproduce lrp

paper-concepts: install
	$(BIN)/xai reproduce concepts
