"""NVIDIA's `mma.sync` as matrix units, and `ldmatrix` to load their fragments."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from xlapy.backend import UnsupportedError
from xlapy.codegen import Arithmetic, Pointer, Term, constant
from xlapy.ir import BF16, F16, F32, I8, I32, U8, ElementType
from xlapy.kernels import FragmentLayout, MatrixUnit
from xlapy.kernels.routine import LoadFragment

WARP = 32


def _mma(lhs: ElementType, rhs: ElementType) -> MatrixUnit:
    """A register holds neighbouring steps, and four neighbouring threads hold half a line."""
    word = 4 // lhs.itemsize
    half = 4 * word
    threads = [(4, 0, word), (8, 1, 0)]
    return MatrixUnit(
        name=f"mma.sync.m16n8k{2 * half}.{lhs}.{rhs}",
        rows=16,
        columns=8,
        depth=2 * half,
        lhs=lhs,
        rhs=rhs,
        total=F32 if lhs.is_float else I32,
        lhs_layout=FragmentLayout([(word, 0, 1), (2, 8, 0), (2, 0, half)], threads),
        rhs_layout=FragmentLayout([(word, 0, 1), (2, 0, half)], threads),
        total_layout=FragmentLayout([(2, 0, 1), (2, 8, 0)], [(4, 0, 2), (8, 1, 0)]),
        # `ldmatrix.trans` moves 16-bit elements.
        loads_transposed=lhs.itemsize == 2,
    )


#: Those of sm_80 and later.
UNITS = (_mma(F16, F16), _mma(BF16, BF16), *(_mma(a, b) for a in (I8, U8) for b in (I8, U8)))


class TensorCoreArithmetic(Arithmetic, ABC):
    """All but the two instructions themselves, so that the emulator runs the same code."""

    @abstractmethod
    def mma(self, lhs: Term, rhs: Term, total: Term) -> Term: ...

    @abstractmethod
    def ldmatrix(self, line: Pointer, count: int, transposed: bool) -> Term:
        """`count` words. Each thread gives the address of one line of an 8 by 8 matrix."""

    def multiply_accumulate(self, unit: MatrixUnit, lhs: Term, rhs: Term, total: Term) -> Term:
        return self.mma(lhs, rhs, total)

    def load_fragment(self, load: LoadFragment, corner: Pointer, thread: Term) -> Term:
        element, body = load.result.element, self.body
        starts = _matrix_starts(load)
        thread = self.convert(thread, I32)

        def scaled(first_bit: int, mask: int, step: int) -> Term:
            shifted = self.binary("lshr", thread, constant(first_bit, I32))
            digit = self.binary("and", shifted, constant(mask, I32))
            return self.binary("mul", digit, constant(step * element.itemsize, I32))

        # Threads 8n to 8n + 7 give the lines of matrix n, and each bit of n adds its own distance.
        offset = scaled(0, 7, load.pitch)
        for bit in range(len(starts).bit_length() - 1):
            offset = self.binary("add", offset, scaled(3 + bit, 1, starts[1 << bit]))
        line = body.assign(f"getelementptr i8, {corner.type} {corner.text}, {offset}")
        words = self.ldmatrix(Pointer(line, corner.address_space), len(starts), load.transposed)
        return self.reinterpret(words, element)


def _matrix_starts(load: LoadFragment) -> Sequence[int]:
    """Each word of a fragment comes from a matrix of 8 lines by 16 bytes. Where do those start?"""
    word, places = 4 // load.result.element.itemsize, load.layout.places
    thread, lane = np.ogrid[:WARP, : load.result.lanes]
    lines, steps = places[:, 0, ::word]
    given = lines[lane // word] + thread // 4, steps[lane // word] + thread % 4 * word + lane % word
    if load.address.alignment % 16 or not np.array_equal(places, given):
        raise UnsupportedError("ldmatrix cannot load a fragment with this layout or alignment")
    starts = steps * load.pitch + lines if load.transposed else lines * load.pitch + steps
    return [int(each) for each in starts]
