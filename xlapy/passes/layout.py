"""Gives every convolution channels-last operands, and keeps that order through the network.

A value that is held in another order is transposed back only where something needs it so. The
ops between two convolutions therefore run channels-last too, with no transposes among them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from attrs import evolve

from xlapy.ir import Builder, Function, Node, Op, Value, ops
from xlapy.ir.ops.contraction import pick
from xlapy.ir.ops.convolution import inverse_permutation
from xlapy.ir.ops.quantized_group import computed_by, with_layout
from xlapy.ir.ops.reduction import COMMUTATIVE
from xlapy.passes.packing import known_array
from xlapy.passes.rebuild import bottom_up

Order = tuple[int, ...]

#: Fewer features than this fill no vector.
_FEW = 8
#: A shorter row of pixels wastes too much of its last vector.
_SHORT_ROW = 14
#: With no more products than this for each result, transposing the results costs as much again.
_SHALLOW = 64

#: The attributes that hold one entry for each axis, of ops that work on any order of axes.
_PER_AXIS: dict[type[Op], tuple[str, ...]] = {
    ops.Slice: ("start", "limit", "strides"),
    ops.Pad: ("low", "high", "interior"),
    ops.ReduceWindow: (
        "window_dimensions",
        "window_strides",
        "base_dilations",
        "window_dilations",
        "padding_low",
        "padding_high",
    ),
}


def is_convolution(node: Node) -> bool:
    return isinstance(computed_by(node.op), ops.Convolution)


def channels_last(function: Function) -> Function:
    return bottom_up(function, partial(_relayout, thin_first=False))


def layout_for_vectors(function: Function) -> Function:
    """`channels_last`, but channels-first where there are too few features to fill a vector."""
    return bottom_up(function, partial(_relayout, thin_first=True))


def _is_thin(node: Node, comes_last: bool, is_final: bool) -> bool:
    """Whether vectors are better used along the rows of a convolution's result.

    Its image `comes_last` if that is held channels-last. It `is_final` if no convolution follows.
    """
    op = node.op
    if not isinstance(op, ops.Convolution) or not op.element.is_float or not op.window_strides:
        return False
    features, depth, *window = pick(node.operands[1].shape, op.kernel_axes)
    per_group, width = features // op.feature_group_count, node.type.shape[op.output_axes[-1]]
    if width < _SHORT_ROW or op.batch_group_count > 1 or max(op.lhs_dilation) > 1:
        return False
    if per_group >= _FEW:
        stays_first = is_final and not comes_last and op.output_axes[-1] == node.type.rank - 1
        return stays_first and depth * math.prod(window) <= _SHALLOW
    # With one feature to a group, vectors may also run across the groups or along the depth.
    if per_group == 1 and (features >= _FEW if depth == 1 else comes_last and depth >= 2 * _FEW):
        return False
    # Each pixel must be used often enough to repay transposing it.
    return not comes_last or per_group * math.prod(window) >= 2 * _FEW * math.prod(
        op.window_strides
    )


def _relayout(function: Function, thin_first: bool) -> Function:
    if not any(map(is_convolution, function.nodes)):
        return function
    layouts = _Layouts(function, thin_first)
    for node in function.nodes:
        layouts.visit(node)
    return layouts.build.finish(*map(layouts.plain, function.results))


class _Layouts:
    def __init__(self, function: Function, thin_first: bool) -> None:
        self.thin_first = thin_first
        self.final = next(filter(is_convolution, reversed(function.nodes)))
        self.build = Builder(function.name)
        self.build.parameters.extend(function.parameters)
        #: Each old value is `transpose(new, inverse(order))`. No order means the plain one.
        self.held: dict[Value, tuple[Value, Order | None]] = {
            p: (p, None) for p in function.parameters
        }
        self.transposed: dict[tuple[Value, Order], Value] = {}

    def ordered(self, value: Value, wanted: Order) -> Value:
        new, order = self.held[value]
        step = tuple(map(order.index, wanted)) if order else wanted
        if (new, step) not in self.transposed:
            self.transposed[new, step] = self.build.transpose(new, step)
        return self.transposed[new, step]

    def plain(self, value: Value) -> Value:
        new, order = self.held[value]
        return self.ordered(value, tuple(sorted(order))) if order else new

    def emit(self, node: Node, op: Op, operands: Sequence[Value], order: Order | None) -> None:
        order = order if order and order != tuple(sorted(order)) else None
        for old, new in zip(node.results, self.build.apply_all(op, *operands)):
            self.held[old] = (new, order)

    def visit(self, node: Node) -> None:
        op, self.build.location = node.op, node.location
        order = next((order for each in node.operands if (order := self.held[each][1])), None)
        if isinstance(inner := computed_by(op), ops.Convolution):
            self._convolution(node, inner)
        elif (
            isinstance(op, ops.Mask)
            and not order
            and isinstance(turn := node.operands[0].op, ops.Transpose)
        ):
            # The fold that follows can then read the elements where they lie.
            operands = [self.plain(x) for x in (*node.operands[0].operands, *node.operands[1:])]
            order = inverse_permutation(turn.permutation)
            self.emit(node, evolve(op, axis=turn.permutation[op.axis]), operands, order)
        elif order and (moved := _moved_in_order(node, order)):
            self.emit(node, moved[0], [self.held[node.operands[0]][0]], moved[1])
        elif isinstance(op, ops.Transpose) and (order or _is_channels_last_input(node)):
            new, inverse = self.held[node.operands[0]][0], inverse_permutation(op.permutation)
            self.held[node.result] = (new, pick(inverse, order) if order else inverse)
        elif order and isinstance(op, ops.OptimizationBarrier) and len(node.operands) == 1:
            self.emit(node, op, [self.held[node.operands[0]][0]], order)
        elif order and (transposed := in_order(op, order)):
            operands = [self.ordered(x, order) if x.shape else self.plain(x) for x in node.operands]
            if isinstance(inner, ops.Reduce):
                kept = [axis for axis in order if axis not in inner.axes]
                order = tuple(map(sorted(kept).index, kept))
            self.emit(node, transposed, operands, order)
        else:
            self.emit(node, op, [self.plain(operand) for operand in node.operands], None)

    def _convolution(self, node: Node, op: ops.Convolution) -> None:
        batch, feature, *spatial = op.input_axes
        held_order = self.held[node.operands[0]][1] or range(node.type.rank)
        if self.thin_first and _is_weight_gradient(node):
            self._weight_gradient(node, op)
            return
        if self.thin_first and _is_thin(node, held_order[-1] == feature, node is self.final):
            plain = range(node.type.rank)
            factors = list(map(self.ordered, node.operands, (op.input_axes, op.kernel_axes)))
            first = evolve(op, input_axes=plain, kernel_axes=plain, output_axes=plain)
            self.emit(node, first, factors, op.output_axes)
            return
        image = self.ordered(node.operands[0], (batch, *spatial, feature))
        outputs, inputs, *spatial = op.kernel_axes
        weights = self.ordered(node.operands[1], (*spatial, inputs, outputs))
        last = len(spatial) + 1
        axes = (0, last, *range(1, last))
        transposed = evolve(
            op, input_axes=axes, output_axes=axes, kernel_axes=(last, last - 1, *range(last - 1))
        )
        batch, feature, *spatial = op.output_axes
        operands = image, weights, *map(self.plain, node.operands[2:])
        self.emit(node, with_layout(node.op, transposed), operands, (batch, *spatial, feature))

    def _weight_gradient(self, node: Node, op: ops.Convolution) -> None:
        """Both factors stay as the other convolutions hold them: it sums over their first axis."""
        last = node.type.rank - 1
        roles, axes = (*range(1, last + 1), 0), (last, *range(last))
        orders = pick(op.input_axes, roles), pick(op.kernel_axes, roles)
        factors = list(map(self.ordered, node.operands, orders))
        result_axes = (last - 1, last, *range(last - 1))
        summing = evolve(op, input_axes=axes, kernel_axes=axes, output_axes=result_axes)
        self.emit(node, summing, factors, (*op.output_axes[2:], *op.output_axes[:2]))


def _is_weight_gradient(node: Node) -> bool:
    """Whether an image's features play the part of the batch, and its batch that of features."""
    op = node.op
    is_swapped = isinstance(op, ops.Convolution) and op.input_axes[0] > op.input_axes[1]
    return is_swapped and node.type.element.is_float and known_array(node.operands[1]) is None


