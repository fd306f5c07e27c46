"""Holds each weight once, for every shape, bucket, cache entry and file that refers to it.

What is worked out from the bytes of a frozen array, its digest above all, is worked out once.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from blake3 import blake3

from xlapy.ir.mapping import (
    MIN_MAPPED_BYTES,
    chunks,
    evict,
    flat_bytes,
    freeze,
    is_frozen,
    owner_of,
    store,
)
from xlapy.ir.types import Array

T = TypeVar("T")

#: Smaller arrays are not worth sharing.
MIN_SHARED_BYTES = 4096
_SAMPLED_WORDS = 32


class WeakViews:
    """Dense arrays by key, for as long as their memory lives, which is longer than one view."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[weakref.ref[Array], int, Any, Any]] = {}

    def put(self, key: Hashable, array: Array) -> None:
        owner, entries = owner_of(array), self._entries
        if owner.flags.c_contiguous and self.get(key) is None:
            held = weakref.ref(owner, lambda _: entries.pop(key, None))
            entries[key] = held, _span(array)[0] - _span(owner)[0], array.shape, array.dtype

    def get(self, key: Hashable) -> Array | None:
        if (entry := self._entries.get(key)) is None or (owner := entry[0]()) is None:
            return None
        _, start, shape, dtype = entry
        return np.ndarray(shape, dtype, flat_bytes(owner), start)


#: By the identity of a frozen array that owns its memory: what is known of it and its views.
_facts: dict[int, dict[Hashable, Any]] = {}
_by_sample = WeakViews()


def _span(array: Array) -> tuple[int, int]:
    return array.__array_interface__["data"][0], array.nbytes


def once(array: Array, fact: Hashable, compute: Callable[[], T]) -> T:
    """`compute()`, kept as long as a frozen array's memory lives. It must not refer to that."""
    if array.nbytes < MIN_SHARED_BYTES or not is_frozen(array):
        return compute()
    owner, key = owner_of(array), (fact, _span(array))
    if id(owner) not in _facts:
        weakref.finalize(owner, _facts.pop, id(owner), None).atexit = False
    facts = _facts.setdefault(id(owner), {})
    found: T = facts[key] if key in facts else facts.setdefault(key, compute())
    return found


def hold(array: Array) -> Array:
    """The array if it is dense and frozen, or else such a copy: in a private file if large."""
    if array.flags.c_contiguous and is_frozen(array):
        return array
    if array.nbytes < MIN_MAPPED_BYTES or array.dtype.hasobject:
        return freeze(array.copy())
    data = store(array.nbytes, chunks(np.ascontiguousarray(array)))
    return data.view(array.dtype).reshape(array.shape)


def sample(array: Array) -> bytes:
    """A few of a dense array's bytes, to hash it by without reading it all."""

    def take() -> bytes:
        words = flat_bytes(array)[: array.nbytes // 8 * 8].reshape(-1, 8)
        taken = words[:: len(words) // _SAMPLED_WORDS].tobytes()
        evict(array)
        return taken

    return array.tobytes() if array.nbytes < MIN_SHARED_BYTES else once(array, "sample", take)


def same_bytes(one: Array, other: Array) -> bool:
    """Of two dense arrays of one size."""
    if one.nbytes < MIN_SHARED_BYTES:
        return one.tobytes() == other.tobytes()
    if _span(one) == _span(other):
        return True
    return all(np.array_equal(*pair) for pair in zip(chunks(one), chunks(other), strict=True))


def digest(array: Array) -> str:
    """The BLAKE3 of a dense array's bytes. With SHA-256, hashing would outlast compiling."""

    def compute() -> str:
        total = blake3()
        for chunk in chunks(array):
            total.update(chunk.data)
        return total.hexdigest()

    return once(array, "digest", compute)


def share(array: Array) -> Array:
    """An equal array, on the same memory as any with these bytes that was shared before."""
    if array.nbytes < MIN_SHARED_BYTES or not array.flags.c_contiguous:
        return array
    # A frozen array must not be swapped for one that its owner could still change.
    key = array.nbytes, sample(array), is_frozen(array)
    if (known := _by_sample.get(key)) is None:
        _by_sample.put(key, flat_bytes(array))
    elif _span(known) != _span(array) and same_bytes(known, array):
        return known.view(array.dtype).reshape(array.shape)
    return array


def derive_weights(
    source: Array, how: Hashable, make: Callable[[], Array], *, resident: bool = False
) -> Array:
    """`make()`, computed once for all the shapes of a model, and read-only.

    It must depend only on the constant `source` and on `how`. A large result lies in a private
    file, unless it is `resident`: a new array that kernels will read in host memory.
    """
    derived = once(source, "derived", WeakViews)
    # Two backends may well choose one word for two layouts.
    key = getattr(make, "__module__", None), how, source.shape, source.strides, source.dtype
    if (found := derived.get(key)) is None:
        made = np.asarray(make(), order="C")
        evict(source)
        is_new = owner_of(made) is not owner_of(source)
        found = share(made := freeze(made) if resident and is_new else hold(made))
        if found is made and owner_of(made) is not owner_of(source):
            # Held, so that a chain of derivations is not made again while its end is in use.
            once(made, "source", lambda: source)
        derived.put(key, found)
    return found
