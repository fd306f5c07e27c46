"""Turns checks and fresh seeds into ordinary ops, with hidden inputs and results.

What is hidden is threaded through the graph as state, in and out of loops and branches, so every
backend computes it. It comes last in the signature, where the runtime supplies it and takes it off.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from attrs import evolve, frozen

from xlapy.errors import UnsupportedError
from xlapy.ir import I32, Builder, ElementType, Function, Location, Node, Value, ops
from xlapy.ir.builder import extremes
from xlapy.ir.graph import copy_node
from xlapy.ir.ops.hidden import SEED_TYPE, CheckNote
from xlapy.passes.dead_code import eliminate_dead_code
from xlapy.passes.inlining import inline_calls
from xlapy.passes.rebuild import Rebuilder, with_signature
from xlapy.passes.rewrite import Replacement, rewrite

#: Added to the random state at each draw. Each is odd, so no word repeats within 2**32 draws.
SEED_STEP = np.array([0x9E3779B9, 0xBB67AE85, 0x3C6EF373, 0xA54FF53B], np.uint32)
#: Added at each draw of a stream that has a seed of its own.
_STREAM_STEP = np.array([0, 1, 0, 0], np.uint32)
_HIDDEN_OPS = (ops.Check, ops.FreshSeed)


@frozen(kw_only=True)
class Hidden:
    """What a function has after the parameters and results that its caller knows."""

    #: The first hidden result is 0, or the number of the first of these to fail, from 1.
    checks: tuple[CheckNote, ...] = ()
    #: That code, and then one offending value for each element type.
    result_count: int = 0
    #: Whether it takes the random state, a `SEED_TYPE`.
    takes_seed: bool = False
    #: Whether the last word of that state must be the number of earlier calls.
    counts_calls: bool = False


def has_hidden_ops(function: Function) -> bool:
    return function.has_effects and any(isinstance(x.op, _HIDDEN_OPS) for x in function.walk())


def is_for_checks(node: Node) -> bool:
    """Whether only checks need it, so that it may run on the host whatever `fallback` says."""
    return node.location is not None and node.location.is_for_checks


def drop_checks(function: Function) -> Function:
    unchecked = rewrite(function, [lambda node, _: () if isinstance(node.op, ops.Check) else None])
    return eliminate_dead_code(unchecked)


def spoil_on_failure(function: Function) -> Function:
    """With the same signature. If a check fails, each result is all NaN, or its type's least."""
    exposed, hidden = expose_hidden(function)
    build = Builder(exposed.name, _for_checks(None))
    build.nodes = list(exposed.nodes)
    passed = build.compare("EQ", exposed.results[-hidden.result_count], 0)
    results = []
    for each in exposed.results[: -hidden.result_count]:
        mark = extremes(each.element)[0] if each.element.is_integer else np.nan
        spoiled = build.full(each.type, False if each.element.is_bool else mark)
        results.append(build.select(build.broadcast_to(passed, each.shape), each, spoiled))
    return with_signature(build.finish(*results), exposed.parameters, results)


def expose_hidden(function: Function) -> tuple[Function, Hidden]:
    """`function` with no `Check` or `FreshSeed`, and an account of what it gained."""
    if not has_hidden_ops(function):
        return function, Hidden()
    function = rewrite(inline_calls(function), [_open_composite, _test_in_body])
    return _Threader(function).run()


def _open_composite(node: Node, build: Builder) -> Replacement:
    if isinstance(node.op, ops.NamedComposite) and has_hidden_ops(node.op.body):
        return build.inline(node.op.body, *node.operands)
    return None


