"""`ByteDots` in the instructions of x86 and ARM."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from xlapy.codegen.arithmetic import Arithmetic
from xlapy.codegen.processor_units import instructions
from xlapy.codegen.target import Target
from xlapy.codegen.text import Term, constant
from xlapy.ir import I8, I16, I32


def byte_dots(
    arithmetic: Arithmetic, target: Target, bits: int, words: Sequence[Term]
) -> Term | None:
    """None if the target has no instruction for it."""
    unsigned, signed = words[: len(words) // 2], words[len(words) // 2 :]
    lanes = words[0].lanes
    own = {x.name: each for x, each in instructions(target.triple, lanes, target.has).items()}
    add, as_bytes = partial(arithmetic.binary, "add"), partial(arithmetic.reinterpret, element=I8)
    total = constant(0, I32, lanes)
    if vnni := own.get("vpdpbusd"):
        for pair in zip(unsigned, signed):
            total = arithmetic.call_like(total, vnni.intrinsic, total, *pair)
        return total
    if "sdot" not in own and "pmaddubsw" not in own:
        return None
    if bits == 8:
        # A whole byte is negative to `sdot`, and two products of whole bytes overflow 16 bits.
        four, mask = constant(4, I32, lanes), constant(0x0F0F0F0F, I32, lanes)
        halves = unsigned, [arithmetic.binary("lshr", word, four) for word in unsigned]
        nibbles = ([arithmetic.binary("and", word, mask) for word in half] for half in halves)
        low, high = (byte_dots(arithmetic, target, 4, [*each, *signed]) for each in nibbles)
        assert low is not None and high is not None
        return add(low, arithmetic.binary("shl", high, four))
    if sdot := own.get("sdot"):
        for pair in zip(unsigned, signed):
            total = arithmetic.call_like(total, sdot.intrinsic, total, *map(as_bytes, pair))
        return total
    of_bytes, of_halves = own["pmaddubsw"].intrinsic, own["pmaddubsw"].widened_by
    ones = constant(1, I16, 2 * lanes)
    pairs = [
        arithmetic.call_like(ones, of_bytes, *map(as_bytes, pair)) for pair in zip(unsigned, signed)
    ]
    # So many sums of two products fit in 16 bits together.
    count = (2**15 - 1) // (2 * 128 * (2**bits - 1))
    parts = (reduce(add, pairs[first : first + count]) for first in range(0, len(pairs), count))
    return reduce(add, [arithmetic.call_like(total, of_halves, x, ones) for x in parts])
