PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-slow test-lowest lint benchmark benchmark-gpu docs record

demo: .venv/installed
	$(BIN)/ppotune demo --overwrite

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -m slow

test-lowest: .lowest/installed
	.lowest/bin/pytest -q -n 2 --dist worksteal -m "not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed-dev .peer/installed
	$(BIN)/python benchmarks/compare.py grpo
	$(BIN)/python benchmarks/compare.py peer --peer .peer/bin/python

benchmark-gpu: .venv/installed-dev
	$(BIN)/python benchmarks/gpu.py

docs: .venv/installed
	$(BIN)/python docs/make_settings.py

record: .peer/installed
	.peer/bin/python tests/recorded/record_trl.py

$(BIN)/pip:
	@echo "Making a Python environment in .venv."
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing ppotune with PyTorch, transformers and what they need, into .venv."
	@echo "With CUDA that is a download of several GB, so the first time takes some minutes."
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev]"
	touch $@ .venv/installed

.lowest/installed: pyproject.toml constraints-lowest.txt
	$(PYTHON) -m venv .lowest
	.lowest/bin/pip install --quiet --constraint constraints-lowest.txt --editable ".[dev]"
	touch $@

.peer/installed: benchmarks/peer-requirements.txt
	$(PYTHON) -m venv .peer
	.peer/bin/pip install --quiet --requirement $<
	touch $@
