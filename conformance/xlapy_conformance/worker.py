"""The job of the process that holds the backend. It answers JSON with JSON, until it dies."""

from __future__ import annotations

import faulthandler
import json
import traceback
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from attrs import asdict

import xlapy
from xlapy.backend import BackendError, get_backend
from xlapy.backend.compiler import takes_whole_graphs
from xlapy.backend.errors import describe_exception
from xlapy.compiler.target import Target
from xlapy.errors import UnsupportedError
from xlapy.importers.formats import parse
from xlapy.ir import ELEMENT_TYPES, Array, Builder, ElementType, Function, TensorType
from xlapy.runtime import Device
from xlapy_conformance.case import is_literal
from xlapy_conformance.encoding import Json, decode_arrays, encode_arrays
from xlapy_conformance.outcomes import Outcome

if TYPE_CHECKING:
    from xlapy_conformance.corpus.running import Execute


class Worker:
    """Each public method is a request. A reply with no `outcome` is native."""

    def __init__(self, spec: str) -> None:
        self._spec = spec
        # A shrinker often changes only the inputs.
        self._compiled = lru_cache(maxsize=2)(self._compile)

    def open(self, device: bool = True) -> Json:
        self._backend = get_backend(self._spec)
        self._target = Target.of(self._backend)
        return {"device": self._device_name()} if device else {}

    def _device_name(self) -> str:
        return self._device.executor.description.name

    @cached_property
    def _device(self) -> Device:
        return Device(self._backend)

    def reset(self) -> Json:
        self._backend.create_executor().reset()
        return {}

    def limits(self) -> Json:
        declared = self._backend.capabilities
        elements = [name for name, x in ELEMENT_TYPES.items() if x in (declared.elements or ())]
        return {
            "name": self._backend.name,
            "wants_packing": bool(elements) and takes_whole_graphs(type(self._target.compiler)),
            "elements": elements,
            "holds_booleans": declared.boolean_type is not None,
            "max_rank": declared.max_rank,
            "max_dimension": declared.max_dimension,
        }

    def describe(self) -> Json:
        rescale = self._backend.capabilities.rescale
        deviations = [
            {
                "kind": each.kind,
                "reason": each.reason,
                "ops": each.ops,
                "elements": each.elements and sorted(element.name for element in each.elements),
                "ulps": each.ulps,
            }
            for each in self._backend.deviations()
        ]
        return {
            "backend": self._backend.spec,
            "version": self._backend.version,
            "device": self._device_name(),
            "deviations": deviations,
            "rescale": rescale and asdict(rescale),
            "shared_scales": sorted(self._backend.capabilities.shared_scales),
            "usable": [name for name, element in ELEMENT_TYPES.items() if self._can_add(element)],
        }

    def _can_add(self, element: ElementType) -> bool:
        function = Builder.trace([TensorType((2,), element)] * 2, Builder.add)
        try:
            return bool(xlapy.compile(function, self._backend, False, lazy=True).stages().plan)
        except UnsupportedError:
            return False
        except BackendError:
            return True  # The checks of this type will show what went wrong.

    def _compile(self, program: str) -> tuple[Any, Outcome, str]:
        function: Function = parse(program).specialize().main
        try:
            run = xlapy.compile(function, self._backend, False, poison=True, device=self._device)
        except UnsupportedError as error:
            run = xlapy.compile(function, self._backend, True, poison=True, device=self._device)
            return run, Outcome.FALLBACK, str(error)
        return run, Outcome.NATIVE, ""

    def run(self, program: str, inputs: list[Json], op: str) -> Json:
        """Runs twice, since a first call may spoil a constant or leave state behind."""
        run, outcome, message = self._compiled(program)
        originals = decode_arrays(inputs)
        arguments = [np.array(array) for array in originals]
        calls = []
        for _ in range(2):
            calls.append(encode_arrays(np.asarray(output) for output in run(*arguments)))
            if changed := first_changed(originals, arguments):
                return {"outcome": Outcome.WRONG, "message": changed}
        if outcome is Outcome.NATIVE and not self._takes_whole(run, op):
            outcome = Outcome.LOWERED
        return {
            "outcome": outcome,
            "message": message,
            "calls": calls[: 1 + (calls[0] != calls[1])],
            "computed": outcome.passes and any(each.nodes for each in run.report.placements),
        }

    def _takes_whole(self, run: Any, op: str) -> bool:
        nodes = [node for node in run.stages().graph.nodes if not is_literal(node)]
        return all(map(self._target.supports, [n for n in nodes if n.op.name == op] or nodes))

    def _properties(self) -> Mapping[str, Callable[[Any], None]]:
        # Imported late: most workers never need Hypothesis, and one starts after every crash.
        from xlapy_conformance.interface import PROPERTIES

        return PROPERTIES

    def _corpus_runner(self) -> Execute | None:
        return None

    def interface(self, name: str, seed: str, examples: int) -> Json:
        from xlapy_conformance.interface.properties import Subject

        try:
            self._properties()[name](Subject(self._backend, seed, examples))
        except (AssertionError, BaseExceptionGroup) as error:
            while isinstance(error, BaseExceptionGroup):  # Hypothesis saw it fail only sometimes.
                error = error.exceptions[0]
            message = "\n".join([str(error), *getattr(error, "__notes__", ())])
            return {"outcome": Outcome.WRONG, "message": message, "restart": True}
        return {}

    def corpus(self, name: str, path: str, chunk: int) -> Json:
        from xlapy_conformance.corpus.cases import CorpusCase
        from xlapy_conformance.corpus.running import Status, run_case

        case = CorpusCase(name, Path(path), chunk)
        found = run_case(case, self._backend, execute=self._corpus_runner())
        outcomes = {Status.PASSED: Outcome.NATIVE, Status.FAILED: Outcome.WRONG}
        return {"outcome": outcomes.get(found.status, Outcome.UNSUPPORTED), "message": found.detail}


def first_changed(originals: tuple[Array, ...], arguments: list[Array]) -> str:
    for index, (original, argument) in enumerate(zip(originals, arguments)):
        if original.tobytes() != argument.tobytes():
            return f"the program wrote to its input {index}"
    return ""


def _answer(worker: Worker, request: Json) -> Json:
    try:
        return {"outcome": Outcome.NATIVE, "message": ""} | dict(
            getattr(worker, request.pop("request"))(**request)
        )
    except UnsupportedError as error:
        return {"outcome": Outcome.UNSUPPORTED, "message": str(error)}
    except Exception as error:
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        frames = traceback.format_tb(root.__traceback__)[-3:]
        lines = [describe_exception(error), *getattr(error, "__notes__", ())]
        return {"outcome": Outcome.CRASHED, "message": "\n".join(lines), "frames": "".join(frames)}


def start(spec: str, kind: type[Worker] = Worker) -> Callable[[bytes], list[bytes]]:
    faulthandler.enable()
    worker = kind(spec)
    return lambda request: [json.dumps(_answer(worker, json.loads(request))).encode()]
