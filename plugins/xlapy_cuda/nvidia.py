"""`DriverApi` on NVIDIA's own, through cuda-bindings."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from xlapy_cuda.driver import DriverApi, DriverError, Grid, Handle, Properties

_LOG_BYTES = 4096
#: CUDA 12.0 and 12.8, as the driver numbers them.
_OLDEST_DRIVER, _ELAPSED_TIME_V2 = 12000, 12080
_ElapsedTime = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_float), ctypes.c_void_p, ctypes.c_void_p
)


def _call(function: Any, *arguments: Any) -> Any:
    """Each binding gives its status, and then its outputs."""
    try:
        status, *outputs = function(*arguments)
    except RuntimeError as error:  # The bindings are newer than the driver, which lacks this call.
        raise DriverError("CUDA_ERROR_NOT_FOUND", f"{function.__name__}: {error}") from error
    if status:
        raise DriverError(status.name, function.__name__)
    return outputs[0] if outputs else None


@cache
def nvidia_driver() -> DriverApi:
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise DriverError("CUDA_ERROR_NOT_INITIALIZED", "loading libcuda") from error
    if status:
        raise DriverError(status.name, "cuInit")
    return _NvidiaDriver()


def _forwarding(function: Any) -> Callable[..., None]:
    """A method whose arguments are the binding's own."""
    return lambda self, *arguments: _call(function, *arguments)


class _NvidiaDriver:
    push_context = _forwarding(cu.cuCtxPushCurrent)
    pop_context = _forwarding(cu.cuCtxPopCurrent)
    synchronize_context = _forwarding(cu.cuCtxSynchronize)
    free = _forwarding(cu.cuMemFree)
    free_pinned = _forwarding(cu.cuMemFreeHost)
    copy_in = _forwarding(cu.cuMemcpyHtoDAsync)
    copy_out = _forwarding(cu.cuMemcpyDtoHAsync)
    copy_within = _forwarding(cu.cuMemcpyDtoDAsync)
    fill = _forwarding(cu.cuMemsetD8Async)
    destroy_stream = _forwarding(cu.cuStreamDestroy)
    synchronize_stream = _forwarding(cu.cuStreamSynchronize)
    destroy_event = _forwarding(cu.cuEventDestroy)
    synchronize_event = _forwarding(cu.cuEventSynchronize)
    unload_module = _forwarding(cu.cuModuleUnload)
    launch_graph = _forwarding(cu.cuGraphLaunch)
    destroy_graph = _forwarding(cu.cuGraphExecDestroy)

    def device_count(self) -> int:
        return int(_call(cu.cuDeviceGetCount))

    def properties(self, ordinal: int) -> Properties:
        device = _call(cu.cuDeviceGet, ordinal)
        name = _call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        return Properties(name, int(_call(cu.cuDeviceTotalMem, device)))

    def architecture(self, ordinal: int) -> int:
        device, attribute = _call(cu.cuDeviceGet, ordinal), cu.CUdevice_attribute
        major = attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        minor = attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
        tens, units = (_call(cu.cuDeviceGetAttribute, each, device) for each in (major, minor))
        return int(10 * tens + units)

    def open_context(self, ordinal: int) -> Handle:
        # The primary context is the one that every other CUDA library in the process shares.
        return _call(cu.cuDevicePrimaryCtxRetain, _call(cu.cuDeviceGet, ordinal))

    def close_context(self, ordinal: int) -> None:
        _call(cu.cuDevicePrimaryCtxRelease, _call(cu.cuDeviceGet, ordinal))

    def allocate(self, size: int) -> int:
        return int(_call(cu.cuMemAlloc, size))

    def allocate_pinned(self, size: int) -> int:
        return int(_call(cu.cuMemHostAlloc, size, 0))

    def create_stream(self) -> Handle:
        return _call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value)

    def wait_event(self, stream: Handle, event: Handle) -> None:
        _call(cu.cuStreamWaitEvent, stream, event, 0)

    def record_event(self, stream: Handle) -> Handle:
        event = _call(cu.cuEventCreate, 0)
        _call(cu.cuEventRecord, event, stream)
        return event

    def event_is_done(self, event: Handle) -> bool:
        (status,) = cu.cuEventQuery(event)
        if status and status != cu.CUresult.CUDA_ERROR_NOT_READY:
            raise DriverError(status.name, "cuEventQuery")
        return not status

    def seconds_between(self, start: Handle, end: Handle) -> float:
        if _call(cu.cuDriverGetVersion) >= _ELAPSED_TIME_V2:
            return float(_call(cu.cuEventElapsedTime, start, end)) / 1000
        # cuda-bindings 13 knows only the newer form, so ask the driver for the one that it has.
        address = _call(cu.cuGetProcAddress, b"cuEventElapsedTime", _OLDEST_DRIVER, 0)
        milliseconds = ctypes.c_float()
        if status := _ElapsedTime(int(address))(milliseconds, int(start), int(end)):
            raise DriverError(cu.CUresult(status).name, "cuEventElapsedTime")
        return milliseconds.value / 1000

    def load_module(self, image: bytes, kernels: Sequence[str]) -> tuple[Handle, list[Handle]]:
        log, jit = bytearray(_LOG_BYTES), cu.CUjit_option
        options = [jit.CU_JIT_ERROR_LOG_BUFFER, jit.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        status, module = cu.cuModuleLoadDataEx(image + b"\0", 2, options, [log, _LOG_BYTES])
        if status:
            message = log.partition(b"\0")[0].decode(errors="replace")
            raise DriverError(status.name, f"cuModuleLoadDataEx {message}".strip())
        return module, [_call(cu.cuModuleGetFunction, module, name.encode()) for name in kernels]

    def launch(
        self, function: Handle, blocks: int, threads: int, addresses: Sequence[int], stream: Handle
    ) -> None:
        table = _parameter_table(addresses)
        grid_shape, block_shape, pointers = (blocks, 1, 1), (threads, 1, 1), ctypes.addressof(table)
        _call(cu.cuLaunchKernel, function, *grid_shape, *block_shape, 0, stream, pointers, 0)

    def create_graph(self, grids: Sequence[Grid]) -> Handle:
        # Built node by node: a stream capture fails if any other thread waits for the context.
        graph = _call(cu.cuGraphCreate, 0)
        try:
            before: list[Handle] = []
            for function, blocks, threads, addresses in grids:
                node, table = cu.CUDA_KERNEL_NODE_PARAMS(), _parameter_table(addresses)
                node.func, node.kernelParams = function, ctypes.addressof(table)
                node.gridDimX, node.gridDimY, node.gridDimZ = blocks, 1, 1
                node.blockDimX, node.blockDimY, node.blockDimZ = threads, 1, 1
                before = [_call(cu.cuGraphAddKernelNode, graph, before, len(before), node)]
            return _call(cu.cuGraphInstantiate, graph, 0)
        finally:
            _call(cu.cuGraphDestroy, graph)


def _parameter_table(addresses: Sequence[int]) -> ctypes.Array[ctypes.c_uint64]:
    """A pointer to each argument, and then the arguments. The driver copies them during a call."""
    count = len(addresses)
    table = (ctypes.c_uint64 * (2 * count))()
    first = ctypes.addressof(table) + 8 * count
    table[:] = [*range(first, first + 8 * count, 8), *addresses]
    return table
