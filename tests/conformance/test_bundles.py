import shlex
from pathlib import Path

import numpy as np
import pytest

import xlapy
from tests.support import faulty_bundles
from xlapy import XlapyError
from xlapy.backend import get_backend
from xlapy.ir import F32, Builder, TensorType
from xlapy_conformance.bundles.program import BundleProgram
from xlapy_conformance.bundles.properties import BUNDLE_PROPERTIES
from xlapy_conformance.bundles.worker import BundleWorker
from xlapy_conformance.hardware.opening import open_judge
from xlapy_conformance.interface import Subject
from xlapy_conformance.oracle import assert_conforms
from xlapy_conformance.reproducers import read_reproducer
from xlapy_conformance.settings import Settings

pytestmark = pytest.mark.integration


def misbundled(fault):
    return faulty_bundles.xlapy_backend().with_options(f"fault={fault}")


def test_a_fault_that_only_a_bundle_has_is_found_shrunk_and_replayed(conform):
    done = conform("misbundled", "--bundle", "-k", "op[subtract-i32] or op[negate-i32]")
    assert done.returncode == 1 and "through bundles" in done.stdout
    assert done.report["matrix"] == {"negate": {"i32": "native"}, "subtract": {"i32": "wrong"}}
    (finding,) = done.report["findings"]
    assert finding["operations"] == 1
    assert conform(*shlex.split(finding["replay"])[2:]).returncode == 1
    case = read_reproducer(Path(finding["path"]))
    assert_conforms(case, xlapy.compile(case.function, "misbundled", False)(*case.arguments))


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


def test_a_backend_with_no_bundles_is_refused_before_any_check():
    with pytest.raises(XlapyError, match=r"'npu': it makes no bundles.*compile_bundle"):
        open_judge(Settings(backend="npu", bundle=True))


def test_a_fault_in_a_drivers_table_is_found(monkeypatch):
    backend = get_backend("opencl")
    BUNDLE_PROPERTIES["bundle_capacities"](subject := Subject(backend, "0", 1))
    kind, compile_bundle = type(compiler := backend.create_compiler()), compiler.compile_bundle

    def with_short_reads(_, *arguments):
        files = dict(compile_bundle(*arguments))
        wrong = b"#define clEnqueueReadBuffer(q, m, w, at, n, ...) "
        wrong += b"clEnqueueReadBuffer(q, m, w, at, (n) - 4 * ((n) > 64), __VA_ARGS__)\n"
        include = b"#include <CL/cl.h>\n"
        files["xlapy_opencl.c"] = files["xlapy_opencl.c"].replace(include, include + wrong)
        return files

    monkeypatch.setattr(kind, "compile_bundle", with_short_reads)
    with pytest.raises(AssertionError, match="wrong at the length 40"):
        BUNDLE_PROPERTIES["bundle_capacities"](subject)


def test_a_missing_c_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    (worker := BundleWorker("cpu")).open()
    with pytest.raises(XlapyError, match=r"`no-such-cc .* cannot start"):
        worker.describe()
