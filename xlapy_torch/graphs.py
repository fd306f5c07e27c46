"""One graph of `torch.compile`, as a function of PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xlapy import CompiledModel
from xlapy.errors import UnsupportedError
from xlapy.importers.aten.elements import array_of, tensor_of
from xlapy.importers.aten.translation import (
    Translator,
    declared_type,
    input_for,
    model_from,
    placeholders,
    refuse_unsupported,
    results_of,
)
from xlapy.importers.model import Input, Signature
from xlapy.importers.tracing.tensor import Tensor
from xlapy.ir import BOOL, F32, Array, TensorType
from xlapy.runtime.device import Device, shared_device
from xlapy.text.syntax import OpenTensorType
from xlapy_torch.fallback import HostOps, warn_of_fallback
from xlapy_torch.layouts import inverse, memory_order
from xlapy_torch.options import Options
from xlapy_torch.reporting import run_reported
from xlapy_torch.weights import Snapshot, snapshot_of

#: Weights that have changed are constants again after so many calls with no change. It doubles
#: each time, so that a loop of training and evaluation does not compile in each round.
_FIRST_PATIENCE = 100


class CompiledGraph:
    """Its weights are compiled in until one changes. Then another program takes them as inputs."""

    def __init__(
        self, graph: GraphModule, options: Options, name: str, steady: Collection[int] = ()
    ) -> None:
        """`steady` are the positions of the arguments that are worth compiling in."""
        # AOTAutograd then passes one list, and holds no other reference to what is in it. The
        # backward graph is wrapped, and the wrapper copies only the instance's attributes.
        self._boxed_call = True
        if not options.allows_fallback:
            refuse_unsupported(graph, name)
        self._graph, self._options, self._name, self._steady = graph, options, name, steady
        self._inputs, self._results = placeholders(graph), results_of(graph)
        made = (x for x in self._results if isinstance(x, Node) and x.op != "placeholder")
        self._computed = list(dict.fromkeys(made))
        self._orders = {x: memory_order(x.meta["val"]) for x in (*self._inputs, *self._computed)}
        self._read = [at for at, node in enumerate(self._inputs) if _is_read(node)]
        self._lengths = _lengths(graph)
        self._narrowed = set(filter(_is_python_float, self._inputs))
        #: The program that has weights compiled in, and the value of each that it has.
        self._frozen: tuple[CompiledModel, dict[int, Snapshot]] | None = None
        self._latest: dict[int, Snapshot] = {}
        self._unchanged_calls, self._patience = 0, 0
        self._runs_in_pytorch = False

    def __call__(self, given: list[Any]) -> Sequence[Any]:
        if not self._runs_in_pytorch:
            try:
                return self._run(given)
            except UnsupportedError as error:
                if not self._options.allows_fallback:
                    raise
                warn_of_fallback("the whole graph", self._name, str(error))
                self._runs_in_pytorch = True
        return self._graph(*given)  # type: ignore[no-any-return]

    def _run(self, given: list[Any]) -> list[Any]:
        # The token of an op with effects is an empty tensor in the graph, but arrives as None.
        given = [torch.empty(0) if x is None else x for x in given]
        values = dict(zip(self._inputs, given))
        laid = {at: self._laid_out(at, given[at]) for at in self._read}
        program, constants = self._program(laid)
        arrays = [self._array(at, x, given[at]) for at, x in laid.items() if at not in constants]
        for node, output in zip(self._computed, run_reported(program, arrays)):
            fake, order = node.meta["val"], self._orders[node]
            if isinstance(fake, torch.Tensor):
                array = output.numpy()
                # A view that PyTorch knew to be one could not be written to under autograd.
                tensor = tensor_of(array.transpose(inverse(order)) if order else array)
                values[node] = tensor if fake.is_cpu else tensor.to(fake.device)
            else:
                values[node] = output.item()
        return [values[x] if isinstance(x, Node) else x for x in self._results]

    def _laid_out(self, at: int, value: Any) -> Any:
        order = self._orders[self._inputs[at]]
        return value.permute(order) if order else value

    @cached_property
    def _device(self) -> Device:
        return shared_device(self._options.backend)

    def _array(self, at: int, laid: Any, given: Any) -> Any:
        if self._inputs[at] in self._lengths:
            return np.empty((laid, 0), bool)
        if not isinstance(laid, torch.Tensor):
            return np.array(laid)
        if self._inputs[at] in self._narrowed:
            return array_of(laid.float())
        is_weight = isinstance(given, torch.nn.Parameter) or at in self._steady
        if is_weight and not self._device.host_memory and (snapshot := snapshot_of(laid)):
            return snapshot.on(self._device, laid)
        return array_of(laid)

    def _program(self, laid: Mapping[int, Any]) -> tuple[CompiledModel, Collection[int]]:
        """The one for this call, and the arguments that it does not take."""
        # In host memory, reading a weight where it lies costs less than comparing it.
        look = partial(snapshot_of, only_watched=bool(self._device.host_memory))
        current = {at: found for at in self._steady if at in laid and (found := look(laid[at]))}
        if (frozen := self._frozen) and frozen[1] == current:
            return frozen
        self._frozen = None
        self._unchanged_calls = self._unchanged_calls + 1 if current == self._latest else 0
        self._latest = current
        if not current or self._unchanged_calls < self._patience:
            return self._general, ()
        self._patience = max(2 * self._patience, _FIRST_PATIENCE)
        constants = {at: snapshot.held(laid[at]) for at, snapshot in current.items()}
        frozen = self._frozen = self._compile(constants), current
        return frozen

    @cached_property
    def _general(self) -> CompiledModel:
        return self._compile({})

    def _compile(self, constants: Mapping[int, Array]) -> CompiledModel:
        taken = [at for at in self._read if at not in constants]

        def body(translator: Translator, *tensors: Tensor) -> list[Any]:
            laid = {at: translator.tensor(array) for at, array in constants.items()}
            arguments = dict.fromkeys(self._inputs)
            for at, tensor in (*laid.items(), *zip(taken, tensors)):
                node, order = self._inputs[at], self._orders[self._inputs[at]]
                value = tensor.transpose(*inverse(order)) if order else tensor
                arguments[node] = value.shape[0] if node in self._lengths else value
            values = dict(zip(self._results, translator.run(self._graph, [*arguments.values()])))
            pairs = [(values[node], self._orders[node]) for node in self._computed]
            return [value.transpose(*order) if order else value for value, order in pairs]

        inputs = [self._input(self._inputs[at]) for at in taken]
        outputs = [declared_type(self._fake(node)) for node in self._computed]
        host = HostOps()
        fallback = host if self._options.allows_fallback else None
        model = model_from(self._name, Signature(tuple(inputs), tuple(outputs)), body, fallback)
        return self._options.compile(model, custom_calls=host.custom_calls, lazy=True)

    def _input(self, node: Node) -> Input:
        if node in self._narrowed:
            return Input(node.name, TensorType((), F32))
        if node not in self._lengths:
            return input_for(self._fake(node), node.name)
        names = str(node.meta["val"].node.expr), ""
        return Input(node.name, OpenTensorType((None, 0), BOOL), dimension_names=names)

    def _fake(self, node: Node) -> Any:
        fake, order = node.meta["val"], self._orders[node]
        return fake.permute(order) if order else fake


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
