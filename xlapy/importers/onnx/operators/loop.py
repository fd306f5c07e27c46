"""`Loop`. Its collected rows, and state that changes length, lie in buffers with spare room."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, TypeAlias

from attrs import define, field, frozen

from xlapy.errors import LimitError
from xlapy.importers.onnx.graph import Graph
from xlapy.importers.onnx.operators.control import tensors_only
from xlapy.importers.onnx.operators.registry import Context, operator
from xlapy.importers.trace import NotKnownError
from xlapy.importers.tracing.loops import (
    ChangingStateError,
    blank_table,
    is_inner,
    steady,
    with_row,
)
from xlapy.importers.tracing.tensor import Tensor, integer, read_sizes, require, stack, where
from xlapy.ir import I32, I64, Function, Value
from xlapy.ir.sizes import example, is_same, maximum, settled

#: The most steps of a loop that must be unrolled, as one that builds a sequence must.
MAX_UNROLLED_STEPS = 1024
#: A loop that may stop early has room for all its steps, if their rows take no more than this.
_ROOM_BYTES = 16 << 20
#: Otherwise it has room for at most so many at first. State has this much room to grow in.
_FIRST_STEPS, _FIRST_GROWTH = 4096, 256

_Confirm: TypeAlias = Callable[[Value], None]


@frozen(eq=False)
class _Length:
    """A size of the state that changes from step to step."""

    first: int
    #: Its value after one step, for the example's sizes.
    second: int
    #: Each tensor of the state that has it, and the axis.
    places: list[tuple[int, int]] = field(factory=list)


@operator("Loop")
def loop(
    count: Tensor | None = None,
    condition: Tensor | None = None,
    *state: Any,
    body: Graph,
    node: Context,
) -> tuple[Any, ...]:
    require(count is not None or condition is not None, "it has no trip count and no condition")
    with suppress(NotKnownError, ChangingStateError):
        return _Loop(count, condition, tensors_only(state), body, node).build()
    return _unrolled(count, condition, state, body, node)


def _step(body: Graph, node: Context, index: Tensor, state: Sequence[Any]) -> list[Any]:
    # The body runs only while the condition holds.
    return node.run(body, [index, node.constant(True), *state])


@define
class _Loop:
    """Its state is the step's number, the condition, the model's state, lengths and then tables."""

    count: Tensor | None
    condition: Tensor | None
    state: list[Tensor]
    body: Graph
    node: Context
    lengths: list[_Length] = field(factory=list)
    #: How much longer than at first each of those may get.
    growth: int = 0
    #: Whether the body's condition may be false. Tracing a step finds out.
    may_stop: bool = True

    def build(self) -> tuple[Tensor, ...]:
        node, frame = self.node, self.node.build.frame
        start, first_inner = self._start(), len(frame.trace.symbols.atoms)
        once = self._trace_step(start)
        self._find_lengths(once.results[2:], first_inner)
        if self.lengths:
            self.growth, confirm = self._reserve(_FIRST_GROWTH)
            once = self._trace_step(start := self._start())
        if once.result_types[: len(start)] != once.parameter_types:
            raise ChangingStateError
        rows = list(map(start[0].wrap, once.results[len(start) :]))
        room, confirm_steps = self._room_for(rows, start[1]) if rows else (0, None)
        tables = [blank_table(each, room) for each in rows]

        def store(*filling: Value) -> list[Value]:
            index = start[0].wrap(once.parameters[0])
            filled = [with_row(index.wrap(x), index, new).value for x, new in zip(filling, rows)]
            return [*once.results[: len(start)], *filled]

        values, held = [x.value for x in (*start, *tables)], len(self.state)
        types = [value.type for value in values]
        advance = node.build.extend(once, types[len(start) :], store)
        final = node.build.loop(node.build.region(types, self._goes_on), advance, values)
        steps, _, *results = map(start[0].wrap, final)
        lengths, tables = results[held : len(start) - 2], results[len(start) - 2 :]
        if self.lengths:
            confirm(self._grown(lengths).value)
        if confirm_steps:
            confirm_steps(steps.value)
        if rows and (self.may_stop or self.count is None):
            room = frame.count(steps.minimum(room).to(I32).value, room)
        return *self._trimmed(results[:held], lengths), *[x.slice(0, 0, room) for x in tables]

    def _start(self) -> list[Tensor]:
        node, buffers = self.node, list(self.state)
        for at, axis in (place for each in self.lengths for place in each.places):
            buffers[at] = buffers[at].pad(axis, 0, self.growth)
        going = node.constant(True) if self.condition is None else self.condition.reshape(())
        lengths = [node.constant(each.first, I32) for each in self.lengths]
        return [node.constant(0, I64), going, *buffers, *lengths]

    def _trace_step(self, start: Sequence[Tensor]) -> Function:
        """One step, which gives its rows in place of the tables."""
        held, first_inner = len(self.state), len(self.node.build.frame.trace.symbols.atoms)

        def advance(*values: Value) -> list[Value]:
            index, going, *carried = map(start[0].wrap, values)
            given = self._trimmed(carried[:held], carried[held:])
            again, *results = tensors_only(_step(self.body, self.node, index, given))
            self.may_stop = self.condition is not None and not again.is_constant(True)
            going = again.reshape(()) if self.may_stop else going
            rows = [steady(each, first_inner) for each in results[held:]]
            return [x.value for x in (index + 1, going, *self._padded(results[:held]), *rows)]

        return self.node.build.region([each.value.type for each in start], advance)

    def _find_lengths(self, advanced: Sequence[Value], first_inner: int) -> None:
        for at, (old, new) in enumerate(zip(self.state, advanced)):
            if old.rank != new.type.rank:
                raise ChangingStateError
            for axis, (first, size) in enumerate(zip(old.shape, map(settled, new.shape))):
                if example(first) != (second := example(size)) or is_inner(size, first_inner):
                    like = (
                        x for x in self.lengths if is_same(x.first, first) and x.second == second
                    )
                    if not (length := next(like, None)):
                        self.lengths.append(length := _Length(first, second))
                    length.places.append((at, axis))

    def _trimmed(self, buffers: Sequence[Tensor], lengths: Sequence[Tensor]) -> list[Tensor]:
        state = list(buffers)
        for each, length in zip(self.lengths, lengths):
            room = each.first + self.growth
            size = self.node.build.frame.count(length.minimum(room).value, room, each.second)
            for at, axis in each.places:
                state[at] = state[at].slice(axis, 0, size)
        return state

    def _padded(self, state: Sequence[Tensor]) -> list[Tensor]:
        """The buffers, and then the lengths."""
        buffers, lengths = list(state), []
        for each in self.lengths:
            size, *others = (state[at].shape[axis] for at, axis in each.places)
            if any(other != size for other in others):
                raise ChangingStateError
            for at, axis in each.places:
                spare = each.first + self.growth - buffers[at].shape[axis]
                buffers[at] = buffers[at].pad(axis, 0, spare)
            lengths.append(self.node.constant(size, I32))
        return buffers + lengths

    def _grown(self, lengths: Sequence[Tensor]) -> Tensor:
        return reduce(Tensor.maximum, [x - each.first for x, each in zip(lengths, self.lengths)])

    def _goes_on(self, *values: Value) -> list[Value]:
        index, going, *carried = (Tensor(self.node.build, value) for value in values)
        if self.count is not None:
            going = going & (index < self.count.reshape(()))
        if self.lengths:
            going = going & (self._grown(carried[len(self.state) :]) <= self.growth)
        return [going.value]

    def _room_for(self, rows: Sequence[Tensor], runs: Tensor) -> tuple[int, _Confirm | None]:
        """How many rows the tables have. If that may be too few, what to tell the real count."""
        frame, count = self.node.build.frame, self.count
        if count is not None and not self.may_stop:
            steps = count if runs.is_constant(True) else where(runs, count, 0)
            return maximum(read_sizes(steps)[0], 0), None
        most = _ROOM_BYTES // max(sum(example(each.value.type.nbytes) for each in rows), 1)
        if count is not None and frame.folded(count.value) is not None:
            (limit,) = read_sizes(count)
            if example(limit) <= most:
                self._refuse_if_unrolling()
                return maximum(limit, 0), None
        return self._reserve(min(most + 1, _FIRST_STEPS))

    def _reserve(self, least: int) -> tuple[int, _Confirm]:
        self._refuse_if_unrolling()
        return self.node.build.frame.reserve(least)

    def _refuse_if_unrolling(self) -> None:
        """Unrolled, its sizes may turn out to be static."""
        if self.node.build.frame.trace.request.unrolls:
            raise NotKnownError


def _unrolled(
    count: Tensor | None, condition: Tensor | None, state: Sequence[Any], body: Graph, node: Context
) -> tuple[Any, ...]:
    rows = []
    for index in itertools.count() if count is None else range(integer(count)):
        if condition is not None and not condition.known().item():
            break
        if index == MAX_UNROLLED_STEPS:
            raise LimitError(f"a loop that has to be unrolled may take at most {index} steps")
        again, *results = _step(body, node, node.constant(index, I64), state)
        condition = None if condition is None else again
        state = results[: len(state)]
        rows.append(results[len(state) :])
    if not rows and len(body.outputs) > 1 + len(state):
        return *state, *_no_rows(state, body, node)
    return *state, *(stack(column, 0) for column in zip(*rows))


def _no_rows(state: Sequence[Any], body: Graph, node: Context) -> list[Tensor]:
    """What a loop of no steps collects. A first step, which never runs, gives the rows' types."""

    def first_rows() -> list[Value]:
        results = _step(body, node, node.constant(0, I64), state)
        return [each.value for each in tensors_only(results[1 + len(state) :])]

    first_inner = len(node.build.frame.trace.symbols.atoms)
    return [
        node.constant(0, row.element).broadcast_to(
            (0, *[0 if is_inner(size, first_inner) else size for size in row.shape])
        )
        for row in node.build.region([], first_rows).results
    ]
