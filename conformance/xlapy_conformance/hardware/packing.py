"""Joins many cases into one program, each cut down to what the device computes by itself."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence

from xlapy.compiler.target import Target
from xlapy.ir import Builder, Function, Value, ops
from xlapy.passes import is_free
from xlapy_conformance.case import with_results


class _Place(enum.IntEnum):
    """Where a value is made, in a program of one launch."""

    BEFORE = 0
    LAUNCH = 1
    AFTER = 2
    NOWHERE = 3


def side_by_side(functions: Iterable[Function]) -> Function:
    """Takes all their parameters, and gives all their results."""
    build, results = Builder(), list[Value]()
    for function in functions:
        results += build.inline(function, *map(build.parameter, function.parameter_types))
    return build.finish(*results)


def keeping(function: Function, results: Sequence[int]) -> Function:
    return with_results(function, [function.results[n] for n in results])


def results_of_one_launch(lowered: Function, target: Target) -> tuple[list[int], str]:
    """The results that need no fallback and no second compile, and why another does."""
    places, obstacle = dict.fromkeys(lowered.parameters, _Place.BEFORE), ""
    for node in lowered.nodes:
        place = max((places[operand] for operand in node.operands), default=_Place.BEFORE)
        if isinstance(node.op, ops.HostOp):
            place = _Place.AFTER if place is _Place.LAUNCH else place
        elif not target.runs_whole(node):
            place, obstacle = _Place.NOWHERE, obstacle or f"{node}: {target.why_declined(node)}"
        elif not is_free(node):
            if place is _Place.AFTER:
                obstacle = obstacle or f"{node} needs the host between two launches"
            place = _Place.LAUNCH if place <= _Place.LAUNCH else _Place.NOWHERE
        places.update(dict.fromkeys(node.results, place))
    kept = [n for n, result in enumerate(lowered.results) if places[result] is not _Place.NOWHERE]
    return kept, obstacle
