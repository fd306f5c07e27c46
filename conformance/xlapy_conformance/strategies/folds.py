"""Recipes for ops with a scalar body: reductions, windows, sorts and map."""

from __future__ import annotations

import math

import numpy as np

from xlapy.ir import I32, Builder, ElementType, Function, Kind, Op, TensorType, Value, extremes, ops
from xlapy.ir.numerics import convert
from xlapy_conformance.strategies.draft import Draft, Recipe

_REAL = Kind.BOOL | Kind.INTEGER | Kind.FLOAT


def combiners(element: ElementType) -> list[Op]:
    """Associative and commutative ops, so that the order of a fold matters only to rounding."""
    if element.is_complex:
        return [ops.Add(), ops.Add(), ops.Multiply()]
    common = [ops.Add(), ops.Add(), ops.Add(), ops.Maximum(), ops.Maximum(), ops.Minimum()]
    bitwise = [] if element.is_float else [ops.And(), ops.Or(), ops.Xor()]
    return [*common, ops.Multiply(), *bitwise]


def scalar_body(op: Op, element: ElementType) -> Function:
    return Builder.trace([TensorType((), element)] * 2, lambda build, a, b: build.apply(op, a, b))


def max_pool(build: Builder, image: Value) -> Value:
    """Of each 2 by 2 block of a channels-last image."""
    window, ones, none = (1, 2, 2, 1), (1,) * 4, (0,) * 4
    largest = scalar_body(ops.Maximum(), image.element)
    op = ops.ReduceWindow(window, window, ones, ones, none, none, largest)
    return build.apply(op, image, build.constant(extremes(image.element)[0], image.element))


def _identity(draft: Draft, op: Op, element: ElementType) -> Value:
    """A fold may use its initial value any number of times, so that must make no difference."""
    if isinstance(op, ops.Maximum | ops.Minimum):
        if draft.choose.chance(5):
            return draft.operand((), element)
        return draft.build.constant(extremes(element)[isinstance(op, ops.Minimum)], element)
    value = convert(np.asarray({"multiply": 1, "and": -1}.get(op.name, 0)), element)
    return draft.bind(value) if draft.choose.chance(5) else draft.build.constant(value)


def _argmax_body(build: Builder, a: Value, i: Value, b: Value, j: Value) -> tuple[Value, Value]:
    """As JAX writes it: NaN wins, and ties go to the lower index."""
    wins = build.or_(build.compare("GT", a, b), build.compare("NE", a, a))
    both_nan = build.and_(build.compare("NE", a, a), build.compare("NE", b, b))
    tied = build.or_(build.compare("EQ", a, b), both_nan)
    first = build.select(tied, build.compare("LT", i, j), wins)
    return build.select(first, a, b), build.select(first, i, j)


def _argmax(draft: Draft, operand: Value, axis: int) -> tuple[Value, ...]:
    build, element = draft.build, operand.element
    body = Builder.trace([TensorType((), element), TensorType((), I32)] * 2, _argmax_body)
    initial = build.constant(extremes(element)[0], element), build.constant(2**31 - 1, I32)
    positions = build.iota(operand.shape, I32, axis)
    return build.apply_all(ops.Reduce((axis,), body), operand, positions, *initial)


def _reduce(draft: Draft, operand: Value) -> list[Value]:
    choose, element, shape = draft.choose, operand.element, operand.shape
    axes = choose.subset(range(len(shape)))
    if shape and not choose.chance(3):
        axes = sorted({*axes, shape.index(min(shape) and max(shape))})
    results = []
    for op in dict.fromkeys(choose.shuffled(combiners(element))[:5]):
        reduce = ops.Reduce(axes, scalar_body(op, element))
        results.append(draft.build.apply(reduce, operand, _identity(draft, op, element)))
    if axes and not element.is_complex and choose.chance(3):
        results.extend(_argmax(draft, operand, axes[-1]))
    return results


