"""Folds batch norm and other constant scales into the weights of the product before them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
from attrs import frozen

from xlapy.ir import F32, F64, Array, Function, Node, Value, ops
from xlapy.ir.mapping import PIECE_BYTES, evict, flat_bytes, store
from xlapy.ir.ops.quantized import spread
from xlapy.ir.weights import once
from xlapy.passes.packing import derive_from, known_array, map_products
from xlapy.passes.products import (
    along,
    per_channel,
    result_axis,
    root_constant,
)
from xlapy.passes.rebuild import Rebuilder, bottom_up

_NORM = ops.BatchNormInference


@frozen(eq=False)
class Affine:
    """`scale * x + shift`, each one number or one for every index of `axis`."""

    scale: Array
    shift: Array
    axis: int | None = None

    @staticmethod
    def identity() -> Affine:
        return Affine(np.ones(1), np.zeros(1))

    def then(self, step: Affine) -> Affine | None:
        """Both in turn, if that is finite and varies along only one axis."""
        if None not in (self.axis, step.axis) and self.axis != step.axis:
            return None
        with np.errstate(all="ignore"):
            scale, shift = self.scale * step.scale, self.shift * step.scale + step.shift
        if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
            return None
        return Affine(scale, shift, step.axis if self.axis is None else self.axis)


def affine_step(node: Node, x: Value) -> Affine | None:
    """What `node` does to its operand `x`, if its other operands are per-channel constants."""
    op, (one, zero) = node.op, (np.ones(1), np.zeros(1))
    if not isinstance(op, ops.Add | ops.Subtract | ops.Multiply | ops.Divide | _NORM):
        return None
    found = [per_channel(each) for each in node.operands if each is not x]
    vectors = [each[1].astype(np.float64) for each in found if each is not None]
    is_first = node.operands[0] is x
    if len(vectors) != len(node.operands) - 1 or found[0] is None:
        return None
    axis, number = found[0][0], vectors[0]
    with np.errstate(all="ignore"):
        if isinstance(op, _NORM):
            gain, offset, mean, variance = vectors
            scale = gain / np.sqrt(variance + op.epsilon)
            return Affine(scale, offset - mean * scale, op.feature_index) if is_first else None
        if isinstance(op, ops.Divide):
            return Affine(1 / number, zero, axis) if is_first else None
    if isinstance(op, ops.Subtract):
        return Affine(one, -number, axis) if is_first else Affine(-one, number, axis)
    return Affine(one, number, axis) if isinstance(op, ops.Add) else Affine(number, zero, axis)


def fold_scales(function: Function) -> Function:
    return bottom_up(function, _fold)


def _fold(function: Function) -> Function:
    if not any(isinstance(node.op, ops.DotGeneral | ops.Convolution) for node in function.nodes):
        return function
    users = function.users()
    for result in function.results:
        users[result] = []  # A chain ends at a value that is returned.
    found = map_products(lambda product: _plan(product, users), function)
    plans = {plan.last: plan for plan in found.values() if plan}
    build = Rebuilder(function)
    for node in function.nodes:
        if (plan := plans.get(node)) is None:
            build.keep(node)
            continue
        build.location = plan.product.location
        operands = list(build.current(plan.product.operands))
        operands[plan.side] = build.constant(plan.weights)
        result = build.apply(plan.product.op, *operands)
        if plan.effect.shift.any():
            build.location = node.location
            result = build.add(result, spread(build, result, plan.effect.axis, plan.effect.shift))
        build.bind(node.results, [result])
    return build.done()


@frozen(eq=False)
class _Plan:
    """The nodes from `product` to `last` become a product with new weights, and one addition."""

    product: Node
    last: Node
    side: int
    weights: Array
    effect: Affine


def _plan(product: Node, users: Mapping[Value, list[Node]]) -> _Plan | None:
    # Narrower weights would lose precision, and shared ones would be held twice.
    if product.elements not in ({F32}, {F64}):
        return None
    side = int(known_array(product.operands[1]) is not None)
    weights = product.operands[side]
    array = known_array(weights)
    if array is None or not array.size or len(users[root_constant(weights)]) != 1:
        return None
    sources = {result_axis(product, axis, side): axis for axis in range(array.ndim)}
    effect, value = Affine.identity(), product.result
    while len(users[value]) == 1 and (step := affine_step(users[value][0], value)):
        longer = effect.then(step)
        if longer is None or (longer.axis is not None and longer.axis not in sources):
            break
        effect, value = longer, users[value][0].result
    limits = np.finfo(array.dtype)
    if (effect.scale == 1).all() or np.abs(effect.shift).max() > limits.max:
        return None
    axis = None if effect.scale.size == 1 or effect.axis is None else sources[effect.axis]
    others = tuple(each for each in range(array.ndim) if each != axis)
    fact = "peaks", others, array.shape, array.strides, array.dtype
    peaks = once(array, fact, lambda: _peaks(array, others))
    with np.errstate(all="ignore"):
        scaled = peaks * np.abs(effect.scale)
    # A channel must neither overflow nor lose its precision among the subnormal numbers.
    is_zero = (peaks == 0) | (effect.scale == 0)
    if not np.all((scaled < limits.max / 2) & (is_zero | (scaled > limits.tiny / limits.eps))):
        return None
    scale = along(effect.scale, axis, array.ndim)
    how = ("scaled", scale.shape, scale.tobytes())
    folded = derive_from(weights, how, lambda array: _scaled(array, scale))
    return _Plan(product, value.node, side, folded, effect)


def _scaled(array: Array, scale: Array) -> Array:
    """It goes to its file a few rows at a time, and is never whole in memory."""
    rows, scales = np.atleast_1d(array, np.broadcast_to(scale, array.shape))
    step = max(1, PIECE_BYTES // rows[:1].nbytes)
    buffer = np.empty_like(rows[:step], order="C")

    def pieces() -> Iterator[Array]:
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            yield flat_bytes(np.multiply(part, scales[start : start + step], buffer[: len(part)]))

    return store(array.nbytes, pieces()).view(array.dtype).reshape(array.shape)


def _peaks(array: Array, axes: tuple[int, ...]) -> Array:
    peaks: Array = np.maximum(array.max(axes), -array.min(axes)).reshape(-1).astype(np.float64)
    evict(array)
    return peaks
