"""The kit's checks of run-time checks and of stopping can fail."""

import contextvars

import numpy as np
import pytest

from tests.support.backends import host_backend, reference_kernel
from xlapy.backend import interpret
from xlapy.errors import UnsupportedError
from xlapy.ir import ops
from xlapy_conformance.interface import PROPERTIES, Subject
from xlapy_conformance.interface.properties import BrokenPromiseError


def test_a_reduction_that_loses_its_tail_hides_a_failed_check():
    def kernel(op, *inputs):
        if isinstance(op, ops.Reduce):
            return np.asarray(inputs[0][:256].max())
        return reference_kernel(op, *inputs)

    PROPERTIES["run_time_checks"](Subject(host_backend(), "0", 1))
    with pytest.raises(BrokenPromiseError, match="30 at index 299 gave no error"):
        PROPERTIES["run_time_checks"](Subject(host_backend(kernel=kernel), "0", 1))


def test_loops_that_cannot_be_stopped_are_reported_and_not_waited_for(monkeypatch):
    def deaf(*arguments):
        contextvars.Context().run(interpret, *arguments)

    PROPERTIES["stopping"](Subject(host_backend(), "0", 1))
    monkeypatch.setattr("tests.support.backends.interpret", deaf)
    with pytest.raises(UnsupportedError, match="cannot be stopped"):
        PROPERTIES["stopping"](Subject(host_backend(), "0", 1))
