"""Makes a failing case small: first its generator's choices, then its graph, sizes and values.

Hypothesis's shrinker is not used here. It needs thousands of tries, each of which would be a
compile or a crash, and it cannot cut a graph in the middle.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from attrs import evolve

from xlapy.errors import XlapyError
from xlapy.ir import Array, Builder, Function, Node, Op, TensorType, Value, evaluate, ops
from xlapy.ir.numerics import convert
from xlapy_conformance.case import Case, is_literal, with_results
from xlapy_conformance.oracle import trace
from xlapy_conformance.strategies.choices import Choices
from xlapy_conformance.strategies.generators import Generator

#: Gives the values that stand in for a node's results, from the builder and its new operands.
Substitute: TypeAlias = Callable[["_Rebuild", list[Value]], Sequence[Value]]

_ITERATIONS_TRIED = 8


class Shrinker:
    """`still_fails` is asked at most `attempts` times, and `case` is the last that it accepted."""

    def __init__(self, case: Case, still_fails: Callable[[Case], bool], attempts: int) -> None:
        self.case = case
        self._still_fails = still_fails
        self.attempts = attempts

    def _accepts(self, candidate: Case) -> bool:
        if self.attempts <= 0:
            return False
        self.attempts -= 1
        accepted = self._still_fails(candidate)
        if accepted:
            self.case = candidate
        return accepted

    def shrink_choices(self, generator: Generator, made: list[int], attempts: int) -> None:
        floor, position = max(self.attempts - attempts, 0), 0
        while position < len(made) and self.attempts > floor:
            for smaller in sorted({0, 1, made[position] // 2, made[position] - 1}):
                if not 0 <= smaller < made[position]:
                    continue
                choices = Choices([*made[:position], smaller, *made[position + 1 :]])
                candidate = generator(choices)
                if _size(candidate) < _size(self.case) and self._accepts(candidate):
                    made = choices.made
                    break
            else:
                position += 1

    def shrink(self, place: Callable[[], tuple[int, tuple[int, ...]] | None]) -> None:
        """`place` gives the result and position at which the current case is wrong, if known."""
        if (wrong := place()) and len(self.case.function.results) > 1:
            self._accepts(_with_results(self.case, [self.case.function.results[wrong[0]]]))
        for candidates in (_fewer_results, _fewer_nodes, _fewer_results):
            self._repeat(candidates)
        self._repeat(lambda case: _shorter_axes(case, place()))
        self._repeat(_fewer_nodes)
        for index in range(len(self.case.arguments)):
            self._simplify_argument(index)

    def _repeat(self, candidates: Callable[[Case], Iterator[Case]]) -> None:
        while self.attempts > 0:
            smaller = (each for each in candidates(self.case) if _size(each) < _size(self.case))
            if not any(map(self._accepts, smaller)):
                return

    def _simplify_argument(self, index: int) -> None:
        """Zero as much of it as can be, in ever smaller pieces."""
        original = self.case.arguments[index]
        zero = convert(np.zeros(()), TensorType.of(original).element)
        pending, tries = [(0, original.size)], 16
        while pending and tries:
            start, stop = pending.pop()
            arguments = list(self.case.arguments)
            flat = arguments[index].flatten()
            flat[start:stop] = zero
            if flat.tobytes() == arguments[index].tobytes():
                continue
            arguments[index], tries = flat.reshape(original.shape), tries - 1
            if (
                not self._accepts(evolve(self.case, arguments=tuple(arguments)))
                and stop > start + 1
            ):
                middle = (start + stop) // 2
                pending += [(start, middle), (middle, stop)]


def _size(case: Case) -> tuple[int, ...]:
    function = case.function
    values = [*function.parameters, *(value for node in function.nodes for value in node.results)]
    types = [value.any_type for value in values if isinstance(value.any_type, TensorType)]
    volume = sum(type_.size + sum(type_.shape) for type_ in types)
    return len(case.operations), len(function.results), len(function.nodes), volume


def _with_results(case: Case, results: Sequence[Value]) -> Case:
    return Case(evolve(case.function, results=tuple(results)), case.arguments).pruned()


def _fewer_results(case: Case) -> Iterator[Case]:
    results = case.function.results
    half = len(results) // 2
    if half:
        yield from (_with_results(case, part) for part in (results[:half], results[half:]))
    if 2 < len(results) <= 8:
        for index in range(len(results)):
            yield _with_results(case, results[:index] + results[index + 1 :])


class _Rebuild:
    """Copies a case, with changes."""

    def __init__(self) -> None:
        self.build = Builder()
        self._arguments: list[Array] = []

    def argument(self, array: Array) -> Value:
        self._arguments.append(np.array(array, order="C"))
        return self.build.parameter(TensorType.of(array))

    def copy(
        self,
        case: Case,
        substitutes: Mapping[Node, Substitute],
        change_op: Callable[[Op], Op] = lambda op: op,
    ) -> Case:
        values = dict(zip(case.function.parameters, map(self.argument, case.arguments)))
        for node in case.function.nodes:
            operands = [values[operand] for operand in node.operands]
            if node in substitutes:
                results = substitutes[node](self, operands)
            else:
                results = self.build.apply_all(change_op(node.op), *operands)
            values.update(zip(node.results, results))
        function = self.build.finish(*[values[result] for result in case.function.results])
        return Case(function, tuple(self._arguments)).pruned()


def _fewer_nodes(case: Case) -> Iterator[Case]:
    values = trace(case)
    nodes = [
        node
        for node in case.function.nodes
        if not is_literal(node) and all(isinstance(t, TensorType) for t in node.result_types)
    ]

    def replaced(node: Node, substitute: Substitute) -> Case:
        return _Rebuild().copy(case, {node: substitute})

    def known(node: Node) -> Substitute:
        return lambda new, _: [new.argument(values[result].value) for result in node.results]

    def alone(node: Node) -> Case:
        feeding = {x.node: known(x.node) for x in node.operands if x.node in nodes}
        return _Rebuild().copy(_with_results(case, node.results), feeding)

    # Most faults need one node; then comes a shorter start of the program; then a shorter end.
    yield from map(alone, nodes)
    yield from (_with_results(case, node.results) for node in nodes)
    for node in reversed(nodes):
        if not set(node.results) & set(case.function.results) or len(case.function.results) > 1:
            yield replaced(node, known(node))
    for node in nodes:
        for index, operand in enumerate(node.operands):
            if node.result_types == (operand.any_type,) and len(nodes) > 1:
                yield Case(_bypassed(case.function, node, index), case.arguments).pruned()
        if node.op.regions:
            arrays = [getattr(values[operand], "value", None) for operand in node.operands]
            yield from (replaced(node, each) for each in _unwrapped(node.op, arrays))
            # Any of its results may then be the wrong one.
            whole = _with_results(case, node.results)
            yield from (_Rebuild().copy(whole, {node: each}) for each in _thinned(node.op))


def _thinned(op: Op) -> Iterator[Substitute]:
    """The same control flow, with one node inside it replaced by that node's operand."""
    if not isinstance(op, ops.While | ops.Case):
        return
    for index, region in enumerate(op.regions):
        for node in reversed(region.nodes):
            for at, operand in enumerate(node.operands):
                if node.result_types == (operand.any_type,):
                    regions = list(op.regions)
                    regions[index] = _bypassed(region, node, at)
                    yield _applying(op.with_regions(regions))


