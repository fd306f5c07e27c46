"""A compiled model: finds the program that serves a call, compiles one if none does, and runs."""

from __future__ import annotations

import itertools
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt
from attrs import define, evolve, field

from xlapy.backend import Backend, ProfileEvent
from xlapy.compiler.program import CompiledProgram
from xlapy.compiler.report import Report
from xlapy.compiler.settings import Settings
from xlapy.compiler.stages import Stages
from xlapy.compiler.target import Target
from xlapy.errors import StoppedError, UnsupportedError, XlapyError
from xlapy.importers.model import Model, Signature
from xlapy.importers.trace import NeedsValueError, Request, SizeMismatchError
from xlapy.ir import Array, TensorType, TupleType, Type
from xlapy.passes.fitting.precision import Overflow
from xlapy.runtime.arguments import (
    InputError,
    as_array,
    bind_arguments,
    inputs_by_position,
    nest,
    without_padding,
)
from xlapy.runtime.buckets import Buckets
from xlapy.runtime.capacities import PATIENCE, Capacities
from xlapy.runtime.device import Device, shared_device
from xlapy.runtime.donation import consume
from xlapy.runtime.model_file import Key, ModelFile, Precompiled, refuse_shape
from xlapy.runtime.padded_call import OutgrownError, PaddedRunner
from xlapy.runtime.runner import Environment, Runner
from xlapy.runtime.specializer import Recipe
from xlapy.threads import fork_safe

_Entry = Callable[[Sequence[Any]], tuple[Any, ...]]
#: So many compiles that could not be for capacities bring a warning.
_REPEATED_COMPILES = 3


@define(eq=False)
class _Specialization:
    program: CompiledProgram
    #: None for one from a file, whose `program` is only bytes until it is first used.
    recipe: Recipe | None
    runner: Runner | PaddedRunner | None = None
    last_used: int = 0
    #: The input types of its latest calls.
    calls: list[Sequence[Type]] = field(factory=list)

    @property
    def types(self) -> tuple[Type, ...]:
        extents = self.program.extents
        return extents.types if extents else self.program.parameter_types


@define
class _Call:
    types: tuple[Type, ...]
    #: Each input by its position.
    inputs: Mapping[int, Any]
    #: The sizes from data that its attempts have found, and the programs that those ruled out.
    measured: dict[str, int] = field(factory=dict)
    failed: list[_Specialization] = field(factory=list)
    unrolls: bool = False


