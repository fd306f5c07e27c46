"""Compiles the modules of one program on several threads, while later ones are still written."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from xlapy.codegen.native import compile_object, prepare_object
from xlapy.codegen.target import Target
from xlapy.threads import submit_or_run


class ObjectCompiler:
    """Use it in a `with` block: `add` each module, and `finish` with the last."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._pool = ThreadPoolExecutor(target.machine.threads, "xlapy-llvm")
        self._objects: list[Future[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def add(self, ir: str) -> None:
        # It is parsed here, since a worker would wait for the GIL after each short call.
        self._objects.append(submit_or_run(self._pool, prepare_object(ir, self._target)))

    def finish(self, ir: str) -> list[bytes]:
        last = compile_object(ir, self._target)
        return [*(each.result() for each in self._objects), last]
