"""A test device with a driver: it builds code before running it, and has memory at addresses.

That memory is really the host's, so under DLPack's type for the CPU, real libraries can share it.
"""

import ctypes
import threading
import time

import numpy as np
from attrs import frozen

from tests.support.backends import RemoteExecutor, everything, reference_kernel
from xlapy.backend import (
    Backend,
    BackendError,
    Compiler,
    DeviceBuffer,
    Executable,
    HostMemoryExecutor,
    RejectedError,
    hookimpl,
    interpret,
    pack,
    unpack,
)
from xlapy.instructions import build_program
from xlapy.ir import Function

#: For each build: the executor, the names of the ops, and the thread.
BUILDS = []


@frozen
class DriverOptions:
    dlpack_type: int = 0
    build_seconds: float = 0.0
    #: The driver cannot build this op, or turns it down.
    fails_on: str = ""
    rejects: str = ""


def bytes_at(buffer):
    return np.frombuffer((ctypes.c_char * buffer.size).from_address(buffer.handle), np.uint8)


class AddressExecutor(RemoteExecutor):
    def __init__(self, options, ordinal=0):
        super().__init__()
        self.options, self.ordinal = options, ordinal

    def allocate(self, size):
        block = self.memory[super().allocate(size + 64).handle]
        address = block.ctypes.data + -block.ctypes.data % 64
        self.memory[address] = block
        return DeviceBuffer(address, size)

    def deallocate(self, buffer):
        self.memory.pop(buffer.handle).fill(0xDD)

    def copy_to_device(self, buffer, data):
        self.counts["uploads"] += 1
        bytes_at(buffer)[: data.size] = data

    def copy_from_device(self, buffer, data):
        self.counts["downloads"] += 1
        data[...] = bytes_at(buffer)[: data.size]

    def copy_on_device(self, target, source):
        self.counts["copies"] += 1
        bytes_at(target)[: source.size] = bytes_at(source)

    def synchronize(self):
        self.counts["waits"] += 1
        super().synchronize()

    def dlpack_device(self):
        return (self.options.dlpack_type, self.ordinal) if self.options.dlpack_type else None

    def import_buffer(self, data, byte_offset, size):
        return DeviceBuffer(data + byte_offset, size)

    def export_buffer(self, buffer):
        return buffer.handle, 0


class BuiltExecutable(Executable):
    def __init__(self, function: Function, aliases):
        self.function, self.aliases = function, dict(aliases)
        self.program = build_program(function, None, 64, aliases=self.aliases)
        self.names = [node.op.name for node in function.walk()]

    def load_on(self, executor):
        BUILDS.append((executor, self.names, threading.current_thread().name))
        options = executor.options
        time.sleep(options.build_seconds)
        if options.fails_on in self.names:
            raise BackendError(f"1:7: error: no builtin {options.fails_on}")
        if options.rejects in self.names:
            raise RejectedError(f"too many registers for {options.rejects}")

    def execute_async(self, stream, buffers):
        assert all(buffer.handle % 64 == 0 for buffer in buffers)
        plain = [HostMemoryExecutor().borrow(bytes_at(buffer)) for buffer in buffers]
        stream.enqueue(lambda: interpret(self.program, plain, reference_kernel))

    def listings(self):
        return {"source": "\n".join(self.names)}

    def serialize(self):
        return pack((self.function, self.aliases))


class DriverCompiler(Compiler):
    def supports(self, node):
        return everything(node)

    def compile(self, function):
        return BuiltExecutable(function, {})

    def compile_in_place(self, function, aliases):
        return BuiltExecutable(function, aliases)

    def load_executable(self, data):
        return BuiltExecutable(*unpack(data))


@hookimpl
def xlapy_backend():
    return Backend(
        name="driven",
        api_version=1,
        options=DriverOptions,
        make_compiler=DriverCompiler,
        make_executor=AddressExecutor,
        count_devices=lambda: 2,
    )


def driven(options=""):
    BUILDS.clear()
    return xlapy_backend().with_options(options)
