"""The promise of a backend with live extents: padding never reaches the live part of a result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from attrs import define, field

import xlapy
from xlapy.compiler.target import Target
from xlapy.errors import UnsupportedError
from xlapy.ir import F32, I32, Array, Builder, Function, Value, evaluate, ops
from xlapy_conformance.interface.properties import Subject, require

#: For each axis: its size, or the name of its length.
Dimensions: TypeAlias = Sequence[int | str]


@define
class PaddedProgram:
    """A program under construction. Its first input holds the lengths of its open axes."""

    capacities: dict[str, int]
    build: Builder = field(factory=Builder)
    lengths: dict[str, Value] = field(factory=dict)
    inputs: list[Dimensions] = field(factory=list)
    outputs: list[Dimensions] = field(factory=list)
    results: list[Value] = field(factory=list)

    def __attrs_post_init__(self) -> None:
        build, vector = self.build, self.build.input((len(self.capacities),), I32)
        for at, name in enumerate(self.capacities):
            self.lengths[name] = build.reshape(build.slice_axis(vector, 0, at, at + 1), ())

    def input(self, *dimensions: int | str) -> Value:
        self.inputs.append(dimensions)
        return self.build.input(_sizes(dimensions, self.capacities), F32)

    def weights(self, *shape: int) -> Value:
        return self.build.constant(np.random.default_rng(shape).integers(-2, 3, shape) / 4, F32)

    def mask(self, value: Value, axis: int, name: str, fill: float = 0) -> Value:
        given = value, self.lengths[name], self.build.constant(fill, value.element)
        return self.build.apply(ops.Mask(axis), *given)

    def output(self, value: Value, *dimensions: int | str) -> None:
        """A size here is that of the part to compare."""
        for axis, name in enumerate(dimensions):
            if isinstance(name, str):
                value = self.build.apply(ops.Live(axis), value, self.lengths[name])
        self.outputs.append(dimensions)
        self.results.append(value)

    def finish(self) -> Function:
        return self.build.finish(*self.results)

    def arguments(self, lengths: Sequence[int]) -> list[Array]:
        """Quarters, whose sums hardly round, with NaN for padding."""
        rng = np.random.default_rng(0)
        arrays: list[Array] = [np.array(lengths, np.int32)]
        for dimensions in self.inputs:
            array = np.full(_sizes(dimensions, self.capacities), np.nan, np.float32)
            live = self._live(array, dimensions, lengths)
            live[...] = rng.integers(-4, 5, live.shape) / 4
            arrays.append(array)
        return arrays

    def live_parts(self, results: Iterable[object], lengths: Sequence[int]) -> list[Array]:
        return [self._live(np.asarray(x), own, lengths) for x, own in zip(results, self.outputs)]

    def _live(self, array: Array, dimensions: Dimensions, lengths: Sequence[int]) -> Array:
        sizes = _sizes(dimensions, dict(zip(self.capacities, lengths)))
        return array[tuple(slice(max(size, 0)) for size in sizes)] if sizes else array


def _sizes(dimensions: Dimensions, sizes: dict[str, int]) -> list[int]:
    return [sizes[each] if isinstance(each, str) else each for each in dimensions]


def _sums(program: PaddedProgram) -> None:
    build, x = program.build, program.input("m", "n", 40)
    masked = program.mask(x, 1, "n")
    program.output(build.reduce_sum(masked, 1), "m", 40)
    program.output(build.reduce_sum(program.mask(masked, 0, "m"), (0, 1, 2)))
    program.output(build.reduce_max(program.mask(x, 0, "m", -np.inf), 0), "n", 40)
    # A fill that is not the identity counts once for each place in the padding.
    program.output(build.reduce_sum(program.mask(x, 1, "n", 1), (1, 2)), "m")
    program.output(build.transpose(build.negate(x), (0, 2, 1)), "m", 40, "n")


def _attention(program: PaddedProgram) -> None:
    build, x = program.build, program.input("m", "n", 32)
    queries = build.matmul(x, program.weights(32, 32))
    scores = build.apply(ops.DotGeneral((0,), (0,), (2,), (2,), F32), queries, x)

    def spread(rows: Value) -> Value:
        return build.broadcast_in_dim(rows, scores.shape, (0, 1))

    peak = build.reduce_max(program.mask(scores, 2, "n", -np.inf), 2)
    weights = build.exp(build.subtract(scores, spread(peak)))
    weights = build.divide(weights, spread(build.reduce_sum(program.mask(weights, 2, "n"), 2)))
    program.output(
        build.matmul(program.mask(weights, 2, "n"), program.mask(x, 1, "n")), "m", "n", 32
    )


def _convolutions(program: PaddedProgram) -> None:
    build, x, axes = program.build, program.input("m", 8, "n"), (0, 1, 2)
    dilated = ops.Convolution([1], [3], [3], [1], [3], [0], axes, axes, axes, 1, 1, F32)
    for features in (16, 2):
        x = build.apply(dilated, program.mask(x, 2, "n"), program.weights(features, x.shape[1], 3))
        program.output(x, "m", features, "n")


def _update(program: PaddedProgram) -> None:
    build, rows, new = program.build, program.input("n", 8), program.input(1, 8)
    last, first = build.subtract(program.lengths["n"], 1), build.constant(0, I32)
    updated = build.apply(ops.DynamicUpdateSlice(), rows, build.negate(new), last, first)
    program.output(updated, "n", 8)
    program.output(build.concatenate([rows, updated], 1), "n", 16)


SAMPLES: Sequence[Callable[[PaddedProgram], None]] = (_sums, _attention, _convolutions, _update)


def mismatches(
    program: PaddedProgram, run: Callable[..., Iterable[object]], calls: Iterable[Sequence[int]]
) -> Iterator[str]:
    function = program.finish()
    for lengths in calls:
        arguments = program.arguments(lengths)
        expected = program.live_parts(evaluate(function, arguments), lengths)
        for number, actual in enumerate(program.live_parts(run(*arguments), lengths)):
            if not np.allclose(actual, expected[number], 1e-4, 1e-4):
                yield f"result {number} is wrong at lengths {lengths} of {program.capacities}"


def live_extents(subject: Subject) -> None:
    if not Target.of(subject.backend).compiler.live_extents:
        raise UnsupportedError("it computes the padding too: see Compiler.live_extents")
    for sample in SAMPLES:
        program = PaddedProgram({"m": 3, "n": 75})
        sample(program)
        run = xlapy.compile(program.finish(), subject.backend, poison=True)
        # After a failed check a length may be anything, and the call must still return.
        for lengths in ((-5, 2**31 - 1), (1000, -(2**31))):
            run(*program.arguments(lengths))
        calls = ((3, 75), (2, 37), (1, 1), (3, 0), (0, 9), (2, 64), (1, 70))
        for problem in mismatches(program, run, calls):
            require(False, f"in {sample.__name__[1:]}, {problem}")
