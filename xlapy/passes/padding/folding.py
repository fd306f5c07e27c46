"""Ops that combine the elements of an open axis. Its padding is masked with their identity."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import evolve

from xlapy.ir import BOOL, Builder, Node, Op, Value, extremes, ops
from xlapy.ir.algebra import identity
from xlapy.ir.numerics import from_bits
from xlapy.ir.ops.reduction import COMMUTATIVE
from xlapy.ir.ops.window import WindowAxis, window_padding
from xlapy.ir.sizes import are_same, is_open, is_same, maximum, range_of
from xlapy.passes.padding.loops import Outcome, Rule, by_loops, loops_of, require_fixed
from xlapy.passes.padding.scope import Scope, capacity, pin


def _mask_folds(scope: Scope, node: Node, operands: list[Value], fill: Any) -> None:
    for loop in loops_of(scope, node):
        for at, axis in loop.operands.items() if loop.result is None else ():
            operands[at] = scope.mask(operands[at], axis, node.operands[at].shape[axis], fill)


def _check(scope: Scope, node: Node, op: ops.Check, operands: list[Value]) -> Outcome:
    for axis, size in enumerate(node.operands[0].shape):
        operands[0] = scope.mask(operands[0], axis, size, True)
    blamed = [scope.mark(each, node.operands[0].shape) for each in operands[1:]]
    return scope.build.apply_all(
        op, operands[0], *[scope.fit(x, operands[0].shape) for x in blamed]
    )


def _dot(scope: Scope, node: Node, op: ops.DotGeneral, operands: list[Value]) -> Outcome:
    # Both factors, since zero times a NaN is no zero.
    _mask_folds(scope, node, operands, 0)
    return by_loops(scope, node, op, operands, (0, 1))


def identity_of(combiner: Op | None, value: Value) -> Any:
    is_ordered = isinstance(combiner, ops.Maximum | ops.Minimum)
    if not isinstance(combiner, COMMUTATIVE) or (is_ordered and value.element.is_complex):
        return None
    return identity(combiner, value.element)


def _reduce(scope: Scope, node: Node, op: ops.Reduce, operands: list[Value]) -> Outcome:
    count, shape, build = len(node.results), node.operands[0].shape, scope.build
    folded = [axis for axis in op.axes if is_open(shape[axis])]
    if not folded or (fill := identity_of(op.combiner, operands[0])) is not None:
        _mask_folds(scope, node, operands, fill if folded else 0)
        return by_loops(scope, node, op, operands, range(count))

    # The body has no known identity, so a flag says of each element whether it counts.
    def body(inner: Builder, *given: Value) -> list[Value]:
        *held, has_held = given[: count + 1]
        *new, has_new = given[count + 1 :]
        joined = inner.inline(op.body, *held, *new)
        chosen = [
            inner.select(has_new, inner.select(has_held, both, b), a)
            for a, b, both in zip(held, new, joined)
        ]
        return [*chosen, inner.or_(has_held, has_new)]

    inputs = [scope.mark(scope.fit(x, operands[0].shape), shape) for x in operands[:count]]
    flags = build.full(inputs[0].type.with_element(BOOL), True)
    for axis in folded:
        flags = scope.mask(flags, axis, shape[axis], False)
    inits = [*operands[count:], build.constant(True)]
    flagged = ops.Reduce(op.axes, Builder.trace([each.type for each in inits] * 2, body))
    return build.apply_all(flagged, *inputs, flags, *inits)[:count]


def _softmax(scope: Scope, node: Node, op: ops.Softmax, operands: list[Value]) -> Outcome:
    """Whole, for a backend that takes it so. Live extents need a mask before each reduction."""
    if scope.is_live or extremes(node.type.element)[0] != -math.inf:
        return by_loops(scope, node, op, operands)
    masked = scope.mask(operands[0], op.axis, node.type.shape[op.axis], -math.inf)
    return scope.build.apply(op, masked)


def _with_lengths(
    scope: Scope, op: ops.Attention, originals: Sequence[Value], operands: Sequence[Value]
) -> tuple[ops.Attention, dict[str, Value]]:
    """Open keys become its `lengths`, so that a cache needs no mask and is read in place."""
    build, given, types = scope.build, op.named(operands), [each.type for each in originals]
    (_, heads, _, depth), key, keys = types[0].shape, types[1].shape, op.key_count(*types)
    require_fixed(heads, depth, key[1], *(key if "pages" in given else ()))
    rows = given["query"].shape[:1]
    for name, original in op.named(originals).items():
        axis = 3 if name in ("mask", "bias") else 2
        if name in ("key", "value", "mask", "bias") and is_open(original.shape[axis]):
            ends = [keys * (each == axis) for each in range(4)]
            given[name] = scope.mark(scope.fit_axis(given[name], axis, capacity(keys)), ends)
    if is_open(keys):
        length = build.broadcast_to(scope.length(keys), rows)
        given["lengths"] = build.minimum(given.get("lengths", length), length)
    if is_open(op.offset):
        offset = build.broadcast_to(scope.length(op.offset), rows)
        given["offsets"] = build.add(given["offsets"], offset) if "offsets" in given else offset
        op = evolve(op, offset=0)
    return op, given


def _attention(scope: Scope, node: Node, op: ops.Attention, operands: list[Value]) -> Outcome:
    op, given = _with_lengths(scope, op, node.operands, operands)
    return op.on(scope.build, **given)


def _attention_grad(
    scope: Scope, node: Node, op: ops.AttentionGrad, operands: list[Value]
) -> Outcome:
    """A query in the padding gets finite scores and a gradient of zero, so it adds nothing."""
    queries = node.operands[0].shape[2]
    forward, given = _with_lengths(scope, op.forward, node.operands[1:], operands[1:])
    originals = op.forward.named(node.operands[1:])
    for name, fill in (("query", 0), ("mask", True), ("bias", 0)):
        if name in given and is_open(originals[name].shape[2]):
            given[name] = scope.mask(given[name], 2, queries, fill)
    gradient = scope.mask(operands[0], 2, queries, 0)
    return ops.AttentionGrad(forward).on(scope.build, gradient, **given)


def _has_open_padding(window: Sequence[WindowAxis]) -> bool:
    return any(is_open(x.low) or is_open(x.high) for x in window if not is_open(x.size))


def _is_weight_gradient(node: Node, op: ops.Convolution) -> bool:
    """Whether its window grows with its image, so that the result has one size."""
    is_plain = set(op.lhs_dilation) == {1} and not any(op.window_reversal)
    return is_plain and not any(map(is_open, (*node.type.shape, *op.padding_low)))


def _weight_gradient(
    scope: Scope, node: Node, op: ops.Convolution, operands: list[Value]
) -> Outcome:
    """Both factors end in zeros. A NaN at the image's far edge may then reach more of the taps."""
    _mask_folds(scope, node, operands, 0)
    for at, axes in enumerate((op.input_axes, op.kernel_axes)):
        for axis in axes[2:]:
            operands[at] = scope.mask(operands[at], axis, node.operands[at].shape[axis], 0)
    image, kernel = operands
    places = zip(op.window(kernel.shape), op.input_axes[2:], op.output_axes[2:])
    high = [
        (node.type.shape[result] - 1) * motion.stride + motion.span - motion.low - image.shape[axis]
        for motion, axis, result in places
    ]
    return scope.build.apply(evolve(op, padding_high=high), image, kernel)


