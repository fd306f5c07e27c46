"""A few sizes for an open dimension. Inputs are padded up to one, and outputs trimmed back."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from attrs import field, frozen

from xlapy.backend.errors import suggest
from xlapy.errors import LimitError, XlapyError
from xlapy.importers.model import Model, Signature
from xlapy.importers.trace import Place
from xlapy.ir import Array, TensorType, Type
from xlapy.runtime.arguments import InputError, as_array
from xlapy.text.syntax import OpenTensorType

Trim: TypeAlias = Callable[[Sequence[Any]], tuple[Any, ...]]

MAX_COMBINATIONS = 1024


@frozen
class Dimension:
    name: str
    #: In rising order.
    sizes: tuple[int, ...]
    inputs: tuple[Place, ...]
    outputs: tuple[Place, ...] = ()
    #: Pad with copies of the first row, which pass any run-time check that the real rows pass.
    repeats_a_row: bool = field(default=False, kw_only=True)


@frozen(eq=False)
class Buckets:
    dimensions: tuple[Dimension, ...]
    #: By the position of the input. One with no entry is never padded.
    padding: Mapping[int, Array]

    @property
    def sizes(self) -> dict[Place, tuple[int, ...]]:
        return {place: each.sizes for each in self.dimensions for place in each.inputs}

    @property
    def count(self) -> int:
        return math.prod(len(each.sizes) for each in self.dimensions)

    def pad(self, arrays: Sequence[Any]) -> tuple[list[Any], Trim]:
        """The inputs, in order, grown to the nearest bucket; and what cuts the outputs back.

        A dimension that is past its largest bucket, or that lacks a padding value, is left alone.
        """
        padded, cuts = list(arrays), list[tuple[Place, int]]()
        for dimension, size, bucket in self._growth(arrays):
            for index, axis in dimension.inputs:
                array = np.asarray(padded[index])
                repeats = dimension.repeats_a_row and size
                fill = array.take([0], axis) if repeats else self.padding[index]
                padded[index] = _grown(array, axis, bucket, fill)
            cuts += ((place, size) for place in dimension.outputs)

        def trim(outputs: Sequence[Any]) -> tuple[Any, ...]:
            trimmed = list(outputs)
            for (index, axis), size in cuts:
                trimmed[index] = np.asarray(trimmed[index])[(slice(None),) * axis + (slice(size),)]
            return tuple(trimmed)

        return padded, trim

    def padded_types(self, types: Sequence[Any]) -> tuple[Type, ...]:
        """The types that `pad` gives for inputs of these."""
        padded = list(types)
        for dimension, _, bucket in self._growth(types):
            for index, axis in dimension.inputs:
                shape = padded[index].shape
                padded[index] = padded[index].with_shape(
                    (*shape[:axis], bucket, *shape[axis + 1 :])
                )
        return tuple(padded)

    def _growth(self, inputs: Sequence[Any]) -> Iterator[tuple[Dimension, int, int]]:
        """Each dimension that must grow, from what size and to what."""
        for dimension in self.dimensions:
            given = {inputs[index].shape[axis] for index, axis in dimension.inputs}
            if len(given) > 1:
                raise InputError(f"the inputs disagree on {dimension.name}: {sorted(given)}")
            (size,) = given
            bucket = next((each for each in dimension.sizes if each >= size), size)
            if bucket > size and self.can_pad(dimension):
                yield dimension, size, bucket

    def can_pad(self, dimension: Dimension) -> bool:
        return all(index in self.padding for index, _ in dimension.inputs)

    def left_open(self, signature: Signature) -> list[str]:
        """The open dimensions that have no buckets."""
        named = _open_dimensions(signature).items()
        return [name for name, places in named if not self.sizes.keys() >= set(places)]

    def combinations(self, signature: Signature) -> list[tuple[Type, ...]]:
        """The input types of every bucket."""
        choices = itertools.product(*[each.sizes for each in self.dimensions])
        return [self.types(signature, sizes) for sizes in choices]

    def types(self, signature: Signature, sizes: Sequence[int]) -> tuple[Type, ...]:
        """For one size of each dimension. Any other open dimension gets 1."""
        chosen = {x: size for each, size in zip(self.dimensions, sizes) for x in each.inputs}
        types = []
        for index, each in enumerate(signature.inputs):
            if isinstance(type_ := each.type, OpenTensorType) and type_.shape is not None:
                known = (1 if size is None else size for size in type_.shape)
                shape = [chosen.get((index, axis), size) for axis, size in enumerate(known)]
                type_ = TensorType(shape, type_.element)
            if not isinstance(type_, Type):
                which = signature.describe_input(index)
                raise XlapyError(f"buckets need inputs of known rank, and {which} is {type_}")
            types.append(type_)
        return tuple(types)

    def __str__(self) -> str:
        return "; ".join(
            f"{each.name} {'up to' if self.can_pad(each) else 'with no padding declared, exactly'} "
            + ", ".join(map(str, each.sizes))
            for each in self.dimensions
        )


def _grown(array: Array, axis: int, size: int, fill: Array) -> Array:
    grown = np.full((*array.shape[:axis], size, *array.shape[axis + 1 :]), fill, array.dtype)
    grown[tuple(map(slice, array.shape))] = array
    return grown


def make_buckets(model: Model, sizes: Mapping[str, Iterable[int]], padding: Any) -> Buckets:
    """See `xlapy.compile`."""
    signature = model.signature
    dimensions = [Dimension(x, _sizes(x, sizes[x]), _places(signature, x)) for x in sizes]
    places = [place for each in dimensions for place in each.inputs]
    if len(set(places)) < len(places):
        raise XlapyError(f"two of the dimensions {', '.join(sizes)} name the same axis")
    if not isinstance(padding, Mapping):
        padding = {} if padding is None else {index: padding for index, _ in places}
    fills = dict(_fill(signature, name, value) for name, value in padding.items())
    buckets = Buckets(tuple(dimensions), fills)
    if buckets.count > MAX_COMBINATIONS:
        raise LimitError(
            f"the buckets make {buckets.count} shapes; the limit is {MAX_COMBINATIONS}"
        )
    return buckets


def _sizes(name: str, given: Iterable[int]) -> tuple[int, ...]:
    try:
        sizes = sorted(set(map(operator.index, given)))
    except TypeError:
        sizes = []
    if not sizes or sizes[0] < 1:
        raise XlapyError(f"the buckets of {name} must be a list of sizes from 1 up, not {given!r}")
    return tuple(sizes)


def _open_dimensions(signature: Signature) -> dict[str, list[Place]]:
    """By the model's own name for each, or else as INPUT:AXIS."""
    found: dict[str, list[Place]] = {}
    for index, each in enumerate(signature.inputs):
        shape = each.type.shape if isinstance(each.type, OpenTensorType) else None
        names = dict(enumerate(each.dimension_names))
        for axis in (axis for axis, size in enumerate(shape or ()) if size is None):
            name = names.get(axis) or f"{each.name or index}:{axis}"
            found.setdefault(name, []).append((index, axis))
    return found


