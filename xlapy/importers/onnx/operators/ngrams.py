"""`TfIdfVectorizer`, which counts given runs of integer tokens."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from xlapy.errors import UnsupportedError
from xlapy.importers.onnx.operators.indexing import scatter
from xlapy.importers.onnx.operators.registry import choose, operator
from xlapy.importers.tracing.loops import repeat_while
from xlapy.importers.tracing.tensor import Tensor, require
from xlapy.ir import F32, I32, I64, Array


def _occurrences(rows: Tensor, grams: Array, most_skipped: int) -> Tensor:
    """For each gram and each row, how often the gram's tokens stand there at even distances."""
    size, length = grams.shape[1], rows.like(rows.shape[1], I32)
    starts = rows.wrap(rows.build.iota(rows.shape[1:], I32))

    def add(skipped: Tensor, held: Sequence[Tensor]) -> list[Tensor]:
        places = [starts + (skipped + 1) * at for at in range(size)]
        matches = [
            rows.take(1, place).equals(rows.like(tokens).along(0, 3))
            for place, tokens in zip(places, grams.T)
        ]
        found = functools.reduce(Tensor.__and__, matches, places[-1] < length)
        return [held[0] + found.to(I32).sum([2], False)]

    none = [length.like(0).broadcast_to((len(grams), rows.shape[0]))]
    if size == 1 or not most_skipped:
        return add(length.like(0), none)[0]
    distances = length.minimum(min(most_skipped + 1, np.iinfo(np.int32).max))
    return repeat_while(lambda skipped, _: skipped < distances, none, add)[0]


@operator("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Tensor,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    if pool_strings:
        raise UnsupportedError("string tensors are not supported")
    choose("mode", mode, dict.fromkeys(("TF", "IDF", "TFIDF")))
    require(x.rank <= 2 and x.element.is_integer, "the input must be one or more rows of integers")
    require(min(max_skip_count, *ngram_indexes) >= 0, "a skip count or an index is negative")
    sections = np.split(np.array(pool_int64s, np.int64), ngram_counts)[1:]
    pools = [tokens.reshape(-1, size) for size, tokens in enumerate(sections, 1)]
    ends = np.cumsum([len(grams) for grams in pools])
    require(ends[-1] == len(ngram_indexes), "ngram_indexes must have one index for each n-gram")
    rows, width = x.to(I64).reshape(x.shape if x.rank == 2 else (1, x.size)), max(ngram_indexes) + 1
    factors = np.array(weights if weights and mode != "TF" else [1] * len(ngram_indexes))
    require(len(factors) == len(ngram_indexes), "weights must have one number for each n-gram")
    total = present = x.like(0, F32).broadcast_to((width, rows.shape[0]))
    for grams, columns, factor in zip(
        pools, np.split(np.array(ngram_indexes), ends), np.split(factors, ends)
    ):
        is_wanted = min_gram_length <= grams.shape[1] <= max_gram_length
        if is_wanted and len(grams) and rows.shape[1] > 0:
            found = _occurrences(rows, grams, max_skip_count).to(F32)
            places = rows.like(columns).unsqueeze(1)
            if mode == "IDF":
                found = found.minimum(1)
                present = scatter(present, places, found, "add")
            total = scatter(total, places, found * factor[:, np.newaxis], "add")
    # In that mode a column counts once, even if several n-grams share it.
    y = (total / present.maximum(1) if mode == "IDF" else total).transpose(1, 0)
    return y if x.rank == 2 else y.squeeze(0)
