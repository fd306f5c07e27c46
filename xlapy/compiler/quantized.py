"""Offers a backend each quantized group as one op, by the rules that it declares."""

from __future__ import annotations

from functools import partial

import numpy as np

from xlapy import passes
from xlapy.backend import Capabilities, RescaleRule
from xlapy.compiler.fitting import apply_layout, holds
from xlapy.ir import F32, I32, Builder, Function, Node, Value, ops
from xlapy.ir.ops.quantized import centred
from xlapy.ir.ops.quantized_group import Pool, pool_of
from xlapy.passes import PassOptions, Supports
from xlapy.passes.integer_layers import group_integer_layers
from xlapy.passes.quantized_groups import group_quantized


def offer_groups(
    function: Function, limits: Capabilities, supports: Supports, options: PassOptions
) -> Function:
    """For a backend that has floats and takes no group, the graph stays as it is."""

    def takes_a_group(grouped: Function) -> bool:
        laid_out = apply_layout(grouped, limits, PassOptions(options.disabled))
        return any(isinstance(x.op, ops.Quantized) and supports(x) for x in laid_out.walk())

    if (grouped := group_integer_layers(function)) is not function and takes_a_group(grouped):
        function = grouped
    grouped = group_quantized(function)
    if limits.rescale:
        grouped = passes.rewrite(grouped, [limits.rescale.settle])
    wants_integers = limits.rescale or not holds(limits, F32)
    if grouped is not function and (wants_integers or takes_a_group(grouped)):
        function = grouped
    return function


def integer_lowerings(limits: Capabilities) -> list[passes.Rule]:
    """For a device with no f32: ways to compute a declined group that need none."""
    rule = limits.rescale or RescaleRule()
    return [] if holds(limits, F32) else [rule.settle, partial(_in_integers, rule=rule)]


def _in_integers(node: Node, build: Builder, rule: RescaleRule) -> Value | None:
    group = node.op
    if not isinstance(group, ops.Quantized) or group.is_exact:
        return None
    if any(each.storage.bits > 8 for each in (*group.inputs, group.output)):
        return None
    op, output = group.op, group.output
    terms = [build.convert(centred(build, *pair), I32) for pair in zip(node.operands, group.inputs)]
    scales = np.array([each.scales[0] for each in group.inputs])
    if isinstance(op, ops.Convert | ops.Multiply):
        total, unit = build.apply(op, *terms) if terms[1:] else terms[0], scales.prod()
    elif isinstance(op, ops.Add | ops.Subtract):
        # Two terms of 9 bits leave room for factors of 21.
        unit = scales.max() / 2**21
        factors = np.rint(scales / unit).astype(int).tolist()
        total = build.apply(op, *map(build.multiply, terms, factors))
    elif isinstance(op, Pool) and isinstance(op.combiner, ops.Add) and terms[0].type.size < 2**23:
        total = build.apply(pool_of(build, op, I32), *terms, build.constant(0, I32))
        unit = scales[0] / group.divisor
    else:
        return None
    return build.apply(rule.to(output, np.array([unit / output.scales[0]])), total)
