"""An open device, and the arrays that live on it."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
from numpy.lib.mixins import NDArrayOperatorsMixin

from xlapy.backend import (
    Backend,
    DenseTransferManager,
    DeviceBuffer,
    DeviceError,
    HostMemoryExecutor,
    Stream,
    as_host,
    get_backend,
)
from xlapy.backend.errors import blaming
from xlapy.backend.host import check_result
from xlapy.errors import XlapyError
from xlapy.ir import Array, TensorType, ops
from xlapy.ir.mapping import evict
from xlapy.runtime import dlpack
from xlapy.runtime.pool import BufferPool
from xlapy.threads import fork_safe

#: As an array's `pooled_size`: its memory is another array's, which lets a call write to it.
LENT = -1


class DeletedArrayError(XlapyError):
    """An array was used after it was donated or deleted."""


class Device:
    """One of a backend's devices, with the memory and streams that the runtime keeps on it."""

    def __init__(self, backend: str | Backend, ordinal: int = 0) -> None:
        self.backend = get_backend(backend)
        self.name = self.backend.spec
        self.ordinal = ordinal
        self.executor = executor = self.backend.create_executor(ordinal)
        self.transfer_manager = self.backend.create_transfer_manager()
        self.pool = BufferPool(executor)
        #: Streams with no work and no error. A call takes one, so calls never wait for each other.
        self.idle_streams: list[Stream] = []
        dense = all(
            getattr(type(self.transfer_manager), method) is getattr(DenseTransferManager, method)
            for method in ("byte_size", "to_device", "from_device")
        )
        #: Set where a buffer is just a NumPy array, so that nothing needs copying.
        self.host_memory = executor if dense and isinstance(executor, HostMemoryExecutor) else None
        #: Set where other libraries can use a buffer as it is, though NumPy cannot.
        self.dlpack_device = executor.dlpack_device() if dense and not self.host_memory else None
        self._constants: weakref.WeakValueDictionary[ops.Constant, DeviceArray]
        self._constants = weakref.WeakValueDictionary()
        self._constants_lock = fork_safe(threading.Lock())
        weakref.finalize(self, _free_idle, self.pool, self.idle_streams).atexit = False

    def put(self, array: Array) -> DeviceArray:
        """A copy on the device of an array in native byte order."""
        type_ = TensorType.of(array)
        placed = self.empty(type_)
        with blaming(self.name, f"copying {type_} to the device", DeviceError):
            dense = np.require(array, None, ["C", "A"])
            self.transfer_manager.to_device(self.executor, dense, placed.buffer)
        return placed

    def empty(self, type_: TensorType) -> DeviceArray:
        with blaming(self.name, f"allocating {type_}", DeviceError):
            size = self.transfer_manager.byte_size(type_)
            return DeviceArray(type_, self, self.pool.take(size), size)

    def share(self, array: Array) -> DeviceArray:
        """Like `put`, but reads the array where it lies if it can. It must then not change."""
        if self.host_memory and (buffer := self.host_memory.borrow(array)):
            return DeviceArray(TensorType.of(array), self, buffer, None)
        return self.put(array)

    def holds(self, tensor: Any) -> bool:
        """Whether it is another library's tensor, in this device's memory."""
        if self.dlpack_device is None or isinstance(tensor, DeviceArray):
            return False
        return dlpack.device_of(tensor) == self.dlpack_device

    def borrow(self, tensor: Any) -> DeviceArray | None:
        """Another library's tensor, to be read where it lies. None if it must go by the host."""
        if not (self.holds(tensor) and (lent := dlpack.borrow(tensor))):
            return None
        if not lent.type.size:  # Its address is null.
            return self.empty(lent.type)
        with blaming(self.name, f"importing {lent.type} through DLPack", DeviceError):
            buffer = self.executor.import_buffer(lent.data, lent.byte_offset, lent.type.nbytes)
            if buffer is None:
                return None
            self.executor.synchronize()  # The work that makes it may only be queued.
        borrowed = DeviceArray(lent.type, self, buffer, None)
        borrowed._capsule = lent.capsule
        is_aligned = (lent.data + lent.byte_offset) % self.executor.description.alignment == 0
        return borrowed if is_aligned else borrowed.copy()

    def constant(self, array: Array) -> DeviceArray:
        """The one copy of these values on the device, for as long as anyone holds it."""
        key = ops.Constant(np.asarray(array))
        with self._constants_lock:
            found = self._constants.get(key)
            if found is None:
                found = self._constants[key] = self.share(key.value)
                evict(key.value)
        return found

    def take_stream(self) -> Stream:
        """An idle stream. Afterwards, add it to `idle_streams` or discard it."""
        try:
            return self.idle_streams.pop()
        except IndexError:
            return self.executor.create_stream()

    def discard_stream(self, stream: Stream) -> None:
        """After a failure: wait out what was already submitted, and never use the stream again."""
        with contextlib.suppress(Exception):
            stream.synchronize()
        with contextlib.suppress(Exception):
            stream.close()

    def close(self) -> None:
        """Free the idle memory and streams now. Arrays and models on the device stay usable."""
        _free_idle(self.pool, self.idle_streams)
        self.executor.free_spare_memory()

    def __repr__(self) -> str:
        return f"Device({self.name!r})"


