"""Random programs over a batch of rows, as models with an open first axis.

Most steps keep the rows apart. The others mix them, some only at certain sizes. The fixed sizes
are 2, 3 and 4, so that they coincide with the number of rows.
"""

import numpy as np

from xlapy.importers.model import Input, Model, Signature
from xlapy.ir import F32, I32, Builder, Module, TensorType, ops
from xlapy.runtime.batchable import judge
from xlapy.text.syntax import OpenTensorType

WIDTH = 4


def _numbers(seed, *shape):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


def _combiner(op):
    return Builder.trace([TensorType((), F32)] * 2, lambda b, x, y: b.apply(op, x, y))


def _spread(b, x, reduced, axis):
    return b.add(x, b.broadcast_in_dim(reduced, x.shape, [1 - axis]))


def _indices(b, x, count):
    return b.remainder(b.convert(b.abs(x), I32), count)


def dense(b, x, axis, seed):
    if axis:
        return b.matmul(x, b.constant(_numbers(seed, WIDTH, WIDTH)))
    return b.matmul(b.matmul(x, b.transpose(x, (1, 0))), x)


def bias(b, x, axis, seed):
    line = b.constant(_numbers(seed, x.shape[axis]))
    return b.add(x, b.broadcast_in_dim(line, x.shape, [axis]))


def total(b, x, axis, seed):
    return _spread(b, x, b.reduce_sum(x, axis), axis)


def count(b, x, axis, seed):
    return _spread(b, x, b.reduce_sum(b.full(x.type, 1), axis), axis)


def length(b, x, axis, seed):
    return b.multiply(x, x.shape[axis])


def positions(b, x, axis, seed):
    return b.add(x, b.iota(x.shape, F32, axis))


def softmax(b, x, axis, seed):
    return b.add(x, b.floor(b.multiply(b.apply(ops.Softmax(axis), x), 2.7)))


def reverse(b, x, axis, seed):
    return b.apply(ops.Reverse([axis]), x)


def roll(b, x, axis, seed):
    parts = b.slice_axis(x, axis, 1, x.shape[axis]), b.slice_axis(x, axis, 0, 1)
    return b.concatenate(parts, axis)


def shift(b, x, axis, seed):
    low = [int(each == axis) for each in range(2)]
    return b.pad(x, 7, low, [-each for each in low])


def sort(b, x, axis, seed):
    less = Builder.trace([TensorType((), F32)] * 2, lambda b, x, y: b.compare("LT", x, y))
    return b.apply(ops.Sort(axis, less), x)


def window(b, x, axis, seed):
    low, ones = [int(each == axis) for each in range(2)], (1, 1)
    op = ops.ReduceWindow(np.add(low, 1), ones, ones, ones, low, (0, 0), _combiner(ops.Add()))
    return b.apply(op, x, b.constant(0, F32))


def convolve(b, x, axis, seed):
    layout = (1 - axis, 2, axis)
    op = ops.Convolution([1], [1], [0], [1], [1], [0], layout, (0, 1, 2), layout, 1, 1, F32)
    image = b.reshape(x, (*x.shape, 1))
    return b.reshape(b.apply(op, image, b.constant(np.ones((1, 1, 2), np.float32))), x.shape)


def merged(b, x, axis, seed):
    """Rows go first or second into a merged axis, and come out as the first."""
    cube = b.reshape(x, (x.shape[0], 2, 2))
    flat = b.reshape(cube if axis else b.transpose(cube, (1, 0, 2)), (2 * x.shape[0], 2))
    return b.reshape(b.matmul(flat, b.constant(_numbers(seed, 2, 2))), x.shape)


def time_major(b, x, axis, seed):
    rows = x.shape[0]
    flat = b.reshape(b.transpose(x, (1, 0)), [x.type.size])
    other = flat if axis else b.reshape(x, flat.shape)
    return b.transpose(b.reshape(b.add(b.add(flat, other), 1), (WIDTH, rows)), (1, 0))


def lookup(b, x, axis, seed):
    table = b.constant(_numbers(seed, 3)) if axis else b.reshape(x, [x.type.size])
    return b.apply(ops.Gather((), (0,), (), (), (0,), 2, (1,)), table, _indices(b, x, 9))


def pick(b, x, axis, seed):
    op = ops.Gather((), (axis,), (1 - axis,), (1 - axis,), (axis,), 2, (1, 1))
    return b.apply(op, x, _indices(b, x, 3))


