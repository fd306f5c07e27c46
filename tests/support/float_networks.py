"""Small float networks with an open batch size, for the quantizer."""

import numpy as np

from xlapy.importers.model import Input, Model, Signature
from xlapy.ir import F32, Builder, Location, ops
from xlapy.text.syntax import OpenTensorType


class Network(Builder):
    """Its weights are the same whenever it is built."""

    def __init__(self):
        super().__init__()
        self.random = np.random.default_rng(0)

    def weights(self, *shape, gain=1.0):
        size = gain / np.sqrt(np.prod(shape[:-1]))
        return self.constant(self.random.normal(0, size, shape), F32)

    def bias(self, x):
        return self.add(x, self.broadcast_to(self.weights(x.shape[-1], gain=0.3), x.shape))

    def dense(self, x, width, name=""):
        self.location = Location("network", name=name)
        y = self.matmul(x, self.weights(x.shape[-1], width))
        self.location = None
        return self.bias(y)

    def convolve(self, x, width, groups=1, stride=1, spread=1):
        layout, ones = ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2)), (1, 1)
        window = [stride] * 2, ones, ones, [spread] * 2, ones, (0, 0)
        kernel = self.weights(3, 3, x.shape[3] // groups, width)
        return self.bias(self.apply(ops.Convolution(*window, *layout, groups, 1, F32), x, kernel))

    def pool(self, x, combiner, initial):
        scalar, window, edge = x.type.with_shape(()), (1, 3, 3, 1), (0, 1, 1, 0)
        body = Builder.trace([scalar] * 2, lambda build, *pair: build.apply(combiner, *pair))
        op = ops.ReduceWindow(window, (1, 2, 2, 1), [1] * 4, [1] * 4, edge, edge, body)
        return self.apply(op, x, self.constant(initial, F32))


def model_of(body, *row_shape):
    def build(types, _):
        net = Network()
        return net.module(body(net, net.parameter(types[0], "x")))

    inputs = (Input("x", OpenTensorType((None, *row_shape), F32)),)
    return Model("network", Signature(inputs, (OpenTensorType(None, F32),)), build)


def rows_for(model, count=32, seed=1):
    shape = (count, *model.signature.inputs[0].type.shape[1:])
    return np.random.default_rng(seed).normal(0.3, 1, shape).astype(np.float32)


def _perceptron(net, x):
    return net.dense(net.maximum(net.dense(x, 24, "hidden"), 0), 6, "last")


def _residual(net, x):
    x = net.pool(net.maximum(net.convolve(x, 8), 0), ops.Maximum(), -np.inf)
    y = net.apply(ops.Clamp(), *net.alike(0, net.convolve(x, 8, groups=8), 1.5))
    x = net.maximum(net.add(net.convolve(y, 8), x), 0)
    x = net.subtract(net.convolve(x, 8, stride=2), net.convolve(x, 8, stride=2))
    return net.dense(net.divide(net.reduce_sum(x, (1, 2)), 4), 6)


def _branching(net, x):
    a = net.convolve(x, 4, spread=2)
    b = net.subtract(2, net.multiply(net.minimum(net.convolve(a, 4), 1), 3))
    x = net.concatenate([net.multiply(a, b), a], 3)
    x = net.pad(net.pool(x, ops.Add(), 0), 0, (0, 1, 0, 0), (0, 0, 1, 0))
    x = net.slice_axis(net.transpose(x, (0, 3, 1, 2)), 1, 2, 8)
    return net.dense(net.reshape(x, (x.shape[0], x.type.size // x.shape[0])), 6)


def _attention(net, x):
    heads = ops.DotGeneral((), (), [2], [0], F32)
    query, key = (net.apply(heads, x, net.weights(8, 2, 4, gain=1.5)) for _ in range(2))
    scores = net.apply(ops.DotGeneral((0, 2), (0, 2), [3], [3], F32), query, key)
    shares = net.apply(ops.Softmax(3), net.multiply(scores, 0.5))
    mixed = net.apply(ops.DotGeneral([0], [0], [3], [1], F32), shares, net.dense(x, 8))
    return net.apply(ops.DotGeneral((), (), [1], [3], F32), net.weights(3, 8), mixed)


NETWORKS = {
    "perceptron": model_of(_perceptron, 16),
    "residual": model_of(_residual, 8, 8, 3),
    "branching": model_of(_branching, 4, 4, 3),
    "attention": model_of(_attention, 5, 8),
}
