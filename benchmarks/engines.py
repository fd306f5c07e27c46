"""Every engine behind one signature: compile, and give a call that returns NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

import xlapy
from benchmarks.timing import Call
from xlapy.ir import Array


def on_xlapy(source: str | Path | xlapy.Model, inputs: Sequence[Array], backend: str) -> Call:
    """From StableHLO text, a model file, or a model."""
    source = xlapy.parse(source) if isinstance(source, str) else source
    model = xlapy.load(source) if isinstance(source, Path) else source
    run = xlapy.compile(model, backend, fallback=False, lazy=True)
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
