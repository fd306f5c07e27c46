PYTHON ?= python3
NEWEST_PYTHON ?= 3.13
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --dist worksteal

# What `test-oldest` and `test-newest` install and run: a little of all that meets a dependency.
INSTALL := $(BIN)/uv pip install --quiet
EXTRAS := '.[conformance,cuda,jax,onnx,opencl,serving]'
TEST_TOOLS := flax mpmath onnxruntime optax scikit-learn
SHORT_SUITE := -m pytest -q -n auto --dist loadfile \
	tests/examples/test_train_flax.py::test_the_loss_follows_jaxs \
	'tests/test_docs.py::test_the_python_examples_run_in_order[docs/jax.md]' \
	tests/archive tests/cli/test_run.py tests/compiler/test_cache.py \
	tests/conformance/test_shrinking.py \
	tests/importers/onnx/test_quantized_files.py tests/importers/test_jax_export.py \
	tests/pjrt/test_internals.py tests/pjrt/test_programs.py tests/pjrt/test_several_devices.py \
	tests/plugins/test_cuda_bindings.py tests/runtime/test_dlpack.py::test_bf16_goes_in_and_out \
	tests/plugins/test_opencl.py::test_a_profile_times_each_kernel \
	tests/serving/protocol/test_rest.py tests/serving/protocol/test_rpc.py

.PHONY: demo test test-integration test-oldest test-newest test-full test-gpu lint bench

demo: $(VENV)/.core
	$(BIN)/xlapy demo

test: $(VENV)/.test
	$(PYTEST) -m "not integration"

test-integration: $(VENV)/.dev
	$(PYTEST) -m integration

test-oldest: $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VENV)/oldest
	$(INSTALL) --python $(VENV)/oldest --resolution lowest-direct --editable $(EXTRAS)
	$(BIN)/uv pip freeze --quiet --python $(VENV)/oldest --exclude-editable >$(VENV)/oldest/bounds.txt
	$(INSTALL) --python $(VENV)/oldest --constraint $(VENV)/oldest/bounds.txt $(TEST_TOOLS)
	$(VENV)/oldest/bin/python $(SHORT_SUITE)

test-newest: $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(NEWEST_PYTHON) $(VENV)/newest
	$(INSTALL) --python $(VENV)/newest --upgrade --editable $(EXTRAS) $(TEST_TOOLS)
	$(VENV)/newest/bin/python $(SHORT_SUITE)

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

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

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
