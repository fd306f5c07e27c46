"""Counts through the live part of a span, and deals it out to tasks.

Where no axis has a length, each function gives plain constants and writes no statement.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce

from xlapy.kernels.index import Axis, Index
from xlapy.kernels.machine import MIN_TASKS
from xlapy.kernels.scope import Scope
from xlapy.kernels.space import Bindings, Span
from xlapy.kernels.writer import Writer


def live_points(scope: Scope, axes: Iterable[Axis]) -> Index:
    lengths = (scope.resolve(axis.length or Index.of(axis.extent)) for axis in axes)
    return reduce(scope.writer.times, lengths, Index.of(1))


def live_at(scope: Scope, span: Span, position: Index) -> Bindings:
    """`span.at`, leaving out the padding. If there is any between runs, lanes may not differ."""
    if span.is_prefix:
        return span.at(position)
    runs, writer = [Span((run,)) for run in span.runs], scope.writer
    position = writer.least(position, writer.greatest(live_points(scope, span.axes), 1) - 1)
    places = split_position(writer, position, [live_points(scope, run.axes) for run in runs])
    return {axis: at for run, x in zip(runs, places) for axis, at in run.at(x).items()}


def split_position(writer: Writer, position: Index, counts: Sequence[Index]) -> list[Index]:
    """`unflatten`, for a position below the product of the counts, or else 0."""
    places = []
    for count in reversed(counts[1:]):
        position, place = writer.divide(position, count)
        places.append(place)
    return [writer.at_most(position, max(counts[0].high - 1, 0)), *reversed(places)]


def steps_over(writer: Writer, amount: Index, step: Index | int) -> Index:
    """`amount / step`, rounded up."""
    step = writer.greatest(Index.of(step), 1)
    return writer.divide(amount + step - 1, step)[0]


def live_tasks(writer: Writer, work: Index, task_work: int) -> Index:
    """`Machine.task_count` of the live work. The routine's other tasks must do nothing."""
    if not writer.task.high:
        return Index.of(1)
    tasks = writer.at_most(work // task_work, max(writer.task.high + 1, MIN_TASKS))
    repays = writer.at_most(tasks // MIN_TASKS, 1)
    tasks = writer.greatest(writer.at_most(writer.times(tasks, repays), writer.task.high + 1), 1)
    writer.busy_tasks = writer.index(tasks) if tasks.terms else None
    return tasks


def live_share(writer: Writer, task: Index, tasks: Index, count: Index) -> tuple[Index, Index]:
    """(stop, start) of one task's even share of `count` steps. Tasks past the last get none."""
    if not task.high:
        return count, Index.of(0)
    stop, start = (writer.divide(writer.times(x, count), tasks)[0] for x in (task + 1, task))
    return writer.least(stop, count), start
