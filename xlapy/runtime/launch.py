"""An executable bound to a device. Every call goes through here, so it is written for speed."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from signal import SIGINT, default_int_handler, getsignal
from typing import Any

import numpy as np

from xlapy.backend import DeviceBuffer, DeviceError, Executable, OutOfMemoryError, ProfileEvent
from xlapy.backend.errors import blame, blaming
from xlapy.backend.partition import STOP_FLAG_TYPE
from xlapy.compiler.program import Launch
from xlapy.ir import Node, TensorType
from xlapy.runtime.device import Device, DeviceArray
from xlapy.runtime.interrupts import call_heeding_ctrl_c
from xlapy.stopping import current_flag, raise_if_stopped

_NOTHING = nullcontext()
_FLAG_DTYPE = STOP_FLAG_TYPE.dtype


class Launcher:
    """Holds the executable's constants on the device, and leases the rest for each run."""

    def __init__(self, node: Node, device: Device, poison: int | None = None) -> None:
        launch = node.op
        assert isinstance(launch, Launch) and isinstance(launch.code, Executable)
        self._executable = launch.code
        self.device = device
        self._poison = poison
        self._aliases = sorted(launch.aliases.items())
        self._scratch_size = launch.scratch_size
        self._borrow = device.host_memory.borrow if device.host_memory else None
        with blaming(device.name, "loading a program", DeviceError):
            byte_size = device.transfer_manager.byte_size
            outputs = enumerate(launch.outputs)
            self._outputs = [(x, byte_size(x)) for at, x in outputs if at not in launch.aliases]
            written = sum(size for _, size in self._outputs) + self._scratch_size
            read = (*[each.type for each in node.operands], *map(TensorType.of, launch.constants))
            self._check_fits(sum(map(byte_size, read)) + max(written, launch.largest_tensor_bytes))
        self._constants = [device.constant(array) for array in launch.constants]
        self._constant_buffers = [constant.buffer for constant in self._constants]
        # Or a model that meets many shapes would keep idle buffers for every one of them.
        device.pool.shrink(0)
        # Twice, since a caller usually holds one call's outputs while it makes the next.
        device.pool.idle_limit = max(device.pool.idle_limit, 2 * written)

    def _check_fits(self, needed: int) -> None:
        capacity = self.device.executor.description.memory_bytes
        if capacity is not None and needed > capacity:
            self.device.pool.shrink(0)
            in_use = self.device.executor.memory_statistics().bytes_in_use
            raise OutOfMemoryError(needed, capacity - in_use)

    def _owned(self, inputs: Sequence[Any]) -> list[Any]:
        """`inputs`, with a copy of each donated one whose memory is not ours to overwrite."""
        owned = list(inputs)
        for _, source in self._aliases:
            given = owned[source]
            if type(given) is not DeviceArray or given.device is not self.device:
                owned[source] = self.device.put(np.asarray(given))
            elif not given.may_overwrite:
                owned[source] = given.copy()
        return owned

    def run(
        self, inputs: Sequence[Any], events: list[ProfileEvent] | None = None
    ) -> tuple[DeviceArray, ...]:
        """Each input has the right type, and is a `DeviceArray` or a NumPy array."""
        device, borrow = self.device, self._borrow
        pool, streams = device.pool, device.idle_streams
        buffers: list[DeviceBuffer] = []
        buffer: DeviceBuffer | None
        copies = []
        if self._aliases:
            inputs = self._owned(inputs)
        for given in inputs:
            if type(given) is DeviceArray:
                if given.device is device:
                    buffers.append(given.buffer)
                    continue
                given = given.numpy()
            buffer = borrow(given) if borrow else None
            if buffer is None:
                copies.append(device.put(given))
                buffer = copies[-1].buffer
            buffers.append(buffer)
        stream = scratch = None
        outputs = []
        try:
            for type_, size in self._outputs:
                buffer = pool.take(size)
                buffers.append(buffer)
                outputs.append(DeviceArray(type_, device, buffer, size))
            scratch = pool.take(self._scratch_size)
            buffers += self._constant_buffers
            buffers.append(scratch)
            if self._poison is not None:
                for buffer in (*[output.buffer for output in outputs], scratch):
                    device.executor.memset(buffer, self._poison)
            # Last, so that running out of memory leaves the donated arrays as they were.
            for target, source in self._aliases:
                outputs.insert(target, inputs[source].move())
                buffers.insert(len(inputs) + target, buffers[source])
            stream = device.take_stream()
            if events is None:
                self._executable.execute(stream, buffers)
            else:
                events.extend(self._executable.profile(stream, buffers))
            streams.append(stream)
        except BaseException as error:
            if stream is not None:
                device.discard_stream(stream)
            # The traceback holds this frame, and must not hold device memory with it.
            outputs.clear()
            copies.clear()
            if isinstance(error, Exception):
                raise_if_stopped()  # A loop that the backend drives from the host has ended so.
                raise blame(device.name, "running", error, DeviceError) from error
            raise
        finally:
            if scratch is not None:
                pool.give_back(self._scratch_size, scratch)
        return tuple(outputs)


class StoppableLauncher(Launcher):
    """For code that tests a stop flag. Each run has its own, which any thread may set."""

    def run(
        self, inputs: Sequence[Any], events: list[ProfileEvent] | None = None
    ) -> tuple[DeviceArray, ...]:
        # A user's handler may let the call go on. The run then starts again, so needs its inputs.
        heeds_ctrl_c = not self._aliases or getsignal(SIGINT) is default_int_handler
        while True:
            flag, outer = _DeviceFlag(self.device), current_flag.get()
            work = partial(Launcher.run, self, [*inputs, flag.array], events)
            with outer.listening(flag.set) if outer else _NOTHING:
                outputs = call_heeding_ctrl_c(flag.set, work) if heeds_ctrl_c else work()
            if not flag.is_set:
                return outputs
            del outputs
            raise_if_stopped()
            if self._aliases:
                raise KeyboardInterrupt


class _DeviceFlag:
    def __init__(self, device: Device) -> None:
        zero = np.zeros((), _FLAG_DTYPE)
        buffer = device.host_memory and device.host_memory.borrow(zero)
        self.array = (
            DeviceArray(STOP_FLAG_TYPE, device, buffer, None) if buffer else device.put(zero)
        )
        self.is_set = False

    def set(self) -> None:
        self.is_set, device = True, self.array.device
        one = np.ones((), _FLAG_DTYPE)
        device.transfer_manager.to_device(device.executor, one, self.array.buffer)
