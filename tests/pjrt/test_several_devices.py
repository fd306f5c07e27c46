"""`pmap`, `shard_map` and sharded arrays on four simulated `npu` devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

X = np.arange(64, dtype=np.float32).reshape(8, 8)
RING = [(k, (k + 1) % 4) for k in range(4)]


@pytest.fixture
def mesh(devices):
    return Mesh(np.reshape([devices[k] for k in (2, 0, 3, 1)], (2, 2)), ("x", "y"))


def on_one_device(function, *arguments):
    """What `pmap` means, from `vmap` on JAX's CPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.vmap(function, axis_name="i")(*arguments)


COLLECTIVES = {
    "psum": lambda x: lax.psum(x, "i") + lax.axis_index("i"),
    "pmax": lambda x: lax.pmax(-x, "i"),
    "all_gather": lambda x: lax.all_gather(x, "i", axis=1),
    "psum_scatter": lambda x: lax.psum_scatter(x, "i", scatter_dimension=1, tiled=True),
    "all_to_all": lambda x: lax.all_to_all(x, "i", 1, 0, tiled=True),
    "ppermute": lambda x: lax.ppermute(x, "i", RING),
    "loop": lambda x: lax.fori_loop(0, 3, lambda _, y: x + lax.ppermute(y, "i", RING), x),
    "gradient": jax.grad(lambda x: jnp.sum(lax.all_gather(x, "i")[1] * x)),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_pmap(devices, name):
    shards = X.reshape(4, 2, 8)
    result = jax.pmap(COLLECTIVES[name], "i", devices=devices)(shards)
    assert result.devices() == set(devices)
    np.testing.assert_array_equal(result, on_one_device(COLLECTIVES[name], shards))


def test_shard_map_on_a_mesh_in_any_order(mesh):
    product = jax.shard_map(
        lambda a, b: lax.psum(a @ b, "y"),
        mesh=mesh,
        in_specs=(P("x", "y"), P("y")),
        out_specs=P("x"),
    )
    result = jax.jit(product)(X, X.T)
    np.testing.assert_array_equal(result, X @ X.T)
    assert result.sharding.is_equivalent_to(NamedSharding(mesh, P("x")), 2)


def test_shard_map_over_some_of_the_axes(mesh):
    shifted = jax.shard_map(
        lambda a: a + lax.axis_index("x"),
        mesh=mesh,
        in_specs=P("x"),
        out_specs=P("x"),
        axis_names={"x"},
    )
    np.testing.assert_array_equal(jax.jit(shifted)(X), X + np.arange(8)[:, None] // 4)


@pytest.mark.parametrize("spec", [P("x", "y"), P(("y", "x")), P(None, "y"), P()], ids=str)
def test_a_sharded_jit_gives_the_right_result(mesh, spec):
    sharded = jax.device_put(X, NamedSharding(mesh, spec))
    wanted = NamedSharding(mesh, P("y", "x"))
    result = jax.jit(lambda x: x @ x.T, out_shardings=wanted)(sharded)
    np.testing.assert_array_equal(result, X @ X.T)
    assert result.sharding == wanted
    assert sharded.sum() == X.sum()


def test_hints_for_the_partitioner_change_nothing(mesh):
    seen = []
    double = custom_partitioning(lambda x: x * 2)
    double.def_partition(partition=None, sharding_rule="i j -> i j")

    def hinted(x):
        jax.debug.inspect_array_sharding(x, callback=seen.append)
        return lax.with_sharding_constraint(double(x), NamedSharding(mesh, P("y")))

    sharded = jax.device_put(X, NamedSharding(mesh, P("x")))
    np.testing.assert_array_equal(jax.jit(hinted)(sharded), X * 2)
    assert [(each.is_fully_replicated, each.num_devices) for each in seen] == [(True, 4)]


def test_a_callback_runs_once_outside_shard_map_and_on_each_device_inside(mesh):
    calls = []

    def note(x):
        calls.append(x.shape)
        return x + len(calls)

    everywhere = P("x", "y")
    sharded = jax.device_put(X, NamedSharding(mesh, everywhere))
    result = jax.jit(lambda x: io_callback(note, x, x), out_shardings=sharded.sharding)(sharded)
    np.testing.assert_array_equal(result, X + 1)
    inside = jax.shard_map(
        lambda x: jax.debug.callback(note, x), mesh=mesh, in_specs=everywhere, out_specs=None
    )
    jax.jit(inside)(sharded)
    assert calls == [(8, 8), *[(4, 4)] * 4]


def test_an_ordered_callback_with_no_result_runs_once(mesh):
    calls = []
    sharded = jax.device_put(X, NamedSharding(mesh, P("x")))
    jax.jit(lambda x: io_callback(calls.append, None, x, ordered=True))(sharded)
    np.testing.assert_array_equal(calls, [X])


def test_a_data_parallel_step_matches_one_device(devices):
    random = np.random.default_rng(0)
    inputs, targets, *start = (
        random.standard_normal(shape, np.float32) for shape in ((32, 8), (32, 4), (8, 16), (16, 4))
    )

    def step(weights, x, y, average=lambda each: each):
        def loss(weights):
            return average(jnp.mean((jnp.tanh(x @ weights[0]) @ weights[1] - y) ** 2))

        value, gradients = jax.value_and_grad(loss)(weights)
        return [w - 0.05 * g for w, g in zip(weights, gradients)], value

    mesh = Mesh(devices, "batch")
    parallel = jax.shard_map(
        lambda *arguments: step(*arguments, lambda each: lax.pmean(each, "batch")),
        mesh=mesh,
        in_specs=(P(), P("batch"), P("batch")),
        out_specs=P(),
    )

    def train(function, place):
        weights, compiled = jax.device_put(start, place), jax.jit(function, donate_argnums=0)
        for _ in range(3):
            weights, loss = compiled(weights, inputs, targets)
        return *weights, loss

    together, alone = train(parallel, NamedSharding(mesh, P())), train(step, devices[1])
    assert (together[0].devices(), alone[0].devices()) == (set(devices), {devices[1]})
    for ours, theirs in zip(together, alone):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    copies = {np.asarray(shard.data).tobytes() for shard in together[0].addressable_shards}
    assert len(copies) == 1
