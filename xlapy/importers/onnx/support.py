"""Which ONNX operators can be imported, and the check that a whole model uses no others."""

from __future__ import annotations

import onnx

from xlapy.errors import LimitError, UnsupportedError
from xlapy.importers.onnx import schemas
from xlapy.importers.onnx.graph import Functions, Graph
from xlapy.importers.onnx.operators import OPERATORS

#: How deeply subgraphs and function calls may nest.
MAX_DEPTH = 32


def is_supported(domain: str, kind: str, opset: int) -> bool:
    schema = schemas.find_schema(domain, kind, opset)
    if domain:
        # The onnx package has no schemas for ONNX Runtime's own operators.
        is_defined = opset == 1 if domain == "com.microsoft" else schema is not None
        return is_defined and f"{domain}.{kind}" in OPERATORS
    return schema is not None and (kind in OPERATORS or schemas.has_body(schema))


def support_table() -> str:
    """In Markdown, how each operator of the installed onnx package imports, and the others."""
    table: dict[str, list[str]] = {"Directly": [], "By their function body": [], "Refused": []}
    direct, expanded, refused = table.values()
    standard = {each.name for each in onnx.defs.get_all_schemas() if not each.domain}
    for kind in sorted({*standard, *schemas.RUNTIME_OPERATORS}):
        supported = is_supported("", kind, onnx.defs.onnx_opset_version())
        (direct if kind in OPERATORS else expanded if supported else refused).append(kind)
    for domain, _, kind in sorted(name.rpartition(".") for name in OPERATORS):
        if domain:
            table.setdefault(f"From `{domain}`", []).append(kind)
    rows = (f"| {how} ({len(kinds)}) | {', '.join(kinds)} |" for how, kinds in table.items())
    return "\n".join(["| Imported | Operators |", "|---|---|", *rows])


def refuse_unsupported(graph: Graph, functions: Functions) -> None:
    """Name every operator that has no translation, in one message."""
    missing: dict[str, list[str]] = {}
    for body in _reachable(graph, functions):
        for operation in body.walk():
            known = operation.function_key in functions
            if not (known or is_supported(operation.domain, operation.kind, operation.opset)):
                title = f"{operation.full_kind} (opset {operation.opset})"
                missing.setdefault(title, []).append(operation.label)
    lines = [
        f"  {title}: {', '.join(labels[:3])}" + f" and {len(labels) - 3} more" * (len(labels) > 3)
        for title, labels in sorted(missing.items())
    ]
    if lines:
        raise UnsupportedError("\n".join(["these ONNX operators are not supported:", *lines]))


def _reachable(graph: Graph, functions: Functions) -> list[Graph]:
    found, level = {graph: None}, [graph]
    for _ in range(MAX_DEPTH):
        keys = [operation.function_key for body in level for operation in body.walk()]
        level = list(dict.fromkeys(functions[key] for key in keys if key in functions))
        if not level:
            return list(found)
        found.update(dict.fromkeys(level))
    raise LimitError(f"functions call themselves, or nest more than {MAX_DEPTH} deep")
