import numpy as np
import pytest

import xlapy
from xlapy import XlapyError
from xlapy.ir import BF16, F32, F64, I8, I32, Builder, ops
from xlapy.ir.ops.packed import unpack_bits
from xlapy.passes.lowering import packed as packed_lowering
from xlapy.quantize import measuring, packed_layers, quantize
from xlapy.quantize.matrices import pack_matrix

RANDOM = np.random.default_rng(0)
TABLE, MIX = (RANDOM.normal(size=x).astype(np.float32) for x in ((50, 70), (70, 70)))
IDS = RANDOM.integers(0, 50, (6, 9), np.int32)


def tied_model():
    """The scores' weights are a transposed copy of the embedding, as exporters write them."""
    build = Builder()
    ids = build.input(("batch", "seq"), I32, "ids")
    rows = build.apply(ops.Gather((2,), (0,), (), (), (0,), 2, (1, 70)), build.constant(TABLE), ids)

    def times(x, weights):
        return build.apply(ops.DotGeneral((), (), (2,), (0,), F32), x, build.constant(weights))

    return build.module(times(times(rows, MIX), TABLE.T.copy()))


def dense(weights, rows=5):
    build = Builder()
    x = build.input((rows, len(weights)), weights.dtype, "x")
    return build.module(build.matmul(x, build.constant(weights)))


def error(actual, expected):
    actual, expected = (np.asarray(x).astype(np.float64) for x in (actual, expected))
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"dynamic": True}, 0.02),
        ({"weights": "int4"}, 0.1),
        ({"weights": "int4", "dynamic": True}, 0.1),
    ],
    ids=str,
)
def test_the_file_keeps_open_sizes_and_one_copy_of_a_tied_table(
    options, limit, tmp_path, monkeypatch
):
    calls = []
    monkeypatch.setattr(packed_layers, "pack_matrix", lambda *x: calls.append(x) or pack_matrix(*x))
    result = quantize(tied_model(), **options)
    result.save(tmp_path / "m.xgraph")
    loaded = xlapy.load(tmp_path / "m.xgraph")
    assert str(loaded.signature) == "(ids: i32[?,?]) -> (f32[?,?,50])"
    run = xlapy.compile(loaded, fallback=False)
    for ids in (IDS[:2, :3], IDS, IDS[:5, :8]):
        assert error(run(ids)[0], TABLE[ids] @ MIX @ TABLE.T) < limit
    assert run.compilations == 2 and len(calls) == 2
    assert [x.bits for x in result.report.layers] == [8, 4 if "weights" in options else 8, 8]
    assert result.report.quantized_bytes < 0.25 * result.report.float_bytes
    assert "not measured" in str(result.report)


@pytest.mark.parametrize(
    ("backend", "weights"),
    [("npu", "int8"), ("cuda:mode=emulate", "int8"), ("dsp", "int8"), ("dsp", "int4")],
)
def test_dynamic_is_an_integer_product_on_other_backends(backend, weights, monkeypatch):
    monkeypatch.setattr(packed_lowering, "_MAX_PARTIAL_SUMS", 700)
    x = RANDOM.normal(size=(5, 70)).astype(np.float32) * np.float32(
        [[1], [1e-20], [1e20], [0], [1]]
    )
    model = quantize(
        dense(MIX), dynamic=True, weights=weights, group_size=32, backend=backend
    ).model
    run = xlapy.compile(model, backend, fallback=False)
    dots = [node for node in run.stages().lowered.walk() if isinstance(node.op, ops.DotGeneral)]
    assert dots and all(node.elements <= {I8, I32} for node in dots)
    actual, expected = (np.asarray(each(x)[0]) for each in (run, xlapy.compile(model, "reference")))
    assert not actual[3].any() and max(error(actual[at], expected[at]) for at in (0, 1, 2)) < 0.02


@pytest.mark.parametrize("element", [F32, BF16, F64], ids=str)
@pytest.mark.parametrize("side", [0, 1])
def test_any_axes_on_either_side(element, side):
    build, weights = Builder(), RANDOM.normal(size=(3, 5, 2, 9))
    x = build.input((9, 4, 5), element)
    pairs = [(x, (2, 0)), (build.constant(weights, element), (1, 3))][:: 1 if side else -1]
    (left, left_axes), (right, right_axes) = pairs
    model = build.module(
        build.apply(ops.DotGeneral((), (), left_axes, right_axes, element), left, right)
    )
    given = RANDOM.normal(size=x.shape).astype(element.dtype)
    runs = (xlapy.compile(x, "reference") for x in (quantize(model, weights="int8").model, model))
    assert 0 < error(*[run(given)[0] for run in runs]) < 0.01


