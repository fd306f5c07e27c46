"""Elementwise ops and reductions where OpInfo's f32 samples do not go: types, edges and errors."""

import math

import numpy as np
import pytest
import torch
from torch import special
from torch.nn import functional
from torch.testing import assert_close

import xlapy
import xlapy_torch
from xlapy.errors import CheckError
from xlapy.importers.aten.capture import capture
from xlapy.importers.aten.elements import array_of, tensor_of
from xlapy.importers.aten.translation import declared_type, input_for, model_from, results_of
from xlapy.importers.model import Signature

pytestmark = pytest.mark.integration

EDGES = torch.tensor([0, -0.0, 1, -1, 0.1, 2.5, -7, math.inf, -math.inf, math.nan])


def model_of(function, *inputs):
    mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
    graph = capture(function, list(map(mode.from_tensor, inputs)))
    signature = Signature(
        tuple(input_for(x, f"x{at}") for at, x in enumerate(inputs)),
        tuple(declared_type(each.meta["val"]) for each in results_of(graph)),
    )
    return model_from("test", signature, lambda translator, *given: translator.run(graph, given))


def run(function, *inputs):
    """`function` gives a flat list."""
    program = xlapy.compile(model_of(function, *inputs), "cpu:threads=1")
    return [tensor_of(np.array(x)) for x in program(*map(array_of, inputs))]


def assert_agrees(function, *inputs, **tolerances):
    assert_close(run(function, *inputs), list(function(*inputs)), equal_nan=True, **tolerances)


def test_type_promotion():
    def mixed(small, half, flags, scalar):
        return [
            small + 100,
            small * 0.5,
            small + scalar,
            small / 3,
            small > 2.5,
            small.to(torch.uint8) < small,
            half * scalar,
            half * 1e5,
            half == 0.1,
            half + small,
            flags + flags,
            flags * 3,
            torch.add(small, flags, alpha=3),
            torch.where(flags, small, 0.5),
            flags.sum(),
            small.sum(),
            small.cumsum(0),
            small.prod(dtype=torch.float32),
            small.sin(),
            (half * 3000).to(torch.uint8),
            (small * -5.0).to(torch.float8_e4m3fn).float(),
        ]

    small, half = (
        torch.tensor([-3, 2, 100], dtype=torch.int8),
        torch.tensor([0.1, 1e-3, 0.5]).half(),
    )
    assert_agrees(mixed, small, half, small > 0, torch.tensor(7e4, dtype=torch.float64))


def test_a_narrow_float_is_summed_in_f32():
    x = torch.full((3000,), 1.01, dtype=torch.bfloat16)
    assert_agrees(lambda x: [x.sum(), x.mean(), x.cumsum(0), x.norm(), x.log_softmax(0)], x)


def test_integer_arithmetic():
    def table(a, b):
        truncated = torch.div(a, b, rounding_mode="trunc")
        return [a // b, truncated, a % b, a.fmod(b), a**b, a << b, a >> b, a.gcd(b), a.lcm(b)]

    numbers = torch.tensor([-9, -4, -1, 1, 2, 3, 12, 35], dtype=torch.int32)
    assert_agrees(table, numbers[:, None] - 1, numbers)


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero_raises(divide):
    with pytest.raises(CheckError, match="divisor must not be zero"):
        run(lambda x: [divide(x + 1, x)], torch.arange(3))


def test_zeros_infinities_and_nan():
    def table(a, b):
        binary = a // b, a % b, a.fmax(b), a.maximum(b), a.hypot(b), a.copysign(b), a.logaddexp(b)
        unary = b.sign(), b.signbit(), b.relu(), b**0.5, b.angle(), b.digamma(), *b.frexp()
        pairs = torch.stack(torch.broadcast_tensors(a, b))
        folds = *pairs.max(0), *pairs.cummin(0), pairs.logsumexp(0), pairs.logcumsumexp(0)
        return [*binary, *unary, *folds, pairs.nansum(0)]

    assert_agrees(table, EDGES[:, None], EDGES)


def test_whole_logarithms_and_powers_are_exact():
    twos, tens = torch.arange(-140.0, 128), torch.arange(11.0)

    def table(twos, powers_of_two, powers_of_ten):
        return [twos.exp2(), powers_of_two.log2(), powers_of_ten.log10()]

    powers = (2 ** twos.double()).float()
    assert_close(run(table, twos, powers, 10**tens), [powers, twos, tens], rtol=0, atol=0)


def test_complex_numbers():
    def table(z):
        return [z * z.conj(), z.abs(), z.angle(), z.sgn(), z.mean(), z.var(), z.norm(), z.bool()]

    assert_agrees(table, torch.tensor([0, 2j, -1, 3 - 4j]))


def test_empty_tensors():
    def table(x):
        return [x.sum(0), x.mean(0), x.prod(0), x.any(0), x.all(0), x.softmax(0), x.cumsum(0)]

    assert_agrees(table, torch.empty(0, 3))


def test_the_greatest_of_nothing_raises():
    greatest = torch.compile(lambda x: x[x > 0].max(), backend="xlapy", fullgraph=True)
    assert greatest(torch.tensor([-1.0, 2, 1])) == 2
    with pytest.raises(CheckError, match="must be an element"):
        greatest(torch.tensor([-1.0, -2, 0]))


def test_special_functions_far_from_the_samples():
    """In f64 beside eager. Its Bessel functions of the first two kinds have only 7 digits there."""

    def table(x, p):
        functions = special.i0e, special.scaled_modified_bessel_k1, special.erfcx, special.airy_ai
        shares = special.gammainc(x, x * 1.01), special.gammaincc(x * 0.9, x)
        return [*[each(x) for each in functions], special.ndtri(p), x.polygamma(2), *shares]

    x, p = torch.logspace(-5, 4, 60).double(), torch.logspace(-300, 0, 60, dtype=torch.float64)
    assert_agrees(table, x, p, rtol=1e-7, atol=1e-300)


def test_foreach_ops():
    def step(a, b):
        tensors = [a, b]
        return [
            *torch._foreach_add(tensors, tensors, alpha=0.5),
            *torch._foreach_mul(tensors, [2, 0.25]),
            *torch._foreach_addcdiv(tensors, tensors, torch._foreach_exp(tensors), [0.1, 0.2]),
            *torch._foreach_lerp(tensors, torch._foreach_abs(tensors), 0.9),
            *torch._foreach_pow(0.9, tensors),
            *torch._foreach_norm(tensors),
        ]

    assert_agrees(step, torch.randn(3, 4), torch.randn(5, dtype=torch.float64))


def test_softmax_and_gelu_stay_whole():
    model = model_of(lambda x: [functional.gelu(x).softmax(-1)], torch.randn(3, 4))
    assert [node.op.name for node in model.specialize().main.nodes] == ["gelu", "softmax"]


def test_lengths_share_a_program():
    def table(x):
        scans = x.cummax(0), x.logcumsumexp(0), torch.arange(x.shape[0]) / x.shape[0]
        # Only after the scans does `topk` show that the length is positive.
        return *scans, x.topk(2, 0), x.mean(0), x.var(0), x.argmax(), x.log_softmax(0)

    compiled, counts = torch.compile(table, backend="xlapy", fullgraph=True, dynamic=True), []
    for length in (21, 19, 23, 18):
        x = torch.randn(length, 3)
        assert_close(compiled(x), table(x))
        counts.append(xlapy_torch.compilations())
    assert counts[1] == counts[-1]
