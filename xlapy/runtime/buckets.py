"""The capacities that a user chooses for open dimensions, and padding by the user's own word."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
from attrs import evolve, field, frozen

from xlapy.backend.errors import suggest
from xlapy.compiler.program import CompiledProgram
from xlapy.errors import LimitError, XlapyError
from xlapy.importers.model import Model, Signature
from xlapy.importers.trace import Place, Request, SizeMismatchError, Trace
from xlapy.ir import Array, Node, Op, TensorType, Type, formulas, ops
from xlapy.passes.padding.extents import Extents
from xlapy.runtime.arguments import InputError, as_array
from xlapy.runtime.batchable import assumptions
from xlapy.runtime.capacities import axes_of
from xlapy.text.syntax import OpenTensorType

Trim: TypeAlias = Callable[[Sequence[Any]], tuple[Any, ...]]

MAX_COMBINATIONS = 1024
#: In place of a dimension's name: every size that comes from data and has no bound.
FROM_DATA = "from_data"
#: The most traces that may go into learning how to trim a dimension's outputs.
_MAX_TRACES = 1024


@frozen
class Dimension:
    name: str
    #: In rising order.
    sizes: tuple[int, ...]
    inputs: tuple[Place, ...]
    #: The output axes that have its size. They are known only if it has a padding value.
    outputs: tuple[Place, ...] = ()
    #: In a file with no masks: pad with copies of the first row, which fail no run-time check.
    repeats_a_row: bool = field(default=False, kw_only=True)
    why_not_trimmed: str = field(default="", kw_only=True)


@frozen(eq=False)
class Buckets:
    dimensions: tuple[Dimension, ...]
    #: By the position of the input. One with no entry is never padded.
    padding: Mapping[int, Array]
    #: The least capacity of each size from data, or 0 to leave that to xlapy.
    data_capacity: int = field(default=0, kw_only=True)

    @property
    def repeated(self) -> frozenset[Place]:
        return frozenset(x for each in self.dimensions if each.repeats_a_row for x in each.inputs)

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
            if dimension.why_not_trimmed:
                raise XlapyError(f"cannot pad {dimension.name}: {dimension.why_not_trimmed}")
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

    def types(
        self, signature: Signature, sizes: Sequence[int], others: int = 1
    ) -> tuple[Type, ...]:
        """For one size of each dimension, and one for any other open axis."""
        chosen = {x: size for each, size in zip(self.dimensions, sizes) for x in each.inputs}
        types = []
        for index, each in enumerate(signature.inputs):
            if isinstance(type_ := each.type, OpenTensorType) and type_.shape is not None:
                shape = [
                    chosen.get((index, axis), others) if size is None else size
                    for axis, size in enumerate(type_.shape)
                ]
                type_ = TensorType(shape, type_.element)
            if not isinstance(type_, Type):
                which = signature.describe_input(index)
                raise XlapyError(f"buckets need inputs of known rank, and {which} is {type_}")
            types.append(type_)
        return tuple(types)

    def __str__(self) -> str:
        listed = [(each.name, each.sizes) for each in self.dimensions]
        listed += [(FROM_DATA, (self.data_capacity,))] if self.data_capacity else []
        return "; ".join(f"{name} up to {', '.join(map(str, sizes))}" for name, sizes in listed)


def _grown(array: Array, axis: int, size: int, fill: Array) -> Array:
    grown = np.full((*array.shape[:axis], size, *array.shape[axis + 1 :]), fill, array.dtype)
    grown[tuple(map(slice, array.shape))] = array
    return grown


def make_buckets(model: Model, sizes: Mapping[str, Iterable[int]], padding: Any) -> Buckets:
    """See `xlapy.compile`."""
    signature, data_capacity = model.signature, 0
    if FROM_DATA in sizes and FROM_DATA not in _open_dimensions(signature):
        data_capacity = _sizes(FROM_DATA, sizes[FROM_DATA])[-1]
        sizes = {name: each for name, each in sizes.items() if name != FROM_DATA}
    dimensions = [Dimension(x, _sizes(x, sizes[x]), _places(signature, x)) for x in sizes]
    places = [place for each in dimensions for place in each.inputs]
    if len(set(places)) < len(places):
        raise XlapyError(f"two of the dimensions {', '.join(sizes)} name the same axis")
    if not isinstance(padding, Mapping):
        padding = {} if padding is None else {index: padding for index, _ in places}
    fills = dict(_fill(signature, name, value) for name, value in padding.items())
    buckets = Buckets(tuple(dimensions), fills, data_capacity=data_capacity)
    if buckets.count > MAX_COMBINATIONS:
        raise LimitError(
            f"the buckets make {buckets.count} shapes; the limit is {MAX_COMBINATIONS}"
        )
    for at, each in enumerate(dimensions):
        try:
            outputs = _following_outputs(model, buckets, each) if buckets.can_pad(each) else ()
            dimensions[at] = evolve(each, outputs=outputs)
        except XlapyError as error:
            dimensions[at] = evolve(each, why_not_trimmed=str(error))
    return evolve(buckets, dimensions=tuple(dimensions))


def resized(types: Sequence[Type], sizes: Mapping[Place, int]) -> tuple[Type, ...]:
    return tuple(
        each.with_shape(int(sizes.get((at, axis), size)) for axis, size in enumerate(each.shape))
        if isinstance(each, TensorType)
        else each
        for at, each in enumerate(types)
    )


def agreeing_trace(model: Model, request: Request) -> Trace:
    """A size that follows from others takes what they give it, whatever the request says."""
    for _ in request.open_axes:
        try:
            return model.trace(request)
        except SizeMismatchError as error:
            if min(error.mended.values(), default=-1) < 0:
                raise
            request = evolve(request, types=resized(request.types, error.mended))
    return model.trace(request)


def _following_outputs(model: Model, buckets: Buckets, dimension: Dimension) -> tuple[Place, ...]:
    """The output axes that have its size at every size, where all others have a fixed one."""
    types = buckets.types(model.signature, [each.sizes[0] for each in buckets.dimensions])
    places, left = frozenset(dimension.inputs), list(range(1, dimension.sizes[-1] + 1))
    lengths: dict[Place, dict[int, int]] = {}
    numbers, refusals = set[tuple[int, frozenset[Op]]](), list[XlapyError]()
    while left:
        if len(numbers) + len(refusals) > _MAX_TRACES:
            raise XlapyError(f"more than {_MAX_TRACES} of its sizes each need a trace")
        sized = resized(types, dict.fromkeys(places, left[-1]))
        trace = Trace(request := Request(sized, open_axes=places, ranges={places: (1, math.inf)}))
        try:
            main = model.trace(request, into=trace).module.main
            shapes = {at: getattr(each, "shape", ()) for at, each in enumerate(main.result_types)}
            if trace.symbols.pinned:
                scalars = frozenset(node.op for node in main.walk() if _is_float_scalar(node))
                numbers.add((left[-1], scalars))
        except XlapyError as error:
            shapes = {}
            refusals.append(error)
        extents, tried, left = assumptions(trace, shapes), left, []
        for size in tried:
            if not extents.admits(known := dict.fromkeys(trace.places.values(), size)):
                left.append(size)
                continue
            for at, shape in extents.shapes.items():
                for axis, formula in enumerate(shape):
                    if not known.keys() >= set(formulas.atoms_of(formula)):
                        raise XlapyError(f"a size of output {at} comes from data")
                    lengths.setdefault((at, axis), {})[size] = formulas.evaluate(formula, known)
    if refusals and not lengths:
        raise refusals[0]
    if len({scalars for _, scalars in numbers}) > 1:
        raise XlapyError("the model uses its size as a value")
    following = tuple(x for x, table in lengths.items() if list(table) == list(table.values()))
    for (at, axis), table in lengths.items():
        if (at, axis) not in following and len(set(table.values())) > 1:
            problem = "neither has its size nor is fixed, so it is not known how to trim it"
            raise XlapyError(f"axis {axis} of output {at} {problem}")
    return following


def _is_float_scalar(node: Node) -> bool:
    return isinstance(node.op, ops.Constant) and node.type.size == 1 and node.type.element.is_float


def pad_by_promise(program: CompiledProgram, dimensions: Sequence[Dimension]) -> CompiledProgram:
    """It then serves smaller sizes with no masks, since the user says that padding is neutral."""
    extents = program.extents or Extents(types=program.parameter_types)
    sizes = dict(axes_of(extents.types))
    # Negative numbers, so that they are no symbol of the program's own.
    for symbol, dimension in zip(itertools.count(-1, -1), dimensions):
        bucket, old = sizes[dimension.inputs[0]], set(map(extents.places.get, dimension.inputs))
        if bucket not in dimension.sizes or symbol in old:
            continue
        size, whole, shapes = formulas.atom(symbol), formulas.constant(bucket), dict(extents.shapes)
        for index, axis in dimension.outputs:
            shape = cast("TensorType", program.result_types[index]).shape
            given = shapes.get(index) or tuple(map(formulas.constant, shape))
            shapes[index] = (*given[:axis], size, *given[axis + 1 :])
        extents = evolve(
            extents,
            places={**extents.places, **dict.fromkeys(dimension.inputs, symbol)},
            steps=(*[(x, ("min", whole, whole)) for x in old if x is not None], *extents.steps),
            guards=(*extents.guards, (formulas.add(whole, size, -1), ">=")),
            shapes=shapes,
        )
        program = evolve(program, extents=extents)
    return program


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
