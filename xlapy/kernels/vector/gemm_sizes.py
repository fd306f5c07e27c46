"""Chooses the register tile, the cache blocks and the tasks of a matrix product."""

from __future__ import annotations

import math
from collections.abc import Sequence

from attrs import evolve, field, frozen

from xlapy.ir import ElementType
from xlapy.ir.types import HALF_FLOATS
from xlapy.kernels.contraction import Contraction, unconverted
from xlapy.kernels.index import Modulo
from xlapy.kernels.kernel import Kernel, Read, walk
from xlapy.kernels.machine import Machine
from xlapy.kernels.routine import Memory
from xlapy.kernels.space import ceil_div
from xlapy.kernels.vector.prefetching import far_operands
from xlapy.kernels.vector.reuse import is_costly

#: With fewer columns, most lanes of a tile would be padding.
MIN_COLUMNS = 3
#: Fewer rows than this in a task, and packing the panels costs a visible share of its time.
_ROWS_THAT_REPAY_PACKING = 192
_MAX_TILE_ROWS = 12
#: Tiles of any height divide this many rows, so that none is charged for padding.
ANY_ROWS = math.lcm(*range(1, _MAX_TILE_ROWS + 1))
_MAX_PANEL_VECTORS = 4
#: How many rows of a large unpacked factor are read side by side: few enough to be prefetched.
_STREAMS = 16
#: After so short a depth, even the cost of a loop in the epilogue shows.
_SHORT_DEPTH = 128
#: A processor does not prefetch along a stride of so many bytes.
_FAR_BYTES = 1024
#: The depth of a slab of a transposed left factor, and how many panels repay copying it.
_TRANSPOSED_SLAB = 128
_FEW_PANELS = 8


@frozen(kw_only=True)
class Microkernel:
    """The register tile, and what it asks of the factors."""

    lanes: int
    tile_rows: int
    panel_vectors: int
    rhs_is_panels: bool
    rhs_itemsize: int
    #: How many steps of depth it takes at once.
    steps: int = 1
    must_pack_lhs: bool = False
    must_pack_rhs: bool = False


