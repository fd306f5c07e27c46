"""What `torch.compile(options=...)` may hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from attrs import frozen

import xlapy
from xlapy.backend import Backend, get_backend
from xlapy.backend.errors import suggest
from xlapy.compiler.settings import DEFAULT_BACKEND

#: These go to `xlapy.compile` as they are.
_PASSED_ON = ("fallback", "precision", "keep_precision", "exact_shapes", "optimize", "passes")


@frozen
class Options:
    backend: Backend
    passed_on: Mapping[str, Any]

    @staticmethod
    def of(given: Mapping[str, Any]) -> Options:
        for name in given.keys() - {"backend", *_PASSED_ON}:
            known = suggest(name, ["backend", *_PASSED_ON])
            raise xlapy.XlapyError(f"xlapy has no option {name!r}: {known}")
        backend = get_backend(given.get("backend", DEFAULT_BACKEND))
        return Options(backend, {name: given[name] for name in _PASSED_ON if name in given})

    @property
    def allows_fallback(self) -> bool:
        return bool(self.passed_on.get("fallback", True))

    def compile(self, model: xlapy.Model, **more: Any) -> xlapy.CompiledModel:
        return xlapy.compile(model, self.backend, seed=_draw_seed, **self.passed_on, **more)


def _draw_seed() -> int:
    """From PyTorch's generator, so that noise follows `torch.manual_seed`."""
    return int(torch.randint(2**63 - 1, (), device="cpu"))