def _windows(draft: Draft, shape: tuple[int, ...]) -> list[list[int]]:
    """Sizes, strides, low and high padding, with at most two axes that do anything."""
    choose = draft.choose
    columns = [[1, 1, 0, 0] for _ in shape]
    for axis in choose.shuffled(range(len(shape)))[:2]:
        size = shape[axis]
        if 0 < size * math.prod(shape) < 100_000 and choose.chance(5):
            columns[axis] = [size, 1, size - 1, 0]  # A cumulative fold.
            break
        columns[axis] = [
            choose.integer(low, high) for low, high in ((1, 4), (1, 3), (0, 2), (0, 2))
        ]
    return [[column[part] for column in columns] for part in range(4)]


def _reduce_window(draft: Draft, operand: Value) -> Value:
    choose, element = draft.choose, operand.element
    sizes, strides, low, high = _windows(draft, operand.shape)
    base, window = ([1 + (n > 1 and choose.chance(4)) for n in sizes] for _ in range(2))
    low = [-1 if size > 2 and choose.chance(8) else n for n, size in zip(low, operand.shape)]
    combine = choose.one_of(combiners(element))
    op = ops.ReduceWindow(sizes, strides, base, window, low, high, scalar_body(combine, element))
    return draft.build.apply(op, operand, _identity(draft, combine, element))


def _select_and_scatter(draft: Draft, operand: Value) -> Value:
    element = operand.element
    sizes, strides, low, high = _windows(draft, operand.shape)
    # The spec does not say what a window that holds only padding selects.
    low, high = ([min(n, size - 1) for n, size in zip(side, sizes)] for side in (low, high))
    select = scalar_body(ops.Compare(draft.choose.one_of(("GE", "LE", "GT"))), element)
    op = ops.SelectAndScatter(sizes, strides, low, high, select, scalar_body(ops.Add(), element))
    padded = map(sum, zip(operand.shape, low, high))
    counts = [max((n - size) // step + 1, 0) for n, size, step in zip(padded, sizes, strides)]
    source = draft.operand(counts, element)
    return draft.build.apply(op, operand, source, draft.build.constant(0, element))


def _sort(draft: Draft, keys: Value) -> tuple[Value, ...]:
    choose = draft.choose
    axis = choose.integer(0, keys.type.rank - 1)
    operands = [keys]
    if not choose.chance(3):
        operands.append(draft.build.iota(keys.shape, I32, axis))
    if choose.chance(3):
        operands.append(draft.operand(keys.shape, draft.element(Kind.ANY)))
    total = keys.element.is_float and not choose.chance(3)
    order = ops.Compare(choose.one_of(("LT", "GT")), total)
    two_keys = len(operands) > 1 and not keys.element.is_float and choose.chance(3)
    two_keys = two_keys and operands[1].element.is_integer

    def before(build: Builder, a: Value, b: Value, *others: Value) -> Value:
        first = build.apply(order, a, b)
        if not two_keys:
            return first
        return build.select(build.compare("EQ", a, b), build.compare("GT", *others[:2]), first)

    scalars = [TensorType((), each.element) for each in operands for _ in range(2)]
    return draft.build.apply_all(ops.Sort(axis, Builder.trace(scalars, before)), *operands)


def _top_k(draft: Draft, operand: Value) -> tuple[Value, ...]:
    size = operand.shape[-1]
    k = draft.choose.integer(0, size, (1, 2, 3, 5, size))
    return draft.build.apply_all(ops.TopK(k), operand)


def _map(draft: Draft, first: Value) -> Value:
    inner, outer = (draft.choose.one_of(combiners(first.element)) for _ in range(2))
    body = Builder.trace(
        [TensorType((), first.element)] * 2,
        lambda build, a, b: build.apply(outer, build.apply(inner, a, b), a),
    )
    return draft.build.apply(ops.Map(body), first, draft.operand(first.shape, first.element))


RECIPES = (
    Recipe("reduce", _reduce),
    Recipe("reduce_window", _reduce_window),
    Recipe("select_and_scatter", _select_and_scatter, Kind.INTEGER | Kind.FLOAT, (1, 4)),
    Recipe("sort", _sort, _REAL, (1, 3)),
    Recipe("top_k", _top_k, Kind.INTEGER | Kind.FLOAT, (1, 3)),
    Recipe("map", _map),
)
