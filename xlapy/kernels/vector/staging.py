"""Copies a strided read into a tile of local memory, transposing squares in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xlapy.kernels.index import Index
from xlapy.kernels.kernel import Expr, Read
from xlapy.kernels.routine import Memory, Register
from xlapy.kernels.transposition import TilePoint
from xlapy.kernels.vector.prefetching import prefetch
from xlapy.kernels.writer import Lane, Writer


def stage_transposed(
    writer: Writer,
    expr: Expr,
    point: TilePoint,
    tile: Memory,
    place: Callable[[Index, Index], Index],
    shape: tuple[Index | int, Index | int],
    lanes: int,
    is_far: bool = False,
) -> None:
    """Fill a tile from an expression that is contiguous down its columns, a square at a time."""
    lane = Lane(lanes).index
    with writer.loop(shape[1] // lanes) as across, writer.loop(shape[0] // lanes) as down:
        row, column = down * lanes, across * lanes
        square = [point(row + lane, column + each).value(expr) for each in range(lanes)]
        if is_far and isinstance(expr, Read):
            for each in range(lanes):
                prefetch(point(row, column + lanes + each), [expr], 1)
        for each, vector in enumerate(transpose_square(writer, square)):
            writer.store(tile, place(row + each, column + lane), vector)


def transpose_square(
    writer: Writer, square: Sequence[Register], together: int = 1
) -> Sequence[Register]:
    """Interleaving the two halves of the rows, once per bit of the side, transposes a square.

    Each of its elements is `together` neighbouring lanes.
    """
    side = len(square)
    half = side // 2
    square = [writer.spread(vector, side * together) for vector in square]
    zips = [[start + k // 2 + k % 2 * side for k in range(side)] for start in (0, half)]
    zips = [[pick * together + k for pick in picks for k in range(together)] for picks in zips]
    for _ in range(side.bit_length() - 1):
        pairs = zip(square[:half], square[half:])
        square = [writer.shuffle(pair, picks) for pair in pairs for picks in zips]
    return square
