"""A model that runs as several processes, one on each device of a backend."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from attrs import evolve

from xlapy.compiler.report import Report
from xlapy.compiler.stages import Stages
from xlapy.errors import XlapyError
from xlapy.importers.model import Signature
from xlapy.ir import ProcessGrid
from xlapy.runtime.arguments import InputError, bind_arguments, nest
from xlapy.runtime.compiled import CompiledModel
from xlapy.runtime.device import Device
from xlapy.runtime.donation import consume, separate
from xlapy.runtime.driver_load import DriverLoad
from xlapy.runtime.rendezvous import ParallelRun
from xlapy.runtime.runner import Environment, Runner


class ParallelModel:
    """Made by `compile_parallel`. Process `n` runs on `devices[n]`."""

    def __init__(
        self, models: Sequence[CompiledModel], grid: ProcessGrid, devices: Sequence[Device]
    ) -> None:
        if any(model.signature.is_open for model in models):
            raise XlapyError("a parallel model needs fixed shapes: call model.specialize first")
        self.grid, self.devices = grid, tuple(devices)
        drafts = [model.stages() for model in models]
        stages = [Stages(x.graph, x.target, evolve(x.settings, grid=grid)) for x in drafts]
        placed = list(zip(stages * (grid.size // len(models)), devices, strict=True))
        loads = {(x, device): DriverLoad(device, x.settings) for x, device in placed}
        loaded = {
            (x, device): load.run(x.program, partial(Stages, x.graph, x.target, x.settings))
            for (x, device), load in loads.items()
        }
        self._loads = list(loads.values())
        self._programs = [loaded[each] for each in placed]
        self._signatures = [model.signature for model in models] * (grid.size // len(models))
        self._collectives = stages[0].target.collectives
        self._runners = [
            Runner(program, Environment.on(device, stages[0].settings, process))
            for process, (program, device) in enumerate(zip(self._programs, devices, strict=True))
        ]

    @property
    def report(self) -> Report:
        """About the first process."""
        return self._programs[0].report

    def __call__(self, /, *arguments: Sequence[Any]) -> list[tuple[Any, ...]]:
        """Takes a list of inputs for each process, and gives each one's outputs."""
        count = len(self._runners)
        if len(arguments) != count or not all(isinstance(x, list | tuple) for x in arguments):
            raise InputError(f"pass {count} lists of inputs, one for each process")
        leaves = list(map(_bind, self._signatures, arguments, self.devices))
        # One array may be donated to a process and read by another.
        flat = [leaf for row in leaves for leaf in row]
        starts = list(accumulate(map(len, leaves), initial=0))
        donated = {start + at for start, x in zip(starts, self._programs) for at in x.donated}
        own = separate(flat, donated)
        results = zip(self._programs, self.run_unchecked([own[a:b] for a, b in pairwise(starts)]))
        consume(flat, donated)
        return [nest(each.result_types, iter(row)) for each, row in results]

    def run_unchecked(self, leaves: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
        """The call, for arrays known to have the right types, with tuples flattened."""
        processes = [runner.start(given) for runner, given in zip(self._runners, leaves)]
        return ParallelRun(self.grid, self.devices, self._collectives).run(processes)


def _bind(signature: Signature, given: Sequence[Any], device: Device) -> list[Any]:
    return bind_arguments(signature, given, {}, open_device=lambda: device)[1]
