"""The SDK's driver protocol, on pyopencl."""

import os
import threading
from contextlib import nullcontext
from functools import cache
from typing import Any, cast

import numpy as np
import pyopencl as cl

from xlapy.backend import BackendError, DeviceCode, DeviceDescription, Driver, KernelLaunch
from xlapy.ir import Array
from xlapy_opencl.devices import SUBGROUP_THREADS, find_devices, refuse_after_fork
from xlapy_opencl.options import OpenClOptions

Module = dict[str, cl.Kernel]


@cache
def _context_of(device: cl.Device) -> cl.Context:
    """One for the process: a driver's compiler may take a second to start in each."""
    return cl.Context([device])


class OpenClDriver(Driver):
    def __init__(self, options: OpenClOptions, ordinal: int) -> None:
        device = self.device = find_devices(options)[ordinal]
        alignment = device.mem_base_addr_align // 8
        self.description = DeviceDescription(device.name, device.global_mem_size, alignment)
        self.largest_allocation = device.max_mem_alloc_size
        self.version = f"{device.platform.version}; {device.version}; {device.driver_version}"
        if device.platform.name == "Portable Computing Language":
            # Or it builds each kernel again at its first launch, and leaves that out of the binary.
            os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
        self._context = _context_of(device)
        self._copies = self.create_queue()
        # Setting a kernel's arguments is the one call that threads may not make at once.
        self._launching = threading.Lock()

    def active(self) -> nullcontext[None]:
        refuse_after_fork()
        return nullcontext()

    def allocate(self, size: int) -> cl.Buffer:
        try:
            memory = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
            # A driver may put off allocating until the first use, and this is one.
            undefined = cl.mem_migration_flags.CONTENT_UNDEFINED
            cl.enqueue_migrate_mem_objects(self._copies, [memory], undefined).wait()
        except cl.Error as error:
            raise MemoryError() if error.what.is_out_of_memory() else error from None
        return memory

    def free(self, memory: cl.Buffer) -> None:
        memory.release()

    def copy_in(self, memory: cl.Buffer, data: Array) -> None:
        # A blocking write returns once `data` is read. Other queues see it only after its event.
        cl.enqueue_copy(self._copies, memory, data).wait()

    def copy_out(self, memory: cl.Buffer, offset: int, data: Array) -> None:
        cl.enqueue_copy(self._copies, data, memory, src_offset=offset)

    def copy_within(self, target: cl.Buffer, source: cl.Buffer, size: int) -> None:
        cl.enqueue_copy(self._copies, target, source, byte_count=size).wait()

    def load(self, code: DeviceCode) -> Module:
        program = cl.Program(self._context, code.image.decode())
        program.build(code.options, cache_dir=False)  # type: ignore[arg-type]
        module = self._kernels(program, code)
        self.binary(module)  # Only then does PoCL make machine code.
        return module

    def binary(self, module: Module) -> bytes:
        return cast(cl.Program, next(iter(module.values())).program).binaries[0]

    def load_binary(self, code: DeviceCode, binary: bytes) -> Module:
        program = cl.Program(self._context, [self.device], [binary])
        return self._kernels(program.build(code.options), code)

    def _kernels(self, program: cl.Program, code: DeviceCode) -> Module:
        kernels = {x.function_name: x for x in program.all_kernels()}
        info = cl.kernel_work_group_info
        for name, kernel in kernels.items():
            kernel.set_scalar_arg_dtypes([None, np.uint64] * (kernel.num_args // 2))
            threads = kernel.get_work_group_info(info.COMPILE_WORK_GROUP_SIZE, self.device)[0]
            if threads > (most := kernel.get_work_group_info(info.WORK_GROUP_SIZE, self.device)):
                raise BackendError(f"{name} has too many threads: use opencl:work_group={most}")
            if b"sub_group_shuffle" in code.image:
                query = cl.kernel_sub_group_info.MAX_SUB_GROUP_SIZE_FOR_NDRANGE
                size = cast(int, kernel.get_sub_group_info(self.device, query, (threads,)))
                if size < threads and size % SUBGROUP_THREADS:
                    raise BackendError(f"{name} has subgroups of {size}: use opencl:subgroups=off")
        return kernels

    def create_queue(self) -> cl.CommandQueue:
        timed = cl.command_queue_properties.PROFILING_ENABLE
        return cl.CommandQueue(self._context, self.device, timed)

    def launch(self, queue: Any, module: Module, launch: KernelLaunch, arguments: Any) -> None:
        flat = [part for pair in arguments for part in pair]
        with self._launching:
            sizes = (launch.tasks * launch.threads,), (launch.threads,)
            module[launch.kernel](queue, *sizes, *flat)

    def wait(self, queue: cl.CommandQueue) -> None:
        cl.enqueue_marker(queue).wait()  # `finish` has no error for a command that failed.

    def record_event(self, queue: cl.CommandQueue) -> cl.Event:
        event = cl.enqueue_marker(queue)
        queue.flush()  # Or it might never reach the device, for a poll or another queue to see.
        return event

    def event_is_done(self, event: cl.Event) -> bool:
        return event.command_execution_status <= cl.command_execution_status.COMPLETE

    def wait_for_event(self, event: cl.Event) -> None:
        event.wait()

    def queue_after(self, queue: cl.CommandQueue, event: cl.Event) -> None:
        cl.enqueue_barrier(queue, [event])

    def seconds_between(self, start: cl.Event, end: cl.Event) -> float:
        return (end.profile.end - start.profile.end) * 1e-9
