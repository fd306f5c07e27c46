"""Subtly wrong kernels and rewrites, for the backends in `faulty_backends`.

A kernel gives None to leave an op to the reference. A rewrite is an ordinary rule.
"""

import ctypes
import time

import numpy as np
from attrs import evolve

from xlapy.ir import BF16, F16, F32, I32, element_type, ops
from xlapy.ir.numerics import convert


def is_op(op, kind, operands, dtype):
    return isinstance(op, kind) and operands[0].dtype == dtype


def long_max_drops_nan(op, *given):
    if is_op(op, ops.Reduce, given, "f4") and isinstance(op.combiner, ops.Maximum):
        count = np.prod([given[0].shape[axis] for axis in op.axes])
        if count > 4096:
            return op.compute(
                (np.where(np.isnan(given[0]), np.float32("-inf"), given[0]), given[1])
            )
    return None


def empty_dot_writes_nothing(op, *given):
    if isinstance(op, ops.DotGeneral) and 0 in [given[0].shape[a] for a in op.lhs_contracting]:
        return NotImplemented
    return None


def division_by_zero_gives_zero(op, *given):
    if is_op(op, ops.Divide, given, "i4"):
        return np.where(given[1] == 0, np.int32(0), op.evaluate(*given))
    return None


def division_overflow_traps(op, *given):
    if is_op(op, ops.Divide, given, "i4") and ((given[0] == -(2**31)) & (given[1] == -1)).any():
        ctypes.string_at(0)
    return


def remainder_follows_divisor(op, *given):
    if is_op(op, ops.Remainder, given, "i4"):
        return np.where(given[1] == 0, given[0], np.mod(*given))
    return None


def negative_padding_comes_first(op, *given):
    if isinstance(op, ops.Pad) and any(low < 0 < gap for low, gap in zip(op.low, op.interior)):
        scaled = [low * (gap + 1) if low < 0 else low for low, gap in zip(op.low, op.interior)]
        high = [high + low - new for high, low, new in zip(op.high, op.low, scaled)]
        return evolve(op, low=scaled, high=high).evaluate(*given)
    return None


def gather_wraps_indices(op, *given):
    if isinstance(op, ops.Gather) and given[0].size:
        return op.evaluate(given[0], given[1].astype(np.int64) % max(given[0].shape))
    return None


def narrow_index_is_signed(op, *given):
    if isinstance(op, ops.Gather) and given[1].dtype == np.uint8:
        return op.evaluate(given[0], given[1].view(np.int8))
    return None


def shift_is_modulo_width(op, *given):
    if is_op(op, ops.ShiftRightArithmetic, given, "i4"):
        return op.evaluate(given[0], given[1] & 31)
    return None


def dot_accumulates_in_bf16(op, *given):
    if not is_op(op, ops.DotGeneral, given, BF16.dtype) or not op.lhs_contracting:
        return None
    lhs, rhs = given
    total = evolve(op, element=BF16).evaluate(np.zeros_like(lhs), np.zeros_like(rhs))
    for start in range(0, lhs.shape[op.lhs_contracting[0]], 16):
        block = np.arange(start, min(start + 16, lhs.shape[op.lhs_contracting[0]]))
        parts = lhs.take(block, op.lhs_contracting[0]), rhs.take(block, op.rhs_contracting[0])
        total = total + evolve(op, element=BF16).evaluate(*parts)
    return convert(total, op.element)


def conversion_does_not_saturate(op, *given):
    if is_op(op, ops.Convert, given, "f4") and op.element == I32:
        return np.where(np.abs(given[0]) < 2**31, op.evaluate(*given), np.int32(-(2**31)))
    return None


