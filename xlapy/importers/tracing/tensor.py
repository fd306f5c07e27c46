"""Graph values that broadcast as NumPy's arrays do, so that an operator reads like its formula."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from attrs import frozen

from xlapy.errors import XlapyError
from xlapy.importers.tracing.tracer import Tracer
from xlapy.ir import BOOL, F32, I32, I64, Array, Builder, ElementType, Op, Value, extremes, ops
from xlapy.ir.sizes import example, is_open, is_same, maximum, minimum
from xlapy.passes import eliminate_dead_code
from xlapy.passes.operators import Operators

Operand: TypeAlias = "Tensor | Array | float"
#: Many integer lists were attributes in early opsets and are inputs in later ones.
Ints: TypeAlias = "Tensor | Sequence[int]"


def require(holds: object, problem: str) -> None:
    if not holds:
        raise XlapyError(problem)


def widened(element: ElementType) -> ElementType:
    """The type for the steps inside an operator, whose result is then rounded once."""
    return F32 if element.is_float and element.bits < 32 else element


@frozen(eq=False)
class Tensor(Operators):
    """A number or array beside a tensor takes its element type. Axes may be negative."""

    build: Tracer
    value: Value

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def rank(self) -> int:
        return self.value.type.rank

    @property
    def size(self) -> int:
        return self.value.type.size

    @property
    def element(self) -> ElementType:
        return self.value.element

    def wrap(self, value: Value) -> Tensor:
        return Tensor(self.build, value)

    def like(self, other: Operand | Sequence[int], element: ElementType | None = None) -> Tensor:
        if isinstance(other, Tensor):
            return other
        return self.wrap(self.build.constant(other, element or self.element))

    def known(self) -> Array:
        """The value, which the program is then specialised on."""
        return self.build.frame.known(self.value)

    def iota(self, length: int, element: ElementType = I32) -> Tensor:
        return self.wrap(self.build.iota((length,), element))

    def check(self, message: str, value: Tensor | None = None) -> None:
        """Fail the call unless these booleans all hold. `value` has the numbers to blame."""
        blamed = [] if value is None else [value.broadcast_to(self.shape).value]
        self.build.apply_all(ops.Check(message), self.value, *blamed)

    def is_constant(self, number: float) -> bool:
        """Whether it is a single element that has this value whatever the inputs are."""
        array = self.build.frame.folded(self.value) if is_same(self.size, 1) else None
        return array is not None and not is_open(array.item()) and bool(array.item() == number)

    def axis(self, axis: int, extra: int = 0) -> int:
        """A non-negative axis of this tensor, or of one with `extra` more axes."""
        rank = self.rank + extra
        require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
        return axis % rank

    def op(self, op: Op, *others: Tensor) -> Tensor:
        """Apply an op to operands as they are."""
        return self.wrap(self.build.apply(op, self.value, *[other.value for other in others]))

    def apply(self, op: Op, *others: Operand) -> Tensor:
        """Apply an elementwise op to operands that broadcast together."""
        first, *rest = broadcast(self, *map(self.like, others))
        return first.op(op, *rest)

    def to(self, element: ElementType) -> Tensor:
        return self.wrap(self.build.convert(self.value, element))

    def widened(self) -> Tensor:
        """In f32 if it is a narrower float."""
        return self.to(widened(self.element))

    def broadcast_to(self, shape: Sequence[int]) -> Tensor:
        return self.wrap(self.build.broadcast_to(self.value, shape))

    def along(self, axis: int, rank: int) -> Tensor:
        """A vector, shaped to broadcast along one axis of a tensor of the given rank."""
        return self.reshape([self.size] + [1] * (rank - 1 - axis))

    def reshape(self, shape: Iterable[int]) -> Tensor:
        return self.wrap(self.build.reshape(self.value, shape))

    def flatten(self, start: int = 0) -> Tensor:
        """Merge the axes from `start` on into one."""
        return self.reshape((*self.shape[:start], math.prod(self.shape[start:])))

    def unsqueeze(self, axis: int) -> Tensor:
        axis = self.axis(axis, extra=1)
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def squeeze(self, axis: int) -> Tensor:
        axis = self.axis(axis)
        return self.reshape(self.shape[:axis] + self.shape[axis + 1 :])

    def transpose(self, *permutation: int) -> Tensor:
        return self.wrap(self.build.transpose(self.value, permutation))

    def move_axis(self, source: int, target: int) -> Tensor:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(target), self.axis(source))
        return self.transpose(*order)

    def slice(self, axis: int, start: int, limit: int, step: int = 1) -> Tensor:
        return self.wrap(self.build.slice_axis(self.value, self.axis(axis), start, limit, step))

    def at(self, axis: int, index: int) -> Tensor:
        return self.slice(axis, index, index + 1).squeeze(axis)

    def reverse(self, axis: int) -> Tensor:
        return self.op(ops.Reverse((self.axis(axis),)))

    def pad(self, axis: int, low: int, high: int, fill: Operand = 0) -> Tensor:
        if is_same(low, 0) and is_same(high, 0):
            return self
        here = np.arange(self.rank) == self.axis(axis)
        lows, highs = ([amount if each else 0 for each in here] for amount in (low, high))
        return self.op(ops.Pad(lows, highs, [0] * self.rank), self.like(fill))

    def take(self, axis: int, indices: Tensor | Array) -> Tensor:
        """NumPy's take, with indices that are clamped to the axis."""
        axis, indices = self.axis(axis), self.like(indices, I32)
        offsets = [*range(axis), *range(axis + indices.rank, self.rank - 1 + indices.rank)]
        sizes = [minimum(size, 1) if each == axis else size for each, size in enumerate(self.shape)]
        return self.op(ops.Gather(offsets, (axis,), (), (), (axis,), indices.rank, sizes), indices)

    def positions(self, axis: int, element: ElementType = I64) -> Tensor:
        """Each element's own index along `axis`."""
        return self.wrap(self.build.iota(self.shape, element, self.axis(axis)))

    def reduce(self, op: Op, initial: Any, axes: Iterable[int], keep: bool = True) -> Tensor:
        chosen = {self.axis(axis) for axis in axes}
        return (
            self.wrap(self.build.reduce(op, self.value, initial, chosen, keep)) if chosen else self
        )

    def sum(self, axes: Iterable[int], keep: bool = True) -> Tensor:
        if not (axes := list(axes)):
            return self
        return self.widened().reduce(ops.Add(), 0, axes, keep).to(self.element)

    def max(self, axes: Iterable[int], keep: bool = True) -> Tensor:
        return self.reduce(ops.Maximum(), extremes(self.element)[0], axes, keep)

    def min(self, axes: Iterable[int], keep: bool = True) -> Tensor:
        return self.reduce(ops.Minimum(), extremes(self.element)[1], axes, keep)

    def mean(self, axes: Sequence[int], keep: bool = True) -> Tensor:
        """A mean of integers is exact, and then rounded toward zero."""
        count = math.prod(self.shape[axis] for axis in {*map(self.axis, axes)})
        if self.element.is_float:
            return (self.widened().sum(axes, keep) / count).to(self.element)
        floor, rest = integer_mean(lambda x: x.sum(axes, keep), [self], maximum(count, 1))
        return where((floor < 0) & (rest > 0), floor + 1, floor)

    def clip(self, low: Operand, high: Operand) -> Tensor:
        return self.maximum(low).minimum(high)


