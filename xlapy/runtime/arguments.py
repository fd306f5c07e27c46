"""Matches what a caller passed with a model's signature, and makes arrays of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from xlapy.backend.errors import suggest
from xlapy.errors import XlapyError
from xlapy.importers.model import Signature
from xlapy.ir import Array, ElementType, TensorType, TokenType, TupleType, Type, element_type
from xlapy.ir.numerics import convert
from xlapy.runtime.device import Device, DeviceArray
from xlapy.runtime.dlpack import from_dlpack
from xlapy.runtime.padded_array import PaddedArray
from xlapy.text.syntax import DeclaredType, OpenTensorType, OpenTupleType


class InputError(XlapyError):
    """An argument is missing, or does not fit the model's signature."""


def bind_arguments(
    signature: Signature,
    positional: Sequence[Any],
    named: Mapping[str, Any],
    *,
    keeps_padding: bool = False,
    open_device: Callable[[], Device] | None = None,
) -> tuple[tuple[Type, ...], list[Any]]:
    """The type of each input, and the leaves of them all: arrays, and None for each token.

    Another library's tensor stays where it is, if that is the device which `open_device` gives.
    """
    types, leaves = [], list[Any]()
    for index, given in enumerate(_in_order(signature, positional, named)):
        expected = signature.inputs[index]
        try:
            type_ = _gather_leaves(given, expected.type, leaves, open_device)
            if not expected.admits(type_):
                raise InputError(f"not {type_}")
        except InputError as error:
            subject = signature.describe_input(index)
            raise InputError(f"{subject} must be {expected.type}, {error}") from None
        types.append(type_)
    return tuple(types), leaves if keeps_padding else without_padding(leaves)


def without_padding(leaves: Sequence[Any]) -> list[Any]:
    return [each.numpy() if isinstance(each, PaddedArray) else each for each in leaves]


def inputs_by_position(types: Sequence[Type], leaves: Sequence[Any]) -> dict[int, Any]:
    """As `static_values`, of which a model reads only those that decide a shape."""
    return dict(enumerate(nest(types, iter(leaves))))


def nest(types: Sequence[Type], leaves: Iterator[Any]) -> tuple[Any, ...]:
    """Put flat results back into the tuples that `types` describe."""
    return tuple(
        nest(type_.members, leaves) if isinstance(type_, TupleType) else next(leaves)
        for type_ in types
    )


def as_array(given: Any, element: ElementType | None = None) -> Array:
    """A NumPy array in native byte order. Only Python's own numbers are converted to `element`."""
    try:
        array = _read(given)
        found = element_type(array.dtype)
    except (TypeError, ValueError, BufferError, RuntimeError, XlapyError) as error:
        if hasattr(given, "dtype"):
            raise InputError(f"not an array of {given.dtype} ({error})") from None
        raise InputError(f"not {given!r:.60}") from None
    is_typed = hasattr(given, "dtype") or hasattr(given, "__dlpack__")
    if element is None or is_typed or isinstance(given, memoryview):
        return array.astype(found.dtype, copy=False)
    return _convert_numbers(array, found, element)


def borrowed(given: Any, open_device: Callable[[], Device]) -> DeviceArray | None:
    """Another library's tensor as an array of the device, if it lies there."""
    if isinstance(given, np.ndarray) or not hasattr(given, "__dlpack__"):
        return None
    return open_device().borrow(_plain(given))


def _plain(given: Any) -> Any:
    """PyTorch shows no memory that autograd tracks, and DLPack lacks its lazy changes of sign."""
    if getattr(given, "requires_grad", False):
        given = given.detach()
    return given.resolve_conj().resolve_neg() if hasattr(given, "resolve_neg") else given


def _read(given: Any) -> Array:
    given = _plain(given)
    if not hasattr(given, "__dlpack__"):
        return np.asarray(given)
    if hasattr(given, "__array__"):
        with contextlib.suppress(TypeError):  # PyTorch's, for a type that NumPy lacks.
            return np.asarray(given)
    return from_dlpack(given)


def _convert_numbers(array: Array, found: ElementType, element: ElementType) -> Array:
    if array.size and found.kind != element.kind and not _widens(found, element):
        kind = "int" if found.is_integer else type(array.flat[0].item()).__name__
        raise InputError(f"not a Python {kind}")
    if array.size and element.is_integer:
        low, high = element.integer_range
        for extreme in (int(array.min()), int(array.max())):
            if not low <= extreme <= high:
                raise InputError(f"which cannot hold {extreme}")
    with np.errstate(all="ignore"):
        return np.asarray(convert(array, element))


def _widens(found: ElementType, element: ElementType) -> bool:
    return (found.is_integer and not element.is_bool) or (found.is_float and element.is_complex)


def _gather_leaves(
    given: Any, declared: DeclaredType, leaves: list[Any], open_device: Callable[[], Device] | None
) -> Type:
    if isinstance(declared, TensorType | OpenTensorType):
        if open_device and not isinstance(given, DeviceArray):
            in_place = borrowed(given, open_device)
            given = given if in_place is None else in_place
        if isinstance(given, DeviceArray):
            leaves.append(given)
            return given.type
        leaves.append(as_array(given, declared.element))
        return TensorType.of(leaves[-1])
    if isinstance(declared, TupleType | OpenTupleType):
        if not isinstance(given, tuple | list) or len(given) != len(declared.members):
            raise InputError(f"so pass a tuple of {len(declared.members)} for {declared}")
        pairs = zip(given, declared.members)
        return TupleType(tuple(_gather_leaves(*pair, leaves, open_device) for pair in pairs))
    if isinstance(declared, TokenType):
        if given is not None:
            raise InputError("so pass None for the token")
        leaves.append(None)
        return declared
    raise InputError("a type that xlapy does not support")


def _in_order(
    signature: Signature, positional: Sequence[Any], named: Mapping[str, Any]
) -> Sequence[Any]:
    inputs = signature.inputs
    if len(positional) == len(inputs) and not named:
        return positional
    if len(positional) > len(inputs):
        count = f"takes {len(inputs)} input(s), but was given {len(positional) + len(named)}"
        raise InputError(f"the model {count}: its signature is {signature}")
    places = [index for index, each in enumerate(inputs) if not isinstance(each.type, TokenType)]
    # Tokens hold nothing, so a caller may leave them all out.
    skips_tokens = len(positional) + len(named) == len(places)
    given = dict(zip(places if skips_tokens else range(len(inputs)), positional))
    positions = {each.name: index for index, each in enumerate(inputs) if each.name}
    for name, value in named.items():
        if name not in positions:
            raise InputError(f"the model has no input named {name!r}: {suggest(name, positions)}")
        if positions[name] in given:
            raise InputError(f"{signature.describe_input(positions[name])} is given twice")
        given[positions[name]] = value
    missing = [f"{signature.describe_input(i)}: {inputs[i].type}" for i in places if i not in given]
    if missing:
        count = f"takes {len(inputs)} input(s), but was given {len(given)}"
        raise InputError(f"the model {count}; missing {', '.join(missing)}")
    return [given.get(index) for index in range(len(inputs))]
