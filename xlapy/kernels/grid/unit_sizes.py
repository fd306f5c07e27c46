"""Chooses the tiles of a product that a grid's matrix unit multiplies, and how to stage them."""

from __future__ import annotations

import math
from collections.abc import Iterator

from attrs import frozen

from xlapy.ir import ElementType
from xlapy.kernels.contraction import Contraction
from xlapy.kernels.grid.sizes import MIN_GEMM_SIDE, aligned
from xlapy.kernels.kernel import Expr
from xlapy.kernels.machine import GridMachine
from xlapy.kernels.space import Span, ceil_div
from xlapy.kernels.unit_tile import UnitProduct

#: Each line in shared memory is this much longer than its data, so that eight neighbouring lines
#: start in different banks. It is also the widest store to one.
PAD_BYTES = 16
#: The sums that a thread can hold, beside its fragments and a few wide loads in flight.
_MOST_SUMS = 128
#: The same beside many narrow loads, each of which takes a register and an address.
_FEWER_SUMS = 64
#: The most loads of one factor that a thread has in flight.
_MOST_LOADS = 16


@frozen
class Staging:
    """How a slab of one factor gets from its operand to shared memory."""

    element: ElementType
    #: Whether a thread's reads run along the depth, and how many neighbours each one brings.
    by_depth: bool
    lanes: int
    #: Whether the lines in shared memory run across the depth.
    transposed: bool
    #: The steps of depth that a thread reads across, and transposes in its registers.
    steps: int = 1


@frozen(kw_only=True)
class UnitGemmSizes:
    #: Of a block's square tile of results.
    side: int
    #: A team is the threads that run the unit together. Each team owns a part of the tile.
    teams_down: int
    teams_across: int
    threads: int
    slab_depth: int
    lhs: Staging
    rhs: Staging

    def pitch(self, factor: Staging) -> int:
        length = self.side if factor.transposed else self.slab_depth
        return length + PAD_BYTES // factor.element.itemsize

    def stage_size(self, factor: Staging) -> int:
        return (self.slab_depth if factor.transposed else self.side) * self.pitch(factor)

    def loads(self, factor: Staging) -> int:
        """Of each thread, for each slab."""
        return self.side * self.slab_depth // (self.threads * factor.lanes)

    def grid(self, product: Contraction) -> tuple[int, int, int]:
        down, across = (ceil_div(x.extent, self.side) for x in (product.rows, product.columns))
        return product.batch.extent, down, across


def choose_unit_gemm(found: UnitProduct, machine: GridMachine) -> UnitGemmSizes | None:
    """The largest tile that fits a block and still gives every multiprocessor one."""
    product = found.product
    narrowest = min(product.rows.extent, product.columns.extent)
    if min(narrowest, product.depth.extent) < MIN_GEMM_SIDE:
        return None

    def fits(tile: UnitGemmSizes) -> bool:
        factors = tile.lhs, tile.rhs
        shared_bytes = sum(aligned(2 * tile.stage_size(x) * x.element.itemsize) for x in factors)
        is_wide = all(x.lanes * x.steps * x.element.itemsize >= PAD_BYTES for x in factors)
        return (
            tile.threads <= machine.block_threads
            and shared_bytes <= machine.shared_bytes
            and tile.side**2 // tile.threads <= (_MOST_SUMS if is_wide else _FEWER_SUMS)
            and max(map(tile.loads, factors)) <= _MOST_LOADS
        )

    def is_filled(tile: UnitGemmSizes) -> bool:
        blocks = math.prod(tile.grid(product))
        return tile.side <= 32 or (2 * narrowest > tile.side and blocks >= machine.resident_blocks)

    return next((x for x in _candidates(found, machine) if fits(x) and is_filled(x)), None)


def _candidates(found: UnitProduct, machine: GridMachine) -> Iterator[UnitGemmSizes]:
    """Best first. The larger a team's part, the less it reads of shared memory for each product."""
    unit, product = found.unit, found.product
    itemsize = max(unit.lhs.itemsize, unit.rhs.itemsize)
    for side, down, across in ((128, 2, 2), (128, 2, 4), (64, 2, 2), (32, 2, 2), (32, 1, 1)):
        for line_bytes in (64, 32):
            threads, depth = down * across * unit.threads, max(line_bytes // itemsize, unit.depth)
            share = side * depth // threads
            if side < max(down * unit.rows, across * unit.columns) or not share:
                continue
            yield UnitGemmSizes(
                side=side,
                teams_down=down,
                teams_across=across,
                threads=threads,
                slab_depth=depth,
                lhs=_staging(found, product.lhs, product.rows, unit.lhs, share, machine),
                rhs=_staging(found, product.rhs, product.columns, unit.rhs, share, machine),
            )


def _staging(
    found: UnitProduct,
    factor: Expr,
    span: Span,
    element: ElementType,
    share: int,
    machine: GridMachine,
) -> Staging:
    """`share` is how many of a slab's elements each thread brings."""
    depth, chunk = found.product.depth, PAD_BYTES // element.itemsize
    by_depth = depth.is_dense_for([factor]) or not span.is_dense_for([factor])
    along = depth if by_depth else span
    widest = max(min(machine.access_bytes, PAD_BYTES) // element.itemsize, 1)
    lanes = math.gcd(widest, share, along.inner.extent) if along.is_dense_for([factor]) else 1
    if by_depth or found.unit.loads_transposed:
        return Staging(element, by_depth, lanes, transposed=not by_depth)
    # A word from each of several lines makes a whole chunk for each of its columns.
    lanes = min(lanes, 4 // element.itemsize)
    return Staging(element, by_depth, lanes, transposed=False, steps=min(chunk, share // lanes))
