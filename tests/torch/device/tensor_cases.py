"""Views, writes, copies, storage and errors on the device."""

import contextlib
import copy
import io
import itertools
import pickle
import random
import signal
import sys
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import xlapy
import xlapy_torch
from tests.support.backends import all_but, host_backend
from tests.torch.device.support import BACKEND, agree, compiles, noise, on_cpu, on_device  # noqa: F401
from xlapy.ir import ops
from xlapy_torch.device import programs, recording


def random_view(x, rng):
    for _ in range(rng.randint(1, 3)):
        axis = rng.randrange(x.ndim)
        start = rng.randrange(x.shape[axis])
        x = rng.choice([
            x.transpose(0, axis),
            x.narrow(axis, start, rng.randint(1, x.shape[axis] - start)),
            x.movedim(axis, 0)[start :: rng.randint(1, 3)],
            x.select(axis, start).unsqueeze(0),
            x.view(-1) if x.is_contiguous() else x,
            x.diagonal() if x.ndim > 1 else x,
        ])  # fmt: skip
    return x


def test_random_views_are_read_and_written():
    def run(device):
        rng, seen = random.Random(0), []
        for _ in range(12):
            base = noise(4, 6, 5, device=device).permute(rng.sample(range(3), 3)) * 2
            for _ in range(2):
                random_view(base, rng).mul_(3)
                seen.append(random_view(base, rng) + 1)
            seen += [base, random_view(base, rng)]
        return seen

    agree(run)


def test_views_that_overlap_repeat_or_have_another_type():
    def run(device):
        x = noise(12, device=device)
        windows, strided = x.unfold(0, 4, 2), x.as_strided((3, 3), (1, 2), 1)
        seen = [windows + 0, strided.sum(0), x.expand(2, 12) * 2, x.view(torch.int32) >> 23]
        x[1:] = x[:-1].clone()
        x.view(torch.int16)[1] = 0x4000
        x.view(torch.uint8)[8:16].view(torch.float64).fill_(1.5)
        x.view(torch.bool)[17] = True
        x[8].expand(3).fill_(7)
        z = torch.view_as_complex(noise(3, 2, device=device))
        z.imag.mul_(2)
        z.conj()[0] = 1 + 2j
        z.conj()[:1].view(1, 1).addmm_(z[1:].view(1, 2), z[1:].view(2, 1))
        return seen, x, windows, z, z.conj(), z.conj() * z, z.conj().imag, z.conj() @ z

    agree(run)


def test_out_resize_set_and_factories():
    def run(device):
        x, out = noise(2, 3, device=device), torch.empty(0, device=device)
        torch.add(x, 2, alpha=3, out=out)
        values, places = (
            torch.empty(4, device=device),
            torch.empty(0, dtype=torch.long, device=device),
        )
        torch.max(x, 1, out=(values.zero_()[1:3], places))
        grown = x.clone()
        row = grown[1]
        grown.resize_(4, 3)[2:] = 5
        row.neg_()
        shared = torch.empty(0, device=device).set_(x)
        shared.t_()[0] += 1
        made = [
            torch.arange(3, 11, 2, device=device), torch.arange(0, 1, 0.25, device=device),
            torch.eye(3, device=device), torch.full((2,), 7, device=device),
            torch.linspace(0, 1, 5, device=device), torch.tensor([[1, 2]], device=device),
            torch.tril_indices(3, 3, device=device), torch.ones(0, 3, device=device).sum(0),
        ]  # fmt: skip
        last = noise(2, 3, 2, 2, device=device).contiguous(memory_format=torch.channels_last) + 1
        return out, values, places, grown, x, made, last, last.stride(), torch.equal(x, x + 0)

    agree(run)


