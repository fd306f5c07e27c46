import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.cross import TARGETS, needs
from tests.support.kernel_cases import CASES
from xlapy.backend import AotCompilationOptions as Options
from xlapy.child.supervisor import describe_exit
from xlapy.codegen import CrossCompiler, describe_target
from xlapy.codegen.cross.external import for_older_llvm
from xlapy.codegen.cross.isolated import CodegenError
from xlapy.codegen.cross.triples import TargetError, parse_features, parse_triple
from xlapy.instructions import build_program
from xlapy.ir import F32, I8, I32, U32, Builder, TensorType, ops
from xlapy.passes import PassOptions

EMPTY = "define void @nothing() nounwind {\n  ret void\n}\n"
#: Build attributes of the ARM EABI.
FLOATS_IN_REGISTERS, RELATIVE_DATA = ".eabi_attribute\t28, 1", ".eabi_attribute\t15, 1"


@pytest.mark.parametrize(
    ("options", "vector_bytes"),
    [
        (TARGETS["x86_64"], 16),
        (Options("x86_64-linux-gnu", "sandybridge"), 16),
        (Options("x86_64-linux-gnu", "haswell"), 32),
        (Options("x86_64-linux-gnu", "skylake-avx512"), 64),
        (TARGETS["aarch64"], 16),
        (TARGETS["armv7"], 4),
        (evolve(TARGETS["armv7"], features="+neon"), 16),
        (TARGETS["cortex_m4"], 4),
        (TARGETS["riscv64"], 4),
        (TARGETS["riscv64_v"], 16),
        (evolve(TARGETS["riscv64"], features="+v,+zvl256b"), 32),
    ],
    ids=lambda each: (
        f"{each.triple} {each.cpu} {each.features}" if isinstance(each, Options) else ""
    ),
)
def test_the_vector_width_follows_the_target(options, vector_bytes):
    assert describe_target(options).machine.vector_bytes == vector_bytes


def byte_layer():
    weights = np.arange(64 * 64).astype(np.int8).reshape(64, 64)
    dot = ops.DotGeneral((), (), (1,), (0,), I32)
    return Builder.trace(
        [TensorType((4, 64), I8)], lambda b, x: b.apply(dot, x, b.constant(weights))
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (Options("aarch64-linux-gnu", "cortex-a76"), True),
        (Options("aarch64-linux-gnu", "cortex-a76", "-dotprod"), False),
        (Options("aarch64-linux-gnu", "cortex-a53"), False),
        (Options("x86_64-linux-gnu", "cascadelake"), True),
        (Options("x86_64-linux-gnu", "alderlake"), True),
        (Options("x86_64-linux-gnu", "haswell"), False),
        # With neither AVX-512 BW nor VL, its vectors are too narrow for the instruction.
        (Options("x86_64-linux-gnu", features="+avx512vnni"), False),
        pytest.param(
            Options("x86_64-linux-gnu", "cascadelake", compiler_command="llc"),
            True,
            marks=needs("llc"),
        ),
    ],
)
def test_a_cpus_name_brings_its_dot_products(options, expected):
    files = xlapy.runtime.compile_ahead_of_time(byte_layer(), evolve(options, listings=True))
    assert (b"\tsdot" in files["net.s"] or b"\tvpdpbusd" in files["net.s"]) == expected


@pytest.mark.parametrize(
    ("options", "abi"),
    [
        (Options("riscv32-none-elf", "sifive-e31"), "ilp32"),
        (Options("riscv32-none-elf", "sifive-e76"), "ilp32f"),
        (Options("riscv32-none-elf", "sifive-e76", float_abi="hard"), "ilp32f"),
        (Options("riscv32-none-elf", "sifive-e76", float_abi="softfp"), "ilp32"),
        (Options("riscv32-none-elf", features="+zve32f"), "ilp32f"),
        (Options("riscv64-none-elf", "sifive-u74"), "lp64d"),
        (Options("riscv64-linux-gnu", "generic-rv64"), "lp64d"),
        (Options("riscv64-linux-gnu", features="+zfh"), "lp64d"),
    ],
)
def test_the_riscv_abi_follows_the_processors_floats(options, abi):
    assert describe_target(options).abi == abi


@pytest.mark.parametrize("element", [I8, I32, U32], ids=str)
def test_mve_scales_integers_by_a_power_of_two(element):
    function = Builder.trace(
        [TensorType((100,), element)], lambda b, x: b.multiply(b.convert(x, F32), 2.0**-7)
    )
    options = Options("thumbv8.1m.main-none-eabihf", "cortex-m55", listings=True)
    assert b"vmul.f32\tq" in xlapy.runtime.compile_ahead_of_time(function, options)["net.s"]


def test_a_microcontroller_gets_a_small_workspace():
    compiler = CrossCompiler(describe_target(TARGETS["cortex_m4"]))
    program = build_program(compiler.run_passes(CASES["dense130x4099x70"](), PassOptions()))
    assert compiler.render(program).workspace_size <= 16 << 10


