"""Wrote `files/`. It runs only on xlapy 0.1: `python write_files.py FOLDER`."""

import os
import sys
from importlib import metadata
from pathlib import Path

import llvmlite.binding as llvm

# Pose as the first x86-64 processor, so that the machine code runs on every later one.
BASELINE = {"64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2"}
FEATURES = {name: name in BASELINE for name in llvm.get_host_cpu_features()}
llvm.get_host_cpu_features = lambda: FEATURES
llvm.get_host_cpu_name = lambda: "x86-64"
os.environ["XLAPY_CACHE"] = "off"
sys.path.insert(0, str(Path(__file__).with_name("plugins")))

import numpy as np
import xlapy_old_graph
import xlapy_old_kernels
import xlapy_old_llvm
from hypothesis import HealthCheck, Phase, given, settings
from vendor_values import Precision, Tile

import xlapy
from xlapy.backend import AotCompilationOptions, get_backend, pack
from xlapy.ir import *
from xlapy.ir import ops
from xlapy.passes import fuse
from xlapy.quantize import quantize
from xlapy.runtime import compile_ahead_of_time
from xlapy.text import print_module
from xlapy_conformance.case import Case
from xlapy_conformance.reproducers import KnownFailure, reproducer_text, write_known_failures
from xlapy_conformance.strategies import OP_NAMES, op_cases

WEIGHTS = (np.arange(32).reshape(8, 4) % 5 - 2).astype(np.float32)
X = TensorType((3, 8), F32)
VECTOR = TensorType((4,), F32)


def traced(body, *types):
    return Builder.trace(types, body, "main")


def dense(element=F32):
    build = Builder()
    product = build.matmul(build.input((3, 8), element, "x"), build.constant(WEIGHTS, element))
    return build.module(build.maximum(build.add(product, 1), 0))


def control_flow(build, x, trips, branch):
    types = [TensorType((), I32), TensorType((), I32), VECTOR]
    condition = Builder.trace(types, lambda b, i, n, x: b.compare("LT", i, n))
    body = Builder.trace(types, lambda b, i, n, x: (b.add(i, 1), n, b.add(b.add(x, x), 1)))
    *_, grown = build.apply_all(ops.While(condition, body), build.constant(0, I32), trips, x)
    branches = [Builder.trace([VECTOR], each) for each in (Builder.negate, lambda b, x: b.add(x, 10))]
    return build.apply_all(ops.Case(branches), branch, grown)


CONTROL_FLOW = traced(control_flow, VECTOR, TensorType((), I32), TensorType((), I32))


def host_steps(build, x):
    """A loop of two rounds that only the host can drive."""

    def step(b, i, x, token):
        data, token = b.apply_all(ops.Infeed([VECTOR]), token)
        b.location = Location("model.mlir", 7, 3)
        x = b.apply(ops.CustomCall("scale", [VECTOR], config="5"), b.add(x, data))
        return b.add(i, 1), x, b.apply(ops.Outfeed(), x, token)

    state = build.constant(0, I32), x, build.apply(ops.AfterAll())
    types = [each.any_type for each in state]
    loop = ops.While(Builder.trace(types, lambda b, i, *_: b.compare("LT", i, 2)), Builder.trace(types, step))
    return build.negate(build.apply_all(loop, *state)[1])


def tuples(build, pair):
    x, n = (build.apply(ops.GetTupleElement(at), pair) for at in (0, 1))
    return build.apply(ops.Tuple(), build.add(n, 1), build.apply(ops.Tuple(), build.negate(x), x))


BUCKETS = f"""
func.func @main(%x: tensor<?x8xf32> loc("x")) -> (tensor<?x4xf32>, tensor<8xf32>) {{
  %w = stablehlo.constant dense<{WEIGHTS.tolist()}> : tensor<8x4xf32>
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
      : (tensor<?x8xf32>, tensor<8x4xf32>) -> tensor<?x4xf32>
  %top = stablehlo.constant dense<1000.0> : tensor<f32>
  %least = stablehlo.reduce(%x init: %top) applies stablehlo.minimum across dimensions = [0]
      : (tensor<?x8xf32>, tensor<f32>) -> tensor<8xf32>
  return %y, %least : tensor<?x4xf32>, tensor<8xf32>
}}"""
STATIC_INPUT = """
func.func @main(%size: tensor<1xi32> loc("size")) -> tensor<?xi32> {
  %y = stablehlo.dynamic_iota %size, dim = 0 : (tensor<1xi32>) -> tensor<?xi32>
  return %y : tensor<?xi32>
}"""
NAMED = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = stablehlo.composite "acme.flip" %x {decomposition = @flip, composite_attributes = {
      n = 3 : i32, gain = 0.5 : f32, mode = "fast", on = true, sizes = [1, 2], type = f32,
      table = dense<[1, 2]> : tensor<2xi32>, axes = array<i64: 0, 1>, inner = {flag}}}
      : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
