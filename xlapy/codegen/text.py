"""LLVM IR as text: types, typed values, and the body of a function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xlapy.ir import Array, ElementType


def scalar_type(element: ElementType) -> str:
    """f16 and bf16 are held as their bits, for which every target has registers."""
    if element.is_float and element.bits > 16:
        return {32: "float", 64: "double"}[element.bits]
    return f"i{element.bits}"


def vector_type(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


class Term(NamedTuple):
    """An LLVM value. It formats with its type, as an operand in a list is written."""

    text: str
    element: ElementType
    lanes: int = 1
    #: Its value in every lane, if it is a constant.
    known: Array | None = None

    @property
    def type(self) -> str:
        return vector_type(scalar_type(self.element), self.lanes)

    @property
    def suffix(self) -> str:
        """How the type is spelt in the name of an overloaded intrinsic."""
        is_float = self.element.is_float and self.element.bits > 16
        scalar = f"{'f' if is_float else 'i'}{self.element.bits}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


class Pointer(NamedTuple):
    text: str
    address_space: int = 0

    @property
    def type(self) -> str:
        return f"ptr addrspace({self.address_space})" if self.address_space else "ptr"


def constant(value: Array | float, element: ElementType, lanes: int = 1) -> Term:
    array = np.asarray(value, element.dtype)
    if element.is_float and element.bits > 16:
        # Through the bits, so that a NaN keeps its payload.
        bits = int(array.view(f"i{element.itemsize}"))
        text = f"bitcast (i{element.bits} {bits} to {scalar_type(element)})"
    else:
        text = str(int(array if element.is_bool else array.view(f"i{element.itemsize}")))
    if lanes > 1:
        text = f"splat ({scalar_type(element)} {text})"
    return Term(text, element, lanes, array)


def shuffle(first: Term | str, second: Term | str, picks: Sequence[int]) -> str:
    """The instruction that picks lanes from two vectors laid end to end."""
    if len(picks) == 1:
        return f"extractelement {first}, i32 {picks[0]}"
    numbers = ", ".join(f"i32 {pick}" for pick in picks)
    return f"shufflevector {first}, {second}, <{len(picks)} x i32> <{numbers}>"


class Body:
    """The lines of one function. `declarations` is shared by all functions of a module."""

    def __init__(self, declarations: dict[str, str]) -> None:
        self.lines = ["entry:"]
        self.label = "entry"
        self._declarations = declarations
        self._count = 0

    def fresh(self, stem: str = "%v") -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def line(self, text: str) -> None:
        self.lines.append(f"  {text}")

    def assign(self, text: str) -> str:
        name = self.fresh()
        self.lines.append(f"  {name} = {text}")
        return name

    def term(self, element: ElementType, lanes: int, text: str) -> Term:
        return Term(self.assign(text), element, lanes)

    def start(self, label: str) -> None:
        self.label = label
        self.lines.append(f"{label}:")

    def call(self, result: str, name: str, *arguments: tuple[str, str]) -> str:
        """The text of a call to a function that this declares. Arguments are (type, value)."""
        types = ", ".join(type_ for type_, _ in arguments)
        self._declarations[name] = f"declare {result} @{name}({types})"
        return f"call {result} @{name}({', '.join(map(' '.join, arguments))})"

    def define(self, name: str, text: str) -> None:
        """Add a function or a global to the module, once however often this is called."""
        self._declarations[name] = text

    def __str__(self) -> str:
        return "\n".join(self.lines)
