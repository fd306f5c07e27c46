"""Prints launch lists as C: tables of launches, the loops and branches around them, and images."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import cast

from xlapy.backend import DeviceCode, KernelLaunch, LaunchBranch, LaunchList, LaunchLoop
from xlapy.backend.launching.launch_list import Steps
from xlapy.codegen.bundles.c_text import braces, fill, string
from xlapy.codegen.bundles.layout import Layout

#: As in xlapy_driver.h.
DRIVER_VERSION = 1
#: C99 promises 4,095 characters in a string, and as many in a line. An escape takes four.
_PIECE_BYTES, _LINE_BYTES = 4000, 200
_LABEL_CHARACTERS = 200
_LINE = re.compile(rb"[^\n]{1,%d}\n?|\n" % _LINE_BYTES)
#: Kernels in source stay readable. A question mark could start a trigraph.
_ESCAPES = {byte: f"\\{byte:03o}" for byte in range(256) if not 32 <= byte < 127}
_ESCAPES |= {ord("\n"): r"\n", ord("\t"): r"\t", **{ord(each): f"\\{each}" for each in '"\\?'}}


def block_sizes(layout: Layout, lists: Sequence[LaunchList]) -> list[int]:
    """The device's memory: each slot, each weight, and one scratch for all programs."""
    scratch_size = max(each.scratch_size for each in lists)
    return [*(span.size for span in (*layout.slots, *layout.weights)), scratch_size]


def engine(layout: Layout, lists: Sequence[LaunchList], driver: str | None, device: str) -> str:
    """`lists` has one for each of the layout's programs. `driver` is the default table's symbol."""
    name, sizes, printer = layout.name, block_sizes(layout, lists), _Printer(layout)
    plans = "".join(f"  {line}\n" for line in printer.plans(lists))
    offsets = [*[0] * len(layout.slots), *(span.offset for span in layout.weights), 0]
    tables = [_code_tables(name, number, each.code) for number, each in enumerate(lists)]
    codes = (_code_row(name, number, each.code) for number, each in enumerate(lists))
    for row_type, table, rows, zeros in (
        ("code", "codes", codes, ""),
        ("block", "blocks", map(braces, zip(sizes, offsets)), ""),
        ("sequence", "sequences", printer.sequences, ""),
        # C has no empty array, so these end with a row that nothing reads.
        ("place", "places", printer.places, "{0, 0}"),
        ("kernel_launch", "launches", printer.launches, '{0, 0, 0, 0, 0, ""}'),
    ):
        declaration = f"{name}_engine_{row_type} {name}_engine_{table}"
        tables.append(_array(declaration, filter(None, (*rows, zeros))))
    counts = {
        "SLOTS": len(layout.slots),
        "BLOCKS": len(sizes),
        "PROGRAMS": len(lists),
        "SEQUENCES": len(printer.sequences),
        "ARGUMENTS": max(printer.most_arguments, 1),
        "PIECE_SIZE": _PIECE_BYTES,
    }
    return fill(
        __package__,
        "engine.c.in",
        name,
        counts=",\n       ".join(f"{name.upper()}_ENGINE_{x} = {n}" for x, n in counts.items()),
        tables="\n".join(tables),
        plans=plans,
        driver_version=DRIVER_VERSION,
        default_driver=f"&{driver}" if driver else "NULL",
        default_device=string(device),
    )


def _array(declaration: str, rows: Iterable[str]) -> str:
    return f"static const {declaration}[] = {{\n" + "".join(f"  {x},\n" for x in rows) + "};\n"


def _code_tables(name: str, number: int, code: DeviceCode) -> str:
    """The image is in strings, which compile many times faster than a list of numbers."""
    image = code.image
    pieces = [_literal(image[at : at + _PIECE_BYTES]) for at in range(0, len(image), _PIECE_BYTES)]
    return _array(f"char *const {name}_engine_image_{number}", pieces or ["NULL"]) + _array(
        f"char *const {name}_engine_kernels_{number}", [*map(string, code.kernels), "NULL"]
    )


