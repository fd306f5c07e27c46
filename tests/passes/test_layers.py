"""Attention, RMS norm and rotary embedding are found as frameworks spell them."""

import numpy as np
import pytest

import xlapy
from tests.support.backends import all_but, everything, host_backend
from xlapy.importers.formats import parse
from xlapy.ir import BF16, BOOL, F16, F32, I32, Builder, TensorType, evaluate, ops
from xlapy.ir.numerics import convert
from xlapy.passes import is_primitive, optimize


def received(function, backend=None, **options):
    compiled = xlapy.compile(function, backend or host_backend(), fallback=False, **options)
    return compiled, [node.op for node in compiled.stages().lowered.walk()]


def arguments_for(function, seed=0):
    random, arrays = np.random.default_rng(seed), []
    for each in function.parameters:
        if each.element == BOOL:  # Some rows are wholly masked.
            arrays.append(
                random.random(each.shape) < random.choice([0, 0.7], (*each.shape[:-1], 1))
            )
        elif each.element.is_integer:
            arrays.append(convert(random.integers(0, 6, each.shape), each.element))
        else:
            arrays.append(convert(random.standard_normal(each.shape), each.element))
    return arrays


def found_in(function, kind=ops.Attention, seed=0):
    """The composites that a vendor receives, once its results are seen to be the program's."""
    compiled, seen = received(function)
    arguments = arguments_for(function, seed)
    is_narrow = any(each.element in (F16, BF16) for each in function.parameters)
    for actual, expected in zip(compiled(*arguments), evaluate(function, arguments), strict=True):
        np.testing.assert_allclose(
            np.asarray(actual, float), expected.astype(float), atol=0.06 if is_narrow else 1e-5
        )
    return [op for op in seen if isinstance(op, kind)]


def random_spelling(seed):
    random, build = np.random.default_rng(seed), Builder()

    def pick(*options):
        return options[random.integers(len(options))]

    batch, shared, group = pick(1, 2), pick(1, 2), pick(1, 3)
    queries, keys, depth, heads = pick(1, 4, 5), pick(2, 5, 6), pick(1, 4), shared * group
    shape = (batch, heads, queries, keys)

    def table(element):
        return build.broadcast_to(build.input([pick(1, n) for n in shape], element), shape)

    def repeated(length):
        by_head = build.transpose(build.input((batch, length, shared, depth), F32), (0, 2, 1, 3))
        copies = build.broadcast_in_dim(
            by_head, (batch, shared, group, length, depth), (0, 1, 3, 4)
        )
        return build.reshape(copies, (batch, heads, length, depth))

    def product(lhs, rhs):
        if pick(0, 1):
            return build.matmul(lhs, rhs)
        merged = [build.reshape(x, (batch * heads, *x.shape[2:])) for x in (lhs, rhs)]
        return build.reshape(build.matmul(*merged), (*lhs.shape[:3], rhs.shape[3]))

    def condition():
        rows, columns = (build.iota(shape, I32, axis) for axis in (2, 3))
        diagonal = pick(-1, 0, 0, 1, keys - queries)
        band = np.tri(queries, keys, diagonal, bool) & ~np.tri(queries, keys, pick(-9, -2), bool)
        given = build.broadcast_in_dim(build.input((batch,), I32), shape, (0,))
        return pick(
            lambda: table(BOOL),
            lambda: build.broadcast_to(build.constant(band), shape),
            lambda: build.compare(pick("LE", "LT", "GT", "GE"), columns, build.add(rows, diagonal)),
            lambda: build.compare("GE", build.add(rows, given), columns),
            lambda: build.compare("LT", columns, given),
            lambda: build.and_(condition(), condition()),
            lambda: build.not_(condition()),
        )()

    query = build.multiply(build.input((batch, heads, queries, depth), F32), pick(1, 0.6))
    scores = product(query, build.transpose(repeated(keys), (0, 1, 3, 2)))
    scores = build.divide(scores, pick(1, 3))
    scores = build.multiply(build.tanh(scores), 2) if pick(0, 0, 1) else scores
    fill = pick(-np.inf, -np.inf, -3e38, -4)
    zeros = build.full(scores.type, 0)
    for _ in range(pick(0, 1, 1, 2, 3)):
        scores = pick(
            lambda x: build.add(x, table(F32)),
            lambda x: build.select(condition(), x, fill),
            lambda x: build.select(condition(), fill, x),
            lambda x: build.add(build.select(condition(), zeros, pick(-np.inf, -1e38)), x),
        )(scores)
    weights = pick(build.apply, lambda op, x: op.decompose(build, x))(ops.Softmax(3), scores)
    weights = pick(
        lambda x: x,
        lambda x: build.select(build.compare("NE", x, x), 0, x),
        lambda x: build.select(all_masked(build, scores), 0, x),
    )(weights)
    return build.finish(product(weights, repeated(keys)))


def all_masked(build, scores):
    """As PyTorch's `_safe_softmax` decomposes."""
    is_seen = build.not_(build.compare("EQ", scores, -np.inf))
    unseen = build.not_(build.reduce(ops.Or(), is_seen, False, 3, keep_dims=True))
    return build.broadcast_to(unseen, scores.shape)


def test_random_spellings_of_attention_are_found_and_keep_their_meaning():
    found = [op for seed in range(60) for op in found_in(random_spelling(seed), seed=seed)]
    # In two of them a mask that never holds leaves no scores to compute.
    assert len(found) == 58
    assert {name for op in found for name in op.extras} == {"mask", "bias", "lengths", "offsets"}
    assert any(op.causal and op.left_window for op in found)