def dot_drops_tail_of_tile(op, *given):
    if is_op(op, ops.DotGeneral, given, "f4") and op.lhs_contracting:
        lhs, axis = np.array(given[0]), op.lhs_contracting[0]
        if lhs.shape[axis] > 32:
            np.moveaxis(lhs, axis, 0)[lhs.shape[axis] // 32 * 32 :] = 0
            return op.evaluate(lhs, given[1])
    return None


def dot_skips_tail_of_split_depth(op, *given):
    """Only where the left factor's contracting axes lie apart and the right's come last."""
    if is_op(op, ops.DotGeneral, given, "f4") and op.rhs_contracting[:2] == (1, 2):
        lhs, rhs = given
        if op.lhs_contracting[:2] == (0, 2) and min(lhs.shape[1], rhs.shape[0]) > 16:
            rhs = np.array(rhs)
            rhs[..., -1] = 0
            return op.evaluate(lhs, rhs)
    return None


def add_botches_last_of_tail(op, *given):
    if is_op(op, ops.Add, given, "f4") and given[0].size > 16 and given[0].size % 16:
        result = np.array(op.evaluate(*given))
        result.flat[-1] = result.flat[-2]
        return result
    return None


def transpose_takes_inverse(op, *given):
    if isinstance(op, ops.Transpose):
        wanted = op.evaluate(*given).shape
        return given[0].transpose(np.argsort(op.permutation)).reshape(wanted)
    return None


def exponential_is_30_ulp_off(op, *given):
    if is_op(op, ops.Exp, given, "f4"):
        exact = op.evaluate(*given)
        return np.where(np.abs(given[0] - 6) < 1, exact * np.float32(1 + 2**-18), exact)
    return None


def maximum_ignores_zero_sign(op, *given):
    if is_op(op, ops.Maximum, given, "f4"):
        return np.where(given[0] == given[1], given[0], op.evaluate(*given))
    return None


def ties_round_away(op, *given):
    return ops.RoundNearestAfz().evaluate(*given) if isinstance(op, ops.RoundNearestEven) else None


def unsigned_compares_as_signed(op, *given):
    if is_op(op, ops.Compare, given, "u4"):
        return op.evaluate(*[operand.view(np.int32) for operand in given])
    return None


def sort_is_unstable(op, *given):
    if isinstance(op, ops.Sort):
        return op.compute([np.flip(operand, op.axis) for operand in given])
    return None


def scatter_loses_duplicates(op, *given):
    if isinstance(op, ops.Scatter) and isinstance(op.combiner, ops.Add):
        overwrite = evolve(op.body, nodes=(), results=op.body.parameters[1:])
        (last,) = evolve(op, body=overwrite).compute((np.zeros_like(given[0]), *given[1:]))
        return ops.Add().evaluate(given[0], last)
    return None


def convolution_ignores_reversal(op, *given):
    if isinstance(op, ops.Convolution):
        return evolve(op, window_reversal=[False] * len(op.window_reversal)).evaluate(*given)
    return None


def pooling_pads_with_zero(op, *given):
    if isinstance(op, ops.ReduceWindow) and isinstance(op.combiner, ops.Maximum):
        gaps = [dilation - 1 for dilation in op.base_dilations]
        zero = convert(np.zeros(()), element_type(given[0].dtype))
        if min(op.padding_low, default=0) >= 0:
            padded = ops.Pad(op.padding_low, op.padding_high, gaps).evaluate(given[0], zero)
            none, ones = [0] * len(gaps), [1] * len(gaps)
            bare = evolve(op, padding_low=none, padding_high=none, base_dilations=ones)
            return bare.compute((padded, given[1]))
    return None


def subnormals_are_flushed(op, *given):
    def flush(array):
        return np.where(np.abs(array) < np.finfo("f4").smallest_normal, array * 0, array)

    if is_op(op, ops.Add | ops.Multiply | ops.Divide, given, "f4"):
        return flush(op.evaluate(*map(flush, given)))
    return None


def negate_clobbers_input(op, *given):
    if is_op(op, ops.Negate, given, "f4") and given[0].size > 64:
        result = op.evaluate(*given)
        ctypes.memset(given[0].ctypes.data, 0x55, 4)
        return result
    return None


def reverse_hangs_on_long_axis(op, *given):
    while is_op(op, ops.Reverse, given, "i4") and given[0].size > 4096:
        time.sleep(1)


def softmax_keeps_stale_total(op, *given):
    """In blocks of 4,096. It rescales its total only for a maximum that is not much larger."""
    if not is_op(op, ops.Softmax, given, F32.dtype) or given[0].shape[op.axis] <= 4096:
        return None
    rows, peak, total = np.moveaxis(given[0], op.axis, 0).astype(float), -np.inf, 0
    with np.errstate(all="ignore"):
        for start in range(0, len(rows), 4096):
            block = rows[start : start + 4096]
            old, peak = peak, np.maximum(np.maximum(peak, block.max(0)), -1e300)
            total = total * np.where(peak - old < 3, np.exp(old - peak), 1)
            total = total + np.exp(block - peak).sum(0)
        return np.moveaxis(np.exp(rows - peak) / total, 0, op.axis).astype(np.float32)


def long_softmax_is_3_percent_off(op, *given):
    if not is_op(op, ops.Softmax, given, F32.dtype) or given[0].shape[op.axis] < 131_072:
        return None
    return op.evaluate(*given) * np.float32(0.97)


def full_tiles_round_factors(op, *given):
    """To TF32's 10 bits, where every side of the product fills a tile of 128."""
    if not is_op(op, ops.DotGeneral, given, F32.dtype) or not op.lhs_contracting:
        return None
    if any(each.ndim != 2 or min(each.shape) < 128 for each in given):
        return None
    return op.evaluate(*map(ops.ReducePrecision(8, 10).evaluate, given))


def attention_window_is_one_short(op, *given):
    if not isinstance(op, ops.Attention) or not op.left_window:
        return None
    return evolve(op, left_window=op.left_window - 1).evaluate(*given)


def attention_weighs_unseen_values(op, *given):
    if not isinstance(op, ops.Attention) or "lengths" not in op.extras or "pages" in op.extras:
        return None
    group = given[0].shape[1] // given[1].shape[1]
    stale = np.repeat(0 * given[2].sum(2, keepdims=True), group, 1)
    return op.evaluate(*given) + stale


def attention_forgets_to_rescale(op, *given):
    """Each block of 512 keys counts for as much as any other."""
    if not isinstance(op, ops.Attention) or op.extras != ("mask",) or op.uses_positions:
        return None
    query, key, value, mask = given
    if key.shape[2] <= 512 or mask.shape[3] == 1:
        return None
    blocks = [slice(start, start + 512) for start in range(0, key.shape[2], 512)]
    parts = [op.evaluate(query, key[:, :, x], value[:, :, x], mask[..., x]) for x in blocks]
    return np.nanmean(parts, 0)


def nan_test_is_removed(node, build):
    op = node.op
    if isinstance(op, ops.Compare) and op.direction == "NE" and len(set(node.operands)) == 1:
        return build.full(node.type, False)
    return None


def times_zero_is_zero(node, build):
    if isinstance(node.op, ops.Multiply) and node.type.element in (F32, F16):
        factor = node.operands[1]
        source = factor.operands[0] if isinstance(factor.op, ops.BroadcastInDim) else factor
        if isinstance(source.op, ops.Constant) and not source.op.value.any():
            return factor
    return None


def log_cancels_exp(node, build):
    if isinstance(node.op, ops.Log) and isinstance(node.operands[0].op, ops.Exp):
        return node.operands[0].operands[0]
    return None


def update_reads_what_it_wrote(node, build):
    """Copying forwards within one buffer repeats the first row."""
    if isinstance(node.op, ops.DynamicUpdateSlice) and isinstance(node.operands[1].op, ops.Slice):
        whole, update, *starts = node.operands
        if update.operands[0] is whole and update.type.size:
            first = build.slice_axis(build.negate(build.negate(update)), 0, 0, 1)
            return build.apply(node.op, whole, build.broadcast_to(first, update.shape), *starts)
    return None


def fused_subtract_swaps_operands(node, build):
    """Each of the two ops is right alone."""
    if isinstance(node.op, ops.Maximum):
        for index, operand in enumerate(node.operands):
            if isinstance(operand.op, ops.Subtract):
                lhs, rhs = operand.operands
                swapped = build.add(rhs, build.negate(lhs))
                return build.maximum(swapped, node.operands[1 - index])
    return None


def loop_bound_is_exclusive(node, build):
    if isinstance(node.op, ops.While):
        test = node.op.condition.results[0]
        if test.op == ops.Compare("LE"):
            inner = type(build)("region")
            state = [inner.parameter(type_) for type_ in node.operand_types]
            condition = evolve(node.op.condition, results=test.operands)
            strict = inner.finish(inner.compare("LT", *inner.inline(condition, *state)))
            return build.apply_all(evolve(node.op, condition=strict), *node.operands)
    return None
