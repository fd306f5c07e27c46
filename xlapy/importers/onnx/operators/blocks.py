"""Weights that are quantized by blocks, which stay packed as `PackedDot` and `PackedTake`."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np
from attrs import evolve, frozen

from xlapy.errors import UnsupportedError
from xlapy.importers.onnx.operators.registry import operator
from xlapy.importers.tracing.tensor import Tensor, require, where
from xlapy.ir import F32, I32, U8, Array, ops
from xlapy.ir.ops.packed import pack_bits, unpack_bits, unpacked
from xlapy.passes.packing import derive_from, known_array

#: The accuracy level at which `MatMulNBits` may round its input to 8 bits.
_INT8_LEVEL = 4


@frozen
class PackedMatrix:
    """The op that reads its rows, and that op's operands after the indices."""

    op: ops.PackedTake
    tables: tuple[Tensor, ...]

    def rows(self, indices: Tensor) -> Tensor:
        return indices.flatten().op(self.op, *self.tables).reshape((*indices.shape, self.op.width))

    def whole(self) -> Tensor:
        packed = self.tables[0]
        return self.rows(packed.wrap(packed.build.iota(packed.shape[:1], I32)))

    def multiply(self, x: Tensor, may_round_input: bool = False) -> Tensor:
        """`x` times its transpose."""
        op = self.op
        require(x.shape[-1:] == (op.width,), f"the last axis of A must have size {op.width}")
        dot = ops.PackedDot(
            op.bits, op.group_size, zero_point=op.zero_point, may_round_input=may_round_input
        )
        return x.op(dot, *self.tables)


def packed_matrix(x: Tensor, row_axis: int) -> PackedMatrix | None:
    """The packed matrix that `x` is the whole of, if its rows are numbered along `row_axis`."""
    value = x.value
    while isinstance(value.op, ops.Transpose) and value.type.rank == 2:
        row_axis, value = value.op.permutation[row_axis], value.operands[0]
    if not isinstance(value.op, ops.PackedTake) or row_axis:
        return None
    indices, *tables = value.operands
    is_whole = isinstance(indices.op, ops.Iota) and indices.shape[0] == tables[0].shape[0]
    return PackedMatrix(value.op, tuple(map(x.wrap, tables))) if is_whole else None


def _is_constant(*tensors: Tensor | None) -> bool:
    return all(x is None or known_array(x.value) is not None for x in tensors)


def derived(x: Tensor, how: Hashable, make: Callable[[Array], Array]) -> Tensor:
    return x.wrap(x.build.constant(derive_from(x.value, how, make)))


