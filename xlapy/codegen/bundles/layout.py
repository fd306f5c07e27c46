"""Where a bundle keeps each tensor and each weight, whichever of its programs runs.

A slot is a piece of the device's memory that has room for its tensor in every program.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple, cast

import numpy as np
from attrs import frozen

from xlapy.backend import AotCompilationOptions, AotProgram
from xlapy.ir import Array, ElementType, TensorType, formulas, ops
from xlapy.ir.ops.hidden import SEED_TYPE
from xlapy.ir.weights import digest
from xlapy.passes.padding.extents import Extents, outgrown

#: The slot of a length, of a size from data or of a check's status holds any integer.
_SCALAR_BYTES = 8
_CHECKSUM_WORD = 4


class Span(NamedTuple):
    offset: int
    size: int


@frozen
class Port:
    """An input or an output of the model. `shape` and `nbytes` are the most that it can have."""

    name: str
    element: ElementType
    shape: tuple[int, ...]
    nbytes: int


@frozen(eq=False)
class PlacedProgram:
    source: AotProgram
    extents: Extents
    #: The model's inputs and outputs, with their padding.
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    #: The slot of each parameter of the function, and then of each result.
    slots: tuple[int, ...]
    #: For each of its constants, the position in `Layout.weights`.
    weights: tuple[int, ...]
    #: The bundle's code for each of its checks, or None if that finds it too small for the data.
    codes: tuple[int | None, ...]

    @property
    def input_slots(self) -> tuple[int, ...]:
        return self.slots[: len(self.inputs)]

    @property
    def output_slots(self) -> tuple[int, ...]:
        return self.slots[len(self.source.function.parameters) :][: len(self.outputs)]

    def capacity(self, index: int) -> tuple[int, ...]:
        """An input that is appended to is padded beyond the largest shape that it may have."""
        shape = list(self.inputs[index].shape)
        for axis, size in enumerate(shape):
            if (symbol := self.extents.places.get((index, axis))) is None:
                continue
            for formula, relation in self.extents.guards:
                rest = formulas.add(formula, formulas.atom(symbol))
                if relation == ">=" and (limit := formulas.as_number(rest)) is not None:
                    shape[axis] = size = min(size, limit)
        return tuple(shape)


class SlotNumbers(NamedTuple):
    """The first slot of each group, after the inputs. A group may be empty."""

    random_state: int
    outputs: int
    lengths: int
    measures: int
    status: int
    #: State passes through it on its way to a program that pads it otherwise.
    spare: int


@frozen(eq=False)
class Layout:
    name: str
    alignment: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    #: For each input that is state, the output that continues it.
    states: dict[int, int]
    #: In the order in which a call tries them.
    programs: tuple[PlacedProgram, ...]
    #: By their codes, from 1.
    checks: tuple[ops.CheckNote, ...]
    #: As if in one block of `slot_bytes`. Some have no bytes, and are never read or written.
    slots: tuple[Span, ...]
    slot_bytes: int
    first: SlotNumbers
    #: In the weights file. Constants with the same bytes are one weight.
    weights: tuple[Span, ...]
    weight_values: tuple[Array, ...]
    weight_bytes: int

    @property
    def takes_seed(self) -> bool:
        return self.first.outputs > self.first.random_state

    @property
    def is_fixed(self) -> bool:
        """Whether it is one program for one set of shapes."""
        return len(self.programs) == 1 and self.programs[0].source.extents is None

    @property
    def max_rank(self) -> int:
        return max([1, *(len(port.shape) for port in (*self.inputs, *self.outputs))])


def pack(sizes: Iterable[int], alignment: int) -> tuple[tuple[Span, ...], int]:
    """End to end. The total is never zero, since C has no empty array."""
    spans, end = [], 0
    for size in sizes:
        spans.append(Span(end, size))
        end += size + -size % alignment
    return tuple(spans), max(end, alignment)


def plan_layout(
    programs: Sequence[AotProgram],
    constants: Sequence[Sequence[Array]],
    options: AotCompilationOptions,
    alignment: int,
) -> Layout:
    """`constants` has those of each program's code."""
    states = {source: target for target, source in sorted(options.aliases.items())}
    first = _slot_numbers(programs)
    values = {digest(x): x for each in constants for x in map(np.ascontiguousarray, each)}
    numbers = {key: number for number, key in enumerate(values)}
    checks: dict[tuple[str, str, int], ops.CheckNote] = {}
    placed = []
    # The largest program has the most checks, and numbers them in the model's order.
    for program, own in reversed(list(zip(programs, constants, strict=True))):
        weights = tuple(numbers[digest(np.ascontiguousarray(each))] for each in own)
        placed.append(_place(program, states, first, weights, _codes(program, checks)))
    placed.reverse()

    labels = (x.op for x in programs[-1].function.parameters)
    input_names = [op.label if isinstance(op, ops.Placeholder) else "" for op in labels]
    output_names = [*options.output_names, *[""] * len(placed[0].outputs)]
    given = [
        [x.with_shape(each.capacity(at)) for at, x in enumerate(each.inputs)] for each in placed
    ]
    spans, weight_bytes = pack((each.nbytes for each in values.values()), alignment)
    return Layout(
        options.entry_point,
        alignment,
        tuple(map(_port, input_names, zip(*given))),
        tuple(map(_port, output_names, zip(*[each.outputs for each in placed]))),
        states,
        tuple(placed),
        tuple(checks.values()),
        *pack(_slot_sizes(placed, states, first), alignment),
        first,
        spans,
        tuple(values.values()),
        weight_bytes + -weight_bytes % _CHECKSUM_WORD,
    )


