"""Recipes for contractions, linear algebra, transforms, random bits and normalisation."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from xlapy.ir import (
    BF16,
    C64,
    C128,
    F16,
    F32,
    F64,
    I8,
    I32,
    U8,
    U32,
    U64,
    ElementType,
    Kind,
    Op,
    TensorType,
    Value,
    ops,
)
from xlapy.ir.numerics import convert
from xlapy_conformance.strategies import probes
from xlapy_conformance.strategies.draft import ROOM, Draft, Extent, Recipe
from xlapy_conformance.strategies.values import Fill

_FLOATS = (BF16, F16, F32, F64)
_SOLVABLE = (F32, F64, C64, C128)
#: How many per-feature vectors each takes.
_BATCH_NORMS = {ops.BatchNormInference: 4, ops.BatchNormTraining: 2, ops.BatchNormGrad: 3}


def _product_element(draft: Draft, element: ElementType) -> ElementType:
    """The operands' type or, for a narrow one, often the 32-bit type that it accumulates in."""
    wide = F32 if element.is_float else I32
    narrow = element.bits < 32 and not element.is_bool and wide in draft.elements
    return wide if narrow and draft.choose.chance() else element


def _other_factor(draft: Draft, element: ElementType) -> ElementType:
    """The same type or, as in quantized models, 8-bit integers of the other signedness."""
    other = {I8: U8, U8: I8}.get(element, element)
    is_mixed = other != element and other in draft.elements and draft.choose.chance(3)
    return other if is_mixed else element


def _dot_general(draft: Draft, lhs: Value) -> Value:
    choose, shape = draft.choose, lhs.shape
    axes = choose.shuffled(reversed(range(len(shape))))
    if shape and draft.style.extent in (Extent.EMPTY, Extent.LONG) and not choose.chance(4):
        unusual = shape.index(min(shape) and max(shape))
        axes.sort(key=lambda axis: axis != unusual)
    contracting = axes[: choose.integer(0, min(len(axes), 2), (0, 1, 1, 1, 1, 1, 1, 1, 2, 2))]
    batch = [axis for axis in axes[len(contracting) :] if choose.chance(4)]
    sizes = [shape[axis] for axis in contracting + batch]
    kept = math.prod(size for axis, size in enumerate(shape) if axis not in contracting)
    room = 2 * ROOM // max(math.prod(sizes), kept, 1)
    for _ in range(choose.integer(0, 2, (0, 1, 1, 1, 1, 2))):
        sizes.append(draft.size(room))
        room //= sizes[-1]
    order = choose.shuffled(range(len(sizes)))
    rhs = draft.operand([sizes[axis] for axis in order], _other_factor(draft, lhs.element))
    places = [order.index(axis) for axis in range(len(contracting) + len(batch))]
    rhs_contracting, rhs_batch = places[: len(contracting)], places[len(contracting) :]
    element = _product_element(draft, lhs.element) if rhs.element == lhs.element else I32
    op = ops.DotGeneral(batch, rhs_batch, contracting, rhs_contracting, element)
    return draft.build.apply(op, lhs, rhs)


