"""Picks a kernel's schedule on a grid of thread blocks, chooses its sizes, and emits it."""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.kernels.contraction import find_contraction
from xlapy.kernels.grid.accesses import narrow_accesses
from xlapy.kernels.grid.gemm import GemmEmitter
from xlapy.kernels.grid.loops import emit_loops
from xlapy.kernels.grid.sizes import QUAD, choose_gemm, choose_loops
from xlapy.kernels.grid.unit_gemm import UnitGemmEmitter
from xlapy.kernels.grid.unit_sizes import choose_unit_gemm
from xlapy.kernels.kernel import Kernel
from xlapy.kernels.machine import GridMachine
from xlapy.kernels.routine import Memory, Routine
from xlapy.kernels.unit_tile import find_unit


def schedule_grid(kernel: Kernel, operands: Sequence[Memory], machine: GridMachine) -> Routine:
    """For a GPU: a task is a block, whose neighbouring threads touch neighbouring memory."""
    product = find_contraction(kernel)
    found = product and find_unit(product, machine.matrix_units)
    if found and (unit_sizes := choose_unit_gemm(found, machine)):
        routine = UnitGemmEmitter(found, operands, unit_sizes).emit(kernel)
    elif product and (sizes := choose_gemm(product, machine)):
        routine = GemmEmitter(product, operands, sizes).emit(kernel)
    else:
        routine = emit_loops(kernel, operands, choose_loops(kernel, machine))
    takes_quads = machine.access_bytes >= 4 * QUAD
    return routine if takes_quads else narrow_accesses(routine, machine.access_bytes)
