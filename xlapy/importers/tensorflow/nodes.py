"""Translates a replayed graph node by node, so that its sizes may be open or come from data."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import tensorflow as tf
from attrs import define, field

from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.tensorflow.graphs import Body, Library, Step
from xlapy.importers.tensorflow.markers import Markers
from xlapy.importers.tensorflow.rules import RULES
from xlapy.importers.tensorflow.rules.lists import Unfilled
from xlapy.importers.tensorflow.single_ops import at_fixed_shapes, elementwise
from xlapy.importers.tensorflow.variables import is_write
from xlapy.importers.trace import NeedsValueError
from xlapy.importers.tracing.tensor import Tensor, integer
from xlapy.importers.tracing.tracer import Tracer
from xlapy.ir import I32, Function, Location, Value
from xlapy.ir.sizes import are_same
from xlapy.text.syntax import located

#: A variable is the tensor of its value.
Item: TypeAlias = Tensor | Unfilled


@define
class NodeTranslator:
    origin: str
    library: Library
    markers: Markers
    build: Tracer
    #: The values of the variables that are assigned to.
    assigned: set[Value] = field(factory=set)

    def call(self, body: Body, *arguments: Item) -> list[Item]:
        values = dict(zip(body.parameters, arguments, strict=True))
        needed, used, outer = set(body.needed()), body.used(), self.build.location
        # A traced function lists its nodes in the order in which they were made.
        for step in filter(needed.__contains__, body.steps.values()):
            self._move_to(place := Location(self.origin, name=step.name))
            wanted = [
                at for at in range(self.library.result_count(step)) if (step.name, at) in used
            ]
            try:
                results = self._apply(step, [values[port] for port in step.inputs], wanted)
            except NeedsValueError:
                raise
            except XlapyError as error:
                raise located(error, place) from error.__cause__
            values.update(((step.name, at), each) for at, each in enumerate(results))
        self._move_to(outer)
        return [values[port] for port in body.results]

    def _move_to(self, place: Location | None) -> None:
        self.build.location = place
        self.build.frame.trace.symbols.move_to(place)

    def _apply(self, step: Step, inputs: list[Any], wanted: Sequence[int]) -> Sequence[Item]:
        build, functions = self.build, [self.library[name] for name in step.functions()]
        if step.op in ("Assert", "NoOp"):  # A marker does the work of an assertion.
            return []
        if step.op == "Const" and step.attributes["dtype"].type != tf.variant:
            return [Tensor(build, build.constant(tf.make_ndarray(step["value"])))]
        if step.op in ("While", "StatelessWhile"):
            return self._loop(
                self.library[step["cond"].name], self.library[step["body"].name], inputs
            )
        if step.op in ("If", "StatelessIf"):
            cases = [self.library[step[f"{side}_branch"].name] for side in ("else", "then")]
            return self._branch(inputs[0].reshape(()), cases, inputs[1:])
        if step.op in ("Case", "StatelessCase"):
            return self._branch(inputs[0], functions, inputs[1:])
        if step.definition is None or step.op.endswith("PartitionedCall"):
            return self.call(functions[0], *inputs)
        if step.op == "XlaCustomCallV2" and self.markers.has(step["call_target_name"]):
            marker, operands = (step["call_target_name"], step["backend_config"]), _values(inputs)
            return [Tensor(build, self.markers.build(build, *marker, operands))]
        if is_write(step.op) and not wanted:
            self.assigned.add(inputs[0].value)
            return []
        if step.op in RULES and (given := RULES[step.op](step, *inputs)) is not None:
            results = [given] if isinstance(given, Tensor) else given
            if max(wanted, default=0) < len(results):
                return results
        if functions or not inputs or step.definition.is_stateful or _takes_handles(step):
            raise UnsupportedError(f"{step.op} needs every size of the graph to be fixed")
        _values(inputs)
        return elementwise(step, *inputs) or at_fixed_shapes(step, *inputs)

    def _branch(self, index: Tensor, cases: Sequence[Body], inputs: list[Item]) -> Sequence[Item]:
        build, folded = self.build, self.build.frame.folded(index.value)
        if (folded is None or folded.dtype == object) and (regions := self._alike(cases, inputs)):
            return list(map(index.wrap, build.branch(index.value, regions)))
        chosen = integer(index.to(I32))
        return self.call(cases[chosen if 0 <= chosen < len(cases) else -1], *inputs)

    def _alike(self, cases: Sequence[Body], inputs: list[Item]) -> list[Function] | None:
        """The cases as regions, if all fit the inputs and give the same shapes."""

        def run(case: Body) -> list[Value]:
            return _values(self.call(case, *inputs))

        try:
            regions = [self.build.region((), partial(run, each)) for each in cases]
        except NeedsValueError:
            raise
        except XlapyError:
            return None
        pairs = (pair for each in regions for pair in zip(each.results, regions[0].results))
        return regions if all(are_same(a.shape, b.shape) for a, b in pairs) else None

    def _loop(self, test: Body, body: Body, start: list[Item]) -> list[Item]:
        """What the body only passes on is read from outside, where more is known of it."""
        build = self.build
        carried = [at for at in range(len(start)) if not body.passes_on(at)]
        if unfilled := [at for at in carried if isinstance(start[at], Unfilled)]:
            carried = [at for at in carried if at not in unfilled]

        def whole(state: Sequence[Value]) -> list[Item]:
            changed = {at: Tensor(build, each) for at, each in zip(carried, state)}
            return [changed.get(at, each) for at, each in enumerate(start)]

        def region(function: Body, places: Sequence[int]) -> Function:
            def run(*state: Value) -> list[Value]:
                return _values(self.call(function.giving(places), *whole(state)))

            return build.region([x.type for x in _values([start[at] for at in carried])], run)

        if unfilled:
            # A trial of one step shows the shape of each list's items.
            start = list(start)
            for at, table in zip(unfilled, region(body, unfilled).results):
                start[at] = start[at].filled(table.shape[1:])  # type: ignore[union-attr]
            carried += unfilled
        state = _values([start[at] for at in carried])
        return whole(build.loop(region(test, [0]), region(body, carried), state))


def _values(items: Sequence[Item]) -> list[Value]:
    if not all(isinstance(each, Tensor) for each in items):
        raise UnsupportedError("it needs the shape of the items of a list that has none yet")
    return [each.value for each in items if isinstance(each, Tensor)]


def _takes_handles(step: Step) -> bool:
    arguments = (*step.definition.input_arg, *step.definition.output_arg)
    types = [step.attributes[x.type_attr].type if x.type_attr else x.type for x in arguments]
    return any(each.as_datatype_enum in types for each in (tf.resource, tf.variant))
