"""Loops over tensors, which may read and write one row per step as a recurrent layer does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from xlapy.errors import UnsupportedError
from xlapy.importers.tracing.tensor import Tensor
from xlapy.importers.tracing.tracer import Tracer
from xlapy.ir import I32, Function, TensorType, Value, ops
from xlapy.ir.sizes import is_same
from xlapy.passes.lowering.complex_numbers import PAIRS

#: From the step's number and the state, to the next state and this step's row of each output.
Step: TypeAlias = Callable[[Tensor, Sequence[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
#: From the step's number and the state, to the next state.
Update: TypeAlias = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]


class ChangingStateError(UnsupportedError):
    def __init__(self) -> None:
        super().__init__("the loop's state changes its shape or type from one step to the next")


def row(table: Tensor, index: Tensor) -> Tensor:
    window = ops.DynamicSlice((1, *table.shape[1:]))
    return table.op(window, index, *[index.like(0)] * (table.rank - 1)).squeeze(0)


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


def repeat(count: int, state: Sequence[Tensor], step: Update) -> Sequence[Tensor]:
    return repeat_while(lambda index, _: index < count, state, step)


def scan(
    build: Tracer, count: int, state: Sequence[Tensor], step: Step
) -> tuple[list[Tensor], list[Tensor]]:
    """The final state, and each output with its rows stacked along a new first axis."""

    def traced(index: Value, *values: Value) -> list[Value]:
        carried, rows = step(Tensor(build, index), [Tensor(build, value) for value in values])
        return [tensor.value for tensor in (*carried, *rows)]

    types = [TensorType((), I32), *[tensor.value.type for tensor in state]]
    once, held = build.region(types, traced), len(state)
    if once.result_types[:held] != tuple(types[1:]):
        raise ChangingStateError
    tables = [build.full(x.type.with_shape((count, *x.shape)), 0) for x in once.results[held:]]
    values: Sequence[Value] = [build.constant(0, I32), *[x.value for x in state], *tables]
    if not is_same(count, 0):
        types = [value.type for value in values]
        more = build.region(types, lambda index, *_: [build.compare("LT", index, count)])
        values = build.loop(more, _storing_rows(build, once, types[1 + held :]), values)
    tensors = [Tensor(build, value) for value in values[1:]]
    return tensors[:held], tensors[held:]


def _storing_rows(build: Tracer, once: Function, table_types: Sequence[TensorType]) -> Function:
    """Extend one step to a whole loop body, which also counts and fills in the tables."""
    index, held = once.parameters[0], len(once.parameters) - 1

    def store(*tables: Value) -> list[Value]:
        zero, filled = build.constant(0, I32), []
        for table, new in zip(tables, once.results[held:]):
            update, rest = build.reshape(new, (1, *new.shape)), [zero] * new.type.rank
            filled.append(build.apply(ops.DynamicUpdateSlice(), table, update, index, *rest))
        return [build.add(index, 1), *once.results[:held], *filled]

    tail = build.region(table_types, store)
    return Function(
        "region", once.parameters + tail.parameters, once.nodes + tail.nodes, tail.results
    )
