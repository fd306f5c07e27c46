"""With open sizes, attention is still one node, and its keys' length is an operand."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import xlapy
from tests.support.attention import by_definition
from tests.support.backends import host_backend
from xlapy.importers.onnx import from_onnx
from xlapy.ir import ops
from xlapy.passes import PassOptions

node = helper.make_node
WHOLE = [
    node("Attention", ["q", "k", "v", "bias", "old_k", "old_v"], ["y"], is_causal=1, scale=1.0)
]
SPELT_OUT = [
    node("Concat", ["old_k", "k"], ["keys"], axis=2),
    node("Concat", ["old_v", "v"], ["values"], axis=2),
    node("Transpose", ["keys"], ["turned"], perm=[0, 1, 3, 2]),
    node("MatMul", ["q", "turned"], ["products"]),
    node("Add", ["products", "bias"], ["scores"]),
    node("Softmax", ["scores"], ["weights"]),
    node("MatMul", ["weights", "values"], ["y"]),
]


def shapes(batch, new, old, total):
    fresh, cached = (batch, 2, new, 12), (batch, 2, old, 12)
    given = {"q": fresh, "k": fresh, "v": fresh, "old_k": cached, "old_v": cached}
    return given | {"bias": (batch, 1, new, total)}


def model_of(nodes):
    declared = shapes("batch", "new", "old", "total")
    inputs = [helper.make_tensor_value_info(x, TensorProto.FLOAT, declared[x]) for x in declared]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, declared["q"])
    graph = helper.make_graph(nodes, "cached", inputs, [output])
    return from_onnx(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)]))


@pytest.mark.parametrize("backend", ["cpu:threads=2", host_backend()], ids=["live", "padded"])
@pytest.mark.parametrize("nodes", [WHOLE, SPELT_OUT], ids=["whole", "spelt_out"])
def test_one_compilation_serves_every_length(nodes, backend):
    graphs, random = {}, np.random.default_rng(0)
    run = xlapy.compile(
        model_of(nodes), backend, False, passes=PassOptions(dump=graphs.__setitem__)
    )
    sizes = [(2, 2, 2), (4, 16, 16), (3, 2, 9), (2, 13, 3), (2, 1, 5), (1, 5, 1)]
    for batch, new, old in sizes + [(5, 70, 150)] * isinstance(backend, str):
        wanted = shapes(batch, new, old, old + new)
        given = {name: random.standard_normal(wanted[name], np.float32) for name in wanted}
        keys, values = (np.concatenate([given[f"old_{x}"], given[x]], 2) for x in "kv")
        op = ops.Attention(1, causal=nodes is WHOLE, offset=old)
        expected = by_definition(op, given["q"], keys, values, bias=given["bias"])
        np.testing.assert_allclose(run(**given)[0], expected, atol=1e-5)
    assert run.compilations == 2
    (whole,) = (each for each in graphs["fold_scales"].nodes if isinstance(each.op, ops.Attention))
    assert "lengths" in whole.op.extras and "mask" not in whole.op.extras
    assert not any(
        isinstance(each.op, ops.Mask | ops.Select) for each in graphs["fold_scales"].nodes
    )
