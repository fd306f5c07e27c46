"""Reads the sizes and guards that PyTorch writes as Python source, without executing them."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions

from xlapy.errors import LimitError, UnsupportedError

MAX_SOURCE_LENGTH = 20_000
_MAX_EXPONENT = 64

_SIZE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": sympy.Add,
    "Mul": sympy.Mul,
    "Pow": sympy.Pow,
    **{
        x: getattr(functions, x) for x in ("FloorDiv", "CleanDiv", "Mod", "PythonMod", "Min", "Max")
    },
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "max": lambda *numbers: reduce(torch.sym_max, numbers),
    "min": lambda *numbers: reduce(torch.sym_min, numbers),
    "abs": abs,
    "round": round,
    "int": torch.sym_int,
    "float": torch.sym_float,
    "torch.sym_float": torch.sym_float,
    "torch.sym_max": torch.sym_max,
    "torch.sym_min": torch.sym_min,
    "torch._sym_sqrt": torch.sym_sqrt,
    "math.sqrt": torch.sym_sqrt,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
    "math.trunc": math.trunc,
}


def calculate(function: Callable[..., Any], *numbers: Any) -> Any:
    """Within 64 bits, as PyTorch's sizes are, since Python's integers can fill any memory."""
    grows = function in (operator.pow, operator.lshift, sympy.Pow)
    if not (grows and isinstance(numbers[1], int | sympy.Integer) and numbers[1] > _MAX_EXPONENT):
        result = function(*numbers)
        if not isinstance(result, int | sympy.Integer) or abs(result) < 1 << 64:
            return result
    raise LimitError("arithmetic on sizes goes beyond 64 bits")


def parse_size(text: str) -> sympy.Expr:
    """Such as `Mul(Integer(2), Symbol('s7', integer=True))`."""

    def build(node: ast.expr) -> sympy.Expr:
        match node:
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]) if re.fullmatch(
                r"[a-z]+\d+", name
            ):
                return sympy.Symbol(name, integer=True)
            case ast.Call(ast.Name("Integer"), [ast.Constant(int(number))]):
                return sympy.Integer(number)
            case ast.Call(
                ast.Name("Integer"), [ast.UnaryOp(ast.USub(), ast.Constant(int(number)))]
            ):
                return sympy.Integer(-number)
            case ast.Call(ast.Name(name), operands, []) if name in _SIZE_FUNCTIONS:
                return calculate(_SIZE_FUNCTIONS[name], *map(build, operands))
        raise UnsupportedError(f"the size {text[:200]!r} is not arithmetic that xlapy reads")

    return build(_parse(text))


def guard_holds(text: str, inputs: Mapping[str, Any]) -> bool:
    """Such as `L['x'].size()[0] % 2 == 0`. The inputs go by their keys, joined with `_`."""

    def refusal() -> UnsupportedError:
        return UnsupportedError(f"its guard {text[:200]!r} is not one that xlapy reads")

    def evaluate(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number) | float(number)):
                return number
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
                return calculate(_OPERATORS[type(op)], evaluate(a), evaluate(b))
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)](evaluate(operand))
            case ast.BoolOp(junction, terms):
                return (all if isinstance(junction, ast.And) else any)(map(evaluate, terms))
            case ast.IfExp(test, body, otherwise):
                return evaluate(body if evaluate(test) else otherwise)
            case ast.Call(function, operands, []) if ast.unparse(function) in _FUNCTIONS:
                return _FUNCTIONS[ast.unparse(function)](*map(evaluate, operands))
            case ast.Subscript(ast.Call(ast.Attribute(source, "size")), ast.Constant(int(axis))):
                return look_up(source, torch.Tensor).size(axis)
        return look_up(node, int | torch.SymInt)

    def look_up(node: ast.expr, kind: Any) -> Any:
        keys = list[str]()
        while not isinstance(node, ast.Name):
            match node:
                case ast.Subscript(inner, ast.Constant(key)) | ast.Attribute(inner, key):
                    node, keys = inner, [str(key), *keys]
                case _:
                    raise refusal()
        # A guard may name the `**kwargs` that an argument was passed in.
        for start in range(len(keys)):
            if isinstance(found := inputs.get("_".join(keys[start:])), kind):
                return found
        raise refusal()

    # An array has its values and no layout.
    return bool(re.search(r"\.(stride|storage_offset)\(\)", text) or evaluate(_parse(text)))


def _parse(text: str) -> ast.expr:
    if len(text) > MAX_SOURCE_LENGTH:
        raise LimitError(f"a size or a guard has more than {MAX_SOURCE_LENGTH:,} characters")
    try:
        return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise UnsupportedError(f"{text[:200]!r} is no size or guard that xlapy reads") from None
