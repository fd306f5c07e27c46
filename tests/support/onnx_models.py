"""Small ONNX models written as text, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnxruntime

import xlapy
from xlapy.importers.onnx import from_onnx


def parse_model(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]> {text}')


def node_model(kind, inputs, opset=21, outputs=1, **attributes):
    """One node. Each input is an array or None, and the model takes the arrays in order."""
    helper = onnx.helper
    names = ["" if array is None else f"x{index}" for index, array in enumerate(inputs)]
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in zip(names, inputs)
        if name
    ]
    results = [helper.make_empty_tensor_value_info(f"y{index}") for index in range(outputs)]
    domain, _, kind = kind.rpartition(".")
    node = helper.make_node(kind, names, [y.name for y in results], domain=domain, **attributes)
    graph = helper.make_graph([node], "test", declared, results)
    return helper.make_model(
        graph, ir_version=10, opset_imports=[helper.make_opsetid(domain, opset)]
    )


def by_onnx_runtime(model, inputs, optimize=True):
    options = onnxruntime.SessionOptions()
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    source = model if isinstance(model, str) else model.SerializeToString()
    session = onnxruntime.InferenceSession(source, options)
    return session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs)})


def assert_matches_onnx_runtime(model, *inputs, backend="cpu"):
    inputs = [np.asarray(each) for each in inputs if each is not None]
    actual = xlapy.compile(from_onnx(model), backend, fallback=False)(*inputs)
    for ours, theirs in zip(actual, by_onnx_runtime(model, inputs), strict=True):
        np.testing.assert_allclose(np.asarray(ours), theirs, rtol=1e-4, atol=2e-5, strict=True)
