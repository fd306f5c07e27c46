"""Non-maximum suppression. Each box that is kept costs a few passes over one class's scores."""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.importers.onnx.operators.registry import operator
from xlapy.importers.tracing.loops import blank_table, repeat, repeat_while, row, with_row
from xlapy.importers.tracing.selection import coordinates
from xlapy.importers.tracing.tensor import Tensor, read_sizes, require, where
from xlapy.ir import I32, I64
from xlapy.ir.sizes import is_same, maximum, minimum
from xlapy.passes.lowering.sort import total_order_rank

#: The rank of a box that is no longer a candidate.
_OUT = I32.integer_range[0]


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    threshold: Tensor | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    require(center_point_box in (0, 1), "center_point_box must be 0 or 1")
    require(boxes.rank == scores.rank == 3, "the boxes and the scores must have 3 axes")
    batch, classes, length = scores.shape
    problem = f"scores of shape {list(scores.shape)} need boxes of shape {[batch, length, 4]}"
    require(boxes.shape == (batch, length, 4), problem)
    limit, tolerated = _scalar(most, scores.like(0, I64)), _scalar(overlap, scores.like(0))
    ((tolerated >= 0) & (tolerated <= 1)).check("iou_threshold must be from 0 to 1", tolerated)
    frame, quota = scores.build.frame, limit.clip(0, length).to(I32)
    allowed = length if frame.folded(limit.value) is None else maximum(read_sizes(limit)[0], 0)
    bound = batch * classes * minimum(allowed, length)
    zero, edges = scores.like(0, I32), _edges(boxes.widened(), center_point_box)
    if is_same(bound, 0):
        return scores.like(0, I64).broadcast_to((0, 3))

    # The state is the flat positions in `scores` that are kept so far, and their count.
    def for_image(image: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
        own_edges, own_scores = [row(x, image) for x in edges], row(scores, image)

        def for_class(kind: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
            ranks = _ranks(row(own_scores, kind).widened(), threshold)
            offset, end = (image * classes + kind) * length, state[1] + quota

            def has_more(_: Tensor, held: Sequence[Tensor]) -> Tensor:
                return (held[1] < end) & (held[3] > _OUT)

            def keep_best(_: Tensor, held: Sequence[Tensor]) -> list[Tensor]:
                kept, count, ranks, best = held
                places = ranks.positions(0, I32)
                place = where(ranks.equals(best), places, length).min([0], keep=False)
                is_out = _overlaps(own_edges, place, tolerated.widened()) | places.equals(place)
                ranks = where(is_out, _OUT, ranks)
                kept = with_row(kept, count, offset + place)
                return [kept, count + 1, ranks, ranks.max([0], keep=False)]

            start = [*state, ranks, ranks.max([0], keep=False)]
            return repeat_while(has_more, start, keep_best)[:2]

        return repeat(classes, state, for_class)

    kept, count = repeat(batch, [blank_table(zero, bound), zero], for_image)
    kept = kept.slice(0, 0, frame.count(count.value, bound))
    return coordinates(kept, scores.shape, axis=1).to(I64)


def _scalar(given: Tensor | None, default: Tensor) -> Tensor:
    return default if given is None or not given.size else given.flatten().at(0, 0)


def _ranks(scores: Tensor, threshold: Tensor | None) -> Tensor:
    """Integers in the order of the scores, so that minus infinity can still be a candidate."""
    scores = where(scores.equals(0), 0, scores)
    ranks = scores.wrap(total_order_rank(scores.build, scores.value))
    if threshold is None or not threshold.size:
        return ranks
    return where(scores > _scalar(threshold, scores).widened(), ranks, _OUT)


def _edges(boxes: Tensor, is_centred: int) -> list[Tensor]:
    """The low edges along two axes, the high edges, and the area."""
    a, b, c, d = (boxes.at(2, at) for at in range(4))
    if is_centred:
        edges = [a - c / 2, b - d / 2, a + c / 2, b + d / 2]
    else:
        edges = [a.minimum(c), b.minimum(d), a.maximum(c), b.maximum(d)]
    return [*edges, (edges[2] - edges[0]) * (edges[3] - edges[1])]


def _overlaps(edges: Sequence[Tensor], place: Tensor, tolerated: Tensor) -> Tensor:
    """Whether each box's intersection over union with the box at `place` is too great."""
    own = [row(each, place) for each in edges]
    height, width = (edges[x + 2].minimum(own[x + 2]) - edges[x].maximum(own[x]) for x in (0, 1))
    shared = height * width
    return (height > 0) & (width > 0) & (shared / (edges[4] + own[4] - shared) > tolerated)
