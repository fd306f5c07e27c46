"""Finds the costly values that a row's reduction computes and that its writes need again."""

from __future__ import annotations

from attrs import frozen

from xlapy.ir import ops
from xlapy.kernels.index import Atom, Axis, Index
from xlapy.kernels.kernel import Apply, Expr, Kernel, Literal, Lookup, Read, Reduction, walk


@frozen
class Reuse:
    """`first`, along the reduction's axis, takes the values that `again` does along the row."""

    reduction: Reduction
    first: Expr
    again: Expr


def is_costly(expr: Expr) -> bool:
    return isinstance(expr, Apply) and isinstance(expr.op, ops.Transcendental)


def find_reuse(kernel: Kernel) -> Reuse | None:
    row = kernel.axes[-1]
    late = [e for e in walk(kernel.writes, into_reductions=False) if is_costly(e) and row in e.axes]
    for reduction in kernel.reductions:
        if [axis.extent for axis in reduction.axes] != [row.extent] or row in reduction.free_axes:
            continue
        if _length(reduction.axes[0]) not in (None, _length(row)):
            continue
        for first in filter(is_costly, walk(reduction.inputs, into_reductions=False)):
            for again in late:
                if _same_along(first, reduction.axes[0], again, row):
                    return Reuse(reduction, first, again)
    return None


def _length(axis: Axis) -> Expr | None:
    lookup = axis.length.as_atom() if axis.length else None
    return lookup.value if isinstance(lookup, Lookup) else None


def _same_along(first: Expr, swept: Axis, again: Expr, row: Axis) -> bool:
    def on_row(leaf: Atom) -> Index:
        return row.index if leaf is swept else leaf.index

    pending, seen = [(first, again)], set()
    while pending:
        pair = one, other = pending.pop()
        if pair in seen or one is other:
            continue
        seen.add(pair)
        if isinstance(one, Apply) and isinstance(other, Apply) and one.op == other.op:
            pending.extend(zip(one.operands, other.operands))
        elif isinstance(one, Read) and isinstance(other, Read) and not one.guard + other.guard:
            if (one.operand, one.offset.substitute(on_row)) != (other.operand, other.offset):
                return False
        elif _bits(one) is None or _bits(one) != _bits(other):
            return False
    return True


def _bits(expr: Expr) -> tuple[str, bytes] | None:
    return (expr.element.name, expr.value.tobytes()) if isinstance(expr, Literal) else None
