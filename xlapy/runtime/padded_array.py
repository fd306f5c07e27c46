"""An array whose memory on the device has room to spare, as a padded program's result has."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from xlapy.ir import Array, TensorType
from xlapy.runtime.device import LENT, DeviceArray
from xlapy.threads import fork_safe

_lock = fork_safe(threading.Lock())


def corner(shape: Sequence[int]) -> tuple[slice, ...]:
    """Where the real elements lie."""
    return tuple(map(slice, shape))


class Storage:
    """The memory of several arrays, each of which is a prefix of the next."""

    def __init__(self, whole: DeviceArray, maker: object = None) -> None:
        self.whole = whole
        #: Which result of which compiled model it holds.
        self.maker = maker
        #: The shape of the longest, or None while a call is making a longer one.
        self.filled: tuple[int, ...] | None = None
        self.is_shared = False


class PaddedArray(DeviceArray):
    """It has the real shape. A call with the same capacities reads it where it lies."""

    __slots__ = ("storage",)

    def __init__(self, shape: Sequence[int], storage: Storage) -> None:
        whole = storage.whole
        super().__init__(TensorType(shape, whole.type.element), whole.device, whole.buffer, None)
        self.storage, storage.filled = storage, self.shape

    def lend_room(self, maker: object) -> DeviceArray | None:
        """Its memory, for a call to append in. None if another call has done so already.

        Its own maker leaves every real element as it is, so this array stays good. Another might
        round them, as one with a lower precision does.
        """
        with _lock:
            if self.storage.filled != self.shape or self.storage.maker != maker:
                return None
            self.storage.filled, self.storage.is_shared = None, True
        return DeviceArray(self.storage.whole.type, self.device, self.buffer, LENT)

    def numpy(self) -> Array:
        _ = self.buffer  # Raises if it is deleted.
        return np.array(self.storage.whole.numpy()[corner(self.shape)])

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array with padding cannot be read without a copy")
        return np.asarray(self.numpy(), dtype)

    def copy(self) -> DeviceArray:
        _ = self.buffer
        return PaddedArray(self.shape, Storage(self.storage.whole.copy()))

    def _dense_copy(self) -> DeviceArray:
        whole = self.storage.whole
        return whole.copy() if self.shape[1:] == whole.shape[1:] else self.device.put(self.numpy())

    def move(self) -> DeviceArray:
        moved = PaddedArray.__new__(PaddedArray)
        DeviceArray.__init__(moved, self.type, self.device, self.buffer, None)
        moved.storage = self.storage
        del self.buffer, self.storage
        return moved
