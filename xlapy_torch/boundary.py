"""The forms in which a graph's arguments and results cross between PyTorch and a program."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xlapy.errors import UnsupportedError
from xlapy.importers.aten.elements import array_of, tensor_of
from xlapy.importers.aten.translation import (
    Translator,
    declared_type,
    input_for,
    placeholders,
    results_of,
)
from xlapy.importers.model import Input, Signature
from xlapy.importers.tracing.tensor import Tensor
from xlapy.ir import BOOL, F32, Array, TensorType
from xlapy.text.syntax import OpenTensorType
from xlapy_torch.layouts import Order, inverse, memory_order


def on_same_device(output: Any, order: Order) -> torch.Tensor:
    tensor = torch.from_dlpack(output)
    return tensor.permute(inverse(order)).detach() if order else tensor


def on_host(output: Any, order: Order) -> torch.Tensor:
    array = output.numpy()
    # A view that PyTorch knew to be one could not be written to under autograd.
    return tensor_of(array.transpose(inverse(order)) if order else array)


class Boundary:
    """A tensor crosses with its axes in their order in memory, and so with no copy."""

    def __init__(self, graph: GraphModule, visible_count: int) -> None:
        """The user gets so many of the first results. The rest are for the backward graph."""
        self._graph, self.arguments = graph, placeholders(graph)
        self._results = results_of(graph)
        nodes = [x for x in self._results if isinstance(x, Node)]
        self._views = _shared_views(graph, self._results[:visible_count])
        needed = [*nodes, *[x for view in self._views for x in view.all_input_nodes]]
        given = {*self._views, *self.arguments}
        self._computed = list(dict.fromkeys(x for x in needed if x not in given))
        self._orders = {x: memory_order(x.meta["val"]) for x in (*self.arguments, *self._computed)}
        self._lengths = _lengths(graph)
        self._narrowed = set(filter(_is_python_float, self.arguments))
        #: The arguments that a program needs.
        self.read = list(filter(_is_read, self.arguments))

    def bind(self, given: Sequence[Any]) -> dict[Node, Any]:
        # The token of an op with effects is an empty tensor in the graph, but arrives as None.
        return dict(zip(self.arguments, [torch.empty(0) if x is None else x for x in given]))

    def laid_out(self, node: Node, value: Any) -> Any:
        order = self._orders[node]
        return value.permute(order) if order else value

    def array(self, node: Node, laid: Any) -> Array:
        if isinstance(laid, torch.SymInt):  # The size of a ragged axis.
            raise UnsupportedError("nested tensors are not supported")
        if node in self._lengths:
            return np.empty((laid, 0), bool)
        if not isinstance(laid, torch.Tensor):
            return np.array(laid)
        return array_of(laid.float() if node in self._narrowed else laid)

    def in_place(self, node: Node, laid: torch.Tensor) -> torch.Tensor | Array:
        """`array`, for a tensor that is on the backend's device already."""
        if node in self._narrowed or laid._is_zerotensor():
            return self.array(node, laid)
        return laid.detach().contiguous()

    def signature(self, taken: Sequence[Node]) -> Signature:
        outputs = [declared_type(self.laid_out(x, x.meta["val"])) for x in self._computed]
        return Signature(tuple(map(self._input, taken)), tuple(outputs))

    def _input(self, node: Node) -> Input:
        if node in self._narrowed:
            return Input(node.name, TensorType((), F32))
        if node in self._lengths:
            names = str(node.meta["val"].node.expr), ""
            return Input(node.name, OpenTensorType((None, 0), BOOL), dimension_names=names)
        return input_for(self.laid_out(node, node.meta["val"]), node.name)

    def translate(self, translator: Translator, crossed: Mapping[Node, Tensor]) -> list[Any]:
        arguments = dict.fromkeys(self.arguments)
        for node, tensor in crossed.items():
            value = tensor.transpose(*inverse(order)) if (order := self._orders[node]) else tensor
            arguments[node] = value.shape[0] if node in self._lengths else value
        values = translator.run(self._graph, list(arguments.values()), self._computed)
        orders = [self._orders[node] for node in self._computed]
        return [x.transpose(*order) if order else x for x, order in zip(values, orders)]

    def results(
        self,
        arguments: Mapping[Node, Any],
        outputs: Sequence[Any],
        as_tensor: Callable[[Any, Order], torch.Tensor],
    ) -> list[Any]:
        values = dict(arguments)
        for node, output in zip(self._computed, outputs):
            fake, order = node.meta["val"], self._orders[node]
            if isinstance(fake, torch.Tensor):
                tensor = as_tensor(output, order)
                values[node] = tensor if fake.is_cpu and tensor.is_cpu else tensor.to(fake.device)
            else:
                values[node] = output.item()
        for view in self._views:
            given, keywords = torch.fx.map_arg((view.args, view.kwargs), values.__getitem__)
            values[view] = view.target(*given, **keywords)
        return [values[x] if isinstance(x, Node) else x for x in self._results]


def _shared_views(graph: GraphModule, results: Sequence[Any]) -> list[Node]:
    """The views that make results share memory with an argument or with each other, in order.

    PyTorch takes these itself. A copy would not show a later write, and AOTAutograd reads a view's
    place in its base from the result.
    """
    chains: dict[Node, list[list[Node]]] = {}
    for node in dict.fromkeys(x for x in results if isinstance(x, Node)):
        chain = []
        while _is_view(node):
            chain.append(node)
            node = node.args[0]
        chains.setdefault(node, []).append(chain)
    shared = (each for base, each in chains.items() if base.op == "placeholder" or len(each) > 1)
    views = {view for each in shared for chain in each for view in chain}
    return [node for node in graph.graph.nodes if node in views]


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    return bool(getattr(node.target, "is_view", False))


def _is_read(placeholder: Node) -> bool:
    """A shape may need a symbolic size that no op takes."""
    fake = placeholder.meta["val"]
    sizes = fake.shape if isinstance(fake, torch.Tensor) else [fake]
    is_symbolic = any(isinstance(each, torch.SymInt) for each in sizes)
    return is_symbolic or any(user.op != "output" for user in placeholder.users)


def _lengths(graph: GraphModule) -> set[Node]:
    """The integer arguments that are sizes. Each crosses as the open axis of an empty tensor."""
    fakes = {node: node.meta.get("val") for node in graph.graph.nodes}
    sizes = (x for fake in fakes.values() if isinstance(fake, torch.Tensor) for x in fake.shape)
    in_shapes = {x for size in sizes if type(size) is not int for x in size.node.expr.free_symbols}
    return {
        node
        for node in placeholders(graph)
        if isinstance(fake := fakes[node], torch.SymInt)
        and not in_shapes.isdisjoint(fake.node.expr.free_symbols)
        and statically_known_true(fake >= 0)
    }


def _is_python_float(node: Node) -> bool:
    """Dynamo passes one that changes in f64, which a device may lack, only to round it to f32."""

    def is_rounded(user: Node) -> bool:
        if user.target is not torch.ops.prims.convert_element_type.default:
            return False
        is_same = user.args[1] == torch.float64
        return all(map(is_rounded, user.users)) if is_same else user.args[1] == torch.float32

    fake = node.meta["val"]
    is_scalar = isinstance(fake, torch.Tensor) and fake.dtype == torch.float64 and not fake.ndim
    return is_scalar and all(map(is_rounded, node.users))
