"""Chooses the register tile of a product that a matrix unit multiplies, and what to pack."""

from __future__ import annotations

import math
from collections.abc import Sequence

from attrs import evolve

from xlapy.kernels.index import flatten
from xlapy.kernels.kernel import Kernel, Read, walk
from xlapy.kernels.machine import Machine
from xlapy.kernels.matrix_unit import MatrixUnit
from xlapy.kernels.routine import Memory
from xlapy.kernels.space import Span, ceil_div
from xlapy.kernels.unit_tile import UnitProduct
from xlapy.kernels.vector.gemm_sizes import (
    ANY_ROWS,
    Blocking,
    Microkernel,
    choose_blocking,
    register_tile,
)

#: Fewer rows do not repay rearranging the right factor while the product runs.
_MIN_ROWS_TO_PACK = 4


def _tile(
    unit: MatrixUnit, rows: int, columns: int, fixed: int | None, machine: Machine
) -> tuple[int, int]:
    """Its height and its width, in fragments."""
    registers_each = ceil_div(unit.rows * unit.columns, machine.lanes(unit.total.itemsize))
    fragments = max(machine.vector_registers - unit.temporaries, 0) // registers_each
    roomy = evolve(machine, vector_registers=fragments)
    return register_tile(max(rows // unit.rows, 1), ceil_div(columns, unit.columns), fixed, roomy)


def unit_panel_width(unit: MatrixUnit, columns: int, machine: Machine) -> int:
    """As `panel_width`, for weights that `unit` will multiply."""
    return unit.columns * _tile(unit, ANY_ROWS * unit.rows, columns, None, machine)[1]


def _is_in_panels(found: UnitProduct, operands: Sequence[Memory], width: int) -> bool:
    rhs, product, together = found.product.rhs, found.product, found.unit.depth
    depth, axes = product.depth.extent, product.depth.axes
    if not isinstance(rhs, Read) or rhs.guard or len(product.columns.axes) != 1 or depth % together:
        return False
    # A transposed matrix that is one group deep has the same offsets, but no padding.
    if operands[rhs.operand].size < ceil_div(product.columns.extent, width) * width * depth:
        return False
    column = product.columns.axes[0].index
    step = flatten([axis.index for axis in axes], [axis.extent for axis in axes])
    place = column // width, step // together, column % width, step % together
    return rhs.offset == flatten(place, (1, depth // together, width, together))


def choose_unit_blocking(
    kernel: Kernel, found: UnitProduct, operands: Sequence[Memory], machine: Machine
) -> tuple[UnitProduct, Blocking] | None:
    """The product to emit and its sizes, or None if it is better off without the unit."""
    unit, product = found.unit, found.product
    rows, columns = product.rows.extent, product.columns.extent
    width = unit_panel_width(unit, columns, machine)
    # A live depth may end inside a group, whose other steps packing must then clear.
    is_whole = not product.depth.has_lengths
    stored = is_whole and _is_in_panels(found, operands, width)
    if stored:
        # Panels are read by their place alone, so they need not cut the left factor's runs short.
        product = evolve(product, depth=Span.of(product.depth.axes, walk([product.lhs])))
    elif rows < _MIN_ROWS_TO_PACK or 2 * product.depth.extent <= unit.depth:
        return None
    high, wide = _tile(unit, rows, columns, width // unit.columns if stored else None, machine)
    lanes = math.gcd(wide * unit.columns, machine.lanes(unit.total.itemsize))
    lhs, depth = product.lhs, product.depth
    is_fragment = (
        unit.rows == 1 and lhs.element == unit.lhs and depth.inner.extent % unit.depth == 0
    )
    core = Microkernel(
        lanes=lanes,
        tile_rows=min(high * unit.rows, rows),
        panel_vectors=wide * unit.columns // lanes,
        rhs_is_panels=stored,
        rhs_itemsize=(product.rhs.element if stored else unit.rhs).itemsize,
        steps=unit.depth,
        must_pack_lhs=not (
            is_whole and is_fragment and isinstance(lhs, Read) and depth.stride(lhs) == 1
        ),
        must_pack_rhs=not stored,
    )
    return evolve(found, product=product), choose_blocking(kernel, product, operands, machine, core)
