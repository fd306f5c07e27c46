"""Compiles enough programs to serve every size up to the capacities.

One program's guards may leave out small sizes or a parity. So the guards are evaluated over a grid
of all the sizes, and a program is made for the largest point that is left, until none is.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
from attrs import evolve

from xlapy.compiler.program import CompiledProgram
from xlapy.errors import StoppedError, XlapyError
from xlapy.importers.model import Model
from xlapy.importers.trace import NeedsValueError, Place, Request, Trace
from xlapy.ir import Array, formulas
from xlapy.ir.formulas import RELATIONS, Formula, evaluate
from xlapy.passes.padding.driver import unbounded_symbols
from xlapy.passes.padding.extents import Extents
from xlapy.runtime.batchable import assumptions
from xlapy.runtime.buckets import agreeing_trace, resized
from xlapy.runtime.capacities import axes_of
from xlapy.runtime.programs import Programs, Specialization

#: How many programs it adds to those of the buckets themselves.
MAX_EXTRA_PROGRAMS = 32
#: How many ranges of sizes that the model does not take it looks into.
_MAX_FAILURES = 128
#: A larger grid keeps only the sizes near 0 and near each capacity.
_MAX_POINTS = 1 << 22
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
}


class Coverage:
    """`start` has the open axes, and `buckets` the capacities of those that follow from none."""

    def __init__(
        self,
        programs: Programs,
        model: Model,
        start: Request,
        buckets: Mapping[Place, Sequence[int]],
        data_capacity: int = 0,
    ) -> None:
        self._programs, self._model, self._data_capacity = programs, model, data_capacity
        self._start, trace = evolve(start, ranges={}), agreeing_trace(model, start)
        self._relations = assumptions(trace)
        #: Each open axis, in the symbols of the grid.
        self._formulas: dict[Place, Formula] = {}
        #: The capacities of each symbol of the grid.
        self._sizes: dict[int, Sequence[int]] = {}
        self._find_relations(trace, buckets)
        self._measures = self._guarded_measures(trace)
        self._names = {each: trace.symbols.atoms[each].name for each in self._sizes}
        axes = _thinned(list(self._sizes.values()))
        self._axes = dict(zip(self._sizes, axes))
        self._grid = _with_atoms(self._relations, dict(zip(self._sizes, np.ix_(*axes))))
        self._shapes = dict(axes_of(start.types)) | self._at(self._grid)
        self._left = np.ones(list(map(len, axes)), bool)
        for size in self._shapes.values():
            self._left &= np.asarray(size >= 0)
        for symbol in self._measures.values():
            bound = trace.symbols.atoms[symbol].bound
            if bound and self._grid.keys() >= set(formulas.atoms_of(bound)):
                self._left &= self._grid[symbol] <= evaluate(bound, self._grid)
        self._extra = self._failures = 0
        self._pins: Counter[int] = Counter()
        self.made: list[Specialization] = []
        #: The axes that each program has just one size of.
        self.pinned: set[Place] = set()
        #: What is not served, and why.
        self.gaps: list[str] = []

    def _find_relations(self, trace: Trace, buckets: Mapping[Place, Sequence[int]]) -> None:
        symbols, asked = trace.symbols, dict(axes_of(self._start.types))
        for place, symbol in trace.places.items():
            formula = symbols.normal(formulas.atom(symbol))
            is_forced = symbols.atoms[symbol].example != asked[place] and place not in buckets
            is_pinned = formulas.as_number(formula) is not None and not is_forced
            self._formulas[place] = formulas.atom(symbol) if is_pinned else formula
        # A symbol's own buckets come before those of a size that follows from it.
        for place in sorted(buckets, key=lambda x: len(formulas.atoms_of(self._formulas[x]))):
            for symbol in sorted(symbols.symbols_of(self._formulas[place])):
                self._sizes.setdefault(symbol, buckets[place])
        used = {x for each in self._formulas.values() for x in symbols.symbols_of(each)}
        if left := [symbols.atoms[each].name for each in sorted(used - self._sizes.keys())]:
            raise XlapyError(f"the open dimension(s) {', '.join(left)} need buckets too")

    def _guarded_measures(self, trace: Trace) -> dict[str, int]:
        """The sizes from data that a trace assumes something of. They join the grid."""
        symbols, found = trace.symbols, {}
        guarded = {x for formula, _ in symbols.guards for x in symbols.symbols_of(formula)}
        largest = _with_atoms(self._relations, {x: each[-1] for x, each in self._sizes.items()})
        for symbol in sorted(guarded & symbols.from_data):
            atom = symbols.atoms[symbol]
            most = max(self._data_capacity, abs(atom.example))
            if atom.bound is not None and largest.keys() >= set(formulas.atoms_of(atom.bound)):
                most = int(evaluate(atom.bound, largest))
            found[atom.name], self._sizes[symbol] = symbol, [most]
        return found

    def _at(self, sizes: Mapping[int, Any]) -> dict[Place, Any]:
        return {place: evaluate(formula, sizes) for place, formula in self._formulas.items()}

    def count_in(self, program: CompiledProgram) -> None:
        self._left &= ~self._served(program.extents or Extents(types=program.parameter_types))

    def complete(self, *, with_zero: bool = True) -> None:
        """Each bucket first. Sizes of 0 come last, since one program may do for all buckets."""
        bounds = [list(itertools.pairwise((0, *each))) for each in self._sizes.values()]
        for cell in itertools.product(*bounds):
            count, error = len(self.made), self._cover(cell, is_bucket=True)
            if error and len(self.made) == count:
                raise error
        if with_zero:
            self._cover([(-1, each[-1]) for each in self._sizes.values()], is_bucket=False)
        if len(left := np.argwhere(self._left)) and (with_zero or self._is_spent):
            sizes = zip(self._axes.items(), left[-1])
            example = ", ".join(f"{self._names[x]} = {axis[at]}" for (x, axis), at in sizes)
            self.gaps.append(
                f"some sizes, such as {example}, are left out: each needs a program of its own, "
                f"and at most {MAX_EXTRA_PROGRAMS} are added to the buckets"
            )

    @property
    def _is_spent(self) -> bool:
        return self._extra >= MAX_EXTRA_PROGRAMS or self._failures >= _MAX_FAILURES

    def _cover(self, cell: Sequence[tuple[int, int]], *, is_bucket: bool) -> XlapyError | None:
        """Each size is above the first of its pair, and at most the second."""
        axes, first_error = list(self._axes.values()), None
        window = [slice(*np.searchsorted(x, ends, "right")) for x, ends in zip(axes, cell)]
        part = self._left[cast("Any", (*window, ...))]
        while len(left := np.flatnonzero(part)):
            if self._is_spent and not is_bucket:
                break
            index = np.unravel_index(left[-1], part.shape)
            part[index] = False
            point = {x: int(y[cut][at]) for x, y, cut, at in zip(self._axes, axes, window, index)}
            if error := self._add(point):
                first_error, self._failures = first_error or error, self._failures + 1
                is_bucket = is_bucket and not self._is_spent
            else:
                self._extra, is_bucket = self._extra + (not is_bucket), False
        return first_error

    def _add(self, point: dict[int, int]) -> XlapyError | None:
        corner = {x: next(y for y in self._sizes[x] if y >= size) for x, size in point.items()}
        sizes, capacities = (self._at(_with_atoms(self._relations, x)) for x in (point, corner))
        wide = _with_atoms(self._relations, {x: size for x, size in point.items() if size > 1})
        # Far simpler code serves a size of 0 or 1, so those stay exact.
        places = (x for x, each in self._formulas.items() if wide.keys() & formulas.atoms_of(each))
        request = evolve(
            self._start,
            types=resized(self._start.types, sizes),
            open_axes=frozenset(places),
            measured={**self._start.measured, **{x: point[y] for x, y in self._measures.items()}},
        )
        try:
            recipe = self._programs.recipe(request)
            choose = partial(self._limits, recipe.choose_limits, capacities)
            made = self._programs.add(evolve(recipe, choose_limits=choose))
            if made.recipe and made.recipe.error:
                raise made.recipe.error
        except (NeedsValueError, StoppedError):
            raise
        except XlapyError as error:
            self._rule_out(request)
            return error
        self.made.append(made)
        self.count_in(made.program)
        self._note_pins(made.program, point)
        return None

    def _limits(
        self,
        usual: Callable[[Trace], Mapping[int, int]],
        capacities: Mapping[Place, int],
        trace: Trace,
    ) -> dict[int, int]:
        symbols, chosen = trace.symbols, {x: capacities[at] for at, x in trace.places.items()}
        if self._data_capacity:
            unbounded = unbounded_symbols(trace.module.main, symbols) & symbols.from_data
            chosen |= dict.fromkeys(unbounded, self._data_capacity)
        chosen = {x: max(int(y), abs(symbols.atoms[x].example)) for x, y in chosen.items()}
        return {**usual(trace), **chosen}

    def _rule_out(self, request: Request) -> None:
        """A trace that fails would fail in the same way wherever its guards hold."""
        trace = Trace(request)
        try:
            has_failed = bool(self._model.trace(request, into=trace).error)
        except XlapyError:
            has_failed = True
        if has_failed:
            self._left &= ~self._served(assumptions(trace))

    def _served(self, extents: Extents) -> Array:
        served, sizes = np.ones(self._left.shape, bool), dict[int, Any]()
        for place, capacity in axes_of(extents.types):
            size, symbol = self._shapes[place], extents.places.get(place)
            served &= size == (capacity if symbol is None else sizes.setdefault(symbol, size))
        for name, symbol in extents.measures.items():
            if name in self._measures:
                sizes[symbol] = self._grid[self._measures[name]]
        sizes = _with_atoms(extents, sizes)
        for formula, relation in extents.guards:
            if sizes.keys() >= set(formulas.atoms_of(formula)):
                served &= RELATIONS[relation](evaluate(formula, sizes), 0)
        return served

    def _note_pins(self, program: CompiledProgram, point: Mapping[int, int]) -> None:
        """Give up on a size that two programs have each served one value of, if it has too many."""
        served = self._served(program.extents or Extents(types=program.parameter_types))
        for at, (symbol, axis) in enumerate(self._axes.items()):
            others = tuple(each for each in range(served.ndim) if each != at)
            if point[symbol] < 2 or served.any(others).sum() > 1 or self._pins[symbol] < 0:
                continue
            self._pins[symbol] += 1
            cells = math.prod(len(x) for each, x in self._sizes.items() if each != symbol)
            needed = (len(axis) - len(self._sizes[symbol])) * cells
            if self._pins[symbol] > 1 and needed > MAX_EXTRA_PROGRAMS:
                self._pins[symbol], sizes = -1, self._sizes[symbol]
                self._left &= np.isin(self._grid[symbol], sizes)
                self.pinned |= {x for x, y in self._formulas.items() if y == formulas.atom(symbol)}
                cause = "; ".join(program.report.specialized) or "each size needs another program"
                listed = ", ".join(map(str, sizes))
                self.gaps.append(f"{self._names[symbol]} is compiled only for {listed}: {cause}")


def _with_atoms(extents: Extents, symbols: Mapping[int, Any]) -> dict[int, Any]:
    """As `Extents.admits` adds them, but for whole arrays of sizes."""
    sizes = dict(symbols)
    for number, (operation, *operands) in extents.steps:
        if sizes.keys() >= {x for each in operands for x in formulas.atoms_of(each)}:
            with np.errstate(all="ignore"):
                sizes[number] = _OPERATIONS[operation](*[evaluate(x, sizes) for x in operands])
    return sizes


def _thinned(capacities: Sequence[Sequence[int]]) -> list[Array]:
    reach = _MAX_POINTS
    while True:
        axes = [
            np.unique(np.concatenate([np.arange(min(reach, x[-1]) + 1), *_below(x, reach)]))
            for x in capacities
        ]
        if reach == 1 or math.prod(map(len, axes)) <= _MAX_POINTS:
            return axes
        reach = min(reach, max(map(len, axes))) // 2


def _below(capacities: Sequence[int], reach: int) -> list[Array]:
    return [np.arange(max(each - reach, 0), each) + 1 for each in capacities]
