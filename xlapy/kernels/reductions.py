"""Ways to compute a reduction inside one thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from xlapy.ir import Op, ops
from xlapy.ir.algebra import identity
from xlapy.kernels.index import within
from xlapy.kernels.kernel import Reduction, walk
from xlapy.kernels.lengths import live_points, steps_over
from xlapy.kernels.routine import Register, Variable
from xlapy.kernels.scope import Scope
from xlapy.kernels.space import Span, power_of_two_above
from xlapy.kernels.writer import Lane, Writer

#: A reduction of at most this many scalar steps in all is written out with no loop.
_MAX_UNROLLED_WORK = 160


def span_of(reduction: Reduction) -> Span:
    return Span.of(reduction.axes, walk(reduction.inputs))


def each_point(scope: Scope, span: Span) -> Iterator[Scope]:
    """Open a loop for each run of the span, and give the scope inside them all, once."""
    if not span.runs:
        yield scope
        return
    for outer in each_point(scope, span.outer):
        with scope.writer.loop(live_points(scope, span.inner.axes)) as position:
            yield outer.bind(span.inner.at(position))


def fold_in_order(scope: Scope, reduction: Reduction) -> Sequence[Register]:
    """One step at a time, which suits any body. Each lane of the scope has its own total."""
    writer, span = scope.writer, span_of(reduction)
    totals: Sequence[Register] = [scope.value(each) for each in reduction.initial]
    work = span.extent * sum(1 for _ in walk(reduction.inputs))
    if work <= _MAX_UNROLLED_WORK and not span.has_lengths:
        for position in range(span.extent):
            totals = fold_step(scope.bind(span.at(position)), reduction, totals)
        return totals
    variables = [writer.variable(total, scope.lanes(reduction.free_axes)) for total in totals]
    for point in each_point(scope, span):
        held = [writer.get(variable) for variable in variables]
        for variable, total in zip(variables, fold_step(point, reduction, held)):
            writer.set(variable, total)
    return [writer.get(variable) for variable in variables]


def fold_step(point: Scope, reduction: Reduction, totals: Sequence[Register]) -> Sequence[Register]:
    return point.writer.inline(reduction.body, [*totals, *map(point.value, reduction.inputs)])


def partial_total(writer: Writer, reduction: Reduction, lanes: int) -> Variable:
    """A running total for a share of a commutative reduction's inputs."""
    assert reduction.combiner
    element = reduction.inputs[0].element
    return writer.variable(writer.constant(identity(reduction.combiner, element)), lanes)


def accumulate(point: Scope, reduction: Reduction, total: Variable) -> None:
    """Add a point of a commutative reduction to `total`, unless it lies outside the space."""
    assert reduction.combiner
    writer, held = point.writer, point.writer.get(total)
    joined = writer.apply(reduction.combiner, held, point.value(reduction.inputs[0]))
    inside = writer.holds(point.inside_space(reduction.axes))
    writer.set(total, writer.apply(ops.Select(), inside, joined, held) if inside else joined)


def fold_across_lanes(
    scope: Scope,
    reduction: Reduction,
    max_lanes: int,
    visit: Callable[[Scope], None] = lambda point: None,
) -> Sequence[Register]:
    """A commutative reduction in a scalar scope, with its innermost axis spread over lanes."""
    assert reduction.combiner
    writer, span = scope.writer, span_of(reduction)
    length = span.inner.extent
    lanes = min(max_lanes, power_of_two_above(length))
    total = partial_total(writer, reduction, lanes)
    for outer in each_point(scope, span.outer):
        for point in _each_vector(outer, span.inner, lanes):
            accumulate(point, reduction, total)
            visit(point)
    folded = fold_lanes(writer, reduction.combiner, writer.get(total))
    return [writer.apply(reduction.combiner, scope.value(reduction.initial[0]), folded)]


def _each_vector(scope: Scope, run: Span, lanes: int) -> Iterator[Scope]:
    """The whole vectors of a run, and then its ragged end, whose spare lanes lie outside it."""
    writer, length, lane = scope.writer, live_points(scope, run.axes), Lane(lanes).index
    whole = length // lanes
    if whole.high:
        with writer.loop(whole) as step:
            yield scope.bind(run.at(step * lanes + lane))
    if (length % lanes).high:
        with writer.loop(steps_over(writer, length, lanes), whole) as step:
            bindings, last = run.at(step * lanes + lane), run.axes[-1]
            index, guard = bindings[last]
            is_live = within(length - 1 - index, run.extent) if length.terms else ()
            yield scope.bind(bindings | {last: (index, guard + is_live)})


def fold_lanes(writer: Writer, combiner: Op, vector: Register) -> Register:
    while vector.lanes > 1:
        half = vector.lanes // 2
        halves = [writer.shuffle([vector], range(start, start + half)) for start in (0, half)]
        vector = writer.apply(combiner, *halves)
    return vector
