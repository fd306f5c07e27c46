"""A graph of `torch.compile` whose tensors are on the device. It is one step of a recording."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from attrs import frozen
from torch.fx import GraphModule, Node

from xlapy.importers.aten.elements import tensor_of
from xlapy.importers.tracing.tensor import Tensor
from xlapy_torch.boundary import Boundary
from xlapy_torch.device import internals
from xlapy_torch.device.layouts import layout_of
from xlapy_torch.device.operands import read_anywhere, resolved, seed_slots
from xlapy_torch.device.programs import Programs
from xlapy_torch.device.recording import recorder
from xlapy_torch.device.steps import Form, Step, StepBuilder
from xlapy_torch.device.tensors import compute_now
from xlapy_torch.graphs import CompiledGraph
from xlapy_torch.layouts import Order, inverse
from xlapy_torch.options import Options


@frozen(eq=False)
class _Graph(Form):
    boundary: Boundary
    name: str

    def build(self, build: StepBuilder, sizes: Sequence[int], *operands: Tensor) -> list[Tensor]:
        translator = build.translator()
        results = self.boundary.translate(translator, dict(zip(self.boundary.read, operands)))
        return list(map(translator.tensor, results))


class DeviceGraph(CompiledGraph):
    """It is a program of its own, so that the eager ops around it never compile it again."""

    def __init__(self, graph: GraphModule, options: Options, name: str, visible_count: int) -> None:
        inherited = recorder.programs.options
        options = Options(inherited.backend, {**inherited.passed_on, **options.passed_on})
        super().__init__(graph, options, name, visible_count, steady=())
        count = len(self._boundary.signature(()).outputs)
        self._step = Step(_Graph(self._boundary, name), (), count, internals.draws_noise(graph))
        self._programs = Programs(options, recorder.programs.device)

    def _run(self, given: list[Any]) -> list[Any]:
        values = self._boundary.bind(given)
        operands = [self._operand(node, values[node]) for node in self._boundary.read]
        with recorder.lock:
            recorder.synchronize()
            if self._programs.device is not recorder.programs.device:
                self._programs = Programs(self._options, recorder.programs.device)
            slots = [*map(read_anywhere, operands), *seed_slots(self._step)]
            first = recorder.add(self._step, slots)
            outputs = compute_now(first, self._step.result_count, self._programs)
        return self._boundary.results(values, outputs, _unpermuted)

    def _operand(self, node: Node, value: Any) -> torch.Tensor:
        laid = self._boundary.laid_out(node, value)
        is_on_device = isinstance(laid, torch.Tensor) and not laid.is_cpu
        return resolved(laid) if is_on_device else tensor_of(self._boundary.array(node, laid))


def _unpermuted(output: torch.Tensor, order: Order) -> torch.Tensor:
    """In place, since a view could not be written to under autograd."""
    if order:
        _, shape, strides, offset = layout_of(output.permute(inverse(order)))
        internals.set_view(output, output.untyped_storage(), offset, shape, strides)
    return output
