"""The gradient of attention."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from attrs import evolve, frozen

from xlapy.ir import ops
from xlapy.ir.axes import AxisLoop
from xlapy.ir.graph import Value
from xlapy.ir.numerics import convert
from xlapy.ir.op import MultiResultOp
from xlapy.ir.ops.attention import BLOCK_SCORES, MAX_BLOCKS, Attention, is_below, part, spans
from xlapy.ir.ops.composite import Composite
from xlapy.ir.types import F32, Array, ElementType, TensorType, element_type

if TYPE_CHECKING:
    from xlapy.ir.builder import Builder

_FACTORS = ("query", "key", "value")


@frozen
class AttentionGrad(Composite, MultiResultOp):
    """Operands are the gradient of `forward`'s result, and then the operands of `forward`.

    Results are the gradients of query, key and value. It works the weights out again, and so needs
    nothing else from the forward pass. A query that sees no key adds nothing. It takes no pages.
    """

    forward: Attention

    def on(self, build: Builder, gradient: Value, **operands: Value | None) -> tuple[Value, ...]:
        """Apply it to the forward op's operands by name, as in `Attention.on`."""
        forward, ordered = self.forward.taking(operands)
        return build.apply_all(AttentionGrad(forward), gradient, *ordered)

    def result_type(self, *operands: TensorType) -> tuple[TensorType, ...]:
        fits = self.forward.result_type(*operands[1:]) == operands[0]
        self.require(fits, operands, "gradient", "the gradient must have the result's type")
        self.require("pages" not in self.forward.extras, operands, "pages", "it takes no pages")
        return operands[1:4]

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        """Of the forward op's loops, those that query, key and value all have."""
        return [
            AxisLoop({0: x.result} | {at + 1: axis for at, axis in x.operands.items()}, x.result)
            for x in self.forward.axis_loops(*operands[1:])
            if x.result is not None and {0, 1, 2} <= x.operands.keys()
        ]

    def evaluate(self, *operands: Array) -> tuple[Array, ...]:
        """Narrow floats are computed in f32, and rounded once."""
        element = element_type(operands[0].dtype)
        factors = [convert(each, F32) if element.bits < 32 else each for each in operands[:4]]
        return tuple(convert(each, element) for each in super().evaluate(*factors, *operands[4:]))

    def decompose(
        self,
        build: Builder,
        gradient: Value,
        *operands: Value,
        block_scores: int = BLOCK_SCORES,
        widens: bool = True,
    ) -> list[Value]:
        """In blocks of about `block_scores` scores. If it `widens`, narrow floats sum in f32.

        It cuts the batch and the heads before the queries, whose blocks must be added up.
        """
        given = self.forward.named(operands) | {"gradient": gradient}
        element = gradient.element
        wide = F32 if widens and element.bits < 32 else element
        if widens and element.bits < 16:
            given |= {name: build.convert(given[name], F32) for name in (*_FACTORS, "gradient")}
        for name in ("key", "value") if "lengths" in given else ():
            # A weight of zero would not hide a NaN.
            is_seen = is_below(build, given["lengths"], given[name].shape, 2)
            given[name] = build.select(is_seen, given[name], 0)

        (batch, heads, queries, _), (_, key_heads, keys, _) = gradient.shape, given["key"].shape
        group = heads // key_heads
        per_query = max(group * keys, 1)
        per_head = max(queries, 1) * per_query
        block_scores = max(block_scores, batch * key_heads * per_head // MAX_BLOCKS)
        rows = []
        for start, stop in spans(batch, max(block_scores // (key_heads * per_head), 1)):
            row = {name: part(build, each, 0, start, stop) for name, each in given.items()}
            pieces = []
            for first, last in spans(key_heads, max(block_scores // per_head, 1)):
                steps = {name: 1 if name in ("key", "value") else group for name in row}
                piece = {
                    name: part(build, each, 1, first * steps[name], last * steps[name])
                    if each.type.rank == 4
                    else each
                    for name, each in row.items()
                }
                pieces.append(self._heads(build, piece, max(block_scores // per_query, 1), wide))
            rows.append([build.concatenate(each, 1) for each in zip(*pieces)])
        return [build.convert(build.concatenate(each, 0), element) for each in zip(*rows)]

    def _heads(
        self, build: Builder, given: Mapping[str, Value], queries_per_block: int, wide: ElementType
    ) -> list[Value]:
        of_query, totals = [], list[Value]()
        for first, last in spans(given["query"].shape[2], queries_per_block):
            block, front = self.forward.cut(build, given, first, last)
            block["gradient"] = part(build, given["gradient"], 2, first, last)
            own, *shared = self._block(build, block, wide, first, front)
            of_query.append(own)
            if beyond := given["key"].shape[2] - block["key"].shape[2]:
                ends = (0, 0, front, 0), (0, 0, beyond - front, 0)
                shared = [build.pad(each, 0, *ends) for each in shared]
            if totals:
                # Fused into one sum, the terms of all the blocks would be held at once.
                sums = map(build.add, totals, shared)
                shared = list(build.apply_all(ops.OptimizationBarrier(), *sums))
            totals = shared
        return [build.concatenate(of_query, 2), *totals]

    def _block(
        self, build: Builder, given: Mapping[str, Value], wide: ElementType, first: int, front: int
    ) -> list[Value]:
        forward, query, key = self.forward, given["query"], given["key"]
        weights, slopes = self.of_scores(build, given, wide, first, front)
        if "mask" in given and forward.mask_fill != -math.inf:
            slopes = build.select(build.broadcast_to(given["mask"], slopes.shape), slopes, 0)
        if forward.soft_cap:
            capping = Attention(forward.scale, soft_cap=forward.soft_cap)
            capped = capping.scores(build, {"query": query, "key": key}, wide)
            tanh = build.divide(capped, forward.soft_cap)
            slopes = build.multiply(slopes, build.subtract(1, build.multiply(tanh, tanh)))
        slopes = build.multiply(slopes, forward.scale)
        weights, slopes, queries, gradient = (
            _by_key_head(build, build.convert(each, key.element), key)
            for each in (weights, slopes, query, given["gradient"])
        )
        over_keys, over_queries = (ops.DotGeneral((0, 1), (0, 1), (x,), (2,), wide) for x in (3, 2))
        return [
            build.reshape(build.apply(over_keys, slopes, key), query.shape),
            build.apply(over_queries, slopes, queries),
            build.apply(over_queries, weights, gradient),
        ]

    def of_scores(
        self,
        build: Builder,
        given: Mapping[str, Value],
        wide: ElementType,
        first: int = 0,
        front: int = 0,
    ) -> tuple[Value, Value]:
        """The weights, and the gradient of what the softmax takes, which is that of the bias."""
        forward = self.forward
        # Causal attention with nothing else to hide a key leaves each query its first one.
        may_hide_all = bool(forward.extras) or forward.offset < 0 or forward.left_window is not None
        forward = evolve(forward, zero_masked_rows=may_hide_all)
        weights = forward.weights(build, forward.scores(build, given, wide, first, front))
        gradient = _by_key_head(build, given["gradient"], given["key"])
        product = ops.DotGeneral((0, 1), (0, 1), (3,), (3,), wide)
        of_weights = build.reshape(build.apply(product, gradient, given["value"]), weights.shape)
        mean = build.reduce_sum(build.multiply(weights, of_weights), 3)
        centred = build.subtract(of_weights, build.broadcast_in_dim(mean, weights.shape, (0, 1, 2)))
        return weights, build.multiply(weights, centred)


def _by_key_head(build: Builder, rows: Value, key: Value) -> Value:
    """The heads that share a key head become more rows of one matrix."""
    batch, heads, queries, width = rows.shape
    return build.reshape(rows, (batch, key.shape[1], heads // key.shape[1] * queries, width))
