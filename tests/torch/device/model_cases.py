"""Training, generation and `torch.compile` on the device."""

import os

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import xlapy
import xlapy_torch
from tests.support.backends import all_but, host_backend
from tests.torch.device.support import BACKEND, agree, compiles, noise, on_cpu, on_device  # noqa: F401
from xlapy.ir import ops
from xlapy_torch.device import program

IS_FULL = os.environ.get("XLAPY_FULL") == "1"


class Gpt(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.tokens, self.places = nn.Embedding(32, width), nn.Embedding(8, width)
        self.norm, self.mix = nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU())
        self.head = nn.Linear(width, 32, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        heads = [
            y.unflatten(2, (2, -1)).transpose(1, 2) for y in self.mix(self.norm(x)).chunk(3, 2)
        ]
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return self.head(self.mlp(x + mixed.transpose(1, 2).flatten(2))).flatten(0, 1)

    @staticmethod
    def batch():
        ids = torch.randint(32, (2, 8))
        return ids, ids.flatten() // 2


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        x = functional.max_pool2d((self.block(x) + x).relu_(), 2)
        return self.head(functional.adaptive_avg_pool2d(x, 1).flatten(1))

    @staticmethod
    def batch():
        return torch.randn(4, 4, 6, 6), torch.randint(3, (4,))


def train(kind, device, wrap=lambda model: model):
    """Fifty steps that read nothing. It gives what they leave, and the counts after each."""
    torch.manual_seed(0)
    model = kind().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 20)
    forward, losses, counts = wrap(model), [], []
    for _ in range(50):
        x, y = (each.to(device) for each in kind.batch())
        optimizer.zero_grad()
        losses.append(functional.cross_entropy(forward(x), y))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses[-1] = losses[-1].detach().cpu() if device == "cpu" else losses[-1].detach()
        counts.append(xlapy_torch.compilations())
    return on_cpu((losses, model.state_dict())), counts


def compiled(model):
    return torch.compile(model, backend="xlapy", fullgraph=True, options={"fallback": False})


TRAININGS = [(Gpt, BACKEND, False), (ResNet, "npu", False)]
TRAININGS += [
    (Gpt, "npu", False),
    (ResNet, BACKEND, False),
    (Gpt, BACKEND, True),
    (ResNet, BACKEND, True),
] * IS_FULL


@pytest.mark.parametrize(("kind", "backend", "is_compiled"), TRAININGS)
def test_training_follows_the_cpu_and_stops_compiling(kind, backend, is_compiled):
    xlapy_torch.use(backend, fallback=backend != BACKEND)
    results, counts = train(kind, "xlapy", *[compiled] * is_compiled)
    assert_close(results, train(kind, "cpu")[0], rtol=1e-3, atol=1e-4)
    assert counts[2] == counts[-1]


OPTIMIZERS = ["SGD", "RMSprop"] + IS_FULL * [
    "Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "ASGD", "LBFGS", "Muon", "NAdam", "RAdam",
    "Rprop",
]  # fmt: skip


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name):
    def run(device):
        weights = [noise(3, 4, device=device).requires_grad_() for _ in range(2)]
        has_forms = name not in ("LBFGS", "Muon")
        optimizers = [
            getattr(torch.optim, name)([x], lr=0.01, **{"foreach": foreach} if has_forms else {})
            for x, foreach in zip(weights, (False, True))
        ]
        for _ in range(4):
            for x, optimizer in zip(weights, optimizers):

                def closure(x=x):
                    x.grad = x.detach() * 2
                    return x.detach().square().sum()

                optimizer.step(closure)
        return weights

    agree(run, **{"rtol": 0, "atol": 2e-3} if name == "Muon" else {})  # It computes in bf16.


