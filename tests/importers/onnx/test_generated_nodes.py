"""Random nodes of every operator that has attributes, compared with ONNX Runtime.

`XLAPY_ONNX_MINUTES=20` runs fresh seeds for that long. `XLAPY_ONNX_SEED=n` runs one seed.
"""

import collections
import contextlib
import itertools
import os
import random
import re
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

import xlapy
from tests.support import onnx_fused_recipes  # noqa: F401
from tests.support.onnx_differences import DIFFERENCES, as_f32, by_reference, widened
from tests.support.onnx_drafts import Draft, code_of, is_float, versions
from tests.support.onnx_models import by_onnx_runtime
from tests.support.onnx_recipes import RECIPES
from xlapy.importers.onnx import from_onnx
from xlapy.importers.onnx.operators import OPERATORS
from xlapy.importers.onnx.support import is_supported

pytestmark = pytest.mark.integration

SEEDS = [int(os.environ["XLAPY_ONNX_SEED"])] if "XLAPY_ONNX_SEED" in os.environ else range(12)
MINUTES = float(os.environ.get("XLAPY_ONNX_MINUTES", 0))
#: One example in this many runs on `cpu`, which has to compile it.
CPU_PERIOD = 40

_REFUSALS = (runtime.Fail, runtime.InvalidArgument, runtime.InvalidGraph, runtime.NotImplemented)
_REFUSALS += (runtime.RuntimeException, RuntimeError)
#: ONNX Runtime has these for few types or opsets, so ONNX's reference takes the rest.
_FEW_KERNELS = ("BitCast", "Col2Im", "EyeLike", "GlobalLpPool", "OneHot", "SwiGLU")
#: Their results depend on the width of the input's type.
_WIDTH_DEPENDENT = ("BitCast", "BitShift", "CastLike", "Range")
#: They round a float to an integer, and ONNX Runtime takes other steps to that float.
_REQUANTIZING = re.compile("QLinear|QGemm")
#: The standard rounds each step of these to the input's type.
_STEPWISE = ("Attention", "GroupNormalization", "LayerNormalization", "RMSNormalization")


def draft(name, seed):
    node = Draft(name, seed)
    RECIPES[name](node)
    return node


def expected_results(node, constants):
    """The oracle's name and results. It works in f32 for narrow floats, so it cannot overflow."""
    conversions = [np.asarray] if node.name in _WIDTH_DEPENDENT else [widened, as_f32]
    for convert in conversions:
        with contextlib.suppress(*_REFUSALS):
            return "ONNX Runtime", by_onnx_runtime(*node.model(constants, convert), optimize=False)
    if node.opset > NEWEST_OPSET or node.attributes.get("layout") or node.name in _FEW_KERNELS:
        return "ONNX's reference", by_reference(node, conversions[0])
    return None, None


def _runs_in(opset):
    node = draft("Transpose", 0)
    node.opset = opset
    try:
        return by_onnx_runtime(*node.model(convert=lambda array: array.astype("f4")))
    except _REFUSALS:
        return False


#: The newest opset that ONNX Runtime knows.
NEWEST_OPSET = next(filter(_runs_in, range(onnx.defs.onnx_opset_version(), 0, -1)))


def assert_close(node, actual, expected):
    assert actual.shape == expected.shape, f"the shape is {actual.shape}, not {expected.shape}"
    if not is_float(actual.dtype) and is_float(expected.dtype):
        # An exact value, which a tie lets round either way.
        limits = np.iinfo(actual.dtype)
        np.testing.assert_allclose(
            actual, expected.clip(limits.min, limits.max), rtol=0, atol=0.501
        )
        return
    if not is_float(actual.dtype):
        assert actual.dtype == expected.dtype, f"the type is {actual.dtype}, not {expected.dtype}"
        if _REQUANTIZING.search(node.name):
            np.testing.assert_allclose(actual.astype(int), expected.astype(int), rtol=0, atol=1)
        else:
            np.testing.assert_array_equal(actual, expected)
        return
    # A sum's error follows its terms, so it is measured against the greatest result.
    roundings = 16 if node.name in _STEPWISE else 2
    error = max(roundings * float(ml_dtypes.finfo(actual.dtype).eps), 1e-4)
    greatest = np.abs(expected[np.isfinite(expected)].astype("f8")).max(initial=1)
    with np.errstate(over="ignore"):
        expected = expected.astype(actual.dtype).astype("f8")
    np.testing.assert_allclose(actual.astype("f8"), expected, rtol=0, atol=error * greatest)


