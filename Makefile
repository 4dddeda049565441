PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-slow lint benchmark record

demo: .venv/installed
	$(BIN)/ppotune demo --overwrite

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 -m "not slow"

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed .peer/installed
	$(BIN)/python benchmarks/compare.py --ours $(BIN)/python --peer .peer/bin/python

record: .peer/installed
	.peer/bin/python tests/recorded/record_trl.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev]"
	touch $@ .venv/installed

.peer/installed: benchmarks/peer-requirements.txt
	$(PYTHON) -m venv .peer
	.peer/bin/pip install --quiet --requirement $<
	touch $@