def test_numbers_and_cpu_tensors_promote_as_on_the_cpu():
    def run(device):
        x, n = noise(4, device=device), torch.arange(4).to(device)
        x[torch.tensor([0, 2])] = 1.5
        x[x < 0] = -0.0
        return [
            n / 2, n * 2.5, n + 2**40, n.int() - 1, 1 - x, 2 / x, (n > 1) + 1, n == 2.0, n // 2,
            x.bfloat16() * 0.3, x.double() * 0.1, x.clamp(max=0.5), n.clamp(0.5, 2), x**2,
            x * torch.tensor(0.1, dtype=torch.float64), torch.tensor(2) - n,
            x[torch.tensor([3, 1])],
            x.masked_fill(n > 2, -torch.inf), torch.where(n > 1, x, 0.0), x.lerp(x * 2, 0.25),
            x.half().add_(x, alpha=0.5), (n > 1).fill_(1), n.to(torch.uint8) + 255,
        ]  # fmt: skip

    agree(run)


def test_an_op_keeps_the_default_type_that_it_was_recorded_with():
    def run(device):
        n = torch.arange(5).to(device)
        torch.set_default_dtype(torch.float64)
        try:
            return n.cos(), n[:3].cos()[1:]
        finally:
            torch.set_default_dtype(torch.float32)

    agree(run)


def test_sizes_that_come_from_data():
    def run(device):
        x = torch.tensor([3, 0, 3, 1, 0]).to(device)
        return x.nonzero(), x[x > 0], x.unique(return_counts=True), x.repeat_interleave(x)

    agree(run)


