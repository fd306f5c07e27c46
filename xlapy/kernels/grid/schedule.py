"""Picks a kernel's schedule on a grid of thread blocks, chooses its sizes, and emits it."""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.kernels.contraction import find_contraction
from xlapy.kernels.grid.gemm import GemmEmitter
from xlapy.kernels.grid.loops import emit_loops
from xlapy.kernels.grid.sizes import choose_gemm, choose_loops
from xlapy.kernels.kernel import Kernel
from xlapy.kernels.machine import GridMachine
from xlapy.kernels.routine import Memory, Routine


def schedule_grid(kernel: Kernel, operands: Sequence[Memory], machine: GridMachine) -> Routine:
    """For a GPU: a task is a block, whose neighbouring threads touch neighbouring memory."""
    product = find_contraction(kernel)
    if product and min(product.rows.extent, product.columns.extent) >= 8:
        return GemmEmitter(product, operands, choose_gemm(product, machine)).emit(kernel)
    return emit_loops(kernel, operands, choose_loops(kernel, machine))
