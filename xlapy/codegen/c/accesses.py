"""Loads and stores in C, which has neither masks nor gathers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from attrs import evolve, frozen

from xlapy.codegen.c.arithmetic import Arithmetic
from xlapy.codegen.c.text import Term, bracketed, fill
from xlapy.ir import I64, ElementType


@frozen
class Region:
    """A memory, under its name in the kernel."""

    name: str
    held: ElementType
    size: int
    space: str
    is_local: bool


@frozen
class Place:
    """An `Address` for one term."""

    region: Region
    offset: Term
    shift: int
    mask: Term | None
    alignment: int


class Accesses:
    def __init__(self, arithmetic: Arithmetic) -> None:
        self.arithmetic, self.text, self.dialect = arithmetic, arithmetic.text, arithmetic.dialect

    def load(self, place: Place, lanes: int) -> Term:
        text, place = self.text, self._simplified(place)
        mask, is_contiguous = place.mask, place.offset.lanes == 1
        if not mask and is_contiguous:
            return self._load(place, lanes, self._index(place))
        zero = text.constant(np.zeros(lanes, place.region.held.dtype))
        if mask and mask.known is not None and not mask.known.any():
            return zero
        result = text.copy(zero)

        def assign(value: Term) -> None:
            text.line(f"{result.text} = {value.text}", result.text)

        if mask and mask.lanes == 1:
            with text.block(f"if ({mask.text})", result.text):
                assign(self.load(evolve(place, mask=None), lanes))
        elif mask and is_contiguous and (is_inside := self._is_inside(place, lanes)):
            # Inside the memory, it does no harm to load the other lanes too and drop them.
            with text.block(f"if ({is_inside})", result.text):
                whole = self._load(place, lanes, self._index(place))
                assign(self.arithmetic.select(mask, whole, zero))
            with text.block("else", result.text):
                assign(self._load_each_lane(place, zero))
        else:
            assign(self._load_each_lane(place, zero))
        return result

    def store(self, place: Place, value: Term) -> None:
        text, place = self.text, self._simplified(place)
        mask, is_contiguous = place.mask, place.offset.lanes == 1
        if mask and mask.known is not None and not mask.known.any():
            return
        if not mask and is_contiguous:
            self._store(place, value, self._index(place))
        elif mask and mask.lanes == 1:
            with text.block(f"if ({mask.text})"):
                self.store(evolve(place, mask=None), value)
        elif mask and is_contiguous and mask.known is None and self._is_inside(place, value.lanes):
            is_full = " & ".join(text.lane(mask.raw, lane).text for lane in range(mask.lanes))
            with text.block(f"if ({is_full})"):
                self._store(place, value, self._index(place))
            with text.block("else"):
                self._store_each_lane(place, value)
        else:
            self._store_each_lane(place, value)

    def prefetch(self, place: Place) -> None:
        if self.dialect.prefetch and not place.region.is_local:
            index = self._index(self._simplified(place))
            self.text.line(fill(self.dialect.prefetch, memory=place.region.name, index=index))

    def _simplified(self, place: Place) -> Place:
        offset, mask = place.offset, place.mask
        if mask and mask.known is not None and mask.known.all():
            mask = None
        if place.region.size + abs(place.shift) >= 2**31:
            offset = self.text.cast(offset, I64)
        return evolve(place, offset=offset, mask=mask)

    @staticmethod
    def _index(place: Place) -> str:
        offset, shift = place.offset, place.shift
        if offset.known is not None and offset.lanes == 1:
            return bracketed(str(offset.known.item() + shift))
        return f"({offset.text} {'-' if shift < 0 else '+'} {abs(shift)})" if shift else offset.text

    @staticmethod
    def _is_inside(place: Place, lanes: int) -> str | None:
        """The condition that every lane is in the memory, or None if that cannot be."""
        offset, first, last = place.offset, -place.shift, place.region.size - lanes - place.shift
        if offset.known is not None:
            return "1" if first <= offset.known.item() <= last else None
        return f"{offset.text} >= {first} && {offset.text} <= {last}" if first <= last else None

    def _fields(self, place: Place, index: str) -> dict[str, object]:
        name, space = place.region.name, place.region.space
        return {"memory": name, "index": index, "space": space, "alignment": place.alignment}

    def _load(self, place: Place, lanes: int, index: str) -> Term:
        template = self.dialect.load if lanes == 1 else self.text.vectors.load
        return self.text.call(template, place.region.held, lanes, **self._fields(place, index))

    def _store(self, place: Place, value: Term, index: str) -> None:
        template = self.dialect.store if value.lanes == 1 else self.text.vectors.store
        fields, region = self._fields(place, index), place.region
        statement = self.text.spell(template, value.held, value.lanes, value, **fields)
        self.text.line(statement, region.name if region.is_local else None)

    # One lane at a time. It is a loop, since a driver's compiler takes its time over each line.

    def _as_array(self, vector: Term) -> str:
        """The name of a copy that has the members `whole` and `lanes`."""
        text, name = self.text, self.text.fresh()
        whole, scalar = text.type(vector.held, vector.lanes), text.type(vector.held)
        text.line(f"union {{ {whole} whole; {scalar} lanes[{vector.lanes}]; }} {name}", name)
        text.line(f"{name}.whole = {vector.text}", name)
        return name

    @contextmanager
    def _each_lane(
        self, place: Place, lanes: int, serves: str | None
    ) -> Iterator[tuple[Place, str]]:
        """Open a loop over the lanes that are not masked off, and give the place and the index."""
        if place.offset.lanes == 1:
            index = f"({self._index(place)} + lane)"
        else:
            offset = f"{self._as_array(place.offset)}.lanes[lane]"
            index = self._index(evolve(place, offset=Term(offset, I64, 1, I64)))
        test = f" if ({self._as_array(place.mask)}.lanes[lane])" if place.mask else ""
        with self.text.block(f"for (int lane = 0; lane < {lanes}; ++lane){test}", serves):
            yield evolve(place, alignment=place.region.held.itemsize), index

    def _load_each_lane(self, place: Place, zero: Term) -> Term:
        array = self._as_array(zero)
        with self._each_lane(place, zero.lanes, array) as (one, index):
            self.text.line(f"{array}.lanes[lane] = {self._load(one, 1, index).text}", array)
        return evolve(zero.raw, text=f"{array}.whole")

    def _store_each_lane(self, place: Place, value: Term) -> None:
        lane = evolve(value.raw, text=f"{self._as_array(value)}.lanes[lane]", lanes=1)
        with self._each_lane(place, value.lanes, None) as (one, index):
            self._store(one, lane, index)
