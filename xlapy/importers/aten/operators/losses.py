"""The losses that check their inputs or lack a decomposition, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from xlapy.errors import UnsupportedError
from xlapy.importers.aten.operators.products import linear
from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.indexing import check_range, put_along, take_along
from xlapy.importers.tracing.loops import row, scan
from xlapy.importers.tracing.products import matmul
from xlapy.importers.tracing.tensor import Tensor, where
from xlapy.ir import I32, I64, ops

_NONE, _MEAN, _SUM = range(3)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NONE:
        return losses
    return (Tensor.mean if reduction == _MEAN else Tensor.sum)(losses, range(losses.rank), False)


def _class_axis(x: Tensor) -> int:
    return min(x.rank - 1, 1)


def _targets(
    x: Tensor, target: Tensor, weight: Tensor | None, ignored: int | None = None
) -> tuple[Tensor, Tensor]:
    """The classes and their weights, both with an axis of one where `x` has its classes."""
    axis = _class_axis(x)
    target = target.to(I64).reshape((*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    known = target if ignored is None else where(target.equals(ignored), 0, target)
    check_range(known, "a target class", 0, x.shape[axis] - 1)
    weights = x.like(1) if weight is None else weight.to(x.element).flatten().take(0, known)
    return target, weights.broadcast_to(target.shape)


def _is_class(x: Tensor, target: Tensor) -> Tensor:
    return x.positions(_class_axis(x), I32).equals(target.to(I32))


@aten("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    x, axis = x.widened(), _class_axis(x)
    target, weights = _targets(x, target, weight, ignored)
    counts = target.differs(ignored)
    losses = where(counts, -take_along(x, axis, target) * weights, 0)
    if reduction == _NONE and x.rank > 1:
        return losses.squeeze(axis), x.like(0)
    total, total_weight = _reduced(losses, _SUM), _reduced(where(counts, weights, 0), _SUM)
    return total / total_weight if reduction == _MEAN else total, total_weight


@aten("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    x, gradient = x.widened(), gradient.widened()
    target, weights = _targets(x, target, weight, ignored)
    gradient = gradient.reshape(target.shape if reduction == _NONE else ())
    gradient = gradient / total_weight.to(x.element) if reduction == _MEAN else gradient
    return where(_is_class(x, target), where(target.differs(ignored), -gradient * weights, 0), 0)


def _in_chunks(
    x: Tensor, matrix: Tensor, bias: Tensor | None, target: Tensor, shares: Tensor, height: int
) -> list[Tensor]:
    """Each row's cross entropy after a linear layer, times its share, and the sum's gradients.

    Only `height` rows of logits exist at once.
    """
    x, matrix, count = x.widened(), matrix.widened(), (x.shape[0] + height - 1) // height
    chunks = [
        each.pad(0, 0, count * height - x.shape[0]).reshape((count, height, each.shape[1]))
        for each in (x, target, shares)
    ]

    def step(index: Tensor, totals: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        rows, classes, share = (row(each, index) for each in chunks)
        logits = linear(rows, matrix, bias)
        logits -= logits.max([1])
        logs = logits - logits.exp().sum([1]).log()
        slopes = (logs.exp() - _is_class(logs, classes).to(x.element)) * share
        terms = matmul(slopes.transpose(1, 0), rows), slopes.sum([0], keep=False)
        losses = where(share.equals(0), 0, -take_along(logs, 1, classes) * share)
        return list(map(Tensor.__add__, totals, terms)), [losses, matmul(slopes, matrix)]

    zeros = [x.like(0).broadcast_to(shape) for shape in (matrix.shape, matrix.shape[:1])]
    totals, tables = scan(x.build, count, zeros, step)
    losses, of_rows = (each.reshape((count * height, each.shape[2])) for each in tables)
    return [losses.slice(0, 0, x.shape[0]).squeeze(1), of_rows.slice(0, 0, x.shape[0]), *totals]


def _shares(
    x: Tensor, matrix: Tensor, target: Tensor, weight: Tensor | None, ignored: int
) -> tuple[Tensor, Tensor]:
    logits = x.widened().like(0).broadcast_to((x.shape[0], matrix.shape[0]))
    target, weights = _targets(logits, target, weight, ignored)
    return target, where(target.equals(ignored), 0, weights)


@aten("torch_nn._linear_cross_entropy_batch_chunked")
def linear_cross_entropy(
    x: Tensor, matrix: Tensor, target: Tensor, bias: Tensor | None, *rest: Any, node: Call
) -> list[Tensor]:
    """The loss, and the gradients that were asked for. Any other is empty."""
    weight, reduction, ignored, smoothing, height = rest[:5]
    if smoothing or not target.element.is_integer:
        raise UnsupportedError("it takes only class indices, with no smoothing")
    target, shares = _shares(x, matrix, target, weight, ignored)
    total = _reduced(shares, _SUM) if reduction == "mean" else shares.like(1)
    shares = where(shares.equals(0), 0, shares / total)
    losses, *gradients = _in_chunks(x, matrix, bias, target, shares, int(height))
    wanted = zip(gradients, rest[-3:], node.results[1:])
    return [
        where(total.equals(0), math.nan, _reduced(losses, _SUM)),
        *[each if asked else x.like(0).broadcast_to(type_.shape) for each, asked, type_ in wanted],
    ]


@aten("torch_nn._linear_cross_entropy_batch_chunked_no_reduction")
def linear_cross_entropies(
    x: Tensor, matrix: Tensor, target: Tensor, bias: Tensor | None, *rest: Any
) -> Tensor:
    weight, ignored, height = rest[:3]
    if not target.element.is_integer:
        raise UnsupportedError("it takes only class indices")
    return _in_chunks(x, matrix, bias, *_shares(x, matrix, target, weight, ignored), int(height))[0]


@aten("binary_cross_entropy")
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    x, target = x.widened(), target.widened().reshape(x.shape)
    check_range(x, "a probability", 0, 1)
    check_range(target, "a target", 0, 1)
    losses = (target - 1) * (-x).log1p().maximum(-100) - target * x.log().maximum(-100)
    return _reduced(losses if weight is None else losses * weight.to(x.element), reduction)


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape((1, 1, *x.shape)[-2:])


def _per_row(gradient: Tensor, rows: Tensor, reduction: int) -> Tensor:
    """The gradient of each term of a margin loss, which is a mean over the classes."""
    count = rows.size if reduction == _MEAN else rows.shape[1]
    return gradient.widened().reshape((gradient.size, 1)) / count


def _margins(
    rows: Tensor, target: Tensor, margin: float, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """By how much each other class is too close, which is the target, and each row's weight."""
    target, weights = _targets(rows, target, weight)
    excess, is_target = margin - take_along(rows, 1, target) + rows, _is_class(rows, target)
    return where((excess > 0) & ~is_target, excess, 0), is_target, weights


