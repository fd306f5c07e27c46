"""Emits any kernel for a grid of thread blocks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

from xlapy.kernels.grid.live import at_live, has_work, live_end, only_if
from xlapy.kernels.grid.sizes import Points, Teams, Tiles, team_bytes
from xlapy.kernels.index import Index, unflatten, within
from xlapy.kernels.kernel import Kernel, Reduction
from xlapy.kernels.lengths import steps_over
from xlapy.kernels.reductions import (
    accumulate,
    each_point,
    fold_in_order,
    fold_lanes,
    partial_total,
    span_of,
)
from xlapy.kernels.routine import Memory, Register, Routine
from xlapy.kernels.scope import Scope
from xlapy.kernels.space import Span, ceil_div
from xlapy.kernels.writer import Lane, Writer


def emit_loops(
    kernel: Kernel, operands: Sequence[Memory], sizes: Points | Tiles | Teams
) -> Routine:
    if isinstance(sizes, Teams):
        return _TeamEmitter(kernel, operands, sizes).emit()
    if isinstance(sizes, Tiles):
        return _tiles(kernel, operands, sizes)
    return _points(kernel, operands, sizes)


def _write_together(points: Sequence[Scope], kernel: Kernel) -> None:
    """All the loads come before any store, which they could not otherwise overtake."""
    for point in points:
        for write in kernel.writes:
            point.value(write.value)
    for point in points:
        point.write(kernel.writes)


def _points(kernel: Kernel, operands: Sequence[Memory], sizes: Points) -> Routine:
    """Each thread walks the ordered axes, so colliding updates always combine in one order."""
    free = Span.of([axis for axis in kernel.axes if not axis.ordered], kernel.expressions)
    ordered = Span.of([axis for axis in kernel.axes if axis.ordered], kernel.expressions)
    threads, lanes, repeats = sizes.threads, sizes.lanes, sizes.repeats
    blocks = ceil_div(free.extent, threads * lanes * repeats)
    writer = Writer(operands, blocks, threads, narrow_indices=True)
    scope = Scope(writer, fold_in_order)
    per_block = threads * lanes * repeats
    is_live = has_work(scope, (free, writer.task * per_block, per_block))
    steps = [(writer.task * repeats + each) * threads + writer.thread for each in range(repeats)]
    owners = [scope.bind(free.at(step * lanes + Lane(lanes).index)) for step in steps]
    if ordered.runs:
        for point in (point for owner in owners for point in each_point(owner, ordered)):
            point.write(kernel.writes)
    else:
        _write_together(owners, kernel)
    return only_if(is_live, writer.finish())


def _tiles(kernel: Kernel, operands: Sequence[Memory], sizes: Tiles) -> Routine:
    found, side, threads = sizes.transposition, sizes.side, sizes.threads
    blocks = math.prod(found.tile_counts(side, side))
    writer = Writer(operands, blocks, threads, narrow_indices=True)
    scope = Scope(writer, fold_in_order)
    other, down, across = unflatten(writer.task, found.tile_counts(side, side))
    covered = (found.down, down * side, side), (found.across, across * side, side)
    is_live = has_work(scope, (found.others, other, 1), *covered)
    point = found.tile(scope, writer.task, side, side)
    pitch = sizes.pitch
    tiles = [writer.local(read.element, side * pitch) for read in found.reads]
    fast = writer.thread % side
    slows = [writer.thread // side + start for start in range(0, side, threads // side)]
    for read, tile in zip(found.reads, tiles):
        for slow, value in [(slow, point(fast, slow).value(read)) for slow in slows]:
            writer.store(tile, fast * pitch + slow, value)
    writer.barrier()
    points = [point(slow, fast) for slow in slows]
    for read, tile in zip(found.reads, tiles):
        for slow, here in zip(slows, points):
            here.provide(read, writer.load(tile, slow * pitch + fast))
    _write_together(points, kernel)
    return only_if(is_live, writer.finish())


class _TeamEmitter:
    """Block reductions: each member folds its share, and the shares meet in shared memory."""

    def __init__(self, kernel: Kernel, operands: Sequence[Memory], team: Teams) -> None:
        self.kernel, self.team, self.teams = kernel, team, team.per_block
        self.span = Span.of(kernel.axes, kernel.expressions)
        self.fold_lanes = dict(zip(kernel.reductions, team.fold_lanes))
        blocks = ceil_div(team.owned.extent // team.lanes, self.teams)
        self.writer = Writer(operands, blocks, self.teams * team.size, narrow_indices=True)
        thread, fast = self.writer.thread, team.size if team.adjacent else self.teams
        self.member, self.number = thread % fast, thread // fast
        if not team.adjacent:
            self.member, self.number = self.number, self.member
        self.spare_bytes = team.shared_bytes

    def emit(self) -> Routine:
        writer, team, writes = self.writer, self.team, self.kernel.writes
        position = (writer.task * self.teams + self.number) * team.lanes + Lane(team.lanes).index
        scope, per_block = Scope(writer, self._reduce), self.teams * team.lanes
        is_live = has_work(scope, (team.owned, writer.task * per_block, per_block))
        owner = scope.bind(team.owned.at(position))
        if team.owned == self.span:
            owner.write(writes, also=within(self.member, 1))
        else:
            for points in self._shares(owner, self.span.inner, team.write_lanes):
                _write_together(points, self.kernel)
        return only_if(is_live, writer.finish())

    def _shares(
        self, scope: Scope, span: Span, lanes: int, exact: bool = False
    ) -> Iterator[list[Scope]]:
        """This member's points of a span, a few at a time. If `exact`, padding lies outside."""
        size, in_flight, lane = self.team.size, self.team.in_flight, Lane(lanes).index
        steps = ceil_div(span.extent, size * lanes)
        at = partial(at_live, scope, span) if exact else span.at

        def points(first: Index, count: int) -> list[Scope]:
            places = ((first + each) * size + self.member for each in range(count))
            return [scope.bind(at(place * lanes + lane)) for place in places]

        unrolled = steps <= self.team.max_unrolled_steps
        if not unrolled and (end := live_end(scope, span)).terms:
            with self.writer.loop(steps_over(self.writer, end, size * lanes * in_flight)) as group:
                yield points(group * in_flight, in_flight)
            return
        groups = 0 if unrolled else span.extent // (size * lanes * in_flight)
        if groups:
            with self.writer.loop(groups) as group:
                yield points(group * in_flight, in_flight)
        yield points(Index.of(groups * in_flight), steps - groups * in_flight)

    def _reduce(self, scope: Scope, reduction: Reduction) -> Sequence[Register]:
        writer, team, combiner = self.writer, self.team, reduction.combiner
        span, own_lanes = span_of(reduction), scope.lanes(reduction.free_axes)
        room = team_bytes(self.teams * team.size * own_lanes, reduction.inputs[0].element.itemsize)
        lanes = self.fold_lanes[reduction]
        if not combiner or not lanes or room > self.spare_bytes:
            return fold_in_order(scope, reduction)
        self.spare_bytes -= room
        running = partial_total(writer, reduction, max(lanes, own_lanes))
        for points in self._shares(scope, span, lanes, exact=True):
            for point in points:
                accumulate(point, reduction, running)
        total = writer.get(running)
        if lanes > 1:
            total = fold_lanes(writer, combiner, total)

        for level in range(team.subgroup.bit_length() - 1):
            total = writer.apply(combiner, total, writer.exchange(total, 1 << level))

        # `count` totals are left. This member has the one numbered `own`, if it `has_one`.
        count = team.size // team.subgroup
        own, has_one = self.member // team.subgroup, within(self.member % team.subgroup, 1)
        while count > 1:
            shared = writer.local(total.element, count * self.teams * own_lanes)
            writer.store(shared, self._slot(own, count, own_lanes), total, has_one)
            writer.barrier()
            left = max(count // team.radix, 1)
            others = [self.member % left + start for start in range(0, count, left)]
            total, *rest = (writer.load(shared, self._slot(o, count, own_lanes)) for o in others)
            for value in rest:
                total = writer.apply(combiner, total, value)
            count, own, has_one = left, self.member % left, within(self.member, left)
        return [writer.apply(combiner, scope.value(reduction.initial[0]), total)]

    def _slot(self, member: Index, count: int, lanes: int) -> Index:
        if self.team.adjacent:
            return self.number * count + member
        return (member * self.teams + self.number) * lanes + Lane(lanes).index
