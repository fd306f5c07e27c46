"""Random programs over tensors with open sizes, written once for `Builder` with any sizes.

Every value is a small whole number in f32, so that a reordered sum is still exact and a program
with padding must match an exact compile bit for bit. Only `softmax` and `norm` round.
"""

import math
import random

import numpy as np

from xlapy.ir import F32, I32, Builder, TensorType, ops
from xlapy.ir.sizes import maximum, minimum

SCALAR = TensorType((), F32)


def _body(op):
    return Builder.trace([SCALAR] * 2, lambda b, x, y: b.apply(op, x, y))


def _with(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def _only(x, axis, amount, rest=0):
    return [amount if each == axis else rest for each in range(x.type.rank)]


def _others(x, axis):
    return [each for each in range(x.type.rank) if each != axis]


def _join(b, x, axis, reduced):
    return b.add(x, b.broadcast_in_dim(reduced, x.shape, _others(x, axis)))


def _index(b, x):
    """An i32 from the data, from -2 to 9."""
    total = b.reduce_sum(b.abs(x), range(x.type.rank))
    return b.subtract(b.remainder(b.convert(total, I32), 12), 2)


def total(b, x, axis, r):
    return _join(b, x, axis, b.reduce_sum(x, axis))


def extreme(b, x, axis, r):
    found = r.choice([b.reduce_max, b.reduce_min])(x, axis)
    return _join(b, x, axis, b.maximum(b.minimum(found, 9), -9))


def size_as_value(b, x, axis, r):
    return b.add(x, r.choice([x.shape[axis], x.shape[axis] // 2, x.type.size % 3]))


def positions(b, x, axis, r):
    return b.add(x, b.iota(x.shape, F32, axis))


def arg_max(b, x, axis, r):
    def greater(b, value, place, other, other_place):
        wins = b.compare("GT", other, value)
        return b.select(wins, other, value), b.select(wins, other_place, place)

    op = ops.Reduce((axis,), Builder.trace([SCALAR] * 4, greater))
    inits = b.constant(-1, F32), b.constant(-1, F32)
    return _join(b, x, axis, b.apply_all(op, x, b.iota(x.shape, F32, axis), *inits)[1])


def gram(b, x, axis, r):
    batch = _others(x, axis)[: r.randint(0, 1)]
    y = b.apply(ops.DotGeneral(batch, batch, [axis], [axis], F32), x, x)
    return b.reduce_sum(y, range(3, y.type.rank)) if y.type.rank > 3 else y


def transpose(b, x, axis, r):
    return b.transpose(x, r.sample(range(x.type.rank), x.type.rank))


def merge(b, x, axis, r):
    flat = b.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    flat = r.choice([running_total, reverse, positions])(b, flat, axis, r)
    return b.reshape(flat, r.choice([x.shape, x.shape[::-1], (*flat.shape, 1)]))


def reverse(b, x, axis, r):
    return b.apply(ops.Reverse([axis]), x)


def part(b, x, axis, r):
    n, cut = x.shape[axis], r.randint(1, 3)
    start, limit = r.choice(
        [(minimum(cut, n), n), (0, maximum(n - cut, 0)), (n // 2, n), (maximum(n - cut, 0), n)]
    )
    return b.slice_axis(x, axis, start, limit, r.randint(1, 3))


def join(b, x, axis, r):
    parts = [x, b.negate(x), b.full(x.type.with_shape(_with(x.shape, axis, 2)), 3)]
    parts.append(b.slice_axis(x, axis, 0, x.shape[axis] // 2))
    return b.concatenate(r.sample(parts, r.randint(2, 3)), axis)


def pad(b, x, axis, r):
    n = x.shape[axis]
    low, high = r.choice(
        [(0, 2), (1, 0), (2, 1), (n // 2, 1), (1, n), (-minimum(n, 1), 1), (0, n % 2)]
    )
    return b.pad(x, 5, _only(x, axis, low), _only(x, axis, high), _only(x, axis, r.randint(0, 1)))


def _window_at(b, x, axis):
    return [_index(b, x) if each == axis else b.constant(0, I32) for each in range(x.type.rank)]


def _window_size(x, axis, r):
    return r.choice([minimum(x.shape[axis], 2), x.shape[axis] // 2])


def dynamic_slice(b, x, axis, r):
    op = ops.DynamicSlice(_with(x.shape, axis, _window_size(x, axis, r)))
    return b.apply(op, x, *_window_at(b, x, axis))


def dynamic_update(b, x, axis, r):
    update = b.negate(b.slice_axis(x, axis, 0, _window_size(x, axis, r)))
    return b.apply(ops.DynamicUpdateSlice(), x, update, *_window_at(b, x, axis))


def _places(b, x, axis):
    """One for each position, some of them out of range."""
    return b.subtract(b.convert(b.abs(b.reduce_sum(x, _others(x, axis))), I32), 1)


def gather(b, x, axis, r):
    table = b.pad(x, 7, _only(x, axis, 1), _only(x, axis, 0))
    op = ops.Gather(_others(x, axis), [axis], (), (), [axis], 1, _with(x.shape, axis, 1))
    return b.apply(op, table, _places(b, x, axis))


def scatter(b, x, axis, r):
    op = ops.Scatter(_others(x, axis), [axis], (), (), [axis], 1, _body(ops.Add()))
    return b.apply(op, x, _places(b, x, axis), x)


def scatter_part(b, x, axis, r):
    """Windows that are shorter than an open axis, and may overlap or stick out."""
    along = r.choice([axis, r.randrange(x.type.rank)])
    update = b.slice_axis(x, axis, 0, x.shape[axis] // 2)
    starts = b.add(b.broadcast_to(_index(b, x), (2,)), b.constant([-1, -2], I32))
    replace = Builder.trace([SCALAR] * 2, lambda _, held, new: new)
    rank, pair = x.type.rank, [b.reshape(y, (*y.shape, 1)) for y in (update, b.negate(update))]
    op = ops.Scatter(range(rank), (), (), (), [along], 1, r.choice([_body(ops.Add()), replace]))
    return b.apply(op, x, starts, b.concatenate(pair, rank))


def _fold_windows(b, x, axis, op, init, size, stride, low, high):
    sizes, strides, ones = _only(x, axis, size, 1), _only(x, axis, stride, 1), [1] * x.type.rank
    sides = _only(x, axis, low), _only(x, axis, high)
    fold = ops.ReduceWindow(sizes, strides, ones, ones, *sides, _body(op))
    return b.apply(fold, x, b.constant(init, F32))


def _sides(n, r):
    """For a window of 3. The last is as SAME padding is with a stride of 2."""
    return r.choice([(1, 2), (3, 0), (0, 3), (1 + n % 2, 2)])


def pool(b, x, axis, r):
    op = r.choice([ops.Add(), ops.Maximum()])
    return _fold_windows(b, x, axis, op, -1, 3, r.randint(1, 2), *_sides(x.shape[axis], r))


def running_total(b, x, axis, r):
    x = b.pad(x, 1, _only(x, axis, 1), _only(x, axis, 0))
    n = x.shape[axis]
    y = _fold_windows(b, x, axis, ops.Add(), 0, n, 1, *r.choice([(n - 1, 0), (0, n - 1)]))
    return b.slice_axis(y, axis, 1, n)


def convolve(b, x, axis, r):
    x = b.pad(x, 1, _only(x, axis, 1), _only(x, axis, 0))
    n, rest = x.shape[axis], [x.shape[each] for each in _others(x, axis)]
    lines = b.reshape(b.transpose(x, [*_others(x, axis), axis]), (math.prod(rest), 1, n))
    (low, high), order = _sides(n, r), (0, 1, 2)
    stride, spread = r.choice([(1, 1), (2, 1), (1, 2)])
    op = ops.Convolution(
        [stride], [low], [high], [spread], [1], [0], order, order, order, 1, 1, F32
    )
    return b.apply(op, lines, b.constant([[[1, -2, 1]], [[0, 1, 1]]], F32))


def sort(b, x, axis, r):
    less = Builder.trace([SCALAR] * 2, lambda b, x, y: b.compare(r.choice(["LT", "GT"]), x, y))
    return b.apply(ops.Sort(axis, less), x)


def top_k(b, x, axis, r):
    last = x.type.rank - 1
    values, places = b.apply_all(ops.TopK(_window_size(x, last, r)), b.add(x, 0.0))
    return b.add(values, b.convert(places, F32))


def loop(b, x, axis, r):
    types, count, seed = [TensorType((), I32), x.type], minimum(x.shape[axis], 3), r.random()

    def step(inner, index, held):
        change = random.Random(seed).choice([total, reverse, size_as_value])
        return inner.add(index, 1), _small(inner, change(inner, held, axis, r))

    more = Builder.trace(types, lambda inner, index, _: inner.compare("LT", index, count))
    return b.apply_all(ops.While(more, Builder.trace(types, step)), b.constant(0, I32), x)[1]


def branch(b, x, axis, r):
    branches = [
        Builder.trace([x.type], lambda inner, held, change=change: change(inner, held, axis, r))
        for change in (total, reverse)
    ]
    return b.apply(ops.Case(branches), b.remainder(_index(b, x), 2), x)


def check(b, x, axis, r):
    b.apply_all(ops.Check("it must be small"), b.compare("LT", b.abs(x), 100), x)
    return x


def softmax(b, x, axis, r):
    return b.apply(ops.Softmax(axis), x)


def norm(b, x, axis, r):
    return b.apply(ops.LayerNorm(1e-3), x)


EXACT_STEPS = (
    *(total, extreme, size_as_value, positions, arg_max, gram, transpose, merge, reverse, part),
    *(join, pad, dynamic_slice, dynamic_update, gather, scatter, pool, running_total, convolve),
    *(sort, top_k, loop, branch, check, scatter_part),
)
STEPS = (*EXACT_STEPS, softmax, norm)


def _small(b, x):
    return b.remainder(x, 7)


def random_program(seed, sizes, steps=None):
    """For an input of two open sizes and a fixed one, in some order. `sizes` may be names."""
    r, b = random.Random(seed), Builder()
    x = b.input(input_shape(seed, sizes), F32, "x")
    for step in steps or [*r.choices(EXACT_STEPS, k=2), r.choice(STEPS)]:
        x = step(b, x, r.randrange(x.type.rank), r)
        x = x if step in (softmax, norm) else _small(b, x)
    return b.module(x)


def input_shape(seed, sizes):
    return random.Random(f"shape {seed}").sample([*sizes, 3], 3)


def random_input(seed, sizes):
    return np.random.default_rng(seed).integers(-3, 4, input_shape(seed, sizes)).astype(np.float32)
