"""Describes an instruction that multiplies two small matrices and adds the product to a third."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cache, cached_property

import ml_dtypes
import numpy as np
from attrs import field, frozen

from xlapy.errors import XlapyError
from xlapy.ir import F32, I8, I32, U8, Array, ElementType, element_type
from xlapy.ir.numerics import convert
from xlapy.kernels.index import Index

#: A digit's radix, and how far a step of it moves along each of a matrix's two axes.
Digit = tuple[int, int, int]


def _digits(given: Iterable[Sequence[int]]) -> tuple[Digit, ...]:
    return tuple((radix, first, second) for radix, first, second in given)


@frozen
class FragmentLayout:
    """Which element of a matrix each lane of each thread holds.

    The number of a lane, and that of a thread, are split into digits, lowest first. Each digit is
    (radix, step along the first axis, step along the second). The axes are (row, depth) for a
    left factor, (column, depth) for a right one, and (row, column) for the sums.
    """

    lanes: tuple[Digit, ...] = field(converter=_digits)
    threads: tuple[Digit, ...] = field(default=(), converter=_digits)

    @staticmethod
    def in_order(first: int, second: int) -> FragmentLayout:
        """One thread holds it all, with the second axis moving fastest."""
        return FragmentLayout([(second, 0, 1), (first, 1, 0)])

    @property
    def lane_count(self) -> int:
        return math.prod(radix for radix, _, _ in self.lanes)

    @property
    def thread_count(self) -> int:
        return math.prod(radix for radix, _, _ in self.threads)

    def at(self, thread: Index | int, lane: Index | int) -> tuple[Index, Index]:
        """The place in the matrix. Thread numbers wrap round, so a block's own will do."""
        first = second = Index.of(0)
        for number, digits in ((Index.of(thread), self.threads), (Index.of(lane), self.lanes)):
            for radix, first_step, second_step in digits:
                first += number % radix * first_step
                second += number % radix * second_step
                number //= radix
        return first, second

    @cached_property
    def places(self) -> Array:
        """`at` for every thread and lane, as an array [2, thread, lane]."""
        places = np.zeros((2, 1), np.int64)
        for radix, *steps in (*self.lanes, *self.threads):
            moves = np.outer(steps, np.arange(radix))
            places = (moves[:, :, None] + places[:, None, :]).reshape(2, -1)
        return places.reshape(2, self.thread_count, self.lane_count)


