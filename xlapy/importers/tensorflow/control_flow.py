"""Loops and branches, built again with `tf.while_loop` and `tf.cond`.

TensorFlow 1 has neither as an op. A `Switch` sends a value down one of two edges, a `Merge` takes
whichever arrives, and a loop is a cycle of them. Here both sides of such a branch are computed,
and each value has a guard that says when it counts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import tensorflow as tf
from attrs import frozen

from xlapy.errors import UnsupportedError
from xlapy.importers.tensorflow.graphs import Body, Port

#: References to predicates, each with the value that it must have.
Guard: TypeAlias = frozenset[tuple[Any, bool]]
#: What flows down an edge that is known not to be taken.
DEAD = object()


@frozen
class Unusable:
    """A value that cannot be computed, which matters only if a result depends on it."""

    problems: tuple[str, ...]


_NOT_A_TENSOR = Unusable(("XLA cannot compile a loop or a branch that computes strings",))


def usable(value: Any) -> Any:
    if isinstance(value, Unusable):
        lead = "XLA cannot compile "
        first, *rest = value.problems
        raise UnsupportedError(", ".join([first, *(each.removeprefix(lead) for each in rest)]))
    return value


def is_active(guard: Guard) -> Any:
    sides = [each.deref() if side else ~each.deref() for each, side in guard]
    return tf.reduce_all(sorted(sides, key=lambda tensor: tensor.name))


def switch(value: Any, predicate: Any) -> tuple[list[Any], list[Guard]]:
    """The value on the false edge and on the true one, and the guard that each gains."""
    known = tf.get_static_value(usable(predicate))
    if known is not None:
        return ([DEAD, value] if known else [value, DEAD]), []
    return [value, value], [Guard({(predicate.ref(), side)}) for side in (False, True)]


def merge(values: Sequence[Any], guards: Sequence[Guard]) -> tuple[list[Any], Guard]:
    """The value that arrives and its place among the inputs, and the guard of those two."""
    live = [index for index, value in enumerate(values) if value is not DEAD]
    shared = Guard.intersection(*[guards[index] for index in live])
    results = [values[live[0]], tf.constant(live[0])]
    for index in live[1:]:
        other = [values[index], tf.constant(index)]
        results = branch(is_active(guards[index] - shared), [results.copy, other.copy])
    return results, shared


def branch(
    selector: Any, cases: Sequence[Callable[[], list[Any]]], is_index: bool = False
) -> list[Any]:
    """`selector` is an index, or else a predicate that picks the second case if it holds."""
    selector = usable(selector)
    if not is_index and selector.dtype != tf.bool:
        selector = tf.raw_ops.ToBool(input=selector)
    if (known := tf.get_static_value(selector)) is not None and known.size == 1:
        return cases[int(known.item()) if 0 <= known.item() < len(cases) else -1]()
    lost: dict[int, Unusable] = {}

    def tensors(case: Callable[[], list[Any]]) -> list[Any]:
        results = case()
        for index, each in enumerate(results):
            if not tf.is_tensor(each):
                lost[index] = each if isinstance(each, Unusable) else _NOT_A_TENSOR
        # The last is there because a branch needs a result.
        return [*(each if tf.is_tensor(each) else tf.constant(0) for each in results), selector]

    calls = [partial(tensors, each) for each in cases]
    results = tf.switch_case(selector, calls) if is_index else tf.cond(selector, calls[1], calls[0])
    return [lost.get(index, each) for index, each in enumerate(tf.nest.flatten(results)[:-1])]


def loop(
    test: Callable[..., list[Any]],
    body: Callable[..., list[Any]],
    start: Sequence[Any],
    is_fixed: Sequence[bool],
    guard: Guard,
) -> list[Any]:
    """What `is_fixed` is not carried, so that a constant stays one inside the loop."""
    outside = [
        x if fixed or tf.is_tensor(x) else _NOT_A_TENSOR for x, fixed in zip(start, is_fixed)
    ]
    carried = [
        index
        for index, each in enumerate(start)
        if tf.is_tensor(each) and not is_fixed[index] and each.dtype != tf.resource
    ]

    def whole(state: Sequence[Any]) -> list[Any]:
        changed = dict(zip(carried, state))
        return [changed.get(index, each) for index, each in enumerate(outside)]

    def goes_on(*state: Any) -> Any:
        holds = usable(test(*whole(state))[0])
        holds = holds if holds.dtype == tf.bool else tf.raw_ops.ToBool(input=holds)
        return holds & is_active(guard) if guard else holds

    def advance(*state: Any) -> list[Any]:
        results = body(*whole(state))
        advanced = [tf.identity(usable(results[index])) for index in carried]
        # XLA needs each shape to stay, and TensorFlow may not have inferred that it does.
        for new, old in zip(advanced, state):
            if not new.shape.is_compatible_with(old.shape):
                problem = f"a loop changes a shape from {old.shape} to {new.shape}"
                raise UnsupportedError(f"{problem}, and XLA needs it to stay")
            new.set_shape(old.shape)
        return advanced

    initial = [tf.convert_to_tensor(start[index]) for index in carried]
    return whole(tf.nest.flatten(tf.while_loop(goes_on, advance, initial)))


@frozen
class Frame:
    """A loop of TensorFlow 1. Each of its variables has a place in all but the first two fields."""

    #: All that enters it.
    entries: tuple[Port, ...]
    test: Port
    starts: tuple[Port, ...]
    merges: tuple[str, ...]
    #: Each gives the variable to the body as result 1, and its final value as result 0.
    switches: tuple[str, ...]
    ends: tuple[Port, ...]


def frames_of(body: Body) -> dict[str, Frame]:
    """The loop that each `Switch` belongs to, if it is a loop's."""
    steps, frames = body.steps, dict[str, Frame]()
    for test in (each.name for each in steps.values() if each.op == "LoopCond"):
        switches = [
            each
            for each in steps.values()
            if each.op in ("Switch", "RefSwitch") and each.inputs[1] == (test, 0)
        ]
        merges = [steps[each.inputs[0][0]] for each in switches]
        starts, ends = zip(*[each.inputs for each in merges])
        name = steps[starts[0][0]].attributes["frame_name"]
        entries = [(x.name, 0) for x in steps.values() if x.attributes.get("frame_name") == name]
        names = [tuple(each.name for each in group) for group in (merges, switches)]
        frame = Frame(tuple(entries), (test, 0), starts, names[0], names[1], ends)
        frames |= dict.fromkeys(frame.switches, frame)
    return frames
