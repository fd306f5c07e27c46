"""The shared compiler of launch lists, with the grid schedule and a PTX module at the end."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from attrs import evolve

from xlapy import Executable
from xlapy.backend import AotCompilationOptions, AotProgram, ArchiveError, DeviceCode
from xlapy.codegen import (
    DriverTable,
    JitCompiler,
    LaunchCompiler,
    compile_object,
    host_grid_module,
    host_target,
)
from xlapy.kernels import GridMachine, Routine
from xlapy_cuda.options import CudaOptions
from xlapy_cuda.ptx import compile_ptx, nvptx_module
from xlapy_cuda.released import load_released
from xlapy_cuda.tensor_cores import UNITS
from xlapy_cuda.warp_model import EmulatedArithmetic

MACHINE = GridMachine(narrow_storage=True, matrix_units=UNITS)


class CudaCompiler(LaunchCompiler):
    driver_table = DriverTable(
        Path(__file__).with_name("xlapy_cuda.c"), "xlapy_cuda_driver", libraries=["cuda"]
    )

    def __init__(self, options: CudaOptions) -> None:
        # Turing's tensor cores have other shapes, and go unused.
        super().__init__(evolve(MACHINE, matrix_units=()) if options.arch == "sm_75" else MACHINE)
        self.options, self.live_extents = options, options.live_extents

    def render(self, routines: Mapping[str, Routine]) -> DeviceCode:
        if self.options.mode == "emulate":
            ir = host_grid_module(routines, EmulatedArithmetic)
            return DeviceCode(compile_object(ir, host_target(), coroutines=True), tuple(routines))
        ptx = compile_ptx(nvptx_module(routines), self.options.arch)
        return DeviceCode(ptx.encode(), tuple(routines))

    def listings(self, routines: Mapping[str, Routine], code: DeviceCode) -> Mapping[str, str]:
        ir = nvptx_module(routines)
        return {"llvm": ir, "assembly": compile_ptx(ir, self.options.arch)}

    def compile_bundle(
        self, programs: Sequence[AotProgram], options: AotCompilationOptions
    ) -> Mapping[str, bytes]:
        """Always for a GPU: the emulator needs Python."""
        real = copy.copy(self)
        real.options = evolve(self.options, mode="gpu")
        return LaunchCompiler.compile_bundle(real, programs, options)

    def load_executable(self, data: bytes) -> Executable:
        try:
            return super().load_executable(data)
        except ArchiveError:
            with suppress(ArchiveError, ValueError):
                return load_released(data)
            raise

    def describe_chip(self) -> str:
        return self.options.arch if self.options.mode == "gpu" else _host().describe_chip()

    def chip_objection(self, chip: str) -> str | None:
        is_for_gpu = chip.startswith("sm_")
        if self.options.mode == "emulate" and not is_for_gpu:
            return _host().chip_objection(chip)
        made_for = chip if is_for_gpu else "the emulator"
        return None if chip == self.describe_chip() else f"it was compiled for {made_for}"


def _host() -> JitCompiler:
    """The emulator runs this processor's own code."""
    return JitCompiler(host_target())