@frozen(kw_only=True, cache_hash=True)
class MatrixUnit:
    """One instruction: `total[row, column] += lhs[row, step] * rhs[column, step]` for each step.

    Factors are widened to the type of the sums, which may be added up in any order. Each of the
    three matrices is one register, its fragment, in each of the threads that run it together.
    """

    #: For people to read. Two units that differ in nothing else are the same.
    name: str = field(eq=False)
    rows: int
    columns: int
    depth: int
    lhs: ElementType = field(converter=element_type)
    rhs: ElementType = field(converter=element_type)
    total: ElementType = field(converter=element_type)
    lhs_layout: FragmentLayout = field()
    rhs_layout: FragmentLayout = field()
    total_layout: FragmentLayout = field()
    #: If it is right only for right factors up to some magnitude, that magnitude. It is then used
    #: only for weights that are known to be so small.
    rhs_limit: int | None = None
    #: The vector registers that it needs for itself, if it is really several instructions.
    temporaries: int = 0
    #: On a grid: whether a fragment can be loaded from a tile that has the depth as its slow axis.
    loads_transposed: bool = False
    #: A deviation: subnormal factors, products and sums may count as zero.
    flushes_subnormals: bool = False

    @lhs_layout.default
    def _lhs_in_order(self) -> FragmentLayout:
        return FragmentLayout.in_order(self.rows, self.depth)

    @rhs_layout.default
    def _rhs_in_order(self) -> FragmentLayout:
        return FragmentLayout.in_order(self.columns, self.depth)

    @total_layout.default
    def _total_in_order(self) -> FragmentLayout:
        return FragmentLayout.in_order(self.rows, self.columns)

    def __attrs_post_init__(self) -> None:
        for name in ("rows", "columns", "depth"):
            size = getattr(self, name)
            is_power = isinstance(size, int) and size > 0 and size.bit_count() == 1
            self._require(is_power, f"{name} must be a power of two, not {size!r}")
        self._require(self.total in (I32, F32), f"total must be i32 or f32, not {self.total}")
        for name, factor in (("lhs", self.lhs), ("rhs", self.rhs)):
            same_kind = factor.is_float if self.total == F32 else factor.is_integer
            problem = f"{name} must have 8 to 32 bits and the kind of {self.total}, unlike {factor}"
            self._require(same_kind and 8 <= factor.bits <= 32, problem)
        for name, layout, shape in (
            ("lhs_layout", self.lhs_layout, (self.rows, self.depth)),
            ("rhs_layout", self.rhs_layout, (self.columns, self.depth)),
            ("total_layout", self.total_layout, (self.rows, self.columns)),
        ):
            held = sorted(map(tuple, layout.places.reshape(2, -1).T))
            problem = f"{name} must hold each element of a {shape[0]} by {shape[1]} matrix once"
            self._require(held == list(np.ndindex(shape)), problem)
            problem = f"{name} must have as many threads as total_layout"
            self._require(layout.thread_count == self.threads, problem)

    def _require(self, holds: bool, problem: str) -> None:
        if not holds:
            raise XlapyError(f"the matrix unit {self.name}: {problem}")

    @property
    def threads(self) -> int:
        """How many neighbouring threads run it together."""
        return self.total_layout.thread_count

    def takes(
        self, lhs: ElementType, rhs: ElementType, total: ElementType, largest_rhs: float = math.inf
    ) -> bool:
        """Whether it computes a product of such factors, whose sums are kept in `total`."""
        if self.rhs_limit is not None and largest_rhs > self.rhs_limit:
            return False
        return total == self.total and _holds(self.lhs, lhs) and _holds(self.rhs, rhs)

    def evaluate(self, lhs: Array, rhs: Array, total: Array) -> Array:
        """Its plain meaning. The arguments and the result are fragments: [..., thread, lane]."""
        left = self._matrix(lhs, self.lhs_layout, (self.rows, self.depth))
        right = self._matrix(rhs, self.rhs_layout, (self.columns, self.depth))
        sums = self._matrix(total, self.total_layout, (self.rows, self.columns))
        for step in range(self.depth):
            terms = self._flushed(left[..., :, None, step] * right[..., None, :, step], self.total)
            sums = self._flushed(sums + terms, self.total)
        return np.asarray(sums[(..., *self.total_layout.places)])

    def _matrix(self, fragments: Array, layout: FragmentLayout, shape: tuple[int, int]) -> Array:
        matrix = np.empty((*fragments.shape[:-2], *shape), self.total.dtype)
        matrix[(..., *layout.places)] = convert(fragments, self.total)
        return self._flushed(matrix, element_type(fragments.dtype))

    def _flushed(self, values: Array, element: ElementType) -> Array:
        if not (self.flushes_subnormals and element.is_float):
            return values
        least = float(ml_dtypes.finfo(element.dtype).smallest_normal)
        return np.where(np.abs(values) < least, values * 0, values)


def _holds(wide: ElementType, narrow: ElementType) -> bool:
    """Integers may be widened to suit a unit. Floats must be what the program says."""
    if not (wide.is_integer and narrow.is_integer and narrow.bits >= 8):
        return wide == narrow
    (low, high), (least, most) = wide.integer_range, narrow.integer_range
    return low <= least and most <= high


@cache
def byte_dot_units(lanes: int) -> tuple[MatrixUnit, ...]:
    """Four products of bytes in each lane, as `Machine.multiplies_bytes` promises."""
    return tuple(
        MatrixUnit(name="byte_dot", rows=1, columns=lanes, depth=4, lhs=lhs, rhs=I8, total=I32)
        for lhs in (I8, U8)
    )
