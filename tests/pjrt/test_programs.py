"""What JAX programs need, on one device."""

import gc
import logging
import warnings

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

from xlapy.pjrt import FallbackWarning

pytestmark = pytest.mark.usefixtures("device")

X = np.random.default_rng(0).standard_normal((4, 4)).astype(np.float32)
POSITIVE = X @ X.T + np.eye(4, dtype=np.float32)


def assert_as_on_jax(function, *arguments, tolerance=1e-5):
    actual = jax.tree.leaves(function(*arguments))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.tree.leaves(function(*arguments))
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.device.platform, theirs.device.platform) == ("xlapy_cpu", "cpu")
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)


PROGRAMS = {
    "eager": lambda x: jnp.tanh(jnp.asarray(x) @ x)[1:].sum(0),
    "grad": jax.jit(jax.grad(lambda x: jnp.sum(jnp.sin(x @ x)))),
    "vmap": jax.jit(jax.vmap(lambda row: jnp.sort(row) @ row)),
    "scan": jax.jit(lambda x: lax.scan(lambda total, row: (total * 0.5 + row, total), x[0], x)),
    "while": jax.jit(lambda x: lax.while_loop(lambda y: y.max() < 99, lambda y: y * 2, x)),
    "cond": jax.jit(lambda x: [lax.cond(x[0, k] > 0, jnp.exp, jnp.negative, x) for k in (0, 1)]),
    "random": jax.jit(lambda x: x + jax.random.normal(jax.random.key(3), x.shape)),
    "empty": jax.jit(lambda x: (x[:0], x[:0].sum())),
    "identity": jax.jit(lambda x: (x, x)),
    "cholesky": lambda x: jnp.linalg.cholesky(POSITIVE),
    "solve": lambda x: jnp.linalg.solve(POSITIVE, x),
    "qr": lambda x: jnp.linalg.qr(POSITIVE),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_runs_wholly_on_the_device(name):
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        assert_as_on_jax(PROGRAMS[name], X)


@pytest.mark.parametrize("name", ["eigh", "svd"])
def test_linear_algebra_on_the_host_says_so(name):
    with pytest.warns(FallbackWarning, match=r"xlapy_cpu:\s+.*test_programs\.py:\d+.* on the host"):
        assert_as_on_jax(jax.jit(lambda x: getattr(jnp.linalg, name)(x * 2)), POSITIVE)


def test_64_bit_mode():
    with jax.enable_x64(True):
        assert_as_on_jax(jax.jit(lambda x: jnp.exp(x) + 2**40), X.astype(float), tolerance=1e-14)
        assert (jnp.array(2**40) + 1).item() == 2**40 + 1


@pytest.mark.parametrize(
    "dtype", [bool, np.uint8, np.complex64, ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.uint2]
)
def test_arrays_of_any_strides_move_between_platforms(device, dtype):
    whole = (np.arange(24).reshape(2, 3, 4) % 4).astype(dtype)
    views = (
        whole.T,
        whole[::-1, :, ::2],
        np.broadcast_to(whole[0, 0], (2, 4)),
        whole[0, 0, 1, ...],
    )
    for array in views:
        on_jax = jax.device_put(jax.device_put(array, device), jax.devices("cpu")[0])
        back = jax.device_put(on_jax, device)
        assert back.device == device
        np.testing.assert_array_equal(np.asarray(back), array, strict=True)


def test_an_array_does_not_follow_its_source(device):
    source = np.zeros(64, np.float32)
    placed = jax.device_put(source, device)
    source += 1
    assert not np.asarray(placed).any()


@pytest.mark.parametrize("dtype", [np.int32, np.int8, np.uint8])
def test_scatter_drops_a_window_that_sticks_out(dtype):
    numbers = lax.ScatterDimensionNumbers((1,), (), (0,))
    starts = np.array([[-1], [1], [3], [4]]).astype(dtype)
    add = jax.jit(lambda x, at: lax.scatter_add(x, at, jnp.ones((4, 2)), numbers, mode="drop"))
    assert add(jnp.zeros(5), starts).tolist() == [0, 1, 1, 1, 1]


def test_callbacks_run_in_order_inside_loops(capsys):
    seen = []

    def step(total, x):
        jax.debug.print("at {}", x, ordered=True)
        io_callback(lambda value: seen.append(int(value)), None, total, ordered=True)
        return total + jax.pure_callback(np.square, x, x), None

    assert jax.jit(lambda xs: lax.scan(step, 0, xs)[0])(jnp.arange(1, 4)) == 14
    jax.effects_barrier()
    assert (capsys.readouterr().out, seen) == ("at 1\nat 2\nat 3\n", [0, 1, 5])


def test_a_callback_outlives_its_lowering():
    compiled = jax.jit(lambda x: jax.pure_callback(np.negative, x, x)).lower(X).compile()
    jax.clear_caches()
    gc.collect()
    np.testing.assert_array_equal(compiled(X), -X)


def test_checkify():
    error, _ = jax.jit(checkify.checkify(jnp.log, checkify.float_checks))(-1.0)
    assert "nan" in error.get()


def test_a_donated_array_is_updated_in_place():
    cache = jnp.zeros((64, 64))
    address = cache.unsafe_buffer_pointer()
    updated = jax.jit(lambda x: x.at[3].set(1), donate_argnums=0)(cache)
    assert cache.is_deleted()
    assert (updated.unsafe_buffer_pointer(), updated.sum()) == (address, 64)


@pytest.fixture
def no_collector():
    """Or it might free what an earlier test left on the device."""
    gc.disable()
    yield
    gc.enable()


def test_a_deleted_or_dropped_array_frees_its_memory(device, no_collector):
    def in_use():
        return device.memory_stats()["bytes_in_use"]

    gc.collect()
    before = in_use()
    first, second = (jax.device_put(np.zeros(1000, np.float32), device) for _ in range(2))
    assert in_use() == before + 8000
    first.delete()
    assert in_use() == before + 4000
    del second
    assert in_use() == before
    with pytest.raises(RuntimeError, match="deleted"):
        first + 1


def test_errors_name_the_users_line():
    def unknown(x):
        return jax.ffi.ffi_call("no_such_kernel", x)(x)

    line = unknown.__code__.co_firstlineno + 1
    with pytest.raises(jax.errors.JaxRuntimeError, match=rf"test_programs.py:{line}.*no_such_ker"):
        jax.jit(unknown)(X)

    def fail(x):
        raise ValueError("no good")

    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r"programs.py:.*\(pure_callback\).*no good"
    ):
        jax.jit(lambda x: jax.pure_callback(fail, x, x))(X)
    assert jnp.add(1, 2) == 3


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda f: f])
def test_the_line_is_the_users_and_not_a_librarys(wrap):
    source = "lambda x: jax.ffi.ffi_call('no_such_kernel', x)(x)"
    layer = wrap(eval(compile(source, "/lib/site-packages/layers.py", "eval")))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"test_programs.py:\d+.*no_such_kernel"):
        jax.jit(lambda x: layer(x) + 1)(X)


def test_an_array_may_be_dropped_while_an_exception_is_raised():
    with pytest.raises(ZeroDivisionError):
        _ = [jnp.ones(1 << 20) + 1, 1 / 0]


def test_an_executable_refuses_other_shapes():
    executable = jax.jit(jnp.negative).lower(X).compile().runtime_executable()
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"takes \[f32\[4,4\]\]"):
        executable.execute_sharded([jnp.zeros(2)])


def test_each_program_logs_its_report(caplog):
    with caplog.at_level(logging.INFO, "xlapy.pjrt"):
        jax.jit(lambda x: x * 5)(X)
    assert "partition 0 on cpu" in caplog.text
