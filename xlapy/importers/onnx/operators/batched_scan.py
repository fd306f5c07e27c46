"""The `Scan` of opset 8, whose tensors all have a batch axis, with a length for each sequence."""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.importers.onnx.graph import Graph
from xlapy.importers.onnx.operators.registry import Context
from xlapy.importers.tracing.indexing import check_range
from xlapy.importers.tracing.loops import row, scan
from xlapy.importers.tracing.tensor import Tensor, require, where
from xlapy.ir import I32


def batched_scan(
    lengths: Tensor | None,
    inputs: Sequence[Tensor],
    body: Graph,
    scanned: int,
    directions: Sequence[int],
    node: Context,
) -> tuple[Tensor, ...]:
    held, (batch, steps) = len(inputs) - scanned, inputs[-1].shape[:2]
    directions = directions or [0] * scanned
    require(held >= 0 and len(directions) == scanned, "num_scan_inputs does not fit the node")
    require(all(x.shape[0] == batch for x in inputs), "the inputs differ in batch size")
    require(all(x.shape[1] == steps for x in inputs[held:]), "the scanned inputs differ in length")
    if lengths is not None:
        require(lengths.shape == (batch,), "there must be one length for each sequence")
        check_range(lengths, "a length", 1, steps)

    def sequence(member: Tensor, _: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        own = [row(x, member) for x in inputs]
        last = (member.like(steps) if lengths is None else row(lengths, member).to(I32)) - 1

        def step(index: Tensor, state: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            at = index.minimum(last)
            rows = [row(x, last - at if back else at) for x, back in zip(own[held:], directions)]
            # Steps past the end repeat the last one, so that the body never sees other values.
            # The state that the last one gives is kept apart from the state that it takes.
            results = node.run(body, [*state[:held], *rows])
            going = [where(index < last, new, old) for new, old in zip(results, state[:held])]
            final = [where(index <= last, new, old) for new, old in zip(results, state[held:])]
            return going + final, [where(index <= last, y, 0) for y in results[held:]]

        state, outputs = scan(node.build, steps, own[:held] * 2, step)
        return [], [*state[held:], *outputs]

    return tuple(scan(node.build, batch, (), sequence)[1])
