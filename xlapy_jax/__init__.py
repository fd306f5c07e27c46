"""The entry point that JAX loads. It imports xlapy only when a program names an xlapy platform.

That is why it lies outside the `xlapy` package, whose import every JAX program would pay for.
"""

from __future__ import annotations

import contextlib
import os
import warnings
from typing import Any

from xlapy_jax import internals

PREFIX = "xlapy_"
#: Backends with their options, separated by spaces: `npu:devices=4 cpu:threads=1`.
OPTIONS_VARIABLE = "XLAPY_JAX_OPTIONS"


def initialize() -> None:
    import jax

    asked = [x for x in (jax.config.jax_platforms or "").split(",") if x.startswith(PREFIX)]
    for platform in asked:
        internals.register_platform(platform, _make_client)
    # Whatever another JAX has changed, it must not reach a program that does not use xlapy.
    with contextlib.suppress(Exception):
        internals.open_platforms_on_demand(PREFIX, _make_client)


def _make_client(platform: str) -> Any:
    import jax

    if problem := internals.unknown_version():
        warnings.warn(f"{platform} is {problem}", stacklevel=1)
    from xlapy.pjrt import make_client

    client = make_client(platform, _with_options(platform.removeprefix(PREFIX)))
    # JAX runs callbacks on its own CPU platform, even if the user lists only ours.
    if "cpu" not in (jax.config.jax_platforms or "cpu").split(","):
        internals.open_platform("cpu")
    return client


def _with_options(name: str) -> str:
    from xlapy import XlapyError
    from xlapy.backend import get_backend

    chosen = name
    for entry in os.environ.get(OPTIONS_VARIABLE, "").split():
        spec = entry.removeprefix(PREFIX)
        try:
            if get_backend(spec).name == name:
                chosen = spec
        except XlapyError as error:
            raise XlapyError(f"in {OPTIONS_VARIABLE}: {error}") from None
    return chosen
