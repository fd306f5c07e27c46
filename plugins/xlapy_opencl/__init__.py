"""The `opencl` backend: kernels in OpenCL C, which the device's own driver builds."""

from xlapy.backend import Backend, BackendUnavailableError, Compiler, DriverExecutor, hookimpl
from xlapy_opencl.options import OpenClOptions


def _count_devices(options: OpenClOptions) -> int:
    try:  # The other modules are imported on first use, so that listing needs no pyopencl.
        from xlapy_opencl.devices import find_devices
    except ModuleNotFoundError as error:
        advice = "run: pip install 'xlapy[opencl]'"
        raise BackendUnavailableError(f"{error.name} is not installed; {advice}") from None
    return len(find_devices(options))


def _make_compiler(options: OpenClOptions) -> Compiler:
    _count_devices(options)
    from xlapy_opencl.compiler import OpenClCompiler

    return OpenClCompiler(options)


def _make_executor(options: OpenClOptions, ordinal: int) -> DriverExecutor:
    from xlapy_opencl.driver import OpenClDriver

    driver = OpenClDriver(options, ordinal)
    return DriverExecutor(driver, blocking=options.blocking, blocking_option="opencl:blocking=true")


@hookimpl
def xlapy_backend() -> Backend:
    return Backend(
        name="opencl",
        api_version=1,
        summary="GPUs and CPUs with an OpenCL driver, through generated OpenCL C",
        options=OpenClOptions,
        make_compiler=_make_compiler,
        make_executor=_make_executor,
        # What counting raises is the reason.
        check_available=lambda options: None if _count_devices(options) else "it has no device",
        count_devices=_count_devices,
        driver_module="pyopencl",
    )