@pytest.mark.parametrize(
    ("given", "whole"),
    [
        ("thumbv7em-none-eabihf", "thumbv7em-unknown-none-eabihf"),
        ("aarch64-linux-gnu", "aarch64-unknown-linux-gnu"),
        ("arm64-apple-darwin", "arm64-apple-darwin"),
    ],
)
def test_a_triple_is_completed(given, whole):
    assert parse_triple(given).text == whole


def test_features_need_no_commas():
    assert parse_features("+v+zba -c, fp-armv8") == ["+v", "+zba", "-c", "+fp-armv8"]


@pytest.mark.parametrize(
    ("options", "attribute", "present"),
    [
        (TARGETS["cortex_m4"], FLOATS_IN_REGISTERS, True),
        (evolve(TARGETS["cortex_m4"], float_abi="softfp"), FLOATS_IN_REGISTERS, False),
        (Options("thumbv7em-none-eabi", float_abi="hard"), FLOATS_IN_REGISTERS, True),
        (evolve(TARGETS["cortex_m4"], float_abi="soft"), ".fpu", False),
        (evolve(TARGETS["armv7"], relocation_model="pic"), RELATIVE_DATA, True),
        (evolve(TARGETS["armv7"], relocation_model="static"), RELATIVE_DATA, False),
    ],
)
def test_the_float_abi_and_the_relocation_model(options, attribute, present):
    listing = describe_target(options).compile(EMPTY, assembly=True).code.decode()
    assert (attribute in listing) == present


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (Options("arch64-linux-gnu"), "did you mean 'aarch64-unknown-linux-gnu'"),
        (Options("aarch64-unknown-linx-gnu"), "did you mean 'aarch64-unknown-linux-gnu'"),
        (Options('aarch64"\n'), "unknown triple"),
        (Options("thumbv7me-none-eabihf"), "'thumbv7em-unknown"),
        (Options("aarch64_be-linux-gnu"), "big-endian"),
        (Options("x86_64-linux-gnu", "haswel"), "did you mean 'haswell'"),
        (Options("riscv64-linux-gnu", "sifive-u75"), "'sifive-u74'"),
        (Options("aarch64-linux-gnu", features="+dotprodd"), "did you mean 'dotprod'"),
        (Options(cpu="help"), "unknown CPU"),
        (Options(float_abi="sofft"), "did you mean 'soft'"),
        (Options("thumbv6m-none-eabihf"), "no FPU"),
        (Options("riscv32-none-elf", "sifive-e31", float_abi="hard"), "no FPU"),
        (Options(relocation_model="pie"), "did you mean 'pic'"),
    ],
)
def test_bad_names_get_near_matches(options, message):
    with pytest.raises(TargetError, match=message):
        describe_target(options)


def test_an_abort_in_llvm_is_an_error_and_the_next_compile_works():
    target = describe_target(TARGETS["aarch64"])
    foreign = "define void @f() {\n  call void @llvm.x86.sse2.pause()\n  ret void\n}\n"
    with pytest.raises(CodegenError, match=r"died of signal.*Cannot select"):
        target.compile(foreign)
    assert target.compile(EMPTY).code.startswith(b"\x7fELF")


def test_warnings_do_not_crowd_out_the_cause_of_an_abort():
    said = "warning: <unknown>:0:0: stack frame size (8) exceeds limit (0)\n" * 100 + "the cause\n"
    assert describe_exit(1, said) == "exited with status 1: the cause"


@needs("llc")
@pytest.mark.parametrize(
    ("options", "near"),
    [
        (Options("aarch46-linux-gnu"), "'aarch64-unknown-linux-gnu'"),
        (Options("x86_64-linux-gnu", "haswel"), "'haswell'"),
    ],
)
def test_a_name_that_no_llvm_knows_gets_near_matches(options, near):
    with pytest.raises(CodegenError, match=f"did you mean {near}"):
        describe_target(evolve(options, compiler_command="llc")).compile(EMPTY)


def test_splats_are_written_out():
    line = "select <2 x i1> %c, <2 x float> splat (float bitcast (i32 1 to float)), <2 x float> %v"
    one = "float bitcast (i32 1 to float)"
    assert for_older_llvm(line) == f"select <2 x i1> %c, <2 x float> <{one}, {one}>, <2 x float> %v"


def test_a_triple_that_only_the_vendor_knows(tmp_path):
    """The stand-in for their compiler gives back the IR that it was handed."""
    options = Options("acme32-none-elf", "roadrunner", compiler_command="cp {input} {output}")
    files = xlapy.runtime.compile_ahead_of_time(CASES["dense8x128x128"](), options)
    assert files["net.o"].startswith(b'target triple = "acme32-unknown-none-elf"')
    assert b'"target-cpu"="roadrunner"' in files["net.o"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("no-such-llc", "not found.*apt install llvm"),
        ("sh -c 'echo sorry >&2; exit 3' {output}", "status 3: sorry"),
        ("true", "wrote no object"),
        ("llc 'unclosed", "cannot read the command"),
        pytest.param(
            "llc -mcpu=nonesuch -filetype=obj {input} -o {output}", "nonesuch", marks=needs("llc")
        ),
    ],
)
def test_a_failing_compiler_command(command, message):
    target = describe_target(evolve(TARGETS["aarch64"], compiler_command=command))
    with pytest.raises(xlapy.XlapyError, match=message):
        target.compile(EMPTY)