FUSED = [("AdamW", {"amsgrad": True})] + IS_FULL * [
    ("Adam", {"maximize": True}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ("Adagrad", {"lr_decay": 0.1}),
]


@pytest.mark.parametrize(("name", "options"), FUSED)
def test_a_fused_optimizer_skips_the_step_whose_scaled_gradient_overflows(name, options):
    def run(device):
        x = noise(5, device=device).requires_grad_()
        optimizer = getattr(torch.optim, name)([x], 0.1, weight_decay=0.1, fused=True, **options)
        scaler, scales = torch.amp.GradScaler(device, growth_interval=2), []
        for factor in (1.0, 3.0, torch.inf, 2.0):
            optimizer.zero_grad()
            scaler.scale(x.square().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return x, optimizer.state[x], scales

    agree(run)


def test_layers_arrive_whole_with_no_f64_and_weights_are_updated_in_place(monkeypatch):
    names, elements, build = set(), set(), program.build_step

    def spy(builder, step, *rest):
        results = build(builder, step, *rest)
        names.add(step.form.name.removeprefix("aten.").partition(".")[0])
        elements.update(str(x.element) for node in builder.nodes for x in node.results)
        return results

    monkeypatch.setattr(program, "build_step", spy)
    x = noise(1, 2, 4, 4, device="xlapy").requires_grad_()
    y = functional.conv2d(x, noise(2, 2, 1, 1, device="xlapy"))
    y = functional.rms_norm(functional.layer_norm(functional.group_norm(y, 1), [4]), [4])
    functional.scaled_dot_product_attention(y[0], y[0], y[0], y[0, 0] > 0).sum().backward()
    torch.xlapy.synchronize()
    layers = ["convolution", "native_layer_norm", "native_group_norm", "_fused_rms_norm"]
    layers.append("_scaled_dot_product_flash_attention_for_cpu")
    assert names >= {name + suffix for name in layers for suffix in ("", "_backward")}
    buffer = x.untyped_storage().memory.array.buffer
    torch.optim.AdamW([x]).step()
    assert x.untyped_storage().memory.array.buffer is buffer
    assert "f64" not in elements


def test_autocast():
    def run(device):
        layer, x = nn.Linear(4, 3).to(device), noise(2, 4, device=device)
        with torch.autocast(device, torch.bfloat16):
            y = layer(x)
            loss = functional.mse_loss(y, x[:, :3])
            joined = torch.cat([y, y]), torch.cat([y, x], 1)
        loss.backward()
        return y, loss, joined, layer.weight.grad

    agree(run, rtol=2e-2, atol=1e-2)


def test_recurrent_layers():
    def run(device):
        layers, x = (
            (nn.LSTM(2, 2).to(device), nn.GRU(2, 2).to(device)),
            noise(2, 1, 2, device=device),
        )
        y = layers[1](layers[0](x)[0])[0]
        return y, torch.autograd.grad(y.sum(), layers[0].weight_ih_l0)

    agree(run)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_a_checkpoint_has_the_same_noise_in_both_passes(wrap):
    x = torch.ones(64).to("xlapy").requires_grad_()
    y = wrap(lambda x: checkpoint(functional.dropout, x, use_reentrant=False))(x)
    y.sum().backward()
    assert x.grad.tolist() == y.tolist() != [2] * 64


def test_a_compiled_function_keeps_its_data_on_the_device(monkeypatch):
    def function(x, total):
        total += 1
        return (x.t() * total).sin(), x.shape[0] + 1

    def run(device):
        call = compiled(function) if device == "xlapy" else function
        total, seen = torch.zeros(()).to(device), []
        for rows in (3, 4, 5):
            x = noise(rows, 2, device=device).requires_grad_()
            with monkeypatch.context() as patch:
                patch.setattr("xlapy_torch.device.tensors.download", None)
                y, count = call(x[1:], total)
                y.sum().backward()
            seen += [y, y.stride(), count, x.grad]
        return seen, total

    agree(run)


def test_a_compiled_function_gives_views_and_takes_floats_with_no_f64(monkeypatch):
    def function(x, scale):
        y = x * scale
        return x[1:, 1], y[0], y.t()

    def run(device):
        call, seen = compiled(function) if device == "xlapy" else function, []
        for scale in (2.0, 3.0):
            x = noise(3, 2, device=device)
            column, row, whole = call(x, scale)
            seen += [column.add_(1), row.neg_(), whole, x]
        return seen

    types, build = set(), program.build_step

    def spy(builder, step, sizes, operands):
        types.update(str(each.element) for each in operands)
        return build(builder, step, sizes, operands)

    monkeypatch.setattr(program, "build_step", spy)
    agree(run)
    assert "f32" in types and "f64" not in types


def test_a_compiled_step_of_an_optimizer():
    def run(device):
        x = noise(7, device=device).requires_grad_()
        optimizer = torch.optim.Adam([x], lr=0.1)
        x.grad = x.detach() * 2
        wrap = torch.compile(backend="xlapy") if device == "xlapy" else lambda step: step
        wrap(optimizer.step)()
        return x

    agree(run)


def test_a_compiled_function_has_the_options_of_the_device():
    xlapy_torch.use(host_backend(all_but(ops.Multiply)), fallback=False)
    with pytest.raises(xlapy.XlapyError, match="multiply"):
        torch.compile(lambda x: x * x, backend="xlapy")(torch.ones(2).to("xlapy"))


def test_generate_stops_compiling_as_its_cache_grows():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=1, eos_token_id=None,
    )  # fmt: skip
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[1, 5, 9]])
    expected = model.generate(prompt, max_new_tokens=24, do_sample=False)
    model.to("xlapy")
    with compiles(at_most=8):
        tokens = model.generate(prompt.to("xlapy"), max_new_tokens=24, do_sample=False)
    assert tokens.tolist() == expected.tolist()
