"""Operators of `ai.onnx.ml`, the domain of classical machine learning."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from xlapy.importers.onnx.operators.indexing import gather_elements
from xlapy.importers.onnx.operators.registry import operator
from xlapy.importers.tracing.indexing import check_range
from xlapy.importers.tracing.loops import repeat
from xlapy.importers.tracing.tensor import Tensor, require, where
from xlapy.ir import I32, Array, ops

#: How a feature can stand to a node's threshold. A member of a node's set counts as equal.
_LESS, _EQUAL, _GREATER, _MISSING = range(4)
#: For each of ONNX's modes, whether each of those takes the true branch.
_IS_TRUE = np.array(
    [
        (True, True, False, False),  # <=
        (True, False, False, False),  # <
        (False, True, True, False),  # >=
        (False, False, True, False),  # >
        (False, True, False, False),  # ==
        (True, False, True, True),  # !=
        (False, True, False, False),  # in
    ]
)
_MEMBER = 6
_AVERAGE, _SUM, _MIN, _MAX = range(4)


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    check_range(indices, "an index", 0, x.shape[-1] - 1)
    return (x.unsqueeze(0) if x.rank == 1 else x).take(-1, indices.flatten())


@operator("ai.onnx.ml.Binarizer")
def binarizer(x: Tensor, *, threshold: float) -> Tensor:
    return (x > (threshold if x.element.is_float else math.floor(threshold))).to(x.element)


def _softmax_of_nonzero(scores: Tensor) -> Tensor:
    weights = where(abs(scores) > 1e-7, (scores - scores.max([1])).exp(), 0)
    return weights / weights.sum([1])


_TRANSFORMS: Sequence[Callable[[Tensor], Tensor]] = (
    lambda scores: scores,
    lambda scores: scores.op(ops.Softmax(1)),
    Tensor.sigmoid,
    _softmax_of_nonzero,
    lambda scores: (2 * scores - 1).apply(ops.ErfInv()) * math.sqrt(2),
)


def _below(name: str, values: Sequence[int] | Array | int, limit: int | Array) -> Array:
    array = np.asarray(values, np.int64)
    require(np.all((array >= 0) & (array < limit)), f"{name} has a value that is out of range")
    return array


def _depth(branches: Array) -> int:
    """The most steps from any node to a leaf. An index past the last node is a leaf."""
    depth, ends = 0, np.arange(len(branches) + 1) == len(branches)
    children = np.minimum(branches, len(branches))
    while not ends.all():
        further = ends[children].all(1)
        require((further != ends[:-1]).any(), "a tree has a cycle")
        depth, ends[:-1] = depth + 1, further
    return depth


def _sets(members: Array | None, count: int) -> Array:
    """A row for each set, filled up with NaN. The first row is for the nodes that have none."""
    listed = np.zeros(0) if members is None else members
    ends = np.flatnonzero(np.isnan(listed))
    require(len(ends) == count, "membership_values must hold one set for each node that tests one")
    rows = np.split(listed, ends + 1)[:count]
    table = np.full((1 + count, max(map(len, rows), default=0)), np.nan)
    for padded, row in zip(table[1:], rows):
        padded[: len(row)] = row
    return table


@operator("ai.onnx.ml.TreeEnsemble", ignored=("nodes_hitrates",))
def tree_ensemble(
    x: Tensor,
    *,
    tree_roots: Sequence[int],
    nodes_modes: Array,
    nodes_featureids: Sequence[int],
    nodes_splits: Array,
    nodes_truenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_falseleafs: Sequence[int],
    leaf_targetids: Sequence[int],
    leaf_weights: Array,
    aggregate_function: int,
    post_transform: int,
    n_targets: int = 1,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    membership_values: Array | None = None,
) -> Tensor:
    """Every row walks down every tree at once, a level in each step, and waits at its leaf."""
    require(x.rank == 2, "the input must be [rows, features]")
    modes = _below("nodes_modes", nodes_modes, len(_IS_TRUE))
    count, leaves = len(modes), len(leaf_targetids)
    fits = len(nodes_featureids) == len(nodes_splits) == len(nodes_truenodeids) == count
    require(fits and len(leaf_weights) == leaves, "the nodes' or leaves' lists differ in length")
    _below("aggregate_function", aggregate_function, _MAX + 1)
    transform = _TRANSFORMS[int(_below("post_transform", post_transform, len(_TRANSFORMS)))]
    is_leaf = np.array([nodes_falseleafs, nodes_trueleafs], bool).T
    children = np.transpose([nodes_falsenodeids, nodes_truenodeids])
    # The leaves are numbered after the nodes.
    branches = _below("a branch", children, np.where(is_leaf, leaves, count)) + count * is_leaf
    is_true = _IS_TRUE[modes]
    is_true[:, _MISSING] |= np.array(nodes_missing_value_tracks_true or False, bool)
    successors = x.like(np.where(is_true, branches[:, 1:], branches[:, :1]).ravel(), I32)
    features = _below("nodes_featureids", nodes_featureids, np.iinfo(np.int32).max)
    require(int(features.max()) < x.shape[1], f"the trees read feature {features.max()}, past X")
    wide, has_set = x.widened(), modes == _MEMBER
    thresholds = wide.like(np.where(has_set, np.nan, nodes_splits))
    sets = _sets(membership_values, int(has_set.sum()))

    def descend(_: Tensor, held: Sequence[Tensor]) -> list[Tensor]:
        (at,) = held
        value = gather_elements(wide, at.like(features).take(0, at), axis=1)
        threshold = thresholds.take(0, at)
        is_equal = value.equals(threshold)
        if sets.size:
            members = wide.like(sets).take(0, at.like(has_set.cumsum() * has_set).take(0, at))
            is_equal |= members.equals(value.unsqueeze(2)).reduce(ops.Or(), False, [2], False)
        order = where(is_equal, _EQUAL, where(value > threshold, at.like(_GREATER), _LESS))
        order = where(value.equals(value), order, _MISSING)
        return [where(at < count, successors.take(0, at * _IS_TRUE.shape[1] + order), at)]

    roots = x.like(_below("tree_roots", tree_roots, count), I32)
    start = roots.broadcast_to((x.shape[0], roots.size))
    leaf = (repeat(_depth(branches), [start], descend)[0] - count).unsqueeze(1)
    targets = leaf.like(_below("leaf_targetids", leaf_targetids, n_targets)).take(0, leaf)
    is_for = targets.equals(leaf.wrap(x.build.iota((n_targets, 1), I32)))
    weights = wide.like(leaf_weights).take(0, leaf)
    if aggregate_function in (_MIN, _MAX):
        sign = 1 if aggregate_function == _MAX else -1
        best = where(is_for, weights * sign, -math.inf).max([2], False) * sign
        scores = where(is_for.reduce(ops.Or(), False, [2], False), best, 0)
    else:
        scores = where(is_for, weights, 0).sum([2], False)
    return transform(scores / roots.size if aggregate_function == _AVERAGE else scores).to(
        x.element
    )