def _places(b, x, axis, seed):
    """Coordinates, of which one is each element's own and the other comes from data."""
    own, other = b.iota(x.shape, I32, int(not axis and seed % 2)), _indices(b, x, 3)
    pair = (own, other) if axis or seed % 2 else (other, own)
    return b.concatenate([b.reshape(each, (*x.shape, 1)) for each in pair], 2)


def pick_by_number(b, x, axis, seed):
    return b.apply(ops.Gather((), (0, 1), (), (), (0, 1), 2, (1, 1)), x, _places(b, x, axis, seed))


def put_by_number(b, x, axis, seed):
    op = ops.Scatter((), (0, 1), (), (), (0, 1), 2, _combiner(ops.Add()))
    return b.apply(op, x, _places(b, x, axis, seed), x)


def put(b, x, axis, seed):
    op = ops.Scatter((), (axis,), (1 - axis,), (1 - axis,), (axis,), 2, _combiner(ops.Add()))
    return b.apply(op, x, _indices(b, x, 3), x)


def update(b, x, axis, seed):
    zero, one = b.constant(0, I32), b.constant(1, I32)
    line = b.apply(ops.DynamicSlice(b.slice_axis(x, axis, 0, 1).shape), x, zero, zero)
    return b.apply(ops.DynamicUpdateSlice(), x, b.negate(line), one, one)


def _scalar(b, x, axis, seed):
    """A small number: fixed, or else from the rows or their number."""
    if axis or seed % 2:
        return b.constant(seed % 3 if axis else x.shape[0] % 3, I32)
    return _indices(b, b.reduce_sum(x, (0, 1)), 3)


def loop(b, x, axis, seed, inner):
    state = b.constant(0, I32), _scalar(b, x, axis, seed), b.full(x.type, 1), x
    types = [each.type for each in state]
    more = Builder.trace(types, lambda b, i, stop, *_: b.compare("LE", i, stop))
    step = Builder.trace(
        types, lambda b, i, stop, h, x: (b.add(i, 1), stop, inner(b, b.add(h, x)), x)
    )
    return b.apply_all(ops.While(more, step), *state)[2]


def branch(b, x, axis, seed, inner):
    cases = [Builder.trace([x.type], each) for each in (inner, Builder.negate)]
    return b.apply(ops.Case(cases), _scalar(b, x, axis, seed), x)


def call(b, x, axis, seed, inner):
    body = Builder.trace([x.type], inner)
    return b.apply(ops.Call(body) if seed % 2 else ops.NamedComposite("acme.f", (), body), x)


STEPS = [dense, bias, total, count, length, positions, softmax, reverse, roll, shift, sort, window]
STEPS += [convolve, merged, time_major, lookup, pick, pick_by_number, put_by_number, put, update]
NESTING = [loop, branch, call]


def _chain(random, depth):
    """A function of (builder, x), and whether all its steps keep the rows apart."""
    steps, is_apart = [], True
    for _ in range(random.integers(1, 4)):
        axis, seed = int(random.random() > 0.15), int(random.integers(1000))
        if depth and random.random() < 0.35:
            inner, inner_is_apart = _chain(random, depth - 1)
            steps.append((NESTING[random.integers(3)], axis, seed, inner))
            is_apart &= inner_is_apart
        else:
            steps.append((STEPS[random.integers(len(STEPS))], axis, seed))
        is_apart &= bool(axis)

    def chain(b, x):
        for step, *settings in steps:
            # Small whole numbers, so that every sum is exact.
            x = b.remainder(step(b, x, *settings), 11)
        return x

    return chain, is_apart


def open_model(body):
    rows = OpenTensorType((None, WIDTH), F32)
    signature = Signature((Input("x", rows),), (rows,))
    return Model("random", signature, lambda types, _: Module(Builder.trace(types, body, "main")))


def random_model(seed):
    chain, is_apart = _chain(np.random.default_rng(seed), 2)
    return open_model(chain), is_apart


def objection(model, largest=32):
    """Why it is not batched, or None."""
    shapes = [(each.type.element, each.type.shape) for each in model.signature.inputs]
    types = [TensorType([size or 5 for size in shape], element) for element, shape in shapes]
    return judge(model, types, largest)[0].problem or None
