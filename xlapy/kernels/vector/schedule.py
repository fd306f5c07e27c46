"""Picks a kernel's schedule on a SIMD processor, chooses its sizes, and emits it."""

from __future__ import annotations

from collections.abc import Sequence

from attrs import evolve

from xlapy.kernels.attention import AttentionKernel
from xlapy.kernels.contraction import Contraction, find_contraction
from xlapy.kernels.kernel import Kernel
from xlapy.kernels.machine import Machine
from xlapy.kernels.routine import Memory, Routine
from xlapy.kernels.space import Span
from xlapy.kernels.unit_tile import find_unit
from xlapy.kernels.vector.attention import Tiles, emit_attention
from xlapy.kernels.vector.attention_sizes import choose_attention
from xlapy.kernels.vector.decoding import schedule_decoding
from xlapy.kernels.vector.gemm import GemmEmitter
from xlapy.kernels.vector.gemm_sizes import MIN_COLUMNS, choose_blocking, stored_panel_vectors
from xlapy.kernels.vector.loop_sizes import choose_loops
from xlapy.kernels.vector.loops import LoopEmitter
from xlapy.kernels.vector.unit_attention import UnitTiles
from xlapy.kernels.vector.unit_gemm import UnitGemmEmitter
from xlapy.kernels.vector.unit_sizes import choose_unit_blocking

_SMALLEST_CACHE = 256
#: A product with fewer rows, or no more depth, does not repay gathering its right factor.
_FEW_ROWS = 8
_SHALLOW = 64
#: A shorter row of an image fills no vector.
_MIN_ROW = 8


def schedule_vectors(kernel: Kernel, operands: Sequence[Memory], machine: Machine) -> Routine:
    """For a SIMD processor: one thread to a task, with explicit vectors."""
    if isinstance(kernel, AttentionKernel):
        sizes = choose_attention(kernel, machine)
        return emit_attention(kernel, operands, sizes, UnitTiles if sizes.matrix_unit else Tiles)
    product = _find_wide_product(kernel)
    found = product and find_unit(product, machine.units)
    if chosen := found and choose_unit_blocking(kernel, found, operands, machine):
        found, blocking = chosen
        return UnitGemmEmitter(kernel, found, operands, blocking).emit()
    if machine.narrow_storage and (routine := schedule_decoding(kernel, operands, machine)):
        return routine
    if product and (product.rows.axes or stored_panel_vectors(product, machine)):
        blocking = choose_blocking(kernel, product, operands, machine)
        return GemmEmitter(kernel, product, operands, blocking).emit()
    return LoopEmitter(kernel, operands, choose_loops(kernel, operands, machine)).emit()


def _find_wide_product(kernel: Kernel) -> Contraction | None:
    """One whose columns fill vectors."""
    product = find_contraction(kernel, needs_rows=False)
    # Padding in the midst of the depth would take a division in every step.
    if product is None or not product.depth.is_prefix:
        return None
    product = _one_row_at_a_time(product)
    is_wide = product.columns.extent >= MIN_COLUMNS and product.columns.axes[-1] is kernel.axes[-1]
    return product if is_wide else None


def _one_row_at_a_time(product: Contraction) -> Contraction:
    """Where the columns are the pixels of an image, each row of it is a product of its own.

    Its columns then lie side by side in memory, and are read in place.
    """
    columns = product.columns
    is_small = product.rows.extent < _FEW_ROWS or product.depth.extent <= _SHALLOW
    repays = len(columns.runs) > 1 and columns.inner.extent >= _MIN_ROW and is_small
    if columns.is_prefix and not repays:
        return product
    return evolve(
        product, batch=Span(product.batch.runs + columns.outer.runs), columns=columns.inner
    )


def schedule_within(
    kernel: Kernel, operands: Sequence[Memory], machine: Machine, limit: int | None
) -> Routine:
    """`schedule_vectors`, with blocks made smaller until local memory is within `limit` bytes.

    If even the smallest blocks need more, it gives those.
    """
    while True:
        routine = schedule_vectors(kernel, operands, machine)
        fits = limit is None or routine.local_offsets()[1] <= limit
        if fits or machine.l2_bytes <= _SMALLEST_CACHE:
            return routine
        machine = evolve(machine, l1_bytes=machine.l1_bytes // 2, l2_bytes=machine.l2_bytes // 2)
