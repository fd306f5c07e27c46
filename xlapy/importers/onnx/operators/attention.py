"""`FlexAttention`, whose scores and probabilities pass through graphs that the model gives."""

from __future__ import annotations

import math

from xlapy.importers.onnx.graph import Graph
from xlapy.importers.onnx.operators.registry import Context, operator
from xlapy.importers.onnx.weights import element_of
from xlapy.importers.tracing.products import matmul
from xlapy.importers.tracing.tensor import Tensor, require, widened
from xlapy.ir import ops


@operator("ai.onnx.preview.FlexAttention")
def flex_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    scale: float | None = None,
    score_mod: Graph | None = None,
    prob_mod: Graph | None = None,
    softmax_precision: int = 0,
    node: Context,
) -> Tensor:
    require(queries.rank == keys.rank == values.rank == 4, "Q, K and V must have 4 axes")
    require(keys.shape[:3] == values.shape[:3], "K and V must differ in their last axis only")
    heads, shared = queries.shape[1], keys.shape[1]
    require(shared and heads % shared == 0, "Q's heads must be a multiple of K's")

    def for_each_head(x: Tensor) -> Tensor:
        copies = x.unsqueeze(2).broadcast_to((*x.shape[:2], heads // shared, *x.shape[2:]))
        return copies.reshape((x.shape[0], heads, *x.shape[2:]))

    def modified(x: Tensor, graph: Graph | None) -> Tensor:
        if graph is None:
            return x
        results: list[Tensor] = node.run(graph, [x])
        require([y.shape for y in results] == [x.shape], "a modifier must keep its input's shape")
        return results[0].to(x.element)

    # The standard scales both factors, so that their product fits a narrow type.
    scale = 1 / math.sqrt(queries.shape[3]) if scale is None else scale
    root = math.sqrt(abs(scale))
    scaled_keys = for_each_head(keys * math.copysign(root, scale))
    scores = matmul(queries * root, scaled_keys.move_axis(2, 3))
    precision = element_of(softmax_precision) if softmax_precision else widened(scores.element)
    chances = modified(modified(scores.to(precision), score_mod).op(ops.Softmax(3)), prob_mod)
    return matmul(chances, for_each_head(values).to(precision)).to(values.element)
