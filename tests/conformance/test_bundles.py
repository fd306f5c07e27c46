import shlex

import numpy as np
import pytest

from tests.support import faulty_bundles
from xlapy import XlapyError
from xlapy.backend import get_backend
from xlapy.ir import F32, Builder, TensorType
from xlapy_conformance.bundles.program import BundleProgram
from xlapy_conformance.bundles.properties import BUNDLE_PROPERTIES
from xlapy_conformance.bundles.worker import BundleWorker
from xlapy_conformance.interface import Subject

pytestmark = pytest.mark.integration


def misbundled(fault):
    return faulty_bundles.xlapy_backend().with_options(f"fault={fault}")


def test_a_fault_that_only_a_bundle_has_is_found_shrunk_and_replayed(conform):
    done = conform("misbundled", "--bundle", "-k", "op[subtract-i32] or op[negate-i32]")
    assert done.returncode == 1 and "through bundles" in done.stdout
    assert done.report["matrix"] == {"negate": {"i32": "native"}, "subtract": {"i32": "wrong"}}
    (finding,) = done.report["findings"]
    assert finding["operations"] == 1
    replay = shlex.split(finding["replay"])[2:]
    assert conform(*replay).returncode == 1
    replay.remove("--bundle")
    assert conform(*replay).returncode == 0


@pytest.mark.parametrize("name", BUNDLE_PROPERTIES)
def test_the_cpus_bundles_keep_their_promises(name):
    BUNDLE_PROPERTIES[name](Subject(get_backend("cpu"), "0", 1))


@pytest.mark.parametrize(
    ("fault", "name", "message"),
    [("trusting", "bundle_weights", "one bit changed"), ("forgetful", "bundle_state", "no state")],
)
def test_a_broken_promise_is_found(fault, name, message):
    with pytest.raises((AssertionError, XlapyError), match=message):
        BUNDLE_PROPERTIES[name](Subject(misbundled(fault), "0", 1))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("crash", "died: Segmentation fault"),
        ("overrun", "wrote past the end of its output 0"),
        ("scribble", "wrote to its input 0"),
        ("syntax", r"(?s)cannot be built here.*net\.h"),
    ],
)
def test_a_fault_in_the_c_is_named(fault, message):
    function = Builder.trace([TensorType((5,), F32)], Builder.negate)
    with pytest.raises((AssertionError, XlapyError), match=message):
        BundleProgram(function, misbundled(fault)).call_twice([np.ones(5, np.float32)])


def test_a_backend_with_no_bundles_is_refused_at_once(conform):
    done = conform("npu", "--bundle")
    assert done.returncode == 2 and done.report is None
    assert "makes no bundles" in done.stderr and "compile_bundle" in done.stderr


def test_a_missing_c_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    (worker := BundleWorker("cpu")).open()
    with pytest.raises(XlapyError, match=r"`no-such-cc .* cannot start"):
        worker.describe()
