"""Turns a tile's reads and writes into the strides and bounds of a DMA descriptor.

What cannot be said in strides, such as an index read from data, is left for an index tile.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from attrs import define, field, frozen

from xlapy.kernels.index import Atom, Axis, Bound, Guard, Index, Modulo, Quotient
from xlapy.kernels.kernel import Lookup
from xlapy.kernels.space import ceil_div
from xlapy.kernels.tile_work import Edge, Shape, Strides


# Before attrs 25.4, `kw_only` on the class would reach the inherited fields too.
@frozen(eq=False)
class Dim(Axis):
    """A dimension of a tile. `size` is its `extent`, or less at an edge."""

    size: Index = field(kw_only=True)
    #: Sorts dimensions, the slowest-moving first.
    order: tuple[int, ...] = field(kw_only=True)


def shape_of(dims: Sequence[Dim]) -> Shape:
    return tuple(dim.size for dim in dims)


def strides_of(index: Index, dims: Sequence[Dim]) -> Strides:
    return tuple(index.terms.get(dim, 0) for dim in dims)


def dense_offset(dims: Sequence[Dim]) -> Index:
    offset = Index({})
    for dim in dims:
        offset = offset * dim.extent + dim.index
    return offset


def replaced(index: Index, mapping: Mapping[Atom, Index]) -> Index:
    return index.substitute(lambda atom: mapping.get(atom, atom.index)) if mapping else index


def separate(index: Index) -> tuple[Index, Index, Index]:
    """The parts that are the same all over a tile, that are strides, and the rest."""
    parts: tuple[dict[Atom, int], ...] = ({}, {}, {})
    for atom, weight in index.terms.items():
        if isinstance(atom, Dim):
            parts[1][atom] = weight
        else:
            varies = any(isinstance(leaf, Dim | Lookup) for leaf in Index({atom: 1}).leaves())
            parts[2 if varies else 0][atom] = weight
    return Index(parts[0], index.constant), Index(parts[1]), Index(parts[2])


def divided_axes(indices: Sequence[Index]) -> Iterator[tuple[Axis, int]]:
    """Each axis that a division cuts into blocks, with the length of a block."""
    for part in (part for index in indices for part in index.sums()):
        for atom in part.terms:
            if isinstance(atom, Quotient | Modulo):
                for axis, weight in atom.base.terms.items():
                    block, left = divmod(atom.divisor, abs(weight))
                    if isinstance(axis, Axis) and not left and 1 < block < axis.extent:
                        yield axis, block


def sliding_pairs(indices: Sequence[Index]) -> Iterator[tuple[Axis, int, Axis]]:
    """Each (a, k, b) where the indices depend on the axes only through `k * a + b`: a window."""
    nested = [atom.index for index in indices for atom in index.terms if not isinstance(atom, Axis)]
    tangled = {leaf for index in nested for leaf in index.leaves()}
    axes = [x for x in indices[0].terms if isinstance(x, Axis) and x not in tangled]
    for fine in axes:
        for coarse in axes:
            ratio = indices[0].terms[coarse] // indices[0].terms[fine]
            in_step = all(x.terms.get(coarse, 0) == ratio * x.terms.get(fine, 0) for x in indices)
            if coarse is not fine and 0 < ratio < fine.extent and in_step:
                yield coarse, ratio, fine


@define
class Access:
    """An offset and its guard over `dims`, reshaped step by step into what one DMA can do.

    `fixed` dimensions stay as they are, because an index tile is laid out over them.
    """

    dims: list[Dim]
    offset: Index
    guard: Guard
    fixed: Collection[Dim]
    #: Where each position lies in the local tile.
    local: Index = field(factory=lambda: Index({}))
    #: Each (place, size) of a dimension that was split in blocks of which the last is not full.
    _clips: list[tuple[Index, Index]] = field(factory=list)

    @property
    def indices(self) -> list[Index]:
        return [self.offset, *[bound.index for bound in self.guard]]

    def merge_windows(self) -> Index:
        """Load what overlapping windows share only once. Gives the offset in the loaded tile."""
        merges = []
        while found := next(self._windows(), None):
            coarse, ratio, fine = found
            extent = ratio * (coarse.extent - 1) + fine.extent
            joint = Dim(extent, size=(coarse.size - 1) * ratio + fine.size, order=coarse.order)
            self._change({coarse: Index({}), fine: joint.index}, [joint])
            merges.append((joint, coarse.index * ratio + fine.index))
        self.local = offset = dense_offset(self.dims)
        for joint, meaning in reversed(merges):
            offset = replaced(offset, {joint: meaning})
        return offset

    def _windows(self) -> Iterator[tuple[Dim, int, Dim]]:
        for coarse, ratio, fine in sliding_pairs(self.indices):
            both_free = coarse not in self.fixed and fine not in self.fixed
            if isinstance(coarse, Dim) and isinstance(fine, Dim) and both_free:
                yield coarse, ratio, fine

    def split_blocks(self) -> None:
        """Make `d // n` and `d % n` dimensions of their own, as a tiled layout needs."""
        while found := next(self._blocks(), None):
            dim, block = found
            count = (dim.size + (block - 1)) // block
            outer = Dim(ceil_div(dim.extent, block), size=count, order=(*dim.order, 0))
            inner = Dim(block, size=Index.of(block), order=(*dim.order, 1))
            if dim.size % block != Index({}):
                self._clips.append((dim.index, dim.size))
            self._change({dim: outer.index * block + inner.index}, [outer, inner])

    def _blocks(self) -> Iterator[tuple[Dim, int]]:
        for dim, block in sorted(divided_axes(self.indices), key=lambda pair: -pair[1]):
            if isinstance(dim, Dim) and dim not in self.fixed:
                yield dim, block

    def _change(self, mapping: Mapping[Atom, Index], new: Sequence[Dim]) -> None:
        kept = [dim for dim in self.dims if dim not in mapping]
        self.dims = sorted([*kept, *new], key=lambda dim: dim.order)
        self.offset, self.local = replaced(self.offset, mapping), replaced(self.local, mapping)
        self.guard = tuple(Bound(replaced(x.index, mapping), x.limit) for x in self.guard)
        self._clips = [(replaced(place, mapping), size) for place, size in self._clips]

    @property
    def clips(self) -> tuple[Edge, ...]:
        return tuple(self._edge(place, size) for place, size in self._clips)

    @property
    def pads(self) -> tuple[Edge, ...]:
        """The bounds that the DMA engine can check itself."""
        plain = (bound for bound in self.guard if not separate(bound.index)[2].terms)
        return tuple(self._edge(bound.index, Index.of(bound.limit)) for bound in plain)

    @property
    def computed_guard(self) -> Guard:
        return tuple(bound for bound in self.guard if separate(bound.index)[2].terms)

    def _edge(self, index: Index, limit: Index) -> Edge:
        return Edge(separate(index)[0], strides_of(index, self.dims), limit)
