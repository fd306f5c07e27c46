"""The `opencl` backend: kernels in OpenCL C, which the device's own driver builds."""

from xlapy.backend import Backend, BackendUnavailableError, Compiler, DriverExecutor, hookimpl
from xlapy_opencl.options import OpenClOptions

# The other modules are imported on first use, so that it can be listed with no pyopencl.


def _unavailable_reason(options: OpenClOptions) -> str | None:
    try:
        _count_devices(options)
    except ModuleNotFoundError as error:
        return f"{error.name} is not installed; run: pip install 'xlapy[opencl]'"
    except BackendUnavailableError as error:
        return str(error)
    return None


def _count_devices(options: OpenClOptions) -> int:
    from xlapy_opencl.devices import find_devices

    return len(find_devices(options))


def _make_compiler(options: OpenClOptions) -> Compiler:
    if reason := _unavailable_reason(options):
        raise BackendUnavailableError(f"backend 'opencl' needs its device to compile: {reason}")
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
        check_available=_unavailable_reason,
        count_devices=_count_devices,
    )
