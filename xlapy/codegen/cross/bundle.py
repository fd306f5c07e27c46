"""A bundle: one object with one C function, its header, its weights and a manifest."""

from __future__ import annotations

import json
import re
from typing import Any

from xlapy.archive.encoding import digest_of
from xlapy.backend import AotCompilationOptions
from xlapy.codegen.cross import c_text, elf
from xlapy.codegen.cross.layout import Layout, Port, plan_layout
from xlapy.codegen.cross.stack import reporting_frames, stack_bound
from xlapy.codegen.cross.target import CrossTarget
from xlapy.codegen.text import Body
from xlapy.codegen.whole_program import ENTRY, RenderedProgram
from xlapy.errors import LimitError
from xlapy.instructions import Program
from xlapy.ir import Function

MANIFEST_VERSION = 1
_MAX_EMBEDDED_BYTES = 256 << 20
#: Added to the random state after each call: odd, and unrelated to the step between two draws.
_CALL_STEP = (0x510E527F, 0x1B05688D, 0x1F83D9AB, 0x5BE0CD19)
_GLOBAL = re.compile(r"@(?!llvm\.)([\w.]+)")


def make_bundle(
    function: Function,
    program: Program,
    rendered: RenderedProgram,
    target: CrossTarget,
    options: AotCompilationOptions,
    alignment: int,
) -> dict[str, bytes]:
    """`rendered` must have a separate workspace. `function` gives the names of the inputs."""
    name, embeds = options.entry_point, options.embed_weights
    layout = plan_layout(
        function, program, rendered.workspace_size, target.pointer_bytes, alignment, options.hidden
    )
    _check_sizes(layout, target, embeds)
    layout = layout.naming_outputs(options.output_names)
    weights = _weights(program, layout)
    ir = reporting_frames(f"{_hidden(rendered.ir, name)}\n{_entry(name, layout)}")
    if embeds:
        content = "\\" + weights.hex("\\")
        ir += (
            f'@{name}_constants = constant [{len(weights)} x i8] c"{content}", align {alignment}\n'
        )
    compiled = target.compile(ir)
    stack = stack_bound(ir, compiled.messages, target)
    manifest = {
        "version": MANIFEST_VERSION,
        "name": name,
        "target": {
            "triple": target.triple,
            "cpu": target.cpu,
            "features": target.features,
            "abi": target.abi,
            "relocation_model": target.relocation,
            "vector_bytes": target.machine.vector_bytes,
        },
        "alignment": alignment,
        "constant_bytes": layout.constant_size,
        "mutable_bytes": layout.mutable_size,
        "activation_bytes": layout.scratch_size,
        "stack_bytes": stack,
        "embedded_weights": embeds,
        "undefined_symbols": elf.undefined_symbols(compiled.code)
        if elf.is_elf(compiled.code)
        else None,
        "inputs": list(map(_describe, layout.inputs)),
        "outputs": list(map(_describe, layout.outputs)),
        "checks": [
            {"code": code, "location": check.place, "message": check.message}
            for code, check in enumerate(layout.checks, 1)
        ],
        "random_state": layout.random_state and _describe(layout.random_state),
    }
    files = {
        f"{name}.o": compiled.code,
        f"{name}.h": c_text.header(name, layout, target.triple, stack, embeds).encode(),
        f"{name}.weights.bin": weights,
        c_text.EXAMPLE: c_text.example(name, layout, embeds).encode(),
    }
    if options.listings:
        files[f"{name}.ll"] = ir.encode()
        files[f"{name}.s"] = target.compile(ir, assembly=True).code
    # By these, a later bundle knows which files it may replace. The example is the user's to edit.
    made = {each: content for each, content in files.items() if each != c_text.EXAMPLE}
    manifest["sha256"] = {each: digest_of(content) for each, content in made.items()}
    return files | {f"{name}.manifest.json": json.dumps(manifest, indent=2).encode() + b"\n"}


def _check_sizes(layout: Layout, target: CrossTarget, embeds: bool) -> None:
    sizes = layout.constant_size, layout.mutable_size, layout.scratch_size
    bits = 8 * target.pointer_bytes
    if max(sizes) >= 2 ** (bits - 1) or sum(sizes) >= 2**bits:
        raise LimitError(f"the model needs {sum(sizes):,} bytes, too many for {bits}-bit addresses")
    if embeds and layout.constant_size > _MAX_EMBEDDED_BYTES:
        limit = f"at most {_MAX_EMBEDDED_BYTES:,} can be embedded"
        raise LimitError(f"the weights take {layout.constant_size:,} bytes, and {limit}")


def _weights(program: Program, layout: Layout) -> bytes:
    weights = bytearray(layout.constant_size)
    for buffer, offset in zip(program.constants, layout.constant_offsets):
        assert buffer.value is not None
        weights[offset : offset + buffer.type.nbytes] = buffer.value.tobytes()
    return bytes(weights)


def _describe(port: Port) -> dict[str, Any]:
    type_ = port.type
    described = {"name": port.name, "type": str(type_.element), "shape": list(type_.shape)}
    return described | {"offset": port.offset, "bytes": type_.nbytes}


def _hidden(ir: str, name: str) -> str:
    """Make every symbol local, under a name that no C identifier can equal."""
    ir = ir.replace(f"define void @{ENTRY}(", f"define internal void @{ENTRY}(")
    return _GLOBAL.sub(rf"@{name}.\1", ir)


def _entry(name: str, layout: Layout) -> str:
    """It lists the buffers' addresses in the scratch, so the stack does not grow with the model."""
    state = layout.random_state
    places = [("%io", port.offset) for port in (*layout.inputs, state, *layout.outputs) if port]
    places += [("%scratch", offset) for offset in layout.status_offsets]
    places += [("%constants", offset) for offset in layout.constant_offsets]
    places += [("%scratch", 0), ("%scratch", layout.workspace_offset)]
    body = Body({})
    table = body.assign(f"getelementptr i8, ptr %scratch, i64 {layout.table_offset}")
    for number, (region, offset) in enumerate(places):
        address = body.assign(f"getelementptr i8, ptr {region}, i64 {offset}")
        slot = body.assign(f"getelementptr ptr, ptr {table}, i64 {number}")
        # Volatile, or LLVM would compute them all first and keep them on the stack.
        body.line(f"store volatile ptr {address}, ptr {slot}")
    body.line(f"call void @{name}.{ENTRY}(ptr {table}, ptr null, ptr null)")
    if state:
        for number, step in enumerate(_CALL_STEP):
            word = body.assign(f"getelementptr i8, ptr %io, i64 {state.offset + 4 * number}")
            advanced = body.assign(f"add i32 {body.assign(f'load i32, ptr {word}')}, {step}")
            body.line(f"store i32 {advanced}, ptr {word}")
    code = "0"
    if layout.checks:
        address = body.assign(f"getelementptr i8, ptr %scratch, i64 {layout.status_offsets[0]}")
        code = body.assign(f"load i32, ptr {address}")
    signature = f"i32 @{name}(ptr %constants, ptr %io, ptr %scratch)"
    return f"define {signature} nounwind {{\n{body}\n  ret i32 {code}\n}}\n"
