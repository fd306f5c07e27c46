"""Takes one op at a time through the bridge: on scalars if it is elementwise, or at its shapes."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from xlapy.importers.tensorflow.graphs import Step
from xlapy.importers.tensorflow.translation import ComputedShapeError, translate
from xlapy.importers.tracing.frame import MAX_STATIC_SIZE
from xlapy.importers.tracing.tensor import Tensor, broadcast, read_sizes
from xlapy.ir import Array, Builder, Function, Node, TensorType, ops
from xlapy.ir.sizes import is_open
from xlapy.passes import eliminate_dead_code, flatten_tuples, rewrite
from xlapy.passes.rewrite import Replacement

_ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add AddV2 Angle ApproximateEqual Asin Asinh Atan Atan2 Atanh BitwiseAnd
    BitwiseOr BitwiseXor Cast Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan
    Elu Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Imag Inv Invert
    IsFinite IsInf IsNan LeakyRelu LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot
    LogicalOr Maximum Minimum Mod Mul MulNoNan Ndtri Neg NotEqual Pow Real RealDiv Reciprocal Relu
    Relu6 RightShift Rint Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    Square SquaredDifference Sub Tan Tanh TruncateDiv TruncateMod Xdivy Xlog1py Xlogy""".split()  # noqa: SIM905
)
_ON_SIZES = {"FloorDiv": operator.floordiv, "FloorMod": operator.mod}
_NEEDED_INPUT = re.compile(r"Input (\d+) to node")
_formulas: dict[object, Function] = {}


def elementwise(step: Step, *inputs: Tensor) -> Sequence[Tensor] | None:
    """None for any other op."""
    first = inputs[0]
    if step.op in _ON_SIZES and (sizes := _divided(step, *inputs)) is not None:
        return [sizes]
    is_cast = step.op == "Bitcast" and step["type"].bits == first.element.bits
    is_strict = (
        "incompatible_shape_error" not in step.attributes or step["incompatible_shape_error"]
    )
    if not (is_cast or (step.op in _ELEMENTWISE and is_strict)):
        return None
    key = step.op, *[each.SerializeToString() for each in step.attributes.values()]
    if key not in _formulas:
        function = _translated(step, [TensorType((), x.element) for x in inputs], {})
        _formulas[key] = eliminate_dead_code(rewrite(function, [_without_moves]))
    operands = [each.value for each in broadcast(*inputs)]
    return list(map(first.wrap, first.build.inline_at_each(_formulas[key], *operands)))


def _divided(step: Step, *inputs: Tensor) -> Tensor | None:
    """XLA's formula tests signs, which would hide that one size is a quotient of another."""
    frame = inputs[0].build.frame
    if not inputs[0].element.is_integer or any(frame.folded(x.value) is None for x in inputs):
        return None
    dividends, divisors = broadcast(*inputs)
    pairs = list(zip(read_sizes(dividends), read_sizes(divisors)))
    if not any(is_open(a) or is_open(b) for a, b in pairs) or not all(b > 0 for _, b in pairs):
        return None
    return dividends.like(np.array([_ON_SIZES[step.op](*x) for x in pairs])).reshape(
        dividends.shape
    )


def _without_moves(node: Node, _: Builder) -> Replacement:
    is_move = isinstance(node.op, ops.Reshape | ops.BroadcastInDim)
    return node.operands[0] if is_move and node.operands[0].type == node.type else None


def at_fixed_shapes(step: Step, *inputs: Tensor) -> Sequence[Tensor]:
    """The program is then right only for these shapes, and for the values that XLA must know."""
    build, types = inputs[0].build, [TensorType(map(int, x.shape), x.element) for x in inputs]
    small = [at for at, type_ in enumerate(types) if type_.size <= MAX_STATIC_SIZE]
    known = {
        at: inputs[at].known() for at in small if build.frame.folded(inputs[at].value) is not None
    }
    while True:
        try:
            function = _translated(step, types, known)
            return list(map(inputs[0].wrap, build.inline(function, *[x.value for x in inputs])))
        except ComputedShapeError as error:
            named = {int(each) for each in _NEEDED_INPUT.findall(str(error))}
            needed = (named or {at for at in small if types[at].element.is_integer}) - known.keys()
            if not needed:
                raise
            known |= {at: inputs[at].known() for at in sorted(needed)}


def _translated(step: Step, types: Sequence[TensorType], known: Mapping[int, Array]) -> Function:
    def body(*tensors: Any) -> list[Any]:
        graph = tf.compat.v1.get_default_graph()
        return list(graph.create_op(step.op, tensors, attrs=dict(step.attributes)).outputs)

    whole = flatten_tuples(translate(step.op, body, types, known).function)
    # Without their locations, its nodes take that of the step.
    build = Builder()
    values = {each: build.parameter(each.type) for each in whole.parameters}
    for node in whole.nodes:
        values.update(
            zip(node.results, build.apply_all(node.op, *map(values.__getitem__, node.operands)))
        )
    return build.finish(*[values[each] for each in whole.results])