def _is_channels_last_input(node: Node) -> bool:
    """Whether a transpose only shows such an input channels-first, as it does a saved image."""
    (source,), last = node.operands, node.type.rank - 1
    shows_first = last > 2 and node.op == ops.Transpose((0, last, *range(1, last)))
    return shows_first and isinstance(source.op, ops.Placeholder)


def _moved_in_order(node: Node, order: Order) -> tuple[Op, Order] | None:
    """A reshape or a broadcast of an operand that is held in `order`, and its result's order."""
    op, shape = node.op, node.type.shape
    if isinstance(op, ops.BroadcastInDim) and list(op.axes) == sorted(op.axes):
        # A new axis goes just after the one that it follows.
        ends = [*op.axes[1:], len(shape)]
        new = (*range(op.axes[0]), *[x for at in order for x in range(op.axes[at], ends[at])])
        return ops.BroadcastInDim(pick(shape, new), map(new.index, pick(op.axes, order))), new
    if not isinstance(op, ops.Reshape) or not node.type.size:
        return None
    runs = _regrouped(node.operands[0].shape, shape)
    runs.sort(key=lambda run: order.index(run[0][0]))
    if tuple(axis for sources, _ in runs for axis in sources) != order:
        return None
    new = tuple(axis for _, results in runs for axis in results)
    return ops.Reshape(pick(shape, new)), new


