"""A bundle's header, valid in C99 and in C++."""

from __future__ import annotations

import re
from collections.abc import Iterator

from xlapy.codegen.bundles.c_text import braces, defines, fill, string
from xlapy.codegen.bundles.codes import ERROR_CODES
from xlapy.codegen.bundles.kind import Kind
from xlapy.codegen.bundles.layout import Layout
from xlapy.errors import CheckError


def header(layout: Layout, kind: Kind, embeds: bool) -> str:
    name = layout.name
    sizes = {
        "CONSTANT_MEM_SIZE": layout.weight_bytes,
        "MEMORY_SIZE": kind.memory_bytes,
        "MEM_ALIGN": layout.alignment,
    }
    threads = "\n/* How many threads a run can keep busy. */\n"
    texts = [string(str(CheckError(each.message, None, each.place))) for each in layout.checks]
    checks: dict[str, object] = {f"CHECK_{code}": text for code, text in enumerate(texts, 1)}
    messages = braces(['""', *(f"{name.upper()}_{key}" for key in checks)])
    weights = f"\n/* The weights, read-only. */\nextern const uint8_t {name}_constants[];\n"
    return fill(
        __package__,
        "bundle.h.in",
        name,
        made_for=re.sub(r"[^\w .,+-]", "_", kind.made_for, flags=re.ASCII),
        sizes=defines(name, sizes) + threads + defines(name, {"THREADS": kind.threads}),
        ports="\n".join(defines(name, each) for each in _ports(layout, kind)),
        errors=defines(name, {f"ERROR_{key}": f"({code})" for key, code in ERROR_CODES.items()}),
        checks=defines(name, {"CHECK_COUNT": len(texts), **checks, "CHECK_MESSAGES": messages}),
        declarations=weights * embeds + kind.declarations,
        device_type=kind.device_type,
        state_room=max(len(layout.states), 1),
        lent_room=max(layout.first.lengths, 1),
        members=kind.members,
    )


def _ports(layout: Layout, kind: Kind) -> Iterator[dict[str, object]]:
    counts = {"INPUT_COUNT": len(layout.inputs), "OUTPUT_COUNT": len(layout.outputs)}
    yield {**counts, "MAX_RANK": layout.max_rank}
    program = layout.programs[0]
    for group, ports, slots in (
        ("INPUT", layout.inputs, program.input_slots),
        ("OUTPUT", layout.outputs, program.output_slots),
    ):
        for number, (port, slot) in enumerate(zip(ports, slots)):
            label = f"{group}_{number}"
            state = layout.states.get(number) if group == "INPUT" else None
            yield {
                **({label: layout.slots[slot].offset} if kind.has_offsets else {}),
                f"{label}_SIZE": port.nbytes,
                f"{label}_TYPE": string(str(port.element)),
                f"{label}_RANK": len(port.shape),
                f"{label}_SHAPE": braces(port.shape, empty="1"),
                f"{label}_NAME": string(port.name),
                **({} if state is None else {f"{label}_STATE_OUTPUT": state}),
            }
    if kind.has_offsets and layout.takes_seed:
        seed = layout.slots[layout.first.random_state]
        yield {"RANDOM_STATE": seed.offset, "RANDOM_STATE_SIZE": seed.size}
