"""Builds a graph again, node by node, in the form that the bridge translates faithfully.

The bridge gives each op XLA's meaning. So on the way, ops gain their checks, noise becomes
TensorFlow's, strings become codes, and calls are inlined. The shapes at export are forgotten.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from attrs import define, evolve, field, frozen

from xlapy.errors import UnsupportedError
from xlapy.importers.tensorflow import noise
from xlapy.importers.tensorflow.checks import CHECKS
from xlapy.importers.tensorflow.control_flow import (
    DEAD,
    Frame,
    Guard,
    Unusable,
    branch,
    frames_of,
    is_active,
    loop,
    merge,
    switch,
    usable,
)
from xlapy.importers.tensorflow.corrections import CORRECTIONS
from xlapy.importers.tensorflow.graphs import Body, Library, Port, Step
from xlapy.importers.tensorflow.markers import Markers
from xlapy.importers.tensorflow.parsers import PARSERS, Examples
from xlapy.importers.tensorflow.strings import MOVES, Labels, Strings, Table
from xlapy.importers.tensorflow.variables import is_write
from xlapy.importers.tensorflow.weights import Weights

_IDENTITIES = (
    *("Identity", "IdentityN", "RefIdentity", "PlaceholderWithDefault", "StopGradient"),
    *("Enter", "RefEnter", "Exit", "LoopCond", "NextIteration", "CheckNumerics", "CheckNumericsV2"),
)
_CALLS = ("PartitionedCall", "StatefulPartitionedCall", "BatchFunction")
_UNUSED = Unusable(("XLA cannot compile a result that is taken to be unused",))


@frozen(eq=False)
class Graph:
    """What the signatures of a model, and all their translations, share."""

    library: Library
    weights: Weights = field(factory=Weights)
    labels: Labels = field(factory=Labels)
    #: By node, each variable, table and captured tensor: an eager tensor, an array or a `Table`.
    state: dict[Step, Any] = field(factory=dict)


@define
class _Scope:
    """What one run of a body has computed."""

    body: Body
    frames: Mapping[str, Frame]
    values: MutableMapping[Port, Any]
    #: The nodes that have run or are fed, each with the guard of its first result.
    ran: MutableMapping[str, Guard | None]
    guards: MutableMapping[Port, Guard] = field(factory=dict)

    def inside(self, given: Mapping[Port, Any]) -> _Scope:
        values = ChainMap(dict(given), self.values)
        ran = ChainMap[str, Guard | None]({name: Guard() for name, _ in given}, self.ran)
        return _Scope(self.body, self.frames, values, ran)


@frozen
class Replay:
    graph: Graph
    markers: Markers
    #: Within `jit_compile=True`, XLA's meaning is TensorFlow's own.
    is_compiled: bool = False
    #: The sides of TensorFlow 1's branches that this lies in.
    guard: Guard = field(factory=frozenset)
    #: What the body at hand reads. TensorFlow does not run the rest, so its checks cannot fail.
    _used: set[Port] = field(factory=set)
    #: The node that made each TensorArray of size 0, by the tensors that hold it.
    _empty_arrays: dict[Any, str] = field(factory=dict)

    def call(self, body: Body, *arguments: Any) -> list[Any]:
        values = dict(zip(body.parameters, arguments, strict=True))
        scope = _Scope(body, frames_of(body), values, {name: Guard() for name, _ in values})
        inner = evolve(self, is_compiled=self.is_compiled or body.is_compiled, used=body.used())
        return inner._evaluate(scope, body.results, body.effects)

    def _call_for(self, places: Sequence[int], body: Body, *arguments: Any) -> list[Any]:
        """Computes only these of the results."""
        computed = dict(zip(places, self.call(body.giving(places), *arguments)))
        return [computed.get(at, _UNUSED) for at in range(len(body.results))]

    def _used_results(self, step: Step) -> list[int]:
        return [
            at
            for at in range(self.graph.library.result_count(step))
            if (step.name, at) in self._used
        ]

    def _evaluate(
        self, scope: _Scope, results: Sequence[Port], effects: Sequence[str] = ()
    ) -> list[Any]:
        def missing(ports: Sequence[Port], names: Sequence[str]) -> Iterator[str]:
            yield from (port[0] for port in ports if port not in scope.values)
            yield from (name for name in names if name not in scope.ran)

        # A graph is too deep for recursion. Each entry is a node, and what it still waits for.
        pending, open_names = [("", missing(results, effects))], set[str]()
        while pending:
            name, waiting = pending[-1]
            if (source := next(waiting, None)) is None:
                if pending.pop()[0]:
                    self._run(scope, scope.body.steps[name])
                    open_names.remove(name)
            elif source in open_names:
                raise UnsupportedError(f"the node {source!r} depends on itself")
            else:
                step, frame = scope.body.steps[source], scope.frames.get(source)
                inputs, after = (frame.entries, ()) if frame else (step.inputs, step.after)
                pending.append((source, missing(inputs, after)))
                open_names.add(source)
        return [scope.values[port] for port in results]

    def _run(self, scope: _Scope, step: Step) -> None:
        frame = scope.frames.get(step.name)
        ports, after = (frame.entries, ()) if frame else (step.inputs, step.after)
        inputs = [scope.values[port] for port in ports]
        guards = [scope.guards.get(port, Guard()) for port in ports]
        awaited = [scope.ran[name] for name in after]
        guard: Guard | None = Guard().union(*guards, *filter(None, awaited))
        sides: Sequence[Guard] = ()
        if step.op in ("Merge", "RefMerge") and any(each is not DEAD for each in inputs):
            results, guard = merge(inputs, guards)
        elif None in awaited or any(each is DEAD for each in inputs):
            results, guard = [DEAD] * self.graph.library.result_count(step), None
        elif step.op in ("Switch", "RefSwitch") and not frame:
            results, sides = switch(*inputs)
        else:
            inner = evolve(self, guard=self.guard | guard) if guard else self
            results = inner._frame(scope, frame) if frame else inner._apply(step, inputs)
        scope.ran[step.name] = guard
        if frame and guard is not None:
            made = [(name, 0) for name in frame.switches]
        else:
            made = [(step.name, index) for index in range(len(results))]
        for index, (port, value) in enumerate(zip(made, results)):
            # A signature may feed one result of a node that runs for another.
            scope.values.setdefault(port, value)
            if guard is not None and (guard or sides):
                scope.guards[port] = guard | sides[index] if sides else guard

    def _function(self, step: Step, attribute: str) -> Body:
        return self.graph.library[step.attributes[attribute].func.name]

    def _apply(self, step: Step, inputs: list[Any]) -> list[Any]:
        if step in self.graph.state or step.op == "Const":
            return [self._constant(step)]
        call = partial(self._call_for, self._used_results(step))
        if step.definition is None:
            return call(self.graph.library[step.op], *inputs)
        if step.op in _CALLS:
            return call(self._function(step, "f"), *inputs)
        if step.op in ("While", "StatelessWhile"):
            test, body = self._function(step, "cond"), self._function(step, "body")
            live = _live_state(test, body, self._used_results(step))
            fixed = [at not in live or body.passes_on(at) for at in range(len(inputs))]
            advance = partial(self._call_for, live, body)
            return self._loop(partial(self.call, test), advance, inputs, fixed)
        if step.op in ("If", "StatelessIf"):
            otherwise, then = (self._function(step, f"{x}_branch") for x in ("else", "then"))
            # `tf.Assert` puts itself in a branch that runs only if it is going to fail.
            if step.name.endswith("AssertGuard"):
                return self.call(otherwise, *inputs[1:])
            return branch(inputs[0], [partial(call, x, *inputs[1:]) for x in (otherwise, then)])
        if step.op in ("Case", "StatelessCase"):
            cases = [self.graph.library[name] for name in step.functions()]
            calls = [partial(call, each, *inputs[1:]) for each in cases]
            return branch(inputs[0], calls, is_index=True)
        if step.op in PARSERS and isinstance(inputs[0], Examples):
            return inputs[0].parse(step, inputs, self.graph.library.result_count(step))
        if step.op == "Assert":
            self._check(step, [usable(inputs[0]), *inputs[1:]])
            return []
        if step.op in _IDENTITIES:
            self._check(step, inputs)
            return inputs
        if step.op == "NoOp":
            return []
        if all(map(tf.is_tensor, inputs)) and not _gives_strings(step):
            return self._on_tensors(step, inputs)
        return self._on_strings(step, inputs)

    def _constant(self, step: Step) -> Any:
        value = self.graph.state.get(step)
        if value is None:
            proto = step.attributes["value"].tensor
            if proto.dtype == tf.variant or tf.as_dtype(proto.dtype).is_quantized:
                return self._create(step, [])[0]
            value = self.graph.weights.constant(step, partial(tf.make_ndarray, proto))
        elif isinstance(value, np.ndarray):
            value = self.graph.weights.constant(step, partial(np.asarray, value))
        if not isinstance(value, np.ndarray):
            return value
        if value.dtype == object:
            return self.graph.labels.encode(value)
        return tf.constant(value, name=step.name)

    def _on_tensors(self, step: Step, inputs: list[Any]) -> list[Any]:
        if step.op == "Placeholder":
            raise UnsupportedError(f"it needs the placeholder {step.name!r}, which is no input")
        if any(each.is_ref for each in step.definition.input_arg):
            raise UnsupportedError(f"{step} assigns to a variable, and variables become constants")
        if self.guard and is_write(step.op):
            raise UnsupportedError(f"{step} assigns to a variable in a branch of TensorFlow 1")
        self._check(step, inputs)
        if step.op in noise.STATEFUL:
            return [noise.STATEFUL[step.op](step, self.markers.seed(step.name), *inputs)]
        if not self.is_compiled and (results := noise.stateless(step, inputs)):
            return results
        if not self.is_compiled and step.op in CORRECTIONS:
            return CORRECTIONS[step.op](step, partial(self._create, step), *inputs)
        results = self._create(step, inputs)
        self._refuse_growth(step, inputs, results)
        return results

    def _on_strings(self, step: Step, inputs: list[Any]) -> list[Any]:
        first: Any = inputs[0] if inputs else None
        attributes = step.attributes
        problems = [x for each in inputs if isinstance(each, Unusable) for x in each.problems]
        if isinstance(first, Strings) and step.op == "ReadVariableOp":
            return [first]
        if isinstance(first, Table) and step.op == "LookupTableFindV2" and not problems:
            return [first.find(self.graph.labels, *inputs[1:])]
        is_plain = step.op == "AsString" and tf.is_tensor(first) and attributes["width"].i < 0
        if is_plain and first.dtype.is_integer and first.dtype != tf.uint64:
            return [Strings(tf.cast(first, tf.int64))]
        if all(isinstance(each, Strings) or tf.is_tensor(each) for each in inputs):
            codes = [each.codes if isinstance(each, Strings) else each for each in inputs]
            if step.op == "ResourceGather" and not attributes["batch_dims"].i:
                self._check(evolve(step, op="Gather"), codes)
                return [Strings(tf.gather(*codes))]
            if step.op in MOVES:
                wide = tf.compat.v1.AttrValue(type=tf.int64.as_datatype_enum)
                types = {k: wide if v.type == tf.string else v for k, v in attributes.items()}
                results = self._apply(evolve(step, attributes=types), codes)
                return list(map(Strings, results)) if _gives_strings(step) else results
        if not (problems and step.op in MOVES):
            problems.append(f"XLA cannot compile {step}")
        unusable = Unusable(tuple(dict.fromkeys(problems)))
        # An op with no results runs for its effect, which must not be lost.
        return [unusable] * self.graph.library.result_count(step) or usable(unusable)

    def _create(self, step: Step, inputs: list[Any]) -> list[Any]:
        graph = tf.compat.v1.get_default_graph()
        if step.functions():
            library = tf.compat.v1.GraphDef(library=self.graph.library.definition)
            tf.graph_util.import_graph_def(library)
        made = graph.create_op(step.op, inputs, name=step.name, attrs=dict(step.attributes))
        return list(made.outputs)

    def _check(self, step: Step, inputs: list[Any]) -> None:
        if step.op in CHECKS and not self.is_compiled:
            for message, holds, value in CHECKS[step.op](step, usable(inputs[0]), *inputs[1:]):
                holds = holds | ~is_active(self.guard) if self.guard else holds
                self.markers.check(step.name, message, holds, value)

    def _refuse_growth(self, step: Step, inputs: list[Any], results: list[Any]) -> None:
        """Any write makes an empty array grow. For other arrays, a check finds out."""
        if step.op == "TensorListReserve" and tf.get_static_value(inputs[1]) == 0:
            self._empty_arrays[results[0].ref()] = step.name
        grows = step.attributes.get("resize_if_index_out_of_bounds")
        if grows and grows.b and (name := self._empty_arrays.get(inputs[0].ref())):
            problem = f"the TensorArray {name!r} grows, and xlapy needs its size ahead"
            raise UnsupportedError(f"{problem}: give it a size that holds every element")

    def _loop(
        self,
        test: Callable[..., list[Any]],
        body: Callable[..., list[Any]],
        start: list[Any],
        is_fixed: Sequence[bool],
    ) -> list[Any]:
        def step(*state: Any) -> list[Any]:
            for outer, inner in zip(start, state):
                if tf.is_tensor(outer) and outer.ref() in self._empty_arrays:
                    self._empty_arrays[inner.ref()] = self._empty_arrays[outer.ref()]
            return body(*state)

        return loop(test, step, start, is_fixed, self.guard)

    def _frame(self, scope: _Scope, frame: Frame) -> list[Any]:
        def run(results: Sequence[Port], *state: Any) -> list[Any]:
            given = {(name, 0): value for name, value in zip(frame.merges, state)}
            given |= {(name, 1): value for name, value in zip(frame.switches, state)}
            return self._evaluate(scope.inside(given), results)

        start = [scope.values[port] for port in frame.starts]
        is_fixed = [False] * len(start)
        return self._loop(partial(run, [frame.test]), partial(run, frame.ends), start, is_fixed)


def _live_state(test: Body, body: Body, used_results: Sequence[int]) -> list[int]:
    """The places in a loop's state on which its test, its effects or these results depend."""

    def read_by(function: Body) -> set[int]:
        used = function.used()
        return {at for at, port in enumerate(function.parameters) if port in used}

    live = {*used_results, *read_by(test)}
    while more := read_by(body.giving(sorted(live))) - live:
        live |= more
    return sorted(live)


def _gives_strings(step: Step) -> bool:
    outputs = step.definition.output_arg
    types = [step.attributes[x.type_attr].type if x.type_attr else x.type for x in outputs]
    return tf.string.as_datatype_enum in types
