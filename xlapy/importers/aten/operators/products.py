"""Matrix products. Narrow floats are summed in f32, and rounded once."""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence

from xlapy.errors import UnsupportedError
from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.loops import repeat_while, row, with_row
from xlapy.importers.tracing.products import einsum
from xlapy.importers.tracing.tensor import Tensor, where, widened
from xlapy.ir import I32, ElementType, ops
from xlapy.ir.sizes import are_same, example, is_open, is_same

#: How many rows of a group are multiplied at once, at the least and at the most.
_TILE_ROWS = 8, 256


def _unflattened(x: Tensor, kept: int) -> Tensor:
    """What a reshape merged into the first axis of `x`, if it left the last `kept` axes alone.

    PyTorch flattens the factors of a product. Whole, they keep their open axes apart, and the
    passes can fold the transposes before them.
    """
    source = x.value
    while isinstance(source.op, ops.Reshape) and not is_same(x.size, 0):
        source = source.operands[0]
        if source.type.rank > x.rank and are_same(source.shape[-kept:], x.shape[-kept:]):
            return x.wrap(source)
    return x


def _product(a: Tensor, b: Tensor, element: ElementType) -> Tensor:
    """`a @ b`, perhaps with the first axis still in several."""
    if b.rank == 3:
        left, right = _unflattened(a, 2), _unflattened(b, 2)
        batch = max(left.shape[:-2], right.shape[:-2], key=len)
        a, b = (x.reshape((*batch, *x.shape[-2:])) for x in (left, right))
        axes = range(len(batch))
        return a.op(ops.DotGeneral(axes, axes, (a.rank - 1,), (len(batch),), element), b)
    if a.rank == 2 and isinstance(a.value.op, ops.Transpose) and is_open(b.shape[0]):
        # A weight's gradient sums over every leading axis.
        left, right = _unflattened(a.wrap(a.value.operands[0]), 1), _unflattened(b, 1)
        if a.value.op.permutation == (1, 0) and are_same(left.shape[:-1], right.shape[:-1]):
            axes = range(left.rank - 1)
            return left.op(ops.DotGeneral((), (), axes, axes, element), right)
    a = _unflattened(a, 1) if a.rank == 2 else a
    return a.op(ops.DotGeneral((), (), (a.rank - 1,), (0,), element), b)


@aten("mm", "bmm", "mv", "dot", "_int_mm")
def multiply(a: Tensor, b: Tensor, out_dtype: object = None, *, node: Call) -> Tensor:
    return _product(a, b, node.element).reshape(node.shape)


@aten("vdot")
def vdot(a: Tensor, b: Tensor) -> Tensor:
    return _product(a.conj() if a.element.is_complex else a, b, a.element)


def _scaled(x: Tensor, factor: Tensor | float) -> Tensor:
    if isinstance(factor, Tensor):
        return x * factor.to(x.element)
    return x if not is_open(factor) and factor == 1 else x * factor


def _plus(
    product: Tensor, addend: Tensor, beta: Tensor | float, alpha: Tensor | float, node: Call
) -> Tensor:
    """With a `beta` of zero, a NaN in the addend is ignored."""
    y = _scaled(product, alpha)
    if isinstance(beta, Tensor) or beta != 0:
        term = _scaled(addend.to(y.element), beta)
        term = where(beta.equals(0), 0, term) if isinstance(beta, Tensor) else term
        # A bias is added before the axes are merged again, where the passes can fold it.
        if term.rank == len(node.shape) and not are_same(y.shape, node.shape):
            term = term.broadcast_to(node.shape).reshape(y.shape)
        y = y + term
    return y.to(node.element).reshape(node.shape)


@aten("addmm.default", "baddbmm.default", "addmv")
def add_product(
    addend: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float, node: Call
) -> Tensor:
    return _plus(_product(a, b, widened(node.element)), addend, beta, alpha, node)


@aten("addbmm")
def add_products(
    addend: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float, node: Call
) -> Tensor:
    total = a.op(ops.DotGeneral((), (), (0, 2), (0, 1), widened(node.element)), b)
    return _plus(total, addend, beta, alpha, node)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = x.op(ops.DotGeneral((), (), (x.rank - 1,), (1,), widened(x.element)), weight)
    return (y if bias is None else y + bias.widened()).to(x.element)


