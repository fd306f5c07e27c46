"""Compiles a model to files that run with no Python."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence

import numpy.typing as npt
from attrs import evolve

from xlapy.backend import AotCompilationOptions, Backend
from xlapy.compiler.donation import Donate, aliases_of, resolve_donations
from xlapy.compiler.plan import HostStep
from xlapy.compiler.settings import DEFAULT_BACKEND
from xlapy.compiler.stages import Stages
from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.model import Model, static_inputs
from xlapy.ir import Function, Module, TensorType, Type, ops
from xlapy.passes import PassOptions
from xlapy.passes.hidden import Hidden, drop_checks, is_for_checks, spoil_on_failure
from xlapy.passes.tuples import leaf_names
from xlapy.runtime.api import as_model, compile


def _among_kept_inputs(
    donate: Donate, model: Model, static: Sequence[int]
) -> dict[int, int | None]:
    """`donate`, by position among the inputs that are not static."""
    kept = [index for index in range(len(model.signature.inputs)) if index not in static]
    donations = resolve_donations(donate, model.signature)
    if refused := donations.keys() - kept:
        which = model.signature.describe_input(min(refused))
        raise XlapyError(f"cannot donate {which}: it decides a shape, so it is compiled in")
    return {kept.index(position): output for position, output in donations.items()}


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

    A static input is compiled in, and is no input of the bundle. `donate` and `passes` are as for
    `xlapy.compile`.
    """
    model = as_model(model)
    module = model.standalone(types or None, static_values)
    static = static_inputs(model, types or None, static_values) if donate else ()
    donate = _among_kept_inputs(donate, model, static)
    named = map(leaf_names, module.output_names, module.main.result_types)
    names = tuple(name for leaves in named for name in leaves)
    options = options or AotCompilationOptions()
    options = evolve(options, output_names=options.output_names or names)
    passes = passes or options.passes
    compiled = compile(module, backend, fallback=False, donate=donate, passes=passes, lazy=True)
    stages = _fit_hidden(compiled.stages())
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
    elif all(isinstance(each, TensorType) for each in stages.graph.result_types):
        spoiling = Stages(spoil_on_failure(stages.graph), target, stages.settings)
        if not (spoiling.graph.has_effects or target.declined_nodes(spoiling.lowered)):
            return spoiling
    warnings.warn(
        f"a bundle of {target.name!r} cannot make the model's {len(hidden.checks)} run-time "
        "check(s): its caller must pass valid inputs",
        stacklevel=3,
    )
    return Stages(drop_checks(stages.graph), target, stages.settings)