def integer_mean(
    add_up: Callable[..., Tensor], terms: Sequence[Tensor], count: Operand
) -> tuple[Tensor, Tensor]:
    """Python's `divmod(add_up(*terms), count)`, where the sum need not fit the terms' type."""

    def divided(total: Tensor) -> tuple[Tensor, Tensor]:
        truncated = total / count
        floor = where(truncated * count > total, truncated - 1, truncated)
        return floor, total - floor * count

    element = terms[0].element
    if element.bits < 64:
        floor, rest = divided(add_up(*[x.to(I64) for x in terms]))
        return floor.to(element), rest
    # No type is wider, so this is a long division of two 32-bit digits.
    shift = ops.ShiftRightArithmetic() if element.is_signed else ops.ShiftRightLogical()
    high, carry = divided(add_up(*[x.apply(shift, 32).to(I64) for x in terms]))
    low, rest = divided((carry << 32) + add_up(*[(x & 0xFFFFFFFF).to(I64) for x in terms]))
    return (high.to(element) << 32) + low.to(element), rest


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            # In this order, two open sizes are taken to agree before either is taken to be 1.
            if is_same(result[axis], 1):
                result[axis] = size
            elif not is_same(size, 1) and size != result[axis]:
                if 1 not in (example(size), example(result[axis])):
                    listed = " and ".join(str(list(each)) for each in shapes)
                    raise XlapyError(f"the shapes {listed} do not broadcast")
                result[axis] = result[axis] if example(size) == 1 and size == 1 else size
    return tuple(result)


def broadcast(*tensors: Tensor) -> list[Tensor]:
    shape = broadcast_shapes(*[tensor.shape for tensor in tensors])
    return [tensor.broadcast_to(shape) for tensor in tensors]


def where(condition: Tensor, on_true: Operand, on_false: Operand) -> Tensor:
    """One of the two choices must be a tensor, to give the type."""
    model = on_true if isinstance(on_true, Tensor) else on_false
    assert isinstance(model, Tensor)
    return condition.to(BOOL).apply(ops.Select(), model.like(on_true), model.like(on_false))


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    first = tensors[0]
    return first.wrap(first.build.concatenate([x.value for x in tensors], first.axis(axis)))


def stack(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return concatenate([tensor.unsqueeze(axis) for tensor in tensors], axis)


def ints(values: Ints) -> list[int]:
    """Numbers such as axes. The program is compiled again for each value of them."""
    return list(map(int, values.known().ravel() if isinstance(values, Tensor) else values))


def read_sizes(values: Ints, *, are_positions: bool = False) -> list[int]:
    """Numbers that may stay open, as sizes do. See `xlapy.ir.sizes`."""
    if not isinstance(values, Tensor):
        return list(values)
    require(values.element.is_integer, f"sizes must be integers, not {values.element}")
    return values.build.frame.sizes(values.value, are_positions=are_positions)


def integer(value: Tensor | int) -> int:
    return int(value.known().item()) if isinstance(value, Tensor) else value


def composite(
    build: Builder,
    label: str,
    formula: Callable[..., Sequence[Tensor]],
    *operands: Value,
    **attributes: Hashable,
) -> tuple[Value, ...]:
    """`formula(*operands, **attributes)` as one node, which a backend may take whole."""
    inner = Tracer()
    results = formula(*[Tensor(inner, inner.parameter(x.type)) for x in operands], **attributes)
    body = eliminate_dead_code(inner.finish(*[result.value for result in results]))
    op = ops.NamedComposite(label, tuple(sorted(attributes.items())), body)
    return build.apply_all(op, *operands)
