"""The Compiler. The SDK fuses, plans memory, tiles and schedules; `emitter` writes the code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from xlapy import Compiler, Executable
from xlapy.instructions import Compute, Copy, Program, assign_layouts, walk
from xlapy.ir import ELEMENT_TYPES, F64, Function, Node, Op, derive_weights, ops
from xlapy.kernels import LocalMemoryError, TileMachine, TileTable
from xlapy.passes import PassOptions, Rule, fuse, multiply_packed_bytes
from xlapy_npu import support
from xlapy_npu.emitter import ProgramEmitter
from xlapy_npu.executable import Manifest, NpuExecutable, deserialize
from xlapy_npu.listings import listings
from xlapy_npu.machine import Config
from xlapy_npu.machine.config import BURST, MATRIX_ROW_CYCLES
from xlapy_npu.machine.encoding import encode
from xlapy_npu.transfer import device_layout, pack


def tile_machine(config: Config) -> TileMachine:
    """The chip, as the SDK's tiling schedule sees it."""
    rates = {ELEMENT_TYPES[name]: cycles for name, cycles in MATRIX_ROW_CYCLES.items()}
    return TileMachine(
        local_bytes=config.scratchpad,
        alignment=32,
        bandwidth=config.bandwidth,
        latency=config.latency,
        burst=BURST,
        lanes=config.lanes,
        array=config.array,
        accumulators=config.accumulators // 4,
        products={factor: (sums, rates[factor]) for factor, sums in support.SUM_TYPES.items()},
    )


class NpuCompiler(Compiler):
    def __init__(self, options: Config) -> None:
        self.config = options

    def supports(self, node: Node) -> bool:
        return (self.config.f64 or F64 not in node.elements) and support.supports(node)

    def patterns(self) -> Sequence[Rule]:
        return (multiply_packed_bytes,)

    def lowerings(self) -> Mapping[type[Op], Sequence[Rule]]:
        return dict.fromkeys((ops.DotGeneral, ops.Convolution), (support.sum_in_accumulators,))

    def run_passes(self, function: Function, options: PassOptions) -> Function:
        return options.run("fuse", fuse, function)

    def run_backend(self, program: Program) -> Executable:
        program = assign_layouts(program, device_layout)
        emitter = ProgramEmitter(program, self._tile(program))
        binary = encode(emitter.emit())
        passed = (*program.inputs, *program.outputs, *program.constants)
        manifest = Manifest(
            windows=[*[(each.layout or each.type).nbytes for each in passed], program.arena.size],
            scratchpad=emitter.scratchpad,
            accumulators=emitter.accumulators,
            kernel_starts=[each.start for each in emitter.kernels],
            kernel_names=[each.name for each in emitter.kernels],
        )
        constants = [
            derive_weights(x, "npu layout", partial(pack, x)) for x in program.constant_values
        ]
        more_listings = partial(listings, program, emitter.kernels)
        return NpuExecutable(binary, manifest, constants, more_listings)

    def _tile(self, program: Program) -> TileTable:
        """All kernels are tried first, so that a refusal names a size that suits them all."""
        table, refusals = TileTable(tile_machine(self.config)), []
        for instruction in walk(program.body):
            try:
                if isinstance(instruction, Compute | Copy):
                    table.kernels(instruction)
            except LocalMemoryError as error:
                refusals.append(error)
        if refusals:
            raise max(refusals, key=lambda error: error.needed)
        return table

    def load_executable(self, data: bytes) -> Executable:
        return deserialize(data, self.config)
