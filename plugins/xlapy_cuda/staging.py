"""Copies between pageable host memory and the GPU, through pinned buffers."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable

from xlapy.ir import Array
from xlapy_cuda.driver import DriverApi, Handle

_STAGE_BYTES = 2 << 20


class Staging:
    """Blocking copies. Two pinned buffers take turns: the host fills one as the other moves.

    The context must be current for each method.
    """

    def __init__(self, api: DriverApi) -> None:
        self._api, self._lock = api, threading.Lock()
        self._stages = [(api.allocate_pinned(_STAGE_BYTES), api.create_stream()) for _ in range(2)]

    def close(self) -> None:
        for address, stream in self._stages:
            self._api.destroy_stream(stream)
            self._api.free_pinned(address)

    def _pieces(self, size: int) -> list[tuple[int, int, int, Handle]]:
        """The offset, length, staging address and stream of each piece."""
        starts = enumerate(range(0, size, _STAGE_BYTES))
        return [(at, min(_STAGE_BYTES, size - at), *self._stages[n % 2]) for n, at in starts]

    def copy_in(self, target: int, data: Array) -> None:
        pieces, source = self._pieces(data.size), data.ctypes.data
        with self._lock:
            for offset, length, stage, stream in pieces:
                self._api.synchronize_stream(stream)
                ctypes.memmove(stage, source + offset, length)
                self._api.copy_in(target + offset, stage, length, stream)
            for *_, stream in pieces[-2:]:
                self._api.synchronize_stream(stream)

    def copy_out(self, data: Array, source: int) -> None:
        pieces, target = self._pieces(data.size), data.ctypes.data
        with self._lock:
            for offset, length, stage, stream in pieces[:2]:
                self._api.copy_out(stage, source + offset, length, stream)
            for number, (offset, length, stage, stream) in enumerate(pieces):
                self._api.synchronize_stream(stream)
                ctypes.memmove(target + offset, stage, length)
                for later, later_length, _, _ in pieces[number + 2 : number + 3]:
                    self._api.copy_out(stage, source + later, later_length, stream)

    def run(self, submit: Callable[[Handle], None]) -> None:
        """Call `submit` with a stream, and wait for the work that it puts there."""
        _, stream = self._stages[0]
        with self._lock:
            submit(stream)
            self._api.synchronize_stream(stream)
