"""Chooses which axes of a model are left open, and how large each is compiled."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from xlapy.importers.trace import Place, Trace
from xlapy.ir import TensorType, Type, formulas
from xlapy.ir.sizes import example, formula_of, settled
from xlapy.ir.symbols import Bounds
from xlapy.kernels.space import power_of_two_above
from xlapy.passes.padding.driver import tensor_types, unbounded_symbols
from xlapy.passes.padding.extents import Extents

#: With live extents, room costs only address space. These are the least for a batch, and others.
_LIVE_BATCH, _LIVE_LENGTH = 16, 512
#: Padding may make the largest tensor this many times larger, or as large as the bytes below.
_MAX_GROWTH, _FREE_BYTES = 4, 64 << 20
#: After so many calls that a program is far too large for, a closer one is worth compiling.
PATIENCE = 16


def axes_of(types: Sequence[Type]) -> Iterator[tuple[Place, int]]:
    for index, type_ in enumerate(types):
        for axis, size in enumerate(type_.shape if isinstance(type_, TensorType) else ()):
            yield (index, axis), size


class Capacities:
    """For one compiled model. An axis is exact until it has had two sizes."""

    def __init__(self, buckets: Mapping[Place, Sequence[int]], *, is_live: bool) -> None:
        self._buckets, self._is_live = buckets, is_live
        self._first: dict[Place, int] = {}
        self._varied: set[Place] = set()
        #: The last capacity of each axis, and of each size from data. They grow together.
        self._held: dict[Place | str, int] = {}

    def open_axes(self, types: Sequence[Type]) -> frozenset[Place]:
        """Takes note of a call. Sizes 0 and 1 open no axis, as far simpler code serves them."""
        sizes = dict(axes_of(types))
        self._varied.update(
            x for x, size in sizes.items() if self._first.setdefault(x, size) != size
        )
        return frozenset(
            place
            for place, size in sizes.items()
            if (size > 1 and place in self._varied)
            or place in self._held
            or (self._bucket(place, size) or 0) > 1
        )

    def _bucket(self, place: Place | str, size: int) -> int | None:
        return next((each for each in self._buckets.get(place, ()) if each >= size), None)  # type: ignore[arg-type]

    def _step(self, size: int, is_batch: bool = False) -> int:
        if self._is_live:
            return max(power_of_two_above(2 * size), _LIVE_BATCH if is_batch else _LIVE_LENGTH)
        return 4 if size <= 4 else max(power_of_two_above(size), 16)

    def limits(self, trace: Trace) -> dict[int, int]:
        """The capacity of each symbol that needs one."""
        symbols, function, types = trace.symbols, trace.module.main, trace.request.types
        keys: dict[int, Place | str] = {}
        for place, symbol in trace.places.items():
            if symbols.normal(formulas.atom(symbol)) == formulas.atom(symbol):
                keys[symbol] = place if place in self._buckets else keys.get(symbol, place)
        for symbol in unbounded_symbols(function, symbols) & symbols.from_data:
            keys[symbol] = symbols.atoms[symbol].name
        sizes, chosen, fixed = {x: abs(symbols.atoms[x].example) for x in keys}, {}, {}
        for symbol, key in keys.items():
            is_batch = isinstance(key, tuple) and key[1] == 0 and types[key[0]].rank > 1  # type: ignore[union-attr]
            if bucket := self._bucket(key, sizes[symbol]):
                fixed[symbol] = bucket
            else:
                wanted = max(self._step(sizes[symbol], is_batch), self._held.get(key, 0))
                chosen[symbol] = int(min(wanted, max(symbols.atoms[symbol].high, sizes[symbol])))
        tensors = tensor_types(function) if chosen else []

        def largest_tensor(limits: Mapping[int, int]) -> float:
            bounds = Bounds(symbols, {**limits, **fixed})
            return max(
                each.element.itemsize
                * math.prod(bounds.of(formula_of(settled(x), symbols))[1] for x in each.shape)
                for each in tensors
            )

        if tensors and (needed := largest_tensor(sizes)) == math.inf:
            needed = max(example(each.nbytes) for each in tensors)
        while tensors and math.inf > largest_tensor(chosen) > max(
            _FREE_BYTES, _MAX_GROWTH * needed
        ):
            loosest = max(chosen, key=lambda x: chosen[x] / max(sizes[x], 1))
            size, held = sizes[loosest], chosen[loosest]
            if held <= max(size, 1):
                break
            chosen[loosest] = held // 2 if held >= 2 * size else (held + size) // 2
        self._held.update((keys[symbol], limit) for symbol, limit in chosen.items())
        self._held.update(
            (x, chosen.get(at, 0)) for x, at in trace.places.items() if x not in self._buckets
        )
        return chosen | fixed

    def closer_types(
        self, extents: Extents, calls: Sequence[Sequence[Type]]
    ) -> Sequence[Type] | None:
        """The one of these calls to compile for, if that would serve them all in far less time."""
        types = max(calls, key=lambda each: sum(size for _, size in axes_of(each)))
        sizes, held = dict(axes_of(types)), dict(axes_of(extents.types))
        loose = [
            place
            for place in extents.places
            if place not in self._buckets
            and 2 * (1 if sizes[place] <= 1 else self._step(sizes[place])) <= held[place]
            and (sizes[place] <= 1 or not self._is_live)
            and all(each[place[0]].shape[place[1]] <= sizes[place] for each in calls)  # type: ignore[union-attr]
        ]
        for place in loose:
            self._held.pop(place, None)
        return types if loose else None
