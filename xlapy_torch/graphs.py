"""One graph of `torch.compile`, as a function of PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule, Node

from xlapy import CompiledModel
from xlapy.errors import UnsupportedError
from xlapy.importers.aten.translation import Translator, model_from, refuse_unsupported
from xlapy.importers.tracing.tensor import Tensor
from xlapy.ir import Array
from xlapy.runtime.device import Device, shared_device
from xlapy_torch.boundary import Boundary, on_host, on_same_device
from xlapy_torch.fallback import HostOps, warn_of_fallback
from xlapy_torch.options import Options
from xlapy_torch.reporting import run_reported
from xlapy_torch.weights import Snapshot, snapshot_of

#: Weights that have changed are constants again after so many calls with no change. It doubles
#: each time, so that a loop of training and evaluation does not compile in each round.
_FIRST_PATIENCE = 100


class CompiledGraph:
    """Its weights are compiled in until one changes. Then another program takes them as inputs."""

    def __init__(
        self,
        graph: GraphModule,
        options: Options,
        name: str,
        visible_count: int,
        steady: Collection[int],
    ) -> None:
        """`steady` are the positions of the arguments that are worth compiling in."""
        # AOTAutograd then passes one list, and holds no other reference to what is in it. The
        # backward graph is wrapped, and the wrapper copies only the instance's attributes.
        self._boxed_call = True
        if not options.allows_fallback:
            refuse_unsupported(graph, name)
        self._graph, self._options, self._name = graph, options, name
        self._boundary = boundary = Boundary(graph, visible_count)
        self._steady = {boundary.arguments[at] for at in steady}.intersection(boundary.read)
        #: The program that has weights compiled in, and the value of each that it has.
        self._frozen: tuple[CompiledModel, dict[Node, Snapshot]] | None = None
        self._latest: dict[Node, Snapshot] = {}
        self._unchanged_calls, self._patience = 0, 0
        self._runs_in_pytorch = False

    def __call__(self, given: list[Any]) -> Sequence[Any]:
        if not self._runs_in_pytorch:
            try:
                return self._run(given)
            except UnsupportedError as error:
                if not self._options.allows_fallback:
                    raise
                reason = str(error).removeprefix(f"{self._name}: ")
                warn_of_fallback(f"all of {self._name}", "", reason)
                self._runs_in_pytorch = True
        return self._graph(*given)  # type: ignore[no-any-return]

    def _run(self, given: list[Any]) -> list[Any]:
        boundary = self._boundary
        values = boundary.bind(given)
        laid = {node: boundary.laid_out(node, values[node]) for node in boundary.read}
        program, constants = self._program(laid)
        arrays = [self._array(x, laid[x], values[x]) for x in laid if x not in constants]
        as_tensor = on_same_device if any(map(self._device.holds, laid.values())) else on_host
        return boundary.results(values, run_reported(program, arrays), as_tensor)

    @cached_property
    def _device(self) -> Device:
        return shared_device(self._options.backend)

    def _array(self, node: Node, laid: Any, given: Any) -> Any:
        if self._device.holds(laid):
            return self._boundary.in_place(node, laid)
        may_upload = not self._device.host_memory
        is_weight = may_upload and (isinstance(given, torch.nn.Parameter) or node in self._steady)
        if is_weight and laid.ndim and (snapshot := snapshot_of(laid)):
            return snapshot.on(self._device, laid)
        return self._boundary.array(node, laid)

    def _program(self, laid: Mapping[Node, Any]) -> tuple[CompiledModel, Collection[Node]]:
        """The one for this call, and the arguments that it does not take."""

        def look(weight: torch.Tensor) -> Snapshot | None:
            # Reading a weight where it lies costs less than comparing it.
            is_readable = bool(self._device.host_memory) or self._device.holds(weight)
            return snapshot_of(weight, only_watched=is_readable)

        current = {x: found for x in laid if x in self._steady and (found := look(laid[x]))}
        if (frozen := self._frozen) and frozen[1] == current:
            return frozen
        self._frozen = None
        self._unchanged_calls = self._unchanged_calls + 1 if current == self._latest else 0
        self._latest = current
        if not current or self._unchanged_calls < self._patience:
            return self._general, ()
        self._patience = max(2 * self._patience, _FIRST_PATIENCE)
        constants = {node: snapshot.held(laid[node]) for node, snapshot in current.items()}
        frozen = self._frozen = self._compile(constants), current
        return frozen

    @cached_property
    def _general(self) -> CompiledModel:
        return self._compile({})

    def _compile(self, constants: Mapping[Node, Array]) -> CompiledModel:
        boundary, host = self._boundary, HostOps()
        taken = [node for node in boundary.read if node not in constants]

        def body(translator: Translator, *tensors: Tensor) -> list[Any]:
            held = {node: translator.tensor(array) for node, array in constants.items()}
            return boundary.translate(translator, held | dict(zip(taken, tensors)))

        fallback = host if self._options.allows_fallback else None
        model = model_from(self._name, boundary.signature(taken), body, fallback)
        return self._options.compile(model, custom_calls=host.custom_calls, lazy=True)
