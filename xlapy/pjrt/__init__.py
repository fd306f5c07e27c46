"""The JAX bridge: each backend is a PJRT plugin, and the JAX platform `xlapy_NAME`."""

from __future__ import annotations

import ctypes
from typing import Any

from xlapy.errors import UnsupportedError

try:
    import jaxlib  # noqa: F401
except ImportError as error:
    raise UnsupportedError("the JAX bridge needs an extra: pip install 'xlapy[jax]'") from error

from xlapy.backend import Backend, get_backend
from xlapy.pjrt.callbacks import register_lowerings
from xlapy.pjrt.calls import api_capsule
from xlapy.pjrt.client import Client
from xlapy.pjrt.executable import FallbackWarning
from xlapy.pjrt.native import keep_for_ever
from xlapy_jax.internals import open_client

__all__ = ["FallbackWarning"]


def make_client(platform: str, backend: str | Backend) -> Any:
    """jaxlib's client for a backend. JAX must already know `platform` by name."""
    client = Client(platform, get_backend(backend))
    register_lowerings(platform)
    opened = open_client(platform, api_capsule, {"client": ctypes.addressof(client)})
    # Destroying it joins its compiling threads with the GIL held. After Ctrl-C, one still needs it.
    return keep_for_ever(opened)
