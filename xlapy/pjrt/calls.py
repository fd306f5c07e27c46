"""The PJRT calls that run Python. Each may raise: native code turns that into a `PJRT_Error`."""

from __future__ import annotations

import atexit
import ctypes
import gc
from collections.abc import Callable
from ctypes import addressof, c_int64, c_size_t
from functools import cache, partial
from typing import Any

import numpy as np
from jaxlib.mlir.dialects import stablehlo

from xlapy.backend import DeviceError, OutOfMemoryError, as_host
from xlapy.backend.errors import describe_exception
from xlapy.errors import LimitError, UnsupportedError, XlapyError
from xlapy.importers.stablehlo.catalog import STABLEHLO_VERSION
from xlapy.ir import Array, TensorType
from xlapy.pjrt import abi, interrupts, native
from xlapy.pjrt.client import JaxDevice
from xlapy.pjrt.executable import LoadedExecutable
from xlapy.pjrt.handles import READY_EVENT, c_array, collect, live, make_error, text

_CODES: tuple[tuple[type[BaseException], abi.Code], ...] = (
    (KeyboardInterrupt, abi.Code.CANCELLED),
    (OutOfMemoryError, abi.Code.RESOURCE_EXHAUSTED),
    (MemoryError, abi.Code.RESOURCE_EXHAUSTED),
    (LimitError, abi.Code.RESOURCE_EXHAUSTED),
    (UnsupportedError, abi.Code.UNIMPLEMENTED),
    (DeviceError, abi.Code.INTERNAL),
    (XlapyError, abi.Code.INVALID_ARGUMENT),
)
_handlers: dict[str, Callable[[int], None]] = {}
_word_at = c_size_t.from_address


def _handles(slot: str) -> Callable[[Callable[[Any], None]], None]:
    def register(function: Callable[[Any], None]) -> None:
        arguments_at = abi.ARGS[slot].from_address

        def handler(address: int) -> None:
            collect()
            function(arguments_at(address))

        _handlers[slot] = handler

    return register


def _read(element: Any, address: int, count: int) -> list[int]:
    return (element * count).from_address(address)[:] if count else []


@cache
def _plugin_attributes() -> Any:
    """JAX sends the dialect of this version, and without one an old one."""
    decodable = tuple(map(int, stablehlo.get_current_version().split(".")))
    version = c_array(c_int64, min(decodable, STABLEHLO_VERSION))
    name, size = native.keep_for_ever((text("stablehlo_current_version"), version))[0]
    fields = (addressof(name), size, abi.NAMED_INT64_LIST, addressof(version), len(version))
    return native.keep_for_ever(abi.NamedValue(abi.used_size(abi.NamedValue), 0, *fields))


@_handles("Plugin_Attributes")
def _attributes(args: Any) -> None:
    args.attributes, args.num_attributes = addressof(_plugin_attributes()), 1


@_handles("Client_Create")
def _create_client(args: Any) -> None:
    """The client is made already, and its address is the only option."""
    args.client = abi.NamedValue.from_address(args.create_options).int64_value


@_handles("Client_LookupDevice")
def _look_up_device(args: Any) -> None:
    args.device = addressof(live[args.client].device(args.id))


@_handles("Client_LookupAddressableDevice")
def _look_up_addressable_device(args: Any) -> None:
    args.addressable_device = addressof(live[args.client].device(args.local_hardware_id))


@_handles("Client_DefaultDeviceAssignment")
def _assign_devices(args: Any) -> None:
    count = min(args.num_replicas * args.num_partitions, args.default_assignment_size)
    live[args.client].device(count - 1)
    (ctypes.c_int * count).from_address(args.default_assignment)[:] = list(range(count))


@_handles("Device_MemoryStats")
def _memory_statistics(args: Any) -> None:
    device = live[args.device].opened
    statistics = device.executor.memory_statistics()
    header = abi.ANSWER_START
    ctypes.memset(addressof(args) + header, 0, args.struct_size - header)
    args.bytes_in_use = statistics.bytes_in_use - device.pool.idle_bytes
    for name, value in (
        ("pool_bytes", statistics.bytes_in_use),
        ("peak_pool_bytes", statistics.peak_bytes_in_use),
        ("bytes_limit", device.executor.description.memory_bytes),
    ):
        setattr(args, name, value or 0)
        setattr(args, f"{name}_is_set", value is not None)


@_handles("Client_Compile")
def _compile(args: Any) -> None:
    program = abi.Program.from_address(args.program)
    if ctypes.string_at(program.format, program.format_size) != b"mlir":
        raise UnsupportedError("xlapy compiles StableHLO only")
    code = bytes((ctypes.c_char * program.code_size).from_address(program.code))
    options = ctypes.string_at(args.compile_options, args.compile_options_size)
    args.executable = addressof(LoadedExecutable(live[args.client], code, options))


@_handles("Executable_OptimizedProgram")
def _optimized_program(args: Any) -> None:
    """It is called twice: for the size, and then with room for the code."""
    code = live[args.executable].sharded_text
    if code is None:
        raise UnsupportedError("an xlapy executable has no HLO")
    program = abi.Program.from_address(args.program)
    program.format, program.format_size = addressof(_MLIR), len(_MLIR.value)
    if program.code:
        ctypes.memmove(program.code, code, min(len(code), program.code_size))
    program.code_size = len(code)


_MLIR = native.keep_for_ever(ctypes.create_string_buffer(b"mlir"))


