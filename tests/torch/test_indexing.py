"""ATen's ops that move, index, sort and select: open sizes, other types, storage and errors."""

import math
import os

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import xlapy_torch

pytestmark = pytest.mark.integration

IS_FULL = bool(os.environ.get("XLAPY_FULL"))
#: Machine code for so many graphs takes long, and the translation is the same.
BACKEND = "cpu:threads=1" if IS_FULL else "reference"


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)
    captures = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    with torch._dynamo.config.patch(captures):
        yield


def compiled(function, dynamic=False, fallback=False):
    def copied(*arguments):
        """PyTorch would make a view that is returned on its own."""
        return [each.clone() for each in function(*arguments)]

    options = {"backend": BACKEND, "fallback": fallback}
    return torch.compile(copied, backend="xlapy", fullgraph=True, dynamic=dynamic, options=options)


def assert_same(ours, theirs):
    assert_close(list(ours), list(theirs), rtol=0, atol=0, equal_nan=True)


def moves(x, i):
    n, written = x.shape[0], x.clone()
    written[1::2, 1] = x[1::2, 0]
    written[n - 3 :] = 7
    return [
        x.view(-1, 2).t(),
        x[n // 2 :, None].expand(-1, 3, -1),
        x[-3:] + x[:1000][2:5] + x[-1],
        *x.split([2, n - 2]),
        torch.cat([x, x.flip(0), x.roll(3, 0)]).repeat(2, 1),
        (x @ x.T).tril(-1),
        F.pad(x.T, (2, -1), value=3),
        F.pad(x.T, (2, 3), "reflect") + F.pad(x.T, (1, 4), "replicate"),
        x.unfold(0, 3, 2),
        x.diagonal(-2),
        written,
    ]


def lookups(x, i):
    return [
        x[i - 3, 1:],
        F.embedding(i, x),
        x.gather(0, i[:, None].expand(-1, 2)),
        x.index_add(0, i, x, alpha=2),
        x.scatter_reduce(0, i[:, None], x, "amax", include_self=False),
        x.scatter_add(0, i[:, None].expand_as(x), x).gather(0, i[:, None].expand_as(x)),
        x.index_put((x > 0,), x[0, 0]),
        x.masked_scatter(x > 0, x + 1),
        F.embedding_bag(i, x, i.new_tensor([0, 2, 2]), mode="mean"),
    ]


def orders(x, i):
    return [
        *x.sort(dim=0, descending=True, stable=True),
        x.topk(3, 0).values,
        *x.median(0),
        x.mode(0).values,
        torch.searchsorted(i.sort().values, x, right=True),
        torch.isin(x, i),
        x.as_strided((x.shape[0] - 1, 2, 2), (4, 4, 1), 1),
    ]


def selections(x, i):
    kept = x[x[:, 0] > 0]
    return [
        kept,
        x.index_put((x[:, 0] > 0,), kept * 2),
        x.nonzero(),
        *i.unique(return_inverse=True, return_counts=True),
        torch.bincount(i, x[:, 1]),
        x.repeat_interleave(i % 3, 0),
    ]


@pytest.mark.parametrize(
    ("function", "grad"), [(moves, IS_FULL), (lookups, True), (orders, False), (selections, False)]
)
def test_new_sizes_do_not_compile_again(function, grad):
    run, counts = compiled(function, dynamic=True), []
    for length in (12, 14, 10, 15, 11):
        x = torch.randint(-3, 4, (length, 4)).float().requires_grad_(grad)
        torch._dynamo.mark_static(x, 1)
        i = torch.randint(length, (length,))
        ours, theirs = run(x, i), function(x, i)
        assert_close(ours, theirs)
        if grad:
            weights = list(map(torch.randn_like, theirs))
            assert_close(*[torch.autograd.grad(y, x, weights) for y in (ours, theirs)])
        counts.append(xlapy_torch.compilations())
    assert counts[1] == counts[-1]


def test_the_gradient_of_rows_that_data_picks():
    def route(x):
        first, second = (torch.where(x[:, 0] > 0)[0] for _ in range(2))
        return [torch.zeros_like(x).index_add(0, first, x[second].square())]

    run = compiled(route)
    for picked in (3, 1, 0):
        x = (picked - 0.5 - torch.arange(6.0))[:, None].repeat(1, 2).requires_grad_()
        assert_same(*[(y, *torch.autograd.grad(y.sum(), x)) for (y,) in (run(x), route(x))])


def test_a_position_from_data_may_be_negative_or_outside():
    def window(x, places):
        at = places.sum().item()
        return x[at] * 2, x[at : at + 2] * 2, x.narrow(0, at, 1) * 2

    run, x = compiled(window), torch.randn(9, 3)
    for places in torch.tensor([[1, 2], [0, -3], [0, 8]]):
        assert_same(run(x, places), window(x, places))
    with pytest.raises(IndexError):
        run(x, torch.tensor([4, 5]))


def test_numbers_from_data_follow_python():
    def function(x, counts):
        number = x.max().item()
        results = 7 // counts.sum().item(), round(number / 3), round(number / 3, 2)
        return [x.new_full((), each) for each in results]

    run, x = compiled(function), torch.ones(2, dtype=torch.float64)
    assert run(x, torch.tensor([1, -3])) == [-4, 0, 0.33]
    with pytest.raises(RuntimeError, match="divisor must not be zero"):
        run(x, torch.tensor([1, -1]))


def test_a_position_from_data_does_not_compile_again():
    def window(x, at):
        start = at.item()
        torch._check(start >= 0)
        torch._check(start + 2 <= x.shape[0])
        return x.narrow(0, start, 2), x[start], x[:start]

    run, x, counts = compiled(window), torch.randn(9, 3), []
    for at in map(torch.tensor, (3, 5, 7, 2)):
        assert_same(run(x, at), window(x, at))
        counts.append(xlapy_torch.compilations())
    assert counts[1] == counts[-1]


CHECKED = {
    "index": (lambda x, i: x[i], -3),
    "index_put": (lambda x, i: x.index_put((i,), x[0]), -3),
    "index_fill": (lambda x, i: x.index_fill(0, i, 1), -3),
    "take": (lambda x, i: x[:, 0].take(i), -3),
    "embedding": (lambda x, i: F.embedding(i, x), 0),
    "index_select": (lambda x, i: x.index_select(0, i), 0),
    "index_add": (lambda x, i: x.index_add(0, i, x[:1]), 0),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:1]), 0),
    "gather": (lambda x, i: x.gather(0, i[None]), 0),
    "scatter": (lambda x, i: x.scatter(0, i[None], 1), 0),
    "one_hot": (lambda x, i: F.one_hot(i, 3), 0),
}


