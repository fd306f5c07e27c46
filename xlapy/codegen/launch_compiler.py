"""A ready-made compiler for a device that launches kernels: from a program to a launch list."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from attrs import evolve

from xlapy.backend import (
    AotCompilationOptions,
    AotProgram,
    DeviceCode,
    Executable,
    KernelLaunch,
    LaunchBranch,
    LaunchExecutable,
    LaunchList,
    LaunchLoop,
    RejectedError,
    UnsupportedError,
)
from xlapy.backend.launching.launch_list import Slot, Step, Steps
from xlapy.codegen.bundles.device.bundle import DriverTable, make_bundle
from xlapy.codegen.kernel_compiler import KernelCompiler, run_vector_passes, vector_support
from xlapy.codegen.products import lay_out_factors
from xlapy.instructions import Block, Branch, Compute, Copy, Loop, Program
from xlapy.ir import Function, Node
from xlapy.kernels import (
    GridMachine,
    Kernel,
    Launch,
    Machine,
    MatrixUnit,
    Memory,
    Routine,
    RoutineTable,
    schedule_grid,
    schedule_vectors,
)
from xlapy.kernels.workspace import locals_as_operands
from xlapy.lazy import lazy
from xlapy.passes import (
    PassOptions,
    Rule,
    channels_last,
    fuse,
    multiply_packed_bytes,
    split_reductions,
)

#: Room among a fusion's operands for its results, its lengths and its workspace.
_OTHER_OPERANDS = 8


class LaunchCompiler(KernelCompiler):
    """Give it a machine, and write `render`. Its executables run on a `DriverExecutor`.

    A `GridMachine` gets the grid schedules. A `Machine` gets the vector schedules, with one thread
    to a task, and with live extents and attention taken whole.
    """

    #: On a `Machine`, the most local memory that a task may have. More comes from the scratch.
    local_bytes: int = 16 * 1024
    #: The driver in C, which its bundles are built with. With none, a bundle's caller gives one.
    driver_table: DriverTable | None = None
    #: The most operands that a kernel may take, where the driver limits their number.
    max_operands: int | None = None

    def __init__(self, machine: Machine | GridMachine) -> None:
        self.machine = machine
        if isinstance(machine, GridMachine):
            # Smaller blocks would leave most multiprocessors idle in the product with the values.
            self.attention_block_scores = 1 << 23

    @lazy
    def live_extents(self) -> bool:
        """Set it to opt in on a grid, or with a `schedule` of your own that follows lengths."""
        return isinstance(self.machine, Machine) and type(self).schedule is LaunchCompiler.schedule

    @abstractmethod
    def render(self, routines: Mapping[str, Routine]) -> DeviceCode:
        """A kernel for each routine, with its name and a parameter for each of `used_operands`."""

    def listings(self, routines: Mapping[str, Routine], code: DeviceCode) -> Mapping[str, str]:
        """For `Executable.listings`. By default the image, if it is text."""
        with suppress(UnicodeDecodeError):
            return {} if b"\0" in code.image else {"source": code.image.decode()}
        return {}

    def schedule(self, kernel: Kernel, operands: Sequence[Memory]) -> Routine:
        """Override it to write some kernels yourself."""
        if isinstance(self.machine, GridMachine):
            return schedule_grid(kernel, operands, self.machine)
        return schedule_vectors(kernel, operands, self.machine)

    @property
    def narrow_storage(self) -> bool:
        return self.machine.narrow_storage

    @property
    def matrix_units(self) -> Sequence[MatrixUnit]:
        return self.machine.matrix_units

    def supports(self, node: Node) -> bool:
        if isinstance(self.machine, Machine):
            verdict = vector_support(node, self._held, fuses_attention=True)
            if verdict is not None:
                return verdict
        return super().supports(node)

    def patterns(self) -> Sequence[Rule]:
        takes_bytes = isinstance(self.machine, GridMachine) and self.narrow_storage
        return (*super().patterns(), multiply_packed_bytes) if takes_bytes else super().patterns()

    def run_passes(self, function: Function, options: PassOptions) -> Function:
        if isinstance(self.machine, GridMachine):
            split = partial(split_reductions, results=self.machine.busy_threads // 4)
            function = options.run_stage("backend", function, layout=channels_last, split=split)
        else:
            function = run_vector_passes(function, options, partial(lay_out_factors, self.machine))
        max_inputs = self.max_operands and max(self.max_operands - _OTHER_OPERANDS, 1)
        return options.run("fuse", partial(fuse, max_inputs=max_inputs), function)

    def run_backend(self, program: Program) -> LaunchExecutable:
        """It needs no device. The result's `launches` are the launch list."""
        alignment = self.machine.access_bytes if isinstance(self.machine, GridMachine) else 1
        table = RoutineTable(self._schedule_to_fit, min(alignment, self.arena_alignment))
        planner = _Planner(program, table)
        steps, routines = planner.block(program.body), table.routines
        for name, routine in routines.items():
            if self.max_operands and (count := len(routine.used_operands())) > self.max_operands:
                limit = f"the device takes {self.max_operands}"
                raise RejectedError(f"kernel {name} has {count} operands, and {limit}")
        code = self.render(routines)
        launches = LaunchList(steps, code, planner.scratch_size)
        listings = partial(self.listings, routines, code)
        return LaunchExecutable(launches, program.constant_values, listings)

    def _schedule_to_fit(self, kernel: Kernel, operands: Sequence[Memory]) -> Routine:
        routine, machine = self.schedule(kernel, operands), self.machine
        needed = routine.local_offsets()[1]
        if isinstance(machine, Machine):
            return routine if needed <= self.local_bytes else locals_as_operands(routine)
        if needed > machine.shared_bytes:
            sizes = f"{needed:,} bytes of shared memory, and a block has {machine.shared_bytes:,}"
            raise RejectedError(f"a kernel needs {sizes}")
        return routine

    def compile_bundle(
        self, programs: Sequence[AotProgram], options: AotCompilationOptions
    ) -> Mapping[str, bytes]:
        if options.names_a_machine or options.threads > 1:
            raise UnsupportedError(
                "a target, an ABI, a compiler or threads can be given only for a CPU's bundle: "
                "choose an accelerator's chip in the backend's options"
            )
        return make_bundle(self, self.driver_table, programs, options)

    def load_executable(self, data: bytes) -> Executable:
        loaded = LaunchExecutable.load(data)
        listings = partial(LaunchCompiler.listings, self, {}, loaded.launches.code)
        return evolve(loaded, make_listings=listings)


