"""Chooses how attention is cut into tasks, blocks of keys and register tiles."""

from __future__ import annotations

import math

from attrs import frozen

from xlapy.ir import F32
from xlapy.kernels.attention import AttentionKernel
from xlapy.kernels.machine import Machine
from xlapy.kernels.matrix_unit import MatrixUnit
from xlapy.kernels.space import ceil_div

#: A tile of sums is this many keys, or columns of the result, by a few vectors of rows.
TILE_HEIGHT = 6
#: Enough to repay rescaling the running sums, and few enough that the weights stay in L1.
_BLOCK_KEYS = 96
#: Enough to repay copying a block of keys and values.
_UNIT_ROWS = 256


@frozen
class AttentionSizes:
    """A row is one query of one head. A unit is some rows that share their keys."""

    lanes: int
    #: With at most so many rows, each is done alone, as they would leave a vector mostly empty.
    few_rows: int
    tile_vectors: int
    #: The most rows in a unit.
    unit_rows: int
    #: Blocks start at multiples of this, so the results do not depend on the number of threads.
    block_keys: int
    #: How many vectors of one row's result are summed at once.
    row_vectors: int
    tasks: int
    task_work: int
    #: Units are made smaller until there are this many, to keep every thread busy.
    least_units: int
    narrow_indices: bool
    #: What multiplies a tile's factors, if they are narrow and one fits the tile.
    matrix_unit: MatrixUnit | None

    @property
    def tile_rows(self) -> int:
        return self.tile_vectors * self.lanes


def choose_attention(kernel: AttentionKernel, machine: Machine) -> AttentionSizes:
    lanes, rows = machine.lanes(4), kernel.queries.extent * kernel.group.extent
    keys, row_size = kernel.keys.extent, kernel.depth.extent + kernel.width.extent
    key_heads = kernel.batch.extent * kernel.key_head.extent
    few_rows = lanes // 2

    # Beside the sums, a tile needs a register for each vector of one factor, and one for the other.
    most_vectors = max((machine.vector_registers - 1) // (TILE_HEIGHT + 1), 1)
    vectors = ceil_div(rows, lanes)
    tile_vectors = ceil_div(vectors, ceil_div(vectors, most_vectors))

    cached_rows = min(machine.l2_bytes // 2 // (4 * row_size), _UNIT_ROWS)
    tile_rows = tile_vectors * lanes
    unit_tiles = min(max(cached_rows // tile_rows, 1), ceil_div(rows, tile_rows))
    # Reading a key takes as long as using it for a few rows.
    tasks = machine.task_count(key_heads * max(rows, few_rows) * keys * row_size)

    key_grain = math.lcm(TILE_HEIGHT, lanes)
    cached_keys = max(machine.l2_bytes // 4 // (4 * row_size), 1)
    block_keys = ceil_div(min(keys, cached_keys, _BLOCK_KEYS), key_grain) * key_grain
    return AttentionSizes(
        lanes,
        few_rows,
        tile_vectors,
        unit_tiles * tile_rows,
        block_keys,
        row_vectors=max(machine.vector_registers // 2, 1),
        tasks=tasks,
        task_work=machine.task_work,
        least_units=min(tasks, 2 * machine.threads),
        narrow_indices=machine.narrow_indices,
        matrix_unit=_choose_unit(kernel, machine),
    )


def _choose_unit(kernel: AttentionKernel, machine: Machine) -> MatrixUnit | None:
    element, lanes = kernel.writes[0].element, machine.lanes(4)

    def fits(unit: MatrixUnit) -> bool:
        divides = TILE_HEIGHT % unit.rows == lanes % unit.columns == lanes % unit.depth == 0
        return divides and element != F32 and unit.takes(element, element, F32)

    return next(filter(fits, machine.matrix_units), None)
