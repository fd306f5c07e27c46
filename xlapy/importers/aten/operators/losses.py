"""The losses that check their inputs or lack a decomposition, and their gradients."""

from __future__ import annotations

from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.indexing import check_range, put_along, take_along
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
