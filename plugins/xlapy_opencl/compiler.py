"""The SDK's compiler for the C family, fitted to what one device reports."""

from collections.abc import Sequence
from pathlib import Path
from platform import machine as host_architecture

import pyopencl as cl

from xlapy.backend import Deviation
from xlapy.codegen import DriverTable, SourceCompiler
from xlapy.ir import BF16, C64, F16, F32
from xlapy.kernels import GridMachine, Machine
from xlapy_opencl.devices import SUBGROUP_THREADS, find_devices, version
from xlapy_opencl.dialect import opencl_c
from xlapy_opencl.options import OpenClOptions

_FLOATS = cl.device_fp_config
_TABLE = Path(__file__).with_name("xlapy_opencl.c"), "xlapy_opencl_driver"


def _vector_machine(device: cl.Device) -> Machine:
    """OpenCL tells neither the number of registers nor any cache but the last."""
    width, cores = 4 * device.native_vector_width_float, device.max_compute_units
    registers = 32 if width == 64 or host_architecture() in ("aarch64", "arm64") else 16
    l2_bytes = min(max(device.global_mem_cache_size // cores, 256 << 10), 1 << 20)
    return Machine(width, registers, l2_bytes=l2_bytes, threads=cores, narrow_storage=True)


class OpenClCompiler(SourceCompiler):
    live_extents = True

    def __init__(self, options: OpenClOptions) -> None:
        device = self.device = find_devices(options)[0]
        has = device.extensions.split().__contains__
        by_kind = "vector" if device.type & cl.device_type.CPU else "grid"
        on_grid = (by_kind if options.schedules == "auto" else options.schedules) == "grid"
        shuffles = has("cl_khr_subgroup_shuffle") and version(device) >= (3, 0)
        subgroups = options.subgroups and on_grid and shuffles
        # Some drivers keep a little local memory for themselves.
        self.local_bytes = max(device.local_mem_size - 1024, 0)
        self.max_operands = device.max_parameter_size // 16  # A buffer and an offset for each.
        limits = options.work_group, device.max_work_group_size, device.max_work_item_sizes[0]
        grid = GridMachine(
            block_threads=min(limits),
            shared_bytes=self.local_bytes,
            resident_blocks=device.max_compute_units,
            subgroup_threads=SUBGROUP_THREADS if subgroups else 1,
            narrow_storage=True,
        )
        fp16 = options.fp16 and has("cl_khr_fp16") and bool(device.half_fp_config & _FLOATS.DENORM)
        fp64, fma = options.fp64 and has("cl_khr_fp64"), bool(device.single_fp_config & _FLOATS.FMA)
        flags = ["-w", "-cl-std=CL3.0" if subgroups else "-cl-std=CL1.2"]
        if device.single_fp_config & _FLOATS.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            flags.append("-cl-fp32-correctly-rounded-divide-sqrt")
        dialect = opencl_c(fp16=fp16, fp64=fp64, fma=fma, subgroups=subgroups)
        super().__init__(grid if on_grid else _vector_machine(device), dialect, " ".join(flags))
        named = ",".join(filter(None, (options.platform, options.device)))
        self.driver_table = DriverTable(*_TABLE, libraries=["OpenCL"], device=named)

    def deviations(self) -> Sequence[Deviation]:
        """The specification makes f64 exact, and leaves these to the device in f32."""
        in_f32, loose = (F32, F16, BF16, C64), "division and sqrt may be 2.5 and 3 ULP off"
        unless = {
            _FLOATS.DENORM: Deviation("flushes_subnormals", "f32 has none", (), (F32, BF16, C64)),
            _FLOATS.INF_NAN: Deviation("loses_nans", "f32 has none", (), in_f32),
            _FLOATS.CORRECTLY_ROUNDED_DIVIDE_SQRT: Deviation(
                "accuracy", loose, ("divide", "sqrt", "rsqrt"), in_f32, ulps=6
            ),
        }
        return [each for bit, each in unless.items() if not self.device.single_fp_config & bit]

    def describe_chip(self) -> str:
        return f"{self.device.name} on {self.device.platform.name}"
