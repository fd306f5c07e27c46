"""Follows run-time lengths on a grid. Where no axis has one, nothing here writes a statement.

Blocks keep the places that they have at capacity, and one that lies wholly in padding does nothing.
"""

from __future__ import annotations

import math
from functools import partial, reduce

from attrs import evolve

from xlapy.ir import ops
from xlapy.kernels.index import Index, within
from xlapy.kernels.lengths import live_points
from xlapy.kernels.routine import Calculate, If, Register, Routine
from xlapy.kernels.scope import Scope
from xlapy.kernels.space import Bindings, Span


def live_end(scope: Scope, span: Span) -> Index:
    """No position from this one on is live."""
    return live_points(scope, span.axes[:1]) * math.prod(axis.extent for axis in span.axes[1:])


def at_live(scope: Scope, span: Span, position: Index) -> Bindings:
    """`span.at`, with padding taken to lie outside the space."""
    bindings = span.at(position)
    for run in (run for run in span.runs if run[0].length):
        index, guard = bindings[run[-1]]
        is_live = within(live_points(scope, run) - 1 - index, Span((run,)).extent)
        bindings[run[-1]] = index, guard + is_live
    return bindings


def has_work(scope: Scope, *parts: tuple[Span, Index, int]) -> Register | None:
    """Whether a block has a live point, or None if it always has.

    It covers, of each span, a first position and a count. Ask before anything else is written.
    """
    writer, tests = scope.writer, []
    for span, first, count in parts:
        for number, run in enumerate(span.runs):
            if not run[0].length:
                continue
            # Each period of this run and the later ones is a live part, and then padding.
            rest = Span(span.runs[number:])
            offset = first % rest.extent if number else first
            starts_live = within(live_end(scope, rest) - 1 - offset, rest.extent)
            if (test := writer.holds(starts_live)) is None:
                continue
            if number and rest.extent % count:
                overhang = offset + count - 1 - rest.extent
                if (reaches_next := writer.holds(within(overhang, count))) is None:
                    continue
                test = writer.apply(ops.Or(), test, reaches_next)
            tests.append(test)
    return reduce(partial(writer.apply, ops.And()), tests) if tests else None


def only_if(condition: Register | None, routine: Routine) -> Routine:
    """Skips all that follows the calculation of `has_work`. A block's threads agree on it."""
    for at, statement in enumerate(routine.body if condition else (), 1):
        if isinstance(statement, Calculate) and statement.result is condition:
            return evolve(routine, body=(*routine.body[:at], If(condition, routine.body[at:])))
    return routine
