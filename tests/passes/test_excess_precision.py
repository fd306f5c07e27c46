import numpy as np
import pytest

import xlapy
from xlapy.ir import BF16, F32, I32, Builder, TensorType, ops

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((16, 64), np.float32)


def weights(build, *shape):
    return build.constant(RANDOM.standard_normal(shape, np.float32) / 8)


def residual_layers():
    build = Builder()
    x = build.input(X.shape, F32)
    for _ in range(6):
        normed = build.apply(ops.LayerNorm(1e-5), x)
        product = build.apply(
            ops.DotGeneral((), (), (1,), (0,), F32), normed, weights(build, 64, 64)
        )
        x = build.add(normed, build.tanh(product))
    return build.finish(x)


def test_only_the_factors_of_a_transformers_products_are_rounded():
    run = xlapy.compile(residual_layers(), "cpu", precision="bf16", lazy=True)
    nodes = run.stages().narrowed.nodes
    products = [node for node in nodes if isinstance(node.op, ops.DotGeneral)]
    assert [{x.element for x in node.operands} for node in products] == [{BF16}] * 6
    narrow = {type(node.op) for node in nodes if node.type.element == BF16}
    assert narrow == {ops.Convert, ops.Constant}


def test_it_is_closer_to_the_model_than_rounding_each_op():
    model = residual_layers()
    exact = np.asarray(xlapy.compile(model, "reference")(X)[0])
    excess, each_op = (
        np.abs(np.asarray(xlapy.compile(model, backend, precision="bf16")(X)[0]) - exact).mean()
        for backend in ("cpu", "reference")
    )
    assert 0 < excess < 0.75 * each_op


@pytest.mark.parametrize("exempt", [[], ["exponential"]])
def test_a_mask_stays_finite_when_it_is_rounded_later(exempt):
    build = Builder()
    keep = build.input((4,), F32)
    mask = build.multiply(build.subtract(1, keep), float(np.finfo(np.float32).min))
    # It has two readers, so it is rounded. An infinity would give NaN.
    model = build.finish(build.exp(build.subtract(mask, build.minimum(mask, 0))))
    run = xlapy.compile(model, "cpu", precision="bf16", keep_precision=exempt)
    assert any(node.type.element == BF16 for node in run.stages().narrowed.nodes)
    assert run(np.float32([1, 0, 1, 0]))[0].tolist() == [1] * 4


def test_f16_still_overflows_where_it_is_said_to():
    build = Builder()
    x = build.input((1,), F32)
    run = xlapy.compile(build.finish(build.sqrt(build.multiply(x, x))), "cpu", precision="f16")
    sample = np.float32([300])
    assert run.overflows(sample) and np.isinf(run(sample)[0][0])


def narrowed(types, body, *inputs):
    run = xlapy.compile(Builder.trace(types, body), "cpu", precision="bf16", fallback=False)
    return [np.asarray(each) for each in run(*inputs)]


def row_maxima(build, x):
    peaks = build.reduce_max(x, (1,))
    return peaks, build.apply(ops.BroadcastInDim(x.shape, (0,)), peaks)


def test_no_element_is_beyond_the_rounded_maximum():
    def log_sum_exp(build, x):
        peaks, spread = row_maxima(build, x)
        total = build.reduce_sum(build.exp(build.subtract(x, spread)), (1,))
        return build.add(build.log(total), peaks)

    x = X - np.float32(1e6)
    (found,) = narrowed([TensorType.of(x)], log_sum_exp, x)
    np.testing.assert_allclose(found, x.max(axis=1), rtol=2**-8)


@pytest.mark.parametrize("other_reader", ["none", "result", "norm"])
def test_a_maximum_is_equal_to_one_of_its_elements(other_reader):
    def find_peaks(build, x):
        x = x if other_reader == "none" else build.tanh(x)
        peaks, spread = row_maxima(build, x)
        others = {"none": [], "result": [x], "norm": [build.apply(ops.LayerNorm(1e-5), x)]}
        return build.compare("EQ", x, spread), build.negate(peaks), *others[other_reader]

    assert narrowed([TensorType.of(X)], find_peaks, X)[0].any(axis=1).all()


def test_a_clamped_value_is_equal_to_its_bound():
    def clamp(build, x):
        floor = build.maximum(x, 100.1)
        return build.compare("EQ", floor, 100.1), build.negate(floor)

    assert narrowed([TensorType.of(X)], clamp, X)[0].all()


def test_a_loop_finds_its_fixed_point():
    scalar = TensorType((), F32)
    state = [scalar, scalar, TensorType((), I32)]

    def is_moving(build, x, change, count):
        return build.and_(build.compare("GT", change, 1e-6), build.compare("LT", count, 100))

    def step(build, x, change, count):
        new = build.add(build.multiply(x, 0.5), 0.3)
        return new, build.abs(build.subtract(new, x)), build.add(count, 1)

    loop = ops.While(Builder.trace(state, is_moving), Builder.trace(state, step))
    x, _, count = narrowed(state, lambda build, *given: build.apply_all(loop, *given), 0.0, 1.0, 0)
    assert abs(x - 0.6) < 0.01 and count < 20