def test_weights_that_a_loop_captures_are_quantized_and_its_state_is_not():
    text = f"""func.func @main(%x: tensor<2x70xf32>) -> tensor<2x70xf32> {{
      %w = stablehlo.constant dense<"0x{MIX.tobytes().hex()}"> : tensor<70x70xf32>
      %one = stablehlo.constant dense<1> : tensor<i32>
      %r:3 = stablehlo.while(%i = %one, %y = %x, %v = %w)
        : tensor<i32>, tensor<2x70xf32>, tensor<70x70xf32>
      cond {{
        %end = stablehlo.constant dense<3> : tensor<i32>
        %go = stablehlo.compare LT, %i, %end : (tensor<i32>, tensor<i32>) -> tensor<i1>
        stablehlo.return %go : tensor<i1>
      }} do {{
        %j = stablehlo.add %i, %one : tensor<i32>
        %a = stablehlo.dot %y, %w : (tensor<2x70xf32>, tensor<70x70xf32>) -> tensor<2x70xf32>
        %b = stablehlo.dot %a, %v : (tensor<2x70xf32>, tensor<70x70xf32>) -> tensor<2x70xf32>
        %u = stablehlo.negate %v : tensor<70x70xf32>
        stablehlo.return %j, %b, %u : tensor<i32>, tensor<2x70xf32>, tensor<70x70xf32>
      }}
      %z = stablehlo.dot %r#1, %w : (tensor<2x70xf32>, tensor<70x70xf32>) -> tensor<2x70xf32>
      return %z : tensor<2x70xf32>
    }}"""
    report = quantize(xlapy.parse(text), TABLE[:2], dynamic=True).report
    assert [x.bits for x in report.layers] == [8, 8] and 0 < report.outputs[0].relative_error < 0.03


def test_the_search_beats_scaling_by_the_largest_weight():
    weights = RANDOM.normal(size=(900, 100)).astype(np.float32)
    weights[0], weights[1], weights[2] = 0, weights[1] * 1e-30, 0.25
    made = pack_matrix(weights, 4, 32)
    restored = (unpack_bits(made.packed, 4) - 8.0) * made.scales.repeat(32, 1)
    assert error(restored[:, :100], weights) == pytest.approx(made.relative_error, rel=1e-3)
    assert not restored[0].any() and error(restored[1, :100], weights[1]) < 0.12
    groups = np.pad(weights[3:], ((0, 0), (0, 28))).reshape(-1, 32)
    steps = np.take_along_axis(groups, abs(groups).argmax(1)[:, None], 1) / -8
    assert made.relative_error < 0.97 * error(np.rint(groups / steps).clip(-8, 7) * steps, groups)


@pytest.mark.parametrize("options", [{}, {"weights": "int4"}], ids=str)
def test_scores_that_disagree_get_a_warning_though_the_cosine_is_high(options, monkeypatch):
    monkeypatch.setattr(measuring, "_TALLIED_AT_ONCE", 200)
    rows, alike = abs(RANDOM.normal(size=(40, 70))).astype(np.float32), 1 + MIX / 300
    result = quantize(dense(alike), rows, **options)
    (output,), run = result.report.outputs, xlapy.compile(result.model)
    picks = np.concatenate([np.asarray(run(x)[0]).argmax(1) for x in np.split(rows, 8)])
    assert output.top1_agreement == pytest.approx(np.mean(picks == (rows @ alike).argmax(1)))
    assert output.cosine > 0.99 and "warning: if output 0 holds scores" in str(result.report)
    assert not quantize(dense(MIX), rows, weights="int8").report.warnings


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        (MIX, {"weights": "int3"}, "one of int8, int4, not 'int3'"),
        (MIX, {"weight": "int4"}, "no option 'weight'"),
        (MIX, {"dynamic": "no"}, "dynamic must be one of"),
        (MIX, {"dynamic": True, "bits": 16}, "leave out bits"),
        (MIX, {"dynamic": True, "group_size": 7}, "multiple of 4"),
        (MIX, {"group_size": 8}, "needs dynamic"),
        (MIX, {"dynamic": True, "keep_float": ["nothing"]}, "no op or node matches"),
        (MIX, {"dynamic": True, "keep_float": ["dot_*"]}, "nothing to quantize.*on request"),
        (MIX * np.nan, {"dynamic": True}, "nothing to quantize.*not finite"),
        (MIX[:1], {"dynamic": True}, "nothing to quantize.*no smaller"),
        (IDS, {"dynamic": True}, "nothing to quantize: no float product"),
    ],
)
def test_refusals(weights, options, message):
    with pytest.raises(XlapyError, match=message):
        quantize(dense(weights), **options)
