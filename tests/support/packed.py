"""Products of packed weights, and what they should give by plain arithmetic."""

import numpy as np

from xlapy.ir import F32, Builder, ops
from xlapy.ir.ops.packed import pack_bits


def packed_product(rows, depth, columns, bits=4, group=32, offsets=None, rounds=False):
    """A function, its input and its result. All are small integers, so every path is exact."""
    random, groups = np.random.default_rng([rows, depth, bits]), -(-depth // group)
    integers = random.integers(0, 1 << bits, (columns, groups, group))
    # Extremes side by side overflow a kernel that adds too many products in 16 bits.
    integers[0], x = (1 << bits) - 1, random.integers(-127, 128, (rows, depth)).astype("f4")
    # With this in each run, rounding to 8 bits changes nothing.
    x[:, ::4], x[0] = -127, 127
    scales = random.choice([1, -1, 0.5], (columns, groups, 1))
    shifts = random.integers(0, 4, scales.shape)
    centred = integers - (1 << bits - 1)
    weights = {
        None: centred * scales,
        "u1": (centred - shifts) * scales,
        "f4": centred * scales + shifts,
    }[offsets]
    tables = [pack_bits(integers.reshape(columns, -1), bits), scales[..., 0].astype("f4")]
    tables += [shifts[..., 0].astype(offsets)] if offsets else []
    build = Builder()
    op = ops.PackedDot(bits, group, zero_point=1 << bits - 1, may_round_input=rounds)
    y = build.apply(op, build.input(x.shape, F32), *map(build.constant, tables))
    return build.finish(y), x, (x @ weights.reshape(columns, -1)[:, :depth].T).astype("f4")
