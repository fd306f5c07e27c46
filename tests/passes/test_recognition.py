import jax
import jax.numpy as jnp
import numpy as np
import pytest

from xlapy.importers.formats import parse
from xlapy.ir import evaluate, ops
from xlapy.passes import optimize

EPSILON = float(np.float32(1e-5))
SHAPES = [(8,), (5, 7), (1, 7), (4, 4), (1, 1, 8), (2, 1, 6), (2, 3, 6)]


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def scale_for(x):
    return jnp.linspace(-2, 3, x.shape[-1])


def by_hand(x):
    centred = x - mean(x)
    return centred * jax.lax.rsqrt(mean(centred**2) + EPSILON) * scale_for(x)


def as_flax_does(x):
    average = x.mean(-1)
    variance = jnp.maximum(0.0, jnp.square(x).mean(-1) - jnp.square(average))
    return (x - average[..., None]) * (jax.lax.rsqrt(variance[..., None] + EPSILON) * scale_for(x))


def with_variance(x):
    return scale_for(x) * (x - mean(x)) / jnp.sqrt(x.var(-1, keepdims=True) + EPSILON)


def composites_in(function, shape):
    """The composites found, after a check of the documented tolerance on ordinary and odd rows."""
    ordinary = np.random.default_rng(0).normal(0, 3, shape).astype(np.float32)
    original = parse(jax.jit(function).lower(ordinary).as_text()).specialize().main
    optimized = optimize(original)
    for first in (1.0, -0.0, np.nan, np.inf, -np.inf, 1e25, -30):
        x = ordinary.copy()
        x.flat[0] = first
        for x_moved in (x, x + np.float32(1000)):
            for got, wanted in zip(evaluate(optimized, [x_moved]), evaluate(original, [x_moved])):
                np.testing.assert_allclose(got, wanted, rtol=4 * 2.0**-23, atol=0)
    return [node.op for node in optimized.nodes if isinstance(node.op, ops.Composite)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("function", "found"),
    [
        (jax.nn.softmax, ops.Softmax),
        (jax.nn.gelu, ops.Gelu),
        (lambda x: jax.nn.gelu(x * x, approximate=False), ops.Gelu),
        (by_hand, ops.LayerNorm),
        (as_flax_does, ops.LayerNorm),
        (with_variance, ops.LayerNorm),
    ],
)
def test_what_jax_writes_out_is_recognised(function, found, shape):
    assert list(map(type, composites_in(function, shape))) == [found]


def test_attributes_come_from_the_graph():
    assert composites_in(lambda x: jax.nn.softmax(x, 1), (1, 4, 4)) == [ops.Softmax(1)]
    assert composites_in(by_hand, (3, 5)) == [ops.LayerNorm(EPSILON)]
    assert composites_in(as_flax_does, (3, 5)) == [ops.LayerNorm(EPSILON, one_pass=True)]
    assert composites_in(jax.nn.gelu, (3,)) == [ops.Gelu(approximate=True)]


def test_gelu_by_erf_is_recognised_within_an_error_relative_to_x():
    def by_erf(x):
        return x * 0.5 * (1 + jax.lax.erf(x / np.float32(np.sqrt(2))))

    x = np.linspace(-12, 12, 4001, dtype=np.float32)
    original = parse(jax.jit(by_erf).lower(x).as_text()).specialize().main
    optimized = optimize(original)
    assert [node.op for node in optimized.nodes] == [ops.Gelu(approximate=False)]
    error = np.abs(evaluate(optimized, [x])[0] - evaluate(original, [x])[0])
    assert (error <= 4 * 2.0**-23 * np.abs(x)).all()


def softmax_like(x, peak, total):
    weights = jnp.exp(x - peak(x))
    return weights / total(weights)


def row_peak(x):
    return x.max(1, keepdims=True)


def row_total(x):
    return x.sum(1, keepdims=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: softmax_like(x, row_peak, lambda w: w.sum(0, keepdims=True)),
        lambda x: softmax_like(x, row_peak, lambda w: w.sum(1)[None]),
        lambda x: softmax_like(x, lambda x: 0.0, row_total),
        lambda x: softmax_like(x, lambda x: row_peak(x.T), row_total),
        lambda x: softmax_like(x, lambda x: x.max(1, keepdims=True, initial=0), row_total),
        lambda x: (x - mean(x)) / jnp.sqrt(x.var(-1, keepdims=True, ddof=1) + EPSILON),
        lambda x: (x - mean(x, 0)) / jnp.sqrt(x.var(0, keepdims=True) + EPSILON),
        lambda x: (x - mean(x)) / (x.std(-1, keepdims=True) + EPSILON),
        lambda x: x * (0.5 * (1 + jnp.tanh(0.7978 * (x + 0.044715 * x**3)))),
        lambda x: 0.5 * x * jax.lax.erfc(x * np.float32(np.sqrt(0.5))),
        lambda x: (jax.nn.softmax(x), jnp.exp(x - row_peak(x))),
    ],
)
def test_near_misses_and_shared_steps_are_left_alone(function):
    assert composites_in(function, (4, 4)) == []
