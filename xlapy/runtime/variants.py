"""Traces a model until the traces serve, between them, the sizes that it takes.

One trace is right only where its guards hold, and those often leave out a size of 0 or 1.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NoReturn

import numpy as np
from attrs import evolve

from xlapy.errors import StoppedError, UnsupportedError, XlapyError
from xlapy.importers.model import Model, Signature
from xlapy.importers.trace import Place, Request, Trace
from xlapy.ir import TensorType, Type, formulas
from xlapy.ir.symbols import Range
from xlapy.passes.padding.extents import Extents
from xlapy.runtime.batchable import assumptions
from xlapy.runtime.buckets import agreeing_trace, resized
from xlapy.runtime.capacities import axes_of
from xlapy.text.syntax import OpenTensorType

_MAX_TRACES = 32
#: Enough for the probes of seven independent sizes. The least common cases come last.
_MAX_POINTS = 25_000
#: The sizes at which guards are tried: the small ones, and those around each power of two.
_PROBES = (*range(2, 15), *[(1 << bits) + step for bits in range(4, 16) for step in (-1, 0, 1)])
#: The first made-up size, and the step to the next. Images often need a multiple of some size.
_MADE_UP = ((5, 2), (64, 32), (224, 0))
_ADVICE = "fix the inputs' shapes with --shape, and write StableHLO"


def example_trace(model: Model, types: Sequence[Type] | None = None) -> Trace:
    """A trace with every open axis open, at made-up sizes, or else at those of `types`."""
    signature, errors = model.signature, []
    shapes = types or [_any_shape(signature, index) for index in range(len(signature.inputs))]
    places = signature.open_axes(shapes)
    names = list(dict.fromkeys(map(signature.name_of, sorted(places))))
    tries = [
        resized(shapes, {x: first + step * names.index(signature.name_of(x)) for x in places})
        for first, step in (_MADE_UP if places else _MADE_UP[:1])
    ]
    for each in [*tries, *[tuple(types)] * bool(types and places)] if types else tries:
        # Only small inputs are read, and so only those are ever copied.
        tensors = ((at, x) for at, x in enumerate(each) if isinstance(x, TensorType))
        ones = {at: np.broadcast_to(np.ones((), x.dtype), x.shape) for at, x in tensors}
        try:
            return agreeing_trace(model, evolve(model.request(each, ones), open_axes=places))
        except StoppedError:
            raise
        except XlapyError as error:
            errors.append(error)
    if types or not places:
        raise errors[-1]
    raise XlapyError(f"the model takes none of the sizes tried, so give some: {errors[0]}")


def _any_shape(signature: Signature, index: int) -> Type:
    type_ = signature.inputs[index].type
    if isinstance(type_, OpenTensorType) and type_.shape is not None:
        return TensorType([1 if size is None else size for size in type_.shape], type_.element)
    if not isinstance(type_, Type):
        raise XlapyError(f"{signature.describe_input(index)} is {type_}: give its shape")
    return type_


def with_fixed_axes(model: Model, sizes: Mapping[Place, int]) -> Model:
    inputs = list(model.signature.inputs)
    for (index, axis), size in sizes.items():
        if isinstance(type_ := inputs[index].type, OpenTensorType) and type_.shape is not None:
            shape = (*type_.shape[:axis], size, *type_.shape[axis + 1 :])
            fixed = evolve(type_, shape=shape) if None in shape else None
            known = [each for each in shape if each is not None]
            inputs[index] = evolve(inputs[index], type=fixed or TensorType(known, type_.element))
    return evolve(model, signature=evolve(model.signature, inputs=tuple(inputs)))


class Variants:
    """`types` are sizes that the model takes. They serve where made-up ones will not do."""

    def __init__(self, model: Model, types: Sequence[Type] | None = None) -> None:
        #: What is not served, and why.
        self.gaps: list[str] = []
        self._start = _checked(model.signature, example_trace(model, types))
        while pinned := _pinned_axes(self._start):
            symbols = self._start.symbols
            given = dict(axes_of(types or self._start.request.types))
            is_forced = not types and _takes_no_others(model, self._start, pinned)
            for symbol in () if is_forced else dict.fromkeys(pinned.values()):
                cause = f"{symbols.pinned[symbol] or 'the model'} needs"
                cause += f" {symbols.atoms[symbol].name} as a number"
                if not types:
                    raise UnsupportedError(f"{cause}: fix it with --shape, or give samples")
                size = next(given[place] for place in pinned if pinned[place] == symbol)
                self.gaps.append(f"{cause}, so the file takes only {size}")
            narrower = with_fixed_axes(model, {place: given[place] for place in pinned})
            if narrower.signature == model.signature:
                _refuse("an input has no rank")
            model, self._start = narrower, example_trace(narrower, types)
        self.model = model

    def __iter__(self) -> Iterator[Trace]:
        signature, places = self.model.signature, frozenset(self._start.places)
        ranges, settled = self._ranges(), list[Extents]()
        for types in itertools.islice(self._points(), _MAX_POINTS):
            if any(each.bind(types, _no_values) is not None for each in settled):
                continue
            if len(settled) == _MAX_TRACES:
                sizes = {signature.name_of(x): size for x, size in axes_of(types) if x in places}
                example = ", ".join(f"{name} = {size}" for name, size in sizes.items())
                self.gaps.append(f"some sizes, such as {example}, are left out of the file")
                return
            request = evolve(self._start.request, types=types, ranges=ranges)
            if self._succeeds(request, trace := Trace(request), must=not settled):
                yield _checked(signature, trace)
                settled.append(assumptions(trace))
            else:
                settled.append(_failing_like(trace))

    def _ranges(self) -> Mapping[frozenset[Place], Range]:
        """The axes that share each symbol."""
        places, request = self._start.places, self._start.request
        # Exporters give one name to axes that need not agree, so each has a symbol of its own,
        # unless the model then needs their numbers to see that they do agree.
        apart = {frozenset([place]): (0, math.inf) for place in places}
        trace = Trace(request := evolve(request, ranges=apart))
        if self._succeeds(request, trace, must=False) and not trace.symbols.pinned:
            return apart
        groups = (frozenset(x for x in places if places[x] == symbol) for symbol in places.values())
        return dict.fromkeys(groups, (0, math.inf))

    def _succeeds(self, request: Request, trace: Trace, *, must: bool) -> bool:
        try:
            self.model.trace(request, into=trace)
        except XlapyError as error:
            if must or isinstance(error, StoppedError):
                raise
            return False
        return True

    def _points(self) -> Iterator[tuple[Type, ...]]:
        """Each size runs over the probes, with up to three of the others at 1 or 0."""
        trace, symbols = self._start, self._start.symbols
        axes = {place: symbols.normal(formulas.atom(x)) for place, x in trace.places.items()}
        free = sorted({symbol for each in axes.values() for symbol in symbols.symbols_of(each)})
        examples, relations = {x: symbols.atoms[x].example for x in free}, assumptions(trace)
        corners = (
            dict(zip(chosen, sizes))
            for count in range(4)
            for chosen in itertools.combinations(free, count)
            for sizes in itertools.product((1, 0), repeat=count)
        )
        for corner in corners:
            moves = ({x: size} for x in free if x not in corner for size in _PROBES)
            for move in ({}, *moves) if len(corner) < 3 else ({},):
                relations.admits(known := examples | corner | move)
                sizes = {place: formulas.evaluate(each, known) for place, each in axes.items()}
                if min(sizes.values(), default=0) >= 0:
                    yield resized(trace.request.types, sizes)


def _failing_like(trace: Trace) -> Extents:
    """The sizes at which it would fail again. Those that only its message read play no part."""
    symbols, extents = trace.symbols, assumptions(trace)
    examples = {x: symbols.atoms[x].example for x in symbols.pinned}
    pins = {
        (formulas.add(formulas.atom(symbol), formulas.constant(-size)), "==")
        for symbol, size in examples.items()
        if size > 1
    }
    return evolve(extents, guards=tuple(each for each in extents.guards if each not in pins))


def _pinned_axes(trace: Trace) -> dict[Place, int]:
    return {place: x for place, x in trace.places.items() if x in trace.symbols.pinned}


def _takes_no_others(model: Model, trace: Trace, places: Iterable[Place]) -> bool:
    """Whether these axes are open only in name, since other sizes are mended back to theirs."""
    types = trace.request.types
    sizes = dict(axes_of(types))
    larger = resized(types, {place: sizes[place] + 2 for place in places})
    try:
        return agreeing_trace(model, evolve(trace.request, types=larger)).request.types == types
    except StoppedError:
        raise
    except XlapyError:
        return False


def _no_values(index: int) -> NoReturn:
    raise AssertionError(f"input {index} is compiled in")


def _refuse(problem: str) -> NoReturn:
    raise UnsupportedError(f"{problem}, which a graph file cannot hold: {_ADVICE}")


def _checked(signature: Signature, trace: Trace) -> Trace:
    for index in trace.compiled_in:
        _refuse(f"the value of {signature.describe_input(index)} decides a shape")
    for symbol in trace.symbols.from_data:
        _refuse(f"{trace.symbols.atoms[symbol].name} comes from data")
    return trace
