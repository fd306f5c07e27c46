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
    DeviceBuffer,
    Executable,
    ProfileEvent,
    Stream,
    as_host,
    pack,
    unpack,
)
from xlapy.codegen.arithmetic import Arithmetic
from xlapy.codegen.chips import chip_objection, describe_chip
from xlapy.codegen.kernel_compiler import KernelCompiler, run_vector_passes, vector_support
from xlapy.codegen.native import LoadedObject, compile_assembly, compile_object
from xlapy.codegen.parallel import ObjectCompiler
from xlapy.codegen.products import lay_out_factors
from xlapy.codegen.target import Target
from xlapy.codegen.text import Body
from xlapy.codegen.unit_arithmetic import UnitArithmetic
from xlapy.codegen.whole_program import ENTRY, RUN_STEPS_MODULE, render_program
from xlapy.instructions.program import Program
from xlapy.ir import Array, Function, Node
from xlapy.kernels import MatrixUnit
from xlapy.lazy import lazy
from xlapy.passes import (
    PassOptions,
)
from xlapy.passes.layout import layout_for_vectors

_EntryFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_Probe = ctypes.CFUNCTYPE(None, ctypes.c_int64)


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
        verdict = vector_support(node, self._held, self.fuses_attention)
        return super().supports(node) if verdict is None else verdict

    def run_passes(self, function: Function, options: PassOptions) -> Function:
        function = run_vector_passes(function, options, partial(lay_out_factors, self.target))
        return super().run_passes(function, options)

    def run_backend(self, program: Program) -> Executable:
        return self.executable_type(program, self.target)

    def load_executable(self, data: bytes) -> Executable:
        return self.executable_type.load(data, self.target)

    def describe_chip(self) -> str:
        return describe_chip(self.target)

    def chip_objection(self, chip: str) -> str | None:
        return chip_objection(chip, self.target)
