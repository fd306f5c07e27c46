"""How far a result may be from the reference: the one table, and the rules of a run."""

from __future__ import annotations

from typing import Any

import numpy as np
from attrs import frozen

from xlapy.backend import Deviation
from xlapy.ir import BF16, F32, ElementType, Op


@frozen
class Budget:
    """Units in the last place of the result, for exact operands."""

    #: For floats of 16 bits or fewer, which are expected to be computed in f32.
    narrow: float
    #: For f32 and f64.
    wide: float
    #: For complex numbers, in ULPs of the result's modulus.
    complex: float
    #: Results smaller than this are measured in ULPs of this, for functions that cancel.
    floor: float = 0
    #: Whether it also gets |x| ULPs, because its definition rounds the operand first.
    grows: bool = False


_ROWS: dict[tuple[str, ...], Budget] = {
    ("multiply", "square"): Budget(0, 0, 4),
    ("divide", "abs", "sign"): Budget(0, 0, 8),
    ("sqrt",): Budget(0, 0, 16),
    ("rsqrt", "cbrt", "exponential", "exponential_minus_one"): Budget(1, 4, 16),
    ("log", "log_plus_one", "sine", "cosine"): Budget(1, 4, 16),
    ("logistic", "tanh", "tan", "atan2", "erf"): Budget(1, 8, 32),
    ("sinh", "cosh"): Budget(1, 8, 32, grows=True),
    ("asin", "acos", "atan", "asinh", "acosh", "atanh"): Budget(1, 8, 32),
    ("power",): Budget(1, 16, 64),
    ("erfc", "erf_inv", "bessel_i1e"): Budget(1, 32, 0),
    ("lgamma", "digamma"): Budget(2, 32, 0, floor=4),
    ("polygamma", "zeta"): Budget(2, 256, 0),
}
#: Every elementwise op that is not here must be exact, or correctly rounded.
BUDGETS = {name: budget for names, budget in _ROWS.items() for name in names}
_EXACT = Budget(0, 0, 0)

#: Multiples of the type's epsilon, times the sum of the magnitudes of what is transformed.
FFT_EPSILONS = 16
#: Multiples of epsilon, times the order, the condition number and the largest result.
SOLVE_EPSILONS = 8


def margin(element: ElementType) -> float:
    """How many typical errors still count as rounding. Narrow floats have little room to spare."""
    return 16.0 if element.real.bits >= 32 else 3.0


def typical_growth(count: Any, element: ElementType) -> Any:
    """Errors of random sign mostly cancel, so `count` steps typically add up to this many."""
    return np.maximum(np.sqrt(count) / 8, 1) if element.real.bits >= 32 else 1


def budget_of(op: Op) -> Budget:
    return BUDGETS.get(op.name, _EXACT)


@frozen
class Rules:
    #: Whether results that the spec leaves open must be what XLA gives.
    conventions: bool = True
    deviations: tuple[Deviation, ...] = ()
    #: Whether a sum may be as far off as the worst order can make it, or only as is typical.
    worst_case: bool = True

    def roundings(self, count: Any, element: ElementType) -> Any:
        """How many of the errors of `count` additions may pile up."""
        if self.worst_case:
            return count
        return np.minimum(count, margin(element) * typical_growth(count, element))

    def declared(self, kind: str, op: Op, element: ElementType) -> list[Deviation]:
        # A type that is emulated inherits the quirks of the type that it is computed in.
        related = {element, element.real, F32 if element == BF16 else element}
        return [
            deviation
            for deviation in self.deviations
            if deviation.kind == kind
            and (not deviation.ops or op.name in deviation.ops)
            and (deviation.elements is None or related & deviation.elements)
        ]

    def ulps(self, op: Op, element: ElementType) -> float:
        row = budget_of(op)
        usual = row.complex if element.is_complex else row.wide if element.bits > 16 else row.narrow
        return max([usual, *(each.ulps for each in self.declared("accuracy", op, element))])
