"""A compiled JAX program, and what PJRT asks about it."""

from __future__ import annotations

import ctypes
import logging
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from xlapy.compiler.report import Report
from xlapy.errors import UnsupportedError, XlapyError
from xlapy.ir import Tiling
from xlapy.pjrt import callbacks
from xlapy.pjrt.client import MEMORY_KIND, Buffer, Client, type_number
from xlapy.pjrt.handles import NO_DELETER, Answers, Handle, c_array, handle_list, text
from xlapy.pjrt.program import JaxProgram, read_program
from xlapy.runtime import DeviceArray, compile, compile_parallel
from xlapy.text.values import type_text
from xlapy_jax.internals import device_assignment

_log = logging.getLogger("xlapy.pjrt")
_Run = Callable[[Sequence[Sequence[DeviceArray]]], Sequence[Sequence[DeviceArray]]]


class FallbackWarning(UserWarning):
    """Part of a JAX program runs somewhere other than its xlapy device."""


class LoadedExecutable(Handle):
    """It is its own `PJRT_Executable` too."""

    def __init__(self, client: Client, bytecode: bytes, options: bytes) -> None:
        super().__init__(urgent=1)
        assignment = device_assignment(options)
        if assignment is None or assignment.replica_count() != 1:
            raise UnsupportedError("a program from JAX must name its devices, as one replica")
        serialized = assignment.serialize()
        self.devices = [client.device(number) for number in _device_numbers(serialized)]
        program = read_program(bytecode, len(self.devices))
        function = program.function
        self._donated = tuple(program.donate)
        self._inputs = [[d.form(x.type) for x in function.parameters] for d in self.devices]
        self._outputs = [[d.form(x.type) for x in function.results] for d in self.devices]
        self.sharded_text = _sharded_text(program) if len(self.devices) > 1 else None
        self._run: _Run | None = self._compile(client, program)
        self.publish(self._describe(program, serialized))

    def _compile(self, client: Client, program: JaxProgram) -> _Run:
        hosted = callbacks.find_callbacks(program.function)
        options: dict[str, Any] = {"donate": program.donate, "custom_calls": hosted}
        if len(self.devices) == 1:
            model = compile(program.function, device=self.devices[0].opened, **options)
            entry = model.entry_point()
            _announce(program.name, client.platform, model.report)
            return lambda arguments: (entry(arguments[0]),)
        ordinals = [device.opened.ordinal for device in self.devices]
        parallel = compile_parallel(
            program.function, client.backend, partitions=len(ordinals), devices=ordinals, **options
        )
        _announce(program.name, client.platform, parallel.report)
        return parallel.run_unchecked

    def release(self) -> None:
        self._run = None

    def execute(self, arguments: list[list[Buffer]], kept: Collection[int]) -> list[list[int]]:
        """From each device's inputs to its new buffers. Inputs in `kept` are not donated."""
        run = self._run
        if run is None:
            raise XlapyError("the executable was deleted")
        if [[buffer.form for buffer in row] for row in arguments] != self._inputs:
            wanted = [form.type for form in self._inputs[0]]
            raise XlapyError(f"the executable takes {wanted}, on each of its own devices")
        arrays = [[buffer.read() for buffer in row] for row in arguments]
        for position in kept:
            for row in arrays if position in self._donated else ():
                row[position] = row[position].copy()
        try:
            results = run(arrays)
        finally:
            for position in self._donated:
                for buffers, row in zip(arguments, arrays):
                    if position not in kept and row[position].is_deleted:
                        buffers[position].release()
        return [
            [form.publish(array) for form, array in zip(forms, row)]
            for forms, row in zip(self._outputs, results)
        ]

    def deleted_outputs(self) -> list[list[int]]:
        """Buffers that hold nothing, for a call that was stopped."""
        return [[form.publish(None) for form in forms] for forms in self._outputs]

    def _describe(self, program: JaxProgram, assignment: bytes) -> Answers:
        types = [result.type for result in program.function.results]
        count, partitions = len(types), len(self.devices)
        self._kind, kind_size = text(MEMORY_KIND)

        def memory_kinds(length: int) -> tuple[Any, ...]:
            columns = (ctypes.addressof(self._kind), kind_size)
            return length, *[c_array(ctypes.c_size_t, [each] * length) for each in columns]

        logical_ids = c_array(ctypes.c_int, (n for p in range(partitions) for n in (0, p)))
        return Answers(
            "Executable",
            Executable_Name=text(program.name),
            Executable_NumReplicas=1,
            Executable_NumPartitions=partitions,
            Executable_NumOutputs=count,
            Executable_OutputElementTypes=(
                c_array(ctypes.c_int, (type_number(each.element) for each in types)),
                count,
            ),
            Executable_OutputDimensions=(
                count,
                c_array(ctypes.c_int64, (size for each in types for size in each.shape)),
                c_array(ctypes.c_size_t, (each.rank for each in types)),
            ),
            Executable_OutputMemoryKinds=memory_kinds(count),
            Executable_ParameterMemoryKinds=memory_kinds(len(program.function.parameters)),
            LoadedExecutable_GetExecutable=ctypes.addressof(self),
            LoadedExecutable_AddressableDevices=handle_list(self.devices),
            LoadedExecutable_AddressableDeviceLogicalIds=(logical_ids, partitions),
            LoadedExecutable_GetDeviceAssignment=(*text(assignment), 0, NO_DELETER),
        )


