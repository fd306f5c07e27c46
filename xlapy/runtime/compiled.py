"""A compiled model: specialises on first sight of a shape, and runs."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
from attrs import evolve

from xlapy.backend import Backend, ProfileEvent
from xlapy.compiler.cache import compile_through_cache
from xlapy.compiler.program import CompiledProgram
from xlapy.compiler.report import Report
from xlapy.compiler.settings import Settings
from xlapy.compiler.stages import Stages
from xlapy.compiler.target import Target
from xlapy.errors import CheckError, XlapyError
from xlapy.importers.model import Model, Signature
from xlapy.ir import Array, TupleType, Type
from xlapy.passes.fitting.precision import Overflow
from xlapy.runtime.arguments import (
    InputError,
    as_array,
    bind_arguments,
    nest,
    values_of_static_inputs,
)
from xlapy.runtime.buckets import Buckets, Trim
from xlapy.runtime.device import Device, shared_device
from xlapy.runtime.model_file import (
    Key,
    ModelFile,
    Precompiled,
    refuse_shape,
    specialization_key,
)
from xlapy.runtime.runner import Environment, Runner
from xlapy.threads import fork_safe

_Entry = Callable[[Sequence[Any]], tuple[Any, ...]]


class _Specialization:
    """The model for one set of shapes: compiled once and loaded once, whoever asks first."""

    def __init__(self, compile: Callable[[], CompiledProgram]) -> None:
        self.compile = compile
        self._lock = fork_safe(threading.RLock())
        self._program: CompiledProgram | None = None
        self._runner: Runner | None = None
        self.last_used = 0

    @property
    def is_compiled(self) -> bool:
        return self._program is not None

    def program(self) -> CompiledProgram:
        with self._lock:
            if self._program is None:
                self._program = self.compile()
            return self._program

    def runner(self, open_environment: Callable[[], Environment]) -> Runner:
        with self._lock:
            if self._runner is None:
                self._runner = Runner(self.program(), open_environment())
            return self._runner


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
        self._cache: dict[Key, _Specialization] = {}
        #: What the cache has let go, with no code. `save` compiles these again.
        self._dropped: dict[Key, Callable[[], CompiledProgram]] = {}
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
        if padded := self._pad(arrays, named_arrays):
            try:
                return padded[1](self(*padded[0]))
            except CheckError:
                if not self._can_retry_unpadded():
                    raise
        specialization, leaves = self._bind(arrays, named_arrays)
        entry = specialization.runner(self._open).entry_point()
        result_types = specialization.program().result_types
        if any(isinstance(type_, TupleType) for type_ in result_types):
            return nest(result_types, iter(entry(leaves)))
        if key is not None and not named_arrays and self._needs_no_checks(arrays, leaves):
            with self._lock:
                if specialization in self._cache.values():
                    self._shortcuts[key] = specialization, entry
        return entry(leaves)

    def entry_point(self) -> _Entry:
        """For fixed shapes, the call with no checks: from a list of arrays to the flat outputs."""
        return self._specialize(self._declared_types(), {}).runner(self._open).entry_point()

    def profile(self, /, *arrays: Any, **named_arrays: Any) -> list[ProfileEvent]:
        """Run once, and give the backends' account of where the time went."""
        return self.trace(*arrays, **named_arrays)[1]

    def trace(
        self, /, *arrays: Any, **named_arrays: Any
    ) -> tuple[tuple[Any, ...], list[ProfileEvent]]:
        """The outputs of one call, and its `profile`."""
        if padded := self._pad(arrays, named_arrays):
            outputs, events = self.trace(*padded[0])
            return padded[1](outputs), events
        specialization, leaves = self._bind(arrays, named_arrays, for_profile=True)
        events = []
        outputs = specialization.runner(self._open).run(leaves, events)
        return nest(specialization.program().result_types, iter(outputs)), events

    def prepare(
        self, *types: Type, static_values: Mapping[int, npt.ArrayLike] | None = None
    ) -> None:
        """Compile for these input types, by default the signature's or every bucket's, now."""
        values = {index: np.asarray(value) for index, value in (static_values or {}).items()}
        buckets = None if types else self.buckets
        if buckets and (left := buckets.left_open(self.signature)):
            raise XlapyError(f"the open dimension(s) {', '.join(left)} need buckets too")
        for each in buckets.combinations(self.signature) if buckets else [types]:
            self._specialize(each or self._declared_types(), values)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.xlapy` file with every bucket, and each shape that is compiled so far."""
        if isinstance(self.model, Precompiled):
            return self.model.file.write(path)
        if self.buckets or not self._cache:
            self.prepare()
        with self._lock:
            held = {key: _Specialization(make) for key, make in self._dropped.items()} | self._cache
        programs = {key: each.program() for key, each in held.items()}
        return ModelFile.of(self.model, self.buckets, programs).write(path)

    def overflows(self, /, *arrays: Any, **named_arrays: Any) -> list[Overflow]:
        """The nodes whose values on this sample are beyond `precision`, in the order they run."""
        types, leaves = bind_arguments(self.signature, arrays, named_arrays)
        values = values_of_static_inputs(self.signature, types, leaves)
        stages = self.stages(*types, static_values=values)
        if stages.narrowing is None:
            raise XlapyError("nothing can overflow: the model was compiled with no precision=")
        samples = [each if each is None else np.asarray(each) for each in leaves]
        return list(stages.narrowing.overflows(stages.optimized, samples))

    def stages(
        self, *types: Type, static_values: Mapping[int, npt.ArrayLike] | None = None
    ) -> Stages:
        """A fresh pipeline for these input types, by default the signature's, to look into."""
        return _stages(self.model, self._target, self._settings, types, static_values)

    @property
    def report(self) -> Report:
        """About the specialisation that was used last."""
        if self._latest is None:
            return Report(self._target.name)
        report = self._latest.program().report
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

    def _needs_no_checks(self, arrays: Sequence[Any], leaves: Sequence[Any]) -> bool:
        unchanged = len(arrays) == len(leaves) and all(a is b for a, b in zip(arrays, leaves))
        return unchanged and not any(each.is_static for each in self.signature.inputs)

    def _pad(
        self, arrays: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[list[Any], Trim] | None:
        """None if the call needs no padding."""
        if self.buckets is None:
            return None
        types, leaves = bind_arguments(self.signature, arrays, named)
        given = nest(types, iter(leaves))
        padded, trim = self.buckets.pad(given)
        return (padded, trim) if any(a is not b for a, b in zip(padded, given)) else None

    def _can_retry_unpadded(self) -> bool:
        """Whether the padding may be what failed a check, and the call can be made again."""
        assert self.buckets and self._latest
        settings, buckets = self._settings, self.buckets
        return (
            any(buckets.can_pad(each) and not each.repeats_a_row for each in buckets.dimensions)
            and settings.compile_on_call
            and not isinstance(self.model, Precompiled)
            and not (settings.donate or self._latest.program().plan.has_effects)
        )

    def _bind(
        self, arrays: Sequence[Any], named: Mapping[str, Any], for_profile: bool = False
    ) -> tuple[_Specialization, list[Any]]:
        types, leaves = bind_arguments(self.signature, arrays, named)
        values = values_of_static_inputs(self.signature, types, leaves)
        key = specialization_key(types, values)
        is_loaded = isinstance(self.model, Precompiled)
        if not (self._settings.compile_on_call or is_loaded or key in self._cache):
            refuse_shape("the call", types, list(self._cache), self.buckets)
        specialization = self._specialize(types, values)
        if for_profile and not is_loaded and specialization.program().report.loaded_from:
            # Saved code has no probes and no names for its kernels.
            with self._lock:
                self._drop(key)
            specialization = self._specialize(types, values, use_cache=False)
        return specialization, leaves

    def _specialize(
        self, types: tuple[Type, ...], values: Mapping[int, Array], use_cache: bool = True
    ) -> _Specialization:
        key = specialization_key(types, values)
        with self._lock:
            if (specialization := self._cache.get(key)) is None:
                parts = self.model, self._target, self._settings
                make = partial(_compile, *parts, types, values, use_cache)
                specialization = self._cache[key] = _Specialization(make)
            specialization.last_used = next(self._clock)
        try:
            specialization.program()
        except BaseException:
            with self._lock:
                self._cache.pop(key, None)
            raise
        self._latest = specialization
        with self._lock:
            # What may not be compiled again must not be forgotten.
            while len(self._cache) > self._settings.cache_size and self._settings.compile_on_call:
                oldest = min(self._cache, key=lambda key: self._cache[key].last_used)
                if self._cache[oldest].is_compiled:
                    self._dropped[oldest] = self._cache[oldest].compile
                self._drop(oldest)
        return specialization

    def _drop(self, key: Key) -> None:
        gone = self._cache.pop(key, None)
        self._shortcuts = {k: kept for k, kept in self._shortcuts.items() if kept[0] is not gone}

    def _open(self) -> Environment:
        with self._lock:
            if self._environment is None:
                device = self._device or shared_device(self.backend)
                self._environment = Environment.on(device, self._settings)
            return self._environment


def _compile(
    model: Model,
    target: Target,
    settings: Settings,
    types: tuple[Type, ...],
    values: Mapping[int, Array],
    use_cache: bool,
) -> CompiledProgram:
    if isinstance(model, Precompiled):
        return model.restore(types, specialization_key(types, values), target, settings)
    stages = _stages(model, target, settings, types, values)
    return compile_through_cache(stages) if use_cache else stages.program


def _stages(
    model: Model,
    target: Target,
    settings: Settings,
    types: Sequence[Type],
    static_values: Mapping[int, npt.ArrayLike] | None,
) -> Stages:
    return Stages(model.specialize(types or None, static_values).main, target, settings)