def _convolution(draft: Draft, image: Value) -> Value:
    choose, rank = draft.choose, image.type.rank
    input_axes, kernel_axes, output_axes = (choose.shuffled(range(rank)) for _ in range(3))
    batch, features, *spatial = (image.shape[axis] for axis in input_axes)
    split_batch = choose.chance(5)
    whole = batch if split_batch else features
    groups = choose.one_of([1, *(n for n in (1, 2, 3, whole) if 0 < n <= 65 and whole % n == 0)])
    feature_groups, batch_groups = (1, groups) if split_batch else (groups, 1)
    room = 2 * ROOM // max(batch * math.prod(n + 4 for n in spatial), 9 * features, 1) // groups
    sizes = [groups * draft.size(room), features // feature_groups]
    sizes += [choose.integer(1, 3 if size > 1 else 2) for size in spatial]
    kernel = draft.operand([sizes[kernel_axes.index(a)] for a in range(rank)], image.element)

    def each(low: int, high: int, *likely: int) -> list[int]:
        return [choose.integer(low, high, likely) for _ in spatial]

    op = ops.Convolution(
        window_strides=each(1, 3, 1, 1, 1, 2, 2, 3),
        padding_low=[n - (size > 2 and choose.chance(6)) for n, size in zip(each(0, 2), spatial)],
        padding_high=each(0, 2),
        lhs_dilation=each(1, 2, 1, 1, 1, 2),
        rhs_dilation=each(1, 2, 1, 1, 1, 2),
        window_reversal=tuple(choose.chance(4) for _ in spatial),
        input_axes=input_axes,
        kernel_axes=kernel_axes,
        output_axes=output_axes,
        feature_group_count=feature_groups,
        batch_group_count=batch_groups,
        element=_product_element(draft, image.element),
    )
    return draft.build.apply(op, image, kernel)


def _matrices(draft: Draft, element: ElementType) -> Value:
    """Hermitian, with a dominant diagonal: both it and its triangles are well conditioned."""
    size = 0 if draft.style.extent is Extent.EMPTY else draft.size(65)
    batch = [draft.choose.integer(1, 3) for _ in range(draft.choose.integer(0, 2))]
    noise = draft.tensor((*batch, size, size), element, Fill.SMOOTH) / (4 * size + 4)
    return draft.bind(convert(noise + noise.conj().swapaxes(-1, -2) + 2 * np.eye(size), element))


def _cholesky(draft: Draft, matrices: Value) -> Value:
    return draft.build.apply(ops.Cholesky(draft.choose.chance()), matrices)


def _triangular_solve(draft: Draft, matrices: Value) -> Value:
    choose = draft.choose
    left_side, lower, unit = choose.chance(), choose.chance(), choose.chance()
    transpose = choose.one_of(("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"))
    *batch, _, size = matrices.shape
    sides = (size, draft.size(33))[:: 1 if left_side else -1]
    rhs = draft.bind(draft.tensor((*batch, *sides), matrices.element, Fill.SMOOTH))
    return draft.build.apply(ops.TriangularSolve(left_side, lower, unit, transpose), matrices, rhs)


def _signal(draft: Draft, element: ElementType) -> Value:
    shape = [max(size, 1) for size in draft.shape((1, 3))]
    return draft.bind(draft.tensor(shape, element, min(draft.style.fill, Fill.SMOOTH)))


def _fft(draft: Draft, signal: Value) -> Value:
    length = list(signal.shape[-draft.choose.integer(1, signal.type.rank) :])
    kinds = ("FFT", "IFFT", "IRFFT") if signal.element.is_complex else ("RFFT",)
    kind = draft.choose.one_of(kinds)
    if kind == "IRFFT":
        length[-1] = max(2 * length[-1] - 2 + draft.choose.chance(), 1)
    return draft.build.apply(ops.Fft(kind, length), signal)


def _rng_state(draft: Draft, element: ElementType) -> Value:
    # The output's type is the cell's; it travels as the type of this unused operand.
    return draft.build.constant(0, element)


def _rng_bit_generator(draft: Draft, model: Value) -> tuple[Value, ...]:
    algorithm, words = draft.choose.one_of((("THREE_FRY", 2), ("PHILOX", 2), ("PHILOX", 3)))
    op = ops.RngBitGenerator(algorithm, TensorType(draft.shape(), model.element))
    return draft.build.apply_all(op, draft.bind(draft.tensor((words,), U64, Fill.EDGES)))


def _activations(draft: Draft, element: ElementType) -> Value:
    return draft.bind(draft.tensor(draft.shape((1, 4)), element, Fill.SMOOTH))


def _batch_norm(kind: Callable[..., Op], count: int, draft: Draft, x: Value) -> tuple[Value, ...]:
    """With `count` per-feature vectors that are positive, as a variance must be."""
    axis = draft.choose.integer(0, x.type.rank - 1)
    vectors = draft.random().uniform(0.25, 2, (count, x.shape[axis]))
    others = [draft.bind(convert(vector, x.element)) for vector in vectors]
    if kind is ops.BatchNormGrad:
        others.append(draft.bind(draft.tensor(x.shape, x.element, Fill.SMOOTH)))
    return draft.build.apply_all(kind(2**-7, axis), x, *others)


def _softmax(draft: Draft, logits: Value) -> Value:
    return draft.build.apply(ops.Softmax(draft.choose.integer(0, logits.type.rank - 1)), logits)


def _layer_norm(draft: Draft, operand: Value) -> Value:
    return draft.build.apply(ops.LayerNorm(draft.choose.one_of((2**-7, 2**-14))), operand)


def _rms_norm(draft: Draft, operand: Value) -> Value:
    return draft.build.apply(ops.RmsNorm(draft.choose.one_of((2**-7, 2**-14))), operand)


def _gelu(draft: Draft, operand: Value) -> Value:
    return draft.build.apply(ops.Gelu(draft.choose.chance()), operand)


RECIPES = (
    Recipe("dot_general", _dot_general, probes=probes.DOT),
    Recipe("convolution", _convolution, Kind.NUMBER, (3, 5), probes=probes.CONVOLUTION),
    Recipe("cholesky", _cholesky, only=_SOLVABLE, first=_matrices),
    Recipe("triangular_solve", _triangular_solve, only=_SOLVABLE, first=_matrices),
    Recipe("fft", _fft, only=_SOLVABLE, first=_signal),
    Recipe("rng_bit_generator", _rng_bit_generator, only=(U32, U64), first=_rng_state),
    *(
        Recipe(kind.name, partial(_batch_norm, kind, count), only=_FLOATS, first=_activations)
        for kind, count in _BATCH_NORMS.items()
    ),
    Recipe("softmax", _softmax, ranks=(1, 4), only=_FLOATS, probes=probes.SOFTMAX),
    Recipe("layer_norm", _layer_norm, ranks=(1, 4), only=_FLOATS),
    Recipe("rms_norm", _rms_norm, ranks=(1, 4), only=_FLOATS),
    Recipe("gelu", _gelu, only=_FLOATS),
)
