"""This machine's ceilings, measured: the peak multiply-add rate, and the rate of moving memory."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from xlapy.codegen import LoadedObject, Target, compile_object
from xlapy.ir import Function, ops

_CHAINS = 12
_STEPS = 2_000_000
_TRIALS = 15


def _native(target: Target, body: str, carried: int) -> Callable[[int, int, int], None]:
    """`for i in range(count): body`, with `%s<n>` carried round the loop as `%t<n>`."""
    vector = f"<{target.machine.lanes(4)} x float>"
    phis = "".join(
        f"%s{n} = phi V [splat (float {n}.0), %entry], [%t{n}, %loop]\n" for n in range(carried)
    )
    keep = "".join(f"store volatile V %t{n}, ptr %sink\n" for n in range(carried))
    ir = f"""define void @probe(ptr %source, ptr %target, i64 %count) {{
        entry: %sink = alloca V\n %x = load V, ptr %source, align 4\n br label %loop
        loop: %i = phi i64 [0, %entry], [%next, %loop]\n {phis} {body}
        %next = add i64 %i, 1\n %more = icmp slt i64 %next, %count
        br i1 %more, label %loop, label %exit
        exit: {keep} ret void }}"""
    code = LoadedObject(compile_object(ir.replace("V", vector), target), ["probe"])
    kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    return lambda *arguments: kind(code.address("probe"))(*arguments)


def _best_rate(work: Callable[[int], float], threads: int) -> float:
    """`work(thread)` gives how much it did. The best of several trials, all threads at once."""
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_TRIALS):
            start = time.perf_counter()
            rates.append(sum(pool.map(work, range(threads))) / (time.perf_counter() - start))
    return max(rates)


@cache
def peak_flops(target: Target) -> float:
    """f32 operations a second, from independent chains of multiply-adds in registers."""
    step = "%p{0} = fmul contract V %x, %s{0}\n %t{0} = fadd contract V %p{0}, %x\n"
    probe = _native(target, "".join(map(step.format, range(_CHAINS))), _CHAINS)
    half = np.full(64, 0.5, np.float32)

    def work(_: int) -> float:
        probe(half.ctypes.data, 0, _STEPS)
        return 2.0 * _STEPS * _CHAINS * target.machine.lanes(4)

    return _best_rate(work, target.machine.threads)


def bandwidth(target: Target, read_bytes: int, written_bytes: int) -> float:
    """Bytes a second, for a loop that only reads and writes this much, again and again.

    The sizes matter: a small working set is served by a cache, and a store costs more than a load.
    """
    threads, size = target.machine.threads, target.machine.vector_bytes
    reads = max(round(read_bytes / written_bytes), 1) if 8 * written_bytes > read_bytes else 4
    writes = int(8 * written_bytes > read_bytes)
    count = read_bytes // (threads * reads * size)
    body = "".join(
        f"%o{n} = mul i64 %count, {n}\n %k{n} = add i64 %o{n}, %i\n"
        f"%a{n} = getelementptr V, ptr %source, i64 %k{n}\n %v{n} = load V, ptr %a{n}, align 4\n"
        f"%t{n} = fadd V %v{n}, %s{n}\n"
        for n in range(reads)
    )
    body += "%b = getelementptr V, ptr %target, i64 %i\n store V %v0, ptr %b, align 4\n" * writes
    probe = _native(target, body, reads)
    sources, targets = (
        np.ones((threads, n * count * size // 4 + 16), np.float32) for n in (reads, 1)
    )

    def work(thread: int) -> float:
        source, sink = (-(-each[thread].ctypes.data // 64) * 64 for each in (sources, targets))
        for _ in range(20):
            probe(source, sink, count)
        return 20.0 * count * size * (reads + writes)

    return _best_rate(work, threads)


def _multiply_adds(function: Function) -> int | None:
    """None if a loop hides how often its products run."""
    total = 0
    for node in function.nodes:
        if isinstance(node.op, ops.DotGeneral):
            total += node.type.size * math.prod(
                node.operands[0].shape[a] for a in node.op.lhs_contracting
            )
        elif isinstance(node.op, ops.Convolution):
            weights = node.operands[1].type
            total += node.type.size * weights.size // weights.shape[node.op.kernel_axes[0]]
        elif isinstance(node.op, ops.Attention):
            queries, keys = (each.type for each in node.operands[:2])
            total += (queries.size + node.type.size) * keys.shape[2]
        elif isinstance(node.op, ops.While):
            return None
    return total


def least_seconds(function: Function, target: Target) -> tuple[float | None, str]:
    """The roofline: the time that its products need, or that its inputs and outputs do."""
    products = _multiply_adds(function)
    if products is None:
        return None, ""
    read, written = (
        sum(v.type.nbytes for v in values) for values in (function.parameters, function.results)
    )
    times = {"flops": 2 * products / peak_flops(target)}
    if products < 4 * read:
        times["bytes"] = (read + written) / bandwidth(target, read, written)
    bound = max(times, key=times.__getitem__)
    return times[bound], bound
