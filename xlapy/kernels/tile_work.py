"""What the tiling schedule asks of a device's engines: the `work` of its `Start` instructions.

Shapes and offsets are `Index`es over loop counters, so a tile at an edge is simply smaller.
Strides and offsets count elements.
"""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import ClassVar, TypeAlias

from attrs import frozen

from xlapy.instructions.program import Buffer
from xlapy.ir import ElementType, Op
from xlapy.kernels.index import Atom, Index
from xlapy.kernels.machine import require, require_whole

Shape: TypeAlias = tuple[Index, ...]
Strides: TypeAlias = tuple[int, ...]


@frozen
class TileMachine:
    """A device whose compute units work on a local memory that DMA engines fill and empty."""

    local_bytes: int
    alignment: int
    #: For DMA: bytes a cycle, cycles of delay, and the fewest bytes that one access costs.
    bandwidth: int
    latency: int
    burst: int
    lanes: int
    #: The side of the matrix unit, and how many sums it holds. With no `products` they may be 0.
    array: int
    accumulators: int
    #: For each type of factor that the matrix unit takes: the sums' type, and cycles per row.
    #: Floats are never summed in less than f32, so an entry with narrower sums goes unused.
    products: Mapping[ElementType, tuple[ElementType, int]]

    def __attrs_post_init__(self) -> None:
        is_table = isinstance(self.products, Mapping) and all(
            map(_is_product, self.products.items())
        )
        rule = "a mapping from each type of factor to (the type of its sums, cycles per row)"
        require(self, "products", is_table, rule)
        least = 1 if self.products else 0
        require_whole(self, local_bytes=1, alignment=1, burst=1, lanes=1)
        require_whole(self, array=least, accumulators=least)
        require(self, "bandwidth", _is_amount(self.bandwidth) and self.bandwidth > 0, "above 0")
        require(self, "latency", _is_amount(self.latency), "at least 0")


def _is_amount(value: object) -> bool:
    """A speed only steers the choice of tiles, so it need not be whole."""
    return isinstance(value, Real) and float(value) >= 0


def _is_product(entry: object) -> bool:
    match entry:
        case ElementType(), [ElementType(), cycles]:
            return _is_amount(cycles)
    return False


@frozen(cache_hash=True)
class Least(Atom):
    """The lesser of `index` and `limit`."""

    base: Index
    limit: int

    @property
    def span(self) -> tuple[int, int]:
        return min(self.base.low, self.limit), min(self.base.high, self.limit)


@frozen
class Region:
    """Elements of a local buffer, from its start. A stride of 0 repeats one."""

    buffer: Buffer
    element: ElementType
    strides: Strides


@frozen
class Splat:
    element: ElementType
    bits: int


@frozen
class Edge:
    """It holds at the positions where `0 <= start + sum(coordinate * step) < limit`."""

    start: Index
    steps: Strides
    limit: Index


@frozen
class Remote:
    """Elements of the kernel's operand number `operand`.

    `index`, if given, adds its element to each offset. A position with a negative index, or where
    one of `pads` fails, loads as zero and is not stored. One where one of `clips` fails does not
    exist: no memory is touched for it.
    """

    operand: int
    start: Index
    strides: Strides
    index: Region | None
    pads: tuple[Edge, ...]
    clips: tuple[Edge, ...]


@frozen
class Work:
    """It gives `target` a value at each position of `shape`."""

    engine: ClassVar[str] = "vector"

    shape: Shape

    def __str__(self) -> str:
        op = getattr(self, "op", None)
        name = type(self).__name__.lower() + (f" {op.name}" if op else "")
        return f"{name} {_sizes(self.shape)}"


def _sizes(*shapes: Shape) -> str:
    return "".join(f"[{' '.join(str(size.high) for size in shape)}]" for shape in shapes)


@frozen
class Load(Work):
    engine = "load"
    stored_as = "TileLoad"

    target: Region
    source: Remote


@frozen
class Store(Work):
    """Positions are stored in row-major order. `op`, if given, joins each to what is there."""

    engine = "store"
    stored_as = "TileStore"

    target: Remote
    source: Region
    op: Op | None


@frozen
class Map(Work):
    """An elementwise op. A `Convert` to the same type is a copy."""

    stored_as = "TileMap"

    target: Region
    op: Op
    sources: tuple[Region | Splat, ...]


@frozen
class Count(Work):
    """`start + sum(coordinate * step)`."""

    target: Region
    start: Index
    steps: Strides


@frozen
class Fold(Work):
    """Joins to `target` all of `source` along the further dimensions `folded`, in any order."""

    target: Region
    op: Op
    folded: Shape
    source: Region


@frozen
class Product(Work):
    """Adds to the accumulators `[shape, rows, columns]` the products along `depth`.

    `lhs` is `[shape, rows, depth]` and `rhs` is `[shape, columns, depth]`.
    """

    engine = "matrix"

    rows: Shape
    columns: Shape
    depth: Shape
    lhs: Region
    rhs: Region

    def __str__(self) -> str:
        return f"product {_sizes(self.shape, self.rows, self.columns, self.depth)}"


@frozen
class Drain(Work):
    """Moves the accumulators to `target`, and leaves them zero."""

    engine = "matrix"

    target: Region
