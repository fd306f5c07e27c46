"""Stands in for your graph compiler and your driver."""

from collections.abc import Sequence

import numpy as np
from attrs import frozen

from xlapy.backend import HostBuffer, RejectedError
from xlapy.ir import Array, Function, Op, TensorType, ops

from .kernels import run_kernel

MAX_LAYERS = 10_000


@frozen
class Layer:
    """Tensors are numbered: the network's inputs, and then the result of each layer."""

    op: Op
    inputs: tuple[int, ...]
    type: TensorType


@frozen
class Network:
    inputs: tuple[TensorType, ...]
    layers: tuple[Layer, ...]
    outputs: tuple[int, ...]


def compile_network(function: Function) -> Network:
    """Translate the graph into your own format here, and call your compiler on that."""
    if len(function.nodes) > MAX_LAYERS:
        # xlapy then tries smaller partitions, and falls back for any node that fails alone.
        raise RejectedError(f"a network has at most {MAX_LAYERS} layers")
    numbers = {value: number for number, value in enumerate(function.parameters)}
    layers = []
    for node in function.nodes:
        inputs = tuple(numbers[operand] for operand in node.operands)
        if isinstance(node.op, ops.OptimizationBarrier):
            numbers.update(zip(node.results, inputs))
        else:
            numbers[node.result] = len(function.parameters) + len(layers)
            layers.append(Layer(node.op, inputs, node.type))
    outputs = tuple(numbers[result] for result in function.results)
    return Network(tuple(each.type for each in function.parameters), tuple(layers), outputs)


def run_network(
    network: Network, inputs: Sequence[HostBuffer], outputs: Sequence[HostBuffer]
) -> None:
    tensors = [buffer.view(type_) for buffer, type_ in zip(inputs, network.inputs)]
    with np.errstate(all="ignore"):
        for layer in network.layers:
            tensors.append(np.asarray(run_layer(layer, *[tensors[at] for at in layer.inputs])))
    for buffer, number in zip(outputs, network.outputs):
        buffer.write(TensorType.of(tensors[number]), tensors[number])


def run_layer(layer: Layer, *inputs: Array) -> Array:
    # Every backend gets `Constant`, `Reinterpret` and `OptimizationBarrier`.
    match layer.op:
        case ops.Constant(value=value):
            return value
        case ops.Reinterpret():
            return np.frombuffer(inputs[0].tobytes(), layer.type.dtype).reshape(layer.type.shape)
        case ops.Softmax(axis=axis):
            x = inputs[0].astype(np.float64)
            weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
            return (weights / weights.sum(axis, keepdims=True)).astype(layer.type.dtype)
        case ops.Put():
            return run_kernel(layer.op, inputs[0].copy(), *inputs[1:])
    return run_kernel(layer.op, *inputs)
