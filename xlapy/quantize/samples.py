"""Checks calibration data against a model's inputs, and cuts it into batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from attrs import frozen

from xlapy.errors import XlapyError
from xlapy.importers.model import Model, Signature, static_inputs
from xlapy.ir import Array, Module, TensorType, element_type
from xlapy.ir.numerics import convert, widen
from xlapy.text.syntax import OpenTensorType

#: Arrays by input name, or in the order of the inputs, or the array of the only input.
Data: TypeAlias = Mapping[str, Any] | Sequence[Any] | Array


class CalibrationError(XlapyError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"the calibration data {problem}")


@frozen(eq=False)
class _Column:
    """All the samples of one input."""

    name: str
    rows: Array
    #: Whether each row is a whole input, rather than one index of its first axis.
    is_stack: bool
    #: How many rows the model takes at once, if that is fixed.
    rows_per_call: int | None

    @property
    def is_shared(self) -> bool:
        """Whether it is just one input, which can go with every batch of the others."""
        return len(self.rows) == self.rows_per_call


@frozen(eq=False)
class Samples:
    columns: tuple[_Column, ...]

    @staticmethod
    def of(signature: Signature, data: Data) -> Samples:
        names = [each.name or f"arg{index}" for index, each in enumerate(signature.inputs)]
        arrays = _in_order(names, data)
        types = [each.type for each in signature.inputs]
        samples = Samples(tuple(map(_column, names, types, arrays)))
        counts = {(len(x.rows), x.rows_per_call or samples.fixed_rows) for x in samples._varying}
        if len({-(-rows // (step or 1)) for rows, step in counts}) > 1:
            given = ", ".join(f"{each.name} has {len(each.rows)}" for each in samples._varying)
            raise CalibrationError(f"must have as many rows for each input, but {given}")
        return samples

    @property
    def _varying(self) -> list[_Column]:
        return [each for each in self.columns if not each.is_shared]

    @property
    def fixed_rows(self) -> int | None:
        """How many rows a call takes, unless the model leaves that open."""
        return next((each.rows_per_call for each in self._varying if each.rows_per_call), None)

    def batches(self, size: int) -> Iterator[tuple[Array, ...]]:
        """A batch that is short of a fixed size is filled from the first rows."""
        size, lead = self.fixed_rows or size, next(iter(self._varying), None)
        for index in range(-(-len(lead.rows) // (lead.rows_per_call or size)) if lead else 1):
            batch = []
            for each in self.columns:
                step = each.rows_per_call or size
                stop = (index + 1) * step
                stop = stop if each.rows_per_call or self.fixed_rows else min(stop, len(each.rows))
                rows = each.rows[np.arange(index * step, stop) % len(each.rows)]
                batch.append(rows.reshape(rows.shape[1:]) if each.is_stack else rows)
            yield tuple(batch)


def specialize_for(model: Model, batch: Sequence[Array]) -> Module:
    return model.specialize(list(map(TensorType.of, batch)), dict(enumerate(batch)))


def is_served(first: Sequence[Array], static: Sequence[int], batch: Sequence[Array]) -> bool:
    """Whether the module for `first`, which has these inputs compiled in, is right for `batch`."""
    are_alike = all(left.shape == right.shape for left, right in zip(first, batch))
    return are_alike and all(first[at].tobytes() == batch[at].tobytes() for at in static)


def static_for(model: Model, batch: Sequence[Array]) -> list[int]:
    return static_inputs(model, list(map(TensorType.of, batch)), dict(enumerate(batch)))


def _in_order(names: Sequence[str], data: Data) -> list[Array]:
    if not isinstance(data, Mapping):
        arrays = list(data) if isinstance(data, list | tuple) else [data]
        if len(arrays) != len(names):
            raise CalibrationError(f"has {len(arrays)} array(s) for {len(names)} input(s)")
        return list(map(np.asarray, arrays))
    # numpy.savez gives the second kind of name to arrays that have none.
    for spelling in (names, [f"arr_{index}" for index in range(len(names))]):
        if set(data) == set(spelling):
            return [np.asarray(data[name]) for name in spelling]
    given = ", ".join(map(repr, data)) or "no array"
    raise CalibrationError(f"holds {given}, but the inputs are {', '.join(map(repr, names))}")


def _column(name: str, type_: object, array: Array) -> _Column:
    if not isinstance(type_, TensorType | OpenTensorType):
        raise XlapyError(f"input {name} is {type_}, and only tensor inputs can be calibrated")
    shape = (None,) * array.ndim if type_.shape is None else type_.shape
    is_stack = array.ndim == len(shape) + 1 or not shape
    rows = array.reshape(1) if array.ndim == 0 and is_stack else array
    row_shape = shape if is_stack else shape[1:]
    fits = all(size in (None, given) for size, given in zip(row_shape, rows.shape[1:]))
    if not fits or rows.ndim != len(row_shape) + 1:
        raise CalibrationError(f"for {name} has the shape {array.shape}, not rows of {type_}")
    if not len(rows) or (not is_stack and shape[0] == 0):
        raise CalibrationError(f"for {name} has no rows: its shape is {array.shape}")
    return _Column(name, _as_input(name, rows, type_), is_stack, 1 if is_stack else shape[0])


def _as_input(name: str, rows: Array, type_: TensorType | OpenTensorType) -> Array:
    """Floats of any width will do for a float input, and integers for any that holds them."""
    if rows.dtype.kind in "OSUMm" or rows.dtype.type is np.void:
        raise CalibrationError(f"for {name} holds {rows.dtype}, not numbers")
    source, converted = element_type(rows.dtype), convert(rows, type_.element)
    if source.kind != type_.element.kind and not (source.is_integer and type_.element.is_integer):
        raise CalibrationError(f"for {name} holds {source}, but the input is {type_}")
    if source.is_integer and not np.array_equal(widen(converted), widen(rows)):
        raise CalibrationError(f"for {name} holds integers that do not fit {type_}")
    if source.is_float and (bad := ~np.isfinite(widen(converted))).any():
        row = int(np.argwhere(bad)[0][0])
        what = "NaN" if np.isnan(widen(converted[row : row + 1])).any() else "an infinity"
        raise CalibrationError(f"for {name} has {what} in row {row}")
    return converted