def plain(build, query, key, value, between=lambda x: x):
    weights = build.apply(ops.Softmax(2), build.matmul(query, build.transpose(key, (0, 2, 1))))
    return build.matmul(between(weights), value), weights


def heads_of(length, element=F32):
    return [TensorType((2, length, 8), element)] * 3


def test_weights_that_something_else_reads_or_changes_stay_spelt_out():
    assert not found_in(Builder.trace(heads_of(5), plain))
    assert not found_in(Builder.trace(heads_of(5), lambda b, *x: plain(b, *x, b.tanh)[0]))

    def rounded(b, *given):
        return plain(b, *given, lambda x: b.convert(b.convert(x, BF16), F32))[0]

    assert not found_in(Builder.trace(heads_of(5), rounded))


def test_a_backend_that_declines_attention_sees_small_ones_as_they_were_written():
    function = Builder.trace(heads_of(9), lambda b, *x: plain(b, *x)[0])
    _, seen = received(function, host_backend(all_but(ops.Attention)))
    assert seen == [node.op for node in optimize(function).nodes]


def test_a_large_one_is_lowered_a_block_at_a_time():
    function = Builder.trace(heads_of(2048), lambda b, *x: plain(b, *x)[0])
    backend = host_backend(all_but(ops.Attention))
    (partition,) = xlapy.compile(function, backend, fallback=False).stages().partitions
    assert partition.program.arena.size < 2 * 2048 * 2048 * 4 // 4


def test_a_vendors_patterns_see_the_products_of_a_declined_attention():
    claimed = []

    def claim(node, build):
        claimed.extend([node] * isinstance(node.op, ops.DotGeneral))

    types = [TensorType((1, 2, 5, 8), F32)] * 3
    function = Builder.trace(types, lambda b, *given: b.apply(ops.Attention(1), *given))
    xlapy.compile(function, host_backend(is_primitive, patterns=lambda: [claim]), fallback=False)
    assert len(claimed) == 2


def test_a_device_that_takes_only_f16_gets_it_whole_under_precision():
    def supports(node):
        return everything(node) and (
            node.elements == {F16} or not isinstance(node.op, ops.Attention)
        )

    function = Builder.trace(heads_of(5), lambda b, *x: plain(b, *x)[0])
    _, seen = received(function, host_backend(supports), precision="f16")
    assert sum(isinstance(op, ops.Attention) for op in seen) == 1


@pytest.mark.parametrize("element", [F32, BF16])
@pytest.mark.parametrize("form", ["rows", "halves", "interleaved", "unequal"])
def test_rotary_embedding(form, element):
    def rotate(b, x, angles, others):
        is_whole = form in ("rows", "unequal")
        angles = (
            b.concatenate([angles, angles if form == "rows" else others], 1) if is_whole else angles
        )
        cos, sin = (
            b.broadcast_to(b.apply(op, angles), (3, *angles.shape))
            for op in (ops.Cosine(), ops.Sine())
        )
        spans = ((0, 7, 2), (1, 8, 2)) if form == "interleaved" else ((0, 4), (4, 8))
        first, second = (b.slice_axis(x, 2, *span) for span in spans)
        if is_whole:
            turned = b.concatenate([b.negate(second), first], 2)
            return b.add(b.multiply(x, cos), b.multiply(turned, sin))
        parts = [
            b.subtract(b.multiply(first, cos), b.multiply(second, sin)),
            b.add(b.multiply(first, sin), b.multiply(second, cos)),
        ]
        if form == "halves":
            return b.concatenate(parts, 2)
        return b.reshape(b.concatenate([b.reshape(x, (3, 5, 4, 1)) for x in parts], 3), x.shape)

    types = [TensorType(shape, element) for shape in ((3, 5, 8), (5, 4), (5, 4))]
    expected = [] if form == "unequal" else [ops.RotaryEmbedding(form == "interleaved")]
    assert found_in(Builder.trace(types, rotate), ops.RotaryEmbedding) == expected


def traced_by_jax(function, *types):
    import jax

    shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in types]
    return parse(jax.jit(function).lower(*shapes).as_text()).specialize().main


@pytest.mark.integration
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("length", [7, 70])
def test_jax_and_flax(dtype, length):
    import flax.linen as nn
    import jax

    query, key = ((2, length, 6, 8), dtype), ((2, length, 2, 8), dtype)
    mask, bias = ((2, 1, length, length), bool), ((1, 6, length, length), dtype)

    def attention(*types, **options):
        def call(*given):
            return jax.nn.dot_product_attention(*given, **options)

        (op,) = found_in(traced_by_jax(call, query, key, key, *types))
        return op

    if dtype != "float16":  # JAX has no f16 attention on a CPU.
        causal = attention(is_causal=True, local_window_size=(3, 0))
        assert (causal.causal, causal.left_window, causal.extras) == (True, 3, ())
        assert attention(bias, mask).extras == ("mask", "bias")

    def by_flax(query, key, value, mask):
        return nn.dot_product_attention(query, key, value, mask=mask)

    assert len(found_in(traced_by_jax(by_flax, query, query, query, mask))) == 1

    def norm(x, scale):
        return nn.RMSNorm(dtype=dtype).apply({"params": {"scale": scale}}, x)

    assert len(found_in(traced_by_jax(norm, query, ((8,), dtype)), ops.RmsNorm)) == 1