def _convolution(scope: Scope, node: Node, op: ops.Convolution, operands: list[Value]) -> Outcome:
    image, kernel = (each.shape for each in node.operands)
    window, looped = (
        op.window(kernel),
        {x for y in loops_of(scope, node) for x in y.operands.items()},
    )
    sums_image = any(is_open(x.size) for x in window) and _is_weight_gradient(node, op)
    if sums_image:
        looped |= {(1, axis) for axis in op.kernel_axes[2:]}
    require_fixed(
        *[image[axis] for axis in op.input_axes[:2] if (0, axis) not in looped],
        *[size for axis, size in enumerate(kernel) if (1, axis) not in looped],
        *op.window_strides,
    )
    if sums_image:
        return _weight_gradient(scope, node, op, operands)
    if _has_open_padding(window):
        motions = dict(zip(op.input_axes[2:], window))
        pad = window_padding([motions.get(axis, WindowAxis(1)) for axis in range(len(image))])
        zeros, ones = [0] * len(window), [1] * len(window)
        plain = evolve(op, padding_low=zeros, padding_high=zeros, lhs_dilation=ones)
        return Builder.trace(
            node.operand_types,
            lambda b, x, w: b.apply(plain, b.apply(pad, x, b.constant(0, x.element)), w),
        )
    _mask_folds(scope, node, operands, 0)
    for axis, motion in zip(op.input_axes[2:], window):
        if motion.high > 0:
            operands[0] = scope.mask(operands[0], axis, image[axis], 0)
    return by_loops(scope, node, op, operands, (0, 1))


