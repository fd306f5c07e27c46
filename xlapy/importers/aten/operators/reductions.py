"""Sums, extrema, moments and norms over axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from xlapy.importers.aten.operators.conversions import conjugate, convert
from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.arithmetic import is_nan
from xlapy.importers.tracing.reductions import position_of, shifted_log_sum_exp
from xlapy.importers.tracing.tensor import Tensor, require, where
from xlapy.ir import BOOL, F64, I64, U64, ops
from xlapy.ir.sizes import range_of

Dims: TypeAlias = "int | Sequence[int] | None"
#: From a tensor, its axes to fold and whether to keep them.
_Fold: TypeAlias = Callable[[Tensor, list[int], bool], Tensor]


def axes_of(x: Tensor, dims: Dims) -> list[int]:
    """None or an empty list means all. A tensor of rank 0 takes 0 and -1, and has none."""
    listed = [dims] if isinstance(dims, int) else dims
    return [x.axis(dim) for dim in listed] if listed and x.rank else list(range(x.rank))


def _kept(result: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    """For a result that still has the folded axes."""
    return result.reshape(n for axis, n in enumerate(result.shape) if keep or axis not in axes)


def _count(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.like(math.prod(x.shape[axis] for axis in axes), x.element.real)


def _mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return x.sum(axes, keep) / _count(x, axes).to(x.element)


def _of_some(fold: _Fold) -> _Fold:
    """For a fold that has no value for no elements. Their count may come from data."""

    def checked(x: Tensor, axes: list[int], keep: bool) -> Tensor:
        if range_of(count := math.prod(x.shape[axis] for axis in axes))[0] < 1:
            (x.like(count, I64) > 0).check("there must be an element to choose")
        return fold(x, axes, keep)

    return checked


def _log_sum_exp(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if not x.element.is_complex:
        return _kept(shifted_log_sum_exp(x, axes), axes, keep)
    peak = x.real().max(axes)
    shift = where(abs(peak) < math.inf, peak, 0).to(x.element)
    return _kept((x - shift).exp().sum(axes).log() + shift, axes, keep)


#: Each converts its operand to the result's type first.
_FOLDS: dict[tuple[str, ...], _Fold] = {
    ("sum", "prims.sum"): Tensor.sum,
    ("prod", "prims.prod"): lambda x, axes, keep: x.reduce(ops.Multiply(), 1, axes, keep),
    ("amax", "max.default", "prims.amax"): _of_some(Tensor.max),
    ("amin", "min.default", "prims.amin"): _of_some(Tensor.min),
    ("prims.xor_sum",): lambda x, axes, keep: x.reduce(ops.Xor(), 0, axes, keep),
    ("mean",): _mean,
    ("nansum",): lambda x, axes, keep: where(is_nan(x), 0, x).sum(axes, keep),
    ("logsumexp",): _log_sum_exp,
}


def _folding(fold: _Fold) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor, dims: Dims = None, keep: bool = False, *, output_dtype: Any = None, node: Call
    ) -> Tensor:
        return fold(convert(x, node.element).widened(), axes_of(x, dims), keep)

    return reduce


for _names, _fold in _FOLDS.items():
    aten(*_names)(_folding(_fold))


@aten("any", "_is_any_true")
def any_of(x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
    """Here an empty list means no axes."""
    axes = [] if dims in ([], ()) else axes_of(x, dims)
    return convert(x, BOOL).reduce(ops.Or(), False, axes, keep)


@aten("all", "_is_all_true")
def all_of(x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
    return ~any_of(~convert(x, BOOL), dims, keep)


@aten("count_nonzero")
def count_nonzero(x: Tensor, dims: Dims) -> Tensor:
    return convert(x, BOOL).to(I64).sum(axes_of(x, dims), False)


@aten("hash_tensor")
def hash_of(x: Tensor, dims: Dims, *, keepdim: bool, mode: int) -> Tensor:
    """The exclusive or of the elements' bits, as 64-bit numbers."""
    require(mode == 0, f"there is no mode {mode}")
    bits = x.to(F64).op(ops.Bitcast(U64)) if x.element.is_float else x.to(U64)
    return bits.reduce(ops.Xor(), 0, axes_of(x, dims), keepdim)


def _register_extremum(name: str, fold: _Fold) -> None:
    @aten(f"{name}.dim")
    def with_position(x: Tensor, dim: int, keep: bool) -> tuple[Tensor, Tensor]:
        if not x.rank:
            return x, x.like(0, I64)
        axes = axes_of(x, dim)
        best = fold(x, axes, True)
        return _kept(best, axes, keep), position_of(best, x, axes[0], keep)

    @aten(f"arg{name}")
    def position(x: Tensor, dim: int | None, keep: bool) -> Tensor:
        if dim is None:
            return with_position(x.flatten(), 0, False)[1].reshape([1] * (x.rank * keep))
        return with_position(x, dim, keep)[1]


_register_extremum("max", _of_some(Tensor.max))
_register_extremum("min", _of_some(Tensor.min))


@aten("var_mean.correction")
def variance_and_mean(
    x: Tensor, dims: Dims, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    x, axes = x.widened(), axes_of(x, dims)
    mean = _mean(x, axes, True)
    squares = ((x - mean) * conjugate(x - mean)).real().sum(axes, keepdim)
    lost = squares.like(1 if correction is None else correction).to(squares.element)
    return squares / (_count(x, axes) - lost).maximum(0), _kept(mean, axes, keepdim)


@aten("std_mean.correction")
def deviation_and_mean(
    x: Tensor, dims: Dims, *, correction: Any, keepdim: bool
) -> tuple[Tensor, Tensor]:
    variance, mean = variance_and_mean(x, dims, correction=correction, keepdim=keepdim)
    return variance.sqrt(), mean


@aten("var.correction")
def variance(x: Tensor, dims: Dims, *, correction: Any, keepdim: bool) -> Tensor:
    return variance_and_mean(x, dims, correction=correction, keepdim=keepdim)[0]


@aten("std.correction")
def deviation(x: Tensor, dims: Dims, *, correction: Any, keepdim: bool) -> Tensor:
    return variance(x, dims, correction=correction, keepdim=keepdim).sqrt()


@aten("linalg_vector_norm")
def vector_norm(
    x: Tensor, order: Any, dims: Dims = None, keep: bool = False, *, node: Call
) -> Tensor:
    axes = axes_of(x, dims)
    # A `dtype` can only widen.
    size = abs(x if x.element.is_complex else x.to(node.element)).to(node.element).widened()
    order = order.known().item() if isinstance(order, Tensor) else order
    if math.isinf(order):
        return size.reduce(ops.Maximum(), 0, axes, keep) if order > 0 else size.min(axes, keep)
    if order in (0, 1):
        return (size if order else size.differs(0).to(size.element)).sum(axes, keep)
    if order == 2:
        return (size * size).sum(axes, keep).sqrt()
    return size.apply(ops.Power(), order).sum(axes, keep).apply(ops.Power(), 1 / order)
