"""A plugin that was written for release 0.1 is given no statement or type that came later."""

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.machines import Interpreted, memories
from tests.support.matrix_units import check, convolution, dot, inputs_of
from xlapy.backend import AotCompilationOptions
from xlapy.codegen import (
    NATIVE_ELEMENTS,
    Arithmetic,
    JitCompiler,
    JitExecutable,
    KernelCompiler,
    describe_target,
    host_target,
    prepare_products,
)
from xlapy.ir import BF16, F32, I8, I16, U8, Builder, TensorType, evaluate, ops
from xlapy.ir.ops.packed import pack_bits
from xlapy.kernels import has_kernel, interpret_routine, routine, schedule_vectors
from xlapy.passes import is_byte_product

STATEMENTS = "Calculate|Shuffle|LaneNumbers|Load|Store|Prefetch|Get|Set|For|If|Barrier"


class OwnRenderer(KernelCompiler):
    """Like the manual's C backend, it has a case for each statement and type that it knows."""

    def __init__(self, target):
        self.target = target

    def supports(self, node):
        return is_byte_product(node) or super().supports(node)

    def run_passes(self, function, options):
        return super().run_passes(prepare_products(function, self.target, options), options)

    def run_backend(self, program):
        return Interpreted(program, self.run_kernel)

    def run_kernel(self, kernel, arrays, unwritten):
        scheduled = schedule_vectors(kernel, memories(arrays, 1), self.target.machine)
        for each in routine.all_statements(scheduled.body):
            assert type(each).__name__ in STATEMENTS.split("|")
            if isinstance(each, routine.Calculate):
                assert each.result.element in NATIVE_ELEMENTS
                assert each.op.name != "byte_dots"
        interpret_routine(scheduled, arrays, unwritten=unwritten)


class ByKernel(OwnRenderer):
    def supports(self, node):
        return node.elements <= NATIVE_ELEMENTS and has_kernel(node)


class OwnArithmetic(JitExecutable):
    def arithmetic(self, body):
        return Arithmetic(body)


class Evaluated(xlapy.Compiler):
    """Takes any composite, since each says what it means."""

    def supports(self, node):
        return isinstance(node.op, ops.Composite) or has_kernel(node)

    def run_backend(self, program):
        return Composites(program, None)


class AllButSorting(Evaluated):
    def supports(self, node):
        return not isinstance(node.op, ops.Sort)


class Composites(Interpreted):
    def compute(self, op, inputs, outputs):
        for output, result in zip(outputs, op.compute(inputs), strict=True):
            output[...] = result


def backend_of(compiler):
    return xlapy.Backend(name="released", api_version=1, make_compiler=lambda: compiler)


def layer():
    """Packed embeddings, attention as a framework spells it, and a packed product."""
    rng = np.random.default_rng(0)

    def body(build, ids):
        packed = build.constant(pack_bits(rng.integers(0, 16, (8, 8)), 4))
        scales = build.constant(rng.random((8, 1), np.float32) / 8)
        x = build.apply(ops.PackedTake(4, 8, 8, zero_point=8), ids, packed, scales)
        scores = build.matmul(x, build.transpose(x, (1, 0)))
        mixed = build.matmul(build.apply(ops.Softmax(1), scores), x)
        return build.apply(ops.PackedDot(4, 8, zero_point=8), mixed, packed, scales)

    return Builder.trace([TensorType((5,), U8)], body)


@pytest.mark.parametrize("multiplies_bytes", [False, True])
@pytest.mark.parametrize(("lhs", "rhs"), [(U8, I8), (I16, I16), (BF16, BF16)])
def test_a_renderer_of_its_own_meets_only_what_it_knows(lhs, rhs, multiplies_bytes):
    host = host_target()
    target = evolve(host, machine=evolve(host.machine, multiplies_bytes=multiplies_bytes))
    check(dot(5, 36, 32, lhs, rhs, weights=True), backend_of(OwnRenderer(target)))


@pytest.mark.integration
def test_no_description_lists_a_unit_unasked():
    arm = describe_target(AotCompilationOptions("aarch64-linux-gnu", "neoverse-v1"))
    assert not arm.machine.matrix_units
    check(convolution(4, 4, I8, I8, side=4), backend_of(OwnRenderer(arm)))


def test_an_arithmetic_of_its_own_multiplies_bytes():
    compiler = JitCompiler(host_target())
    compiler.executable_type = OwnArithmetic
    check(dot(5, 36, 32, I8, I8, weights=True), backend_of(compiler))


@pytest.mark.parametrize(
    "make",
    [Evaluated, AllButSorting, lambda: ByKernel(host_target())],
    ids=["any", "all", "kernel"],
)
def test_a_broad_rule_still_computes_attention_and_packed_weights(make):
    function = layer()
    ids = [each % 8 for each in inputs_of(function)]
    (actual,) = xlapy.compile(function, backend_of(make()), fallback=False)(*ids)
    assert actual.dtype == F32.dtype
    np.testing.assert_allclose(np.asarray(actual), evaluate(function, ids)[0], atol=1e-5)
