"""A CPU's bundle: one object that holds every program, behind the interface that all share."""

from __future__ import annotations

import re
from collections.abc import Sequence

from attrs import frozen

from xlapy.backend import AotCompilationOptions
from xlapy.codegen.bundles.assemble import assemble
from xlapy.codegen.bundles.c_text import braces, defines, fill
from xlapy.codegen.bundles.codes import random_state_step
from xlapy.codegen.bundles.kind import Kind
from xlapy.codegen.bundles.layout import Layout, pack
from xlapy.codegen.bundles.weights import check_embeddable, weights_file
from xlapy.codegen.cross import elf
from xlapy.codegen.cross.stack import reporting_frames, stack_bound
from xlapy.codegen.cross.target import CrossTarget
from xlapy.codegen.text import Body
from xlapy.codegen.whole_program import ENTRY, RenderedProgram
from xlapy.errors import LimitError

_GLOBAL = re.compile(r"@(?!llvm\.)([\w.]+)")
#: Intrinsics and metadata have no prefix, and a module may state each only once.
_SHARED_LINES = "declare ", "!", "attributes "
_REGIONS = "ptr %constants, ptr %io, ptr %scratch"
_POOL = "ptr %launcher, ptr %context"
_MEMBERS = """\
  const uint8_t *weights;
  uint8_t *memory;
  {name}_bundle_parallel_for *parallel_for;
  void *pool;
"""
_FUNCTION = """
/* One run with no checks of its arguments and no copies. Each tensor lies in `io`, at the offset
 * that its macro gives. It writes only the outputs, the random state and the scratch. */
int {name}(uint8_t *constants, uint8_t *io, uint8_t *scratch);
"""


@frozen
class _Memory:
    """The slots that a caller sees make `io`. The scratch starts with the rest of them."""

    io_bytes: int
    #: In the scratch: the arena, the kernels' local memory, and the buffers' addresses.
    arena: int
    workspace: int
    table: int
    scratch_bytes: int

    def place(self, offset: int) -> tuple[str, int]:
        return ("%io", offset) if offset < self.io_bytes else ("%scratch", offset - self.io_bytes)


def make_bundle(
    layout: Layout,
    rendered: Sequence[RenderedProgram],
    target: CrossTarget,
    options: AotCompilationOptions,
) -> dict[str, bytes]:
    """Each of the layout's programs must be rendered with a separate workspace."""
    name, memory = layout.name, _plan_memory(layout, rendered, target)
    ir = reporting_frames(_module(layout, rendered, memory))
    if options.embed_weights:
        check_embeddable(layout)
        content = f'[{layout.weight_bytes} x i8] c"\\' + weights_file(layout).hex("\\") + '"'
        ir += f"@{name}_constants = constant {content}, align {layout.alignment}\n"
    compiled = target.compile(ir)
    files = {f"{name}.o": compiled.code}
    if options.listings:
        files |= {f"{name}.ll": ir.encode(), f"{name}.s": target.compile(ir, assembly=True).code}

    stack = stack_bound(ir, compiled.messages, target)
    declarations = "\n/* The most stack that the object's code uses. */\n" if stack else ""
    declarations += defines(name, {"STACK_SIZE": stack} if stack else {})
    if layout.is_fixed:
        sizes = {"MUTABLE_MEM_SIZE": memory.io_bytes, "ACTIVATIONS_MEM_SIZE": memory.scratch_bytes}
        declarations += _FUNCTION.format(name=name) + defines(name, sizes)
    offsets = braces(each.offset for each in layout.slots)
    places = {"offsets": offsets, "slot_bytes": layout.slot_bytes, "io_bytes": memory.io_bytes}
    kind = Kind(
        target={
            "triple": target.triple,
            "cpu": target.cpu,
            "features": target.features,
            "abi": target.abi,
            "relocation_model": target.relocation,
            "vector_bytes": target.machine.vector_bytes,
        },
        made_for=target.triple,
        engine=fill(__package__, "engine.c.in", name, **places),
        files=files,
        sources=[f"{name}.o"],
        declarations=declarations,
        members=_MEMBERS.format(name=name),
        memory_bytes=memory.io_bytes + memory.scratch_bytes,
        threads=target.machine.threads,
        manifest={
            "mutable_bytes": memory.io_bytes,
            "activation_bytes": memory.scratch_bytes,
            "stack_bytes": stack,
            "undefined_symbols": elf.undefined_symbols(compiled.code)
            if elf.is_elf(compiled.code)
            else None,
        },
        borrows=True,
        is_object=True,
        has_offsets=layout.is_fixed,
    )
    return assemble(layout, kind, options)


