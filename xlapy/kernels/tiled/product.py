"""Finds the part of a kernel that a matrix unit can do."""

from __future__ import annotations

from attrs import evolve

from xlapy.kernels.contraction import Contraction, find_contraction, unconverted
from xlapy.kernels.kernel import Kernel, Literal
from xlapy.kernels.space import Span
from xlapy.kernels.tile_work import TileMachine


def find_matrix_product(kernel: Kernel, machine: TileMachine) -> Contraction | None:
    """A contraction whose factors are of a type that the unit takes."""
    found = find_contraction(kernel)
    if found is None:
        return None
    total = found.total
    (initial,) = total.reduction.initial
    if not isinstance(initial, Literal) or any(initial.value.tobytes()):
        return None
    # The unit widens its factors itself, so it is best given them narrow.
    for lhs, rhs in ((unconverted(found.lhs), unconverted(found.rhs)), (found.lhs, found.rhs)):
        sums = machine.products.get(lhs.element, (None, 0))[0]
        if lhs.element == rhs.element and sums == total.element:
            # An axis that only the epilogue has is a loop around the product, and no part of it.
            batch = Span.of([axis for axis in found.batch.axes if axis in total.axes], ())
            return evolve(found, lhs=lhs, rhs=rhs, batch=batch)
    return None
