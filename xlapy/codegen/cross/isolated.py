"""Runs our LLVM in worker processes, so that what would abort the user's process is an error."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from attrs import frozen

from xlapy.child.supervisor import Child, ChildError, IdleWorkers
from xlapy.errors import XlapyError

#: A compiler that says nothing for this long is taken to have hung.
COMPILE_SECONDS = 600
_idle = IdleWorkers(most=os.cpu_count() or 1)


class CodegenError(XlapyError):
    """A code generator or a linker refused its input, or crashed on it."""


@frozen
class Compiled:
    code: bytes
    #: The warnings that came with it.
    messages: str
    layout: str = ""


def _start() -> Child:
    return Child.worker(str(Path(__file__).with_name("llvm_worker.py")), name="LLVM")


def compile_isolated(
    ir: str,
    triple: str,
    machine: Mapping[str, str],
    *,
    assembly: bool = False,
    worker: Child | None = None,
) -> Compiled:
    """`machine` holds arguments of llvmlite's `create_target_machine`."""
    request = json.dumps({"triple": triple, "machine": machine, "assembly": assembly})
    worker = worker or _idle.take() or _start()
    try:
        header, code = worker.ask(request.encode(), ir.encode(), timeout=COMPILE_SECONDS)
    except ChildError as error:
        raise CodegenError(f"cannot compile for {triple}: {error}") from None
    reply, messages = json.loads(header), worker.messages()
    _idle.keep(worker)
    if "error" in reply:
        raise CodegenError(f"cannot compile for {triple}: {reply['error']}")
    return Compiled(code, messages, reply["layout"])


def known_names(triple: str) -> tuple[list[str], list[str]]:
    """The CPUs and the features that LLVM has for a triple."""
    # LLVM prints its lists once in the life of a process.
    listing = compile_isolated("", triple, {"cpu": "help"}, worker=_start()).messages
    cpus, _, features = listing.partition("Available features")
    entry = re.compile(r"^  (\S+) +- ", re.MULTILINE)
    return entry.findall(cpus), entry.findall(features)
