"""Integer index expressions that simplify themselves from the ranges of their parts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from attrs import field, frozen


class Atom:
    """A part of an index that is not a sum. Its value lies in `low..high`, both included."""

    __slots__ = ()

    @property
    def span(self) -> tuple[int, int]:
        raise NotImplementedError

    @property
    def index(self) -> Index:
        low, high = self.span
        return Index({}, low) if low == high else Index({self: 1})


@frozen(eq=False)
class Axis(Atom):
    """One dimension of an iteration space. The points of an `ordered` axis must run in order."""

    extent: int
    ordered: bool = False
    #: Where it ends at run time, if that may be before `extent`. A reduction must stop there. A
    #: kernel may go on as far as `extent`, but nothing needs what it writes there.
    length: Index | None = field(default=None, kw_only=True)

    @property
    def span(self) -> tuple[int, int]:
        return 0, self.extent - 1


@frozen(cache_hash=True)
class Quotient(Atom):
    """`base // divisor`, where `base` is never negative."""

    base: Index
    divisor: int

    @property
    def span(self) -> tuple[int, int]:
        return self.base.low // self.divisor, self.base.high // self.divisor


@frozen(cache_hash=True)
class Modulo(Atom):
    """`base % divisor`, where `base` is never negative."""

    base: Index
    divisor: int

    @property
    def span(self) -> tuple[int, int]:
        return 0, self.divisor - 1


class Index:
    """A constant plus a weighted sum of atoms. Immutable; `//` and `%` round down."""

    __slots__ = ("_hash", "constant", "high", "low", "terms")

    def __init__(self, terms: Mapping[Atom, int], constant: int = 0) -> None:
        self.terms: dict[Atom, int] = {}
        self.constant = least = most = constant
        for atom, weight in terms.items():
            if weight:
                self.terms[atom] = weight
                low, high = atom.span
                least += weight * (low if weight > 0 else high)
                most += weight * (high if weight > 0 else low)
        self.low, self.high = least, most
        self._hash: int | None = None

    @staticmethod
    def of(value: Index | int) -> Index:
        return value if isinstance(value, Index) else Index({}, value)

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Index):
            return False
        return self.constant == other.constant and self.terms == other.terms

    def __repr__(self) -> str:
        terms = (f"{weight}*{atom}" for atom, weight in self.terms.items())
        return " + ".join((*terms, str(self.constant)))

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return self._shifted(other) if other else self
        if not other.terms or not self.terms:
            return self + other.constant if self.terms else other + self.constant
        terms = dict(self.terms)
        for atom, weight in other.terms.items():
            terms[atom] = terms.get(atom, 0) + weight
        return Index(terms, self.constant + other.constant)

    def _shifted(self, amount: int) -> Index:
        moved = Index.__new__(Index)
        moved.terms, moved.constant, moved._hash = self.terms, self.constant + amount, None
        moved.low, moved.high = self.low + amount, self.high + amount
        return moved

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        if factor == 1:
            return self
        terms = {atom: weight * factor for atom, weight in self.terms.items()}
        return Index(terms, self.constant * factor)

    def __floordiv__(self, divisor: int) -> Index:
        return self._divide(divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return self._divide(divisor)[1]

    def _split(self, factor: int) -> tuple[Index, Index]:
        """(whole, rest) with `self == whole * factor + rest` and `0 <= rest.low < factor`."""
        whole = {atom: w // factor for atom, w in self.terms.items() if w % factor == 0}
        rest = Index({a: w for a, w in self.terms.items() if a not in whole}, self.constant)
        carry = rest.low // factor
        return Index(whole, carry), rest - carry * factor

    def _divide(self, divisor: int) -> tuple[Index, Index]:
        whole, rest = self._split(divisor)
        if rest.high < divisor:
            return whole, rest
        factors = {math.gcd(weight, divisor) for weight in rest.terms.values()} - {1}
        for factor in sorted(factors, reverse=True):
            coarse, fine = rest._split(factor)
            if fine.high < factor:
                quotient, remainder = coarse._divide(divisor // factor)
                return whole + quotient, remainder * factor + fine
        inner = rest.as_atom()
        if isinstance(inner, Quotient):
            return whole + inner.base // (inner.divisor * divisor), Modulo(rest, divisor).index
        return whole + Quotient(rest, divisor).index, Modulo(rest, divisor).index

    def as_atom(self) -> Atom | None:
        """The atom that this is, if it is nothing more."""
        if self.constant == 0 and list(self.terms.values()) == [1]:
            return next(iter(self.terms))
        return None

    def sums(self) -> Iterator[Index]:
        """This index and every one nested in its quotients and remainders."""
        yield self
        for atom in self.terms:
            if isinstance(atom, Quotient | Modulo):
                yield from atom.base.sums()

    def leaves(self) -> Iterator[Atom]:
        for part in self.sums():
            yield from (atom for atom in part.terms if not isinstance(atom, Quotient | Modulo))

    def substitute(self, replace: Callable[[Atom], Index]) -> Index:
        """Replace each leaf, and simplify again."""
        total = Index({}, self.constant)
        for atom, weight in self.terms.items():
            if isinstance(atom, Quotient):
                total += (atom.base.substitute(replace) // atom.divisor) * weight
            elif isinstance(atom, Modulo):
                total += (atom.base.substitute(replace) % atom.divisor) * weight
            else:
                total += replace(atom) * weight
        return _recombine(total)


def _recombine(index: Index) -> Index:
    """Turn `(x // n) * n + x % n` back into `x`."""
    for atom, weight in index.terms.items():
        if isinstance(atom, Modulo):
            upper = (atom.base // atom.divisor) * (atom.divisor * weight)
            if all(index.terms.get(part) == scale for part, scale in upper.terms.items()):
                return _recombine(index - upper - atom.index * weight + atom.base * weight)
    return index


def flatten(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    """The row-major offset of a position."""
    offset = Index({})
    for coordinate, size in zip(coordinates, shape, strict=True):
        offset = offset * size + coordinate
    return _recombine(offset)


def unflatten(offset: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The position at a row-major offset. An offset past the end overflows the first axis."""
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(offset % size)
        offset //= size
    return (offset, *reversed(coordinates)) if shape else ()


@frozen
class Bound:
    """The condition `0 <= index < limit`."""

    index: Index
    limit: int


Guard = tuple[Bound, ...]


def within(index: Index, limit: int) -> Guard:
    """The guard for `0 <= index < limit`: empty if that always holds."""
    if index.low >= 0 and index.high < limit:
        return ()
    atom = index.as_atom()
    if isinstance(atom, Quotient):
        return within(atom.base, limit * atom.divisor)
    # Terms too fine to cross the limit drop out, so that a whole vector often shares one test.
    for factor in sorted({math.gcd(weight, limit) for weight in index.terms.values()} - {1}):
        coarse, fine = index._split(factor)
        if fine.high < factor:
            return within(coarse, limit // factor)
    return (Bound(index, limit),)