def _plan_memory(
    layout: Layout, rendered: Sequence[RenderedProgram], target: CrossTarget
) -> _Memory:
    io_bytes = max(layout.slots[layout.first.lengths].offset, layout.alignment)
    buffer_count = max(len(each.slots) + len(each.weights) for each in layout.programs) + 2
    sizes = (
        layout.slot_bytes - io_bytes,
        max(each.scratch_size for each in rendered),
        max(each.workspace_size for each in rendered) * target.machine.threads,
        target.pointer_bytes * buffer_count,
    )
    (_, arena, workspace, table), scratch_bytes = pack(sizes, layout.alignment)
    regions, bits = (layout.weight_bytes, io_bytes + scratch_bytes), 8 * target.pointer_bytes
    if max(regions) >= 2 ** (bits - 1):
        needed = f"{sum(regions):,} bytes"
        raise LimitError(f"the model needs {needed}, too many for {bits}-bit addresses")
    return _Memory(io_bytes, arena.offset, workspace.offset, table.offset, scratch_bytes)


def _module(layout: Layout, rendered: Sequence[RenderedProgram], memory: _Memory) -> str:
    """Each program's symbols are local, under a prefix that no C identifier can have."""
    parts, shared = [], set[str]()
    for number, each in enumerate(rendered):
        ir = each.ir.replace(f"define void @{ENTRY}(", f"define internal void @{ENTRY}(")
        for line in _GLOBAL.sub(rf"@{layout.name}.{number}.\1", ir).splitlines():
            if line not in shared:
                parts.append(line)
            if line.startswith(_SHARED_LINES):
                shared.add(line)
    parts.append(_call(layout, memory))
    return "\n".join([*parts, _fixed_function(layout, memory)] if layout.is_fixed else parts)


def _call(layout: Layout, memory: _Memory) -> str:
    """It lists the buffers' addresses in the scratch, so the stack does not grow with the model.

    `%lent` may be null. Otherwise it has, by slot, null or a tensor of the caller's to use instead.
    """
    name, body = layout.name, Body({})
    table = body.assign(f"getelementptr i8, ptr %scratch, i64 {memory.table}")
    has_none = body.assign("icmp eq ptr %lent, null")
    cases = (f"i32 {number}, label %program{number}" for number in range(1, len(layout.programs)))
    body.line(f"switch i32 %program, label %program0 [{' '.join(cases)}]")
    for number, program in enumerate(layout.programs):
        body.start(f"program{number}")
        places = [memory.place(layout.slots[slot].offset) for slot in program.slots]
        places += [("%constants", layout.weights[at].offset) for at in program.weights]
        places += [("%scratch", memory.arena), ("%scratch", memory.workspace)]
        for at, (region, offset) in enumerate(places):
            address = body.assign(f"getelementptr i8, ptr {region}, i64 {offset}")
            entry = body.assign(f"getelementptr ptr, ptr {table}, i64 {at}")
            # Volatile, or LLVM would compute them all first and keep them on the stack.
            body.line(f"store volatile ptr {address}, ptr {entry}")
        body.line(f"br i1 {has_none}, label %run{number}, label %borrow{number}")
        body.start(f"borrow{number}")
        for at, slot in enumerate(program.slots):
            if slot < layout.first.lengths:
                _borrow(body, table, at, slot)
        body.line(f"br label %run{number}")
        body.start(f"run{number}")
        body.line(f"call void @{name}.{number}.{ENTRY}(ptr {table}, {_POOL})")
        body.line("ret void")
    signature = f"void @{name}_engine_call(i32 %program, {_REGIONS}, ptr %lent, {_POOL})"
    return f"define {signature} nounwind {{\n{body}\n}}\n"


def _borrow(body: Body, table: str, at: int, slot: int) -> None:
    entry = body.assign(f"getelementptr ptr, ptr {table}, i64 {at}")
    offer = body.assign(f"getelementptr ptr, ptr %lent, i64 {slot}")
    own, lent = (body.assign(f"load volatile ptr, ptr {each}") for each in (entry, offer))
    is_lent = body.assign(f"icmp ne ptr {lent}, null")
    chosen = body.assign(f"select i1 {is_lent}, ptr {lent}, ptr {own}")
    body.line(f"store volatile ptr {chosen}, ptr {entry}")


def _fixed_function(layout: Layout, memory: _Memory) -> str:
    body, first, hidden = Body({}), layout.first, layout.programs[0].source.hidden

    def address(slot: int, shift: int = 0) -> str:
        region, offset = memory.place(layout.slots[slot].offset)
        return body.assign(f"getelementptr i8, ptr {region}, i64 {offset + shift}")

    arguments = f"i32 0, {_REGIONS}, ptr null, ptr null, ptr null"
    body.line(f"call void @{layout.name}_engine_call({arguments})")
    for number, step in enumerate(random_state_step(hidden) if layout.takes_seed else ()):
        word = address(first.random_state, 4 * number)
        advanced = body.assign(f"add i32 {body.assign(f'load i32, ptr {word}')}, {step}")
        body.line(f"store i32 {advanced}, ptr {word}")
    code = body.assign(f"load i32, ptr {address(first.status)}") if layout.checks else "0"
    return f"define i32 @{layout.name}({_REGIONS}) nounwind {{\n{body}\n  ret i32 {code}\n}}\n"
