"""Graphs, arrays and attrs values as JSON, with the bytes of each array kept apart and once.

Decoding makes only the IR's own classes and those that the caller lists. It runs no other code.
"""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, cast

import attrs
import numpy as np

from xlapy import ir
from xlapy.errors import UnsupportedError
from xlapy.ir import ELEMENT_TYPES, Array, ElementType, Function, Node, TensorType, ops
from xlapy.text import syntax


def digest_of(data: bytes | Array) -> str:
    return hashlib.sha256(data if isinstance(data, bytes) else data.data).hexdigest()


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@cache
def _field_names(kind: type) -> tuple[tuple[str, str], ...]:
    """Each field's name as an attribute, and as an argument."""
    return tuple((each.name, each.alias) for each in attrs.fields(kind) if each.init)


class Encoder:
    """A JSON list is a tuple, and a JSON object has one key that says what it stands for."""

    def __init__(self) -> None:
        #: Flat arrays of bytes, by their digests.
        self.blobs: dict[str, Array] = {}
        #: The attrs classes and enums that it has met.
        self.classes: set[type] = set()
        # Holding each object keeps its id from being reused.
        self._arrays: dict[int, tuple[object, str]] = {}
        self._functions: dict[int, tuple[Function, int]] = {}

    def encode(self, value: Any) -> Any:
        if value is None or type(value) in (int, str, bool):
            return value
        if isinstance(value, tuple | list):
            return [self.encode(each) for each in value]
        if isinstance(value, ElementType) and ELEMENT_TYPES.get(value.name) is value:
            return {"element": value.name}
        if isinstance(value, Function):
            return self._function(value)
        if attrs.has(kind := type(value)):
            self.classes.add(kind)
            fields = [self.encode(getattr(value, name)) for name, _ in _field_names(kind)]
            return {_class_name(kind): fields}
        return self._builtin(value)

    def _builtin(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            self.classes.add(type(value))
            return {_class_name(type(value)): self.encode(value.value)}
        if isinstance(value, np.ndarray):
            return {"array": [self._blob(value), self.encode(TensorType.of(value))]}
        if isinstance(value, bytes):
            return {"bytes": self._blob(np.frombuffer(value, np.uint8))}
        if isinstance(value, np.generic):
            return self.encode(value.item())
        if isinstance(value, float):
            return {"float": value.hex()}
        if isinstance(value, Mapping):
            return {"dict": self.encode(list(value.items()))}
        if isinstance(value, frozenset | set):
            return {"set": sorted(map(self.encode, value), key=repr)}
        raise UnsupportedError(f"a {type(value).__name__} cannot be serialised")

    def _blob(self, array: Array) -> str:
        if id(array) not in self._arrays:
            dense = np.asarray(array, TensorType.of(array).dtype, order="C")
            flat = dense.reshape(-1).view(np.uint8)
            self._arrays[id(array)] = array, (digest := digest_of(flat))
            self.blobs[digest] = flat
        return self._arrays[id(array)][1]

    def _function(self, function: Function) -> Any:
        if id(function) in self._functions:
            return {"again": self._functions[id(function)][1]}
        numbers: dict[ir.Value, int] = {}
        nodes = []
        for node in (*[each.node for each in function.parameters], *function.nodes):
            operands = [numbers[each] for each in node.operands]
            nodes.append([self.encode(node.op), operands, self.encode(node.location)])
            for result in node.results:
                numbers[result] = len(numbers)
        self._functions[id(function)] = function, len(self._functions)
        results = [numbers[each] for each in function.results]
        return {"function": [function.name, len(function.parameters), nodes, results]}


@cache
def _ir_classes() -> dict[str, type]:
    members = (each for module in (ir, ops, syntax) for each in vars(module).values())
    classes = (each for each in members if isinstance(each, type))
    return {_class_name(x): x for x in classes if attrs.has(x) or issubclass(x, enum.Enum)}


class Decoder:
    """`fetch` gives the bytes that have a digest. Equal arrays come back as one, read-only."""

    def __init__(self, fetch: Callable[[str], Array], classes: Iterable[type] = ()) -> None:
        self._fetch = fetch
        self._classes = _ir_classes() | {_class_name(each): each for each in classes}
        self._arrays: dict[tuple[str, TensorType], Array] = {}
        self._functions: list[Function] = []

    def decode(self, tree: Any) -> Any:
        if isinstance(tree, list):
            return tuple([self.decode(each) for each in tree])
        if not isinstance(tree, dict):
            return tree
        ((tag, body),) = tree.items()
        match tag:
            case "element":
                return ELEMENT_TYPES[body]
            case "array":
                return self._array(body[0], self.decode(body[1]))
            case "bytes":
                return self._fetch(body).tobytes()
            case "float":
                return float.fromhex(body)
            case "dict":
                return dict(self.decode(body))
            case "set":
                return frozenset(self.decode(body))
            case "function":
                return self._function(*body)
            case "again":
                return self._functions[body]
        if (kind := self._classes.get(tag)) is None:
            raise UnsupportedError(f"it holds a {tag}, which this reader was not told of")
        if issubclass(kind, enum.Enum):
            return kind(self.decode(body))
        names = [alias for _, alias in _field_names(cast(Any, kind))]
        return kind(**dict(zip(names, self.decode(body), strict=True)))

    def _array(self, digest: str, type_: TensorType) -> Array:
        if (digest, type_) not in self._arrays:
            array = self._fetch(digest).view(type_.dtype).reshape(type_.shape)
            array.flags.writeable = False
            self._arrays[digest, type_] = array
        return self._arrays[digest, type_]

    def _function(self, name: str, count: int, entries: list[Any], results: list[int]) -> Function:
        values: list[ir.Value] = []
        nodes = []
        for op, operands, location in entries:
            given = tuple([values[each] for each in operands])
            nodes.append(Node(self.decode(op), given, self.decode(location)))
            values += nodes[-1].results
        returned = tuple(values[each] for each in results)
        self._functions.append(
            Function(name, tuple(values[:count]), tuple(nodes[count:]), returned)
        )
        return self._functions[-1]
