"""Runs an exported graph on fake tensors, so that `capture` sees each op and where it came from."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.traceback import set_current_meta

from xlapy.errors import XlapyError
from xlapy.importers.aten.exported.guards import calculate
from xlapy.importers.aten.exported.program import Program
from xlapy.importers.aten.locations import location_of
from xlapy.importers.aten.registry import name_of
from xlapy.importers.aten.sizes import ARITHMETIC

_ATEN = torch.ops.aten
_OTHER_DEFAULTS = (torch.float16, torch.bfloat16, torch.float64)


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _with_autocast(*operands: Any, program: Program) -> Any:
    """Every fake tensor is on the CPU. A region for another device than its own does nothing."""
    device, dtype, enabled, _, body, *arguments = operands
    if device not in ({*program.devices} - {"cpu"} or {"cpu"}):
        return body(*arguments)
    with torch.autocast("cpu", dtype, enabled, cache_enabled=False):
        return body(*arguments)


def _assert_scalar(holds: Any, message: str) -> None:
    """Later ops may rely on what it says of a size from data."""
    _ATEN._assert_scalar.default(holds, message)
    torch._check(holds, lambda: message)


#: Ops that are not run as they stand, by name.
REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "higher_order.wrap_with_set_grad_enabled": lambda _, body, *arguments: body(*arguments),
    "higher_order.wrap_with_autocast": _with_autocast,
    "aten._assert_scalar.default": _assert_scalar,
    # It also asserts a device and strides, which an array does not keep.
    "aten._assert_tensor_metadata.default": lambda *_, **__: None,
}


def replay(graph: Graph, arguments: Sequence[Any], program: Program) -> Any:
    values = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))

    def resolve(argument: Any) -> Any:
        held = values[argument] if isinstance(argument, Node) else argument
        if isinstance(held, Graph | GraphModule):
            return lambda *operands: replay(getattr(held, "graph", held), operands, program)
        return torch.device("cpu") if isinstance(held, torch.device) else held

    for node in graph.nodes:
        if node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(graph.owning_module)
        elif node.op == "call_function":
            with set_current_meta(node):
                operands, keywords = torch.fx.node.map_aggregate((node.args, node.kwargs), resolve)
                values[node] = _call(node, operands, keywords, program)
    return torch.fx.map_arg(graph.output_node().args[0], values.__getitem__)


def _call(node: Node, operands: Any, keywords: Any, program: Program) -> Any:
    op = name_of(node.target)
    try:
        if op in ARITHMETIC:
            return calculate(node.target, *operands)
        if (function := REPLACEMENTS.get(op, node.target)) is _with_autocast:
            return _with_autocast(*operands, program=program)
        result = function(*operands, **keywords)
        # No node says that it took the exporter's default type, except by its result's type.
        stated = node.meta.get("dtype") or getattr(node.meta.get("val"), "dtype", None)
        if stated in _OTHER_DEFAULTS and getattr(result, "dtype", None) == torch.float32:
            with default_dtype(stated):
                return function(*operands, **keywords)
        return result
    except Exception as error:
        # PyTorch has no one class of error for operands that do not fit.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        failure = error if isinstance(error, XlapyError) else XlapyError(cause)
        failure.add_note(f"in {op}, at {location_of(node, program.name)}")
        if failure is error:
            raise
        raise failure from error
