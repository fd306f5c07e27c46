"""The list of the ATen ops that can be imported."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from xlapy.importers.aten.capture import decompositions
from xlapy.importers.aten.registry import OPERATORS, name_of, operator_for

_INTRODUCTION = """\
# PyTorch's ops

`python -m xlapy.importers.aten` writes this page, here for PyTorch {version}. An op that PyTorch
defines by other ops, as it does `linear` and `einsum`, arrives as those and is not listed. An
in-place or `out=` form arrives as the plain one. [PyTorch](pytorch.md) says what happens to an op
that xlapy lacks.
"""


def support_page() -> str:
    families: dict[str, list[str]] = {}
    for name, entry in OPERATORS.items():
        families.setdefault(entry.family, []).append(name)
    translated = _names(OPERATORS)
    plain = (op for op in decompositions() if _is_plain(op))
    lacking = (op for op in _core_ops() if not (operator_for(op) or op in decompositions()))
    rows = {
        **{x.replace("_", " ").capitalize(): _names(families[x]) for x in sorted(families)},
        "By PyTorch's decomposition, into the above": _names(map(name_of, plain)) - translated,
        "In Core ATen, and lacking": {name_of(op) for op in lacking if _is_plain(op)},
    }
    lines = [
        f"| {family} ({len(names)}) | {', '.join(f'`{each}`' for each in sorted(names))} |"
        for family, names in rows.items()
        if names
    ]
    introduction = _INTRODUCTION.format(version=".".join(torch.__version__.split(".")[:2]))
    return "\n".join([introduction, "| Family | Ops |", "|---|---|", *lines])


def _names(overloads: Iterable[str]) -> set[str]:
    """With no overload, and with no namespace if that is `aten`."""
    parts = (name.removeprefix("aten.").split(".") for name in overloads)
    return {x[0] if hasattr(torch.ops.aten, x[0]) else ".".join(x[:2]) for x in parts}


def _is_plain(op: Any) -> bool:
    is_aten = isinstance(op, torch._ops.OpOverload) and op.namespace == "aten"
    return is_aten and not (op._schema.is_mutable or op._can_decompose())


def _core_ops() -> Iterator[Any]:
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("aten::"):
            packet = getattr(torch.ops.aten, schema.name.removeprefix("aten::"), None)
            op = getattr(packet, schema.overload_name or "default", None)
            if torch.Tag.core in getattr(op, "tags", ()):
                yield op
