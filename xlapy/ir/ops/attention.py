"""Attention, and the rotary embedding that gives its queries and keys their positions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

import ml_dtypes
from attrs import evolve, field, frozen
from attrs.converters import optional

from xlapy.ir import ops
from xlapy.ir.axes import AxisLoop
from xlapy.ir.graph import Value
from xlapy.ir.numerics import convert
from xlapy.ir.ops.composite import Composite, Softmax
from xlapy.ir.sizes import is_same
from xlapy.ir.types import BOOL, F32, I32, Array, ElementType, TensorType, element_type

if TYPE_CHECKING:
    from xlapy.ir.builder import Builder

T = TypeVar("T")

_REQUIRED = ("query", "key", "value")
_OPTIONAL = ("mask", "bias", "lengths", "offsets", "pages")
#: How many scores the decomposition holds at once, unless that takes more than `MAX_BLOCKS`.
BLOCK_SCORES = 1 << 19
MAX_BLOCKS = 128
#: Sums of a few positions then fit an i32.
MAX_POSITION = 1 << 29


@frozen
class Attention(Composite):
    """`softmax(scale * query @ key.T) @ value` for each head, over the keys that a query sees.

    | Operand | Type | |
    |---|---|---|
    | query | `[batch, heads, queries, depth]` | |
    | key | `[batch, key heads, keys, depth]` | Each serves a run of `heads / key heads` heads |
    | value | `[batch, key heads, keys, width]` | The result is `[batch, heads, queries, width]` |
    | mask | bool `[batch, heads, queries, keys]` | Where false, the score becomes `mask_fill` |
    | bias | float, likewise | Added to the score. Any axis of these two may have size 1 |
    | lengths | i32 `[batch]` | Keys and values from here on are unseen, and may hold anything |
    | offsets | i32 `[batch]` | Added to `offset` |
    | pages | i32 `[batch, n]` | Clamped indices of the first axis of key and value, end to end |

    The last five are there only if `extras` names them. A score is scaled, capped, masked and
    biased, in that order. Query `i` stands at the position of key `offset + i`. With no keys, or a
    length of 0, the result is zeros. Whether a NaN or an infinity in a value short of the length
    reaches a query that gives it no weight is left open.
    """

    scale: float = field(converter=float)
    extras: tuple[str, ...] = field(default=(), converter=tuple[str, ...])
    #: A query sees no key after its own position.
    causal: bool = field(default=False, converter=bool)
    offset: int = 0
    #: A query sees at most so many keys before its own position, and so many after.
    left_window: int | None = field(default=None, converter=optional(int))
    right_window: int | None = field(default=None, converter=optional(int))
    #: If not zero, a score `s` becomes `soft_cap * tanh(s / soft_cap)`.
    soft_cap: float = field(default=0.0, converter=float)
    mask_fill: float = field(default=-math.inf, converter=float)
    #: Whether a query whose scores are all minus infinity gives zeros. If not, it gives NaN.
    zero_masked_rows: bool = field(default=False, converter=bool)
    #: Whether any other query whose weights are NaN does too, as in PyTorch's ONNX exports.
    zero_nan_rows: bool = field(default=False, converter=bool)

    def on(self, build: Builder, **operands: Value | None) -> Value:
        """Apply it to operands by name, with `extras` set to those that are not None."""
        op, ordered = self.taking(operands)
        return build.apply(op, *ordered)

    def taking(self, operands: Mapping[str, Value | None]) -> tuple[Attention, list[Value]]:
        """The op that takes these operands, and they in its order."""
        given = {name: value for name, value in operands.items() if value is not None}
        op = evolve(self, extras=[name for name in _OPTIONAL if name in given])
        ordered = [given.pop(name) for name in (*_REQUIRED, *op.extras)]
        op.require(not given, (), "inputs", f"it has no operand named {', '.join(given)}")
        return op, ordered

    def named(self, operands: Sequence[T]) -> dict[str, T]:
        """A node's operands, or their types or arrays, by name."""
        return dict(zip((*_REQUIRED, *self.extras), operands, strict=True))

    @property
    def lookahead(self) -> int | None:
        """How many keys after its own position a query sees, if there is a limit."""
        return 0 if self.causal else self.right_window

    @property
    def uses_positions(self) -> bool:
        return self.lookahead is not None or self.left_window is not None

    def fill_in(self, element: ElementType) -> float:
        """`mask_fill` in a type. A finite one stays so, or a masked row would turn to NaN."""
        least = float(ml_dtypes.finfo(element.dtype).min)
        return max(self.mask_fill, least) if math.isfinite(self.mask_fill) else self.mask_fill

    def key_count(self, *operands: TensorType) -> int:
        given = self.named(operands)
        return given["key"].shape[2] * (given["pages"].shape[1] if "pages" in given else 1)

    def result_type(self, *operands: TensorType) -> TensorType:
        def require(holds: bool, subject: str, problem: str) -> None:
            self.require(holds, operands, subject, problem)

        in_order = self.extras == tuple(name for name in _OPTIONAL if name in self.extras)
        require(in_order, "extras", f"extras must be some of {', '.join(_OPTIONAL)}, in that order")
        count = len(_REQUIRED) + len(self.extras)
        require(len(operands) == count, "inputs", f"it takes {count} operands")
        windows = [each for each in (self.left_window, self.right_window) if each is not None]
        near = all(0 <= each <= MAX_POSITION for each in (*windows, abs(self.offset)))
        require(near, "window", "a window must not be negative, nor it or the offset above 2**29")
        require(
            0 <= self.soft_cap < math.inf, "soft_cap", "the cap must be finite and not negative"
        )

        given = self.named(operands)
        query, key, value = operands[:3]
        require(query.rank == key.rank == value.rank == 4, "rank", "the first three need four axes")
        alike = query.element.is_float and query.element == key.element == value.element
        require(alike, "elements", "query, key and value must have one float type")
        batch, heads, queries, depth = query.shape
        require(key.shape[3] == depth, "depth", "query and key must have one depth")
        require(key.shape[:3] == value.shape[:3], "value", "each key must have a value")
        grouped = key.shape[1] > 0 and heads % key.shape[1] == 0
        require(grouped, "heads", "the key's heads must divide the query's")
        if pages := given.get("pages"):
            fits = pages.element == I32 and pages.rank == 2 and pages.shape[0] == batch
            require(
                fits and key.shape[0] > 0, "pages", "pages must be i32 [batch, n], of some page"
            )
        else:
            require(key.shape[0] == batch, "batch", "query and key must have one batch size")
        scores = (batch, heads, queries, self.key_count(*operands))
        for name, kind in (("mask", "bool"), ("bias", "float")):
            if each := given.get(name):
                fits = getattr(each.element, f"is_{kind}") and _stretches(each.shape, scores)
                require(fits, name, f"the {name} must be {kind}, and broadcast to {list(scores)}")
        for name in ("lengths", "offsets"):
            fits = name not in given or given[name] == TensorType((batch,), I32)
            require(fits, name, f"{name} must be i32 [batch]")
        return query.with_shape((batch, heads, queries, value.shape[3]))

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        query, key = operands[:2]
        place = self.named(range(len(operands)))
        tables = [place[name] for name in ("mask", "bias") if name in place]
        per_row = [place[name] for name in ("lengths", "offsets", "pages") if name in place]

        def along(axis: int, others: Sequence[int], reads_index: bool = False) -> AxisLoop:
            size = query.shape[axis]
            whole = [at for at in tables if not _is_repeated(operands[at].shape[axis], size)]
            axes = dict.fromkeys((0, *others, *whole), axis)
            return AxisLoop(axes, axis, reads_index=reads_index)

        return [
            along(0, per_row if "pages" in place else [1, 2, *per_row]),
            *([along(1, [1, 2])] if query.shape[1] == key.shape[1] else []),
            along(2, [], self.uses_positions),
            AxisLoop({2: 3}, 3),
        ]

    def evaluate(self, *operands: Array) -> Array:
        """Narrow floats are computed in f32, and rounded once."""
        element = element_type(operands[0].dtype)
        factors = [convert(each, F32) if element.bits < 32 else each for each in operands[:3]]
        return convert(super().evaluate(*factors, *operands[3:]), element)

    def decompose(
        self,
        build: Builder,
        *operands: Value,
        block_scores: int = BLOCK_SCORES,
        widens: bool = True,
    ) -> Value:
        """A block of queries at a time, each with about `block_scores` scores.

        If it `widens`, the scores of narrow floats are f32, and the weights are rounded to 16 bits.
        """
        given = self.named(operands)
        element = given["query"].element
        wide = F32 if widens and element.bits < 32 else element
        if widens and element.bits < 16:
            given |= {name: build.convert(given[name], F32) for name in _REQUIRED}
        if pages := given.pop("pages", None):
            given |= {name: _end_to_end(build, given[name], pages) for name in ("key", "value")}
        if lengths := given.get("lengths"):
            # A weight of zero would not hide a NaN.
            is_seen = is_below(build, lengths, given["value"].shape, 2)
            given["value"] = build.select(is_seen, given["value"], 0)

        batch, heads, queries, _ = given["query"].shape
        per_query = max(heads * given["key"].shape[2], 1)
        block_scores = max(block_scores, batch * queries * per_query // MAX_BLOCKS)
        queries_per_block = max(block_scores // per_query, 1)
        rows = []
        for start, stop in spans(batch, max(queries_per_block // max(queries, 1), 1)):
            row = {name: part(build, each, 0, start, stop) for name, each in given.items()}
            blocks = [
                self._block(build, row, first, last, wide)
                for first, last in spans(queries, queries_per_block)
            ]
            rows.append(build.concatenate(blocks, 2))
        result = build.convert(build.concatenate(rows, 0), element)
        if lengths and not (self.zero_masked_rows or self.zero_nan_rows):
            has_keys = build.broadcast_in_dim(build.compare("GT", lengths, 0), result.shape, [0])
            result = build.select(has_keys, result, 0)
        return result

    def _block(
        self, build: Builder, given: Mapping[str, Value], first: int, last: int, wide: ElementType
    ) -> Value:
        """The result for queries `first` up to `last`."""
        block, front = self.cut(build, given, first, last)
        weights = self.weights(build, self.scores(build, block, wide, first, front))
        value, (batch, heads, queries, keys) = block["value"], weights.shape
        rows = (batch, value.shape[1], heads // value.shape[1] * queries, keys)
        mixed = build.matmul(build.reshape(build.convert(weights, value.element), rows), value)
        return build.reshape(mixed, (batch, heads, queries, value.shape[3]))

    def cut(
        self, build: Builder, given: Mapping[str, Value], first: int, last: int
    ) -> tuple[dict[str, Value], int]:
        """What queries `first` up to `last` need of the operands, and where its keys start."""
        keys = given["key"].shape[2]
        front, back = (0, keys) if "offsets" in given else self._seen_keys(first, last, keys)
        ranges = {"query": (first, last), "key": (front, back), "value": (front, back)}
        block = dict(given)
        for name, span in ranges.items():
            block[name] = part(build, given[name], 2, *span)
        for name in (each for each in ("mask", "bias") if each in given):
            block[name] = part(build, part(build, given[name], 2, first, last), 3, front, back)
        return block, front

    def scores(
        self,
        build: Builder,
        given: Mapping[str, Value],
        wide: ElementType,
        first: int = 0,
        front: int = 0,
    ) -> Value:
        """What the softmax takes, for named operands that start at this query and this key."""
        query, key = given["query"], given["key"]
        batch, heads, queries, depth = query.shape
        shape = (batch, heads, queries, key.shape[2])
        # The heads that share a key head are more rows of one product.
        rows = (batch, key.shape[1], heads // key.shape[1] * queries)

        def table(name: str, element: ElementType) -> Value:
            return build.broadcast_to(build.convert(given[name], element), shape)

        # Scores in a narrow float could overflow before they are scaled.
        scales_first = wide.bits < 32 and abs(self.scale) < 1
        query = build.multiply(query, self.scale) if scales_first else query
        product = ops.DotGeneral((0, 1), (0, 1), (3,), (3,), wide)
        scores = build.reshape(
            build.apply(product, build.reshape(query, (*rows, depth)), key), shape
        )
        if self.scale != 1 and not scales_first:
            scores = build.multiply(scores, self.scale)
        if self.soft_cap:
            scores = build.multiply(build.tanh(build.divide(scores, self.soft_cap)), self.soft_cap)
        if "mask" in given:
            scores = build.select(table("mask", BOOL), scores, self.fill_in(wide))
        if "bias" in given:
            scores = build.add(scores, table("bias", wide))
        for is_seen in self._limits(build, given, shape, first, front):
            scores = build.select(is_seen, scores, -math.inf)
        return scores

    def weights(self, build: Builder, scores: Value) -> Value:
        weights, shape = build.apply(Softmax(3), scores), scores.shape
        if self.zero_nan_rows:
            weights = build.select(build.compare("NE", weights, weights), 0, weights)
        elif self.zero_masked_rows:
            is_masked = build.compare("EQ", build.reduce_max(scores, 3), -math.inf)
            weights = build.select(build.broadcast_in_dim(is_masked, shape, (0, 1, 2)), 0, weights)
        return weights

    def _seen_keys(self, first: int, last: int, keys: int) -> tuple[int, int]:
        """The span of keys that a span of queries may see: at least one, if there are any."""
        front = 0 if self.left_window is None else self.offset + first - self.left_window
        back = keys if self.lookahead is None else self.offset + last + self.lookahead
        front = max(min(front, keys - 1), 0)
        return front, min(max(back, front + 1), keys)

    def _limits(
        self,
        build: Builder,
        given: Mapping[str, Value],
        shape: tuple[int, ...],
        first: int,
        front: int,
    ) -> Iterator[Value]:
        """The conditions for a query from `first` on to see a key from `front` on."""
        if lengths := given.get("lengths"):
            yield is_below(build, lengths, shape, 3, front)
        if not self.uses_positions:
            return
        position = build.add(build.iota(shape, I32, 2), self.offset + first - front)
        if offsets := given.get("offsets"):
            near = build.minimum(build.maximum(offsets, -MAX_POSITION), MAX_POSITION)
            position = build.add(position, build.broadcast_in_dim(near, shape, [0]))
        ahead = build.subtract(build.iota(shape, I32, 3), position)
        if self.lookahead is not None:
            yield build.compare("LE", ahead, self.lookahead)
        if self.left_window is not None:
            yield build.compare("GE", ahead, -self.left_window)


def _is_repeated(size: int, whole: int) -> bool:
    """Whether a table's axis is broadcast. It assumes nothing of an open size, which may be 1."""
    return is_same(size, 1) and not is_same(whole, 1)


def _stretches(shape: Sequence[int], whole: Sequence[int]) -> bool:
    return len(shape) == len(whole) and all(
        _is_repeated(x, n) or x == n for x, n in zip(shape, whole)
    )


def spans(count: int, most: int) -> list[tuple[int, int]]:
    """Nearly equal spans, so that the last one is not a sliver."""
    if count <= most:
        return [(0, count)]
    step = math.ceil(count / math.ceil(count / most))
    return [(start, min(start + step, count)) for start in range(0, count, step)]


def part(build: Builder, whole: Value, axis: int, start: int, stop: int) -> Value:
    """An axis of size 1 is broadcast, and stays."""
    return whole if whole.shape[axis] == 1 else build.slice_axis(whole, axis, start, stop)


def is_below(
    build: Builder, lengths: Value, shape: tuple[int, ...], axis: int, start: int = 0
) -> Value:
    index = build.iota(shape, I32, axis)
    limit = build.broadcast_in_dim(lengths, shape, [0])
    return build.compare("LT", build.add(index, start) if start else index, limit)


def _end_to_end(build: Builder, pool: Value, pages: Value) -> Value:
    (batch, count), (total, heads, page, depth) = pages.shape, pool.shape
    rows = build.reshape(pool, (total, heads * page * depth))
    taken = build.apply(ops.Take(), rows, build.reshape(pages, (batch * count,)))
    by_head = build.transpose(
        build.reshape(taken, (batch, count, heads, page * depth)), (0, 2, 1, 3)
    )
    return build.reshape(by_head, (batch, heads, count * page, depth))


@frozen
class RotaryEmbedding(Composite):
    """Operands are (x, cosines, sines). Turns `n` pairs of elements of the last axis of `x`.

    The tables have the rank of `x`, a last axis of `n`, and on any other its size or 1. Pair `i` is
    elements `i` and `n + i`, or if `interleaved` `2 * i` and `2 * i + 1`. Any others are kept.
    """

    arity = 3

    interleaved: bool = field(default=False, converter=bool)

    def result_type(self, x: TensorType, cosines: TensorType, sines: TensorType) -> TensorType:
        given = (x, cosines, sines)
        alike = x.element.is_float and cosines == sines and cosines.element == x.element
        self.require(
            alike, given, "elements", "all must have one float type, and the tables one shape"
        )
        fits = x.rank == sines.rank > 0 and _stretches(sines.shape[:-1], x.shape[:-1])
        self.require(fits, given, "tables", "the tables must broadcast to all but the last axis")
        enough = 2 * sines.shape[-1] <= x.shape[-1]
        self.require(enough, given, "pairs", "there must be two elements for each angle")
        return x

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        x, table, _ = operands
        return [
            AxisLoop(dict.fromkeys((0,) if _is_repeated(*sizes) else (0, 1, 2), axis), axis)
            for axis, sizes in enumerate(zip(table.shape, x.shape[:-1]))
        ]

    def decompose(
        self, build: Builder, x: Value, cosines: Value, sines: Value, *, widens: bool = True
    ) -> Value:
        """If it `widens`, narrow floats are computed in f32."""
        *rows, depth = x.shape
        last, pairs = len(rows), sines.shape[-1]
        if not pairs:
            return x
        wide = F32 if widens and x.element.bits < 32 else x.element
        starts, reach, step = (
            ((0, 1), 2 * pairs - 1, 2) if self.interleaved else ((0, pairs), pairs, 1)
        )
        real, imaginary, cos, sin = (
            build.broadcast_to(build.convert(each, wide), (*rows, pairs))
            for each in (
                *[build.slice_axis(x, last, start, start + reach, step) for start in starts],
                cosines,
                sines,
            )
        )
        turned = [
            build.subtract(build.multiply(real, cos), build.multiply(imaginary, sin)),
            build.add(build.multiply(imaginary, cos), build.multiply(real, sin)),
        ]
        parts = [build.convert(each, x.element) for each in turned]
        if self.interleaved:
            columns = [build.reshape(each, (*rows, pairs, 1)) for each in parts]
            parts = [build.reshape(build.concatenate(columns, last + 1), (*rows, 2 * pairs))]
        if 2 * pairs < depth:
            parts.append(build.slice_axis(x, last, 2 * pairs, depth))
        return build.concatenate(parts, last)
