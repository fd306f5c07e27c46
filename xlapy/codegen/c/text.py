"""The lines of one kernel, and the values that they name."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from attrs import evolve, frozen

from xlapy.codegen.c.dialect import FIELD, Dialect, Vectors
from xlapy.errors import UnsupportedError
from xlapy.ir import I32, U16, U32, Array, ElementType, element_type, integer_type
from xlapy.ir.types import HALF_FLOATS

_NAME = re.compile(r"\b[vm]\d+\b")
_NEEDS_NO_BRACKETS = re.compile(r"[\w.]+(\[\w+\])?|\w+\([^()]*\)")


@frozen(eq=False)
class Term:
    """A scalar or one of the dialect's vectors, as text that any operator may take."""

    text: str
    element: ElementType
    lanes: int
    #: The type that C sees. A bool is 0 or 1 in a scalar, and 0 or -1 in a vector of any width.
    held: ElementType
    #: Its lanes, if it is a constant.
    known: Array | None = None
    #: Of a product that may join the sum which uses it.
    factors: Sequence[Term] = ()

    @property
    def raw(self) -> Term:
        """The same text, as the type that C sees."""
        return Term(self.text, self.held, self.lanes, self.held)


def held_as(element: ElementType) -> ElementType:
    return I32 if element.is_bool else U16 if element in HALF_FLOATS else element


def word(element: ElementType, *, signed: bool = False) -> ElementType:
    return integer_type(element.bits, signed=signed)


def fill(template: str, *operands: object, **fields: object) -> str:
    fields |= {str(number): operand for number, operand in enumerate(operands)}
    try:
        return FIELD.sub(lambda match: str(fields[match[1]]), template)
    except KeyError as error:
        raise UnsupportedError(f"the dialect's {template!r} has no {{{error.args[0]}}}") from None


def bracketed(text: str) -> str:
    return text if _NEEDS_NO_BRACKETS.fullmatch(text) else f"({text})"


