"""Walks an ONNX graph and builds each node, by its own function or from a function body."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from xlapy.errors import LimitError, UnsupportedError, XlapyError
from xlapy.importers.onnx import schemas
from xlapy.importers.onnx.graph import Functions, Graph, Operation, Reference
from xlapy.importers.onnx.operators import OPERATORS, Context, Operator
from xlapy.importers.onnx.repeats import repeat_key
from xlapy.importers.onnx.support import MAX_DEPTH, is_supported
from xlapy.importers.tracing.tensor import Tensor, require
from xlapy.importers.tracing.tracer import Tracer
from xlapy.ir import Location

#: How many ONNX nodes may be built, once functions are expanded and loops unrolled.
MAX_OPERATIONS = 500_000

# What NumPy and Python raise when attribute values or input shapes do not fit one another.
_MISFITS = (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError)


@frozen
class _Scope:
    values: ChainMap[str, Any]
    #: The attributes of the function call that this scope lies in.
    arguments: Mapping[str, Any]
    depth: int = 0


class Translator:
    """A value is a `Tensor`, a list of them for a sequence, or None for one that is left out."""

    def __init__(self, build: Tracer, functions: Functions, filename: str) -> None:
        self.build = build
        self.functions = functions
        self.filename = filename
        self.built = 0
        self._results: dict[Hashable, Sequence[Any]] = {}

    def run(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        return self._graph(graph, inputs, _Scope(ChainMap(), {}))

    def _graph(self, graph: Graph, inputs: Sequence[Any], outer: _Scope) -> list[Any]:
        if outer.depth > MAX_DEPTH:
            raise LimitError(f"subgraphs and functions nest more than {MAX_DEPTH} deep")
        expected = len(graph.inputs)
        require(len(inputs) == expected, f"the graph takes {expected} inputs, not {len(inputs)}")
        values = outer.values.new_child(dict(zip(graph.inputs, inputs)))
        scope = evolve(outer, values=values, depth=outer.depth + 1)
        for name, array in graph.constants.items():
            values[name] = Tensor(self.build, self.build.constant(array))
        place = self.build.location
        for operation in graph.operations:
            # The nodes of a function's body take the place of their caller.
            own = Location(self.filename, name=operation.name or operation.kind)
            self.build.location = own if operation.name or place is None else place
            self.build.frame.trace.symbols.move_to(self.build.location)
            try:
                results = self._once(operation, scope)
                for name, result in zip(operation.outputs, results):
                    values[name] = result
                require(not any(operation.outputs[len(results) :]), "it has too many outputs")
            except XlapyError as error:
                error.add_note(_describe(operation))
                raise
            except _MISFITS as error:
                misfit = XlapyError(f"the inputs and attributes do not fit together: {error}")
                misfit.add_note(_describe(operation))
                raise misfit from error
            finally:
                self.build.location = place
        self.build.frame.trace.symbols.move_to(place)
        return [_look_up(name, scope) for name in graph.outputs]

    def _once(self, operation: Operation, scope: _Scope) -> Sequence[Any]:
        """Most nodes of an exported model work out shapes, and each layer repeats the first's."""
        # What a subgraph builds is out of reach after it.
        is_eligible = scope.depth == 1 and operation.function_key not in self.functions
        key = is_eligible and repeat_key(operation, scope.values)
        if not key:
            return self._operation(operation, scope)
        if key not in self._results:
            self._results[key] = self._operation(operation, scope)
        return self._results[key]

    def _operation(self, operation: Operation, scope: _Scope) -> Sequence[Any]:
        self.built += 1
        if self.built > MAX_OPERATIONS:
            raise LimitError(f"the model expands to more than {MAX_OPERATIONS} nodes")
        inputs = [_look_up(name, scope) for name in operation.inputs]
        attributes = {
            name: scope.arguments[value.name] if isinstance(value, Reference) else value
            for name, value in operation.attributes.items()
            if not isinstance(value, Reference) or value.name in scope.arguments
        }
        if function := self.functions.get(operation.function_key):
            return self._call(operation, function, inputs, attributes, scope)
        if not is_supported(operation.domain, operation.kind, operation.opset):
            raise UnsupportedError(f"the ONNX operator {operation.full_kind} is not supported")
        schema = schemas.find_schema(operation.domain, operation.kind, operation.opset)
        if schema is None:
            own = OPERATORS[operation.full_kind]
            own.check_signature(inputs, attributes)
            return self._apply(own, operation, inputs, attributes, {}, scope)
        schemas.check_signature(operation, schema, attributes)
        defaults = schemas.default_attributes(schema)
        attributes = {**defaults, **attributes}
        if operator := OPERATORS.get(operation.full_kind):
            return self._apply(operator, operation, inputs, attributes, defaults, scope)
        widens = schemas.rounds_once(schema)
        given = [x.widened() if widens and isinstance(x, Tensor) else x for x in inputs]
        body = schemas.body_of(operation, schema, attributes, given)
        results = self._call(operation, body, given, attributes, scope)
        return [y.to(inputs[0].element) if widens and y is not None else y for y in results]

    def _call(
        self,
        caller: Operation,
        body: Graph,
        inputs: Sequence[Any],
        attributes: Mapping[str, Any],
        scope: _Scope,
    ) -> list[Any]:
        padded = [*inputs, *[None] * (len(body.inputs) - len(inputs))]
        # A body need not define the optional outputs that its caller leaves out.
        outputs = tuple(
            formal if name else "" for formal, name in zip(body.outputs, caller.outputs)
        )
        inner = _Scope(ChainMap(), {**body.defaults, **attributes}, scope.depth)
        return self._graph(evolve(body, outputs=outputs), padded, inner)

    def _apply(
        self,
        operator: Operator,
        operation: Operation,
        inputs: Sequence[Any],
        attributes: Mapping[str, Any],
        defaults: Mapping[str, Any],
        scope: _Scope,
    ) -> Sequence[Any]:
        keywords = {}
        for name, value in attributes.items():
            if operator.takes(name):
                keywords[name] = value
            elif name not in operator.ignored and (name not in defaults or value != defaults[name]):
                # Passing over an attribute could give a wrong value.
                raise UnsupportedError(f"the attribute {name} = {value!r} is not supported")
        if "node" in operator.parameters:
            keywords["node"] = Context(
                self.build,
                operation.opset,
                tuple(map(bool, operation.outputs)),
                lambda graph, values: self._graph(graph, values, scope),
                operation.label,
            )
        results = operator.function(*inputs, **keywords)
        return results if isinstance(results, tuple) else (results,)


def _look_up(name: str, scope: _Scope) -> Any:
    require(not name or name in scope.values, f"nothing defines the value {name!r}")
    return scope.values[name] if name else None


def _describe(operation: Operation) -> str:
    return f"in {operation.full_kind} (opset {operation.opset}), {operation.label}"
