"""A choice between two computations, whose results may differ in their sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

from xlapy.errors import LimitError, XlapyError
from xlapy.importers.trace import NotKnownError
from xlapy.importers.tracing.loops import is_inner
from xlapy.importers.tracing.tensor import Tensor, require
from xlapy.ir import I32, Function, Value, formulas
from xlapy.ir.sizes import Size, are_same, is_same, maximum, minimum, range_of, settled, size_of

_Branch: TypeAlias = Callable[[], Sequence[Tensor]]


def one_of(condition: Tensor, run: Callable[[bool], Sequence[Any]]) -> Sequence[Any]:
    """What `run` builds for each truth, as control flow. Failing that, one is compiled in."""

    def tensors(truth: bool) -> Sequence[Tensor]:
        results = run(truth)
        require(all(isinstance(x, Tensor) for x in results), "a branch gives more than tensors")
        return results

    if not (condition.is_constant(True) or condition.is_constant(False)):
        try:
            return _either(condition, partial(tensors, True), partial(tensors, False))
        except LimitError:
            raise
        except XlapyError as error:
            # The branches cannot be joined, or the one not taken does not fit these inputs.
            try:
                condition.known()
            except NotKnownError as unknown:
                unknown.add_note(f"the condition must be known, since: {error}")
                raise unknown from None
    return run(bool(condition.known().item()))


def _either(condition: Tensor, if_true: _Branch, if_false: _Branch) -> list[Tensor]:
    """Where sizes differ, each branch pads to the greater, and also gives its own."""
    build, frame = condition.build, condition.build.frame
    first_inner = len(frame.trace.symbols.atoms)
    regions = [build.region((), partial(_values, each)) for each in (if_false, if_true)]
    kinds = [[(x.type.rank, x.element) for x in region.results] for region in regions]
    require(kinds[0] == kinds[1], "the branches differ in the ranks or types of their results")
    #: The two sizes of each axis that differs, once, and which of those each such axis has.
    pairs: list[tuple[int, ...]] = []
    places: dict[tuple[int, int], int] = {}
    for at, both in enumerate(zip(*[region.results for region in regions])):
        for axis, pair in enumerate(zip(*[each.shape for each in both])):
            if not is_same(*pair):
                if not any(are_same(pair, other) for other in pairs):
                    pairs.append(pair)
                places[at, axis] = [are_same(pair, other) for other in pairs].index(True)
    # A flag among the inputs picks one of two models, and each is quicker on its own.
    require(not pairs or condition.value not in frame.inputs, "the branches differ in shape")
    bounds = [_room_for(pair, first_inner) for pair in pairs]

    def padded(side: int, region: Function) -> list[Value]:
        results = list(map(condition.wrap, region.results))
        for (at, axis), which in places.items():
            results[at] = results[at].pad(axis, 0, bounds[which] - pairs[which][side])
        return [*[x.value for x in results], *[build.constant(x[side], I32) for x in pairs]]

    branches = [build.extend(x, (), partial(padded, side, x)) for side, x in enumerate(regions)]
    values, count = build.branch(condition.reshape(()).value, branches), len(kinds[0])
    sizes = list(map(frame.count, values[count:], bounds))
    results = list(map(condition.wrap, values[:count]))
    for (at, axis), which in places.items():
        results[at] = results[at].slice(axis, 0, sizes[which])
    return results


def _values(branch: _Branch) -> list[Value]:
    return [each.value for each in branch()]


def _outer_bound(size: int, first_inner: int) -> int | None:
    """A size that it never exceeds, and that is known outside its branch, if there is one."""
    size = settled(size)
    if type(size) is not Size or not is_inner(size, first_inner):
        return size
    symbols, total = size.symbols, 0

    def bound_of(number: int) -> int | None:
        atom, alone = symbols.atoms[number], size_of(formulas.atom(number), symbols)
        if not is_inner(alone, first_inner):
            return alone
        if atom.bound is not None:
            return _outer_bound(size_of(atom.bound, symbols), first_inner)
        if atom.definition and atom.definition[0] in ("min", "max"):
            sides = [_outer_bound(size_of(x, symbols), first_inner) for x in atom.definition[1:]]
            found = [each for each in sides if each is not None]
            if atom.definition[0] == "min" and found:
                return reduce(minimum, found)
            if len(found) == 2:
                return maximum(*found)
        return None if (high := range_of(alone)[1]) == math.inf else int(high)

    for term, scale in size.formula:
        factors = [size_of(formulas.atom(number), symbols) for number in term]
        if any(is_inner(each, first_inner) for each in factors):
            if any(range_of(each)[0] < 0 for each in factors):
                return None
            bounds = list(map(bound_of, term)) if scale > 0 else [0]
            factors = [each for each in bounds if each is not None]
            if len(factors) < len(bounds):
                return None
        total += scale * math.prod(factors)
    return total


def _room_for(pair: Sequence[int], first_inner: int) -> int:
    first, second = (_outer_bound(size, first_inner) for size in pair)
    if first is None or second is None:
        raise XlapyError(f"one of the sizes {pair[0]} and {pair[1]} has no bound")
    return maximum(first, second)
