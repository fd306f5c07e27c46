"""Finds the part of a kernel that a matrix unit can do."""

from __future__ import annotations

from attrs import frozen

from xlapy.kernels.contraction import find_contraction, unconverted
from xlapy.kernels.index import Axis
from xlapy.kernels.kernel import Expr, Kernel, Literal, Reduced
from xlapy.kernels.tile_work import TileMachine


@frozen
class MatrixProduct:
    """A contraction whose factors, `lhs` and `rhs`, are of a type that the unit takes."""

    total: Reduced
    lhs: Expr
    rhs: Expr
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    depth: tuple[Axis, ...]


def find_matrix_product(kernel: Kernel, machine: TileMachine) -> MatrixProduct | None:
    found = find_contraction(kernel)
    if found is None:
        return None
    total, reduction = found.total, found.total.reduction
    (initial,) = reduction.initial
    if not isinstance(initial, Literal) or any(initial.value.tobytes()):
        return None
    # The unit widens its factors itself, so it is best given them narrow.
    for lhs, rhs in ((unconverted(found.lhs), unconverted(found.rhs)), (found.lhs, found.rhs)):
        sums = machine.products.get(lhs.element, (None, 0))[0]
        if lhs.element == rhs.element and sums == total.element:
            free = [axis for axis in kernel.axes if axis in total.axes]
            batch, rows, columns = (
                tuple(x for x in free if (x in lhs.axes, x in rhs.axes) == sides)
                for sides in ((True, True), (True, False), (False, True))
            )
            return MatrixProduct(total, lhs, rhs, batch, rows, columns, reduction.axes)
    return None
