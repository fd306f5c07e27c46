"""The cuda backend beside the GPU's copy bandwidth and cuBLAS. Run: python -m benchmarks.cuda

Inputs and outputs stay on the GPU. Our time is the sum of a program's kernels, by the GPU's clock.
"""

from __future__ import annotations

import importlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import click
import numpy as np
from attrs import frozen

import xlapy
from xlapy.backend import get_backend
from xlapy.ir import BF16, F32, Array, Builder, ElementType, TensorType, Value, ops

_REPEATS = 15
_COPY_BYTES = 1 << 30


@frozen
class Row:
    name: str
    body: Callable[..., Value]
    shapes: tuple[tuple[int, ...], ...]
    element: ElementType = F32


def _gelu(build: Builder, x: Value, bias: Value) -> Value:
    return build.apply(ops.Gelu(True), build.add(x, build.broadcast_to(bias, x.shape)))


def memory_bound_rows(offset: int) -> Iterator[Row]:
    rows, columns = 65536 + offset, 1024 + offset
    matrix = (rows, columns)
    yield Row("add", Builder.add, (matrix, matrix))
    yield Row("gelu", _gelu, (matrix, (columns,)))
    yield Row("softmax", lambda build, x: build.apply(ops.Softmax(1), x), (matrix,))
    yield Row("layer_norm", lambda build, x: build.apply(ops.LayerNorm(1e-5), x), (matrix,))
    yield Row("row_sum", lambda build, x: build.reduce_sum(x, 1), (matrix,))
    yield Row("column_sum", lambda build, x: build.reduce_sum(x, 0), (matrix,))
    yield Row("total", lambda build, x: build.reduce_sum(x, (0, 1)), (matrix,))
    yield Row("matvec", Builder.matmul, ((1, rows), matrix))
    turned = (matrix, (columns, rows))
    yield Row("transpose_add", lambda b, x, y: b.add(b.transpose(x, (1, 0)), y), turned)


def time_kernels(row: Row, backend: str) -> tuple[float, int]:
    """Seconds for one run, and the bytes of its inputs and output. `cpu` checks the result."""
    types = [TensorType(shape, row.element) for shape in row.shapes]
    function, random = Builder.trace(types, row.body, "main"), np.random.default_rng(0)
    inputs = [random.standard_normal(x, np.float32).astype(row.element.dtype) for x in row.shapes]
    run = xlapy.compile(function, backend, fallback=False)
    resident = [xlapy.device_put(array, backend) for array in inputs]
    actual = np.asarray(run(*resident)[0])
    expected = np.asarray(xlapy.compile(function, "cpu")(*inputs)[0]).astype(np.float32)
    error = np.linalg.norm(actual.astype(np.float32) - expected) / np.linalg.norm(expected)
    if not error < 1e-3:
        raise click.ClickException(f"{row.name} differs from cpu by {error:.1e} of its norm")
    samples = [sum(event.duration for event in run.profile(*resident)) for _ in range(_REPEATS)]
    return statistics.median(samples), sum(array.nbytes for array in (*inputs, actual))


def _best_seconds(action: Callable[[], object]) -> float:
    samples = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        action()
        samples.append(time.perf_counter() - start)
    return min(samples)


def copy_bandwidth(backend: str) -> tuple[str, float]:
    """The device's name, and the bytes read plus written a second by the driver's own copy."""
    executor = get_backend(backend).create_executor()
    source, target = executor.acquire(_COPY_BYTES), executor.acquire(_COPY_BYTES)
    seconds = _best_seconds(lambda: executor.copy_on_device(target, source))
    executor.release(source)
    executor.release(target)
    return executor.description.name, 2 * _COPY_BYTES / seconds


def _torch(torch: Any, matrix: Array, dtype: str) -> Callable[[], object]:
    torch.backends.cuda.matmul.allow_tf32 = False
    x = torch.from_numpy(matrix).cuda().to(getattr(torch, dtype))
    return lambda: ([x @ x for _ in range(8)], torch.cuda.synchronize())


def _cupy(cupy: Any, matrix: Array, dtype: str) -> Callable[[], object]:
    if dtype != "float32":
        raise RuntimeError(f"CuPy is the peer only for float32, not {dtype}")
    x = cupy.asarray(matrix)
    return lambda: ([x @ x for _ in range(8)], cupy.cuda.Device().synchronize())


def _jax(jax: Any, matrix: Array, dtype: str) -> Callable[[], object]:
    x = jax.device_put(matrix, jax.devices("gpu")[0]).astype(dtype)
    square = jax.jit(lambda x: jax.numpy.matmul(x, x, precision="highest"))
    return lambda: jax.block_until_ready([square(x) for _ in range(8)])


def time_peer_matmul(size: int, element: ElementType) -> tuple[str, float] | None:
    """cuBLAS with no TF32, through the first library here that reaches the GPU."""
    matrix = np.random.default_rng(0).standard_normal((size, size), np.float32)
    for name, prepare in (("torch", _torch), ("cupy", _cupy), ("jax", _jax)):
        try:
            eight_products = prepare(importlib.import_module(name), matrix, element.dtype.name)
        except (ImportError, RuntimeError, AssertionError):
            continue
        return name, _best_seconds(eight_products) / 8
    return None


@click.command()
@click.option("--backend", default="cuda", help="The backend, with its options.")
def main(backend: str) -> None:
    name, bandwidth = copy_bandwidth(backend)
    click.echo(f"{name}: the driver copies {bandwidth / 1e9:.0f} GB/s")
    for offset in (0, 3):
        for row in memory_bound_rows(offset):
            seconds, moved = time_kernels(row, backend)
            size = "x".join(map(str, max(row.shapes, key=math.prod)))
            share = moved / seconds / bandwidth
            click.echo(f"{row.name:14}{size:12}{seconds * 1e6:8.0f} us{share:6.0%} of copy")
    for element, side in itertools.product((F32, BF16), (4096, 4099, 1024)):
        row = Row(f"matmul {element}", Builder.matmul, ((side, side),) * 2, element)
        seconds, _ = time_kernels(row, backend)
        peer = time_peer_matmul(side, element)
        beside = f"{peer[1] / seconds:.0%} of cuBLAS ({peer[0]})" if peer else "no peer found"
        rate = 2 * side**3 / seconds / 1e12
        click.echo(f"{row.name:14}{side:<12}{seconds * 1e6:8.0f} us{rate:6.1f} TFLOP/s, {beside}")


if __name__ == "__main__":
    main()
