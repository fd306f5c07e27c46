"""Proves from a graph that each row of its results depends only on that row of its inputs.

It walks one model as built for two numbers of rows, side by side. An axis holds the rows if its
length differs between the two, so no fixed size can be mistaken for it. Each node must run that
axis as one of its op's loops, and be the same in both graphs in every other way.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import attrs
import numpy as np
from attrs import evolve, frozen

from xlapy.errors import XlapyError
from xlapy.ir import Array, Function, Node, TensorType, Value, ops
from xlapy.ir.axes import AxisLoop
from xlapy.passes.dead_code import eliminate_dead_code
from xlapy.passes.hidden import drop_checks
from xlapy.passes.inlining import inline_calls
from xlapy.passes.tuples import flatten_tuples

BECOMES_A_VALUE = "uses an open size as a value"
#: A tensor with more elements is data, and never a shape.
MAX_SHAPE_ELEMENTS = 256
_MIXES = "mixes rows"
_DIFFERS = "changes with the number of rows"
_COUNTS = "uses the position of a row"


class NotProvenError(XlapyError):
    """Names the node at which a proof about an open size fails."""

    def __init__(self, node: Node | str, problem: str) -> None:
        if isinstance(node, Node):
            node = f"the node at {node.location}" if node.location else f"the node {node!r}"
        super().__init__(f"{node} {problem}")


@frozen
class _Rows:
    """Where the rows lie in a tensor. A tensor with no such axis cannot depend on them."""

    axis: int
    #: Position `p` belongs to row `p // run % rows`. None if all positions hold the same values.
    run: int | None
    #: The elements that hold their own row's number, as a mask with size 1 along `axis`.
    numbered: Array | None = attrs.field(default=None, eq=False)


_State: TypeAlias = Sequence[_Rows | None]
#: A small tensor's value in each of the two graphs.
_Pair: TypeAlias = tuple[Array, Array]
_Numbers: TypeAlias = Sequence[_Pair | None]


def for_proof(function: Function) -> Function:
    """With no calls and tuples, and no checks: a batch that fails one is run again in parts."""
    whole = inline_calls(function, (ops.Call, ops.NamedComposite, ops.Fusion))
    return eliminate_dead_code(flatten_tuples(drop_checks(whole)))


def prove_rows(function: Function, twin: Function, rows: int) -> list[int | None]:
    """Takes the graphs for `rows` and for `rows - 1`, which is at least 2.

    Gives the axis of each result that has one position for each row, or raises `NotProvenError`.
    """
    prover, (function, twin) = _Prover(rows), map(for_proof, (function, twin))
    axes = map(prover.axis_of, function.parameters, twin.parameters)
    states = prover.visit(function, twin, [x if x is None else _Rows(x, 1) for x in axes])
    for result, state in zip(function.results, states):
        if state and result.shape[state.axis] != rows:
            raise NotProvenError(result.node, "gives more than one row for each")
    return [state.axis if state else None for state in states]


class _Prover:
    def __init__(self, rows: int) -> None:
        self._rows = rows

    def axis_of(self, value: Value, twin: Value) -> int | None:
        if value.any_type == twin.any_type:
            return None
        pairs = list(zip(value.shape, twin.shape))
        axes = [axis for axis, (mine, other) in enumerate(pairs) if mine != other]
        if len(axes) != 1 or value.type.rank != twin.type.rank:
            raise NotProvenError(value.node, _MIXES)
        mine, other = pairs[axes[0]]
        if mine * (self._rows - 1) != other * self._rows:
            raise NotProvenError(value.node, _MIXES)
        return axes[0]

    def visit(
        self,
        function: Function,
        twin: Function,
        given: _State,
        numbers: _Numbers = (),
        is_loop_body: bool = False,
    ) -> _State:
        states = dict(zip(function.parameters, given))
        twins = dict(zip(function.parameters, twin.parameters))
        known = {value: pair for value, pair in zip(function.parameters, numbers) if pair}
        for node, other in zip(function.nodes, twin.nodes):
            is_alike = type(node.op) is type(other.op) and len(node.results) == len(other.results)
            if not is_alike or tuple(map(twins.get, node.operands)) != other.operands:
                raise NotProvenError(node, _DIFFERS)
            twins.update(zip(node.results, other.results))
            if pair := _folded(node, other, known):
                known[node.result], states[node.result] = pair, None
                continue
            pairs = [known.get(value) for value in node.operands]
            operands = [states[value] for value in node.operands]
            states.update(zip(node.results, self._step(node, other, operands, pairs), strict=True))
            if isinstance(node.op, ops.While):
                kept = zip(node.results, pairs, _stays(node.op.body))
                known.update((value, pair) for value, pair, stays in kept if pair and stays)
        is_alike = tuple(map(twins.get, function.results)) == twin.results
        if not is_alike or len(function.nodes) != len(twin.nodes):
            raise NotProvenError(function.nodes[-1] if function.nodes else "it", _DIFFERS)
        for result in function.results:
            _refuse_numbers(result.node, [states[result]])
        for at, result in enumerate(function.results):
            if not (is_loop_body and _stays(function)[at]):
                _refuse_sizes(result.node, [known.get(result)])
        return [states[result] for result in function.results]

    def _step(self, node: Node, twin: Node, operands: _State, numbers: _Numbers) -> _State:
        op = node.op
        if isinstance(op, ops.While):
            return self._loop(node, twin, operands, numbers)
        _refuse_sizes(node, numbers)
        if isinstance(op, ops.Case):
            if len(op.regions) != len(twin.op.regions):
                raise NotProvenError(node, _DIFFERS)
            pairs = zip(op.regions, twin.op.regions)
            branches = [self.visit(mine, other, operands[1:]) for mine, other in pairs]
            return [_common(node, column) for column in zip(*branches)]
        if isinstance(op, ops.OptimizationBarrier):
            return operands
        if isinstance(op, ops.FreshSeed):
            raise NotProvenError(node, "draws random numbers, which requests must not share")
        if op.has_effects or isinstance(op, ops.CustomCall):
            raise NotProvenError(node, "does what the graph does not show")
        axes = list(map(self.axis_of, node.results, twin.results))
        if not any(operands) and all(axis is None for axis in axes):
            if op != twin.op:
                raise NotProvenError(node, _DIFFERS)
            return [None] * len(axes)
        loops = op.axis_loops(*[value.type for value in node.operands])
        if isinstance(op, ops.Composite) and not loops:
            return self._composite(node, twin, operands)
        if len(set(axes)) > 1 or (axis := axes[0]) is None:
            raise NotProvenError(node, _MIXES)
        if not _differ_only_in_length(node, twin, axis):
            raise NotProvenError(node, _DIFFERS)
        if isinstance(op, ops.Reshape):
            run = self._run_after_reshape(node, operands[0], axis)
        else:
            loops, operands = self._numbers_as_batching(node, loops, operands)
            held = {at: each.axis for at, each in enumerate(operands) if each}
            loop = next((x for x in loops if x.result == axis and x.operands == held), None)
            if loop is None:
                raise NotProvenError(node, _MIXES)
            if loop.reads_index:
                return [self._row_numbers(node, axis)]
            run = _common_run(node, operands)
        return [_Rows(axis, run, _moved_numbers(node, operands, axis))] * len(axes)

    def _loop(self, node: Node, twin: Node, state: _State, numbers: _Numbers) -> _State:
        """The condition is a scalar, so it cannot depend on the rows."""
        _refuse_numbers(node, state)
        (condition, body), (other_condition, other_body) = node.op.regions, twin.op.regions
        stays = _stays(body)
        _refuse_sizes(node, [pair for pair, kept in zip(numbers, stays) if not kept])
        numbers = [pair if kept else None for pair, kept in zip(numbers, stays)]
        while True:
            after = self.visit(body, other_body, state, numbers, is_loop_body=True)
            joined = [_common(node, pair) for pair in zip(state, after)]
            if joined == list(state):
                self.visit(condition, other_condition, state, numbers)
                return state
            state = joined

    def _composite(self, node: Node, twin: Node, operands: _State) -> _State:
        assert isinstance(node.op, ops.Composite) and isinstance(twin.op, ops.Composite)
        mine = for_proof(node.op.decomposition(node.operand_types))
        other = for_proof(twin.op.decomposition(twin.operand_types))
        try:
            return self.visit(mine, other, operands)
        except NotProvenError as error:
            raise NotProvenError(node, f"is a composite in which {error}") from None

    def _run_after_reshape(self, node: Node, source: _Rows | None, axis: int) -> int | None:
        if source is None:
            raise NotProvenError(node, _MIXES)
        old, new = node.operands[0].shape, node.type.shape
        old_stride, stride = math.prod(old[source.axis + 1 :]), math.prod(new[axis + 1 :])
        if not stride or not old_stride:
            return None
        old_span, span = old_stride * old[source.axis], stride * new[axis]
        if source.run is None and stride % old_stride == 0 and old_span % span == 0:
            return None
        per_row = old[source.axis] // self._rows
        runs = [source.run] if source.run else [x for x in range(1, per_row + 1) if not per_row % x]
        for run in runs:
            # In the flat order, the row changes after this many elements.
            elements = run * old_stride
            if elements % stride == 0 and span % (elements * self._rows) == 0:
                return elements // stride
        raise NotProvenError(node, _MIXES)

    def _row_numbers(self, node: Node, axis: int) -> _Rows:
        counts = isinstance(node.op, ops.Iota) and _holds_any_row(node.result)
        if not counts or node.type.shape[axis] != self._rows:
            raise NotProvenError(node, _COUNTS)
        return _Rows(axis, 1, np.broadcast_to(True, _one_row(node.type.shape, axis)))

    def _numbers_as_batching(
        self, node: Node, loops: Sequence[AxisLoop], operands: _State
    ) -> tuple[Sequence[AxisLoop], _State]:
        """In `x[arange(len(x)), i]` each row indexes itself, just as along a batching axis."""
        op = node.op
        if not isinstance(op, ops.Gather | ops.Scatter):
            return loops, operands
        at, addressing = len(operands) // 2, op.addressing
        indices, table = operands[at], operands[0]
        if indices is None or indices.numbered is None:
            return loops, operands
        if table is None or table.axis not in addressing.dropped_axes:
            raise NotProvenError(node, _COUNTS)
        mask = indices.numbered
        vectors = mask[..., None] if addressing.vector_axis == mask.ndim else mask
        own_entry = np.equal(addressing.index_map, table.axis)
        is_own = np.all(np.moveaxis(vectors, addressing.vector_axis, -1) == own_entry)
        if not is_own or node.operands[0].shape[table.axis] != self._rows:
            raise NotProvenError(node, _COUNTS)
        tables = dict.fromkeys(range(at), table.axis)
        paired = [
            AxisLoop({**x.operands, **tables}, table.axis if x.result is None else x.result)
            for x in loops
            if x.operands.get(at) == indices.axis and 0 not in x.operands
        ]
        return paired, [*operands[:at], evolve(indices, numbered=None), *operands[at + 1 :]]


def is_shape_arithmetic(node: Node) -> bool:
    """Whether it is small and plain enough to work out, given its operands."""
    op, types = node.op, node.result_types
    if op.has_effects or op.takes_any_type or isinstance(op, ops.Resharding) or len(types) != 1:
        return False
    return node.type.size <= MAX_SHAPE_ELEMENTS


def _stays(body: Function) -> list[bool]:
    """For each part of a loop's state, whether the body passes it through."""
    return [old is new for old, new in zip(body.parameters, body.results)]


