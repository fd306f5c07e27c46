"""If and Scan. They stay control flow, unless ranks differ between branches."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from xlapy.importers.onnx.graph import Graph
from xlapy.importers.onnx.operators.batched_scan import batched_scan
from xlapy.importers.onnx.operators.registry import Context, operator
from xlapy.importers.tracing.branches import one_of
from xlapy.importers.tracing.loops import ChangingStateError, row, scan
from xlapy.importers.tracing.tensor import Tensor, require


def tensors_only(values: Sequence[Any]) -> list[Tensor]:
    if not all(isinstance(value, Tensor) for value in values):
        raise ChangingStateError
    return list(values)


@operator("If")
def branch(condition: Tensor, *, then_branch: Graph, else_branch: Graph, node: Context) -> Any:
    return tuple(
        one_of(condition, lambda holds: node.run(then_branch if holds else else_branch, ()))
    )


@operator("Scan")
def scan_over(
    *inputs: Tensor,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
    node: Context,
) -> tuple[Tensor, ...]:
    require(0 < num_scan_inputs <= len(inputs), "num_scan_inputs is out of range")
    if node.opset < 9:
        return batched_scan(inputs[0], inputs[1:], body, num_scan_inputs, directions, node)
    held, zeros = len(inputs) - num_scan_inputs, itertools.repeat(0)
    tables = [
        x.move_axis(axis, 0).reverse(0) if backward else x.move_axis(axis, 0)
        for x, axis, backward in zip(
            inputs[held:], scan_input_axes or zeros, scan_input_directions or zeros
        )
    ]
    count = tables[0].shape[0]
    require(all(table.shape[0] == count for table in tables), "the scanned inputs differ in length")

    def step(index: Tensor, state: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = tensors_only(node.run(body, [*state, *[row(table, index) for table in tables]]))
        return results[:held], results[held:]

    final, outputs = scan(node.build, count, inputs[:held], step)
    placed = zip(outputs, scan_output_axes or zeros, scan_output_directions or zeros)
    return *final, *(
        (y.reverse(0) if backward else y).move_axis(0, axis) for y, axis, backward in placed
    )
