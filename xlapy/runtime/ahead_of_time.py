"""Compiles a model to files that run with no Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy.typing as npt
from attrs import evolve

from xlapy.backend import AotCompilationOptions, Backend
from xlapy.compiler.donation import Donate, aliases_of
from xlapy.compiler.plan import HostStep
from xlapy.compiler.settings import DEFAULT_BACKEND
from xlapy.errors import UnsupportedError
from xlapy.importers.model import Model
from xlapy.ir import Function, Module, Type
from xlapy.passes import PassOptions
from xlapy.runtime.api import compile


def compile_ahead_of_time(
    model: Model | Module | Function,
    options: AotCompilationOptions | None = None,
    backend: str | Backend = DEFAULT_BACKEND,
    *,
    types: Sequence[Type] = (),
    static_values: Mapping[int, npt.ArrayLike] | None = None,
    donate: Donate = (),
    passes: PassOptions | None = None,
) -> Mapping[str, bytes]:
    """The content of each file, by name. `types` and `static_values` fix open dimensions.

    `donate` and `passes` are as for `xlapy.compile`.
    """
    options = options or AotCompilationOptions()
    passes = passes or options.passes
    compiled = compile(model, backend, fallback=False, donate=donate, passes=passes, lazy=True)
    stages = compiled.stages(*types, static_values=static_values)
    for step in stages.plan.walk():
        if isinstance(step, HostStep) and not step.regions:
            place = f"{step.node.location}: " if step.node.location else ""
            raise UnsupportedError(f"{place}a bundle has no host to carry out {step.node.op.name}")
    options = evolve(
        options, passes=passes, aliases=aliases_of(stages.donations) or options.aliases
    )
    return stages.target.compiler.compile_ahead_of_time(stages.lowered, options)
