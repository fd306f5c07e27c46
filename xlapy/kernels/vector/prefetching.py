"""Asks early for the memory that a loop will need, where a processor would not guess it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from xlapy.kernels.index import Index
from xlapy.kernels.kernel import Expr, Read, Write, walk
from xlapy.kernels.machine import Machine
from xlapy.kernels.routine import Memory
from xlapy.kernels.scope import Scope
from xlapy.kernels.space import Span
from xlapy.kernels.writer import Lane

LINE_BYTES = 64
Access = Read | Write


def far_operands(operands: Sequence[Memory], machine: Machine) -> frozenset[int]:
    """The numbers of those too large for the cache. A core with no vectors prefetches none."""
    large = (n for n, x in enumerate(operands) if x.size * x.element.itemsize > machine.l2_bytes)
    return frozenset(large if machine.vector_bytes >= 16 else ())


def streamed(roots: Iterable[Expr], along: Span, operands: frozenset[int]) -> list[Access]:
    """The accesses under `roots` that run along the memory of one of these operands."""
    if not operands or not along.runs:
        return []
    return [
        each
        for each in walk(roots, into_reductions=False)
        if isinstance(each, Access)
        and each.operand in operands
        and along.stride(each) == 1
        and not (each.needs and isinstance(each, Read))
    ]


def prefetch(point: Scope, accesses: Iterable[Access], length: int) -> None:
    """Fetch `length` elements of each access, from the first lane of `point` on."""
    for access in accesses:
        memory = point.writer.operands[access.operand]
        start = point.resolve(access.offset).substitute(
            lambda leaf: Index.of(0) if isinstance(leaf, Lane) else leaf.index
        )
        for line in range(0, length, LINE_BYTES // memory.element.itemsize):
            point.writer.prefetch(memory, start + line)