def test_wrong_calls_raise_at_once():
    x = torch.ones(2, 3).to("xlapy")
    for call, message in [
        (lambda: x + torch.ones(2, 3), "same device"),
        (lambda: x + x.t(), "must match the size"),
        (lambda: x @ x, "cannot be multiplied"),
        (lambda: x.t() @ x.double(), "same dtype"),
        (lambda: x.long().mul_(0.5), "can't be cast"),
        (lambda: x[0].add_(x), "broadcast shape"),
        (lambda: x[0].expand(2, 3).add_(1), "expanded"),
        (lambda: torch.linalg.cholesky(-x[:1, :1]), "positive-definite"),
        (lambda: x[0].expand(2, 3).copy_(torch.ones(2, 3)), "expanded"),
        (lambda: x.byte().fill_(300), "overflow"),
        (lambda: x.half().masked_fill(x > 0, -1e9), "overflow"),
        (lambda: torch.empty(-1, device="xlapy"), "negative"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
    with pytest.raises(xlapy.XlapyError, match="no xlapy:1"):
        x.to("xlapy:1")


def test_reading_compiles_nothing():
    x = torch.randn(40, 50)
    with compiles(at_most=0):
        there = x.to("xlapy")
        assert repr(there.t()[1:]).startswith(repr(x.t()[1:])[:-1])
        assert there[3, 4].item() == x[3, 4].item()
        assert there[:, 2].tolist() == x[:, 2].tolist()
        assert f"{there[0, 0]:.3f}" == f"{x[0, 0]:.3f}"


def test_saving_loading_and_copying_keep_values_and_ties():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    model.register_buffer("mask", torch.tensor([True, False]))
    state, file = copy.deepcopy(model.state_dict()), io.BytesIO()
    with compiles(at_most=0):
        torch.save(model.to("xlapy").state_dict(), file)
        loaded = {
            place: torch.load(io.BytesIO(file.getvalue()), map_location=place)
            for place in (None, "cpu", "xlapy")
        }
        loaded["deepcopy"] = copy.deepcopy(model.state_dict())
        loaded["pickle"] = pickle.loads(pickle.dumps(model.state_dict()))
    for place, each in loaded.items():
        assert each["0.bias"].device.type == ("cpu" if place == "cpu" else "xlapy")
        assert_close(on_cpu(each), state)
        if place != "pickle":
            assert (
                each["0.weight"].data_ptr()
                == each["2.weight"].data_ptr()
                != each["0.bias"].data_ptr()
            )
    assert model.mask.untyped_storage().new().device.type == "xlapy"
    twin = copy.deepcopy(model)
    for each in twin.state_dict().values():
        each.zero_()
    assert_close(on_cpu(model.state_dict()), state)
    twin.load_state_dict(loaded["xlapy"])
    assert_close(on_cpu(twin.state_dict()), state)


def test_noise_follows_the_seed_wherever_the_recording_is_cut():
    def draw(pause):
        torch.manual_seed(3)
        first = torch.randn(2000, device="xlapy")
        pause()
        return first, torch.randn(2000, device="xlapy"), nn.functional.dropout(first)

    whole, cut = draw(lambda: None), draw(torch.xlapy.synchronize)
    assert_close(on_cpu(whole), on_cpu(cut), rtol=0, atol=0)
    first, second, dropped = on_cpu(whole)
    assert abs((first * second).mean()) < 0.1 and abs(first.std() - 1) < 0.1
    assert abs((dropped == 0).float().mean() - 0.5) < 0.1
    with torch.random.fork_rng():
        inside = torch.rand(4, device="xlapy")
    assert inside.tolist() == torch.rand(4, device="xlapy").tolist()
    given = [
        torch.rand(4, device="xlapy", generator=torch.Generator("xlapy").manual_seed(x))
        for x in (1, 1, 2)
    ]
    assert given[0].tolist() == given[1].tolist() != given[2].tolist()


def test_random_integers():
    assert set(torch.randint(2, 5, (100,), device="xlapy").tolist()) == {2, 3, 4}


def test_ctrl_c_after_a_run_has_used_up_a_tensor_loses_nothing(monkeypatch):
    x, run = torch.ones(3).to("xlapy"), programs.run_reported
    monkeypatch.setattr(
        programs, "run_reported", lambda *args: (run(*args), signal.raise_signal(signal.SIGINT))[0]
    )
    x += 1
    with pytest.raises(KeyboardInterrupt):
        torch.xlapy.synchronize()
    assert x.tolist() == [2, 2, 2]


def test_ctrl_c_while_an_op_is_recorded_leaves_the_recording_whole():
    x = torch.ones(3).to("xlapy")
    for countdown in itertools.count():
        events = itertools.count()

        def interrupt(frame, event, _, events=events, countdown=countdown):
            # Python looks for signals as a function starts, and after a built-in one.
            is_point = event in ("call", "c_return") and frame.f_code.co_name in ("add", "number")
            if is_point and frame.f_globals is vars(recording) and next(events) == countdown:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            x * 5
            sys.setprofile(None)
            break
        assert (x + 1).tolist() == [2, 2, 2]
    assert countdown > 2


def test_a_failed_check_loses_only_what_depends_on_it():
    table, total = torch.ones(4, 2).to("xlapy"), torch.zeros(2).to("xlapy")
    table.mul_(2)
    total += 1
    rows = nn.functional.embedding(torch.tensor([1, 9]).to("xlapy"), table)
    total += rows.sum(0)
    later = table + 1
    with pytest.raises(IndexError, match=r"aten\.embedding.*9"):
        later.cpu()
    assert (later[0].tolist(), table[0].tolist(), total.tolist()) == ([3, 3], [2, 2], [1, 1])
    with pytest.raises(IndexError, match=r"aten\.embedding"):
        rows + 1
    assert rows.fill_(4).tolist() == [[4, 4], [4, 4]]


library = torch.library.Library("xlapy_device_tests", "DEF")
library.define("cube(Tensor x) -> Tensor")
library.impl("cube", lambda x: x**3, "CPU")


def test_an_op_that_we_lack_runs_on_the_cpu_with_one_warning():
    x, cube = torch.tensor([2.0]).to("xlapy"), torch.ops.xlapy_device_tests.cube
    with pytest.raises(xlapy.XlapyError, match=r"cube.*tensor_cases.py:\d+ is not supported"):
        cube(x)
    xlapy_torch.use(BACKEND)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [cube(x) for _ in range(2)]
    (warning,) = caught
    assert "cube" in str(warning.message) and "tensor_cases.py:" in str(warning.message)
    assert (results[1].device.type, results[1].item()) == ("xlapy", 8)


def test_an_op_that_the_backend_lacks_loses_only_what_depends_on_it():
    xlapy_torch.use(host_backend(all_but(ops.Multiply)), fallback=False)
    x = torch.ones(2).to("xlapy")
    x += 1
    product, total = x * x, x + x
    with pytest.raises(xlapy.XlapyError, match=r"aten\.mul"):
        product.cpu()
    assert (x.tolist(), total.tolist()) == ([2, 2], [4, 4])


def test_an_op_that_the_backend_lacks_has_one_warning_which_loses_no_data_as_an_error():
    xlapy_torch.use(host_backend(all_but(ops.Multiply)))
    x = torch.full((2,), 3.0).to("xlapy")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(xlapy_torch.FallbackWarning, match=r"aten\.mul"):
            x.mul_(x).cpu()
        assert x.tolist() == [3, 3]
        assert x.mul_(x).mul_(x).tolist() == [81, 81]


def test_numbers_positions_and_sizes_that_change_stop_compiling():
    def run(device):
        data, filled, seen = noise(40, 3, device=device), torch.zeros(40, 3).to(device), []
        grown = noise(2, 3, device=device)
        for at in range(1, 20):
            filled[at : at + 2] = data[2 * at : 2 * at + 2] * (0.5 * at) + at
            grown = torch.cat([grown, data[at : at + 1]])
            weights = torch.arange(at, 2 * at + 2, device=device)
            seen.append((grown.softmax(0).t()[1:] * weights).mean(1).cpu())
        return filled, grown, seen

    with compiles(at_most=4):
        agree(run)


def test_a_loop_that_reads_nothing_is_cut_at_one_place(monkeypatch):
    monkeypatch.setattr(recording, "MAX_STEPS", 32)
    x = torch.ones(1000).to("xlapy")

    def run(count):
        for _ in range(count):
            x.copy_(x.sin().cos().sin() * 0.5 + x.abs())

    run(30)
    before = xlapy_torch.compilations(), torch.xlapy.memory_allocated()
    run(300)
    assert (xlapy_torch.compilations(), torch.xlapy.memory_allocated()) == before


def test_a_loop_of_uploads_is_cut_too(monkeypatch):
    monkeypatch.setattr(recording, "MAX_STEPS", 8)
    x = torch.zeros(2, 250).to("xlapy")
    before = torch.xlapy.memory_allocated()
    for count in range(50):
        x[1] = torch.full((250,), count)
    assert torch.xlapy.memory_allocated() - before < 10 * x.nbytes
    assert x[:, 0].tolist() == [0, 49]


def test_a_tensor_that_is_only_read_moves_to_a_new_backend_once():
    x = torch.ones(3).to("xlapy")
    xlapy_torch.use("npu")
    assert (x + 1).tolist() == [2, 2, 2]
    assert recording.memory_of(x).array.device.name == "npu"


def test_threads_share_the_recording():
    x = torch.zeros(3).to("xlapy").requires_grad_()

    def work():
        for _ in range(5):
            (x * 2).sum().backward()

    threads = [threading.Thread(target=work) for _ in range(2)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert x.grad.tolist() == [20] * 3


def test_what_pytorch_asks_of_an_accelerator():
    (batch,) = torch.utils.data.DataLoader(torch.ones(2, 3), batch_size=2, pin_memory=True)
    x = batch.to(torch.accelerator.current_accelerator(), non_blocking=True) + 1
    torch.accelerator.synchronize()
    assert (
        torch.accelerator.max_memory_allocated() >= torch.accelerator.memory_allocated() >= x.nbytes
    )
    with compiles(at_most=0):
        assert x.to("cpu", non_blocking=True).sum() == 12


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_gradient_of_a_determinant_in_either_layout(is_transposed):
    def run(device):
        a = noise(3, 3, device=device).requires_grad_()
        return torch.autograd.grad(torch.linalg.det(a.T if is_transposed else a), a)

    agree(run)
