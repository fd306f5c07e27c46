"""Each substitute for a library function, run on this machine against the reference."""

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.programs import assert_same_bits
from xlapy.backend import AotCompilationOptions, Backend
from xlapy.codegen import (
    JitCompiler,
    PortableArithmetic,
    describe_target,
    render_program,
)
from xlapy.codegen.cross.probes import REPLACEABLE
from xlapy.ir import F32, F64, I8, I16, I32, I64, U8, U32, U64, Builder, TensorType, evaluate, ops


@pytest.fixture
def check(monkeypatch):
    target = evolve(describe_target(AotCompilationOptions()), missing=REPLACEABLE)
    listings = []

    def render(program, *_, hand_over):
        rendered = render_program(program, target, lambda body: PortableArithmetic(body, target))
        listings.append(rendered.ir)
        return rendered

    monkeypatch.setattr("xlapy.codegen.compiler.render_program", render)
    backend = Backend(name="portable", api_version=1, make_compiler=lambda: JitCompiler(target))

    def check(op, replaced, *inputs):
        function = Builder.trace(list(map(TensorType.of, inputs)), lambda b, *x: b.apply(op, *x))
        (actual,) = xlapy.compile(function, backend, fallback=False)(*inputs)
        assert_same_bits([actual], evaluate(function, inputs))
        assert replaced not in listings[-1]

    return check


def integers(element, seed=0):
    """Of every magnitude, with the ends of the range, and ties for rounding to a float."""
    rng, (low, high) = np.random.default_rng(seed), element.integer_range
    anything = rng.integers(low, high, 4000, element.dtype, endpoint=True)
    scaled = anything >> rng.integers(0, element.bits, 4000).astype(element.dtype)
    ties = [(1 << 62) + (1 << at) + extra for at in (9, 38) for extra in (-1, 0, 1)]
    edges = [x for x in (low, low + 1, -1, 0, 1, high - 1, high, *ties) if low <= x <= high]
    scaled[:2000] = rng.choice(np.array(edges, element.dtype), 2000)
    return scaled


def floats(element):
    rng, info = np.random.default_rng(0), np.finfo(element.dtype)
    any_bits = rng.integers(0, 256, 4000 * element.itemsize, np.uint8).view(element.dtype)
    scaled = rng.standard_normal(4000) * 2.0 ** rng.integers(-3, 66, 4000)
    edges = [0, 0.3, 0.5, 1, 1.5, 2.5, 2.0**63, 2.0**64, 2.0**info.nmant - 0.5, info.max, np.inf]
    edges += [np.nan, info.tiny, *(info.smallest_subnormal * n for n in (1, 2, 3, 1000))]
    return np.concatenate(
        [any_bits, np.array([*scaled, *edges, *np.negative(edges)], element.dtype)]
    )


@pytest.mark.parametrize("element", [F32, F64], ids=str)
@pytest.mark.parametrize(
    ("op", "name"),
    [
        (ops.Floor(), "floor"),
        (ops.Ceil(), "ceil"),
        (ops.RoundNearestEven(), "rint"),
        (ops.Sqrt(), "sqrt"),
    ],
)
def test_libm(check, op, name, element):
    check(op, f"llvm.{name}", floats(element))


@pytest.mark.parametrize("real", [F32, F64], ids=str)
@pytest.mark.parametrize("integer", [I64, U64], ids=str)
def test_long_conversions(check, integer, real):
    check(ops.Convert(integer), "fpto", floats(real))
    check(ops.Convert(real), "x i64> to", integers(integer))


@pytest.mark.parametrize("element", [I8, U8, I16, I32, U32, I64, U64], ids=str)
@pytest.mark.parametrize(("op", "name"), [(ops.Divide(), "div <"), (ops.Remainder(), "rem <")])
def test_division(check, op, name, element):
    check(op, name, integers(element), integers(element, seed=1))
