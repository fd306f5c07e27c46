"""What the CPU benchmark measures besides its rows."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import jax
import numpy as np
import onnx
from attrs import frozen

import xlapy
from benchmarks.engines import on_onnx_runtime, on_openvino, on_xla, on_xlapy
from benchmarks.timing import Effort, Timing, time_interleaved, timed
from benchmarks.workloads import Workload, aligned, op_chain
from xlapy.instructions import peak_live_bytes

CHAIN_LENGTHS = (2_000, 20_000)


@frozen
class ThreadScaling:
    one_thread: Timing
    two_threads: Timing
    speedup: float


@frozen
class CompileScaling:
    lengths: tuple[int, ...]
    seconds: tuple[float, ...]
    ratio: float


@frozen
class ArenaUse:
    arena_bytes: int
    peak_live_bytes: int
    ratio: float
    #: What the kernels need besides, such as room for packed panels.
    workspace_bytes: int


def _compile_chain(length: int, backend: str) -> None:
    on_xlapy(op_chain(length), [np.zeros(64, np.float32)] * 2, backend)


def warm_up(backend: str) -> None:
    """Or the first row would pay for each engine's imports and threads."""
    x = np.zeros(1 << 20, np.float32)
    lowered = jax.jit(jax.numpy.floor_divide).lower(x, x)
    on_xlapy(lowered.as_text(), [x, x], backend)()
    on_xla(lowered, [x, x])()


def warm_up_onnx(backend: str, folder: Path) -> None:
    """The same for the engines that read ONNX files."""
    path, inputs = folder / "warm_up.onnx", [np.zeros(4, np.float32)]
    text = '<ir_version: 8, opset_import: ["": 18]> g (float[4] x) => (float[4] y) { y = Abs(x) }'
    onnx.save(onnx.parser.parse_model(text), path)
    on_xlapy(path, inputs, backend)()
    on_onnx_runtime(path, inputs, 1)()
    with suppress(ImportError):
        on_openvino(path, inputs, 1)()


def measure_thread_scaling(workload: Workload, effort: Effort) -> ThreadScaling:
    text, inputs = workload.lower().as_text(), workload.inputs()
    calls = [on_xlapy(text, inputs, f"cpu:threads={count}") for count in (1, 2)]
    one, two = time_interleaved(calls, effort)
    return ThreadScaling(one, two, one.median / two.median)


def measure_compile_scaling(backend: str, lengths: Sequence[int] = CHAIN_LENGTHS) -> CompileScaling:
    """Time from text to executable for a short and a long chain."""
    seconds = [timed(partial(_compile_chain, length, backend))[1] for length in lengths]
    return CompileScaling(tuple(lengths), tuple(seconds), seconds[-1] / seconds[0])


def measure_tiny_call(backend: str, effort: Effort) -> list[Timing]:
    """Ours and JAX's, from NumPy arrays to a finished result on the device."""
    x = aligned(np.ones(16, np.float32))
    theirs = jax.jit(jax.numpy.add).lower(x, x)
    run, jitted = xlapy.compile(xlapy.parse(theirs.as_text()), backend), theirs.compile()
    return time_interleaved([partial(run, x, x), lambda: jitted(x, x).block_until_ready()], effort)


def measure_arena(workload: Workload, backend: str) -> ArenaUse:
    model = xlapy.parse(workload.lower().as_text())
    (partition,) = xlapy.compile(model, backend, fallback=False, lazy=True).stages().partitions
    if partition.program is None:
        raise xlapy.XlapyError(f"backend {backend!r} plans its own memory, so it has no arena")
    arena, peak = partition.program.arena.size, peak_live_bytes(partition.program)
    return ArenaUse(arena, peak, arena / peak, partition.executable.scratch_size - arena)