def is_scan(node: Node, axis: int) -> bool:
    """Or a fold of the whole axis. A longer window only folds more inits, which changes nothing."""
    op, value = node.op, node.operands[0]
    assert isinstance(op, ops.ReduceWindow)
    init, neutral = node.operands[len(node.results)].op, identity_of(op.combiner, value)
    motion, size = op.window[axis], value.shape[axis]
    sides = ((motion.size - 1, 0), (0, motion.size - 1), (0, 0))
    return (
        isinstance(init, ops.Constant)
        and neutral is not None
        and bool(init.value == neutral)
        and motion.stride == motion.base_dilation == motion.dilation == 1
        and any(are_same((motion.low, motion.high), each) for each in sides)
        and (
            any(is_same(motion.size, each) for each in (size, maximum(size, 1)))
            # A window of max(1, n) keeps that form when n is later found to be positive.
            or (range_of(motion.size)[1] == range_of(size)[1] and motion.size == size)
        )
    )


def _reduce_window(
    scope: Scope, node: Node, op: ops.ReduceWindow, operands: list[Value]
) -> Outcome:
    count, shape, window = len(node.results), node.operands[0].shape, op.window
    require_fixed(*op.window_strides, *op.base_dilations, *op.window_dilations)
    if _has_open_padding(window):
        zeros, pad = [0] * len(shape), window_padding(window)
        plain = evolve(op, padding_low=zeros, padding_high=zeros, base_dilations=[1] * len(shape))
        return Builder.trace(
            node.operand_types,
            lambda b, *x: b.apply_all(
                plain, *[b.apply(pad, *pair) for pair in zip(x, x[count:])], *x[count:]
            ),
        )
    for axis, (motion, size) in enumerate(zip(window, shape)):
        if is_open(motion.size) and not is_scan(node, axis):
            pin([motion.size, motion.low, motion.high])
        for at in range(count):
            operands[at] = scope.fit_axis(operands[at], axis, capacity(size))
            if range_of(motion.high)[1] > 0 or (is_open(motion.size) and not is_open(motion.low)):
                operands[at] = scope.mask(operands[at], axis, size, operands[count + at])
            elif is_open(motion.size):
                operands[at] = scope.mark(
                    operands[at], [size * (x == axis) for x in range(axis + 1)]
                )
    return by_loops(scope, node, op, operands, range(count))


def _sort(scope: Scope, node: Node, op: ops.Sort, operands: list[Value]) -> Outcome:
    shape, padded = node.type.shape, operands[0].shape
    if not is_open(shape[op.axis]):
        return by_loops(scope, node, op, operands)

    def real_first(build: Builder, a_is_real: Value, b_is_real: Value, *pairs: Value) -> Value:
        (is_before,) = build.inline(op.comparator, *pairs)
        return build.and_(a_is_real, build.or_(build.not_(b_is_real), is_before))

    flags = scope.is_real(padded, op.axis, shape[op.axis])
    types = [flags.type.with_shape(())] * 2 + list(op.comparator.parameter_types)
    rows = [scope.mark(scope.fit(each, padded), shape) for each in operands]
    return scope.build.apply_all(ops.Sort(op.axis, Builder.trace(types, real_first)), flags, *rows)[
        1:
    ]


def _top_k(scope: Scope, node: Node, op: ops.TopK, operands: list[Value]) -> Outcome:
    """Of equal elements the earlier wins, so the padding loses even to the least."""
    (value,), axis, element = operands, node.type.rank - 1, node.type.element
    least: Any = extremes(element)[0]
    if least == -math.inf:
        least = from_bits(np.asarray((1 << element.bits) - 1), element)  # The least NaN.
    value = scope.fit_axis(value, axis, max(value.shape[axis], capacity(op.k)))
    masked = scope.mask(value, axis, node.operands[0].shape[axis], least)
    return by_loops(scope, node, op, [masked], (0,))


RULES: dict[type[Op], Rule] = {
    ops.Attention: _attention,
    ops.AttentionGrad: _attention_grad,
    ops.Check: _check,
    ops.Convolution: _convolution,
    ops.DotGeneral: _dot,
    ops.Reduce: _reduce,
    ops.ReduceWindow: _reduce_window,
    ops.Softmax: _softmax,
    ops.Sort: _sort,
    ops.TopK: _top_k,
}
