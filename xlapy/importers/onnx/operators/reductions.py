"""Reductions, running totals and selection of the greatest."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xlapy.importers.onnx.operators.registry import operator
from xlapy.importers.tracing.reductions import (
    log_sum_exp,
    position_of,
    running,
    shifted_log_sum_exp,
)
from xlapy.importers.tracing.sorting import top_k
from xlapy.importers.tracing.tensor import Ints, Tensor, integer, ints, read_sizes, require, where
from xlapy.ir import F64, Op, Value, ops

_Reduction = Callable[[Tensor, Sequence[int]], Tensor]


def _as_float(x: Tensor) -> Tensor:
    return x if x.element.is_float else x.to(F64)


@operator("Log")
def logarithm(x: Tensor) -> Tensor:
    """A log-softmax that was exported in pieces gets the accuracy of a whole one."""
    total = _through(x.value, ops.Reshape, ops.Convert)
    if isinstance(total.op, ops.Reduce) and isinstance(total.op.combiner, ops.Add):
        terms = _through(total.operands[0], ops.Convert)
        if isinstance(terms.op, ops.Exp):
            exponents = x.wrap(terms.operands[0]).widened()
            return log_sum_exp(exponents, total.op.axes).reshape(x.shape).to(x.element)
    return x.log()


def _through(value: Value, *kinds: type[Op]) -> Value:
    while isinstance(value.op, kinds) and value.operands[0].element.is_float:
        (value,) = value.operands
    return value


def _sum_of_squares(x: Tensor, axes: Sequence[int]) -> Tensor:
    return (x * x).sum(axes)


_REDUCTIONS: dict[str, _Reduction] = {
    "ReduceSum": Tensor.sum,
    "ReduceMean": Tensor.mean,
    "ReduceMax": Tensor.max,
    "ReduceMin": Tensor.min,
    "ReduceProd": lambda x, axes: x.reduce(ops.Multiply(), 1, axes),
    "ReduceSumSquare": _sum_of_squares,
    "ReduceL1": lambda x, axes: where(x < 0, -x, x).sum(axes),
    "ReduceL2": lambda x, axes: _sum_of_squares(_as_float(x), axes).sqrt(),
    "ReduceLogSum": lambda x, axes: _as_float(x).sum(axes).log(),
    "ReduceLogSumExp": lambda x, axes: shifted_log_sum_exp(_as_float(x), axes),
}


def _reducing(rule: _Reduction) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor, axes: Ints | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = [] if axes is None else [x.axis(axis) for axis in ints(axes)]
        chosen = chosen if chosen or noop_with_empty_axes else list(range(x.rank))
        result = rule(x.widened(), chosen).to(x.element)
        kept = [size for axis, size in enumerate(x.shape) if axis not in chosen]
        return result if keepdims else result.reshape(kept)

    return reduce


for _kind, _rule in _REDUCTIONS.items():
    operator(_kind)(_reducing(_rule))


def _checked_position(best: Tensor, x: Tensor, axis: int, keepdims: int, last: int) -> Tensor:
    has_one = x.shape[axis] > 0 or best.size == 0
    require(has_one, f"axis {axis} is empty, so it has no such position")
    return position_of(best, x, axis, keepdims, last)


@operator("ArgMax")
def arg_max(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
    return _checked_position(x.max([axis]), x, axis, keepdims, select_last_index)


@operator("ArgMin")
def arg_min(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
    return _checked_position(x.min([axis]), x, axis, keepdims, select_last_index)


@operator("TopK", ignored=("sorted",))
def best(x: Tensor, k: Tensor | int, *, axis: int, largest: int = 1) -> tuple[Tensor, Tensor]:
    (count,) = read_sizes(k if isinstance(k, Tensor) else [k])
    return top_k(x, count, axis, bool(largest))


def _running(op: Op, initial: int) -> Callable[..., Tensor]:
    def accumulate(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
        along = x.axis(integer(axis))
        if exclusive:
            x = x.pad(along, *((-1, 1) if reverse else (1, -1)), initial)
        return running(x.widened(), op, initial, along, reverse=bool(reverse)).to(x.element)

    return accumulate


operator("CumSum")(_running(ops.Add(), 0))
operator("CumProd")(_running(ops.Multiply(), 1))
