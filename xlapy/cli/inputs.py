"""Matches the files and shapes on a command line with a model's inputs."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from attrs import define

from xlapy.backend.errors import suggest
from xlapy.cli.array_files import read_arrays, with_meaning
from xlapy.errors import CheckError, UnsupportedError
from xlapy.importers.model import Signature
from xlapy.ir import Array, TensorType, TokenType, TupleType, Type
from xlapy.runtime import InputError
from xlapy.text.limits import check_size
from xlapy.text.syntax import DeclaredType, OpenTensorType, OpenTupleType, admits

#: Random integers lie below this, so that most are valid as indices.
_RANDOM_INTEGER_LIMIT = 8
#: What is tried in turn: 0 or 1 suits an index into a table of two rows, and 1 suits a divisor.
_TAMER: tuple[Callable[[Array], Any], ...] = (
    lambda x: x % 2 if x.dtype.kind in "iu" else abs(x),
    np.ones_like,
    np.zeros_like,
)

R = TypeVar("R")


@define(eq=False)
class _Slot:
    """One tensor of the signature. The members of a tuple `t` are named `t.0`, `t.1` and so on."""

    name: str
    type: TensorType | OpenTensorType
    array: Array | None = None

    def narrow(self, type_: TensorType, origin: str) -> None:
        if not admits(self.type, type_):
            raise InputError(f"input {self.name} must be {self.type}, but {origin} gives {type_}")
        check_size(type_)
        self.type = type_

    def fill(self, array: Array, origin: str) -> None:
        if self.array is not None:
            raise InputError(f"input {self.name} is given twice, the second time by {origin}")
        array = with_meaning(array, self.type.element)
        if array.dtype.type is np.void:
            raw = f"{origin} holds raw {array.itemsize}-byte elements"
            raise InputError(f"input {self.name} must be {self.type}, but {raw}")
        self.narrow(TensorType.of(array), origin)
        self.array = np.require(array, self.type.element.dtype, ["C", "A"])

    def fixed_type(self) -> TensorType:
        if isinstance(self.type, OpenTensorType):
            advice = f"give its file, or --shape {self.name}=SIZES"
            raise InputError(f"input {self.name} is {self.type}: {advice}")
        return self.type


class ModelInputs:
    """What is known of each input, from `sources` of the form [NAME=]FILE[:ARRAY]."""

    def __init__(self, signature: Signature, sources: Sequence[str], shapes: Sequence[str]) -> None:
        #: Those that `sources` name.
        self.files: list[Path] = []
        self._slots: list[_Slot] = []
        self._made_up: list[_Slot] = []
        self._trees = [
            self._add_slots(each.name or f"arg{index}", each.type)
            for index, each in enumerate(signature.inputs)
        ]
        for shape in shapes:
            self._set_shape(shape)
        # Names are settled first, and the rest fill the gaps in order.
        unnamed = [pair for source in sources for pair in self._read(source)]
        empty = [slot for slot in self._slots if slot.array is None]
        if len(unnamed) > len(empty):
            count = f"takes {len(self._slots)} input(s), so {unnamed[len(empty)][1]} is too many"
            raise InputError(f"the model {count}: its signature is {signature}")
        for slot, (array, origin) in zip(empty, unnamed):
            slot.fill(array, origin)

    def fill_at_random(self, seed: int) -> None:
        random = np.random.default_rng(seed)
        for slot in self._slots:
            if slot.array is None:
                slot.array = _random_array(slot.fixed_type(), random)
                self._made_up.append(slot)

    def pass_to(self, action: Callable[[tuple[Any, ...]], R]) -> R:
        """Call it with the arguments. Random ones that fail a check give way to tamer ones."""
        for tame in _TAMER if self._made_up else ():
            with contextlib.suppress(CheckError):
                return action(self.arguments())
            for slot in self._made_up:
                assert slot.array is not None
                slot.array = np.asarray(tame(slot.array), slot.array.dtype)
        return action(self.arguments())

    def default_to(self, types: Sequence[TensorType]) -> None:
        """Give these types to the inputs whose sizes are still open."""
        for slot, type_ in zip(self._slots, types):
            if isinstance(slot.type, OpenTensorType):
                slot.narrow(type_, "the data")

    def types(self) -> tuple[Type, ...]:
        return tuple(map(_type_of, self._trees))

    @property
    def are_fixed(self) -> bool:
        return all(isinstance(slot.type, TensorType) for slot in self._slots)

    def fixed_axes(self) -> dict[tuple[int, int], int]:
        """The sizes of each tensor input whose shape is known, by its position and the axis."""
        types = ((at, x.type) for at, x in enumerate(self._trees) if isinstance(x, _Slot))
        shapes = ((at, x.shape) for at, x in types if isinstance(x, TensorType))
        return {(at, axis): size for at, shape in shapes for axis, size in enumerate(shape)}

    def static_values(self) -> dict[int, Array]:
        """Those that files give, in case they decide a shape. A random one would be no use."""
        slots = ((at, x) for at, x in enumerate(self._trees) if isinstance(x, _Slot))
        return {at: x.array for at, x in slots if x.array is not None and x not in self._made_up}

    def arguments(self) -> tuple[Any, ...]:
        if missing := [f"{s.name}: {s.type}" for s in self._slots if s.array is None]:
            advice = "give a file for each, or use --random"
            raise InputError(f"missing input(s) {', '.join(missing)}; {advice}")
        return tuple(map(_value_of, self._trees))

    def _add_slots(self, name: str, type_: DeclaredType) -> _Tree:
        if isinstance(type_, TokenType):
            return None
        if isinstance(type_, TupleType | OpenTupleType):
            members = enumerate(type_.members)
            return tuple(self._add_slots(f"{name}.{i}", each) for i, each in members)
        if not isinstance(type_, TensorType | OpenTensorType):
            raise UnsupportedError(f"input {name} is {type_}, a type that xlapy does not support")
        self._slots.append(_Slot(name, type_))
        return self._slots[-1]

    def _find(self, name: str, origin: str) -> _Slot:
        for slot in self._slots:
            if slot.name == name:
                return slot
        position = re.fullmatch(r"(?:arg)?([0-9]{1,9})", name)
        if position and int(position[1]) < len(self._slots):
            return self._slots[int(position[1])]
        hint = suggest(name, [slot.name for slot in self._slots])
        raise InputError(f"{origin} names {name!r}, but the model has no such input: {hint}")

    def _set_shape(self, text: str) -> None:
        name, _, sizes = text.rpartition("=")
        if not name or not re.fullmatch(r"([0-9]{1,18}([x,][0-9]{1,18})*)?", sizes):
            raise InputError(f"--shape {text} must have the form NAME=SIZES, as in images=8x28x28")
        slot = self._find(name, f"--shape {text}")
        shape = map(int, re.findall("[0-9]+", sizes))
        slot.narrow(TensorType(shape, slot.type.element), f"--shape {text}")

    def _read(self, source: str) -> Iterator[tuple[Array, str]]:
        """Fill the inputs that `source` names, and yield its other arrays with their origins."""
        name, path, member = _split_source(source)
        origin = f"{path}:{member}" if member else path
        self.files.append(Path(path))
        content = read_arrays(Path(path))
        if member:
            content = _member(content, member, path)
        if not isinstance(content, dict):
            if name:
                self._find(name, source).fill(content, origin)
            else:
                yield content, origin
        elif name:
            advice = f"pick one, as in {source}:{next(iter(content), 'ARRAY')}"
            raise InputError(f"{path} holds named arrays: {advice}")
        else:
            yield from self._spread(content, path)

    def _spread(self, arrays: dict[str, Array], path: str) -> Iterator[tuple[Array, str]]:
        # numpy.savez gives these names to the arrays that have none.
        position = 0
        while (key := f"arr_{position}") in arrays:
            yield arrays.pop(key), f"{path}:{key}"
            position += 1
        for key, array in arrays.items():
            self._find(key, path).fill(array, f"{path}:{key}")


_Tree = _Slot | tuple["_Tree", ...] | None


def _type_of(tree: _Tree) -> Type:
    if isinstance(tree, tuple):
        return TupleType(tuple(map(_type_of, tree)))
    return TokenType() if tree is None else tree.fixed_type()


def _value_of(tree: _Tree) -> Any:
    if isinstance(tree, tuple):
        return tuple(map(_value_of, tree))
    return None if tree is None else tree.array


def _split_source(source: str) -> tuple[str, str, str]:
    """The parts of [NAME=]FILE[:ARRAY]. A file that exists is taken whole, whatever its name."""
    name, equals, rest = source.partition("=")
    readings = [("", source), (name, rest)] if equals else [("", source)]
    for name, text in readings:
        path, _, member = text.rpartition(":")
        if os.path.exists(text):
            return name, text, ""
        if os.path.exists(path):
            return name, path, member
    return *readings[-1], ""


def _member(content: Array | Mapping[str, Array], member: str, path: str) -> Array:
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds one array with no name, so leave out :{member}")
    if member not in content:
        raise InputError(f"{path} has no array {member!r}: {suggest(member, content)}")
    return content[member]


def _random_array(type_: TensorType, random: np.random.Generator) -> Array:
    element = type_.element
    if element.is_bool or element.is_integer:
        limit = min(element.integer_range[1] + 1, _RANDOM_INTEGER_LIMIT)
        return np.asarray(random.integers(limit, size=type_.shape, dtype=np.int8), type_.dtype)
    values: Array = random.standard_normal(type_.shape, np.float32)
    if element.is_complex:
        values = values + 1j * random.standard_normal(type_.shape, np.float32)
    return np.asarray(values).astype(type_.dtype)
