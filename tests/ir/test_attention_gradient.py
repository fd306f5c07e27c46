"""Attention's gradient, against differences of the forward op's definition."""

from functools import partial

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.attention import by_definition
from xlapy.importers.formats import parse
from xlapy.ir import F32, Builder, TensorType, evaluate, ops
from xlapy.text import print_module

FORMS = [
    (ops.Attention(0.5), ()),
    (ops.Attention(0.5, causal=True), ()),
    (ops.Attention(-0.3, causal=True, offset=-2, soft_cap=1), ("bias",)),
    (ops.Attention(0.5, left_window=1, right_window=1, offset=1), ("mask",)),
    (ops.Attention(1, causal=True, mask_fill=-30000), ("mask", "lengths", "offsets")),
]


def operands(extras, queries=5, dtype=np.float64):
    random = np.random.default_rng(0)
    shapes = {"gradient": (2, 4, queries, 2), "query": (2, 4, queries, 3), "key": (2, 2, 6, 3)}
    shapes |= {"value": (2, 2, 6, 2), "mask": (1, 4, queries, 6), "bias": (2, 1, queries, 6)}
    given = {name: random.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
    given |= {"mask": given["mask"] > 0, "lengths": np.int32([4, 0]), "offsets": np.int32([1, 2])}
    if "lengths" in extras:
        given["key"][:, :, 4:] = given["value"][:, :, 4:] = np.nan
    return {name: given[name] for name in ("gradient", "query", "key", "value", *extras)}


@pytest.mark.parametrize("block_scores", [1 << 19, 60, 12], ids=["whole", "by_head", "by_query"])
@pytest.mark.parametrize(("op", "extras"), FORMS)
def test_it_is_the_derivative(op, extras, block_scores):
    given, op = operands(extras), evolve(op, extras=extras, zero_masked_rows=True)
    decompose = partial(ops.AttentionGrad(op).decompose, block_scores=block_scores)
    function = Builder.trace(map(TensorType.of, given.values()), decompose)
    results, gradient = evaluate(function, list(given.values())), given.pop("gradient")
    for name, result in zip(("query", "key", "value"), results):
        step = 1e-6 * np.random.default_rng(1).standard_normal(result.shape)
        high, low = (by_definition(op, **given | {name: given[name] + x}) for x in (step, -step))
        assert 2 * np.sum(result * step) == pytest.approx(np.sum((high - low) * gradient), 1e-6)


def test_long_sequences_are_not_held_whole():
    shape = TensorType((1, 1, 4096, 16), F32)
    function = ops.AttentionGrad(ops.Attention(1)).decomposition([shape] * 4)
    assert max(x.size for node in function.nodes for x in node.result_types) <= 4096**2 // 32


def test_it_survives_printing():
    build = Builder()
    given = {name: build.parameter(TensorType.of(x)) for name, x in operands(["mask"]).items()}
    module = build.module(*ops.AttentionGrad(FORMS[3][0]).on(build, **given))
    arrays = list(operands(["mask"]).values())
    again = evaluate(parse(print_module(module)).specialize().main, arrays)
    np.testing.assert_equal(again, evaluate(module.main, arrays))


def test_padded_queries_add_nothing():
    build, op = Builder(), ops.AttentionGrad(ops.Attention(0.5, left_window=1))
    given = {
        name: build.input([{5: "queries", 6: "keys"}.get(n, n) for n in x.shape], x.dtype, name)
        for name, x in operands(["mask", "bias"], dtype=np.float32).items()
    }
    results = op.on(build, **given)
    run = xlapy.compile(build.module(*results), "cpu:threads=1")
    for queries in (3, 7, 11, 9, 10):
        arrays = list(operands(["mask", "bias"], queries, np.float32).values())
        for actual, expected in zip(run(*arrays), results[0].op.evaluate(*arrays)):
            np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert run.compilations <= 2
