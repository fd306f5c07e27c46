"""The built-in lowerings."""

from __future__ import annotations

import importlib
from functools import cache

from xlapy.ir import Op
from xlapy.passes.rewrite import Rule

#: The modules of this package that export `LOWERINGS`. For one op, earlier modules are tried first.
MODULES: tuple[str, ...] = (
    # Keep one name per line.
    "shape",
    "contraction",
    "convolution",
    "packed",
    "reduction",
    "mapping",
    "scan",
    "window",
    "indexing",
    "sort",
    "top_k",
    "complex_numbers",
    "complex_functions",
    "fft",
    "linalg",
    "narrow_types",
    "normalization",
    "attention",
    "scalar.bits",
    "scalar.error_function",
    "scalar.exact",
    "scalar.exponential",
    "scalar.gamma",
    "scalar.logarithm",
    "scalar.power",
    "scalar.remainder",
    "scalar.trigonometric",
)


@cache
def built_in_lowerings() -> dict[type[Op], tuple[Rule, ...]]:
    merged: dict[type[Op], tuple[Rule, ...]] = {}
    for name in MODULES:
        for kind, rules in importlib.import_module(f"{__package__}.{name}").LOWERINGS.items():
            merged[kind] = (*merged.get(kind, ()), *rules)
    return merged
