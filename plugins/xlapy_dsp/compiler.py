"""The shared cross compiler, with the DSP's own patterns, schedules and instructions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from attrs import evolve

from xlapy import Executable
from xlapy.backend import AotCompilationOptions, AotProgram, UnsupportedError, unpack
from xlapy.codegen import (
    Arithmetic,
    Body,
    CrossCompiler,
    Habits,
    JitCompiler,
    PipeExecutable,
    Target,
    describe_target,
    host_target,
)
from xlapy.instructions import Program
from xlapy.ir import Function
from xlapy.kernels import Kernel, Machine, Memory, Routine
from xlapy.passes import PassOptions, Rule, channels_last, fuse
from xlapy_dsp.fixed_point import recognise_saturation
from xlapy_dsp.functional import FunctionalExecutable
from xlapy_dsp.hvx import HvxArithmetic, ModelledArithmetic
from xlapy_dsp.options import VECTOR_BYTES, DspOptions
from xlapy_dsp.products import recognise_int8_product, schedule_product
from xlapy_dsp.vectors import schedule_elementwise

_MODELLED_ON = ", modelled on "


class DspCompiler(CrossCompiler):
    arena_alignment = VECTOR_BYTES

    def __init__(self, options: DspOptions) -> None:
        # The shared schedules see only the scalar core, and size their tiles to the TCM.
        core = Machine(vector_bytes=4, l2_bytes=options.tcm, narrow_indices=True)
        target = describe_target(options.pipe.compilation)
        super().__init__(evolve(target, machine=core, workspace_limit=options.tcm))
        self.options = options
        # The pipe to the emulator carries nothing while a program runs.
        self.reads_stop_flag = options.mode == "functional"

    def patterns(self) -> Sequence[Rule]:
        return recognise_int8_product, recognise_saturation

    def run_passes(self, function: Function, options: PassOptions) -> Function:
        # Weights are not packed ahead, since kernels pack them as they stage them.
        return options.run_stage("backend", function, layout=channels_last, fuse=fuse)

    def schedule(self, kernel: Kernel, operands: Sequence[Memory]) -> Routine:
        tcm, routine = self.options.tcm, None
        if self.options.hvx:
            routine = schedule_product(kernel, operands, tcm)
            routine = routine or schedule_elementwise(kernel, operands)
        routine = routine or super().schedule(kernel, operands)
        if (needed := routine.local_offsets()[1]) > tcm:
            raise UnsupportedError(f"a kernel needs {needed:,} bytes of TCM, and there are {tcm:,}")
        return routine

    def arithmetic(self, body: Body) -> Arithmetic:
        kind = HvxArithmetic if self.options.mode == "qemu" else ModelledArithmetic
        return kind(body, self.target)

    def run_backend(self, program: Program) -> Executable:
        if self.options.mode == "qemu":
            rendered = self.render(program, separate_workspace=True)
            return PipeExecutable.build(program, rendered, self.target)
        rendered = self.render(program, separate_workspace=True, habits=Habits.of(host_target()))
        return FunctionalExecutable.build(program, rendered)

    def load_executable(self, data: bytes) -> Executable:
        kind = PipeExecutable if self.options.mode == "qemu" else FunctionalExecutable
        return kind(*unpack(data))

    def describe_chip(self) -> str:
        chip, host = f"{super().describe_chip()}, {self.options.tcm} bytes of TCM", host_target()
        modelled = f"{_MODELLED_ON}{host.triple} {host.features}"
        return chip if self.options.mode == "qemu" else chip + modelled

    def chip_objection(self, chip: str) -> str | None:
        """A model of it runs on any processor that has the features of the one that made it."""
        dsp, is_modelled, host = chip.partition(_MODELLED_ON)
        if not (is_modelled and self.describe_chip().startswith(dsp + _MODELLED_ON)):
            return super().chip_objection(chip)
        triple, _, features = host.partition(" ")
        made_for = JitCompiler(Target(triple, host_target().cpu, features)).describe_chip()
        return JitCompiler(host_target()).chip_objection(made_for)

    def compile_bundle(
        self, programs: Sequence[AotProgram], options: AotCompilationOptions
    ) -> Mapping[str, bytes]:
        """A Hexagon bundle, whatever the mode. Its scratch stands for the TCM too."""
        if options.names_a_machine:
            raise UnsupportedError("dsp compiles only for its own processor")
        real = DspCompiler(evolve(self.options, mode="qemu"))
        return CrossCompiler.compile_bundle(real, programs, options)
