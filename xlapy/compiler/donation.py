"""Donated inputs: which output takes over the memory of each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from xlapy.backend.errors import suggest
from xlapy.errors import XlapyError
from xlapy.importers.model import Signature
from xlapy.ir import Function, TensorType, Type
from xlapy.passes import leaf_types

#: Inputs by position or name. A mapping also gives the position of the output that replaces each.
Donate: TypeAlias = Iterable[int | str] | Mapping[Any, int | None]


def resolve_donations(donate: Donate, signature: Signature) -> dict[int, int | None]:
    """`donate`, checked, with positions for names."""
    if isinstance(donate, int | str):
        donate = [donate]
    names = {each.name: at for at, each in enumerate(signature.inputs) if each.name}
    resolved: dict[int, int | None] = {}
    for key, output in (donate if isinstance(donate, Mapping) else dict.fromkeys(donate)).items():
        if isinstance(key, str) and key not in names:
            raise XlapyError(f"cannot donate {key!r}: no input has it: {suggest(key, names)}")
        position = names[key] if isinstance(key, str) else key
        if position not in range(len(signature.inputs)):
            raise XlapyError(f"cannot donate input {key!r}: the model is {signature}")
        if output is not None and output not in range(len(signature.outputs)):
            raise XlapyError(f"cannot donate to output {output!r}: the model is {signature}")
        if output is not None and output in resolved.values():
            raise XlapyError(f"cannot donate two inputs to output {output}")
        resolved[position] = output
    return resolved


def pair_donations(function: Function, donate: Mapping[int, int | None]) -> dict[int, int | None]:
    """For each donated tensor, the result that replaces it, if any. Tuples count as flattened.

    An input with no output named takes the first free one of its type.
    """
    return pair_types(function.parameter_types, function.result_types, donate) if donate else {}


def pair_types(
    parameter_types: Sequence[Type], result_types: Sequence[Type], donate: Mapping[int, int | None]
) -> dict[int, int | None]:
    inputs, outputs = _leaves(parameter_types), _leaves(result_types)
    pairs: dict[int, int | None] = {}
    for source, target in donate.items():
        if target is not None:
            given, wanted = parameter_types[source], result_types[target]
            if given != wanted:
                problem = f"input {source} is {given}, but output {target} is {wanted}"
                raise XlapyError(f"cannot donate one to the other: {problem}")
            pairs.update(zip(inputs[source], outputs[target]))
    taken, free = set(pairs.values()), dict[Type, list[int]]()
    for position, type_ in (leaf for each in outputs for leaf in each.items()):
        if position not in taken:
            free.setdefault(type_, []).append(position)
    for position, type_ in (leaf for source in sorted(donate) for leaf in inputs[source].items()):
        if not isinstance(type_, TensorType):
            pairs.pop(position, None)
        elif position not in pairs:
            pairs[position] = free[type_].pop(0) if free.get(type_) else None
    return pairs


def aliases_of(pairs: Mapping[int, int | None]) -> dict[int, int]:
    """The parameter that each result replaces, from what `pair_donations` gave."""
    return {result: parameter for parameter, result in pairs.items() if result is not None}


def _leaves(types: Sequence[Type]) -> list[dict[int, Type]]:
    """For each type, its leaves by their position among them all."""
    leaves, count = [], 0
    for type_ in types:
        leaves.append(dict(enumerate(leaf_types([type_]), count)))
        count += len(leaves[-1])
    return leaves
