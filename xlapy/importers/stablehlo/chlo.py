"""Converters for the CHLO ops that have no class of their own."""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.importers.stablehlo import core
from xlapy.importers.stablehlo.ragged_dot import ragged_dot
from xlapy.importers.stablehlo.scan import scan
from xlapy.importers.stablehlo.site import Converted, Converter, Site
from xlapy.ir import Op, Value, ops
from xlapy.text.spelling import native_ops
from xlapy.text.syntax import Foreign

#: Each of these has a `chlo.broadcast_` form under its own name.
_BROADCASTING = (
    *(ops.Add, ops.Subtract, ops.Multiply, ops.Divide, ops.Remainder, ops.Power, ops.Atan2),
    *(ops.And, ops.Or, ops.Xor, ops.ShiftLeft, ops.ShiftRightArithmetic, ops.ShiftRightLogical),
    *(ops.Maximum, ops.Minimum, ops.Complex, ops.NextAfter, ops.Polygamma, ops.Select, ops.Zeta),
)


def _broadcast_together(site: Site, operands: Sequence[Value]) -> list[Value]:
    """As NumPy does, unless `broadcast_dimensions` places the axes of the lower rank."""
    rank = max(operand.type.rank for operand in operands)
    placements = []
    shape = [1] * rank
    for operand in operands:
        axes = tuple(range(rank - operand.type.rank, rank))
        if operand.type.rank < rank:
            axes = site.ints("broadcast_dimensions", ()) or axes
        site.require(all(0 <= axis < rank for axis in axes), "an axis is out of range")
        for axis, size in zip(axes, operand.shape):
            shape[axis] = size if shape[axis] == 1 else shape[axis]
        placements.append(axes)
    return [site.build.broadcast_in_dim(x, shape, axes) for x, axes in zip(operands, placements)]


def _broadcasting(op: Op) -> Converter:
    def convert(site: Site, first: Value, *others: Value) -> Value:
        return site.build.apply(op, *_broadcast_together(site, (first, *others)))

    return convert


def _broadcast_compare(site: Site, lhs: Value, rhs: Value) -> Value:
    return core.compare(site, *_broadcast_together(site, (lhs, rhs)))


def _constant_like(site: Site, operand: Value) -> Value:
    value = site.op.attributes.get("value")
    if isinstance(value, Foreign) and value.text.startswith("#complex.number<"):
        try:
            value = complex(*map(float, value.text[:-1].split(maxsplit=1)[-1].split(",")))
        except (TypeError, ValueError):
            value = None
    site.require(isinstance(value, int | float | complex), "the value must be a number")
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        value = float(value)
    return site.build.full(operand.type.with_element(site.result_element), value)


def _tan(site: Site, operand: Value) -> Value:
    return site.build.apply(ops.Tan(), operand)


def _asin_acos_kernel(site: Site, z: Value) -> Converted:
    """The pair (w, |imag(asin z)|) for which real(asin z) = atan2(real(z), w)."""
    build = site.build
    site.require(z.element.is_complex, "the operand must be complex")
    # sqrt(1 - z) and sqrt(1 + z), after Kahan: the form that neither cancels nor overflows.
    real, imag = build.real(z), build.imag(z)
    left = build.sqrt(build.complex(build.subtract(1, real), build.negate(imag)))
    right = build.sqrt(build.complex(build.add(1, real), imag))
    height = build.abs(build.imag(build.apply(ops.Asin(), z)))
    return build.complex(build.real(build.multiply(left, right)), height)


CONVERTERS: dict[str, Converter] = {
    **{f"chlo.broadcast_{kind.name}": _broadcasting(kind()) for kind in _BROADCASTING},
    "chlo._asin_acos_kernel": _asin_acos_kernel,
    "chlo.broadcast_compare": _broadcast_compare,
    "chlo.constant_like": _constant_like,
    "chlo.ragged_dot": ragged_dot,
    "chlo.scan": scan,
    "chlo.tan": _tan,
}
#: For a CHLO op that its producer wrapped in a composite or a custom call.
WRAPPED: dict[str, Converter] = {
    **{name: core.plain(each) for name, each in native_ops().items() if each.dialect == "chlo"},
    "chlo.tan": _tan,
}
