"""The builder that formulas are traced into: it knows values, and makes closed regions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xlapy.importers.tracing.frame import Frame
from xlapy.ir import I32, Builder, Function, Node, Op, TensorType, Value, ops
from xlapy.ir.ops.sizes import SizeValue
from xlapy.ir.sizes import is_same
from xlapy.passes import eliminate_dead_code
from xlapy.text.limits import check_size


class Tracer(Builder):
    """Code inside a region may use outer values freely. They become captures when it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self.frame = Frame(self)

    def apply_all(self, op: Op, *operands: Value) -> tuple[Value, ...]:
        results = super().apply_all(op, *operands)
        for result in results:
            check_size(result.type)
        return results

    def region(self, types: Sequence[TensorType], body: Callable[..., Sequence[Value]]) -> Function:
        """What `body(*parameters)` builds, as a function that may still read outer values."""
        outer, self.nodes = self.nodes, []
        try:
            parameters = tuple(Node(ops.Placeholder(type_)).result for type_ in types)
            with self.frame.region():
                results = tuple(body(*parameters))
            return Function("region", parameters, tuple(self.nodes), results)
        finally:
            self.nodes = outer

    def extend(
        self,
        region: Function,
        types: Sequence[TensorType],
        tail: Callable[..., Sequence[Value]],
    ) -> Function:
        """`region` with further parameters, and with the results that `tail` makes after it."""
        more = self.region(types, tail)
        parameters, nodes = region.parameters + more.parameters, region.nodes + more.nodes
        return Function("region", parameters, nodes, more.results)

    def branch(self, index: Value, branches: Sequence[Function]) -> tuple[Value, ...]:
        captures, closed = _close(branches, pass_on=None)
        return self.apply_all(ops.Case(closed), self.convert(index, I32), *captures)

    def loop(self, condition: Function, body: Function, state: Sequence[Value]) -> Sequence[Value]:
        captures, closed = _close((condition, body), pass_on=body)
        return self.apply_all(ops.While(*closed), *state, *captures)[: len(state)]


def _close(
    regions: Sequence[Function], pass_on: Function | None
) -> tuple[list[Value], list[Function]]:
    """Append the outer values that any region reads to the parameters of them all."""
    live = [eliminate_dead_code(region) for region in regions]
    outer: dict[Value, None] = {}
    for region in live:
        inner = {*region.parameters, *(result for node in region.nodes for result in node.results)}
        read = [*(operand for node in region.nodes for operand in node.operands), *region.results]
        outer.update((value, None) for value in read if value not in inner)
    # Scalars are copied in, so that rewrites inside the region can see them.
    known = (value for value in outer if isinstance(value.op, ops.Constant | SizeValue))
    copied = [value for value in known if is_same(value.type.size, 1)]
    captures = [value for value in outer if value not in set(copied)]
    closed = []
    for original, region in zip(regions, live):
        build, free = Builder("region"), (*region.parameters, *captures)
        parameters = [build.parameter(value.type) for value in free]
        whole = Function(region.name, (*free, *copied), region.nodes, region.results)
        results = build.inline(whole, *parameters, *[build.apply(value.op) for value in copied])
        kept = parameters[len(region.parameters) :] if original is pass_on else ()
        closed.append(build.finish(*results, *kept))
    return captures, closed
