"""Each stage of compilation as text. Any stage of the graph is a file that `xlapy run` accepts."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from pathlib import Path

from xlapy.backend.errors import blaming, suggest
from xlapy.backend.partition import Partition
from xlapy.cli.output import format_table
from xlapy.compiler.stages import Stages
from xlapy.errors import XlapyError
from xlapy.files import write_atomically
from xlapy.instructions import (
    Alloc,
    Dealloc,
    Program,
    Tenancy,
    draw_memory,
    peak_live_bytes,
    print_program,
    symbol,
    walk,
)
from xlapy.ir import Function
from xlapy.text import print_module

_LARGEST_CONSTANT_SHOWN = 64


def _graph_text(function: Function, elide: bool = False) -> str:
    return print_module(function, max_constant_size=_LARGEST_CONSTANT_SHOWN if elide else None)


def _memory_text(program: Program) -> str:
    """Each scratch buffer's place, and the steps between which it lives."""
    starts, rows, step = {}, [], 0
    for instruction in walk(program.body):
        if isinstance(instruction, Alloc):
            starts[instruction.buffer] = step
        elif isinstance(instruction, Dealloc):
            buffer = instruction.buffer
            place = (program.arena.offsets[buffer], buffer.type.nbytes)
            rows.append((f"%{buffer.name}", buffer.type, *place, starts[buffer], step - 1))
        else:
            step += 1
    rows.sort(key=lambda row: row[-2])
    groups = {"inputs": program.inputs, "outputs": program.outputs, "constants": program.constants}
    lines = [f"{name}: {sum(b.type.nbytes for b in each):,} bytes" for name, each in groups.items()]
    peak = peak_live_bytes(program)
    lines.append(f"arena: {program.arena.size:,} bytes, for {peak:,} live at the peak")
    if rows:
        titles = ("buffer", "type", ">offset", ">bytes", ">first step", ">last step", "key")
        lines += ["", *format_table(titles, [(*row, symbol(n)) for n, row in enumerate(rows)])]
        live_ranges = [Tenancy(row[0], *row[2:]) for row in rows]
        lines += ["", *draw_memory(live_ranges, program.arena.size).splitlines()]
    return "\n".join([*lines, ""])


_WHOLE_GRAPH = ("graph", "optimized", "lowered")
_PER_PROGRAM: dict[str, Callable[[Program], str]] = {
    "instructions": print_program,
    "memory": _memory_text,
}
STAGES = (*_WHOLE_GRAPH, "fused", *_PER_PROGRAM)


def stage_text(stages: Stages, name: str, only: int | None, elide: bool) -> str:
    """A stage in `STAGES`, or one of the executables' listings, for one partition or for all.

    `elide` leaves out large constants, which would flood a terminal.
    """
    if name in _WHOLE_GRAPH:
        return _graph_text(getattr(stages, name), elide)
    partitions = dict(enumerate(stages.partitions))
    if only is not None:
        if only not in partitions:
            raise XlapyError(f"there is no partition {only}: the model has {len(partitions)}")
        partitions = {only: partitions[only]}
    texts = {number: _partition_text(each, name, elide) for number, each in partitions.items()}
    if all(text is None for text in texts.values()):
        if name in STAGES:
            raise XlapyError(f"backend {stages.target.name!r} has no {name} stage for this model")
        known = {*STAGES, *(key for each in partitions.values() for key in _listings(each))}
        raise XlapyError(f"there is no stage {name!r} on this backend: {suggest(name, known)}")
    if len(texts) == 1:
        return "".join(filter(None, texts.values()))
    return "\n".join(
        f"// partition {number}, on {partitions[number].backend}\n{text}"
        for number, text in texts.items()
        if text is not None
    )


def _partition_text(partition: Partition, name: str, elide: bool) -> str | None:
    if name == "fused":
        return _graph_text(partition.function, elide)
    if name in _PER_PROGRAM:
        return None if partition.program is None else _PER_PROGRAM[name](partition.program)
    return _listings(partition).get(name)


def _listings(partition: Partition) -> dict[str, str]:
    executable = partition.executable
    with blaming(partition.backend, "listing its code"):
        return dict(executable.listings())


def pass_dumper(folder: Path) -> Callable[[str, Function], None]:
    """A function that writes each graph that it is given to the next numbered file in `folder`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stale = any(re.fullmatch(r"\d+-\w+\.mlir", path.name) for path in folder.iterdir())
    except OSError as error:
        raise XlapyError(f"cannot write in {folder}: {error.strerror or error}") from error
    if stale:
        raise XlapyError(f"{folder} already holds a dump, which would get mixed with this one")
    numbers = itertools.count(1)

    def dump(name: str, function: Function) -> None:
        safe_name = re.sub(r"\W", "_", name)
        write_atomically(folder / f"{next(numbers):03}-{safe_name}.mlir", _graph_text(function))

    return dump
