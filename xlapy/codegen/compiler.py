"""Ready-made compilers for backends that generate their code with LLVM."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Self

from attrs import evolve

from xlapy.backend import (
    ArchiveError,
    Compiler,
    Deviation,
    DeviceBuffer,
    Executable,
    ProfileEvent,
    Stream,
    as_host,
    pack,
    unpack,
)
from xlapy.codegen.arithmetic import NATIVE_ELEMENTS, Arithmetic, can_calculate
from xlapy.codegen.chips import chip_objection, describe_chip
from xlapy.codegen.native import LoadedObject, compile_assembly, compile_object
from xlapy.codegen.parallel import ObjectCompiler
from xlapy.codegen.products import deviations_of, lay_out_factors, unit_for
from xlapy.codegen.target import Target
from xlapy.codegen.text import Body
from xlapy.codegen.unit_arithmetic import UnitArithmetic
from xlapy.codegen.whole_program import ENTRY, RUN_STEPS_MODULE, render_program
from xlapy.instructions.program import Program
from xlapy.ir import F32, Array, Builder, ElementType, Function, Node, ops
from xlapy.ir.types import HALF_FLOATS
from xlapy.kernels import MatrixUnit, has_kernel
from xlapy.kernels.attention import has_attention_kernel
from xlapy.lazy import lazy
from xlapy.passes import (
    PassOptions,
    Rule,
    fuse,
    is_byte_product,
    split_reductions,
)
from xlapy.passes.layout import layout_for_vectors
from xlapy.passes.lowering.overlap_add import is_mostly_zeros
from xlapy.passes.maxima import recast_maxima
from xlapy.passes.narrow_weights import absorb_widening
from xlapy.passes.scans import is_recurrence, split_scans

_EntryFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_Probe = ctypes.CFUNCTYPE(None, ctypes.c_int64)


class KernelCompiler(Compiler):
    """Accepts and fuses all that the shared emitter can render. A subclass adds `run_backend`."""

    @property
    def narrow_storage(self) -> bool:
        """What its machine says. With it, f16 and bf16 are native and weights stay packed."""
        return False

    @property
    def matrix_units(self) -> Sequence[MatrixUnit]:
        """What its machine lists. It accepts their products, and declares their deviations."""
        return ()

    @property
    def _held(self) -> frozenset[ElementType]:
        return NATIVE_ELEMENTS | HALF_FLOATS if self.narrow_storage else NATIVE_ELEMENTS

    def deviations(self) -> Sequence[Deviation]:
        return deviations_of([x for x in self.matrix_units if {x.lhs, x.rhs} <= self._held])

    def supports(self, node: Node) -> bool:
        op, elements, held = node.op, node.elements, self._held
        if isinstance(op, ops.While | ops.Case):
            return True
        if isinstance(op, ops.Elementwise):
            return can_calculate(node, held)
        if not elements <= held:
            return False
        if unit_for(node, self.matrix_units) and not is_mostly_zeros(node):
            return True
        if isinstance(op, ops.Mask | ops.Live):
            return self.live_extents
        if isinstance(op, ops.PackedDot):
            return self.narrow_storage
        is_mixed = len(elements) > 1 and elements <= HALF_FLOATS | {F32}
        if isinstance(op, ops.DotGeneral | ops.Convolution) and is_mixed:
            # A kernel widens each factor as it reads it.
            wide = tuple(Builder().input(each.shape, F32) for each in node.operands)
            return has_kernel(Node(evolve(op, element=F32), wide))
        return has_kernel(node)

    def patterns(self) -> Sequence[Rule]:
        return (absorb_widening,) if self.narrow_storage else ()

    def run_passes(self, function: Function, options: PassOptions) -> Function:
        return options.run("fuse", fuse, function)


def prepare_products(function: Function, target: Target, options: PassOptions) -> Function:
    """The passes that suit the vector schedules. They come just before fusion."""
    return options.run_stage(
        "backend", function, layout=layout_for_vectors, pack=partial(lay_out_factors, target)
    )


@cache
def _run_steps_image(target: Target) -> bytes:
    return compile_object(RUN_STEPS_MODULE, target)


class JitExecutable(Executable):
    """A whole program as one native call in this process, on buffers in host memory."""

    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target = program, target
        with ObjectCompiler(target) as compiler:
            hand_over = compiler.add if target.machine.threads > 1 else None
            rendered = render_program(program, target, self.arithmetic, hand_over=hand_over)
            images = compiler.finish(rendered.rest)
        self.ir = rendered.ir
        self.scratch_size = rendered.scratch_size  # type: ignore[misc]
        self._link([*images, _run_steps_image(target)])

    def arithmetic(self, body: Body) -> Arithmetic:
        """What spells elementwise ops and matrix units. Override it to use an instruction."""
        return UnitArithmetic(body, self.target)

    def _link(self, images: Sequence[bytes]) -> None:
        self._images, self._code = tuple(images), LoadedObject(images, [ENTRY])
        self._entry = _EntryFunction(self._code.address(ENTRY))

    def serialize(self) -> bytes:
        return self._pack(self.constants)

    def serialize_code(self) -> bytes:
        return self._pack(())

    def _pack(self, constants: Sequence[Array]) -> bytes:
        made_for = type(self).__name__, describe_chip(self.target), self.target.machine.threads
        return pack((*made_for, self._images, self.scratch_size, constants))

    @classmethod
    def load(cls, data: bytes, target: Target) -> Self:
        """What was serialised. It has no `program`, and so no listings and no probes."""
        kind, chip, threads, images, scratch_size, constants = unpack(data)
        if kind != cls.__name__:
            raise ArchiveError(f"it holds a {kind}: set the compiler's executable_type to that")
        if objection := chip_objection(chip, target):
            raise ArchiveError(objection)
        # The scratch has a workspace for each thread that the code was compiled for.
        machine = evolve(target.machine, threads=min(threads, target.machine.threads))
        loaded = cls.__new__(cls)
        vars(loaded).update(scratch_size=scratch_size, constants=constants)
        loaded.target, loaded.ir = evolve(target, machine=machine), ""
        loaded._link(images)
        return loaded

    def launcher(self) -> tuple[int | None, int | None]:
        """The native function that spreads tasks over threads, and its context; by default none."""
        return None, None

    def execute(self, stream: Stream, buffers: Sequence[DeviceBuffer]) -> None:
        stream.run(lambda: self._call(buffers))

    def execute_async(self, stream: Stream, buffers: Sequence[DeviceBuffer]) -> None:
        stream.enqueue(lambda: self._call(buffers))

    def _call(self, buffers: Sequence[DeviceBuffer]) -> None:
        addresses = [as_host(buffer).address for buffer in buffers]
        self._entry((ctypes.c_void_p * len(addresses))(*addresses), *self.launcher())

    def profile(self, stream: Stream, buffers: Sequence[DeviceBuffer]) -> Sequence[ProfileEvent]:
        """One event for each kernel that runs, from a second build that has probes around them."""
        if not self.ir:
            return super().profile(stream, buffers)
        code, names = self._with_probes
        stamps: list[tuple[int, float]] = []
        probe = _Probe(lambda number: stamps.append((number, time.perf_counter())))
        addresses = [as_host(x).address for x in buffers]
        addresses.append(ctypes.cast(probe, ctypes.c_void_p).value or 0)
        table = (ctypes.c_void_p * len(addresses))(*addresses)
        stream.synchronize()
        stream.run(lambda: _EntryFunction(code.address(ENTRY))(table, *self.launcher()))
        return [
            ProfileEvent(names[number], start - stamps[0][1], end - start, "kernels")
            for (number, start), (_, end) in zip(stamps[::2], stamps[1::2])
        ]

    @lazy
    def _with_probes(self) -> tuple[LoadedObject, Sequence[str]]:
        rendered = render_program(self.program, self.target, self.arithmetic, probes=True)
        return LoadedObject(compile_object(rendered.ir, self.target), [ENTRY]), rendered.probed

    def listings(self) -> Mapping[str, str]:
        if not self.ir:
            return {}
        return {"llvm": self.ir, "assembly": compile_assembly(self.ir, self.target)}


class JitCompiler(KernelCompiler):
    """A complete compiler for a processor that this process runs on, from its description."""

    executable_type: type[JitExecutable] = JitExecutable
    reads_stop_flag = True
    #: Whether it takes attention whole. Only `schedule_vectors` can schedule that kernel.
    fuses_attention: bool = False

    def __init__(self, target: Target) -> None:
        self.target = target

    @property
    def narrow_storage(self) -> bool:
        return self.target.machine.narrow_storage

    @property
    def matrix_units(self) -> Sequence[MatrixUnit]:
        return self.target.machine.matrix_units

    def supports(self, node: Node) -> bool:
        if self.fuses_attention and has_attention_kernel(node):
            return node.elements <= self._held
        if is_recurrence(node):
            return node.elements <= NATIVE_ELEMENTS
        return (is_byte_product(node) and not is_mostly_zeros(node)) or super().supports(node)

    def run_passes(self, function: Function, options: PassOptions) -> Function:
        # The pieces do not depend on the number of threads, so neither do the results.
        # Down columns, a thread gets whole rows: parts of rows would fill only part of its cache.
        def split(function: Function) -> Function:
            return split_reductions(
                split_scans(function),
                results=1024,
                column_results=16384,
                packed=True,
                min_elements=1 << 18,
            )

        packing = partial(lay_out_factors, self.target)
        function = options.run_stage(
            "backend",
            function,
            layout=layout_for_vectors,
            split=split,
            recast_maxima=recast_maxima,
            pack=packing,
        )
        return super().run_passes(function, options)

    def run_backend(self, program: Program) -> Executable:
        return self.executable_type(program, self.target)

    def load_executable(self, data: bytes) -> Executable:
        return self.executable_type.load(data, self.target)

    def describe_chip(self) -> str:
        return describe_chip(self.target)

    def chip_objection(self, chip: str) -> str | None:
        return chip_objection(chip, self.target)
