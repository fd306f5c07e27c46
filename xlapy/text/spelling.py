"""How each op class and its fields are named in StableHLO. Both reading and printing use this."""

from __future__ import annotations

from functools import cache

import attrs

from xlapy.ir import Op, ops

#: Printed on each module as `xlapy.format_version`. It covers our composites and their attributes.
FORMAT_VERSION = 1
#: In place of an attribute name: the field is the shape, element or type of the last result.
FROM_RESULT = "<result>"
#: In a dictionary that stands for an op or a quantized type: the op's name, or `QUANTIZED_TYPE`.
KIND, QUANTIZED_TYPE = "xlapy.kind", "quantized type"

_DOT = "dot_dimension_numbers"


def _dimension_numbers(op_class: type[Op], record: str) -> dict[str, str]:
    """The first six fields of a gather or a scatter are the members of one record."""
    return {each.name: f"{record}.{each.name}" for each in attrs.fields(op_class)[:6]}


#: The attribute of each field whose name differs. `a.b` is member `b` of attribute `a`.
_RENAMED: dict[type[Op], dict[str, str]] = {
    ops.AllGather: {"axis": "all_gather_dim", "count": FROM_RESULT},
    ops.AllToAll: {
        "split_axis": "split_dimension",
        "concat_axis": "concat_dimension",
        "count": "split_count",
    },
    ops.Bitcast: {"element": FROM_RESULT},
    ops.BitcastResize: {"element": FROM_RESULT},
    ops.BroadcastInDim: {"shape": FROM_RESULT, "axes": "broadcast_dimensions"},
    ops.CollectivePermute: {"pairs": "source_target_pairs"},
    ops.Concatenate: {"axis": "dimension"},
    ops.Convert: {"element": FROM_RESULT},
    ops.Convolution: {
        "input_axes": "dimension_numbers.input",
        "kernel_axes": "dimension_numbers.kernel",
        "output_axes": "dimension_numbers.output",
        "element": FROM_RESULT,
    },
    ops.DotGeneral: {
        "lhs_batch": f"{_DOT}.lhs_batching_dimensions",
        "rhs_batch": f"{_DOT}.rhs_batching_dimensions",
        "lhs_contracting": f"{_DOT}.lhs_contracting_dimensions",
        "rhs_contracting": f"{_DOT}.rhs_contracting_dimensions",
        "element": FROM_RESULT,
    },
    ops.DynamicSlice: {"sizes": "slice_sizes"},
    ops.Gather: _dimension_numbers(ops.Gather, "dimension_numbers"),
    ops.Iota: {"type": FROM_RESULT, "axis": "iota_dimension"},
    ops.Pad: {
        "low": "edge_padding_low",
        "high": "edge_padding_high",
        "interior": "interior_padding",
    },
    ops.Recv: {"types": FROM_RESULT},
    ops.Reduce: {"axes": "dimensions"},
    ops.ReduceScatter: {"axis": "scatter_dimension", "count": FROM_RESULT},
    ops.Reshape: {"shape": FROM_RESULT},
    ops.Reverse: {"axes": "dimensions"},
    ops.RngBitGenerator: {"algorithm": "rng_algorithm", "type": FROM_RESULT},
    ops.Scatter: _dimension_numbers(ops.Scatter, "scatter_dimension_numbers"),
    ops.Slice: {"start": "start_indices", "limit": "limit_indices"},
    ops.Sort: {"axis": "dimension"},
}

#: Dialects whose ops have a syntax of their own. Any other op prints as a `stablehlo.composite`.
NATIVE_DIALECTS = ("stablehlo", "chlo", "func")


def attribute_name(op_class: type[Op], field: str) -> str:
    return _RENAMED.get(op_class, {}).get(field, field)


def full_name(op: Op | type[Op]) -> str:
    return f"{op.dialect}.{op.name}"


@cache
def native_ops() -> dict[str, type[Op]]:
    """The op class for each name in the native dialects."""
    bases = (ops.Elementwise, ops.Placeholder)
    return {
        full_name(each): each
        for each in vars(ops).values()
        if isinstance(each, type) and issubclass(each, Op)
        if each.dialect in NATIVE_DIALECTS and each not in bases and hasattr(each, "result_type")
    }


def composite_class(name: str) -> type[Op] | None:
    """The class, ours or an imported vendor's, that prints as the composite `name`."""
    pending, found = [Op], None
    while pending:
        each = pending.pop()
        pending.extend(reversed(each.__subclasses__()))
        foreign = each.dialect not in NATIVE_DIALECTS and not each.__name__.startswith("_")
        # The last one wins: attrs lists the undecorated draft of a class before the real one.
        has_body = hasattr(each, "decompose") or each in (ops.Check, ops.FreshSeed)
        if foreign and full_name(each) == name and has_body:
            found = each
    return found
