"""Random ops: their distributions, their seeds, and their masks in training."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from xlapy.errors import CheckError

pytestmark = pytest.mark.integration

COUNT = 40_000


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, **settings):
    options = {"backend": "cpu:threads=1", "fallback": False}
    return torch.compile(function, backend="xlapy", fullgraph=True, options=options, **settings)


def distance(a, b):
    """The greatest gap between two samples' distribution functions."""
    a, b = (x.double().flatten().sort().values for x in (a, b))
    points = torch.cat([a, b])
    below = [torch.searchsorted(x, points, right=True) / len(x) for x in (a, b)]
    return (below[0] - below[1]).abs().max()


def test_distributions_are_eagers():
    def draw(ones, weights):
        scales = torch.tensor([0.3, 4, 1000])[:, None] * ones
        return [
            *torch.poisson(scales),
            *torch._standard_gamma(scales),
            *torch.binomial(scales.ceil(), ones * 0.3),
            torch.randn(COUNT, dtype=torch.complex128).abs(),
            torch.randint(-3, 2**40, (COUNT,)),
            torch.ops.aten.random(ones.to(torch.int8)),
            torch.multinomial(weights, COUNT, replacement=True),
            torch.multinomial(weights.expand(COUNT, -1), 2)[:, 1],
        ]

    inputs = torch.ones(COUNT), torch.tensor([0, 1, 5, 0, 2, 0.5, 0])
    for index, (ours, theirs) in enumerate(zip(compiled(draw)(*inputs), draw(*inputs))):
        assert ours.dtype == theirs.dtype
        # Equal distributions are this far apart once in 100,000 times.
        assert distance(ours, theirs) < (12.2 / COUNT) ** 0.5, index


def test_a_permutation_and_a_narrow_float_keep_their_ranges():
    order, unit = compiled(lambda: (torch.randperm(500), torch.rand(COUNT, dtype=torch.bfloat16)))()
    assert order.sort().values.tolist() == list(range(500)) != order.tolist()
    assert 0 <= unit.min() < unit.max() < 1


def test_dropout_masks_are_independent_and_follow_the_seed():
    drop = compiled(lambda x: torch.stack([functional.dropout(x, 0.25) for _ in range(2)]))
    x = torch.ones(200, 200)
    masks = [drop(x), drop(x)]
    torch.manual_seed(0)
    assert torch.equal(drop(x), masks[0])
    kept = (torch.cat(masks) > 0).float()
    assert_close(kept.mean((1, 2)), torch.full((4,), 0.75), rtol=0, atol=0.01)
    neighbours = torch.cat([kept, kept[:1].roll(1, 1), kept[:1].roll(1, 2)]).flatten(1)
    assert_close(neighbours.corrcoef(), torch.eye(6), rtol=0, atol=0.025)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_gradient_sees_the_same_noise(is_checkpointed):
    def noisy(x):
        return functional.dropout(x, 0.5) * (torch.rand(x.shape) < 0.9) * x

    def step(x):
        return checkpoint(noisy, x, use_reentrant=False) if is_checkpointed else noisy(x)

    x = torch.ones(30, 7, requires_grad=True)
    y = compiled(step, dynamic=True)(x)
    y.sum().backward()
    assert 50 < y.count_nonzero() < 160
    assert_close(x.grad, 2 * y)


def test_equal_draws_in_a_training_graph_are_not_merged():
    x = torch.ones(9, requires_grad=True)
    assert compiled(lambda x: x * (torch.randn_like(x) - torch.randn_like(x)))(x).all()


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (torch.bernoulli, "from 0 to 1, but got -1"),
        (lambda x: torch.multinomial(x, 1), "not negative, but got -1"),
        (lambda x: torch.multinomial(x * 0, 1), "must not all be zero"),
    ],
)
def test_bad_probabilities_raise(draw, message):
    with pytest.raises(CheckError, match=message):
        compiled(lambda x: draw(x))(torch.tensor([0.5, -1]))
