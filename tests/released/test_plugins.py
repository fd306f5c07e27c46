"""Plugins that were written for release 0.1 still compile and run models."""

import importlib

import numpy as np
import pytest

import xlapy
from tests.support.cli import DEMO_MODEL
from tests.support.released import FILES, check_control_flow, check_dense, old_backend
from xlapy.ir import F32

SCAFFOLDS = ["old_python", "old_graph", "old_llvm"]
COMPILERS = ["OldJitCompiler", "OwnScheduleCompiler", "VectorCompiler", "GridCompiler"]


@pytest.fixture
def kernels():
    return importlib.import_module("xlapy_old_kernels")


@pytest.fixture(params=SCAFFOLDS + COMPILERS)
def backend(request):
    if request.param in SCAFFOLDS:
        return old_backend(request.param)
    kernels = request.getfixturevalue("kernels")
    return kernels.backend_of(getattr(kernels, request.param))


def test_small_models(backend):
    check_dense(xlapy.compile(xlapy.load(FILES / "dense.mlir"), backend, False))
    check_control_flow(xlapy.compile(xlapy.load(FILES / "control_flow.mlir"), backend, False))


def test_a_convolutional_network(backend):
    model = xlapy.load(DEMO_MODEL)
    images = np.random.default_rng(0).integers(0, 17, (360, 8, 8), np.uint8)
    (actual,) = xlapy.compile(model, backend, False)(images)
    (expected,) = xlapy.compile(model, "reference")(images)
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), atol=1e-4)


@pytest.mark.parametrize("plugin", ["old_graph", "old_llvm", "old_kernels"])
def test_saving_and_loading(plugin, tmp_path):
    backend, path = old_backend(plugin), tmp_path / "model.xlapy"
    xlapy.compile(xlapy.load(FILES / "dense.mlir"), backend, False).save(path)
    check_dense(xlapy.compile(xlapy.load(path), backend))


def test_the_tiling_schedule(kernels):
    run = xlapy.compile(xlapy.load(FILES / "dense.mlir"), old_backend("old_python"), False)
    (partition,) = run.stages().partitions
    assert set(kernels.tiled_work(partition.program)) >= {
        ("load", "load", F32),
        ("matrix", "product", F32),
        ("matrix", "drain", F32),
        ("vector", "maximum", F32),
        ("store", "store", F32),
    }
