"""PyTorch's symbolic numbers. Each is a Python number, an open `Size` or a tensor of rank 0.

One that is read from data stays a tensor until an op needs it as a size.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import sympy
import torch
from torch.utils._pytree import tree_leaves

from xlapy.errors import UnsupportedError
from xlapy.importers.tracing.arithmetic import floor_divide, floored_remainder
from xlapy.importers.tracing.tensor import Tensor, read_sizes, require, where
from xlapy.importers.tracing.tracer import Tracer
from xlapy.ir import BOOL, F64, I64, ElementType, ops
from xlapy.ir.sizes import is_open, maximum, minimum


def _power(base: Any, exponent: Any) -> Any:
    """A product keeps a size open, as `**` does not."""
    return math.prod([base] * exponent) if is_open(base) and exponent >= 0 else base**exponent


def _round(x: Tensor, digits: Tensor | None = None) -> Tensor:
    x = x.to(F64)
    if digits is None:
        return x.rint()
    scale = x.like(10).apply(ops.Power(), digits.to(F64))
    return (x * scale).rint() / scale


def _same(x: Any) -> Any:
    return x


#: The functions of numbers that stand in graphs, by name: on numbers or sizes, and on tensors.
ARITHMETIC: dict[str, tuple[Callable[..., Any], Callable[..., Tensor]]] = {
    **{
        name: (getattr(operator, name),) * 2
        for name in "add sub mul truediv neg abs lt le gt ge and_ or_ xor lshift".split()  # noqa: SIM905
    },
    **{
        f"_sym_{name}": (getattr(math, name), lambda x, op=op: x.apply(op))
        for name, op in {"sqrt": ops.Sqrt(), "cos": ops.Cosine(), "sin": ops.Sine()}.items()
    },
    "_sym_log2": (math.log2, lambda x: x.log() / math.log(2)),
    "pos": (_same, _same),
    "eq": (operator.eq, Tensor.equals),
    "ne": (operator.ne, Tensor.differs),
    "floordiv": (operator.floordiv, floor_divide),
    "mod": (operator.mod, floored_remainder),
    "pow": (_power, lambda a, b: a.apply(ops.Power(), b)),
    "rshift": (operator.rshift, lambda a, b: a.apply(ops.ShiftRightArithmetic(), b)),
    "sym_max": (maximum, Tensor.maximum),
    "sym_min": (minimum, Tensor.minimum),
    "sym_not": (operator.not_, operator.invert),
    "sym_ite": (lambda test, a, b: a if test else b, where),
    "sym_sum": (lambda *terms: sum(terms), lambda *terms: reduce(operator.add, terms)),
    "sym_float": (float, _same),
    "sym_int": (int, _same),
    "trunc": (math.trunc, _same),
    "floor": (math.floor, lambda x: x.to(F64).floor()),
    "ceil": (math.ceil, lambda x: -(-x.to(F64)).floor()),
    "round": (round, _round),
}

#: SymPy's classes, and those that PyTorch adds for sizes, by name.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": lambda *sizes: reduce(maximum, sizes),
    "Min": lambda *sizes: reduce(minimum, sizes),
    "And": lambda *tests: all(tests),
    "Or": lambda *tests: any(tests),
    "Not": operator.not_,
    "ExprCondPair": lambda *case: case,
    "Piecewise": lambda *cases: next(value for value, holds in cases if holds),
    "Abs": abs,
    "Identity": _same,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "CeilDiv": lambda a, b: -(-a // b),
    "ToFloat": float,
    "OpaqueUnaryFn_sqrt": math.sqrt,
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], _power),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
    **dict.fromkeys(["TruncToInt", "TruncToFloat"], math.trunc),
    **dict.fromkeys(["FloorToInt", "floor"], math.floor),
    **dict.fromkeys(["CeilToInt", "ceiling"], math.ceil),
    "RoundToInt": round,
}


def element_of_number(fake: Any) -> ElementType:
    if isinstance(fake, bool | torch.SymBool):
        return BOOL
    return F64 if isinstance(fake, float | torch.SymFloat) else I64


def calculate(build: Tracer, name: str, arguments: Sequence[Any], fake: Any) -> Any:
    """One of `ARITHMETIC`. `fake` is what PyTorch knows of its result."""
    on_numbers, on_tensors = ARITHMETIC[name]
    # `sym_sum` may have its terms in a list, and `round` may have None for its digits.
    arguments = [x for x in tree_leaves(arguments) if x is not None]
    result = element_of_number(fake)
    # As a Python float, an open size would be fixed.
    stays_open = result.is_float and any(map(is_open, arguments))
    if not (stays_open or any(isinstance(each, Tensor) for each in arguments)):
        return on_numbers(*arguments)
    kinds = [x.element if isinstance(x, Tensor) else element_of_number(x) for x in arguments]
    common = I64 if not all(each.is_bool for each in (result, *kinds)) else BOOL
    common = F64 if any(each.is_float for each in (result, *kinds)) else common
    tensors = [
        x.to(common) if isinstance(x, Tensor) else Tensor(build, build.constant(x, common))
        for x in arguments
    ]
    return on_tensors(*tensors).to(result)


class Bindings:
    """What the expressions in the shapes of a graph's fake tensors stand for."""

    def __init__(self, known: Mapping[sympy.Expr, Any] = {}) -> None:
        self._known = dict(known)

    def bind(self, fake: Any, value: Any) -> None:
        """Note the sizes of a tensor, or a number, that nothing before it has given."""
        pairs = zip(fake.shape, value.shape) if isinstance(fake, torch.Tensor) else [(fake, value)]
        for symbolic, size in pairs:
            if isinstance(symbolic, torch.SymInt) and not self.gives(symbolic.node.expr):
                self._known[expression := symbolic.node.expr] = size
                self._solve(expression, size)

    def _solve(self, expression: sympy.Expr, size: Any) -> None:
        """An axis of size `2 * n + 1` gives `n`."""
        offset, term = expression.as_coeff_Add()
        scale, symbol = term.as_coeff_Mul()
        if symbol.is_Symbol and symbol not in self._known and not isinstance(size, Tensor):
            require((size - int(offset)) % int(scale) == 0, f"{expression} cannot be {size}")
            self._known[symbol] = (size - int(offset)) // int(scale)

    def gives(self, expression: sympy.Expr) -> bool:
        return expression in self._known or self._known.keys() >= expression.free_symbols

    def size(self, given: Any, *, is_position: bool = False) -> int:
        """Of a SymInt, or of a number of the graph."""
        if isinstance(given, torch.SymInt):
            given = self.evaluate(given.node.expr)
        if isinstance(given, Tensor):
            return read_sizes(given.to(I64), are_positions=is_position)[0]
        return given  # type: ignore[no-any-return]

    def evaluate(self, expression: sympy.Basic) -> Any:
        """A size, or the truth of a guard. Comparing open sizes makes that a guard of ours."""
        if expression in self._known:
            return self.size(self._known[expression])
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression in (sympy.true, sympy.false):
            return bool(expression)
        if (formula := _FORMULAS.get(type(expression).__name__)) is None:
            raise UnsupportedError(f"the size {expression} is not known when the graph is built")
        return formula(*map(self.evaluate, expression.args))
