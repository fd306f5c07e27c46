"""`ByteDots` in the instructions of x86 and ARM."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from xlapy.codegen.arithmetic import Arithmetic
from xlapy.codegen.target import Target
from xlapy.codegen.text import Term, constant
from xlapy.ir import I8, I16, I32

#: By lanes: the feature that they need, and the intrinsics that add pairs of bytes and of halves.
_PAIR_SUMS = {
    4: ("ssse3", "ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    8: ("avx2", "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    16: ("avx512bw", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}


def _has_pair_sums(target: Target, lanes: int) -> bool:
    if not target.triple.startswith("x86_64") or lanes not in _PAIR_SUMS:
        return False
    feature, listed = _PAIR_SUMS[lanes][0], target.features.split(",")
    # A CPU's name only implies its features, but vectors of integers this wide came with these.
    is_implied = 4 < lanes == target.machine.lanes(4) and f"-{feature}" not in listed
    return is_implied or f"+{feature}" in listed


def byte_dots(
    arithmetic: Arithmetic, target: Target, bits: int, words: Sequence[Term]
) -> Term | None:
    """None if the target has no instruction for it."""
    unsigned, signed = words[: len(words) // 2], words[len(words) // 2 :]
    lanes, features = words[0].lanes, target.features.split(",")
    add, as_bytes = partial(arithmetic.binary, "add"), partial(arithmetic.reinterpret, element=I8)
    total = constant(0, I32, lanes)
    has_vnni = "+avx512vnni" in features and (lanes == 16 or "+avx512vl" in features)
    if lanes in (4, 8, 16) and (has_vnni or ("+avxvnni" in features and lanes <= 8)):
        for pair in zip(unsigned, signed):
            name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
            total = arithmetic.call_like(total, name, total, *pair)
        return total
    has_sdot = lanes == 4 and target.triple.startswith(("aarch64", "arm64"))
    has_sdot &= "+dotprod" in features
    if not has_sdot and not _has_pair_sums(target, lanes):
        return None
    if bits == 8:
        # A whole byte is negative to `sdot`, and two products of whole bytes overflow 16 bits.
        four, mask = constant(4, I32, lanes), constant(0x0F0F0F0F, I32, lanes)
        halves = unsigned, [arithmetic.binary("lshr", word, four) for word in unsigned]
        nibbles = ([arithmetic.binary("and", word, mask) for word in half] for half in halves)
        low, high = (byte_dots(arithmetic, target, 4, [*each, *signed]) for each in nibbles)
        assert low is not None and high is not None
        return add(low, arithmetic.binary("shl", high, four))
    if has_sdot:
        for pair in zip(unsigned, signed):
            name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
            total = arithmetic.call_like(total, name, total, *map(as_bytes, pair))
        return total
    _, of_bytes, of_halves = _PAIR_SUMS[lanes]
    ones = constant(1, I16, 2 * lanes)
    pairs = [
        arithmetic.call_like(ones, f"llvm.x86.{of_bytes}", *map(as_bytes, pair))
        for pair in zip(unsigned, signed)
    ]
    # So many sums of two products fit in 16 bits together.
    count = (2**15 - 1) // (2 * 128 * (2**bits - 1))
    parts = (reduce(add, pairs[first : first + count]) for first in range(0, len(pairs), count))
    return reduce(
        add, [arithmetic.call_like(total, f"llvm.x86.{of_halves}", x, ones) for x in parts]
    )