def _folded(node: Node, twin: Node, known: Mapping[Value, _Pair]) -> _Pair | None:
    """A shape may hold the number of rows, so long as only its other elements are used."""
    if not is_shape_arithmetic(node) or node.result_types != twin.result_types:
        return None
    if not all(value in known for value in node.operands):
        return None
    with np.errstate(all="ignore"):
        (mine,) = node.op.compute([known[value][0] for value in node.operands])
        (other,) = twin.op.compute([known[value][1] for value in node.operands])
    return np.asarray(mine), np.asarray(other)


def _refuse_sizes(node: Node, operands: Iterable[_Pair | None]) -> None:
    if any(each and each[0].tobytes() != each[1].tobytes() for each in operands):
        raise NotProvenError(node, BECOMES_A_VALUE)


def _common_run(node: Node, states: _State) -> int | None:
    runs = {each.run for each in states if each and each.run}
    if len(runs) > 1:
        raise NotProvenError(node, _MIXES)
    return runs.pop() if runs else None


def _common(node: Node, states: _State) -> _Rows | None:
    """Of values of one type, any of which may be the one that is taken."""
    return states[0] and _Rows(states[0].axis, _common_run(node, states))


def _differ_only_in_length(node: Node, twin: Node, axis: int) -> bool:
    """Whether the attributes are the same, but for those that give the length of `axis`."""
    lengths = node.type.shape[axis], twin.type.shape[axis]

    def agree(mine: object, other: object) -> bool:
        if isinstance(mine, TensorType) and isinstance(other, TensorType):
            return mine.element == other.element
        if isinstance(mine, tuple) and isinstance(other, tuple) and len(mine) == len(other):
            return all(a == b or (a, b) == lengths for a, b in zip(mine, other))
        return mine == other

    if isinstance(node.op, ops.Constant):
        return False
    names = [field.name for field in attrs.fields(type(node.op))]
    return all(agree(getattr(node.op, name), getattr(twin.op, name)) for name in names)


