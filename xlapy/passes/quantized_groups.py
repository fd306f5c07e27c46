"""Finds each dequantize, compute and quantize, and makes it one `Quantized` op."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from attrs import evolve, frozen

from xlapy.ir import F32, I8, I32, Array, Builder, Function, Node, Op, QuantizedType, Value, ops
from xlapy.ir.ops.quantized_group import (
    GROUPED,
    POOL_STARTS,
    Pool,
    Product,
    channel_axis,
    product_axis,
)
from xlapy.passes.dead_code import eliminate_dead_code
from xlapy.passes.matching import broadcast_of, number_of
from xlapy.passes.packing import derive_from, known_array
from xlapy.passes.products import per_channel
from xlapy.passes.rebuild import Rebuilder, bottom_up
from xlapy.passes.rewrite import rewrite

QUANTIZERS = ops.UniformQuantize | ops.QuantizeLinear
#: Ops whose results are elements of their first operand.
MOVES = (
    *(ops.Reshape, ops.Transpose, ops.BroadcastInDim, ops.Slice, ops.Reverse),
    *(ops.Gather, ops.Take, ops.DynamicSlice),
)
Users = Mapping[Value, Sequence[Node]]


def group_quantized(function: Function) -> Function:
    """If there is no group, the result is `function` itself."""
    if not any(isinstance(node.op, QUANTIZERS) for node in function.walk()):
        return function
    rules = [_move_integers, _quantize_constant, _cancel_round_trip, _norm_as_convolution]
    prepared = eliminate_dead_code(rewrite(function, rules))
    grouped = bottom_up(prepared, _group)
    return function if grouped is prepared else eliminate_dead_code(grouped)


def _move_integers(node: Node, build: Builder) -> Value | None:
    """Moving data comes before dequantizing it, so that the next op sees a dequantize."""
    op = node.op
    if not node.operands or not isinstance(source := node.operands[0].op, ops.UniformDequantize):
        return None
    (stored,), others, type_ = node.operands[0].operands, node.operands[1:], source.quantized
    if (axis := type_.axis) is not None:
        if isinstance(op, ops.Transpose):
            type_ = evolve(type_, axis=op.permutation.index(axis))
        elif spread := broadcast_of(node.results[0]):
            type_ = evolve(type_, axis=spread[1][axis])
        else:
            return None
        if not type_.fits(node.type.shape):
            return None
    elif isinstance(op, ops.Pad) and _real_number(others[0]) == 0:
        others = (build.constant(type_.zero_points[0], type_.storage),)
    elif not isinstance(op, MOVES):
        return None
    return build.apply(ops.UniformDequantize(type_), build.apply(op, stored, *others))


def _quantize_constant(node: Node, build: Builder) -> Value | None:
    """A model from quantization-aware training keeps its weights as floats."""
    if not isinstance(node.op, QUANTIZERS) or known_array(node.operands[0]) is None:
        return None
    with np.errstate(all="ignore"):
        stored = derive_from(node.operands[0], node.op, node.op.evaluate)
    return build.constant(stored)


def _cancel_round_trip(node: Node, build: Builder) -> Value | None:
    if not isinstance(node.op, QUANTIZERS):
        return None
    (real,), type_ = node.operands, node.op.quantized
    # An f32 holds every such integer, and the scale divides out again.
    is_lossless = type_.storage.bits <= 16 and type_.expressed.bits >= 32
    is_whole = type_.limits == type_.storage.integer_range
    is_same = real.op == ops.UniformDequantize(type_)
    return real.operands[0] if is_lossless and is_whole and is_same else None


def _norm_as_convolution(node: Node, build: Builder) -> Value | None:
    """A batch norm that was quantized by itself is a depthwise convolution of one pixel."""
    op = node.op
    if not isinstance(op, ops.BatchNormInference) or node.elements != {F32} or node.type.rank < 3:
        return None
    x, channels, rank = node.operands[0], op.feature_index, node.type.rank
    known = [found[1] for each in node.operands[1:] if (found := _known_reals(each))]
    if not isinstance(x.op, ops.UniformDequantize) or len(known) < 4:
        return None
    gain, offset, mean, variance = (np.broadcast_to(each, x.shape[channels]) for each in known)
    with np.errstate(all="ignore"):
        gain = gain / np.sqrt(variance + op.epsilon)
        bias = offset - mean * gain
        # With a scale for each weight, 127 is exact. It is coarser only so that the bias fits.
        least = np.abs(bias) / (x.op.quantized.scales[0] * 2**29) + np.finfo(np.float32).tiny
        scales = np.maximum(np.abs(gain) / 127, least).astype(np.float32)
    if not np.isfinite(scales).all():
        return None
    stored = build.constant(np.rint(gain / scales).reshape(-1, *[1] * (rank - 1)), I8)
    type_ = QuantizedType(I8, F32, scales, [0] * scales.size, 0)
    batch, *spatial = (axis for axis in range(rank) if axis != channels)
    ones, none, axes = [1] * len(spatial), [0] * len(spatial), (batch, channels, *spatial)
    window = ones, none, none, ones, ones, none
    convolution = ops.Convolution(*window, axes, range(rank), axes, scales.size, 1, F32)
    total = build.apply(convolution, x, build.apply(ops.UniformDequantize(type_), stored))
    return build.add(total, build.broadcast_in_dim(build.constant(bias, F32), x.shape, [channels]))


def _known_reals(value: Value) -> tuple[int | None, Array] | None:
    """As `per_channel`, in double precision, for a constant that may be quantized."""
    if not isinstance(value.op, ops.UniformDequantize):
        found = per_channel(value)
        return found and (found[0], found[1].astype(np.float64))
    found, type_ = per_channel(value.operands[0]), value.op.quantized
    if found is None or len(axes := {found[0], type_.axis} - {None}) > 1:
        return None
    reals = (found[1].astype(np.float64) - type_.zero_points) * type_.scales
    return (axes.pop() if reals.size > 1 else None), reals


def _real_number(value: Value) -> float | None:
    found = _known_reals(value)
    return float(found[1][0]) if found and found[0] is None else None


@frozen(eq=False)
class Tail:
    """The cheap steps after an op that belong to its group: reshapes, and these."""

    last: Value
    nodes: tuple[Node, ...] = ()
    #: One real number in all, or one for each channel.
    bias: Array | None = None
    divisor: float = 1
    low: float = -np.inf
    high: float = np.inf

    def limiting(self, type_: QuantizedType) -> QuantizedType | None:
        """`type_` with the clamp as its limits, unless they would leave out the zero point."""
        zero = type_.zero_points[0]
        ends = np.rint(np.array([self.low, self.high]) / type_.scales[0]) + zero
        low, high = map(int, np.clip(ends, type_.limits[0], type_.limits[1]))
        return evolve(type_, limits=(low, high)) if low <= zero <= high and low < high else None


def readers(function: Function) -> Users:
    """`users`, but with none for a value that is returned, since no group may swallow it."""
    return function.users() | {result: [] for result in function.results}


def follow(op: Op, result: Value, users: Users, first: Node | None = None) -> Tail:
    """The steps after `op`. With `first`, through that user of `result` whatever others it has."""
    tail = Tail(result)
    while first or len(users[tail.last]) == 1:
        node, first = first or users[tail.last][0], None
        if (longer := _step(op, tail, node, users)) is None:
            break
        tail = evolve(longer, last=node.result, nodes=(*tail.nodes, node))
    return tail


def _step(head: Op, tail: Tail, node: Node, users: Users) -> Tail | None:
    op, x = node.op, tail.last
    others = [each for each in node.operands if each is not x]
    if isinstance(op, ops.Reshape) or (isinstance(head, Product) and _keeps_sum(node, users)):
        return tail
    if not others or len(others) != len(node.operands) - 1:
        return None
    if isinstance(op, ops.Maximum | ops.Minimum | ops.Clamp):
        return _clamped(tail, node, others)
    if (tail.low, tail.high) != (-np.inf, np.inf):
        return None
    if isinstance(head, Product) and isinstance(op, ops.Add) and x.shape:
        found = _known_reals(others[0])
        is_reshaped = any(isinstance(each.op, ops.Reshape) for each in tail.nodes)
        if is_reshaped or found is None or found[0] not in (None, channel_axis(head, x.type.rank)):
            return None
        return evolve(tail, bias=found[1] if tail.bias is None else tail.bias + found[1])
    if isinstance(head, Pool) and isinstance(head.combiner, ops.Add):
        number = _real_number(others[0]) if isinstance(op, ops.Multiply | ops.Divide) else None
        if number is not None and 0 < number < np.inf and node.operands[0] is x:
            step = number if isinstance(op, ops.Divide) else 1 / number
            return evolve(tail, divisor=tail.divisor * step)
    return None


def _keeps_sum(node: Node, users: Users) -> bool:
    """Whether it is half of a round trip through i32, as StableHLO writes a bias and a relu."""
    if isinstance(node.op, ops.UniformDequantize):
        return True  # Only such a quantize gives a tail integers.
    if not isinstance(node.op, ops.UniformQuantize) or node.type.element != I32:
        return False
    return [each.op for each in users[node.result]] == [ops.UniformDequantize(node.op.quantized)]


def _clamped(tail: Tail, node: Node, limits: Sequence[Value]) -> Tail | None:
    ends = [end for end in map(_real_number, limits) if end is not None and not math.isnan(end)]
    if len(ends) < len(limits) or (len(ends) == 2 and node.operands[1] is not tail.last):
        return None
    if len(ends) == 1:
        ends = [*ends, np.inf] if isinstance(node.op, ops.Maximum) else [-np.inf, *ends]
    low, high = (min(max(end, ends[0]), ends[1]) for end in (tail.low, tail.high))
    return evolve(tail, low=low, high=high)


def data_operands(node: Node) -> tuple[Value, ...] | None:
    """The operands that its `Quantized` form would take, if it has one."""
    op = node.op
    if not isinstance(op, GROUPED) or len(node.elements) > 1 or not node.type.element.is_float:
        return None
    if not isinstance(op, Pool):
        return node.operands
    start = POOL_STARTS.get(type(op.combiner or op), np.nan)
    return node.operands[:1] if start == number_of(node.operands[-1]) else None


@frozen(eq=False)
class Group:
    op: ops.Quantized
    #: Stored integers.
    operands: tuple[Value, ...]
    bias: Array | None

    @staticmethod
    def of(
        op: Op,
        operands: Sequence[Value],
        inputs: Sequence[QuantizedType],
        tail: Tail,
        target: QuantizedType,
    ) -> Group | None:
        """None if the op has no quantized form for these types, or its sum might overflow."""
        output = tail.limiting(target) if target.axis is None else None
        is_narrow = all(each.storage.bits <= 16 for each in inputs)
        varying = [index for index, each in enumerate(inputs) if each.axis is not None]
        if not output or not is_narrow or varying not in ([], [1] * isinstance(op, Product)):
            return None
        if any(each.expressed != output.expressed for each in inputs):
            return None
        group = Group(ops.Quantized(op, inputs, output, tail.divisor), tuple(operands), None)
        if not isinstance(op, Product):
            return group
        # An i32 on the way changes nothing only if it is the sum itself.
        stops = [x.op.quantized for x in tail.nodes if isinstance(x.op, ops.UniformQuantize)]
        counts = (1, len(inputs[1].scales))
        if not all(len(x.scales) in counts and evolve(group.op, output=x).gives_sum for x in stops):
            return None
        return group._with_bias(op, tail.bias)

    def _with_bias(self, op: Product, reals: Array | None) -> Group | None:
        (x, weights), (x_type, weights_type) = self.operands, self.op.inputs
        ranks = x.type.rank, weights.type.rank
        places = [product_axis(op, ranks, axis) for axis in range(ranks[1])]
        depth = math.prod(size for size, place in zip(weights.shape, places) if place is None)
        room = 2**31 - 1 - depth * _reach(x_type) * _reach(weights_type)
        if room < 0 or (weights_type.axis is not None and places[weights_type.axis] is None):
            return None
        if reals is None:
            return self
        shape = self.op.result_type(x.type, weights.type).shape
        channels = channel_axis(op, len(shape))
        if self.op.scale_axis(x.type, weights.type) not in (None, channels):
            return None
        exact = reals / (x_type.scales[0] * np.array(weights_type.scales))
        if not np.all(np.abs(bias := np.rint(exact)) <= room):
            return None
        if np.any(np.abs(bias - exact) * self.op.ratios > 0.5):  # The sum is too coarse for it.
            return None
        return evolve(self, bias=np.broadcast_to(bias, shape[channels]).astype(np.int32))

    def build(self, build: Builder, operands: Sequence[Value], shape: Sequence[int]) -> Value:
        bias = [] if self.bias is None else [build.constant(self.bias)]
        return build.reshape(build.apply(self.op, *operands, *bias), shape)


def _reach(type_: QuantizedType) -> int:
    """How far a stored integer can be from its zero point."""
    low, high = type_.storage.integer_range
    return max(high - min(type_.zero_points), max(type_.zero_points) - low)


def find_groups(function: Function) -> dict[Node, Group]:
    """Each group, by the quantize that ends it."""
    users, groups, taken = readers(function), {}, set[Node]()
    for node in function.nodes:
        if node not in taken and (found := _group_from(node, users)):
            group, tail, end = found
            groups[end] = group
            taken.update((*tail.nodes, end))
    return groups


def _group_from(node: Node, users: Users) -> tuple[Group, Tail, Node] | None:
    sources = [x for x in node.operands if isinstance(x.op, ops.UniformDequantize)]
    if (product := _dequantized_sum(node)) is not None:
        op, operands, inputs = product.op, node.operands[0].operands, product.inputs
        tail = follow(op, node.result, users)
    elif not sources:
        return None
    else:
        op = ops.Convert(sources[0].element)
        tail = follow(op, sources[0], users, node)
        if tail.nodes or isinstance(node.op, QUANTIZERS):
            sources = sources[:1]
        elif data_operands(node) == tuple(sources):
            op, tail = node.op, follow(node.op, node.result, users)
        else:
            return None
        operands = tuple(each.operands[0] for each in sources)
        inputs = tuple(x.op.quantized for x in sources if isinstance(x.op, ops.UniformDequantize))
    end, *others = [node] if isinstance(node.op, QUANTIZERS) else users[tail.last] or [node]
    if others or not isinstance(end.op, QUANTIZERS):
        return None
    group = Group.of(op, operands, inputs, tail, end.op.quantized)
    return (group, tail, end) if group else None


def _dequantized_sum(node: Node) -> ops.Quantized | None:
    """StableHLO's products arrive as their i32 sums."""
    if not isinstance(node.op, ops.UniformDequantize):
        return None
    (total,), type_ = node.operands, node.op.quantized
    product = total.op
    if not isinstance(product, ops.Quantized) or len(total.operands) != 2:
        return None
    is_read_as_such = product.gives_sum and product.output.means_the_same_as(type_)
    return product if is_read_as_such else None


def _group(function: Function) -> Function:
    groups, build = find_groups(function), Rebuilder(function)
    for node in function.nodes:
        if group := groups.get(node):
            build.location = node.location
            stored = group.build(build, build.current(group.operands), node.type.shape)
            build.bind(node.results, [stored])
        else:
            build.keep(node)
    return build.done()
