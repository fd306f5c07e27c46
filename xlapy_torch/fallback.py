"""Runs in PyTorch the ops that xlapy lacks, as custom calls on the host."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from xlapy.errors import UnsupportedError
from xlapy.importers.aten.elements import array_of, element_of, tensor_of
from xlapy.importers.aten.operators.views import starts_storage
from xlapy.importers.aten.registry import Call, name_of, op_in
from xlapy.importers.tracing.tensor import Tensor
from xlapy.ir import Array, TensorType, ops
from xlapy.ir.sizes import Size
from xlapy_torch.layouts import inverse, memory_order

_Reader: TypeAlias = Callable[[Array], Any]

_TARGET = "pytorch"
_warned: set[tuple[str, str]] = set()


class FallbackWarning(UserWarning):
    """An op does not run on the chosen backend, but in PyTorch or on `cpu`."""


class HostOpError(Exception):
    """Carries the error of an op that PyTorch ran, which the user should get as it was."""

    def __init__(self, original: Exception) -> None:
        self.original = original


def warn_of_fallback(op: str, place: str, reason: str, where: str = "in PyTorch") -> None:
    """Once for each op and line, however many layers and graphs have them."""
    line = place.partition(" (")[0]
    if (op, line or reason) not in _warned:
        _warned.add((op, line or reason))
        message = f"{op}{place and f' at {place}'} runs {where}: {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=2)


def _reader(fake: Any) -> _Reader:
    """A tensor is a copy with eager's order in memory, on which an op may rely."""
    if not isinstance(fake, torch.Tensor):
        return np.ndarray.item
    order = memory_order(fake) or tuple(range(fake.ndim))
    return lambda array: tensor_of(array.transpose(order).copy().transpose(inverse(order)))


class HostOps:
    """Pass it to the translator as `fallback`, and its `custom_calls` to `xlapy.compile`."""

    def __init__(self) -> None:
        self._numbers: dict[torch.fx.Node, int] = {}
        #: For each node: its op, its arguments' structure and leaves, and by place, how
        #: each operand's array becomes an argument.
        self._calls: dict[str, tuple[Any, Any, list[Any], dict[int, _Reader]]] = {}
        self.custom_calls = {_TARGET: self._run}

    def __call__(
        self, node: Call, arguments: Sequence[Any], keywords: Mapping[str, Any], reason: str
    ) -> Any:
        name = name_of(op_in(node.fx))
        fakes, structure = tree_flatten(node.fx.meta.get("val"))
        tensors = [each for each in fakes if each is not None]
        if not all(isinstance(x, torch.Tensor) and x.layout == torch.strided for x in tensors):
            raise UnsupportedError(f"{reason}, and its results are not all dense tensors")
        if any(key.endswith("_storage_offset") for key in keywords):
            # PyTorch then finds the view that the op writes to by its place in a base's storage.
            bases = node.fx.kwargs.get("_all_bases", ())
            if not all(starts_storage(each.meta["val"], node) for each in bases):
                raise UnsupportedError(f"{reason}, and it writes to a part of a view")
        types = [TensorType(map(node.size, x.shape), element_of(x.dtype)) for x in tensors]
        warn_of_fallback(name, str(node.build.location), reason)
        leaves, nesting = tree_flatten((arguments, keywords))
        sources = tree_leaves((node.fx.args, node.fx.kwargs))
        operands, readers = [], {}
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor | Size):
                operands.append(
                    leaf.value if isinstance(leaf, Tensor) else node.build.constant(leaf)
                )
                readers[at] = _reader(sources[at].meta.get("val"))
                leaves[at] = None
        config = f"{name} #{self._numbers.setdefault(node.fx, len(self._numbers))} {leaves}"
        self._calls[config] = node.fx.target, nesting, leaves, readers
        # It may draw random numbers, raise or print, so it is neither merged nor dropped.
        call = ops.CustomCall(_TARGET, types, has_side_effect=True, config=config)
        results = iter(node.build.apply_all(call, *operands))
        made = [None if each is None else Tensor(node.build, next(results)) for each in fakes]
        return tree_unflatten(made, structure)

    def _run(self, *arrays: Array, config: str) -> list[Array]:
        op, nesting, constants, readers = self._calls[config]
        leaves = [torch.device("cpu") if isinstance(x, torch.device) else x for x in constants]
        for at, array in zip(readers, arrays, strict=True):
            leaves[at] = readers[at](array)
        arguments, keywords = tree_unflatten(leaves, nesting)
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                results = tree_leaves(op(*arguments, **keywords))
        except Exception as error:
            raise HostOpError(error) from error
        return [array_of(each) for each in results if each is not None]