def _code_row(name: str, number: int, code: DeviceCode) -> str:
    image, kernels = (f"{name}_engine_{each}_{number}" for each in ("image", "kernels"))
    options = _literal(code.options.encode())
    return braces((image, len(code.image), options, kernels, len(code.kernels)))


def _literal(data: bytes) -> str:
    lines = (each.decode("latin-1").translate(_ESCAPES) for each in _LINE.findall(data))
    # The parentheses tell clang that no comma is missing.
    return '("' + '"\n   "'.join(lines) + '")'


class _Printer:
    """Gives control flow as statements. Launches become rows of tables, which compile quickly."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._prefix = layout, layout.name.upper()
        self.places: list[str] = []
        self.launches: list[str] = []
        self.sequences: list[str] = []
        self.most_arguments = 0

    def plans(self, lists: Sequence[LaunchList]) -> Iterator[str]:
        slot_count, weight_count = len(self._layout.slots), len(self._layout.weights)
        yield "switch (program) {"
        for number, (placed, launches) in enumerate(zip(self._layout.programs, lists, strict=True)):
            weights = (slot_count + each for each in placed.weights)
            self._blocks = [*placed.slots, *weights, slot_count + weight_count]
            self._program = number
            self._kernels = {kernel: at for at, kernel in enumerate(launches.code.kernels)}
            yield from self._case(f"case {number}", launches.steps)
        if not self.sequences:
            # Or the C compiler would warn that nothing launches.
            yield from ("default:", f"  {self._prefix}_RUN({self._add_sequence(())});")
        yield "}"

    def _case(self, label: str, steps: Steps) -> Iterator[str]:
        yield f"{label}:"
        yield from self._indented(steps)
        yield "  break;"

    def _indented(self, steps: Steps) -> Iterator[str]:
        for kind, alike in groupby(steps, type):
            if kind is KernelLaunch:
                number = self._add_sequence(cast("Iterable[KernelLaunch]", alike))
                yield f"  {self._prefix}_RUN({number});"
                continue
            for step in cast("Iterable[LaunchLoop | LaunchBranch]", alike):
                lines = self._loop(step) if isinstance(step, LaunchLoop) else self._branch(step)
                yield from (f"  {line}" for line in lines)

    def _loop(self, loop: LaunchLoop) -> Iterator[str]:
        buffer, offset = loop.predicate
        yield "for (;;) {"
        yield from self._indented(loop.condition)
        yield f"  {self._prefix}_FETCH(predicate, {self._blocks[buffer]}, {offset});"
        yield "  if (!bundle->engine->condition.predicate) break;"
        yield from self._indented(loop.body)
        yield "}"

    def _branch(self, branch: LaunchBranch) -> Iterator[str]:
        buffer, offset = branch.index
        yield f"{self._prefix}_FETCH(index, {self._blocks[buffer]}, {offset});"
        yield "switch (bundle->engine->condition.index) {"
        for number, steps in enumerate(branch.branches[:-1]):
            yield from self._case(f"case {number}", steps)
        yield from self._case("default", branch.branches[-1])
        yield "}"

    def _add_sequence(self, launches: Iterable[KernelLaunch]) -> int:
        launches = [each for each in launches if each.tasks]
        self.sequences.append(braces((self._program, len(self.launches), len(launches))))
        for each in launches:
            grid = self._kernels[each.kernel], each.tasks, each.threads
            label = string(each.label[:_LABEL_CHARACTERS])
            self.launches.append(braces((*grid, len(self.places), len(each.slots), label)))
            self.places += [braces((self._blocks[buffer], at)) for buffer, at in each.slots]
            self.most_arguments = max(self.most_arguments, len(each.slots))
        return len(self.sequences) - 1
