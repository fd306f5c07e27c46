"""Emits a kernel as loops over tiles, first in program order and then with engines overlapped."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from attrs import evolve

from xlapy.errors import UnsupportedError
from xlapy.instructions import Repeat, Steps, overlap
from xlapy.ir import Op, ops
from xlapy.kernels.contraction import Contraction
from xlapy.kernels.index import Atom, Axis, Bound, Guard, Index
from xlapy.kernels.kernel import (
    Apply,
    Expr,
    Holds,
    IndexValue,
    Kernel,
    Literal,
    Lookup,
    Read,
    Reduced,
    Write,
)
from xlapy.kernels.space import ceil_div
from xlapy.kernels.tile_work import Drain, Fold, Least, Load, Map, Product, Remote, Store
from xlapy.kernels.tiled.access import (
    Access,
    Dim,
    dense_offset,
    replaced,
    separate,
    shape_of,
    strides_of,
)
from xlapy.kernels.tiled.sizes import Tiling
from xlapy.kernels.tiled.values import Level, Tile, Value, splat


class TileEmitter:
    def __init__(
        self, offsets: Mapping[Expr, Index], product: Contraction | None, tiling: Tiling
    ) -> None:
        self._offsets, self._product, self._tiling = offsets, product, tiling
        self._counters: dict[Axis, Axis] = {}
        self._dims: dict[Axis, Dim] = {}
        #: Each axis as the tile's corner plus the place in the tile.
        self._meaning: dict[Atom, Index] = {}
        for order, (axis, size) in enumerate(tiling.sizes.items()):
            self._counters[axis] = Axis(ceil_div(axis.extent, size))
            self._meaning[axis] = corner = self._counters[axis].index * size
            if size > 1:
                left = Least(Index.of(axis.extent) - corner, size).index
                self._dims[axis] = Dim(size, size=left, order=(order,))
                self._meaning[axis] += self._dims[axis].index

    def emit(self, kernel: Kernel) -> Steps:
        top = Level()
        with self._loops(top, kernel.axes) as level:
            # All values first, since a result may overwrite an operand of another.
            stores = [self._store(write, level, kernel.axes) for write in kernel.writes]
            for store in stores:
                level.start(store)
        return overlap(tuple(top.steps), self._tiling.double_buffer)

    @contextmanager
    def _loops(self, level: Level, axes: Sequence[Axis]) -> Iterator[Level]:
        """A loop joins its parent only when it closes, after all that was moved out of it."""
        outer = level
        for axis in axes:
            if self._counters[axis].extent > 1:
                level = Level(level, axis, level.names)
        yield level
        while level is not outer:
            assert level.parent and level.axis
            counter = self._counters[level.axis]
            level.parent.steps.append(Repeat(counter, counter.extent, tuple(level.steps)))
            level = level.parent

    def _dims_of(self, axes: Iterable[Axis]) -> list[Dim]:
        return sorted((self._dims[x] for x in axes if x in self._dims), key=lambda dim: dim.order)

    def _value(self, root: Expr, level: Level) -> Value:
        pending = [root]
        while pending:
            expr = pending[-1]
            home = level.home_of(expr)
            if missing := [x for x in expr.needs if x not in home.home_of(x).values]:
                pending += reversed(missing)
            elif pending.pop() not in home.values:
                home.values[expr] = self._compute(expr, home)
        return level.home_of(root).values[root]

    def _compute(self, expr: Expr, level: Level) -> Value:
        match expr:
            case Literal():
                return splat(expr.value)
            case Read():
                return self._load(expr, level)
            case IndexValue():
                index = replaced(expr.index, self._meaning)
                return level.index(index, expr.element, self._looked_up(expr, level))
            case Holds():
                return level.holds(self._guard(expr.guard), self._looked_up(expr, level))
            case Apply():
                operands = [level.home_of(each).values[each] for each in expr.operands]
                if isinstance(expr.op, ops.Bitcast):
                    return evolve(operands[0], element=expr.element)
                return level.apply(expr.op, *operands)
        assert isinstance(expr, Reduced)
        if self._product is not None:
            return self._multiply(self._product, level)
        return self._fold(expr, level)

    def _looked_up(self, expr: Expr, level: Level) -> dict[Atom, Value]:
        return {each: self._value(each.value, level) for each in _lookups(expr)}

    def _guard(self, guard: Guard) -> Guard:
        return tuple(Bound(replaced(each.index, self._meaning), each.limit) for each in guard)

    def _access(self, expr: Read | Write, axes: Iterable[Axis]) -> Access:
        offset = replaced(self._offsets[expr], self._meaning)
        fixed = self._dims_of({axis for each in _lookups(expr) for axis in each.value.axes})
        return Access(self._dims_of(axes), offset, self._guard(expr.guard), fixed)

    def _remote(self, expr: Read | Write, access: Access, level: Level) -> Remote:
        access.split_blocks()
        start, strided, rest = separate(access.offset)
        index, guard = None, access.computed_guard
        if rest.terms or guard:
            tile = level.index_tile(rest - rest.low, guard, self._looked_up(expr, level))
            index, start = tile.over(access.dims), start + rest.low
        strides = strides_of(strided, access.dims)
        return Remote(expr.operand, start, strides, index, access.pads, access.clips)

    def _load(self, read: Read, level: Level) -> Tile:
        access = self._access(read, read.axes)
        offset, room = access.merge_windows(), access.dims
        source = self._remote(read, access, level)
        shape, local, dims = shape_of(access.dims), access.local, access.dims
        buffer = level.once(
            read.element,
            room,
            lambda to: Load(shape, Tile(to, read.element, local).over(dims), source),
        )
        return Tile(buffer, read.element, offset)

    def _store(self, write: Write, level: Level, axes: Sequence[Axis]) -> Store:
        op, value = _accumulation(write)
        tile = level.home_of(value).in_memory(self._value(value, level))
        access = self._access(write, axes)
        access.local = tile.offset
        target = self._remote(write, access, level)
        source = evolve(tile, offset=access.local).over(access.dims)
        return Store(shape_of(access.dims), target, source, op)

    def _fold(self, expr: Reduced, level: Level) -> Tile:
        reduction = expr.reduction
        if reduction.combiner is None:
            raise UnsupportedError("a tiled reduction must be of one input by one commutative op")
        kept, folded = self._dims_of(expr.axes), self._dims_of(reduction.axes)
        total = Tile(level.allocate(expr.element, kept), expr.element, dense_offset(kept))
        shape, target = shape_of(kept), total.over(kept)
        initial = self._value(reduction.initial[0], level)
        first = initial.over(kept) if isinstance(initial, Tile) else initial
        level.start(Map(shape, target, ops.Convert(expr.element), (first,)))
        with self._loops(level, reduction.axes) as inner:
            source = self._tile(reduction.inputs[0], inner).over(kept + folded)
            inner.start(Fold(shape, target, reduction.combiner, shape_of(folded), source))
        return total

    def _multiply(self, product: Contraction, level: Level) -> Tile:
        groups = (product.batch, product.rows, product.columns, product.depth)
        batch, rows, columns, depth = dims = [self._dims_of(each.axes) for each in groups]
        with self._loops(level, product.depth.axes) as inner:
            lhs = self._tile(product.lhs, inner).over(batch + rows + depth)
            rhs = self._tile(product.rhs, inner).over(batch + columns + depth)
            b, m, n, k = map(shape_of, dims)
            inner.start(Product(b, m, n, k, lhs, rhs))
        kept, element = batch + rows + columns, product.total.element
        total = Tile(level.allocate(element, kept), element, dense_offset(kept))
        level.start(Drain(shape_of(kept), total.over(kept)))
        return total

    def _tile(self, expr: Expr, level: Level) -> Tile:
        return level.home_of(expr).in_memory(self._value(expr, level))


def _lookups(expr: Expr) -> list[Lookup]:
    return [leaf for index in expr.indices for leaf in index.leaves() if isinstance(leaf, Lookup)]


def _accumulation(write: Write) -> tuple[Op | None, Expr]:
    """The op by which a write joins a value to what is already there, if any, and that value."""
    value = write.value
    if isinstance(value, Apply) and len(value.operands) == 2:
        held, new = value.operands
        if isinstance(held, Read) and held.operand == write.operand:
            return value.op, new
    return None, value
