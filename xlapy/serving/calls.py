"""One request's use of one version, whichever protocol it came by."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

from attrs import frozen

from xlapy.serving.batching import BatchQueue
from xlapy.serving.lifecycle.manager import Handle
from xlapy.serving.options import ServerOptions
from xlapy.serving.servables.interface import DEFAULT_SIGNATURE, Servable, SignatureDef, Tensors
from xlapy.serving.status import Code, ServingError
from xlapy.stopping import StopFlag

R = TypeVar("R")

#: All the requests in progress may together hold this many times the largest one's bytes.
REQUESTS_IN_MEMORY = 8
#: Anything larger is decoded or encoded off the event loop, which it would hold up.
_SMALL_BYTES = 256 << 10
#: Several, so that a large request holds up no other.
_codec_threads = ThreadPoolExecutor(REQUESTS_IN_MEMORY, "xlapy-codec")


async def convert(size: int, function: Callable[[], R]) -> R:
    if size <= _SMALL_BYTES:
        return function()
    return await asyncio.wrap_future(_codec_threads.submit(function))


def total_bytes(tensors: Tensors) -> int:
    return sum(array.nbytes for array in tensors.values())


class Budget:
    """The bytes held by requests in progress. For use on one event loop."""

    def __init__(self, options: ServerOptions) -> None:
        self._left = REQUESTS_IN_MEMORY * options.max_request_bytes

    def take(self, size: int) -> None:
        if size > self._left:
            raise ServingError(Code.UNAVAILABLE, "the server holds too much request data already")
        self._left -= size

    def give_back(self, size: int) -> None:
        self._left += size


@frozen
class Served:
    """What the server's manager holds for a version."""

    servable: Servable
    queue: BatchQueue


class Call:
    """Holds the handle until its block ends and its work is over, even if the client has gone."""

    def __init__(
        self, name: str, handle: Handle[Served], options: ServerOptions, budget: Budget
    ) -> None:
        self.name, self.version, self.options = name, handle.version, options
        self._handle, self._budget = handle, budget
        self._running: Future[Tensors] | None = None
        self._stop = StopFlag()

    @property
    def servable(self) -> Servable:
        return self._handle.servable.servable

    def signature(self, name: str, code: Code = Code.INVALID_ARGUMENT) -> SignatureDef:
        signatures = self.servable.signatures
        if (found := signatures.get(name or DEFAULT_SIGNATURE)) is None:
            problem = f'Serving signature name: "{name or DEFAULT_SIGNATURE}" not found'
            raise ServingError(code, f"{problem} in signature def; it has {', '.join(signatures)}")
        return found

    async def predict(self, signature: str, inputs: Tensors) -> Tensors:
        self.signature(signature).check(inputs)
        self._budget.take(size := total_bytes(inputs))
        try:
            queue = self._handle.servable.queue
            self._running = self._stop.call(
                self.servable.submit, queue, signature or DEFAULT_SIGNATURE, inputs
            )
            if self._running.done():
                return self._running.result()
            return await asyncio.wrap_future(self._running)
        finally:
            self._budget.give_back(size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        running, self._running, release = self._running, None, self._handle.release
        if running is None or running.done():
            release()
        else:
            self._stop.set()  # No one waits for it, and a loop might never end.
            running.add_done_callback(lambda _: release())