def _bypassed(function: Function, skipped: Node, operand: int) -> Function:
    build = Builder(function.name)
    values = {each: build.parameter(each.any_type) for each in function.parameters}
    for node in function.nodes:
        given = [values[each] for each in node.operands]
        results = [given[operand]] if node is skipped else build.apply_all(node.op, *given)
        values.update(zip(node.results, results))
    return with_results(build.finish(), [values[each] for each in function.results])


def _applying(op: Op) -> Substitute:
    return lambda new, operands: new.build.apply_all(op, *operands)


def _unwrapped(op: Op, arrays: Sequence[Any]) -> Iterator[Substitute]:
    """The code that control flow runs, without the control flow."""
    if isinstance(op, ops.Call | ops.NamedComposite):
        yield lambda new, operands: new.build.inline(op.regions[0], *operands)
    elif isinstance(op, ops.Case):
        yield lambda new, operands: new.build.inline(op.branch_at(int(arrays[0])), *operands[1:])
    elif isinstance(op, ops.While):
        for _ in range(_ITERATIONS_TRIED):
            if not evaluate(op.condition, arrays)[0]:
                return
            yield _one_iteration(op, arrays)
            arrays = evaluate(op.body, arrays)


def _one_iteration(loop: ops.While, state: Sequence[Array]) -> Substitute:
    return lambda new, _: new.build.inline(loop.body, *map(new.argument, state))


def _shorter_axes(case: Case, wrong: tuple[int, tuple[int, ...]] | None) -> Iterator[Case]:
    """Cut every axis of one size alike, which keeps most ops well typed."""
    windows = []
    if wrong:
        shape = case.function.results[wrong[0]].shape
        windows = [(size, at, 1) for size, at in zip(shape, wrong[1]) if size > 1]
    constants = [node.op.value for node in case.function.nodes if isinstance(node.op, ops.Constant)]
    sizes = {size for array in (*case.arguments, *constants) for size in array.shape if size > 1}
    for size in sorted(sizes, reverse=True):
        half = (size + 1) // 2
        windows += [(size, 0, 1), (size, 0, half), (size, size - half, half)]
        windows += [(size, 0, size - 1)] * (size <= 8)
    for window in dict.fromkeys(windows):
        with contextlib.suppress(XlapyError):
            yield _cut(case, *window)


def _cut(case: Case, size: int, start: int, length: int) -> Case:
    def cut(array: Array) -> Array:
        keep = [slice(start, start + length) if n == size else slice(None) for n in array.shape]
        return np.asarray(array[tuple(keep)])

    def shorter(shape: Sequence[int]) -> list[int]:
        return [length if n == size else n for n in shape]

    def change(op: Op) -> Op:
        match op:
            case ops.Constant(value):
                return ops.Constant(cut(value))
            case ops.BroadcastInDim() | ops.Reshape():
                return evolve(op, shape=shorter(op.shape))
            case ops.Iota() | ops.RngBitGenerator():
                return evolve(op, type=op.type.with_shape(shorter(op.type.shape)))
        return op

    return _Rebuild().copy(Case(case.function, tuple(map(cut, case.arguments))), {}, change)
