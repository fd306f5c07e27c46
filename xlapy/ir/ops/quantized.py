"""Ops between real numbers and the integers that stand for them, and between two integer scales."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from attrs import field, frozen

from xlapy.ir import ops
from xlapy.ir.axes import AxisLoop
from xlapy.ir.graph import Value
from xlapy.ir.ops.composite import Composite
from xlapy.ir.ops.control import run_region
from xlapy.ir.quantization import QuantizedType
from xlapy.ir.types import I32, I64, Array, ElementType, TensorType, int_tuple

if TYPE_CHECKING:
    from xlapy.ir.builder import Builder

#: How `Rescale` may round. "double" is gemmlowp's and TensorFlow Lite's rule: half up after the
#: multiplier, taken as a fraction in [0.5, 1), and then half away from zero after the shift.
ROUNDINGS = ("half_up", "half_away", "half_even", "floor", "double")
#: With multipliers of this many bits, a `half_up` rescale needs only 32-bit arithmetic...
NARROW_MULTIPLIER_BITS = 15
#: ...if its limits lie within this distance of its zero point.
NARROW_RESCALE_LIMIT = 1 << 27
#: An i64 operand is first clamped to this, so that no product overflows.
_WIDE_OPERAND_LIMIT = 1 << 46


def spread(build: Builder, like: Value, axis: int | None, numbers: Any) -> Value:
    """A constant of `like`'s type, from one number or from one for each index of `axis`."""
    vector = np.asarray(numbers).reshape(-1)
    if vector.size and (vector == vector[0]).all():
        return build.full(like.type, vector[0])
    assert axis is not None
    return build.broadcast_in_dim(build.constant(vector, like.element), like.shape, [axis])


@frozen
class _Conversion(Composite):
    dialect = "stablehlo"
    arity = 1

    quantized: QuantizedType

    def _check(self, operand: TensorType, element: ElementType) -> None:
        self.require(operand.element == element, (operand,), "C2", f"elements must be {element}")
        problem = "it needs one scale for each index of the quantized axis"
        self.require(self.quantized.fits(operand.shape), (operand,), "C1", problem)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        axes = range(operands[0].rank)
        return [AxisLoop({0: x}, x, reads_index=x == self.quantized.axis) for x in axes]


@frozen
class UniformQuantize(_Conversion):
    """Gives the stored integers. It saturates, rounds ties to even, and turns NaN into 0."""

    def result_type(self, operand: TensorType) -> TensorType:
        self._check(operand, self.quantized.expressed)
        return operand.with_element(self.quantized.storage)

    def decompose(self, build: Builder, real: Value) -> Value:
        to = self.quantized
        scaled = build.divide(real, spread(build, real, to.axis, to.scales))
        if any(to.zero_points):
            scaled = build.add(scaled, spread(build, real, to.axis, to.zero_points))
        return _saturated(build, build.apply(ops.RoundNearestEven(), scaled), to)


@frozen
class QuantizeLinear(_Conversion):
    """As `UniformQuantize`, but it rounds before it adds the zero point, as ONNX does."""

    dialect = "xlapy"

    def result_type(self, operand: TensorType) -> TensorType:
        return UniformQuantize(self.quantized).result_type(operand)

    def decompose(self, build: Builder, real: Value) -> Value:
        each = partial(spread, build, real, self.quantized.axis)
        whole = build.apply(ops.RoundNearestEven(), build.divide(real, each(self.quantized.scales)))
        return _saturated(build, build.add(whole, each(self.quantized.zero_points)), self.quantized)


def _saturated(build: Builder, whole: Value, to: QuantizedType) -> Value:
    # The conversion saturates. Narrower limits may not be numbers of the float type.
    return within_limits(build, build.convert(whole, to.storage), to)


def within_limits(build: Builder, stored: Value, to: QuantizedType) -> Value:
    if to.limits == to.storage.integer_range:
        return stored
    return build.minimum(build.maximum(stored, to.limits[0]), to.limits[1])


@frozen
class UniformDequantize(_Conversion):
    """Takes the stored integers."""

    def result_type(self, operand: TensorType) -> TensorType:
        self._check(operand, self.quantized.storage)
        return operand.with_element(self.quantized.expressed)

    def decompose(self, build: Builder, stored: Value) -> Value:
        real = build.convert(centred(build, stored, self.quantized), self.quantized.expressed)
        return build.multiply(real, spread(build, real, self.quantized.axis, self.quantized.scales))


def centred(build: Builder, stored: Value, quantized: QuantizedType) -> Value:
    """`stored - zero_point`, in a type that holds it."""
    if not any(quantized.zero_points):
        return stored
    wide = build.convert(stored, I32 if stored.element.bits < 32 else I64)
    return build.subtract(wide, spread(build, wide, quantized.axis, quantized.zero_points))


