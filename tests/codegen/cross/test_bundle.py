import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.bundles import STRICT, write_files
from tests.support.cli import DEMO_MODEL, shell
from tests.support.cross import LINKER, TARGETS, needs, needs_qemu, sample
from tests.support.programs import counted_loop
from xlapy.backend import AotCompilationOptions, Backend, PipeOptions
from xlapy.cli.demo import TOLERANCE, load_task
from xlapy.codegen import PipeCompiler, describe_target
from xlapy.codegen.cross.toolchain import emulator_command
from xlapy.errors import LimitError, UnsupportedError
from xlapy.ir import F32, I32, Builder, TensorType, ops
from xlapy.runtime import compile_ahead_of_time

HOST = AotCompilationOptions()
needs_c = needs("cc", "c++")
task = cache(load_task)


def write_bundle(folder, model, options=HOST):
    return write_files(folder, compile_ahead_of_time(model, options))


def affine(weights, label=""):
    build = Builder()
    x = build.input(weights.shape, weights.dtype, label)
    return build.finish(build.add(build.multiply(x, build.constant(weights)), 1))


def run_example(folder, *inputs, compiler=("cc", "-std=c99")):
    """The bytes of the first output, from the bundle's own main.c, linked without libm."""
    name = next(folder.glob("*.o")).name
    shell(*compiler, *STRICT, "main.c", "-x", "none", name, "-o", "example", cwd=folder)
    for number, array in enumerate(inputs):
        array.tofile(folder / f"{number}.bin")
    shell("./example", *[f"{number}.bin" for number in range(len(inputs) + 1)], cwd=folder)
    return (folder / f"{len(inputs)}.bin").read_bytes()


@needs_c
def test_a_donated_input_is_updated_in_place(tmp_path):
    weights = np.arange(100, dtype=np.float32)
    for name, content in compile_ahead_of_time(affine(weights), donate=[0]).items():
        (tmp_path / name).write_bytes(content)
    assert "NET_OUTPUT_0 0\n" in (tmp_path / "net.h").read_text()
    assert run_example(tmp_path, weights) == (weights * weights + 1).tobytes()


def check_demo_scores(content):
    scores = np.frombuffer(content, np.float32).reshape(task().expected.shape)
    np.testing.assert_allclose(scores, task().expected, atol=TOLERANCE)


def check_demo_under_qemu(folder, options):
    manifest, target = write_bundle(folder, task().model, options), describe_target(options)
    assert manifest["undefined_symbols"] == []
    flags = {"riscv64": ["-march=rv64gc", "-mabi=lp64d", "-mno-relax"]}.get(target.parts.arch, [])
    flags += [f"--target={target.triple}", "-O1", "-ffreestanding", "-fomit-frame-pointer", "-I."]
    shell("clang", *flags, "-c", Path(__file__).with_name("caller.c"), cwd=folder)
    shell(LINKER, "-static", "caller.o", "net.o", "-o", "caller", cwd=folder)
    (given,), (wanted,) = manifest["inputs"], manifest["outputs"]
    io = bytearray(manifest["mutable_bytes"])
    io[given["offset"] : given["offset"] + given["bytes"]] = task().images.tobytes()
    fed = (folder / "net.weights.bin").read_bytes() + io
    command = [*emulator_command(target), folder / "caller"]
    output = subprocess.run(command, input=fed, capture_output=True, check=True, timeout=300).stdout
    check_demo_scores(output[wanted["offset"] :][: wanted["bytes"]])
    assert int.from_bytes(output[-4:], "little") <= manifest["stack_bytes"] <= 8192


@needs_c
@pytest.mark.parametrize(
    "options", [HOST, AotCompilationOptions(describe_target(HOST).triple)], ids=["host", "baseline"]
)
def test_the_demo_natively(options, tmp_path):
    assert write_bundle(tmp_path, task().model, options)["undefined_symbols"] == []
    check_demo_scores(run_example(tmp_path, task().images))


@needs_qemu
@needs("clang")
@pytest.mark.parametrize("name", [name for name in TARGETS if name != "x86_64"])
def test_the_demo_under_qemu(name, tmp_path):
    check_demo_under_qemu(tmp_path, TARGETS[name])


@needs_qemu
@needs("clang", "llc")
@pytest.mark.parametrize(("name", "compiler"), [("aarch64", "llc"), ("cortex_m4", "clang")])
def test_the_demo_through_an_older_llvm(name, compiler, tmp_path):
    check_demo_under_qemu(tmp_path, evolve(TARGETS[name], compiler_command=compiler))


@pytest.mark.parametrize(
    ("name", "instruction"), [("aarch64", r"fmla\tv\d+\.4s"), ("riscv64_v", r"vfm(acc|add)\.v")]
)
def test_listings_hold_vector_multiply_adds(name, instruction):
    files = compile_ahead_of_time(task().model, evolve(TARGETS[name], listings=True))
    assert re.search(instruction, files["net.s"].decode())


def test_another_process_gives_the_same_bytes(tmp_path):
    command = [sys.executable, "-m", "xlapy", "aot", DEMO_MODEL, "-o", tmp_path, "--target"]
    shell(*command, TARGETS["aarch64"].triple, PYTHONHASHSEED=7)
    files = compile_ahead_of_time(xlapy.load(DEMO_MODEL), TARGETS["aarch64"])
    assert files == {path.name: path.read_bytes() for path in tmp_path.iterdir()}