def _fields(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` integers in the bytes of the last axis, in ui8."""
    *rows, length = packed.shape
    require(count * bits <= 8 * length, f"{length} bytes cannot hold {count} zero points")
    if _is_constant(packed):
        how = "unpacked", bits, count
        return derived(packed, how, lambda x: unpack_bits(x, bits)[..., :count])
    matrix = packed.reshape((packed.size // length, length))
    fields = packed.wrap(unpacked(packed.build, matrix.value, bits))
    return fields.to(U8).slice(1, 0, count).reshape((*rows, count))


def dequantize_blocks(
    x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block_size: int
) -> Tensor | None:
    """A constant matrix of narrow integers, in a form that a product or a gather takes packed."""
    bits = x.element.bits
    if x.rank != 2 or not x.size or not x.element.is_integer or bits > 8 or block_size * bits % 8:
        return None
    order = (0, 1) if x.axis(axis) else (1, 0)
    rows, width = (x.shape[each] for each in order)
    groups = -(-width // block_size)
    shape = tuple((rows, groups)[each] for each in order)
    shapes = {each.shape for each in (scale, zero) if each is not None}
    if not _is_constant(x, zero) or shapes != {shape}:
        return None
    middle = -x.element.integer_range[0]

    def unsigned(integers: Array) -> Array:
        return integers.astype(np.int8).view(np.uint8) + np.uint8(middle)

    def pack(integers: Array) -> Array:
        padding = (0, 0), (0, groups * block_size - width)
        return pack_bits(np.pad(unsigned(integers), padding), bits)

    tables = [derived(x.transpose(*order), ("packed", block_size), pack), scale.transpose(*order)]
    if zero is not None:
        tables.append(derived(zero.transpose(*order), "unsigned", unsigned))
    op = ops.PackedTake(bits, block_size, width, zero_point=middle if zero is None else 0)
    return PackedMatrix(op, tuple(tables)).whole().transpose(*order)


def _require_size(x: Tensor, name: str, *shape: int) -> Tensor:
    problem = f"{name} has shape {list(x.shape)}, but its bits and blocks call for {list(shape)}"
    require(x.size == np.prod(shape), problem)
    return x.reshape(shape)


def _matrix(
    op: ops.PackedTake, rows: int, packed: Tensor, scales: Tensor, zeros: Tensor | None
) -> PackedMatrix:
    """From the operands that ONNX Runtime's operators share. Zero points are packed, or floats."""
    require(op.group_size > 0, f"block_size must be positive, not {op.group_size}")
    groups = -(-op.width // op.group_size)
    packed = _require_size(packed, "the packed data", rows, groups * op.group_size * op.bits // 8)
    scales = _require_size(scales, "scales", rows, groups)
    if zeros is None:
        return PackedMatrix(evolve(op, zero_point=1 << (op.bits - 1)), (packed, scales))
    if zeros.element == U8:
        zeros = _require_size(zeros, "zero_points", rows, -(-groups * op.bits // 8))
        return PackedMatrix(op, (packed, scales, _fields(zeros, op.bits, groups)))
    zeros = _require_size(zeros, "zero_points", rows, groups)
    if _is_constant(zeros, scales):
        factors = ops.Constant(scales.known())
        offsets = derived(zeros, factors, lambda x: -x.astype(np.float32) * factors.value)
    else:
        offsets = -zeros.to(F32) * scales.to(F32)
    return PackedMatrix(op, (packed, scales, offsets))


@operator("com.microsoft.MatMulNBits")
def packed_matmul(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    if bits not in (2, 4, 8) or groups is not None or weight_prepacked:
        raise UnsupportedError("it needs 2, 4 or 8 bits, with no g_idx and no weight_prepacked")
    weights = _matrix(ops.PackedTake(bits, block_size, K), N, packed, scales, zeros)
    y = weights.multiply(a if bias is None else a.widened(), accuracy_level == _INT8_LEVEL)
    return y if bias is None else (y + bias.widened().broadcast_to(y.shape)).to(a.element)


@operator("com.microsoft.GatherBlockQuantized")
def packed_gather(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """An index that is out of range gives zeros."""
    if not data.element.is_integer or bits not in (2, 4, 8):
        raise UnsupportedError("it needs integers of 2, 4 or 8 bits")
    require(block_size > 0, f"block_size must be positive, not {block_size}")
    axis, along = data.axis(gather_axis), data.axis(quantize_axis)
    require(data.shape[along], "the quantized axis of the table is empty")
    length = data.shape[axis]
    chosen = where(indices < 0, indices + length, indices)
    if data.element == U8 and (data.rank, axis, along) == (2, 0, 1):
        op = ops.PackedTake(bits, block_size, data.shape[1] * 8 // bits)
        data = data.pad(1, 0, -op.width % block_size * bits // 8)
        y = _matrix(op, length, data, scales, zeros).rows(chosen)
    else:
        table = _dequantized(data, scales, zeros, along, bits, block_size)
        matrix = packed_matrix(table, 0) if axis == 0 else None
        y = matrix.rows(chosen) if matrix else table.take(axis, chosen)
    inside = (chosen >= 0) & (chosen < length)
    return where(inside.reshape(inside.shape + (1,) * (data.rank - 1 - axis)), y, 0)


def _dequantized(
    data: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, bits: int, block_size: int
) -> Tensor:
    middle = 0
    if data.element == U8:
        data, middle = _fields(data, bits, data.shape[-1] * 8 // bits), 1 << (bits - 1)
        zeros = None if zeros is None else _fields(zeros, bits, scales.shape[-1])
    shape = [-(-size // block_size) if at == axis else size for at, size in enumerate(data.shape)]
    scales = _require_size(scales, "scales", *shape)
    zeros = None if zeros is None else _require_size(zeros, "zero_points", *shape)
    table = None if middle else dequantize_blocks(data, scales, zeros, axis, block_size)
    if table is not None:
        return table
    blocks = np.arange(data.shape[axis]) // block_size
    centred = data.to(I32) - (middle if zeros is None else zeros.to(I32).take(axis, blocks))
    return (centred.to(F32) * scales.to(F32).take(axis, blocks)).to(scales.element)


#: What the 16 codes of bitsandbytes stand for: in its 4-bit float, and in its normal float.
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3], np.float32) / 12
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


@operator("com.microsoft.MatMulBnb4", ignored=("training_mode",))
def codebook_matmul(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
) -> Tensor:
    """The codes are not evenly spaced, so this is no `PackedDot`. Blocks run on across rows."""
    if not transB:
        raise UnsupportedError("the attribute transB = 0 is not supported")
    require(quant_type in (0, 1), f"quant_type must be 0 or 1, not {quant_type}")
    require(block_size > 0, f"block_size must be positive, not {block_size}")
    count, blocks = N * K, -(-N * K // block_size)
    packed = _require_size(packed, "the packed data", -(-count // 2), 1)
    scales = _require_size(scales, "absmax", blocks, 1)
    codes = ((packed >> np.array([4, 0])) & 15).flatten().slice(0, 0, count)
    table = a.like(np.array(_NF4) if quant_type else np.concatenate([_FP4, -_FP4]))
    by_block = codes.pad(0, 0, -count % block_size).reshape((blocks, block_size)).to(I32)
    weights = (table.take(0, by_block) * scales).flatten().slice(0, 0, count).reshape((N, K))
    return a.op(ops.DotGeneral((), (), (a.rank - 1,), (1,), a.element), weights)