def _port(name: str, types: Sequence[TensorType]) -> Port:
    # An output may lose an axis in the program for which that has one element.
    rank = max(each.rank for each in types)
    shape = tuple(map(max, zip(*[each.shape for each in types if each.rank == rank])))
    return Port(name, types[0].element, shape, max(each.nbytes for each in types))


def _extents(program: AotProgram) -> Extents:
    types = program.function.parameter_types
    return program.extents or Extents(types=types[: len(types) - program.hidden.takes_seed])


def _output_count(program: AotProgram) -> int:
    hidden = len(_extents(program).measures) + program.hidden.result_count
    return len(program.function.results) - hidden


def _slot_numbers(programs: Sequence[AotProgram]) -> SlotNumbers:
    counts = (
        len(_extents(programs[0]).types),
        any(each.hidden.takes_seed for each in programs),
        _output_count(programs[0]),
        max(len(_extents(each).lengths) for each in programs),
        max(len(_extents(each).measures) for each in programs),
        max(each.hidden.result_count for each in programs),
    )
    return SlotNumbers(*accumulate(counts))


def _codes(
    program: AotProgram, known: dict[tuple[str, str, int], ops.CheckNote]
) -> tuple[int | None, ...]:
    """It adds its checks to those that are `known`. One that programs share has one code."""
    of_sizes, seen = set(map(outgrown, _extents(program).checked)), Counter[tuple[str, str]]()
    keys: list[tuple[str, str, int] | None] = []
    for note in program.hidden.checks:
        seen[note.message, note.place] += 1
        key = note.message, note.place, seen[note.message, note.place]
        keys.append(None if note.message in of_sizes else key)
        if keys[-1]:
            known.setdefault(key, note)
    codes = {key: code for code, key in enumerate(known, 1)}
    return tuple(codes[key] if key else None for key in keys)


def _place(
    program: AotProgram,
    states: dict[int, int],
    first: SlotNumbers,
    weights: tuple[int, ...],
    codes: tuple[int | None, ...],
) -> PlacedProgram:
    extents, function, hidden = _extents(program), program.function, program.hidden
    inputs, outputs = [*range(first.random_state)], [*range(first.outputs, first.lengths)]
    for source, target in states.items():
        # New state always ends in the input's slot. The old waits in the output's if it must.
        if program.aliases.get(target) != source:
            inputs[source] = outputs[target]
        outputs[target] = source
    slots = (
        *inputs,
        *range(first.lengths, first.lengths + len(extents.lengths)),
        *[first.random_state] * hidden.takes_seed,
        *outputs,
        *range(first.measures, first.measures + len(extents.measures)),
        *range(first.status, first.status + hidden.result_count),
    )
    given, made = function.parameter_types[: len(inputs)], function.result_types[: len(outputs)]
    types = cast("tuple[tuple[TensorType, ...], tuple[TensorType, ...]]", (given, made))
    return PlacedProgram(program, extents, *types, slots, weights, codes)


def _slot_sizes(
    programs: Sequence[PlacedProgram], states: dict[int, int], first: SlotNumbers
) -> list[int]:
    sizes = [0] * first.lengths + [_SCALAR_BYTES] * (first.spare - first.lengths) + [0]
    for slot in range(first.random_state, first.outputs):
        sizes[slot] = SEED_TYPE.nbytes
    for each in programs:
        function = each.source.function
        for slot, value in zip(each.slots, (*function.parameters, *function.results), strict=True):
            sizes[slot] = max(sizes[slot], value.type.nbytes)
    for source, target in states.items():
        # The size of the first axis changes no element's place.
        paddings = {(x.input_slots[source], x.inputs[source].shape[1:]) for x in programs}
        paddings |= {(source, x.outputs[target].shape[1:]) for x in programs}
        for slot, count in Counter(slot for slot, _ in paddings).items():
            if count > 1:
                sizes[first.spare] = max(sizes[first.spare], sizes[slot])
    return sizes
