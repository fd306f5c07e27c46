"""Tries tilings of a kernel, the quickest first, until one fits the local memory."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from attrs import frozen

from xlapy.errors import XlapyError
from xlapy.instructions import Compute, Copy, Layout, LocalPlan, Steps, plan_local_memory
from xlapy.kernels.describe import describe
from xlapy.kernels.index import Index
from xlapy.kernels.kernel import Expr, Kernel, Read, Write
from xlapy.kernels.launches import as_reshape
from xlapy.kernels.tile_work import TileMachine
from xlapy.kernels.tiled.emitter import TileEmitter
from xlapy.kernels.tiled.product import find_matrix_product
from xlapy.kernels.tiled.sizes import TileSearch, Tiling


class LocalMemoryError(XlapyError):
    """Not even the smallest tiles fit."""

    def __init__(self, needed: int, available: int) -> None:
        super().__init__(needed, available)
        self.needed, self.available = needed, available

    def __str__(self) -> str:
        return (
            f"a scratchpad of {self.available:,} bytes is too small for any tiling of this "
            f"program: the minimum is {self.needed:,} bytes"
        )


@frozen
class TiledKernel:
    """The `work` of each `Start` in `steps` is one of the classes in `tile_work`."""

    steps: Steps
    memory: LocalPlan


def schedule_tiles(
    kernel: Kernel, layouts: Sequence[Layout | None], machine: TileMachine
) -> TiledKernel:
    """`layouts` has an entry for each operand, which is None for a row-major one.

    Reductions must have a `combiner`, and a scatter must replace or apply one op to (held, new).
    """
    kernel.refuse_lengths("schedule_tiles")
    offsets: dict[Expr, Index] = {}
    for expr in kernel.expressions:
        if isinstance(expr, Read | Write):
            layout, size = layouts[expr.operand], expr.element.itemsize
            offsets[expr] = layout.offset(expr.offset, size) if layout else expr.offset
    product = find_matrix_product(kernel, machine)
    search = TileSearch(kernel, offsets, product, machine)

    def emit(tiling: Tiling) -> TiledKernel:
        steps = TileEmitter(offsets, product, tiling).emit(kernel)
        return TiledKernel(steps, plan_local_memory(steps, machine.alignment))

    # The search only estimates the footprint, so it is told to aim lower after each miss.
    room = machine.local_bytes
    budget = float(room)
    while budget > machine.alignment and (tiling := search.best(budget)) is not None:
        tiled = emit(tiling)
        if tiled.memory.size <= room:
            return tiled
        budget *= min(max(room / tiled.memory.size, 0.5), 0.85)
    tiled = min(map(emit, search.smallest()), key=lambda each: each.memory.size)
    if tiled.memory.size > room:
        raise LocalMemoryError(tiled.memory.size, room)
    return tiled


class TileTable:
    """Tiles the instructions of a program, each distinct one once."""

    def __init__(self, machine: TileMachine) -> None:
        self._machine = machine
        self._known: dict[Hashable, list[TiledKernel]] = {}

    def kernels(self, instruction: Compute | Copy) -> Sequence[TiledKernel]:
        """Their operands are the inputs and then the outputs; for a copy, source and target."""
        if isinstance(instruction, Copy):
            # A copy moves plain words, in the rows of whichever side is tiled.
            buffers = instruction.source.buffer, instruction.target.buffer
            width = min(8, *[each.type.element.itemsize for each in buffers])
            rows = next((each.layout.rows for each in buffers if each.layout), 1)
            instruction = as_reshape(instruction, width, rows)
        types = [view.type for view in instruction.inputs]
        layouts = [view.buffer.layout for view in (*instruction.inputs, *instruction.outputs)]
        key = (instruction.op, *types, *layouts)
        if key not in self._known:
            kernels = describe(instruction.op, types)
            self._known[key] = [schedule_tiles(each, layouts, self._machine) for each in kernels]
        return self._known[key]