@_handles("LoadedExecutable_Execute")
def _execute(args: Any) -> None:
    count, devices = args.num_args, range(0, args.num_devices * abi.WORD, abi.WORD)
    rows = [_word_at(args.argument_lists + at).value if count else 0 for at in devices]
    arguments = [[live[each] for each in _read(c_size_t, row, count)] for row in rows]
    options = abi.ExecuteOptions.from_address(args.options)
    kept = _read(
        c_int64, options.non_donatable_input_indices, options.num_non_donatable_input_indices
    )
    _give_outputs(args, live[args.executable].execute(arguments, kept))


def _give_outputs(args: Any, rows: list[Any]) -> None:
    for number, outputs in enumerate(rows):
        at = number * abi.WORD
        if outputs:
            row = _word_at(args.output_lists + at).value
            (c_size_t * len(outputs)).from_address(row)[:] = outputs
        if args.device_complete_events:
            _word_at(args.device_complete_events + at).value = READY_EVENT


def _host_array(address: int, type_: TensorType, strides: list[int] | None) -> Array:
    """A view of JAX's memory. Strides may be negative or zero."""
    if not type_.size:
        return np.empty(type_.shape, type_.dtype)
    reaches = [(size - 1) * stride for size, stride in zip(type_.shape, strides or ())]
    before = -sum(reach for reach in reaches if reach < 0)
    span = sum(map(abs, reaches)) + type_.element.itemsize if strides else type_.nbytes
    memory = memoryview((ctypes.c_char * span).from_address(address - before))
    return np.ndarray(type_.shape, type_.dtype, memory, before, strides or None)


def _put(device: JaxDevice, array: Array) -> int:
    placed = device.opened.put(array)
    return device.form(placed.type).publish(placed)


@_handles("Client_BufferFromHostBuffer")
def _from_host(args: Any) -> None:
    if args.type not in abi.ELEMENTS:
        raise UnsupportedError(f"xlapy has no element type for PJRT's type number {args.type}")
    type_ = TensorType(_read(c_int64, args.dims, args.num_dims), abi.ELEMENTS[args.type])
    array = _host_array(args.data, type_, _read(c_int64, args.byte_strides, args.num_byte_strides))
    args.buffer = _put(live[args.memory].device if args.memory else live[args.device], array)
    args.done_with_host_buffer = READY_EVENT


@_handles("Buffer_ToHostBuffer")
def _to_host(args: Any) -> None:
    held = live[args.src].read()
    args.event = READY_EVENT
    if not args.dst:
        args.dst_size = held.nbytes
        return
    if args.dst_size < held.nbytes:
        raise XlapyError(f"{held.type} does not fit in {args.dst_size} bytes")
    array = held.numpy()
    if args.host_layout:
        layout = abi.TiledLayout.from_address(args.host_layout + abi.HEADER_SIZE)
        order = _read(c_int64, layout.minor_to_major, layout.minor_to_major_size)
        array = array.transpose(order[::-1])
    _host_array(args.dst, held.type.with_shape(array.shape), None)[...] = array


@_handles("Buffer_CopyToDevice")
def _copy_to_device(args: Any) -> None:
    args.dst_buffer = _put(live[args.dst_device], live[args.buffer].read().numpy())


@_handles("Buffer_CopyToMemory")
def _copy_to_memory(args: Any) -> None:
    args.dst_buffer = _put(live[args.dst_memory].device, live[args.buffer].read().numpy())


@_handles("Buffer_UnsafePointer")
def _pointer(args: Any) -> None:
    array = live[args.buffer].read()
    if not array.device.host_memory:
        raise UnsupportedError(f"an array on {array.device.name} has no address on the host")
    args.buffer_pointer = as_host(array.buffer).address


def _unimplemented(slot: str, address: int) -> None:
    raise UnsupportedError(f"xlapy does not provide PJRT_{slot}")


def _describe(error: BaseException) -> int:
    code = next((code for kind, code in _CODES if isinstance(error, kind)), abi.Code.INTERNAL)
    return make_error(code, describe_exception(error))


def _recover(error: BaseException, handler: Callable[[int], None], address: int) -> int:
    """What a call that raised `error` gives to jaxlib: the address of an error, or 0.

    One that was asked to stop must succeed, or jaxlib's error would get past the user's `except
    KeyboardInterrupt`. jaxlib compiles on a thread of its own, where no signal handler runs.
    """
    if not interrupts.is_request_to_stop(error):
        return _describe(error)
    outcome = 0
    try:
        if handler is _handlers["LoadedExecutable_Execute"]:
            args = abi.ARGS["LoadedExecutable_Execute"].from_address(address)
            _give_outputs(args, live[args.executable].deleted_outputs())
        else:
            handler(address)  # These are short, and do no harm if repeated.
    except Exception as failure:
        outcome = _describe(failure)
    interrupts.raise_after_the_call(error)
    return outcome


def _collect_after_full_gc(phase: str, details: dict[str, int]) -> None:
    """The runtime collects garbage before it reports a device as full."""
    if phase == "stop" and details["generation"] == 2:
        collect()


@cache
def api_capsule() -> Any:
    """The function table, which all xlapy platforms share."""
    native.variable("describe").value = id(native.keep_for_ever(_recover))
    native.variable("collect").value = id(native.keep_for_ever(lambda _: collect()))
    last_resort = make_error(abi.Code.INTERNAL, "xlapy failed, and could not describe the error")
    native.keep_for_ever(live.pop(last_resort))
    native.variable("last_resort").value = last_resort
    atexit.register(setattr, native.variable("exiting"), "value", 1)
    native.guard_daemon_threads()
    gc.callbacks.append(_collect_after_full_gc)
    interrupts.defer_ctrl_c(globals())
    return native.make_table(
        {slot: partial(_unimplemented, slot) for slot in abi.SLOTS} | _handlers
    )