class Text:
    """`declarations` gathers the vector types of a whole file."""

    def __init__(self, dialect: Dialect, declarations: dict[str, str]) -> None:
        self.dialect, self._declarations = dialect, declarations
        #: Each line, with the name that it serves, or None if it is there for its own sake.
        self._lines: list[tuple[str, str | None]] = []
        self._depth, self._names = 1, 0

    @property
    def vectors(self) -> Vectors:
        assert self.dialect.vectors
        return self.dialect.vectors

    # Lines

    def fresh(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def line(self, statement: str, serves: str | None = None) -> None:
        self._lines.append((f"{'  ' * self._depth}{statement};", serves))

    @contextmanager
    def block(self, header: str, serves: str | None = None) -> Iterator[None]:
        self._lines.append((f"{'  ' * self._depth}{header} {{", serves))
        self._depth += 1
        yield
        self._depth -= 1
        self._lines.append((f"{'  ' * self._depth}}}", serves))

    def finish(self) -> str:
        """Without the values that nothing reads, of which a compiler would warn."""
        serving = defaultdict(list)
        for text, name in self._lines:
            serving[name].append(text)
        live: set[str | None] = {None}
        pending = list(serving[None])
        while pending:
            for name in set(_NAME.findall(pending.pop())) - live:
                live.add(name)
                pending += serving[name]
        return "\n".join(text for text, name in self._lines if name in live)

    # Values

    def type(self, held: ElementType, lanes: int = 1) -> str:
        if held not in self.dialect.types:
            raise UnsupportedError(f"the dialect has no type for {held}")
        scalar = self.dialect.types[held]
        if lanes == 1:
            return scalar
        name = fill(self.vectors.type, scalar=scalar, element=held, count=lanes)
        if self.vectors.declare and name not in self._declarations:
            fields = {"scalar": scalar, "type": name, "count": lanes}
            text = fill(self.vectors.declare, bytes=lanes * held.itemsize, **fields)
            self._declarations[name] = f"{text};"
        return name

    def spell(
        self, template: str, held: ElementType, count: int, *operands: Term, **fields: object
    ) -> str:
        """Fill in a template whose subject is `count` lanes of `held`."""
        if "&{" in template:
            operands = tuple(x if _NAME.fullmatch(x.text) else self.copy(x) for x in operands)
        fields |= {"type": self.type(held, count), "count": count if count > 1 else ""}
        return fill(template, *[each.text for each in operands], **fields)

    def declare(self, element: ElementType, lanes: int, held: ElementType | None = None) -> Term:
        term = Term(self.fresh(), element, lanes, held or held_as(element))
        self.line(f"{self.type(term.held, lanes)} {term.text}", term.text)
        return term

    def define(self, like: Term, expression: str) -> Term:
        """A new variable of the same type as `like`."""
        name = self.fresh()
        self.line(f"{self.type(like.held, like.lanes)} {name} = {expression}", name)
        return Term(name, like.element, like.lanes, like.held)

    def copy(self, term: Term) -> Term:
        return self.define(term, term.text)

    def call(
        self, template: str, element: ElementType, lanes: int, *operands: Term, **fields: object
    ) -> Term:
        """The value of an expression, or of a statement that sets `{result}`."""
        held = held_as(element)
        if "{result}" not in template:
            expression = self.spell(template, held, lanes, *operands, **fields)
            return self.define(Term("", element, lanes, held), expression)
        result = self.declare(element, lanes)
        statement = self.spell(template, held, lanes, *operands, result=result.text, **fields)
        self.line(statement, result.text)
        return result

    def constant(self, lanes: Array, mask: ElementType = I32) -> Term:
        """`mask` is the type that holds a vector of bools."""
        element, count = element_type(lanes.dtype), len(lanes)
        held = mask if element.is_bool and count > 1 else held_as(element)
        if element.is_bool:
            numbers = lanes.astype(held.dtype) * (-1 if count > 1 else 1)
        else:
            numbers = lanes.view(held.dtype)
        if lanes.tobytes() == lanes[:1].tobytes() * count:
            texts = [self._literal(numbers[:1], held)] * count
        else:
            texts = [self._literal(number, held) for number in numbers[:, None]]
        text = texts[0] if count == 1 else bracketed(self.build(held, texts))
        return Term(text, element, count, held, lanes)

    def like(self, model: Term, value: float) -> Term:
        return self.constant(np.full(model.lanes, value, model.element.dtype), model.held)

    def _literal(self, number: Array, held: ElementType) -> str:
        value = number.item()
        if held.is_float:
            if not np.isfinite(value):
                return self.bitcast(self.constant(number.view(word(held).dtype)).raw, held).text
            # A compiler need not round a decimal fraction correctly.
            is_short = abs(value) < 2**24 and (value * 16).is_integer()
            digits = repr(value) if is_short else re.sub("0+p", "p", value.hex())
            digits += "f" if held.bits == 32 else ""
        elif held.is_signed and value == held.integer_range[0]:
            # C has no negative literals, and this one's magnitude does not fit.
            digits = f"{value + 1} - 1"
        else:
            digits = f"{value}{'' if held.is_signed else 'u'}"
        digits = f"({digits})" if digits[0] == "-" else digits
        return digits if held.is_float or held in (I32, U32) else f"({self.type(held)}){digits}"

    def build(self, held: ElementType, lanes: Sequence[str]) -> str:
        if self.vectors.splat and len(set(lanes)) == 1:
            return self.spell(self.vectors.splat, held, len(lanes), Term(lanes[0], held, 1, held))
        return self.spell(self.vectors.build, held, len(lanes), lanes=", ".join(lanes))

    def lane(self, term: Term, number: int) -> Term:
        """Of anything but bools."""
        if term.lanes == 1:
            return term
        text = fill(self.vectors.lane, term.text, lane=number, hex=f"{number:x}")
        return Term(bracketed(text), term.element, 1, term.held)

    def bitcast(self, term: Term, element: ElementType) -> Term:
        """The same bits as another type of that width. Neither is bool."""
        held = held_as(element)
        if term.known is not None:
            return self.constant(term.known.view(element.dtype))
        if held == term.held:
            return evolve(term, element=element)
        if term.lanes == 1 and held.is_integer and term.held.is_integer:
            return evolve(self.cast(term, held), element=element)
        template = self.dialect.bitcast if term.lanes == 1 else self.vectors.bitcast
        text = self.spell(template, held, term.lanes, term, source=self.type(term.held, term.lanes))
        return Term(bracketed(text), element, term.lanes, held)

    def cast(self, term: Term, held: ElementType) -> Term:
        """C's own conversion, which is undefined for a float that an integer cannot hold."""
        if held == term.held:
            return term
        if held.is_integer and term.element.is_integer and term.known is not None:
            return self.constant(term.known.astype(held.dtype))
        if term.lanes == 1:
            return Term(f"({self.type(held)}){term.text}", held, 1, held)
        if held.is_integer and term.held.is_integer and held.bits == term.held.bits:
            return self.bitcast(term, held)
        text = self.spell(self.vectors.convert, held, term.lanes, term)
        return Term(bracketed(text), held, term.lanes, held)

    def mask(self, term: Term, held: ElementType) -> Term:
        """A vector of bools, in lanes as wide as `held`."""
        goal = word(held, signed=True)
        if term.lanes == 1 or goal == term.held:
            return term
        if term.known is not None:
            return self.constant(term.known, goal)
        return Term(self.cast(term.raw, goal).text, term.element, term.lanes, goal)