@aten("multi_margin_loss")
def multi_margin_loss(
    x: Tensor,
    target: Tensor,
    power: int,
    margin: float,
    weight: Tensor | None,
    reduction: int,
    *,
    node: Call,
) -> Tensor:
    excess, _, weights = _margins(_as_rows(x.widened()), target, margin, weight)
    terms = (excess if power == 1 else excess * excess) * weights
    return _reduced(terms.mean([1]), reduction).reshape(node.shape)


@aten("multi_margin_loss_backward")
def multi_margin_loss_backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    power: int,
    margin: float,
    weight: Tensor | None,
    reduction: int,
) -> Tensor:
    rows = _as_rows(x.widened())
    excess, is_target, weights = _margins(rows, target, margin, weight)
    slopes = ((excess > 0).to(rows.element) if power == 1 else 2 * excess) * weights
    slopes = where(is_target, -slopes.sum([1]), slopes)
    return (slopes * _per_row(gradient, rows, reduction)).reshape(x.shape)


def _label_margins(rows: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[row, label, class] of how much too close a class is, and the labels as a list and a set."""
    target, classes = target.reshape(rows.shape), rows.shape[1]
    check_range(target, "a target class", -1, classes - 1)
    # A row's labels end at the first negative one.
    is_label = target.positions(1) < where(target < 0, target.positions(1), classes).min([1])
    labels = where(is_label, target, classes)
    members = put_along(rows.like(0).broadcast_to(rows.shape), 1, labels, rows.like(1))
    excess = 1 - take_along(rows, 1, labels).unsqueeze(2) + rows.unsqueeze(1)
    counts = (excess > 0) & is_label.unsqueeze(2) & members.equals(0).unsqueeze(1)
    return where(counts, excess, 0), labels, members


@aten("multilabel_margin_loss_forward")
def multilabel_margin_loss(
    x: Tensor, target: Tensor, reduction: int, *, node: Call
) -> tuple[Tensor, Tensor]:
    rows = _as_rows(x.widened())
    excess, _, members = _label_margins(rows, target)
    losses = _reduced(excess.sum([1, 2]) / rows.shape[1], reduction)
    return losses.reshape(node.shape), members.reshape(target.shape)


@aten("multilabel_margin_loss_backward")
def multilabel_margin_loss_backward(
    gradient: Tensor, x: Tensor, target: Tensor, reduction: int, members: Tensor
) -> Tensor:
    rows = _as_rows(x.widened())
    excess, labels, _ = _label_margins(rows, target)
    hits = (excess > 0).to(rows.element)
    slopes = put_along(hits.sum([1], keep=False), 1, labels, -hits.sum([2], keep=False), ops.Add())
    return (slopes * _per_row(gradient, rows, reduction)).reshape(x.shape)
