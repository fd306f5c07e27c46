"""In a batch with a length for each row, each row gets the answer that it gets alone."""

import numpy as np
import pytest

from tests.support import open_programs as steps
from tests.support.texts import FULL
from xlapy.importers.model import Input, Model, Signature
from xlapy.ir import F32, Builder, Module, TensorType, evaluate, formulas, ops
from xlapy.runtime.batchable import judge
from xlapy.text.syntax import OpenTensorType

ROWS = OpenTensorType((None, None), F32)


def attend(b, x, *_):
    """With the rows merged into the heads, as exporters write it."""
    rows, length = x.shape
    heads = b.reshape(b.broadcast_in_dim(x, (rows, 2, length, 1), (0, 2)), (rows * 2, length, 1))
    scores = b.matmul(heads, b.transpose(heads, (0, 2, 1)))
    return b.reduce_sum(b.reshape(b.matmul(scores, heads), (rows, 2, length)), 1)


def flat(b, x, *_):
    column = b.reshape(x, (x.type.size, 1))
    return b.reshape(b.matmul(column, b.constant(np.float32([[3]]))), x.shape)


def flat_positions(b, x, *_):
    column = b.reshape(x, (x.type.size,))
    return b.reshape(b.add(column, b.iota(column.shape, F32, 0)), x.shape)


def halve(b, x, *_):
    return b.slice(x, (0, 0), x.shape, (1, 2))


def extend(b, x, *_):
    return b.pad(x, 5, (0, 1), (0, 2))


def prepend(b, x, *_):
    return b.concatenate([b.slice_axis(x, 1, 0, 1), x], 1)


def append(b, x, *_):
    return b.concatenate([x, b.slice_axis(x, 1, 0, 1)], 1)


def greatest(b, x, *_):
    return b.subtract(x, b.broadcast_in_dim(b.reduce_max(b.negate(x), 1), x.shape, [0]))


def smooth(b, x, *_):
    layout = (0, 2, 1)
    op = ops.Convolution([1], [1], [1], [1], [1], [0], layout, (0, 1, 2), layout, 1, 1, F32)
    image = b.reshape(x, (*x.shape, 1))
    return b.reshape(b.apply(op, image, b.constant(np.ones((1, 1, 3), np.float32))), x.shape)


def last(b, x, *_):
    return b.add(x, b.broadcast_to(b.slice_axis(x, 1, x.shape[1] - 1, x.shape[1]), x.shape))


def _scan(b, x, low, high):
    add, ones = Builder.trace([TensorType((), F32)] * 2, Builder.add), (1, 1)
    op = ops.ReduceWindow((1, x.shape[1]), ones, ones, ones, (0, low), (0, high), add)
    return b.apply(op, x, b.constant(0, F32))


def running_total(b, x, *_):
    return _scan(b, x, x.shape[1] - 1, 0)


def remaining_total(b, x, *_):
    return _scan(b, x, 0, x.shape[1] - 1)


def checked(b, x, *_):
    b.apply_all(ops.Check("it must be finite"), b.apply(ops.IsFinite(), x), x)
    return x


JOINED = [attend, flat, halve, extend, prepend, greatest, smooth, checked]
JOINED += [steps.total, steps.count, steps.length, steps.positions, steps.softmax]
JOINED += [steps.window, steps.pick, steps.reverse, last, running_total, remaining_total]
APART = [append, steps.sort, steps.roll, steps.put]


def model_of(chain):
    def body(b, x):
        for step in chain:
            x = b.remainder(step(b, x, 1, 0), 11)
        return x

    signature = Signature((Input("x", ROWS),), (ROWS,))
    return Model("m", signature, lambda types, _: Module(Builder.trace(types, body, "main")))


def answer(model, *arrays):
    return evaluate(model.specialize(list(map(TensorType.of, arrays))).main, arrays)[0]


def is_joined(chain, random):
    model = model_of(chain)
    verdict, batched = judge(model, [TensorType((1, 7), F32)], 8)
    if verdict.problem or verdict.why_one_shape:
        return False
    requests = [random.integers(-9, 10, (1, size)).astype("f") for size in (7, 3, 9, 1, 6)]
    admitted = [(x, sizes) for x in requests if (sizes := verdict.sizes([TensorType.of(x)]))]
    assert len(admitted) > 1
    batch = np.full((len(admitted), max(x.size for x, _ in admitted)), np.nan, "f")
    for row, (x, _) in zip(batch, admitted):
        row[: x.size] = x[0]
    extents = verdict.extents
    lengths = [np.int32([formulas.evaluate(x, y) for _, y in admitted]) for x in extents.lengths]
    with np.errstate(all="ignore"):
        results = answer(batched, batch, *lengths)
    for row, (x, sizes) in zip(results, admitted):
        real = row[: formulas.evaluate(extents.shapes[0][1], sizes)]
        np.testing.assert_array_equal(real, answer(model, x)[0], strict=True)
    return True


@pytest.mark.parametrize("step", [*JOINED, *APART, flat_positions], ids=lambda step: step.__name__)
def test_each_step_is_joined_only_if_a_mask_makes_it_right(step):
    assert is_joined([step], np.random.default_rng(0)) == (step in JOINED)


def test_random_chains():
    joined, count = 0, 1000 if FULL else 40
    for seed in range(count):
        random = np.random.default_rng(seed)
        joined += is_joined(list(random.choice([*JOINED, *JOINED, *APART], 3)), random)
    assert joined > count / 3


def test_independent_positions_need_no_lengths():
    model = model_of([steps.positions, flat])
    verdict, batched = judge(model, [TensorType((1, 7), F32)], 8)
    assert (verdict.why_one_shape, verdict.extents.lengths, batched) == ("", (), model)
