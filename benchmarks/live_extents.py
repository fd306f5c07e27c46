"""A compile for generous capacities beside an exact one: `python -m benchmarks.live_extents`.

The times are CPU time on one thread. The graphs hold the masks that padding would give them.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

import xlapy
from benchmarks.timing import least_cpu_seconds
from xlapy.ir import F32, I32, Builder, Function, Node, Value, ops
from xlapy.passes import rewrite
from xlapy_conformance.interface.lengths import PaddedProgram


def _softmax(program: PaddedProgram, scores: Value, name: str) -> Value:
    build, last = program.build, scores.type.rank - 1
    spread = partial(build.broadcast_in_dim, shape=scores.shape, axes=range(last))
    peak = build.reduce_max(program.mask(scores, last, name, -np.inf), last)
    weights = build.exp(build.subtract(scores, spread(peak)))
    total = build.reduce_sum(program.mask(weights, last, name), last)
    return program.mask(build.divide(weights, spread(total)), last, name)


def _attend(program: PaddedProgram, queries: Value, keys: Value, values: Value, name: str) -> Value:
    build = program.build
    scores = build.multiply(build.matmul(queries, build.transpose(keys, (0, 1, 3, 2))), 0.02)
    return build.matmul(_softmax(program, scores, name), program.mask(values, 2, name))


def _dense(program: PaddedProgram, x: Value, width: int) -> Value:
    build = program.build
    weights = np.random.default_rng(len(build.nodes)).normal(0, 0.05, (x.shape[-1], width))
    dot = ops.DotGeneral((), (), (x.type.rank - 1,), (0,), F32)
    y = build.apply(dot, x, build.constant(weights, F32))
    return build.add(y, build.broadcast_to(program.weights(width), y.shape))


def bert_layer(program: PaddedProgram) -> None:
    build, x = program.build, program.input("batch", "tokens", 384)
    split = (build.reshape(_dense(program, x, 384), (*x.shape[:2], 12, 32)) for _ in range(3))
    queries, keys, values = (build.transpose(each, (0, 2, 1, 3)) for each in split)
    mixed = build.transpose(_attend(program, queries, keys, values, "tokens"), (0, 2, 1, 3))
    norm = partial(build.apply, ops.LayerNorm(1e-5))
    x = norm(build.add(x, _dense(program, build.reshape(mixed, x.shape), 384)))
    hidden = build.apply(ops.Gelu(False), _dense(program, x, 1536))
    program.output(norm(build.add(x, _dense(program, hidden, 384))), "batch", "tokens", 384)


def decoding_step(program: PaddedProgram) -> None:
    """Nine heads share three of keys and values. The caches are updated in place."""
    build, zero = program.build, program.build.constant(0, I32)
    caches = [program.input(1, 3, "total", 64) for _ in range(2)]
    x, at, shared = program.input(1, "new", 576), program.lengths["total"], []
    new, at = x.shape[1], build.subtract(at, program.lengths["new"])

    def heads(count: int) -> Value:
        rows = build.reshape(_dense(program, x, count * 64), (1, new, count, 64))
        return build.transpose(rows, (0, 2, 1, 3))

    for cache in caches:
        cache = build.apply(ops.DynamicUpdateSlice(), cache, heads(3), zero, zero, at, zero)
        program.output(cache, 1, 3, "total", 64)
        repeated = build.broadcast_in_dim(cache, (1, 3, 3, *cache.shape[2:]), (0, 1, 3, 4))
        shared.append(build.reshape(repeated, (1, 9, *cache.shape[2:])))
    mixed = build.transpose(_attend(program, heads(9), shared[0], shared[1], "total"), (0, 2, 1, 3))
    x = build.add(x, _dense(program, build.reshape(mixed, x.shape), 576))
    hidden = build.multiply(build.tanh(_dense(program, x, 1536)), _dense(program, x, 1536))
    program.output(build.add(x, _dense(program, hidden, 576)), 1, "new", 576)


def vocoder(program: PaddedProgram) -> None:
    """Each stage is a transposed convolution, then dilated ones with instance norm."""
    build, x, axes = program.build, program.input(1, 128, "frames"), [(0, 1, 2)] * 3

    def convolve(x: Value, name: str, features: int, taps: int, hop: int, gap: int) -> Value:
        ends = [(taps - 1) * gap // 2 if hop == 1 else taps - 1 - hop // 2]
        op = ops.Convolution([1], ends, ends, [hop], [gap], [0], *axes, 1, 1, F32)
        x = program.mask(build.maximum(x, build.multiply(x, 0.1)), 2, name)
        return build.apply(op, x, program.weights(features, x.shape[1], taps))

    def normalize(x: Value, name: str) -> Value:
        def mean(terms: Value) -> Value:
            total = build.reduce_sum(program.mask(terms, 2, name), 2)
            count = build.broadcast_to(build.convert(program.lengths[name], F32), total.shape)
            return build.broadcast_in_dim(build.divide(total, count), x.shape, (0, 1))

        x = build.subtract(x, mean(x))
        return build.multiply(x, build.rsqrt(build.add(mean(build.multiply(x, x)), 1e-5)))

    for before, name, features in (("frames", "steps", 64), ("steps", "samples", 32)):
        x = convolve(x, before, features, 16, 8, 1)
        for gap in (1, 3, 5):
            x = build.add(x, convolve(normalize(x, name), name, features, 7, 1, gap))
    program.output(build.tanh(convolve(x, "samples", 1, 7, 1, 1)), 1, 1, "samples")


def _frames(count: int) -> dict[str, int]:
    return {"frames": count, "steps": 8 * count, "samples": 64 * count}


#: The program, its capacities, the lengths to call it with, and the inputs to donate.
CASES: Sequence[tuple[Callable[[PaddedProgram], None], dict[str, int], list[list[int]], list[int]]]
CASES = (
    (bert_layer, {"batch": 8, "tokens": 512}, [[1, 6], [1, 37], [3, 100], [4, 128]], []),
    (decoding_step, {"new": 1, "total": 512}, [[1, 30], [1, 200]], [1, 2]),
    (decoding_step, {"new": 64, "total": 512}, [[1, 30], [1, 200]], [1, 2]),
    (vocoder, _frames(384), [list(_frames(128).values())], []),
    (vocoder, _frames(1536), [list(_frames(500).values())], []),
)


def _without_lengths(node: Node, build: Builder) -> Value | None:
    return node.operands[0] if isinstance(node.op, ops.Mask | ops.Live) else None


def _compiled(function: Function, donate: list[int]) -> tuple[xlapy.CompiledFunction, float]:
    start = time.process_time()
    run = xlapy.compile(function, "cpu:threads=1", donate=donate)
    return run, time.process_time() - start


def _call(
    run: xlapy.CompiledFunction, arguments: Sequence[object], donate: list[int]
) -> Callable[[], object]:
    held = [run.device.put(each) for each in arguments]

    def call() -> None:
        for position, result in zip(donate, run(*held)):
            held[position] = result

    return call


def main(names: Sequence[str]) -> None:
    print("program        lengths              live ms  exact ms  ratio  compile ratio")
    for write, capacities, calls, donate in CASES:
        if names and write.__name__ not in names:
            continue
        padded = PaddedProgram(capacities)
        write(padded)
        run, seconds = _compiled(padded.finish(), donate)
        for lengths in calls:
            exact = PaddedProgram(dict(zip(capacities, lengths)))
            write(exact)
            peer, peer_seconds = _compiled(rewrite(exact.finish(), [_without_lengths]), donate)
            pair = [(run, padded.arguments(lengths)), (peer, exact.arguments(lengths))]
            results = [each(*arguments) for each, arguments in pair]
            for ours, theirs in zip(padded.live_parts(results[0], lengths), results[1]):
                np.testing.assert_allclose(ours, theirs, atol=1e-2)
            live, full = least_cpu_seconds([_call(*each, donate) for each in pair], 8)
            figures = f"{live * 1e3:8.3f}{full * 1e3:10.3f}{live / full:7.2f}"
            print(f"{write.__name__:15}{lengths!s:20}{figures}{seconds / peer_seconds:15.2f}")


if __name__ == "__main__":
    main(sys.argv[1:])
