"""How far the built-in lowering of each real function may be from the reference."""

from __future__ import annotations

from attrs import frozen

from xlapy.ir import ops
from xlapy.ir.op import Op
from xlapy.ir.types import ElementType


@frozen
class Bound:
    """The largest error, in units in the last place (ULP) of the reference's result."""

    f32: int
    f64: int
    #: For f32 on a device with no f64, if the bound is then a different one.
    f32_only: int | None = None
    #: The ULP is never taken smaller than this number's. For functions with zeros away from 0.
    floor: float = 0.0

    def ulps(self, element: ElementType, *, has_f64: bool = True) -> int:
        """The bound for a float type. A narrow one is computed in f32, and rounded."""
        if element.bits < 32:
            return 1
        if element.bits == 64:
            return self.f64
        return self.f32 if has_f64 or self.f32_only is None else self.f32_only


#: Every real elementwise op that is not listed is exact, or correctly rounded.
ULP_BOUNDS: dict[type[Op], Bound] = {
    ops.Exp: Bound(1, 1),
    ops.Expm1: Bound(2, 2),
    ops.Log: Bound(1, 1),
    ops.Log1p: Bound(1, 1),
    ops.Logistic: Bound(3, 4),
    ops.Tanh: Bound(2, 3),
    ops.Rsqrt: Bound(1, 1),
    ops.Cbrt: Bound(1, 1),
    ops.Power: Bound(1, 2, f32_only=2),
    ops.Sine: Bound(1, 1),
    ops.Cosine: Bound(1, 1),
    ops.Tan: Bound(1, 3, f32_only=3),
    ops.Atan2: Bound(1, 2, f32_only=2),
    ops.Atan: Bound(1, 1),
    ops.Asin: Bound(1, 1),
    ops.Acos: Bound(1, 1),
    ops.Sinh: Bound(2, 3),
    ops.Cosh: Bound(2, 2),
    ops.Asinh: Bound(1, 2, f32_only=2),
    ops.Acosh: Bound(1, 2, f32_only=2),
    ops.Atanh: Bound(1, 2, f32_only=2),
    ops.Erf: Bound(1, 2),
    ops.Erfc: Bound(5, 6),
    ops.ErfInv: Bound(3, 5),
    ops.Lgamma: Bound(1, 16, f32_only=16, floor=4.0),
    ops.Digamma: Bound(1, 16, f32_only=16, floor=4.0),
    ops.Polygamma: Bound(1, 24, f32_only=16),
    ops.Zeta: Bound(1, 16, f32_only=16),
    ops.BesselI1e: Bound(1, 24, f32_only=8),
}