def assert_all_close(node, actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(node, ours, np.asarray(theirs))


def is_close(node, actual, expected):
    with contextlib.suppress(AssertionError):
        assert_close(node, actual, np.asarray(expected))
        return True
    return False


def compare(node, backend, constants):
    model, inputs = node.model(constants)
    actual = xlapy.compile(from_onnx(model), backend, fallback=False)(*inputs)
    actual = list(map(np.asarray, actual))
    for ours, declared in zip(actual, onnx.shape_inference.infer_shapes(model).graph.output):
        assert declared.type.tensor_type.elem_type in (0, code_of(ours.dtype))
    oracle, expected = expected_results(node, constants)
    if not oracle:
        return "no oracle"
    try:
        assert_all_close(node, actual, expected)
    except AssertionError:
        for difference, (applies, right_results) in DIFFERENCES.items():
            with contextlib.suppress(AssertionError):
                if applies(node):
                    for ours, usual, right in zip(
                        actual, expected, right_results(node), strict=True
                    ):
                        # A difference need not touch every output.
                        if not is_close(node, ours, usual):
                            assert_close(node, ours, np.asarray(right))
                    return difference
        raise
    return oracle


def check(name, seed):
    """Runs one example, and says what it was compared with, or which difference it showed."""
    node = draft(name, seed)
    constants = [at for at in range(1, len(node.inputs)) if node.flag()]
    backend = "reference" if node.randrange(CPU_PERIOD) else "cpu"
    try:
        return compare(node, backend, constants)
    except Exception as error:
        error.add_note(f"XLAPY_ONNX_SEED={seed}, on {backend}: {node}")
        raise


@pytest.mark.parametrize("name", RECIPES)
def test_operator(name):
    outcomes = [check(name, seed) for seed in SEEDS]
    assert len(SEEDS) == 1 or {"ONNX Runtime", "ONNX's reference"} & {*outcomes}


def test_fresh_seeds():
    """With no time given, one round of seeds that is the same in every run."""
    start, outcomes, failures = time.monotonic(), collections.Counter(), []
    for seed in itertools.count(random.randrange(2**40) if MINUTES else len(SEEDS)):
        for name in RECIPES:
            try:
                outcomes[check(name, seed)] += 1
            except Exception as error:
                failures.append(f"{error.__notes__[-1]}\n{str(error)[:500]}")
                print(failures[-1], flush=True)
        if (seconds := time.monotonic() - start) >= 60 * MINUTES:
            break
    print(f"{outcomes.total() + len(failures)} examples in {seconds:.0f} s: {dict(outcomes)}")
    assert not failures


def _attributes(name):
    if "." in name:
        parameters = OPERATORS[name].parameters.values()
        return {x.name for x in parameters if x.kind == x.KEYWORD_ONLY} - {"node"}
    schemas = [x for opset, x in versions(name).items() if is_supported("", name, opset)]
    return {attribute for schema in schemas for attribute in schema.attributes}


#: Other files have these, as they need oracles of their own.
_TESTED_APART = re.compile(r"Random|Bernoulli|Multinomial|ImageDecoder|DequantizePacked|ai\.onnx\.")


def test_every_attribute_of_every_supported_operator_is_drawn():
    missing = {}
    for name in {*OPERATORS, *(x.name for x in onnx.defs.get_all_schemas() if not x.domain)}:
        left = _attributes(name)
        for seed in range(300 * (name in RECIPES)):
            if not (left := left - draft(name, seed).attributes.keys()):
                break
        if left and not _TESTED_APART.match(name):
            missing[name] = left
    assert missing == {
        # xlapy refuses these.
        "Constant": {"value_string", "value_strings"},
        "TfIdfVectorizer": {"pool_strings"},
        "com.microsoft.MatMulNBits": {"weight_prepacked"},
        # These share the functions of the standard operators, and have only `axis`.
        "com.microsoft.DequantizeLinear": {"block_size", "output_dtype"},
        "com.microsoft.QuantizeLinear": {"block_size", "output_dtype", "precision", "saturate"},
    }


def test_the_manual_lists_every_deliberate_difference():
    manual = (Path(__file__).parents[3] / "docs/onnx.md").read_text().replace("`", "")
    assert [name for name in DIFFERENCES if f"| {name} |" not in manual] == []