class _Planner:
    """Makes the steps of a program. Their routines go into `table`."""

    def __init__(self, program: Program, table: RoutineTable) -> None:
        self._program, self._table = program, table
        self._scratch = len(program.inputs) + len(program.outputs) + len(program.constants)
        self.scratch_size = program.arena.size

    def block(self, block: Block) -> Steps:
        return tuple(self._steps(block))

    def _steps(self, block: Block) -> Iterator[Step]:
        slot = self._program.slot
        for each in block:
            if isinstance(each, Loop):
                condition = self.block(each.condition)
                yield LaunchLoop(condition, slot(each.predicate), self.block(each.body))
            elif isinstance(each, Branch):
                yield LaunchBranch(slot(each.index), tuple(map(self.block, each.blocks)))
            elif isinstance(each, Compute | Copy):
                location = each.location if isinstance(each, Compute) else None
                origin = f" (from {location})" if location else ""
                yield from (self._launch(x, origin) for x in self._table.launches(each))

    def _launch(self, launch: Launch, origin: str) -> KernelLaunch:
        routine, places = launch.routine, list(map(self._program.slot, launch.views))
        places += self._workspace(routine.operands[len(places) :])
        slots = tuple(places[number] for number in routine.used_operands())
        label = f"kernel {launch.name}{origin}"
        return KernelLaunch(launch.name, label, routine.tasks, routine.threads, slots)

    def _workspace(self, memories: Sequence[Memory]) -> Iterator[Slot]:
        """They follow the arena. Launches run one at a time, so all share that room."""
        end = self._program.arena.size
        for memory in memories:
            start = end + -end % memory.alignment
            end = start + memory.size * memory.element.itemsize
            self.scratch_size = max(self.scratch_size, end)
            yield self._scratch, start