@frozen(kw_only=True)
class Blocking:
    lanes: int
    tile_rows: int
    panel_vectors: int
    slab_depth: int
    tiles_per_task: int
    panels_per_task: int
    packs_lhs: bool
    packs_rhs: bool
    #: Whether the packed left factor holds a tile's rows side by side, one step after another.
    lhs_by_steps: bool = field(default=False, repr=False)
    #: Whether the right factor already lies in memory as whole panels, one after another.
    rhs_is_panels: bool
    unrolls_epilogue: bool
    prefetched_operands: frozenset[int]
    narrow_indices: bool
    #: With lengths, the blocks above suit the caches alone. Each call cuts them further for as
    #: many of these tasks as its work repays.
    most_tasks: int = field(default=1, repr=False)
    task_work: int = field(default=1, repr=False)

    @property
    def panel_width(self) -> int:
        return self.panel_vectors * self.lanes

    @property
    def reads_rhs_by_rows(self) -> bool:
        """Whether the right factor is read where it lies, and is not in panels."""
        return not (self.packs_rhs or self.rhs_is_panels)

    @property
    def lhs_pitch(self) -> int:
        """An odd number of vectors keeps the rows of a tile out of each other's cache sets."""
        return (self.slab_depth // self.lanes | 1) * self.lanes


def _lanes(element: ElementType, machine: Machine) -> int:
    return machine.lanes(max(element.itemsize, 4))


def _widest_panel(machine: Machine) -> int:
    """In vectors. One row of sums must leave a register for each factor."""
    return min(_MAX_PANEL_VECTORS, max(machine.vector_registers - 2, 1))


def register_tile(rows: int, vectors: int, fixed: int | None, machine: Machine) -> tuple[int, int]:
    """The (rows, vectors) that waste the least, counting padding and loads.

    `fixed` gives the vectors, where stored panels leave no choice.
    """

    def cycles(tile: tuple[int, int]) -> float:
        height, width = tile
        # Eight multiply-adds must be in flight, and loads share the issue slots with them.
        step = max(height * width, 8) + 0.35 * (height + 2 * width)
        return ceil_div(rows, height) * ceil_div(vectors, width) * step

    def heights(width: int) -> range:
        # The registers hold the sums, one row of the right factor and one element of the left.
        tallest = min(rows, _MAX_TILE_ROWS, (machine.vector_registers - 1) // width - 1)
        return range(1, max(tallest, 1) + 1)

    widths = [fixed] if fixed else range(1, min(_widest_panel(machine), vectors) + 1)
    return min(((height, width) for width in widths for height in heights(width)), key=cycles)


def panel_width(element: ElementType, columns: int, machine: Machine) -> int:
    """The width to pack a constant to. It ignores the rows, so every batch size shares one copy."""
    lanes = _lanes(element, machine)
    if columns < MIN_COLUMNS:
        return 1
    return lanes * register_tile(ANY_ROWS, ceil_div(columns, lanes), None, machine)[1]


def stored_panel_vectors(product: Contraction, machine: Machine) -> int | None:
    """The vectors across each panel, if the right factor lies in memory as whole panels."""
    rhs, lanes = product.rhs, _lanes(product.total.element, machine)
    # A half float is widened as it is loaded.
    rhs = unconverted(rhs) if unconverted(rhs).element in HALF_FLOATS else rhs
    if not isinstance(rhs, Read) or rhs.guard or len(product.columns.axes) != 1:
        return None
    (axis,) = product.columns.axes
    width = product.depth.stride(rhs)
    if width is None or width % lanes or not 0 < width <= _widest_panel(machine) * lanes:
        return None
    one_panel = axis.extent <= width and product.columns.stride(rhs) == 1
    many_panels = rhs.offset.terms.get(Modulo(axis.index, width)) == 1
    return width // lanes if one_panel or many_panels else None


def _plain_microkernel(product: Contraction, machine: Machine) -> Microkernel:
    lanes, stored = _lanes(product.total.element, machine), stored_panel_vectors(product, machine)
    vectors = ceil_div(product.columns.extent, lanes)
    tile_rows, panel_vectors = register_tile(product.rows.extent, vectors, stored, machine)
    return Microkernel(
        lanes=lanes,
        tile_rows=tile_rows,
        panel_vectors=panel_vectors,
        rhs_is_panels=bool(stored),
        rhs_itemsize=product.total.element.itemsize,
    )


def _step_bytes(product: Contraction, machine: Machine) -> int:
    """How far apart a left factor's steps lie, if its rows lie side by side as a gradient's do."""
    lhs, rows, depth = product.lhs, product.rows, product.depth
    if not (isinstance(lhs, Read) and rows.runs and rows.stride(lhs) == 1) or lhs.guard:
        return 0
    is_long = depth.extent >= _SHORT_DEPTH and machine.vector_bytes >= 16
    return (depth.stride(lhs) or 0) * lhs.element.itemsize if is_long else 0


def choose_blocking(
    kernel: Kernel,
    product: Contraction,
    operands: Sequence[Memory],
    machine: Machine,
    core: Microkernel | None = None,
) -> Blocking:
    is_plain, core = core is None, core or _plain_microkernel(product, machine)
    lhs, rhs, itemsize = product.lhs, product.rhs, core.rhs_itemsize
    rows, columns, depth = product.rows.extent, product.columns.extent, product.depth.extent
    lanes, stored = core.lanes, core.rhs_is_panels
    tile_rows, vectors = core.tile_rows, core.panel_vectors
    tiles, panels = ceil_div(rows, tile_rows), ceil_div(columns, vectors * lanes)
    # A task's panels get half of L2.
    panel_row_bytes, budget = vectors * lanes * itemsize, max(machine.l2_bytes // 2, 1)
    deepest_slab = max(budget // panel_row_bytes, lanes * core.steps)

    # A transposed left factor takes a line for each step, so its slabs are short and serve many
    # panels. Steps that lie far apart would crowd a few of the cache's sets, and are copied.
    run = product.depth.inner.extent
    step_bytes = _step_bytes(product, machine) if is_plain and not kernel.has_lengths else 0
    is_aligned = len(product.rows.runs) == 1 or product.rows.inner.extent % tile_rows == 0
    lhs_by_steps = step_bytes >= _FAR_BYTES and panels >= _FEW_PANELS and is_aligned
    if step_bytes > 0:
        whole_run = run if run < depth and not lhs_by_steps else 0
        deepest_slab = min(deepest_slab, max(_TRANSPOSED_SLAB, whole_run))

    # The left factor is read where it lies if each slab holds whole runs of its depth.
    # Short runs are worth their loops only to an image, whose taps lie irregularly anyway.
    shortest_run = 2 if tiles == 1 and len(product.columns.runs) == 1 else 4
    regular = isinstance(lhs, Read) and not lhs.guard and product.depth.stride(lhs) is not None
    packs_lhs = not regular or (run < depth and not shortest_run <= run <= deepest_slab)
    packs_lhs = packs_lhs or core.must_pack_lhs or lhs_by_steps
    # The right one is if its rows are contiguous, and too few tiles read it to repay a copy.
    one_run = isinstance(rhs, Read) and len(product.columns.runs) == 1
    dense = one_run and product.columns.is_dense_for([rhs])
    rhs_fits = depth * columns * itemsize <= budget
    packs_rhs = core.must_pack_rhs or not (stored or (dense and tiles <= (4 if rhs_fits else 2)))
    streams_rhs = not (packs_rhs or stored or rhs_fits or packs_lhs or run < depth)

    # Equal slabs of whole runs or whole vectors, so that the last one is not a sliver.
    grain = run if run < depth and not packs_lhs else lanes * core.steps
    grains = ceil_div(depth, grain)
    slab_count = ceil_div(grains, deepest_slab // grain)
    slab_depth = _STREAMS if streams_rhs else ceil_div(grains, slab_count) * grain

    # Reading a factor from memory is work too, and all of it when there are few rows.
    work = product.batch.extent * (rows + 4) * columns * depth // 2
    most_tasks = machine.task_count(work)
    if kernel.has_lengths:
        machine = evolve(machine, threads=1)
    # From here on, tasks and threads are those of one product of the batch.
    tasks = ceil_div(machine.task_count(work), product.batch.extent)
    threads = min(tasks, machine.threads)
    panels_in_budget = max(budget // (slab_depth * panel_row_bytes), 1)
    column_blocks = ceil_div(panels, panels_in_budget)
    if streams_rhs:
        column_blocks = ceil_div(column_blocks, threads) * threads
    elif not packs_lhs and (packs_rhs or columns >= rows):
        # Each block of columns would pack the left factor again, and each of rows the right.
        column_blocks = max(column_blocks, tasks)
    column_blocks = min(column_blocks, panels)
    row_blocks = ceil_div(tasks, column_blocks)
    if packs_rhs or streams_rhs:
        row_blocks = min(row_blocks, max(rows // _ROWS_THAT_REPAY_PACKING, 1))
    if row_blocks * column_blocks < threads:
        column_blocks = min(panels, ceil_div(threads, row_blocks))
        row_blocks = ceil_div(threads, column_blocks)
    if slab_depth < depth:
        # The partial sums of the whole block wait in local memory between slabs.
        sum_row_bytes = vectors * lanes * product.total.element.itemsize
        row_blocks = max(row_blocks, ceil_div(rows * sum_row_bytes, budget))
        if step_bytes > 0:
            row_blocks = max(row_blocks, rows // (4 * _ROWS_THAT_REPAY_PACKING))

    epilogue = walk(kernel.writes, into_reductions=False)
    return Blocking(
        lanes=lanes,
        tile_rows=tile_rows,
        panel_vectors=vectors,
        slab_depth=slab_depth,
        tiles_per_task=ceil_div(tiles, row_blocks),
        panels_per_task=ceil_div(panels, column_blocks),
        packs_lhs=packs_lhs,
        lhs_by_steps=lhs_by_steps,
        packs_rhs=packs_rhs,
        rhs_is_panels=stored,
        unrolls_epilogue=depth <= _SHORT_DEPTH and not any(map(is_costly, epilogue)),
        prefetched_operands=far_operands(operands, machine),
        narrow_indices=machine.narrow_indices,
        most_tasks=most_tasks,
        task_work=machine.task_work,
    )
