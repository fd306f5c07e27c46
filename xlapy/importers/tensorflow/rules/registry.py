"""The table of rules. Each has the meaning of XLA's kernel, as `Replay` expects of an op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

#: By op: takes the step and its inputs. Gives a result, the first few, or None to use the bridge.
RULES: dict[str, Callable[..., Any]] = {}


def rule(*kinds: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register
