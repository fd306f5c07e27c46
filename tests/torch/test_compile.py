"""`torch.compile(backend="xlapy")`: weights, layouts, sizes, fallback and errors."""

import copy
import logging
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import xlapy
import xlapy_torch
from xlapy.runtime.device import Device
from xlapy_torch import FallbackWarning

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, dynamic=None, **options):
    options = {"fallback": False, **options}
    return torch.compile(
        function, backend="xlapy", fullgraph=True, dynamic=dynamic, options=options
    )


def small_network():
    return nn.Sequential(nn.Linear(40, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Linear(48, 3)).eval()


@torch.library.custom_op("xlapy_tests::cube", mutates_args=())
def cube(x: torch.Tensor, scale: int) -> torch.Tensor:
    if scale < 0:
        raise ZeroDivisionError("no negative scale")
    return x**3 * scale


@torch.library.custom_op("xlapy_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


@torch.library.custom_op("xlapy_tests::count_into", mutates_args=("x",))
def count_into(x: torch.Tensor) -> None:
    x.copy_(torch.arange(x.numel()).reshape(x.shape))


cube.register_fake(lambda x, scale: torch.empty_like(x))
twice.register_fake(torch.empty_like)


def fused_step(model):
    for each in model.parameters():
        each.grad = torch.ones_like(each)
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def write_through_numpy(model):
    model[0].weight.detach().numpy()[3, 5] += 10


CHANGES = [
    lambda model: model[0].weight.data.add_(1),
    lambda model: model[3].weight.data[0, 0].fill_(5),
    lambda model: setattr(model[3].bias, "data", torch.randn(3)),
    lambda model: model[1].running_mean.add_(1),
    lambda model: model.load_state_dict(small_network().state_dict()),
    fused_step,
    write_through_numpy,
    write_through_numpy,
]


@pytest.mark.parametrize("backend", ["cpu", "npu"])
@torch.no_grad()
def test_weights_are_never_stale(backend):
    model, x = small_network(), torch.randn(4, 40)
    run = compiled(model, backend=backend)
    assert_close(run(x), model(x))
    before = xlapy_torch.compilations()
    for change in CHANGES:
        change(model)
        assert_close(run(x), model(x), rtol=1e-5, atol=1e-4)
    assert xlapy_torch.compilations() == before + 1


@torch.no_grad()
def test_a_write_through_data_alone_is_seen_by_two_compiled_graphs():
    layer, x = nn.Linear(40, 40), torch.randn(4, 40)
    runs = [compiled(lambda x: layer(x)), compiled(lambda x: layer(x) + 0)]
    for _ in range(2):
        for run in runs:
            assert_close(run(x), layer(x))
        layer.weight.data[7, 7] += 1


@torch.no_grad()
def test_weights_that_are_mapped_from_a_file_are_compiled_in_and_watched(tmp_path, caplog):
    layer, x = nn.Linear(64, 64), torch.randn(4, 64)
    save_file(layer.state_dict(), tmp_path / "weights")
    layer.load_state_dict(load_file(tmp_path / "weights"), assign=True)
    run = compiled(layer)
    with caplog.at_level(logging.INFO, "xlapy.torch"):
        for _ in range(3):
            assert_close(run(x), layer(x))
            assert_close(run(x), layer(x))
            layer.weight.data[40, 7] += 1
    assert [len(each.args[1].inputs) for each in caplog.records] == [1, 3]


@torch.no_grad()
def test_weights_that_settle_are_compiled_in_again(caplog):
    model, x = small_network(), torch.randn(4, 40)
    run = compiled(model)
    with caplog.at_level(logging.INFO, "xlapy.torch"):
        run(x)
        model[0].weight.mul_(2)
        for _ in range(101):
            result = run(x)
    assert_close(result, model(x))
    assert [len(each.args[1].inputs) for each in caplog.records] == [1, 9, 1]


def test_weights_are_uploaded_once_for_each_value(monkeypatch):
    layer, x = nn.Linear(40, 24, bias=False), torch.randn(4, 40, requires_grad=True)
    uploads, put = [], Device.put
    monkeypatch.setattr(Device, "put", lambda *given: uploads.append(given[1].shape) or put(*given))
    run = compiled(layer, backend="npu")
    for _ in range(2):
        for _ in range(2):
            run(x).sum().backward()
        layer.weight.data.add_(1)
    assert uploads.count((24, 40)) == 2


def test_tensors_cross_with_no_copy_and_keep_their_layout(monkeypatch):
    seen, call = [], xlapy.CompiledModel.__call__

    def spy(model, *arrays):
        seen.append((arrays, call(model, *arrays)))
        return seen[-1][1]

    monkeypatch.setattr(xlapy.CompiledModel, "__call__", spy)
    x = torch.randn(2, 3, 4, 5, dtype=torch.bfloat16).to(memory_format=torch.channels_last)
    y = compiled(lambda x: x * 2)(x)
    (((given,), (made,)),) = seen
    assert (given.ctypes.data, np.asarray(made).ctypes.data) == (x.data_ptr(), y.data_ptr())
    assert_close(y, x * 2, check_stride=True)


def test_any_layout_works():
    base = torch.randn(6, 8)
    given = [base.t(), base[1::2, 2:], base[0].expand(3, 8), base[:0], base[2, 3]]
    given.append(torch.randn(3, dtype=torch.complex64).conj())

    def function(*tensors):
        return [each + 1 for each in tensors], tensors[0].t(), tensors[1]

    assert_close(compiled(function)(*given), function(*given))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_results_that_are_views_share_memory_as_in_eager(requires_grad):
    def function(x, at):
        y = x * 2
        return x[at % 3], y[at % 3 :], y.t(), *y.unbind()

    run, x = compiled(function, dynamic=True), torch.randn(4, 5, requires_grad=requires_grad)
    for at in (4, -4):
        ours, theirs = run(x, at), function(x, at)
        assert [x.storage_offset() for x in ours] == [x.storage_offset() for x in theirs]
        for results in (ours, theirs):
            results[2].data.add_(1)
        assert_close(ours, theirs)


def test_an_optimisers_step_compiles():
    layers = [nn.Linear(4, 4)]
    layers.append(copy.deepcopy(layers[0]))
    ours, theirs = (torch.optim.AdamW(each.parameters(), lr=0.1).step for each in layers)
    ours = torch.compile(ours, backend="xlapy", options={"fallback": False})
    for x in torch.randn(3, 2, 4):
        for layer, step in zip(layers, (ours, theirs)):
            layer(x).square().sum().backward()
            step()
    assert_close(layers[0].weight, layers[1].weight)


def test_inputs_and_buffers_are_written_to():
    model, x = small_network().train(), torch.randn(8, 40)
    twin, y = copy.deepcopy(model), x.clone()

    def step(model, x):
        x[0].mul_(2)
        return model(x)

    result = compiled(step)(model, x)
    assert_close((result.relu_(), x), (step(twin, y).relu_(), y))
    assert_close(model.state_dict(), twin.state_dict())


def test_lengths_share_programs_forward_and_backward():
    layer = nn.Linear(8, 8)

    def loss(x, skipped):
        return (layer(x[:, skipped:]).flatten(0, 1).softmax(0) * x.shape[1] ** 0.5).square().mean()

    run, counts = compiled(loss, dynamic=True), []
    for length, skipped in [(9, 2), (12, 3), (11, 4), (15, 2), (13, 5)]:
        x = torch.randn(3, length, 8, requires_grad=True)
        ours, theirs = run(x, skipped), loss(x, skipped)
        assert_close(*[(y, torch.autograd.grad(y, [x, layer.weight])) for y in (ours, theirs)])
        counts.append(xlapy_torch.compilations())
    assert counts[1] == counts[-1]


def test_a_float_that_changes_needs_no_f64_on_the_device():
    run, x = compiled(lambda x, scale: x * scale, backend="npu:f64=off"), torch.randn(4)
    for scale in (0.5, 0.25, 3.0):
        assert_close(run(x, scale), x * scale)


def test_autocast():
    model, x = small_network(), torch.randn(4, 40)
    with torch.autocast("cpu"):
        ours, theirs = compiled(model)(x), model(x)
    assert ours.dtype == torch.bfloat16
    gradients = [torch.autograd.grad(y.float().sum(), model[0].weight) for y in (ours, theirs)]
    assert_close((ours, gradients[0]), (theirs, gradients[1]), rtol=2e-2, atol=1e-2)


def test_noise_follows_the_seed():
    run, x = compiled(lambda x: nn.functional.dropout(x, 0.5)), torch.ones(1000)
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws += [run(x), run(x)]
    assert torch.equal(draws[0], draws[2]) and torch.equal(draws[1], draws[3])
    assert not (torch.equal(draws[0], draws[1]) or torch.equal(draws[0], draws[4]))


def test_an_op_that_we_lack_runs_in_pytorch_with_one_warning():
    def function(x, scale):
        for _ in range(2):
            x = cube(x.sin(), scale)
        return x

    run, x = compiled(function, fallback=True), torch.randn(5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for scale in (2, 3, 4):
            assert_close(run(x, scale), function(x, scale))
    (warning,) = [each for each in caught if each.category is FallbackWarning]
    line = function.__code__.co_firstlineno + 2
    assert f"xlapy_tests.cube.default at {__file__}:{line} runs in PyTorch" in str(warning.message)
    with pytest.raises(ZeroDivisionError, match="no negative scale"):
        run(x, -2)


@pytest.mark.parametrize("view", [torch.t, lambda x: x[1:, 2:]], ids=["transposed", "gaps"])
def test_an_op_that_we_lack_may_write_to_a_part_of_any_tensor(view, monkeypatch):
    def function(x):
        count_into(x[1])
        return x + 1

    monkeypatch.setattr("xlapy_torch.fallback._warned", set())
    ours, theirs = torch.zeros(4, 5), torch.zeros(4, 5)
    with pytest.warns(FallbackWarning, match="xlapy_tests.count_into"):
        result = compiled(function, fallback=True)(view(ours))
    assert_close((result, ours), (function(view(theirs)), theirs))


def test_with_no_fallback_one_error_lists_the_ops():
    def function(x):
        torch.ops.aten._print("an effect")
        count_into(x)
        return twice(cube(x, 1))

    with pytest.raises(Exception, match=r"(?s)_print.*count_into.*cube.*twice.*test_compile\.py"):
        compiled(function)(torch.ones(2))


def test_a_nested_tensor_stays_with_pytorch():
    x = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=torch.jagged)
    with pytest.warns(FallbackWarning, match="nested"):
        assert_close(compiled(lambda x: x * 2, fallback=True)(x).values(), x.values() * 2)


def test_tensors_that_have_no_memory():
    x = torch.ones(3, requires_grad=True)
    compiled(lambda x: x.sin())(x).sgn().sum().backward()
    assert_close(x.grad, torch.zeros(3))
    with pytest.warns(FallbackWarning, match="'meta' has no data"):
        assert compiled(lambda x: x + 1, fallback=True)(torch.ones(3, device="meta")).is_meta


def test_a_graph_with_a_type_that_we_lack_runs_in_pytorch():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        x = torch.ones(3, dtype=torch.complex32)
    with pytest.warns(FallbackWarning, match="all of the inference graph.*complex32"):
        assert_close(compiled(lambda x: x + x, fallback=True)(x), x + x)


def test_what_the_backend_declines_is_reported():
    x = torch.ones(3, dtype=torch.float64)
    with pytest.warns(FallbackWarning, match=r"test_compile\.py:\d+ runs on cpu"):
        assert_close(compiled(lambda x: x.exp(), backend="npu:f64=off", fallback=True)(x), x.exp())


def test_an_index_out_of_range_raises_and_names_the_line():
    table = nn.Embedding(4, 2)
    run = compiled(lambda ids: table(ids))
    with pytest.raises(IndexError, match=r"test_compile\.py:\d+.*but got 4"):
        run(torch.tensor([1, 4]))
    assert_close(run(torch.tensor([1, 3])), table.weight[[1, 3]])


def test_a_misspelt_option_is_refused():
    with pytest.raises(Exception, match=r"no option 'backnd'.*backend"):
        compiled(lambda x: x + 1, backnd="npu")(torch.ones(1))


def test_importing_either_package_leaves_the_other_alone():
    for first, other in (("torch", "xlapy"), ("xlapy", "torch")):
        script = f"import sys, {first}; sys.exit(any(x.startswith({other!r}) for x in sys.modules))"
        subprocess.run([sys.executable, "-c", script], check=True)
