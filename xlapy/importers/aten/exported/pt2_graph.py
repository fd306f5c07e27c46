"""From the JSON of a saved graph to an FX graph, which is interpreted and never made into code.

A node can call only an op that computes on tensors, or arithmetic on sizes.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._functorch import predispatch
from torch.fx import Graph, Node

from xlapy.errors import LimitError, UnsupportedError
from xlapy.importers.aten.capture import decompositions
from xlapy.importers.aten.exported.replay import REPLACEMENTS
from xlapy.importers.aten.locations import location_of
from xlapy.importers.aten.operators.experts import STAND_INS
from xlapy.importers.aten.registry import OPERATORS, name_of, operator_for
from xlapy.importers.aten.sizes import ARITHMETIC
from xlapy.importers.aten.translation import refuse_ops
from xlapy.importers.tracing.tensor import require

MAX_NODES = 500_000
MAX_DEPTH = 16

#: By their numbers in the file.
_DTYPES = {
    **dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32"], 1)),
    **dict(enumerate(["float64", "complex32", "complex64", "complex128", "bool", "bfloat16"], 8)),
    **dict(enumerate(["uint16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"], 28)),
    **dict(enumerate(["float8_e5m2fnuz", "float8_e8m0fnu", "uint32", "uint64"], 32)),
}
_FORMATS = ("contiguous_format", "channels_last", "channels_last_3d", "preserve_format")
_STRIDED = 7
_KEYWORD = 2

_NUMBER_MODULES = {"_operator": operator, "math": math, "torch": torch}
_VMAP = {
    f"{predispatch.__name__}.{name}": getattr(predispatch, name)
    for name in (
        "lazy_load_decompositions",
        "_vmap_increment_nesting",
        "_vmap_decrement_nesting",
        "_add_batch_dim",
        "_remove_batch_dim",
    )
}
#: Ops that reach outside their tensors.
_EFFECTS = {"aten::from_file", "aten::_print", "aten::save", "aten::warn"}


def dtype_of(code: int) -> torch.dtype:
    if code not in _DTYPES:
        raise UnsupportedError(f"the element type {code!r} is not known")
    return getattr(torch, _DTYPES[code])


def layout_of(code: int) -> torch.layout:
    if code != _STRIDED:
        raise UnsupportedError("sparse tensors are not supported")
    return torch.strided


def choice(union: Mapping[str, Any]) -> tuple[str, Any]:
    """The file writes one of several alternatives as an object with one key."""
    ((kind, value),) = union.items()
    return kind, value


def integer(value: Any) -> int:
    if type(value) is not int or abs(value) > 1 << 64:
        raise ValueError(f"{value!r:.40} is not a 64-bit integer")
    return value


def name_in(argument: Mapping[str, Any]) -> str | None:
    """Of the tensor or the symbolic number that it refers to."""
    kind, value = choice(argument)
    if kind == "as_tensor":
        return str(value["name"])
    is_number = kind in ("as_sym_int", "as_sym_bool", "as_sym_float")
    return value.get("as_name") if is_number else None


def _text(value: str) -> str:
    """Messages and the names of modes, with nothing that means something in Python source."""
    return re.sub(r"[^\w .,:;<>=!?()\[\]+\-*/%&|~^]", "`", value)


_LITERALS: dict[str, Callable[[Any], Any]] = {
    "as_none": lambda _: None,
    "as_int": integer,
    "as_float": float,
    "as_bool": bool,
    "as_string": _text,
    "as_complex": lambda x: complex(float(x["real"]), float(x["imag"])),
    "as_scalar_type": dtype_of,
    "as_layout": layout_of,
    "as_memory_format": lambda code: getattr(torch, dict(enumerate(_FORMATS, 1))[code]),
    "as_device": lambda _: torch.device("cpu"),
}
#: The kind of the elements of each list, where it is not the list's kind less its last letter.
_LISTS = {
    "as_nested_tensors": "as_tensors",
    "as_int_lists": "as_ints",
    "as_float_lists": "as_floats",
}


def literal(argument: Mapping[str, Any]) -> Any:
    kind, value = choice(argument)
    if kind not in _LITERALS:
        raise UnsupportedError(f"an argument of the kind {kind!r:.40} is not supported")
    return _LITERALS[kind](value)


def read_graph(saved: Mapping[str, Any], filename: str) -> Graph:
    reader = _Reader()
    graph = reader.graph(saved, 0)
    if reader.refused:
        # The graph cannot be captured, which would show all that is missing.
        lacking = [(name_of(x.target), x) for x in reader.calls if _is_lacking(x.target)]
        refuse_ops((op, location_of(node, filename)) for op, node in reader.refused + lacking)
    return graph


class _Reader:
    def __init__(self) -> None:
        self.calls: list[Node] = []
        self.refused: list[tuple[str, Node]] = []

    def graph(self, saved: Mapping[str, Any], depth: int) -> Graph:
        if depth > MAX_DEPTH:
            raise LimitError(f"its subgraphs nest more than {MAX_DEPTH} deep")
        graph = Graph()
        values = {name_in(each): graph.placeholder("argument") for each in saved["inputs"]}

        def read(argument: Mapping[str, Any]) -> Any:
            kind, value = choice(argument)
            if (name := name_in(argument)) is not None:
                require(name in values, f"nothing defines the value {name!r}")
                return values[name]
            if isinstance(value, list):
                return [read({_LISTS.get(kind, kind[:-1]): each}) for each in value]
            if kind in ("as_sym_int", "as_sym_bool", "as_sym_float", "as_optional_tensor"):
                return read(value)
            return (
                self.graph(value["graph"], depth + 1) if kind == "as_graph" else literal(argument)
            )

        def define(output: Mapping[str, Any], node: Node) -> None:
            kind, value = choice(output)
            if isinstance(value, list):
                define_each([{kind[:-1]: each} for each in value], node)
            else:
                values[name_in(output)] = node
                if meta := saved["tensor_values"].get(name_in(output)):
                    node.meta["dtype"] = dtype_of(meta["dtype"])

        def define_each(outputs: list[Mapping[str, Any]], node: Node) -> None:
            for index, output in enumerate(outputs):
                define(output, graph.call_function(operator.getitem, (node, index)))

        for each in saved["nodes"]:
            node, outputs = self._node(graph, each, read), each["outputs"]
            gives_tuple = each.get("is_hop_single_tensor_return") is False
            if len(outputs) == 1 and not gives_tuple:
                define(outputs[0], node)
            else:
                define_each(outputs, node)
        results = tuple(map(read, saved["outputs"]))
        graph.output(results[0] if depth and saved.get("is_single_tensor_return") else results)
        return graph

    def _node(self, graph: Graph, saved: Mapping[str, Any], read: Callable[[Any], Any]) -> Node:
        if len(self.calls) >= MAX_NODES:
            raise LimitError(f"it has more than {MAX_NODES:,} nodes")
        target, operands, keywords = _target(saved["target"]), [], {}
        known = {x.name for x in target._schema.arguments} if hasattr(target, "_schema") else ()
        for each in saved["inputs"] if target else ():
            if each.get("kind") != _KEYWORD:
                operands.append(read(each["arg"]))
            else:
                require(each["name"] in known, f"{target} has no argument {each['name']!r:.40}")
                keywords[each["name"]] = read(each["arg"])
        if target and name_of(target) in ARITHMETIC:
            are_numbers = all(isinstance(each, Node | int | float) for each in operands)
            require(are_numbers or target is torch.sym_sum, f"{name_of(target)} takes only numbers")
        node = graph.call_function(target or operator.pos, tuple(operands), keywords)
        node.meta.update(_origin(saved.get("metadata", {})))
        self.calls.append(node)
        if not target:
            self.refused.append((_text(saved["target"][:100]).removeprefix("torch.ops."), node))
        return node


def _target(text: str) -> Any:
    """None, unless it is something that a file may call."""
    if text in STAND_INS:
        return STAND_INS[text]
    module, _, name = text.rpartition(".")
    if name in ARITHMETIC and module in _NUMBER_MODULES:
        return getattr(_NUMBER_MODULES[module], name, None)
    if module == "torch.ops.higher_order":
        is_known = (key := f"higher_order.{name}") in OPERATORS or key in REPLACEMENTS
        return getattr(torch.ops.higher_order, name, None) if is_known else None
    if not (parts := re.fullmatch(r"torch\.ops\.([a-z]\w*)\.(\w+)\.(\w+)", text, re.ASCII)):
        return _VMAP.get(text)
    namespace, packet, overload = parts.groups()
    # TorchScript's own ops have no kernel, and would run for real.
    registered = f"{namespace}::{packet}" + f".{overload}" * (overload != "default")
    if f"{namespace}::{packet}" in _EFFECTS or not torch._C._dispatch_has_kernel(registered):
        return None
    op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    is_translated = operator_for(op) or op in decompositions()
    return op if is_translated or namespace in ("aten", "prims") else None


def _is_lacking(target: Any) -> bool:
    """Whether it is sure to reach the translator, which has no function for it."""
    if not isinstance(target, torch._ops.OpOverload) or name_of(target) in REPLACEMENTS:
        return False
    is_rewritten = target.is_view or target._schema.is_mutable or target._can_decompose()
    return not (is_rewritten or operator_for(target) or target in decompositions())


def _origin(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Only the frames' places and the innermost module's path, which are all that is shown."""
    frames = re.findall(r'File "([^"\n]*)", line (\d{1,9})', metadata.get("stack_trace", ""))
    trace = "".join(f'File "{x}", line {y}, in forward\n\n' for x, y in frames if x.isprintable())
    # Each module is written as its key, its path and its class.
    innermost = metadata.get("nn_module_stack", "").rpartition(";")[2]
    path = _text(innermost.partition(",")[2].rpartition(",")[0])
    return {"stack_trace": trace, "nn_module_stack": {path: (path, "")} if path else {}}
