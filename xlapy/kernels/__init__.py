"""What one instruction computes, as loops, and how to tile them. Nothing here knows LLVM.

`describe` turns an op into `Kernel`s. A schedule turns a kernel into a `Routine`, whose few kinds
of statement (`xlapy.kernels.routine`) are all that a code generator must render.
"""

from xlapy.kernels import kernel, routine, tile_work
from xlapy.kernels.contraction import Contraction, find_contraction
from xlapy.kernels.describe import describe, has_kernel
from xlapy.kernels.grid.schedule import schedule_grid
from xlapy.kernels.index import Atom, Index, Modulo, Quotient
from xlapy.kernels.interpreter import RoutineError, interpret_kernel, interpret_routine
from xlapy.kernels.kernel import Kernel
from xlapy.kernels.launches import Launch, RoutineTable, Schedule
from xlapy.kernels.machine import GridMachine, Machine
from xlapy.kernels.matrix_unit import FragmentLayout, MatrixUnit
from xlapy.kernels.printer import print_kernel, print_routine
from xlapy.kernels.reductions import each_point, fold_in_order
from xlapy.kernels.routine import Memory, Routine
from xlapy.kernels.scope import Scope
from xlapy.kernels.space import Span
from xlapy.kernels.tile_work import TileMachine
from xlapy.kernels.tiled.schedule import LocalMemoryError, TiledKernel, TileTable, schedule_tiles
from xlapy.kernels.unit_tile import UnitTile
from xlapy.kernels.unrolling import unroll_lanes
from xlapy.kernels.vector.gemm_sizes import panel_width
from xlapy.kernels.vector.schedule import schedule_vectors, schedule_within
from xlapy.kernels.writer import Lane, Writer

__all__ = [
    "Atom",
    "Contraction",
    "FragmentLayout",
    "GridMachine",
    "Index",
    "Kernel",
    "Lane",
    "Launch",
    "LocalMemoryError",
    "Machine",
    "MatrixUnit",
    "Memory",
    "Modulo",
    "Quotient",
    "Routine",
    "RoutineError",
    "RoutineTable",
    "Schedule",
    "Scope",
    "Span",
    "TileMachine",
    "TileTable",
    "TiledKernel",
    "UnitTile",
    "Writer",
    "describe",
    "each_point",
    "find_contraction",
    "fold_in_order",
    "has_kernel",
    "interpret_kernel",
    "interpret_routine",
    "kernel",
    "panel_width",
    "print_kernel",
    "print_routine",
    "routine",
    "schedule_grid",
    "schedule_tiles",
    "schedule_vectors",
    "schedule_within",
    "tile_work",
    "unroll_lanes",
]
