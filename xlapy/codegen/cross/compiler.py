"""The shared emitter, aimed at a cross target."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

from attrs import evolve

from xlapy.backend import AotCompilationOptions, AotProgram, UnsupportedError
from xlapy.backend.partition import Partition
from xlapy.codegen.arithmetic import Arithmetic
from xlapy.codegen.bundles.c_text import check_bundle_name
from xlapy.codegen.bundles.layout import plan_layout
from xlapy.codegen.compiler import prepare_products
from xlapy.codegen.cross.bundle import make_bundle
from xlapy.codegen.cross.portable import PortableArithmetic
from xlapy.codegen.cross.target import SCALAR_BYTES, CrossTarget, describe_target
from xlapy.codegen.kernel_compiler import KernelCompiler
from xlapy.codegen.target import Habits, with_byte_units, with_own_units
from xlapy.codegen.text import Body
from xlapy.codegen.whole_program import RenderedProgram, render_program
from xlapy.instructions import Program
from xlapy.ir import Function, Node
from xlapy.kernels import (
    Kernel,
    MatrixUnit,
    Memory,
    Routine,
    RoutineTable,
    schedule_within,
    unroll_lanes,
)
from xlapy.kernels.routine import MultiplyAccumulate, all_statements
from xlapy.passes import PassOptions, is_byte_product


class CrossCompiler(KernelCompiler):
    """Makes bundles. Override `schedule` and `arithmetic` to use a processor's own features."""

    def __init__(self, target: CrossTarget) -> None:
        self.target = target

    @property
    def narrow_storage(self) -> bool:
        return self.target.machine.narrow_storage

    @property
    def matrix_units(self) -> Sequence[MatrixUnit]:
        return self.target.machine.matrix_units

    def supports(self, node: Node) -> bool:
        return is_byte_product(node) or super().supports(node)

    def run_passes(self, function: Function, options: PassOptions) -> Function:
        return super().run_passes(prepare_products(function, self.target, options), options)

    def schedule(self, kernel: Kernel, operands: Sequence[Memory]) -> Routine:
        machine, limit = self.target.machine, self.target.workspace_limit
        routine = schedule_within(kernel, operands, with_byte_units(machine), limit)
        # Even on a scalar core, a unit's fragments are vectors.
        uses_unit = any(isinstance(x, MultiplyAccumulate) for x in all_statements(routine.body))
        if machine.vector_bytes > SCALAR_BYTES or (machine.matrix_units and uses_unit):
            return routine
        return unroll_lanes(routine)

    def arithmetic(self, body: Body) -> Arithmetic:
        return PortableArithmetic(body, self.target)

    def render(
        self, program: Program, *, separate_workspace: bool = False, habits: Habits | None = None
    ) -> RenderedProgram:
        """`habits` are those of the processor that will run the code, if that is another one."""
        table = RoutineTable(self.schedule, self.arena_alignment)
        return render_program(
            program, self.target, self.arithmetic, table, separate_workspace, habits=habits
        )

    def describe_chip(self) -> str:
        target = self.target
        return " ".join(filter(None, (target.triple, target.cpu, target.features, target.abi)))

    def compile_bundle(
        self, programs: Sequence[AotProgram], options: AotCompilationOptions
    ) -> Mapping[str, bytes]:
        """A bundle for its own target, unless the options name another."""
        check_bundle_name(options.entry_point)
        compiler, target = copy.copy(self), self.target
        if options.names_a_machine:
            target = describe_target(options)
            target = with_own_units(target) if self.matrix_units else target
            machine = evolve(target.machine, narrow_storage=self.narrow_storage)
            target = evolve(target, machine=machine)
        compiler.target = evolve(target, machine=evolve(target.machine, threads=options.threads))
        rendered, constants = [], []
        for each in programs:
            program = Partition(compiler, each.function, options.passes, each.aliases).program
            if program is None:
                raise UnsupportedError("a compiler that takes whole graphs makes its own bundles")
            rendered.append(compiler.render(program, separate_workspace=True))
            constants.append(program.constant_values)
        layout = plan_layout(programs, constants, options, self.arena_alignment)
        return make_bundle(layout, rendered, compiler.target, options)
