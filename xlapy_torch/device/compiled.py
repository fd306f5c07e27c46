"""A graph of `torch.compile` whose tensors are on the device. It is one step of a recording."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from attrs import frozen
from torch.fx import GraphModule, Node

from xlapy.errors import UnsupportedError
from xlapy.importers.aten.translation import refuse_unsupported, results_of
from xlapy.importers.tracing.tensor import Tensor
from xlapy_torch.device import internals
from xlapy_torch.device.operands import read_anywhere, resolved, seed_slots
from xlapy_torch.device.programs import Programs
from xlapy_torch.device.recording import recorder
from xlapy_torch.device.steps import Form, Step, StepBuilder
from xlapy_torch.device.tensors import compute_now
from xlapy_torch.fallback import warn_of_fallback
from xlapy_torch.layouts import memory_order
from xlapy_torch.options import Options


@frozen(eq=False)
class _Graph(Form):
    graph: GraphModule
    computed: Sequence[Node]
    name: str

    def build(self, build: StepBuilder, sizes: Sequence[int], *operands: Tensor) -> list[Tensor]:
        values = dict(zip(results_of(self.graph), build.translate(self.graph, operands)))
        return [values[node] for node in self.computed]


class DeviceGraph:
    """It is a program of its own, so that the eager ops around it never compile it again."""

    def __init__(self, graph: GraphModule, options: Options, name: str) -> None:
        self._boxed_call = True
        if not options.allows_fallback:
            refuse_unsupported(graph, name)
        self._results = results_of(graph)
        self._inputs = graph.graph.find_nodes(op="placeholder")
        made = (x for x in self._results if isinstance(x, Node) and x.op != "placeholder")
        self._form = _Graph(graph, list(dict.fromkeys(made)), name)
        self._fakes = [node.meta["val"] for node in self._form.computed]
        self._orders = list(map(memory_order, self._fakes))
        self._step = Step(self._form, (), len(self._fakes), internals.draws_noise(graph))
        self._programs = Programs(options, recorder.programs.device)
        self._runs_op_by_op = False

    def __call__(self, given: list[Any]) -> Sequence[Any]:
        if not self._runs_op_by_op:
            try:
                return self._run(given)
            except UnsupportedError as error:
                if not self._programs.options.allows_fallback:
                    raise
                warn_of_fallback(f"all of {self._form.name}", "", str(error), "op by op")
                self._runs_op_by_op = True
        return self._form.graph(*given)  # type: ignore[no-any-return]

    def _run(self, given: list[Any]) -> list[Any]:
        # The token of an op with effects is an empty tensor in the graph, but arrives as None.
        given = [torch.empty(0, device="cpu") if x is None else x for x in given]
        operands = list(map(resolved, given))
        with recorder.lock:
            recorder.synchronize()
            if self._programs.device is not recorder.programs.device:
                self._programs = Programs(self._programs.options, recorder.programs.device)
            slots = list(map(read_anywhere, operands))
            first = recorder.add(self._step, slots + seed_slots(self._step))
            tensors = compute_now(first, self._orders, self._programs)
        values = dict(zip(self._inputs, given))
        for node, fake, tensor in zip(self._form.computed, self._fakes, tensors):
            values[node] = (
                tensor.to(fake.device) if isinstance(fake, torch.Tensor) else tensor.item()
            )
        return [values[x] if isinstance(x, Node) else x for x in self._results]
