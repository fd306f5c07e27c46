"""Which values share memory, and which results may overwrite which operands."""

from __future__ import annotations

from functools import lru_cache

from xlapy.ir import Function, Node, Op, Value, ops


def is_view(op: Op) -> bool:
    """Whether each result is the matching operand's bytes under another type."""
    return isinstance(op, ops.Reshape | ops.Reinterpret | ops.OptimizationBarrier | ops.Live)


def overwritable_operands(op: Op, operand_count: int) -> frozenset[int]:
    """The operands read only at the position being written, so that the result may replace them."""
    if isinstance(op, ops.Elementwise):
        return frozenset(range(operand_count))
    return _read_in_step(op.body) if isinstance(op, ops.Fusion) else frozenset()


@lru_cache(maxsize=256)
def _read_in_step(body: Function) -> frozenset[int]:
    # A tiled product keeps partial sums in its output long before the last elementwise op runs.
    accumulates = any(isinstance(node.op, ops.DotGeneral | ops.Convolution) for node in body.nodes)
    if accumulates or len(body.results) != 1:
        return frozenset()
    out_of_step: set[Value] = set()
    for node in reversed(body.nodes):
        if not isinstance(node.op, ops.Elementwise | ops.Live) or node.result in out_of_step:
            out_of_step.update(node.operands)
    shape = body.results[0].shape
    in_step = (each not in out_of_step and each.shape == shape for each in body.parameters)
    return frozenset(position for position, holds in enumerate(in_step) if holds)


class Aliases:
    """Maps each value to its owner: the value, perhaps itself, whose memory it lives in."""

    def __init__(self) -> None:
        # Holding the function keeps its id from being reused.
        self._found: dict[int, tuple[Function, dict[Value, Value]]] = {}

    def owners(self, function: Function) -> dict[Value, Value]:
        if id(function) not in self._found:
            owners = {parameter: parameter for parameter in function.parameters}
            for node in function.nodes:
                unchanged = self.passed_through(node)
                for result in node.results:
                    source = unchanged.get(result.index)
                    owners[result] = result if source is None else owners[node.operands[source]]
            self._found[id(function)] = (function, owners)
        return self._found[id(function)][1]

    def passed_through(self, node: Node) -> dict[int, int]:
        """For each result that is an operand left as it was, that operand's position."""
        op = node.op
        if is_view(op):
            return {position: position for position in range(len(node.results))}
        if isinstance(op, ops.While):
            return {to: source for to, source in self._returned(op.body).items() if to == source}
        if isinstance(op, ops.Case):
            first, *rest = map(self._returned, op.branches)
            shared = set(first.items()).intersection(*(other.items() for other in rest))
            return {to: source + 1 for to, source in shared}
        return {}

    def continued(self, node: Node) -> dict[int, int]:
        """For each result that starts as an operand and then changes, that operand's position."""
        op = node.op
        if not isinstance(op, ops.While | ops.Case):
            return dict(enumerate(op.updated_operands(len(node.operands))))
        unchanged = self.passed_through(node)
        if isinstance(op, ops.While):
            return {at: at for at in range(len(node.results)) if at not in unchanged}
        result_of = {
            source + 1: to
            for branch in op.branches
            for to, source in self._returned(branch, after_updates=True).items()
            if to not in unchanged
        }
        return {to: source for source, to in result_of.items()}

    def _returned(self, function: Function, after_updates: bool = False) -> dict[int, int]:
        """For each result that is a parameter, that parameter's position."""
        owners = self.owners(function)
        positions = {parameter: position for position, parameter in enumerate(function.parameters)}
        for node in function.nodes if after_updates else ():
            for to, source in self.continued(node).items():
                if (owner := owners[node.operands[source]]) in positions:
                    positions[node.results[to]] = positions[owner]
        results = enumerate(owners[result] for result in function.results)
        return {to: positions[owner] for to, owner in results if owner in positions}
