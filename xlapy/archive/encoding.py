"""Graphs, arrays and attrs values as JSON, with the bytes of each array kept apart and once.

A class is stored under its name, and its fields under theirs, so moving a class, or adding a
field with a default, breaks no file. Decoding makes only the IR's own classes and those that the
caller lists. It runs no other code.
"""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import attrs
import numpy as np

from xlapy import ir
from xlapy.errors import UnsupportedError
from xlapy.ir import ELEMENT_TYPES, Array, ElementType, Function, Node, TensorType, ops, weights
from xlapy.ir.mapping import flat_bytes
from xlapy.text import syntax


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _stored_name(kind: type) -> str:
    """A class that is renamed keeps its first name in a class attribute, `stored_as`."""
    return str(vars(kind).get("stored_as", kind.__name__))


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("xlapy.")


@cache
def _tag(kind: type) -> str:
    """Where a vendor's class lies is only a hint, for a reader that knows two of one name."""
    place = f"{kind.__module__}.{kind.__qualname__}".rpartition(".")[0]
    return _stored_name(kind) if _is_ours(kind) else f"{_stored_name(kind)}@{place}"


@cache
def _fields(kind: type) -> dict[str, str]:
    """Each field's name as an attribute, by its name as an argument, under which it is stored."""
    return {each.alias: each.name for each in attrs.fields(kind) if each.init}


class Encoder:
    """A JSON list is a tuple, and a JSON object has one key that says what it stands for."""

    def __init__(self) -> None:
        #: Flat arrays of bytes, by their digests.
        self.blobs: dict[str, Array] = {}
        #: The attrs classes and enums that it has met.
        self.classes: set[type] = set()
        # Holding each function keeps its id from being reused.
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
            fields = _fields(kind).items()
            return {_tag(kind): {key: self.encode(getattr(value, name)) for key, name in fields}}
        return self._builtin(value)

    def _builtin(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            self.classes.add(type(value))
            return {_tag(type(value)): self.encode(value.value)}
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
        flat = flat_bytes(np.asarray(array, TensorType.of(array).dtype, order="C"))
        self.blobs[digest := weights.digest(flat)] = flat
        return digest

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
    return {_tag(x): x for x in classes if attrs.has(x) or issubclass(x, enum.Enum)}


class Decoder:
    """`fetch` gives the bytes that have a digest. Equal arrays come back as one, read-only."""

    def __init__(self, fetch: Callable[[str], Array], classes: Iterable[type] = ()) -> None:
        self._fetch = fetch
        self._classes = _ir_classes() | {_tag(each): each for each in classes}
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
        kind = self._class(tag)
        if isinstance(kind, enum.EnumType):
            return kind(self.decode(body))
        if unknown := body.keys() - _fields(kind).keys():
            raise UnsupportedError(f"its {kind.__name__} has the unknown field {min(unknown)!r}")
        return kind(**{name: self.decode(each) for name, each in body.items()})

    def fields_of(self, tag: str) -> list[str] | None:
        """The stored names of a class's fields, in order, or None for an enum."""
        kind = self._class(tag)
        return None if isinstance(kind, enum.EnumType) else list(_fields(kind))

    def _class(self, tag: str) -> Any:
        if tag not in self._classes:
            name, is_vendors, _ = tag.partition("@")
            moved = [kind for key, kind in self._classes.items() if key.startswith(f"{name}@")]
            if not is_vendors or len(moved) != 1:
                raise UnsupportedError(f"it holds a {name}, which this reader was not told of")
            self._classes[tag] = moved[0]
        return self._classes[tag]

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
