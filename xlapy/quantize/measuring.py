"""Measures a quantized model against the float one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from xlapy.importers.model import Model
from xlapy.ir import F32, Array, Builder, Function, QuantizedType, Value, ops
from xlapy.quantize.conversion import Conversion
from xlapy.quantize.products import Layer
from xlapy.quantize.recording import observe
from xlapy.quantize.report import LayerReport, OutputError, QuantizeReport, relative

#: A multiplier and a shift, as a kernel holds them.
_RESCALE_BYTES = 8


def weight_bytes(function: Function) -> int:
    total = 0
    for node in function.walk():
        if isinstance(node.op, ops.Constant):
            total += node.type.nbytes
        elif isinstance(node.op, ops.Rescale):
            total += _RESCALE_BYTES * len(node.op.multipliers)
        elif isinstance(node.op, ops.Quantized) and node.op.rescale:
            total += _RESCALE_BYTES * len(node.op.rescale.multipliers)
        elif isinstance(node.op, ops.UniformDequantize):
            total += F32.itemsize * len(node.op.quantized.scales)
    return total


def measure(
    model: Model,
    convert: Callable[[Function], Conversion],
    sample: Conversion,
    batches: Sequence[Sequence[Array]],
) -> QuantizeReport:
    """`sample` is the conversion for the first batch, and the others must have its shapes."""
    count, squares = len(sample.original.results), np.zeros((len(sample.layers), 2))
    pairs: list[list[Array]] = [[] for _ in range(2 * count)]
    for _, results in observe(model, batches, lambda function: (_compared(convert(function)), ())):
        for values, result in zip(pairs, results):
            values.append(result.real.astype(np.float64).reshape(-1))
        squares += np.reshape(results[2 * count :], squares.shape)
    layers = []
    for (node, layer), sums in zip(sample.layers.items(), squares):
        reason = layer if isinstance(layer, str) else ""
        error = relative(*sums) if batches and not reason else None
        layers.append(LayerReport(sample.names[node], node.op.name, reason, error))
    names = model.signature.output_names
    outputs = [
        _output_error(names[index] if len(names) == count else str(index), pairs[index::count])
        for index in range(count if batches else 0)
    ]
    sizes = weight_bytes(sample.original), weight_bytes(sample.function)
    return QuantizeReport(*sizes, tuple(layers), tuple(outputs))


def _output_error(name: str, pair: Sequence[Sequence[Array]]) -> OutputError:
    expected, actual = map(np.concatenate, pair)
    # An infinite mask or a NaN that both models give is no error.
    counted = np.isfinite(expected) | ((actual != expected) & ~np.isnan(expected))
    expected, actual = expected[counted], actual[counted]
    with np.errstate(all="ignore"):
        error, lengths = actual - expected, np.linalg.norm(expected) * np.linalg.norm(actual)
        cosine = expected @ actual / lengths if lengths else float(not error.any())
    worst = float(np.abs(error).max(initial=0))
    return OutputError(name, float(cosine), worst, relative(error @ error, expected @ expected))


def _compared(conversion: Conversion) -> Function:
    """Gives the float outputs, the quantized ones, and each layer's squared error and size.

    A layer is fed the float model's values, so that it is not blamed for errors made before it.
    """
    original = conversion.original
    build = Builder(original.name)
    build.parameters, build.nodes = list(original.parameters), list(original.nodes)
    results = [*original.results, *build.inline(conversion.function, *original.parameters)]
    for node, layer in conversion.layers.items():
        if not isinstance(layer, Layer):
            results += [build.constant(0, F32)] * 2
            continue
        factors = [_rounded(build, *pair) for pair in zip(node.operands, layer.factors)]
        exact = build.convert(node.result, F32)
        error = build.subtract(build.convert(build.apply(node.op, *factors), F32), exact)
        axes = range(exact.type.rank)
        results += [build.reduce_sum(build.multiply(each, each), axes) for each in (error, exact)]
    return build.finish(*results)


def _rounded(build: Builder, value: Value, quantized: QuantizedType) -> Value:
    stored = build.apply(ops.UniformQuantize(quantized), build.convert(value, F32))
    return build.convert(build.apply(ops.UniformDequantize(quantized), stored), value.element)
