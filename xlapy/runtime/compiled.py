"""A compiled model: what a user calls."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
from attrs import evolve

from xlapy.backend import Backend, BackendUnavailableError, OutOfMemoryError, ProfileEvent
from xlapy.compiler.report import Report
from xlapy.compiler.settings import Settings
from xlapy.compiler.stages import Stages
from xlapy.compiler.target import Target
from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.model import Model, Signature
from xlapy.ir import Array, TupleType, Type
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
from xlapy.runtime.device import Device, shared_device
from xlapy.runtime.donation import consume
from xlapy.runtime.model_file import Precompiled, explain_outgrown
from xlapy.runtime.padded_call import OutgrownError, PaddedRunner
from xlapy.runtime.programs import Call, Programs, Specialization
from xlapy.runtime.runner import Environment, Runner
from xlapy.runtime.shipping import Shipment
from xlapy.threads import fork_safe

_Entry = Callable[[Sequence[Any]], tuple[Any, ...]]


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
        self._programs = Programs(model, self._target, settings, buckets.sizes if buckets else {})
        others = partial(
            Programs, target=self._target, settings=evolve(settings, donate={}), buckets={}
        )
        self._shipment = Shipment(model, self._programs, buckets, others)

    @property
    def compilations(self) -> int:
        """How many programs it has made so far. Those from a `.xlapy` file do not count."""
        return self._programs.compilations

    @property
    def signature(self) -> Signature:
        return self.model.signature

    def __call__(self, /, *arrays: Any, **named_arrays: Any) -> tuple[Any, ...]:
        """A `DeviceArray` for each tensor output, a tuple for a tuple, and None for a token."""
        key: object
        programs = self._programs
        try:
            key = tuple([(type(array), array.shape, array.dtype) for array in arrays])
            shortcut = None if named_arrays else programs.shortcuts.get(key)
        except (AttributeError, TypeError):
            key = shortcut = None
        if shortcut is not None:
            programs.latest = specialization = shortcut[0]
            specialization.last_used = next(programs.clock)
            return shortcut[1](arrays)
        return self._call(arrays, named_arrays, None if named_arrays else key)

    def entry_point(self) -> _Entry:
        """For fixed shapes, the call with no checks: from a list of arrays to the flat outputs."""
        runner = self._runner(
            self._programs.prepare(Call(self.model.request().types, {}), is_exact=True)
        )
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
        self,
        *types: Type,
        static_values: Mapping[int, npt.ArrayLike] | None = None,
        load: bool = True,
    ) -> None:
        """Compile for these input types, by default the signature's or every bucket's, now.

        With `load`, a driver that builds code does so too, if this machine has the device.
        """
        programs = self._programs
        if not types and isinstance(self.model, Precompiled):
            programs.restore_all()
            ready = programs.held()
        elif not types and self.buckets:
            self._shipment.prepare_buckets(static_values)
            ready = programs.held()
        else:
            request = self.model.request(types or None, static_values)
            call = Call(request.types, request.values)
            ready = [programs.prepare(call, is_exact=not self.buckets)]
        with suppress(BackendUnavailableError):
            for each in ready if load else ():
                programs.load(each, lambda: self.device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.xlapy` file with every bucket, and each shape that is compiled so far."""
        if isinstance(self.model, Precompiled):
            return self.model.file.write(path)
        has_sizes = self.buckets and self.buckets.dimensions
        if not self._programs or (has_sizes and not self._shipment.has_buckets_ready):
            self.prepare(load=False)
        return self._shipment.file().write(path)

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
        recipe = self._programs.recipe(self.model.request(types or None, static_values))
        stages = recipe.stages()[0]
        if recipe.error:
            raise recipe.error
        return stages

    @property
    def report(self) -> Report:
        """About the specialisation that was used last."""
        if (latest := self._programs.latest) is None:
            return Report(self._target.name)
        report = latest.program.report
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

    def _call(
        self,
        arrays: Sequence[Any],
        named: Mapping[str, Any],
        key: object,
        events: list[ProfileEvent] | None = None,
    ) -> tuple[Any, ...]:
        """A program that assumed wrongly of a size from data gives way to one that is right."""
        types, leaves = bind_arguments(
            self.signature, arrays, named, keeps_padding=True, open_device=lambda: self.device
        )
        call, seed = Call(types, inputs_by_position(types, leaves)), list[Any]()
        programs, failure = self._programs, XlapyError("the sizes from data never settle")
        while len(call.failed) <= len(programs) + 2 * len(call.measured) + 2:
            try:
                specialization, sizes = programs.serving(call)
            except (InputError, UnsupportedError):
                if call.failed and (call.unrolls or not programs.may_compile):
                    raise explain_outgrown(failure, call.failed[-1].program) from None
                raise
            if events is not None:
                programs.add_probes(specialization)
            extents, recipe = specialization.program.extents, specialization.recipe
            try:
                runner = self._runner(specialization)
                if isinstance(runner, Runner):
                    break
                outputs = runner.run(list(call.inputs.values()), sizes, seed, events)
                if not (extents and recipe and recipe.error):
                    return outputs
                call.measured |= {name: sizes[symbol] for name, symbol in extents.measures.items()}
                failure = recipe.error
            except OutgrownError as error:
                call.measured |= error.measured
                call.unrolls, failure = (
                    call.unrolls or not error.measured,
                    error.with_traceback(None),
                )
            except OutOfMemoryError as error:
                is_padded = recipe and recipe.limits and not specialization.runner
                if not (is_padded and programs.may_compile) or call.exact_reason:
                    raise
                call.exact_reason = f"its capacities do not fit the device: {error}"
            call.failed.append(specialization)
        else:
            raise failure
        program, exact, entry = (
            specialization.program,
            without_padding(leaves),
            runner.entry_point(),
        )
        is_plain = len(arrays) == len(exact) and all(a is b for a, b in zip(arrays, exact))
        if (
            is_plain
            and key is not None
            and not any(isinstance(x, TupleType) for x in program.result_types)
        ):
            programs.add_shortcut(key, specialization, entry)
        outputs = entry(exact) if events is None else runner.run(exact, events)
        consume(leaves, program.donated)
        return nest(program.result_types, iter(outputs))

    def _runner(self, specialization: Specialization) -> Runner | PaddedRunner:
        environment = self._open()
        if (runner := specialization.runner) is None:
            self._programs.load(specialization, lambda: environment.device)
            program, buckets = specialization.program, self.buckets or Buckets((), {})
            runner = specialization.runner = (
                PaddedRunner(program, environment, buckets.padding, buckets.repeated)
                if program.extents
                else Runner(program, environment)
            )
        return runner

    def _open(self) -> Environment:
        with self._lock:
            if self._environment is None:
                device = self._device or shared_device(self.backend)
                self._environment = Environment.on(device, self._settings)
            return self._environment
