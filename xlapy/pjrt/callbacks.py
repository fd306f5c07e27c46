"""The Python functions that a JAX program calls: callbacks, and linear algebra on the host."""

from __future__ import annotations

import itertools
import re
import weakref
from collections.abc import Callable
from typing import Any

from xlapy.ir import Function, ops
from xlapy.pjrt.semantics import ONCE
from xlapy_jax import internals

_HOST_TARGET = re.compile(r"jax\.host\.(\w+)\.")

_numbers = itertools.count()
#: By custom-call target. JAX's lowering holds each until an executable does.
_callbacks: weakref.WeakValueDictionary[str, Callable[..., Any]] = weakref.WeakValueDictionary()


def register_lowerings(platform: str) -> None:
    internals.register_lowerings(platform, _name_callback)


def _name_callback(function: Callable[..., Any], primitive: str | None, once: bool) -> str:
    kind = f"host.{primitive}" if primitive else "callback"
    target = f"jax.{kind}.{next(_numbers)}{ONCE if once else ''}"
    _callbacks[target] = function
    return target


def find_callbacks(function: Function) -> dict[str, Callable[..., Any]]:
    targets = {node.op.target for node in function.walk() if isinstance(node.op, ops.CustomCall)}
    return {target: found for target in targets if (found := _callbacks.get(target))}


def primitive_on_host(label: str) -> str | None:
    """The JAX primitive that a custom call with this label in a report stands for, if any."""
    found = _HOST_TARGET.search(label)
    return found[1] if found else None
