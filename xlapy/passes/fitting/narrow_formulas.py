"""Formulas that stay in f16 or bf16, for a narrowed model on a device that has nothing wider.

The usual lowerings compute in f32. These round at every step, so they are only for `precision=`.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import ml_dtypes

from xlapy.ir import BF16, F16, Builder, Node, Op, Value, ops
from xlapy.passes.rewrite import Rule

#: A sum of this many numbers, none above 1, is finite in f16.
_SAFE_TERMS = 1 << 15


def _spread(build: Builder, folded: Value, like: Value, axis: int) -> Value:
    others = [each for each in range(like.type.rank) if each != axis]
    return build.broadcast_in_dim(folded, like.shape, others)


def _softmax(build: Builder, op: ops.Softmax, x: Value) -> Value:
    weights = build.exp(build.subtract(x, _spread(build, build.reduce_max(x, op.axis), x, op.axis)))
    if (count := x.shape[op.axis]) > _SAFE_TERMS:
        weights = build.multiply(weights, 2.0 ** -math.ceil(math.log2(count / _SAFE_TERMS)))
    return build.divide(weights, _spread(build, build.reduce_sum(weights, op.axis), x, op.axis))


def _row_norm(build: Builder, op: ops.LayerNorm | ops.RmsNorm, x: Value) -> Value | None:
    """Each row is divided by its peak before it is summed or squared, so that nothing overflows."""
    last, count = x.type.rank - 1, x.shape[-1]
    if count > _SAFE_TERMS or op.epsilon < 0:
        return None
    guard = math.sqrt(op.epsilon)
    least = max(guard, float(ml_dtypes.finfo(x.type.dtype).smallest_normal))

    def normalised(rows: Value) -> tuple[Value, Value]:
        peak = build.maximum(build.reduce_max(build.maximum(rows, build.negate(rows)), last), least)
        return build.divide(rows, _spread(build, peak, x, last)), peak

    def mean_of(rows: Value) -> Value:
        return build.divide(build.reduce_sum(rows, last), count)

    centred, peak = normalised(x)
    if isinstance(op, ops.LayerNorm):
        mean = build.multiply(mean_of(centred), peak)
        centred, peak = normalised(build.subtract(x, _spread(build, mean, x, last)))
    margin = build.divide(guard, peak)
    variance = build.add(mean_of(build.multiply(centred, centred)), build.multiply(margin, margin))
    deviation = build.maximum(build.sqrt(variance), 2.0**-12)
    return build.divide(centred, _spread(build, deviation, x, last))


def _gelu_by_erf(build: Builder, op: ops.Gelu, x: Value) -> Value | None:
    if op.approximate:
        return None
    erf = build.apply(ops.Erf(), build.multiply(x, math.sqrt(0.5)))
    return build.multiply(build.multiply(x, 0.5), build.add(erf, 1))


def _gelu_by_tanh(build: Builder, op: ops.Gelu, x: Value) -> Value:
    """The two kinds of gelu differ by less than these types resolve near 1."""
    return ops.Gelu(approximate=True).formula(build, x)


def _corrected(build: Builder, x: Value, rounded: Value, rough: Value, ratio: Value) -> Value:
    """Kahan's way: near 0, `ratio` takes out what was lost in `rounded`, which is near 1."""
    is_near = build.and_(build.compare("GT", rounded, 0.25), build.compare("LT", rounded, 4))
    refined = build.select(is_near, build.multiply(x, ratio), rough)
    return build.select(build.compare("EQ", rounded, 1), x, refined)


def _expm1(build: Builder, op: Op, x: Value) -> Value:
    rough = build.subtract(grown := build.exp(x), 1)
    return _corrected(build, x, grown, rough, build.divide(rough, build.log(grown)))


def _log1p(build: Builder, op: Op, x: Value) -> Value:
    rough = build.log(grown := build.add(x, 1))
    return _corrected(build, x, grown, rough, build.divide(rough, build.subtract(grown, 1)))


def _tanh(build: Builder, op: Op, x: Value) -> Value:
    grown = build.apply(ops.Expm1(), build.multiply(build.minimum(x, 5), 2))
    return build.divide(grown, build.add(grown, 2))


def _logistic(build: Builder, op: Op, x: Value) -> Value:
    return build.divide(1, build.add(build.exp(build.negate(x)), 1))


def _rsqrt(build: Builder, op: Op, x: Value) -> Value:
    return build.divide(1, build.sqrt(x))


def _rule(kind: type[Op], formula: Callable[..., Value | None]) -> Rule:
    def in_the_narrow_type(node: Node, build: Builder) -> Value | None:
        applies = isinstance(node.op, kind) and node.elements in ({F16}, {BF16})
        return formula(build, node.op, *node.operands) if applies and node.type.size else None

    return in_the_narrow_type


NARROW_FORMULAS = (
    _rule(ops.Softmax, _softmax),
    _rule(ops.LayerNorm, _row_norm),
    _rule(ops.RmsNorm, _row_norm),
    _rule(ops.Gelu, _gelu_by_erf),
    _rule(ops.Gelu, _gelu_by_tanh),
    _rule(ops.Expm1, _expm1),
    _rule(ops.Log1p, _log1p),
    _rule(ops.Tanh, _tanh),
    _rule(ops.Logistic, _logistic),
    _rule(ops.Rsqrt, _rsqrt),
)
