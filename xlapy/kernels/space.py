"""Treats several axes of a kernel as one, and reads how its accesses move along them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from attrs import frozen

from xlapy.kernels.index import Axis, Guard, Index, unflatten, within
from xlapy.kernels.kernel import Expr, Lookup, Read, Write, walk

#: The index that each axis stands at, and the guard that holds when that is inside the space.
Bindings = dict[Axis, tuple[Index, Guard]]


@frozen
class Span:
    """Axes counted through in row-major order by one index.

    The axes of a run are neighbours in every access, so the run needs no division to take apart.
    """

    runs: tuple[tuple[Axis, ...], ...]

    @staticmethod
    def of(axes: Iterable[Axis], expressions: Iterable[Expr]) -> Span:
        expressions = tuple(expressions)
        sums = {part for each in expressions for index in each.indices for part in index.sums()}
        runs: list[tuple[Axis, ...]] = []
        for axis in axes:
            if runs and _are_neighbours(runs[-1][-1], axis, sums):
                runs[-1] += (axis,)
            else:
                runs.append((axis,))
        return Span(tuple(runs))

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(axis for run in self.runs for axis in run)

    @property
    def extent(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    @property
    def has_lengths(self) -> bool:
        return any(axis.length for axis in self.axes)

    @property
    def is_prefix(self) -> bool:
        """Whether its live points come first, with no padding among them."""
        return not any(axis.length for axis in self.axes[1:])

    @property
    def outer(self) -> Span:
        return Span(self.runs[:-1])

    @property
    def inner(self) -> Span:
        return Span(self.runs[-1:])

    def at(self, position: Index | int) -> Bindings:
        """Bind the axes to a position, which may lie past the end."""
        position = Index.of(position)
        extents = [math.prod(axis.extent for axis in run) for run in self.runs]
        bindings: Bindings = {}
        guard = within(position, self.extent)
        for run, index in zip(self.runs, unflatten(position, extents)):
            bindings.update({axis: (Index.of(0), ()) for axis in run[:-1]})
            bindings[run[-1]] = (index, guard)
            guard = ()
        return bindings

    def stride(self, access: Read | Write) -> int | None:
        """How far an access moves per step of the innermost run; None if it is irregular."""
        axis = self.runs[-1][-1]
        for atom in access.offset.terms:
            for leaf in atom.index.leaves() if atom is not axis else ():
                if leaf is axis or (isinstance(leaf, Lookup) and axis in leaf.value.axes):
                    return None
        return access.offset.terms.get(axis, 0)

    def is_dense_for(self, roots: Iterable[Expr]) -> bool:
        """Whether every read under `roots` is contiguous or constant along the innermost run."""
        reads = (each for each in walk(roots) if isinstance(each, Read))
        return bool(self.runs) and all(self.stride(read) in (0, 1) for read in reads)


def _are_neighbours(outer: Axis, inner: Axis, sums: Iterable[Index]) -> bool:
    return (
        not inner.length
        and outer.ordered == inner.ordered
        and all(
            part.terms.get(outer, 0) == part.terms.get(inner, 0) * inner.extent for part in sums
        )
    )


def ceil_div(amount: int, step: int) -> int:
    return -(-amount // step)


def power_of_two_above(amount: int) -> int:
    """The least power of two that is at least `amount`."""
    return 1 << max(amount - 1, 0).bit_length()


def power_of_two_below(amount: int) -> int:
    """The greatest power of two that is at most `amount`, or else 1."""
    return 1 << max(amount, 1).bit_length() - 1


def widest_itemsize(expressions: Sequence[Expr]) -> int:
    return max(each.element.itemsize for each in expressions)