def test_each_op_takes_the_indices_that_eager_takes():
    def every(x, indices):
        return [op(x, i) for (op, _), i in zip(CHECKED.values(), indices[:, None])]

    run, x = compiled(every), torch.randn(3, 2)
    least = torch.tensor([low for _, low in CHECKED.values()])
    assert_same(run(x, least), every(x, least))
    for at in range(len(CHECKED)):
        for bad in (least[at].item() - 1, 3, 2**32):
            indices = least.index_fill(0, torch.tensor(at), bad)
            with pytest.raises((IndexError, RuntimeError)):
                every(x, indices)
            with pytest.raises(IndexError, match=f"but got {bad}|one_hot"):
                run(x, indices)


def test_counts_that_do_not_fit_fail_the_call():
    def function(x, put_mask, scatter_mask, repeats):
        torch._assert_async(x[0] > 0, "the first must be positive")
        spread = torch.repeat_interleave(repeats, output_size=3)
        return x.index_put((put_mask,), x[:2]), x.masked_scatter(scatter_mask, x[:2]), spread

    run, x, repeats = compiled(function), torch.arange(1.0, 5), torch.tensor([2, 0, 1])
    two, three = x > 2, x > 1
    assert_same(run(x, two, two, repeats), function(x, two, two, repeats))
    for problem, arguments in {
        "the first must be positive": (-x, two, two, repeats),
        "as many places as there are values, 2, but got 3": (x, three, two, repeats),
        "at most 2 places, but got 3": (x, two, three, repeats),
        "add up to 3, but got 6": (x, two, two, 2 * repeats),
    }.items():
        with pytest.raises(RuntimeError, match=problem):
            run(*arguments)


def test_nans_zeros_and_ties_are_ordered_as_in_eager():
    def function(x):
        return [
            *x.sort(stable=True),
            *x.sort(stable=True, descending=True),
            x.sort(stable=True).values.signbit() & (x.sort().values == 0),
            x.topk(3, largest=False).values,
            *x.median(1),
            *x.nanmedian(1),
            torch.searchsorted(x[1].sort().values, x),
            torch.isin(x, x[0].repeat(20)),
            x.unique(),
            x[:0].unique(dim=0),
            x[1].unique_consecutive(dim=-1),
            F.embedding_bag(torch.arange(7), x.T, torch.tensor([0, 4]), mode="max").abs(),
        ]

    nan, inf = math.nan, math.inf
    x = torch.tensor([[0.0, nan, -0.0, -inf, -nan, 2, 2], [inf, -0.0, 0.0, 1, 1, -1, 1]])
    assert_same(compiled(function)(x), function(x))


def test_other_types():
    def function(x, i):
        results = [torch.cat([x, x > 0, x.double(), x.new_empty(0)])]
        for y in (x > 0, x.to(torch.int8), x.bfloat16(), torch.complex(x, -x)):
            results += [y.index_put((i,), y, accumulate=True), F.pad(y, (1, 0), value=1).triu()]
            results += [] if y.is_complex() else y.sort(stable=True, descending=True)
        results.append(x.long().index_reduce(0, i, x.long() - 4, "mean"))
        return results + [x.view(t) for t in (torch.uint8, torch.int64, torch.complex64)]

    x, i = torch.randint(-3, 4, (3, 4)).float(), torch.tensor([2, 0, 2])
    assert_same(compiled(function)(x, i), function(x, i))


def test_as_strided_addresses_the_storage_of_the_base():
    def function(x):
        y = x.t() * 2
        z = x + 1
        z.as_strided((2, 2), (7, 2), 1).mul_(10)
        return (
            y[2:].as_strided((3, 4), (1, 5), 2),
            y.split(2)[1].as_strided((2, 3, 2), (0, 6, 1)),
            (x * 3).as_strided((3, 20), (1, 1)),
            z,
        )

    x = torch.randn(4, 6)
    assert_same(compiled(function)(x), function(x))


def test_storage_outside_an_input_is_left_to_pytorch():
    def function(x):
        return [x.as_strided((4,), (1,), 0) + 1]

    x = torch.arange(12.0)[2:]
    with pytest.warns(xlapy_torch.FallbackWarning, match="outside the elements"):
        assert_same(compiled(function, fallback=True)(x), function(x))