def _places(signature: Signature, name: str) -> tuple[Place, ...]:
    if not (named := _open_dimensions(signature)):
        raise XlapyError(f"{name!r} cannot have buckets: the model's sizes are all fixed")
    known = dict(named)
    for index, axis in itertools.chain(*named.values()):
        for spelling in (signature.inputs[index].name, index):
            known.setdefault(f"{spelling}:{axis}", [(index, axis)])
    parts = [name] if name in known else str(name).split("+")
    for part in parts:
        if part not in known:
            raise XlapyError(f"the model has no open dimension {part!r}: {suggest(part, named)}")
    return tuple(place for part in parts for place in known[part])


def _fill(signature: Signature, name: str | int, value: Any) -> tuple[int, Array]:
    named = {each.name or str(index): index for index, each in enumerate(signature.inputs)}
    known = {str(index): index for index in range(len(signature.inputs))} | named
    if (index := known.get(str(name))) is None:
        raise XlapyError(f"the model has no input {name!r} to pad: {suggest(str(name), named)}")
    subject, type_ = signature.describe_input(index), signature.inputs[index].type
    if not isinstance(type_, TensorType | OpenTensorType) or np.ndim(value):
        raise XlapyError(f"padding is one number for a tensor, not {value!r} for {subject}")
    number = np.asarray(value).item()
    try:
        is_truth = type_.element.is_bool and number in (0, 1)
        return index, as_array(bool(number) if is_truth else number, type_.element)
    except InputError as error:
        raise XlapyError(f"the padding of {subject} must be {type_.element}, {error}") from None
