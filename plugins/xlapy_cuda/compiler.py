"""The shared kernel compiler, with the grid schedule and a PTX module at the end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from attrs import evolve

from xlapy import Executable
from xlapy.backend import UnsupportedError
from xlapy.codegen import (
    JitCompiler,
    KernelCompiler,
    compile_object,
    host_grid_module,
    host_target,
)
from xlapy.instructions import Program
from xlapy.ir import Function
from xlapy.kernels import GridMachine, MatrixUnit, Routine, RoutineTable, schedule_grid
from xlapy.passes import (
    PassOptions,
    Rule,
    channels_last,
    fuse,
    multiply_packed_bytes,
    split_reductions,
)
from xlapy_cuda.executable import CudaExecutable
from xlapy_cuda.options import CudaOptions
from xlapy_cuda.ptx import compile_ptx, nvptx_module
from xlapy_cuda.steps import plan_steps
from xlapy_cuda.tensor_cores import UNITS
from xlapy_cuda.warp_model import EmulatedArithmetic

MACHINE = GridMachine(narrow_storage=True, matrix_units=UNITS)


class CudaCompiler(KernelCompiler):
    # Smaller blocks would leave most multiprocessors idle in the product with the values.
    attention_block_scores = 1 << 23

    def __init__(self, options: CudaOptions) -> None:
        self.options = options

    @property
    def narrow_storage(self) -> bool:
        return MACHINE.narrow_storage

    def patterns(self) -> Sequence[Rule]:
        return (*super().patterns(), multiply_packed_bytes)

    @property
    def matrix_units(self) -> Sequence[MatrixUnit]:
        """Turing's tensor cores have other shapes, and go unused."""
        return () if self.options.arch == "sm_75" else MACHINE.matrix_units

    def run_passes(self, function: Function, options: PassOptions) -> Function:
        split = partial(split_reductions, results=MACHINE.busy_threads // 4)
        return options.run_stage("backend", function, layout=channels_last, split=split, fuse=fuse)

    def run_backend(self, program: Program) -> Executable:
        machine = evolve(MACHINE, matrix_units=self.matrix_units)
        table = RoutineTable(partial(schedule_grid, machine=machine), MACHINE.access_bytes)
        steps, routines = plan_steps(program, table, program.body), table.routines
        for name, routine in routines.items():
            if routine.local_offsets()[1] > MACHINE.shared_bytes:
                raise UnsupportedError(f"kernel {name} needs more shared memory than a block has")
        listings = partial(_listings, routines, self.options.arch)
        if self.options.mode == "emulate":
            ir = host_grid_module(routines, EmulatedArithmetic)
            image = compile_object(ir, host_target(), coroutines=True)
        else:
            image = listings()["assembly"].encode()
        constants = program.constant_values
        scratch_size = program.arena.size
        return CudaExecutable(steps, tuple(routines), image, scratch_size, constants, listings)

    def load_executable(self, data: bytes) -> Executable:
        return CudaExecutable.load(data)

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


def _listings(routines: Mapping[str, Routine], arch: str) -> Mapping[str, str]:
    ir = nvptx_module(routines)
    return {"llvm": ir, "assembly": compile_ptx(ir, arch)}