def _test_in_body(node: Node, build: Builder) -> Replacement:
    """A loop's condition cannot change the state, so one with effects is run at the body's end."""
    if not isinstance(loop := node.op, ops.While) or not loop.condition.has_effects:
        return None
    if not any(map(has_hidden_ops, loop.regions)):
        return None

    def step(inner: Builder, *state: Value) -> Sequence[Value]:
        advanced = inner.inline(loop.body, *state[:-1])
        return *advanced, *inner.inline(loop.condition, *advanced)

    start = (*node.operands, *build.inline(loop.condition, *node.operands))
    types = [each.any_type for each in start]
    test = Builder.trace(types, lambda _, *state: state[-1])
    return build.apply_all(ops.While(test, Builder.trace(types, step)), *start)[:-1]


def _for_checks(location: Location | None) -> Location:
    return evolve(location or Location(""), is_for_checks=True)


def _only_for_checks(function: Function) -> set[Node]:
    needed, found = set(function.results), set()
    for node in reversed(function.nodes):
        has_other_effects = node.op.has_effects and not isinstance(node.op, _HIDDEN_OPS)
        if has_other_effects or not needed.isdisjoint(node.results):
            needed.update(node.operands)
        else:
            found.add(node)
    return found


#: "code", "seed", the element type of each offending value, and each draw with a seed of its own.
_Key = str | ElementType | ops.FreshSeed
_State = dict[_Key, Value]


class _Threader:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._notes: list[CheckNote] = []
        checks = [node for node in function.walk() if isinstance(node.op, ops.Check)]
        elements = [value.element for node in checks for value in node.operands[1:]]
        self._results: list[_Key] = ["code", *dict.fromkeys(elements)] if checks else []

    def run(self) -> tuple[Function, Hidden]:
        function = self._function
        build, state = Rebuilder(function), _State()
        build.location = _for_checks(None)
        for key in self._results:
            state[key] = build.constant(0, key if isinstance(key, ElementType) else I32)
        build.location = None
        if takes_seed := _holds(function, ops.FreshSeed):
            state["seed"] = build.parameter(SEED_TYPE)
        streams = [key for key in _draws(function) if isinstance(key, ops.FreshSeed)]
        for stream in streams:
            start = build.constant([stream.seed, 0, 0], SEED_TYPE.element)
            state[stream] = build.concatenate([start, build.slice_axis(state["seed"], 0, 3, 4)], 0)
        self._thread(build, state)
        exposed = build.finish(
            *build.current(function.results), *map(state.__getitem__, self._results)
        )
        notes, count = tuple(self._notes), len(self._results)
        return exposed, Hidden(
            checks=notes, result_count=count, takes_seed=takes_seed, counts_calls=bool(streams)
        )

    def _thread(self, build: Rebuilder, state: _State) -> None:
        """Copy the nodes, and leave in `state` what it is after them."""
        spare = _only_for_checks(build.original)
        for node in build.original.nodes:
            build.location = _for_checks(node.location) if node in spare else node.location
            op, operands = node.op, build.current(node.operands)
            results: Sequence[Value] = ()
            if self._notes and "code" in state and _acts_unchecked(node):
                status = [state[key] for key in self._results]
                build.apply_all(ops.RaiseFailure(tuple(self._notes)), *status)
            if isinstance(op, ops.Check):
                self._check(build, state, node, *operands)
            elif isinstance(op, ops.FreshSeed):
                key = _state_of(op)
                results, step = [state[key]], SEED_STEP if op.seed is None else _STREAM_STEP
                state[key] = build.add(state[key], build.constant(step))
            elif any(map(has_hidden_ops, op.regions)) or self._must_heed_failure(node, state):
                results = self._control(build, state, node, operands)
            else:
                build.nodes.append(copy_node(node, operands, build.location))
                results = build.nodes[-1].results
            build.bind(node.results, results)

    def _must_heed_failure(self, node: Node, state: _State) -> bool:
        """After a failed check the values are meaningless, and a loop on those may never end."""
        if not (self._notes and "code" in state and isinstance(node.op, ops.While | ops.Case)):
            return False
        inside = (each for region in node.op.regions for each in region.walk())
        return any(map(_is_steered_by_data, (node, *inside)))

    def _check(
        self, build: Builder, state: _State, node: Node, holds: Value, value: Value | None = None
    ) -> None:
        assert isinstance(node.op, ops.Check)
        slot = None if value is None else self._results.index(value.element)
        self._notes.append(CheckNote(node.op.message, str(node.location or ""), slot))
        code, axes = state["code"], range(holds.type.rank)
        is_first = build.compare("EQ", code, 0)
        number = build.select(
            holds, 0, build.full(code.type.with_shape(holds.shape), len(self._notes))
        )
        state["code"] = build.select(
            is_first, build.reduce(ops.Maximum(), number, 0, axes) if axes else number, code
        )
        if value is not None:
            held = state[value.element]
            if axes:
                value = build.reduce_max(
                    build.select(holds, extremes(value.element)[0], value), axes
                )
            state[value.element] = build.select(is_first, value, held)

    def _control(
        self, build: Builder, state: _State, node: Node, operands: Sequence[Value]
    ) -> Sequence[Value]:
        op, regions = node.op, node.op.regions
        if not isinstance(op, ops.While | ops.Case):
            place = f"{node.location}: " if node.location else ""
            raise UnsupportedError(f"{place}{op.name} cannot hold a check or a random draw")
        has_checks = any(_holds(x, ops.Check) for x in regions)
        keys = [*self._results] if has_checks or self._must_heed_failure(node, state) else []
        keys += _draws(*regions)
        carried = {key: state[key] for key in keys}
        if isinstance(op, ops.While):
            op = ops.While(_until_failure(op.condition, carried), self._region(op.body, carried))
        else:
            op = ops.Case([self._region(branch, carried) for branch in regions])
        results = build.apply_all(op, *operands, *carried.values())
        state.update(zip(keys, results[len(node.results) :], strict=True))
        return results[: len(node.results)]

    def _region(self, region: Function, carried: _State) -> Function:
        build = Rebuilder(region)
        state = {key: build.parameter(value.type) for key, value in carried.items()}
        self._thread(build, state)
        return build.finish(*build.current(region.results), *state.values())


