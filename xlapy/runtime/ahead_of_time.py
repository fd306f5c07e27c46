"""Compiles a model to files that run with no Python."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence

import numpy.typing as npt
from attrs import evolve

from xlapy.backend import AotCompilationOptions, Backend
from xlapy.compiler.donation import Donate, aliases_of
from xlapy.compiler.plan import HostStep
from xlapy.compiler.settings import DEFAULT_BACKEND
from xlapy.compiler.stages import Stages
from xlapy.errors import UnsupportedError
from xlapy.importers.model import Model
from xlapy.ir import Function, Module, Type, ops
from xlapy.passes import PassOptions
from xlapy.passes.hidden import Hidden, drop_checks, is_for_checks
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
    stages = _fit_hidden(stages)
    for step in stages.plan.walk():
        if isinstance(step, HostStep) and not step.regions:
            place = f"{step.node.location}: " if step.node.location else ""
            raise UnsupportedError(f"{place}a bundle has no host to carry out {step.node.op.name}")
    options = evolve(
        options,
        hidden=stages.hidden,
        passes=passes,
        aliases=aliases_of(stages.donations) or options.aliases,
    )
    return stages.target.compiler.compile_ahead_of_time(stages.lowered, options)


def _fit_hidden(stages: Stages) -> Stages:
    """A bundle of the backend's own making has the model's signature, and no way to fail."""
    hidden, target = stages.hidden, stages.target
    if hidden == Hidden():
        return stages
    if target.compiler.bundles_hidden_values:
        if not any(map(is_for_checks, target.declined_nodes(stages.lowered))):
            return stages
    elif hidden.takes_seed:
        draw = next(x for x in stages.narrowed.walk() if isinstance(x.op, ops.FreshSeed))
        place = f"{draw.location}: " if draw.location else ""
        raise UnsupportedError(
            f"{place}a bundle of {target.name!r} has no random state, so every call would draw "
            "the same numbers: pass the noise, or the state of a generator, as an input"
        )
    warnings.warn(
        f"a bundle of {target.name!r} cannot fail, so it lacks the model's "
        f"{len(hidden.checks)} run-time check(s): its caller must pass valid inputs",
        stacklevel=3,
    )
    return Stages(drop_checks(stages.graph), target, stages.settings)
