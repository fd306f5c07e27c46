"""Decides whether a model may be batched or padded, from its graphs at a few sizes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from xlapy.errors import XlapyError
from xlapy.importers.model import Model, Signature
from xlapy.importers.size_flow import follow_sizes, is_linear
from xlapy.importers.size_record import SizeRecord, recording
from xlapy.ir import Array, Function, Node, TensorType, Type, ops
from xlapy.passes.rows import BECOMES_A_VALUE, NotProvenError, for_proof, prove_rows
from xlapy.text.limits import allowing_larger

#: The position of an input or output, and one of its axes.
Place: TypeAlias = tuple[int, int]

#: Where no rule gives an output's size, the model is built for every size up to this one.
MAX_SIZES_TRIED = 1024


class OpenSize:
    """One open dimension of a model: these axes of the inputs. The other sizes stay as given."""

    def __init__(self, model: Model, types: Sequence[Type], places: Sequence[Place]) -> None:
        self._model, self._types, self._places = model, types, places
        self._built: dict[int, tuple[Function, SizeRecord]] = {}

    def prove_rows(self, largest: int) -> list[int | None]:
        """Prove that positions along it are independent, at every size up to `largest`.

        Gives the axis of each output that has them, or raises `NotProvenError`.
        """
        largest = max(largest, 3)
        sizes = [1, largest - 1, largest]
        for size in sizes:
            try:
                with allowing_larger(size):
                    self._graph(size)
            except XlapyError as error:
                raise NotProvenError("it", f"cannot take {size} row(s): {error}") from None
        if irregular := self._follow(sizes):
            raise NotProvenError(irregular, "has a shape that is no multiple of the rows")
        for place in self._built[largest][1].slice_ends:
            raise NotProvenError(place, BECOMES_A_VALUE)
        single, twin, function = map(self._graph, sizes)
        axes = prove_rows(function, twin, largest)
        for result, alone, axis in zip(function.results, single.result_types, axes):
            if alone != (result.any_type if axis is None else _resized(result.type, axis, 1)):
                raise NotProvenError(result.node, "has another shape for a single row")
        return axes

    def following_outputs(self, buckets: Sequence[int]) -> list[Place]:
        """The output axes that have its size, where all others have one size up to the last bucket.

        Raises `NotProvenError` if that is not so, or if padding would change a value.
        """
        largest = buckets[-1]
        for size in buckets:
            self._graph(size)
        # At the largest size a slice of a table may be the whole, and leave no node.
        middle = [size for size in (2, largest - 2, largest - 1) if size > 1]
        for size in (1, *middle):
            with suppress(XlapyError):
                self._graph(size)
        if len(self._built) == 1:
            self._graph(2 * largest)
        sizes = sorted(self._built)
        is_regular = not self._follow(sizes) and self._has_linear_shapes(middle)
        self._refuse_changing_numbers(sizes)
        for place in self._built[largest][1].means:
            raise NotProvenError(place, BECOMES_A_VALUE)
        results = {size: self._graph(size).result_types for size in sizes}
        places = _following(results)
        # No length falls as the size grows, so one that is the same at both ends is fixed.
        if places and not is_regular:
            if largest > MAX_SIZES_TRIED:
                problem = f"follow it by no rule, and {largest} sizes are too many to try"
                raise NotProvenError("its outputs", problem)
            for size in range(largest - 1, 0, -1):
                with suppress(XlapyError):
                    results[size] = self._specialize(size).result_types
                _following(results)
        return places

    def can_repeat_a_row(self, largest: int) -> bool:
        """Whether the model has checks that padding could fail, and needs no declared padding."""
        if any(isinstance(node.op, ops.Check) for node in self._graph(largest).walk()):
            with suppress(NotProvenError):
                self.prove_rows(largest)
                return True
        return False

    def _specialize(self, size: int) -> Function:
        types = list(self._types)
        for index, axis in self._places:
            types[index] = _resized(types[index], axis, size)
        return self._model.specialize(types).main

    def _graph(self, size: int) -> Function:
        if size not in self._built:
            with recording(self._places) as record:
                self._built[size] = self._specialize(size), record
        return self._built[size][0]

    def _follow(self, sizes: Sequence[int]) -> Node | None:
        return follow_sizes(sizes, [self._built[size][1] for size in sizes])

    def _has_linear_shapes(self, sizes: Sequence[int]) -> bool:
        """Whether every tensor's axes are. Then no stride or limit acts on the size anywhere."""
        if len(set(sizes)) < 3 or not self._built.keys() >= set(sizes):
            return False
        walks = [list(for_proof(self._graph(size)).walk()) for size in sizes]
        if len({tuple(type(node.op) for node in nodes) for nodes in walks}) > 1:
            return False
        lengths = list(map(_all_lengths, walks))
        return len(set(map(len, lengths))) == 1 and bool(is_linear(sizes, lengths).all())

    def _refuse_changing_numbers(self, sizes: Sequence[int]) -> None:
        """Find a divisor that no importer recorded, as in a model that Python code builds."""
        last, other = (for_proof(self._graph(size)) for size in sizes[:-3:-1])
        numbers = {node.op for node in other.walk() if _is_float_scalar(node)}
        for node in last.walk():
            if _is_float_scalar(node) and node.op not in numbers:
                raise NotProvenError(node, BECOMES_A_VALUE)