func.func private @flip(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = stablehlo.reverse %x, dims = [0] : tensor<4xf32>
  return %y : tensor<4xf32>
}"""


def write_models():
    def save(name, model, backend, fallback=False, **options):
        run = xlapy.compile(model, backend, fallback, **options)
        run.save(f"{name}.xlapy")
        print(name, [x.op for x in run.report.fallbacks], [x.op for x in run.report.host_steps])

    cpu = "cpu:threads=2"
    for name, backend in {
        "cpu": cpu,
        "cpu_aarch64": "cpu:target=aarch64-unknown-linux-gnu",
        "npu": "npu",
        "dsp_functional": "dsp:mode=functional",
        "dsp_qemu": "dsp:mode=qemu",
        "cuda_emulate": "cuda:mode=emulate",
        "cuda_gpu": "cuda:mode=gpu",
        "old_graph": xlapy_old_graph.xlapy_backend(),
        "old_llvm": xlapy_old_llvm.xlapy_backend(),
        "old_kernels": xlapy_old_kernels.xlapy_backend(),
    }.items():
        save(f"dense_{name}", dense(), backend)
        save(f"control_flow_{name}", CONTROL_FLOW, backend)
    save("buckets", xlapy.parse(BUCKETS), cpu, buckets={"x:0": [2, 8]}, padding={"x": 50})
    save("host_steps", traced(host_steps, VECTOR), cpu, custom_calls={"scale": np.negative})
    save("narrowed", dense(), cpu, precision="f16")
    save("donation", traced(Builder.add, VECTOR, VECTOR), cpu, donate=[0])
    save("tuples", traced(tuples, TupleType((VECTOR, TensorType((), I32)))), cpu)
    narrow = xlapy_old_kernels.narrow_backend()
    save("host_fitting", traced(lambda b, x: b.add(x, x), TensorType((2, 1, 3, 20), F32)), narrow)
    save("fallback", traced(lambda b, x: b.add(b.apply(ops.Popcnt(), b.multiply(x, x)), 1), TensorType((4096,), I32)), narrow, cpu)
    save("fallback_dsp", traced(lambda b, x, y: (b.add(x, x), b.multiply(y, y)), VECTOR, TensorType((4,), F64)), "dsp:mode=functional", cpu)
    run = xlapy.compile(xlapy.parse(STATIC_INPUT), cpu, False)
    run([3]), run([5])
    run.save("static_input.xlapy")
    (partition,) = xlapy.compile(dense(), "npu", False).stages().partitions
    Path("dense.npu").write_bytes(partition.executable.serialize())


def small_case(name):
    found = []

    @settings(max_examples=12, derandomize=True, database=None, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(op_cases(name))
    def collect(case):
        found.append(case)

    collect()
    packed = [(case.function, case.arguments, evaluate(case.function, case.arguments)) for case in found]
    small = [each for each in packed if len(pack(each)) < 3000]
    return small[-1] if small else min(packed, key=lambda each: len(pack(each)))


def write_archives():
    byte = QuantizedType(I8, F32, scales=[0.5], zero_points=[-3])
    build = Builder()
    x = build.input((4, 4), I8)
    quantized = build.finish(build.apply(ops.Quantized(ops.DotGeneral((), (), (1,), (0,), F32), (byte, byte), byte), x, x))
    graphs = {
        "dense": dense(),
        "fused": fuse(dense().main),
        "control_flow": CONTROL_FLOW,
        "named": xlapy.parse(NAMED).specialize().main,
        "quantized": quantized,
        "int8": quantize(dense(), {"x": ROWS}).model.specialize([X]).main,
    }
    Path("graphs.pack").write_bytes(pack(graphs))
    Path("ops.pack").write_bytes(pack({name: small_case(name) for name in OP_NAMES}))
    add = Builder.trace([TensorType((), F32)] * 2, Builder.add)
    Path("values.pack").write_bytes(pack({
        "plain": (None, True, -(2**70), 0.1, float("-inf"), "é", b"\0\xff", frozenset({1, 2}), {(1, 2): [3]}),
        "arrays": (WEIGHTS, WEIGHTS.astype(BF16.dtype), np.array([True, False]), np.zeros((0, 2), np.int8), np.array(1 + 2j, np.complex64)),
        "vendor": Tile("a", (8, 4), Precision.HALF, WEIGHTS, Tile("b", (), Precision.FULL, WEIGHTS[0])),
        "ir": (Kind.INTEGER, BF16, TupleType((X, TokenType())), Location("m.mlir", 7, 3, "n"), ProcessGrid(2, 3), byte),
        "collectives": (ops.AllGather(axis=0, count=2), ops.AllReduce(body=add), ops.CollectivePermute(pairs=((0, 1),)), ops.Send(3), ops.Recv(3, [X])),
    }))


ROWS = (np.arange(96).reshape(12, 8) % 7 - 3).astype(np.float32)


def write_texts():
    build = Builder()
    product = build.matmul(build.input((3, 8), F32, "x"), build.constant(WEIGHTS))
    Path("softmax.mlir").write_text(print_module(build.module(build.apply(ops.Softmax(axis=1), product))))
    Path("control_flow.mlir").write_text(print_module(CONTROL_FLOW))
    Path("dense.mlir").write_text(print_module(dense()))
    Path("fused.mlir").write_text(print_module(fuse(dense().main)))
    result = quantize(dense(), {"x": ROWS})
    Path("int8.mlir").write_text(print_module(result.model.specialize([X])))
    result.profile.save("profile.json")

    ties = np.float32([0.5, 1.5, 2.5, -0.5])
    case = Case(traced(lambda b, x: b.apply(ops.RoundNearestEven(), x), VECTOR), (ties,))
    text = reproducer_text(case, "round_nearest_even-f32-wrong", [np.rint(ties)], [np.floor(ties + 0.5)])
    Path("reproducer.mlir").write_text(text)
    write_known_failures(Path("known_failures.json"), [
        KnownFailure("round_nearest_even-f32-wrong", "ties round up", text),
        KnownFailure("out_of_memory-wrong", "the driver aborts", check="interface[out_of_memory]"),
    ])
    options = AotCompilationOptions("thumbv7em-none-eabihf", "cortex-m4", entry_point="dense")
    Path("dense.manifest.json").write_bytes(compile_ahead_of_time(dense(), options)["dense.manifest.json"])


assert metadata.version("xlapy").startswith("0.1.")
os.chdir(sys.argv[1])
write_models()
write_archives()
write_texts()
