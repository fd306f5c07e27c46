import itertools

import jax
import numpy as np
import onnx.parser
import pytest
from attrs import evolve

import xlapy
from xlapy import XlapyError
from xlapy.archive import container
from xlapy.ir import F32, TensorType
from xlapy.runtime import model_file
from xlapy.runtime.graph_file import write_graph_file

CACHE = """(float[batch, seq] new, float[batch, past] old, float[batch, total] mask)
    => (float[batch, total] y) {
  joined = Concat<axis = 1>(old, new)
  y = Mul(joined, mask)
}"""


@pytest.fixture
def saved(tmp_path):
    def save(graph, types=None):
        text = f'<ir_version: 10, opset_import: ["" : 21]> model {graph}'
        onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
        source = xlapy.load(tmp_path / "m.onnx")
        gaps = write_graph_file(source, tmp_path / "m.xgraph", types)[1]
        return source, xlapy.load(tmp_path / "m.xgraph"), gaps

    return save


def outcome(model, *shapes):
    arrays = [np.arange(np.prod(x), dtype=np.float32).reshape(x) for x in shapes]
    try:
        y = np.asarray(xlapy.compile(model, "reference")(*arrays)[0])
    except XlapyError:
        return None
    return y.shape, y.tolist()


def test_it_takes_and_refuses_the_sizes_that_its_source_does(saved):
    source, loaded, gaps = saved(CACHE)
    assert not gaps and loaded.signature == source.signature
    for batch, seq, past in itertools.product((1, 3), (1, 4), (0, 1, 20)):
        shapes = (batch, seq), (batch, past), (batch, seq + past)
        assert outcome(loaded, *shapes) == outcome(source, *shapes) is not None, shapes
    for mask in ((3, 5), (2, 6)):
        assert (
            outcome(loaded, (3, 4), (3, 2), mask) is outcome(source, (3, 4), (3, 2), mask) is None
        )


def test_it_compiles_for_capacities_as_its_source_does(saved):
    runs = [xlapy.compile(each, "reference") for each in saved(CACHE)[:2]]
    for run, past in itertools.product(runs, range(2, 14)):
        assert run(*[np.ones((2, x), np.float32) for x in (1, past, past + 1)])[0].shape[1] > past
    assert runs[1].compilations == runs[0].compilations < 4
    with pytest.raises(
        XlapyError, match=r"m\.xgraph has no graph for these sizes: it needs .*total"
    ):
        runs[1](*[np.ones((2, x), np.float32) for x in (2, 2, 7)])


def test_a_polymorphic_export_keeps_its_sizes_and_its_assertions(tmp_path):
    batch, *lengths = jax.export.symbolic_shape("b, s, p")
    types = [jax.ShapeDtypeStruct((batch, each), np.float32) for each in lengths]
    joined = jax.jit(lambda new, old: jax.numpy.concatenate([old, new], 1).cumsum(1))
    source = xlapy.parse(jax.export.export(joined)(*types).mlir_module())
    assert not write_graph_file(source, tmp_path / "m.xgraph")[1]
    loaded = xlapy.load(tmp_path / "m.xgraph")
    for shapes in (((1, 1), (1, 6)), ((3, 2), (3, 2)), ((2, 0), (2, 3)), ((2, 4), (3, 4))):
        assert outcome(loaded, *shapes) == outcome(source, *shapes), shapes


def test_a_size_that_is_needed_as_a_number_is_fixed_and_said_to_be(saved):
    graph = """(float[batch, n] x) => (float[batch, n] y) {
      shape = Shape<start = 1>(x)
      one = Constant<value = int64[1] {1}>()
      zero = Constant<value = int64[1] {0}>()
      y = Slice(x, zero, shape, one, shape)
    }"""
    with pytest.raises(XlapyError, match="needs n as a number: fix it with --shape"):
        saved(graph)
    source, loaded, gaps = saved(graph, [TensorType((1, 6), F32)])
    assert "takes only 6" in gaps[0] and str(loaded.signature.inputs[0].type) == "f32[?,6]"
    assert outcome(loaded, (3, 6)) == outcome(source, (3, 6)) is not None


def test_an_axis_that_is_open_only_in_name_is_fixed_with_no_word(saved):
    _, loaded, gaps = saved("""(float[batch, n] x) => (float[batch, 1] y) {
      w = Constant<value = float[2, 1] {1, 2}>()
      y = MatMul(x, w)
    }""")
    assert not gaps and str(loaded.signature.inputs[0].type) == "f32[?,2]"


def test_a_size_from_data_is_refused(saved, tmp_path):
    with pytest.raises(XlapyError, match="comes from data, which a graph file cannot hold"):
        saved("(float[n] x) => (int64[1, m] y) { y = NonZero(x) }")
    assert not (tmp_path / "m.xgraph").exists()


def test_damaged_and_newer_files(saved, tmp_path):
    saved(CACHE)
    data = (path := tmp_path / "m.xgraph").read_bytes()
    file = container.unpack(data, model_file._CLASSES)
    broken = (evolve(file.variants[0], graph=b'{"function": [1]}'),)
    for content, message in {
        data[:-70]: "truncated",
        container.pack(evolve(file, version=2)): "version 2: it needs a newer xlapy",
        container.pack(evolve(file, variants=())): "damaged",
        container.pack(evolve(file, variants=broken)): "its graph is damaged",
    }.items():
        path.write_bytes(content)
        with pytest.raises(XlapyError, match=message):
            xlapy.load(path).specialize([TensorType((2, x), F32) for x in (3, 4, 7)])
