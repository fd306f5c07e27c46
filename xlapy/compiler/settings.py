"""Everything that `xlapy.compile` can be told, besides the model and the backend."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from attrs import field, frozen

from xlapy.backend import Backend, get_backend
from xlapy.ir import ProcessGrid
from xlapy.passes import PassOptions

DEFAULT_BACKEND = "cpu"
#: As a float it is huge, and as an integer it is nothing that a program is likely to give.
POISON_BYTE = 0x7B


@frozen(kw_only=True)
class Settings:
    """See `xlapy.compile`."""

    fallback: bool | str | Backend
    optimize: bool
    passes: PassOptions
    custom_calls: Mapping[str, Callable[..., Any]]
    cache_size: int
    feed_timeout: float | None
    poison: bool | int
    #: For each donated input, the output that replaces it if the caller named one.
    donate: Mapping[int, int | None] = field(factory=dict)
    grid: ProcessGrid = field(factory=ProcessGrid)
    precision: str | None = None
    keep_precision: frozenset[str] = frozenset()
    compile_on_call: bool = True
    exact_shapes: bool = False
    seed: int | Callable[[], int] | None = None

    @property
    def fallback_choice(self) -> str | Backend | None:
        return DEFAULT_BACKEND if self.fallback is True else self.fallback or None

    def fallback_backend(self, default: str = DEFAULT_BACKEND) -> Backend:
        """The one that the user named, or else `default`: checks need one even with no fallback."""
        return get_backend(default if self.fallback is True else self.fallback or default)

    @property
    def poison_byte(self) -> int | None:
        if isinstance(self.poison, bool):
            return POISON_BYTE if self.poison else None
        return self.poison
