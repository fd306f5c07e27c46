"""Layers where OpInfo's samples do not go: composites, other types, open sizes and errors."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import xlapy
from xlapy.compiler.stages import Stages
from xlapy.errors import CheckError
from xlapy.ir import ops

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture
def graphs(monkeypatch):
    """Each graph that is compiled, once it is optimized."""
    found, start = [], Stages.__init__

    def record(stages, *arguments):
        start(stages, *arguments)
        found.append(stages.optimized)

    monkeypatch.setenv("XLAPY_CACHE", "off")
    monkeypatch.setattr(Stages, "__init__", record)
    return found


def kinds_in(graph):
    return {type(node.op) for node in graph.walk()}


def compiled(function, backend="reference", **settings):
    options = {"backend": backend, "fallback": False}
    return torch.compile(function, backend="xlapy", options=options, fullgraph=True, **settings)


def with_gradients(function, inputs, parameters=()):
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    results = torch.utils._pytree.tree_leaves(function(*inputs))
    total = sum((y * torch.arange(y.numel()).cos().reshape(y.shape)).sum() for y in results)
    wanted = [x for x in (*inputs, *parameters) if x.requires_grad]
    return results, torch.autograd.grad(total, wanted)


def assert_trains(function, *inputs, run=None, parameters=(), **limits):
    ours = with_gradients(run or compiled(function), inputs, parameters)
    assert_close(ours, with_gradients(function, inputs, parameters), equal_nan=True, **limits)


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64)


def test_attention_and_its_gradient_arrive_whole_and_save_no_statistics(graphs):
    def attend(query, key, value, mask):
        query = F.layer_norm(query, (8,))
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    mask = torch.rand(2, 1, 5, 7) > 0.5
    mask[0, 0, 0] = False
    assert_trains(attend, doubles(2, 4, 5, 8), doubles(2, 2, 7, 8), doubles(2, 2, 7, 8), mask)
    forward, backward = map(kinds_in, graphs)
    assert {ops.Attention, ops.LayerNorm} <= forward and not {ops.Log, ops.DotGeneral} & forward
    assert ops.AttentionGrad in backward and ops.Attention not in backward
    assert [x.op.extras for x in graphs[0].nodes if isinstance(x.op, ops.Attention)] == [("mask",)]


def test_the_logarithmic_sum_of_attention():
    def attend(*given):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*given, 0.0, True)

    given = [torch.randn(1, 2, 5, 8) for _ in range(3)]
    assert_close(compiled(attend)(*given), attend(*given))


def small_network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, 2, 1, groups=8),
        nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 4),
    ).double()


def test_a_network_trains_through_whole_ops_on_the_cpu(graphs):
    model, x = small_network(), doubles(2, 3, 18, 18)
    twin = copy.deepcopy(model)
    ours = with_gradients(compiled(model, "cpu:threads=1"), [x], list(model.parameters()))
    assert_close(ours, with_gradients(twin, [x], list(twin.parameters())))
    assert_close(model.state_dict(), twin.state_dict())
    forward, backward = graphs
    assert ops.BatchNormTraining in kinds_in(forward)
    assert all(len(x.results) == 1 for x in forward.nodes if isinstance(x.op, ops.ReduceWindow))
    assert {ops.BatchNormGrad, ops.SelectAndScatter} <= kinds_in(backward)
    assert (2, 9, 9, 8) in [each.shape for each in backward.parameter_types]


def test_inference_folds_batch_norm_and_keeps_rms_norm_whole(graphs):
    model, x = nn.Sequential(small_network(), nn.RMSNorm(4).double()).eval(), doubles(2, 3, 9, 9)
    model[0][1].running_var.uniform_(1, 2)
    with torch.no_grad():
        assert_close(compiled(model)(x), model(x))
    assert ops.RmsNorm in kinds_in(graphs[0]) and ops.BatchNormInference not in kinds_in(graphs[0])


def test_rms_norm_is_whole_in_training(graphs):
    assert_trains(lambda x, gain: F.rms_norm(x, (8,), gain), doubles(3, 8), doubles(8))
    assert ops.RmsNorm in kinds_in(graphs[0])


def test_the_open_size_of_an_image_may_be_saved_for_the_gradient():
    def model(x, weight):
        y = F.conv2d(x, weight, stride=2)
        return y.flatten(2) * (y.shape[2] / y.shape[3])

    assert_trains(
        model, doubles(1, 1, 7, 9), doubles(2, 1, 1, 1), run=compiled(model, dynamic=True)
    )


def test_open_sizes_stay_open_in_training(graphs):
    convolution, linear = nn.Conv1d(4, 8, 3, 2, 1).double(), nn.Linear(8, 8).double()
    parameters = [*convolution.parameters(), *linear.parameters()]

    def model(x):
        y = F.avg_pool1d(F.batch_norm(convolution(x), None, None, training=True), 2)
        y = F.interpolate(y, scale_factor=2, mode="linear").transpose(1, 2)
        heads = F.layer_norm(linear(y), (8,)).unflatten(2, (2, 4)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    run, counts = compiled(model, dynamic=True), []
    for batch, length in ((3, 20), (5, 27), (6, 22), (7, 30), (6, 29), (5, 24)):
        assert_trains(model, doubles(batch, 4, length), run=run, parameters=parameters)
        counts.append(len(graphs))
    assert counts[-1] == counts[2]


def test_products_of_other_types():
    def products(a, b, small, z, addend):
        half, wide = a.bfloat16(), small.long()
        return (
            torch.addmm(addend, a, b, beta=0, alpha=2),
            torch.addmm(half[0, :8], half, b.bfloat16()),
            torch._int_mm(small, small.T),
            torch.baddbmm(wide[:1, :1], wide[None], wide.T[None], beta=3),
            torch.vdot(z, z.flip(0)),
            a[:, :0] @ b[:0],
        )

    small = torch.randint(-128, 128, (24, 32), dtype=torch.int8)
    z, addend = torch.randn(5, dtype=torch.complex64), torch.full((8,), math.nan)
    given = torch.rand(4, 2000), torch.rand(2000, 8), small, z, addend
    assert_close(compiled(products)(*given), products(*given))


def test_grouped_products_and_their_gradients():
    def experts(x, weights, ends):
        return torch._grouped_mm(x, weights.transpose(1, 2), ends)

    x, weights = (torch.randint(-2, 3, shape).bfloat16() for shape in ((40, 8), (4, 16, 8)))
    ends = torch.tensor([3, 3, 36, 40], dtype=torch.int32)
    assert_trains(experts, x, weights, ends, run=compiled(experts, "cpu:threads=1"))


def test_the_fused_layers_of_transformers():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    heads, x, hidden = layer.self_attn, torch.randn(2, 5, 8), torch.rand(2, 5) > 0.7
    inner = heads.in_proj_weight, heads.in_proj_bias, *heads.out_proj.parameters()
    modules = layer.norm1, layer.norm2, layer.linear1, layer.linear2
    outer = [weight for each in modules for weight in each.parameters()]
    aten = torch.ops.aten

    def fused(x, hidden):
        return [
            aten._native_multi_head_attention(x, x, x, 8, 2, *inner, hidden, True, True, 1),
            *[
                aten._transformer_encoder_layer_fwd(x, 8, 2, *inner, flag, flag, 1e-5, *outer)
                for flag in (False, True)
            ],
        ]

    with torch.no_grad():
        assert_close(compiled(fused)(x, hidden), fused(x, hidden))


@pytest.mark.parametrize("has_biases", [True, False])
def test_an_lstm_layer_is_a_loop(has_biases, graphs):
    def layer(x, weight, recurrence, hidden, cell, *biases):
        biases = biases or (torch.zeros_like(weight), torch.zeros_like(recurrence))
        settings = has_biases, [], 2, 3, 1, has_biases, False, False, True
        given = x, weight, recurrence, *biases, hidden, cell
        return torch.ops.aten.mkldnn_rnn_layer(*given, *settings)[:3]

    shapes = [(6, 2, 4), (12, 4), (12, 3), (2, 3), (2, 3), *[(12,), (12,)] * has_biases]
    assert_trains(layer, *map(torch.randn, shapes))
    assert all(ops.While in kinds_in(each) for each in graphs)


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_exported_recurrent_layers_are_loops(graphs):
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2, batch_first=True)
            self.gru, self.rnn = nn.GRU(3, 4, 2), nn.RNN(3, 4, nonlinearity="relu", bias=False)

        def forward(self, x):
            return self.lstm(x), self.gru(x), self.rnn(x)

    model, x = Layers().double().eval(), doubles(6, 7, 3)
    results = xlapy.compile(torch.export.export(model, (x,)), "reference")(x.numpy())
    expected = torch.utils._pytree.tree_leaves(model(x))
    assert_close([torch.tensor(each.numpy()) for each in results], expected)
    assert sum(isinstance(node.op, ops.While) for node in graphs[0].nodes) == 7


def test_pools_pick_as_eager_does_among_ties_and_nans():
    def pools(x):
        return (
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.max_pool2d(x, 2, 1, dilation=2),
            F.adaptive_max_pool2d(x, (3, 4)),
            F.fractional_max_pool2d(x, 2, (4, 5), _random_samples=samples),
        )

    x, samples = torch.randint(3, (1, 2, 8, 9)).float(), torch.rand(1, 2, 2)
    x[0, 0, 2:4, 3], x[0, 1, :3] = math.nan, -math.inf
    assert_trains(pools, x)


def test_layers_that_opinfo_lacks():
    def layers(x, weight, length):
        return (
            F.interpolate(x, (4, 13), mode="lanczos", antialias=True),
            torch._weight_norm(weight, length, 0),
            torch.conv_tbc(x[0], weight, length.flatten(), 1),
        )

    assert_trains(layers, doubles(1, 4, 9, 5), doubles(3, 5, 3), doubles(3, 1, 1))


def test_bytes_are_resized_in_fixed_point():
    def resize(x):
        forms = ("bilinear", True), ("bicubic", True), ("bilinear", False), ("nearest", False)
        return [F.interpolate(x, (7, 25), mode=mode, antialias=smooth) for mode, smooth in forms]

    x = torch.randint(256, (1, 3, 20, 11), dtype=torch.uint8)
    assert_close(compiled(resize)(x), resize(x), atol=0, rtol=0)


def test_ctc_with_repeated_labels_and_impossible_targets():
    def losses(x, targets):
        lengths = [7, 5, 4, 3], [3, 2, 3, 0]
        chances, settings = x.log_softmax(2), {"reduction": "none", "zero_infinity": True}
        joined = torch.cat([targets[0], targets[1, :2], targets[2]])
        return (
            F.ctc_loss(chances, targets, *lengths, **settings),
            F.ctc_loss(chances, joined, *lengths, **settings),
        )

    targets = torch.tensor([[1, 1, 2], [3, 2, 9], [2, 2, 2], [0, 0, 0]])
    assert_trains(losses, doubles(7, 4, 4), targets)


@pytest.mark.parametrize(
    ("loss", "target", "message"),
    [
        (F.cross_entropy, [-100, 3], "a target class must be from 0 to 2"),
        (F.multi_margin_loss, [0, -1], "must be from 0 to 2"),
        (F.multilabel_margin_loss, [[0, -1, 0], [3, 0, 0]], "but got 3"),
        (F.binary_cross_entropy, [[0, 1, 2.0]] * 2, "a target must be from 0 to 1"),
    ],
)
def test_a_bad_target_raises(loss, target, message):
    with pytest.raises(CheckError, match=message):
        compiled(lambda *given: loss(*given))(torch.rand(2, 3), torch.tensor(target))
