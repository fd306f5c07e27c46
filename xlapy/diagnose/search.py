"""Finds the first node at which a backend departs from the reference, and what is to blame.

Each node first runs alone on the reference's inputs, so that no error can build up. If all pass,
the whole model runs, and a departure is narrowed by bisection to the few nodes that show it.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from attrs import evolve, field, frozen

from xlapy import passes
from xlapy.backend import (
    Backend,
    BackendError,
    Deviation,
    DeviceError,
    OutOfMemoryError,
)
from xlapy.compiler.plan import LaunchStep, Plan
from xlapy.compiler.subgraphs import cheap_sources, extract, with_sources
from xlapy.compiler.target import has_only_tensors, is_control_flow
from xlapy.diagnose import tolerance
from xlapy.diagnose.findings import Difference, Reproducer, Verdict
from xlapy.diagnose.rounding.budgets import margin
from xlapy.ir import Array, Function, Node, Value, evaluate, ops
from xlapy.ir.ops.hidden import raise_failure
from xlapy.passes import PassOptions
from xlapy.passes.hidden import SEED_STEP, expose_hidden
from xlapy.runtime.api import compile
from xlapy.runtime.compiled import CompiledModel
from xlapy.runtime.device import Device

#: The nodes of a loop run alone for this many iterations. The whole loop still runs later.
_ITERATIONS_CHECKED = 3
#: Their output is not a graph that the reference could run, so they are tested by leaving them out.
_LATE_PASSES = ("fuse", "share_buffers", "schedule")


def find_difference(function: Function, backend: Backend, arguments: Sequence[Any]) -> Difference:
    flat = passes.eliminate_dead_code(passes.flatten_tuples(passes.inline_calls(function)))
    # As ordinary ops, checks are compared too, and both sides draw the same noise.
    flat, hidden = expose_hidden(flat)
    whole = _Trial(flat, [*arguments, *[SEED_STEP] * hidden.takes_seed])
    with np.errstate(all="ignore"):
        if hidden.checks:
            raise_failure(hidden.checks, whole.expected[-hidden.result_count :])
        return _Investigation(backend).judge(whole)


@frozen(eq=False, slots=False)
class _Trial:
    """A function with its arguments, and what the reference makes of them."""

    function: Function
    arguments: Sequence[Any]
    _allowances: dict[bool, Sequence[Array | float]] = field(factory=dict, init=False)

    @cached_property
    def values(self) -> dict[Value, Any]:
        function = self.function
        every = (*function.parameters, *[x for node in function.nodes for x in node.results])
        return dict(zip(every, evaluate(evolve(function, results=every), self.arguments)))

    @cached_property
    def expected(self) -> list[Any]:
        return [self.values[result] for result in self.function.results]

    @cached_property
    def cheap(self) -> dict[Node, int]:
        return cheap_sources(self.function.nodes)

    def symptom(self, actual: Sequence[Any], deviations: Sequence[Deviation] = ()) -> str:
        """What rounding, with these declared deviations, does not explain in `actual`."""
        if not _symptom(actual, self.expected, [0.0] * len(actual)):
            return ""
        if (key := bool(deviations)) not in self._allowances:  # They are one backend's, or none.
            self._allowances[key] = self._allowed(deviations)
        return _symptom(actual, self.expected, self._allowances[key])

    def _allowed(self, deviations: Sequence[Deviation]) -> Sequence[Array | float]:
        working = [node for node in self.function.nodes if node not in self.cheap]
        results = self.function.results
        if len(working) != 1 or is_control_flow(node := working[0]) or node.results != results:
            return tolerance.allowed_errors(
                self.function, self.arguments, self.expected, deviations
            )
        operands = [self.values[operand] for operand in node.operands]
        typical = tolerance.typical_errors(node, operands, self.expected, deviations)
        return [error * margin(result.element) for error, result in zip(typical, results)]

    def part(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> _Trial:
        """Some nodes, on the reference's values. Constants stay so: a backend may pack them."""
        inputs, function = extract(with_sources(nodes, self.cheap), outputs)
        return _Trial(function, [self.values[value] for value in inputs])

    def window(self, start: int, stop: int) -> _Trial:
        """Those nodes, giving whatever the rest of the function reads of them."""
        nodes = self.function.nodes
        later = {*self.function.results, *[x for node in nodes[stop:] for x in node.operands]}
        made = [x for node in nodes[start:stop] if node not in self.cheap for x in node.results]
        return self.part(nodes[start:stop], [x for x in made if x in later])


