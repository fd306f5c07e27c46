"""The entry points by which PyTorch finds xlapy. Importing this changes nothing in PyTorch."""

from typing import Any

from xlapy.backend import Backend
from xlapy.compiler.settings import DEFAULT_BACKEND
from xlapy_torch.fallback import FallbackWarning
from xlapy_torch.options import Options
from xlapy_torch.reporting import compilations

__all__ = ["FallbackWarning", "compilations", "use"]


def use(backend: str | Backend = DEFAULT_BACKEND, **options: Any) -> None:
    """Give PyTorch the device "xlapy", on this backend.

    The options, such as `fallback`, are those of `torch.compile`.
    """
    from xlapy_torch.device import start

    start(Options.of({"backend": backend, **options}))
