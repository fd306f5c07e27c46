"""Turns gathers and masked stores whose lanes are known into plain accesses and shuffles."""

from __future__ import annotations

from xlapy.ir import ops
from xlapy.kernels.index import Guard, Index, within
from xlapy.kernels.routine import Memory, Register
from xlapy.kernels.writer import Lane, Writer, lanes_of

#: Lanes that are spread over more vectors than this are gathered.
_MAX_VECTORS = 4


class VectorWriter(Writer):
    def store(self, memory: Memory, offset: Index, value: Register, guard: Guard = ()) -> None:
        """The ragged end of a row is stored in ever shorter vectors, as masked stores are slow."""
        lane = Lane(lanes_of(offset)).index
        ends = [bound for bound in guard if lane.terms and bound.index.terms == lane.terms]
        others, start = tuple(bound for bound in guard if bound not in ends), offset - lane
        is_prefix = bool(ends) and all(bound.index.low >= 0 for bound in ends)
        if not is_prefix or any(lanes_of(x) > 1 for x in (start, *[b.index for b in others])):
            super().store(memory, offset, value, guard)
            return
        count, done = min(lane.high + 1, *[bound.limit - bound.index.low for bound in ends]), 0
        while done < count:
            width = 1 << (count - done).bit_length() - 1
            part = self.shuffle([value], range(done, done + width)) if value.lanes > 1 else value
            super().store(memory, start + done + Lane(width).index, part, others)
            done += width

    def load_once(self, memory: Memory, offset: Index, guard: Guard = ()) -> Register:
        lanes, pattern = lanes_of(offset), _pattern(offset)
        if pattern is None or pattern[1] == list(range(lanes)):
            return super().load_once(memory, offset, guard)
        start, picks = pattern
        width = max(picks) + 1
        if width > _MAX_VECTORS * lanes:
            return super().load_once(memory, offset, guard)
        # The last vector steps back, so that none reaches past the last lane's element.
        count = min(lanes, 1 << width.bit_length() - 1)
        firsts = [min(first, width - count) for first in range(0, width, count)]
        places = [start + first + Lane(count).index for first in firsts]
        # Under a guard a lane may point anywhere, so then only the memory's ends limit the loads.
        load = super().load_once
        vectors = [load(memory, at, within(at, memory.size) if guard else ()) for at in places]
        sources = [min(pick // count, len(firsts) - 1) for pick in picks]
        picks = [source * count + pick - firsts[source] for source, pick in zip(sources, picks)]
        while len(vectors) > 2:
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
            vectors = [self.shuffle(pair, range(2 * pair[0].lanes)) for pair in pairs]
        value = self.shuffle(vectors, picks)
        inside = self.holds(guard)
        zero = self.constant(0, memory.element)
        return self.apply(ops.Select(), inside, value, zero) if inside else value


def _pattern(offset: Index) -> tuple[Index, list[int]] | None:
    """The lowest lane's offset and how far each lane lies from it, if that is always the same."""
    lanes = lanes_of(offset)
    if lanes == 1:
        return None
    varying = Index({a: weight for a, weight in offset.terms.items() if lanes_of(a.index) > 1})
    if any(leaf != Lane(lanes) for leaf in varying.leaves()):
        return None
    if varying == Lane(lanes).index:
        return None

    def step(lane: int) -> int:
        return varying.substitute(lambda _: Index.of(lane)).constant

    steps = list(map(step, range(lanes)))
    return offset - varying + min(steps), [step - min(steps) for step in steps]
