"""The worker of a packed run. Some only compile, and never open the device; one only launches."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import numpy as np

import xlapy
from xlapy.compiler.fitting import holds
from xlapy.errors import UnsupportedError
from xlapy.importers.formats import parse
from xlapy.ir import Array, Function, TensorType
from xlapy_conformance import worker
from xlapy_conformance.encoding import Json, decode_arrays, encode_arrays
from xlapy_conformance.hardware.packing import keeping, results_of_one_launch, side_by_side
from xlapy_conformance.outcomes import Outcome
from xlapy_conformance.worker import Worker, first_changed


class PackWorker(Worker):
    """A member is a `program` with its `op`, and the results that are `kept` once that is known."""

    def compile(self, members: list[Json], path: str) -> Json:
        """Saves the members that fit as one program, if the backend can save its code."""
        functions = [parse(member["program"]).specialize().main for member in members]
        fits = [self._fit(function, member) for function, member in zip(functions, members)]
        parts = [keeping(each, fit["kept"]) for each, fit in zip(functions, fits) if fit["kept"]]
        if not parts:
            return {"fits": fits}
        run = xlapy.compile(side_by_side(parts), self._backend, False)
        try:
            run.save(path)
        except UnsupportedError:
            return {"fits": fits}
        return {"fits": fits, "path": path}

    def _fit(self, function: Function, member: Json) -> Json:
        run = xlapy.compile(function, self._backend, False, lazy=True)
        kept, obstacle = member["kept"], ""
        if kept is None:
            try:
                kept, obstacle = results_of_one_launch(run.stages().lowered, self._target)
            except UnsupportedError as error:
                kept, obstacle = [], str(error)
        if not kept or (member["op"] and len(kept) < len(function.results)):
            return {"kept": [], "outcome": Outcome.UNSUPPORTED, "message": obstacle}
        outcome = Outcome.NATIVE if self._takes_whole(run, member["op"]) else Outcome.LOWERED
        return {"kept": kept, "outcome": outcome, "message": ""}

    def launch(self, members: list[Json], path: str | None) -> Json:
        """Each member has `inputs` for one or more calls. The first call is made twice."""
        model = xlapy.load(path) if path else side_by_side(map(_kept_function, members))
        run = xlapy.compile(model, self._backend, False, poison=True, device=self._device)
        inputs = [list(map(decode_arrays, member["inputs"])) for member in members]
        calls: list[list[list[list[Json]]]] = [[[] for _ in each] for each in inputs]
        for turn in (0, *range(max(map(len, inputs)))):
            originals = tuple(x for each in inputs for x in each[min(turn, len(each) - 1)])
            arguments = list(map(self._resident, originals))
            outputs = iter(run(*arguments))
            for member, made in zip(members, calls):
                own = list(itertools.islice(outputs, len(member["kept"])))
                if turn < len(made):
                    encoded = encode_arrays(map(np.asarray, own))
                    made[turn] += [] if encoded in made[turn] else [encoded]
            if changed := first_changed(originals, list(map(np.asarray, arguments))):
                return {"outcome": Outcome.WRONG, "message": changed}
        return {"calls": calls, "computed": any(each.nodes for each in run.report.placements)}

    def _resident(self, array: Array) -> Any:
        """A write to an input would not show in the host's copy of it."""
        is_held = holds(self._backend.capabilities, TensorType.of(array).element)
        return self._device.put(array) if is_held else np.array(array)


def _kept_function(member: Json) -> Function:
    return keeping(parse(member["program"]).specialize().main, member["kept"])


start = partial(worker.start, kind=PackWorker)
