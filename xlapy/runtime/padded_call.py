"""One call of a program that is compiled for capacities: pads the inputs, and trims the results."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from attrs import evolve

from xlapy.backend import ProfileEvent
from xlapy.compiler.program import CompiledProgram
from xlapy.errors import CheckError
from xlapy.ir import Array, TensorType, TupleType
from xlapy.ir.formulas import evaluate
from xlapy.passes.hidden import Hidden
from xlapy.passes.padding.extents import outgrown
from xlapy.runtime.arguments import nest
from xlapy.runtime.device import DeviceArray
from xlapy.runtime.hidden import visible_results
from xlapy.runtime.padded_array import PaddedArray, Storage, corner
from xlapy.runtime.runner import Environment, Runner


class OutgrownError(CheckError):
    """A size from data is not what the program was compiled for. Another may be right for it."""

    #: The sizes up to that one, by name. Empty if that one is inside a loop or a branch.
    measured: Mapping[str, int]


class PaddedRunner:
    def __init__(
        self,
        program: CompiledProgram,
        environment: Environment,
        fills: Mapping[int, Array],
        repeated: Collection[tuple[int, int]] = (),
    ) -> None:
        """The axes in `repeated` are padded with copies of their first position."""
        self._repeated = repeated
        assert program.extents
        self._program, self._extents, self._fills = program, program.extents, fills
        self._environment, self._device = environment, environment.device
        # It takes off nothing hidden, since a failed call's sizes are needed too.
        self._runner = Runner(evolve(program, hidden=Hidden()), environment)
        self._entry = self._runner.entry_point()
        self._messages = {outgrown(name): name for name in self._extents.checked}
        self._has_tuples = any(
            isinstance(each, TupleType)
            for each in (*program.parameter_types, *program.result_types)
        )
        self._open_inputs = {index for index, _ in self._extents.places}
        self._input_types = {self._extents.types[index] for index in self._open_inputs}

    def run(
        self,
        given: Sequence[Any],
        sizes: dict[int, int],
        seed: list[Any],
        events: list[ProfileEvent] | None = None,
    ) -> tuple[Any, ...]:
        """`seed` holds the call's random state, once one of its attempts has drawn that."""
        extents, program, environment = self._extents, self._program, self._environment
        lent: dict[int, Storage] = {}
        inputs = [self._padded(index, each, lent) for index, each in enumerate(given)]
        inputs += [np.array(evaluate(each, sizes), np.int32) for each in extents.lengths]
        if program.hidden.takes_seed:
            seed[:] = seed or environment.random_state.hidden_inputs(program.hidden)
            inputs += seed
        leaves = _flat(inputs) if self._has_tuples else inputs
        results = self._entry(leaves) if events is None else self._runner.run(leaves, events)
        end = len(results) - program.hidden.result_count
        start = end - len(extents.measures)
        measured = dict(zip(extents.measures, map(int, results[start:end])))  # type: ignore[arg-type]
        try:
            visible_results(program.hidden, results)
        except CheckError as error:
            if (name := self._messages.get(error.message)) is None or program.plan.has_effects:
                raise
            failure, names = OutgrownError(error.message, error.value), list(measured)
            known = names[: names.index(name) + 1] if name in measured else []
            failure.measured = {each: measured[each] for each in known}
            raise failure from None
        if measured:
            sizes.update(zip(extents.measures.values(), measured.values()))
            extents.admits(sizes)
        types = program.result_types[: len(program.result_types) - len(measured)]
        outputs: list[Any] = list(
            nest(types, iter(results)) if self._has_tuples else results[:start]
        )
        for index, shape in extents.shapes.items():
            outputs[index] = self._trimmed(
                index, outputs[index], [evaluate(x, sizes) for x in shape], lent
            )
        for index in environment.settings.donate:
            for leaf in _flat([given[index]]):
                if isinstance(leaf, DeviceArray):
                    leaf.delete()
        return tuple(outputs)

    def _padded(self, index: int, given: Any, lent: dict[int, Storage]) -> Any:
        extents, device, settings = self._extents, self._device, self._environment.settings
        type_, is_appended = extents.types[index], index in extents.appends
        if not isinstance(type_, TensorType):
            return given
        # A program that checks its sizes may have to run again, on the same inputs.
        must_last = index in settings.donate and bool(extents.checked)
        if isinstance(given, PaddedArray):
            _ = given.buffer  # Raises if it is deleted.
            whole = given.storage.whole
            if whole.type == type_ and given.device is device and index not in self._fills:
                maker = self._maker(extents.appends.get(index))
                if is_appended and (room := given.lend_room(maker)) is not None:
                    lent[id(room.buffer)] = given.storage
                    return room
                is_overwritten = is_appended or index in settings.donate
                may_go = not (is_appended or must_last or given.storage.is_shared)
                return whole.copy() if is_overwritten and not may_go else whole
            given = given.numpy()
        if given.shape == type_.shape:
            return (
                given.copy() if (must_last or is_appended) and type(given) is DeviceArray else given
            )
        placed = device.empty(type_) if device.host_memory else None
        array = np.empty(type_.shape, type_.dtype) if placed is None else placed.numpy()
        if index in self._fills:
            array[...] = self._fills[index]
        elif settings.poison_byte is not None or not self._program.is_live:
            array.view(np.uint8)[...] = settings.poison_byte or 0
        array[corner(given.shape)] = np.asarray(given)
        for axis, size in enumerate(given.shape if self._repeated else ()):
            if size and (index, axis) in self._repeated:
                positions = np.moveaxis(array, axis, 0)
                positions[size:] = positions[0]
        return device.put(array) if placed is None else placed

    def _maker(self, result: int | None) -> object:
        return self._environment, result

    def _trimmed(
        self, index: int, whole: DeviceArray, shape: list[int], lent: Mapping[int, Storage]
    ) -> Any:
        if self._fills:
            return np.array(whole.numpy()[corner(shape)])
        if storage := lent.get(id(whole.buffer)):
            return PaddedArray(shape, storage)
        if tuple(shape) == whole.shape:
            return whole
        if not whole.device.host_memory or whole.type in self._input_types:
            return PaddedArray(shape, Storage(whole, self._maker(index)))
        # No call can take it as it lies, and whoever keeps it should not keep its padding.
        trimmed = whole.device.empty(whole.type.with_shape(shape))
        trimmed.numpy()[...] = whole.numpy()[corner(shape)]
        return trimmed


def _flat(values: Sequence[Any]) -> list[Any]:
    return [x for each in values for x in (_flat(each) if isinstance(each, tuple) else [each])]
