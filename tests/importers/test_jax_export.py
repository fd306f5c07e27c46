"""What JAX really emits, with JAX's own results as the expected values."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import xlapy
from tests.support.texts import run_text, specialize_for
from xlapy import XlapyError
from xlapy.importers.formats import parse
from xlapy.importers.trace import Request
from xlapy.ir import F32, TensorType, ops
from xlapy.passes.padding.driver import pad_to_capacities


def solve(x):
    factor = jnp.linalg.cholesky(x.T @ x + jnp.eye(4))
    return jax.scipy.linalg.solve_triangular(factor, x.T, lower=True, trans="T")


def argmax_start(x):
    return lax.dynamic_slice(x, (jnp.argmax(x[:, 0]), 1), (x.shape[0] - 1, 2))


def loop_with_sizes(x):
    return lax.fori_loop(
        0, 3, lambda i, y: y + jnp.ones(x.shape) * jnp.arange(x.shape[0])[:, None], x
    )


FUNCTIONS = {
    "special": lambda x: (
        jax.scipy.special.erf(x),
        jnp.arcsinh(x),
        lax.lgamma(x * x + 3),
        jnp.tan(x),
    ),
    "softmax": lambda x: jax.nn.softmax(x, axis=0) / x.shape[0],
    "layout": lambda x: jnp.pad(
        jnp.concatenate([x, x[::-1]]).reshape(-1, 2), ((1, x.shape[0]), (0, 0))
    ),
    "strided": lambda x: x[1::2],
    "cumsum": lambda x: jnp.cumsum(x, 0),
    "sort": lambda x: (jnp.argsort(x, 0), *lax.top_k(x, 2), *lax.top_k(x.T, x.shape[0] - 1)),
    "approximate": lambda x: lax.approx_max_k(x, 2),
    "gather": lambda x: (
        x[jnp.argmin(x, 0)],
        x[:, jnp.array([2, 0])],
        x.at[jnp.argmin(x, 0)].add(1),
    ),
    "slice": argmax_start,
    "scan": lambda x: lax.scan(lambda carry, row: (carry + row, carry * row), x[0], x),
    "loop": loop_with_sizes,
    "cond": lambda x: lax.cond(x.sum() > 0, lambda: x + 1, lambda: jnp.zeros_like(x)),
    "threefry": lambda x: jax.random.normal(jax.random.key(1), x.shape),
    "philox": lambda x: jax.random.bits(jax.random.key(1, impl="rbg"), x.shape),
    "convolution": lambda x: lax.conv(x[None, None], jnp.ones((1, 1, 3, 3)), (2, 1), "SAME"),
    "pool": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (2, 1), "SAME"),
    "gradient": jax.grad(lambda x: jax.checkpoint(lambda y: jnp.tanh(y @ y.T).mean())(x)),
    "solve": solve,
}


def exported_text(function, shape, **options):
    spec = jax.ShapeDtypeStruct(export.symbolic_shape(shape, constraints=["n >= 3"]), np.float32)
    return export.export(jax.jit(function), **options)(spec).mlir_module()


def assert_matches_jax(text, function, rows):
    x = np.random.default_rng(rows).standard_normal((rows, 4), np.float32)
    for actual, expected in zip(
        run_text(text, x), jax.tree.leaves(jax.jit(function)(x)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_static_and_polymorphic_modules(name):
    function = FUNCTIONS[name]
    lowered = jax.jit(function, keep_unused=True).lower(jax.ShapeDtypeStruct((5, 4), np.float32))
    assert_matches_jax(lowered.as_text(debug_info=True), function, 5)
    polymorphic = exported_text(function, "n, 4")
    for rows in (5, 8):
        assert_matches_jax(polymorphic, function, rows)


def test_a_module_for_several_platforms_needs_no_index():
    def function(x):
        return lax.platform_dependent(
            x, cuda=lambda y: jnp.linalg.eigvalsh(y.T @ y), cpu=lambda y: y[0]
        )

    assert_matches_jax(exported_text(function, "n, 4", platforms=["cuda", "cpu"]), function, 3)


def test_shape_assertions_keep_their_message():
    model = parse(exported_text(jnp.sin, "2*n, 4"))
    with pytest.raises(XlapyError, match="remainder 1 when computing the value of 'n'"):
        specialize_for(model, np.zeros((7, 4), np.float32))


def test_chlo_composites_become_our_ops():
    main = specialize_for(parse(exported_text(lax.erf, "n")), np.zeros(3, np.float32))
    assert ops.Erf() in [node.op for node in main.walk()]


def test_argument_names_survive():
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("n"), np.float32)
    exported = export.export(jax.jit(lambda x, p: x + p["w"]))(spec, {"w": spec})
    assert [each.name for each in parse(exported.mlir_module()).signature.inputs] == ["x", "p['w']"]


@pytest.mark.parametrize("start", [3, -1, 2])
def test_a_scatter_skips_a_whole_window_as_on_jax(start):
    numbers = lax.ScatterDimensionNumbers((0,), (), (0,))
    add = jax.jit(lambda x, at: lax.scatter_add(x, at, jnp.array([1.0, 2.0]), numbers))
    arguments = np.zeros(4, np.float32), np.array([start], np.int32)
    exported, lowered = export.export(add)(*arguments), add.lower(*arguments).as_text()
    for text in (exported.mlir_module(), lowered):
        np.testing.assert_array_equal(run_text(text, *arguments)[0], add(*arguments))
    # With no sign of JAX, it means what StableHLO's specification says.
    (result,) = run_text("module {" + lowered[lowered.index("\n") :], *arguments)
    assert result.tolist() == {3: [0, 0, 0, 1], -1: [2, 0, 0, 0], 2: [0, 0, 1, 2]}[start]


KERNEL = np.random.default_rng(0).standard_normal((3, 4, 4), np.float32)


def attention(x):
    scores = jnp.einsum("bik,bjk->bij", x, x)
    return jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9)) @ x


def decoder_step(x):
    cache = jnp.concatenate([x, x[:, -1:] * 2], 1)
    written = lax.dynamic_update_slice(x, x[:, :1], (0, jnp.argmax(x[0, :, 0]), 0))
    return cache, written, jax.nn.softmax(cache @ x[0, -1]) @ cache[0]


def windows_in_a_loop(x):
    def step(i, total):
        return total + lax.dynamic_slice(x, (0, i, 0), (x.shape[0], 2, 4))

    return lax.fori_loop(0, x.shape[1], step, x[:, :2])


OPEN_FUNCTIONS = {
    "attention": attention,
    "folds": lambda x: (x.mean(1), x.var((0, 1)), jnp.cumsum(x, 1), jnp.argmax(x, 1)),
    "windows": lambda x: (
        *[
            lax.conv_general_dilated(x, KERNEL, (n,), "SAME", None, None, ("NWC", "WIO", "NWC"))
            for n in (1, 2, 3)
        ],
        lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 1), (1, 2, 1), "SAME"),
        lax.reduce_window(x, 0.0, lax.add, (1, 2, 1), (1, 2, 1), "VALID"),
    ),
    "moves": lambda x: (
        (jnp.concatenate([x, x[:, ::-1]], 1).reshape(-1, 4) @ KERNEL[0]).reshape(x.shape[0], -1),
        *(x[:, :-1], x[-1], x[:, 1::3], jnp.pad(x, ((0, 0), (0, -x.shape[1] % 4), (0, 0)))),
    ),
    "order": lambda x: (jnp.sort(x, 1), *lax.top_k(x[..., 0], 2)),
    "indexing": lambda x: (
        jnp.take_along_axis(x, jnp.argsort(x, 1), 1),
        x[0].at[jnp.argmin(x[0], 1)].add(x[-1]),
    ),
    "control": lambda x: (
        *lax.scan(lambda carry, row: (carry / 2 + row, carry), x[:, 0], x.swapaxes(0, 1)),
        lax.while_loop(lambda y: jnp.abs(y).mean() > 0.1, lambda y: y / 2, x),
        lax.cond(jnp.asarray(x.shape[1]) > 13, lambda: x + 1, lambda: -x),
        windows_in_a_loop(x),
    ),
    "noise": lambda x: jax.random.normal(jax.random.key(1), x.shape),
    "decoder": decoder_step,
}


def exported_model(function):
    shape = export.symbolic_shape("batch, length, 4", constraints=["length >= 2"])
    return parse(export.export(jax.jit(function))(jax.ShapeDtypeStruct(shape, "f4")).mlir_module())


@pytest.mark.parametrize("name", OPEN_FUNCTIONS)
def test_a_polymorphic_module_compiles_for_capacities(name):
    function, model = OPEN_FUNCTIONS[name], exported_model(OPEN_FUNCTIONS[name])
    types = (TensorType((3, 14, 4), F32),)
    trace = model.trace(Request(types, open_axes=model.signature.open_axes(types)))
    _, extents = pad_to_capacities(trace.module.main, trace.symbols, trace.places, {0: 4, 1: 16})
    assert not trace.symbols.pinned
    for shape in itertools.product(range(1, 5), range(2, 17), [4]):
        assert extents.bind((TensorType(shape, F32),), {}.get) is not None, shape
    run = xlapy.compile(model, "reference", buckets={"batch": [4], "length": [16]})
    x = np.random.default_rng(0).standard_normal((3, 11, 4), np.float32)
    for actual, expected in zip(run(x), jax.tree.leaves(jax.jit(function)(x)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)
    assert (run.compilations, run.report.specialized) == (1, ())


def test_dimension_names_survive():
    shapes = export.symbolic_args_specs(
        (np.zeros((1, 3, 2)), np.zeros(2), {"w": np.zeros(1)}), ("b, 2*n + 1, 2", None, "b")
    )
    model = parse(export.export(jax.jit(lambda *given: given))(*shapes).mlir_module())
    names = [each.dimension_names for each in model.signature.inputs]
    assert names == [("b", "2*n + 1", ""), (), ("b",)]


def test_a_shape_assertion_fails_a_call_that_a_capacity_would_hold():
    run = xlapy.compile(parse(exported_text(jnp.sin, "2*n, 4")), "reference")
    for rows in (6, 16, 14):
        run(np.zeros((rows, 4), np.float32))
    assert run.compilations == 2
    with pytest.raises(XlapyError, match="remainder 1 when computing the value of 'n'"):
        run(np.zeros((15, 4), np.float32))
