"""Runs in PyTorch the ops that xlapy lacks, as custom calls on the host."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from xlapy.errors import UnsupportedError
from xlapy.importers.aten.elements import array_of, tensor_of
from xlapy.importers.aten.registry import Call, name_of
from xlapy.importers.tracing.tensor import Tensor
from xlapy.ir import Array, ops
from xlapy.ir.sizes import Size

_TARGET = "pytorch"
_warned: set[tuple[str, str]] = set()


class FallbackWarning(UserWarning):
    """An op runs in PyTorch on the CPU, and not on the backend."""


class UnknownResultError(UnsupportedError):
    """An op that we lack cannot stand in a graph either, as its results have no known type."""


def warn_of_fallback(op: str, place: str, reason: str) -> None:
    """Once for each op and line, however many layers and graphs have them."""
    if (op, place) not in _warned:
        _warned.add((op, place))
        message = f"{op} at {place} runs in PyTorch on the CPU: {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=2)


class HostOps:
    """Pass it to the translator as `fallback`, and its `custom_calls` to `xlapy.compile`."""

    def __init__(self) -> None:
        self._numbers: dict[torch.fx.Node, int] = {}
        #: For each node: its op, its arguments' structure and leaves, and the operands' places.
        self._calls: dict[str, tuple[Any, Any, list[Any], dict[int, bool]]] = {}
        self.custom_calls = {_TARGET: self._run}

    def __call__(
        self, node: Call, arguments: Sequence[Any], keywords: Mapping[str, Any], reason: str
    ) -> Any:
        name, location = name_of(node.fx.target), node.build.location
        assert location
        warn_of_fallback(name, f"{location.file}:{location.line}", reason)
        fakes, structure = tree_flatten(node.fx.meta.get("val"))
        try:
            types = [x for x in node.results if x is not None]
        except UnsupportedError as error:
            raise UnknownResultError(str(error)) from None
        if len(types) != sum(each is not None for each in fakes):
            raise UnknownResultError("not all its results are tensors")
        leaves, nesting = tree_flatten((arguments, keywords))
        sources = tree_leaves((node.fx.args, node.fx.kwargs))
        operands, is_number = [], {}
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor | Size):
                operands.append(
                    leaf.value if isinstance(leaf, Tensor) else node.build.constant(leaf)
                )
                is_number[at] = not isinstance(sources[at].meta.get("val"), torch.Tensor)
                leaves[at] = None
        config = f"{name} #{self._numbers.setdefault(node.fx, len(self._numbers))} {leaves}"
        self._calls[config] = node.fx.target, nesting, leaves, is_number
        # It may draw random numbers, raise or print, so it is neither merged nor dropped.
        call = ops.CustomCall(_TARGET, types, has_side_effect=True, config=config)
        results = iter(node.build.apply_all(call, *operands))
        tensors = [None if each is None else Tensor(node.build, next(results)) for each in fakes]
        return tree_unflatten(tensors, structure)

    def _run(self, *arrays: Array, config: str) -> list[Array]:
        op, nesting, constants, is_number = self._calls[config]
        leaves = [torch.device("cpu") if isinstance(x, torch.device) else x for x in constants]
        for at, array in zip(is_number, arrays, strict=True):
            leaves[at] = array.item() if is_number[at] else tensor_of(np.array(array))
        arguments, keywords = tree_unflatten(leaves, nesting)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = tree_leaves(op(*arguments, **keywords))
        return [array_of(each) for each in results if each is not None]
