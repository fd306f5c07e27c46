"""Follows an open size through a model's shape arithmetic, to see whether it becomes a value.

The arithmetic is evaluated at a few sizes: the least, and the two greatest among others. That
settles every size between them. Sums, products, quotients, minima and comparisons of linear
functions are linear throughout if they are linear at those points, and the rest are not trusted.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np
from attrs import frozen

from xlapy.importers.size_record import Read, SizeRecord
from xlapy.ir import BOOL, Array, Function, Node, ops
from xlapy.passes.rows import BECOMES_A_VALUE, NotProvenError, for_proof, is_shape_arithmetic

_MOVES = (ops.BroadcastInDim, ops.Concatenate, ops.Reshape, ops.Reverse, ops.Slice, ops.Transpose)
_ARITHMETIC = (
    *(ops.Add, ops.Subtract, ops.Multiply, ops.Divide, ops.Remainder, ops.Negate),
    *(ops.Maximum, ops.Minimum, ops.Clamp, ops.Abs, ops.Sign, ops.Floor, ops.Ceil),
    *(ops.Compare, ops.Select, ops.Convert, ops.Reduce),
)


@frozen
class _Numbers:
    #: The tensor at each of the sizes.
    samples: Sequence[Array]
    #: Which elements may be anything at the sizes between.
    is_irregular: Array

    @property
    def varies(self) -> Array:
        first = self.samples[0]
        changes = ((each != first) & (each == each) for each in self.samples[1:])
        return np.asarray(reduce(np.logical_or, changes, self.is_irregular))


def is_linear(sizes: Sequence[int], samples: Sequence[Array]) -> Array:
    """For each element, whether its samples lie on one line."""
    first, *rest = (np.asarray(each, np.float64) for each in samples)
    slopes = [(each - first) / (size - sizes[0]) for size, each in zip(sizes[1:], rest)]
    return np.asarray(np.all([slope == np.round(slopes[0]) for slope in slopes], axis=0))


def follow_sizes(sizes: Sequence[int], records: Sequence[SizeRecord]) -> Node | None:
    """Takes a record for each size. Raises `NotProvenError` where an open size becomes a value.

    Gives a node whose shape is no linear function of the size, if there is one.
    """
    for place in (place for record in records for place in record.value_uses):
        raise NotProvenError(place, BECOMES_A_VALUE)
    flow, last = _Flow(sizes), records[-1]
    lines_up = len({tuple(op.value.shape for op in each.sizes) for each in records}) == 1
    for column in zip(*[record.sizes for record in records]) if lines_up else ():
        samples = [op.value for op in column]
        flow.constants[id(column[-1])] = _Numbers(samples, ~is_linear(sizes, samples))
    for op in () if lines_up else last.sizes:
        flow.constants[id(op)] = _Numbers([op.value] * len(sizes), np.ones(op.value.shape, bool))
    with np.errstate(all="ignore"):
        for graph in last.graphs if last.sizes else ():
            flow.visit(for_proof(graph), [])
    return flow.irregular


class _Flow:
    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        #: By the identity of the op: equal constants need not both be sizes.
        self.constants: dict[int, _Numbers] = {}
        self.irregular: Node | None = None

    def visit(self, function: Function, given: Sequence[_Numbers | None]) -> None:
        known = {value: x for value, x in zip(function.parameters, given) if x is not None}
        for node in function.nodes:
            operands = [known.get(value) for value in node.operands]
            results = zip(node.results, self._step(node, operands))
            known.update((value, x) for value, x in results if x is not None)
        for result in function.results:
            _refuse_open(result.node, [known.get(result)])

    def _step(self, node: Node, operands: list[_Numbers | None]) -> Sequence[_Numbers | None]:
        op = node.op
        if id(op) in self.constants:
            return [self.constants[id(op)]]
        if isinstance(op, Read):
            if numbers := operands[0]:
                if np.any(numbers.varies.ravel() & ~np.array(op.is_shaping, bool)):
                    raise NotProvenError(node, BECOMES_A_VALUE)
                self.irregular = self.irregular or (node if numbers.is_irregular.any() else None)
            return ()
        if isinstance(op, ops.While):
            return self._loop(node, op, operands)
        if isinstance(op, ops.Case):
            _refuse_open(node, operands[:1])
            for branch in op.branches:
                self.visit(branch, operands[1:])
            return ()
        known = [each for each in operands if each is not None]
        if len(known) == len(operands) and is_shape_arithmetic(node):
            return [self._fold(node, known)]
        _refuse_open(node, operands)
        return ()

    def _loop(
        self, node: Node, loop: ops.While, state: list[_Numbers | None]
    ) -> Sequence[_Numbers | None]:
        """Only state that the body passes through stays known."""
        body = loop.body
        stays = [old is new for old, new in zip(body.parameters, body.results)]
        _refuse_open(node, [each for each, kept in zip(state, stays) if not kept])
        state = [each if kept else None for each, kept in zip(state, stays)]
        changing = tuple(result for result, kept in zip(body.results, stays) if not kept)
        self.visit(loop.condition, state)
        self.visit(Function(body.name, body.parameters, body.nodes, changing), state)
        return state

    def _fold(self, node: Node, operands: Sequence[_Numbers]) -> _Numbers:
        op, points, shape = node.op, range(len(self._sizes)), node.type.shape
        if not any(each.varies.any() for each in operands):
            (result,) = op.compute([each.samples[-1] for each in operands])
            return _Numbers([np.asarray(result)] * len(points), np.zeros(shape, bool))
        samples = [np.asarray(op.compute([x.samples[at] for x in operands])[0]) for at in points]
        flags = [each.is_irregular for each in operands]
        if isinstance(op, _MOVES):
            return _Numbers(samples, np.asarray(op.compute(flags)[0]))
        if isinstance(op, ops.Gather) and not operands[1].varies.any():
            return _Numbers(samples, op.evaluate(flags[0], operands[1].samples[0]))
        is_logic = all(value.element.is_bool for value in node.operands)
        is_real = not any(element.is_complex for element in node.elements)
        if not (is_real and (isinstance(op, _ARITHMETIC) or is_logic)):
            flags = [each.varies for each in operands]
        if not isinstance(op, ops.Elementwise):
            flags = [np.full(shape, any(each.any() for each in flags))]
        varies = _Numbers(samples, np.zeros(shape, bool)).varies
        if is_real:
            flags.append(varies & ~is_linear(self._sizes, samples))
        is_equality = isinstance(op, ops.Compare) and op.direction in ("EQ", "NE")
        if is_real and (is_equality or op == ops.Convert(BOOL)):
            # `n == 5` is false at both ends, but its two sides cross between them.
            left, *right = (np.array(each.samples, np.float64) for each in operands)
            signs = np.sign(left - sum(right))
            flags.append(np.any(signs != signs[0], axis=0))
        return _Numbers(samples, np.asarray(reduce(np.logical_or, flags)))


def _refuse_open(node: Node, operands: Sequence[_Numbers | None]) -> None:
    if any(each is not None and each.varies.any() for each in operands):
        raise NotProvenError(node, BECOMES_A_VALUE)
