"""The reference meanings of the structural ops, with XLA as an independent oracle."""

import jax
import numpy as np
import pytest
from hypothesis import assume, given, settings
from jax import lax

from tests.support import structure as cases
from tests.support.structure import assert_same, binary, keep_new, run, seeded
from xlapy.ir import ops

pytestmark = pytest.mark.integration

# Each example is an XLA compilation.
few = settings(seeded, max_examples=25)
TYPES = ("float32", "int32")


def xla(function, *arrays):
    return jax.tree.leaves(jax.jit(function)(*arrays))


def small(indices):
    """Near the operand, and i32 since JAX has 64-bit types off."""
    return np.clip(indices.astype(np.float64), -9, 9).astype(np.int32)


def vector_last(addressing, indices):
    """JAX wants the index vector last. Gives such indices and their batching axes."""
    if addressing.vector_axis == indices.ndim:
        indices = indices[..., None]
    return np.moveaxis(indices, addressing.vector_axis, -1), tuple(addressing.batch_pairs.values())


@few
@given(cases.dots(TYPES, mixed=False))
def test_dot_general(case):
    op, operands = case
    numbers = (op.lhs_contracting, op.rhs_contracting), (op.lhs_batch, op.rhs_batch)
    expected = xla(lambda a, b: lax.dot_general(a, b, numbers), *operands)
    assert_same(run(op, *operands), expected, zero_sign=False)


@few
@given(cases.convolutions(("float32",), sizes=cases.SIZES.map(lambda size: size + 1)))
def test_convolution(case):
    op, operands = case
    assume(op.window_strides)

    def convolve(image, kernel):
        return lax.conv_general_dilated(
            image,
            lax.rev(kernel, op.reversed_kernel_axes),
            op.window_strides,
            list(zip(op.padding_low, op.padding_high)),
            op.lhs_dilation,
            op.rhs_dilation,
            lax.ConvDimensionNumbers(op.input_axes, op.kernel_axes, op.output_axes),
            op.feature_group_count,
            op.batch_group_count,
        )

    assert_same(run(op, *operands), xla(convolve, *operands), zero_sign=False)


@few
@given(cases.gathers(TYPES))
def test_gather(case):
    op, (operand, indices) = case
    at, batching = vector_last(op.addressing, small(indices))
    assume(operand.size and 0 not in op.slice_sizes)
    numbers = lax.GatherDimensionNumbers(
        op.offset_dims,
        op.collapsed_slice_dims,
        op.start_index_map,
        op.operand_batching_dims,
        batching,
    )
    expected = xla(lambda x, i: lax.gather(x, i, numbers, op.slice_sizes, mode="clip"), operand, at)
    assert_same(run(op, operand, indices), expected)


@few
@given(cases.scatters(TYPES))
@pytest.mark.parametrize("adds", [False, True])
def test_scatter(adds, case):
    op, operands = case
    count = len(operands) // 2
    operand, indices, update = (operands[i].astype(np.int32) for i in (0, count, -1))
    assume(operand.size and op.scatter_dims_to_operand_dims)  # XLA fails on rank 0.
    at, batching = vector_last(op.addressing, small(indices))
    # XLA drops a window that is partly outside, where the spec drops only those elements.
    # Padding the operand makes every such window fit, so the two agree.
    margins = [
        (20 * (axis in op.scatter_dims_to_operand_dims),) * 2 for axis in range(operand.ndim)
    ]
    numbers = lax.ScatterDimensionNumbers(
        op.update_window_dims,
        op.inserted_window_dims,
        op.scatter_dims_to_operand_dims,
        op.input_batching_dims,
        batching,
    )
    scatter = lax.scatter_add if adds else lax.scatter
    padded = np.pad(operand, margins)
    (expected,) = xla(lambda *xs: scatter(*xs, numbers, mode="drop"), padded, at + 20, update)
    inside = tuple(slice(low, low + size) for (low, _), size in zip(margins, operand.shape))
    body = binary(ops.Add(), "int32") if adds else keep_new("int32")
    assert_same(run(op.with_regions([body]), operand, small(indices), update), [expected[inside]])


@few
@given(cases.reduce_windows(("int32",)))
def test_reduce_window(case):
    op, (operand, *_) = case
    operand, op = operand.astype(np.int32), op.with_regions([binary(ops.Add(), "int32")])
    assume(operand.size and all(a.padded(n) >= 0 for a, n in zip(op.window, operand.shape)))
    padding = list(zip(op.padding_low, op.padding_high))
    motion = (
        op.window_dimensions,
        op.window_strides,
        padding,
        op.base_dilations,
        op.window_dilations,
    )
    expected = xla(lambda x: lax.reduce_window(x, 0, lax.add, *motion), operand)
    assert_same(run(op, operand, np.int32(0)), expected)


@few
@given(cases.select_and_scatters(("float32",), special=False))
def test_select_and_scatter_is_the_gradient_of_max_pooling(case):
    op, (operand, source, init) = case
    assume(operand.ndim)  # XLA aborts on rank 0.
    op = op.with_regions([binary(ops.Compare("GE"), "float32"), op.scatter])
    motion = op.window_dimensions, op.window_strides, list(zip(op.padding_low, op.padding_high))

    def gradient(x, upstream):
        return jax.vjp(lambda x: lax.reduce_window(x, -np.inf, lax.max, *motion), x)[1](upstream)

    assert_same(run(op, operand, source, init), xla(gradient, operand, source))


@few
@given(cases.sorts(("int32",)))
def test_sort(case):
    op, operands = case
    less = cases.region(["int32"] * 4, lambda build, a, b, *_: build.compare("LT", a, b))
    expected = xla(lambda *xs: lax.sort(xs, op.axis, is_stable=True), *operands)
    assert_same(run(op.with_regions([less]), *operands), expected)


@few
@given(cases.top_ks(TYPES))
def test_top_k(case):
    op, operands = case
    assert_same(run(op, *operands), xla(lambda x: lax.top_k(x, op.k), *operands))
