"""Finds the converter for an op's name."""

from __future__ import annotations

from functools import cache

from xlapy.errors import UnsupportedError
from xlapy.importers.stablehlo import (
    arithmetic,
    chlo,
    collectives,
    control,
    core,
    custom_calls,
    deprecated,
    dynamic,
    quantized,
    sharding,
)
from xlapy.importers.stablehlo.site import Converter
from xlapy.text.spelling import native_ops

#: The newest StableHLO all of whose features, but for the refusals below, have a converter.
STABLEHLO_VERSION = (1, 24, 0)

_REFUSALS = {
    "stablehlo.async_done": "asynchronous collectives are",
    "stablehlo.async_start": "asynchronous collectives are",
    "stablehlo.cross-replica-sum": "this deprecated form of all_reduce is",
}


@cache
def _converters() -> dict[str, Converter]:
    converters = {name: core.plain(op_class) for name, op_class in native_ops().items()}
    families = (core, arithmetic, control, dynamic, deprecated, chlo, custom_calls, collectives)
    for family in (*families, sharding):
        converters.update(family.CONVERTERS)
    return converters | quantized.CONVERTERS


def converter_for(name: str) -> Converter:
    converter = _converters().get(name)
    if converter is None and name.startswith("mhlo."):  # TensorFlow's spelling of a few CHLO ops.
        converter = _converters().get(f"chlo.{name.removeprefix('mhlo.')}")
    if converter is not None:
        return converter
    if name in _REFUSALS:
        raise UnsupportedError(f"{name}: {_REFUSALS[name]} not supported")
    raise UnsupportedError(f"unknown op {name[:80]!r}")
