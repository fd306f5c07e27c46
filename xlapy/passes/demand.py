"""Finds, from a graph's `Mask` and `Live` ops, how far along each axis its kernels must go.

A forward sweep finds where a tensor ends in one repeated value, so that a sum can stop there. A
backward sweep then finds the prefix of each tensor that something needs. An op with no rule here
needs all of its operands.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from attrs import define, evolve, field

from xlapy.ir import U64, Array, Builder, Function, Node, Value, ops
from xlapy.ir.algebra import identity
from xlapy.ir.axes import AxisLoop
from xlapy.ir.ops.reduction import COMMUTATIVE
from xlapy.ir.ops.window import WindowAxis
from xlapy.passes.extents import Extent, Prefix, Scalar, reshape_groups, reshaped
from xlapy.passes.rebuild import Rebuilder


class _Tail(NamedTuple):
    """Along each of these axes, every position from the extent on holds `fill`."""

    starts: Prefix
    fill: Array


class Stop(NamedTuple):
    """A reduction or a dot must take an operand to be `fill` along `axis`, from `extent` on."""

    slot: int
    axis: int
    extent: Extent
    fill: Array


@define
class Demand:
    """`function` has no `Mask` or `Live`. It keeps its meaning only if nodes keep to `stops`."""

    function: Function
    needed: dict[Value, Prefix] = field(factory=dict)
    #: For a concatenation or an update: how much it must copy of the operand in each slot.
    copied: dict[Node, dict[int, Prefix]] = field(factory=dict)
    stops: dict[Node, list[Stop]] = field(factory=dict)
    #: What the extents are calculated from. Each comes before the nodes that it bounds.
    scalars: set[Value] = field(factory=set)


def find_demand(function: Function) -> Demand:
    if not any(isinstance(node.op, ops.Mask | ops.Live) for node in function.nodes):
        return Demand(function)
    function = _lengths_first(function)
    stops = _find_stops(function)
    times = {node: time for time, node in enumerate(function.nodes)}

    def in_time(prefix: Prefix, node: Node) -> Prefix:
        return {
            axis: extent
            for axis, extent in prefix.items()
            if all(times.get(x.node, -1) < times[node] for x in extent.values)
        }

    needed = _find_needed(function, stops, in_time)
    build = Rebuilder(function)
    for node in function.nodes:
        if not isinstance(node.op, ops.Mask | ops.Live):
            build.keep(node)
            continue
        build.location, operands = node.location, build.current(node.operands)
        is_idle = needed.get(node.result, {}).get(node.op.axis) == _length(node)
        build.bind(node.results, [operands[0] if is_idle else node.op.decompose(build, *operands)])
    found = Demand(build.done())

    def renamed(extent: Extent) -> Extent:
        found.scalars.update(build.current(extent.values))
        return extent.renamed(lambda value: build.current([value])[0])

    # In reverse, so that an operand's own entry replaces that of a `Live` which was dropped.
    for value in reversed([*function.parameters, *[x for n in function.nodes for x in n.results]]):
        prefix = {axis: renamed(extent) for axis, extent in needed.get(value, {}).items()}
        found.needed[build.current([value])[0]] = prefix
    for node in function.nodes:
        if slots := _copied_slots(node):
            # The operand's own entry may count on a length that is calculated after this node.
            prefixes = {x: in_time(_live_part(node.operands[x], needed), node) for x in slots}
            found.copied[build.current(node.results)[0].node] = {
                slot: {axis: renamed(extent) for axis, extent in prefix.items()}
                for slot, prefix in prefixes.items()
                if prefix
            }
    for node, own in stops.items():
        fresh = build.current(node.results)[0].node
        found.stops[fresh] = [stop._replace(extent=renamed(stop.extent)) for stop in own]
    return found


def _length(node: Node) -> Extent:
    return Extent.of(Scalar(node.operands[1]))


def _lengths_first(function: Function) -> Function:
    """A length can bound only the nodes after it, so each is calculated as early as it can be."""
    depths: dict[Node, int] = {}
    for node in function.nodes:
        depths[node] = 1 + max((depths.get(x.node, 0) for x in node.operands), default=0)
    turns: dict[Node, float] = {}
    next_effect = math.inf
    for node in reversed(function.nodes):
        turn = turns.setdefault(node, math.inf)
        if node.op.has_effects:
            turn = turns[node] = next_effect = min(turn, next_effect)
        gives_positions = isinstance(node.op, ops.Mask | ops.Live) or _starts(node)
        for operand in node.operands:
            own = depths.get(operand.node, 0) if gives_positions and not operand.shape else turn
            turns[operand.node] = min(turns.get(operand.node, turn), turn, own)
    return evolve(function, nodes=tuple(sorted(function.nodes, key=turns.__getitem__)))


def _starts(node: Node) -> Sequence[Value]:
    if isinstance(node.op, ops.DynamicSlice):
        return node.operands[1:]
    return node.operands[2:] if isinstance(node.op, ops.DynamicUpdateSlice) else ()


def _copied_slots(node: Node) -> range:
    """The operands that each have a kernel of their own shape, to copy them into the result."""
    if isinstance(node.op, ops.Concatenate):
        return range(len(node.operands))
    return range(1, 2) if isinstance(node.op, ops.DynamicUpdateSlice) else range(0)


def _live_part(value: Value, needed: dict[Value, Prefix]) -> Prefix:
    prefix = needed.get(value, {})
    while isinstance(op := value.op, ops.Live):
        prefix, value = prefix | {op.axis: _length(value.node)}, value.operands[0]
    return prefix


def _loops(node: Node) -> Sequence[AxisLoop]:
    if node.op.takes_any_type:
        return ()
    return node.op.axis_loops(*[operand.type for operand in node.operands])


# Forward


def _find_stops(function: Function) -> dict[Node, list[Stop]]:
    tails: dict[Value, _Tail] = {}
    stops: dict[Node, list[Stop]] = {}
    for node in function.nodes:
        op, given = node.op, [tails.get(operand) for operand in node.operands]
        if not (isinstance(op, ops.Mask) or any(given)):
            continue
        if isinstance(op, ops.Reduce | ops.DotGeneral):
            tail = _fold_tail(node, given, stops)
        else:
            tail = _moved_tail(node, given[0])
        if tail and tail.starts:
            tails[node.result] = tail
    return stops


def _known(value: Value) -> Array | None:
    return value.op.value if isinstance(value.op, ops.Constant) else None


def _moved_tail(node: Node, tail: _Tail | None) -> _Tail | None:
    op = node.op
    if isinstance(op, ops.Mask):
        if (fill := _known(node.operands[2])) is None:
            return None
        earlier = tail.starts if tail and tail.fill == fill else {}
        return _Tail(earlier | {op.axis: _length(node)}, fill)
    if tail is None:
        return None
    starts, fill = tail
    if isinstance(op, ops.Negate | ops.Convert):
        with np.errstate(all="ignore"):
            return _Tail(starts, np.asarray(op.evaluate(fill)))
    if isinstance(op, ops.Reshape):
        shapes = node.operands[0].shape, node.type.shape
        outermost = [sources[0] for sources, _ in reshape_groups(*shapes)]
        return _Tail(reshaped({x: starts[x] for x in outermost if x in starts}, *shapes), fill)
    if isinstance(op, ops.Pad) and _known(node.operands[1]) == fill:
        return _Tail({x: starts[x] for x in starts if not op.low[x] and not op.interior[x]}, fill)
    if isinstance(op, ops.Transpose | ops.BroadcastInDim | ops.Slice):
        moves = {loop.operands.get(0): loop.result for loop in _loops(node)}
        return _Tail({to: starts[x] for x in starts if (to := moves.get(x)) is not None}, fill)
    return None


def _fold_tail(
    node: Node, given: Sequence[_Tail | None], stops: dict[Node, list[Stop]]
) -> _Tail | None:
    """Note where the fold may stop. Its own tail lets a sum of partial sums stop early too."""
    op, start = node.op, np.zeros((), node.type.dtype)
    combiner, count = (op.combiner, 1) if isinstance(op, ops.Reduce) else (ops.Add(), 2)
    if not isinstance(combiner, COMMUTATIVE):
        return None
    neutral = identity(combiner, node.type.element)
    # Both factors must be zero, since zero times infinity is not.
    tails = [tail for tail in given[:count] if tail and tail.fill == neutral]
    kept = {}
    for loop in _loops(node) if len(tails) == count else ():
        ends = [tail.starts.get(loop.operands.get(slot, -1)) for slot, tail in enumerate(tails)]
        if None in ends:
            continue
        end = reduce(Extent.__or__, filter(None, ends))
        if loop.result is not None:
            kept[loop.result] = end
        elif end.is_useful(node.operands[0].shape[loop.operands[0]]):
            for slot, axis in loop.operands.items():
                stops.setdefault(node, []).append(Stop(slot, axis, end, tails[slot].fill))
    fill = _known(node.operands[1]) if isinstance(op, ops.Reduce) else start
    return None if fill is None else _Tail(kept, fill)


# Backward


def _find_needed(
    function: Function, stops: dict[Node, list[Stop]], in_time: Callable[[Prefix, Node], Prefix]
) -> dict[Value, Prefix]:
    needed: dict[Value, Prefix] = {result: {} for result in function.results}

    def ask(value: Value, prefix: Prefix) -> None:
        joined = _union(needed.get(value, prefix), prefix)
        needed[value] = {x: n for x, n in joined.items() if n.is_useful(value.shape[x])}

    for node in reversed(function.nodes):
        if isinstance(node.op, ops.OptimizationBarrier):
            for operand, result in zip(node.operands, node.results):
                ask(operand, needed.get(result, {}))
            continue
        asked = [needed[result] for result in node.results if result in needed]
        if not asked and not node.op.has_effects:
            continue
        prefix = {} if node.op.has_effects else in_time(reduce(_union, asked), node)
        if len(node.results) > 1 and not isinstance(node.op, ops.Reduce | ops.ReduceWindow):
            prefix = {}
        needed.update(dict.fromkeys(node.results, prefix))
        wanted: list[Prefix] = [{} for _ in node.operands]
        for slot, axis, extent, *_ in (*_needs(node, prefix), *stops.get(node, ())):
            if extent.is_useful(node.operands[slot].shape[axis]):
                wanted[slot][axis] = extent
        for operand, own in zip(node.operands, wanted):
            ask(operand, own)
    return needed


def _union(one: Prefix, other: Prefix) -> Prefix:
    return {axis: extent | other[axis] for axis, extent in one.items() if axis in other}


def _needs(node: Node, prefix: Prefix) -> Iterator[tuple[int, int, Extent]]:
    """(operand, axis, extent) for a prefix of the results. The last word on an axis counts."""
    op, operands = node.op, node.operands
    for axis, extent in prefix.items():
        yield from _needs_along(node, axis, extent)
    if prefix and isinstance(op, ops.Reshape):
        for axis, extent in reshaped(prefix, op.shape, operands[0].shape).items():
            yield 0, axis, extent
    for loop in _loops(node) if prefix else ():
        if loop.result in prefix:
            yield from ((*place, prefix[loop.result]) for place in loop.operands.items())
    if isinstance(op, ops.Mask | ops.Live):
        yield 0, op.axis, _length(node)


def _needs_along(node: Node, axis: int, extent: Extent) -> Iterator[tuple[int, int, Extent]]:
    """The rules for an axis that is in none of the op's loops."""
    op, operands = node.op, node.operands
    match op:
        case ops.Slice():
            yield 0, axis, _under(WindowAxis(1, op.strides[axis], -op.start[axis]), extent)
        case ops.Pad():
            window = WindowAxis(1, low=op.low[axis], base_dilation=op.interior[axis] + 1)
            yield 0, axis, _under(window, extent)
        case ops.ReduceWindow():
            for slot in range(len(node.results)):
                yield slot, axis, _under(op.window[axis], extent)
        case ops.Convolution() if axis in op.output_axes[2:]:
            role = op.output_axes.index(axis)
            yield 0, op.input_axes[role], _under(op.window(operands[1].shape)[role - 2], extent)
        case ops.Concatenate() if axis == op.axis:
            for slot, operand in enumerate(operands):
                yield slot, axis, extent
                extent = extent.scaled(1, -operand.shape[axis])
        case ops.DynamicSlice() if start := _start(node, axis, op.sizes[axis]):
            yield 0, axis, extent + start
        case ops.Scatter() | ops.Put():
            for slot in op.updated_operands(len(operands)):
                yield slot, axis, extent
        case ops.DynamicUpdateSlice():
            start = _start(node, axis, operands[1].shape[axis])
            yield 0, axis, extent
            yield 1, axis, extent + start.scaled(-1) if start else extent