@needs_c
def test_two_bundles_link_into_one_program(tmp_path):
    """Their names are ones that the object uses inside too."""
    for name, scale in (("slots", 2), ("xlapy_main", 3)):
        options = AotCompilationOptions(entry_point=name, embed_weights=True)
        write_bundle(tmp_path, affine(np.arange(4, dtype=np.int32) * scale), options)
    (tmp_path / "both.cpp").write_text("""
        #include <cstdio>
        #include "slots.h"
        #include "xlapy_main.h"
        alignas(SLOTS_MEM_ALIGN) int32_t io[SLOTS_MUTABLE_MEM_SIZE / 4];
        alignas(SLOTS_MEM_ALIGN) uint8_t scratch[SLOTS_ACTIVATIONS_MEM_SIZE];
        int main() {
          io[SLOTS_INPUT_0 / 4 + 3] = 10;
          int status = slots((uint8_t *)slots_constants, (uint8_t *)io, scratch);
          std::printf("%d ", io[SLOTS_OUTPUT_0 / 4 + 3]);
          status |= xlapy_main((uint8_t *)xlapy_main_constants, (uint8_t *)io, scratch);
          std::printf("%d", io[XLAPY_MAIN_OUTPUT_0 / 4 + 3]);
          return status;
        }
    """)
    shell("c++", *STRICT, "both.cpp", "slots.o", "xlapy_main.o", "-o", "both", cwd=tmp_path)
    assert shell("./both", cwd=tmp_path).out == "61 91"


@needs_c
def test_embedded_weights_need_no_file(tmp_path):
    weights = np.arange(5, dtype=np.float32)
    write_bundle(tmp_path, affine(weights), AotCompilationOptions(embed_weights=True))
    (tmp_path / "net.weights.bin").unlink()
    result = run_example(tmp_path, weights, compiler=("c++", "-x", "c++"))
    assert result == (weights * weights + 1).tobytes()


@needs_c
def test_loops_scalars_and_empty_tensors(tmp_path):
    def body(build, x, nothing):
        return *counted_loop(build, 5, lambda b, _, total: [b.add(total, total)], x), nothing, x

    write_bundle(tmp_path, Builder.trace([TensorType((), I32), TensorType((0, 3), F32)], body))
    assert run_example(tmp_path, np.int32(3), np.zeros(0)) == np.int32(96).tobytes()


@needs_c
def test_a_tensor_name_stays_text(tmp_path):
    label = 'a"*/\n#error injected\n/*??/\\\u00e9'
    manifest = write_bundle(tmp_path, affine(np.ones(2, np.float32), label))
    (tmp_path / "show.c").write_text(
        '#include <stdio.h>\n#include "net.h"\n'
        "int main(void) { fputs(NET_INPUT_0_NAME, stdout); }\n"
    )
    shell("cc", "-std=c99", *STRICT, "show.c", "-o", "show", cwd=tmp_path)
    assert shell("./show", cwd=tmp_path).out == manifest["inputs"][0]["name"] == label


@pytest.mark.parametrize(
    "name",
    [
        "",
        "9net",
        "a-b",
        "n\u00e9t",
        "net\n",
        "int",
        "class",
        "main",
        "__x",
        "uint8_t",
        "exp",
        "llvm",
    ],
)
def test_a_bad_name_is_refused(name):
    with pytest.raises(xlapy.XlapyError, match="bundle's name"):
        compile_ahead_of_time(affine(np.ones(2)), AotCompilationOptions(entry_point=name))


def test_a_model_too_large_for_the_addresses_is_refused():
    function = Builder.trace([TensorType((1 << 30,), F32)], Builder.negate)
    with pytest.raises(LimitError, match="32-bit"):
        compile_ahead_of_time(function, TARGETS["cortex_m4"])


def test_a_model_that_needs_the_host_is_refused():
    def body(build, x):
        build.apply_all(ops.Outfeed(), x, build.apply(ops.AfterAll()))
        return x

    with pytest.raises(UnsupportedError, match="no host"):
        compile_ahead_of_time(Builder.trace([TensorType((2,), F32)], body))


def test_a_plugin_may_wrap_the_method_that_takes_one_graph():
    class Signing(PipeCompiler):
        def compile_ahead_of_time(self, function, options):
            return {**super().compile_ahead_of_time(function, options), "net.sig": b"signed"}

    compiler = Signing(PipeOptions(target=TARGETS["aarch64"].triple))
    backend = Backend(name="signing", api_version=1, make_compiler=lambda *_: compiler)
    model = affine(np.ones(2, np.float32))
    assert {"net.o", "net.sig"} < compile_ahead_of_time(model, backend=backend).keys()
    with pytest.raises(UnsupportedError, match="cannot ship several capacities"):
        compile_ahead_of_time(model, backend=backend, buckets={"from_data": [4]})


OTHER_TRIPLES = [
    "arm64-apple-darwin",
    "hexagon-unknown-linux-musl",
    "i686-linux-gnu",
    "loongarch64-linux-gnu",
    "mipsel-linux-gnu",
    "powerpc64le-linux-gnu",
    "riscv32-unknown-none-elf",
    "thumbv6m-none-eabi",
    "wasm32-unknown-unknown",
    "x86_64-pc-windows-msvc",
]


@pytest.mark.parametrize("triple", sample(OTHER_TRIPLES, 4))
def test_other_triples_need_at_most_the_compilers_library(triple, tmp_path):
    manifest = write_bundle(tmp_path, task().model, AotCompilationOptions(triple))
    assert all(name.startswith("_") for name in manifest["undefined_symbols"] or ())
    assert (tmp_path / "net.o").stat().st_size > 1000
