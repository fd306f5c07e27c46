"""Loops over tensors, which may read and write one row per step as a recurrent layer does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from xlapy.errors import UnsupportedError
from xlapy.importers.tracing.tensor import Tensor
from xlapy.importers.tracing.tracer import Tracer
from xlapy.ir import I32, TensorType, Value, ops
from xlapy.ir.sizes import Size, example, is_same, maximum, range_of
from xlapy.passes.lowering.complex_numbers import PAIRS

#: From the step's number and the state, to the next state and this step's row of each output.
Step: TypeAlias = Callable[[Tensor, Sequence[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
#: From the step's number and the state, to the next state.
Update: TypeAlias = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]


class ChangingStateError(UnsupportedError):
    def __init__(self) -> None:
        super().__init__("the loop's state changes its shape or type from one step to the next")


def row(table: Tensor, index: Tensor) -> Tensor:
    if range_of(table.shape[0])[0] < 1:
        return table.take(0, index)  # Unlike a slice, this fits an empty table too.
    window = ops.DynamicSlice((1, *table.shape[1:]))
    return table.op(window, index, *[index.like(0)] * (table.rank - 1)).squeeze(0)


def blank_table(row: Tensor, count: int) -> Tensor:
    """For `count` rows like this one. It has at least one, so that a step may write to it."""
    return row.like(0).broadcast_to((maximum(count, 1), *row.shape))


def with_row(table: Tensor, index: Tensor, row: Tensor) -> Tensor:
    starts = index, *[index.like(0)] * row.rank
    return table.op(ops.DynamicUpdateSlice(), row.unsqueeze(0), *starts)


def steady(x: Tensor, first_inner: int) -> Tensor:
    """Assumed to have the same shape in each step of the loop whose symbols start at that one."""
    return x.reshape(example(size) if is_inner(size, first_inner) else size for size in x.shape)


def is_inner(size: int, first_inner: int) -> bool:
    """Whether it comes from data that is read inside the region whose symbols start at that one."""
    return type(size) is Size and size.symbols.last_from_data(size.formula) >= first_inner


def repeat_while(
    more: Callable[[Tensor, Sequence[Tensor]], Tensor], state: Sequence[Tensor], step: Update
) -> Sequence[Tensor]:
    """The final state. It is carried as real parts, for devices with no complex type."""
    build = state[0].build
    wholes = [build.constant(0, I32), *[tensor.value for tensor in state]]

    def gathered(parts: Sequence[Value]) -> tuple[Tensor, list[Tensor]]:
        index, *tensors = (Tensor(build, x) for x in PAIRS.gather(build, parts, wholes))
        return index, tensors

    def advance(*parts: Value) -> Sequence[Value]:
        index, tensors = gathered(parts)
        return PAIRS.spread(build, [x.value for x in (index + 1, *step(index, tensors))])

    start = PAIRS.spread(build, wholes)
    types = [part.type for part in start]
    condition = build.region(types, lambda *parts: [more(*gathered(parts)).value])
    return gathered(build.loop(condition, build.region(types, advance), start))[1]


def repeat_while_any(state: Sequence[Tensor], step: Update) -> Sequence[Tensor]:
    """The first of the state is booleans, which tell the elements that need another step."""
    axes = range(state[0].rank)
    return repeat_while(lambda _, now: now[0].reduce(ops.Or(), False, axes, False), state, step)


def repeat(count: int, state: Sequence[Tensor], step: Update) -> Sequence[Tensor]:
    return repeat_while(lambda index, _: index < count, state, step)


def scan(
    build: Tracer, count: int, state: Sequence[Tensor], step: Step
) -> tuple[list[Tensor], list[Tensor]]:
    """The final state, and each output with its rows stacked along a new first axis."""

    def traced(index: Value, *values: Value) -> list[Value]:
        carried, rows = step(Tensor(build, index), [Tensor(build, value) for value in values])
        return [x.value for x in (*carried, *[steady(each, first_inner) for each in rows])]

    first_inner = len(build.frame.trace.symbols.atoms)
    types = [TensorType((), I32), *[tensor.value.type for tensor in state]]
    once, held = build.region(types, traced), len(state)
    if once.result_types[:held] != tuple(types[1:]):
        raise ChangingStateError
    index, *_ = (Tensor(build, x) for x in once.parameters)
    rows = [Tensor(build, x) for x in once.results[held:]]
    tables = [blank_table(each, count) for each in rows]

    def store(*filling: Value) -> list[Value]:
        filled = [with_row(Tensor(build, x), index, new).value for x, new in zip(filling, rows)]
        return [(index + 1).value, *once.results[:held], *filled]

    values: Sequence[Value] = [build.constant(0, I32), *[x.value for x in (*state, *tables)]]
    if not is_same(count, 0):
        types = [value.type for value in values]
        more = build.region(types, lambda index, *_: [build.compare("LT", index, count)])
        values = build.loop(more, build.extend(once, types[1 + held :], store), values)
    tensors = [Tensor(build, value) for value in values[1:]]
    return tensors[:held], [table.slice(0, 0, count) for table in tensors[held:]]