def _is_steered_by_data(node: Node) -> bool:
    """Whether it is a loop whose number of steps does not follow from constants alone."""
    if not isinstance(loop := node.op, ops.While):
        return False
    positions = {x: at for region in loop.regions for at, x in enumerate(region.parameters)}
    pending, seen = list(loop.condition.results), set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if (at := positions.get(value)) is None:
            pending += value.operands
        elif isinstance(node.operands[at].op, ops.Constant):
            pending.append(loop.body.results[at])
        else:
            return True
    return False


def _acts_unchecked(node: Node) -> bool:
    """Whether it touches the outside, with no check inside that would bring the status to it."""
    inside = [node.op, *(inner.op for region in node.op.regions for inner in region.walk())]
    own = (op for op in inside if not isinstance(op, (ops.While, ops.Case, ops.FreshSeed)))
    return any(op.has_effects for op in own) and not any(isinstance(op, ops.Check) for op in inside)


def _state_of(draw: ops.FreshSeed) -> _Key:
    return "seed" if draw.seed is None else draw


def _draws(*functions: Function) -> list[_Key]:
    """The random states that they advance."""
    found = (node.op for function in functions for node in function.walk())
    return list(dict.fromkeys(_state_of(op) for op in found if isinstance(op, ops.FreshSeed)))


def _holds(function: Function, kind: type) -> bool:
    return any(isinstance(node.op, kind) for node in function.walk())


def _until_failure(condition: Function, carried: _State) -> Function:
    build = Builder(condition.name, _for_checks(None))
    build.nodes = list(condition.nodes)
    state = {key: build.parameter(value.type) for key, value in carried.items()}
    (going,) = condition.results
    if "code" in state:
        going = build.and_(going, build.compare("EQ", state["code"], 0))
    return with_signature(build.finish(going), [*condition.parameters, *state.values()], [going])
