"""Ops that are defined by a formula in other ops, and stay whole until a backend declines them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from attrs import field, frozen

from xlapy.ir import ops
from xlapy.ir.axes import AxisLoop, shared_loops
from xlapy.ir.graph import Function, Value
from xlapy.ir.op import MultiResultOp, Op
from xlapy.ir.ops.control import region_result_types, run_region
from xlapy.ir.types import F32, Array, TensorType, Type

if TYPE_CHECKING:
    from xlapy.ir.builder import Builder


@frozen
class Composite(Op):
    """A subclass gives `result_type` and `decompose(build, *operands)`, its meaning in other ops.

    One with several results also derives from `MultiResultOp`. A vendor's sets its own `dialect`.
    """

    dialect = "xlapy"

    decompose: ClassVar[Callable[..., Any]]

    def decomposition(self, operands: Sequence[Type]) -> Function:
        """What `decompose` builds for operands of these types."""
        from xlapy.ir.builder import Builder  # The builder imports the ops.

        return Builder.trace(operands, self.decompose, self.name)

    def evaluate(self, *operands: Array) -> Any:
        types = [TensorType.of(operand) for operand in operands]
        results = run_region(self.decomposition(types), operands)
        return results if isinstance(self, MultiResultOp) else results[0]


@frozen
class _FloatFormula(Composite):
    """Maps a float tensor to another of its type. Narrow floats are computed in f32."""

    arity = 1

    formula: ClassVar[Callable[..., Value]]

    def result_type(self, operand: TensorType) -> TensorType:
        self.require(operand.element.is_float, (operand,), "I1", "elements must be float")
        return operand

    def decompose(self, build: Builder, operand: Value) -> Value:
        wide = build.convert(operand, F32) if operand.element.bits < 32 else operand
        return build.convert(self.formula(build, wide), operand.element)


@frozen
class Softmax(_FloatFormula):
    axis: int

    def result_type(self, operand: TensorType) -> TensorType:
        self.require(0 <= self.axis < operand.rank, (operand,), "axis", "the axis is out of range")
        return super().result_type(operand)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops((x for x in range(operands[0].rank) if x != self.axis), len(operands))

    def formula(self, build: Builder, logits: Value) -> Value:
        others = [axis for axis in range(logits.type.rank) if axis != self.axis]
        # Shifting by the maximum keeps exp() from overflowing and cancels in the quotient.
        peak = build.broadcast_in_dim(build.reduce_max(logits, self.axis), logits.shape, others)
        weights = build.exp(build.subtract(logits, peak))
        total = build.reduce_sum(weights, self.axis)
        return build.divide(weights, build.broadcast_in_dim(total, logits.shape, others))


@frozen
class LayerNorm(_FloatFormula):
    """`(x - mean) / sqrt(variance + epsilon)` along the last axis, with no scale or bias.

    With `one_pass` the variance is `max(0, mean(x * x) - mean * mean)`, as in Flax. That is the
    same number on paper, but it loses precision when the mean is large.
    """

    epsilon: float = field(converter=float)
    one_pass: bool = False

    def result_type(self, operand: TensorType) -> TensorType:
        self.require(operand.rank > 0, (operand,), "rank", "the operand needs at least one axis")
        return super().result_type(operand)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops(range(operands[0].rank - 1))

    def formula(self, build: Builder, operand: Value) -> Value:
        shape, rows = operand.shape, range(operand.type.rank - 1)

        def mean_of(values: Value) -> Value:
            return build.divide(build.reduce_sum(values, -1), shape[-1])

        mean = mean_of(operand)
        centred = build.subtract(operand, build.broadcast_in_dim(mean, shape, rows))
        if self.one_pass:
            mean_square = mean_of(build.multiply(operand, operand))
            variance = build.maximum(build.subtract(mean_square, build.multiply(mean, mean)), 0)
        else:
            variance = mean_of(build.multiply(centred, centred))
        scale = build.rsqrt(build.add(variance, self.epsilon))
        return build.multiply(centred, build.broadcast_in_dim(scale, shape, rows))


@frozen
class RmsNorm(_FloatFormula):
    """`x / sqrt(mean(x * x) + epsilon)` along the last axis, with no scale."""

    epsilon: float = field(converter=float)

    def result_type(self, operand: TensorType) -> TensorType:
        self.require(operand.rank > 0, (operand,), "rank", "the operand needs at least one axis")
        return super().result_type(operand)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops(range(operands[0].rank - 1))

    def formula(self, build: Builder, x: Value) -> Value:
        mean_square = build.divide(build.reduce_sum(build.multiply(x, x), -1), x.shape[-1])
        scale = build.rsqrt(build.add(mean_square, self.epsilon))
        return build.multiply(x, build.broadcast_in_dim(scale, x.shape, range(x.type.rank - 1)))


@frozen
class Gelu(_FloatFormula):
    """`x` times the normal distribution function at `x`, or that function's tanh approximation."""

    approximate: bool

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops(range(operands[0].rank), len(operands))

    def formula(self, build: Builder, x: Value) -> Value:
        if self.approximate:
            cubic = build.add(x, build.multiply(build.multiply(build.multiply(x, x), x), 0.044715))
            twice_cdf = build.add(build.tanh(build.multiply(cubic, math.sqrt(2 / math.pi))), 1)
        else:
            # Unlike 1 + erf, this keeps its precision in the left tail.
            twice_cdf = build.apply(ops.Erfc(), build.multiply(x, -math.sqrt(0.5)))
        return build.multiply(x, build.multiply(twice_cdf, 0.5))


@frozen
class _Wrapper(Composite, MultiResultOp):
    """A composite whose meaning is its one region."""

    region_fields = ("body",)

    def result_type(self, *operands: Type) -> tuple[Type, ...]:
        return region_result_types(self, self.regions[0], operands)

    def decompose(self, build: Builder, *operands: Value) -> tuple[Value, ...]:
        return build.inline(self.regions[0], *operands)

    def evaluate(self, *operands: Any) -> tuple[Any, ...]:
        return run_region(self.regions[0], operands)


@frozen
class NamedComposite(_Wrapper):
    """Someone else's `stablehlo.composite`. A backend that knows `label` may take it whole."""

    takes_any_type = True

    label: str
    attributes: Hashable
    body: Function


@frozen
class Fusion(_Wrapper):
    """Ops that run as one kernel. `kind` tells the backend which sort."""

    kind: str
    body: Function

    def updated_operands(self, operand_count: int) -> tuple[int, ...]:
        """In place only if every result updates a parameter that nothing else in the body reads."""
        return self._updated_parameters

    @cached_property
    def _updated_parameters(self) -> tuple[int, ...]:
        users = self.body.users()
        updated = []
        for result in self.body.results:
            value = result
            while sources := value.op.updated_operands(len(value.operands)):
                value = value.operands[sources[value.index]]
                if len(users[value]) > 1:
                    return ()
            if value is result or value not in self.body.parameters:
                return ()
            updated.append(self.body.parameters.index(value))
        return tuple(updated) if len(set(updated)) == len(updated) else ()
