"""A dialect that cannot work is refused, and the manual's dialects compile."""

import sys
from functools import partial

import attrs
import pytest

from tests.support.cli import REPOSITORY, shell
from tests.support.cross import needs, sample
from tests.support.kernel_cases import CASES
from tests.support.pages import code_blocks
from xlapy import Backend, XlapyError, compile
from xlapy.codegen import Dialect, SourceCompiler, Vectors, render_c
from xlapy.ir import F16, F32, F64, I32, Builder, TensorType, ops
from xlapy.kernels import GridMachine, Machine, Memory, describe, schedule_grid, schedule_vectors

PAGE = REPOSITORY / "docs/dialects.md"


def routine_for(op, element, schedule):
    (kernel,) = describe(op, [TensorType((600,), element)])
    goal = op.result_element(element)
    return schedule(kernel, [Memory(x, 600, x.itemsize) for x in (element, goal)])


ON_A_GRID = partial(schedule_grid, machine=GridMachine())
ON_ONE_THREAD = partial(schedule_vectors, machine=Machine())


@pytest.mark.parametrize(
    ("record", "fields", "problem"),
    [
        (Dialect, {"load": "{memroy}[{index}]"}, r"Dialect.load must be .* \{memory\}"),
        (Dialect, {"kernel": "void {name}() {}"}, r"a place for the \{body\}"),
        (Dialect, {"types": {F32: "float"}}, "both integers of 8 bits"),
        (Dialect, {"types": {F16: "half"}}, "f32 and f64"),
        (Dialect, {"functions": {(ops.Sqrt, F32): "sqrt({x})"}}, "Dialect.functions"),
        (Dialect, {"functions": {ops.Sqrt: "sqrt({0})"}}, "an op or its class, and an element"),
        (Dialect, {"vectors": 4}, "Vectors or None"),
        (Vectors, {"lanes": 3}, "a power of two"),
    ],
)
def test_a_mistake_names_its_field(record, fields, problem):
    with pytest.raises(XlapyError, match=problem):
        record(**fields)


def test_what_a_dialect_lacks_is_named_with_the_kernel():
    with pytest.raises(XlapyError, match=r"kernel neg: it has \d+ threads, but .* no `thread`"):
        render_c({"neg": routine_for(ops.Negate(), F32, ON_A_GRID)})
    narrow = Dialect(types={x: name for x, name in Dialect().types.items() if x != F64})
    with pytest.raises(XlapyError, match="kernel neg: the dialect has no type for f64"):
        render_c({"neg": routine_for(ops.Negate(), F64, ON_ONE_THREAD)}, narrow)
    with pytest.raises(XlapyError, match="cannot name a kernel"):
        render_c({"k(); //": routine_for(ops.Negate(), F32, ON_ONE_THREAD)})


def test_it_takes_an_op_that_it_has_a_function_or_a_formula_for():
    build = Builder()
    x, bare = build.input((), F32), Dialect(functions={})
    assert bare.can_calculate(build.tanh(x).node)
    assert Dialect().can_calculate(build.sqrt(x).node)
    assert not bare.can_calculate(build.sqrt(x).node)
    own = Dialect(functions={(ops.Tanh, F32): "fast_tanh({0})"})
    assert "fast_tanh(" in render_c({"k": routine_for(ops.Tanh(), F32, ON_ONE_THREAD)}, own)


def test_a_float_that_may_share_memory_with_an_integer_is_read_as_one():
    def pointers(goal):
        source = render_c({"k": routine_for(ops.Convert(goal), F32, ON_ONE_THREAD)})
        return [line.split()[0] for line in source.splitlines() if "operands[" in line]

    assert pointers(I32) == ["uint32_t", "int32_t"]
    assert pointers(F64) == ["float", "double"]


def test_rendering_needs_no_llvm():
    script = "import sys; sys.modules['llvmlite'] = None; from xlapy.codegen import SourceCompiler"
    shell(sys.executable, "-c", script)


@pytest.mark.parametrize("record", [Dialect, Vectors])
def test_every_field_is_in_the_manual(record):
    section = PAGE.read_text().partition(f"\n## {record.__name__}\n")[2].partition("\n## ")[0]
    firsts = "".join(line.split("|")[1] for line in section.splitlines() if line.startswith("|"))
    assert [x.name for x in attrs.fields(record) if f"`{x.name}`" not in firsts] == []


@needs("clang")
@pytest.mark.parametrize("name", ["rows(67, 131)", *sample(CASES, 1)])
def test_the_manuals_cuda_compiles(name, tmp_path):
    names = {}
    exec("".join(x.text for x in code_blocks(PAGE) if x.language == "python"), names)
    compiler = partial(SourceCompiler, GridMachine(), names["CUDA"])
    run = compile(
        CASES[name](), Backend(name="c", api_version=1, make_compiler=compiler), lazy=True
    )
    (part,) = run.stages().partitions
    # What CUDA's own headers would declare.
    stand_ins = """
#include <__clang_cuda_builtin_vars.h>
#include <stdint.h>
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __align__(n) __attribute__((aligned(n)))
#define memcpy __builtin_memcpy
#define __fmul_rn __nvvm_mul_rn_f
#define __dmul_rn __nvvm_mul_rn_d
#define fma __builtin_fma
#define fmaf __builtin_fmaf
"""
    (tmp_path / "k.cu").write_text(stand_ins + part.executable.listings()["source"])
    options = "--cuda-device-only -nocudainc -nocudalib --cuda-path=none -Wall -Wextra -Werror -S"
    shell("clang", *options.split(), tmp_path / "k.cu", "-o", tmp_path / "k.ptx")
    assert ".entry k0_" in (tmp_path / "k.ptx").read_text()
