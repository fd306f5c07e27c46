"""Learns what a processor can do from the code that LLVM makes of a few tiny functions.

So no table of ours has to list the instructions of each CPU, or keep up with LLVM's.
"""

from __future__ import annotations

import re

_TYPES = {"i32": "i32", "i64": "i64", "f32": "float", "f64": "double"}
_FLOATS = ("f32", "f64")
_CHAIN = 16
_WIDTHS = (16, 32, 64)
_CHAINED = (
    "float",
    *(f"<{width // 4} x float>" for width in _WIDTHS),
    *(f"<{width // 2} x i16>" for width in _WIDTHS),
)
_DOT_FEATURES = {
    "+dotprod": r"\tsdot[\t.]",
    "+avx512vnni": r"\tvpdpbusd\t.*%zmm",
    "+avxvnni": r"\{vex\}\s+vpdpbusd",
}
#: Each shows by another of its instructions, which LLVM chooses with no intrinsic. These stay out
#: of a target's features, by which stored code names its chip.
_MATRIX_FEATURES = {
    "i8mm": r"\tusdot[\t.]",
    "bf16": r"\tbfcvtn[\t.]",
    "avx512bf16": r"\n\tvcvtneps2bf16\t",
}
#: A reserved name, or a function of libm; not an instruction such as `f32.floor` or `sqrt.s`.
_LIBRARY_CALL = re.compile(r"(?<![\w.])(__\w+|_?(floor|ceil|rint|sqrt)f?)(?![\w.])")
_INSTRUCTION = re.compile(r"^\s+[^\s.#/@;].*", re.MULTILINE)


def _probes() -> dict[str, tuple[str, str]]:
    """By operation: the type of %a and %b, and how to compute and store a result from them."""
    probes = {}

    def add(name: str, operand: str, result: str, instruction: str) -> None:
        probes[name] = _TYPES[operand], f"%r = {instruction}\n  store {_TYPES[result]} %r, ptr %p"

    for word in ("i32", "i64"):
        add(f"udiv.{word}", word, word, f"udiv {word} %a, %b")
    for name in _FLOATS:
        real = _TYPES[name]
        # Division stands for all arithmetic: some processors can add doubles, and no more.
        add(f"fdiv.{name}", name, name, f"fdiv {real} %a, %b")
        for function in ("floor", "ceil", "rint", "sqrt"):
            add(f"{function}.{name}", name, name, f"call {real} @llvm.{function}.{name}({real} %a)")
        add(f"to_i64.{name}", name, "i64", f"fptoui {real} %a to i64")
        add(f"from_i64.{name}", "i64", name, f"uitofp i64 %a to {real}")
    return probes


def _module() -> str:
    parts = []
    for number, (type_, work) in enumerate(_PROBES.values()):
        loads = f"%a = load {type_}, ptr %p\n  %b = load {type_}, ptr %q"
        parts.append(_function(number, f"{loads}\n  {work}"))
    for type_ in _CHAINED:
        # LLVM can shorten a chain of one integer op, but not one that alternates.
        names = ("fadd", "fadd") if "float" in type_ else ("add", "xor")
        lines = [f"%x0 = load {type_}, ptr %p", f"%b = load {type_}, ptr %q"]
        lines += [f"%x{n + 1} = {names[n % 2]} {type_} %x{n}, %b" for n in range(_CHAIN)]
        lines.append(f"store {type_} %x{_CHAIN}, ptr %p")
        parts.append(_function(len(parts), "\n  ".join(lines)))
    return "\n".join(parts)


def _int8_dot_product(number: int, lanes: int, extension: str) -> str:
    narrow, wide = f"<{lanes} x i8>", f"<{lanes} x i32>"
    lines = (
        f"%a = load {narrow}, ptr %p",
        f"%b = load {narrow}, ptr %q",
        f"%x = {extension} {narrow} %a to {wide}",
        f"%y = sext {narrow} %b to {wide}",
        f"%products = mul {wide} %x, %y",
        f"%r = call i32 @llvm.vector.reduce.add.v{lanes}i32({wide} %products)",
        "store i32 %r, ptr %p",
    )
    return _function(number, "\n  ".join(lines))


def _rounding_to_bf16(number: int, lanes: int) -> str:
    wide, narrow = f"<{lanes} x float>", f"<{lanes} x bfloat>"
    lines = f"%a = load {wide}, ptr %p", f"%r = fptrunc {wide} %a to {narrow}"
    return _function(number, "\n  ".join((*lines, f"store {narrow} %r, ptr %q")))


def _function(number: int, body: str) -> str:
    return f"define void @probe{number}(ptr %p, ptr %q) nounwind {{\n  {body}\n  ret void\n}}"


_PROBES = _probes()
MODULE = _module()
#: By architecture. ARM's instruction takes its left factor signed, and x86's unsigned.
DOT_MODULES = {
    "aarch64": "\n".join(
        (
            _int8_dot_product(0, 16, "sext"),
            _int8_dot_product(1, 16, "zext"),
            _rounding_to_bf16(2, 4),
        )
    ),
    "x86_64": "\n".join((_int8_dot_product(0, 64, "zext"), _rounding_to_bf16(1, 16))),
}
#: The operations that `PortableArithmetic` has code of its own for.
REPLACEABLE = frozenset(name for name in _PROBES if not name.startswith("fdiv"))
ROUNDINGS = frozenset(name for name in _PROBES if name.startswith(("floor", "ceil", "rint")))


def _instructions(listing: str) -> list[list[str]]:
    """Those of each function, in order."""
    functions = re.split(r"^[._]?probe\d+:", listing, flags=re.MULTILINE)[1:]
    return [_INSTRUCTION.findall(function) for function in functions]


def library_calls(listing: str) -> frozenset[str]:
    """The operations that call a library, from the assembly of `MODULE`."""
    functions = _instructions(listing)
    if not functions:
        return REPLACEABLE
    pairs = zip(_PROBES, functions)
    return frozenset(name for name, lines in pairs if _LIBRARY_CALL.search("\n".join(lines)))


def dot_product_features(listing: str) -> list[str]:
    """Those that the processor has, from the assembly of one of `DOT_MODULES`."""
    return [feature for feature, sign in _DOT_FEATURES.items() if re.search(sign, listing)]


def matrix_features(listing: str) -> frozenset[str]:
    """The same for the later instruction sets."""
    return frozenset(name for name, sign in _MATRIX_FEATURES.items() if re.search(sign, listing))


def riscv_extensions(listing: str) -> list[str]:
    """The single-letter ones, each as a feature such as "+f"."""
    stated = re.search(r'"rv\d\d([^"]*)"', listing)
    return [f"+{x}" for x in re.findall(r"(?:^|_)([a-z])\d", stated[1] if stated else "")]


def vector_bytes(listing: str) -> int | None:
    """The widest vector, of floats and of integers, that takes no more steps than one float."""
    counts = dict(zip(_CHAINED, map(len, _instructions(listing)[len(_PROBES) :])))
    limit = counts.get("float", 0) + _CHAIN // 2
    fitting = [
        width
        for width in (_WIDTHS if counts else ())
        if max(counts[f"<{width // 4} x float>"], counts[f"<{width // 2} x i16>"]) < limit
    ]
    if not fitting:
        return None
    # RISC-V groups registers to fit any vector, and states the length of one in its attributes.
    stated = [int(bits) // 8 for bits in re.findall(r"_zvl(\d+)b", listing)]
    return min(max(fitting), max(stated, default=64))