def has_open_rows(signature: Signature) -> bool:
    """Whether requests could be joined: each input and output may have an open first axis."""
    types = [*(each.type for each in signature.inputs), *signature.outputs]
    shapes = [getattr(each, "shape", None) for each in types]
    is_open = all(shape is None or shape[:1] == (None,) for shape in shapes)
    return is_open and bool(signature.inputs) and not any(x.is_static for x in signature.inputs)


def common_rows(tensors: Sequence[Array] | Sequence[Type]) -> int:
    """0 if they do not agree on a number of rows."""
    rows = {(*getattr(each, "shape", ()), 0)[0] for each in tensors}
    return rows.pop() if len(rows) == 1 else 0


def prove_batchable(model: Model, types: Sequence[Type], largest: int) -> None:
    """Raise `NotProvenError` unless requests like this one may share batches of up to `largest`."""
    places = [(index, 0) for index in range(len(types))]
    for index, axis in enumerate(OpenSize(model, types, places).prove_rows(largest)):
        if axis != 0:
            raise NotProvenError(f"output {index}", "does not have the rows on its first axis")


def _all_lengths(nodes: Sequence[Node]) -> Array:
    tensors = (x for node in nodes for x in node.result_types if isinstance(x, TensorType))
    return np.array([length for tensor in tensors for length in tensor.shape])


def _is_float_scalar(node: Node) -> bool:
    return isinstance(node.op, ops.Constant) and node.type.size == 1 and node.type.element.is_float


def _resized(type_: Type, axis: int, size: int) -> TensorType:
    assert isinstance(type_, TensorType)
    return type_.with_shape((*type_.shape[:axis], size, *type_.shape[axis + 1 :]))


def _following(results: dict[int, tuple[Type, ...]]) -> list[Place]:
    """From the types of the outputs at each size."""
    least, greatest, places = min(results), max(results), []
    for index, (first, last) in enumerate(zip(results[least], results[greatest])):
        axes = []
        if isinstance(first, TensorType) and isinstance(last, TensorType):
            axes = [
                at for at, x in enumerate(zip(first.shape, last.shape)) if x == (least, greatest)
            ]
        for size, types in results.items():
            expected = last
            for axis in axes:
                expected = _resized(expected, axis, size)
            if types[index] != expected:
                sizes = f"{types[index]} at {size} and {last} at {greatest}"
                raise NotProvenError(
                    f"output {index}", f"is {sizes}, so it is not known how to trim it"
                )
        places += [(index, axis) for axis in axes]
    return places
