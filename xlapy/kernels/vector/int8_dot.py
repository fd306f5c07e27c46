"""Views a product of 8-bit integers as one of 32-bit words, each holding four steps of depth.

Processors multiply such words in one instruction, and the rest of the schedule needs no change.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from attrs import evolve, frozen

from xlapy.ir import I8, I32, U8, Array, ops
from xlapy.kernels.contraction import Contraction, unconverted
from xlapy.kernels.index import Atom, Axis, Index
from xlapy.kernels.kernel import Kernel, Read
from xlapy.kernels.routine import Memory
from xlapy.kernels.space import Span


@frozen
class Int8Dot(ops.Binary):
    """The sum of the products of two words' four bytes. Those on the right are signed."""

    dialect = "xlapy"

    lhs_signed: bool

    def formula(self, lhs: Array, rhs: Array) -> Array:
        left = np.array(lhs)[..., None].view(np.int8 if self.lhs_signed else np.uint8)
        right = np.array(rhs)[..., None].view(np.int8)
        return np.asarray((left.astype(np.int32) * right).sum(axis=-1, dtype=np.int32))


def as_word_product(
    kernel: Kernel, product: Contraction, operands: Sequence[Memory]
) -> tuple[Contraction, Sequence[Memory]] | None:
    """The same product on operands retyped as words, if each factor's bytes lie four together."""
    lhs, rhs = unconverted(product.lhs), unconverted(product.rhs)
    *outer, last = product.depth.axes
    if not (isinstance(lhs, Read) and isinstance(rhs, Read)) or last.extent % 4 or last.length:
        return None
    if lhs.element not in (I8, U8) or rhs.element != I8 or product.total.element != I32:
        return None
    word, byte = Axis(last.extent // 4), Axis(4)

    def by_word(leaf: Atom) -> Index:
        return word.index * 4 + byte.index if leaf is last else leaf.index

    factors, retyped = [], list(operands)
    for read in (lhs, rhs):
        uses = [e for e in kernel.expressions if isinstance(e, Read) and e.operand == read.operand]
        start = read.offset.substitute(by_word) - byte.index
        if len(uses) > 1 or read.guard or byte in start.leaves() or start % 4 != Index.of(0):
            return None
        factors.append(Read(I32, read.operand, start // 4))
        memory = operands[read.operand]
        retyped[read.operand] = Memory(I32, memory.size // 4, memory.alignment)
    depth = Span.of([axis for axis in (*outer, word) if axis.extent > 1], factors)
    if not depth.runs:
        return None
    multiply = Int8Dot(lhs_signed=lhs.element == I8)
    return evolve(product, lhs=factors[0], rhs=factors[1], depth=depth, multiply=multiply), retyped
