"""What `mma.sync` and `ldmatrix` do to each lane of a warp, for the emulator.

The places are the formulas of the PTX manual, under "Matrix Fragments for mma.m16n8k16", "Matrix
Fragments for mma.m16n8k32" and "ldmatrix". Nothing here reads a `MatrixUnit`, so a wrong record
gives a wrong result, as it would on a GPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from xlapy.codegen import Pointer, Term, run_team_model
from xlapy.ir import F32, I32, U16, ElementType, ops
from xlapy.kernels import Index, Lane, Memory, Routine, Writer
from xlapy_cuda.ptx import GpuArithmetic
from xlapy_cuda.tensor_cores import WARP, TensorCoreArithmetic

_Places = Sequence[tuple[Index, Index]]


def _places(laneid: Index, element: ElementType) -> tuple[_Places, _Places, _Places]:
    """The (row, column) of each element of a lane's fragments of A, B and C."""
    group, member = laneid // 4, laneid % 4
    c = [(group + (0 if i < 2 else 8), member * 2 + (i & 1)) for i in range(4)]
    if element.is_float:
        a = [
            (group + (0 if i < 2 or 4 <= i < 6 else 8), member * 2 + (i & 1) + (0 if i < 4 else 8))
            for i in range(8)
        ]
        b = [(member * 2 + (i & 1) + (0 if i < 2 else 8), group) for i in range(4)]
        return a, b, c
    a = [
        (group + (0 if i < 4 or 8 <= i < 12 else 8), member * 4 + (i & 3) + (0 if i < 8 else 16))
        for i in range(16)
    ]
    return a, [(member * 4 + (i & 3) + (0 if i < 4 else 16), group) for i in range(8)], c


@cache
def mma_model(lhs: ElementType, rhs: ElementType) -> Routine:
    """Its operands are every lane's fragments of A, B, C and D."""
    total, depth = (F32, 16) if lhs.is_float else (I32, 32)
    shapes = (16, depth), (depth, 8), (16, 8), (16, 8)
    elements = lhs, rhs, total, total
    operands = [Memory(x, high * wide, x.itemsize) for x, (high, wide) in zip(elements, shapes)]
    writer = Writer(operands, tasks=1)
    a, b, c = matrices = [writer.local(total, each.size) for each in operands[:3]]
    with writer.loop(WARP) as laneid:
        for given, matrix, (_, wide), places in zip(
            operands, matrices, shapes, _places(laneid, lhs)
        ):
            fragment = writer.load(given, laneid * len(places) + Lane(len(places)).index)
            fragment = writer.convert(fragment, total)
            for i, (row, column) in enumerate(places):
                writer.store(matrix, row * wide + column, writer.shuffle([fragment], [i]))
    columns = Lane(8).index
    with writer.loop(depth) as step, writer.loop(16) as row:
        factors = writer.load(a, row * depth + step), writer.load(b, step * 8 + columns)
        terms = writer.load(c, row * 8 + columns), writer.apply(ops.Multiply(), *factors)
        writer.store(c, row * 8 + columns, writer.apply(ops.Add(), *terms))
    with writer.loop(WARP) as laneid:
        for i, (row, column) in enumerate(_places(laneid, lhs)[2]):
            writer.store(operands[3], laneid * 4 + i, writer.load(c, row * 8 + column))
    return writer.finish()


@cache
def ldmatrix_model(count: int, transposed: bool) -> Routine:
    """From the 8 halves at each lane's address, to the `count` pairs that each lane receives."""
    lines, pairs = Memory(U16, WARP * 8, 2), Memory(U16, WARP * count * 2, 2)
    writer = Writer([lines, pairs], tasks=1)
    with writer.loop(WARP) as laneid, writer.loop(count) as matrix, writer.loop(2) as half:
        row, column = laneid // 4, laneid % 4 * 2 + half
        if transposed:
            row, column = column, row
        value = writer.load(lines, (matrix * 8 + row) * 8 + column)
        writer.store(pairs, (laneid * count + matrix) * 2 + half, value)
    return writer.finish()


class EmulatedArithmetic(TensorCoreArithmetic, GpuArithmetic):
    def mma(self, lhs: Term, rhs: Term, total: Term) -> Term:
        name, model = f"mma.{lhs.element}.{rhs.element}", mma_model(lhs.element, rhs.element)
        return run_team_model(self.body, name, model, lhs, rhs, total)

    def ldmatrix(self, line: Pointer, count: int, transposed: bool) -> Term:
        halves = self.body.term(U16, 8, f"load <8 x i16>, {line.type} {line.text}, align 2")
        name, model = f"ldmatrix.{count}.{transposed}", ldmatrix_model(count, transposed)
        return self.reinterpret(run_team_model(self.body, name, model, halves), I32)
