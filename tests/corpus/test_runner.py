"""The runner itself: it must fail wrong results, and keep folding from passing a case."""

import numpy as np
import pytest

from xlapy import XlapyError
from xlapy.ir import Location, ops
from xlapy.text.parser import parse_source
from xlapy_conformance.case import with_results
from xlapy_conformance.corpus.cases import find_cases
from xlapy_conformance.corpus.checks import Check
from xlapy_conformance.corpus.programs import checked_program, lift_inputs
from xlapy_conformance.corpus.running import Status, run_case


def doubling(expected):
    return f"""
    func.func @double() {{
      %x = stablehlo.constant dense<1.5> : tensor<2xf32>
      %y = stablehlo.add %x, %x : tensor<2xf32>
      check.expect_almost_eq_const %y, dense<{expected}> : tensor<2xf32>
      func.return
    }}
"""


def test_each_chunk_gets_its_own_outcome(tmp_path):
    (tmp_path / "interpret").mkdir()
    chunks = [doubling(3.00001), doubling([3.0, 3.1]), "// No program.\n", doubling("oops")]
    (tmp_path / "interpret" / "add.mlir").write_text("// -----\n".join(chunks))
    cases = find_cases(tmp_path, "add*")
    assert [case.name for case in cases] == [f"interpret/add:{index}" for index in (0, 1, 3)]
    good, wrong, broken = (run_case(case, "reference") for case in cases)
    assert (good.status, wrong.status, broken.status) == (Status.PASSED, *[Status.FAILED] * 2)
    assert (
        "as arguments, at line 13: 1 of 2 elements of f32[2] differ, first at [1]" in wrong.detail
    )
    assert "add.mlir:23:" in broken.detail


def test_a_folder_without_vectors_is_refused(tmp_path):
    with pytest.raises(XlapyError, match="holds no test vectors"):
        find_cases(tmp_path)


def test_lifting_leaves_no_constant_to_fold():
    whole = checked_program(parse_source(doubling(3.0))).function
    lifted, arguments = lift_inputs(with_results(whole, whole.results[:1]))
    assert [node.op for node in lifted.nodes] == [ops.Add()]
    assert [each.tolist() for each in arguments] == [[1.5, 1.5]]


ULP = float(np.spacing(np.float32(1)))


@pytest.mark.parametrize(
    ("tolerance", "reorders", "actual", "expected", "passes"),
    [
        ({}, False, [np.nan, -0.0, np.inf], [np.nan, 0.0, np.inf], True),
        ({}, False, [1 + ULP], [1], False),
        ({"ulps": 3}, False, [1 + 3 * ULP], [1], True),
        ({"ulps": 3}, False, [1 + 4 * ULP], [1], False),
        ({"ulps": 3}, False, [-1], [1], False),
        ({"ulps": 3}, False, [np.inf], [np.finfo(np.float32).max], False),
        ({"absolute": 0.1}, False, [np.nan], [1], False),
        ({"ulps": 3}, True, [1, 4 * ULP], [1, 0], True),
        ({"ulps": 3}, True, [1, 5 * ULP], [1, 0], False),
    ],
)
def test_tolerances(tolerance, reorders, actual, expected, passes):
    check = Check(Location("case"), **tolerance)
    assert (check.mismatch(np.float32(actual), np.float32(expected), reorders) is None) == passes
