"""The backend of `torch.compile`. AOTAutograd makes the graphs, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from xlapy.importers.aten.capture import decompositions
from xlapy.importers.aten.keeping import whole_resizing
from xlapy_torch.graphs import CompiledGraph
from xlapy_torch.options import Options
from xlapy_torch.partition import partition


def compile_graph(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`mode` tunes Inductor, and has no meaning here."""
    compiler = partial(_compile, Options.of(options or {}))
    backend = aot_autograd(
        fw_compiler=partial(compiler, "forward"),
        bw_compiler=partial(compiler, "backward"),
        inference_compiler=partial(compiler, "inference"),
        partition_fn=partition,
        decompositions=decompositions(),
    )
    with whole_resizing(node.meta.get("example_value") for node in graph.graph.nodes):
        return backend(graph, example_inputs)  # type: ignore[no-any-return]


def _compile(options: Options, kind: str, graph: GraphModule, _: Sequence[Any]) -> CompiledGraph:
    context = torch._guards.TracingContext.try_get()
    visible_count, steady = 0, set[int]()
    if kind != "backward" and context and (metadata := context.fw_metadata):
        visible_count = metadata.num_forward + len(metadata.tokens)
        if kind == "inference":
            written = {at for at, each in enumerate(metadata.input_info) if each.mutates_data}
            # The tokens of ops with effects come before the user's arguments.
            steady = {x + len(metadata.tokens) for x in {*metadata.static_input_indices} - written}
    fakes = (node.meta.get("val") for node in graph.graph.nodes)
    if any(isinstance(x, torch.Tensor) and x.device.type == "xlapy" for x in fakes):
        from xlapy_torch.device.compiled import DeviceGraph

        return DeviceGraph(graph, options, f"the {kind} graph", visible_count)
    return CompiledGraph(graph, options, f"the {kind} graph", visible_count, steady)
