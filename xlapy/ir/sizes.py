"""A size that is open: it stands where an int does, in shapes and attributes.

Only importers, `Builder` and the padding pass meet one. No other pass or backend does.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from xlapy.errors import XlapyError
from xlapy.ir import formulas
from xlapy.ir.formulas import Formula
from xlapy.ir.symbols import Symbols

if TYPE_CHECKING:
    _Int = int
else:
    # Python and NumPy read a subclass of int with no call that it could notice.
    _Int = object


def _arithmetic(
    plain: Callable[[Any, Any], Any],
    symbolic: Callable[[Symbols, Formula, Formula], Formula | bool] | None = None,
    *,
    is_reflected: bool = False,
) -> Callable[[Size, Any], Any]:
    def method(size: Size, other: Any) -> Any:
        pair = (other, size) if is_reflected else (size, other)
        if symbolic and isinstance(other, Size | int | np.integer):
            result = symbolic(size.symbols, *[formula_of(each, size.symbols) for each in pair])
            return result if isinstance(result, bool) else size_of(result, size.symbols)
        if isinstance(other, Size | int | float | np.number):
            return plain(*[int(each) if type(each) is Size else each for each in pair])
        return NotImplemented

    return method


def _both_ways(*rules: Any) -> tuple[Callable[[Size, Any], Any], Callable[[Size, Any], Any]]:
    return _arithmetic(*rules), _arithmetic(*rules, is_reflected=True)


class Size(_Int):
    """Integer arithmetic stays open. A comparison holds for a range of sizes, which is recorded.

    Whatever else reads it, such as `int`, `range` or a float product, fixes it at one value.
    """

    symbols: Symbols
    formula: Formula

    __add__, __radd__ = _both_ways(operator.add, lambda _, a, b: formulas.add(a, b))
    __sub__, __rsub__ = _both_ways(operator.sub, lambda _, a, b: formulas.add(a, b, -1))
    __mul__, __rmul__ = _both_ways(operator.mul, lambda _, a, b: formulas.multiply(a, b))
    __floordiv__, __rfloordiv__ = _both_ways(
        operator.floordiv, lambda s, *x: s.apply("floordiv", *x)
    )
    __mod__, __rmod__ = _both_ways(operator.mod, lambda s, *x: s.apply("mod", *x))
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __pow__, __rpow__ = _both_ways(operator.pow)  # type: ignore[assignment]
    __ge__, __le__ = _both_ways(operator.ge, lambda s, a, b: s.decide(a, b, ">="))
    __lt__, __gt__ = _both_ways(operator.lt, lambda s, a, b: not s.decide(a, b, ">="))
    __eq__ = _arithmetic(operator.eq, lambda s, a, b: s.decide(a, b, "=="))

    def __neg__(self) -> int:
        return size_of(formulas.add((), self.formula, -1), self.symbols)

    def __abs__(self) -> int:
        return maximum(self, -self)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return self.symbols.pin(self.formula)

    def __hash__(self) -> int:
        return hash(example(self))

    def __repr__(self) -> str:
        return self.symbols.spell(self.symbols.normal(self.formula))


def size_of(formula: Formula, symbols: Symbols) -> int:
    formula = symbols.normal(formula)
    if (number := formulas.as_number(formula)) is not None:
        return number
    size = Size()
    size.symbols, size.formula = symbols, formula
    return size


def formula_of(size: int, symbols: Symbols) -> Formula:
    if type(size) is not Size:
        return formulas.constant(int(size))
    if size.symbols is not symbols:
        raise XlapyError(f"the open size {size} belongs to another builder")
    return size.formula


def settled(size: int) -> int:
    """An int, if it has been fixed since it was made."""
    return size_of(size.formula, size.symbols) if type(size) is Size else size


def is_open(size: object) -> bool:
    return type(size) is Size and type(settled(size)) is Size


def example(size: int) -> int:
    return size.symbols.example(size.symbols.normal(size.formula)) if type(size) is Size else size


def range_of(size: int) -> tuple[float, float]:
    """The least and the greatest that it can be."""
    size = settled(size)
    return size.symbols.range_of(size.formula) if type(size) is Size else (size, size)


def is_same(left: int, right: int) -> bool:
    """Whether they are equal whatever the open sizes are. Unlike `==`, it assumes nothing."""
    if left is right:
        return True
    difference = left - right
    return type(difference) is not Size and difference == 0


def are_same(left: Sequence[int], right: Sequence[int]) -> bool:
    return len(left) == len(right) and all(map(is_same, left, right))


def minimum(left: int, right: int) -> int:
    """Unlike `min`, it stays right whichever is the lesser."""
    return _choose("min", left, right)


def maximum(left: int, right: int) -> int:
    return _choose("max", left, right)


def _choose(operation: str, *pair: int) -> int:
    for size in pair:
        if type(size) is Size:
            operands = [formula_of(each, size.symbols) for each in pair]
            return size_of(size.symbols.apply(operation, *operands), size.symbols)
    return formulas.OPERATIONS[operation](*pair)


def are_sizes(numbers: Iterable[int]) -> bool:
    return all(each >= 0 for each in numbers)
