"""A model that runs as several processes, one on each device of a backend."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from attrs import evolve

from xlapy.compiler.report import Report
from xlapy.compiler.stages import Stages
from xlapy.errors import XlapyError
from xlapy.ir import ProcessGrid
from xlapy.runtime.arguments import InputError, bind_arguments, nest
from xlapy.runtime.compiled import CompiledModel
from xlapy.runtime.device import Device
from xlapy.runtime.donation import consume, separate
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
        self._programs = [each.program for each in stages] * (grid.size // len(models))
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
        leaves = [bind_arguments(*pair, {})[1] for pair in zip(self._signatures, arguments)]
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