def _one_row(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (*shape[:axis], 1, *shape[axis + 1 :])


def _holds_any_row(value: Value) -> bool:
    return value.element.is_integer and value.element.bits >= 32


def _refuse_numbers(node: Node, states: _State) -> None:
    if any(each and each.numbered is not None for each in states):
        raise NotProvenError(node, _COUNTS)


def _moved_numbers(node: Node, operands: _State, axis: int) -> Array | None:
    """Row numbers may be moved about on their way to a gather or scatter, and no more."""
    rows = [each for each in operands if each]
    if all(each.numbered is None for each in rows):
        return None
    op, shape = node.op, _one_row(node.type.shape, axis)
    masks = [
        np.zeros(_one_row(value.shape, each.axis), bool) if each.numbered is None else each.numbered
        for value, each in zip(node.operands, rows)
    ]
    if isinstance(op, ops.Convert) and _holds_any_row(node.result):
        return masks[0]
    if isinstance(op, ops.Concatenate | ops.Transpose):
        return np.asarray(op.evaluate(*masks))
    if isinstance(op, ops.Reshape | ops.BroadcastInDim):
        is_merged = node.type.shape[axis] != node.operands[0].shape[rows[0].axis]
        if not is_merged:
            return np.asarray(evolve(op, shape=shape).evaluate(masks[0]))
    raise NotProvenError(node, _COUNTS)
