"""Inputs and runners for the scalar functions. Run as a module, it prints the measured errors."""

import math

import ml_dtypes
import numpy as np

import xlapy
from xlapy.ir import Builder, TensorType, ops
from xlapy.ir.accuracy import ULP_BOUNDS
from xlapy.ir.interpreter import evaluate
from xlapy.ir.numerics import convert, from_bits, to_bits, widen
from xlapy.ir.types import F32, F64, element_type
from xlapy.passes import is_primitive, lower


def arithmetic_only(node):
    """The primitives, less the three that have lowerings of their own."""
    float_remainder = isinstance(node.op, ops.Remainder) and node.type.element.is_float
    return is_primitive(node) and not (float_remainder or isinstance(node.op, ops.Exp | ops.Log))


def arithmetic_in_32_bits(node):
    return arithmetic_only(node) and all(element.bits <= 32 for element in node.elements)


def function_of(op, arrays):
    types = [TensorType.of(array) for array in arrays]
    return Builder.trace(types, lambda build, *operands: build.apply_all(op, *operands))


def lowered(function, supports=arithmetic_only):
    result = lower(function, supports)
    declined = [node for node in result.walk() if not supports(node)]
    assert all(isinstance(node.op, ops.While) for node in declined), declined
    return result


def reference(op, *arrays):
    return evaluate(function_of(op, arrays), arrays)[0]


def run_lowered(op, *arrays, supports=arithmetic_only):
    return evaluate(lowered(function_of(op, arrays), supports), arrays)[0]


def run_in_32_bits(op, *arrays):
    return run_lowered(op, *arrays, supports=arithmetic_in_32_bits)


def on_cpu(function, *arrays):
    return [
        np.asarray(result) for result in xlapy.compile(function, "cpu", fallback=False)(*arrays)
    ]


def run_on_cpu(op, *arrays):
    return on_cpu(function_of(op, arrays), *arrays)[0]


def run_on_cpu_in_32_bits(op, *arrays):
    return on_cpu(lowered(function_of(op, arrays), arithmetic_in_32_bits), *arrays)[0]


def random_bits(element, count, rng):
    return from_bits(rng.integers(0, 2**64, count, np.uint64), element)


def special_values(dtype):
    info = np.finfo(dtype)
    limits = [
        info.max,
        info.smallest_normal,
        info.smallest_subnormal,
        1 + info.eps,
        1 - info.epsneg,
    ]
    sizes = np.array([0, 0.25, 0.5, 1, 1.5, 2, 2.5, 3, 8, 27, 1e10, np.inf, np.nan, *limits], dtype)
    return np.concatenate([sizes, -sizes])


def edge_values(element, count):
    """The awkward values of any real type, then `count` random bit patterns."""
    rng = np.random.default_rng(0)
    if element.is_bool:
        return np.array([False, True])
    if element.is_float:
        edges = convert(special_values(np.float64 if element == F64 else np.float32), element)
        edges = np.concatenate([edges, convert(rng.integers(-99, 99, count // 5) / 4, element)])
    else:
        low, high = element.integer_range
        sizes = [0, 1, 2, 3, 5, element.bits - 1, element.bits, element.bits + 1, low, high]
        patterns = [sign * size % 2**64 for size in sizes for sign in (1, -1)]
        edges = from_bits(np.array(patterns, np.uint64), element)
    return np.concatenate([edges, random_bits(element, count, rng)])


def assert_identical(actual, expected, *inputs):
    """Equal bit for bit, except that any NaN matches any other. `inputs` explain a failure."""
    assert TensorType.of(actual) == TensorType.of(expected)
    with np.errstate(invalid="ignore"):
        both_nan = np.isnan(widen(actual)) & np.isnan(widen(expected))
    wrong = (to_bits(actual) != to_bits(expected)) & ~both_nan
    shown = [x[wrong][:4] if isinstance(x, np.ndarray) else x for x in (actual, expected, *inputs)]
    assert not wrong.any(), f"actual, expected and inputs: {shown}"


def all_pairs(values):
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def floats(dtype, count, rng):
    """Equal shares of random bit patterns, of four scales around 0, and of numbers close to 1."""
    share = count // 6
    overflow = np.log(float(np.finfo(dtype).max))
    scaled = [rng.uniform(-scale, scale, share) for scale in (1, 4, 30, 1.2 * overflow)]
    near_one = 1 + rng.uniform(-1, 1, share) * 2.0 ** rng.uniform(-np.finfo(dtype).nmant, 0, share)
    patterns = random_bits(element_type(dtype), share, rng)
    return rng.permutation(np.concatenate([patterns, *scaled, near_one], dtype=dtype))


def operands_for(kind, dtype, count):
    rng = np.random.default_rng(0)
    x = floats(dtype, count, rng)
    if kind in (ops.Zeta, ops.Polygamma):
        orders = rng.integers(1, 9, x.size) if kind is ops.Polygamma else rng.uniform(1, 9, x.size)
        return [orders.astype(dtype), np.abs(x if kind is ops.Zeta else np.clip(x, -1000, 1000))]
    if kind.arity == 1:
        return [np.concatenate([special_values(dtype), x])]
    y = floats(dtype, count, rng)
    if kind is ops.Power:  # Spread half of the results over the whole range of the type.
        with np.errstate(all="ignore"):
            x[::2] = np.abs(x[::2])
            y[::2] = rng.uniform(-1.2, 1, x[::2].size) * np.finfo(dtype).maxexp / np.log2(x[::2])
    return [np.concatenate(pair) for pair in zip(all_pairs(special_values(dtype)), (x, y))]


def worst_error(kind, element, run, count):
    """The largest error in ULP, and the operands that have it."""
    operands = operands_for(kind, element.dtype, count)
    errors = ulp_errors(
        run(kind(), *operands), reference(kind(), *operands), ULP_BOUNDS[kind].floor
    )
    return errors.max(), [operand[errors.argmax()] for operand in operands]


def accuracy_row(kind, count):
    """A row of the table in docs/numerics.md."""
    cells = [f"`{kind.name}`"]
    for element, runs in (
        (F32, (run_lowered, run_on_cpu)),
        (F32, (run_in_32_bits, run_on_cpu_in_32_bits)),
        (F64, (run_lowered, run_on_cpu)),
    ):
        measured = max(worst_error(kind, element, run, count)[0] for run in runs)
        bound = ULP_BOUNDS[kind].ulps(element, has_f64=run_lowered in runs)
        cells.append(f"{bound} ({math.ceil(measured)})")
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    for each in ULP_BOUNDS:
        print(accuracy_row(each, 600_000), flush=True)


def ulp_errors(actual, expected, floor=0.0):
    """The error of each real float element, in ULP of the expected value.

    Infinity counts as the number after the largest. A wrong NaN has an infinite error.
    """
    info = ml_dtypes.finfo(expected.dtype)
    largest = float(info.max)
    with np.errstate(all="ignore"):
        got, want = actual.astype(np.float64), expected.astype(np.float64)
        size = np.clip(np.abs(want), max(floor, float(info.smallest_normal)), largest)
        unit = np.ldexp(1.0, np.frexp(size)[1] - 1 - info.nmant)
        gap = np.abs(np.clip(got, -largest, largest) - np.clip(want, -largest, largest))
        errors = gap / unit + (np.isinf(got) != np.isinf(want))
    return np.where(np.isnan(got) & np.isnan(want), 0.0, np.where(np.isnan(errors), np.inf, errors))
