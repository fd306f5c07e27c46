"""One function while it is padded: its values at their capacities, and its lengths as values."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NoReturn

from xlapy.ir import I32, I64, Array, Builder, ElementType, TensorType, Value, formulas, ops
from xlapy.ir.formulas import Formula, Guard
from xlapy.ir.ops.sizes import map_sizes
from xlapy.ir.sizes import formula_of, is_open, maximum, minimum, range_of, settled
from xlapy.ir.symbols import Symbols

_DIRECTIONS = {"==": "EQ", "!=": "NE", ">=": "GE"}


class Restart(Exception):
    """A size has been fixed, so what is built so far has the wrong capacities."""


def capacity(size: int) -> int:
    return max(int(range_of(size)[1]), 0) if is_open(size) else settled(size)


def pin(sizes: Sequence[int]) -> NoReturn:
    for size in sizes:
        int(size)
    raise Restart


def _is_zero(fill: Value | Array | float, source: ops.UniformDequantize) -> bool:
    """Whether one stored integer stands for it everywhere."""
    known = getattr(fill.op, "value", None) if isinstance(fill, Value) else fill
    return source.quantized.axis is None and known is not None and bool(known == 0)


class Scope:
    """A padded value's real elements are a prefix of each axis. The rest may hold anything."""

    def __init__(self, symbols: Symbols, is_live: bool, outer: Scope | None = None) -> None:
        self.symbols, self.is_live, self.outer = symbols, is_live, outer
        self.build = Builder()
        #: What stands for each value of the original. An axis may be longer than its capacity.
        self.values: dict[Value, Value] = {}
        #: The scalars that it needs as further parameters, by what they hold.
        self.captures: dict[Formula, Value] = {}
        #: The value of each symbol from data that is read in this very function.
        self.measured: dict[int, Value] = {}
        self._numbers: dict[tuple[Formula, ElementType], Value] = {}

    def get(self, original: Value) -> Value:
        """With each axis at exactly its capacity."""
        value = self.values[original]
        if not isinstance(original.any_type, TensorType):
            return value
        return self.fit(value, map_sizes(original.shape, capacity))

    def fit(self, value: Value, shape: Sequence[int]) -> Value:
        """Drop or add padding."""
        if tuple(shape) == value.shape:
            return value
        zeros, kept = [0] * len(shape), tuple(map(min, shape, value.shape))
        value = value if kept == value.shape else self.build.slice(value, zeros, kept)
        added = [size - held for size, held in zip(shape, kept)]
        return self.build.pad(value, 0, zeros, added) if any(added) else value

    def fit_axis(self, value: Value, axis: int, size: int) -> Value:
        return self.fit(value, (*value.shape[:axis], size, *value.shape[axis + 1 :]))

    def mask(self, value: Value, axis: int, size: int, fill: Value | Array | float) -> Value:
        """With `fill` in the padding of one axis."""
        if not is_open(size):
            return value
        source = value.op
        if isinstance(source, ops.UniformDequantize) and _is_zero(fill, source):
            # The stored integers are masked instead, so that a quantized layer stays one.
            stored = self.mask(value.operands[0], axis, size, source.quantized.zero_points[0])
            return self.build.apply(source, stored)
        scalar = fill if isinstance(fill, Value) else self.build.constant(fill, value.element)
        op, operands = ops.Mask(axis), (value, self.length(size), scalar)
        return (
            self.build.apply(op, *operands) if self.is_live else op.decompose(self.build, *operands)
        )

    def mark(self, value: Value, shape: Sequence[int]) -> Value:
        """Tell a backend with live extents that no one needs the padding."""
        for axis, size in enumerate(shape if self.is_live else ()):
            if is_open(size):
                value = self.build.apply(ops.Live(axis), value, self.length(size))
        return value

    def marked(self, original: Value) -> Value:
        value = self.get(original)
        return self.mark(value, original.shape) if isinstance(value.any_type, TensorType) else value

    def is_real(self, shape: Sequence[int], axis: int, size: int) -> Value:
        """Whether each position along `axis` is no padding."""
        limit = self.build.broadcast_to(self.length(size), shape)
        return self.build.compare("LT", self.build.iota(shape, I32, axis), limit)

    def window(
        self, value: Value, axis: int, start: int, extent: int, fill: Value | float = 0
    ) -> Value:
        """Element `i` along `axis` is the operand's `start + i`, or `fill` beyond its ends."""
        build, held = self.build, value.shape[axis]
        start = minimum(maximum(start, -extent), held)
        first, last = map(int, range_of(start))
        before, after = max(-first, 0), max(last + extent - held, 0)
        here = [each == axis for each in range(value.type.rank)]
        if before or after:
            value = build.pad(value, fill, [before * x for x in here], [after * x for x in here])
        if first == last:
            return build.slice_axis(value, axis, first + before, first + before + extent)
        sizes = [extent if x else size for x, size in zip(here, value.shape)]
        starts = [self.length((start + before) * x) for x in here]
        return build.apply(ops.DynamicSlice(sizes), value, *starts)

    def length(self, size: int, element: ElementType = I32) -> Value:
        formula = formula_of(settled(size), self.symbols)
        return self.build.convert(self._number(formula, self._element_for(formula)), element)

    def holds(self, guard: Guard) -> Value:
        formula, relation = guard
        number = self._number(formula, self._element_for(formula))
        return self.build.compare(_DIRECTIONS[relation], number, 0)

    def _element_for(self, formula: Formula) -> ElementType:
        """i32, which more devices have, unless the numbers need more."""
        symbols = self.symbols
        data = symbols.symbols_of(formula) & symbols.from_data
        if not data:
            return I32 if self._fits_i32(formula) else I64
        definitions = filter(
            None, [symbols.atoms[x].definition for x in symbols.closure([formula])]
        )
        parts = [formula, *[side for each in definitions for side in each[1:]]]
        is_large = any(abs(scale) >> 31 for each in parts for _, scale in each)
        is_wide = any(self.leaf(formulas.atom(x)).element == I64 for x in sorted(data))
        return I64 if is_large or is_wide else I32

    def _fits_i32(self, formula: Formula) -> bool:
        return all(
            abs(end) < 1 << 31 for end in self.symbols.range_of(self.symbols.normal(formula))
        )

    def _number(self, formula: Formula, element: ElementType) -> Value:
        if (formula, element) not in self._numbers:
            self._numbers[formula, element] = self._compute(formula, element)
        return self._numbers[formula, element]

    def _compute(self, formula: Formula, element: ElementType) -> Value:
        """The host works out what the inputs settle, so that few backends need arithmetic."""
        build, symbols = self.build, self.symbols
        if (number := formulas.as_number(formula)) is not None:
            return build.constant(number, element)
        first = formula[0][0][0]
        is_atom, definition = formula == formulas.atom(first), symbols.atoms[first].definition
        if (is_atom and not definition) or (
            symbols.last_from_data(formula) < 0 and self._fits_i32(formula)
        ):
            return build.convert(self.leaf(formula), element)
        if is_atom and definition:
            return self._apply(*definition, element)
        terms = []
        for term, scale in formula:
            factors = [self._number(formulas.atom(each), element) for each in term]
            factors += [build.constant(scale, element)] if scale != 1 or not term else []
            terms.append(reduce(build.multiply, factors))
        return reduce(build.add, terms)

    def _apply(
        self, operation: str, first: Formula, second: Formula, element: ElementType
    ) -> Value:
        build, left, right = self.build, self._number(first, element), self._number(second, element)
        if operation in ("min", "max"):
            return (build.minimum if operation == "min" else build.maximum)(left, right)
        rest = build.remainder(left, right)
        if min(self.symbols.range_of(each)[0] for each in (first, second)) < 0:
            rest = build.remainder(build.add(rest, right), right)
        return rest if operation == "mod" else build.divide(build.subtract(left, rest), right)

    def leaf(self, formula: Formula) -> Value:
        """A symbol from data, or a formula that the host works out."""
        symbol = self.symbols.last_from_data(formula)
        if symbol in self.measured:
            return self.measured[symbol]
        if formula not in self.captures:
            if symbol >= 0 and not self.outer:
                # It was read inside a loop or a branch, and is needed outside.
                if formulas.as_number(self.symbols.normal(formula)) is None:
                    self.symbols.pin(formula)
                    raise Restart
                return self.build.constant(self.symbols.atoms[symbol].example, I64)
            element = self.outer.leaf(formula).element if self.outer else I32
            self.captures[formula] = Builder().input((), element)
        return self.captures[formula]
