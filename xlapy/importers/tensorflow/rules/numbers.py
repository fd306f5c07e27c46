"""Products, reductions and normalisations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from xlapy.importers.tensorflow.graphs import Step
from xlapy.importers.tensorflow.rules.registry import rule
from xlapy.importers.tracing.products import einsum, matmul
from xlapy.importers.tracing.tensor import Tensor, integer, ints, require, where
from xlapy.importers.tracing.windows import fold_windows
from xlapy.ir import I32, Op, ops
from xlapy.ir.sizes import maximum

_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int], bool], Tensor]] = {
    **dict.fromkeys(("Any", "Max"), Tensor.max),
    **dict.fromkeys(("All", "Min"), Tensor.min),
    "Mean": Tensor.mean,
    "Prod": lambda x, axes, keep: x.widened().reduce(ops.Multiply(), 1, axes, keep).to(x.element),
    "Sum": Tensor.sum,
}


@rule("AddN")
def _add_all(_: Step, *inputs: Tensor) -> Tensor:
    return reduce(lambda total, each: total.op(ops.Add(), each), inputs)


@rule("BiasAdd")
def _add_bias(step: Step, x: Tensor, bias: Tensor) -> Tensor:
    axis = 1 if step["data_format"] == "NCHW" else x.rank - 1
    require(bias.shape == (x.shape[axis],), "it needs one bias for each channel")
    return x + bias.along(axis, x.rank)


@rule("Select")
def _select(_: Step, holds: Tensor, on_true: Tensor, on_false: Tensor) -> Tensor:
    """A vector chooses whole rows."""
    require(holds.shape == on_true.shape[: holds.rank], "the condition does not fit the choices")
    spread = holds.op(ops.BroadcastInDim(on_true.shape, range(holds.rank)))
    return spread.op(ops.Select(), on_true, on_false)


@rule("MatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matmul(step: Step, *factors: Tensor) -> Tensor | None:
    flags = ("transpose_a", "transpose_b") if step.op == "MatMul" else ("adj_x", "adj_y")
    element = step["Tout" if step.op == "BatchMatMulV3" else "T"]
    if element.is_complex:
        return None
    turned = [x.move_axis(-1, -2) if step[flag] else x for x, flag in zip(factors, flags)]
    return matmul(*[each.to(element) for each in turned])


@rule("Einsum")
def _einsum(step: Step, *inputs: Tensor) -> Tensor | None:
    output = step["equation"].partition("->")[2].replace("...", "")
    return einsum(*inputs, equation=step["equation"]) if len({*output}) == len(output) else None


@rule(*_REDUCTIONS)
def _reduce(step: Step, x: Tensor, axes: Tensor) -> Tensor | None:
    if x.element.is_complex and step.op == "Mean":
        return None
    return _REDUCTIONS[step.op](x, ints(axes), step["keep_dims"])


@rule("ArgMax", "ArgMin")
def _position_of_best(step: Step, x: Tensor, along: Tensor) -> Tensor:
    axis = x.axis(integer(along))
    require(x.shape[axis] > 0, f"axis {axis} is empty")
    best = x.max([axis]) if step.op == "ArgMax" else x.min([axis])
    places = where(x.equals(best), x.positions(axis, I32), x.shape[axis] - 1)
    return places.min([axis], keep=False).to(step["output_type"])


def running(x: Tensor, op: Op, initial: float, axis: int, reverse: bool = False) -> Tensor:
    """Each element folded with all before it, or all after it."""
    sizes = [maximum(size, 1) if each == axis else 1 for each, size in enumerate(x.shape)]
    ones, none, reach = [1] * x.rank, [0] * x.rank, [size - 1 for size in sizes]
    low, high = (none, reach) if reverse else (reach, none)
    return fold_windows(x.widened(), op, initial, sizes, ones, ones, low, high).to(x.element)


@rule("Cumsum", "Cumprod")
def _accumulate(step: Step, x: Tensor, along: Tensor) -> Tensor:
    op, initial = (ops.Add(), 0) if step.op == "Cumsum" else (ops.Multiply(), 1)
    axis, reverse = x.axis(integer(along)), step["reverse"]
    if step["exclusive"]:
        x = x.pad(axis, *((-1, 1) if reverse else (1, -1)), initial)
    return running(x, op, initial, axis, reverse)


@rule("Softmax")
def _softmax(_: Step, x: Tensor) -> Tensor:
    return x.op(ops.Softmax(x.rank - 1))


@rule("LogSoftmax")
def _log_softmax(_: Step, x: Tensor) -> Tensor:
    shifted = x.widened() - x.max([-1]).widened()
    return (shifted - shifted.exp().sum([-1]).log()).to(x.element)


@rule("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(step: Step, logits: Tensor, labels: Tensor) -> list[Tensor]:
    """The loss and its gradient."""
    logs = _log_softmax(step, logits.widened())
    if step.op.startswith("Sparse"):
        require(labels.shape == logs.shape[:1], "it needs one label for each row")
        labels = logs.positions(1, labels.element).equals(labels.unsqueeze(1))
    weights = labels.to(logs.element)
    loss = -where(weights.equals(0), 0, weights * logs).sum([1], keep=False)
    return [each.to(logits.element) for each in (loss, logs.exp() - weights)]


@rule("LRN")
def _local_response_norm(step: Step, x: Tensor) -> Tensor:
    wide, ones, reach = x.widened(), [1] * 4, [0, 0, 0, step["depth_radius"]]
    sizes = [2 * each + 1 for each in reach]
    energy = fold_windows(wide * wide, ops.Add(), 0, sizes, ones, ones, reach, reach)
    base: Tensor = energy * step["alpha"] + step["bias"]
    return (wide * base.apply(ops.Power(), -step["beta"])).to(x.element)


@rule("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def _batch_norm(step: Step, x: Tensor, *statistics: Tensor) -> Tensor:
    axis, wide = step["data_format"].index("C"), x.to(statistics[0].element)
    scale, offset, mean, variance = (each.along(axis, x.rank) for each in statistics)
    if step["is_training"]:
        others = [each for each in range(x.rank) if each != axis]
        mean = wide.mean(others)
        variance = ((wide - mean) * (wide - mean)).mean(others)
    factor: Tensor = scale * (variance + step["epsilon"]).op(ops.Rsqrt())
    return ((wide - mean) * factor + offset).to(x.element)
