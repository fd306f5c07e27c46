"""One graph of `torch.compile`, as a function of PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node

from xlapy.errors import CheckError
from xlapy.importers.aten.elements import array_of, tensor_of
from xlapy.importers.aten.translation import graph_model, placeholders, results_of
from xlapy_torch.fallback import HostOps
from xlapy_torch.options import Options


class TorchCheckError(CheckError, IndexError, RuntimeError):
    """Eager PyTorch raises one or the other of those two, depending on the op."""


class CompiledGraph:
    #: AOTAutograd then passes one list, and holds no other reference to what is in it.
    _boxed_call = True

    def __init__(self, graph: GraphModule, options: Options, weights: Collection[int]) -> None:
        self._results = results_of(graph)
        self._inputs = placeholders(graph)
        made = (x for x in self._results if isinstance(x, Node) and x.op != "placeholder")
        self._computed = list(dict.fromkeys(made))
        graph.graph.output_node().args = (tuple(self._computed),)
        host = HostOps()
        model = graph_model(graph, "graph", fallback=host if options.allows_fallback else None)
        self.run = options.compile(model, custom_calls=host.custom_calls, lazy=True)

    def __call__(self, given: list[Any]) -> list[Any]:
        values = dict(zip(self._inputs, given))
        arrays = [array_of(x) if isinstance(x, torch.Tensor) else np.array(x) for x in given]
        try:
            outputs = self.run(*arrays)
        except CheckError as error:
            raise TorchCheckError(*error.args) from None
        for node, output in zip(self._computed, outputs):
            is_tensor = isinstance(node.meta["val"], torch.Tensor)
            values[node] = tensor_of(output.numpy()) if is_tensor else output.item()
        return [values[x] if isinstance(x, Node) else x for x in self._results]
