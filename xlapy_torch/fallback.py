"""Runs in PyTorch the ops that xlapy lacks, as custom calls on the host."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from xlapy.errors import UnsupportedError
from xlapy.importers.aten.elements import array_of, element_of, tensor_of
from xlapy.importers.aten.registry import Call, name_of
from xlapy.importers.tracing.tensor import Tensor
from xlapy.ir import Array, TensorType, ops
from xlapy.ir.sizes import Size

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
        name = name_of(node.fx.target)
        fakes, structure = tree_flatten(node.fx.meta.get("val"))
        tensors = [each for each in fakes if each is not None]
        if not all(isinstance(x, torch.Tensor) and x.layout == torch.strided for x in tensors):
            raise UnsupportedError(f"{reason}, and its results are not all dense tensors")
        types = [TensorType(map(node.size, x.shape), element_of(x.dtype)) for x in tensors]
        warn_of_fallback(name, str(node.build.location), reason)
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
        made = [None if each is None else Tensor(node.build, next(results)) for each in fakes]
        return tree_unflatten(made, structure)

    def _run(self, *arrays: Array, config: str) -> list[Array]:
        op, nesting, constants, is_number = self._calls[config]
        leaves = [torch.device("cpu") if isinstance(x, torch.device) else x for x in constants]
        for at, array in zip(is_number, arrays, strict=True):
            leaves[at] = array.item() if is_number[at] else tensor_of(np.array(array))
        arguments, keywords = tree_unflatten(leaves, nesting)
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                results = tree_leaves(op(*arguments, **keywords))
        except Exception as error:
            raise HostOpError(error) from error
        return [array_of(each) for each in results if each is not None]
