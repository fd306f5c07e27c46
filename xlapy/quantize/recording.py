"""Runs a float model on sample data, and records what its values are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from attrs import evolve

from xlapy.errors import XlapyError
from xlapy.importers.model import Model
from xlapy.ir import Array, Function, Value
from xlapy.passes import optimize
from xlapy.quantize.histogram import Histogram
from xlapy.quantize.keys import VIEWS, is_float, value_keys
from xlapy.quantize.profile import Profile
from xlapy.quantize.samples import Data, Samples, is_served, specialize_for, static_for
from xlapy.runtime import CompiledModel, compile
from xlapy.runtime.api import as_model

T = TypeVar("T")

#: A batch is as large as keeps all the values of the model within this many bytes.
_BATCH_BYTES = 1 << 27
_MAX_BATCH = 512


def record_profile(model: Any, data: Data, *, batch_size: int | None = None) -> Profile:
    """`batch_size` matters only for speed and memory, and only if the model leaves it open."""
    model = as_model(model)
    samples = Samples.of(model.signature, data)
    if batch_size is not None and batch_size < 1:
        raise XlapyError(f"the batch size must be at least 1, not {batch_size}")
    histograms: dict[str, Histogram] = {}
    batches = samples.batches(batch_size or affordable_batch(model, samples))
    for keys, arrays in observe(model, batches, _every_value):
        for key, array in zip(keys, arrays):
            seen = Histogram.of(array)
            histograms[key] = histograms[key] + seen if key in histograms else seen
    return Profile({key: each.trimmed() for key, each in histograms.items()})


def affordable_batch(model: Model, samples: Samples) -> int:
    function = optimize(specialize_for(model, next(samples.batches(1))).main)
    row_bytes = sum(value.type.nbytes for value in _every_value(function)[0].results)
    return min(max(_BATCH_BYTES // max(row_bytes, 1), 1), _MAX_BATCH)


def observe(
    model: Model,
    batches: Iterable[Sequence[Array]],
    instrument: Callable[[Function], tuple[Function, T]],
) -> Iterator[tuple[T, list[Array]]]:
    """For each batch: what `instrument` said of the optimised graph, and its function's results."""
    current: tuple[Callable[[Sequence[Array]], bool], CompiledModel, T] | None = None
    for batch in batches:
        if current is None or not current[0](batch):
            function, notes = instrument(optimize(specialize_for(model, batch).main))
            current = partial(is_served, batch, static_for(model, batch)), compile(function), notes
        yield current[2], [np.asarray(each) for each in current[1](*batch)]


def _every_value(function: Function) -> tuple[Function, list[str]]:
    keys = value_keys(function)
    values: list[Value] = [x for x in keys if is_float(x) and not isinstance(x.op, VIEWS)]
    return evolve(function, results=tuple(values)), [keys[value] for value in values]
