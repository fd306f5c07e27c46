"""The matrix instructions of x86 and ARM: chosen where they exist, and right where they run."""

import re

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.machines import backend_for
from tests.support.matrix_units import assembly, check, convolution, dot
from xlapy.backend import AotCompilationOptions, Deviation, get_backend
from xlapy.codegen import (
    JitCompiler,
    Target,
    compile_assembly,
    describe_target,
    host_target,
    render_program,
)
from xlapy.ir import BF16, F32, I8, I16, I32, U8, Builder, TensorType, ops
from xlapy.kernels import Machine
from xlapy_conformance.oracle import Rules, expect, find_mismatch
from xlapy_conformance.strategies import Case

ARM = "cpu:target=aarch64-unknown-linux-gnu"
UNDER_QEMU = pytest.mark.integration("qemu-aarch64")


def target_of(cpu):
    triple = "aarch64-linux-gnu" if cpu.startswith(("cortex", "neoverse")) else "x86_64-linux-gnu"
    target = describe_target(AotCompilationOptions(triple, cpu))
    return evolve(target, machine=evolve(target.machine, narrow_storage=True))


def products(lhs, rhs, limit=None):
    """In one program: weights for many rows and for one, two inputs, and a convolution."""
    parts = [
        dot(13, 75, 40, lhs, rhs, weights=True, limit=limit),
        dot(1, 64, 35, lhs, rhs, weights=True, limit=limit),
        dot(9, 70, 21, lhs, rhs, transposed="r"),
        convolution(3, 16, lhs, rhs, limit=limit),
    ]

    def body(build, *given):
        rest = iter(given)
        return [build.inline(x, *[next(rest) for _ in x.parameters])[0] for x in parts]

    return Builder.trace([x for part in parts for x in part.parameter_types], body, "main")


def assembly_for(function, cpu, **options):
    target = target_of(cpu)
    compiler = JitCompiler(target)
    compiler.fuses_attention = True
    backend = xlapy.Backend(name="other", api_version=1, make_compiler=lambda: compiler)
    program = xlapy.compile(function, backend, lazy=True, **options).stages().partitions[0].program
    return compile_assembly(render_program(program, target).ir, target)


@pytest.mark.parametrize(
    ("lhs", "rhs", "limit", "bits"), [(U8, I8, 64, 256), (I8, I8, None, 128), (I16, U8, None, 256)]
)
def test_integers_are_exact_on_this_processor(lhs, rhs, limit, bits):
    check(products(lhs, rhs, limit), f"cpu:vector_bits={bits}")


@pytest.mark.parametrize("triple", [None, "aarch64-unknown-linux-gnu"])
def test_multiplies_bytes_alone_reaches_the_processors_instruction(triple):
    machine = Machine(16, 16, multiplies_bytes=True)
    target = Target(triple, features="+dotprod") if triple else host_target(vector_bits=128)
    compiler = JitCompiler(evolve(target, machine=machine))
    backend = xlapy.Backend(name="released", api_version=1, make_compiler=lambda: compiler)
    function = dot(9, 75, 40, U8, I8, weights=True)
    if not triple:
        check(function, backend)
    program = xlapy.compile(function, backend, lazy=True).stages().partitions[0].program
    assert re.search(r"neon\.sdot|pmadd\.wd", render_program(program, compiler.target).ir)


@pytest.mark.parametrize("weight", [-65, -64, 64, 65, 127])
def test_the_largest_bytes_never_saturate(weight):
    def layer(build, x):
        weights = build.constant(np.full((64, 32), weight, np.int8))
        return build.apply(ops.DotGeneral((), (), (1,), (0,), I32), x, weights)

    function = Builder.trace([TensorType((6, 64), U8)], layer)
    (actual,) = xlapy.compile(function, "cpu:vector_bits=256")(np.full((6, 64), 255, np.uint8))
    assert (np.asarray(actual) == 64 * 255 * weight).all()


@pytest.mark.integration
@pytest.mark.parametrize(
    ("cpu", "lhs", "limit", "instruction"),
    [
        ("haswell", U8, 64, "vpmaddubsw"),
        ("haswell", U8, 65, "vpmaddwd"),
        ("haswell", BF16, None, "vfmadd231ps"),
        ("cascadelake", I8, None, "vpdpbusd"),
        ("cascadelake", BF16, None, "vfmadd231ps"),
        ("znver4", BF16, None, "vdpbf16ps"),
        ("znver4", F32, None, "vfmadd231ps"),
        ("cortex-a76", BF16, None, "fmla"),
        ("neoverse-v1", I8, None, "smmla"),
        ("neoverse-v1", BF16, None, "bfmmla"),
    ],
)
def test_the_microkernel_is_the_processors_best_and_does_not_spill(cpu, lhs, limit, instruction):
    function = dot(120, 384, 192, lhs, lhs if lhs.is_float else I8, weights=True, limit=limit)
    blocks = assembly_for(function, cpu).split("\n.LBB")
    (block,) = [each for each in blocks if each.count(f"\t{instruction}") >= 10]
    loop = block.partition("\t.LBB")[0]
    assert "(%rsp)" not in loop and "[sp" not in loop
    assert ("vpmaddubsw" in loop) == (limit == 64)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("cpu", "instruction"), [("znver4", "vdpbf16ps"), ("neoverse-v1", "bfmmla")]
)
def test_both_of_attentions_products_use_the_bf16_instruction(cpu, instruction):
    heads = [TensorType((1, 2, 256, 64), BF16)] * 3
    function = Builder.trace(heads, lambda build, *given: build.apply(ops.Attention(0.125), *given))
    loops = [each.partition("\t.LBB")[0] for each in assembly_for(function, cpu).split("\n.LBB")]
    tiles = [each for each in loops if each.count(f"\t{instruction}") == 24]
    assert len(tiles) == 2 and not any("(%rsp)" in each or "[sp" in each for each in tiles)


