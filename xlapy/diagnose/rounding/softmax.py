"""What a whole softmax or attention may lose, beside the rounding of each step of its formula."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xlapy.diagnose.rounding.estimate import (
    UNKNOWN,
    Estimate,
    epsilon,
    finite,
    largest,
    smallest_normal,
)
from xlapy.ir import F32, Array, TensorType, ops


def lost_in_total(op: ops.Softmax, result: Estimate) -> Array:
    """In the worst order, adding a weight loses all of it or half an epsilon of the total.

    The bound for sums of any sign, doubled as for other formulas, would let a long row be 3% off.
    """
    weights, element = finite(result.magnitude), max(result.element, F32, key=lambda x: x.bits)
    # A narrow result may have lost its smallest weights.
    unrounded = weights + (element != result.element) * epsilon(element)
    share = np.minimum(unrounded, epsilon(element) / 2).sum(op.axis, keepdims=True)
    return np.asarray(share * weights)


def lost_in_blocks(op: ops.Attention, operands: Sequence[Estimate]) -> Array:
    """A running softmax divides last, drops subnormal weights, and may skip what it cannot see."""
    given = op.named(operands)
    query, value = given["query"], given["value"]
    kept = {name: given[name].value for name in ("lengths", "pages") if name in given}
    averaging = ops.Attention(1, tuple(kept), zero_masked_rows=True)
    zeros = np.zeros((*query.value.shape[:2], 1, 1)), np.zeros((*value.value.shape[:3], 1))
    mean = averaging.evaluate(*zeros, value.magnitude + value.slack, *kept.values())
    total = mean * op.key_count(*[TensorType.of(each.value) for each in operands])
    element = max(value.element, F32, key=lambda each: each.bits)
    return np.where(total < largest(element), 4 * smallest_normal(element) * total, UNKNOWN)


def lost_in_narrow_weights(op: ops.Attention, operands: Sequence[Estimate]) -> Array | float:
    """The formula rounds each weight after dividing by the total, and a running softmax before.

    So the two roundings are unrelated, and each weight may be off by half an epsilon of itself.
    """
    arrays = {name: each.value for name, each in op.named(operands).items()}
    element = op.named(operands)["value"].element
    if element.bits != 16:
        return 0
    sizes = op.evaluate(*(arrays | {"value": np.abs(arrays["value"])}).values())
    return epsilon(element) / 2 * finite(np.asarray(sizes, np.float64))
