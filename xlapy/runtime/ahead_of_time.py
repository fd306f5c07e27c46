"""Compiles a model to files that run with no Python."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence

import numpy.typing as npt
from attrs import evolve

from xlapy.backend import AotCompilationOptions, Backend, Compiler, get_backend
from xlapy.backend.compiler import makes_bundles
from xlapy.compiler.donation import Donate, aliases_of, resolve_donations
from xlapy.compiler.plan import HostStep
from xlapy.compiler.settings import DEFAULT_BACKEND, Settings
from xlapy.compiler.stages import Stages
from xlapy.compiler.target import Target
from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.images import DECODE_IMAGE, decode_image
from xlapy.importers.model import Model, static_inputs
from xlapy.ir import Function, Module, TensorType, Type, ops
from xlapy.passes import PassOptions
from xlapy.passes.hidden import Hidden, drop_checks, is_for_checks, spoil_on_failure
from xlapy.passes.tuples import leaf_names
from xlapy.runtime.api import as_model
from xlapy.runtime.buckets import make_buckets
from xlapy.runtime.bundle_programs import as_aot_programs, draft_programs

NEEDED_FOR_BUNDLES = (
    "for a bundle, its compiler must be a CrossCompiler, or make launch lists and have a driver "
    "table in C, or override compile_bundle"
)
_MAX_THREADS = 1024


def compile_ahead_of_time(
    model: Model | Module | Function,
    options: AotCompilationOptions | None = None,
    backend: str | Backend = DEFAULT_BACKEND,
    *,
    types: Sequence[Type] = (),
    static_values: Mapping[int, npt.ArrayLike] | None = None,
    buckets: Mapping[str, Iterable[int]] | None = None,
    donate: Donate = (),
    passes: PassOptions | None = None,
) -> Mapping[str, bytes]:
    """The content of each file, by name. `types` and `static_values` fix open dimensions.

    A static input is compiled in, and is no input of the bundle. `buckets`, `donate` and `passes`
    are as for `xlapy.compile`.
    """
    model, options = as_model(model), options or AotCompilationOptions()
    options = evolve(options, passes=passes or options.passes)
    settings = Settings(
        fallback=False,
        optimize=True,
        passes=options.passes,
        custom_calls={DECODE_IMAGE: decode_image},
        cache_size=1,
        compile_on_call=False,
        feed_timeout=None,
        poison=False,
    )
    target = Target.of(get_backend(backend), settings.custom_calls)
    is_bundle = makes_bundles(type(target.compiler))
    if not 1 <= options.threads <= _MAX_THREADS:
        raise XlapyError(f"threads must be from 1 to {_MAX_THREADS}, not {options.threads}")
    if (buckets or options.threads > 1) and not is_bundle:
        asked = "several capacities" if buckets else "a thread pool"
        raise UnsupportedError(f"{target.name!r} cannot ship {asked}: {NEEDED_FOR_BUNDLES}")

    donations = resolve_donations(donate, model.signature)
    module = None if buckets else _static_module(model, types, static_values, is_bundle)
    if module:
        static = static_inputs(model, types or None, static_values) if donations else ()
        _refuse_static_donations(model, donations, static)
        kept = [index for index in range(len(model.signature.inputs)) if index not in static]
        settings = evolve(settings, donate={kept.index(x): y for x, y in donations.items()})
        return _compile_fixed(module, target, settings, options)

    model = _with_types(model, types) if types else model
    sized = make_buckets(model, buckets or {}, None)
    drafts = draft_programs(model, target, settings, sized, static_values)
    static = sorted({index for each in drafts for index in each.extents.values})
    _refuse_static_donations(model, donations, static)
    for which in map(model.signature.describe_input, static if sized.dimensions else ()):
        fate = "its value is compiled in, and it is no longer an input"
        warnings.warn(f"{which} decides a shape, so {fate}", stacklevel=2)
    for each in drafts:
        fitted = _fit_for_bundle(each.stages)
        if each.extents.checked and not fitted.hidden.checks:
            unchecked = f"check that {each.extents.checked[0]} is within its capacity"
            raise UnsupportedError(f"a bundle of {target.name!r} cannot {unchecked}")
        each.stages = fitted
    programs, aliases = as_aot_programs(drafts, donations)
    names = _output_names(options, model.signature.output_names, drafts[-1].output_types)
    options = evolve(options, output_names=names, aliases=aliases)
    return target.compiler.compile_bundle(programs, options)


def _static_module(
    model: Model,
    types: Sequence[Type],
    static_values: Mapping[int, npt.ArrayLike] | None,
    is_bundle: bool,
) -> Module | None:
    """None if a size comes from data, and the bundle can have capacities for it."""
    try:
        return model.standalone(types or None, static_values)
    except UnsupportedError:
        if is_bundle and model.trace(model.request(types or None, static_values)).symbols.from_data:
            return None
        raise


def _compile_fixed(
    module: Module, target: Target, settings: Settings, options: AotCompilationOptions
) -> Mapping[str, bytes]:
    stages, compiler = _fit_for_bundle(Stages(module.main, target, settings)), target.compiler
    options = evolve(
        options,
        output_names=_output_names(options, module.output_names, module.main.result_types),
        hidden=stages.hidden,
        aliases=aliases_of(stages.donations) or options.aliases,
    )
    files = compiler.compile_ahead_of_time(stages.lowered, options)
    is_default = type(compiler).compile_ahead_of_time is Compiler.compile_ahead_of_time
    if is_default and not makes_bundles(type(compiler)):
        warnings.warn(
            f"{target.name!r} makes no bundles: {', '.join(files)} is its serialised executable, "
            f"which only the backend's load_executable reads; {NEEDED_FOR_BUNDLES}",
            stacklevel=3,
        )
    return files


def _with_types(model: Model, types: Sequence[Type]) -> Model:
    checked = model.request(types).types
    inputs = tuple(evolve(each, type=x) for each, x in zip(model.signature.inputs, checked))
    return evolve(model, signature=evolve(model.signature, inputs=inputs))


def _output_names(
    options: AotCompilationOptions, names: Sequence[str], types: Sequence[Type]
) -> tuple[str, ...]:
    return options.output_names or tuple(x for each in map(leaf_names, names, types) for x in each)


def _refuse_static_donations(model: Model, donated: Iterable[int], static: Iterable[int]) -> None:
    if refused := set(donated) & set(static):
        which = model.signature.describe_input(min(refused))
        raise XlapyError(f"cannot donate {which}: it decides a shape, so it is compiled in")


def _fit_for_bundle(stages: Stages) -> Stages:
    stages = _fit_hidden(stages)
    for step in stages.plan.walk():
        if isinstance(step, HostStep) and not step.regions:
            place = f"{step.node.location}: " if step.node.location else ""
            raise UnsupportedError(f"{place}a bundle has no host to carry out {step.node.op.name}")
    for each in (*stages.lowered.parameter_types, *stages.lowered.result_types):
        if not isinstance(each, TensorType) and makes_bundles(type(stages.target.compiler)):
            raise UnsupportedError(f"a bundle takes and gives only tensors, not {each}")
    return stages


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
        stacklevel=5,
    )
    return Stages(drop_checks(stages.graph), target, stages.settings)
