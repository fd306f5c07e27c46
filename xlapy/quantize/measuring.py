"""Measures a quantized model against the float one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from attrs import define

from xlapy.importers.model import Model
from xlapy.ir import F32, Array, Builder, Function, QuantizedType, Value, element_type, ops
from xlapy.quantize.conversion import Conversion
from xlapy.quantize.products import Layer
from xlapy.quantize.recording import observe
from xlapy.quantize.report import LayerReport, OutputError, QuantizeReport, relative
from xlapy.runtime import compile

#: A multiplier and a shift, as a kernel holds them.
_RESCALE_BYTES = 8
#: A language model's scores would take gigabytes in f64.
_TALLIED_AT_ONCE = 1 << 22


def weight_bytes(function: Function) -> int:
    """Equal constants count once, as they are held once."""
    constants = {node.op for node in function.walk() if isinstance(node.op, ops.Constant)}
    total = sum(each.value.nbytes for each in constants)
    for node in function.walk():
        if isinstance(node.op, ops.Rescale):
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
    tallies = [_Tally() for _ in range(count if batches else 0)]
    for _, results in observe(model, batches, lambda function: (_compared(convert(function)), ())):
        for tally, expected, actual in zip(tallies, results, results[count:]):
            tally.add(expected, actual)
        squares += np.reshape(results[2 * count :], squares.shape)
    layers = []
    for (node, layer), sums in zip(sample.layers.items(), squares):
        reason = layer if isinstance(layer, str) else ""
        error = relative(*sums) if batches and not reason else None
        layers.append(LayerReport(sample.names[node], node.op.name, reason, error))
    sizes = weight_bytes(sample.original), weight_bytes(sample.function)
    return QuantizeReport(*sizes, tuple(layers), _named(model, tallies))


def compare_outputs(
    model: Model, quantized: Model, batches: Sequence[Sequence[Array]]
) -> tuple[OutputError, ...]:
    tallies: list[_Tally] = []
    runs = [compile(model), compile(quantized)] if batches else []
    for batch in batches:
        pairs = list(zip(*[_tensors(run(*batch)) for run in runs]))
        tallies = tallies or [_Tally() for _ in pairs]
        for tally, pair in zip(tallies, pairs):
            tally.add(*pair)
    return _named(model, tallies)


def _tensors(outputs: tuple[Any, ...]) -> Iterator[Array]:
    for each in outputs:
        if each is not None:
            yield from _tensors(each) if isinstance(each, tuple) else [np.asarray(each)]


def _named(model: Model, tallies: Sequence[_Tally]) -> tuple[OutputError, ...]:
    names = model.signature.output_names
    chosen = names if len(names) == len(tallies) else map(str, range(len(tallies)))
    return tuple(tally.error(name) for name, tally in zip(chosen, tallies))


@define
class _Tally:
    """Running sums over one output of the float model and of the quantized one."""

    float_squares: float = 0.0
    quantized_squares: float = 0.0
    error_squares: float = 0.0
    products: float = 0.0
    worst: float = 0.0
    rows: int = 0
    agreeing: int = 0

    def add(self, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape:
            # Its size comes from data, so no element is known to stand for another.
            self.error_squares = self.worst = math.inf
            self.products = math.nan
            return
        if expected.size > _TALLIED_AT_ONCE and expected.ndim > 1 and len(expected) > 1:
            for halves in zip(np.array_split(expected, 2), np.array_split(actual, 2)):
                self.add(*halves)
            return
        # More axes would be an image or a key-value cache.
        are_scores = element_type(expected.dtype).is_float and expected.ndim in (2, 3)
        expected, actual = (each.real.astype(np.float64) for each in (expected, actual))
        if are_scores and expected.shape[-1] > 1:
            # To pick any of several equal best scores is to agree.
            picked = np.take_along_axis(expected, actual.argmax(-1)[..., None], -1)[..., 0]
            self.rows += picked.size
            self.agreeing += int(np.sum(~(picked < expected.max(-1))))
        # An infinite mask or a NaN that both models give is no error.
        counted = np.isfinite(expected) | ((actual != expected) & ~np.isnan(expected))
        expected, actual = expected[counted], actual[counted]
        with np.errstate(all="ignore"):
            error = actual - expected
            self.float_squares += float(expected @ expected)
            self.quantized_squares += float(actual @ actual)
            self.error_squares += float(error @ error)
            self.products += float(expected @ actual)
        self.worst = float(np.abs(error).max(initial=self.worst))

    def error(self, name: str) -> OutputError:
        lengths = math.sqrt(self.float_squares) * math.sqrt(self.quantized_squares)
        return OutputError(
            name,
            self.products / lengths if lengths else float(not self.error_squares),
            self.worst,
            relative(self.error_squares, self.float_squares),
            top1_agreement=self.agreeing / self.rows if self.rows else None,
            top1_rows=self.rows,
        )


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
