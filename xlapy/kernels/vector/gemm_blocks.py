"""Deals the blocks of a matrix product out to tasks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from xlapy.kernels.contraction import Contraction
from xlapy.kernels.index import Index
from xlapy.kernels.lengths import (
    live_at,
    live_points,
    live_share,
    live_tasks,
    split_position,
    steps_over,
)
from xlapy.kernels.scope import Scope
from xlapy.kernels.space import ceil_div
from xlapy.kernels.vector.gemm_sizes import Blocking


class Block(NamedTuple):
    """Some tiles of rows by some panels of columns, of the product that `scope` has bound."""

    scope: Scope
    first_tile: Index
    last_tile: Index
    first_panel: Index
    last_panel: Index


def _counts(product: Contraction, blocking: Blocking) -> tuple[int, int, int, int]:
    """The tiles, the panels, and the blocks of each."""
    tiles = ceil_div(product.rows.extent, blocking.tile_rows)
    panels = ceil_div(product.columns.extent, blocking.panel_width)
    blocks = ceil_div(tiles, blocking.tiles_per_task), ceil_div(panels, blocking.panels_per_task)
    return tiles, panels, *blocks


def task_count(product: Contraction, blocking: Blocking) -> int:
    *_, row_blocks, column_blocks = _counts(product, blocking)
    return product.batch.extent * row_blocks * column_blocks


def own_block(scope: Scope, product: Contraction, blocking: Blocking) -> Iterator[Block]:
    """With no lengths, each task is one block."""
    writer, (tiles, panels, row_blocks, column_blocks) = scope.writer, _counts(product, blocking)
    first_panel = writer.task % column_blocks * blocking.panels_per_task
    first_tile = writer.task // column_blocks % row_blocks * blocking.tiles_per_task
    scope = scope.bind(product.batch.at(writer.task // (row_blocks * column_blocks)))
    last_tile = writer.at_most(first_tile + blocking.tiles_per_task, tiles)
    last_panel = writer.at_most(first_panel + blocking.panels_per_task, panels)
    yield Block(scope, first_tile, last_tile, first_panel, last_panel)


def live_blocks(scope: Scope, product: Contraction, blocking: Blocking) -> Iterator[Block]:
    """Cut the live part into a block for each task, or more for the caches, and loop over ours."""
    writer, spans = scope.writer, (product.batch, product.rows, product.columns, product.depth)
    batch, rows, columns, depth = (live_points(scope, span.axes) for span in spans)
    tiles = steps_over(writer, rows, blocking.tile_rows)
    panels = steps_over(writer, columns, blocking.panel_width)
    across = steps_over(writer, panels, blocking.panels_per_task)
    down, tasks = steps_over(writer, tiles, blocking.tiles_per_task), Index.of(1)
    if writer.task.high:
        work = writer.times(writer.times(batch, rows + 4), writer.times(columns, depth)) // 2
        tasks = live_tasks(writer, work, blocking.task_work)
        wanted = steps_over(writer, tasks, batch)
        # Each block of columns reads or packs the left factor again, and each of rows the right.
        preferred = Index.of(1) if blocking.packs_lhs else wanted
        if blocking.rhs_is_panels:
            is_wide = writer.at_most(writer.divide(columns, rows)[0], 1)
            preferred = writer.times(is_wide, preferred)
        preferred = writer.greatest(preferred, steps_over(writer, wanted, tiles))
        across = writer.greatest(across, writer.least(preferred, panels))
        down = writer.greatest(down, writer.least(steps_over(writer, wanted, across), tiles))

    count = writer.times(batch, writer.times(down, across))
    with writer.loop(*live_share(writer, writer.task, tasks, count)) as number:
        position, row_block, column_block = split_position(writer, number, (batch, down, across))
        last_tile, first_tile = live_share(writer, row_block, down, tiles)
        last_panel, first_panel = live_share(writer, column_block, across, panels)
        one = scope.bind(live_at(scope, product.batch, position))
        yield Block(one, first_tile, last_tile, first_panel, last_panel)