@frozen(repr=False, cache_hash=True)
class Rescale(Composite):
    """`clamp(low, zero_point + round(x * multiplier / 2**shift), high)` as `element`, exactly.

    There is one multiplier and shift in all, or one for each index of `axis`. `x` is i32, or i64
    if every multiplier is narrow.
    """

    arity = 1

    multipliers: tuple[int, ...] = field(converter=int_tuple)
    shifts: tuple[int, ...] = field(converter=int_tuple)
    axis: int
    zero_point: int
    low: int
    high: int
    element: ElementType
    rounding: str = "half_up"

    @property
    def multiplier_bits(self) -> int:
        return max(self.multipliers, default=0).bit_length()

    @property
    def ratios(self) -> Array:
        return np.asarray(np.ldexp(np.array(self.multipliers, float), np.negative(self.shifts)))

    def result_type(self, operand: TensorType) -> TensorType:
        given, count = (operand,), len(self.multipliers)
        self.require(operand.element in (I32, I64), given, "operand", "it must be i32 or i64")
        per_axis = 0 <= self.axis < operand.rank and count == operand.shape[self.axis]
        problem = "give one multiplier and shift, or one of each for every index of the axis"
        self.require(len(self.shifts) == count and (count == 1 or per_axis), given, "axis", problem)
        bits = 31 if operand.element == I32 else NARROW_MULTIPLIER_BITS
        in_range = min(self.multipliers, default=0) >= 0 and self.multiplier_bits <= bits
        self.require(in_range, given, "multipliers", f"they must be from 0 to 2**{bits} - 1")
        in_range = min(self.shifts, default=0) >= 0 and max(self.shifts, default=0) <= 62
        self.require(in_range, given, "shifts", "they must be from 0 to 62")
        is_narrow = self.element.is_integer and self.element.bits <= 32
        self.require(is_narrow, given, "element", "it must be an integer of at most 32 bits")
        least, greatest = self.element.integer_range
        inside = least <= self.low <= self.high <= greatest and least <= self.zero_point <= greatest
        self.require(inside, given, "limits", f"they and the zero point must fit {self.element}")
        self.require(self.rounding in ROUNDINGS, given, "rounding", f"it is one of {ROUNDINGS}")
        return operand.with_element(self.element)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        channels = self.axis if len(self.multipliers) > 1 else None
        return [AxisLoop({0: x}, x, reads_index=x == channels) for x in range(operands[0].rank)]

    def evaluate(self, *operands: Array) -> Any:
        from xlapy.ir.builder import Builder  # The builder imports the ops.

        types = map(TensorType.of, operands)
        plain = Builder.trace(types, lambda b, x: self._finish(b, self._in_64_bits(b, x)))
        return run_region(plain, operands)[0]

    def decompose(self, build: Builder, x: Value) -> Value:
        reach = max(abs(self.low - self.zero_point), abs(self.high - self.zero_point))
        is_narrow = self.multiplier_bits <= NARROW_MULTIPLIER_BITS and reach <= NARROW_RESCALE_LIMIT
        if is_narrow and x.element == I32 and self.rounding == "half_up":
            return self._finish(build, self._in_32_bits(build, x))
        return self._finish(build, self._in_64_bits(build, x))

    def _finish(self, build: Builder, rounded: Value) -> Value:
        shifted = build.add(rounded, self.zero_point) if self.zero_point else rounded
        clamped = build.minimum(build.maximum(shifted, self.low), self.high)
        return build.convert(clamped, self.element)

    def _in_32_bits(self, build: Builder, x: Value) -> Value:
        each = partial(spread, build, x, self.axis)
        spare = NARROW_MULTIPLIER_BITS - _bit_lengths(self.multipliers)
        multipliers = np.array(self.multipliers, np.int64) << spare
        # Beyond 47 every result is 0.
        shifts = np.minimum(np.array(self.shifts, np.int64) + spare, 47)
        down = build.shift_right_arithmetic
        if np.all((multipliers == 1 << 14) & (shifts >= 16) & (shifts <= 46)):
            return down(build.add(down(x, each(shifts - 15)), 1), 1)
        if (up := np.maximum(17 - shifts, 0)).any():
            # What this clamp cuts off lies far outside the result's limits.
            bound = (1 << (31 - up)) - 1
            x = build.minimum(build.maximum(x, each(-bound - 1)), each(bound))
            x, shifts = build.shift_left(x, each(up)), shifts + up
        # The top 32 bits of the 48-bit product, from the two halves of x.
        lower = down(build.multiply(build.and_(x, 0xFFFF), each(multipliers)), 16)
        top = build.add(build.multiply(down(x, 16), each(multipliers)), lower)
        return down(build.add(top, each(1 << (shifts - 17))), each(shifts - 16))

    def _in_64_bits(self, build: Builder, x: Value) -> Value:
        if x.element == I64:
            x = build.minimum(build.maximum(x, -_WIDE_OPERAND_LIMIT), _WIDE_OPERAND_LIMIT)
        x, shifts = build.convert(x, I64), np.array(self.shifts, np.int64)
        each = partial(spread, build, x, self.axis)
        product = build.multiply(x, each(self.multipliers))
        if self.rounding != "double":
            return _divide(build, each, product, shifts, self.rounding)
        first = np.minimum(_bit_lengths(self.multipliers), shifts)
        product = _divide(build, each, product, first, "half_up")
        return _divide(build, each, product, shifts - first, "half_away")

    def __repr__(self) -> str:
        few = len(self.multipliers) <= 4
        factors = f"{self.multipliers} >> {self.shifts}" if few else f"along axis {self.axis}"
        result = f"{self.zero_point:+} in {self.low}:{self.high} as {self.element}"
        return f"Rescale({factors}, {self.rounding}, {result})"


def _bit_lengths(numbers: tuple[int, ...]) -> Array:
    return np.array([number.bit_length() for number in numbers], np.int64)


def _divide(
    build: Builder, each: Callable[[Any], Value], x: Value, shifts: Array, rounding: str
) -> Value:
    """`x / 2**shifts`. Each rule is a floor after adding a half, or just under a half."""
    down = build.shift_right_arithmetic
    half, has_fraction = (1 << shifts) >> 1, np.minimum(shifts, 1)
    if rounding == "half_away":
        x = build.subtract(x, build.and_(down(x, 63), each(has_fraction)))
    elif rounding == "half_even":
        x = build.subtract(x, build.and_(build.not_(down(x, each(shifts))), each(has_fraction)))
    return down(x if rounding == "floor" else build.add(x, each(half)), each(shifts))
