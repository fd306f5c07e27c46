"""The `cuda` backend: the shared LLVM emitter on NVIDIA GPUs, or on an emulator of the driver."""

from __future__ import annotations

from typing import get_args

from xlapy.backend import Backend, Compiler, DeviceError, DriverExecutor, StreamExecutor, hookimpl
from xlapy_cuda.device import CudaDriver
from xlapy_cuda.driver import DriverApi, DriverError
from xlapy_cuda.options import Arch, CudaOptions


def _driver(options: CudaOptions) -> DriverApi:
    # Imported here, so that neither mode needs what only the other does.
    if options.mode == "emulate":
        from xlapy_cuda.emulator import EmulatedDriver

        return EmulatedDriver(options.emulated_devices, options.emulated_memory)
    from xlapy_cuda.nvidia import nvidia_driver

    return nvidia_driver()


def _unavailable_reason(options: CudaOptions) -> str | None:
    try:
        reasons = [_too_old(options, each) for each in range(_driver(options).device_count())]
    except ImportError:
        return "cuda-bindings is not installed; run: pip install 'xlapy[cuda]'"
    except DriverError as error:
        return f"no usable NVIDIA driver and GPU: {error}"
    if not reasons:
        return "the NVIDIA driver sees no GPU"
    return reasons[0] if all(reasons) else None


def _too_old(options: CudaOptions, ordinal: int) -> str | None:
    found = _driver(options).architecture(ordinal)
    usable = [arch for arch in get_args(Arch) if int(arch.removeprefix("sm_")) <= found]
    if options.arch in usable:
        return None
    advice = f"use cuda:arch={usable[-1]}" if usable else f"xlapy needs {get_args(Arch)[0]}"
    return f"GPU {ordinal} is sm_{found}, which is older than arch={options.arch}: {advice}"


def _make_compiler(options: CudaOptions) -> Compiler:
    from xlapy_cuda.compiler import CudaCompiler

    return CudaCompiler(options)


def _make_executor(options: CudaOptions, ordinal: int) -> StreamExecutor:
    if reason := _too_old(options, ordinal):
        raise DeviceError(reason)
    driver = CudaDriver(_driver(options), ordinal, options)
    return DriverExecutor(driver, blocking=options.blocking, blocking_option="cuda:blocking=true")


@hookimpl
def xlapy_backend() -> Backend:
    return Backend(
        name="cuda",
        api_version=1,
        summary="NVIDIA GPUs, through PTX and the driver API",
        options=CudaOptions,
        make_compiler=_make_compiler,
        make_executor=_make_executor,
        check_available=_unavailable_reason,
        count_devices=lambda options: _driver(options).device_count(),
    )
