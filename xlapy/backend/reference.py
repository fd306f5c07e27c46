"""The `reference` backend: each op's NumPy meaning, applied to the graph as it is."""

from __future__ import annotations

from collections.abc import Sequence

from attrs import frozen

from xlapy.backend import (
    Backend,
    Compiler,
    DeviceBuffer,
    Executable,
    Stream,
    as_host,
    hookimpl,
)
from xlapy.ir import Function, Node, evaluate, ops


@frozen
class ReferenceExecutable(Executable):
    function: Function

    def execute_async(self, stream: Stream, buffers: Sequence[DeviceBuffer]) -> None:
        stream.enqueue(lambda: self._evaluate(buffers))

    def _evaluate(self, buffers: Sequence[DeviceBuffer]) -> None:
        remaining = map(as_host, buffers)
        inputs = [next(remaining).view(each.type) for each in self.function.parameters]
        for result, array in zip(self.function.results, evaluate(self.function, inputs)):
            next(remaining).write(result.type, array)


@frozen
class ReferenceCompiler(Compiler):
    def supports(self, node: Node) -> bool:
        if isinstance(node.op, ops.Quantized):
            return False  # So a model's groups keep their own rounding.
        inside = (inner for region in node.op.regions for inner in region.walk())
        return not any(isinstance(each.op, ops.CustomCall) for each in (node, *inside))

    def compile(self, function: Function) -> Executable:
        return ReferenceExecutable(function)


@hookimpl
def xlapy_backend() -> Backend:
    return Backend(
        name="reference",
        api_version=1,
        make_compiler=ReferenceCompiler,
        summary="Every op's meaning in NumPy: slow, and the oracle for the others",
    )