def _symptom(actual: Sequence[Any], expected: Sequence[Any], allowed: Sequence[Any]) -> str:
    """The worst element of the first result that is off by more than is allowed, or ""."""
    for number, (got, want, limit) in enumerate(zip(actual, expected, allowed)):
        if want is None:
            continue
        errors = tolerance.errors(got, want)
        if (wrong := errors > limit).any():
            worst = np.unravel_index(np.argmax(np.where(wrong, errors, -1)), errors.shape)
            return (
                f"result {number}: {int(wrong.sum()):,} of {wrong.size:,} elements are off; at "
                f"{list(map(int, worst))} it gives {got[worst]!s}, not {want[worst]!s}"
            )
    return ""


class _Investigation:
    def __init__(self, backend: Backend) -> None:
        self._device = Device(backend)
        self._compiled: dict[tuple[Function, bool, PassOptions], CompiledModel] = {}

    def judge(self, whole: _Trial) -> Difference:
        for node, alone in self._nodes_alone(whole):
            if self._fault(alone, optimize=False):
                return self._explain(node, alone, optimize=False)
        if self._fault(whole):
            return self._explain(*self._narrow(whole, self._fault), optimize=True)
        if not self._drift(whole):
            return Difference(self._device.name, "agrees", "every node and every result matches")
        node, _ = self._first_prefix(whole, self._drift)
        why = "every node is right alone, and the model magnifies their rounding errors this much"
        return Difference(self._device.name, "rounding", why, node, symptom=self._drift(whole))

    def _compile(self, function: Function, optimize: bool, options: PassOptions) -> CompiledModel:
        key = (function, optimize, options)
        if key not in self._compiled:
            # What the backend declines runs on the reference, so that all departures are its own.
            self._compiled[key] = compile(
                function,
                fallback="reference",
                device=self._device,
                optimize=optimize,
                passes=options,
                lazy=True,
                poison=True,
            )
        return self._compiled[key]

    def _run(self, trial: _Trial, optimize: bool, skip: Sequence[str] = ()) -> list[Any] | str:
        """The backend's results, or the error that it raised."""
        run = self._compile(trial.function, optimize, PassOptions(frozenset(skip)))
        try:
            return [each if each is None else np.array(each) for each in run(*trial.arguments)]
        except OutOfMemoryError:
            raise
        except (BackendError, DeviceError) as error:
            return str(error)

    def _fault(self, trial: _Trial, optimize: bool = True, skip: Sequence[str] = ()) -> str:
        actual = self._run(trial, optimize, skip)
        if isinstance(actual, str):
            return actual
        return trial.symptom(actual, self._device.backend.deviations())

    def _drift(self, trial: _Trial) -> str:
        actual = self._run(trial, optimize=True)
        limits = [0.0 if each is None else tolerance.visible_error(each) for each in trial.expected]
        return actual if isinstance(actual, str) else _symptom(actual, trial.expected, limits)

    def _nodes_alone(self, trial: _Trial) -> Iterator[tuple[Node, _Trial]]:
        for node in trial.function.nodes:
            state = [trial.values[operand] for operand in node.operands]
            if isinstance(node.op, ops.While):
                for _ in range(_ITERATIONS_CHECKED):
                    yield from self._nodes_alone(test := _Trial(node.op.condition, state))
                    if not test.expected[0]:
                        break
                    yield from self._nodes_alone(step := _Trial(node.op.body, state))
                    state = step.expected
            elif isinstance(node.op, ops.Case):
                yield from self._nodes_alone(_Trial(node.op.branch_at(int(state[0])), state[1:]))
            elif has_only_tensors(node) and not passes.is_free(node):
                yield node, trial.part([node], node.results)

    def _first_prefix(self, whole: _Trial, fails: Callable[[_Trial], str]) -> tuple[Node, int]:
        """The node that ends a shortest failing prefix, and that prefix's length."""
        nodes = whole.function.nodes
        lengths = range(1, len(nodes))
        stop = 1 + bisect.bisect(lengths, False, key=lambda n: bool(fails(whole.window(0, n))))
        return nodes[stop - 1], stop

    def _narrow(self, whole: _Trial, fails: Callable[[_Trial], str]) -> tuple[Node | None, _Trial]:
        if not whole.function.nodes:
            return None, whole
        last, stop = self._first_prefix(whole, fails)
        start = bisect.bisect(range(1, stop), False, key=lambda n: not fails(whole.window(n, stop)))
        window = whole.window(start, stop)
        for result in reversed(window.function.results):
            cone = passes.eliminate_dead_code(evolve(window.function, results=(result,)))
            trimmed = window.part(cone.nodes, cone.results)
            if fails(trimmed):
                return last, trimmed
        return last, window if fails(window) else whole

    def _explain(self, node: Node | None, trial: _Trial, *, optimize: bool) -> Difference:
        actual = self._run(trial, optimize)
        arrays = () if isinstance(actual, str) else tuple(actual)
        reproducer = Reproducer(
            trial.function, tuple(trial.arguments), tuple(trial.expected), arrays
        )
        verdict, culprit, why = self._blame(trial, optimize)
        symptom = self._fault(trial, optimize)
        return Difference(self._device.name, verdict, why, node, culprit, symptom, reproducer)

    def _blame(self, trial: _Trial, optimize: bool) -> tuple[Verdict, str, str]:
        dumps: list[tuple[str, Function]] = []
        options = PassOptions(dump=lambda name, function: dumps.append((name, function)))
        stages = self._compile(trial.function, optimize, options).stages()
        lowered = _Trial(stages.lowered, trial.arguments)
        for name, function in dumps:
            if _changes_values(trial, function):
                return "bad pass", name, f"the graph itself means something else after {name!r}"
        if _has_meaning(stages.lowered) and (found := self._blame_backend(stages.plan, lowered)):
            return found
        for name in _LATE_PASSES:
            if not self._fault(trial, optimize, skip=[name]):
                why = f"it is right without {name!r}: that pass, or the code for what it makes"
                return "bad pass", name, why
        names = " + ".join(x.op.name for x in trial.function.nodes if x not in trial.cheap)
        return "bad kernel", names, "these ops are right alone, but wrong when compiled together"

    def _blame_backend(self, plan: Plan, lowered: _Trial) -> tuple[Verdict, str, str] | None:
        for step in plan.steps:
            if isinstance(step, LaunchStep):
                before = _Trial(step.partition.graph, [lowered.values[x] for x in step.inputs])
                try:
                    after = step.partition.function
                except BackendError:
                    return "bad pass", "run_passes", "the backend's own passes fail"
                if _changes_values(before, after):
                    return "bad pass", "run_passes", "the backend's own passes change the meaning"
        for node, alone in self._nodes_alone(lowered):
            if self._fault(alone, optimize=False):
                return "bad kernel", node.op.name, f"{node} is wrong alone, on exact inputs"
        return None


def _has_meaning(function: Function) -> bool:
    """A vendor's op need not have a reference meaning."""
    return all(hasattr(node.op, "evaluate") for node in function.walk())


def _changes_values(trial: _Trial, function: Function) -> bool:
    """Whether the reference gives other results for `function` than for the trial's own."""
    if not _has_meaning(function):
        return False
    return bool(trial.symptom(evaluate(function, trial.arguments)))
