"""From random bits to random floats. The bits are ui64 for f64, and ui32 for the other types."""

from __future__ import annotations

import math

from xlapy.ir import F32, F64, Builder, Value, ops


def unit_interval(build: Builder, bits: Value) -> Value:
    """Numbers in [0, 1), in the float type that is as wide as the bits."""
    element, digits = (F64, 53) if bits.element.bits == 64 else (F32, 24)
    kept = build.shift_right_logical(bits, element.bits - digits)
    return build.multiply(build.convert(kept, element), 2.0**-digits)


def uniform(build: Builder, bits: Value, low: Value, high: Value) -> Value:
    unit = unit_interval(build, bits)
    start, end = build.convert(low, unit.element), build.convert(high, unit.element)
    drawn = build.add(start, build.multiply(unit, build.subtract(end, start)))
    drawn = build.convert(drawn, low.element)
    # Rounding can land on `high`, which the interval leaves out.
    return build.select(build.compare("LT", drawn, high), drawn, low)


def normal(build: Builder, bits: Value, more_bits: Value, mean: Value, deviation: Value) -> Value:
    """The Box-Muller transform."""
    unit, turn = unit_interval(build, bits), unit_interval(build, more_bits)
    radius = build.sqrt(build.multiply(build.log(build.subtract(1, unit)), -2))
    standard = build.multiply(radius, build.apply(ops.Cosine(), build.multiply(turn, 2 * math.pi)))
    spread = build.multiply(build.convert(deviation, unit.element), standard)
    return build.convert(build.add(build.convert(mean, unit.element), spread), mean.element)
