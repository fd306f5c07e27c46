"""Runs ops on element types that a backend lacks, by carrying each value in types that it has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice

from attrs import frozen

from xlapy.ir import Builder, ElementType, Function, Node, Op, Value, ops
from xlapy.ir.ops.reduction import combiner_of

_MOVES = (
    ops.BroadcastInDim,
    ops.Concatenate,
    ops.Pad,
    ops.Reshape,
    ops.Reverse,
    ops.Slice,
    ops.Transpose,
)
_FOLDS = (ops.Reduce, ops.ReduceWindow, ops.Scatter)


@frozen
class Carrier:
    """A way to stand in for some element types by one or more tensors of the same shape."""

    covers: Callable[[ElementType], bool]
    #: `split(build, value)` gives the parts, and `join(build, parts, element)` undoes that.
    split: Callable[[Builder, Value], Sequence[Value]]
    join: Callable[[Builder, Sequence[Value], ElementType], Value]
    #: The binary ops that may be applied to each part alone, all through a fold.
    partwise: tuple[type[Op], ...] = ()

    def parts(self, build: Builder, value: Value) -> Sequence[Value]:
        return self.split(build, value) if self.covers(value.element) else (value,)

    def spread(self, build: Builder, values: Sequence[Value]) -> list[Value]:
        return [part for value in values for part in self.parts(build, value)]

    def gather(
        self, build: Builder, parts: Sequence[Value], models: Sequence[Value]
    ) -> list[Value]:
        """The inverse of `spread`, for values with the element types of `models`."""
        rest, wholes = iter(parts), []
        for model in models:
            if self.covers(model.element):
                taken = list(islice(rest, len(self.split(Builder(), model))))
                wholes.append(self.join(build, taken, model.element))
            else:
                wholes.append(next(rest))
        return wholes


def data_operands(node: Node) -> range:
    """The operands whose elements `node` only moves to its result. Empty if it computes."""
    op = node.op
    if isinstance(op, _MOVES):
        return range(len(node.operands))
    if isinstance(op, ops.DynamicSlice | ops.Gather | ops.Take):
        return range(1)
    if isinstance(op, ops.DynamicUpdateSlice):
        return range(2)
    if isinstance(op, ops.Select):
        return range(1, 3)
    if isinstance(op, ops.Put) and op.combine == "replace":
        return range(0, 3, 2)
    return range(0)


def move_parts(node: Node, build: Builder, carrier: Carrier) -> Value | None:
    """An op that only moves elements, applied to each part. None for any other op."""
    positions = data_operands(node)
    if not positions or not carrier.covers(node.type.element):
        return None
    return apply_to_each_part(node, build, carrier, positions, lambda part: node.op)


def apply_to_each_part(
    node: Node,
    build: Builder,
    carrier: Carrier,
    positions: Sequence[int],
    op_for: Callable[[Value], Op],
) -> Value:
    """Run `op_for(part)` once per part of the operands at `positions`, and join the results."""
    results = []
    for parts in zip(*[carrier.split(build, node.operands[at]) for at in positions]):
        replaced = dict(zip(positions, parts))
        operands = [replaced.get(at, operand) for at, operand in enumerate(node.operands)]
        results.append(build.apply(op_for(parts[0]), *operands))
    return carrier.join(build, results, node.type.element)


def carry_through_regions(node: Node, build: Builder, carrier: Carrier) -> list[Value] | None:
    """An op with scalar regions, on parts: each region joins them, runs, and splits its results.

    None for any other op, or if no operand is covered. A scatter's indices are left as they are.
    """
    op, operands = node.op, node.operands
    indices_at = len(operands) // 2 if isinstance(op, ops.Scatter) else None
    positions = [at for at in range(len(operands)) if at != indices_at]
    touched = (*[operands[at] for at in positions], *node.results)
    if not op.regions or op.takes_any_type or not any(carrier.covers(x.element) for x in touched):
        return None
    if isinstance(op, _FOLDS) and len(node.results) == 1 and _acts_partwise(op.body, carrier):
        return [apply_to_each_part(node, build, carrier, positions, lambda x: _retyped(op, x))]
    parts = [
        part
        for at, operand in enumerate(operands)
        for part in ((operand,) if at == indices_at else carrier.parts(build, operand))
    ]
    results: Sequence[Value]
    if isinstance(op, ops.Map):
        body = _on_parts(op.body, carrier)
        bodies = [Function(body.name, body.parameters, body.nodes, (x,)) for x in body.results]
        results = [build.apply(ops.Map(each), *parts) for each in bodies]
    elif isinstance(op, ops.Sort):
        results = build.apply_all(ops.Sort(op.axis, _paired(op.comparator, carrier)), *parts)
    elif isinstance(op, _FOLDS) or (isinstance(op, ops.SelectAndScatter) and len(parts) == 3):
        regions = [_on_parts(region, carrier) for region in op.regions]
        results = build.apply_all(op.with_regions(regions), *parts)
    else:
        return None
    return carrier.gather(build, results, node.results)


def _acts_partwise(body: Function, carrier: Carrier) -> bool:
    return not body.nodes or isinstance(combiner_of(body), carrier.partwise)


def _retyped(op: Op, part: Value) -> Op:
    scalar = part.type.with_shape(())
    body = Builder.trace((scalar, scalar), lambda build, a, b: build.inline(op.regions[0], a, b))
    return op.with_regions([body])


def _on_parts(region: Function, carrier: Carrier) -> Function:
    def body(build: Builder, *parts: Value) -> list[Value]:
        results = build.inline(region, *carrier.gather(build, parts, region.parameters))
        return carrier.spread(build, results)

    return Builder.trace([x.type for x in carrier.spread(Builder(), region.parameters)], body)


def _paired(comparator: Function, carrier: Carrier) -> Function:
    """A comparator on parts. Its parameters alternate between the two positions compared."""
    models = comparator.parameters[::2]

    def body(build: Builder, *parts: Value) -> tuple[Value, ...]:
        sides = [carrier.gather(build, parts[side::2], models) for side in (0, 1)]
        return build.inline(comparator, *[value for pair in zip(*sides) for value in pair])

    parts = carrier.spread(Builder(), models)
    return Builder.trace([part.type for part in parts for _side in range(2)], body)