class CompiledModel:
    """Made by `xlapy.compile`. Call it with the inputs, from any number of threads."""

    def __init__(
        self,
        model: Model,
        backend: Backend,
        settings: Settings,
        device: Device | None = None,
        buckets: Buckets | None = None,
    ) -> None:
        self.buckets = buckets
        self.model = model
        self.backend = backend
        self._settings = settings
        self._target = Target.of(backend, settings.custom_calls)
        if isinstance(model, Precompiled):
            model.check(self._target)
        self._device = device
        self._environment: Environment | None = None
        self._lock = fork_safe(threading.Lock())
        self._compiling = fork_safe(threading.RLock())
        #: How many programs it has made so far. Those from a file do not count.
        self.compilations = 0
        self._capacities = Capacities(
            buckets.sizes if buckets else {}, is_live=self._target.compiler.live_extents
        )
        saved = model.file.programs if isinstance(model, Precompiled) else {}
        self._cache = {key: _Specialization(program, None) for key, program in saved.items()}
        #: What the cache has let go, with no code. `save` compiles these again.
        self._dropped: dict[Key, Recipe] = {}
        #: The first value of each input that was compiled in, and those that have had another.
        self._first_values: dict[int, bytes] = {}
        self._varying: set[int] = set()
        self._specialized_count = 0
        #: For calls with plain arrays of shapes seen before, which need no more checking.
        self._shortcuts: dict[object, tuple[_Specialization, _Entry]] = {}
        self._clock = itertools.count(1)
        self._latest: _Specialization | None = None

    @property
    def signature(self) -> Signature:
        return self.model.signature

    def __call__(self, /, *arrays: Any, **named_arrays: Any) -> tuple[Any, ...]:
        """A `DeviceArray` for each tensor output, a tuple for a tuple, and None for a token."""
        key: object
        try:
            key = tuple([(type(array), array.shape, array.dtype) for array in arrays])
            shortcut = None if named_arrays else self._shortcuts.get(key)
        except (AttributeError, TypeError):
            key = shortcut = None
        if shortcut is not None:
            self._latest = specialization = shortcut[0]
            specialization.last_used = next(self._clock)
            return shortcut[1](arrays)
        return self._call(arrays, named_arrays, None if named_arrays else key)

    def entry_point(self) -> _Entry:
        """For fixed shapes, the call with no checks: from a list of arrays to the flat outputs."""
        runner = self._runner(self._serving(_Call(self.model.request().types, {}))[0])
        return runner.entry_point() if isinstance(runner, Runner) else lambda inputs: self(*inputs)

    def profile(self, /, *arrays: Any, **named_arrays: Any) -> list[ProfileEvent]:
        """Run once, and give the backends' account of where the time went."""
        return self.trace(*arrays, **named_arrays)[1]

    def trace(
        self, /, *arrays: Any, **named_arrays: Any
    ) -> tuple[tuple[Any, ...], list[ProfileEvent]]:
        """The outputs of one call, and its `profile`."""
        events: list[ProfileEvent] = []
        return self._call(arrays, named_arrays, None, events), events

    def prepare(
        self, *types: Type, static_values: Mapping[int, npt.ArrayLike] | None = None
    ) -> None:
        """Compile for these input types, by default the signature's or every bucket's, now."""
        if types or not self.buckets:
            given = types or (
                self._declared_types() if isinstance(self.model, Precompiled) else None
            )
            request = self.model.request(given, static_values)
            self._prepare(_Call(request.types, request.values), is_exact=not self.buckets)
            return
        for each in self.buckets.combinations(self.signature):
            self._prepare_bucket(each, static_values)
        extents = self._latest and self._latest.program.extents
        left = self.buckets.left_open(self.signature)
        if left and not (extents and self._latest and self._is_derived(left)):
            raise XlapyError(f"the open dimension(s) {', '.join(left)} need buckets too")

    def _is_derived(self, names: Sequence[str]) -> bool:
        return False

    def _prepare_bucket(
        self, types: Sequence[Type], static_values: Mapping[int, npt.ArrayLike] | None
    ) -> None:
        """A size that follows from others takes what they give it, whatever its own buckets are."""
        for _ in self.signature.open_axes(types):
            request = self.model.request(types, static_values)
            try:
                return self._prepare(_Call(request.types, request.values), is_exact=False)
            except SizeMismatchError as error:
                if not error.mended or min(error.mended.values()) < 0:
                    raise
                types = [
                    x.with_shape(error.mended.get((at, axis), n) for axis, n in enumerate(x.shape))
                    if isinstance(x, TensorType)
                    else x
                    for at, x in enumerate(types)
                ]
        raise XlapyError("no sizes of the buckets agree with one another")

    def _prepare(self, call: _Call, *, is_exact: bool) -> None:
        with self._compiling:
            found = self._find(call)
            if found and (found[0].types == call.types or isinstance(self.model, Precompiled)):
                self._latest = self._loaded(found[0])
            elif error := getattr(self._compile(call, is_exact=is_exact).recipe, "error", None):
                raise error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.xlapy` file with every bucket, and each shape that is compiled so far."""
        if isinstance(self.model, Precompiled):
            return self.model.file.write(path)
        if self.buckets or not self._cache:
            self.prepare()
        with self._lock:
            held, dropped = dict(self._cache), dict(self._dropped)
        programs = {key: recipe.program() for key, recipe in dropped.items() if key not in held}
        programs |= {key: each.program for key, each in held.items()}
        return ModelFile.of(self.model, self.buckets, programs).write(path)

    def overflows(self, /, *arrays: Any, **named_arrays: Any) -> list[Overflow]:
        """The nodes whose values on this sample are beyond `precision`, in the order they run."""
        types, leaves = bind_arguments(self.signature, arrays, named_arrays)
        stages = self.stages(*types, static_values=inputs_by_position(types, leaves))
        if stages.narrowing is None:
            raise XlapyError("nothing can overflow: the model was compiled with no precision=")
        samples = [each if each is None else np.asarray(each) for each in leaves]
        return list(stages.narrowing.overflows(stages.optimized, samples))

    def stages(
        self, *types: Type, static_values: Mapping[int, npt.ArrayLike] | None = None
    ) -> Stages:
        """A fresh pipeline for these input types, by default the signature's, to look into."""
        recipe = self._recipe(self.model.request(types or None, static_values))
        stages = recipe.stages()[0]
        if recipe.error:
            raise recipe.error
        return stages

    @property
    def report(self) -> Report:
        """About the specialisation that was used last."""
        if self._latest is None:
            return Report(self._target.name)
        report = self._latest.program.report
        if self._environment is None:
            return report
        executor = self._environment.device.executor
        peak = executor.memory_statistics().peak_bytes_in_use
        return evolve(report, peak_device_bytes=peak, counters=dict(executor.counters()))

    @property
    def device(self) -> Device:
        """Opened on first use."""
        return self._open().device

    def infeed(self, *arrays: Any) -> None:
        """Queue the data for one `stablehlo.infeed`, before the call or during it."""
        try:
            data = list(map(as_array, arrays))
        except InputError as error:
            raise InputError(f"infeed takes arrays, {error}") from None
        self._open().infeed.put(data)

    def outfeed(self, timeout: float | None = None) -> tuple[Array, ...]:
        """The data of the next `stablehlo.outfeed`. By default it waits for `feed_timeout`."""
        return self._open().outfeed.get(self._settings.feed_timeout if timeout is None else timeout)

    def __repr__(self) -> str:
        return f"<compiled for {self._target.name}: {self.signature}>"

    def _declared_types(self) -> tuple[Type, ...]:
        """The signature's input types, or none if one is open."""
        types = tuple(each.type for each in self.signature.inputs if isinstance(each.type, Type))
        return types if len(types) == len(self.signature.inputs) else ()

    def _call(
        self,
        arrays: Sequence[Any],
        named: Mapping[str, Any],
        key: object,
        events: list[ProfileEvent] | None = None,
    ) -> tuple[Any, ...]:
        """A program that assumed wrongly of a size from data gives way to one that is right."""
        types, leaves = bind_arguments(self.signature, arrays, named, keeps_padding=True)
        call, seed = _Call(types, inputs_by_position(types, leaves)), list[Any]()
        failure: OutgrownError | None = None
        while True:
            try:
                specialization, sizes = self._serving(call, for_profile=events is not None)
            except (InputError, UnsupportedError):
                if failure and (call.unrolls or not self._may_compile):
                    raise failure from None
                raise
            runner, recipe = self._runner(specialization), specialization.recipe
            if isinstance(runner, Runner):
                return self._call_exact(specialization, runner, arrays, leaves, key, events)
            try:
                outputs = runner.run(list(call.inputs.values()), sizes, seed, events)
                if not (recipe and recipe.error):
                    return outputs
                measured = {
                    x: sizes[at] for x, at in specialization.program.extents.measures.items()
                }  # type: ignore[union-attr]
            except OutgrownError as error:
                failure, measured = error.with_traceback(None), error.measured  # type: ignore[assignment]
                call.unrolls = call.unrolls or not measured
            call.measured.update(measured)
            call.failed.append(specialization)
            if len(call.failed) > len(self._cache) + 2 * len(call.measured) + 2:
                raise failure or recipe.error  # type: ignore[union-attr,misc]

    def _call_exact(
        self,
        specialization: _Specialization,
        runner: Runner,
        arrays: Sequence[Any],
        given: Sequence[Any],
        key: object,
        events: list[ProfileEvent] | None,
    ) -> tuple[Any, ...]:
        program, leaves, entry = (
            specialization.program,
            without_padding(given),
            runner.entry_point(),
        )
        is_plain = len(arrays) == len(leaves) and all(a is b for a, b in zip(arrays, leaves))
        if is_plain and key and not any(isinstance(x, TupleType) for x in program.result_types):
            with self._lock:
                if specialization in self._cache.values():
                    self._shortcuts[key] = specialization, entry
        outputs = entry(leaves) if events is None else runner.run(leaves, events)
        consume(given, program.donated)
        return nest(program.result_types, iter(outputs))

    @property
    def _may_compile(self) -> bool:
        return self._settings.compile_on_call and not isinstance(self.model, Precompiled)

    def _serving(
        self, call: _Call, *, for_profile: bool = False
    ) -> tuple[_Specialization, dict[int, int]]:
        """A program for the call, and the sizes of its symbols."""
        if not (found := self._find(call)):
            if not self._may_compile:
                self._refuse(call)
            with self._compiling:
                if not (found := self._find(call)):
                    made = self._compile(call)
                    sizes = _sizes_for(made, call)
                    assert sizes is not None
                    found = made, sizes
        self._latest = specialization = self._loaded(found[0])
        specialization.last_used = next(self._clock)
        recipe, extents = specialization.recipe, specialization.program.extents
        if for_profile and recipe and specialization.program.report.loaded_from:
            # Saved code has no probes and no names for its kernels.
            fresh = recipe.program(use_cache=False)
            with self._lock:
                specialization.program, specialization.runner = fresh, None
                self._shortcuts = {}
        if extents and extents.places and self._may_compile:
            specialization.calls.append(call.types)
            if len(specialization.calls) >= PATIENCE:
                calls, specialization.calls = specialization.calls, []
                self._compile_closer(specialization, calls, call)
        return found

    def _compile_closer(
        self, loose: _Specialization, calls: Sequence[Sequence[Type]], call: _Call
    ) -> None:
        assert loose.program.extents and loose.recipe
        if calls and self._compiling.acquire(blocking=False):
            try:
                if types := self._capacities.closer_types(loose.program.extents, calls):
                    request = loose.recipe.request
                    values = {x: call.inputs[x] for x in call.inputs if types[x] == call.types[x]}
                    closer = _Call(tuple(types), values, dict(request.measured))
                    if (found := self._find(closer)) and found[0] is loose:
                        self._compile(closer)
            finally:
                self._compiling.release()

    def _find(self, call: _Call) -> tuple[_Specialization, dict[int, int]] | None:
        """Of those that serve it, the one with the least padding, and then the latest used."""
        if (exact := self._cache.get((call.types,))) and not exact.program.extents:
            return exact, {}
        with self._lock:
            padded = [each for each in self._cache.values() if each.program.extents]
        padded.sort(key=lambda each: (each.program.extents.volume, -each.last_used))  # type: ignore[union-attr]
        for each in padded:
            if each not in call.failed and (sizes := _sizes_for(each, call)) is not None:
                return each, sizes
        return None

    def _refuse(self, call: _Call) -> NoReturn:
        subject = str(self.model.path) if isinstance(self.model, Precompiled) else "the call"
        compiled = [each.types for each in list(self._cache.values())]
        refuse_shape(subject, self.signature, call.types, compiled)

    def _recipe(self, request: Request) -> Recipe:
        return Recipe(self.model, self._target, self._settings, request, self._capacities.limits)

    def _compile(self, call: _Call, *, is_exact: bool = False) -> _Specialization:
        if isinstance(self.model, Precompiled):
            self._refuse(call)
        request, settings = self.model.request(call.types, call.inputs), self._settings
        open_axes = self._capacities.open_axes(call.types)
        is_exact = is_exact or settings.exact_shapes
        for index, first in self._first_values.items():
            if index in request.values and request.values[index].tobytes() != first:
                self._varying.add(index)
        recipe = self._recipe(
            evolve(
                request,
                open_axes=frozenset() if is_exact else open_axes,
                varying=frozenset(() if is_exact else self._varying),
                measured=dict(call.measured),
                unrolls=call.unrolls,
            )
        )
        try:
            program = recipe.program()
        except Exception as error:
            if not recipe.request.open_axes or isinstance(error, NeedsValueError | StoppedError):
                raise
            # If the fault is the call's, this names it with numbers. If not, it has been avoided.
            cause = str(error).splitlines()[0] if str(error) else type(error).__name__
            recipe = evolve(
                recipe.exact(f"its padded graph failed: {cause}"), limits=self._capacities.limits
            )
            program = None
        specialization = _Specialization(
            program or recipe.program(), recipe, None, next(self._clock)
        )
        self.compilations += 1
        extents = specialization.program.extents
        if not recipe.error:
            self._keep((specialization.types, *[self.compilations] * bool(extents)), specialization)
        for index, value in extents.values.items() if extents else ():
            self._first_values.setdefault(index, value.tobytes())
        self._specialized_count += bool(recipe.reasons and not is_exact)
        if recipe.reasons and not is_exact and self._specialized_count == _REPEATED_COMPILES:
            subject = self.model.name or "the model"
            warnings.warn(
                f"{subject} keeps compiling, since {'; '.join(recipe.reasons)}", stacklevel=5
            )
        return specialization

    def _keep(self, key: Key, specialization: _Specialization) -> None:
        with self._lock:
            self._latest = self._cache[key] = specialization
            # What may not be compiled again must not be forgotten.
            while len(self._cache) > self._settings.cache_size and self._settings.compile_on_call:
                oldest = min(self._cache, key=lambda key: self._cache[key].last_used)
                self._dropped[oldest] = self._cache[oldest].recipe  # type: ignore[assignment]
                self._drop(oldest)

    def _loaded(self, specialization: _Specialization) -> _Specialization:
        if isinstance(self.model, Precompiled) and not specialization.last_used:
            with self._compiling:
                if not specialization.last_used:
                    parts = specialization.program, self._target, self._settings
                    specialization.program = self.model.restore(*parts)
                    specialization.last_used = next(self._clock)
        return specialization

    def _runner(self, specialization: _Specialization) -> Runner | PaddedRunner:
        if (runner := specialization.runner) is None:
            program, environment = specialization.program, self._open()
            fills = self.buckets.padding if self.buckets else {}
            make = partial(PaddedRunner, fills=fills) if program.extents else Runner
            runner = specialization.runner = make(program, environment)
        return runner

    def _drop(self, key: Key) -> None:
        gone = self._cache.pop(key, None)
        self._shortcuts = {k: kept for k, kept in self._shortcuts.items() if kept[0] is not gone}

    def _open(self) -> Environment:
        with self._lock:
            if self._environment is None:
                device = self._device or shared_device(self.backend)
                self._environment = Environment.on(device, self._settings)
            return self._environment


def _sizes_for(specialization: _Specialization, call: _Call) -> dict[int, int] | None:
    if not (extents := specialization.program.extents):
        return {}
    sizes = extents.bind(call.types, call.inputs.get)
    if sizes is None or not call.measured:
        return sizes
    known = {at: call.measured[x] for x, at in extents.measures.items() if x in call.measured}
    return sizes if extents.admits(sizes | known) else None
