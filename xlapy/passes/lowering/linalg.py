"""Cholesky and triangular solve, as loops whose size in the graph does not depend on the matrix.

A small matrix goes one column or row at a time. A large one goes block by block, so that nearly
all its work is in matrix products, and each diagonal block is again a small problem.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from xlapy.ir import F32, I32, Builder, Node, Op, Value, ops
from xlapy.passes.lowering.complex_numbers import PAIRS
from xlapy.passes.rewrite import Rule

_BLOCK = 32


def lower_cholesky(node: Node, build: Builder) -> Value:
    assert isinstance(node.op, ops.Cholesky)
    size = node.type.shape[-1]
    block = _block_size(size)
    a = _pad_diagonally(build, _matrices(build, node.operands[0], not node.op.lower), block)

    def step(build: Builder, start: Value, factor: Value, a: Value) -> Value:
        # The columns still to come are zero, so they add nothing to the product.
        rows = build.apply(ops.Conj(), _band(build, factor, 1, start, block))
        known = build.matmul(factor, build.transpose(rows, (0, 2, 1)))
        panel = build.subtract(_band(build, a, 2, start, block), known)
        corner = _band(build, panel, 1, start, block)
        if block == 1:
            corner = build.convert(build.sqrt(build.real(corner)), a.element)
            panel = build.divide(panel, build.broadcast_to(corner, panel.shape))
        else:
            corner = build.apply(ops.Cholesky(True), corner)
            panel = build.apply(ops.TriangularSolve(False, True, False, "ADJOINT"), corner, panel)
        row = build.iota(panel.shape, I32, 1)
        panel = build.select(
            build.compare("GE", row, build.broadcast_to(start, row.shape)), panel, 0
        )
        return _with_band(build, factor, _with_band(build, panel, corner, 1, start), 2, start)

    factor = _sweep(build, step, block, a, a)
    factor = build.slice(factor, (0, 0, 0), (a.shape[0], size, size))
    diagonal = build.select(_on_diagonal(build, factor), build.real(factor), 0)
    trace = build.broadcast_in_dim(build.reduce_sum(diagonal, (1, 2)), factor.shape, (0,))
    factor = build.select(build.compare("NE", trace, trace), np.nan, factor)
    return _restore(build, factor, not node.op.lower, node)


def lower_triangular_solve(node: Node, build: Builder) -> Value:
    op = node.op
    assert isinstance(op, ops.TriangularSolve)
    # Any system becomes one with a lower triangle on the left, by transposing and reversing.
    a = _matrices(build, node.operands[0], op.transposes_a)
    a = build.apply(ops.Conj(), a) if op.transpose_a == "ADJOINT" else a
    b = _matrices(build, node.operands[1], not op.left_side)
    backward = op.lower == op.transposes_a
    if backward:
        a, b = build.apply(ops.Reverse((1, 2)), a), build.apply(ops.Reverse((1,)), b)
    x = _substitute_forward(build, a, b, op.unit_diagonal)
    x = build.apply(ops.Reverse((1,)), x) if backward else x
    return _restore(build, x, not op.left_side, node)


def _substitute_forward(build: Builder, a: Value, b: Value, unit_diagonal: bool) -> Value:
    size = a.shape[1]
    block = _block_size(size)
    a = _pad_diagonally(build, a, block)
    if a.shape[1] > size:
        b = build.pad(b, 0, (0, 0, 0), (0, a.shape[1] - size, 0))

    def step(build: Builder, start: Value, x: Value, a: Value, b: Value) -> Value:
        rows = _band(build, a, 1, start, block)
        column = build.iota(rows.shape, I32, 2)
        solved = build.compare("LT", column, build.broadcast_to(start, rows.shape))
        known = build.matmul(build.select(solved, rows, 0), x)
        rest = build.subtract(_band(build, b, 1, start, block), known)
        corner = _band(build, rows, 2, start, block)
        if block > 1:
            small = ops.TriangularSolve(True, True, unit_diagonal, "NO_TRANSPOSE")
            rest = build.apply(small, corner, rest)
        elif not unit_diagonal:
            rest = build.divide(rest, build.broadcast_to(corner, rest.shape))
        return _with_band(build, x, rest, 1, start)

    return build.slice_axis(_sweep(build, step, block, b, a, b), 1, 0, size)


def _block_size(size: int) -> int:
    return _BLOCK if size > 2 * _BLOCK else 1


def _sweep(
    build: Builder, step: Callable[..., Value], block: int, model: Value, *captures: Value
) -> Value:
    """From zeros like `model`, repeat `step(build, start, result, *captures)` for each block."""
    wholes = (build.constant(0, I32), build.full(model.type, 0), *captures)
    # The state is carried as real parts, so that the loop stays on a device with no complex type.
    state = PAIRS.spread(build, wholes)

    def body(build: Builder, *parts: Value) -> list[Value]:
        start, result, *others = PAIRS.gather(build, parts, wholes)
        following = build.add(start, block)
        changed = PAIRS.spread(build, [following, step(build, start, result, *others)])
        return [*changed, *parts[len(changed) :]]

    types = [part.type for part in state]
    more = Builder.trace(types, lambda build, start, *_: build.compare("LT", start, model.shape[1]))
    final = build.apply_all(ops.While(more, Builder.trace(types, body)), *state)
    return PAIRS.gather(build, final, wholes[:2])[1]


def _matrices(build: Builder, operand: Value, transposed: bool) -> Value:
    """One batch axis, and at least single precision."""
    rows, columns = operand.shape[-2:]
    wide = build.convert(operand, F32) if operand.element.bits < 32 else operand
    stack = build.reshape(wide, (operand.type.size // (rows * columns), rows, columns))
    return build.transpose(stack, (0, 2, 1)) if transposed else stack


def _restore(build: Builder, stack: Value, transposed: bool, node: Node) -> Value:
    stack = build.transpose(stack, (0, 2, 1)) if transposed else stack
    return build.convert(build.reshape(stack, node.type.shape), node.type.element)


def _on_diagonal(build: Builder, stack: Value) -> Value:
    return build.compare("EQ", *[build.iota(stack.shape, I32, axis) for axis in (1, 2)])


def _pad_diagonally(build: Builder, a: Value, block: int) -> Value:
    """Grow to whole blocks with a piece of the identity, which changes no result."""
    size = a.shape[1]
    extra = -size % block
    if not extra:
        return a
    padded = build.pad(a, 0, (0, 0, 0), (0, extra, extra))
    added = build.compare("GE", build.iota(padded.shape, I32, 1), size)
    return build.select(build.and_(added, _on_diagonal(build, padded)), 1, padded)


def _starts(build: Builder, axis: int, start: Value) -> list[Value]:
    return [start if each == axis else build.constant(0, I32) for each in range(3)]


def _band(build: Builder, stack: Value, axis: int, start: Value, width: int) -> Value:
    sizes = [width if each == axis else size for each, size in enumerate(stack.shape)]
    return build.apply(ops.DynamicSlice(sizes), stack, *_starts(build, axis, start))


def _with_band(build: Builder, stack: Value, band: Value, axis: int, start: Value) -> Value:
    return build.apply(ops.DynamicUpdateSlice(), stack, band, *_starts(build, axis, start))


LOWERINGS: dict[type[Op], tuple[Rule, ...]] = {
    ops.Cholesky: (lower_cholesky,),
    ops.TriangularSolve: (lower_triangular_solve,),
}
