"""Builds the graph of a recording, with inputs for the sizes and numbers that vary."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

import xlapy
from xlapy.compiler.fallback import UnsupportedNodesError
from xlapy.errors import CheckError, XlapyError
from xlapy.importers.aten.elements import element_of
from xlapy.importers.aten.registry import Call
from xlapy.importers.model import Input, Model, Signature
from xlapy.importers.tracing.tensor import Tensor, require
from xlapy.ir import I8, Array, Location, Module, TensorType, Type, ops
from xlapy.runtime.device import Device
from xlapy.text.syntax import OpenTensorType
from xlapy_torch.device import internals
from xlapy_torch.device.steps import Given, Number, Step, StepBuilder, build_step
from xlapy_torch.device.trimming import Trimmed
from xlapy_torch.fallback import HostOps
from xlapy_torch.options import Options
from xlapy_torch.reporting import prepare_reported


class Program:
    """For the recordings of a family that agree with one of them wherever nothing has varied."""

    def __init__(
        self, recording: Trimmed, numbers: list[Array], earlier: Program | None, all_vary: bool
    ) -> None:
        self._recording, self._numbers, sizes = recording, numbers, recording.sizes
        #: For each size, the first that has always been equal to it, or -1 if it has not changed.
        self._leaders = np.full(len(sizes), -1)
        self._varies = [np.full(len(each), all_vary) for each in numbers]
        if earlier:
            history = zip(earlier._leaders.tolist(), earlier._recording.sizes.tolist(), sizes)
            firsts: dict[Hashable, int] = {}
            for at, (leader, before, size) in enumerate(history):
                if leader >= 0 or before != size:
                    self._leaders[at] = firsts.setdefault((leader, before, size), at)
            for at, old in enumerate(earlier._numbers):
                self._varies[at] |= earlier._varies[at] | _differ(old, numbers[at])
        counts = dict.fromkeys(recording.numbers, 0)
        for step, _ in recording.entries:
            if isinstance(step.form, Number):
                element = element_of(step.form.dtype)
                self._varies[list(counts).index(element)][counts[element]] |= step.form.varies
                counts[element] += 1
        self._array_sizes = [
            at
            for (step, _), places in zip(recording.entries, self._places())
            if isinstance(step.form, Given)
            for at in places
        ]
        #: The open sizes that no array has. Each is given as the length of a vector.
        self._lengths = sorted({*self._leaders} - {-1, *self._leaders[self._array_sizes]})
        self.compiled: xlapy.CompiledModel | None = None

    def _places(self) -> list[range]:
        """Of each step's sizes among them all."""
        ends = np.cumsum([len(step.sizes) for step, _ in self._recording.entries])
        return list(map(range, [0, *ends], ends))

    def serves(self, sizes: Array, numbers: Sequence[Array]) -> bool:
        expected = np.where(self._leaders < 0, self._recording.sizes, sizes[self._leaders])
        pairs = zip(self._numbers, numbers, self._varies)
        return np.array_equal(expected, sizes) and not any(
            _differ(old, new)[~varies].any() for old, new, varies in pairs
        )

    def arguments(self, arrays: list[Any], sizes: Array, numbers: Sequence[Array]) -> list[Any]:
        varying = [each[varies] for each, varies in zip(numbers, self._varies) if varies.any()]
        return [*arrays, *varying, *(np.zeros(sizes[at], np.int8) for at in self._lengths)]

    def compile(self, options: Options, device: Device, arguments: Sequence[Any]) -> None:
        host = HostOps() if options.allows_fallback else None
        model = Model("eager", self._signature(arguments), partial(self._build, host))
        donations, replaces = {}, any(x.replaces is not None for x in self._recording.outputs)
        if replaces and not model.signature.has_open_types:
            # With sizes from data it has no static module, and any other error comes again.
            with suppress(XlapyError):
                module = model.specialize()
                model, donations = Model.from_module(module), self._donations(module)
        calls = host.custom_calls if host else {}
        self.compiled = options.compile(
            model, device=device, donate=donations, custom_calls=calls, lazy=True
        )
        if donations:  # An error after the run would lose both the old values and the new.
            prepare_reported(self.compiled)

    def _signature(self, arguments: Sequence[Any]) -> Signature:
        """Axes with one leader have one name, and so one open size."""
        vector_count = len(arguments) - len(self._recording.arrays) - len(self._lengths)
        leaders = iter([*self._leaders[self._array_sizes], *[-1] * vector_count, *self._lengths])
        inputs = []
        for each in arguments:
            type_ = TensorType(each.shape, each.dtype)
            names = tuple("" if x < 0 else f"size{x}" for x in islice(leaders, type_.rank))
            shape = tuple(None if name else size for name, size in zip(names, type_.shape))
            declared = OpenTensorType(shape, type_.element) if any(names) else type_
            inputs.append(Input("", declared, dimension_names=names))
        # Only the number of results is known before the graph is built, and only that is read.
        return Signature(tuple(inputs), (OpenTensorType(None, I8),) * len(self._recording.outputs))

    def _donations(self, module: Module) -> dict[int, int]:
        """None if a run may fail, since the tensors must then keep their old values."""
        main, positions, slot = module.main, dict[int | None, int](), 0
        if any(isinstance(node.op, ops.Check | ops.CustomCall) for node in main.walk()):
            return {}
        for step, _ in self._recording.entries:
            if isinstance(step.form, Given):
                positions[slot] = len(positions)
            slot += step.result_count
        return {
            positions[output.replaces]: at
            for at, output in enumerate(self._recording.outputs)
            if output.replaces is not None
            and main.parameter_types[positions[output.replaces]] == main.result_types[at]
        }

    @internals.plain_dispatch()
    def _build(self, host: HostOps | None, types: Sequence[Type], _: Mapping[int, Array]) -> Module:
        build, recording = StepBuilder(), self._recording
        inputs = [Tensor(build, build.parameter(each)) for each in types]
        build.frame.inputs = {each.value: at for at, each in enumerate(inputs)}
        arrays, others = inputs[: len(recording.arrays)], iter(inputs[len(recording.arrays) :])
        numbers = {
            element: _scalars(build, values, varies, next(others) if varies.any() else None)
            for element, values, varies in zip(recording.numbers, self._numbers, self._varies)
        }
        sizes = self._open_sizes(arrays, list(others))
        given, values = iter(arrays), list[Tensor]()
        for index, ((step, operands), places) in enumerate(zip(recording.entries, self._places())):
            if isinstance(step.form, Given):
                values.append(next(given))
            elif isinstance(step.form, Number):
                values.append(next(numbers[element_of(step.form.dtype)]))
            else:
                build.label = f"{step.form.name} (#{index})"
                build.location = Location(build.label)
                build.fallback = host and partial(_fall_back, host, step)
                try:
                    own = sizes[places.start : places.stop]
                    values += build_step(build, step, own, [values[x] for x in operands])
                except Exception as error:
                    error.add_note(f"in {build.label}")
                    raise
        return Module(build.finish(*[values[x.slot].value for x in recording.outputs]), "eager")

    def _open_sizes(self, arrays: Sequence[Tensor], lengths: Sequence[Tensor]) -> list[int]:
        leaders = self._leaders.tolist()
        known = {at: each.shape[0] for at, each in zip(self._lengths, lengths)}
        for at, size in zip(self._array_sizes, (x for each in arrays for x in each.shape)):
            if leaders[at] >= 0:
                require(known.setdefault(leaders[at], size) == size, "two sizes must be equal")
        return [known.get(*pair) for pair in zip(leaders, self._recording.sizes.tolist())]


def step_at_fault(error: Exception) -> int | None:
    """Its index in the trimmed recording, which is in the label of each of its nodes."""
    if isinstance(error, CheckError):
        place = error.place
    elif isinstance(error, UnsupportedNodesError):
        place = str(error.nodes[0].location)
    else:
        place = getattr(error, "__notes__", [""])[-1]
    return int(found[1]) if (found := re.search(r" \(#(\d+)\)", place)) else None


def _differ(old: Array, new: Array) -> Array:
    """By their bits, as NaN and zeros need."""
    return (old.view(np.uint8) != new.view(np.uint8)).reshape(len(old), -1).any(1)  # type: ignore[no-any-return]


def _scalars(build: StepBuilder, values: Array, varies: Array, given: Tensor | None) -> Any:
    for value, is_given, count in zip(values, varies, np.cumsum(varies).tolist()):
        is_input = given is not None and is_given
        yield given.at(0, count - 1) if is_input else Tensor(build, build.constant(value))  # type: ignore[union-attr]


def _fall_back(host: HostOps, step: Step, node: Call, *rest: Any) -> Any:
    if step.place:
        node.build.location = Location(*step.place)
    return host(node, *rest)
