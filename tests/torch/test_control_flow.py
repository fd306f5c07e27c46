"""PyTorch's `cond`, `while_loop`, `scan` and `map`, which stay control flow."""

import pytest
import torch
from torch._higher_order_ops import scan
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._higher_order_ops.map import map as map_rows
from torch.testing import assert_close

import xlapy_torch
from tests.torch.test_indexing import BACKEND, IS_FULL

pytestmark = pytest.mark.integration


def check(function, calls, *, dynamic=False, warm_up=1):
    """It agrees with eager, gradients too, and compiles nothing after the first calls."""
    torch.compiler.reset()
    options, counts = {"backend": BACKEND, "fallback": False}, []
    run = torch.compile(
        function[0], backend="xlapy", fullgraph=True, dynamic=dynamic, options=options
    )
    for arguments in calls:
        ours, theirs = run(*arguments), function[1](*arguments)
        assert_close(ours, theirs)
        if wanted := [x for x in arguments if x.requires_grad]:
            totals = [sum(y.sin().sum() for y in each) for each in (ours, theirs)]
            assert_close(*[torch.autograd.grad(total, wanted) for total in totals])
        counts.append(xlapy_torch.compilations())
    assert counts[warm_up - 1] == counts[-1]


def python_cond(test, if_true, if_false, operands):
    return (if_true if test else if_false)(*operands)


def python_while(test, body, state):
    while test(*state):
        state = body(*state)
    return state


def both(make, traced, plain):
    return make(traced), make(plain)


def leaf(*shape, shift=0.0):
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.rand(shape, generator=generator) + shift).requires_grad_()


def test_cond_and_its_gradient():
    def make(cond):
        return lambda x, w: [cond(x.sum() > 0, lambda x: x @ w, lambda x: x.cos() * w[0], (x,))]

    calls = [
        (leaf(n, 3, shift=shift), leaf(3, 3)) for n, shift in [(5, 0), (6, -1), (7, 0), (4, -1)]
    ]
    check(both(make, torch.cond, python_cond), calls, dynamic=True, warm_up=2)


def test_branches_may_differ_in_size_and_give_integers():
    def make(cond):
        def function(x):
            y, n = cond(x[0] > 0, lambda x: (x[:2] + 1, 3), lambda x: (x.repeat(2), 5), (x,))
            return y * n

        return function

    check(both(make, torch.cond, python_cond), [(torch.ones(4),), (-torch.ones(4),)])


def test_only_the_branch_that_is_taken_checks_its_indices():
    def make(cond):
        return lambda x, i: cond(i.max() < 3, lambda: x[i], lambda: x[:1].clone(), ())

    calls = [(torch.arange(3.0), torch.tensor([at])) for at in (2, 9)]
    check(both(make, torch.cond, python_cond), calls)


def test_a_loop_may_carry_an_integer_and_index_with_it():
    def make(loop):
        def function(x, limit):
            def body(at, total):
                torch._check(at >= 0)
                torch._check(at < x.shape[0])
                return at + 1, total + x[at] * at

            steps, total = loop(lambda _, total: total.sum() < limit, body, (0, x[0] * 0))
            return total / (steps + 1)

        return function

    calls = [(torch.ones(9, 2), torch.tensor(limit)) for limit in (5.0, 30.0, -1.0)]
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(both(make, torch.while_loop, python_while), calls)


def test_the_gradient_of_a_loop_outgrows_its_first_room():
    def make(loop):
        def function(x, w, count):
            body = lambda at, x: (at + 1, x + (x * w).sin() / 300)  # noqa: E731
            return loop(lambda at, _: at < count, body, (count * 0, x))[1:]

        return function

    calls = [(leaf(3), leaf(3), torch.tensor(count)) for count in (4, 300, 1, 17)]
    check(both(make, torch.while_loop, python_while), calls, warm_up=2)


def test_scans_and_maps():
    def traced(x, w):
        last, rows = scan(lambda h, row: ((h @ w + row).tanh(), h * row), w[0].clone(), x)
        return last, rows, map_rows(lambda row, w: w @ row, x, w)

    def plain(x, w):
        h, rows = w[0], []
        for row in x:
            rows.append(h * row)
            h = (h @ w + row).tanh()
        return h, torch.stack(rows), x @ w.T

    # PyTorch takes seconds to trace these with open sizes.
    calls = [(leaf(n, 3), leaf(3, 3)) for n in ((5, 6, 9, 4) if IS_FULL else (5, 5))]
    check((traced, plain), calls, dynamic=IS_FULL, warm_up=2)


def test_associative_scan_and_nested_regions():
    @torch.compiler.nested_compile_region
    def layer(x):
        return x.sin() * 2

    def traced(x):
        # The public function gives this op only for tensors on a GPU.
        return list(associative_scan_op(lambda a, b: [a * b], [layer(layer(x))], ()))

    check((traced, lambda x: [layer(layer(x)).cumprod(0)]), [(leaf(5, 2),)])
