"""Every engine behind one signature: compile, and give a call that returns NumPy arrays."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

import xlapy
from benchmarks.timing import Call
from xlapy.ir import Array

_PRODUCTS = ("FullyConnected", "MatMul", "Convolution")


def on_xlapy(
    source: str | Path | xlapy.Model,
    inputs: Sequence[Array],
    backend: str,
    precision: str | None = None,
) -> Call:
    """From StableHLO text, a model file, or a model."""
    source = xlapy.parse(source) if isinstance(source, str) else source
    model = xlapy.load(source) if isinstance(source, Path) else source
    run = xlapy.compile(model, backend, fallback=False, lazy=True, precision=precision)
    run.prepare(*map(xlapy.ir.TensorType.of, inputs))
    return lambda: [np.asarray(output) for output in run(*inputs)]


def on_xla(lowered: jax.stages.Lowered, inputs: Sequence[Array]) -> Call:
    """JAX's native dispatch is the cheapest way into XLA, and it copies no aligned array."""
    run = lowered.compile()
    return lambda: [np.asarray(output) for output in jax.tree.leaves(run(*inputs))]


def on_iree(text: str, inputs: Sequence[Array], cpu: str) -> Call:
    """IREE would copy its inputs on every call, so it is given them on its device."""
    from iree import compiler, runtime

    flags = [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-cpu={cpu}",
        "--iree-opt-level=O2",
        "--iree-opt-data-tiling",
    ]
    binary = compiler.compile_str(text, input_type="stablehlo", extra_args=flags)
    config = runtime.Config("local-task")
    module = runtime.load_vm_module(
        runtime.VmModule.copy_buffer(config.vm_instance, binary), config
    )
    resident = [runtime.asdevicearray(config.device, array) for array in inputs]
    return lambda: [output.to_host() for output in jax.tree.leaves(module["main"](*resident))]


def on_onnx_runtime(path: Path, inputs: Sequence[Array], threads: int) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    named = {each.name: array for each, array in zip(session.get_inputs(), inputs)}
    return lambda: session.run(None, named)


def on_openvino(path: Path, inputs: Sequence[Array], threads: int, precision: str = "f32") -> Call:
    # Importing its converter, which is not needed, would send usage data to its makers.
    sys.modules.setdefault("openvino.tools.ovc", None)
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({number: list(array.shape) for number, array in enumerate(inputs)})
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    compiled = core.compile_model(model, "CPU", {"PERFORMANCE_HINT": "LATENCY", **settings})
    if precision != "f32":
        # It takes the hint on any processor, and widens whatever it has no instructions for.
        layers = (each.get_rt_info() for each in compiled.get_runtime_model().get_ops())
        products = (each for each in layers if each["layerType"].astype(str) in _PRODUCTS)
        used = sorted({each["runtimePrecision"].astype(str) for each in products})
        print(f"{path.name}: asked for {precision}, OpenVINO multiplies in {' and '.join(used)}")
    request = compiled.create_infer_request()
    return lambda: list(request.infer(inputs, share_inputs=True, share_outputs=True).values())