@aten("_weight_int8pack_mm")
def multiply_by_bytes(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return linear(x.widened(), weight.to(widened(x.element))) * scales.widened()


@aten("_trilinear")
def trilinear(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    new_in_a: Sequence[int],
    new_in_b: Sequence[int],
    new_in_c: Sequence[int],
    summed: Sequence[int],
    unroll_dim: int,
) -> Tensor:
    labels = string.ascii_letters[: a.rank + len(new_in_a)]

    def without(axes: Sequence[int]) -> str:
        return "".join(x for x in labels if x not in [labels[axis] for axis in axes])

    terms = ",".join(map(without, (new_in_a, new_in_b, new_in_c)))
    return einsum(a, b, c, equation=f"{terms}->{without(summed)}")


@aten("_grouped_mm")
def grouped_product(
    a: Tensor, b: Tensor, ends: Tensor | None, bias: Tensor | None, out_dtype: object, *, node: Call
) -> Tensor:
    """`ends` cuts the rows of `a`, the columns of `b`, or the depth of both, into groups."""
    if bias is not None:
        raise UnsupportedError("a grouped product takes no bias")
    if ends is None:
        return _product(a, b, widened(node.element)).reshape(node.shape)
    if a.rank == 3:
        return grouped_rows(b.transpose(1, 0), a.transpose(0, 2, 1), ends).transpose(1, 0)
    return grouped_rows(a, b, ends) if b.rank == 3 else grouped_depth(a, b, ends)


def grouped_depth(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """For each group, the product over its part of the depth."""
    element = widened(a.element)

    def add(total: Tensor, group: Tensor, rows: _Rows) -> Tensor:
        left, right = (where(rows.own, rows.read(x), 0) for x in (a.transpose(1, 0), b))
        part = left.op(ops.DotGeneral((), (), (0,), (0,), element), right)
        return with_row(total, group, row(total, group) + part)

    blank = a.like(0, element).broadcast_to((ends.size, a.shape[0], b.shape[1]))
    return _Rows.fold(blank, ends, b.shape[0], add)


def grouped_rows(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each row times its own group's matrix. Those in no group give zeros."""

    def write(result: Tensor, group: Tensor, rows: _Rows) -> Tensor:
        part = where(rows.own, _product(rows.read(x), row(weights, group), x.element), 0)
        return result.op(ops.DynamicUpdateSlice(), part, rows.start, rows.start.like(0))

    count = x.shape[0]
    blank = x.like(0).broadcast_to((count + _TILE_ROWS[1], weights.shape[2]))
    return _Rows.fold(blank, ends, count, write).slice(0, 0, count)


class _Rows:
    """A tile of rows that starts in a group. It may reach past the group's end."""

    def __init__(self, start: Tensor, end: Tensor, height: int) -> None:
        self.start, self.height = start, height
        #: Which of its rows are in the group.
        self.own = (start.iota(height) + start < end).unsqueeze(1)

    def read(self, x: Tensor) -> Tensor:
        return x.take(0, self.start.iota(self.height) + self.start)

    @staticmethod
    def fold(
        blank: Tensor, ends: Tensor, count: int, step: Callable[[Tensor, Tensor, _Rows], Tensor]
    ) -> Tensor:
        """A loop over the tiles in order, so that the work follows the rows and not the groups."""
        if is_same(count, 0) or is_same(blank.size, 0):
            return blank
        typical = example(count) // example(ends.size)
        height = min(max(1 << typical.bit_length(), _TILE_ROWS[0]), _TILE_ROWS[1])
        ends = ends.to(I32).minimum(count)
        last = ends.at(0, ends.size - 1)

        def advance(_: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
            start, result = state
            # The first group that ends after the start.
            group = where(ends > start, ends.positions(0, I32), ends.size).min([0], keep=False)
            end = row(ends, group)
            return [end.minimum(start + height), step(result, group, _Rows(start, end, height))]

        return repeat_while(lambda _, state: state[0] < last, [ends.like(0), blank], advance)[1]