def _regrouped(before: Sequence[int], after: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that a reshape turns into each other."""
    runs: list[tuple[list[int], list[int]]] = []
    at = 0
    for axis in range(len(before)):
        if not runs or math.prod(before[:axis]) == math.prod(after[:at]):
            runs.append(([], []))
        runs[-1][0].append(axis)
        is_last, covered = axis == len(before) - 1, math.prod(before[: axis + 1])
        while at < len(after) and (
            is_last or math.prod(after[:at]) < covered or (not runs[-1][1] and after[at] == 1)
        ):
            runs[-1][1].append(at)
            at += 1
    return runs


def in_order(op: Op, order: Order) -> Op | None:
    """The op that does the same to operands whose axes are in `order`, if there is one."""
    if isinstance(op, ops.Elementwise):
        return op
    if isinstance(op, ops.Quantized):
        inner = in_order(op.op, order)
        return inner and evolve(op, op=inner)
    if isinstance(op, ops.UniformQuantize | ops.UniformDequantize | ops.QuantizeLinear):
        axis = op.quantized.axis
        return op if axis is None else type(op)(evolve(op.quantized, axis=order.index(axis)))
    if isinstance(op, ops.Rescale):
        return evolve(op, axis=order.index(op.axis)) if len(op.shifts) > 1 else op
    if isinstance(op, ops.Concatenate):
        return ops.Concatenate(order.index(op.axis))
    if isinstance(op, ops.Mask | ops.Live):
        return evolve(op, axis=order.index(op.axis))
    # Reordering the axes also reorders what a body is given.
    if isinstance(op, ops.Reduce | ops.ReduceWindow) and not isinstance(op.combiner, COMMUTATIVE):
        return None
    if isinstance(op, ops.Reduce):
        return evolve(op, axes=sorted(map(order.index, op.axes)))
    names = _PER_AXIS.get(type(op), ())
    return evolve(op, **{name: pick(getattr(op, name), order) for name in names}) if names else None
