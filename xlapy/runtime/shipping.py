"""Gets a model ready to run with no compiler: programs for every size, and the file of them."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import cast
from weakref import WeakSet

import numpy.typing as npt
from attrs import evolve

from xlapy.compiler.program import CompiledProgram
from xlapy.errors import XlapyError
from xlapy.importers.model import Model
from xlapy.importers.trace import NeedsValueError, Place
from xlapy.ir import TensorType, formulas
from xlapy.passes.padding.extents import Extents
from xlapy.runtime.batchable import Verdict, common_rows, has_open_rows, judge
from xlapy.runtime.buckets import Buckets, Dimension, pad_by_promise
from xlapy.runtime.coverage import Coverage
from xlapy.runtime.model_file import Key, ModelFile
from xlapy.runtime.programs import Programs, Specialization

#: A server may split a request of more rows than any saved shape has. This is its default limit.
_MANY_ROWS = 10_000


class Shipment:
    """`new_programs` gives an empty set for another model, with the same backend and options."""

    def __init__(
        self,
        model: Model,
        programs: Programs,
        buckets: Buckets | None,
        new_programs: Callable[[Model], Programs],
    ) -> None:
        self._model, self._programs, self._buckets = model, programs, buckets
        self._new_programs = new_programs
        self.has_buckets_ready = False
        self._covered: WeakSet[Specialization] = WeakSet()
        #: The pinned dimensions that the user's padding makes up for.
        self._promised: list[Dimension] = []

    def prepare_buckets(self, static_values: Mapping[int, npt.ArrayLike] | None) -> None:
        assert self._buckets
        if self.has_buckets_ready and not static_values:
            return
        coverage = _cover_buckets(self._model, self._programs, self._buckets, static_values)
        coverage.complete()
        self._promised = [
            each
            for each in self._buckets.dimensions
            if coverage.pinned >= set(each.inputs) and self._buckets.can_pad(each)
        ]
        for each in self._promised:
            fate = f"cannot be padded: {each.why_not_trimmed}" if each.why_not_trimmed else ""
            coverage.gaps.append(f"{each.name} {fate or 'is padded up to those with no masks'}")
        self._promised = [each for each in self._promised if not each.why_not_trimmed]
        for made in () if self._programs.may_compile else coverage.made:
            made.program = pad_by_promise(made.program, self._promised)
        if coverage.made:
            self._programs.latest = max(coverage.made, key=_volume)
        self._finish(coverage)
        self.has_buckets_ready = True

    def _finish(self, coverage: Coverage) -> None:
        self._covered.update(coverage.made)
        if coverage.gaps:
            warnings.warn(
                f"{self._model.name or 'the model'}: {'; '.join(coverage.gaps)}", stacklevel=4
            )

    def _cover_calls(self) -> None:
        """The programs that calls have led to serve every size up to their own capacities."""
        latest = self._programs.latest
        for held in sorted(self._programs.held(), key=_volume):
            if held not in self._covered:
                self._covered.add(held)
                with suppress(XlapyError):
                    self._cover_up_to(held)
        self._programs.latest = latest

    def _cover_up_to(self, held: Specialization) -> None:
        extents, recipe = held.program.extents, held.recipe
        if not (extents and recipe and (limits := recipe.limits) is not None):
            return
        fixed = [formulas.atoms_of(x) for x, relation in extents.guards if relation == "=="]
        places = {at: symbol for at, symbol in extents.places.items() if [symbol] not in fixed}
        sizes = {at: [limits[symbol]] for at, symbol in places.items() if symbol in limits}
        data = [limits[each] for each in limits.keys() - set(extents.places.values())]
        capacity = max([*data, self._buckets.data_capacity if self._buckets else 0])
        request = evolve(recipe.request, open_axes=frozenset(places))
        coverage = Coverage(self._programs, self._model, request, sizes, capacity)
        for other in self._programs.held() if capacity == max(data, default=capacity) else ():
            if _same_values(other.program, held.program):
                coverage.count_in(other.program)
        coverage.complete()
        self._finish(coverage)

    def file(self) -> ModelFile:
        """A file has no graph, so which requests may be batched is settled now."""
        self._cover_calls()
        programs = {x: pad_by_promise(y, self._promised) for x, y in self._programs.all().items()}
        file = _file_of(self._model, self._buckets, programs)
        if not has_open_rows(self._model.signature):
            problem = "its inputs and outputs do not all have an open first axis"
            return evolve(file, why_not_batchable=problem)
        shapes = [cast("Sequence[TensorType]", key[0]) for key in programs]
        shapes = [each for each in shapes if common_rows(each) and all(x.size for x in each)]
        most = max(map(common_rows, shapes), default=1)
        for rows in dict.fromkeys((max(most, _MANY_ROWS), most)):
            verdicts = self._judge(shapes, rows)
            if any(not each.problem for each in verdicts):
                break
        else:
            problem = next((each.problem for each in verdicts), "an input's value decides a shape")
            return evolve(file, why_not_batchable=problem)
        ragged = {}
        for at, (verdict, model) in enumerate(verdicts.items()):
            if verdict.extents.lengths and self._buckets and most > 1:
                with suppress(XlapyError):
                    ragged[at] = self._ragged_file(model, self._buckets)
        if not _falls_back(file):
            ragged = {at: each for at, each in ragged.items() if not _falls_back(each)}
        return evolve(
            file, batchable_rows=rows, why_not_batchable="", verdicts=tuple(verdicts), ragged=ragged
        )

    def _judge(self, shapes: Sequence[Sequence[TensorType]], rows: int) -> dict[Verdict, Model]:
        verdicts: dict[Verdict, Model] = {}
        for types in sorted(shapes, key=lambda each: -sum(x.size for x in each)):
            if all(each.sizes(types) is None for each in verdicts):
                # The capacities need not be sizes that the model takes.
                with suppress(XlapyError):
                    verdicts.update([judge(self._model, types, rows)])
        return verdicts

    def _ragged_file(self, model: Model, buckets: Buckets) -> ModelFile:
        programs = self._new_programs(model)
        _cover_buckets(model, programs, buckets, None).complete(with_zero=False)
        return _file_of(model, None, programs.all())


def _cover_buckets(
    model: Model,
    programs: Programs,
    buckets: Buckets,
    static_values: Mapping[int, npt.ArrayLike] | None,
) -> Coverage:
    """Sizes that all differ, and are not 1, agree only where the model makes them."""
    signature, largest = model.signature, [each.sizes[-1] for each in buckets.dimensions]
    distinct: list[int] = []
    for size in largest:
        choices = (*range(size, max(size - len(largest), 1), -1), *range(2, len(largest) + 3))
        distinct.append(next(each for each in choices if each not in distinct))
    open_axes = signature.open_axes(buckets.types(signature, largest))
    # A dimension of the ragged model may be fixed, where its verdict is for one size.
    sizes: dict[Place, Sequence[int]] = {x: y for x, y in buckets.sizes.items() if x in open_axes}
    ranges = {frozenset(each.inputs): (0, math.inf) for each in buckets.dimensions}

    def cover(chosen: Sequence[int], others: int) -> Coverage:
        request = model.request(buckets.types(signature, chosen, others), static_values)
        start = evolve(request, open_axes=open_axes, ranges=ranges)
        return Coverage(programs, model, start, sizes, buckets.data_capacity)

    try:
        return cover(distinct, max([1, *distinct]) + 1)
    except NeedsValueError:
        raise
    except XlapyError:
        with suppress(XlapyError):
            return cover([each.sizes[0] for each in buckets.dimensions], 2)
        return cover(largest, max([2, *largest]))


def _file_of(
    model: Model, buckets: Buckets | None, programs: Mapping[Key, CompiledProgram]
) -> ModelFile:
    static = {x for each in programs.values() if each.extents for x in each.extents.values}
    inputs = [evolve(x, is_static=at in static) for at, x in enumerate(model.signature.inputs)]
    signature = evolve(model.signature, inputs=tuple(inputs))
    return ModelFile(model.name, signature, buckets, programs, has_masks=True)


def _falls_back(file: ModelFile) -> bool:
    return any(each.needs_fallback for each in file.programs.values())


def _volume(held: Specialization) -> int:
    return sum(each.size for each in held.types if isinstance(each, TensorType))


def _same_values(left: CompiledProgram, right: CompiledProgram) -> bool:
    """Whether their inputs have the same ranks, and the same values are compiled in."""

    def key(program: CompiledProgram) -> object:
        extents = program.extents or Extents(types=program.parameter_types)
        ranks = [getattr(each, "rank", None) for each in extents.types]
        return ranks, {at: x.tobytes() for at, x in extents.values.items()}

    return key(left) == key(right)