def _announce(name: str, platform: str, report: Report) -> None:
    _log.info("%s: %s", name, report)
    notes = [f"{note.location}: {note.signature} on {note.backend}" for note in report.fallbacks]
    for note in report.host_steps:
        if primitive := callbacks.primitive_on_host(note.op):
            notes.append(f"{note.location}: {primitive} on the host, by JAX's CPU")
    if notes:
        message = "\n  ".join([f"part of {name} does not run on {platform}:", *notes])
        warnings.warn(message, FallbackWarning, stacklevel=1)


def _varints(data: bytes) -> Iterator[int]:
    value = shift = 0
    for byte in data:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            yield value
            value = shift = 0


def _device_numbers(assignment: bytes) -> list[int]:
    """From a `DeviceAssignmentProto` of one replica, each partition's device.

    It is two counts of two varints each, then five for each partition, the last being the device.
    """
    return list(_varints(assignment))[4:][4::5]


def _hlo_sharding(tiling: Tiling | None) -> str:
    if tiling is None:
        return "{replicated}"
    devices = [group[tile] for tile in range(math.prod(tiling.counts)) for group in tiling.groups]
    grid = ",".join(map(str, (*tiling.counts, len(tiling.groups))))
    return f"{{devices=[{grid}]{','.join(map(str, devices))} last_tile_dim_replicate}}"


def _sharded_text(program: JaxProgram) -> bytes:
    """A module with the shards' signature, which is where jaxlib reads how tensors are spread."""
    function = program.function
    inputs = ", ".join(f'"{_hlo_sharding(each)}"' for each in program.input_tilings)
    outputs = ", ".join(map(_hlo_sharding, program.output_tilings or [None]))  # XLA wants one.
    outputs = outputs if len(function.results) == 1 else f"{{{outputs}}}"
    parameters = [f"%a{n}: {type_text(each)}" for n, each in enumerate(function.parameter_types)]
    types = list(map(type_text, function.result_types))
    body = [f"%r{n} = stablehlo.custom_call @xlapy() : () -> {x}" for n, x in enumerate(types)]
    names = ", ".join(f"%r{n}" for n in range(len(types)))
    lines = [
        f"module attributes {{mhlo.spmd_parameters_shardings = [{inputs}],",
        f'    mhlo.spmd_output_sharding = "{outputs}"}} {{',
        f"func.func @main({', '.join(parameters)}) -> ({', '.join(types)}) {{",
        *body,
        f'"func.return"({names}) : ({", ".join(types)}) -> ()',
        "}}",
    ]
    return "\n".join(lines).encode()
