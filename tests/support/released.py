"""Where the files and plugins of release 0.1 are kept, and what their models compute."""

import importlib
from pathlib import Path

import numpy as np

RELEASE = Path(__file__).parents[1] / "released/v0_1"
FILES, PLUGINS = RELEASE / "files", RELEASE / "plugins"

WEIGHTS = (np.arange(32).reshape(8, 4) % 5 - 2).astype(np.float32)
ROWS = (np.arange(96).reshape(12, 8) % 7 - 3).astype(np.float32)
VECTOR = np.float32([1, -2, 3, 0.5])


def old_backend(name):
    return importlib.import_module(f"xlapy_{name}").xlapy_backend()


def assert_equal(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(got), wanted, strict=True)


def dense(x):
    return np.maximum(x @ WEIGHTS + 1, 0)


def check_dense(run):
    assert_equal(run(ROWS[:3]), [dense(ROWS[:3])])


def check_control_flow(run):
    """A loop doubles the input and adds 1, and a branch then negates it or adds 10."""
    assert_equal(run(VECTOR, np.int32(3), np.int32(0)), [-(8 * VECTOR + 7)])
    assert_equal(run(VECTOR, np.int32(0), np.int32(1)), [VECTOR + 10])
