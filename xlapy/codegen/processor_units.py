"""The matrix instructions of x86 and ARM: each one's record, and how LLVM spells it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache

from attrs import evolve, frozen

from xlapy.ir import BF16, F32, I8, I16, I32, U8, ElementType
from xlapy.kernels import MatrixUnit

#: By the lanes of the sums: the feature that it needs, and the intrinsic.
_PMADDUBSW = {
    4: ("ssse3", "llvm.x86.ssse3.pmadd.ub.sw.128"),
    8: ("avx2", "llvm.x86.avx2.pmadd.ub.sw"),
    16: ("avx512bw", "llvm.x86.avx512.pmaddubs.w.512"),
}
_PMADDWD = {
    4: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    8: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}


@frozen
class Instruction:
    unit: MatrixUnit
    #: The features that it needs, all of them.
    features: tuple[str, ...]
    intrinsic: str
    #: The intrinsic takes both factors as whole vectors of this LLVM type, so many bits wide.
    operand: tuple[str, int] = ("i32", 32)
    #: Whether the intrinsic takes the sums too. If not, an addition follows it.
    accumulates: bool = True
    #: If it gives 16-bit sums, the intrinsic that adds those in pairs when it multiplies them by 1.
    widened_by: str = ""


def _unit(name: str, shape: tuple[int, int, int], lhs: ElementType, rhs: ElementType) -> MatrixUnit:
    rows, columns, depth = shape
    return MatrixUnit(
        name=name,
        rows=rows,
        columns=columns,
        depth=depth,
        lhs=lhs,
        rhs=rhs,
        total=F32 if lhs.is_float else I32,
        # Both makers' bf16 instructions do so whatever the control register says.
        flushes_subnormals=lhs == BF16,
    )


@cache
def pair_dot(lanes: int) -> MatrixUnit:
    return evolve(_unit("pmaddwd", (1, lanes, 2), I16, I16), temporaries=1)


def _x86(lanes: int) -> Iterator[Instruction]:
    """These intrinsics took words before they took bytes or bf16, and LLVM still reads that."""
    bits, narrow = 32 * lanes, ("avx512vl",) * (lanes < 16)
    bytes_ = _unit("vpdpbusd", (1, lanes, 4), U8, I8)
    yield Instruction(bytes_, ("avx512vnni", *narrow), f"llvm.x86.avx512.vpdpbusd.{bits}")
    if lanes < 16:
        yield Instruction(bytes_, ("avxvnni",), f"llvm.x86.avx512.vpdpbusd.{bits}")
    (feature, pmaddubsw), (least, pmaddwd) = _PMADDUBSW[lanes], _PMADDWD[lanes]
    # It saturates the sum of two products at 16 bits, and 2 * 255 * 64 is within that.
    small = evolve(bytes_, name="pmaddubsw", rhs_limit=64, temporaries=2)
    yield Instruction(small, (feature,), pmaddubsw, ("i8", 8), False, widened_by=pmaddwd)
    yield Instruction(pair_dot(lanes), (least,), pmaddwd, ("i16", 16), accumulates=False)
    floats = _unit("vdpbf16ps", (1, lanes, 2), BF16, BF16)
    yield Instruction(floats, ("avx512bf16", *narrow), f"llvm.x86.avx512bf16.dpbf16ps.{bits}")


def _arm() -> Iterator[Instruction]:
    for name, shape, lhs, feature in (
        ("smmla", (2, 2, 8), I8, "i8mm"),
        ("usmmla", (2, 2, 8), U8, "i8mm"),
        ("sdot", (1, 4, 4), I8, "dotprod"),
    ):
        intrinsic = f"llvm.aarch64.neon.{name}.v4i32.v16i8"
        yield Instruction(_unit(name, shape, lhs, I8), (feature,), intrinsic, ("i8", 8))
    floats = _unit("bfmmla", (2, 2, 4), BF16, BF16)
    yield Instruction(floats, ("bf16",), "llvm.aarch64.neon.bfmmla", ("bfloat", 16))


@cache
def _table(triple: str, lanes: int) -> tuple[Instruction, ...]:
    if triple.startswith("x86_64") and lanes in (4, 8, 16):
        return tuple(_x86(lanes))
    return tuple(_arm()) if triple.startswith(("aarch64", "arm64")) and lanes == 4 else ()


def instructions(
    triple: str, lanes: int, has: Callable[[str], bool]
) -> dict[MatrixUnit, Instruction]:
    """Those with sums of so many lanes, on a processor that `has` some features. Best first."""
    return {each.unit: each for each in _table(triple, lanes) if all(map(has, each.features))}