@pytest.mark.integration
def test_precision_asks_for_the_bf16_instruction():
    function = dot(12, 64, 48, F32, F32, weights=True)
    assert "vdpbf16ps" in assembly_for(function, "znver4", precision="bf16")


@pytest.mark.integration
@pytest.mark.parametrize("lhs", [I8, BF16])
def test_avx512s_units_by_their_plain_meaning(lhs):
    check(products(lhs, lhs), backend_for(target_of("znver4").machine))


@pytest.mark.parametrize(("feature", "lhs"), [("avx512bf16", BF16), ("avx512vnni", I8)])
def test_avx512s_units_on_a_processor_that_has_them(feature, lhs):
    if not host_target().has(feature):
        pytest.skip(f"this processor has no {feature}")
    assert ("vdpbf16ps" if lhs == BF16 else "vpdpbusd") in assembly(
        check(products(lhs, lhs), "cpu")
    )


@UNDER_QEMU
@pytest.mark.parametrize(
    ("features", "lhs", "instruction"),
    [
        ("+i8mm", I8, "smmla"),
        ("+i8mm", U8, "usmmla"),
        ("+dotprod", U8, "sdot"),
        ("+bf16", BF16, "bfmmla"),
    ],
)
def test_arms_units_under_qemu(features, lhs, instruction):
    run = check(products(lhs, lhs if lhs.is_float else I8), f"{ARM},features={features}")
    assert f"\t{instruction}" in assembly(run)


@pytest.mark.integration
def test_a_file_for_a_processor_with_bf16_says_so_on_one_without():
    host = host_target()
    others = [each for each in host.features.split(",") if each[1:] != "avx512bf16"]
    made, loading = (
        JitCompiler(evolve(host, features=",".join([*others, f"{sign}avx512bf16"])))
        for sign in "+-"
    )
    assert "with avx512bf16, which this one lacks" in loading.chip_objection(made.describe_chip())
    made, loading = (get_backend(f"{ARM}{x}").create_compiler() for x in (",features=+bf16", ""))
    assert "+bf16" in loading.chip_objection(made.describe_chip())


def tiny_product(element, x=2.0**-130, y=2.0**100):
    """Eight steps of x times y. By default x is subnormal."""
    function = Builder.trace(
        [TensorType((8, 8), element)] * 2,
        lambda build, *given: build.apply(ops.DotGeneral((), (), (1,), (0,), F32), *given),
    )
    return Case(function, tuple(np.full((8, 8), each, element.dtype) for each in (x, y)))


@UNDER_QEMU
@pytest.mark.parametrize("factors", [(2.0**-130, 2.0**100), (2.0**-66, 2.0**-66)])
def test_arms_flushing_is_declared(factors):
    case, backend = tiny_product(BF16, *factors), get_backend(f"{ARM},features=+bf16")
    actual = xlapy.compile(case.function, backend)(*case.arguments)
    assert find_mismatch(expect(case), actual)
    assert not find_mismatch(expect(case, Rules(deviations=backend.deviations())), actual)
    assert get_backend(ARM).deviations() == ()


@pytest.mark.parametrize(
    ("case", "is_allowed"),
    [
        (tiny_product(BF16), True),
        (tiny_product(BF16, 2.0**-66, 2.0**-66), True),
        # Neither another type, nor a normal factor, nor a sum of normal products may be lost.
        (tiny_product(F32), False),
        (tiny_product(F32, 2.0**-66, 2.0**-66), False),
        (tiny_product(BF16, 2.0**-125), False),
        (tiny_product(BF16, 2.0**-62, 2.0**-62), False),
    ],
)
def test_the_oracle_allows_a_units_flushing_and_no_more(case, is_allowed):
    flushing = Deviation("flushes_subnormals", "", ["dot_general", "convolution"], [BF16])
    expected = expect(case, Rules(deviations=(flushing,)))
    assert (not find_mismatch(expected, [np.zeros((8, 8), np.float32)])) == is_allowed
