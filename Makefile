PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --dist worksteal

.PHONY: demo test test-integration test-full test-gpu lint bench

demo: $(VENV)/.core
	$(BIN)/xlapy demo

test: $(VENV)/.test
	$(PYTEST) -m "not integration"

test-integration: $(VENV)/.dev
	$(PYTEST) -m integration

test-full: $(VENV)/.dev
	XLAPY_FULL=1 $(PYTEST)

# `xlapy conform` comes first: it fails where there is no GPU, while the tests would only skip.
test-gpu: $(VENV)/.dev
	$(BIN)/xlapy conform cuda -n 4
	$(BIN)/python -m pytest -q -n 4 -m gpu
	$(BIN)/xlapy demo
	$(BIN)/python -m benchmarks.cuda

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks.cpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@ $(VENV)/.core

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@# Only its client stubs are wanted: it would install a second build of TensorFlow.
	$(BIN)/python -m pip install --quiet --no-deps tensorflow-serving-api
	touch $@ $(VENV)/.core $(VENV)/.test
