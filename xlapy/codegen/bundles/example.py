"""A bundle's example caller, which is the user's to edit."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from xlapy.codegen.bundles.c_text import fill
from xlapy.codegen.bundles.kind import Kind
from xlapy.codegen.bundles.layout import Layout
from xlapy.ir import F32, F64, ElementType

EXAMPLE = "main.c"


def example(layout: Layout, kind: Kind, sources: Sequence[str], embeds: bool) -> str:
    name, upper = layout.name, layout.name.upper()

    def tensors(group: str, count: int) -> str:
        labels = (f"{upper}_{group}_{number}" for number in range(count))
        listed = ",".join(f"\n  {{NULL, {x}_SIZE, {x}_RANK, {x}_SHAPE}}" for x in labels)
        return listed or "{NULL, 0, 0, {0}}"

    weights, size = f"  {name}_settings.weights", f"{name}_settings.weights_size"
    flags = ["-fopenmp"] * (kind.threads > 1)
    libraries = (f"-l{each}" for each in kind.libraries)
    outputs = [(x.element.itemsize, _c_type(x.element)) for x in layout.outputs]
    text = fill(
        __package__,
        "main.c.in",
        name,
        build=" ".join(("cc -O2", *flags, EXAMPLE, *sources, *libraries, "-o", name)),
        include=f"#define {upper}_IMPLEMENTATION\n" * kind.is_object + f'#include "{name}.h"\n',
        inputs=tensors("INPUT", len(layout.inputs)),
        outputs=tensors("OUTPUT", len(layout.outputs)),
        weights=f"{weights} = {name}_constants;\n  {size} = {upper}_CONSTANT_MEM_SIZE;"
        if embeds
        else f'{weights} = {name}_load("{name}.weights.bin", &{size});',
        give="".join(
            f"  {upper}_GIVE({at}, {x.element.itemsize});\n" for at, x in enumerate(layout.inputs)
        ),
        take="".join(f"  {upper}_TAKE({at}, {x}, {y});\n" for at, (x, y) in enumerate(outputs)),
    )
    return _stamp(text) + text


def _c_type(element: ElementType) -> str:
    """Types that C lacks are shown as bytes."""
    if element.is_integer and element.bits >= 8:
        return f"{'' if element.is_signed else 'u'}int{element.bits}_t"
    return {F32: "float", F64: "double"}.get(element, "uint8_t")


def _stamp(text: str) -> str:
    checksum = zlib.crc32(text.encode())
    return f"/* xlapy replaces this file only while it is unedited ({checksum:08x}). */\n"


def is_unedited_example(content: bytes) -> bool:
    first, _, rest = content.decode(errors="replace").partition("\n")
    return f"{first}\n" == _stamp(rest)
