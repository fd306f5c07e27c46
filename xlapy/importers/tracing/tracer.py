"""The builder that formulas are traced into: it knows values, and makes closed regions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from xlapy.errors import LimitError, UnsupportedError
from xlapy.importers.size_record import Shaping, note_read
from xlapy.ir import I32, Array, Builder, Function, Node, Op, TensorType, Value, ops
from xlapy.passes import eliminate_dead_code
from xlapy.text.limits import check_size

#: The most elements of any tensor on the way to a shape.
MAX_KNOWN_SIZE = 1 << 24


class NotKnownError(UnsupportedError):
    """A value that decides a shape depends on `sources`, which have no value until run time."""

    def __init__(self, sources: Sequence[Value]) -> None:
        super().__init__("a shape depends on computed data, and xlapy compiles static shapes only")
        self.sources = sources


class Tracer(Builder):
    """Code inside a region may use outer values freely. They become captures when it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Value, Array] = {}

    def apply_all(self, op: Op, *operands: Value) -> tuple[Value, ...]:
        results = super().apply_all(op, *operands)
        for result in results:
            check_size(result.type)
        return results

    def known(self, value: Value, shaping: Shaping = False) -> Array:
        """Work out a value now. Only shape arithmetic is asked for, so only that is folded."""
        order, sources, seen = [], [], set()
        pending = [(value, False)]
        while pending:
            current, ready = pending.pop()
            if ready:
                order.append(current.node)
            elif current not in self._known and current.node not in seen:
                seen.add(current.node)
                if isinstance(current.op, ops.Placeholder | ops.FreshSeed):
                    sources.append(current)
                pending.append((current, True))
                pending.extend((operand, False) for operand in current.operands)
        if sources:
            raise NotKnownError(sources)
        for node in order:
            if not isinstance(node.op, ops.Constant) and node.type.size > MAX_KNOWN_SIZE:
                raise LimitError(f"a shape depends on over {MAX_KNOWN_SIZE} computed elements")
            with np.errstate(all="ignore"):
                results = node.op.compute([self._known[operand] for operand in node.operands])
            self._known.update(zip(node.results, map(np.asarray, results)))
        note_read(self, value, self._known[value], shaping)
        return self._known[value]

    def region(self, types: Sequence[TensorType], body: Callable[..., Sequence[Value]]) -> Function:
        """What `body(*parameters)` builds, as a function that may still read outer values."""
        outer, self.nodes = self.nodes, []
        try:
            parameters = tuple(Node(ops.Placeholder(type_)).result for type_ in types)
            results = tuple(body(*parameters))
            return Function("region", parameters, tuple(self.nodes), results)
        finally:
            self.nodes = outer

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
    copied = [
        value for value in outer if isinstance(value.op, ops.Constant) and value.type.size == 1
    ]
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
