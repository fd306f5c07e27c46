"""An exported program as plain values, whether it came from memory or from a file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from attrs import frozen

from xlapy.importers.aten.elements import element_of
from xlapy.ir import TensorType
from xlapy.ir.symbols import Range
from xlapy.text.syntax import DeclaredType, OpenTensorType

#: The keys that lead to a leaf of nested arguments or results.
KeyPath: TypeAlias = tuple[str, ...]


@frozen
class Port:
    """An input or an output. A Python number is a tensor of rank 0."""

    name: str
    dtype: torch.dtype
    #: An integer or a formula for each axis.
    shape: tuple[sympy.Expr, ...] = ()

    @property
    def type(self) -> DeclaredType:
        sizes = tuple(int(each) if each.is_Integer else None for each in self.shape)
        kind: Any = OpenTensorType if None in sizes else TensorType
        return kind(sizes, element_of(self.dtype))  # type: ignore[no-any-return]


@frozen
class TensorInput(Port):
    #: The sizes and strides that it was exported with.
    example: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()


@frozen
class IntInput:
    name: str
    symbol: sympy.Expr
    example: int


@frozen(eq=False)
class Weight:
    """A parameter, a buffer or a constant tensor."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    #: Equal for weights that share memory.
    storage: Hashable
    #: In elements, from the start of that.
    offset: int


@frozen
class Write:
    """A result that is the new value of the input or weight of this name."""

    name: str
    is_weight: bool


@frozen(eq=False)
class Program:
    name: str
    #: Not yet functional, nor in our ops. Its subgraphs are arguments or attributes.
    graph: torch.fx.Graph
    #: For each placeholder: a `TensorInput`, an `IntInput`, a `Weight`, or a fixed Python value.
    arguments: Sequence[Any]
    #: For each result of the graph. None is for one that is no tensor or number.
    results: Sequence[Port | Write | None]
    #: By the name of each symbol.
    ranges: Mapping[str, Range]
    #: What the exporter assumed of the inputs' sizes, as Python source that is never executed.
    guards: Sequence[str]
    #: For each argument that is no weight, and for each `Port` or None among the results.
    input_paths: Sequence[KeyPath]
    output_paths: Sequence[KeyPath]
    #: The kinds of device, such as "cuda", that its inputs and weights were exported on.
    devices: Collection[str]
    #: The names that the user gave to symbols. A file has none.
    dimension_names: Mapping[str, str] = {}


def leaf_paths(tree: Any, split: Callable[[Any], Any], above: KeyPath = ()) -> Iterator[KeyPath]:
    """`split(tree)` is None for a leaf, or else PyTorch's context for it, and its children."""
    if (parts := split(tree)) is None:
        yield above
        return
    keys, children = parts
    # A dataclass has two lists: the fields that it holds, and those that are None.
    keys = keys[0] if isinstance(keys, list) and keys and isinstance(keys[0], list) else keys
    are_keys = isinstance(keys, list | tuple) and len(keys) == len(children)
    for key, child in zip(keys if are_keys else range(len(children)), children):
        yield from leaf_paths(child, split, (*above, str(key)))


def argument_paths(paths: Iterator[KeyPath], names: Sequence[str]) -> list[KeyPath]:
    """From those of the pair of positional and keyword arguments, with their names."""
    positional = {str(index): name for index, name in enumerate(names)}
    return [(positional.get(key, key) if x == "0" else key, *rest) for x, key, *rest in paths]


def unique(names: Sequence[str]) -> list[str]:
    """Each name that is taken gets a number."""
    counts, taken, results = Counter[str](), set[str](), []
    for name in names:
        result = name
        while result in taken:
            counts[name] += 1
            result = f"{name}_{counts[name]}"
        taken.add(result)
        results.append(result)
    return results