def _free_idle(pool: BufferPool, streams: list[Stream]) -> None:
    pool.shrink(0)
    with contextlib.suppress(IndexError):
        while True:
            streams.pop().close()


_shared_devices: list[weakref.ref[Device]] = []
_shared_devices_lock = fork_safe(threading.Lock())


def shared_device(backend: Backend, ordinal: int = 0) -> Device:
    """A device of `backend`, opened once for every model and array that uses it."""
    with _shared_devices_lock:
        for reference in list(_shared_devices):
            device = reference()
            if device is None:
                _shared_devices.remove(reference)
            elif device.backend == backend and device.ordinal == ordinal:
                return device
        device = Device(backend, ordinal)
        _shared_devices.append(weakref.ref(device))
        return device


class DeviceArray(NDArrayOperatorsMixin):
    """A tensor on a device. Pass it to any compiled model, or read it with `np.asarray`.

    In host memory, `np.asarray` and DLPack give a view that keeps its memory alive. So does DLPack
    on a device that shares its memory. Operators and indexing read it into NumPy.
    """

    __slots__ = (
        "__weakref__", "_capsule", "_pooled_size", "_view", "buffer", "device", "dtype", "shape",
        "type",
    )  # fmt: skip

    def __init__(
        self, type_: TensorType, device: Device, buffer: DeviceBuffer, pooled_size: int | None
    ) -> None:
        self._pooled_size = pooled_size
        self.type = type_
        self.shape = type_.shape
        self.dtype = type_.element.dtype
        self.device = device
        self.buffer = buffer
        self._view: weakref.ref[_View] | None = None
        #: What keeps borrowed memory alive.
        self._capsule: object = None

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            # Deleting empties the `buffer` slot, so calls pay nothing to check for it.
            if name == "buffer":
                raise DeletedArrayError(f"this array of {self.type} was donated or deleted")
            raise AttributeError(f"'DeviceArray' object has no attribute {name!r}")

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, a daemon thread may have been stopped while it held the pool's lock.
        if self._pooled_size is not None and self._pooled_size >= 0 and not is_exiting():
            self.device.pool.give_back(self._pooled_size, self.buffer)

    @property
    def owns_memory(self) -> bool:
        return self._pooled_size is not None

    @property
    def is_deleted(self) -> bool:
        try:
            return self.buffer is None
        except DeletedArrayError:
            return True

    @property
    def may_overwrite(self) -> bool:
        """Whether nothing but this array shows its memory."""
        return self._pooled_size is not None and not (self._view and self._view())

    def move(self) -> DeviceArray:
        """A new array that takes over the memory. This one is then deleted."""
        buffer, size, self._pooled_size = self.buffer, self._pooled_size, None
        del self.buffer
        moved = DeviceArray(self.type, self.device, buffer, size)
        moved._capsule, self._capsule = self._capsule, None
        if view := self._view and self._view():
            view.owner, moved._view, self._view = moved, self._view, None
        return moved

    def delete(self) -> None:
        """Free the memory now, or when the last view of it goes."""
        if not self.is_deleted:
            self.move()

    def copy(self) -> DeviceArray:
        source, copied = self.buffer, self.device.empty(self.type)
        with blaming(self.device.name, f"copying {self.type}", DeviceError):
            self.device.executor.copy_on_device(copied.buffer, source)
        return copied

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def nbytes(self) -> int:
        return self.type.nbytes

    def numpy(self) -> Array:
        device, buffer = self.device, self.buffer
        if device.host_memory:
            return np.ndarray(self.shape, self.dtype, np.asarray(self._shown_as(_HostBytes)))
        with blaming(device.name, f"copying {self.type} from the device", DeviceError):
            array = device.transfer_manager.from_device(device.executor, buffer, self.type)
            check_result(array, self.shape, self.dtype, "from_device")
        return np.asarray(array)

    def _shown_as(self, kind: type[_View]) -> _View:
        view = (self._view and self._view()) or kind(self)
        self._view = weakref.ref(view)
        return view

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False and not self.device.host_memory:
            raise ValueError(f"an array on {self.device.name} cannot be read without a copy")
        if dtype is None and not copy:
            return self.numpy()
        return np.array(self.numpy(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(each, DeviceArray) for each in options.get("out", ())):
            if inputs[0] is not self:
                return NotImplemented
            del options["out"]  # So `x += 1` rebinds `x`, as it does for a number.
        arrays = [each.numpy() if isinstance(each, DeviceArray) else each for each in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __dlpack__(self, **options: Any) -> Any:
        if place := self.device.dlpack_device:
            if dlpack.wants_device_memory(place, options) and (
                capsule := self._export(place, options.get("copy"), options.get("max_version"))
            ):
                return capsule
            options.pop("stream", None)
        if options.get("copy") is False and not self.device.host_memory:
            raise BufferError(f"an array on {self.device.name} cannot be read without a copy")
        return dlpack.to_capsule(self.numpy(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.dlpack_device or dlpack.CPU_DEVICE

    def _export(self, place: tuple[int, int], copy: bool | None, max_version: Any) -> Any:
        """No stream has to wait for it: a call or a copy ends only when its result is ready."""
        device, _ = self.device, self.buffer  # Raises if it is deleted.
        must_copy = bool(copy) or not self.owns_memory
        if must_copy and copy is False:
            return None
        source = self._dense_copy() if must_copy else self
        with blaming(device.name, f"exporting {self.type} through DLPack", DeviceError):
            if (memory := device.executor.export_buffer(source.buffer)) is None:
                return None
        view = source._shown_as(_Exported)
        return dlpack.lend(view, self.type, place, memory, max_version, is_copy=must_copy)

    def _dense_copy(self) -> DeviceArray:
        """New memory that starts with its elements, in order."""
        return self.copy()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def item(self) -> Any:
        return self.numpy().item()

    def __getitem__(self, index: Any) -> Any:
        return self.numpy()[index]

    def __iter__(self) -> Any:
        return iter(self.numpy())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a rank-0 array has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __reduce__(self) -> tuple[Any, Sequence[Any]]:
        # A field-by-field copy would give the buffer back twice.
        return np.array, (self.numpy(),)

    def __repr__(self) -> str:
        return f"DeviceArray({self.type} on {self.device.name})"


class _View:
    """Whoever sees an array's memory holds this, which keeps that from being reused."""

    __slots__ = ("__weakref__", "owner")

    def __init__(self, owner: DeviceArray) -> None:
        self.owner = owner


class _Exported(_View):
    __slots__ = ()

    def __del__(self) -> None:
        self.owner.device.pool.expect_foreign_work()


class _HostBytes(_View):
    __slots__ = ("__array_interface__",)

    def __init__(self, owner: DeviceArray) -> None:
        buffer = as_host(owner.buffer)
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (buffer.size,),
            "data": (buffer.address, not owner.owns_memory),
        }
