"""A node fails on the values on which ONNX Runtime does, and on no others."""

import numpy as np
import pytest

import xlapy
from tests.support.onnx_models import by_onnx_runtime, node_model
from xlapy.importers.onnx import from_onnx

pytestmark = pytest.mark.integration


def ones(*shape):
    return np.ones(shape, np.float32)


def recurrent(gates):
    return lambda v: [ones(3, 2, 1), ones(1, gates, 1), ones(1, gates, 1), None, np.int32([1, v])]


IGNORED = {"ignore_index": 5}
#: The operator, its inputs for a value, and its attributes.
CASES = [
    ("Gather", lambda v: [ones(3), np.int64([0, v])], {}),
    ("Gather", lambda v: [ones(2, 3), np.array(v, np.int32)], {"axis": -1}),
    ("GatherElements", lambda v: [ones(3), np.int64([v])], {}),
    ("GatherND", lambda v: [ones(4, 2), np.int64([[3, v]])], {}),
    ("GatherND", lambda v: [ones(2, 3), np.int64([[0], [v]])], {"batch_dims": 1}),
    ("ScatterND", lambda v: [ones(3, 2), np.int64([[v]]), ones(1, 2)], {}),
    ("ScatterElements", lambda v: [ones(3), np.int64([v]), ones(1)], {"reduction": "add"}),
    ("OneHot", lambda v: [np.int64([7, -9]), np.array(v), ones(2)], {}),
    ("NegativeLogLikelihoodLoss", lambda v: [ones(2, 3), np.int64([0, v])], {}),
    ("SoftmaxCrossEntropyLoss", lambda v: [ones(2, 3), np.int64([0, v]), ones(3)], IGNORED),
    ("ReverseSequence", lambda v: [ones(3, 2), np.int64([1, v])], {}),
    ("RNN", recurrent(1), {"hidden_size": 1}),
    ("GRU", recurrent(3), {"hidden_size": 1}),
    ("LSTM", recurrent(4), {"hidden_size": 1}),
    ("RoiAlign", lambda v: [ones(2, 1, 4, 4), ones(1, 4), np.int64([v])], {"sampling_ratio": 1}),
    ("MaxUnpool", lambda v: [ones(1, 1, 2), np.int64([[[0, v]]])], {"kernel_shape": [2]}),
    ("Dropout", lambda v: [ones(2), np.array(v / 4, np.float32)], {}),
    ("Div", lambda v: [np.int32([7]), np.int32([v])], {}),
    ("Div", lambda v: [ones(1), np.float32([v])], {}),
    ("Mod", lambda v: [np.int64([7]), np.int64([v])], {}),
    ("Mod", lambda v: [np.int8([7]), np.int8([v])], {"fmod": 1}),
    ("TensorScatter", lambda v: [ones(1, 3, 1), ones(1, 2, 1), np.int64([v])], {}),
    (
        "TensorScatter",
        lambda v: [ones(1, 3, 1), ones(1, 2, 1), np.int64([v])],
        {"mode": "circular"},
    ),
    ("RotaryEmbedding", lambda v: [ones(1, 1, 1, 2), ones(3, 1), ones(3, 1), np.int64([[v]])], {}),
    ("Attention", lambda v: [*[ones(1, 1, 2, 2)] * 3, None, None, None, np.int64([v])], {}),
]


def fails(call, kind):
    try:
        call()
    except kind:
        return True
    return False


@pytest.mark.parametrize(("kind", "inputs_for", "attributes"), CASES)
def test_it_fails_where_onnx_runtime_does(kind, inputs_for, attributes):
    is_new = kind in ("TensorScatter", "RotaryEmbedding", "Attention")
    model = node_model(kind, inputs_for(1), 24 if is_new else 21, **attributes)
    run = xlapy.compile(from_onnx(model), "reference")
    ours, theirs = [], []
    for value in range(-5, 7):
        inputs = [each for each in inputs_for(value) if each is not None]
        ours += [value] * fails(lambda x=inputs: run(*x), xlapy.XlapyError)
        theirs += [value] * fails(lambda x=inputs: by_onnx_runtime(model, x), Exception)
    assert ours == theirs and 1 not in ours
