"""Rearrangements by position that several frameworks have."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from xlapy.importers.tracing.tensor import Tensor, require
from xlapy.ir import I64, ops


def tile(x: Tensor, counts: Sequence[int]) -> Tensor:
    pairs = list(zip(counts, x.shape, strict=True))
    spread = ops.BroadcastInDim(itertools.chain(*pairs), range(1, 2 * x.rank, 2))
    return x.op(spread).reshape(map(math.prod, pairs))


def split_by_sizes(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    length = x.shape[x.axis(axis)]
    require(sum(sizes) == length, f"the sizes {list(sizes)} do not add up to {length}")
    edges = itertools.accumulate(sizes, initial=0)
    return [x.slice(axis, start, limit) for start, limit in itertools.pairwise(edges)]


def diagonal_numbers(x: Tensor) -> Tensor:
    """For each element of the matrices, how far it is to the right of the main diagonal."""
    return x.positions(-1, I64) - x.positions(-2, I64)