def _under(window: WindowAxis, count: Extent) -> Extent:
    """The prefix that the first `count` windows cover."""
    padded = count.scaled(window.stride, window.span - window.stride - window.low)
    return padded.steps(window.base_dilation)


def _start(node: Node, axis: int, size: int) -> Extent | None:
    start, most = _starts(node)[axis], node.operands[0].shape[axis] - size
    if (known := _known(start)) is not None:
        return Extent.of(min(max(int(known), 0), most))
    return Extent.of(Scalar(start, most)) if start.element != U64 else None


@define
class Bounds:
    """Writes the `Live` and `Mask` ops that tell one kernel its extents."""

    build: Builder
    #: What stands, in the kernel, for a value outside it.
    read: Callable[[Value], Value]
    _lengths: list[tuple[Extent, Value]] = field(factory=list)

    def _length(self, extent: Extent) -> Value:
        for known, length in self._lengths:
            if known == extent:
                return length
        self._lengths.append((extent, extent.calculate(self.build, self.read)))
        return self._lengths[-1][1]

    def live(self, value: Value, prefix: Prefix) -> Value:
        for axis in sorted(prefix):
            value = self.build.apply(ops.Live(axis), value, self._length(prefix[axis]))
        return value

    def masked(self, operands: Sequence[Value], stops: Sequence[Stop]) -> list[Value]:
        operands = list(operands)
        for slot, axis, extent, fill in stops:
            given = operands[slot], self._length(extent), self.build.constant(fill)
            operands[slot] = self.build.apply(ops.Mask(axis), *given)
        return operands
