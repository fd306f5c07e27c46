"""Hermitian eigenproblems and singular values, by Jacobi's rotations.

A round rotates each row of the top half against its partner in the bottom half, and then changes
partners as a round-robin tournament does. In a sweep of `size - 1` rounds every two rows meet once,
and all end where they began. A matrix that is not finite gives NaN, and delays no other.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from attrs import frozen

from xlapy.importers.tracing.factorizations import q_columns, qr, times_q
from xlapy.importers.tracing.loops import repeat, repeat_while
from xlapy.importers.tracing.matrices import (
    adjoint_of,
    diagonal,
    hermitian,
    identity,
    magnitude,
    offsets,
    rows_at,
    squares,
    upper_triangle,
)
from xlapy.importers.tracing.tensor import Tensor, concatenate, where
from xlapy.ir import ops

#: The method converges quadratically, and takes about ten.
_MAX_SWEEPS = 30


@frozen
class _Rotation:
    """One for each pair. It holds `1 - cosine`: cosines rounded to 1 would lengthen the rows."""

    sine: Tensor
    versine: Tensor

    @staticmethod
    def that_parts(first: Tensor, second: Tensor, coupling: Tensor) -> _Rotation:
        """The smaller one that makes `[[first, coupling], [coupling^H, second]]` diagonal."""
        gap = (second - first) / (abs(coupling) * 2)
        tangent = 1 / (abs(gap) + (gap * gap + 1).sqrt())
        is_apart = abs(coupling) < float(np.finfo(first.element.dtype).tiny)
        tangent = where(is_apart, 0, where(gap < 0, -tangent, tangent))
        secant = (tangent * tangent + 1).sqrt()
        phase = where(is_apart, 0, coupling.apply(ops.Sign()))
        versine = tangent * tangent / (secant * (secant + 1))
        return _Rotation((tangent / secant).to(phase.element) * phase, versine.to(phase.element))

    def __call__(self, x: Tensor, axis: int) -> Tensor:
        """Rotate the rows (axis -2), or by the adjoint the columns (-1)."""
        (first, second), other = _halves(x, axis), -1 if axis == -2 else -2
        sine = (self.sine if axis == -2 else self.sine.conj()).unsqueeze(other)
        versine = self.versine.unsqueeze(other)
        top = first - (versine * first + sine * second)
        return concatenate([top, second + (sine.conj() * first - versine * second)], axis)


def _halves(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    half = x.shape[axis] // 2
    return x.slice(axis, 0, half), x.slice(axis, half, 2 * half)


def _with_next_partners(x: Tensor, axis: int) -> Tensor:
    half = x.shape[axis] // 2
    spans = (0, 1), (half, half + 1), (1, half - 1), (half + 1, 2 * half), (half - 1, half)
    return x if half == 1 else concatenate([x.slice(axis, *span) for span in spans], axis)


def _goes_on(sweep: Tensor, is_unsettled: Tensor) -> Tensor:
    anywhere = is_unsettled.reduce(ops.Or(), False, range(is_unsettled.rank), keep=False)
    return anywhere & (sweep < _MAX_SWEEPS)


def _falling(values: Tensor, count: int) -> list[Tensor]:
    """The first `count` along the last axis in falling order, and where each came from."""
    chosen = values.slice(-1, 0, count)
    return list(map(values.wrap, values.build.apply_all(ops.TopK(count), chosen.value)))


def eigh(matrices: Tensor, *, lower: bool) -> list[Tensor]:
    """Eigenvectors as columns, and eigenvalues in rising order. Only one triangle is read."""
    if not matrices.size:
        return [matrices, matrices.real().sum([-1], keep=False)]
    a, size = hermitian(matrices.widened(), lower=lower), int(matrices.shape[-1])
    scale, epsilon = magnitude(a, [-2, -1]), float(np.finfo(a.element.dtype).eps)
    # An added row and column of zeros is never rotated.
    a = (a / scale.to(a.element)).pad(-2, 0, size % 2).pad(-1, 0, size % 2)
    half = (size + 1) // 2

    def one_round(_: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        a, basis = state
        rotate = _Rotation.that_parts(*_halves(diagonal(a.real()), -1), diagonal(a, half))
        a = where(abs(offsets(a)).equals(half), 0, rotate(rotate(a, -2), -1))
        a = _with_next_partners(a, -1)
        return [_with_next_partners(x, -2) for x in (a, rotate(basis, -2))]

    def more(sweep: Tensor, state: Sequence[Tensor]) -> Tensor:
        return _goes_on(sweep, (abs(state[0]) > epsilon / size) & offsets(state[0]).differs(0))

    start = [a, identity(a, (2 * half, size))]
    a, basis = repeat_while(more, start, lambda _, state: repeat(2 * half - 1, state, one_round))
    negated, order = _falling(-diagonal(a.real()), size)
    vectors = where(scale < math.inf, adjoint_of(rows_at(basis, order)), math.nan)
    values = where(scale < math.inf, scale, math.nan).squeeze(-1) * -negated
    return [vectors.to(matrices.element), values.to(matrices.element.real)]


def svd(matrices: Tensor, *, full: bool) -> list[Tensor]:
    """`u, s, vh`, with the singular values in falling order. If `full`, `u` and `vh` are square."""
    height, width = map(int, matrices.shape[-2:])
    if height < width:
        v, values, uh = svd(adjoint_of(matrices), full=full)
        return [adjoint_of(uh), values, adjoint_of(v)]
    a, count = matrices.widened(), height if full else width
    if not a.size:
        u, vh = identity(matrices, (height, count)), identity(matrices, (width, width))
        return [u, diagonal(matrices.real()), vh]
    scale = magnitude(a, [-2, -1])
    a = a / scale.to(a.element)
    if height > 2 * width:
        # The sweeps are quicker on a square.
        packed, factors = qr(a)
        u, values, vh = _tall_svd(upper_triangle(packed.slice(-2, 0, width)), width)
        rest = identity(a, (height, count))
        u = concatenate([u.pad(-2, 0, height - width), rest.slice(-1, width, count)], -1)
        u = times_q(packed, factors, u)
    else:
        u, values, vh = _tall_svd(a, count)
    u, vh = (where(scale < math.inf, x, math.nan).to(matrices.element) for x in (u, vh))
    values = values * where(scale < math.inf, scale, math.nan).squeeze(-1)
    return [u, values.to(matrices.element.real), vh]


def _tall_svd(a: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Hestenes' method: rotate the columns until they are orthogonal. No entry is above 1."""
    height, width = map(int, a.shape[-2:])
    epsilon, half = float(np.finfo(a.element.dtype).eps), (width + 1) // 2

    def one_round(_: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        rows, was_skew = state
        top, bottom = _halves(rows.slice(-1, 0, height), -2)
        first, second = (squares(x).sum([-1], keep=False) for x in (top, bottom))
        # What is left of a column that depends on others would shrink for ever.
        matters = first.minimum(second) > epsilon**4
        coupling = where(matters, (top * bottom.conj()).sum([-1], keep=False), 0)
        is_skew = abs(coupling) > first.sqrt() * second.sqrt() * (2 * epsilon * math.sqrt(height))
        rows = _Rotation.that_parts(first, second, coupling)(rows, -2)
        return [_with_next_partners(rows, -2), was_skew | is_skew]

    def sweep(_: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
        return repeat(2 * half - 1, [state[0], ~every_pair], one_round)

    # Each column lies as a row, and the same rotations turn the identity beside it into V^H.
    rows = concatenate([adjoint_of(a), identity(a, (width, width))], -1).pad(-2, 0, width % 2)
    every_pair = a.like(0).equals(0).broadcast_to((*a.shape[:-2], half))
    rows, _ = repeat_while(lambda at, state: _goes_on(at, state[1]), [rows, every_pair], sweep)
    sizes = abs(rows.slice(-1, 0, height))
    scales = magnitude(sizes, [-1])
    lengths = squares(sizes / scales).sum([-1]).sqrt() * scales
    values, order = _falling(lengths.squeeze(-1), width)
    rows = rows_at(rows, order)
    # Unlike a division by their lengths, this finds directions for columns that are zero.
    packed, factors = qr(adjoint_of(rows.slice(-1, 0, height)))
    u = q_columns(packed, factors, count)
    is_flipped = diagonal(packed.real()).pad(-1, 0, count - width).unsqueeze(-2) < 0
    return where(is_flipped, -u, u), values, rows.slice(-1, height, height + width)
