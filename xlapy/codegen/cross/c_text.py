"""A bundle's header and example caller, each valid in C99 and in C++."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from importlib.resources import files
from string import Template

from xlapy.codegen.cross.layout import Layout, Port
from xlapy.errors import CheckError, XlapyError
from xlapy.ir import F32, F64, ElementType

EXAMPLE = "main.c"
_MAX_NAME_LENGTH = 63
_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum explicit export extern false float
    for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator
    or or_eq private protected public register reinterpret_cast requires restrict return short
    signed sizeof static static_assert static_cast struct switch template this thread_local throw
    true try typedef typeid typename typeof union unsigned using virtual void volatile while xor
    xor_eq
"""
#: What the example and its headers declare, and what a bundle would replace in the C library.
_TAKEN = """
    BUFSIZ EOF FILE NULL abort abs access acos alarm alloca asin assert atan atexit atof atoi atol
    bind bsearch calloc ceil clock close connect cos cosh div erf errno exit exp fabs fclose feof
    ferror fflush fgetc fgets floor fmod fopen fork fprintf fputc fputs fread free fscanf fseek
    ftell fwrite gamma getc getchar getenv getline gets index kill labs link linux listen log main
    malloc memcmp memcpy memmove memset mmap open pause perror pipe poll pow printf putc putchar
    puts qsort raise rand random read realloc recv remove rename rewind round scanf select send
    signal sin sinh sleep snprintf socket sprintf sqrt srand sscanf stat std stderr stdin stdout
    strcmp strcpy strlen strtod strtol sync system tan tanh time tmpfile trunc unix wait write
"""


def check_bundle_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        problem = "is not a C identifier: use ASCII letters, digits and _, and no digit first"
    elif len(name) > _MAX_NAME_LENGTH:
        problem = f"is longer than {_MAX_NAME_LENGTH} characters"
    elif name in (_KEYWORDS + _TAKEN).split() or re.match(r"_[_A-Z]|_start$|.*_t$", name):
        problem = "is reserved in C or C++"
    elif name == "llvm":
        problem = "is reserved in LLVM"
    else:
        return
    raise XlapyError(f"the bundle's name {name!r} {problem}")


def _string(text: str) -> str:
    """A C string literal in which nothing can end it, start a comment or form a trigraph."""
    data = text.encode(errors="replace")
    return '"' + re.sub(rb"[^\w .:-]", lambda byte: b"\\%03o" % byte[0][0], data).decode() + '"'


def _ports(layout: Layout) -> Iterator[tuple[str, Port]]:
    for kind, ports in (("INPUT", layout.inputs), ("OUTPUT", layout.outputs)):
        yield from ((f"{kind}_{number}", port) for number, port in enumerate(ports))


def _fill(template: str, name: str, **values: object) -> str:
    text = files(__package__).joinpath(template).read_text()
    return Template(text).substitute(name=name, NAME=name.upper(), **values)


def header(name: str, layout: Layout, triple: str, stack: int | None, embeds: bool) -> str:
    def defines(values: dict[str, object]) -> str:
        return "".join(f"#define {name.upper()}_{key} {value}\n" for key, value in values.items())

    sizes: dict[str, object] = {
        "CONSTANT_MEM_SIZE": layout.constant_size,
        "MUTABLE_MEM_SIZE": layout.mutable_size,
        "ACTIVATIONS_MEM_SIZE": layout.scratch_size,
        "MEM_ALIGN": layout.alignment,
        **({} if stack is None else {"STACK_SIZE": stack}),
    }
    ports = [defines({"INPUT_COUNT": len(layout.inputs), "OUTPUT_COUNT": len(layout.outputs)})]
    for label, port in _ports(layout):
        facts: dict[str, object] = {
            label: port.offset,
            f"{label}_SIZE": port.type.nbytes,
            f"{label}_TYPE": _string(str(port.type.element)),
            f"{label}_RANK": port.type.rank,
            f"{label}_SHAPE": "{" + ", ".join(map(str, port.type.shape or (1,))) + "}",
            f"{label}_NAME": _string(port.name),
        }
        ports.append(defines(facts))
    if state := layout.random_state:
        about = "/* The random state. Any bytes are a seed, and each call advances them. */\n"
        ports.append(
            about + defines({"RANDOM_STATE": state.offset, "RANDOM_STATE_SIZE": state.type.nbytes})
        )
    texts = [_string(str(CheckError(each.message, None, each.place))) for each in layout.checks]
    checks: dict[str, object] = {f"CHECK_{code}": text for code, text in enumerate(texts, 1)}
    listed = ", ".join(['""', *(f"{name.upper()}_{key}" for key in checks)])
    checks = {"CHECK_COUNT": len(texts), **checks, "CHECK_MESSAGES": f"{{{listed}}}"}
    weights = f"\n/* The weights, read-only. */\nextern const uint8_t {name}_constants[];\n"
    return _fill(
        "bundle.h.in",
        name,
        triple=triple,
        sizes=defines(sizes),
        ports="\n".join(ports),
        checks=defines(checks),
        weights=weights if embeds else "",
    )


def _c_type(element: ElementType) -> str:
    """Types that C lacks are shown as bytes."""
    if element.is_integer and element.bits >= 8:
        return f"{'' if element.is_signed else 'u'}int{element.bits}_t"
    return {F32: "float", F64: "double"}.get(element, "uint8_t")


def example(name: str, layout: Layout, embeds: bool) -> str:
    calls: dict[bool, list[str]] = {True: [], False: []}
    for label, port in _ports(layout):
        is_input = label.startswith("INPUT")
        macro = f"{name.upper()}_{label}"
        shown = "" if is_input else f", {_c_type(port.type.element)}"
        calls[is_input].append(
            f"  {name.upper()}_{'GIVE' if is_input else 'TAKE'}({macro}{shown});\n"
        )
    size = f"{name.upper()}_CONSTANT_MEM_SIZE"
    loaded = f'{name}_load({name}_allocate({size}), {size}, "{name}.weights.bin")'
    text = _fill(
        "main.c.in",
        name,
        weights=f"(uint8_t *){name}_constants" if embeds else loaded,
        inputs="".join(calls[True]),
        outputs="".join(calls[False]),
    )
    return _stamp(text) + text


def _stamp(text: str) -> str:
    checksum = zlib.crc32(text.encode())
    return f"/* xlapy replaces this file only while it is unedited ({checksum:08x}). */\n"


def is_unedited_example(content: bytes) -> bool:
    first, _, rest = content.decode(errors="replace").partition("\n")
    return f"{first}\n" == _stamp(rest)
