import numpy as np
import pytest
from attrs import frozen
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.mlir import through_mlir
from tests.support.texts import FULL, main_of, sample
from xlapy.errors import UnsupportedError
from xlapy.importers.formats import parse
from xlapy.ir import (
    BF16,
    ELEMENT_TYPES,
    F32,
    I32,
    Builder,
    ElementType,
    Module,
    Op,
    TensorType,
    TokenType,
    ops,
)
from xlapy.passes import PassOptions, fuse, is_primitive, lower, optimize
from xlapy.text import print_module
from xlapy_conformance.strategies import OP_NAMES, op_cases, programs
from xlapy_conformance.strategies.draft import Extent


def seeded(examples):
    return settings(
        max_examples=examples * (10 if FULL else 1),
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def assert_round_trips(function):
    text = print_module(function)
    through_mlir(text)
    assert main_of(text) == function, text


@pytest.mark.parametrize("name", OP_NAMES)
@seeded(8)
@given(data=st.data())
def test_every_op_round_trips(name, data):
    assert_round_trips(data.draw(op_cases(name, largest=Extent.TILED)).function)


@seeded(40)
@given(programs())
def test_programs_round_trip_at_every_stage(case):
    optimized = optimize(case.function, PassOptions())
    for function in (case.function, optimized, fuse(optimized), lower(optimized, is_primitive)):
        assert_round_trips(function)


def test_printing_is_a_fixed_point():
    text = print_module(parse(sample("static")).specialize())
    through_mlir(text)
    assert print_module(parse(text).specialize()) == text


@pytest.mark.parametrize("element", ELEMENT_TYPES.values(), ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (1,), (4, 25), (300,)])
def test_constants_keep_every_bit(element, shape):
    type_ = TensorType(shape, element)
    raw = np.random.default_rng(1).integers(0, 1 << min(element.bits, 8), type_.nbytes, np.uint8)
    function = Builder.trace([], lambda b: b.constant(raw.view(type_.dtype).reshape(shape)))
    assert_round_trips(function)
    assert main_of(through_mlir(print_module(function))) == function


def test_a_constant_of_equal_elements_stays_one_constant():
    assert_round_trips(Builder.trace([], lambda b: b.constant(np.ones((2, 2), np.float32))))


def test_a_branch_keeps_captures_that_are_unused_repeated_or_constant():
    scalar = TensorType((), I32)
    branches = [Builder.trace([scalar] * 3, lambda b, *x, i=i: x[i]) for i in (2, 1)]
    build = Builder()
    index = build.parameter(scalar)
    results = build.apply_all(ops.Case(branches), index, index, build.constant(1, I32), index)
    assert_round_trips(build.finish(*results))


def test_effects_and_custom_calls_round_trip():
    vector, build = TensorType((2,), F32), Builder()
    data, token = build.apply_all(ops.Infeed([vector]), build.parameter(TokenType()))
    for config in ("", 'a\n"b"', (("depth", 3), ("rate", 0.5)), (1, 2)):
        (data,) = build.apply_all(ops.CustomCall("Sharding", [vector], True, config), data)
    build.apply_all(ops.CustomCall("no results", []))
    build.apply_all(ops.OptimizationBarrier())
    assert_round_trips(build.finish(build.apply(ops.Outfeed(), data, token)))


@frozen
class Scale(ops.Composite):
    dialect = "acme"
    arity = 1

    factor: float
    axes: tuple[int, ...]
    through: ElementType
    note: str | None = None

    def result_type(self, operand):
        return operand

    def decompose(self, build, operand):
        return build.multiply(operand, self.factor)


@frozen
class Blit(Op):
    dialect = "acme"

    bank: int

    def result_type(self, operand):
        return operand


def applying(op):
    return Builder.trace([TensorType((3,), F32)], lambda build, x: build.apply_all(op, x))


def test_a_vendors_composite_reads_back_as_its_class_or_else_as_its_formula():
    function = applying(Scale(0.1, (0,), BF16))
    assert_round_trips(function)
    (node,) = main_of(print_module(function).replace('"acme.', '"unloaded.')).nodes
    assert node.op.label == "unloaded.scale"
    assert node.op.body == function.nodes[0].op.decomposition(function.parameter_types)


def test_a_foreign_composite_is_not_taken_for_the_op_of_its_name():
    assert_round_trips(applying(ops.NamedComposite("chlo.erf", (), applying(ops.Negate()))))


def test_an_op_with_no_formula_prints_as_a_custom_call():
    text = print_module(applying(Blit(2)))
    through_mlir(text)
    op = main_of(text).nodes[0].op
    assert (op.target, op.config) == ("acme.blit", (("bank", 2),))


def test_names_stay_text():
    name = 'a"} // é\n\\'
    build, callee = Builder(), Builder(name)
    inner = callee.finish(callee.input((), F32))
    module = Module(build.finish(build.apply(ops.Call(inner), build.input((), F32, name))), name)
    model = parse(through_mlir(print_module(module)))
    assert (model.name, model.signature.inputs[0].name) == (name, name)
    assert model.specialize().main.nodes[0].op.callee.name == name


def test_large_constants_can_be_elided():
    function = Builder.trace([], lambda b: b.constant(np.arange(9, dtype=np.int8)))
    assert "dense_resource<__elided__>" in through_mlir(print_module(function, max_constant_size=8))


def test_a_newer_format_is_refused():
    text = print_module(applying(ops.Abs())).replace("format_version = 1", "format_version = 2")
    with pytest.raises(UnsupportedError, match="format version is 2"):
        parse(text)
