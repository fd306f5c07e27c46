"""How the operands and attributes of each StableHLO and CHLO op are written."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from xlapy.ir import Node, Op, ops
from xlapy.text import literals
from xlapy.text.attribute_parser import CONVOLUTION_LABELS
from xlapy.text.pretty import KEYWORDS
from xlapy.text.spelling import FROM_RESULT, attribute_name, full_name
from xlapy.text.values import attribute_text

_RECORDS = {ops.DotGeneral: "dot", ops.Gather: "gather", ops.Scatter: "scatter"}
_ENUMS = {"transpose_a": "transpose", "fft_type": "fft_type", "rng_algorithm": "rng_algorithm"}


def pretty_operands(op: Op, operands: Sequence[str]) -> str | None:
    """What comes between the op's name and its types, or None if it has no pretty syntax."""
    joined, name = ", ".join(operands), full_name(op)
    match op:
        case ops.Compare():
            return f"{op.direction}, {joined}" + (", TOTALORDER" if op.total_order else "")
        case ops.Slice():
            bounds = zip(op.start, op.limit, op.strides)
            axes = [
                f"{low}:{high}" + (f":{step}" if step != 1 else "") for low, high, step in bounds
            ]
            return f"{joined} [{', '.join(axes)}]"
        case ops.DotGeneral():
            batch = f", batching_dims = {list(op.lhs_batch)} x {list(op.rhs_batch)}"
            summed = f", contracting_dims = {list(op.lhs_contracting)} x {list(op.rhs_contracting)}"
            return joined + (batch if op.lhs_batch else "") + summed
        case ops.GetTupleElement():
            return f"{joined}[{op.index}]"
        case ops.ReducePrecision():
            return f"{joined}, format = e{op.exponent_bits}m{op.mantissa_bits}"
    fields = _attribute_values(op)
    if name in KEYWORDS:
        pairs = [f"{keyword} = {_plain(fields[each])}" for keyword, each in KEYWORDS[name].items()]
        return ", ".join([*operands, *pairs])
    bare = isinstance(
        op, ops.Elementwise | ops.Reshape | ops.DynamicUpdateSlice | ops.BitcastResize
    )
    return joined if bare and not fields and op.dialect == "stablehlo" else None


def _plain(value: Any) -> str:
    return str(list(value) if isinstance(value, tuple) else value)


def plain_fields(op: Op) -> dict[str, Any]:
    """What the op was made from, less its regions."""
    names = [field.name for field in attrs.fields(type(op)) if field.init]
    return {name: getattr(op, name) for name in names if name not in op.region_fields}


def _attribute_values(op: Op) -> dict[str, Any]:
    named = {attribute_name(type(op), name): value for name, value in plain_fields(op).items()}
    named.pop(FROM_RESULT, None)
    return named


def generic_attributes(node: Node) -> dict[str, str]:
    """The text of each attribute, for the generic syntax."""
    op = node.op
    if isinstance(op, ops.Case | ops.Infeed):
        return {}
    values, texts = _attribute_values(op), {}
    if isinstance(op, ops.ProcessOp):
        texts = _process_attributes(op, values)
    if "padding_low" in values:
        pairs = np.array([values.pop("padding_low"), values.pop("padding_high")], np.int64).T
        texts["padding"] = attribute_text(ops.Constant(pairs))
    if isinstance(op, ops.Sort):
        values["is_stable"] = True
    if isinstance(op, ops.Map):
        values["dimensions"] = tuple(range(node.type.rank))
    members = {name: values.pop(name) for name in list(values) if "." in name}
    if members:
        texts[next(iter(members)).partition(".")[0]] = _record(op, members)
    return texts | {name: _typed(name, value) for name, value in values.items()}


def _process_attributes(op: Op, values: dict[str, Any]) -> dict[str, str]:
    """Takes out of `values` those that say which processes take part."""
    texts = {}
    channel = values.pop("channel_id", 0)
    is_message = isinstance(op, ops.Send | ops.Recv)
    if channel or is_message:
        kind = 2 if isinstance(op, ops.Send) else 3 if isinstance(op, ops.Recv) else 1
        texts["channel_handle"] = f"#stablehlo.channel_handle<handle = {channel}, type = {kind}>"
    if is_message:
        texts["is_host_transfer"] = "true"
    if values.pop("use_global_device_ids", False):
        texts["use_global_device_ids"] = ""
    if isinstance(op, ops.CollectivePermute):
        del values["replica_groups"]
    for name, least in (("replica_groups", 0), ("source_target_pairs", 2)):
        if (rows := values.pop(name, None)) is not None:
            width = max(map(len, rows), default=least)
            padded = np.array([row + (-1,) * (width - len(row)) for row in rows], np.int64)
            texts[name] = attribute_text(ops.Constant(padded.reshape(len(rows), width)))
    return texts


def _record(op: Op, members: dict[str, Any]) -> str:
    values = {name.partition(".")[2]: value for name, value in members.items()}
    if isinstance(op, ops.Convolution):
        layouts = []
        for role, letters in CONVOLUTION_LABELS.items():
            labels = [*letters, *map(str, range(len(values[role]) - 2))]
            layouts.append(
                f"[{', '.join(label for _, label in sorted(zip(values[role], labels)))}]"
            )
        return "#stablehlo.conv<{}x{}->{}>".format(*layouts)
    given = [f"{name} = {_plain(value)}" for name, value in values.items() if value != ()]
    return f"#stablehlo.{_RECORDS[type(op)]}<{', '.join(given)}>"


def _typed(name: str, value: Any) -> str:
    if name in _ENUMS:
        return f"#stablehlo<{_ENUMS[name]} {value}>"
    if name == "epsilon":
        return f"{literals.encode(np.array(value, np.float32))} : f32"
    if not isinstance(value, tuple):
        return attribute_text(value)
    if name == "window_reversal":
        element, items = "i1", [attribute_text(bool(each)) for each in value]
    else:
        element, items = "i64", list(map(str, value))
    return f"array<{element}: {', '.join(items)}>" if items else f"array<{element}>"
